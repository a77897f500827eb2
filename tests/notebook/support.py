"""Small classifiers as a user holds them, and photos of three classes."""

import numpy as np
import timm
import torch

from tests.worker.models.support import SMALL, coloured, seeded

LABELS = ["red", "green", "blue"]
COLOURS = (200, 60, 60), (60, 200, 60), (60, 60, 200)
PHOTO = coloured((120, 90, 150), seed=9)


def small(kind="vit", **arguments):
    """In training mode and with gradients, as a model that was just made."""
    name, own = ("vit_tiny_patch16_224", SMALL) if kind == "vit" else ("test_resnet", {})
    config = {"input_size": (3, 32, 32), "crop_pct": 0.8}
    arguments = own | {"num_classes": 3, "pretrained_cfg_overlay": config} | arguments
    model = seeded(timm.create_model, name, **arguments).train().requires_grad_()
    model.pretrained_cfg["label_names"] = LABELS[: model.num_classes]
    return model


def transform_of(model):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def own_probabilities(model, tensor):
    with torch.no_grad():
        return model.eval()(tensor[None])[0].softmax(dim=0).numpy()


def probabilities(answer):
    return np.array([p.probability for p in sorted(answer.predictions, key=lambda p: p.class_id)])


def pairs(count=3):
    return [(coloured(c, 10 * at + n), at) for at, c in enumerate(COLOURS) for n in range(count)]


def class_folders(folder, names=LABELS, count=3):
    for number, (photo, at) in enumerate(pairs(count)):
        (folder / names[at]).mkdir(parents=True, exist_ok=True)
        photo.save(folder / names[at] / f"{number}.png")
    return folder

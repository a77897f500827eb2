"""Small classifiers as a user holds them, and photos of three classes."""

import numpy as np
import timm
import torch
from torch import nn

from tests.worker.models.support import SMALL, coloured, seeded

LABELS = ["red", "green", "blue"]
COLOURS = (200, 60, 60), (60, 200, 60), (60, 60, 200)
PHOTO = coloured((120, 90, 150), seed=9)


def small(kind="vit", **arguments):
    """In training mode and with gradients, as a model that was just made."""
    name, own = ("vit_tiny_patch16_224", SMALL) if kind == "vit" else ("test_resnet", {})
    config = {"input_size": (3, 32, 32), "crop_pct": 0.8, "num_classes": 3}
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


# The preprocessing of `body` and `by_colour`, as keywords.
SAID = {"input_size": 32, "mean": 0.5, "std": 0.5, "crop": 0, "resample": "bilinear"}
KNOWN = {"labels": LABELS, "activation": "softmax"}
SQUARE = PHOTO.resize((32, 32))


def as_input(photo):
    return (torch.tensor(np.array(photo)).permute(2, 0, 1) / 255 - 0.5) / 0.5


def body(channels=3):
    """Three convolutions, pooled to 16 features."""
    convs = nn.Conv2d(channels, 8, 3, 2, 1), nn.Conv2d(8, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, 1, 1)
    layers = (part for conv in convs for part in (conv, nn.ReLU()))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def cnn(channels=3):
    return seeded(nn.Sequential, *body(channels), nn.Linear(16, 3)).requires_grad_()


@torch.no_grad()
def by_colour(bias=0.0):
    """Its logits are a photo's red, green and blue."""
    first, second, last = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 2, 1), nn.Linear(8, 3)
    for layer in first, second, last:
        layer.weight.zero_(), layer.bias.zero_()
    first.weight[:3, :3, 1, 1] = second.weight[:3, :3, 1, 1] = last.weight[:, :3] = 2 * torch.eye(3)
    last.bias += bias
    pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), *pooled, last).eval()

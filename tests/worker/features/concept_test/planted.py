"""Small models trained to rely on one planted mark, and the folders to test them with."""

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from tokencx_core.catalog import ModelSpec, model_folder

SIDE = 32
_SHARED = {"labels": ("plain", "marked"), "input_size": SIDE}
SPECS = {
    "vit": ModelSpec(
        name="planted-vit",
        architecture="vit_tiny_patch16_224",
        architecture_args={
            "img_size": SIDE,
            "patch_size": 8,
            "embed_dim": 32,
            "depth": 4,
            "num_heads": 2,
            "mlp_ratio": 2,
            "num_classes": 2,
        },
        patch_size=8,
        channels=32,
        block=2,
        **_SHARED,
    ),
    "cnn": ModelSpec(
        name="planted-cnn",
        family="ResNet",
        architecture="resnet10t",
        architecture_args={"channels": (16, 16, 32, 32), "stem_width": 8, "num_classes": 2},
        patch_size=32,
        channels=32,
        block=0,
        **_SHARED,
    ),
}


def scenes(rng, count, used=0.0, unused=0.0):
    """uint8 [count, 32, 32, 3], and which have the used mark. `used` and `unused` are chances.

    The used mark is a red and white check, and the unused one a blue and black stripe.
    """
    blobs = torch.from_numpy(rng.uniform(40, 215, (count, 3, 4, 4)))
    smooth = torch.nn.functional.interpolate(blobs, SIDE, mode="bilinear").permute(0, 2, 3, 1)
    pixels = (smooth.numpy() + rng.normal(0, 8, smooth.shape)).clip(0, 255).astype(np.uint8)
    rows, columns = np.indices((8, 8))[..., None] // 2
    check = np.where((rows + columns) % 2, (255, 0, 0), (255, 255, 255))
    stripe = np.where(rows % 2, (0, 0, 255), (0, 0, 0))
    has = rng.random((count, 2)) < (used, unused)
    for photo, marks in zip(pixels, has, strict=True):
        cells = rng.permutation(16)[:2]
        for mark, cell, is_there in zip((check, stripe), cells, marks, strict=True):
            if is_there:
                photo[cell // 4 * 8 :, cell % 4 * 8 :][:8, :8] = mark
    return pixels, has[:, 0]


def trained(spec, seed, unused=0.5, steps=120):
    """The class is the used mark's presence. The unused mark lies in both classes alike."""
    rng = np.random.default_rng(seed)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = timm.create_model(spec.architecture, **spec.architecture_args)
    optimiser = torch.optim.AdamW(network.parameters(), 3e-3)
    for _ in range(steps):
        pixels, marked = scenes(rng, 32, used=0.5, unused=unused)
        logits = network(normalised(pixels))
        torch.nn.functional.cross_entropy(logits, torch.from_numpy(marked).long()).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
    return network.eval().requires_grad_(False)


def normalised(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1


def install(home, spec, network):
    folder = model_folder(home, spec.name)
    folder.mkdir(parents=True)
    (folder / "model.json").write_text(spec.model_dump_json())
    save_file(network.state_dict(), folder / "model.safetensors")


def photo_sets(rng, examples=30, random=150, used_in_random=0.0):
    return {
        "marked": scenes(rng, 30, used=1)[0],
        "used": scenes(rng, examples, used=1)[0],
        "unused": scenes(rng, examples, used=used_in_random, unused=1)[0],
        "nothing": scenes(rng, examples, used=used_in_random)[0],
        "random": scenes(rng, random, used=used_in_random)[0],
    }


def write_photos(root, sets):
    for name, photos in sets.items():
        (root / name).mkdir(parents=True)
        for number, pixels in enumerate(photos):
            Image.fromarray(pixels).save(root / name / f"{number}.png")
    return root

"""Added models against transformers, on real weights and one real photo.

python -m benchmarks quality.models PHOTO [REPOSITORY ...]
"""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from tokencx_core.images import Photo, model_input, read_photo
from tokencx_core.settings import Settings
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.converting import convert
from tokencx_worker.models.loaded import load_model
from tokencx_worker.models.sources import read_source
from tokencx_worker.models.zero_shot import PROMPT

REPOSITORIES = (
    "facebook/dinov2-small",
    "facebook/dinov2-with-registers-small",
    "facebook/vit-mae-base",
    "google/vit-base-patch16-224",
    "google/siglip-base-patch16-224",
    "microsoft/resnet-50",
)
LABELS = "tench", "church", "golf ball"


@torch.no_grad()
def differences(repository: str, photo: Photo) -> dict[str, float]:
    """The largest absolute differences. Both networks get the same input."""
    is_zero_shot = "siglip" in repository or "clip" in repository
    choices = Choices(labels=LABELS if is_zero_shot else None)
    added = convert("own", read_source(repository, choices), choices)
    spec = added.spec
    vit: Any = load_model(Settings(device="cpu"), spec, weights=added.weights).network
    images = vit.normalise(torch.from_numpy(model_input(photo, spec))[None])
    processor = transformers.AutoImageProcessor.from_pretrained(repository, backend="pil")
    pixels = processor(photo.image, return_tensors="pt").pixel_values
    found = {"grey levels": float((pixels - images).abs().max()) * 255 * max(spec.std)}
    if is_zero_shot:
        texts = [PROMPT.format(label) for label in LABELS]
        words = transformers.AutoTokenizer.from_pretrained(repository)(texts, padding="max_length")
        both = transformers.AutoModel.from_pretrained(repository)
        logits = both(torch.tensor(words.input_ids), images).logits_per_image
        found["logits"] = float((logits - vit.logits(images)).abs().max())
    elif spec.has_head:
        theirs = transformers.AutoModelForImageClassification.from_pretrained(repository)
        found["logits"] = float((theirs(images).logits - vit.logits(images)).abs().max())
    else:
        theirs, inputs = transformers.AutoModel.from_pretrained(repository), {}
        if theirs.config.model_type == "vit_mae":  # it would hide and shuffle patches
            theirs.config.mask_ratio = 0.0
            inputs["noise"] = torch.arange(float(vit.grid[0] * vit.grid[1]))[None]
        ours = vit.network.norm(vit.trunk(images, vit.depth))
        found["tokens"] = float((theirs(images, **inputs).last_hidden_state - ours).abs().max())
    assert added.error is not None
    return found | {"autograd": added.error}


def main(path: str, *repositories: str) -> None:
    photo = read_photo(Path(path), max_bytes=2**30, max_pixels=2**30)
    for repository in repositories or REPOSITORIES:
        found = differences(repository, photo)
        figures = (f"{name} {value:.1e}" for name, value in found.items())
        print(repository, *figures, sep="  ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Added models against transformers, on real weights and one real photo.

python -m benchmarks.models PHOTO [REPOSITORY ...]
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers

from tokencx_core.images import Photo, model_input, read_photo
from tokencx_worker.engine.vit import SplitViT
from tokencx_worker.models.adding import add_model
from tokencx_worker.models.loading import load_network

REPOSITORIES = (
    "facebook/dinov2-small",
    "facebook/dinov2-with-registers-small",
    "facebook/vit-mae-base",
    "google/vit-base-patch16-224",
)


@torch.no_grad()
def differences(repository: str, photo: Photo) -> dict[str, float]:
    """The largest absolute differences. Both networks get the same input."""
    with tempfile.TemporaryDirectory() as home:
        added = add_model(Path(home), "own", repository)
        spec = added.spec
        vit = SplitViT(load_network(Path(home), spec), spec.mean, spec.std)
    images = vit.normalise(torch.from_numpy(model_input(photo, spec))[None])
    processor = transformers.AutoImageProcessor.from_pretrained(repository, backend="pil")
    pixels = processor(photo.image, return_tensors="pt").pixel_values
    found = {"grey levels": float((pixels - images).abs().max()) * 255 * max(spec.std)}
    if spec.has_head:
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
        print(repository, *(f"{name} {value:.1e}" for name, value in found.items()), sep="  ")


if __name__ == "__main__":
    main(*sys.argv[1:])

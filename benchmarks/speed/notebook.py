"""`tokencx.explain` on a module in memory, against pytorch-grad-cam on the same module."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from pytorch_grad_cam import GradCAM

import tokencx
import tokencx.notebook.session
from benchmarks.storing import store

METHOD = (
    "CPU time on one thread, for one preprocessed photo. After a first call of each, the two take "
    "turns, and a ratio is the median of the rounds' ratios. tokencx gives concepts and an Answer, "
    "and pytorch-grad-cam one map. The first call is that of a process whose imports are done, "
    "divided by the median of the later calls."
)


def _tokens_as_map(tokens: torch.Tensor) -> torch.Tensor:
    return tokens[:, 1:].mT.unflatten(2, (14, 14))


def _timm(name: str) -> tuple[Any, Any]:
    model = timm.create_model(name, pretrained=True).eval()
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def vit_b16() -> tuple[Any, Any, Callable[[], Any]]:
    model, transform = _timm("vit_base_patch16_224.augreg2_in21k_ft_in1k")
    return model, transform, lambda: GradCAM(model, [model.blocks[-1].norm1], _tokens_as_map)


def resnet18() -> tuple[Any, Any, Callable[[], Any]]:
    model, transform = _timm("resnet18.a1_in1k")
    return model, transform, lambda: GradCAM(model, [model.layer4[-1]])


def vit_b16_transformers() -> tuple[Any, Any, Callable[[], Any]]:
    """It is recognized by its weights, and gets the bundled bank."""
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    transform = timm.data.create_transform(224, crop_pct=1, mean=[0.5] * 3, std=[0.5] * 3)

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, images: torch.Tensor) -> Any:
            return self.model(images).logits

    layer = [each for name, each in model.named_modules() if name.endswith("layernorm_before")][-1]
    return model, transform, lambda: GradCAM(Logits(), [layer], _tokens_as_map)


def seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def compare(
    make: Callable[[], tuple[Any, Any, Callable[[], Any]]], photo: Path, rounds: int
) -> dict[str, float]:
    model, transform, make_cam = make()
    image = transform(Image.open(photo).convert("RGB"))
    for each in model.parameters():  # a memory-mapped file is read now
        each.sum()

    def ours() -> float:
        return seconds(lambda: tokencx.explain(model, image))

    first, times = ours(), []
    for _ in range(rounds + 1):
        with make_cam() as cam:  # its hooks are removed before tokencx runs
            theirs = seconds(lambda cam=cam: cam(image[None], targets=None))
        model.zero_grad()
        times.append((ours(), theirs))
    later = statistics.median(own for own, _ in times[1:])
    return {
        "rounds": rounds,
        "tokencx_s": round(later, 4),
        "pytorch_grad_cam_s": round(statistics.median(other for _, other in times[1:]), 4),
        "times_as_fast": round(statistics.median(other / own for own, other in times[1:]), 2),
        "first_call_in_explanations": round(first / later, 2),
    }


def main() -> None:
    models = {each.__name__: each for each in (vit_b16, vit_b16_transformers, resnet18)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", choices=models, help="One for each process, for its first call.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    photo = min((options.data / "val").glob("*/*"))
    found = compare(models[options.model], photo, 25 if options.model == "resnet18" else 5)
    print(found)
    store("notebook", {"method": METHOD, options.model: found})


if __name__ == "__main__":
    main()

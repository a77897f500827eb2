"""The Token-CX paper's protocol on its own model, `vit_b16`, beside the authors' figures.

DATA holds `val/`, whose photos are measured, and `train/` and `imagenet/`, on which a basis is
fitted for each class that the model predicts for them. Every finished step is saved in WORK, so a
second run resumes. On one CPU thread the whole protocol takes about 25 minutes.
"""

import argparse
import io
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.stats import binomtest
from torch import Tensor, nn

from benchmarks.real import box_mask, boxes_by_photo, pixels_of
from benchmarks.storing import store
from tokencx_core.catalog import BUILT_IN
from tokencx_core.recipes import DEFAULT_RECIPE
from tokencx_core.settings import load_settings
from tokencx_core.writes import write_atomically
from tokencx_worker.engine.concepts.evidence import compute_evidence, evidence_of_tokens
from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.engine.concepts.scores import concept_maps
from tokencx_worker.engine.maps import minmax, upsample
from tokencx_worker.engine.networks.matmul import Multiply, OneDnnProducts, packed_product
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.solvers.nmf import factorise
from tokencx_worker.engine.solvers.nnls import prepare, solve
from tokencx_worker.engine.tuned.int8 import has_bfloat16
from tokencx_worker.features.evaluate.formulas import area, pointing, top_pixels
from tokencx_worker.features.statistics import average
from tokencx_worker.models.loading import load_network

SPEC = BUILT_IN["vit_b16"]
AUTHORS = {"photos": 5000, "deletion": 0.169, "insertion": 0.568, "pointing": 0.9082}
RANK, PHOTOS_PER_BASIS, STEPS = 4, 100, 100
CHECKED_PHOTOS, MAX_AREA_ERROR = 2, 0.005  # bfloat16 against float32


class Bfloat16Products(OneDnnProducts):
    """The blocks' linear layers in bfloat16. Attention, norms and the head stay float32."""

    def forward_product(self, layer: nn.Linear) -> Multiply:
        return packed_product(layer.weight, layer.bias, torch.bfloat16)


def quick_forward(vit: SplitViT) -> SplitViT:
    """The same network in bfloat16, where the processor has instructions for it."""
    return SplitViT(vit.network, vit.mean, vit.std, Bfloat16Products()) if has_bfloat16() else vit


def saved(file: Path, compute: Callable[[], Tensor]) -> Tensor:
    """Return the array in `file`, after computing and saving it if it is not there yet."""
    if not file.exists():
        np.save(buffer := io.BytesIO(), compute().numpy())
        write_atomically(file, buffer.getvalue())
    return torch.from_numpy(np.load(file))


def fit_basis(vit: SplitViT, data: Path, class_id: int) -> Tensor:
    """[channels, rank], from the class's training photos. Empty if there are none."""
    synset = SPEC.classes[class_id].synset
    paths = [p for part in ("train", "imagenet") for p in sorted(data.glob(f"{part}/{synset}/*"))]
    if not paths:
        return torch.empty(0)
    target = torch.tensor([[class_id]])
    rows = torch.cat([
        compute_evidence(vit, pixels_of([path], SPEC), target, SPEC.block).evidence[0, 0]
        for path in paths[:PHOTOS_PER_BASIS]
    ])  # fmt: skip
    return factorise(rows[rows.any(dim=1)], RANK).basis


def saliency_maps(vit: SplitViT, path: Path, basis_of: Callable[[int], Tensor]) -> Tensor:
    """The predicted class's saliency under the published and the default recipe: [2, patches].

    The default recipe's saliency does not depend on the basis, so both use the same one.
    """
    tokens, maps = vit.trunk(vit.normalise(pixels_of([path], SPEC)), SPEC.block), []
    for recipe in (RECIPES["published"], RECIPES[DEFAULT_RECIPE]):
        found = evidence_of_tokens(vit, tokens, torch.tensor([[-1]]), SPEC.block, recipe)
        evidence, basis = found.evidence[0], basis_of(int(found.targets))
        if not basis.numel():
            basis = factorise(evidence[0], RANK).basis
        tables = prepare(basis[None], recipe.exclusivity)
        maps.append(concept_maps(solve(evidence, tables), tables.energy_form, evidence, recipe))
    return torch.cat([each.saliency for each in maps])


def at_pixel_size(saliency: Tensor) -> Tensor:
    return minmax(upsample(saliency.view(1, *SPEC.grid), SPEC.size).flatten()).view(SPEC.size)


def areas(exact: SplitViT, vit: SplitViT, path: Path, saliency: Tensor, steps: int) -> Tensor:
    """The deletion and insertion areas of the class that `exact` predicts, run on `vit`."""
    image = exact.normalise(pixels_of([path], SPEC))
    ends = exact.logits(torch.cat([image, torch.zeros_like(image)]))
    target = ends[0].argmax()
    tops = torch.stack([*top_pixels(at_pixel_size(saliency), steps)])[:, None]
    found = []
    for kept, (first, last) in ((~tops, ends), (tops, ends.flip(0))):
        between = [vit.logits(image * part) for part in kept.split(3)]
        logits = torch.cat([first[None], *between, last[None]])
        found.append(area(logits.softmax(dim=1)[:, target].tolist()))
    return torch.tensor(found)


def mean_with_interval(values: Tensor) -> dict[str, object]:
    found = average({f"{at:05}": value for at, value in enumerate(values.tolist())}, median=False)
    interval = found.interval and [round(end, 4) for end in found.interval]
    return {"value": round(found.value, 4), "interval": interval, "photos": found.photos}


def rate_with_interval(hits: list[float]) -> dict[str, object]:
    test = binomtest(round(sum(hits)), len(hits))
    interval = [round(float(end), 4) for end in test.proportion_ci(method="wilson")]
    return {"value": round(test.statistic, 4), "interval": interval, "photos": len(hits)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--curves", type=int, default=40, help="photos for the two curves")
    options = parser.parse_args()
    data, work = options.data, options.work
    work.mkdir(parents=True, exist_ok=True)
    vit = SplitViT(load_network(load_settings().home, SPEC), SPEC.mean, SPEC.std)
    boxes = boxes_by_photo(data / "val")
    paths = random.Random(0).sample(sorted(boxes), len(boxes))

    def basis_of(class_id: int) -> Tensor:
        return saved(work / f"basis-{class_id}.npy", partial(fit_basis, vit, data, class_id))

    maps = {
        path: saved(work / f"maps-{path.stem}.npy", partial(saliency_maps, vit, path, basis_of))
        for path in paths
    }
    published, default = (
        [pointing(at_pixel_size(maps[path][recipe]), box_mask(boxes[path])) for path in paths]
        for recipe in (0, 1)
    )
    print("pointing:", rate_with_interval(published), rate_with_interval(default), flush=True)

    def areas_on(network: SplitViT, name: str, path: Path, steps: int) -> Tensor:
        compute = partial(areas, vit, network, path, maps[path][0], steps)
        return saved(work / f"areas-{name}-{steps}-{path.stem}.npy", compute)

    quick = quick_forward(vit)
    error = max(
        float((areas_on(quick, "quick", path, 25) - areas_on(vit, "exact", path, 25)).abs().max())
        for path in paths[:CHECKED_PHOTOS]
    )
    print(f"bfloat16 moves an area by at most {error:.4f}", flush=True)
    is_quick = quick is not vit and error <= MAX_AREA_ERROR
    network, name = (quick, "quick") if is_quick else (vit, "exact")
    found = torch.stack([areas_on(network, name, path, STEPS) for path in paths[: options.curves]])

    sizes = [np.load(file).size for file in work.glob("basis-*.npy")]
    precision = (
        f"The curves' linear layers ran in bfloat16, which moved the areas of {CHECKED_PHOTOS} "
        f"photos, at 25 steps, by at most {error:.4f}; all else ran in float32."
    )
    figures = {
        "method": (
            f"{SPEC.name}, recipe published, rank {RANK}, for the predicted class, on {len(paths)} "
            "ImageNet validation photos of the ten Imagenette classes, which are easier than the "
            f"authors' 1,000. Bases were fitted for {sum(map(bool, sizes))} of the {len(sizes)} "
            f"predicted classes: on {PHOTOS_PER_BASIS} training photos for each of the ten, and on "
            f"up to ten other photos for the rest. The curves take {STEPS} steps with zero fill, "
            "on a random subset. Intervals are 95 %: Wilson's for pointing, and bootstrapped for "
            f"the areas. {precision if is_quick else 'All passes ran in float32.'}"
        ),
        "authors": AUTHORS,
        "deletion": mean_with_interval(found[:, 0]),
        "insertion": mean_with_interval(found[:, 1]),
        "pointing": rate_with_interval(published),
        f"pointing_{DEFAULT_RECIPE}": rate_with_interval(default),
    }
    print(figures)
    store("paper", figures)


if __name__ == "__main__":
    main()

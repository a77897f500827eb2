"""Whether ResLRP's residual rule improves the default recipe, and how the method itself does.

DATA holds `val/` with its boxes. All maps are for the predicted class. WORK keeps each photo's
figures, so a second run resumes.
"""

import argparse
import random
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.quality.paper import mean_with_interval, quick_forward, saved
from benchmarks.real import SPEC, box_mask, boxes_by_photo, pixels_of, real_vit
from benchmarks.storing import store
from tokencx_worker.engine.concepts.recipes.parts import saliency_of
from tokencx_worker.engine.maps import upsample
from tokencx_worker.engine.methods import attribute
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.engine.methods.layers.res_lrp import residual_rule
from tokencx_worker.engine.methods.probe import Probe
from tokencx_worker.engine.methods.trace import Gradient
from tokencx_worker.engine.networks.rules import LIBRA
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.features.evaluate.formulas import area, pointing, top_pixels

STEPS = 10
DEFAULT = "smooth_parts"


class WithResidualRule(Gradient):
    residual = staticmethod(residual_rule)


def recipe_saliency(probe: Probe, rules: Gradient) -> Tensor:
    """The default recipe's saliency, with the gradients of the tail taken under `rules`."""
    vit = probe.trace.vit
    last, *_, first = islice(probe.trace.backward(probe.target, rules), vit.depth - SPEC.block)
    by_late = last.by_output[last.block.layer.norm1]
    terms = vit.evidence_terms(first.by_entering, last.block.normed, by_late)
    return saliency_of(first.block.entering[:, vit.prefix :], *terms).view(vit.grid)


RECIPES = {
    DEFAULT: partial(recipe_saliency, rules=Gradient(LIBRA)),
    f"{DEFAULT} with the rule": partial(recipe_saliency, rules=WithResidualRule(LIBRA)),
}
METHODS = {name: partial(attribute, name) for name in ("attn_lrp", "res_lrp")}


def figures(backbone: Backbone, quick: SplitViT, path: Path, inside: Tensor, kind: str) -> Tensor:
    """The deletion area and the pointing hit of each recipe or each method: [2, 2]."""
    probe = Probe(backbone, backbone.normalise(pixels_of([path])[0]), 0)
    probe.target = int(probe.forward.logits.argmax())
    blank, rows = quick.logits(torch.zeros_like(probe.image)[None]), []
    for saliency_map in (RECIPES if kind == "recipes" else METHODS).values():
        saliency = upsample(saliency_map(probe)[None], SPEC.size)[0]
        tops = torch.stack([*top_pixels(saliency, STEPS)])[:, None]
        between = [quick.logits(probe.image * ~part) for part in tops.split(3)]
        curve = torch.cat([probe.forward.logits, *between, blank]).softmax(dim=1)[:, probe.target]
        rows.append([area(curve.tolist()), pointing(saliency, inside)])
    return torch.tensor(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--recipes", type=int, default=50, help="photos for the two recipes")
    parser.add_argument("--methods", type=int, default=20, help="photos for the two methods")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    vit, boxes = real_vit(), boxes_by_photo(options.data / "val")
    backbone, quick = Backbone(vit.network, vit.mean, vit.std, plain_vit=True), quick_forward(vit)
    paths = random.Random(0).sample(sorted(boxes), len(boxes))
    results: dict[str, object] = {
        "method": (
            f"{SPEC.name}, for the predicted class, on random ImageNet validation photos of ten "
            f"classes. Deletion takes {STEPS} steps with zero fill, with the linear layers in "
            f"{'float32' if quick is vit else 'bfloat16'}; lower is better. Differences are "
            "paired, and intervals are 95 % bootstrap intervals over the photos."
        )
    }
    for kind, names in (("recipes", RECIPES), ("methods", METHODS)):
        found = torch.stack([
            saved(
                options.work / f"{kind}-{path.stem}.npy",
                partial(figures, backbone, quick, path, box_mask(boxes[path]), kind),
            )
            for path in paths[: getattr(options, kind)]
        ])  # fmt: skip
        first, second = names
        rows = {first: found[:, 0], second: found[:, 1]}
        rows[f"{second} minus {first}"] = found[:, 1] - found[:, 0]
        for name, values in rows.items():
            deletion, hits = map(mean_with_interval, values.T)
            results[name] = {"deletion": deletion, "pointing": hits}
            print(name, results[name], flush=True)
    store("res_lrp", results)


if __name__ == "__main__":
    main()

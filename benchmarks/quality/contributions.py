"""The concepts' estimated contributions against their exact Shapley values, and their cost.

DATA holds `masks/images/`, on none of whose photos the bundled bank was fitted. WORK keeps the
logit of every coalition of each photo, so a second run only repeats the estimates and the timing.
"""

import argparse
import random
import statistics
import time
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.quality.paper import quick_forward, rate_with_interval
from benchmarks.real import SPEC, pixels_of
from benchmarks.storing import store
from benchmarks.timing import race
from tokencx_bank_store import BankStore
from tokencx_core.settings import load_settings
from tokencx_core.tasks import Task
from tokencx_worker.engine.concepts.contributions import coalitions_to_play, patches_of_concepts
from tokencx_worker.engine.concepts.shapley import design
from tokencx_worker.engine.maps import correlation
from tokencx_worker.engine.networks.omission import logits_without
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.explainer import ModelExplainer
from tokencx_worker.models.loaded import load_model

TUNED_ON = 40  # the first photos of the shuffled list, which chose the prior's weights


def all_coalitions(explainer: ModelExplainer, quick: SplitViT, path: Path) -> dict[str, Tensor]:
    """The predicted class's logit for each set of concepts, whose bits are its row's number."""
    pixels = pixels_of([path])
    (found,) = explainer.maps(pixels)[0].classes
    scores, heatmaps = map(torch.from_numpy, (found.concepts.scores, found.concepts.heatmaps))
    patches = patches_of_concepts(scores, heatmaps)
    shares, patches = (
        torch.from_numpy(found.concepts.shares)[patches.any(1)],
        patches[patches.any(1)],
    )
    absent = (torch.arange(2 ** len(patches))[:, None] >> torch.arange(len(patches))) % 2 == 0
    logits = logits_without(quick, pixels[0], absent.float() @ patches.float() > 0, batch=2)
    return {"worth": logits[:, found.class_id].clone(), "patches": patches, "shares": shares}


def values_of(table: dict[str, Tensor]) -> Tensor:
    """The exact values, the estimates, their stated errors and the free `share`: [4, concepts]."""
    players = len(table["patches"])

    def game(present: Tensor) -> Tensor:
        return table["worth"][present.long() @ 2 ** torch.arange(players)]

    exact = design(torch.ones(players), lambda rows: torch.ones(len(rows)), torch.inf).play(game)
    found = coalitions_to_play(table["patches"], drops_tokens=True).play(game)
    return torch.stack([exact.values, found.values, found.errors, table["shares"].double()])


def passes_of(explainer: ModelExplainer, path: Path) -> tuple[float, float]:
    """The CPU time of a request with contributions, over timm's pass and over a plain request."""
    pixels, split = pixels_of([path]), explainer.model.network
    asked = partial(Task, pixels[0].numpy(), SPEC.name)
    contenders = {
        "timm": partial(torch.no_grad()(split.network), split.normalise(pixels).contiguous()),
        "plain": partial(explainer.explain, [asked()]),
    }
    timm, plain = map(statistics.median, race(contenders, 1, time.process_time).values())
    started = time.process_time()
    explainer.explain([asked(contributions=True)])
    spent = 1e3 * (time.process_time() - started)
    return spent / timm, spent / plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--photos", type=int, default=50)
    parser.add_argument("--timed", type=int, default=5)
    options, settings = parser.parse_args(), load_settings(precision="exact")
    options.work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    explainer = ModelExplainer(load_model(settings, SPEC), BankStore(settings.home).open(SPEC))
    quick, paths = (
        quick_forward(explainer.model.network),
        sorted(options.data.glob("masks/images/*")),
    )
    paths, photos = random.Random(0).sample(paths, len(paths))[TUNED_ON:][: options.photos], []
    for path in paths:
        if not (file := options.work / f"{path.stem}.safetensors").exists():
            save_file(all_coalitions(explainer, quick, path), file)
        photos.append(values_of(load_file(file)))
    exact, estimates, errors, shares = torch.cat(photos, dim=1)
    misses = (estimates - exact).abs()
    with_six = [path for path, own in zip(paths, photos, strict=True) if own.shape[1] == 6]
    timed = torch.tensor([passes_of(explainer, path) for path in with_six[: options.timed]])
    figures = {
        "method": (
            f"{SPEC.name} with its bundled bank of rank 6, for the predicted class, on "
            f"{len(photos)} DUTS photos on which neither the bank nor the estimator was fitted. "
            f"{len(with_six)} of them show all six concepts. Each coalition's logit was computed "
            "once, with the linear layers in bfloat16 where the processor has it. The cost is the "
            f"whole request's CPU time in float32, on one thread, for {len(timed)} photos with six."
        ),
        "concepts": len(exact),
        "pearson_r": round(float(correlation(estimates, exact)), 4),
        "pearson_r_of_share": round(float(correlation(shares, exact)), 4),
        "same_leader": rate_with_interval([float(p[0].argmax() == p[1].argmax()) for p in photos]),
        "largest_lead_missed": round(
            max(float(p[0].max() - p[0, p[1].argmax()]) for p in photos), 3
        ),
        "root_mean_square_error": round(float(misses.square().mean().sqrt()), 3),
        "within_two_stated_errors": round(
            float((misses <= 2 * errors)[errors > 0].float().mean()), 3
        ),
        "cost_in_forward_passes": round(float(timed[:, 0].mean()), 1),
        "cost_in_plain_requests": round(float(timed[:, 1].mean()), 1),
    }
    print(figures)
    store("contributions", figures)


if __name__ == "__main__":
    main()

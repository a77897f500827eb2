"""Concept tests: the spread on real photos, the verdict's errors, and the cost.

python -m benchmarks quality.concept_tests spread|alarms|cost --data DATA --model M
python -m benchmarks quality.concept_tests planted
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from itertools import combinations
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from tests.worker.features.concept_test import planted as marks
from tokencx_core.catalog import find_model
from tokencx_core.datasets import list_photos
from tokencx_core.schemas.concept_test import ConceptTestOptions
from tokencx_core.settings import load_settings
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.explainer.layers import Layers
from tokencx_worker.features.concept_test.activations import LayerReadings
from tokencx_worker.features.concept_test.photos import ConceptTestPhotos, take
from tokencx_worker.features.concept_test.report import ConceptTestResult
from tokencx_worker.features.concept_test.run import run
from tokencx_worker.features.concept_test.statistics.cavs import fit_cavs, tcav_scores
from tokencx_worker.features.concept_test.statistics.reliance import LEVEL, weigh
from tokencx_worker.features.concept_test.statistics.study import Split, random_sets
from tokencx_worker.features.statistics import holm, welch
from tokencx_worker.models.loaded import LoadedModel, load_model
from tokencx_worker.passes.cache import PassCache
from tokencx_worker.passes.progress import RunLog

GOLF_BALL = "n03445777"
TEXTURES = "dotted", "striped", "zigzagged"
WAYS = "tcav", "gcav", "plain_mean", "gcav_without_variance_loss", "mean_embedding"


class Plan(NamedTuple):
    model: LoadedModel
    images: Path
    options: ConceptTestOptions

    def run(self) -> ConceptTestResult:
        photos = ConceptTestPhotos.read(self.images, self.options.concepts, self.options.random)
        return run(self.model, photos, self.options, cache=PassCache.in_home(load_settings()))


def golf_ball(options: argparse.Namespace, scratch: Path) -> Plan:
    settings = load_settings()
    model = load_model(settings, find_model(settings.home, options.model))

    def sample(folder: Path, count: int) -> Path:
        (links := scratch / folder.name).mkdir()
        for photo in take(model, list_photos(folder), "the benchmark", (1, count), 0, RunLog()):
            (links / photo.path.name).symlink_to(photo.path.resolve())
        return links

    images = sample(options.data / "train" / GOLF_BALL, options.images)
    concepts = {name: options.data / "textures" / name for name in TEXTURES}
    random = sample(options.data / "one_per_class", options.random)
    return Plan(
        model, images, ConceptTestOptions(target=GOLF_BALL, concepts=concepts, random=random)
    )


def spread(plan: Plan) -> None:
    results = plan.run().results
    for concept in (*results.concepts, results.random_concept):
        print(f"\n{concept.verdict}\n  lift: {concept.lift}; slope: {concept.slope}")
        for way in WAYS:
            found = getattr(concept, way)
            print(
                f"  {way:28}mean {found.mean:.2f}  std {found.std:.3f} "
                f"({found.std / concept.tcav.std:.2f} of TCAV's)  AUC {found.auc:.3f}"
                + ("" if found.fitted_std is None else f"  as trained {found.fitted_std:.3f}")
                + ("  default" if way == concept.default else "")
            )


class _Captured(Exception):
    pass


def alarms(plan: Plan, draws: int) -> None:
    """Each draw takes 30 of the random photos as a concept."""
    with patch("tokencx_worker.features.concept_test.run.study", side_effect=_Captured) as spy:
        try:
            plan.run()
        except _Captured:
            _, _, images, _, *parts = spy.call_args.args[:6]
    rows = [torch.cat(layer) for layer in zip(*(part.rows for part in parts), strict=True)]
    pool, counts = LayerReadings(rows, torch.cat([part.logit for part in parts])), np.zeros(4, int)
    for seed in range(draws):
        order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed))
        concept, random = pool[order[:30]], pool[order[30:]]
        (found,) = weigh(images, [concept], random, seed)
        counts += (
            found.decisive is not None,
            min(found.lift.p, found.slope.p) < LEVEL,
            min(found.layer_p) < LEVEL,
            textbook(images, concept, random, seed),
        )
    tests = "the verdict", "the verdict, with no least size", "some layer", "the textbook test"
    for test, count in zip(tests, counts, strict=True):
        print(f"{test}: {count} false alarms in {draws}")


def textbook(
    images: LayerReadings, concept: LayerReadings, random: LayerReadings, seed: int
) -> bool:
    """Whether some layer passes Welch's test against random pairs, at 0.05 after Holm."""
    sets, examples = random_sets(Split.of(random).fitted, seed), Split.of(concept).fitted
    runs = fit_cavs([(examples.rows, other.rows) for other in sets])
    pairs = fit_cavs([(first.rows, second.rows) for first, second in combinations(sets, 2)])
    scores = (tcav_scores(images.rows, directions) for directions in (runs, pairs))
    return min(holm([*map(welch, *scores)])) < 0.05


def planted(models: int) -> None:
    """Small models trained on one mark. The unused mark was in both classes, or never seen."""
    for kind, spec in marks.SPECS.items():
        for unused in (0.5, 0):
            counts, sizes = np.zeros((2, 3), int), []
            for seed in range(100, 100 + models):  # the least size was chosen on others
                network = marks.trained(spec, seed, unused)
                backbone = Backbone(network, spec.mean, spec.std, plain_vit=spec.plain_vit)
                layers, rng = Layers(backbone, spec), np.random.default_rng(1000 + seed)
                names, sets = layers.choose(), map(torch.from_numpy, marks.photo_sets(rng).values())
                images = LayerReadings.of(layers.gradients(next(sets), names, 1), names, 1)
                *concepts, random = (
                    LayerReadings.of(layers.activations(s, names), names, 1) for s in sets
                )
                weighed = weigh(images, concepts, random, seed)
                counts[0] += [found.decisive is not None for found in weighed]
                counts[1] += [textbook(images, concept, random, seed) for concept in concepts]
                sizes.append(weighed[1].lift.share)
            print(
                f"{kind}, unused mark {'in training' if unused else 'never seen'}, {models} models."
                f" Significant as [used, unused, random]: {counts[0]}; textbook: {counts[1]}."
                f" The unused mark's lift: {min(sizes):.2f} to {max(sizes):.2f}",
                flush=True,
            )


def cost(plan: Plan, out: Path) -> None:
    """The whole command for one concept. Run `spread` first, which leaves the activations."""
    flags = {"model": plan.model.spec.name, "target": GOLF_BALL, "images": plan.images, "out": out}
    flags |= {"concept": f"dotted={plan.options.concepts['dotted']}", "random": plan.options.random}
    command = [sys.executable, "-m", "tokencx", "concepts", "test"]
    started = time.perf_counter()
    subprocess.run(command + [f"--{k}={v}" for k, v in flags.items()], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9  # on Linux
    print(f"{time.perf_counter() - started:.0f} s, and {peak:.2f} GB at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["spread", "alarms", "cost", "planted"])
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--model", default="vit_b16_orig")
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--random", type=int, default=500)
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--models", type=int, default=5)
    parser.add_argument("--out", type=Path, help="keeps the report of `cost`")
    options = parser.parse_args()
    if options.what == "planted":
        return planted(options.models)
    with tempfile.TemporaryDirectory() as folder:
        plan = golf_ball(options, Path(folder))
        if options.what == "spread":
            return spread(plan)
        if options.what == "alarms":
            return alarms(plan, options.draws)
        return cost(plan, options.out or Path(folder))


if __name__ == "__main__":
    main()

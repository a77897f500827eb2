"""Whether the concepts' weights rise as the logit does when a logo is put on a photo.

DATA holds `birds/<species>/`. WORK keeps the models and banks, so a second run goes on from them.
"""

import argparse
import random
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.planted_models import LOOK_ALIKES, Trial, logo, make_trial
from tokencx_bank_store import BankStore
from tokencx_core.settings import Settings
from tokencx_core.tasks import Outcome, Task
from tokencx_worker.explainer.batches import BatchExplainer
from tokencx_worker.features.build.build import BuildPlan, build_bank


def figures(explainer: BatchExplainer, task: Task) -> list[float]:
    """The logit of the logo's class, its concepts' summed weights, and whether that class wins."""
    (outcome,) = explainer.run([task])
    assert isinstance(outcome, Outcome), outcome
    found = outcome.explanations[0]
    assert found.concepts is not None and found.logit is not None
    weights = (
        np.asarray(part).sum() for part in (found.concepts.contributions, found.concepts.drop)
    )
    return [found.logit, *weights, outcome.predictions[0][0] == 0]


def measure(trial: Trial, home: Path, rank: int, photos: int) -> str:
    model, bank = trial.spec.name, f"rank-{rank}"
    settings = Settings(home=home, models=(model,))
    if bank not in BankStore(home).names(model):
        build_bank(settings, BuildPlan(trial.training, model, bank, rank=rank))
    explainer, draws = BatchExplainer(settings), random.Random(0)
    explainer.models.load()

    def of(photo: Image.Image) -> list[float]:
        task = Task(np.array(photo), model, (0,), bank=bank, interventions=True, contributions=True)
        return figures(explainer, task)

    # [class, photo, without and with the logo, figure]
    table = np.array(
        [[(of(p), of(logo(p, draws))) for p in own[:photos]] for own in trial.held_out]
    )
    rise, contributions, drop, _ = (table[:, :, 1] - table[:, :, 0]).mean(axis=(0, 1))
    right = 1 - table[1, :, :, 3].mean(axis=0)
    return (
        f"the logit rises by {rise:.2f}, the contributions by {contributions / rise:.2f} of that "
        f"and drop by {drop / rise:.2f}; the other class's accuracy falls from {right[0]:.2f} to "
        f"{right[1]:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rank", type=int, default=4)
    parser.add_argument("--photos", type=int, default=12, help="held out, of each class")
    options = parser.parse_args()
    home = options.work.resolve() / "home"
    folders = [options.data / "birds" / name for name in LOOK_ALIKES]
    for seed in options.seeds:
        trial = make_trial(folders, logo, seed, home, options.work)
        print(f"seed {seed}: {measure(trial, home, options.rank, options.photos)}", flush=True)


if __name__ == "__main__":
    main()

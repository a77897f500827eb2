"""Runs an evaluation of either kind, and reports what its folder holds."""

from pathlib import Path
from typing import Protocol

from tokencx_core.catalog import ModelSpec
from tokencx_core.datasets import Dataset
from tokencx_core.jobs.kinds import KINDS
from tokencx_core.outputs import output_folder
from tokencx_core.schemas.evaluate import EvaluateOptions
from tokencx_worker.features.evaluate.contenders import FindBank
from tokencx_worker.features.evaluate.place.scoring import PlaceEvaluation
from tokencx_worker.features.evaluate.report import Report
from tokencx_worker.features.evaluate.scoring import MapEvaluation
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.cache import PassCache
from tokencx_worker.passes.progress import OnProgress, RunLog, ignore
from tokencx_worker.passes.resuming import alone_in


class Evaluation(Protocol):
    """One kind of evaluation. Making it checks the options, which needs no weights."""

    def read_photos(self, folder: Path) -> Dataset:
        """Read a folder of photos, with the labels and marks that the options name."""

    def check(self, photos: Dataset, log: RunLog) -> None:
        """Warn of what limits the scores of these photos, or raise if they cannot be scored."""

    def score(
        self, model: LoadedModel, photos: Dataset, out: Path, cache: PassCache, log: RunLog
    ) -> None:
        """Compute the scores that `out` lacks, and store each there."""

    def report(self, out: Path) -> Report:
        """Summarize the scores that `out` holds."""


def evaluation(spec: ModelSpec, options: EvaluateOptions, find_bank: FindBank) -> Evaluation:
    """Return the evaluation that the options ask for, or raise `InvalidOption`."""
    if options.kind == "place":
        return PlaceEvaluation(spec, options)
    return MapEvaluation(spec, options, find_bank)


def run(
    model: LoadedModel,
    photos: Dataset,
    options: EvaluateOptions,
    progress: OnProgress = ignore,
    *,
    out: Path,
    find_bank: FindBank = lambda name: None,
    cache: PassCache | None = None,
) -> Report:
    """Score methods on photos. Run again, it computes only the scores that `out` lacks.

    Args:
        model: The model that is explained.
        photos: The photos, with any boxes, masks and keypoints.
        options: The methods and metrics.
        progress: Receives the run's events.
        out: The folder in which the scores gather.
        find_bank: Returns the bank of a name, or for None the default bank if there is one.
        cache: Keeps PLACE's tokens between two seeds and two runs.
    """
    chosen, log = evaluation(model.spec, options, find_bank), RunLog(progress)
    chosen.check(photos, log)
    with output_folder(out, "evaluate", KINDS["evaluate"].files), alone_in(out):
        chosen.score(model, photos, out, cache or PassCache(), log)
    return chosen.report(out)

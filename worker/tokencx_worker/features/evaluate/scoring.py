"""Scores the maps of methods photo by photo, and computes only what the folder lacks."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tokencx_core.catalog import ModelSpec
from tokencx_core.datasets import Dataset, Entry, StoredImage, in_turns, prefetched, read_dataset
from tokencx_core.errors import BucketUnreachable, InvalidOption, TokencxError, option
from tokencx_core.methods import TOKEN_CX
from tokencx_core.schemas.evaluate import EvaluateOptions
from tokencx_worker.features.evaluate.case import Case, NoScore
from tokencx_worker.features.evaluate.contenders import (
    Contender,
    ContenderMapper,
    FindBank,
    choose_contenders,
)
from tokencx_worker.features.evaluate.keypoints import PAIRS
from tokencx_worker.features.evaluate.ledger import (
    EvaluationSetup,
    Ledger,
    Score,
    preprocessing_digest,
)
from tokencx_worker.features.evaluate.metrics import METRICS
from tokencx_worker.features.evaluate.report import Report, map_report
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.cache import PassCache
from tokencx_worker.passes.progress import RunLog, Steps
from tokencx_worker.passes.reading import announce, as_pixels
from tokencx_worker.passes.resuming import digest

_PHOTOS_WITH_KEPT_MAPS = 64
LackingScores = list[tuple[Contender, Score]]


class MapEvaluation:
    def __init__(self, spec: ModelSpec, options: EvaluateOptions, find_bank: FindBank) -> None:
        if not spec.has_head:
            raise InvalidOption(
                f"{spec.name} has no head, and so no class to explain; give it one with "
                "`tokencx models probe`, or score its label-free concepts with "
                f"{option('kind', 'place')}."
            )
        self._spec, self._options = spec, options
        self._others = [Ledger.read(other) for other in options.compare]
        self._metrics = _choose_metrics(options)
        self._contenders = choose_contenders(options.method, spec, find_bank)
        takes_keypoints = any(map(METRICS["keypoints"].takes, self._contenders))
        if "keypoints" in self._metrics and not takes_keypoints:
            raise InvalidOption(f"Keypoints score concepts; add {option('method', TOKEN_CX)}.")

    def read_photos(self, folder: Path) -> Dataset:
        marks, listing = _marks(self._options), self._options.listing
        return read_dataset(folder, self._spec.classes, listing=listing, **marks)

    def score(
        self, model: LoadedModel, photos: Dataset, out: Path, cache: PassCache, log: RunLog
    ) -> None:
        spec, options, contenders = self._spec, self._options, self._contenders
        entries = self._sample(photos)
        setup = EvaluationSetup(
            model=spec.name,
            fingerprint=model.fingerprint,
            preprocessing=preprocessing_digest(spec),
            folder=photos.sources[0].resolve().name,
            target=options.target,
            labels=spec.class_labels,
            activation=spec.activation,
            seed=options.seed,
            device=str(model.backbone.device),
            precision=model.precision,
            methods={each.label: each.setup if each.fits else None for each in contenders},
            metrics={name: METRICS[name].setup(options) for name in self._metrics},
            warnings=log.warnings,
        )
        for bank in filter(None, (contender.bank for contender in contenders)):
            model.check_bank(bank)
        mapper, ledger = ContenderMapper(model, options.seed), Ledger.extend(out, setup)
        todo = [
            list(_lacking(ledger, entry, contenders, self._metrics))
            for entry in prefetched(entries)
        ]
        steps = Steps(log, sum(map(len, todo)), "scores")
        for at, (entry, lacking) in enumerate(zip(entries, todo, strict=True)):
            if not lacking:
                continue
            keeps_maps = at < _PHOTOS_WITH_KEPT_MAPS
            kept = ledger.maps(entry.name, lacking[0][1].stamp) if keeps_maps else None
            for score in _score_photo(options, mapper, entry, lacking, kept):
                ledger.add(score)
                steps.advance()

    def report(self, out: Path) -> Report:
        return map_report(Ledger.read(out), self._others)

    def _sample(self, photos: Dataset) -> list[Entry]:
        return in_turns(photos.entries, self._options.seed)[: self._options.photos]

    def check(self, photos: Dataset, log: RunLog) -> None:
        entries = self._sample(photos)
        announce(photos, log)
        if self._options.target == "true":
            if unknown := [entry.name for entry in entries if entry.class_id is None]:
                raise photos.refusal(
                    f"The true class of {len(unknown)} photos is unknown, such as {unknown[0]}; "
                    "label them by synset, index or label, in folders or a table, or use "
                    f"{option('target', 'predicted')}."
                )
            if several := sum(len(entry.class_ids) > 1 for entry in entries):
                log.warn(f"{several} photos have several classes, and are scored on the first.")
        if len(splits := {entry.split: None for entry in photos.entries if entry.split}) > 1:
            log.warn(f"The splits {', '.join(splits)} are scored together; you may name one.")
        for name in self._metrics:
            if without := sum(not METRICS[name].applies(entry) for entry in entries):
                log.warn(f"{without} of {len(entries)} photos have no {name} to be scored on.")
        for contender in self._contenders:
            if not contender.fits:
                log.warn(f"{contender.label} does not fit {self._spec.name}: n/a.")


def _marks(options: EvaluateOptions) -> dict[str, Any]:
    """Return the annotation files, by the metric that needs each."""
    return {"boxes": options.boxes, "masks": options.masks, "keypoints": options.keypoints}


def _choose_metrics(options: EvaluateOptions) -> list[str]:
    files = _marks(options)
    possible = [name for name in METRICS if files.get(name, True)]
    for name in options.metric:
        if name in files and name not in possible:
            raise InvalidOption(f"The metric {name} needs {option(name)}.")
        if name not in (*METRICS, "all"):
            raise InvalidOption(f"There is no metric {name[:80]!r}; use {', '.join(METRICS)}.")
    wanted = options.metric or ("cost", *files, "sparseness", "curves")
    return [name for name in possible if name in wanted or "all" in wanted]


def _lacking(
    ledger: Ledger, entry: Entry, contenders: list[Contender], metrics: list[str]
) -> Iterator[tuple[Contender, Score]]:
    stamp = digest(entry.digest(), entry.class_id if ledger.setup.target == "true" else None)
    ledger.saw(entry.name, stamp)
    marks = {
        "boxes": digest(sorted({repr((box.corners, box.frame)) for box in entry.boxes})),
        "masks": StoredImage(entry.mask).digest() if entry.mask else "",
        "keypoints": digest(sorted((point.part, point.x, point.y) for point in entry.keypoints)),
    }
    for metric in (name for name in metrics if METRICS[name].applies(entry)):
        for contender in (each for each in contenders if each.fits and METRICS[metric].takes(each)):
            score = Score(
                photo=entry.name,
                stamp=stamp,
                method=contender.label,
                metric=metric,
                setups=(contender.setup, ledger.setup.metrics[metric]),
                marks=marks.get(metric, ""),
            )
            if not ledger.has(score):
                yield contender, score


def _score_photo(
    options: EvaluateOptions,
    mapper: ContenderMapper,
    entry: Entry,
    lacking: LackingScores,
    kept: Path | None,
) -> Iterator[Score]:
    try:
        photo = mapper.model.read(entry)
    except BucketUnreachable:
        raise
    except TokencxError as error:
        yield from (score.model_copy(update={"failure": error.detail}) for _, score in lacking)
        return
    case = Case(options, mapper, photo, kept)
    if kept:
        kept.mkdir(parents=True, exist_ok=True)
        np.save(kept / "pixels.npy", as_pixels(case.pixels, mapper.spec))
    for contender, score in lacking:
        score.target = case.target
        if contender.method == TOKEN_CX:
            score.in_bank = bool(contender.bank and contender.bank.basis(case.target) is not None)
        try:
            values = METRICS[score.metric].measure(case, contender)
            numbers = (value for name, value in values.items() if name != PAIRS)
            if not all(math.isfinite(np.sum(value)) for value in numbers):
                raise NoScore("The score is undefined: the map or the model's output is constant.")
            score.values = values
        except NoScore as error:
            score.failure = str(error)
        except BucketUnreachable:
            raise
        except TokencxError as error:
            score.failure = error.detail
        yield score

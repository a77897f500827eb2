"""A whole evaluation: photo by photo, computing only the scores that its folder lacks."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tokencx_bank_store import BankStore
from tokencx_core.catalog import BUILT_IN, ModelSpec, find_model
from tokencx_core.datasets import Entry, in_turns, read_dataset
from tokencx_core.errors import InvalidOption, TokencxError
from tokencx_core.methods import TOKEN_CX
from tokencx_core.settings import Settings
from tokencx_worker.features.evaluate.case import Case, NoScore
from tokencx_worker.features.evaluate.contenders import (
    Contender,
    ContenderMapper,
    choose_contenders,
)
from tokencx_worker.features.evaluate.keypoints import PAIRS
from tokencx_worker.features.evaluate.ledger import EvaluationSetup, Ledger, Score
from tokencx_worker.features.evaluate.metrics import METRICS
from tokencx_worker.features.evaluate.plan import EvaluationPlan
from tokencx_worker.models.loaded import load_model
from tokencx_worker.passes.progress import Notice, OnProgress, Steps, ignore
from tokencx_worker.passes.reading import announce, load_photo
from tokencx_worker.passes.resuming import alone_in, content_digest, digest

_PHOTOS_WITH_KEPT_MAPS = 64
LackingScores = list[tuple[Contender, Score]]


def evaluate(settings: Settings, plan: EvaluationPlan, on_progress: OnProgress = ignore) -> Ledger:
    spec = find_model(settings.home, plan.model)
    if not spec.has_head:
        raise InvalidOption(
            f"{spec.name} has no head, and so no class to explain; give it one with "
            "`tokencx models probe`, or score its label-free concepts with --kind place."
        )
    metrics = _choose_metrics(plan)
    contenders = choose_contenders(plan.methods, spec, BankStore(settings.home))
    dataset = read_dataset(plan.folder, spec.classes, listing=plan.listing, **_marks(plan))
    entries = in_turns(dataset.entries, plan.seed)[: plan.photos]
    if plan.target == "true" and (unknown := [e.name for e in entries if e.class_id is None]):
        raise dataset.refusal(
            f"The true class of {len(unknown)} photos is unknown, such as {unknown[0]}; label them "
            "by synset, index or label, in folders or a table, or use --target predicted."
        )
    announce(dataset, on_progress)
    warnings = []
    if len(splits := {entry.split: None for entry in dataset.entries if entry.split}) > 1:
        warnings.append(f"The splits {', '.join(splits)} are scored together; you may name one.")
    if plan.target == "true" and (several := sum(len(e.class_ids) > 1 for e in entries)):
        warnings.append(f"{several} photos have several classes, and are scored on the first.")
    for name in metrics:
        if without := sum(not METRICS[name].applies(entry) for entry in entries):
            warnings.append(f"{without} of {len(entries)} photos have no {name} to be scored on.")
    warnings += [f"{c.label} does not fit {spec.name}: n/a." for c in contenders if not c.fits]
    if "keypoints" in metrics and not any(map(METRICS["keypoints"].takes, contenders)):
        raise InvalidOption("Keypoints score concepts; add --method token_cx.")
    for line in warnings:
        on_progress(Notice(line))

    model = load_model(settings, spec, may_be_fast=True)
    setup = EvaluationSetup(
        model=spec.name,
        fingerprint=model.fingerprint,
        preprocessing=preprocessing_digest(spec),
        folder=plan.folder.resolve().name,
        target=plan.target,
        labels=spec.class_labels,
        activation=spec.activation,
        seed=plan.seed,
        device=str(model.backbone.device),
        precision=model.precision,
        methods={each.label: each.setup if each.fits else None for each in contenders},
        metrics={name: METRICS[name].setup(plan) for name in metrics},
    )
    for bank in filter(None, (contender.bank for contender in contenders)):
        model.check_bank(bank)
    mapper = ContenderMapper(spec, model.backbone, plan.seed, model.fast_network)
    with alone_in(plan.out):
        ledger = Ledger.extend(plan.out, setup)
        todo = [list(_lacking(ledger, entry, contenders, metrics)) for entry in entries]
        steps = Steps(on_progress, sum(map(len, todo)), "scores")
        for at, (entry, lacking) in enumerate(zip(entries, todo, strict=True)):
            kept = None
            if lacking and at < _PHOTOS_WITH_KEPT_MAPS:
                kept = ledger.maps(entry.name, lacking[0][1].stamp)
            for score in (
                _score_photo(settings, plan, mapper, entry, lacking, kept) if lacking else ()
            ):
                ledger.add(score)
                steps.advance()
    return ledger


def preprocessing_digest(spec: ModelSpec) -> str:
    """A model can be added again, with the same name and weights and another view of a photo."""
    if spec.name in BUILT_IN:
        return ""
    return digest(spec.size, spec.crop, spec.resample, spec.mean, spec.std)


def _marks(plan: EvaluationPlan) -> dict[str, Any]:
    """The files of what people marked, by the metric that needs each."""
    return {"boxes": plan.boxes, "masks": plan.masks, "keypoints": plan.keypoints}


def _choose_metrics(plan: EvaluationPlan) -> list[str]:
    files = _marks(plan)
    possible = [name for name in METRICS if files.get(name, True)]
    for name in plan.metrics:
        if name in files and name not in possible:
            raise InvalidOption(f"The metric {name} needs --{name}.")
        if name not in (*METRICS, "all"):
            raise InvalidOption(f"There is no metric {name[:80]!r}; use {', '.join(METRICS)}.")
    wanted = plan.metrics or ("cost", *files, "sparseness", "curves")
    return [name for name in possible if name in wanted or "all" in wanted]


def _lacking(
    ledger: Ledger, entry: Entry, contenders: list[Contender], metrics: list[str]
) -> Iterator[tuple[Contender, Score]]:
    stamp = digest(
        content_digest(entry.path), entry.class_id if ledger.setup.target == "true" else None
    )
    ledger.saw(entry.name, stamp)
    marks = {
        "boxes": digest(sorted({repr((box.corners, box.frame)) for box in entry.boxes})),
        "masks": content_digest(entry.mask) if entry.mask else "",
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
    settings: Settings,
    plan: EvaluationPlan,
    mapper: ContenderMapper,
    entry: Entry,
    lacking: LackingScores,
    kept: Path | None,
) -> Iterator[Score]:
    try:
        photo = load_photo(settings, entry.path, mapper.spec.photo_side)
    except TokencxError as error:
        yield from (score.model_copy(update={"failure": error.detail}) for _, score in lacking)
        return
    case = Case(plan, mapper, entry, photo, kept)
    if kept:
        kept.mkdir(parents=True, exist_ok=True)
        np.save(kept / "pixels.npy", case.pixels)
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
        except (NoScore, InvalidOption) as error:
            score.failure = str(error)
        yield score

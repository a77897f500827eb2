"""Builds a bank one class at a time. A stored build saves each class, so that it can resume."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from tokencx_bank_store import BankConfig, BankStore, Draft
from tokencx_bank_store.memory import ConceptBank, MemoryBank
from tokencx_core.catalog import ModelSpec
from tokencx_core.datasets import ClassPhotos, Dataset, by_class, listing_digest, whole
from tokencx_core.errors import InvalidOption
from tokencx_core.methods import require_concepts
from tokencx_core.recipes import Scope, check_kind
from tokencx_core.schemas.build import BuildOptions
from tokencx_worker.features.build.borrowing import Lending
from tokencx_worker.features.build.exemplars import Sized
from tokencx_worker.features.build.fitting import FittedClass, Fitter, TokenCxFitter
from tokencx_worker.features.build.place import PlaceFitter
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.checks import finite
from tokencx_worker.passes.progress import LeftOut, OnProgress, Progress, RunLog, ignore
from tokencx_worker.passes.reading import announce

FITTERS: dict[str, Callable[[LoadedModel, Sequence[ClassPhotos], BuildOptions], Fitter]] = {
    "token_cx": TokenCxFitter,
    "place": PlaceFitter,
}


@dataclass(frozen=True)
class BuildResult:
    bank: ConceptBank
    warnings: list[str]


def run(
    model: LoadedModel,
    photos: Dataset,
    options: BuildOptions,
    progress: OnProgress = ignore,
    *,
    groups: Sequence[ClassPhotos] | None = None,
    store: BankStore | None = None,
    name: str = "bank",
    job: str | None = None,
) -> BuildResult:
    """Fit a bank of concepts to photos.

    Args:
        model: The model whose concepts are fitted.
        photos: The photos, with their labels.
        options: What to fit. `activate` and `suggest_names` are left to the caller.
        progress: Receives the build's events.
        groups: The photos of each class, if they are not simply the labelled training photos.
        store: Where the bank is stored. A stored build resumes when it is run again. With None
            the result is a `MemoryBank`.
        name: The bank's name.
        job: The id of the job that builds the bank, which the bank records.
    """
    spec, log = model.spec, RunLog(progress)
    check_kind(spec, dict(options))
    require_concepts(spec)
    if groups is None:
        groups = class_groups(photos, spec, options.scope if options.kind == "place" else "classes")
    announce(photos, log)
    fitter = FITTERS[options.kind](model, groups, options)
    config = BankConfig(
        format_version=fitter.format_version,
        model=spec.name,
        kind=options.kind,
        recipe=fitter.recipe,
        rank=fitter.rank,
        block=spec.block,
        fingerprint=model.fingerprint,
        provenance={
            "weights": spec.repository,
            "per_class": fitter.per_class,
            "seed": options.seed,
            "crops": options.crops,
            "listing_sha256": listing_digest(groups, fitter.per_class, options.seed),
            "precision": model.precision,
            **fitter.provenance,
        },
    )
    with _draft(spec, store, name, config) as (draft, scratch):
        for class_id, fit in _fit_classes(model, fitter, groups, draft.done, scratch, log):
            if options.crops:
                draft.crops.write(class_id, fit.strongest.shots(model.reader, spec, log), spec)
            draft.add_class(class_id, fit.basis, fit.strongest.exemplars(), fit.diagnostics)
        if not draft.done:
            raise InvalidOption(f"{photos} has no usable photo; add some.")
        bank = draft.finish(
            {
                "source": ", ".join(source.resolve().name for source in photos.sources),
                "built_at": datetime.now(UTC).isoformat(timespec="seconds"),
                "device": model.network.device.type,
                "versions": {name: version(name) for name in ("tokencx", "torch", "timm")},
                **({"job": job} if job else {}),
            }
        )
    return BuildResult(bank, log.warnings)


def class_groups(photos: Dataset, spec: ModelSpec, scope: Scope | None) -> list[ClassPhotos]:
    """Group photos by class, or all as one. With no scope, by class if any has a known label."""
    if scope == "classes" or (scope is None and any(entry.class_ids for entry in photos.entries)):
        return by_class(photos, spec.classes)
    return [whole(photos)]


@contextmanager
def _draft(
    spec: ModelSpec, store: BankStore | None, name: str, config: BankConfig
) -> Iterator[tuple[Draft | MemoryBank, Path]]:
    """Open the bank under construction, with a folder for files that the build then deletes."""
    if store is None:
        with TemporaryDirectory(prefix="tokencx-") as scratch:
            yield MemoryBank(spec, name, config), Path(scratch)
    else:
        with store.draft(spec, name, config) as draft:
            yield draft, draft.scratch


def _fit_classes(
    model: LoadedModel,
    fitter: Fitter,
    groups: Sequence[ClassPhotos],
    done: set[int],
    scratch: Path,
    log: RunLog,
) -> Iterator[tuple[int, FittedClass]]:
    """Yield each class that is not `done`. Those that borrow come last, after all lenders."""
    sizes = [min(fitter.per_class, len(group.entries)) for group in groups]
    starts, lending = [0, *accumulate(sizes)], Lending(scratch)

    def report(at: int, count: int, stage: str = "") -> None:
        label = ": ".join(filter(None, (groups[at].info.label, stage)))
        log(Progress(label, starts[at] + count, starts[-1]))

    for at, group in enumerate(groups):
        class_id, label = group.info.class_id, group.info.label
        if class_id not in done and not lending.is_waiting(class_id):
            photos, rows = _read_class(model, fitter, group, sizes[at], partial(report, at), log)
            if not rows.any():
                reason = f"{label} was left out: none of its photos is readable and shows evidence."
                log(LeftOut(group.place, reason, label=label))
            elif not (fitter.borrows and lending.add(class_id, rows, photos)):
                yield class_id, fitter.fit(class_id, rows, photos, partial(report, at, len(photos)))
        report(at, sizes[at])
    for group in groups:
        if (class_id := group.info.class_id) not in done and lending.is_waiting(class_id):
            assert isinstance(fitter, TokenCxFitter)
            log(Progress(f"{group.info.label}: borrowing", starts[-1], starts[-1]))
            photos, rows = lending.kept(class_id, group.entries)
            yield class_id, fitter.fit_with(lending.loan(class_id), rows, photos)


def _read_class(
    model: LoadedModel,
    fitter: Fitter,
    group: ClassPhotos,
    most: int,
    report: Callable[[int], None],
    log: RunLog,
) -> tuple[list[Sized], Tensor]:
    """Return a class's readable photos, and on the host what the fitter reads from each."""
    photos: list[Sized] = []
    rows = torch.empty(0)
    for batch in model.batches(group.photos(fitter.seed), log, most):
        found = finite(fitter.read(group.info.class_id, [photo.input for photo in batch]))
        if not photos:
            rows = torch.empty(most, *found.shape[1:])
        rows[len(photos) : len(photos) + len(batch)] = found
        photos += [(photo.entry, photo.size) for photo in batch]
        report(len(photos))
    return photos, rows[: len(photos)]

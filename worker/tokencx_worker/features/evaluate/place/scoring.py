"""Scores PLACE's concepts seed by seed and class by class, and computes only what is lacking."""

import hashlib
import os
import time
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import torch

from tokencx_core.catalog import ModelSpec
from tokencx_core.classes import EVERY_CLASS
from tokencx_core.datasets import ClassPhotos, Dataset, listing_digest, scoped
from tokencx_core.errors import InvalidOption
from tokencx_core.methods import require_concepts
from tokencx_core.recipes import check_kind
from tokencx_core.schemas.evaluate import EvaluateOptions
from tokencx_core.writes import write_atomically
from tokencx_worker.engine.concepts.place.tokens import Split, Tokens
from tokencx_worker.features.build.fitting import PER_CLASS
from tokencx_worker.features.build.place import GROUP, PHOTOS_FOR_ALL, default_rank
from tokencx_worker.features.build.run import class_groups
from tokencx_worker.features.evaluate.ledger import (
    PlaceLedger,
    PlaceScore,
    PlaceSetup,
    preprocessing_digest,
    read_run,
    require_same,
)
from tokencx_worker.features.evaluate.place.summary import place_report
from tokencx_worker.features.evaluate.place.trial import FOLDS, METHODS, METRICS, Trial
from tokencx_worker.features.evaluate.report import Report
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.cache import PassCache, Tensors
from tokencx_worker.passes.checks import finite
from tokencx_worker.passes.progress import LeftOut, RunLog, Steps
from tokencx_worker.passes.reading import Input, announce

_LEAST_PHOTOS = 2 * FOLDS
_TOO_FEW = f"PLACE is scored on {_LEAST_PHOTOS} readable photos a class, or more."
_NEED_A_HEAD = ("kl", "agreement", "importance")
_SECONDS_BETWEEN_SAVES = 5  # each one writes all scores


class PlaceEvaluation:
    def __init__(self, spec: ModelSpec, options: EvaluateOptions) -> None:
        require_concepts(spec)
        check_kind(spec, {"kind": "place", "scope": options.scope})
        self._spec, self._options = spec, options
        # The KL fit is the reference of agreement, and too slow to repeat for every fold.
        self._pairs = [
            (method, metric)
            for method in _choose("method", options.method, METHODS, spec)
            for metric in _choose("metric", options.metric, tuple(METRICS), spec)
            if method != "kl" or metric not in ("stability", "agreement")
        ]
        if not self._pairs:
            raise InvalidOption("kl gets no score for stability or agreement; add another method.")

    def read_photos(self, folder: Path) -> Dataset:
        return scoped(folder, self._spec.classes, self._options.scope)[0]

    def check(self, photos: Dataset, log: RunLog) -> None:
        groups = class_groups(photos, self._spec, self._options.scope)
        largest = max(len(group.entries) for group in groups)
        announce(photos, log)  # grouping adds to the notes
        if min(largest, self._options.photos or largest) < _LEAST_PHOTOS:
            raise InvalidOption(_TOO_FEW)

    @torch.no_grad()
    def score(
        self, model: LoadedModel, photos: Dataset, out: Path, cache: PassCache, log: RunLog
    ) -> None:
        spec, options = self._spec, self._options
        groups = class_groups(photos, spec, options.scope)
        ledger = self._resume(model, photos, groups, out)
        split, most = Split(model.network, spec.block, GROUP, spec.activation), ledger.setup.photos

        def pooled(inputs: list[Input]) -> list[Tensors]:
            def run(missing: list[int]) -> list[Tensors]:
                found = split.pool(finite(model.tokens([inputs[at] for at in missing], spec.block)))
                return [photo._asdict() for photo in found.parts(1)]

            return cache.rows((model.identity, "pooled", spec.block, GROUP), inputs, run)

        def tokens_of(group: ClassPhotos) -> Tokens | None:
            batches = model.batches(group.photos(options.seed), log, most)
            rows = [row for batch in batches for row in pooled([own.input for own in batch])]
            if len(rows) < _LEAST_PHOTOS:
                label = group.info.label
                log(LeftOut(group.place, f"{label} was left out. {_TOO_FEW}", label=label))
                return None
            parts = (torch.cat([row[name] for row in rows]) for name in Tokens._fields)
            return Tokens(*(part.to(split.network.device) for part in parts))

        usable, prefixes, steps = [], [], Steps(log, len(groups), "classes")
        for group in groups:
            if tokens := tokens_of(group):
                usable.append(group)
                prefixes.append(tokens.prefix.mean(dim=0))
            steps.advance()
        if not usable:
            raise InvalidOption(_TOO_FEW)

        neutral, saved_at = torch.stack(prefixes).mean(dim=0), time.monotonic()
        known = {(r.class_id, r.seed, r.method, r.metric) for r in ledger.records}
        todo = [
            (group, seed, [p for p in self._pairs if (group.info.class_id, seed, *p) not in known])
            for seed in range(options.seed, options.seed + options.seeds)
            for group in usable
        ]
        steps = Steps(log, sum(len(lacking) for _, _, lacking in todo), "scores")
        try:
            for group, seed, lacking in todo:
                if not lacking or not (tokens := tokens_of(group)):
                    continue
                info, count = group.info, len(tokens.groups)
                trial = Trial(split, tokens, neutral, info.class_id, ledger.setup.rank, seed)
                for method, metric in lacking:
                    ledger.records.append(
                        PlaceScore(
                            class_id=info.class_id,
                            label=info.label,
                            photos=count,
                            seed=seed,
                            method=method,
                            metric=metric,
                            values=METRICS[metric](trial, method),
                        )
                    )
                    if time.monotonic() > saved_at + _SECONDS_BETWEEN_SAVES:
                        _save(ledger, log, out)
                        saved_at = time.monotonic()
                    steps.advance()
        finally:
            if len(ledger.records) > len(known):
                _save(ledger, log, out)

    def report(self, out: Path) -> Report:
        return place_report(read_run(out, PlaceLedger))

    def _resume(
        self, model: LoadedModel, photos: Dataset, groups: list[ClassPhotos], out: Path
    ) -> PlaceLedger:
        """Return the folder's scores, which must have the same setup, or an empty ledger."""
        spec, options, for_all = self._spec, self._options, groups[0].info == EVERY_CLASS
        most = options.photos or (PHOTOS_FOR_ALL * FOLDS // (FOLDS - 1) if for_all else PER_CLASS)
        fitted = min(most, len(groups[0].entries)) * (FOLDS - 1) // FOLDS
        stored = read_run(out, PlaceLedger) if (out / "run.json").exists() else None
        is_first_version = stored is not None and stored.format_version == 1
        listing = (
            _names_and_sizes(groups)
            if is_first_version
            else listing_digest(groups, most, options.seed)
        )
        setup = PlaceSetup(
            model=spec.name,
            fingerprint=model.fingerprint,
            preprocessing=preprocessing_digest(spec),
            folder=photos.sources[0].resolve().name,
            listing=listing[:16],
            scope="all" if for_all else "classes",
            photos=most,
            rank=options.rank or default_rank(fitted, for_all=for_all),
            block=spec.block,
            seed=options.seed,
            precision=model.precision,
        )
        if stored is None:
            return PlaceLedger(setup=setup)
        require_same(
            out, stored.setup, setup, sorted(PlaceSetup.model_fields, key="listing".__eq__)
        )
        return stored


def _save(ledger: PlaceLedger, log: RunLog, out: Path) -> None:
    ledger.warnings = log.warnings
    write_atomically(out / "run.json", ledger.model_dump_json().encode())


def _names_and_sizes(groups: Sequence[ClassPhotos]) -> str:
    """Return the digest of the photos that version 1 of `run.json` holds."""
    digest = hashlib.sha256()
    for group in groups:
        for entry in group.entries:
            size = entry.path.stat().st_size if entry.path.exists() else -1
            name = PurePosixPath(group.place.name, group.name_of(entry))
            digest.update(os.fsencode(f"{name}\0{size}\0"))
    return digest.hexdigest()


def _choose(what: str, asked: Sequence[str], known: Sequence[str], spec: ModelSpec) -> list[str]:
    """Return the names asked for, or by default those that need no head, which are quick."""
    for name in asked:
        if name not in (*known, "all"):
            raise InvalidOption(f"PLACE has no {what} {name[:80]!r}; use {', '.join(known)}.")
        if name in _NEED_A_HEAD and not spec.has_head:
            raise InvalidOption(
                f"The {what} {name} needs a head; give {spec.name} one with `tokencx models probe`."
            )
    if asked and "all" not in asked:
        return [name for name in known if name in asked]
    return [name for name in known if name not in _NEED_A_HEAD or (asked and spec.has_head)]

"""A whole PLACE evaluation: class by class and seed by seed, computing only what is lacking."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch

from tokencx_core.catalog import ModelSpec, find_model
from tokencx_core.classes import EVERY_CLASS
from tokencx_core.datasets import ClassPhotos, Entry, listing_digest, scoped
from tokencx_core.errors import InvalidOption
from tokencx_core.methods import require_concepts
from tokencx_core.recipes import Scope, check_kind
from tokencx_core.settings import Settings
from tokencx_core.tasks import Pixels
from tokencx_worker.engine.concepts.place.tokens import Split, Tokens
from tokencx_worker.features.build.place import GROUP, PHOTOS_FOR_ALL, default_rank
from tokencx_worker.features.evaluate.place.ledger import PlaceLedger, PlaceScore, PlaceSetup
from tokencx_worker.features.evaluate.place.trial import FOLDS, METHODS, METRICS, Trial
from tokencx_worker.features.evaluate.run import preprocessing_digest
from tokencx_worker.models.loaded import LoadedModel, load_model
from tokencx_worker.passes.progress import OnProgress, Progress, Skipped, Steps, ignore
from tokencx_worker.passes.reading import Reader, announce, readable
from tokencx_worker.passes.resuming import TensorCache, alone_in, content_digest, digest

SEEDS = 3
_LEAST_PHOTOS = 2 * FOLDS
_NEED_A_HEAD = ("kl", "agreement", "importance")


@dataclass(frozen=True)
class PlacePlan:
    folder: Path
    model: str
    out: Path
    methods: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    scope: Scope | None = None
    rank: int | None = None
    photos: int | None = None  # for each class, the held-out fifth included
    seeds: int = SEEDS
    seed: int = 0  # chooses the photos, and is the first of the seeds
    tokens: Path | None = None  # where they are kept, if not in `out`


def evaluate_place(
    settings: Settings, plan: PlacePlan, on_progress: OnProgress = ignore
) -> PlaceLedger:
    spec = find_model(settings.home, plan.model)
    require_concepts(spec)
    check_kind(spec, {"kind": "place", "scope": plan.scope})
    methods = _choose("method", plan.methods, METHODS, spec)
    metrics = _choose("metric", plan.metrics, tuple(METRICS), spec)
    # The KL fit is the reference of agreement, and too dear to repeat for every fold.
    pairs = [
        (a, b) for a in methods for b in metrics if a != "kl" or b not in ("stability", "agreement")
    ]
    if not pairs:
        raise InvalidOption("kl gets no score for stability or agreement; add another method.")
    dataset, groups = scoped(plan.folder, spec.classes, plan.scope)
    announce(dataset, on_progress)
    for_all = groups[0].info == EVERY_CLASS
    most = plan.photos or (PHOTOS_FOR_ALL * FOLDS // (FOLDS - 1) if for_all else 100)
    sizes = [min(most, len(group.entries)) for group in groups]
    too_few = InvalidOption(f"PLACE is scored on {_LEAST_PHOTOS} readable photos a class, or more.")
    if max(sizes) < _LEAST_PHOTOS:
        raise too_few

    model = load_model(settings, spec, may_be_fast=True)
    setup = PlaceSetup(
        model=spec.name,
        fingerprint=model.fingerprint,
        preprocessing=preprocessing_digest(spec),
        folder=plan.folder.resolve().name,
        listing=listing_digest(groups)[:16],
        scope="all" if for_all else "classes",
        photos=most,
        rank=plan.rank or default_rank(sizes[0] * (FOLDS - 1) // FOLDS, for_all=for_all),
        block=spec.block,
        seed=plan.seed,
        precision=model.precision,
    )
    split = Split(model.network, spec.block, GROUP, spec.activation)
    reader = Reader(settings, spec, model.batch)
    with alone_in(plan.out), torch.no_grad():
        found = PlaceLedger.resume(plan.out, setup)
        kept = _KeptTokens(plan.tokens or plan.out / "tokens", setup, model, reader, split)
        usable: list[tuple[ClassPhotos, list[str]]] = []
        for at, group in enumerate(groups):
            keys = []
            for key in islice(kept.keys(group.photos(plan.seed), on_progress), most):
                keys.append(key)
                on_progress(Progress(group.info.label, sum(sizes[:at]) + len(keys), sum(sizes)))
            if len(keys) < _LEAST_PHOTOS:
                on_progress(Skipped(group.place, too_few.detail))
            else:
                usable.append((group, keys))
        if not usable:
            raise too_few

        known = {(r.class_id, r.seed, r.method, r.metric) for r in found.records}
        todo = {
            (at, seed): [p for p in pairs if (group.info.class_id, seed, *p) not in known]
            for seed in range(plan.seed, plan.seed + plan.seeds)
            for at, (group, _) in enumerate(usable)
        }
        neutral = torch.stack([kept.load(keys).prefix.mean(dim=0) for _, keys in usable]).mean(0)
        steps = Steps(on_progress, sum(map(len, todo.values())), "scores")
        for (at, seed), lacking in filter(lambda item: item[1], todo.items()):
            info, keys = usable[at][0].info, usable[at][1]
            trial = Trial(split, kept.load(keys), neutral, info.class_id, setup.rank, seed)
            for method, metric in lacking:
                record = PlaceScore(
                    class_id=info.class_id,
                    label=info.label,
                    photos=len(keys),
                    seed=seed,
                    method=method,
                    metric=metric,
                    values=METRICS[metric](trial, method),
                )
                found.records.append(record)
                found.save(plan.out)
                steps.advance()
    return found


def _choose(what: str, asked: Sequence[str], known: Sequence[str], spec: ModelSpec) -> list[str]:
    """By default those that need no head, which are the quick ones too."""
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


class _KeptTokens:
    """Each photo's pooled tokens in a file, named by all that they depend on."""

    def __init__(
        self, folder: Path, setup: PlaceSetup, model: LoadedModel, reader: Reader, split: Split
    ) -> None:
        self._cache, self._model = TensorCache(folder), model
        self._reader, self._split = reader, split
        fast = ["fast"] if setup.precision == "fast" else []
        self._origin = setup.fingerprint, setup.preprocessing, setup.block, GROUP, *fast

    def keys(self, photos: Sequence[Entry], on_progress: OnProgress) -> Iterator[str]:
        """One for each readable photo, whose tokens are made when it is asked for."""
        for key, pixels in readable(photos, self._read, on_progress):
            if pixels is not None:
                tokens = self._split.pool(self._model.tokens([pixels], self._split.block))
                self._cache.put(key, tokens._asdict())
            yield key

    def load(self, keys: Sequence[str]) -> Tokens:
        parts, device = [self._cache.find(key) or {} for key in keys], self._split.vit.device
        return Tokens(*(torch.cat([p[name] for p in parts]).to(device) for name in Tokens._fields))

    def _read(self, photo: Entry) -> tuple[str, Pixels | None]:
        """The pixels, unless the tokens are there already."""
        key = digest(1, content_digest(photo.path), self._origin)
        return key, None if self._cache.find(key) else self._reader.sample(photo)[1]

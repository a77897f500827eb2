"""From a folder of photos to a token file. Finished photos wait in `OUT.partial/` for a resume."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokencx_core.datasets import ClassPhotos, Dataset, Entry, by_label, list_photos, read_dataset
from tokencx_core.errors import InvalidOption, option
from tokencx_core.tasks import Pixels
from tokencx_worker.features.statistics import average
from tokencx_worker.features.tokens.context import RunContext, draws_from
from tokencx_worker.features.tokens.inputs.file import (
    LEAST_IMAGES,
    NO_CONCEPT,
    TEST,
    TRAIN,
    PixelRange,
    TokenFile,
    digest_of,
    read_tokens,
    split_of,
)
from tokencx_worker.features.tokens.inputs.vit import Vit, k_means
from tokencx_worker.features.tokens.inputs.vq import Vq
from tokencx_worker.passes.cache import PassCache, Tensors
from tokencx_worker.passes.progress import RunLog, Steps
from tokencx_worker.passes.reading import PhotoReader, announce, readable
from tokencx_worker.passes.resuming import digest

FIT_PATCHES = 100_000  # that k-means sees
REDRAWN = 16  # photos that a VQModel decodes again, to show what its tokens lose

Encoder = Vit | Vq


@dataclass(frozen=True)
class _Item:
    entry: Entry
    label: int
    identity: str  # a digest of the pixels


@dataclass(frozen=True)
class _Encoding:
    context: RunContext
    encoder: Encoder
    dataset: Dataset
    cache: PassCache
    log: RunLog

    def pixels(self, entry: Entry) -> Pixels:
        encoder = self.encoder
        return encoder.pixels(self.context.photo(entry, encoder.side, encoder.bit_depth))

    def readable(self, groups: dict[int, list[Entry]], most: int | None) -> list[_Item]:
        """Return up to `most` photos of each label. The next photo replaces an unreadable one."""
        items: list[_Item] = []
        total = sum(len(entries[:most]) for entries in groups.values())
        announce(self.dataset, self.log)
        steps = Steps(self.context.on_progress, total, "photos read")
        for label, entries in groups.items():
            found = readable(entries, partial(self._item, label), self.log, most)
            for item in islice(found, most):
                items.append(item)
                steps.advance()
        return items

    def _item(self, label: int, entry: Entry) -> _Item:
        encoder, reader = self.encoder, PhotoReader.of(self.context.settings)
        pixels = encoder.pixels(reader.photo(entry, encoder.side, encoder.bit_depth))
        return _Item(entry, label, digest_of(torch.from_numpy(pixels)))

    def labelled(
        self, groups: list[ClassPhotos], per_class: int | None, seed: int
    ) -> tuple[list[_Item], Tensor]:
        items = self.readable(dict(enumerate(group.photos(seed) for group in groups)), per_class)
        for label, group in enumerate(groups):
            if len({item.identity for item in items if item.label == label}) < LEAST_IMAGES:
                raise InvalidOption(
                    f"{group} gives under {LEAST_IMAGES} different, readable photos; "
                    "add some, or move it away."
                )
        labels = torch.tensor([item.label for item in items])
        return items, split_of(labels, [item.identity for item in items], seed)

    def features(self, item: _Item, *, keep: bool = False) -> Tensor:
        def compute() -> Tensors:
            return {"features": self.encoder.features(self.pixels(item.entry)).cpu()}

        key = digest(("features", self.encoder.source.model_dump_json(), item.identity))
        found = self.cache.get(key, compute) if keep else self.cache.find(key) or compute()
        return found["features"]

    def file(
        self,
        items: list[_Item],
        codebook: Tensor,
        measure: Callable[[int, Tensor, Tensor], Tensors] = lambda at, features, grid: {},
        split: Tensor | None = None,
    ) -> tuple[TokenFile, list[Tensors]]:
        """Encode the photos. What `measure` returns for each one is cached with its grid."""

        def encode(at: int) -> Tensors:
            features = self.features(items[at])
            grid, distances = quantise(self.encoder, features, codebook)
            return {"grid": grid, "distances": distances, **measure(at, features, grid)}

        setup = self.encoder.source.model_dump_json(), digest_of(codebook)
        found = []
        steps = Steps(self.context.on_progress, len(items), "photos encoded")
        for at, item in enumerate(items):
            part = None if split is None else int(split[at])
            found.append(self.cache.get(digest((setup, item.identity, part)), partial(encode, at)))
            steps.advance()
        return TokenFile(
            torch.stack([each["grid"] for each in found]),
            codebook,
            torch.tensor([item.label for item in items]),
            split=split,
            distances=torch.stack([each["distances"] for each in found]),
            photos=tuple(item.entry.relative for item in items),
            folder=self.dataset.folder.resolve(),
            source=self.encoder.source,
            warnings=tuple(self.log.warnings),
        ), found


def from_vit(
    context: RunContext,
    folder: Path,
    out: Path,
    model: str,
    *,
    block: int | None = None,
    entries: int = 1024,
    per_class: int | None = None,
    seed: int = 0,
) -> TokenFile:
    """Encode photos with a k-means codebook that is fitted to the training photos' tokens."""
    dataset, groups = _concepts(folder)
    with _resumable(out) as cache:
        vit = Vit(context, model, block)
        job = _Encoding(context, vit, dataset, cache, RunLog(context.on_progress))
        items, split = job.labelled(groups, per_class, seed)
        training = (split == TRAIN).nonzero()[:, 0]
        positions = math.prod(vit.grid)
        order = torch.randperm(len(training), generator=draws_from(seed))
        wanted = math.ceil(max(FIT_PATCHES, 10 * entries) / positions)
        fitted = [items[at] for at in training[order[:wanted]].tolist()]
        if len(fitted) * positions < entries:
            raise InvalidOption(
                f"The training photos have {len(fitted) * positions} patches, too few for "
                f"{entries} entries; lower {option('entries')}, or add photos."
            )

        def fit() -> Tensors:
            patches, prefix = torch.empty(len(fitted), positions, vit.spec.channels), []
            steps = Steps(context.on_progress, len(fitted), "photos for the codebook")
            for at, item in enumerate(fitted):
                features = job.features(item, keep=True)
                patches[at] = features[vit.prefix :]
                prefix.append(features[: vit.prefix].clone())
                steps.advance()
            context.say(f"Fitting {entries} entries to {len(fitted) * positions} patches.")
            centres = k_means(patches.flatten(0, 1), entries, seed)
            return {"codebook": centres, "prefix": torch.stack(prefix).mean(dim=0)}

        setup = vit.source.model_dump_json(), entries, seed
        means = cache.get(digest((setup, [item.identity for item in fitted])), fit)

        def predict(at: int, features: Tensor, grid: Tensor) -> Tensors:
            if split[at] != TEST or not vit.spec.has_head:
                return {}
            patches = means["codebook"][grid.flatten()]
            quantised = [torch.cat([p, patches]) for p in (features[: vit.prefix], means["prefix"])]
            plain, *others = vit.predictions(torch.stack([features, *quantised]))
            return {"changed": others[0] != plain, "changed_without_prefix": others[1] != plain}

        file, found = job.file(items, means["codebook"], predict, split)
        costs = {name: _mean(found, name) for name in ("changed", "changed_without_prefix")}
        measured = costs if vit.spec.has_head else None
        file = replace(file, concepts=tuple(group.label for group in groups), quantisation=measured)
        file.write(out)
    return file


def from_vq(
    context: RunContext,
    folder: Path,
    out: Path,
    model: str,
    *,
    size: int = 256,
    pixel_range: PixelRange | None = None,
    per_class: int | None = None,
    seed: int = 0,
) -> TokenFile:
    dataset, groups = _concepts(folder)
    with _resumable(out) as cache:
        vq = Vq(model, context.device, size, pixel_range)
        job = _Encoding(context, vq, dataset, cache, RunLog(context.on_progress))
        items, split = job.labelled(groups, per_class, seed)
        redrawn = torch.randperm(len(items), generator=draws_from(seed))[:REDRAWN].tolist()

        def redraw(at: int, features: Tensor, grid: Tensor) -> Tensors:
            if at not in redrawn:
                return {}
            error = np.asarray(vq.decode(grid), np.float64) - job.pixels(items[at].entry)
            return {"psnr": torch.tensor(10 * math.log10(255**2 / max((error**2).mean(), 1e-3)))}

        file, found = job.file(items, vq.codebook, redraw, split)
        file = replace(
            file,
            concepts=tuple(group.label for group in groups),
            quantisation={"psnr": _mean(found, "psnr")},
        )
        file.write(out)
    return file


def encode_like(context: RunContext, folder: Path, out: Path, like: Path) -> TokenFile:
    """Encode unlabelled photos with the codebook of another token file."""
    known, dataset = read_tokens(like), list_photos(folder)
    with _resumable(out) as cache:
        job = _Encoding(
            context, encoder_of(context, known), dataset, cache, RunLog(context.on_progress)
        )
        if not (items := job.readable({NO_CONCEPT: dataset.entries}, None)):
            raise InvalidOption(f"{folder} holds no readable photo.")
        file, _ = job.file(items, known.codebook)
        file.write(out)
    return file


def encoder_of(context: RunContext, file: TokenFile) -> Encoder:
    if (source := file.source) is None:
        raise InvalidOption(
            "The token file was not made by from-vit or from-vq, so tokencx cannot encode photos "
            "for it; have the generator write another token file."
        )
    encoder = (
        Vit(context, source.model, source.block)
        if source.kind == "vit"
        else Vq(source.model, context.device, source.size, source.pixel_range)
    )
    if encoder.source.fingerprint != source.fingerprint:
        raise InvalidOption(
            f"The weights of {source.model} have changed since the token file was made; "
            "restore them, or make the file again."
        )
    return encoder


def quantise(encoder: Encoder, features: Tensor, codebook: Tensor) -> tuple[Tensor, Tensor]:
    """Return each patch's nearest entry and its distance, both as [rows, columns]."""
    distances, nearest = torch.cdist(features[encoder.prefix :].cpu(), codebook).min(dim=1)
    return nearest.view(encoder.grid), distances.view(encoder.grid)


def _concepts(folder: Path) -> tuple[Dataset, list[ClassPhotos]]:
    dataset = read_dataset(folder)
    try:
        return dataset, by_label(dataset, numbers_by_size=False)
    except InvalidOption as error:
        cure = "`tokencx tokens encode` takes photos that have no concept."
        raise InvalidOption(f"{error.message} {cure}") from None


@contextmanager
def _resumable(out: Path) -> Iterator[PassCache]:
    if os.path.lexists(out):
        raise InvalidOption(f"{out} exists already; delete it, or give another {option('out')}.")
    out.parent.mkdir(parents=True, exist_ok=True)
    cache = PassCache(out.with_name(f"{out.name}.partial"))
    yield cache
    cache.clear()


def _mean(found: list[Tensors], name: str) -> dict[str, Any] | None:
    values = {str(at): float(each[name]) for at, each in enumerate(found) if name in each}
    return asdict(average(values, median=False)) if values else None

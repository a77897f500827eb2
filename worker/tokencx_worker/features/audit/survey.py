"""One forward pass over every photo, and all that later steps of an audit read from it."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import layer_norm, normalize

from tokencx_core.datasets import Entry
from tokencx_core.errors import BucketUnreachable, NotFound, TokencxError
from tokencx_core.tasks import Floats, Pixels
from tokencx_worker.engine.networks.omission import logits_without
from tokencx_worker.engine.networks.split import SplitNetwork
from tokencx_worker.explainer import ModelExplainer
from tokencx_worker.features.audit.pasting import Editable, as_editable, as_input
from tokencx_worker.features.audit.properties import measure_file, measure_pixels
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.cache import PassCache, Tensors, cache_key, input_digest
from tokencx_worker.passes.checks import finite
from tokencx_worker.passes.progress import OnProgress, Progress, ignore
from tokencx_worker.passes.reading import Input, as_pixels, batches
from tokencx_worker.validation.duplicates import large_array, layout_of

MIDDLE = 0.6  # of each side: the middle of a photo, where objects usually are
_SIMILAR_CLASSES = 9
_RECENT_PHOTOS = 128  # whose pixels and patch features stay in memory
_PHOTOS_FOR_SPREAD = 100  # from which the channels' mean and spread are taken


class PhotoLost(NotFound):
    """A photo that was surveyed has since been deleted or changed."""

    def __init__(self, entry: Entry, reason: str) -> None:
        super().__init__(f"{entry.location} can no longer be read. {reason}")
        self.entry, self.reason = entry, reason


@dataclass(frozen=True, eq=False)
class Surveyed:
    """A photo with the model's own prediction."""

    entry: Entry
    row: int  # in the survey's arrays
    index: int  # among the listed photos, of which some may have been skipped
    size: tuple[int, int]  # the width and height of the original
    digest: str  # of the model's input
    predicted: int
    is_against: bool = False  # it is of the set that the audited one is compared with

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def class_ids(self) -> tuple[int, ...]:
        return self.entry.class_ids

    @property
    def classes(self) -> tuple[int, ...]:
        """Its labels, or its prediction if it has none."""
        return self.class_ids or (self.predicted,)

    @property
    def is_right(self) -> bool:
        """Whether the class with the highest score is one of `classes`."""
        return self.predicted in self.classes


@dataclass(frozen=True, eq=False)
class Survey:
    """The arrays have one row for each of `photos`. Large ones are mapped to temporary files.

    Attributes:
        logits: The model's outputs.
        features: What the model's last linear layer reads.
        appearance: The mean and standard deviation of each channel of the tokens at `block`.
        surroundings: The same, over the patches outside the photo's middle.
        statistics: Colour and texture statistics of the pixels.
        properties: The values of `properties.PROPERTIES`.
        layouts: Thumbnails for the search for near-duplicates.
    """

    model: LoadedModel
    cache: PassCache
    block: int
    photos: list[Surveyed]
    logits: Floats = field(repr=False)
    features: Floats = field(repr=False)
    appearance: Floats = field(repr=False)
    surroundings: Floats = field(repr=False)
    statistics: Floats = field(repr=False)
    properties: Floats = field(repr=False)
    layouts: NDArray[np.float16] = field(repr=False)

    @cached_property
    def labels(self) -> list[str]:
        """Each class's label. Classes that share one, as ImageNet's cranes do, add their index."""
        sharing = defaultdict(list)
        for info in self.model.spec.classes:
            sharing[info.label].append(info)
        return [
            info.label + f" ({info.class_id})" * (len(sharing[info.label]) > 1)
            for info in self.model.spec.classes
        ]

    @cached_property
    def by_class(self) -> dict[int, list[Surveyed]]:
        """The photos of each class. A photo with no label counts for its predicted class."""
        return _grouped(self.photos, lambda photo: photo.classes)

    @cached_property
    def explained_for(self) -> dict[int, list[Surveyed]]:
        """For each class, its own photos and those that were mistaken for it."""
        return _grouped(
            self.photos, lambda p: (p.predicted,) if p.is_right else (p.predicted, p.classes[0])
        )

    def similar_classes(self, class_id: int) -> list[int]:
        """Return the other classes that have photos, by the logits that this one's give them."""
        logits = self.logits_of(self.explained_for[class_id]).mean(dim=0)
        others = torch.tensor([other for other in self.by_class if other != class_id]).long()
        return others[logits[others].argsort(descending=True, stable=True)].tolist()

    def neighbourhood(self, class_id: int) -> list[int]:
        """Return the class and its nine most similar classes."""
        return [class_id, *self.similar_classes(class_id)[:_SIMILAR_CLASSES]]

    def near(self, class_id: int) -> list[Surveyed]:
        """Return the photos of the class's neighbourhood, and all that were mistaken for it."""
        others = (p for at in self.neighbourhood(class_id)[1:] for p in self.by_class[at])
        return list(dict.fromkeys([*self.explained_for[class_id], *others]))

    def logits_of(self, photos: Sequence[Surveyed]) -> Tensor:
        return torch.from_numpy(self.logits[[photo.row for photo in photos]])

    @cached_property
    def image(self) -> Callable[[Surveyed], Editable]:
        """A function that reads a photo again as the model's input, or raises `PhotoLost`."""

        @lru_cache(_RECENT_PHOTOS)
        def image(photo: Surveyed) -> Editable:
            try:
                return as_editable(self.model.read(photo.entry).input)
            except BucketUnreachable:
                raise
            except TokencxError as error:
                raise PhotoLost(photo.entry, error.detail) from None

        return image

    def pixels(self, photo: Surveyed) -> Pixels:
        """Return the photo as the model sees it, in a form that can be drawn."""
        return as_pixels(as_input(self.image(photo)), self.model.spec)

    def tokens(self, photo: Surveyed) -> Tensor:
        """Return the tokens that leave `block`: [tokens, channels]."""
        key = _key(self.model, self.block, photo.digest)
        found = self.cache.find(key)
        found = found or _forward(self.model, self.block, [as_input(self.image(photo))])[0]
        return found["tokens"].float()

    @cached_property
    def patch_features(self) -> Callable[[Surveyed], Tensor]:
        """A function that gives a photo's standardized patch tokens, each of length 1."""

        def normed(photo: Surveyed) -> Tensor:
            patches = self.tokens(photo)[self.model.network.prefix :]
            return layer_norm(patches, patches.shape[-1:])

        rows = torch.cat([*map(normed, evenly(self.photos, _PHOTOS_FOR_SPREAD))])
        spread, mean = rows.std(dim=0, correction=0).clamp_min(1 / 16), rows.mean(dim=0)

        @lru_cache(_RECENT_PHOTOS)
        def features(photo: Surveyed) -> Tensor:
            return normalize((normed(photo) - mean) / spread, dim=1)

        return features

    def predict(self, edited: Sequence[Editable]) -> Tensor:
        """Return the logits of edited photos: [images, classes]."""
        images = [*map(as_input, edited)]

        def run(missing: list[int]) -> list[Tensors]:
            logits = ModelExplainer(self.model).logits([images[at] for at in missing])
            return [{"logits": own} for own in logits]

        rows = self.cache.rows((self.model.identity, "logits"), images, run)
        return torch.stack([row["logits"] for row in rows]) if rows else self.logits_of([])

    def predict_without(self, photo: Surveyed, left_out: Tensor) -> Tensor:
        """Return a photo's logits with patches left out: bool [n, patches] -> [n, classes]."""

        def run() -> Tensors:
            pixels = torch.tensor(as_input(self.image(photo)))
            found = logits_without(network_of(self.model), pixels, left_out, self.model.batch)
            return {"logits": finite(found)}

        key = cache_key(self.model.identity, photo.digest, input_digest(left_out.numpy()))
        return self.cache.get(key, run)["logits"]


def survey(
    model: LoadedModel,
    entries: Sequence[Entry],
    cache: PassCache,
    progress: OnProgress = ignore,
    *,
    against: Sequence[Entry] = (),
    block: int | None = None,
    skip: Container[Entry] = (),
) -> Survey:
    """Run each readable photo through the model once. The others are reported and skipped.

    Args:
        model: A model with a head and a feature map.
        entries: The photos.
        cache: It keeps each photo's tokens, so that a second survey runs no pass.
        progress: Receives the count of photos, and those that are skipped.
        against: The photos of a second set, which follow the first.
        block: The block whose tokens are kept. The default is the model's evidence block.
        skip: Photos to leave out. The others keep their `index`.
    """
    block, second = block or model.spec.block, set(against)
    indices = {e: at for at, e in enumerate([*entries, *against]) if e not in skip}
    total, photos = len(indices), list[Surveyed]()
    arrays: dict[str, NDArray[Any]] = {}
    for batch in batches(indices, model.read, model.batch, progress):
        digests = [input_digest(photo.input) for photo in batch]
        keys = [_key(model, block, digest) for digest in digests]
        found = {at: stored for at, key in enumerate(keys) if (stored := cache.find(key))}
        if missing := [at for at in range(len(batch)) if at not in found]:
            fresh = _forward(model, block, [batch[at].input for at in missing])
            found |= {at: cache.put(keys[at], own) for at, own in zip(missing, fresh, strict=True)}
        for at, photo in enumerate(batch):
            values = {name: own.numpy() for name, own in found[at].items() if name != "tokens"}
            values["properties"] = np.array([*values["properties"], *measure_file(photo)], "f4")
            for name, value in values.items():
                if name not in arrays:
                    arrays[name] = large_array((total, *value.shape), value.dtype)
                arrays[name][len(photos)] = value
            entry, best = photo.entry, int(values["logits"].argmax())
            photos.append(
                Surveyed(
                    entry,
                    len(photos),
                    indices[entry],
                    photo.size,
                    digests[at],
                    best,
                    entry in second,
                )
            )
        progress(Progress("", len(photos), total))
    rows = {name: arrays.get(name, np.empty((0, 0), np.float32))[: len(photos)] for name in _ARRAYS}
    return Survey(model, cache, block, photos, **rows)


def evenly(photos: Sequence[Surveyed], most: int) -> list[Surveyed]:
    """Return up to `most` photos, spread evenly over the list."""
    count = min(most, len(photos))
    return [photos[at * len(photos) // count] for at in range(count)]


def network_of(model: LoadedModel) -> SplitNetwork:
    """Return the network in the model's precision."""
    return model.fast_network or model.network


def distance_from_centre(grid: Sequence[int]) -> NDArray[np.float64]:
    """Return [rows, columns]: 0 in the centre, and 1 in the outermost patches."""
    down, across = (np.abs(np.linspace(-1, 1, side)) for side in grid)
    return np.maximum(down[:, None], across)


_ARRAYS = "logits", "features", "appearance", "surroundings", "statistics", "properties", "layouts"


def _key(model: LoadedModel, block: int, digest: str) -> str:
    return cache_key(model.identity, "survey", block, digest)


@torch.no_grad()
def _forward(model: LoadedModel, block: int, images: Sequence[Input]) -> list[Tensors]:
    network = network_of(model)
    is_outer = torch.from_numpy(distance_from_centre(network.grid) > MIDDLE).flatten()

    def run(rows: slice) -> list[Tensors]:
        tokens = finite(model.tokens(images[rows], block))
        with _head_inputs(network) as seen:
            logits, late = network.tail(tokens.to(network.dtype), block)
        patches = tokens[:, network.prefix :].cpu()
        pixels = [as_pixels(image, model.spec) for image in images[rows]]
        properties, statistics = measure_pixels(pixels)
        found = {
            "tokens": tokens.half() if tokens.abs().max() < 6e4 else tokens,
            "logits": finite(logits),
            "features": (seen[-1] if seen else late.mean(dim=1)).float(),
            "appearance": _moments(patches),
            "surroundings": _moments(patches[:, is_outer]),
            "statistics": statistics,
            "properties": properties,
            "layouts": torch.from_numpy(np.stack([*map(layout_of, pixels)])),
        }
        return [{name: own[at] for name, own in found.items()} for at in range(len(tokens))]

    return [photo for part in model.in_batches(run, len(images)) for photo in part]


@contextmanager
def _head_inputs(network: SplitNetwork) -> Iterator[list[Tensor]]:
    """Collect the inputs of the linear layers that give the logits, if the network has any."""
    seen: list[Tensor] = []

    def keep(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen.extend(own for own in inputs if own.ndim == 2)

    with ExitStack() as hooks:
        for layer in network.network.modules():
            if isinstance(layer, nn.Linear) and layer.out_features in (1, network.classes):
                hooks.enter_context(layer.register_forward_pre_hook(keep))
        yield seen


def _moments(patches: Tensor) -> Tensor:
    mean = patches.mean(dim=1)
    return torch.cat([mean, (patches - mean[:, None]).square_().mean(dim=1).sqrt()], dim=1)


def _grouped(
    photos: Sequence[Surveyed], classes_of: Callable[[Surveyed], Sequence[int]]
) -> dict[int, list[Surveyed]]:
    found = defaultdict(list)
    for photo in photos:
        for class_id in classes_of(photo):
            found[class_id].append(photo)
    return dict(sorted(found.items()))

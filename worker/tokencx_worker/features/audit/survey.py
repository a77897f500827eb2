"""The audit's first look at every photo: its prediction, its concepts' maps and its tokens."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from tokencx_bank_store import Bank
from tokencx_worker.features.audit.passes import Passes
from tokencx_worker.features.audit.stages import Stage
from tokencx_worker.features.audit.subjects import Subject, batches

_NEIGHBOURS = 9
_REMEMBERED = 64  # photos' features
_FOR_SPREAD = 100  # photos from which the channels' mean and spread are taken


@dataclass(frozen=True, eq=False)
class Surveyed:
    subject: Subject
    logits: Tensor = field(repr=False)
    predicted: int
    key: str  # of its tokens and maps in the cache

    @property
    def classes(self) -> tuple[int, ...]:
        """Its labels, or for want of them its prediction."""
        return self.subject.class_ids or (self.predicted,)

    @property
    def is_right(self) -> bool:
        return self.predicted in self.classes

    @property
    def explained(self) -> tuple[int, ...]:
        """The classes that it has maps for."""
        return (self.predicted,) if self.is_right else (self.predicted, self.classes[0])


@dataclass(frozen=True)
class Survey:
    passes: Passes
    bank: Bank
    photos: list[Surveyed]

    @cached_property
    def by_class(self) -> dict[int, list[Surveyed]]:
        """By label. Another class's photo that was taken for this one is not among them."""
        found = defaultdict(list)
        for photo in self.photos:
            for class_id in photo.classes:
                found[class_id].append(photo)
        return dict(sorted(found.items()))

    @cached_property
    def explained_for(self) -> dict[int, list[Surveyed]]:
        """For each class, the photos that have its maps: its own, and those taken for it."""
        found = defaultdict(list)
        for photo in self.photos:
            for class_id in photo.explained:
                found[class_id].append(photo)
        return dict(sorted(found.items()))

    def likest(self, class_id: int) -> list[int]:
        """The other classes that have photos, by the logits that this one's photos give them."""
        logits = torch.stack([photo.logits for photo in self.explained_for[class_id]]).mean(dim=0)
        others = torch.tensor([other for other in self.by_class if other != class_id]).long()
        return others[logits[others].argsort(descending=True, stable=True)].tolist()

    def neighbourhood(self, class_id: int) -> list[int]:
        """The class and its likest, among whose photos its things are sought."""
        return [class_id, *self.likest(class_id)[:_NEIGHBOURS]]

    def near(self, class_id: int) -> list[Surveyed]:
        """The photos of its neighbourhood, and all that were taken for it."""
        others = (p for at in self.neighbourhood(class_id)[1:] for p in self.by_class[at])
        return list(dict.fromkeys([*self.explained_for[class_id], *others]))

    def maps(self, photo: Surveyed, class_id: int) -> NDArray[np.float32]:
        """[rank, rows, columns], for a class of `photo.explained`."""
        maps = self._stored(photo)["maps"][photo.explained.index(class_id)]
        return np.asarray(maps.float().unflatten(1, self.passes.model.spec.grid))

    @cached_property
    def features(self) -> Callable[[Surveyed], Tensor]:
        """A photo's patch tokens, standardised and of length 1: [patches, channels]."""
        spread, mean = self._spread

        @lru_cache(_REMEMBERED)
        def features(photo: Surveyed) -> Tensor:
            return normalize((self._stored(photo)["tokens"] - mean) / spread, dim=1)

        return features

    @cached_property
    def _spread(self) -> tuple[Tensor, Tensor]:
        sample = self.photos[:: -(-len(self.photos) // _FOR_SPREAD)]
        rows = torch.cat([self._stored(photo)["tokens"] for photo in sample]).float()
        return rows.std(dim=0, correction=0).clamp_min(1), rows.mean(dim=0)

    def _stored(self, photo: Surveyed) -> dict[str, Tensor]:
        if stored := self.passes.cache.find(photo.key):
            return stored
        subject = photo.subject
        return self.passes.look(self.bank, [subject.pixels()], [subject.class_ids])[0][1]


def survey(passes: Passes, bank: Bank, subjects: Sequence[Subject], stage: Stage) -> Survey:
    seen: list[Surveyed] = []
    for part, pixels in batches(subjects, passes.model.batch, stage.on_progress):
        found = passes.look(bank, pixels, [subject.class_ids for subject in part])
        for subject, (key, stored) in zip(part, found, strict=True):
            logits = stored["logits"].clone()
            seen.append(Surveyed(subject, logits, int(logits.argmax()), key))
        stage.reach(len(seen) / len(subjects))
    return Survey(passes, bank, seen)

"""The photos where a class's concepts fire most, and their pictures."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from tokencx_bank_store import Exemplar
from tokencx_bank_store.crops import PHOTO_SIDE, Shot
from tokencx_core.catalog import ModelSpec
from tokencx_core.datasets import Entry
from tokencx_worker.passes.progress import OnProgress
from tokencx_worker.passes.reading import PhotoReader, readable

if TYPE_CHECKING:  # exemplars from a job's results need no torch
    from torch import Tensor

EXEMPLARS = 10

Sized = tuple[Entry, tuple[int, int]]  # a photo, with its width and height


class Strongest:
    """Keeps each concept's best photos so far, each with its strongest patch."""

    def __init__(self) -> None:
        self._best: dict[int, list[tuple[float, int, Sized]]] = defaultdict(list)

    def add(self, photo: Sized, activations: "Tensor") -> None:
        """Consider one photo, whose `activations` are [rank, patches]."""
        values, patches = (part.tolist() for part in activations.max(dim=1))
        for concept, (value, patch) in enumerate(zip(values, patches, strict=True)):
            self.add_peak(photo, concept, value, patch)

    def add_peak(self, photo: Sized, concept: int, value: float, patch: int) -> None:
        if value > 0:
            found = [*self._best[concept], (value, patch, photo)]
            self._best[concept] = sorted(found, key=lambda peak: -peak[0])[:EXEMPLARS]

    def exemplars(self) -> list[Exemplar]:
        return [exemplar for exemplar, _ in self._ranked()]

    def shots(
        self, reader: PhotoReader, spec: ModelSpec, on_progress: OnProgress
    ) -> Iterator[Shot]:
        """Read each exemplar's photo again. One that has gone meanwhile is reported and skipped."""
        by_photo = defaultdict(list)
        for exemplar, entry in self._ranked():
            by_photo[entry].append(exemplar)

        def shot(entry: Entry) -> Shot:
            return reader.photo(entry, PHOTO_SIDE, spec.bit_depth).image, by_photo[entry]

        return readable(by_photo, shot, on_progress)

    def _ranked(self) -> Iterator[tuple[Exemplar, Entry]]:
        for concept, best in sorted(self._best.items()):
            for place, (activation, patch, (entry, (width, height))) in enumerate(best, start=1):
                exemplar = Exemplar(
                    concept=concept,
                    rank=place,
                    image_id=PurePosixPath(entry.name).stem,
                    rel_path=entry.name,
                    width=width,
                    height=height,
                    patch_id=patch,
                    activation=activation,
                )
                yield exemplar, entry

"""The photos where a class's concepts fire most, and their pictures."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from tokencx_bank_store import Exemplar
from tokencx_bank_store.crops import PHOTO_SIDE, Shot
from tokencx_core.errors import TokencxError
from tokencx_core.images import Photo
from tokencx_worker.passes.reading import Sample

if TYPE_CHECKING:  # exemplars from a job's results need no torch
    from torch import Tensor

EXEMPLARS = 10


class Strongest:
    """Keeps each concept's best photos so far, each with its strongest patch."""

    def __init__(self) -> None:
        self._best: dict[int, list[tuple[float, int, Sample]]] = defaultdict(list)

    def add(self, sample: Sample, activations: "Tensor") -> None:
        """activations: [rank, patches]."""
        values, patches = (part.tolist() for part in activations.max(dim=1))
        for concept, (value, patch) in enumerate(zip(values, patches, strict=True)):
            self.add_peak(sample, concept, value, patch)

    def add_peak(self, sample: Sample, concept: int, value: float, patch: int) -> None:
        if value > 0:
            found = [*self._best[concept], (value, patch, sample)]
            self._best[concept] = sorted(found, key=lambda entry: -entry[0])[:EXEMPLARS]

    def exemplars(self) -> list[Exemplar]:
        return [exemplar for exemplar, _ in self._ranked()]

    def shots(self, read: Callable[[Path, int], Photo]) -> Iterator[Shot]:
        """Each photo is read again, one at a time. One that has gone meanwhile has no picture."""
        by_photo = defaultdict(list)
        for exemplar, sample in self._ranked():
            by_photo[sample.path].append(exemplar)
        for path, exemplars in by_photo.items():
            try:
                image = read(path, PHOTO_SIDE).image
            except TokencxError:
                continue
            yield image, exemplars

    def _ranked(self) -> Iterator[tuple[Exemplar, Sample]]:
        for concept, best in sorted(self._best.items()):
            for place, (activation, patch, sample) in enumerate(best, start=1):
                exemplar = Exemplar(
                    concept=concept,
                    rank=place,
                    image_id=PurePosixPath(sample.rel_path).stem,
                    rel_path=sample.rel_path,
                    width=sample.width,
                    height=sample.height,
                    patch_id=patch,
                    activation=activation,
                )
                yield exemplar, sample

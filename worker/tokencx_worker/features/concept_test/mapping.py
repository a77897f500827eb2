"""Maps a tested concept on a few photos, for its heatmap's scale, the report and the bank.

A bank's bases and a CAV live in different spaces, so their cosine would mean nothing. Both give a
map, so two concepts count as close if their maps rise and fall together on the same photos.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from tokencx_bank_store.memory import ConceptBank
from tokencx_core.classes import EVERY_CLASS
from tokencx_core.datasets import Entry
from tokencx_core.tasks import Floats, Pixels
from tokencx_worker.engine.maps import correlation, minmax
from tokencx_worker.explainer import ModelExplainer
from tokencx_worker.explainer.layers import Layers
from tokencx_worker.explainer.saved_concepts import cell_values, heat
from tokencx_worker.features.concept_test.detector import Detector, heat_range
from tokencx_worker.features.concept_test.photos import Sample
from tokencx_worker.features.concept_test.statistics.results import Concept, NearbyConcept, Results
from tokencx_worker.models.loaded import LoadedModel, stacked
from tokencx_worker.passes.progress import OnProgress
from tokencx_worker.passes.reading import as_pixels

_NEAREST = 3  # concepts of the bank
_MAPPED, _SHOWN = 8, 3  # of each folder: its first, which are held out, so none is picked for looks


@dataclass(frozen=True, eq=False)
class Picture:
    caption: str
    pixels: Pixels
    heatmap: Floats
    score: float | None = None


class ConceptMapper:
    """Maps each concept, and finds its `nearest` ones if the bank holds the tested class."""

    def __init__(
        self,
        model: LoadedModel,
        photos: Sample,
        results: Results,
        bank: ConceptBank | None,
        names: Mapping[int, str],
        on_progress: OnProgress,
    ) -> None:
        self._model, self._layers = model, Layers(model.backbone, model.spec)
        self._photos, self._names, self._on_progress = photos, results.layers, on_progress
        self._images, self._random = self._read(photos.images), self._read(photos.random)
        self._class_id = EVERY_CLASS.class_id if bank and bank.for_all else results.target.class_id
        self.bank = bank if bank and self._class_id in bank.class_ids else None
        self._given_names = names
        if self.bank:
            self._on_images = self._bank_maps(self._images[0])

    def map(
        self, findings: Concept, detector: Detector
    ) -> tuple[tuple[float, float], list[Picture]]:
        """Return the range of the concept's heatmap, and the report's pictures."""
        examples = self._read(self._photos.concepts[findings.name])
        sides = {"example": examples, "class photo": self._images, "random photo": self._random}
        cells = {
            caption: cell_values(maps, detector.weights, detector.bias)
            for caption, (_, maps) in sides.items()
        }
        scale = heat_range(cells["example"], cells["random photo"])
        pictures = [
            Picture(
                caption, self._drawn(photo), heat(own, scale).numpy(), float(own.mean().sigmoid())
            )
            for caption, (pixels, _) in sides.items()
            for photo, own in zip(pixels[:_SHOWN], cells[caption], strict=False)
        ]
        if self.bank:
            pixels, ours, theirs = self._images[0], cells["class photo"], self._on_images
            if self.bank.for_all:  # a class's concepts are made for that class's photos alone
                pixels = torch.cat([pixels, examples[0]])
                ours = torch.cat([ours, cells["example"]])
                theirs = torch.cat([theirs, self._bank_maps(examples[0])])
            findings.nearest = nearest(ours, theirs, self._class_id, self._given_names)
            for near in findings.nearest:
                at = theirs[:, near.concept].sum(dim=(1, 2)).argmax()
                strongest = theirs[at, near.concept]
                heatmap = minmax(strongest.flatten()).view_as(strongest).numpy()
                pictures.append(
                    Picture(f"bank concept {near.concept}", self._drawn(pixels[at]), heatmap)
                )
        return scale, pictures

    def _drawn(self, image: Tensor) -> Pixels:
        return as_pixels(image.numpy(), self._model.spec)

    def _bank_maps(self, pixels: Tensor) -> Tensor:
        explainer = ModelExplainer(self._model, self.bank)
        return explainer.activations(pixels, [self._class_id] * len(pixels)).values[:, 0]

    def _read(self, photos: list[Entry]) -> tuple[Tensor, dict[str, Tensor]]:
        batches = self._model.batches(photos, self._on_progress, _MAPPED)
        pixels = stacked([photo.input for batch in batches for photo in batch])
        size = self._model.backbone.batch
        parts = [self._layers.maps(part, self._names) for part in pixels.split(size)]
        return pixels, {name: torch.cat([part[name] for part in parts]) for name in self._names}


def nearest(
    cells: Tensor, maps: Tensor, class_id: int, names: Mapping[int, str]
) -> list[NearbyConcept]:
    """Return the bank's concepts whose `maps` correlate best with `cells`, over all photos.

    cells: [images, rows, columns]; maps: [images, rank, rows, columns], on any grid.
    """
    maps = interpolate(maps, cells.shape[1:], mode="bilinear")
    alike = correlation(maps.transpose(0, 1).flatten(1), cells.flatten()[None])
    best = alike.topk(min(_NEAREST, len(alike)))
    return [
        NearbyConcept(class_id=class_id, concept=k, name=names.get(k), correlation=r)
        for k, r in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        if r > 0
    ]

"""Maps concepts on a few photos: for the heatmap's scale, the bank's hints and the report."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tokencx_bank_store import Bank, BankStore, ConceptNames
from tokencx_core.errors import InvalidBank
from tokencx_core.settings import Settings
from tokencx_core.tasks import Floats, Pixels
from tokencx_worker.engine.maps import minmax
from tokencx_worker.explainer import ModelExplainer
from tokencx_worker.explainer.layers import Layers
from tokencx_worker.explainer.saved_concepts import cell_values, heat
from tokencx_worker.features.concept_test import hints
from tokencx_worker.features.concept_test.detector import Detector, heat_range
from tokencx_worker.features.concept_test.photos import Example, Photos
from tokencx_worker.features.concept_test.statistics.results import Concept, Results
from tokencx_worker.models.loaded import LoadedModel

_MAPPED, _SHOWN = 8, 3  # of each folder: its first, which are held out, so none is picked for looks


@dataclass(frozen=True, eq=False)
class Picture:
    caption: str
    pixels: Pixels
    heatmap: Floats
    score: float | None = None


class ConceptMapper:
    """Fills in the `bank` of the results, and each concept's `nearest`."""

    def __init__(
        self, settings: Settings, model: LoadedModel, photos: Photos, results: Results
    ) -> None:
        self._backbone, self._layers = model.backbone, Layers(model.backbone, model.spec)
        self._photos, self._names = photos, results.layers
        self._images, self._random = self._read(photos.images), self._read(photos.random)
        self._bank: Bank | None = None
        try:
            self._open_bank(settings, model, results)
        except InvalidBank as error:
            results.warnings.append(f"There are no hints from the bank. {error.detail}")

    def map(
        self, findings: Concept, detector: Detector
    ) -> tuple[tuple[float, float], list[Picture]]:
        """The heatmap's range, and pictures."""
        examples = self._read(self._photos.concepts[findings.name])
        sides = {"example": examples, "class photo": self._images, "random photo": self._random}
        cells = {
            caption: cell_values(maps, detector.weights, detector.bias)
            for caption, (_, maps) in sides.items()
        }
        scale = heat_range(cells["example"], cells["random photo"])
        pictures = [
            Picture(caption, photo.numpy(), heat(own, scale).numpy(), float(own.mean().sigmoid()))
            for caption, (pixels, _) in sides.items()
            for photo, own in zip(pixels[:_SHOWN], cells[caption], strict=False)
        ]
        if self._bank:
            pixels, ours, theirs = self._images[0], cells["class photo"], self._on_images
            if self._bank.for_all:  # a class's concepts are made for that class's photos alone
                pixels = torch.cat([pixels, examples[0]])
                ours = torch.cat([ours, cells["example"]])
                theirs = torch.cat([theirs, self._bank_maps(examples[0])])
            findings.nearest = hints.nearest(ours, theirs, self._entry, self._given_names)
            for near in findings.nearest:
                at = theirs[:, near.concept].sum(dim=(1, 2)).argmax()
                strongest = theirs[at, near.concept]
                heatmap = minmax(strongest.flatten()).view_as(strongest).numpy()
                pictures.append(
                    Picture(f"bank concept {near.concept}", pixels[at].numpy(), heatmap)
                )
        return scale, pictures

    def _open_bank(self, settings: Settings, model: LoadedModel, results: Results) -> None:
        store, spec, vit = BankStore(settings.home), model.spec, model.backbone.split
        if vit is None or store.active(spec.name) is None:
            return
        bank = store.open(spec)
        model.check_bank(bank)
        if (entry := hints.entry_for(bank, results.target.class_id)) is None:
            return
        self._given_names = ConceptNames(settings.home).of(spec.name, bank, entry)
        self._bank_maps = partial(hints.bank_maps, ModelExplainer(model, bank), entry)
        self._on_images = self._bank_maps(self._images[0])
        self._bank, self._entry, results.bank = bank, entry, bank.name

    def _read(self, photos: list[Example]) -> tuple[Tensor, dict[str, Tensor]]:
        pixels = torch.from_numpy(np.stack([photo.pixels() for photo in photos[:_MAPPED]]))
        parts = [
            self._layers.maps(part, self._names) for part in pixels.split(self._backbone.batch)
        ]
        return pixels, {name: torch.cat([part[name] for part in parts]) for name in self._names}

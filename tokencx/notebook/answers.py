"""From prepared images to `Answer`s."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from tokencx.client import Answer
from tokencx.notebook.concepts import NamedBank, TestedConcepts
from tokencx.notebook.preprocessing import Prepared
from tokencx.notebook.transforms import clipped
from tokencx_core.catalog import ModelSpec, View
from tokencx_core.errors import InvalidOption, option, spell
from tokencx_core.exports.sheet_crops import CROPS_SHOWN, with_crops
from tokencx_core.methods import METHODS, TOKEN_CX
from tokencx_core.preparing import PreparedPhoto, task_maker, with_photo
from tokencx_core.regions.views import enlarged
from tokencx_core.schemas.answer import ImageSize
from tokencx_core.schemas.options import ModelOptions
from tokencx_core.settings import load_settings
from tokencx_core.tasks import Explained, Floats, Outcome
from tokencx_worker.engine.maps import upsample
from tokencx_worker.explainer import ModelExplainer
from tokencx_worker.explainer.outlines import add_outlines
from tokencx_worker.models.in_memory import PlacedSpec
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.models.sam import Sam
from tokencx_worker.passes.reading import Input

WITHOUT_FEATURE_MAP = "integrated_gradients"
NO_FEATURE_MAP = (
    "has no feature map that all of its output depends on, as with an ensemble, dense layers alone "
    "or TorchScript"
)
_NEED_FEATURE_MAP = TOKEN_CX, "grad_cam", "grad_cam_pp"


@dataclass(frozen=True)
class Answerer:
    """Answers for one model, whose inputs have one size.

    Attributes:
        notes: Warnings for every answer.
        is_function: The target is a function, which no bank could have a basis for.
    """

    model: LoadedModel
    bank: NamedBank | None
    tested: TestedConcepts
    notes: Sequence[str] = ()
    is_function: bool = False

    def answers(self, images: Sequence[Prepared], options: ModelOptions) -> list[Answer]:
        """Explain the images as one batch."""
        model, bank = self.model, self.bank
        options, notes = _for_network(model.spec, options)
        make_task, photos = task_maker(model.spec, options), []
        for image in images:
            photo = image.photo
            box = clipped(image.view, photo.width, photo.height)
            spec = PlacedSpec.of(model.spec, _constant(box))
            task = make_task(image.input)
            task = with_photo(task, photo, spec) if task.refine else task
            size = ImageSize(width=photo.width, height=photo.height)
            warnings = *self.notes, *notes, *photo.warnings
            photos.append(PreparedPhoto(task, spec, size, warnings, None, 0))
        sam = _sam(model.backbone.device) if options.refine == "sam" else None
        home = bank.store.home if bank and bank.store else None
        explainer = ModelExplainer(
            model,
            bank.bank if bank and options.method == TOKEN_CX else None,
            saved=self.tested,
            suggestions=(bank.suggestions or home) if bank else None,
        )
        # Outlines are added afterwards, to maps that have lost any padding.
        outcomes = explainer.explain([replace(photo.task, refine=None) for photo in photos])
        return [self._answer(*each, sam) for each in zip(images, photos, outcomes, strict=True)]

    def _answer(
        self, image: Prepared, photo: PreparedPhoto, outcome: Outcome, sam: Sam | None
    ) -> Answer:
        task = photo.task
        box = photo.spec.view(image.photo.width, image.photo.height)
        if box != image.view:
            outcome = _without_padding(outcome, image.view, box)
            task = replace(task, pixels=_input_within(image, box))
        outcome = add_outlines(self.model, sam, task, outcome, lambda: None)
        if self.is_function and outcome.explanations[0].saliency.any():
            outcome = replace(outcome, warnings=())
        told = [spell(text, "python") for text in (*photo.warnings, *outcome.warnings)]
        photo, outcome = replace(photo, warnings=tuple(told)), replace(outcome, warnings=())
        found = photo.answer(outcome, 0, self.bank.naming if self.bank else lambda *_: {})
        answer = Answer.model_validate(found.model_dump())
        answer._photo, answer._refine = image.photo.image, photo.task.refine
        if self.bank and any(each.bank for each in answer.explanations):
            crops, ranks = self.bank.crops, range(1, CROPS_SHOWN + 1)
            answer._crops = {
                place: [*filter(None, (crops.picture(*place, rank, "crop") for rank in ranks))]
                for place in with_crops(answer, None)
            }
        return answer


def _constant(box: View) -> Callable[[int, int], View]:
    return lambda width, height: box


def _for_network(spec: ModelSpec, options: ModelOptions) -> tuple[ModelOptions, list[str]]:
    """A module with no feature map gets a gradient method by default."""
    if spec.has_concepts or options.method not in _NEED_FEATURE_MAP or spec.family != "module":
        return options, []
    cause = f"{spec.name} {NO_FEATURE_MAP}"
    if "method" in options.model_fields_set or options.contributions or options.interventions:
        others = [
            n for n, each in METHODS.items() if each.fits(spec) and n not in _NEED_FEATURE_MAP
        ]
        raise InvalidOption(
            f"{cause}; give one of these as {option('method')}: {', '.join(others)}."
        )
    note = f"{cause}. So it has no concepts, and this map is from {WITHOUT_FEATURE_MAP}."
    return options.model_copy(update={"method": WITHOUT_FEATURE_MAP}), [note]


def _without_padding(outcome: Outcome, view: View, box: View) -> Outcome:
    """Resample each map from the padded `view` onto `box`, the part that lies on the photo."""

    def cut(values: Floats) -> Any:
        if values.ndim == 3:
            return np.stack([*map(cut, values)])
        rows, columns = ((np.arange(count) + 0.5) / count for count in values.shape)
        x, y = box.x0 + columns * (box.x1 - box.x0), box.y0 + rows * (box.y1 - box.y0)
        return enlarged(values, view, x, y).astype(np.float32)

    def explained(own: Explained) -> Explained:
        concepts = own.concepts and replace(own.concepts, heatmaps=cut(own.concepts.heatmaps))
        return replace(own, saliency=cut(own.saliency), concepts=concepts)

    named = tuple(replace(each, heatmap=cut(each.heatmap)) for each in outcome.named)
    return replace(outcome, explanations=tuple(map(explained, outcome.explanations)), named=named)


def _input_within(image: Prepared, box: View) -> Input:
    """Return the part of a padded float input that shows `box`, at the input's full size."""
    tensor, (x0, y0, x1, y1) = torch.from_numpy(image.input)[None], image.view
    _, _, rows, columns = tensor.shape
    left, right = (round((x - x0) * columns / (x1 - x0)) for x in (box.x0, box.x1))
    top, bottom = (round((y - y0) * rows / (y1 - y0)) for y in (box.y0, box.y1))
    return upsample(tensor[0, :, top:bottom, left:right], (rows, columns)).numpy()


@lru_cache(maxsize=1)
def _sam(device: torch.device) -> Sam:
    return Sam(load_settings(), device)

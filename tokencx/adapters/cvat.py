"""A detection function for CVAT.

cvat-cli task auto-annotate 12 --function-module tokencx.adapters.cvat -p classes=str:tench
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import cvat_sdk.auto_annotation as cvataa
from PIL import Image

from tokencx.client import Answer, Client
from tokencx.client.inputs import PHOTO_ERRORS, file_bytes
from tokencx.client.labels import Vocabulary, concept_labels, default_model, vocabulary_on_server
from tokencx_core.errors import InvalidOption
from tokencx_core.methods import TOKEN_CX
from tokencx_core.regions import (
    Mask,
    better_targets,
    class_label,
    find_regions,
    split_classes,
    with_known_classes,
)
from tokencx_core.schemas.options import ExplainOptions, ModelOptions

logger = logging.getLogger(__name__)

_LONGEST_LABEL = 64  # CVAT's limit


Key = tuple[int, int | None] | str  # a class and perhaps its concept, or a saved concept's name


class DetectionFunction:
    def __init__(
        self, client: Client, known: Vocabulary, classes: list[str], options: ExplainOptions
    ) -> None:
        named = options.model_copy(update={"classes": [] if known.is_for_all else classes})
        self._client, self._options = client, with_known_classes(named, known.classes)
        chosen = known.choose(classes or options.target)
        labels: dict[Key, str] = {}
        if options.regions == "object" and not known.is_for_all:
            offered = chosen or known.classes
            labels = {(info.class_id, None): class_label(info, known.classes) for info in offered}
        elif chosen:
            labels.update(concept_labels(chosen, known.concepts_of, known.classes).items())
        else:
            raise InvalidOption("To label concepts, name their classes: -p classes=str:tench,217")
        self._classes = {key[0] for key in labels if isinstance(key, tuple)}
        labels.update((name, name) for name in known.saved(options.concepts))
        short = _shortened(labels.values())
        ids: dict[str, int] = {}
        self._ids = {key: ids.setdefault(short[label], len(ids)) for key, label in labels.items()}
        self.spec = cvataa.DetectionFunctionSpec(
            labels=[cvataa.label_spec(name, label_id) for name, label_id in ids.items()]
        )

    def detect(self, context: cvataa.DetectionFunctionContext, image: Image.Image) -> list[Any]:
        try:
            answer = self._explain(file_bytes(image))
        except PHOTO_ERRORS as error:  # CVAT would upload nothing for the whole task
            logger.warning("Skipped %r: %s", context.frame_name, error.detail)
            return []
        shape = self._options.shape
        if shape == "mask" and context.conv_mask_to_poly:
            shape = "polygon"
        shapes: list[Any] = []
        for region in find_regions(answer, self._options):
            found = region.explanation
            is_offered = found is None or found.class_id in self._classes
            if not is_offered or region.confidence < (context.conf_threshold or 0):
                continue
            concept_id = region.concept.id if region.concept else None
            key = (found.class_id, concept_id) if found else region.label
            if key not in self._ids:
                raise InvalidOption(f"{answer.method} has no such concepts; use regions=object.")
            shapes += _shapes(self._ids[key], region.mask, shape)
        return shapes

    def _explain(self, data: bytes) -> Answer:
        options = self._options.for_regions()
        asked = {name: getattr(options, name) for name in ModelOptions.model_fields}
        answer = self._client.explain(data, **asked)
        if not self._options.target and (targets := better_targets(answer, self._classes)):
            return self._client.explain(data, **{**asked, "target": targets, "top_k": 1})
        return answer


def create(
    url: str | None = None, classes: str | int = "", **options: str | float
) -> DetectionFunction:
    """What cvat-cli calls, with each `-p`: `classes` by commas, and the options of /explain."""
    parsed, client = ExplainOptions.parse({**options, "target": None}), Client(url)
    model = parsed.model or default_model(client, parsed.bank)
    known = vocabulary_on_server(client, model, parsed.bank)
    if parsed.method != TOKEN_CX:  # which alone reads the bank
        known = replace(known, is_for_all=False)
    targets = split_classes(str(options.get("target", "")), known.classes)
    pinned = ExplainOptions.parse({**options, "model": model, "target": targets})
    return DetectionFunction(client, known, split_classes(str(classes), known.classes), pinned)


def _shortened(labels: Iterable[str]) -> dict[str, str]:
    """Cut at the end, or in the middle where that would make two labels one."""
    cut = {label: label[:_LONGEST_LABEL] for label in labels}
    counts, half = Counter(cut.values()), _LONGEST_LABEL // 2
    return {
        label: f"{label[: half - 1]}…{label[-half:]}"
        if short != label and counts[short] > 1
        else short
        for label, short in cut.items()
    }


def _shapes(label_id: int, mask: Mask, shape: str) -> Iterator[Any]:
    x0, y0, x1, y1 = mask.box
    if shape == "box":
        yield cvataa.rectangle(label_id, _floats([x0, y0, x1, y1]))
    elif shape == "polygon":
        yield from (cvataa.polygon(label_id, _floats(p.ravel())) for p in mask.polygons())
    else:
        yield cvataa.mask(label_id, _floats([*mask.cropped().counts(), x0, y0, x1 - 1, y1 - 1]))


def _floats(numbers: Any) -> list[float]:
    return [float(number) for number in numbers]

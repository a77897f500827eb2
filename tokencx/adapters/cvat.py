"""A detection function for CVAT.

cvat-cli task auto-annotate 12 --function-module tokencx.adapters.cvat -p classes=str:tench
"""

import logging
from collections.abc import Iterator
from typing import Any

import cvat_sdk.auto_annotation as cvataa
from PIL import Image

from tokencx.client import Answer, Client
from tokencx.client.inputs import PHOTO_ERRORS, file_bytes
from tokencx.client.labels import concept_labels, concepts_on_server, default_model
from tokencx_core.classes import imagenet_classes
from tokencx_core.errors import InvalidOption
from tokencx_core.regions import Mask, better_targets, class_label, find_regions
from tokencx_core.schemas import ExplainOptions, ModelOptions

logger = logging.getLogger(__name__)

_LONGEST_LABEL = 64  # CVAT's limit


class DetectionFunction:
    def __init__(self, client: Client, classes: list[str], options: ExplainOptions) -> None:
        self._client, self._options = client, options
        known = imagenet_classes()
        chosen = [known.resolve(name) for name in classes or options.target]
        labels: dict[tuple[int, int | None], str] = {}
        if options.regions == "object":
            labels = {(info.class_id, None): class_label(info) for info in chosen or known}
        elif chosen:
            concepts_of = concepts_on_server(client, options.model, options.bank)
            labels.update(concept_labels(chosen, concepts_of).items())
        else:
            raise InvalidOption("To label concepts, name their classes: -p classes=str:tench,217")
        ids: dict[str, int] = {}
        self._ids = {
            key: ids.setdefault(label[:_LONGEST_LABEL], len(ids)) for key, label in labels.items()
        }
        self._classes = {class_id for class_id, _ in labels}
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
            class_id = region.explanation.class_id
            if class_id not in self._classes or region.confidence < (context.conf_threshold or 0):
                continue
            key = class_id, region.concept.id if region.concept else None
            if key not in self._ids:
                raise InvalidOption(f"{answer.method} has no such concepts; use regions=object.")
            shapes += _shapes(self._ids[key], region.mask, shape)
        return shapes

    def _explain(self, data: bytes) -> Answer:
        asked = {name: getattr(self._options, name) for name in ModelOptions.model_fields}
        answer = self._client.explain(data, **asked)
        if not self._options.target and (targets := better_targets(answer, self._classes)):
            return self._client.explain(data, **{**asked, "target": targets, "top_k": 1})
        return answer


def create(
    url: str | None = None, classes: str | int = "", **options: str | float
) -> DetectionFunction:
    """What cvat-cli calls, with each `-p`: `classes` by commas, and the options of /explain."""
    given = {**options, "target": _split(options.get("target", ""))}
    parsed, client = ExplainOptions.parse(given), Client(url)
    pinned = parsed.model_copy(update={"model": parsed.model or default_model(client)})
    return DetectionFunction(client, _split(classes), pinned)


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


def _split(names: str | float) -> list[str]:
    return [name.strip() for name in str(names).split(",") if name.strip()]

"""Adds heatmaps, regions and concept scores to a FiftyOne dataset."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import fiftyone as fo
import numpy as np
from numpy.typing import ArrayLike

from tokencx.client import Answer, Client
from tokencx.client.inputs import PHOTO_ERRORS
from tokencx.client.labels import default_model, vocabulary_on_server
from tokencx.signatures import taking
from tokencx_core.errors import InvalidOption
from tokencx_core.exports import pictures
from tokencx_core.regions import (
    Region,
    class_label,
    find_regions,
    is_for_all,
    numbered_label,
    strongest,
    with_known_classes,
)
from tokencx_core.schemas.answer import Concept, Explanation
from tokencx_core.schemas.options import PRESENT, ExplainOptions, ModelOptions, RegionOptions
from tokencx_core.selection import requests_at_once

logger = logging.getLogger(__name__)

_CHUNK = 32
_HEATMAP_SIDE = 224  # the App stretches a map without smoothing it


@taking(ExplainOptions, "format", "file_name")
def add_explanations(
    samples: Any, client: Client | None = None, *, prefix: str = "tokencx", **options: Any
) -> dict[str, str]:
    """Explain every image of a dataset or view, into fields whose names start with `prefix`.

    It returns the files that were skipped, each with the reason.

    Args:
        samples: A FiftyOne dataset of images, or a view of its samples.
        client: The server to ask. The default is `tokencx.Client()`.
        prefix: The start of the new fields' names.
    """
    parsed = ExplainOptions.parse(options)
    if samples.media_type not in ("image", None) or samples._is_generated:
        raise InvalidOption("Give a dataset of images, or a view of its samples.")
    # Through the dataset, because writing may change which samples a view holds.
    dataset = samples if isinstance(samples, fo.Dataset) else fo.load_dataset(samples.dataset_name)
    ids, paths = samples.values(["id", "filepath"])
    optional = re.compile(
        rf"{re.escape(prefix)}_((heatmap|score)_\d+|class|classes|output|saved_(heatmap|score)_.+)"
    )
    outdated = dict.fromkeys(filter(optional.fullmatch, dataset.get_field_schema()))
    skipped: dict[str, str] = {}

    with ExitStack() as stack:
        server = client or stack.enter_context(Client())
        asked = {name: getattr(parsed.for_regions(), name) for name in ModelOptions.model_fields}
        asked["model"] = parsed.model or default_model(server, parsed.bank)

        if parsed.classes:
            known = vocabulary_on_server(server, asked["model"], parsed.bank)
            parsed = with_known_classes(parsed, known.classes)

        def explain(path: str) -> dict[str, Any] | None:
            try:
                return _fields(server.explain(path, **asked), parsed, prefix)
            except PHOTO_ERRORS as error:
                skipped[path] = error.detail
                logger.warning("Skipped %r: %s", path, error.detail)
                return None

        pool = stack.enter_context(ThreadPoolExecutor(requests_at_once(parsed)))
        bar = stack.enter_context(fo.ProgressBar(total=len(ids)))
        for start in range(0, len(ids), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            for sample_id, fields in zip(ids[chunk], pool.map(explain, paths[chunk]), strict=True):
                if fields:
                    sample = dataset[sample_id]
                    sample.update_fields(outdated | fields)
                    sample.save()
                bar.update()
    # Declared, the attributes become filters in the App.
    labels = [f"{prefix}_{name}" for name in ("class", "concepts", "regions")]
    if declared := [name for name in labels if dataset.has_sample_field(name)]:
        dataset.add_dynamic_sample_fields(fields=dataset.get_dynamic_field_schema(declared))
    return skipped


def _fields(answer: Answer, options: RegionOptions, prefix: str) -> dict[str, Any]:
    first = answer.explanations[0]
    regions = find_regions(answer, options)
    concepts = [
        fo.Classification(
            label=concept.name or numbered_label(found, concept.id),
            confidence=found.probability,
            concept=concept.id,
            score=concept.score,
            share=concept.share,
            concept_source=found.concept_source,
        )
        for found in answer.explanations
        for concept in _listed(found, options)
    ]
    concepts += [
        fo.Classification(
            label=saved.name,
            confidence=saved.score,
            score=saved.score,
            peak_score=saved.peak_score,
            concept_source="saved",
        )
        for saved in answer.saved_concepts
    ]
    fields = {
        "heatmap": _heatmap(first.saliency, answer),
        "regions": fo.Detections(detections=[_detection(r, options.shape) for r in regions]),
        "concepts": fo.Classifications(classifications=concepts),
    }
    if top := next(iter(answer.predictions), None) if is_for_all(first) else first:
        fields["class"] = fo.Classification(
            label=class_label(top),
            confidence=top.probability,
            model=answer.model,
            bank=first.bank and first.bank.name,
        )
    if answer.activation == "regression" and not is_for_all(first):
        fields["output"] = fo.Regression(value=first.logit)
    if answer.activation == "sigmoid":
        fields["classes"] = fo.Classifications(
            classifications=[
                fo.Classification(label=class_label(each), confidence=each.probability)
                for each in answer.predictions
                if each.probability > PRESENT
            ]
        )
    if options.shape == "polygon":
        fields["polygons"] = fo.Polylines(polylines=[_polyline(region) for region in regions])
    fields |= {f"score_{concept.id}": concept.score for concept in first.concepts}
    for concept in _listed(first, options):
        fields[f"heatmap_{concept.id}"] = _heatmap(concept.heatmap, answer)
    for saved in answer.saved_concepts:
        name = re.sub(r"[\W_]+", "_", saved.name).strip("_") or "concept"
        while f"saved_score_{name}" in fields:  # "a b" and "a.b"
            name += "_2"
        fields[f"saved_heatmap_{name}"] = _heatmap(saved.heatmap, answer)
        fields[f"saved_score_{name}"] = saved.score
    return {f"{prefix}_{name}": value for name, value in fields.items()}


def _listed(found: Explanation, options: RegionOptions) -> list[Concept]:
    """A hundred heatmaps for each photo would swamp the App."""
    is_limited = is_for_all(found) or options.max_concepts
    return strongest(found, options.max_concepts) if is_limited else found.concepts


def _heatmap(values: ArrayLike, answer: Answer) -> Any:
    size = pictures.fit(answer.image.width, answer.image.height, _HEATMAP_SIDE)
    levels = (pictures.on_photo(values, answer, size) * 255).round().astype(np.uint8)
    return fo.Heatmap(map=levels, range=[0, 255])


def _detection(region: Region, shape: str) -> Any:
    mask = region.mask
    x0, y0, x1, y1 = mask.box
    box = np.divide([x0, y0, x1 - x0, y1 - y0], [mask.width, mask.height] * 2)
    return fo.Detection(
        label=region.label,
        confidence=region.confidence,
        bounding_box=box.tolist(),
        mask=mask.cropped().to_array() if shape == "mask" else None,
        **region.facts,
    )


def _polyline(region: Region) -> Any:
    size = region.mask.width, region.mask.height
    points = [(polygon / size).tolist() for polygon in region.mask.polygons()]
    return fo.Polyline(
        label=region.label, confidence=region.confidence, points=points, closed=True, filled=True
    )

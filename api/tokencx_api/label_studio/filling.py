"""Fills a config's controls from an answer, with no label that the config lacks."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from operator import or_

from tokencx_api.label_studio.config import Drawing, ImageSlot, Labels
from tokencx_core.exports.label_studio import (
    Entry,
    choices_entry,
    geometry,
    region_entry,
    taxonomy_entry,
)
from tokencx_core.regions import Region, class_label, classes_found, find_regions, numbered_label
from tokencx_core.schemas.answer import ExplainAnswer
from tokencx_core.schemas.options import OUTLINE_THRESHOLD
from tokencx_core.text import fold


def fill(slot: ImageSlot, answer: ExplainAnswer, *, is_requested: bool = False) -> list[Entry]:
    """`is_requested`: an annotator chose the class, so it is drawn however unlikely it is."""
    drawings = _requested(slot, answer) if is_requested else slot.drawings
    entries = [entry for drawing in drawings for entry in _draw(slot.name, drawing, answer)]
    classes = classes_found(answer)
    for control in slot.choices:
        found = [control.labels.by_class.get(each.class_id) for each in classes]
        if chosen := list(dict.fromkeys(filter(None, found))):
            chosen = chosen if control.multiple else chosen[:1]
            name, paths = control.labels.control, control.paths
            entries.append(
                choices_entry(name, slot.name, chosen)
                if paths is None
                else taxonomy_entry(name, slot.name, [paths[label] for label in chosen])
            )
    return entries


def fill_prompted(slot: ImageSlot, answer: ExplainAnswer, label: str | None) -> list[Entry]:
    """The one object that an annotator pointed at, under their label, whatever the model calls it.

    It goes to the controls that can hold an outline, or else to the rectangles.
    """
    answer = answer.model_copy(
        update={"explanations": answer.explanations[:1], "saved_concepts": []}
    )
    controls = _requested(slot, answer)
    drawings = [each for each in controls if each.shape not in ("point", "box")]
    entries: list[Entry] = []
    for drawing in drawings or [each for each in controls if each.shape == "box"]:
        # With a stated threshold, an empty outline stays empty and is not replaced by the map.
        asked = {"regions": "object", "threshold": drawing.options.threshold or OUTLINE_THRESHOLD}
        pieces = find_regions(answer, drawing.options.model_copy(update=asked))
        if not pieces:
            continue
        region = replace(pieces[0], mask=reduce(or_, (piece.mask for piece in pieces)))
        labels = drawing.labels
        own = _label(region, labels) if labels else None
        if labels and label:
            own = label if label in labels.by_name.values() else labels.by_name.get(fold(label))
        entries += _entries(slot.name, drawing, region, own)
    return entries


def _requested(slot: ImageSlot, answer: ExplainAnswer) -> list[Drawing]:
    """Return the drawing controls, set to draw every explained class."""
    every = {"classes": [*map(class_label, answer.explanations)], "min_probability": 0.0}
    return [replace(each, options=each.options.model_copy(update=every)) for each in slot.drawings]


def _draw(image: str, drawing: Drawing, answer: ExplainAnswer) -> Iterator[Entry]:
    labels = drawing.labels
    regions = find_regions(answer, drawing.options.model_copy(update={"regions": "object"}))
    if labels:
        parts = find_regions(answer, drawing.options.model_copy(update={"regions": "concepts"}))
        regions = [r for r in regions if not r.concept] + [r for r in parts if r.concept]
    for region in regions:
        yield from _entries(image, drawing, region, _label(region, labels) if labels else None)


def _entries(image: str, drawing: Drawing, region: Region, label: str | None) -> Iterator[Entry]:
    labels = drawing.labels
    if labels and not label:
        return
    for value in geometry(region, drawing.shape):
        entry = region_entry(region, drawing.control, image, drawing.kind, value)
        if labels and labels.control == drawing.control:
            value[drawing.kind] = [label]
        yield entry
        if labels and labels.control != drawing.control:  # a second entry under the same id
            labeled = {**value, "labels": [label]}
            yield {**entry, "from_name": labels.control, "type": "labels", "value": labeled}


def _label(region: Region, labels: Labels) -> str | None:
    if region.explanation is None:
        return labels.by_name.get(fold(region.label))
    if region.concept is None:
        return labels.by_class.get(region.explanation.class_id)
    # A config that was written before the concept got its name still fits.
    numbered = numbered_label(region.explanation, region.concept.id)
    return labels.by_name.get(fold(region.label)) or labels.by_name.get(fold(numbered))

"""Fills a config's controls from an answer, with no label that the config lacks."""

from collections.abc import Iterator

from tokencx_api.label_studio.config import Drawing, ImageSlot, Labels
from tokencx_core.exports.label_studio import Entry, choices_entry, geometry, region_entry
from tokencx_core.regions import Region, classes_found, find_regions, numbered_label
from tokencx_core.schemas import ExplainAnswer
from tokencx_core.text import fold


def fill(slot: ImageSlot, answer: ExplainAnswer) -> list[Entry]:
    entries = [entry for drawing in slot.drawings for entry in _draw(slot.name, drawing, answer)]
    classes = classes_found(answer)
    for control in slot.choices:
        found = [control.labels.by_class.get(each.class_id) for each in classes]
        if chosen := list(dict.fromkeys(filter(None, found))):
            chosen = chosen if control.multiple else chosen[:1]
            entries.append(choices_entry(control.labels.control, slot.name, chosen))
    return entries


def _draw(image: str, drawing: Drawing, answer: ExplainAnswer) -> Iterator[Entry]:
    labels = drawing.labels
    regions = find_regions(answer, drawing.options.model_copy(update={"regions": "object"}))
    if labels:
        parts = find_regions(answer, drawing.options.model_copy(update={"regions": "concepts"}))
        regions = [r for r in regions if not r.concept] + [r for r in parts if r.concept]
    for region in regions:
        label = labels and _label(region, labels)
        if labels and not label:
            continue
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

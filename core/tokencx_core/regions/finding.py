"""An answer's regions."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tokencx_core.classes import EVERY_CLASS
from tokencx_core.errors import InvalidOption
from tokencx_core.regions.choosing import why_not_drawn
from tokencx_core.regions.masks import Mask, threshold_map
from tokencx_core.regions.naming import class_label, numbered_label
from tokencx_core.regions.refined import cut_parts, decode_outline
from tokencx_core.regions.views import peak_of, peak_within
from tokencx_core.schemas.answer import (
    ClassName,
    Concept,
    ExplainAnswer,
    Explanation,
    Outline,
    SavedConcept,
)
from tokencx_core.schemas.options import (
    CONCEPT_MIN_AREA,
    CONCEPT_THRESHOLD,
    MAX_CLASSES,
    MIN_PROBABILITY,
    OBJECT_MIN_AREA,
    OBJECT_THRESHOLD,
    OUTLINE_MIN_AREA,
    OUTLINE_THRESHOLD,
    PRESENT,
    SAVED_THRESHOLD,
    STRONGEST_CONCEPTS,
    RegionOptions,
)

# A concept that shows in a single cell covers more than this part of it, however fine the grid.
_PART_OF_A_CELL = 0.2


@dataclass(frozen=True, eq=False)
class Region:
    """The part of a photo that shows an object or a concept.

    Attributes:
        label: The name that a labeling tool shows.
        mask: Its pixels. It is never empty, and may have several pieces.
        peak: The x and y of the map's highest point.
        explanation: The explanation of its class, or None for a saved concept.
        concept: Its concept, or None for a whole object or a saved concept.
        saved: Its saved concept, if it is one.
    """

    label: str
    mask: Mask
    peak: tuple[float, float]
    explanation: Explanation | None
    concept: Concept | None
    saved: SavedConcept | None = None

    def __repr__(self) -> str:
        return f"Region({self.label!r}, box={self.mask.box})"

    @property
    def confidence(self) -> float:
        """From 0 to 1: the class's probability, or a saved concept's score. A concept of a bank
        for all photos has its score as a part of the photo's highest. A regression, which has no
        probability, has 1."""
        found = self.explanation
        if found is None:
            return self.saved.score if self.saved else 0.0
        if found.probability is not None:
            return found.probability
        if not is_for_all(found):
            return 1.0
        return round(self.concept.score / found.concepts[0].score, 6) if self.concept else 0.0

    @property
    def facts(self) -> dict[str, str | float]:
        """For tools that keep attributes with a shape."""
        facts: dict[str, str | float] = {}
        if self.explanation and self.explanation.synset:
            facts["synset"] = self.explanation.synset
        if (found := self.explanation) and found.probability is None and found.logit is not None:
            facts["output"] = found.logit
        if concept := self.concept:
            facts |= {"concept": concept.id, "concept_score": concept.score, "share": concept.share}
        if self.saved:
            facts |= {"saved_concept": self.saved.name, "concept_score": self.saved.score}
        return facts


@dataclass(frozen=True)
class Labeled:
    """A photo, as an export sees it."""

    name: str
    answer: ExplainAnswer
    regions: list[Region]


def is_for_all(explanation: Explanation) -> bool:
    """Whether it comes from a bank for all photos, and so speaks of no class."""
    return explanation.class_id == EVERY_CLASS.class_id


def classes_found(answer: ExplainAnswer) -> list[ClassName]:
    """The classes to give the whole photo, the likeliest first.

    With a sigmoid they are all that are likelier than not, which may be none. With a softmax they
    are those that were explained, or else the top one. A regression has none.
    """
    if answer.activation == "regression":
        return []
    if answer.activation == "sigmoid":
        return [each for each in answer.predictions if each.probability > PRESENT]
    return [each for each in answer.explanations if not is_for_all(each)] or [
        *answer.predictions[:1]
    ]


def strongest(explanation: Explanation, most: int | None = None) -> list[Concept]:
    """The concepts that are worth drawing: `most` is the option `max_concepts`."""
    most = most or (STRONGEST_CONCEPTS if is_for_all(explanation) else None)
    return [concept for concept in explanation.concepts if concept.score > 0][:most]


def find_regions(answer: ExplainAnswer, options: RegionOptions) -> list[Region]:
    """Return the regions of each class that `why_not_drawn` admits, then the saved concepts'.

    Whatever `options.regions` says, a method without concepts gives the object, and a bank for all
    photos gives concepts. An outline gives a region for each separate object, the largest first.
    """
    return list(_regions(answer, options))


def _regions(answer: ExplainAnswer, options: RegionOptions) -> Iterator[Region]:
    for found in answer.explanations:
        outline = _outline_of(found, options)
        if why_not_drawn(found, answer, options):
            continue
        if outline:
            yield from _refined(outline, found, answer, options)
        elif _gives_concepts(found, options):
            for concept in strongest(found, options.max_concepts):
                if place := _place(concept.heatmap, answer, options, CONCEPT_THRESHOLD):
                    label = concept.name or numbered_label(found, concept.id)
                    yield Region(label, *place, found, concept)
        elif place := _place(found.saliency, answer, options, OBJECT_THRESHOLD, OBJECT_MIN_AREA):
            yield Region(class_label(found), *place, found, None)
    for saved in answer.saved_concepts:
        if place := _place(saved.heatmap, answer, options, SAVED_THRESHOLD):
            yield Region(saved.name, *place, None, None, saved)


def default_threshold(found: Explanation, options: RegionOptions) -> float:
    if _outline_of(found, options):
        return OUTLINE_THRESHOLD
    return CONCEPT_THRESHOLD if _gives_concepts(found, options) else OBJECT_THRESHOLD


def lacks_outline(found: Explanation, refine: str | None) -> bool:
    """A bank for all photos speaks of no object, so it never has one."""
    if refine in (None, "none") or is_for_all(found):
        return False
    return found.outline is None or found.outline.method != refine


def _gives_concepts(found: Explanation, options: RegionOptions) -> bool:
    return is_for_all(found) or (options.regions == "concepts" and bool(found.concepts))


def _outline_of(found: Explanation, options: RegionOptions) -> Outline | None:
    if lacks_outline(found, options.refine):
        raise InvalidOption(
            f"This answer has no outline by {options.refine!r}; "
            f"explain the photo with refine={options.refine!r}."
        )
    return None if options.refine == "none" else found.outline


def _refined(
    outline: Outline, found: Explanation, answer: ExplainAnswer, options: RegionOptions
) -> Iterator[Region]:
    size = answer.image.width, answer.image.height
    whole = threshold_map(decode_outline(outline), *size, options.threshold or OUTLINE_THRESHOLD)
    if not whole.area and options.threshold is None:
        # The object is too small for the outline's resolution, so the map's peak stands for it.
        whole = threshold_map(np.asarray(found.saliency), *size, CONCEPT_THRESHOLD, answer.view)
    whole = _without_specks(whole, found.saliency, answer, options, OUTLINE_MIN_AREA)
    if not _gives_concepts(found, options):
        for piece in whole.pieces():
            peak = peak_within(found.saliency, answer.view, piece.rows, piece.starts, piece.ends)
            yield Region(class_label(found), piece, peak, found, None)
        return
    concepts = strongest(found)
    places = {c.id: _place(c.heatmap, answer, options, CONCEPT_THRESHOLD) for c in concepts}
    rough = {at: place[0] if place else whole.emptied() for at, place in places.items()}
    parts = cut_parts(whole, concepts, rough, answer.view)
    least = _pixels(answer, options, OUTLINE_MIN_AREA)
    trimmed = {at: part.without_pieces_under(least) for at, part in parts.items()}
    if options.min_area is None and not any((part & whole).area for part in trimmed.values()):
        trimmed = parts  # a small object has only small parts
    for concept in strongest(found, options.max_concepts):
        if (part := trimmed[concept.id]).area:
            peak = peak_within(concept.heatmap, answer.view, part.rows, part.starts, part.ends)
            label = concept.name or numbered_label(found, concept.id)
            yield Region(label, part, peak, found, concept)


def _place(
    values: ArrayLike,
    answer: ExplainAnswer,
    options: RegionOptions,
    threshold: float,
    min_area: float | None = None,
) -> tuple[Mask, tuple[float, float]] | None:
    """A map's mask and its peak, unless the mask is empty. The options beat these defaults."""
    grid, threshold = np.asarray(values), options.threshold or threshold
    if min_area is None:
        min_area = min(CONCEPT_MIN_AREA, _PART_OF_A_CELL / grid.size)
    mask = threshold_map(grid, answer.image.width, answer.image.height, threshold, answer.view)
    mask = _without_specks(mask, grid, answer, options, min_area)
    return (mask, peak_of(grid, answer.view)) if mask.area else None


def _without_specks(
    mask: Mask, values: ArrayLike, answer: ExplainAnswer, options: RegionOptions, default: float
) -> Mask:
    """Drop the pieces under `min_area`. Its default spares the piece at the map's peak."""
    large = mask.without_pieces_under(_pixels(answer, options, default))
    if options.min_area is not None or large.area == mask.area:
        return large
    return large | mask.piece_nearest(*peak_of(values, answer.view))


def _pixels(answer: ExplainAnswer, options: RegionOptions, default: float) -> float:
    """Return `min_area` in pixels."""
    x0, y0, x1, y1 = answer.view
    return (default if options.min_area is None else options.min_area) * (x1 - x0) * (y1 - y0)


def better_targets(answer: ExplainAnswer, offered: Container[int]) -> list[int]:
    """The likeliest classes that a tool has labels for, unless they were just explained.

    Of a multi-label model, they are all such classes that it finds.
    """
    if any(map(is_for_all, answer.explanations)):
        return []
    explained = [explanation.class_id for explanation in answer.explanations]
    if answer.activation == "sigmoid":
        found = [each.class_id for each in classes_found(answer) if each.class_id in offered]
        if found := found[:MAX_CLASSES]:
            return [] if set(found) <= set(explained) else found
    likely = [
        prediction.class_id
        for prediction in answer.predictions
        if prediction.class_id in offered
        and (prediction.class_id in explained or prediction.probability >= MIN_PROBABILITY)
    ][: len(explained)]
    return [] if set(likely) <= set(explained) else likely

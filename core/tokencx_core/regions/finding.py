"""An answer's regions, and what they are called."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from functools import cache

import numpy as np

from tokencx_core.classes import ClassInfo, imagenet_classes
from tokencx_core.regions.masks import Mask, threshold_map
from tokencx_core.schemas import (
    CONCEPT_MIN_AREA,
    CONCEPT_THRESHOLD,
    OBJECT_MIN_AREA,
    OBJECT_THRESHOLD,
    ClassName,
    Concept,
    ExplainAnswer,
    Explanation,
    RegionOptions,
)

# Below the top prediction, a class that a tool offers is drawn only if it is at least this likely.
MIN_PROBABILITY = 0.05


@dataclass(frozen=True, eq=False)
class Region:
    label: str
    mask: Mask  # never empty; may have several pieces
    peak: tuple[float, float]  # x and y of the map's highest cell
    explanation: Explanation
    concept: Concept | None  # None: the whole object

    def __repr__(self) -> str:
        return f"Region({self.label!r}, box={self.mask.box})"

    @property
    def confidence(self) -> float:
        return self.explanation.probability

    @property
    def facts(self) -> dict[str, str | float]:
        """For tools that keep attributes with a shape."""
        facts: dict[str, str | float] = {"synset": self.explanation.synset}
        if concept := self.concept:
            facts |= {"concept": concept.id, "concept_score": concept.score, "share": concept.share}
        return facts


@dataclass(frozen=True)
class Labeled:
    """A photo, as an export sees it."""

    name: str
    answer: ExplainAnswer
    regions: list[Region]


def find_regions(answer: ExplainAnswer, options: RegionOptions) -> list[Region]:
    """A method that has no concepts gives the object's region, whichever kind was asked for."""
    width, height = answer.image.width, answer.image.height
    regions = []
    for explanation in answer.explanations:
        concepts = explanation.concepts if options.regions == "concepts" else []
        parts: list[Concept | None] = [*concepts] or [None]
        for concept in parts:
            values = np.asarray(concept.heatmap if concept else explanation.saliency)
            threshold = options.threshold or (CONCEPT_THRESHOLD if concept else OBJECT_THRESHOLD)
            if (min_area := options.min_area) is None:
                min_area = CONCEPT_MIN_AREA if concept else OBJECT_MIN_AREA
            mask = threshold_map(values, width, height, threshold)
            mask = mask.without_pieces_under(min_area * width * height)
            if not mask.area:
                continue
            rows, columns = values.shape
            row, column = divmod(int(values.argmax()), columns)
            peak = (column + 0.5) * width / columns, (row + 0.5) * height / rows
            label = class_label(explanation)
            if concept:
                label = concept.name or concept_label(label, concept.id)
            regions.append(Region(label, mask, peak, explanation, concept))
    return regions


def better_targets(answer: ExplainAnswer, offered: Container[int]) -> list[int]:
    """The likeliest classes that a tool has labels for, unless they were just explained."""
    explained = [explanation.class_id for explanation in answer.explanations]
    likely = [
        prediction.class_id
        for prediction in answer.predictions
        if prediction.class_id in offered
        and (prediction.class_id in explained or prediction.probability >= MIN_PROBABILITY)
    ][: len(explained)]
    return [] if set(likely) <= set(explained) else likely


def class_label(named: ClassName | ClassInfo) -> str:
    """The class's label, after its synset where two classes share it ("crane")."""
    return f"{named.synset} {named.label}" if named.label.casefold() in _shared() else named.label


def concept_label(of_class: str, concept_id: int) -> str:
    """The label of a concept that has no name."""
    return f"{of_class} concept {concept_id}"


@cache
def _shared() -> frozenset[str]:
    counts = Counter(info.label.casefold() for info in imagenet_classes())
    return frozenset(label for label, count in counts.items() if count > 1)

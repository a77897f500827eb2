"""Turns maps into masks, polygons and boxes, in pixels of the upright photo."""

from tokencx_core.regions.finding import (
    Labeled,
    Region,
    better_targets,
    class_label,
    concept_label,
    find_regions,
)
from tokencx_core.regions.masks import BYTES_PER_PIXEL, Mask, threshold_map

__all__ = [
    "BYTES_PER_PIXEL",
    "Labeled",
    "Mask",
    "Region",
    "better_targets",
    "class_label",
    "concept_label",
    "find_regions",
    "threshold_map",
]

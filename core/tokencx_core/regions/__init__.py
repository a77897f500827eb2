"""Turns maps into masks, polygons and boxes, in pixels of the upright photo."""

from tokencx_core.regions.choosing import why_not_drawn, with_known_classes
from tokencx_core.regions.finding import (
    Labeled,
    Region,
    better_targets,
    classes_found,
    find_regions,
    is_for_all,
    strongest,
)
from tokencx_core.regions.masks import BYTES_PER_PIXEL, Mask, threshold_map
from tokencx_core.regions.naming import (
    class_label,
    concept_label,
    distinct_labels,
    numbered_label,
    split_classes,
    split_names,
)
from tokencx_core.regions.views import peak_of, pixels_within

__all__ = [
    "BYTES_PER_PIXEL",
    "Labeled",
    "Mask",
    "Region",
    "better_targets",
    "class_label",
    "classes_found",
    "concept_label",
    "distinct_labels",
    "find_regions",
    "is_for_all",
    "numbered_label",
    "peak_of",
    "pixels_within",
    "split_classes",
    "split_names",
    "strongest",
    "threshold_map",
    "why_not_drawn",
    "with_known_classes",
]

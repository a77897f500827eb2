"""The one reader of photos and their labels, however a data set is laid out."""

from tokencx_core.datasets.entries import Dataset, Entry, prefetched
from tokencx_core.datasets.groups import (
    ClassPhotos,
    by_class,
    by_label,
    in_turns,
    listing_digest,
    photo_seed,
    scoped,
    shuffled,
    whole,
)
from tokencx_core.datasets.listing import join, list_photos
from tokencx_core.datasets.reading import Sources, read_dataset
from tokencx_core.datasets.storage import InMemory, StoredImage

__all__ = [
    "ClassPhotos",
    "Dataset",
    "Entry",
    "InMemory",
    "Sources",
    "StoredImage",
    "by_class",
    "by_label",
    "in_turns",
    "join",
    "list_photos",
    "listing_digest",
    "photo_seed",
    "prefetched",
    "read_dataset",
    "scoped",
    "shuffled",
    "whole",
]

"""Faults of the dataset itself: leaks between splits, and labels that are probably wrong."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tokencx_core.schemas.audit import DataChecks, DoubtfulLabel, Leak
from tokencx_core.text import printable
from tokencx_worker.features.audit.pictures import Album
from tokencx_worker.features.audit.predictions import NO_LABEL, Flags, Predictions
from tokencx_worker.features.audit.survey import Surveyed
from tokencx_worker.validation.duplicates import Indices

_PICTURED_LABELS, _PICTURED_DUPLICATES = 12, 4
_MIN_DOUBT = 0.85  # the other class's probability then leads the label's by 0.7


def data_checks(
    album: Album,
    predictions: Predictions,
    duplicates: Sequence[Indices],
    doubtful: Indices,
    splits: Sequence[str],
    split_by: str | None,
) -> DataChecks:
    """Return the record of the near-duplicates, the leaks and the `doubtful_labels`."""
    photos, labels = album.survey.photos, album.survey.labels
    return DataChecks(
        near_duplicates=[[photos[row].name for row in rows] for rows in duplicates],
        duplicate_examples=[
            [album.example(photos[row], predictions) for row in rows[:_PICTURED_DUPLICATES]]
            for rows in duplicates[:_PICTURED_DUPLICATES]
        ],
        leaks=find_leaks(photos, splits, duplicates, split_by),
        doubtful_labels=[
            DoubtfulLabel(
                path=photos[row].name,
                label=labels[predictions.label[row]],
                suggested=labels[predictions.rival[row]],
                doubt=float(predictions.doubt[row]),
                picture=album.photo(photos[row]) if at < _PICTURED_LABELS else None,
            )
            for at, row in enumerate(doubtful)
        ],
    )


def find_leaks(
    photos: Sequence[Surveyed],
    splits: Sequence[str],
    duplicates: Sequence[Indices],
    split_by: str | None,
) -> list[Leak]:
    """Return the groups of near-duplicates, and the values of `split_by`, that span splits.

    Args:
        photos: The surveyed photos.
        splits: For each photo, the name of its split or its set.
        duplicates: The rows in each group of near-duplicates.
        split_by: The column whose values should each stay in one split.
    """
    by_value = defaultdict(list)
    for photo in photos if split_by else ():
        if value := photo.entry.metadata.get(split_by or ""):
            by_value[printable(value)].append(photo.row)
    groups = [*((None, rows.tolist()) for rows in duplicates), *by_value.items()]
    return [
        Leak(splits=spanned, photos=[photos[row].name for row in rows], value=value)
        for value, rows in groups
        if len(spanned := list(dict.fromkeys(splits[row] for row in rows))) > 1
    ]


def doubtful_labels(predictions: Predictions, is_candidate: Flags) -> Indices:
    """Return the rows whose label is probably wrong, the most doubtful first.

    As in confident learning (Northcutt, Jiang and Chuang), a held-out prediction must contradict
    the label at least as confidently as the model usually recognizes that other class.
    """
    label, doubt = predictions.label, predictions.doubt
    has_label, size = label != NO_LABEL, max(label.max(), predictions.rival.max()) + 1
    counts = np.bincount(label[has_label], minlength=size)
    usual = np.bincount(label[has_label], 1 - doubt[has_label], size) / np.maximum(counts, 1)
    is_doubtful = doubt >= np.maximum(usual[predictions.rival], _MIN_DOUBT)
    rows = np.flatnonzero(is_candidate & has_label & is_doubtful)
    return rows[np.argsort(predictions.margin[rows], kind="stable")]

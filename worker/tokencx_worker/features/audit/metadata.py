"""What the dataset's own columns tell: the accuracy by group, and what a finding goes with."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy import stats

from tokencx_core.schemas.audit import Column, ColumnMatch, GroupAccuracy
from tokencx_core.text import printable
from tokencx_worker.features.audit.predictions import Flags, Predictions
from tokencx_worker.features.audit.survey import Surveyed
from tokencx_worker.validation.duplicates import Indices
from tokencx_worker.validation.rates import rate

MIN_GROUP = 5  # photos, for a group to count as the worst
_MAX_VALUES = 12  # numbers beyond this are cut into quartiles
_MIN_ASSOCIATION, _MAX_P_VALUE = 0.3, 0.001

# For each column, every surveyed photo's group, or None where its cell is empty.
Groupings = Mapping[str, Sequence[str | None]]


def groupings(photos: Sequence[Surveyed], columns: Iterable[str]) -> Groupings:
    """Return the `groupings_of` the surveyed photos."""
    return groupings_of([photo.entry.metadata for photo in photos], columns)


def groupings_of(rows: Sequence[Mapping[str, str]], columns: Iterable[str]) -> Groupings:
    """Return the columns that divide the photos, each given by its cells, into groups.

    A column of many numbers, such as ages, is cut into quartiles. A column of identifiers, whose
    values have fewer than five photos on average, has no groups to compare and is left out.
    """
    found: dict[str, Sequence[str | None]] = {}
    for column in columns:
        cells = [printable(row.get(column, "")) or None for row in rows]
        if len({*cells}) > _MAX_VALUES:
            cells = _quartiles(cells) or cells
        counts = Counter(filter(None, cells))
        if counts and counts.total() >= MIN_GROUP * len(counts):
            found[printable(column)] = cells
    return found


def group_accuracies(
    groups: Iterable[str | None], rows: Indices, predictions: Predictions, labels: Sequence[str]
) -> list[GroupAccuracy]:
    """Return the accuracy by class and group. `groups` has one value for each of `rows`."""
    outcomes, is_right = defaultdict(list), predictions.is_right
    for row, group in zip(rows.tolist(), groups, strict=True):
        if group is not None:
            outcomes[int(predictions.label[row]), group].append(is_right[row])
    return [
        GroupAccuracy(label=labels[class_id], group=group, accuracy=accuracy)
        for (class_id, group), own in sorted(outcomes.items())
        if (accuracy := rate(own))
    ]


def column_accuracies(
    columns: Groupings, rows: Indices, predictions: Predictions, labels: Sequence[str]
) -> list[Column]:
    """Return each column's accuracies on the labelled photos `rows`, the worst column first."""
    found = []
    for name, cells in columns.items():
        if groups := group_accuracies((cells[row] for row in rows), rows, predictions, labels):
            large = (group for group in groups if group.accuracy.photos >= MIN_GROUP)
            worst = min(large, key=lambda group: group.accuracy.value, default=None)
            found.append(Column(name=name, groups=groups, worst=worst))
    return sorted(found, key=lambda column: column.worst.accuracy.value if column.worst else 2)


def best_match(columns: Groupings, rows: Indices, has_it: Flags) -> ColumnMatch | None:
    """Return the column that is most associated with a finding, if any is beyond chance."""
    matches = []
    for name, cells in columns.items():
        pairs = [(cells[row], has) for row, has in zip(rows, has_it, strict=True) if cells[row]]
        if len({cell for cell, _ in pairs}) < 2 or len({has for _, has in pairs}) < 2:
            continue
        (values, _), table = stats.contingency.crosstab(*zip(*pairs, strict=True))
        test = stats.chi2_contingency(table, correction=False)
        # Less what chance gives, which grows with the number of values.
        association = float(np.sqrt(max(test.statistic - test.dof, 0) / (len(pairs) - test.dof)))
        if association >= _MIN_ASSOCIATION and test.pvalue <= _MAX_P_VALUE:
            value = str(values[(table - test.expected_freq)[:, 1].argmax()])
            matches.append(ColumnMatch(column=name, value=value, association=min(association, 1)))
    return max(matches, key=lambda match: match.association, default=None)


def _quartiles(cells: Sequence[str | None]) -> list[str | None] | None:
    """Return each cell's range, such as "18 to 34", or None if the cells are not numbers."""
    try:
        numbers = np.array([float(cell or "nan") for cell in cells])
    except ValueError:
        return None
    is_known = np.isfinite(numbers)
    bins = np.searchsorted(np.quantile(numbers[is_known], [0.25, 0.5, 0.75]), numbers)
    ranges = {at: numbers[is_known & (bins == at)] for at in np.unique(bins[is_known])}
    names = {at: f"{own.min():g} to {own.max():g}" for at, own in ranges.items()}
    return [names[at] if known else None for at, known in zip(bins, is_known, strict=True)]

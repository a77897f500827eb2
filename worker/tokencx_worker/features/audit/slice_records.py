"""The records of an audit's slices: their sides, in words and in photos, and their accuracies."""

from collections.abc import Sequence
from itertools import chain, zip_longest

import numpy as np

from tokencx_core.schemas.audit import Side, Slice
from tokencx_core.tasks import Floats
from tokencx_worker.features.audit import sentences
from tokencx_worker.features.audit.descriptions import colour_word, differences
from tokencx_worker.features.audit.metadata import Groupings, best_match, group_accuracies
from tokencx_worker.features.audit.naming import Namer
from tokencx_worker.features.audit.pictures import Album
from tokencx_worker.features.audit.predictions import Flags
from tokencx_worker.features.audit.properties import COLOUR
from tokencx_worker.features.audit.slices import FoundSlice
from tokencx_worker.features.audit.survey import Survey, Surveyed, evenly
from tokencx_worker.validation.rates import rate

_EXAMPLES, _AGAINST_EXAMPLES = 6, 10


def slice_record(found: FoundSlice, album: Album, namer: Namer, columns: Groupings) -> Slice:
    """Return a slice as `audit.json` holds it, and add its pictures to the album."""
    survey, partition = album.survey, found.partition
    examples = [_examples(found, survey, found.is_first == side) for side in (True, False)]
    present, sides = np.unique(found.classes), []
    properties = survey.properties[found.rows]
    for at, name in enumerate(_names(found, properties)):
        is_first = not at
        words = differences(properties, found.is_first == is_first)
        is_named = found.strength != "weak" and partition.source != "column"
        is_named &= is_first or partition.source != "surroundings" or len(present) == 2
        side = Side(
            name=name,
            description=sentences.listed([word for word in words if word != name]) or None,
            suggested_name=namer.side(examples[at], examples[1 - at]) if is_named else None,
            photos=int((found.is_first == is_first).sum()),
            classes=[survey.labels[own] for own in present if found.goes_first[own] == is_first],
            examples=[album.example(photo, found.predictions) for photo in examples[at]],
        )
        sides.append(side)
    names = (sides[not is_first].name for is_first in found.is_first)
    groups = group_accuracies(names, found.rows, found.predictions, survey.labels)
    for group in groups:
        group.is_against = group.label not in sides[group.group != sides[0].name].classes
    match = best_match(columns, found.rows, found.is_first)
    subject = sentences.sentence_case(sides[0].name) if partition.source == "appearance" else "It"
    against = [survey.photos[row] for row in found.against]
    is_clustered = partition.separation is not None and np.isfinite(partition.separation)
    return Slice(
        source=partition.source,
        title=sentences.slice_title(found, sides),
        strength=found.strength,
        summary=sentences.slice_summary(found, sides, survey.labels),
        findings=[
            *(sentences.goes_with(match, subject) if partition.source != "column" else ()),
            *sentences.slice_findings(found, sides),
        ],
        sides=(sides[0], sides[1]),
        separation=partition.separation if is_clustered else None,
        accuracy_with=rate(found.is_right[~found.is_against]),
        accuracy_against=rate(found.is_right[found.is_against]),
        groups=groups,
        against=[photo.name for photo in against],
        against_examples=[album.example(p, found.predictions) for p in against[:_AGAINST_EXAMPLES]],
        goes_with=match,
    )


def _examples(found: FoundSlice, survey: Survey, is_on_side: Flags) -> Sequence[Surveyed]:
    """Return typical photos of a side that go with the slice, from its classes in turn."""
    is_usual = is_on_side & ~found.is_against
    is_usual = is_usual if is_usual.any() else is_on_side
    is_usual = is_usual & (found.typicality >= np.median(found.typicality[is_usual]))
    by_class = (found.rows[is_usual & (found.classes == at)] for at in np.unique(found.classes))
    spread = [evenly([survey.photos[row] for row in rows], _EXAMPLES) for rows in by_class]
    return [*filter(None, chain(*zip_longest(*spread)))][:_EXAMPLES]


def _names(found: FoundSlice, properties: Floats) -> tuple[str, str]:
    partition = found.partition
    if partition.source == "property" and partition.name in (prop.name for prop in COLOUR):
        return colour_word(properties, found.is_first), colour_word(properties, ~found.is_first)
    return partition.sides

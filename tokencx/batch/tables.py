"""The CSV files of a run."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tokencx_core.schemas.answer import ExplainAnswer

_CLASS = ("class_id", "synset", "label", "probability", "logit", "concept_source")
_CONCEPT = ("concept", "concept_name", "score", "share", "peak_x", "peak_y", "keep", "drop")
SCORE_COLUMNS = (  # new ones go last, so that the released columns keep their places
    *("path", "model", "method", "bank", *_CLASS, "explained_variance", *_CONCEPT),
    "peak_score",  # of a saved concept
    *("suggested_name", "contribution", "contribution_error", "joint_drop"),
    *("versus_class_id", "versus_label", "summary", "shows"),
)


def score_rows(path: Path, answer: ExplainAnswer) -> Iterator[Sequence[object]]:
    """One row for each concept of each class, or for the class alone if it has no concepts.

    Then one for each saved concept, which has no class.
    """
    for found in answer.explanations:
        start = [str(path), answer.model, answer.method, found.bank and found.bank.name]
        start += [getattr(found, column) for column in (*_CLASS, "explained_variance")]
        other = (found.versus.class_id, found.versus.label) if found.versus else (None, None)
        end = [found.joint_drop, *other, found.summary]
        for c in found.concepts:
            peak = (c.peak.x, c.peak.y) if c.score else (None, None)  # an absent one lies nowhere
            weight = c.suggested_name, c.contribution, c.contribution_error
            yield [
                *start,
                c.id,
                c.name,
                c.score,
                c.share,
                *peak,
                c.keep,
                c.drop,
                None,
                *weight,
                *end,
                c.shows,
            ]
        if not found.concepts:
            yield [*start, *[None] * (len(SCORE_COLUMNS) - len(start) - len(end) - 1), *end, None]
    for saved in answer.saved_concepts:
        row = {
            "path": str(path),
            "model": answer.model,
            "concept_source": "saved",
            "concept_name": saved.name,
            "score": saved.score,
            "peak_score": saved.peak_score,
            "peak_x": saved.peak.x,
            "peak_y": saved.peak.y,
        }
        yield [row.get(column) for column in SCORE_COLUMNS]

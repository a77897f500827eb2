"""Turns a worker's arrays into the answer of `POST /explain`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidBank, spell
from tokencx_core.positions import positions_of
from tokencx_core.regions import distinct_labels, peak_of
from tokencx_core.regions.refined import encode_outline
from tokencx_core.schemas.answer import (
    BankUsed,
    Box,
    Concept,
    ExplainAnswer,
    Explanation,
    Grid,
    ImageSize,
    Naming,
    Outline,
    Output,
    Peak,
    Prediction,
    SavedConcept,
    ScoredClass,
    Timings,
)
from tokencx_core.tasks import (
    BankRef,
    ClassScore,
    Concepts,
    Explained,
    Floats,
    Outcome,
    OutlineMap,
    SavedConceptMap,
)
from tokencx_core.urls import own_url

# From a model's name, a bank and a class to names, as `ConceptNames.with_suggestions` gives them.
NamesOf = Callable[[str, BankRef, int], dict[int, Naming]]


def with_names(explanation: Explanation, names: Mapping[int, Naming]) -> Explanation:
    """Return a stored explanation with the names that its concepts have now."""
    renamed = [
        concept.model_copy(update=names.get(concept.id, Naming())._asdict())
        for concept in explanation.concepts
    ]
    return explanation.model_copy(update={"concepts": renamed})


def build_answer(
    spec: ModelSpec,
    method: str,
    outcome: Outcome,
    size: ImageSize,
    photo_warnings: Sequence[str],
    timings: Timings,
    names_of: NamesOf,
) -> ExplainAnswer:
    rows, columns = outcome.explanations[0].saliency.shape
    view = _view(spec, size)
    warnings = [*photo_warnings, *(spell(text, "http") for text in outcome.warnings)]
    explanations = []
    for explained in outcome.explanations:
        named = {}
        try:
            if bank := explained.concepts and explained.concepts.bank:
                named = names_of(spec.name, bank, explained.class_id)
        except InvalidBank as error:
            warnings.append(error.detail)
        explanations.append(_explanation(spec, explained, view, size, named))
    listed = [(class_name(spec, at), _number(score)) for at, score in outcome.predictions]
    likely, values = ([], listed) if spec.activation == "regression" else (listed, [])
    return ExplainAnswer(
        model=spec.name,
        method=method,
        image=size,
        view=view,
        grid=Grid(rows=rows, columns=columns),
        predictions=[Prediction(**name, probability=score) for name, score in likely],
        activation=spec.activation if spec.has_head else None,
        outputs=[Output(**name, value=score) for name, score in values],
        explanations=explanations,
        saved_concepts=[_saved_concept(found, view) for found in outcome.named],
        warnings=warnings,
        timings_ms=timings,
    )


def exemplars_url(model: str, bank: str, class_id: int, concept: int) -> str:
    return own_url(f"/banks/{model}/classes/{class_id}/exemplars?bank={bank}&concept={concept}")


def _view(spec: ModelSpec, size: ImageSize) -> Box:
    x0, y0, x1, y1 = (round(edge, 4) for edge in spec.view(size.width, size.height))
    return x0, y0, x1, y1


def class_name(spec: ModelSpec, class_id: int) -> dict[str, Any]:
    classes = spec.classes
    info = classes[class_id]
    return {
        "class_id": class_id,
        "synset": info.synset,
        "label": info.label,
        "distinct_label": distinct_labels(classes).get(class_id),
    }


def _saved_concept(found: SavedConceptMap, view: Box) -> SavedConcept:
    rows, columns = found.heatmap.shape
    return SavedConcept(
        name=found.name,
        score=_number(found.score),
        peak_score=_number(float(found.heatmap.max())),
        grid=Grid(rows=rows, columns=columns),
        heatmap=_map(found.heatmap),
        peak=_peak(found.heatmap, view),
    )


def _explanation(
    spec: ModelSpec, explained: Explained, view: Box, size: ImageSize, names: dict[int, Naming]
) -> Explanation:
    plain = Explanation(
        **class_name(spec, explained.class_id),
        probability=_optional(explained.probability),
        logit=_optional(explained.logit),
        concept_source=None,
        bank=None,
        explained_variance=None,
        saliency=_map(explained.saliency),
        concepts=[],
        versus=_scored(spec, explained.versus),
        contributions_to=_scored(spec, explained.contributions_to),
        outline=_outline(explained.outline),
    )
    if explained.concepts is None:
        return plain
    found, bank = explained.concepts, explained.concepts.bank
    x0, y0, x1, y1 = np.divide(view, (size.width, size.height) * 2).tolist()
    positions = positions_of(found.heatmaps, (x0, y0, x1, y1))
    concepts = [
        Concept(
            id=k,
            **names.get(k, Naming())._asdict(),
            shows=found.shows[k] if found.shows and found.scores[k] else None,
            position=positions[k],
            score=_number(found.scores[k]),
            share=_number(found.shares[k]),
            heatmap=_map(found.heatmaps[k]),
            peak=_peak(found.heatmaps[k], view),
            exemplars_url=bank and exemplars_url(spec.name, bank.name, explained.class_id, k),
            keep=_entry(found.keep, k),
            drop=_entry(found.drop, k),
            contribution=_entry(found.contributions, k),
            contribution_error=_entry(found.contribution_errors, k),
        )
        for k in np.argsort(-found.scores, kind="stable").tolist()
    ]
    return plain.model_copy(
        update={
            "concept_source": "bank" if bank else "image",
            "bank": bank and BankUsed(**asdict(bank)),
            "explained_variance": _number(found.explained_variance),
            "concepts": concepts,
            "joint_drop": _optional(found.joint_drop),
            "saliency_note": _saliency_note(explained.saliency, found),
        }
    )


def _saliency_note(saliency: Floats, found: Concepts) -> str | None:
    """Return a caution if the concept at the saliency's peak gave under half of the leader."""
    at_peak = found.scores * found.heatmaps.reshape(len(found.scores), -1)[:, saliency.argmax()]
    if found.contributions is None or not at_peak.any():
        return None
    salient, leader = int(at_peak.argmax()), int(found.contributions.argmax())
    if found.contributions[leader] <= max(2 * found.contributions[salient], 0):
        return None
    return (
        f"The saliency is highest on concept {salient}, but concept {leader} mattered more than "
        "twice as much. Go by the contributions."
    )


def _outline(found: OutlineMap | None) -> Outline | None:
    return Outline(method=found.method, png=encode_outline(found.levels)) if found else None


def _scored(spec: ModelSpec, found: ClassScore | None) -> ScoredClass | None:
    if found is None:
        return None
    probability, logit = _optional(found.probability), _number(found.logit)
    return ScoredClass(**class_name(spec, found.class_id), probability=probability, logit=logit)


def _peak(heatmap: Floats, view: Box) -> Peak:
    x, y = peak_of(heatmap, view)
    return Peak(patch_id=int(heatmap.argmax()), x=round(x, 2), y=round(y, 2))


def _number(value: float) -> float:
    """Seven digits: what a float32 holds, without the noise that widening it adds."""
    return float(f"{value:.7g}")


def _optional(value: float | None) -> float | None:
    return None if value is None else _number(value)


def _entry(values: Floats | None, at: int) -> float | None:
    return None if values is None else _number(values[at])


def _map(values: Floats) -> Any:
    return values.astype(np.float64).round(6).tolist()

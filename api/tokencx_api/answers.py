"""Turns a worker's arrays into the answer of `POST /explain`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from tokencx_bank_store import ConceptNames
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidBank
from tokencx_core.schemas import (
    BankUsed,
    Concept,
    ExplainAnswer,
    Explanation,
    Grid,
    ImageSize,
    Peak,
    Prediction,
    Timings,
)
from tokencx_core.tasks import Explained, Floats, Outcome


def build_answer(
    spec: ModelSpec,
    method: str,
    outcome: Outcome,
    size: ImageSize,
    photo_warnings: Sequence[str],
    timings: Timings,
    names: ConceptNames,
) -> ExplainAnswer:
    rows, columns = outcome.explanations[0].saliency.shape
    warnings = [*photo_warnings, *outcome.warnings]
    explanations = []
    for explained in outcome.explanations:
        named = {}
        try:
            if bank := explained.concepts and explained.concepts.bank:
                named = names.of(spec.name, bank, explained.class_id)
        except InvalidBank as error:
            warnings.append(error.detail)
        explanations.append(_explanation(spec, explained, size, named))
    return ExplainAnswer(
        model=spec.name,
        method=method,
        image=size,
        grid=Grid(rows=rows, columns=columns),
        predictions=[_prediction(spec, *pair) for pair in outcome.predictions],
        explanations=explanations,
        warnings=warnings,
        timings_ms=timings,
    )


def exemplars_url(model: str, bank: str, class_id: int, concept: int) -> str:
    return f"/banks/{model}/classes/{class_id}/exemplars?bank={bank}&concept={concept}"


def _prediction(spec: ModelSpec, class_id: int, probability: float) -> Prediction:
    info = spec.classes[class_id]
    return Prediction(
        class_id=class_id, synset=info.synset, label=info.label, probability=_number(probability)
    )


def _explanation(
    spec: ModelSpec, explained: Explained, size: ImageSize, names: dict[int, str]
) -> Explanation:
    plain = Explanation(
        **dict(_prediction(spec, explained.class_id, explained.probability)),
        logit=_number(explained.logit),
        concept_source=None,
        bank=None,
        explained_variance=None,
        saliency=_map(explained.saliency),
        concepts=[],
    )
    if explained.concepts is None:
        return plain
    found, bank = explained.concepts, explained.concepts.bank
    concepts = [
        Concept(
            id=k,
            name=names.get(k),
            score=_number(found.scores[k]),
            share=_number(found.shares[k]),
            heatmap=_map(found.heatmaps[k]),
            peak=_peak(found.heatmaps[k], size),
            exemplars_url=bank and exemplars_url(spec.name, bank.name, explained.class_id, k),
            keep=None if found.keep is None else _number(found.keep[k]),
            drop=None if found.drop is None else _number(found.drop[k]),
        )
        for k in np.argsort(-found.scores, kind="stable").tolist()
    ]
    return plain.model_copy(
        update={
            "concept_source": "bank" if bank else "image",
            "bank": bank and BankUsed(**asdict(bank)),
            "explained_variance": _number(found.explained_variance),
            "concepts": concepts,
        }
    )


def _peak(heatmap: Floats, size: ImageSize) -> Peak:
    rows, columns = heatmap.shape
    patch_id = int(heatmap.argmax())
    row, column = divmod(patch_id, columns)
    return Peak(
        patch_id=patch_id,
        x=round((column + 0.5) * size.width / columns, 2),
        y=round((row + 0.5) * size.height / rows, 2),
    )


def _number(value: float) -> float:
    """Seven digits: what a float32 holds, without the noise that widening it adds."""
    return float(f"{value:.7g}")


def _map(values: Floats) -> Any:
    return values.astype(np.float64).round(6).tolist()

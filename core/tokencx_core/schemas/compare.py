"""The options of a comparison of two models, and its file `compare.json`.

The *baseline* is the first model, and the *candidate* is the one that may replace it.
"""

from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidOption, option
from tokencx_core.schemas.audit import AuditOptions, Rate, Status, Strength
from tokencx_core.schemas.gates import FailOn, Gate, MinGroupAccuracy
from tokencx_core.schemas.task import Seed, TaskOptions

COMPARE_FILE = "compare.json"

Outcome = Literal["better", "worse", "mixed", "same", "inconclusive"]
Reliance = Literal["remains", "reduced", "gone", "cannot_tell"]


class CompareOptions(TaskOptions):
    candidate: str = Field(description="Compare this model with the first, the baseline.")
    groups: Path | None = Field(
        None,
        description="This table has a row for each photo, with columns such as its site or "
        "device. The comparison gives the accuracy by each, as for the label table's own columns.",
    )
    boxes: Path | None = Field(
        None, description="These boxes, in CSV, Pascal VOC or COCO, say where the objects are."
    )
    training: bool | None = Field(
        None,
        description="Say whether either model was trained on these photos. If so, they cannot "
        "show which model is better. The default comes from what a probe "
        "recorded, or from the names of the splits.",
    )
    fail_on: FailOn = Field(
        (),
        description="Fail the gate, with exit code 3, on a `regression` of the candidate, on a "
        "`shortcut` that it relies on, or also on a `possible` one. You may give several.",
    )
    min_group_accuracy: MinGroupAccuracy = None
    tolerance: float = Field(
        0.01,
        ge=0,
        lt=1,
        description="A difference in accuracy counts only if it is significant and larger than "
        "this share.",
    )
    suggest_names: bool = Field(
        True, description=AuditOptions.model_fields["suggest_names"].description
    )
    per_class: int | None = Field(
        None, ge=1, description="Take at most this many photos from a class. The default is all."
    )
    seed: Seed = 0

    def check_models(self, baseline: ModelSpec, candidate: ModelSpec) -> None:
        """Raise unless these models can be compared with these options."""
        if "drift" in self.fail_on:
            raise InvalidOption(
                f"A comparison has one set of photos, so {option('fail_on')} cannot take drift; "
                f"run an audit with {option('against')}."
            )
        for spec in (baseline, candidate):
            AuditOptions().check_model(spec)
        if not any(candidate.classes.find(info.label) for info in baseline.classes):
            raise InvalidOption(
                f"{baseline.name} and {candidate.name} have no class in common, such as "
                f"{baseline.classes[0].label!r}; give both models the same labels."
            )


class Paired(BaseModel):
    """Both models' accuracy on the same photos."""

    baseline: Rate
    candidate: Rate
    fixed: int = Field(description="The photos on which only the candidate is right.")
    broken: int = Field(description="The photos on which only the baseline is right.")
    difference: float = Field(description="The candidate's accuracy less the baseline's.")
    interval: tuple[float, float] = Field(description="Of the difference, at 95 %.")
    p_value: float = Field(description="Of McNemar's exact test, with no correction.")


class ComparedGroup(BaseModel):
    """All photos, one class, or one class with one value of a metadata column."""

    label: str | None = Field(description="The class. Null for all photos.")
    column: str | None = None
    value: str | None = None
    accuracy: Paired
    change: Literal["better", "worse"] | None = Field(
        description="Null unless the difference exceeds the tolerance, and is significant after "
        "the correction for multiple tests."
    )


class ComparedFinding(BaseModel):
    """A finding of the baseline's audit, and whether the candidate relies on it too."""

    kind: Literal["slice", "suspect"]
    title: str
    strength: Strength
    summary: str = Field(description="What the baseline's audit says of it.")
    reliance: Reliance = Field(description="The candidate's.")
    verdict: str = Field(description="The reason for `reliance`, in a few sentences.")
    accuracy_with: Paired | None = Field(description="On the photos that go with the shortcut.")
    accuracy_against: Paired | None = Field(description="On the photos that go against it.")
    against: list[str] = Field(description="The photos that go against it.")


class ComparedModel(BaseModel):
    """One of the two models, with the outcome of its own audit."""

    name: str
    fingerprint: str
    precision: str
    status: Status
    verdict: str


class Prediction(BaseModel):
    label: str
    probability: float
    correct: bool | None = Field(description="Null where the photo has no label to check.")


class ComparedPhoto(BaseModel):
    index: int = Field(description="Its place among the files, as /jobs/{id}/images takes it.")
    path: str
    label: str | None
    baseline: Prediction
    candidate: Prediction
    change: Literal["broken", "fixed", "changed"] | None = Field(
        description="`changed`: the predictions differ, and neither is known to be right."
    )


class Comparison(BaseModel):
    format_version: Literal[1] = 1
    status: Outcome = Field(
        description="`better`, `worse` or `mixed`: how the candidate's accuracy differs, overall, "
        "by class and by group. `same`: no difference was found, and a large loss is ruled out. "
        "`inconclusive`: these photos cannot tell."
    )
    verdict: str = Field(description="The status and its reason, in a few sentences.")
    source: str
    baseline: ComparedModel
    candidate: ComparedModel
    overall: ComparedGroup | None = Field(description="Null if no photo has a label.")
    groups: list[ComparedGroup] = Field(description="The classes, and then the metadata's groups.")
    findings: list[ComparedFinding] = Field(description="The baseline's. The leading one is first.")
    gates: list[Gate] = Field(description="One for each gate that the options set.")
    warnings: list[str]
    seed: int
    created_at: datetime
    photos: list[ComparedPhoto] = Field(
        description="The broken ones, then the fixed, the changed and the rest. Training photos "
        "are left out, unless there are no others."
    )

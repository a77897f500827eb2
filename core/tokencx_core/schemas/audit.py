"""An audit's options, and its files, which the worker writes and the API describes.

Version 2 of `audit.json` added the status, slices, groups and checks of the data. Version 1 is
still read: it gets the status that its suspects justify, which is never `clear`.
"""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidOption, option
from tokencx_core.methods import require_concepts
from tokencx_core.schemas.gates import FailOn, Gate, MinGroupAccuracy
from tokencx_core.schemas.task import Flag, Seed, TaskOptions

Strength = Literal["strong", "possible", "weak"]
Status = Literal["shortcut", "possible", "clear", "inconclusive"]

AUDIT_FILE, TABLE_FILE = "audit.json", "predictions.csv"
PICTURES = "tokencx-crops"  # a folder, which no reader of photos enters
PICTURE_NAME = r"(suspect|change|error|photo)-[0-9]+(-[0-9]+)?\.jpg"


class AuditOptions(TaskOptions):
    against: Path | None = Field(
        None,
        description="Look for drift from the audited photos to this second set, such as "
        "production's. It needs no labels.",
    )
    fail_on: FailOn = Field(
        (),
        description="Fail the gate, with exit code 3, on a `shortcut`, also on a `possible` one, "
        "or on `drift`. You may give several. An inconclusive result fails too.",
    )
    min_group_accuracy: MinGroupAccuracy = None
    boxes: Path | None = Field(
        None,
        description="These boxes, in CSV, Pascal VOC or COCO, say where the audited photos' "
        "objects are.",
    )
    groups: Path | None = Field(
        None,
        description="This table has a row for each photo, with columns such as its site, device "
        "or patient. The audit gives the accuracy by each, as for the label table's own columns.",
    )
    split_by: Annotated[str | None, Flag(metavar="COLUMN")] = Field(
        None,
        description="Keep photos with the same value in this column, such as one patient's, in "
        "one fold. Near-duplicates always stay in one fold.",
    )
    training: bool | None = Field(
        None,
        description="Say whether the model was trained on these photos. If so, it is judged "
        "by cross-validated predictions. The default comes from what a probe "
        "recorded, or from the names of the splits.",
    )
    positive: Annotated[str | None, Flag(metavar="LABEL")] = Field(
        None,
        description="This class counts as positive for the sensitivity and specificity.",
    )
    bank: str | None = Field(
        None,
        description="Examine this bank's concepts. By default a bank is fitted to these photos, "
        "since a bank only knows what its own photos showed.",
    )
    new_bank: bool = Field(
        False, description="Fit a new bank to these photos. This is the default."
    )
    suggest_names: bool = Field(
        True,
        description="Suggest names for the suspects and slices, if the extra `siglip` is "
        "installed. The first time, that downloads 0.8 GB.",
    )
    per_class: int | None = Field(
        None,
        ge=1,
        description="Take at most this many photos from a class of each set. The default is all.",
    )
    seed: Seed = 0

    def check_model(self, spec: ModelSpec) -> None:
        """Raise unless this model can be audited with these options."""
        require_concepts(spec)
        if not spec.has_head:
            raise InvalidOption(
                f"An audit needs predictions, and {spec.name} has no head; give it one with "
                "`tokencx models probe`."
            )
        if spec.activation == "regression" or len(spec.classes) < 2:
            raise InvalidOption(
                f"{spec.name} does not choose among classes, so it cannot be audited."
            )
        if self.new_bank and self.bank is not None:
            raise InvalidOption(f"Give {option('bank')} or {option('new_bank')}, and not both.")
        if self.positive is not None:
            spec.classes.resolve(self.positive)

    def check_gates(self, *, has_against: bool) -> None:
        """Raise if an audit cannot evaluate one of the gates, whatever its photos."""
        if "regression" in self.fail_on:
            raise InvalidOption(
                f"An audit has one model, so {option('fail_on')} cannot take regression; compare "
                "two models instead."
            )
        if "drift" in self.fail_on and not has_against:
            raise InvalidOption(
                f"A gate on drift needs a second set of photos; give {option('against')}."
            )


def check_bank_kind(name: str, kind: str) -> None:
    """Raise unless an audit can examine a bank of this kind."""
    if kind == "place":
        raise InvalidOption(
            f"The bank {name!r} is a PLACE bank, which explains no class; name another, or leave "
            "it out."
        )


class _Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Rate(_Part):
    """A proportion: `count` of `photos`. Show it as a whole percentage, with halves rounded up."""

    count: int
    photos: int
    value: float
    interval: tuple[float, float] = Field(description="The 95 % Wilson confidence interval.")


class ClassAccuracy(_Part):
    class_id: int
    label: str
    accuracy: Rate


class Confusion(_Part):
    """One cell of the confusion table. Empty cells are left out."""

    label: str
    predicted: str
    photos: int


class Pull(_Part):
    """A cause of an error: concepts of the predicted class that mark the same thing."""

    concepts: list[int]
    name: str | None = Field(description="A person's, or else a model-labelled suggestion.")
    share: float = Field(description="Of the evidence for the predicted class over the true one.")
    contribution: float | None = Field(
        description="Its Shapley value for the difference of the two logits. Null beyond the most "
        "confident errors."
    )
    suspect: int | None = Field(description="Its place in `suspects`.")


class AuditedPhoto(_Part):
    index: int = Field(description="Its place among the files, as /jobs/{id}/images takes it.")
    path: str
    class_id: int | None
    label: str | None = Field(description="Null where the photo has no label.")
    predicted_id: int
    predicted: str
    probability: float
    correct: bool | None = Field(description="Null where the photo has no single label to check.")
    split: str | None = Field(default=None, description="The dataset's split that it is in.")
    metadata: dict[str, str] = Field(default={}, description="Its other cells in the tables.")
    cross_fitted: str | None = Field(
        default=None,
        description="For a training photo, the class that a head fitted without it predicts.",
    )
    sides: list[int] = Field(default=[], description="For each slice, its side there: 0 or 1.")
    against_slices: list[int] = Field(
        default=[], description="The indices in `slices` of those that it goes against."
    )
    duplicate_group: int | None = Field(
        default=None, description="The index of its group in `data.near_duplicates`."
    )
    label_doubt: float | None = Field(
        default=None, description="From 0 to 1. The higher, the likelier that its label is wrong."
    )
    suspects: list[int] = Field([], description="The places in `suspects` of those that it shows.")
    pulled_by: list[Pull] = Field([], description="For an error, the strongest first.")
    picture: str | None = Field(
        None, description="For the most confident errors, a file that outlines the first pull."
    )


class Signs(_Part):
    """Each from 0 to 1, and null where it could not be measured."""

    off_object: float | None = Field(description="It lies outside the boxes.")
    without_object: float | None = Field(
        default=None,
        description="How often the model keeps the class with the boxes hidden, beyond chance, "
        "times this suspect's share of the evidence outside them.",
    )
    at_edge: float = Field(description="It lies near the photo's edge.")
    one_place: float = Field(description="It keeps to one place.")
    copies: float = Field(description="Its crops are near copies.")
    name: float | None = Field(description="Its name is that of text, a person or scenery.")
    errors: float | None = Field(description="Errors gather where it is present or absent.")
    share: float = Field(description="Its share of the class's evidence, where it shows.")
    lift: float | None = Field(
        description="How far pasting it moves other photos' score towards the class's own."
    )
    flips: float | None = Field(
        description="The share of other photos that take the class when it is pasted on them, "
        "and not when that place is only painted over."
    )
    loss: float | None = Field(
        description="A lower bound on the accuracy lost by painting it over."
    )
    recovery: float | None = Field(
        default=None,
        description="A lower bound on the accuracy regained by painting it over, on other "
        "classes' photos that show it.",
    )


class Accuracies(_Part):
    """Null where there is no such photo. A photo with no label counts as its prediction."""

    with_it: Rate | None = Field(description="The class's labelled photos that show it.")
    without_it: Rate | None = Field(description="The class's labelled photos that do not.")
    erased: Rate | None = Field(description="Photos of the class, after it was painted over.")
    others_with_it: Rate | None = Field(description="Other classes' photos that show it.")
    others_erased: Rate | None = Field(
        default=None, description="Some photos of `others_with_it`, after it was painted over."
    )
    before_pasting: Rate | None = Field(description="The photos of `pasted`, as they were.")
    pasted: Rate | None = Field(
        description="Photos of the most similar classes, with it pasted on."
    )


class ColumnMatch(_Part):
    """A metadata column that a finding goes with."""

    column: str
    value: str = Field(description="The cell that is typical of a suspect, or of a slice's side 0.")
    association: float = Field(description="Cramér's V, from 0 to 1.")


class Thing(_Part):
    """Concepts of one class that show the same thing."""

    class_id: int
    label: str
    concepts: list[int]
    name: str | None = Field(description="The name that a person gave to one of the concepts.")
    suggested_name: str | None = Field(description="A model-labelled name.")
    crops: list[str] = Field(description="Files in the audit's folder.")


class Suspect(Thing):
    suspicion: float = Field(description="From 0 to 1. It ranks leads, and is no probability.")
    strength: Strength
    reasons: list[str] = Field(description="The signs that speak for it, as sentences.")
    findings: list[str] = Field(description="Its accuracies, as sentences.")
    signs: Signs
    accuracy: Accuracies
    photos: list[str] = Field(description="Those that show it, of any class, the clearest first.")
    photos_against: list[str] = Field([], description="The same list for the second set of photos.")
    goes_with: ColumnMatch | None = None


class Example(_Part):
    """A photo that the report shows."""

    path: str
    label: str | None
    predicted: str = Field(description="The cross-fitted prediction, where the photo has one.")
    picture: str = Field(description="A file in the audit's folder.")


class GroupAccuracy(_Part):
    """The accuracy on the photos of one class in one group. Training photos are cross-fitted."""

    label: str
    group: str = Field(description="A column's value, or the name of a slice's side.")
    accuracy: Rate
    is_against: bool = Field(default=False, description="These photos go against the slice.")


class Side(_Part):
    """One of the two kinds of photo that a slice tells apart."""

    name: str = Field(description='A short name, such as "kind A".')
    description: str | None = Field(description="How its photos differ, where words hold.")
    suggested_name: str | None = Field(default=None, description="A model-labelled name.")
    photos: int
    classes: list[str] = Field(description="The classes that the model gives to this kind.")
    examples: list[Example] = Field(description="Typical photos.")


class Slice(_Part):
    """A division of the photos into two kinds that the model's predictions follow.

    A photo goes *with* the slice if its class is one of its side's `classes`, and else *against*.
    """

    source: Literal["appearance", "surroundings", "property", "column"] = Field(
        description="What divides the photos: clusters of their overall appearance, the outer "
        "part of the photo, one property of the image or file, or a metadata column."
    )
    title: str
    strength: Strength
    summary: str = Field(description="The finding, in a few sentences.")
    findings: list[str] = Field(description="Further evidence, and its limits, as sentences.")
    sides: tuple[Side, Side]
    separation: float | None = Field(
        description="The distance between the two kinds, in standard deviations within a kind."
    )
    accuracy_with: Rate | None
    accuracy_against: Rate | None = Field(description="Null where no photo goes against it.")
    groups: list[GroupAccuracy] = Field(description="The accuracy by class and side.")
    against: list[str] = Field(description="The photos that go against it, the likeliest first.")
    against_examples: list[Example] = Field(description="The first photos of `against`.")
    goes_with: ColumnMatch | None = None


class Column(_Part):
    """The accuracy by class and by the values of one metadata column."""

    name: str
    groups: list[GroupAccuracy]
    worst: GroupAccuracy | None = Field(description="Among the groups of at least five photos.")


class Leak(_Part):
    """Photos in different splits that are near-duplicates, or share a value of `split_by`."""

    splits: list[str]
    photos: list[str]
    value: str | None = Field(default=None, description="The value that they share.")


class DoubtfulLabel(_Part):
    path: str
    label: str
    suggested: str = Field(description="The class that the photo looks like. Model-labelled.")
    doubt: float = Field(description="From 0 to 1. It ranks photos, and is no probability.")
    picture: str | None = Field(description="For the first few, a file in the audit's folder.")


class DataChecks(_Part):
    near_duplicates: list[list[str]] = Field(description="Groups of photos, the largest first.")
    duplicate_examples: list[list[Example]] = Field(description="The first few of those groups.")
    leaks: list[Leak]
    doubtful_labels: list[DoubtfulLabel] = Field(description="The most doubtful first.")


class BinaryMetrics(_Part):
    """For a model with two classes, on the photos of `accuracy`."""

    positive: str = Field(description="The class that counts as positive.")
    sensitivity: Rate
    specificity: Rate
    auc: float = Field(description="The area under the ROC curve.")
    is_cross_fitted: bool = Field(description="These are of cross-fitted predictions.")


class SplitAccuracy(_Part):
    split: str
    accuracy: Rate


class Finding(_Part):
    """Points to one of `slices` or `suspects`."""

    kind: Literal["slice", "suspect"]
    index: int


class NextStep(_Part):
    text: str
    command: str | None = Field(default=None, description="For a POSIX shell. It runs as printed.")


class Shift(_Part):
    """How many of one class's photos show a thing, in each set."""

    label: str
    before: Rate
    after: Rate


class Change(Thing):
    change: Literal["appeared", "vanished", "changed_class"]
    summary: str
    shifts: list[Shift]
    suspect: int | None = Field(description="Its place in `suspects`.")


class Photos(_Part):
    """One set of photos, and how the model did on it."""

    source: str
    accuracy: Rate | None = Field(
        description="The model's own. Where the set has both training and held-out photos, it "
        "covers the held-out ones alone, as `classes` and `confusion` do. Null with no labels."
    )
    cross_fitted_accuracy: Rate | None = Field(
        default=None,
        description="On the training photos, by heads that were fitted without each of them.",
    )
    binary: BinaryMetrics | None = None
    splits: list[SplitAccuracy] = Field(default=[], description="Where the set has several.")
    classes: list[ClassAccuracy]
    confusion: list[Confusion]
    photos: list[AuditedPhoto] = Field(description="Errors first, the most confident at the top.")


DriftKind = Literal["class", "slice", "concept", "property", "unfamiliar", "duplicates", "overall"]


class DriftShift(_Part):
    """A kind of photo that is more or less common in the second set than in the audited one."""

    kind: DriftKind
    summary: str
    before: Rate = Field(description="In the audited set.")
    after: Rate = Field(description="In the second set.")
    p_value: float = Field(description="Corrected for all the tests.")
    finding: Finding | None = Field(description="The slice or suspect that it is about.")
    photos_from: Literal["audited", "against"] = Field(description="The set that has more of them.")
    photos: list[str] = Field(description="That set's photos of this kind, the clearest first.")
    examples: list[Example] = Field(description="The first few of `photos`.")


class Drift(_Part):
    status: Literal["drift", "none", "inconclusive"] = Field(
        description="`drift`: `shifts` or the set's `changes` hold something. `inconclusive`: "
        "nothing was found, but a set has too few photos to rule drift out."
    )
    verdict: str = Field(description="The status and its reason, in a few sentences.")
    tests: int = Field(description="How many tests were made.")
    shifts: list[DriftShift] = Field(description="The largest of each kind first.")


class Against(Photos):
    changes: list[Change] = Field(description="How concepts changed within classes.")
    drift: Drift | None = Field(default=None, description="Null in an audit of version 1.")


class Audit(Photos):
    format_version: Literal[1, 2] = 2
    status: Status = Field(
        description="`shortcut`: the model relies on something other than the class. `possible`: "
        "there is a lead for a person to judge. `clear`: the checks in `checked` found nothing. "
        "`inconclusive`: these photos cannot tell."
    )
    inputs: list[str] = Field([], description="The folders or tables of `source`, as named.")
    model: str
    fingerprint: str
    precision: str
    bank: str = Field(description="The bank whose concepts these are.")
    bank_sha256: str
    seed: int
    created_at: datetime
    verdict: str = Field(description="The status and its reason, in a few sentences.")
    findings: list[Finding] = Field(
        default=[], description="The strong and the possible ones. The leading finding is first."
    )
    checked: list[str] = Field(default=[], description="What was checked, as sentences.")
    next_steps: list[NextStep] = []
    warnings: list[str]
    suspects: list[Suspect] = Field(description="The most suspicious comes first.")
    slices: list[Slice] = Field(default=[], description="The strongest first.")
    columns: list[Column] = Field(default=[], description="The worst first.")
    data: DataChecks | None = None
    split_by: str | None = Field(default=None, description="The column that folds kept together.")
    against: Against | None = None
    gates: list[Gate] = Field(default=[], description="One for each gate that the options set.")

    @model_validator(mode="before")
    @classmethod
    def _with_status(cls, stored: Any) -> Any:
        """Give an audit of version 1 its status. It looked for no slices, so it is not `clear`."""
        if not isinstance(stored, dict) or "status" in stored:
            return stored
        strengths = [Suspect.model_validate(one).strength for one in stored.get("suspects", ())]
        found = [at for at, strength in enumerate(strengths) if strength != "weak"]
        status = "shortcut" if "strong" in strengths else "possible" if found else "inconclusive"
        findings = [Finding(kind="suspect", index=at) for at in found]
        return stored | {"status": status, "findings": findings}

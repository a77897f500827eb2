"""An audit's options, and its files, which the worker writes and the API describes."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Strength = Literal["strong", "possible", "weak"]

AUDIT_FILE, TABLE_FILE = "audit.json", "predictions.csv"
PICTURES = "tokencx-crops"  # a folder, which no reader of photos enters
PICTURE_NAME = r"(suspect|change|error)-[0-9]+(-[0-9]+)?\.jpg"


class AuditOptions(BaseModel):
    """Those that the command line and HTTP share."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    bank: str | None = Field(
        None, description="Default: the active one. If there is none, one is built from the photos."
    )
    new_bank: bool = Field(
        False, description="Build a bank from these photos, even if the model has one."
    )
    suggest_names: bool = Field(
        True, description="Suggest names for a new bank's concepts, if the extra `siglip` is there."
    )
    per_class: int | None = Field(
        None, ge=1, description="The most photos from one class of each set. Default: all."
    )
    seed: int = Field(0, ge=0, lt=2**32)


class _Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Rate(_Part):
    """`count` of `photos`."""

    count: int
    photos: int
    value: float
    interval: tuple[float, float] = Field(description="Wilson's, at 95 %.")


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
    """Concepts of the predicted class that are one thing."""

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
    correct: bool | None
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
    loss: float | None = Field(description="The accuracy that painting it over surely costs.")


class Accuracies(_Part):
    """Null where there is no such photo. A photo with no label counts as its prediction."""

    with_it: Rate | None = Field(description="The class's labelled photos that show it.")
    without_it: Rate | None = Field(description="The class's labelled photos that do not.")
    erased: Rate | None = Field(description="Photos of the class, after it was painted over.")
    others_with_it: Rate | None = Field(description="Other classes' photos that show it.")
    before_pasting: Rate | None = Field(description="The photos of `pasted`, as they were.")
    pasted: Rate | None = Field(description="Photos of the likest classes, with it pasted on.")


class Thing(_Part):
    """Concepts of one class that show the same thing."""

    class_id: int
    label: str
    concepts: list[int]
    name: str | None = Field(description="The name that a person gave to one of the concepts.")
    suggested_name: str | None = Field(description="Model-labelled.")
    crops: list[str] = Field(description="Files in the audit's folder.")


class Suspect(Thing):
    suspicion: float = Field(description="From 0 to 1. It ranks leads, and is no probability.")
    strength: Strength
    reasons: list[str] = Field(description="The signs that speak for it, as sentences.")
    findings: list[str] = Field(description="Its accuracies, as sentences.")
    signs: Signs
    accuracy: Accuracies
    photos: list[str] = Field(description="Those that show it, of any class, the clearest first.")
    photos_against: list[str] = Field([], description="The same, of the other set.")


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
    accuracy: Rate | None = Field(description="Null where no photo has a label.")
    classes: list[ClassAccuracy]
    confusion: list[Confusion]
    photos: list[AuditedPhoto] = Field(description="Errors first, the most confident at the top.")


class Against(Photos):
    changes: list[Change] = Field(description="From the audited photos to these.")


class Audit(Photos):
    format_version: Literal[1] = 1
    inputs: list[str] = Field([], description="The folders or tables of `source`, as named.")
    model: str
    fingerprint: str
    precision: str
    bank: str = Field(description="The bank whose concepts these are.")
    bank_sha256: str
    seed: int
    created_at: datetime
    verdict: str
    warnings: list[str]
    suspects: list[Suspect] = Field(description="By falling suspicion.")
    against: Against | None = None

"""What a repair is asked to do, and the format of its `results.json`."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from tokencx_core.schemas.audit import Rate

MOST_CONCEPTS = 50
# Which held-out photos a figure is of.
Slice = Literal["all", "with_it", "without_it", "pasted", "erased", "class"]


class RepairOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str = Field(description="The new model's name.")
    concepts: list[str] = Field(
        min_length=1,
        max_length=MOST_CONCEPTS,
        description="What the model must stop leaning on, each as `LABEL:ID`: a class's label, "
        "synset or index, and a concept of it. The concepts of one class count as one thing.",
    )
    bank: str | None = Field(None, description="That holds them. Default: the active one.")
    per_class: int = Field(100, ge=4, description="The most photos from one class.")
    held_out: float = Field(
        0.2,
        gt=0,
        le=0.5,
        description="The share of the photos that is kept for the report, unless the data set "
        "has a train split and another.",
    )
    seed: int = Field(0, ge=0, lt=2**32)


class Comparison(BaseModel):
    """The accuracy of both models on the same held-out photos."""

    slice: Slice
    photos: str = Field(description="Which ones, in words.")
    class_id: int | None = None
    label: str | None = None
    before: Rate
    after: Rate


class Removed(BaseModel):
    """Concepts of one class."""

    class_id: int
    label: str
    concepts: list[int]
    photos: int = Field(description="How many of all the photos show them.")


class Repair(BaseModel):
    format_version: Literal[1] = 1
    model: str
    fingerprint: str
    bank: str
    new_model: str
    new_fingerprint: str
    new_bank: str
    precision: str
    seed: int
    created_at: datetime
    removed: list[Removed]
    tuned_on: int = Field(description="Photos, each also with the concepts pasted on and erased.")
    held_out: list[str] = Field(description="The photos that the tuning did not see.")
    summary: str
    warnings: list[str]
    accuracy: list[Comparison] = Field(description="A slice with no photo is left out.")
    classes: list[Comparison]
    next_step: str

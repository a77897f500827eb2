"""What a repair is asked to do, and the format of its `results.json`."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, field_validator

from tokencx_core.errors import InvalidOption, option
from tokencx_core.schemas.audit import Rate
from tokencx_core.schemas.task import Flag, Seed, TaskOptions

MOST_CONCEPTS = 50
# Which held-out photos a figure is of.
Slice = Literal["all", "with_it", "without_it", "pasted", "erased", "class"]


class RepairOptions(TaskOptions):
    name: str = Field(description="Give the new model this name.")
    concepts: Annotated[list[str], Flag("--concept", metavar="LABEL:ID")] = Field(
        min_length=1,
        max_length=MOST_CONCEPTS,
        description="The model must stop relying on these concepts, each given as `LABEL:ID`, as "
        "an audit names it. You may give several; the concepts of one class count as one thing.",
    )
    bank: str | None = Field(None, description="Use this bank instead of the model's active one.")
    weights: Annotated[Path | None, Flag(local=True)] = Field(
        None, description="Also write the new weights to this new file, as safetensors for timm."
    )
    counterfactuals: Annotated[Path | None, Flag(local=True)] = Field(
        None,
        description="Write the photos that it learned from into this new folder, at the model's "
        "input size: each as it is, with the concept pasted on, and painted over.",
    )
    per_class: int = Field(100, ge=4, description="Take at most this many photos from a class.")
    held_out: float = Field(
        0.2,
        gt=0,
        le=0.5,
        description="Keep this share of the photos for the report. A dataset with a train split "
        "keeps its other splits instead.",
    )
    seed: Seed = 0

    @field_validator("weights")
    @classmethod
    def _readable_by_timm(cls, file: Path | None) -> Path | None:
        if file and file.suffix != ".safetensors":
            raise InvalidOption(
                f"timm reads a file by its suffix; end {option('weights')} {file} in .safetensors."
            )
        return file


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

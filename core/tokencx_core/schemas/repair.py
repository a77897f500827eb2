"""A repair's options, and the format of its `results.json`.

Version 2 added the verdict, which rests on real photos. Version 1 is still read. It was judged on
pasted photos, so its verdict is `cannot_tell`.
"""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidOption, option, per_front_end
from tokencx_core.methods import require_concepts
from tokencx_core.schemas.audit import Audit, Finding, Rate
from tokencx_core.schemas.task import Flag, Seed, TaskOptions

MOST_CONCEPTS = 50

Verdict = Literal["fixed", "reduced", "not_fixed", "cannot_tell"]
RemedyName = Literal[
    "balanced_head", "counterfactual_head", "counterfactual_tuning", "balanced_tuning"
]
# Which photos a figure is of. Only version 1 has `with_it` and `without_it`.
Slice = Literal[
    "all", "against", "elsewhere", "pasted", "erased", "class", "group", "with_it", "without_it"
]

FROM_AUDIT = per_front_end(cli="--from-audit", python="from_audit=", http="'audit_job'")


class RepairOptions(TaskOptions):
    name: str = Field(description="Give the new model this name.")
    from_audit: Annotated[Path | None, Flag(metavar="DIR")] = Field(
        None, description="Repair the leading finding of the audit in this folder."
    )
    audit_job: Annotated[str | None, Flag(metavar="ID")] = Field(
        None, description="Repair the leading finding of this finished audit job."
    )
    finding: int = Field(
        1, ge=1, description="Repair this one of the audit's findings, counted from 1."
    )
    group: Annotated[str | None, Flag(metavar="COLUMN")] = Field(
        None, description="The shortcut is this metadata column, such as the site or the device."
    )
    concepts: Annotated[list[str], Flag("--concept", metavar="LABEL:ID")] = Field(
        [],
        max_length=MOST_CONCEPTS,
        description="The shortcut is these concepts of a bank, each given as `LABEL:ID`. You may "
        "give several; the concepts of one class count as one artefact.",
    )
    saved_concept: Annotated[str | None, Flag(metavar="NAME")] = Field(
        None, description="The shortcut is this concept, which a concept test saved."
    )
    masks: Annotated[Path | None, Flag(metavar="DIR")] = Field(
        None,
        description="The shortcut is what the masks in this folder mark. Each mask is named like "
        "its photo. A photo with no mask, or an empty one, does not show it.",
    )
    bank: str | None = Field(
        None,
        description="Take the concepts from this bank. The default is the audit's bank, or "
        "else the active one.",
    )
    groups: Path | None = Field(
        None, description="This table has a row for each photo, with its metadata columns."
    )
    boxes: Path | None = Field(
        None, description="These boxes say where the objects are. No paste will cover them."
    )
    split_by: Annotated[str | None, Flag(metavar="COLUMN")] = Field(
        None,
        description="Keep photos with the same value in this column, such as one patient's, in "
        "one fold. The default is the audit's. Near-duplicates always stay in one fold.",
    )
    training: bool | None = Field(
        None,
        description="Say whether the model was trained on these photos. If so, its accuracy "
        "before the repair is cross-validated. The default is decided as in an audit.",
    )
    remedy: Literal["auto", "head", "tuning"] = Field(
        "auto",
        description="Use one remedy: refit the `head`, or try `tuning` the last block. By default "
        "the head is refitted first, and tuning is tried if the pastes still mislead it.",
    )
    force: bool = Field(False, description="Keep the new model even if it is worse than the old.")
    weights: Annotated[Path | None, Flag(local=True)] = Field(
        None, description="Also write the new weights to this new file, as safetensors for timm."
    )
    counterfactuals: Annotated[Path | None, Flag(local=True)] = Field(
        None,
        description="Write the edited photos into this new folder, at the model's input size: "
        "each as it is, with the artefact pasted on, and painted over.",
    )
    per_class: int | None = Field(
        None, ge=4, description="Take at most this many photos from a class. The default is all."
    )
    held_out: float = Field(
        0.1,
        gt=0,
        le=0.5,
        description="Each fold of the cross-validation holds out about this share of the photos. "
        "There are at most ten folds.",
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

    @model_validator(mode="after")
    def _names_one_shortcut(self) -> Self:
        for names in ("from_audit", "audit_job"), ("group", "concepts", "saved_concept", "masks"):
            if len(given := [option(name) for name in names if getattr(self, name)]) > 1:
                raise InvalidOption(f"Give {given[0]} or {given[1]}, and not both.")
        return self

    @property
    def names_shortcut(self) -> bool:
        """Whether an option names the shortcut, so that it need not be taken from an audit."""
        return bool(self.group or self.concepts or self.saved_concept or self.masks)

    def check_audit(self, audit: Audit, spec: ModelSpec, fingerprint: str | None) -> None:
        """Raise unless the audit is of this model, and has the finding that is to be repaired."""
        if fingerprint not in (None, audit.fingerprint):
            raise InvalidOption(
                f"The audit is of {audit.model}, with other weights than {spec.name} has; audit "
                "this model, and repair from that audit."
            )
        if not self.names_shortcut:
            self.finding_in(audit)

    def check(self, spec: ModelSpec, *, has_audit: bool) -> None:
        """Raise unless this model can be repaired, and something says what to repair."""
        if not spec.has_head or spec.activation == "regression" or len(spec.classes) < 2:
            raise InvalidOption(
                f"{spec.name} does not choose among classes, so it cannot be repaired."
            )
        require_concepts(spec)
        if not (has_audit or self.names_shortcut):
            others = ", ".join(map(option, ("group", "concepts", "saved_concept")))
            raise InvalidOption(
                f"Say what to repair, with {FROM_AUDIT}, {others} or {option('masks')}."
            )

    def finding_in(self, audit: Audit) -> Finding:
        """Return the audit's finding that is to be repaired, or raise if it has no such one."""
        if not audit.findings:
            raise InvalidOption(
                f"The audit found nothing to repair; its status is {audit.status!r}. To name a "
                f"shortcut yourself, give {option('group')} or {option('concepts')}."
            )
        if self.finding > len(audit.findings):
            raise InvalidOption(
                f"The audit has no finding {self.finding}; it has {len(audit.findings)}."
            )
        return audit.findings[self.finding - 1]


class Comparison(BaseModel):
    """The accuracy before and after the repair, on the same held-out photos."""

    slice: Slice
    photos: str = Field(description="Which ones, in words.")
    class_id: int | None = None
    label: str | None = None
    group: str | None = None
    is_against: bool = Field(default=False, description="These photos go against the shortcut.")
    before: Rate
    after: Rate
    change: tuple[float, float] | None = Field(
        default=None, description="The 95 % interval of `after` less `before`, for paired photos."
    )


class Removed(BaseModel):
    """Concepts of one class, which were pasted and painted over."""

    class_id: int
    label: str
    concepts: list[int]
    photos: int = Field(description="How many of all the photos show them.")


class ShortcutRecord(BaseModel):
    """What was repaired."""

    source: Literal["slice", "suspect", "column", "concepts", "saved_concept", "masks"]
    title: str = Field(description='A noun phrase, such as "the column “site”".')
    against: list[str] = Field(description="The judged photos that go against it.")


class RemedyRecord(BaseModel):
    """The best setting of one remedy. The choice flatters its figures, unlike the headline's."""

    name: RemedyName
    description: str
    is_chosen: bool
    against: Rate | None = Field(description="Its cross-validated accuracy on real photos.")
    elsewhere: Rate | None


class Repair(BaseModel):
    format_version: Literal[1, 2] = 2
    verdict: Verdict = "cannot_tell"
    summary: str = Field(description="The verdict and its figures, in a few sentences.")
    shortcut: ShortcutRecord | None = Field(default=None, description="Null in version 1.")
    is_worse: bool = Field(default=False, description="The repair lost more than it gained.")
    is_kept: bool = Field(default=True, description="Whether `new_model` was stored or returned.")
    judged_by: Literal["cross_validation", "held_out_photos"] = "held_out_photos"
    accuracy: list[Comparison] = Field(
        description="`against` is the headline, and `elsewhere` shows what was lost. `pasted` and "
        "`erased` are edited photos, and are secondary. A row with no photo is left out."
    )
    groups: list[Comparison] = Field(default=[], description="By class and group, on real photos.")
    classes: list[Comparison]
    remedies: list[RemedyRecord] = Field(default=[], description="Those that were tried.")
    to_collect: str | None = Field(default=None, description="The photos that would settle it.")
    next_step: str
    warnings: list[str]
    model: str
    fingerprint: str
    bank: str = Field(description="The bank of `removed`, or empty.")
    new_model: str
    new_fingerprint: str = Field(description="Empty unless the model was stored.")
    new_bank: str = Field(description="Empty unless the model was stored.")
    precision: str
    seed: int
    created_at: datetime
    removed: list[Removed]
    tuned_on: int = Field(description="The number of real photos that the new model learned from.")
    held_out: list[str] = Field(description="The judged photos. None was scored by its learner.")

    def row(self, name: Slice) -> Comparison | None:
        """Return this row of `accuracy`, or None if it has no photo."""
        return next((row for row in self.accuracy if row.slice == name), None)

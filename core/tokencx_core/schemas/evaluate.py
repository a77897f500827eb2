"""The options of an evaluation of explanation methods."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tokencx_core.errors import InvalidOption, option
from tokencx_core.recipes import BankKind, Scope
from tokencx_core.schemas.build import SCOPE_HELP
from tokencx_core.schemas.task import Flag, Seed, TaskOptions

_OPTIONS_OF_KIND = {
    "token_cx": (
        *("target", "listing", "boxes", "masks", "mask_value", "keypoints"),
        *("steps", "groups", "compare"),
    ),
    "place": ("scope", "rank", "seeds"),
}


class EvaluateOptions(TaskOptions):
    kind: BankKind = Field(
        "token_cx",
        description="With place, score PLACE's label-free concepts instead of saliency maps.",
    )
    method: list[str] = Field(
        [],
        description="Score this method, or all. You may repeat it, and the default is the one-pass "
        "methods. Write token_cx:BANK to name a bank, and METHOD:SAMPLES to draw fewer samples. "
        "PLACE's methods are plain, gram, kl, sae and gated_sae.",
    )
    metric: list[str] = Field(
        [],
        description="Compute cost, boxes, masks, keypoints, sparseness, curves, faithfulness, "
        "sensitivity, randomisation or all. You may repeat it, and the default is the first six. "
        "PLACE's metrics are cost, reconstruction, sparsity and stability, and with a head also "
        "agreement and importance.",
    )
    target: Literal["predicted", "true"] = Field(
        "predicted",
        description="Explain each photo's predicted class, or the true one from its label.",
    )
    photos: int | None = Field(
        None,
        ge=1,
        description="Take only this many photos, balanced by class. A larger sample contains the "
        "smaller. PLACE takes this many of each class, by default 100, or 250 without classes.",
    )
    listing: Annotated[Path | None, Flag("--list")] = Field(
        None, description="Use only the photos that this table or list names."
    )
    boxes: Path | None = Field(
        None,
        description="Read the objects' boxes from this table, COCO JSON file or folder of Pascal "
        "VOC files.",
    )
    masks: Path | None = Field(
        None,
        description="Read the objects' masks from this table, with the columns file and mask. A "
        "mask's path starts at the table's folder.",
    )
    mask_value: list[int] = Field(
        [], description="This value marks the object in a mask. You may repeat it."
    )
    keypoints: Path | None = Field(
        None,
        description="Read the objects' parts from this table, with the columns file, part, x and "
        "y.",
    )
    steps: int = Field(
        100, ge=2, le=1000, description="The deletion and insertion curves take this many steps."
    )
    groups: int | None = Field(
        None,
        ge=3,
        description="The faithfulness estimate removes only this many groups of pixels, evenly "
        "spaced in the map's order. The default is all of them.",
    )
    seed: Seed = 0
    compare: list[Path] = Field(
        [],
        description="Compare the ranking of the methods with that in another model's output "
        "folder. You may repeat it.",
    )
    scope: Scope | None = Field(None, description=SCOPE_HELP)
    rank: int | None = Field(
        None, ge=1, le=128, description="PLACE fits this many concepts, by default as a build does."
    )
    seeds: int = Field(3, ge=1, le=100, description="PLACE repeats each fit with this many seeds.")
    report_only: bool = Field(
        False,
        description="Report what the output folder holds, even while a run adds to it, and compute "
        "nothing.",
    )

    @model_validator(mode="after")
    def _suit_the_kind(self) -> Self:
        for kind, names in _OPTIONS_OF_KIND.items():
            for name in names:
                if kind != self.kind and name in self.model_fields_set:
                    raise InvalidOption(
                        f"{option(name)} goes with {option('kind', kind)}; leave it out."
                    )
        return self

"""The options of a bank's build, with their limits, for the command line and for HTTP alike."""

from pydantic import BaseModel, ConfigDict, Field

from tokencx_core.recipes import BankKind, Objective, RecipeName, Scope


class BuildOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: BankKind = Field("token_cx", description="`place` needs no label and no head.")
    rank: int | None = Field(
        None,
        ge=1,
        le=128,
        description="Concepts for each class. Default: 4; for PLACE 25, or up to 100 for all.",
    )
    per_class: int | None = Field(
        None,
        ge=1,
        description="The most photos from one class. Default: 100, or 200 for a bank for all.",
    )
    recipe: RecipeName | None = Field(
        None, description="Token-CX: how evidence becomes concepts. Default: `smooth_parts`."
    )
    borrow: bool | None = Field(
        None,
        description="Token-CX: a class of under 40 photos borrows from classes with like parts. "
        "Default: true with the default recipe.",
    )
    objective: Objective | None = Field(None, description="PLACE: the loss. Default: `gram`.")
    scope: Scope | None = Field(
        None,
        description="PLACE: a basis for each class, or one for all photos. Default: `classes` "
        "where a folder names a class.",
    )
    group: int | None = Field(
        None, ge=1, le=8, description="PLACE: the side of a pooled square of patches. Default: 2."
    )
    importance: int | None = Field(
        None, ge=0, le=1000, description="PLACE: photos for the Sobol indices. Default: 8."
    )
    seed: int = Field(0, ge=0, lt=2**32)
    activate: bool = Field(False, description="Make it the active bank once it is verified.")
    suggest_names: bool = Field(
        False, description="Then suggest names for its concepts, which needs the extra `siglip`."
    )


def limits_of(option: str) -> str:
    """A number's limits, in words."""
    least, *upper = BuildOptions.model_fields[option].metadata
    if not upper:
        return f"{least.ge} or more"
    return f"{least.ge} to {upper[0].le if hasattr(upper[0], 'le') else upper[0].lt - 1}"

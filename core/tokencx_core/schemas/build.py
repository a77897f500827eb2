"""The options of the tasks that build a bank and find its exemplars."""

from typing import Annotated

from pydantic import Field

from tokencx_core.catalog import NAME_PATTERN
from tokencx_core.recipes import BankKind, Objective, RecipeName, Scope
from tokencx_core.schemas.task import Flag, Seed, TaskOptions

SCOPE_HELP = (
    "PLACE finds concepts for each class, or one set for all photos. The default is classes if the "
    "photos are labelled."
)


class BuildOptions(TaskOptions):
    kind: BankKind = Field(
        "token_cx",
        description="A token_cx bank explains classes. A place bank needs no label and no head.",
    )
    rank: int | None = Field(
        None,
        ge=1,
        le=128,
        description="Find this many concepts for each class, up to 128. The default is 4. For "
        "PLACE it is 25, or up to 100 in a bank for all photos.",
    )
    per_class: Annotated[int | None, Flag(alias="--photos")] = Field(
        None,
        ge=1,
        description="Take at most this many photos from a class. The default is 100, or 200 in a "
        "bank for all photos.",
    )
    recipe: RecipeName | None = Field(
        None,
        description="This recipe turns Token-CX's evidence into concepts. The default is "
        "smooth_parts.",
    )
    borrow: bool | None = Field(
        None,
        description="Fit a class that has fewer than 40 photos also on classes with similar "
        "parts. This is on by default with the default recipe. Until the build "
        "ends, each such photo takes about 0.3 MB of disk.",
    )
    objective: Objective | None = Field(
        None, description="PLACE minimizes this loss. The default is gram, and kl needs a head."
    )
    scope: Scope | None = Field(None, description=SCOPE_HELP)
    group: int | None = Field(
        None,
        ge=1,
        le=8,
        description="PLACE averages squares of this many patches a side for its fit, from 1 to 8. "
        "The default is 2.",
    )
    importance: int | None = Field(
        None,
        ge=0,
        le=1000,
        description="PLACE measures each concept's importance on this many photos, if the model "
        "has a head. The default is 8, and 0 skips that step.",
    )
    seed: Seed = 0
    activate: bool = Field(False, description="Make the new bank the active one.")
    suggest_names: bool = Field(
        False, description="Then suggest names for its concepts, which needs the extra `siglip`."
    )
    crops: bool = Field(
        True,
        description="Keep pictures of the exemplars in the bank. Whoever may read the bank sees "
        "them.",
    )


class StoredBuildOptions(BuildOptions):
    """The options of a build whose bank is stored in the home."""

    name: str = Field(pattern=f"^{NAME_PATTERN}$", description="Give the new bank this name.")


class IndexOptions(TaskOptions):
    bank: str | None = Field(None, description="Use this bank instead of the model's active one.")
    predict: bool = Field(
        False, description="Ignore the labels, and use each photo's predicted class."
    )


class ExemplarsOptions(TaskOptions):
    job: str = Field(description="Take the exemplars from the results of this job of photos.")
    bank: str = Field(description="This bank explained those photos, and gets the exemplars.")

"""The options of a request for an explanation, with their defaults and limits."""

import difflib
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, Final, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from tokencx_core.errors import InvalidOption, option

MAX_CLASSES = 10  # explained in one request
PRESENT = 0.5  # the probability above which a multi-label model finds a class
MIN_PROBABILITY = 0.05  # below the top prediction, a less likely class gets no regions
MAX_SAVED_CONCEPTS = 16  # mapped in one request
STRONGEST_CONCEPTS = 8  # drawn from a bank for all photos, which may hold a hundred
OBJECT_THRESHOLD = 0.1  # chosen by `make benchmark-threshold`
CONCEPT_THRESHOLD = 0.6
SAVED_THRESHOLD = 0.5  # a saved concept's map is a probability
OBJECT_MIN_AREA = 0.005  # about one patch
CONCEPT_MIN_AREA = 0.001  # keeps a concept that shows in a single patch
OUTLINE_THRESHOLD = 0.5  # an outline is a probability
OUTLINE_MIN_AREA = 0.0005  # the worker has dropped the stray pieces, so this takes only crumbs
RUNNER_UP: Final = "runner-up"  # as `versus`: the likeliest other class
REPEATABLE = ("target", "concepts", "classes")  # the options that are lists

Refine = Annotated[
    Literal["edges", "sam", "none"] | None,
    Field(
        description="How regions get their outline. `edges` spreads the map over similar "
        "patches and snaps it to the photo's edges. `sam` uses Segment Anything, for which the "
        "worker needs an extra. `none` only enlarges the map. The default is `edges` for the "
        "labeling formats, and otherwise `none`. In JSON it adds each explanation's `outline`, and "
        "changes no map.",
    ),
]


class _Options(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False
    )

    @field_validator(*REPEATABLE, mode="before", check_fields=False)
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Check what a user gave. None or an empty string stands for an option's default."""
        for name in given:
            if name not in cls.model_fields:
                near = difflib.get_close_matches(name[:80], cls.model_fields, n=1)
                cure = (
                    f"did you mean {near[0]!r}?" if near else f"use {', '.join(cls.model_fields)}."
                )
                raise InvalidOption(f"There is no option {name[:80]!r}; {cure}")
        try:
            return cls.model_validate({k: v for k, v in given.items() if v not in (None, "")})
        except ValidationError as error:
            first = error.errors()[0]
            raise InvalidOption(
                f"The option {option(str(first['loc'][0]))} is not valid: {first['msg']}."
            ) from None


class ModelOptions(_Options):
    """What is computed."""

    model: str | None = Field(
        None,
        description="The model to explain. The default is the first one that has the `bank`, or "
        "else the first one that is served.",
    )
    target: list[str] = Field(
        [],
        max_length=MAX_CLASSES,
        description="The class to explain, by index, synset or label. You may give several. The "
        "default is the top prediction, or a regression's first output.",
    )
    top_k: int = Field(
        1,
        ge=1,
        le=MAX_CLASSES,
        description="Explain the k most likely classes, or all if the model has fewer. "
        "It cannot be combined with `target`.",
    )
    bank: str | None = Field(
        None, description="The bank to use. The default is the model's active one."
    )
    method: str = Field(
        "token_cx", description="The explanation method. `GET /methods` lists them."
    )
    interventions: bool = Field(
        False,
        description="Add each concept's `keep` and `drop`, at two more forward passes for each. "
        "A method without concepts refuses it.",
    )
    concepts: list[str] = Field(
        [],
        description="Also map this saved concept of the model, named in any letter case. "
        f"Repeat it, or list up to {MAX_SAVED_CONCEPTS} by commas.",
    )
    contributions: bool | None = Field(
        None,
        description="Add each concept's `contribution`, and the `joint_drop`. With five or six "
        "concepts it costs about 12 forward passes a class. A method without concepts refuses it.",
    )
    versus: str | None = Field(
        None,
        description="Explain the class's logit less that of this class: an index, synset or "
        f"label, or `{RUNNER_UP}` for the likeliest other class. It costs nothing more, and holds "
        "for the maps, `contribution`, `keep` and `drop` alike.",
    )
    refine: Refine = None

    def for_regions(self) -> Self:
        """These options, for an answer that regions will be cut from."""
        return self if self.refine else self.model_copy(update={"refine": "edges"})

    @field_validator("concepts")
    @classmethod
    def _by_commas(cls, given: list[str]) -> list[str]:
        """Each once, and but for the letter case as it is stored."""
        parts = unicodedata.normalize("NFC", ",".join(given)).split(",")
        names = [" ".join(part.split()) for part in parts if part.strip()]
        if len(names) > MAX_SAVED_CONCEPTS:
            raise ValueError(f"one request maps up to {MAX_SAVED_CONCEPTS} saved concepts")
        return list({name.casefold(): name for name in names}.values())

    @model_validator(mode="after")
    def _one_way_to_choose(self) -> Self:
        if self.target and self.top_k > 1:
            raise InvalidOption(
                f"{option('target')} and {option('top_k')} both choose the classes; give only one."
            )
        return self


class RegionOptions(_Options):
    """How maps become regions."""

    regions: Literal["object", "concepts"] = Field(
        "object",
        description="A labeling format gets one region for each class, or for each concept.",
    )
    shape: Literal["mask", "polygon", "box"] = Field(
        "mask", description="How a labeling format writes a region."
    )
    threshold: float | None = Field(
        None,
        gt=0,
        le=1,
        description="In a labeling format, a region holds the pixels where the map reaches "
        f"this value. The default is {OUTLINE_THRESHOLD} for an outline or a saved "
        f"concept. With `refine=none`, it is {OBJECT_THRESHOLD} for an object and "
        f"{CONCEPT_THRESHOLD} for a concept.",
    )
    min_area: float | None = Field(
        None,
        ge=0,
        le=1,
        description="In a labeling format, pieces smaller than this fraction of the `view` "
        f"are dropped. The default is {OUTLINE_MIN_AREA} for an outline. With "
        f"`refine=none`, it is {OBJECT_MIN_AREA} for an object, and for a concept "
        f"the smaller of {CONCEPT_MIN_AREA} and a fifth of a cell. These defaults "
        "never drop the piece that holds the map's peak.",
    )
    classes: list[str] = Field(
        [],
        max_length=1000,
        description="In a labeling format, only these of the explained classes get regions. "
        "Give each by index, synset or label. By default all get regions, except "
        "those whose label says that nothing is there, such as `good`, `normal` "
        "or `no defect`.",
    )
    min_probability: float | None = Field(
        None,
        ge=0,
        le=1,
        description="In a labeling format, a class below this probability gets no regions. "
        f"The default is 0 for the top prediction and {MIN_PROBABILITY} for other "
        f"classes, or {PRESENT} with a sigmoid.",
    )
    max_concepts: int | None = Field(
        None,
        ge=1,
        description="In a labeling format or `png`, draw only this many of the strongest "
        "concepts. The default is all of a class's concepts, or "
        f"{STRONGEST_CONCEPTS} from a bank for all photos.",
    )
    refine: Refine = None  # None: by the answer's outlines, if it has any


class ExplainOptions(RegionOptions, ModelOptions):
    format: str | None = Field(
        None,
        description="The answer's format. By default it follows the `Accept` header, or is `json`.",
    )
    file_name: str = Field(
        "image.jpg",
        max_length=2048,
        description="In a labeling format, the name, path or URL by which the tool knows the "
        "photo. An uploaded file's name replaces the default.",
    )

"""What travels over HTTP: the options of a request, and the answers. Server and client share it."""

import difflib
import unicodedata
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Annotated, Any, Final, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    computed_field,
    field_validator,
    model_validator,
)

from tokencx_core.catalog import Activation
from tokencx_core.errors import InvalidOption
from tokencx_core.summaries import summarise

MAX_CLASSES = 10  # explained in one request
PRESENT = 0.5  # the probability above which a multi-label model finds a class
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
_OPTIONS_IN_EVERY_STAMP = (
    "model",
    "target",
    "top_k",
    "bank",
    "method",
    "interventions",
    "concepts",
)
REPEATABLE = ("target", "concepts")  # the options that are lists

Map = Annotated[
    list[list[float]], Field(description="Rows by columns, from 0 to 1, top row first.")
]

Box = tuple[float, float, float, float]  # x0, y0, x1, y1

Refine = Annotated[
    Literal["edges", "sam", "none"] | None,
    Field(
        description="How regions get their outline. `edges` spreads the map over like patches and "
        "snaps it to the photo's edges. `sam` asks Segment Anything, which the worker needs as an "
        "extra. `none` only enlarges the map. Default: `edges` for the labeling formats, else "
        "`none`. In JSON it adds each explanation's `outline`, and changes no map.",
    ),
]


class _Options(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False
    )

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
                f"The option {first['loc'][0]!r} is not valid: {first['msg']}."
            ) from None


class ModelOptions(_Options):
    """What is computed."""

    model: str | None = Field(
        None,
        description="Default: the first model that has the `bank`, else the first that is ready.",
    )
    target: list[str] = Field(
        [],
        max_length=MAX_CLASSES,
        description="A class index, synset or label; may repeat. Default: the top prediction, "
        "or a regression's first output.",
    )
    top_k: int = Field(
        1,
        ge=1,
        le=MAX_CLASSES,
        description="Explain the k most likely classes, or all if the model has fewer. "
        "It cannot be combined with `target`.",
    )
    bank: str | None = Field(None, description="Default: the model's active bank.")
    method: str = Field("token_cx", description="One of `GET /methods`.")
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
        "concepts it costs about 25 forward passes a class. A method without concepts refuses it.",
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

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """A folder run's stamps hold this text, so a later option shows only once it is set."""
        for name, field in type(self).model_fields.items():
            if name in _OPTIONS_IN_EVERY_STAMP or getattr(self, name) != field.default:
                yield name, getattr(self, name)

    @field_validator(*REPEATABLE, mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]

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
            raise InvalidOption("'target' and 'top_k' both choose the classes; give one of them.")
        return self


class RegionOptions(_Options):
    """How maps become regions."""

    regions: Literal["object", "concepts"] = Field(
        "object", description="Labeling formats: one region for each class, or for each concept."
    )
    shape: Literal["mask", "polygon", "box"] = Field(
        "mask", description="Labeling formats: how a region is written."
    )
    threshold: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Labeling formats: the least value of the map inside a region. "
        f"Default: {OUTLINE_THRESHOLD} for an outline or a saved concept. With `refine=none`, "
        f"{OBJECT_THRESHOLD} for an object and {CONCEPT_THRESHOLD} for a concept.",
    )
    min_area: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Labeling formats: pieces under this fraction of the `view` are dropped. "
        f"Default: {OUTLINE_MIN_AREA} for an outline. With `refine=none`, {OBJECT_MIN_AREA} for an "
        f"object, and {CONCEPT_MIN_AREA} for a concept "
        "or a fifth of a cell if that is less. A region with no piece left is left out.",
    )
    max_concepts: int | None = Field(
        None,
        ge=1,
        description="Labeling formats and `png`: draw only this many concepts, the strongest. "
        f"Default: all of a class, and {STRONGEST_CONCEPTS} of a bank for all photos.",
    )
    refine: Refine = None  # None: by the answer's outlines, if it has any


class ExplainOptions(RegionOptions, ModelOptions):
    format: str | None = Field(None, description="Default: by the `Accept` header, else `json`.")
    file_name: str = Field(
        "image.jpg",
        max_length=2048,
        description="Labeling formats: the name, path or URL by which the tool knows the photo. "
        "An uploaded file's name replaces the default.",
    )


class _Answer(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class ImageSize(_Answer):
    """Pixels of the upright photo."""

    width: int
    height: int


class Grid(_Answer):
    rows: int
    columns: int


def _is_none(value: object) -> bool:
    return value is None


class ClassName(_Answer):
    class_id: int
    synset: str = Field(description="Empty for a model's own labels.")
    label: str
    distinct_label: str | None = Field(
        None,
        exclude_if=_is_none,
        description="In an answer, where a model's own label is blank or fits two classes: "
        "what the labeling formats write for it.",
    )


class ClassMatch(ClassName):
    aliases: list[str] = Field([], description="Its other names.")


class ClassMatches(_Answer):
    total: int = Field(description="Before `limit`.")
    classes: list[ClassMatch]


class Prediction(ClassName):
    probability: float


class Output(ClassName):
    value: float


class ScoredClass(ClassName):
    probability: float | None = Field(description="It is null for a regression.")
    logit: float


class BankUsed(_Answer):
    name: str
    sha256: str = Field(description="The checksum of its `bases.safetensors`.")
    rank: int = Field(description="The number of concepts for each class.")
    block: int = Field(description="The block whose tokens it reads, counted from 1.")


class Peak(_Answer):
    """A concept's strongest patch, and its centre in pixels of the upright photo."""

    patch_id: int = Field(description="Patches are counted row by row, from 0.")
    x: float
    y: float


class Naming(NamedTuple):
    """The fields that say what a concept is called."""

    name: str | None = None
    suggested_name: str | None = None
    suggestion_confidence: float | None = None


class _NamedConcept(_Answer):
    id: int = Field(description="The column of the class's basis.")
    name: str | None = Field(description="It is null until someone names the concept.")
    suggested_name: str | None = Field(
        None, description="A model-labelled guess, which `name` overrides. It may be wrong."
    )
    suggestion_confidence: float | None = Field(
        None, description="From 0 to 1: how far that word stood out from the others on offer."
    )


class Concept(_NamedConcept):
    score: float = Field(
        description="The concept's highest activation in any patch. A concept that the photo "
        "lacks has 0, a map of zeros, and a `peak` that means nothing."
    )
    share: float = Field(description="The concept's part of all activation.")
    heatmap: Map
    peak: Peak
    exemplars_url: str | None
    keep: float | None = Field(
        None, exclude_if=_is_none, description="The logit that the concept's region alone gives."
    )
    drop: float | None = Field(
        None,
        exclude_if=_is_none,
        description="The logit that is lost without that region. It is near 0 where another "
        "concept repeats this one, which `contribution` does not miss.",
    )
    contribution: float | None = Field(
        None,
        exclude_if=_is_none,
        description="How much the concept mattered, in logits: its Shapley value, with patches "
        "left out at the model's input. A negative one speaks against the class.",
    )
    contribution_error: float | None = Field(
        None,
        exclude_if=_is_none,
        description="Its standard error. It is 0 where up to five concepts hold patches, since "
        "the values are then exact.",
    )


class SummaryPart(_Answer):
    text: str
    concepts: list[int] = Field(description="The ids of the concepts that this text names, if any.")
    suggested: bool = Field(description="Whether the text is a `suggested_name`.")


class SavedConcept(_Answer):
    """A concept that was tested and saved with the model, in this photo."""

    name: str
    score: float = Field(description="From 0 to 1: how much the photo is like its examples.")
    peak_score: float = Field(description="The heatmap's highest value: high for a small mark too.")
    grid: Grid = Field(description="The size of its heatmap, which may differ from the answer's.")
    heatmap: Map = Field(description="How much each cell is like them, on the scale of `score`.")
    peak: Peak


class Outline(_Answer):
    """Where the object is, more finely than the model's maps tell. Regions are cut from it."""

    method: Literal["edges", "sam"]
    png: str = Field(
        repr=False,
        description="A grey PNG in base64, to be stretched over the whole upright photo. "
        "Levels above 127 are more likely the object than not.",
    )


class Explanation(ClassName):
    """A bank for all photos gives one, of the class -1, with no probability or logit."""

    probability: float | None = Field(description="It is null for a regression too.")
    logit: float | None = Field(description="Of a regression, the output itself.")
    concept_source: Literal["bank", "image"] | None = Field(
        description="`image` where the bank lacks the class: the concepts are then fitted to this "
        "photo alone, and do not compare across photos. "
        "Null, with no `concepts`, for a method that gives only a saliency."
    )
    bank: BankUsed | None
    explained_variance: float | None = Field(
        description="The part of the class's evidence that its concepts reproduce. "
        "It does not compare between recipes, since each has its own evidence."
    )
    saliency: Map
    concepts: list[Concept] = Field(description="By falling score.")
    versus: ScoredClass | None = Field(
        None, exclude_if=_is_none, description="The class whose logit was taken off this one's."
    )
    joint_drop: float | None = Field(
        None,
        exclude_if=_is_none,
        description="The logit that is lost without the patches of all the concepts. "
        "The contributions add up to it.",
    )
    contributions_to: ScoredClass | None = Field(
        None,
        exclude_if=_is_none,
        description="With a bank for all photos, the class that the contributions are for: "
        "the first `target`, or the top prediction.",
    )
    outline: Outline | None = Field(
        None,
        exclude_if=_is_none,
        description="With the option `refine`, unless the bank is for all photos.",
    )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary(self) -> str:
        """The explanation in one sentence, for people. Concepts that share a name count as one."""
        return "".join(words.text for words in summarise(self))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary_parts(self) -> list[SummaryPart]:
        """The same sentence in pieces, so that a page can mark the names."""
        return [SummaryPart(**words._asdict()) for words in summarise(self)]


class Timings(_Answer):
    decode: float
    queue: float
    compute: float = Field(description="Of the whole batch that held this photo.")


def _whole_photo(fields: dict[str, Any]) -> Box:
    size = fields.get("image")
    return (0, 0, size.width, size.height) if size else (0, 0, 0, 0)


class ExplainAnswer(_Answer):
    model: str
    method: str
    image: ImageSize
    view: Box = Field(
        default_factory=_whole_photo,
        description="x0, y0, x1, y1 of the part of the photo that the model saw. Every map "
        "covers exactly this box: the whole photo, unless the model's preprocessing crops.",
    )
    grid: Grid = Field(description="The size of every map. It depends on the model and the method.")
    predictions: list[Prediction] = Field(
        description="The five most likely classes, and with a sigmoid all others above "
        f"{PRESENT}. There are none if the model has no head, or is a regression."
    )
    activation: Activation | None = Field(
        None,
        description="How logits became probabilities: with `sigmoid` each class is judged alone, "
        "and a `regression` has none. It is null if the model has no head.",
    )
    outputs: list[Output] = Field([], description="Every output of a regression, in order.")
    explanations: list[Explanation]
    saved_concepts: list[SavedConcept] = Field(
        [], description="One for each value of the option `concepts`."
    )
    warnings: list[str] = Field(
        description="What to know before trusting the answer. Where there is no evidence, the maps "
        "are zero, with a warning; no number is ever NaN."
    )
    timings_ms: Timings


class ModelInfo(_Answer):
    name: str
    state: Literal["loading", "ready", "failed"]
    device: str | None
    reason: str | None = Field(description="Why the model is not ready.")
    input_size: int | None = Field(description="The input's height.")
    grid: Grid | None
    active_bank: str | None
    input_width: int | None = None
    crops: bool | None = Field(None, description="Whether it sees only the middle of a photo.")
    has_head: bool | None = Field(None, description="Without one it needs a bank for all photos.")
    classes: int | None = Field(None, description="How many it has.")
    digest: str | None = Field(None, description="Changes when the model does.")
    activation: Activation | None = Field(None, description="As in an answer.")
    multi_label: bool | None = Field(None, description="Whether a photo may have several classes.")


class ModelDetail(ModelInfo):
    labels: list[str] | None = Field(description="By class index. Null: ImageNet's classes.")


class ModelList(_Answer):
    models: list[ModelInfo]


class MethodInfo(_Answer):
    name: str
    title: str = Field("", description="Its name for people.")
    description: str
    models: list[str] = Field(description="The served models that it fits.")
    concepts: bool = Field(description="Whether it gives concepts beside the saliency.")
    passes: float = Field(description="The arithmetic of one map, in plain forward passes.")
    samples: int | None = Field(description="The changed copies of the photo that it runs.")


class MethodList(_Answer):
    methods: list[MethodInfo]


class BankInfo(_Answer):
    """A bank that cannot be used has only its names and `error`."""

    model: str
    name: str
    active: bool
    sha256: str | None = None
    rank: int | None = None
    block: int | None = None
    classes: int | None = Field(None, description="How many classes have a basis.")
    kind: str | None = Field(None, description="How its concepts were found.")
    for_all: bool | None = Field(
        None, description="Whether it is one bank for all photos, under the class -1."
    )
    recipe: str | None = None
    fingerprint: str | None = Field(None, description="Of the weights that it was built on.")
    provenance: dict[str, Any] | None = None
    error: str | None = None


class BankList(_Answer):
    banks: list[BankInfo]


class ClassEntry(ClassName):
    aliases: list[str]
    has_basis: bool


class ClassPage(_Answer):
    bank: BankUsed | None
    total: int = Field(description="Matches on all pages.")
    offset: int
    limit: int
    classes: list[ClassEntry]


class ClassConcept(_NamedConcept):
    exemplars_url: str
    importance: float | None = Field(
        None, exclude_if=_is_none, description="Its total Sobol index, where the bank holds one."
    )


class ClassDetail(ClassEntry):
    bank: BankUsed | None
    concepts: list[ClassConcept]
    diagnostics: dict[str, Any] | None


ExemplarSource = Literal["bank", "index"]
SOURCES = "`bank`: the photos that it was built on. `index`: those of `tokencx banks index`."


class ExemplarInfo(_Answer):
    concept: int
    rank: int
    image_id: str
    rel_path: str
    patch_id: int
    activation: float
    box: tuple[int, int, int, int] | None = Field(
        description="x0, y0, x1, y1 of the 3 x 3 patches around `patch_id`, in the photo's pixels."
    )
    crop_url: str | None = Field(
        description="Null unless the crop is stored, or the photo is under an image root."
    )
    source: ExemplarSource = Field("bank", description=SOURCES)
    width: int | None = Field(None, description="Of the upright photo, where the bank records it.")
    height: int | None = None
    photo_url: str | None = Field(
        None, description="The whole photo, reduced. Null if `crop_url` is."
    )


class ExemplarList(_Answer):
    exemplars: list[ExemplarInfo]
    sources: list[ExemplarSource] = Field(
        [], description="Those that have pictures for this class."
    )


class ListedConcept(_Answer):
    """A name for the option `concepts`, and what its test found."""

    name: str
    sha256: str = Field(description="Changes when the concept is saved anew.")
    target: str = Field(description="The class that it was tested for.")
    significant: bool
    verdict: str
    examples: int
    auc: float = Field(description="Of its score: held-out examples against random photos.")
    layers: list[str]
    saved_at: datetime


class ConceptList(_Answer):
    model: str
    concepts: list[ListedConcept]


class Health(_Answer):
    status: Literal["alive", "ready"]


class Problem(_Answer):
    """An error, as RFC 9457 describes it."""

    type: str
    title: str
    status: int
    code: str = Field(description="Stable; branch on this.")
    detail: str = Field(description="The cause and the cure.")

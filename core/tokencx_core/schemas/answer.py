"""The answer to a request for an explanation."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    computed_field,
)

from tokencx_core.catalog import Activation
from tokencx_core.schemas.options import PRESENT
from tokencx_core.summaries import WordSource, group_concepts, summarise

Map = Annotated[
    list[list[float]], Field(description="Rows by columns, from 0 to 1, top row first.")
]

Box = tuple[float, float, float, float]  # x0, y0, x1, y1


class AnswerModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class ImageSize(AnswerModel):
    """Pixels of the upright photo."""

    width: int
    height: int


class Grid(AnswerModel):
    rows: int
    columns: int


def is_none(value: object) -> bool:
    return value is None


class ClassName(AnswerModel):
    class_id: int
    synset: str = Field(description="Empty for a model's own labels.")
    label: str
    distinct_label: str | None = Field(
        None,
        exclude_if=is_none,
        description="In an answer, where a model's own label is blank or fits two classes: "
        "what the labeling formats write for it.",
    )


class ClassMatch(ClassName):
    aliases: list[str] = Field([], description="Its other names.")


class ClassMatches(AnswerModel):
    total: int = Field(description="The number of matches before `limit` is applied.")
    classes: list[ClassMatch]


class Prediction(ClassName):
    probability: float


class Output(ClassName):
    value: float


class ScoredClass(ClassName):
    probability: float | None = Field(description="It is null for a regression.")
    logit: float


class BankUsed(AnswerModel):
    name: str
    sha256: str = Field(description="The checksum of its `bases.safetensors`.")
    rank: int = Field(description="The number of concepts for each class.")
    block: int = Field(description="The block whose tokens it reads, counted from 1.")


class Peak(AnswerModel):
    """A concept's strongest patch, and its centre in pixels of the upright photo."""

    patch_id: int = Field(description="Patches are counted row by row, from 0.")
    x: float
    y: float


class Naming(NamedTuple):
    """The fields that say what a concept is called."""

    name: str | None = None
    suggested_name: str | None = None
    suggestion_confidence: float | None = None


class NamedConcept(AnswerModel):
    id: int = Field(description="The column of the class's basis.")
    name: str | None = Field(description="It is null until someone names the concept.")
    suggested_name: str | None = Field(
        None,
        description="A model-labelled name for what the concept's exemplars show. It has not been "
        "checked on any other photo, and never enters `summary`.",
    )
    suggestion_confidence: float | None = Field(
        None,
        description="From 0 to 1: how far that word stood out from the others on offer. It is null "
        "for a suggestion that was read from a table.",
    )


class Concept(NamedConcept):
    shows: str | None = Field(
        None,
        description="What the concept's region shows in this photo, or null where that is unsure. "
        "It is model-labelled: the most similar concepts of all classes vote with their names.",
    )
    position: str | None = Field(
        None, description="Where the region lies, in words such as `at the upper left`."
    )
    score: float = Field(
        description="The concept's highest activation in any patch. A concept that the photo "
        "lacks has 0, a map of zeros, and a `peak` that means nothing."
    )
    share: float = Field(description="The concept's part of all activation.")
    heatmap: Map
    peak: Peak
    exemplars_url: str | None
    keep: float | None = Field(
        None, exclude_if=is_none, description="The logit that the concept's region alone gives."
    )
    drop: float | None = Field(
        None,
        exclude_if=is_none,
        description="The logit that is lost without that region. It is near 0 where another "
        "concept repeats this one, which `contribution` does not miss.",
    )
    contribution: float | None = Field(
        None,
        exclude_if=is_none,
        description="How much the concept mattered, in logits: its Shapley value, with patches "
        "left out at the model's input. A negative one speaks against the class.",
    )
    contribution_error: float | None = Field(
        None,
        exclude_if=is_none,
        description="Its standard error. It is 0 where the values are exact, which they always "
        "are if up to four concepts hold patches.",
    )


class ConceptGroup(AnswerModel):
    """The concepts that share a word in this photo. Each group has one card and one figure."""

    title: str = Field(description="The word, or `concept 3` for a concept that has none.")
    title_from: WordSource | None = Field(description="The field that gave the word.")
    concepts: list[int] = Field(description="Their ids. The first gives the group its colour.")
    position: str | None = Field(description="The position of its concept, if it has only one.")
    share: float = Field(description="The sum of the concepts' shares.")
    contribution: float | None = Field(description="The sum of their contributions, if measured.")
    faint: bool = Field(
        description="Whether its peak is far weaker than the strongest concept's, as that of a "
        "concept spread over the background is. Such a group does not lead the sentence."
    )


class SummaryPart(AnswerModel):
    text: str
    concepts: list[int] = Field(description="The ids of the concepts that this text names, if any.")
    suggested: bool = Field(description="Whether the text is model-labelled, as `shows` is.")


class SavedConcept(AnswerModel):
    """A concept that was tested and saved with the model, in this photo."""

    name: str
    score: float = Field(description="From 0 to 1: how much the photo is like its examples.")
    peak_score: float = Field(description="The heatmap's highest value: high for a small mark too.")
    grid: Grid = Field(description="The size of its heatmap, which may differ from the answer's.")
    heatmap: Map = Field(
        description="How much each cell resembles the examples, on the scale of `score`."
    )
    peak: Peak


class Outline(AnswerModel):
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
    logit: float | None = Field(description="For a regression, this is the output itself.")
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
    concepts: list[Concept] = Field(description="The concepts, with the highest score first.")
    versus: ScoredClass | None = Field(
        None,
        exclude_if=is_none,
        description="The class whose logit was subtracted from this one's.",
    )
    joint_drop: float | None = Field(
        None,
        exclude_if=is_none,
        description="The logit that is lost without the patches of all the concepts. "
        "The contributions add up to it.",
    )
    contributions_to: ScoredClass | None = Field(
        None,
        exclude_if=is_none,
        description="With a bank for all photos, the class that the contributions are for: "
        "the first `target`, or the top prediction.",
    )
    saliency_note: str | None = Field(
        None,
        exclude_if=is_none,
        description="A caution to show beside the saliency, where the contributions disagree with "
        "it about what mattered.",
    )
    outline: Outline | None = Field(
        None,
        exclude_if=is_none,
        description="It is set with the option `refine`, unless the bank is for all photos.",
    )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def groups(self) -> list[ConceptGroup]:
        """The concepts that are present, grouped by their word, with the leading group first."""
        return [ConceptGroup(**group._asdict()) for group in group_concepts(self)]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary(self) -> str:
        """The explanation in one sentence, for people. Its figures are those of `groups`."""
        return "".join(words.text for words in summarise(self))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary_parts(self) -> list[SummaryPart]:
        """The same sentence in pieces, so that a page can mark the names."""
        return [SummaryPart(**words._asdict()) for words in summarise(self)]


# The fields of an `Explanation` that follow the concepts' current names, and so are not stored.
COMPUTED_FIELDS = set(Explanation.model_computed_fields)


class Timings(AnswerModel):
    decode: float
    queue: float
    compute: float = Field(description="The compute time of the whole batch that held this photo.")


def _whole_photo(fields: dict[str, Any]) -> Box:
    size = fields.get("image")
    return (0, 0, size.width, size.height) if size else (0, 0, 0, 0)


class ExplainAnswer(AnswerModel):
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

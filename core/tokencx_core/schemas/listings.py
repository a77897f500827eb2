"""What the other routes answer: models, methods, banks, classes, exemplars and problems."""

from datetime import datetime
from typing import Any, Literal

from pydantic import (
    Field,
)

from tokencx_core.catalog import Activation
from tokencx_core.schemas.answer import (
    AnswerModel,
    BankUsed,
    ClassName,
    Grid,
    NamedConcept,
    is_none,
)


class ModelInfo(AnswerModel):
    name: str
    state: Literal["loading", "ready", "failed"]
    device: str | None
    reason: str | None = Field(description="Why the model is not ready.")
    input_size: int | None = Field(description="The input's height.")
    grid: Grid | None
    active_bank: str | None
    input_width: int | None = None
    crops: bool | None = Field(None, description="Whether it sees only the middle of a photo.")
    has_head: bool | None = Field(
        None, description="A model with no head needs a bank for all photos."
    )
    classes: int | None = Field(None, description="The number of its classes.")
    digest: str | None = Field(None, description="Changes when the model does.")
    activation: Activation | None = Field(None, description="How its logits become probabilities.")
    multi_label: bool | None = Field(None, description="Whether a photo may have several classes.")


class ModelDetail(ModelInfo):
    labels: list[str] | None = Field(
        description="The labels by class index, or null for ImageNet's classes."
    )


class ModelList(AnswerModel):
    models: list[ModelInfo]


class MethodInfo(AnswerModel):
    name: str
    title: str = Field("", description="Its display name.")
    description: str
    models: list[str] = Field(description="The served models that it fits.")
    concepts: bool = Field(description="Whether it gives concepts beside the saliency.")
    per_class: bool = Field(
        True, description="Whether its map depends on the class, which `versus` needs."
    )
    passes: float = Field(description="The cost of one map, in forward passes.")
    samples: int | None = Field(description="How many perturbed copies of the photo it runs.")


class MethodList(AnswerModel):
    methods: list[MethodInfo]


class BankInfo(AnswerModel):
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
    fingerprint: str | None = Field(
        None, description="The fingerprint of the weights that it was built on."
    )
    provenance: dict[str, Any] | None = None
    error: str | None = None


class BankList(AnswerModel):
    banks: list[BankInfo]


class ClassEntry(ClassName):
    aliases: list[str]
    has_basis: bool


class ClassPage(AnswerModel):
    bank: BankUsed | None
    total: int = Field(description="The number of matches on all pages.")
    offset: int
    limit: int
    classes: list[ClassEntry]


class ClassConcept(NamedConcept):
    exemplars_url: str
    importance: float | None = Field(
        None, exclude_if=is_none, description="Its total Sobol index, where the bank holds one."
    )


class ClassDetail(ClassEntry):
    bank: BankUsed | None
    concepts: list[ClassConcept]
    diagnostics: dict[str, Any] | None


MatchedBy = Literal["name", "suggested_name", "exemplars"]


class ConceptMatch(AnswerModel):
    class_id: int
    label: str
    concept: int
    name: str | None
    suggested_name: str | None = Field(description="A model-labelled name.")
    suggestion_confidence: float | None
    matched_by: MatchedBy = Field(
        description="Whether the text is in that name, or the concept is listed for its `fit`."
    )
    fit: float | None = Field(
        description="How well the exemplars fit the text, in standard deviations above the bank's "
        "average concept. Under 3 it may well be chance. It is null if only names were searched."
    )
    exemplars_url: str


class ConceptMatches(AnswerModel):
    model: str
    bank: str
    concepts: list[ConceptMatch] = Field(
        description="Matches among users' names, then among suggestions, then the best fits."
    )
    note: str | None = Field(description="If only names were searched: why, and what to do.")


ExemplarSource = Literal["bank", "index"]
SOURCES = (
    "With `bank`, the exemplars come from the photos that the bank was built "
    "on. With `index`, they come from those given to `tokencx banks index`."
)


class ExemplarInfo(AnswerModel):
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
    width: int | None = Field(
        None, description="The upright photo's width, if the bank records it."
    )
    height: int | None = None
    photo_url: str | None = Field(
        None, description="The whole photo, reduced. Null if `crop_url` is."
    )


class ExemplarList(AnswerModel):
    exemplars: list[ExemplarInfo]
    sources: list[ExemplarSource] = Field(
        [], description="The sources that have pictures for this class."
    )


class ListedConcept(AnswerModel):
    """A name for the option `concepts`, and what its test found."""

    name: str
    sha256: str = Field(description="Changes when the concept is saved anew.")
    target: str = Field(description="The class that it was tested for.")
    significant: bool
    verdict: str
    examples: int
    auc: float = Field(
        description="The ROC AUC of its score, on held-out examples against random photos."
    )
    layers: list[str]
    saved_at: datetime


class ConceptList(AnswerModel):
    model: str
    concepts: list[ListedConcept]


class Health(AnswerModel):
    status: Literal["alive", "ready"]


class Problem(AnswerModel):
    """An error, as RFC 9457 describes it."""

    type: str
    title: str
    status: int
    code: str = Field(description="A stable name for the error, which programs can rely on.")
    detail: str = Field(description="The cause, and what to do.")
    options: list[str] = Field([], description="The options that `detail` names, if it names any.")

"""The format of a test's `results.json`. Each list by layer follows `Results.layers`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Fusion = Literal["gcav", "plain_mean"]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Effect(_Part):
    share: float  # the change in the class's logit, as a share of `Results.gap`
    p: float  # corrected for both effects and all concepts


class ScoresByLayer(_Part):
    """One way to get a direction in every layer, and its TCAV scores."""

    scores: list[float]  # the mean over the runs
    deviations: list[float]  # over the runs
    mean: float
    std: float  # over the layers, as are the next two
    cv: float  # `std` over the mean
    rr: float  # the range over the mean
    fitted_std: float | None  # GCAV alone: on the photos that it was trained on, as published
    aucs: list[float]  # held-out examples against held-out random photos
    auc: float
    weak_layers: list[str]  # whose AUC is over 0.05 below that of their CAVs
    p_against_random_concept: float | None  # Welch's test on the runs; None for that concept


class LayerTest(_Part):
    layer: str
    p: float  # against random concepts' directions; corrected for all layers and concepts
    significant: bool
    textbook_p: float  # Welch's test against random pairs, with Holm's correction


class NearbyConcept(_Part):
    """A bank's concept whose maps are like the tested concept's."""

    class_id: int
    concept: int
    name: str | None
    correlation: float


class Concept(_Part):
    name: str
    significant: bool
    direction: Literal["for", "against"] | None
    verdict: str
    notes: list[str] = []  # why a figure that seems to speak against the verdict does not
    examples: int
    held_out: int
    lift: Effect
    slope: Effect
    layer_tests: list[LayerTest]
    tcav: ScoresByLayer
    gcav: ScoresByLayer
    plain_mean: ScoresByLayer  # the mean of the CAVs over the layers of one width
    gcav_without_variance_loss: ScoresByLayer
    mean_embedding: ScoresByLayer  # GCAV without its third stage
    default: Fusion  # which of them the heatmaps use
    nearest: list[NearbyConcept] = []
    saved: bool = False


class Target(_Part):
    class_id: int
    label: str


class Results(_Part):
    format_version: Literal[1] = 1
    model: str
    fingerprint: str
    target: Target
    seed: int
    layers: list[str]
    runs: int
    images: int
    random_photos: int
    gap: float  # how far the class's logit is higher on its own photos than on random ones
    bank: str | None  # that `nearest` refers to
    warnings: list[str]
    concepts: list[Concept]
    random_concept: Concept  # random photos that took the place of examples

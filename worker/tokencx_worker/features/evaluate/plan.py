"""What an evaluation is asked to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class EvaluationPlan:
    folder: Path
    model: str
    out: Path
    methods: tuple[str, ...] = ()  # "grad_cam", "token_cx:BANK", "rise:SAMPLES" or "all"
    metrics: tuple[str, ...] = ()
    target: Literal["predicted", "true"] = "predicted"
    photos: int | None = None  # the first so many of a seeded order that takes the classes in turn
    listing: Path | None = None  # a table that names the photos to use
    boxes: Path | None = None
    masks: Path | None = None
    mask_values: tuple[int, ...] = ()
    steps: int = 100
    groups: int | None = None  # of the faithfulness estimate; None: all
    seed: int = 0
    keypoints: Path | None = None

"""Checks the keywords that describe a model."""

from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, ValidationInfo, field_validator

from tokencx_core.catalog import Activation
from tokencx_core.datasets.class_names import listed_labels, read_labels
from tokencx_core.schemas.task import TaskOptions

Resample = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]

_Side = Annotated[int, Field(ge=8, le=2048)]


class ModelKeywords(TaskOptions):
    """The keywords of `Explainer`, whose docstring describes them."""

    labels: tuple[str, ...] | None = None
    transform: Callable[..., Any] | None = None
    input_size: tuple[_Side, _Side] | None = None
    mean: tuple[float, float, float] | None = None
    std: tuple[float, float, float] | None = None
    crop: float | None = Field(None, ge=0, le=1)
    resample: Resample | None = None
    bit_depth: int | None = Field(None, ge=8, le=16)
    preprocessed: bool | None = None
    activation: Activation | None = None
    output: Callable[..., Any] | None = None
    block: int | None = None

    @field_validator("input_size", "mean", "std", mode="before")
    @classmethod
    def _one_for_all(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None:
            return None
        values = np.ravel(value.tolist() if hasattr(value, "tolist") else value).tolist()
        count = 2 if info.field_name == "input_size" else 3
        return values * count if len(values) == 1 else values

    @field_validator("mean", "std")
    @classmethod
    def _on_the_unit_scale(cls, values: Any, info: ValidationInfo) -> Any:
        if values and max(map(abs, values)) > 1:
            raise ValueError("it is for pixels from 0 to 1, so divide the mean and the std by 255")
        if values and info.field_name == "std" and min(values) <= 0:
            raise ValueError("it must be above 0")
        return values

    @field_validator("labels", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        if value is None:
            return None
        if isinstance(value, str | PathLike):
            return read_labels(Path(value).expanduser())
        try:
            return listed_labels(dict(value) if isinstance(value, Mapping) else [*map(str, value)])
        except (KeyError, TypeError):
            raise ValueError("give a list, or one label for each index from 0") from None

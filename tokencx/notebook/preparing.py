"""From a user's module and keywords to a loaded model."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from tokencx.notebook.keywords import checked
from tokencx_core.catalog import BUILT_IN, Activation, ModelSpec
from tokencx_core.datasets.class_names import listed_labels, read_labels
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.converting import ConvertedModel
from tokencx_worker.models.modules import convert_module

if TYPE_CHECKING:
    from tokencx.notebook.explainer import ModelArguments

_Side = Annotated[int, Field(ge=8, le=2048)]
_Level = Annotated[float, Field(ge=-1, le=1)]


class _Said(BaseModel):
    """What the keywords say of the model, with their limits."""

    model_config = ConfigDict(extra="forbid")

    labels: list[str] | None = None
    input_size: tuple[_Side, _Side] | None = None
    mean: tuple[_Level, _Level, _Level] | None = None
    std: tuple[_Level, _Level, _Level] | None = None
    crop: float | None = Field(None, ge=0, le=1)
    resample: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] | None = None
    activation: Activation | None = None
    block: int | None = None

    @field_validator("input_size", "mean", "std", mode="before")
    @classmethod
    def _one_for_all(cls, value: Any, info: ValidationInfo) -> Any:
        values = np.ravel(value).tolist()
        return (
            values * (2 if info.field_name == "input_size" else 3) if len(values) == 1 else values
        )

    @field_validator("labels", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        if isinstance(value, str | PathLike):
            return read_labels(Path(value).expanduser())
        try:
            return listed_labels(dict(value) if isinstance(value, Mapping) else [*map(str, value)])
        except (KeyError, TypeError):
            raise ValueError("give a list, or one label for each index from 0") from None


def converted(module: Any, arguments: "ModelArguments") -> ConvertedModel:
    apart = "processor", "device", "precision"
    said = {name: v for name, v in arguments.items() if v is not None and name not in apart}
    choices = Choices(**dict(checked(_Said, said)))
    name = re.sub("[^A-Za-z0-9]", "", type(module).__name__)[:64] or "model"
    model = convert_module(name, module, choices, arguments.get("processor"))
    return replace(
        model, spec=model.spec.model_copy(update={"name": _built_in(model.spec) or name})
    )


def _built_in(spec: ModelSpec) -> str | None:
    """Under its name, the same weights get the banks that ship with tokencx."""
    own = spec.fingerprint, spec.labels
    return next((s.name for s in BUILT_IN.values() if (s.fingerprint, s.labels) == own), None)


@contextmanager
def undisturbed() -> Iterator[None]:
    """The caller's `inference_mode` and `autocast` do not reach in, and its seed does not move."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield

"""A timm architecture that can hold a checkpoint's backbone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from timm.layers.pos_embed import resample_abs_pos_embed
from torch import nn

from tokencx_core.errors import UnsupportedModel, option
from tokencx_worker.models.importers.parts import Parts
from tokencx_worker.models.preprocessing import Preprocessing, Size

# transformers' names of activations, and timm's.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu6": "relu6",
    "leaky_relu": "leaky_relu",
    "mish": "mish",
    "tanh": "tanh",
    "silu": "silu",
    "swish": "silu",
}


@dataclass
class Layout:
    architecture: str
    arguments: dict[str, Any]  # of `create_network`
    parts: Parts  # whose tensors inside have timm's names
    preprocessing: Preprocessing  # the usual one, unless `knows_preprocessing`
    knows_preprocessing: bool = False
    knows_levels: bool = False  # whether the weights themselves hold the mean and the std
    is_grey: bool = False
    patch: int | None = None  # of a network that must be told its input size
    grid: Size | None = None  # that the position embedding has; None: not a ViT
    antialias: bool = True  # when that embedding is resampled
    notes: list[str] = field(default_factory=list)  # what was assumed
    module: nn.Module | None = None  # to record in place of an architecture: see `recordings`
    lacks_head: bool = False  # whether that module ends before the head, which `parts` holds

    def resize(self, size: Size) -> None:
        """Take inputs of this size, down to whole patches."""
        if self.patch:
            grid = size[0] // self.patch, size[1] // self.patch
            if min(grid) < 2:
                raise UnsupportedModel(
                    f"The input must be {2 * self.patch} pixels or more each way; give a larger "
                    f"{option('input_size')}."
                )
            if size != (whole := (grid[0] * self.patch, grid[1] * self.patch)):
                self.notes.append(f"The input is {whole[0]} x {whole[1]}, to make whole patches.")
            if self.grid not in (None, grid) and "pos_embed" in self.parts.inside:
                self._resample_positions(grid)
            size, self.arguments["img_size"] = whole, list(whole)
        self.preprocessing = self.preprocessing.at(size)

    def _resample_positions(self, grid: Size) -> None:
        assert self.grid
        table = self.parts.inside["pos_embed"].float()
        prefix = table.shape[1] - math.prod(self.grid)
        self.parts.inside["pos_embed"] = resample_abs_pos_embed(
            table, [*grid], [*self.grid], prefix, antialias=self.antialias
        )
        self.notes.append(
            f"The position embedding is resampled from {self.grid[0]} x {self.grid[1]} patches to "
            f"{grid[0]} x {grid[1]}: see {option('input_size')}."
        )
        self.grid = grid


def activation_of(config: Mapping[str, Any], default: str, field: str = "hidden_act") -> str:
    """timm's name for the activation that a transformers config names."""
    if (name := str(config.get(field, default))) not in _ACTIVATIONS:
        raise UnsupportedModel(
            f"The config's {field} is {name[:80]!r}, which tokencx lacks; use a model with one of "
            f"{', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


def require_agreement(config: Mapping[str, Any], **found: object) -> None:
    """transformers builds what the config says, and then skips or invents tensors unasked."""
    for name, value in found.items():
        said = config.get(name, value)
        if (list(said) if isinstance(said, tuple) else said) != value:
            raise UnsupportedModel(
                f"config.json says {name} is {said}, and in the weights it is {value}; "
                "correct it, or use the config.json that was saved with them."
            )


def mlp_ratio(hidden: int, width: int) -> float:
    return (hidden + 0.5) / width if hidden % width else hidden // width  # timm floors the product

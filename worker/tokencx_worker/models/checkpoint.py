"""What a model is converted from: its tensors and configs, and what the user says about them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from tokencx_core.catalog import Activation
from tokencx_core.errors import InvalidOption
from tokencx_worker.models.preprocessing import Size, Triple


class NoSuchBlock(InvalidOption):
    """`Choices.block` is none of the model's."""


@dataclass(frozen=True)
class Checkpoint:
    origin: str  # a repository and its commit, or a file's name
    weights: dict[str, Tensor]  # a state dict, under the names of the library that made it
    config: dict[str, Any] = field(default_factory=dict)  # as timm's or transformers' config.json
    preprocessor: dict[str, Any] = field(default_factory=dict)  # of transformers' image processor
    notes: tuple[str, ...] = ()  # what was chosen in reading it
    folder: Path | None = None  # that holds its files
    module: nn.Module | None = None  # that the weights are of, frozen, if it is in memory


@dataclass(frozen=True)
class Choices:
    """What a user says in place of the source's own files. None: as those say."""

    revision: str | None = None
    architecture: str | None = None
    heads: int | None = None
    labels: Sequence[str] | None = None
    input_size: Size | None = None
    mean: Triple | None = None
    std: Triple | None = None
    crop: float | None = None  # the fraction of the shorter side that is kept; 0: no crop
    pooling: Literal["token", "mean", "max"] | None = None
    block: int | None = None
    activation: Activation | None = None
    resample: str | None = None
    head_activation: str | None = None  # between the layers of the head; "none" for none
    ignore: Sequence[str] = ()  # modules and tensors that play no part in the output
    base: str | None = None  # the source that an adapter was trained on
    head_from: Path | None = None  # a file with the head's weights
    prompts: Sequence[str] = ()  # of a zero-shot model, each with {} for the label

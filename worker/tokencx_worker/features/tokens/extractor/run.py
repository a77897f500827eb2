"""A run's folder, which holds all that the questions need.

tokens.safetensors      the token file, with the split that training used
checkpoint.safetensors  the state after the last whole epoch, until training ends
extractor.safetensors   the weights of the epoch with the lowest validation loss
cache/                  scores that are finished; it may be deleted
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from tokencx_core.errors import InvalidOption, option
from tokencx_worker.engine.networks import fingerprint
from tokencx_worker.features.statistics import Estimate
from tokencx_worker.features.tokens.context import RunContext
from tokencx_worker.features.tokens.extractor.networks import EXTRACTORS, Shape
from tokencx_worker.features.tokens.inputs.file import TRAIN, TokenFile, read_tensors, read_tokens
from tokencx_worker.passes.cache import PassCache, Tensors

TOKENS, CHECKPOINT, WEIGHTS = (f"{n}.safetensors" for n in ("tokens", "checkpoint", "extractor"))


class TrainingPlan(BaseModel):
    extractor: Literal["convolutional", "residual", "transformer"] = "convolutional"
    size: Literal["small", "published"] = "small"
    epochs: int = 20
    batch: int = 32
    rate: float = 1e-2
    seed: int = 0

    @classmethod
    def of(cls, **flags: Any) -> "TrainingPlan":
        """Return a plan in which each flag that is None has the default of the chosen size."""
        published = {"epochs": 80, "batch": 512, "rate": 1e-3}
        given = {name: value for name, value in flags.items() if value is not None}
        return cls(**(published | given if given.get("size") == "published" else given))

    def rate_in(self, epoch: int) -> float:
        """Return an epoch's learning rate: the paper's steps, or a cosine for short runs."""
        if self.size == "published":
            return self.rate / 10.0 ** (4 * epoch // self.epochs)
        return self.rate * (1 + math.cos(math.pi * epoch / self.epochs)) / 2


class Epoch(BaseModel):
    train_loss: float
    validation_loss: float
    validation_accuracy: float


class TrainingRecord(BaseModel):
    """The metadata of the checkpoint and of the weights. Its version is that of the folder."""

    format_version: Literal[1] = 1
    plan: TrainingPlan
    tokens: str  # the token file's digest
    history: list[Epoch] = []
    kept_epoch: int = 0  # counted from 1
    accuracy: Estimate | None = None  # on the test images
    accuracy_by_concept: list[float | None] = []


@dataclass(frozen=True, eq=False)
class ExtractorRun:
    context: RunContext
    folder: Path
    file: TokenFile
    record: TrainingRecord
    network: nn.Module

    @classmethod
    def fresh(
        cls, context: RunContext, folder: Path, file: TokenFile, record: TrainingRecord
    ) -> "ExtractorRun":
        """Return a run with the seeded weights that training starts from."""
        shape, plan = Shape(file.codebook.shape[1], file.grid, len(file.concepts)), record.plan
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(plan.seed)
            network = EXTRACTORS[plan.extractor](shape, plan.size == "published")
        return cls(
            context, folder, file, record, network.to(context.device).eval().requires_grad_(False)
        )

    @classmethod
    def open(cls, context: RunContext, folder: Path) -> "ExtractorRun":
        if not (folder / WEIGHTS).is_file():
            cure = (
                "again to finish it"
                if (folder / CHECKPOINT).is_file()
                else f"with it as {option('out')}"
            )
            raise InvalidOption(
                f"{folder} holds no trained extractor; run `tokencx tokens train` {cure}."
            )
        weights, record = read_state(folder / WEIGHTS)
        file = read_tokens(folder / TOKENS)
        if file.digest() != record.tokens:
            raise InvalidOption(f"{folder / TOKENS} has changed since training; train again.")
        run = cls.fresh(context, folder, file, record)
        run.network.load_state_dict(weights)
        return run

    @cached_property
    def codebook(self) -> Tensor:
        """Each channel standardised over the training images.

        A ViT has a few channels a thousand times as large as the rest, which would set the noise.
        """
        entries, used = self.file.codebook, self.counts / self.counts.sum()
        centred = entries - used @ entries
        spread = (used @ centred.square()).sqrt()
        return (centred / torch.where(spread > 1e-6 * spread.max(), spread, 1)).to(
            self.context.device
        )

    @cached_property
    def counts(self) -> Tensor:
        """[entries]: how often each occurs in the training images."""
        tokens = self.file.tokens[self.file.images(TRAIN)]
        return torch.bincount(tokens.flatten(), minlength=len(self.file.codebook))

    @cached_property
    def identity(self) -> tuple[str, str]:
        return self.record.tokens, fingerprint(self.network)

    @cached_property
    def cache(self) -> PassCache:
        return PassCache(self.folder / "cache")

    def untrained(self) -> "ExtractorRun":
        return replace(
            self, network=self.fresh(self.context, self.folder, self.file, self.record).network
        )

    def embed(self, grids: Tensor) -> Tensor:
        """E = B[t]: [images, rows, columns] -> [images, channels, rows, columns]."""
        return self.codebook[grids.to(self.context.device)].permute(0, 3, 1, 2)

    @torch.no_grad()
    def logits(self, grids: Tensor) -> Tensor:
        """Return the extractor's outputs, [images, concepts], on the host."""
        return torch.cat([self.network(self.embed(part)).cpu() for part in grids.split(32)])


def read_state(path: Path) -> tuple[Tensors, TrainingRecord]:
    tensors, metadata = read_tensors(path)
    try:
        return tensors, TrainingRecord.model_validate_json(metadata.get("record", ""))
    except ValidationError:
        raise InvalidOption(f"{path} is damaged, or needs a newer tokencx.") from None

"""The queue contract: what the API asks of a worker, and what comes back."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from tokencx_core.methods import METHODS, TOKEN_CX

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]

OUTLINE_PIXELS = 512 * 512  # the most of a task's `photo`, and so of an outline
MAX_OUTLINE_SIDE = 2048


@dataclass(frozen=True)
class Prompt:
    """What an annotator drew, in fractions of the upright photo's width and height."""

    points: tuple[tuple[float, float, bool], ...] = ()  # x, y, and whether it is on the object
    box: tuple[float, float, float, float] | None = None  # x0, y0, x1, y1


@dataclass(frozen=True, eq=False)
class Task:
    """One photo to explain."""

    pixels: Pixels  # [height, width, 3]: upright sRGB, as `images.model_input` gives it
    model: str
    targets: tuple[int, ...] = ()  # empty: the `top_k` most likely classes
    top_k: int = 1
    bank: str | None = None  # None: the bank that is active when the batch runs
    method: str = "token_cx"
    interventions: bool = False
    deadline: float | None = None  # seconds since the epoch; a late task is dropped, not computed
    request_id: str | None = None  # for the worker's log
    concepts: tuple[str, ...] = ()  # names of the model's saved concepts, to be mapped too
    digest: str | None = None  # of the `ModelSpec` that the API read; a worker with another refuses
    contributions: bool = False
    versus: int | Literal["runner-up"] | None = None  # its logit is taken off each explained one
    refine: Literal["edges", "sam"] | None = None
    photo: Pixels | None = None  # with `refine`: all of the photo, as `images.outline_input` gives
    view: tuple[float, float, float, float] | None = None  # of the model, in pixels of `photo`
    prompt: Prompt | None = None  # for `sam`, in place of the evidence

    @property
    def is_slow(self) -> bool:
        """Whether it takes many passes. A worker answers quicker tasks between two of them."""
        is_sampled = self.method in METHODS and METHODS[self.method].samples is not None
        return is_sampled or self.contributions or self.interventions or self.refine == "sam"

    @property
    def runs_alone(self) -> bool:
        """Whether it gains nothing from a batch, so that no other task should wait with it."""
        return self.method != TOKEN_CX or self.is_slow


@dataclass(frozen=True)
class BankRef:
    name: str
    sha256: str
    rank: int
    block: int


@dataclass(frozen=True, eq=False)
class Concepts:
    """One class's concepts in one photo, in the order of the basis columns."""

    scores: Floats  # [rank]
    shares: Floats  # [rank]
    heatmaps: Floats  # [rank, rows, columns]
    explained_variance: float
    bank: BankRef | None  # None: the concepts were fitted to this photo alone
    keep: Floats | None = None  # [rank]
    drop: Floats | None = None  # [rank]
    contributions: Floats | None = None  # [rank]
    contribution_errors: Floats | None = None  # [rank]
    joint_drop: float | None = None
    shows: tuple[str | None, ...] = ()  # what each region shows here; empty if nothing can tell


@dataclass(frozen=True)
class ClassScore:
    class_id: int
    probability: float | None
    logit: float


@dataclass(frozen=True, eq=False)
class OutlineMap:
    method: Literal["edges", "sam"]
    levels: Pixels  # [height, width] of the task's `photo`: 255 is surely the object


@dataclass(frozen=True, eq=False)
class Explained:
    class_id: int  # that of `EVERY_CLASS`, with no probability or logit, from a bank for all
    probability: float | None
    logit: float | None
    saliency: Floats  # [rows, columns]
    concepts: Concepts | None  # None: the method gives a saliency alone
    versus: ClassScore | None = None
    contributions_to: ClassScore | None = None  # only from a bank for all
    outline: OutlineMap | None = None


@dataclass(frozen=True, eq=False)
class SavedConceptMap:
    """A concept that a user named, tested and saved, in one photo."""

    name: str
    score: float  # from 0 to 1: how much the photo is like the concept's examples
    heatmap: Floats  # [rows, columns], from 0 to 1, on a grid of its own


@dataclass(frozen=True, eq=False)
class Outcome:
    predictions: tuple[tuple[int, float], ...]  # class and probability; of a regression, its value
    explanations: tuple[Explained, ...]
    warnings: tuple[str, ...]
    compute_ms: float  # of the whole batch
    batch_size: int
    named: tuple[SavedConceptMap, ...] = ()  # one for each of the task's `concepts`


@dataclass(frozen=True)
class ModelStatus:
    name: str
    state: Literal["loading", "ready", "failed"]
    device: str | None = None
    reason: str | None = None  # why it is not ready
    digest: str | None = None  # of the `ModelSpec` that was loaded


class Queue(Protocol):
    """Carries tasks to a worker. Its methods run on the API's event loop."""

    async def start(self) -> None:
        """Return at once; models may still be loading."""

    async def close(self) -> None:
        """Finish what was accepted, then let go of threads and connections."""

    async def models(self) -> list[ModelStatus]:
        """Return what the workers serve, in the order of preference."""

    async def explain(self, task: Task) -> Outcome:
        """Wait for the outcome, or raise a `TokencxError`. Cancelling drops a task that waits."""

    async def waiting(self) -> int:
        """Return how many tasks wait for a worker."""

    async def has_build_worker(self) -> bool:
        """Return whether any process runs long tasks, such as builds and audits."""

    async def submit_job(self, job_id: str) -> None:
        """Enqueue a stored job of any kind. If this fails, the workers find the job on disk."""

    async def withdraw_job(self, job_id: str, model: str) -> None:
        """Take a cancelled job out of the queue. If this fails, the workers pass it over."""

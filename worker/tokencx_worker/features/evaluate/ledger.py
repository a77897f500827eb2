"""An evaluation's folder. Scores are appended as they come, so that no work is done twice.

run.json       what the scores are of: the weights, the target, the seed, and each setup
scores.jsonl   one line for each photo, method and metric; a later line replaces an earlier one
maps/          the maps of the first photos, for the report and for metrics that are added later

A PLACE evaluation has few scores, and keeps them all in its `run.json`.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from tokencx_core.catalog import BUILT_IN, ModelSpec
from tokencx_core.errors import InvalidOption, option
from tokencx_core.writes import write_atomically
from tokencx_worker.passes.resuming import digest

T = TypeVar("T", bound=BaseModel)


class EvaluationSetup(BaseModel):
    format_version: Literal[1] = 1
    model: str
    fingerprint: str
    preprocessing: str = ""  # a digest of it; empty for a built-in model
    labels: tuple[str, ...] | None = None  # None: ImageNet's
    activation: str = "softmax"
    folder: str
    target: str
    seed: int
    device: str
    precision: str = "exact"
    methods: dict[str, str | None] = {}  # each one's setup; None where it does not fit the model
    metrics: dict[str, str] = {}
    warnings: list[str] = []  # of the latest run


class Score(BaseModel):
    photo: str
    stamp: str  # of the photo's bytes and class
    method: str
    metric: str
    setups: tuple[str, str]  # of the method and of the metric
    marks: str = ""  # a digest of the boxes or the mask
    target: int | None = None
    in_bank: bool | None = None  # for Token-CX: whether the bank has the target
    values: dict[str, Any] = {}
    failure: str | None = None


class Ledger:
    def __init__(self, folder: Path, setup: EvaluationSetup) -> None:
        self.folder, self.setup = folder, setup
        self._scores: dict[tuple[str, ...], Score] = {}
        self._stamps: dict[str, str] = {}
        self._file = folder / "scores.jsonl"
        data = self._file.read_bytes() if self._file.exists() else b""
        self._torn = not data.endswith(b"\n") and bool(data)
        for line in data.splitlines():
            with suppress(ValidationError):  # cut short by a kill, and so computed again
                self._remember(Score.model_validate_json(line))

    @classmethod
    def read(cls, folder: Path) -> "Ledger":
        return cls(folder, read_run(folder, EvaluationSetup))

    @classmethod
    def extend(cls, folder: Path, setup: EvaluationSetup) -> "Ledger":
        """Start the folder, or add the methods and metrics of `setup` to those that it holds."""
        ledger = cls.read(folder) if (folder / "run.json").exists() else cls(folder, setup)
        fixed = "model", "fingerprint", "preprocessing", "folder", "target", "seed", "precision"
        require_same(folder, ledger.setup, setup, (*fixed, "activation"))
        ledger.setup.labels, ledger.setup.warnings = setup.labels, setup.warnings
        ledger.setup.methods |= setup.methods
        ledger.setup.metrics |= setup.metrics
        write_atomically(folder / "run.json", ledger.setup.model_dump_json(indent=2).encode())
        return ledger

    def has(self, wanted: Score) -> bool:
        known = self._scores.get(_key(wanted))
        return known is not None and known.marks == wanted.marks

    def add(self, score: Score) -> None:
        with self._file.open("ab") as file:
            line = score.model_dump_json(exclude_defaults=True).encode()
            file.write(b"\n" * self._torn + line + b"\n")
        self._torn = False
        self._remember(score)

    def saw(self, photo: str, stamp: str) -> None:
        # Older ledgers hold one mark for any byte that is not UTF-8. No photo counts twice.
        self._stamps.pop(re.sub(r"\\x[0-9a-f]{2}", "\ufffd", photo), None)
        self._stamps[photo] = stamp

    def scores(self) -> list[Score]:
        """Return the scores of each photo's latest version, under the latest setups."""
        return [
            score
            for score in self._scores.values()
            if score.stamp == self._stamps.get(score.photo)
            and score.setups
            == (self.setup.methods.get(score.method), self.setup.metrics.get(score.metric))
        ]

    def maps(self, photo: str, stamp: str) -> Path:
        return self.folder / "maps" / digest(photo, stamp)

    def _remember(self, score: Score) -> None:
        self._scores[_key(score)] = score
        self.saw(score.photo, score.stamp)


class PlaceSetup(BaseModel):
    model: str
    fingerprint: str
    preprocessing: str
    folder: str
    listing: str  # a digest of the photos' names and contents; in version 1, names and sizes
    scope: str
    photos: int  # the most for each class
    rank: int
    block: int
    seed: int
    precision: str = "exact"


class PlaceScore(BaseModel):
    class_id: int
    label: str
    photos: int
    seed: int
    method: str
    metric: str
    values: dict[str, float]


class PlaceLedger(BaseModel):
    format_version: Literal[1, 2] = 2
    kind: Literal["place"] = "place"
    setup: PlaceSetup
    records: list[PlaceScore] = []
    warnings: list[str] = []  # of the latest run


def read_run(folder: Path, kind: type[T]) -> T:
    """Return a folder's `run.json`, which must be of this kind of evaluation."""
    try:
        return kind.model_validate_json((folder / "run.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        raise InvalidOption(
            f"{folder} holds no evaluation of this kind that this version of tokencx can read."
        ) from None


def require_same(folder: Path, stored: object, asked: object, names: Iterable[str]) -> None:
    """Raise unless the folder's scores were made with the same value of each of these fields."""
    for name in names:
        if (old := getattr(stored, name)) != (new := getattr(asked, name)):
            raise InvalidOption(
                f"{folder} holds scores for the {name} {old}, not {new}; "
                f"give another {option('out')}."
            )


def preprocessing_digest(spec: ModelSpec) -> str:
    """Return a hash of the preprocessing, which a model of the same name and weights may change."""
    if spec.name in BUILT_IN:
        return ""
    return digest(spec.size, spec.crop, spec.resample, spec.mean, spec.std)


def map_file(folder: Path, method: str, setup: str) -> Path:
    return folder / f"{digest(method, setup)}.npy"


def _key(score: Score) -> tuple[str, ...]:
    return score.photo, score.stamp, score.method, score.metric, *score.setups

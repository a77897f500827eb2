"""What a PLACE evaluation keeps in its folder: `run.json`, with the setup and every score."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from tokencx_core.errors import InvalidOption
from tokencx_core.writes import write_atomically
from tokencx_worker.passes.resuming import require_same


class PlaceSetup(BaseModel):
    model: str
    fingerprint: str
    preprocessing: str
    folder: str
    listing: str  # a digest of the photos' names and sizes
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
    format_version: Literal[1] = 1
    kind: Literal["place"] = "place"
    setup: PlaceSetup
    records: list[PlaceScore] = []

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / "run.json").read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValidationError):
            raise InvalidOption(
                f"{folder} holds no PLACE evaluation that this version of tokencx can read; "
                "give another --out."
            ) from None

    @classmethod
    def resume(cls, folder: Path, setup: PlaceSetup) -> Self:
        found = cls.read(folder) if (folder / "run.json").exists() else cls(setup=setup)
        require_same(folder, found.setup, setup, PlaceSetup.model_fields)
        return found

    def save(self, folder: Path) -> None:
        write_atomically(folder / "run.json", self.model_dump_json().encode())

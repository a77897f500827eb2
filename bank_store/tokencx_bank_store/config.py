"""A bank's `config.json`, in tokencx's schema or in that of Token-CX's authors."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, JsonValue, PositiveInt, field_validator, model_validator

from tokencx_core.recipes import BankKind

CONFIG = "config.json"


class BankConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: Literal[1, 2] = 1  # 2 for a PLACE bank, which a reader of 1 would misread
    model: str
    kind: BankKind = "token_cx"
    recipe: str = "published"  # of a PLACE bank, the objective
    rank: PositiveInt
    block: PositiveInt  # the evidence block, counted from 1
    fingerprint: str | None = None  # of the weights that the bank was built on
    provenance: dict[str, JsonValue] = {}

    @field_validator("provenance", mode="before")
    @classmethod
    def _as_json(cls, value: Any) -> Any:
        return json_safe(value)

    @model_validator(mode="after")
    def _has_its_kinds_version(self) -> Self:
        if self.kind == "place" and self.format_version < 2:
            raise ValueError("a bank of kind place has format version 2")
        return self

    def basis_shape(self, channels: int) -> tuple[int, int]:
        """A PLACE basis has rows for the tokens' positive parts, then for their negative parts."""
        return channels * (2 if self.kind == "place" else 1), self.rank

    def with_provenance(self, extra: Mapping[str, Any]) -> "BankConfig":
        return self.model_copy(update={"provenance": self.provenance | json_safe(extra)})

    def to_bytes(self) -> bytes:
        return json.dumps(self.model_dump(), indent=2).encode() + b"\n"


def read_config(folder: Path) -> dict[str, Any]:
    """The fields as they are stored; none where the file is absent."""
    if not (folder / CONFIG).exists():
        return {}
    try:
        fields = json.loads((folder / CONFIG).read_bytes())
    except ValueError as error:
        raise ValueError(f"{CONFIG} is not valid JSON ({error})") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{CONFIG} is not a JSON object")
    version = fields.get("format_version", fields.get("schema_version", 1))
    if version not in (1, "1", 2 if is_native(fields) else 1):
        raise ValueError(f"it has format version {version!r}, which needs a newer tokencx")
    return fields


def is_native(fields: Mapping[str, Any]) -> bool:
    """Whether tokencx wrote these fields."""
    return "format_version" in fields


def json_safe(value: Any) -> Any:
    """Plain JSON values: NaN and infinity become None, and unknown types become text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)

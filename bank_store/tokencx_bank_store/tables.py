"""`exemplars.parquet` and `diagnostics.parquet`. pyarrow is large, so it is imported on use."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tokencx_bank_store.config import json_safe
from tokencx_core.catalog import ModelSpec

EXEMPLARS = "exemplars.parquet"
DIAGNOSTICS = "diagnostics.parquet"


@dataclass(frozen=True)
class Exemplar:
    """A photo in which a concept is strong, and its strongest patch."""

    concept: int  # the basis column
    rank: int  # from 1, the strongest first
    image_id: str
    rel_path: str
    width: int | None
    height: int | None
    patch_id: int
    activation: float


# Each field's column and type.
_EXEMPLAR_COLUMNS = {
    "concept": ("concept_idx", "int64"),
    "rank": ("exemplar_rank", "int64"),
    "image_id": ("image_id", "string"),
    "rel_path": ("rel_path", "string"),
    "width": ("width", "int64"),
    "height": ("height", "int64"),
    "patch_id": ("patch_id", "int64"),
    "activation": ("activation", "double"),
}
_JSON_TEXT = {b"encoding": b"json"}  # marks a column whose values fit no one Parquet type


class ClassTable:
    """A Parquet file's rows, by class."""

    def __init__(self, path: Path, only_class: int | None = None) -> None:
        """`only_class` owns all rows of a file with no `class_idx` column."""
        import pyarrow as pa

        # `pyarrow.parquet` would load every cloud's client too: 17 MB in each API process.
        from pyarrow._parquet import ParquetReader

        try:
            with path.open("rb") as file:
                reader = ParquetReader()
                reader.open(file, pre_buffer=False)
                self._table = reader.read_all(use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{path.name} is missing, damaged or cut off ({error})") from None
        if "class_idx" in self._table.column_names:
            self._classes = np.array(self._table["class_idx"].to_pylist(), dtype=np.int64)
        elif only_class is not None or not len(self._table):
            self._classes = np.full(len(self._table), only_class or 0)
        else:
            raise ValueError(f"{path.name} has no column class_idx")

    def rows(self, class_id: int) -> list[dict[str, Any]]:
        found = np.flatnonzero(self._classes == class_id)
        runs = np.split(found, np.flatnonzero(np.diff(found) > 1) + 1) if len(found) else []
        rows = [row for run in runs for row in self._table.slice(run[0], len(run)).to_pylist()]
        for name in [field.name for field in self._table.schema if field.metadata == _JSON_TEXT]:
            for row in rows:
                row[name] = json.loads(row[name])
        return rows

    def model_ids(self) -> set[str]:
        if "model_id" not in self._table.column_names:
            return set()
        return {str(name) for name in set(self._table["model_id"].to_pylist()) if name}


def exemplar_from(row: dict[str, Any]) -> Exemplar:
    for column in ("concept_idx", "exemplar_rank", "patch_id", "activation"):
        if not isinstance(row.get(column), int | float) or not math.isfinite(row[column]):
            raise ValueError(f"{EXEMPLARS} lacks a number in column {column}")
    names = (row.get(column) for column in ("image_id", "sample_id", "rel_path"))
    width, height = (json_safe(row.get(column)) for column in ("width", "height"))
    return Exemplar(
        concept=int(row["concept_idx"]),
        rank=int(row["exemplar_rank"]),
        image_id=next((str(name) for name in names if name is not None), ""),
        rel_path=str(row.get("rel_path") or ""),
        width=int(width) if width else None,
        height=int(height) if height else None,
        patch_id=int(row["patch_id"]),
        activation=float(row["activation"]),
    )


def _model_id(spec: ModelSpec) -> str:
    return spec.published_id or spec.name


def write_exemplars(
    path: Path, spec: ModelSpec, classes: Iterable[tuple[int, list[dict[str, Any]]]]
) -> None:
    """`classes` yields each class with the fields of its exemplars."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    owner = {"model_id": "string", "class_idx": "int64", "synset": "string", "class_name": "string"}
    schema = pa.schema([*owner.items(), *_EXEMPLAR_COLUMNS.values()])
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        rows: list[dict[str, Any]] = []
        for class_id, exemplars in classes:
            info = spec.classes[class_id]
            values = (_model_id(spec), class_id, info.synset, info.label)
            rows += [
                dict(zip(owner, values, strict=True))
                | {column: fields[name] for name, (column, _) in _EXEMPLAR_COLUMNS.items()}
                for fields in exemplars
            ]
            if len(rows) >= 2048:
                writer.write_table(pa.Table.from_pylist(rows, schema))
                rows = []
        writer.write_table(pa.Table.from_pylist(rows, schema))


def write_diagnostics(
    path: Path, spec: ModelSpec, classes: Sequence[tuple[int, dict[str, Any]]]
) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [{**row, "model_id": _model_id(spec), "class_idx": index} for index, row in classes]
    fields, columns = [], []
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        types = {type(value) for value in values if value is not None}
        is_plain = types <= {int, float} or types in ({str}, {bool})
        columns.append(pa.array(values if is_plain else [json.dumps(value) for value in values]))
        fields.append(pa.field(name, columns[-1].type, metadata=None if is_plain else _JSON_TEXT))
    with path.open("wb") as file:
        pq.write_table(pa.table(columns, schema=pa.schema(fields)), file)

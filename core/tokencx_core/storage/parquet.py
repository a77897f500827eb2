"""Images inside Parquet files, as Hugging Face's `datasets` writes them.

The image in row 17 of `train.parquet` has the path `train.parquet/17`, or `train.parquet/17/a.jpg`
if the row also holds its file's name. Jobs and reports store such paths like any other.
"""

import json
import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

from tokencx_core.errors import DamagedImage, InvalidOption, NotAnImage, NotFound
from tokencx_core.storage.spool import SPOOL

Opener = Callable[[], AbstractContextManager[BinaryIO]]

ROW_PATH = re.compile(r"(?i:\.parquet)[/\\]([0-9]{1,12})([/\\][^/\\]+)?$")
_IMAGE_COLUMNS = ("image", "img", "photo", "picture", "image_bytes", "jpg", "jpeg", "png")
_BUFFER_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Shard:
    """What the footer of a Parquet file with images says.

    Attributes:
        path: The file.
        footer: pyarrow's `FileMetaData`.
        image: The column of images.
        is_struct: That column holds Hugging Face's pairs of `bytes` and `path`, not bare bytes.
        plain: The columns of texts, numbers and truth values, or lists of them.
        class_names: The names of each `ClassLabel` column's classes.
        starts: The first row of each row group, and then the number of rows.
    """

    path: Path
    footer: Any
    image: str
    is_struct: bool
    plain: list[str]
    class_names: dict[str, list[str]]
    starts: list[int]

    def names(self, opener: Opener) -> list[str]:
        """Return each image's path below the file."""
        found = [""] * self.starts[-1]
        if self.is_struct:
            table = self._read(opener, [f"{self.image}.path"])
            found = [(cell or {}).get("path") or "" for cell in table.get(self.image, [])] or found
        ends = (re.split(r"[/\\]", str(name))[-1].strip()[-100:] for name in found)
        return [
            f"{row}/{end}" if end.strip(".") and end.isprintable() and "?" not in end else str(row)
            for row, end in enumerate(ends)
        ]

    def columns(self, opener: Opener) -> dict[str, list[Any]]:
        """Return the values of the `plain` columns."""
        return self._read(opener, self.plain)

    def image_bytes(self, opener: Opener, row: int, version: object) -> bytes:
        """Return one image. Parquet is read by row group, so its whole group goes to the spool."""
        if row >= self.starts[-1]:
            raise NotFound(f"{self.path.name} has no row {row}.")
        group, wanted = bisect_right(self.starts, row) - 1, b""

        def images() -> Iterator[tuple[object, bytes]]:
            nonlocal wanted
            for at, data in enumerate(self._group(opener, group), self.starts[group]):
                wanted = data if at == row else wanted
                yield (self.path, version, at), data

        with _lock_of(self.path, group):
            if (kept := SPOOL.get((self.path, version, row))) is None:
                SPOOL.put(images())
        if data := kept or wanted:
            return data
        raise NotAnImage("The row holds no image, or only its path; embed the images' bytes.")

    def _read(self, opener: Opener, columns: list[str]) -> dict[str, list[Any]]:
        with _opened(self.path, opener, self.footer) as file:
            return dict(file.read(columns, use_threads=False).to_pydict())

    def _group(self, opener: Opener, group: int) -> Iterator[bytes]:
        column = f"{self.image}.bytes" if self.is_struct else self.image
        with _opened(self.path, opener, self.footer, DamagedImage) as file:
            for batch in file.iter_batches(16, [group], [column], use_threads=False):
                for cell in batch.column(0).to_pylist():
                    yield (cell and cell["bytes"] if self.is_struct else cell) or b""


def read_shard(path: Path, opener: Opener) -> Shard | None:
    """Read a Parquet file's footer. Return None if it has no column of images."""
    with _opened(path, opener) as file:
        footer, schema = file.metadata, file.schema_arrow
    from pyarrow import types

    def is_bytes(kind: Any) -> bool:
        return bool(
            types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)
        )

    def is_plain(kind: Any) -> bool:
        inner = getattr(kind, "value_type", kind)
        is_embedding = inner is not kind and types.is_floating(inner)
        return inner.num_fields == 0 and not (is_bytes(inner) or is_embedding)

    features = _features(schema.metadata)
    structs = [
        field.name
        for field in schema
        if types.is_struct(field.type)
        and any(part.name == "bytes" and is_bytes(part.type) for part in field.type)
        and features.get(field.name, {}).get("_type", "Image") == "Image"
    ]
    usual = [
        field.name
        for field in schema
        if field.name.lower() in _IMAGE_COLUMNS and (field.name in structs or is_bytes(field.type))
    ]
    if not (found := [name for name in usual if name == "image"] or usual or structs):
        return None
    if len(found) > 1:
        raise InvalidOption(
            f"The photos in {path} could be its column {found[0]!r} or its column {found[1]!r}; "
            "call the right one `image`."
        )
    plain = [field.name for field in schema if is_plain(field.type)]
    names = {name: own for name in plain if (own := _class_names(features.get(name)))}
    sizes = (footer.row_group(group).num_rows for group in range(footer.num_row_groups))
    starts = list(accumulate(sizes, initial=0))
    return Shard(path, footer, found[0], found[0] in structs, plain, names, starts)


@contextmanager
def _opened(
    path: Path, opener: Opener, footer: Any = None, failure: type[Exception] = InvalidOption
) -> Iterator[Any]:
    try:
        import pyarrow as pa  # large, and a slim install lacks it
        import pyarrow.parquet as pq
    except ImportError:
        raise InvalidOption(f"{path} needs `pip install pyarrow`.") from None
    with opener() as file:
        try:
            yield pq.ParquetFile(file, metadata=footer, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except (FileNotFoundError, PermissionError):
            raise
        except (pa.ArrowException, OSError, UnicodeError) as error:
            cause = " ".join(str(error).split())[:200]
            raise failure(f"{path} is not a Parquet file, or is damaged: {cause}") from None


def _features(metadata: dict[bytes, bytes] | None) -> dict[str, Any]:
    """Return the description of each column that `datasets` leaves in the schema."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        found = json.loads((metadata or {})[b"huggingface"])["info"]["features"]
        # Older versions write a list of labels as a JSON list.
        return {
            name: {"feature": own[0]} if isinstance(own, list) else {**own}
            for name, own in found.items()
        }
    return {}


def _class_names(feature: Any) -> list[str]:
    """Return the names of a `ClassLabel`, or of the one in a list of labels."""
    if not isinstance(feature, dict):
        return []
    if feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
        return [str(name) for name in feature["names"]]
    return _class_names(feature.get("feature"))


@lru_cache(maxsize=256)
def _lock_of(path: Path, group: int) -> threading.Lock:
    return threading.Lock()

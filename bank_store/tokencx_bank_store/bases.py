"""`bases.safetensors`: `bases` [classes, channels, rank] and `class_indices` [classes]."""

import json
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from tokencx_core.tasks import Floats

BASES = "bases.safetensors"
_FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}


def map_bases(path: Path) -> tuple[list[int], Floats]:
    """The class of each basis, and a read-only memory map of the bases."""
    try:
        with safe_open(path, framework="numpy") as tensors:  # checks the header against the size
            shape = tuple(tensors.get_slice("bases").get_shape())
            classes = tensors.get_tensor("class_indices").reshape(-1)
    except (SafetensorError, TypeError) as error:
        raise ValueError(f"{BASES} is damaged or cut off ({error})") from None
    shape = (1, *shape) if len(shape) == 2 else shape
    if len(shape) != 3 or 0 in shape or shape[0] != len(classes) or classes.dtype.kind not in "iu":
        raise ValueError(f"{BASES} has bases of shape {list(shape)} for {len(classes)} classes")
    # The library hands out only copies, so the map needs the tensor's place in the file.
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        entry = json.loads(file.read(length))["bases"]
    if entry["dtype"] not in _FLOATS:
        raise ValueError(f"{BASES} holds {entry['dtype']} values, not float32")
    offset = 8 + length + entry["data_offsets"][0]
    mapped = np.memmap(path, _FLOATS[entry["dtype"]], "r", offset, shape)
    bases = np.asarray(mapped, dtype=np.float32)
    bases.flags.writeable = False
    return classes.tolist(), bases


def check_basis(class_id: int, basis: Floats) -> None:
    if not np.isfinite(basis).all():
        raise ValueError(f"the basis of class {class_id} holds NaN or infinity")
    if basis.min() < 0:
        raise ValueError(f"the basis of class {class_id} holds negative values")


def write_bases(
    path: Path, class_ids: Sequence[int], shape: tuple[int, int], bases: Iterable[Floats]
) -> None:
    """Write one basis of `shape` at a time; the library would need them all in memory."""
    with path.open("wb") as file:
        file.writelines(encode_bases(class_ids, shape, bases))


def encode_bases(
    class_ids: Sequence[int], shape: tuple[int, ...], bases: Iterable[Floats]
) -> Iterator[bytes]:
    """Yield the file's bytes: the header with the classes, and then each basis."""
    count = len(class_ids)
    middle, end = 8 * count, (8 + 4 * math.prod(shape)) * count
    entries = {
        "class_indices": {"dtype": "I64", "shape": [count], "data_offsets": [0, middle]},
        "bases": {"dtype": "F32", "shape": [count, *shape], "data_offsets": [middle, end]},
    }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)  # aligns the values
    yield struct.pack("<Q", len(header)) + header + np.array(class_ids, "<i8").tobytes()
    for basis in bases:
        yield basis.astype("<f4").tobytes()

"""Tasks and results as bytes: a version, a JSON tree, then the arrays' raw values.

Only the dataclasses of `tokencx_core.tasks` can be built, so a message cannot run code.
"""

import json
import math
import struct
from dataclasses import is_dataclass
from typing import Any

import numpy as np

from tokencx_core import tasks
from tokencx_core.errors import TokencxError, error_with

VERSION = 2  # raise it when a record or a field is renamed after a release

_HEAD = struct.Struct("<HI")  # the version, and the length of the tree
_RECORDS: dict[str, Any] = {name: kind for name, kind in vars(tasks).items() if is_dataclass(kind)}
_DTYPES = ("|u1", "<f4")


def pack(value: object) -> bytes:
    arrays = bytearray()

    def describe(part: object) -> Any:
        if isinstance(part, np.ndarray):
            dtype, start = _DTYPES[part.dtype != np.uint8], len(arrays)
            arrays.extend(part.astype(dtype, copy=False).tobytes())
            return {"is": "array", "dtype": dtype, "shape": part.shape, "start": start}
        if isinstance(part, np.generic):
            return part.item()
        if isinstance(part, TokencxError):
            return {"is": "error", "code": part.code, "detail": part.message}
        return {"is": type(part).__name__, **vars(part)}

    tree = json.dumps(value, default=describe, separators=(",", ":")).encode()
    return b"".join((_HEAD.pack(VERSION, len(tree)), tree, arrays))


def unpack(data: bytes) -> Any:
    """Return what was packed. Arrays are read-only views of `data`."""

    def build(node: dict[str, Any]) -> Any:
        kind = node.pop("is")
        if kind == "array" and node["dtype"] in _DTYPES:
            count, start = math.prod(node["shape"]), end + node["start"]
            return np.frombuffer(data, node["dtype"], count, start).reshape(node["shape"])
        if kind == "error":
            return error_with(**node)
        fields: dict[str, Any] = {k: _tuples(v) for k, v in node.items()}
        return _RECORDS[kind](**fields)

    try:
        version, length = _HEAD.unpack_from(data)
        if version != VERSION:
            raise ValueError(f"version {version}")
        end = _HEAD.size + length
        return json.loads(data[_HEAD.size : end], object_hook=build)
    except (struct.error, ValueError, KeyError, TypeError) as error:
        raise TokencxError(
            f"A message in Redis cannot be read ({error}); run one version of tokencx throughout."
        ) from None


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value

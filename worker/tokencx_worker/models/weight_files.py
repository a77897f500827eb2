"""One file of weights: safetensors, or a pickle that holds nothing but tensors and plain values."""

import argparse
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tokencx_core.errors import UnsupportedModel

PICKLES = ".pt", ".pth", ".ckpt", ".bin", ".tar", ".pkl", ".pickle"
SUFFIXES = ".safetensors", *PICKLES

_OTHER_FORMATS = {
    ".onnx": "an ONNX model",
    ".tflite": "a TensorFlow Lite model",
    ".pb": "a TensorFlow model",
    ".h5": "a Keras model",
    ".keras": "a Keras model",
    ".engine": "a TensorRT engine",
    ".mlmodel": "a Core ML model",
}
_TRAINING_STATE = re.compile(
    r".*(optim|sched|scaler|rng|callback|loop|hyper_param|history).*|opt|amp|args", re.IGNORECASE
)
_NUMPY: Any = np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]
# Values that training scripts save beside the weights. Making one runs no code of the file's.
_PLAIN_VALUES: list[Any] = [
    argparse.Namespace,
    PurePosixPath,
    (PurePosixPath, f"{PosixPath.__module__}.PosixPath"),
    np.dtype,
    np.ndarray,
    *(type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"),
    *(
        (make, f"numpy.{core}.multiarray.{make.__name__}")
        for make in _NUMPY
        for core in ("core", "_core")
    ),
]


def read_weight_file(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Its tensors, by dotted names, and what else it holds. It is judged by its content."""
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"version h"):
        raise UnsupportedModel(f"{path.name} is a Git LFS pointer; run `git lfs pull` beside it.")
    if kind := _OTHER_FORMATS.get(path.suffix.lower()):
        raise UnsupportedModel(
            f"{path.name} is {kind}, which tokencx does not read, since it needs PyTorch's "
            "gradients; give the PyTorch checkpoint that the file was exported from."
        )
    if start[8:] != b"{" and start.startswith((b"PK", b"\x80")):
        saved = _unpickled(path)
        return dict(_tensors(saved, "")), {str(key): value for key, value in saved.items()}
    try:
        return load_file(path, backend="pread"), {}
    except SafetensorError as error:
        raise UnsupportedModel(
            f"{path.name} is damaged, cut off, or neither a safetensors nor a torch file "
            f"({error}); copy it again."
        ) from None


def _unpickled(path: Path) -> Mapping[Any, Any]:
    try:
        with (
            path.open("rb") as file,  # torch would go by the suffix of a name
            torch.serialization.safe_globals(_PLAIN_VALUES),
            warnings.catch_warnings(action="ignore"),
        ):
            saved = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # torch passes on whatever its readers raise
        if re.search("PytorchStreamReader|unexpected EOF|Ran out of input", str(error)):
            raise UnsupportedModel(f"{path.name} is damaged or cut off; copy it again.") from None
        found = re.search(r"GLOBAL ([\w.]+)|TorchScript", str(error))
        raise _not_weights(path, found[1] or found[0] if found else "other objects") from None
    if not isinstance(saved, Mapping):
        raise _not_weights(path, f"a {type(saved).__name__}")
    return saved


def _not_weights(path: Path, what: str) -> UnsupportedModel:
    return UnsupportedModel(
        f"{path.name} is a pickle with {what[:120]} in it. tokencx reads one only with "
        "weights_only=True, since anything else can run code. Where you trust the model, load it "
        'and write `torch.save(model.state_dict(), "weights.pt")`, or use safetensors\' save_model.'
    )


def _tensors(saved: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Tensor]]:
    """Beside a nested state dict, a lone tensor is a record of the training, as its best loss."""
    is_record = not prefix and any(isinstance(value, Mapping) for value in saved.values())
    for key, value in saved.items():
        if isinstance(value, Mapping) and (prefix or not _TRAINING_STATE.fullmatch(str(key))):
            yield from _tensors(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor) and not (is_record and _is_of_training(str(key))):
            yield f"{prefix}{key}", value


def _is_of_training(name: str) -> bool:
    return bool(_TRAINING_STATE.fullmatch(name) or re.search("best|val|loss|acc|score|top", name))

"""Adding and removing the folders of `$TOKENCX_HOME/models/`. A model is there whole, or not."""

import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from tokencx_core.catalog import (
    BUILT_IN,
    NAME_PATTERN,
    Activation,
    ModelSpec,
    find_model,
    model_folder,
    model_names,
)
from tokencx_core.errors import InvalidOption, UnknownModel, option
from tokencx_core.writes import sync, write_atomically, writing


def check_name(home: Path, name: str) -> None:
    """Raise unless a new model can have this name."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidOption(
            f"{name[:80]!r} cannot name a model; use up to 64 letters, digits, dots, dashes and "
            "underscores, starting with a letter or digit."
        )
    if name in BUILT_IN:
        raise InvalidOption(f"{name} is a built-in model; choose another name.")
    if model_folder(home, name).exists():
        raise InvalidOption(
            f"There is a model {name} already; choose another name, "
            f"or run `tokencx models remove {name}` first."
        )


@contextmanager
def storing(home: Path, spec: ModelSpec) -> Iterator[Path]:
    """Yield a hidden folder to fill with weights. It becomes the model if the block succeeds.

    Models are stored one at a time, so any other hidden folder was left by a killed process.
    """
    staging = model_folder(home, f".{uuid.uuid4().hex}.partial")
    with writing(models := staging.parent):
        models.mkdir(parents=True, exist_ok=True)
        with FileLock(home / ".models.lock"):
            try:
                for abandoned in models.glob(".*.partial"):
                    shutil.rmtree(abandoned, ignore_errors=True)
                staging.mkdir()
                yield staging
                for path in staging.iterdir():
                    sync(path)
                write_spec(staging, spec)
                check_name(home, spec.name)
                staging.rename(model_folder(home, spec.name))
                sync(models)
            finally:
                shutil.rmtree(staging, ignore_errors=True)


def write_spec(folder: Path, spec: ModelSpec) -> None:
    write_atomically(folder / "model.json", spec.model_dump_json(indent=2).encode() + b"\n")


def with_activation(spec: ModelSpec, activation: Activation) -> ModelSpec:
    """Raise unless the model's head can have it."""
    if not spec.has_head:
        raise InvalidOption(
            f"{spec.name} has no head, and so no activation; `tokencx models probe` gives it one."
        )
    if spec.outputs == 1 and activation == "softmax":
        raise InvalidOption("A softmax of one output is always 1; use sigmoid or regression.")
    if activation == "regression" and spec.sides == (-1, 1):
        raise InvalidOption(
            f"A regression with one output has one label; give one in {option('labels')}."
        )
    return spec.model_copy(update={"head": None if activation == "softmax" else activation})


def set_activation(home: Path, name: str, activation: Activation) -> ModelSpec:
    """Banks and saved concepts depend on the weights alone, so they stay valid."""
    if name in BUILT_IN:
        raise InvalidOption(f"{name} is a built-in model; add a copy with `tokencx models add`.")
    spec = find_model(home, name)
    changed = with_activation(spec, activation)
    if spec.activation == activation:
        return spec
    with writing(folder := model_folder(home, name)):
        write_spec(folder, changed)
    return changed


def set_bit_depth(home: Path, name: str, bits: int) -> ModelSpec:
    """Declare how many bits of a 16-bit photo's samples are in use for this model."""
    if name in BUILT_IN:
        raise InvalidOption(f"{name} is a built-in model; add a copy with `tokencx models add`.")
    changed = find_model(home, name).model_copy(update={"bit_depth": bits})
    with writing(folder := model_folder(home, name)):
        write_spec(folder, changed)
    return changed


def remove_model(home: Path, name: str) -> None:
    """Works on a damaged model too."""
    if name in BUILT_IN:
        raise InvalidOption(f"{name} is a built-in model, which cannot be removed.")
    folder = model_folder(home, name)
    if not re.fullmatch(NAME_PATTERN, name) or not folder.is_dir():
        own = ", ".join(known for known in model_names(home) if known not in BUILT_IN)
        raise UnknownModel(f"There is no model {name[:80]!r}; yours are: {own or 'none'}.")
    with writing(folder):
        if folder.is_symlink():
            folder.unlink()
        else:
            (folder / "model.json").unlink(missing_ok=True)
            shutil.rmtree(folder)

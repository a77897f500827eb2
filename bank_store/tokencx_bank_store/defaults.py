"""Which bank and which model answer in a home when a request names neither.

Each model's active bank is named by `banks/MODEL/_active.json`. `default_models.json` may list
models that come before the built-in order. Earlier homes kept both facts in `banks/_defaults.json`,
which `migrate_defaults` splits into those files.
"""

from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel

from tokencx_core.errors import InvalidBank
from tokencx_core.text import read_own_text
from tokencx_core.writes import write_atomically, writing

ACTIVE = "_active.json"  # in a model's folder; no bank's name starts with an underscore
_FIRST_MODELS = "default_models.json"

_File = TypeVar("_File", bound=BaseModel)


class _Pointer(BaseModel):
    format_version: Literal[1]
    bank: str


class _FirstModels(BaseModel):
    format_version: Literal[1] = 1
    first_models: list[str] = []


class _EarlierDefaults(_FirstModels):
    banks: dict[str, str] = {}  # by model


def read_active(model_folder: Path) -> str | None:
    """Return the name of the bank that was activated for this model, if any."""
    pointer = _read(model_folder / ACTIVE, _Pointer, "run `tokencx banks activate` again")
    return pointer.bank if pointer else None


def write_active(model_folder: Path, bank: str) -> None:
    _write(model_folder / ACTIVE, _Pointer(format_version=1, bank=bank))


def first_models(home: Path) -> list[str]:
    """Return the models that this home prefers to the built-in order."""
    stored = _read(home / _FIRST_MODELS, _FirstModels, "delete it for the usual order of models")
    return stored.first_models if stored else []


def migrate_defaults(home: Path) -> None:
    """Replace `banks/_defaults.json`. This is safe to interrupt, and to run in two processes."""
    path = home / "banks" / "_defaults.json"
    if (earlier := _read(path, _EarlierDefaults, "delete it for the usual defaults")) is None:
        return
    for model, bank in earlier.banks.items():
        if not (path.parent / model / ACTIVE).exists():
            write_active(path.parent / model, bank)
    if earlier.first_models:
        _write(home / _FIRST_MODELS, _FirstModels(first_models=earlier.first_models))
    with suppress(OSError):  # in a read-only home, a file that asks for nothing may stay
        path.unlink()


def _read(path: Path, schema: type[_File], cure: str) -> _File | None:
    try:
        return schema.model_validate_json(read_own_text(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError):
        raise InvalidBank(
            f"The {path.name} of {path.parent.name} is unreadable or needs a newer tokencx; {cure}."
        ) from None


def _write(path: Path, content: BaseModel) -> None:
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content.model_dump_json().encode())

"""The banks of one `TOKENCX_HOME`, with those that ship in the package."""

import json
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from tokencx_bank_store.bank import Bank
from tokencx_bank_store.config import BankConfig
from tokencx_bank_store.crops import Crops, Source
from tokencx_bank_store.defaults import (
    ACTIVE,
    EARLIER_BANK,
    LATER_BANK,
    Defaults,
    read_defaults,
    settle_defaults,
)
from tokencx_bank_store.draft import Draft, check_unused
from tokencx_bank_store.paths import BUNDLED
from tokencx_core.catalog import NAME_PATTERN, ModelSpec
from tokencx_core.errors import InvalidBank, InvalidOption, UnknownBank
from tokencx_core.settings import Settings
from tokencx_core.text import read_own_text
from tokencx_core.writes import write_atomically, writing


class BankStore:
    """Safe to share between threads, and between processes through the same folder."""

    def __init__(self, home: Path, *, bundled: Path = BUNDLED) -> None:
        self.home = home
        self._own = home / "banks"
        self._bundled = bundled
        self._opened: dict[Path, tuple[object, Bank]] = {}
        self._opening = threading.Lock()

    def names(self, model: str) -> list[str]:
        return sorted({*_names_in(self._own, model), *_names_in(self._bundled, model)})

    def has(self, model: str, name: str) -> bool:
        return _is_name(model) and self._find(model, name) is not None

    def is_taken(self, model: str, name: str) -> bool:
        """Version 0.1.0 let a user's bank have the name of one that is bundled now."""
        return (self._own / model / name).is_dir() if name == LATER_BANK else self.has(model, name)

    def active(self, model: str) -> str | None:
        """Read from disk each time, so that a running server follows an activation."""
        if not _is_name(model):
            return None

        def candidates() -> Iterator[str | None]:
            yield _read_active(self._own / model / ACTIVE)
            yield self.defaults().banks.get(model)
            if (self._own / model / LATER_BANK).is_dir():  # which must not answer unasked
                yield EARLIER_BANK[1] if model == EARLIER_BANK[0] else None
            yield _read_active(self._bundled / model / ACTIVE)
            yield min(_names_in(self._bundled, model), default=None)

        return next((name for name in candidates() if name and self._find(model, name)), None)

    def defaults(self) -> Defaults:
        return read_defaults(self._own)

    def settle_defaults(self) -> None:
        """Call it when a server or a run starts, before it can pull a bank or store a name."""
        settle_defaults(self._own)

    def preferred_models(self, settings: Settings) -> tuple[str, ...]:
        """Those to serve, in order: as the user chose them, or else this home's defaults."""
        return settings.models if "models" in settings.model_fields_set else self.defaults().models

    def open(self, spec: ModelSpec, name: str | None = None) -> Bank:
        """The bank of that name, or the active one."""
        folder = self._folder(spec, name)
        status = folder.stat()  # tells a bank from one that was deleted and built again
        version = spec, status.st_ino, status.st_ctime_ns
        if (opened := self._opened.get(folder)) and opened[0] == version:
            return opened[1]
        with self._opening:
            if not (opened := self._opened.get(folder)) or opened[0] != version:
                opened = self._opened[folder] = version, Bank(spec, folder.name, folder)
            return opened[1]

    def verify(self, spec: ModelSpec, name: str | None = None) -> Bank:
        """Read every file again, and raise `InvalidBank` with the first fault."""
        folder = self._folder(spec, name)
        bank = Bank(spec, folder.name, folder)
        bank.verify()
        return bank

    def activate(self, spec: ModelSpec, name: str) -> None:
        self.verify(spec, name)
        settle_defaults(self._own, activating=spec.name)
        folder = self._own / spec.name
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            pointer = json.dumps({"format_version": 1, "bank": name})
            write_atomically(folder / ACTIVE, pointer.encode())

    def crops(self, bank: Bank, source: Source) -> Crops:
        return Crops.of(self._own / bank.model, bank, source)

    def draft(self, spec: ModelSpec, name: str, config: BankConfig) -> Draft:
        """Start a new bank, or resume the draft of that name if its config is equal."""
        target = self.target(spec, name)
        if name != LATER_BANK:
            check_unused(self._bundled / spec.name / name)
        return Draft(spec, target, config)

    def target(self, spec: ModelSpec, name: str) -> Path:
        """Where a new bank of that name goes."""
        if not _is_name(name):
            raise InvalidOption(
                f"{name[:80]!r} cannot name a bank; use up to 64 letters, digits, dots, dashes "
                "and underscores, starting with a letter or a digit."
            )
        return self._own / spec.name / name

    def _find(self, model: str, name: str) -> Path | None:
        folders = [root / model / name for root in (self._own, self._bundled) if _is_name(name)]
        return next((folder for folder in folders if folder.is_dir()), None)

    def _folder(self, spec: ModelSpec, name: str | None) -> Path:
        name = self.active(spec.name) if name is None else name
        if name and (folder := self._find(spec.name, name)):
            return folder
        known = ", ".join(self.names(spec.name))
        cure = "get one with `tokencx banks pull`, `import` or `build`"
        if name is None:
            cure = f"run `tokencx banks activate` with one of {known}" if known else cure
            raise UnknownBank(f"{spec.name} has no active bank; {cure}.")
        cure = f"use one of {known}" if known else cure
        raise UnknownBank(f"{spec.name} has no bank {name[:80]!r}; {cure}.")


def _is_name(text: str) -> bool:
    return re.fullmatch(NAME_PATTERN, text) is not None


def _names_in(root: Path, model: str) -> list[str]:
    if not _is_name(model):
        return []
    return [path.name for path in root.glob(f"{model}/*") if _is_name(path.name) and path.is_dir()]


def _read_active(path: Path) -> str | None:
    try:
        pointer = json.loads(read_own_text(path))
        if pointer["format_version"] == 1:
            return str(pointer["bank"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise InvalidBank(
        f"The {ACTIVE} of {path.parent.name} is unreadable or needs a newer tokencx; "
        "run `tokencx banks activate` again."
    )

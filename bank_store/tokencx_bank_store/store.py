"""The banks of one `TOKENCX_HOME`, with those that ship in the package."""

import re
import threading
from pathlib import Path

from tokencx_bank_store.bank import Bank
from tokencx_bank_store.config import BankConfig
from tokencx_bank_store.crops import Crops, Source
from tokencx_bank_store.defaults import (
    ACTIVE,
    first_models,
    migrate_defaults,
    read_active,
    write_active,
)
from tokencx_bank_store.draft import Draft, check_unused
from tokencx_bank_store.paths import BUNDLED
from tokencx_core.catalog import NAME_PATTERN, ModelSpec
from tokencx_core.errors import InvalidOption, UnknownBank
from tokencx_core.settings import Settings

# The manual's command for a bank of all ImageNet classes uses this bundled bank's name.
_REUSABLE_NAME = "imagenet"


class BankStore:
    """Safe to share between threads, and between processes through the same folder."""

    def __init__(self, home: Path, *, bundled: Path = BUNDLED) -> None:
        self.home = home
        self._own = home / "banks"
        self._bundled = bundled
        self._opened: dict[Path, tuple[object, Bank]] = {}
        self._opening = threading.Lock()
        migrate_defaults(home)

    def names(self, model: str) -> list[str]:
        return sorted({*_names_in(self._own, model), *_names_in(self._bundled, model)})

    def has(self, model: str, name: str) -> bool:
        return _is_name(model) and self._find(model, name) is not None

    def is_taken(self, model: str, name: str) -> bool:
        """Return whether a new bank cannot have this name."""
        if name == _REUSABLE_NAME:
            return (self._own / model / name).is_dir()
        return self.has(model, name)

    def active(self, model: str) -> str | None:
        """Return the name of the bank that answers by default, or None if the model has none.

        It is read from disk each time, so running servers use a newly activated bank at once. An
        activated bank that was deleted is still named here, so that `open` fails and no other bank
        answers in its place.
        """
        if not _is_name(model):
            return None
        if activated := read_active(self._own / model):
            return activated
        bundled = [read_active(self._bundled / model), *sorted(_names_in(self._bundled, model))]
        # A user's bank hides the bundled one of its name, and must not answer unless activated.
        return next((n for n in bundled if n and not (self._own / model / n).is_dir()), None)

    def preferred_models(self, settings: Settings) -> tuple[str, ...]:
        """Return the models to serve, in order: the user's choice, or else this home's."""
        first = [] if "models" in settings.model_fields_set else first_models(self.home)
        return tuple(dict.fromkeys([*first, *settings.models]))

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
        write_active(self._own / spec.name, name)

    def crops(self, bank: Bank, source: Source) -> Crops:
        return Crops.of(self._own / bank.model, bank, source)

    def draft(self, spec: ModelSpec, name: str, config: BankConfig) -> Draft:
        """Start a new bank, or resume the draft of that name if its config is equal."""
        target = self.target(spec, name)
        if name != _REUSABLE_NAME:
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
        if name and name == read_active(self._own / spec.name):
            raise UnknownBank(
                f"The active bank of {spec.name}, {name[:80]!r}, is gone. Restore it, activate "
                f"another{f' ({known})' if known else ''}, or delete banks/{spec.name}/{ACTIVE} in "
                "TOKENCX_HOME."
            )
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

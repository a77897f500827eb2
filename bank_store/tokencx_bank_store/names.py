"""The names that people give to concepts.

They lie beside the bank, because a finished bank never changes and a bundled one is read-only. The
bases' checksum is part of their path, so a new bank under an old name does not inherit them.
"""

import json
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel

from tokencx_bank_store.paths import BankIdentity, companion_folder
from tokencx_bank_store.suggestions import Suggestions
from tokencx_core.errors import InvalidBank
from tokencx_core.schemas.answer import Naming
from tokencx_core.text import read_own_text
from tokencx_core.writes import write_atomically, writing


class _Stored(BaseModel):
    format_version: Literal[1]
    names: dict[int, str]


class ConceptNames:
    """One small file for each class, read anew each time, so that every process agrees."""

    def __init__(self, home: Path) -> None:
        self._banks = home / "banks"

    def with_suggestions(self, model: str, bank: BankIdentity, class_id: int) -> dict[int, Naming]:
        """What each concept is called, if it has a name or a suggested one."""
        names = self.of(model, bank, class_id)
        found = {concept: Naming(name) for concept, name in names.items()}
        suggested = Suggestions(self._banks.parent, model, bank).names().get(class_id, {})
        for concept, guess in suggested.items():
            found[concept] = Naming(names.get(concept), guess.name, guess.confidence)
        return found

    def of(self, model: str, bank: BankIdentity, class_id: int) -> dict[int, str]:
        """The name of each concept that has one."""
        path = self._path(model, bank, class_id)
        try:
            return _Stored.model_validate_json(read_own_text(path)).names
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except UnicodeError:
            raise InvalidBank(
                f"The concept names in {path.relative_to(self._banks.parent)} were saved in "
                "another encoding; save that file as UTF-8."
            ) from None
        except (OSError, ValueError):
            raise InvalidBank(
                f"The concept names in {path.relative_to(self._banks.parent)} are unreadable or "
                "need a newer tokencx; mend or delete that file."
            ) from None

    def give(
        self, model: str, bank: BankIdentity, class_id: int, concept: int, name: str | None
    ) -> None:
        """Name a concept. None takes its name away."""
        path = self._path(model, bank, class_id)
        with writing(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(".lock")):
                names = self.of(model, bank, class_id) | {concept: name}
                kept = {k: text for k, text in sorted(names.items()) if text}
                stored = json.dumps({"format_version": 1, "names": kept}, ensure_ascii=False)
                write_atomically(path, stored.encode())

    def _path(self, model: str, bank: BankIdentity, class_id: int) -> Path:
        return companion_folder(self._banks / model, "_names", bank) / f"{class_id}.json"

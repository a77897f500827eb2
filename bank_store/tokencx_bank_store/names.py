"""The names that users give to concepts.

They are stored beside the bank, because a finished bank never changes and a bundled one is
read-only. The bases' checksum is part of their path, so a new bank under an old name does not
inherit them.
"""

import json
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel

from tokencx_bank_store.paths import BankIdentity, companion_folder
from tokencx_bank_store.suggestions import Suggestions
from tokencx_core.errors import InvalidBank, NameChanged
from tokencx_core.schemas.answer import Naming
from tokencx_core.text import read_own_text
from tokencx_core.writes import write_atomically, writing

MAX_NAME_LENGTH = 100


def clean_name(text: str) -> str:
    """Return a typed name on one line, or raise `ValueError` with the reason that it is refused."""
    name = unicodedata.normalize("NFC", " ".join(text.split()))
    # XML, which an export may be, cannot hold these.
    if any(unicodedata.category(c) in ("Cc", "Cs") or c in "\ufffe\uffff" for c in name):
        raise ValueError("a name cannot hold control characters")
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"a name can have at most {MAX_NAME_LENGTH} characters")
    return name


class _Stored(BaseModel):
    format_version: Literal[1]
    names: dict[int, str]


class ConceptNames:
    """One small file for each class, read anew each time, so that every process agrees."""

    def __init__(self, home: Path) -> None:
        self._banks = home / "banks"

    def with_suggestions(self, model: str, bank: BankIdentity, class_id: int) -> dict[int, Naming]:
        """Return the user's name and the suggestion of each concept that has either."""
        names = self.of(model, bank, class_id)
        found = {concept: Naming(name) for concept, name in names.items()}
        suggested = Suggestions(self._banks.parent, model, bank).names().get(class_id, {})
        for concept, guess in suggested.items():
            found[concept] = Naming(names.get(concept), guess.name, guess.confidence)
        return found

    def of(self, model: str, bank: BankIdentity, class_id: int) -> dict[int, str]:
        """Return the name of each concept that has one."""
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

    def of_bank(self, model: str, bank: BankIdentity) -> dict[int, dict[int, str]]:
        """Return the names of all classes that have any."""
        files = self._folder(model, bank).glob("*.json")
        class_ids = sorted(int(f.stem) for f in files if f.stem.removeprefix("-").isdecimal())
        return {class_id: self.of(model, bank, class_id) for class_id in class_ids}

    def give(
        self, model: str, bank: BankIdentity, class_id: int, concept: int, name: str | None
    ) -> None:
        """Name a concept. None removes its name."""
        self.update(model, bank, class_id, {concept: name})

    def update(
        self,
        model: str,
        bank: BankIdentity,
        class_id: int,
        names: Mapping[int, str | None],
        expected: Mapping[int, str | None] | None = None,
    ) -> dict[int, str]:
        """Set several names of one class at once, and return the class's names before that.

        Args:
            model: The name of the bank's model.
            bank: The bank, or an answer's reference to it.
            class_id: The class whose concepts are named.
            names: The new name of each concept. None removes a name.
            expected: The name that the caller last saw on each concept. If somebody has changed
                one since, `NameChanged` is raised and nothing is written.
        """
        path = self._path(model, bank, class_id)
        with writing(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(".lock")):
                before = self.of(model, bank, class_id)
                for concept, seen in (expected or {}).items():
                    if (now := before.get(concept)) not in (seen, names.get(concept)):
                        change = f"named it {now!r}" if now else "removed its name"
                        raise NameChanged(
                            f"Concept {concept} was not renamed, because somebody has {change} "
                            "since you read it; reload it, and name it again if you disagree."
                        )
                kept = {k: text for k, text in sorted({**before, **names}.items()) if text}
                stored = json.dumps({"format_version": 1, "names": kept}, ensure_ascii=False)
                write_atomically(path, stored.encode())
        return before

    def _path(self, model: str, bank: BankIdentity, class_id: int) -> Path:
        return self._folder(model, bank) / f"{class_id}.json"

    def _folder(self, model: str, bank: BankIdentity) -> Path:
        return companion_folder(self._banks / model, "_names", bank)

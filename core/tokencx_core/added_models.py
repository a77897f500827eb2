"""Which models a server serves beside those that it was started with.

A model's folder may hold `served.json`, so the choice survives a restart, every worker makes the
same one, and it ends when the model is removed.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tokencx_core.catalog import BUILT_IN, model_folder, model_names
from tokencx_core.errors import TokencxError
from tokencx_core.settings import Settings
from tokencx_core.writes import write_atomically, writing

_FILE = "served.json"


class _Served(BaseModel):
    format_version: Literal[1] = 1
    made_from: str | None  # the model that a job repaired; None if it was added in another way


def mark_as_served(home: Path, name: str, *, made_from: str | None) -> None:
    """Record that servers are to serve this model.

    Args:
        home: The home that holds it.
        name: The model.
        made_from: The model that a server's job made it from. Whoever serves that one serves this
            one too. With None, only a server that has no list of models serves it.
    """
    with writing(folder := model_folder(home, name)):
        write_atomically(folder / _FILE, _Served(made_from=made_from).model_dump_json().encode())


class AddedModels:
    """Follows a home's models, for a server that was started with the models `listed`."""

    def __init__(self, settings: Settings, listed: Collection[str]) -> None:
        self._home, self._most, self._listed = settings.home, settings.max_added_models, listed
        self._has_list = "models" in settings.model_fields_set
        self._at_start = self._versions()

    def current(self) -> dict[str, int]:
        """Return the newest models to serve, each with a number that changes when it does."""
        if not self._most:
            return {}
        versions, served = self._versions(), set(self._listed)
        marks = {name: mark for name in versions if (mark := self._mark(name))}
        if not self._has_list:
            new = {name for name in versions if versions[name] != self._at_start.get(name)}
            for name in new - marks.keys():
                with suppress(TokencxError):  # on a read-only home it is served until the restart
                    mark_as_served(self._home, name, made_from=None)
            served |= new | marks.keys()
        while made := {name for name in marks.keys() - served if marks[name].made_from in served}:
            served |= made
        added = sorted(served & versions.keys(), key=lambda name: (versions[name], name))
        return {name: versions[name] for name in added[-self._most :]}

    def _versions(self) -> dict[str, int]:
        found = {}
        for name in set(model_names(self._home)).difference(BUILT_IN, self._listed):
            with suppress(OSError):
                found[name] = (model_folder(self._home, name) / "model.json").stat().st_mtime_ns
        return found

    def _mark(self, name: str) -> _Served | None:
        with suppress(OSError, ValueError):
            return _Served.model_validate_json(
                (model_folder(self._home, name) / _FILE).read_bytes()
            )
        return None

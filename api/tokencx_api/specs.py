"""The description of each served model: the one that its workers loaded.

A model may be probed or replaced while the API runs. Its workers then hold the old one until they
restart, and labels or a crop from the wrong description would give a wrong answer with no error.
"""

from dataclasses import replace
from pathlib import Path

from tokencx_core.catalog import ModelSpec, find_model
from tokencx_core.errors import NotReady, TokencxError
from tokencx_core.tasks import ModelStatus


class LoadedSpecs:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._loaded: dict[tuple[str, str | None], ModelSpec] = {}

    def of(self, status: ModelStatus) -> ModelSpec:
        """Until a worker has loaded the model, this is what the disk holds now."""
        key = status.name, status.digest
        if key in self._loaded:
            return self._loaded[key]
        spec = find_model(self._home, status.name)
        if status.digest is not None:
            if status.digest != spec.digest:
                raise NotReady(
                    "It has changed since its workers started; restart them, or `tokencx serve`."
                )
            self._loaded[key] = spec
        return spec

    def checked(self, status: ModelStatus) -> ModelStatus:
        """A model has failed if the description that its workers loaded is no longer known."""
        try:
            if status.digest is not None:
                self.of(status)
        except TokencxError as error:
            return replace(status, state="failed", reason=error.detail)
        return status

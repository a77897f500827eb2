"""The results of long tasks, which show their HTML reports in a notebook."""

import html
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Self, cast

from pydantic import BaseModel, PrivateAttr

from tokencx_bank_store.memory import ConceptBank
from tokencx_core.schemas.audit import Audit
from tokencx_core.schemas.compare import Comparison
from tokencx_core.schemas.repair import Repair
from tokencx_worker.features.concept_test.statistics.results import Results


class _Shown(BaseModel):
    _page: str = PrivateAttr("")
    _write: Callable[[Path], object] | None = PrivateAttr(None)

    @classmethod
    def of(cls, result: BaseModel, page: str, write: Callable[[Path], object]) -> Self:
        shown = cls.model_construct(result.model_fields_set, **dict(result))
        shown._page, shown._write = page, write
        return cast(Self, shown)

    def write(self, folder: str | PathLike[str]) -> None:
        """Write the HTML report and its data.

        Args:
            folder: Where to write them. Files that tokencx did not write are never replaced.
        """
        assert self._write
        self._write(Path(folder).expanduser())

    def _repr_html_(self) -> str:
        """A frame keeps the report's styles and the notebook's apart."""
        frame = 'sandbox="allow-scripts" style="width:100%;height:48rem;border:0;resize:vertical"'
        return f'<iframe title="Report" {frame} srcdoc="{html.escape(self._page)}"></iframe>'


class AuditReport(_Shown, Audit):
    """The result of `Explainer.audit`, with the fields of `audit.json`."""

    _bank: ConceptBank | None = PrivateAttr(None)  # that its suspects' concepts belong to


class ComparisonReport(_Shown, Comparison):
    """The result of `Explainer.compare`, with the fields of `compare.json`."""


class RepairReport(_Shown, Repair):
    """The result of `Explainer.repair`, which says what the repair achieved."""


class ConceptTestReport(_Shown, Results):
    """The result of `Explainer.test_concept`, with the fields of `results.json`."""

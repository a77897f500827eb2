"""A comparison's result, and its files: `compare.json`, `report.html` and `predictions.csv`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tokencx_core.exports.spreadsheets import table
from tokencx_core.jobs.kinds import KINDS, REPORT_FILE
from tokencx_core.outputs import output_folder
from tokencx_core.schemas.audit import TABLE_FILE
from tokencx_core.schemas.compare import COMPARE_FILE, Comparison
from tokencx_worker.features.audit.report import AuditResult
from tokencx_worker.features.audit.verdict import finding_of
from tokencx_worker.reports.frame import data_url, fill, write_files
from tokencx_worker.validation.rates import percent

MAX_PICTURES = 16  # of each kind of change
_MAX_LISTED = 40  # classes and groups in the page
_COLUMNS = (
    *("path", "label", "change", "baseline", "baseline_probability"),
    *("candidate", "candidate_probability"),
)


@dataclass(frozen=True)
class ComparisonResult:
    """A comparison in memory.

    Attributes:
        comparison: All findings, as `compare.json` holds them.
        baseline: The baseline's audit, whose pictures show its findings.
        pictures: Some photos whose prediction changed, as JPEG, by their names.
    """

    comparison: Comparison
    baseline: AuditResult
    pictures: Mapping[str, bytes]

    def html(self) -> str:
        """Return the report as one page, with its pictures inside."""
        audit = self.baseline.audit
        return fill(
            Path(__file__).with_suffix(".html"),
            comparison=self.comparison,
            originals=[finding_of(audit, finding) for finding in audit.findings],
            audit_picture=lambda name: data_url(self.baseline.pictures[name]),
            pictures={name: data_url(jpeg) for name, jpeg in self.pictures.items()},
            most=_MAX_LISTED,
            percent=percent,
        )

    def write(self, folder: Path) -> None:
        """Write the comparison's files. They replace an earlier comparison's, and nobody else's."""
        rows = (
            (
                *(photo.path, photo.label, photo.change),
                *(photo.baseline.label, round(photo.baseline.probability, 4)),
                *(photo.candidate.label, round(photo.candidate.probability, 4)),
            )
            for photo in self.comparison.photos
        )
        files: dict[str, str | bytes] = {
            TABLE_FILE: table(_COLUMNS, rows),
            REPORT_FILE: self.html(),
            COMPARE_FILE: self.comparison.model_dump_json(indent=2),
        }
        with output_folder(folder, "compare", KINDS["compare"].files):
            write_files(folder, files)

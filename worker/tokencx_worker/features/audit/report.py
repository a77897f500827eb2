"""An audit's result, and its files: `report.html`, `predictions.csv` and `audit.json`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokencx_bank_store.memory import ConceptBank
from tokencx_bank_store.suggestions import Suggested
from tokencx_core.exports.spreadsheets import table
from tokencx_core.jobs.kinds import KINDS, REPORT_FILE
from tokencx_core.outputs import output_folder
from tokencx_core.schemas.audit import (
    AUDIT_FILE,
    PICTURE_NAME,
    PICTURES,
    TABLE_FILE,
    Audit,
    GroupAccuracy,
    Photos,
    Suspect,
)
from tokencx_worker.features.audit import sentences
from tokencx_worker.features.audit.verdict import accuracy_sentences, finding_of
from tokencx_worker.reports.frame import data_url, fill, write_files
from tokencx_worker.validation.rates import in_words, percent

_COLUMNS = (
    *("set", "path", "label", "predicted", "probability", "correct", "suspects", "pulled_by"),
    *("split", "cross_fitted", "against_slices", "label_doubt", "duplicate_group"),
)
_MAX_LISTED = 30  # suspects, changes, classes and groups in the page
_MAX_IN_GRID = 15  # classes


@dataclass(frozen=True)
class AuditResult:
    """An audit in memory.

    Attributes:
        audit: All findings, as `audit.json` holds them.
        pictures: The JPEG files that the audit names, by their path in its folder.
        bank: The bank whose concepts were examined.
        suggested: The names that were suggested for that bank's concepts.
    """

    audit: Audit
    pictures: Mapping[str, bytes]
    bank: ConceptBank | None
    suggested: Suggested

    @property
    def warnings(self) -> list[str]:
        return self.audit.warnings

    def html(self) -> str:
        """Return the report as one page, with its pictures inside."""
        audit = self.audit
        return fill(
            Path(__file__).with_suffix(".html"),
            audit=audit,
            findings=[(one, finding_of(audit, one)) for one in audit.findings],
            accuracy_sentences=[*accuracy_sentences(audit)],
            most=_MAX_LISTED,
            picture=lambda name: data_url(self.pictures[name]),
            words=sentences,
            in_words=in_words,
            percent=percent,
            grid=_confusion_grid,
            suspect_groups=_suspect_groups,
        )

    def write(self, folder: Path) -> None:
        """Write the audit's files. They replace an earlier audit's, and nobody else's."""
        with output_folder(folder, "audit", KINDS["audit"].files):
            pictures = {Path(path).name: data for path, data in self.pictures.items()}
            write_files(folder / PICTURES, pictures)
            files: dict[str, str | bytes] = {
                TABLE_FILE: _table(self.audit),
                REPORT_FILE: self.html(),
            }
            write_files(folder, files | {AUDIT_FILE: self.audit.model_dump_json(indent=2)})
            for stale in (folder / PICTURES).glob("*"):
                if re.fullmatch(PICTURE_NAME, stale.name) and stale.name not in pictures:
                    stale.unlink()


def _table(audit: Audit) -> bytes:
    """Return `predictions.csv`. Suspects, slices and groups count from 1, as in the report."""
    sets = [*filter(None, (audit, audit.against))]
    metadata = list(dict.fromkeys(key for own in sets for p in own.photos for key in p.metadata))
    ours = [*_COLUMNS, *(f"slice_{at + 1}" for at in range(len(audit.slices)))]
    theirs = [f"{key} (metadata)" if key in ours else key for key in metadata]

    def rows() -> Iterator[Sequence[object]]:
        for photos in sets:
            for photo in photos.photos:
                yield (
                    *(photos.source, photo.path, photo.label, photo.predicted),
                    *(round(photo.probability, 4), photo.correct, _numbers(photo.suspects)),
                    "; ".join(map(sentences.cause, photo.pulled_by)),
                    *(photo.split, photo.cross_fitted, _numbers(photo.against_slices)),
                    None if photo.label_doubt is None else round(photo.label_doubt, 4),
                    None if photo.duplicate_group is None else photo.duplicate_group + 1,
                    *(
                        one.sides[side].name
                        for one, side in zip(audit.slices, photo.sides, strict=True)
                    ),
                    *map(photo.metadata.get, metadata),
                )

    return table([*ours, *theirs], rows())


def _numbers(indices: Sequence[int]) -> str:
    return " ".join(str(index + 1) for index in indices)


def _suspect_groups(suspect: Suspect) -> list[GroupAccuracy]:
    """Return a suspect's accuracies as the rows of a chart."""
    own, others, found = suspect.label, "other classes", suspect.accuracy
    rows = (
        (own, "with it", found.with_it, False),
        (own, "without it", found.without_it, True),
        (own, "painted over", found.erased, True),
        (others, "with it", found.others_with_it, True),
        (others, "painted over", found.others_erased, False),
        (others, "before pasting", found.before_pasting, False),
        (others, "with it pasted on", found.pasted, True),
    )
    return [
        GroupAccuracy(label=label, group=group, accuracy=accuracy, is_against=is_against)
        for label, group, accuracy, is_against in rows
        if accuracy
    ]


def _confusion_grid(photos: Photos) -> tuple[list[str], dict[tuple[str, str], int]] | None:
    """Return the confusion table's columns and cells, or None where it would be too wide."""
    labels = [one.label for one in photos.classes] + [cell.predicted for cell in photos.confusion]
    columns = list(dict.fromkeys(labels))
    cells = {(cell.label, cell.predicted): cell.photos for cell in photos.confusion}
    return (columns, cells) if len(columns) <= _MAX_IN_GRID else None

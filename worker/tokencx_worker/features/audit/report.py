"""An audit's files: `report.html`, `predictions.csv` and `audit.json`."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from tokencx_core.exports.spreadsheets import table
from tokencx_core.schemas.audit import AUDIT_FILE, TABLE_FILE, Audit, Photos, Pull, Suspect
from tokencx_worker.features.audit.sentences import title
from tokencx_worker.reports.frame import fill, inline, write_files
from tokencx_worker.validation.rates import in_words

_COLUMNS = ("set", "path", "label", "predicted", "probability", "correct", "suspects", "pulled_by")
_MOST_LISTED = 30  # suspects, changes, classes and confusions in the page
_MOST_IN_GRID = 15  # classes


def write_report(audit: Audit, folder: Path) -> None:
    """The pictures that the audit names must be in the folder."""

    def picture(name: str) -> str:
        with Image.open(folder / name) as stored:
            return inline(stored)

    page = fill(
        Path(__file__).with_suffix(".html"),
        audit=audit,
        most=_MOST_LISTED,
        picture=picture,
        title_of=title,
        in_words=in_words,
        pull_words=_pull_words,
        grid=_grid,
        repair_command=repair_command,
    )
    files: dict[str, str | bytes] = {TABLE_FILE: table(_COLUMNS, _rows(audit)), "report.html": page}
    write_files(folder, files | {AUDIT_FILE: audit.model_dump_json(indent=2)})


def repair_command(audit: Audit, suspect: Suspect) -> str:
    concepts = f"{suspect.class_id}:{','.join(map(str, suspect.concepts))}"
    name = f"{audit.model[:58]}-fixed"
    options = ["--model", audit.model, "--bank", audit.bank, "--concept", concepts, "--name", name]
    return shlex.join(["tokencx", "repair", *(audit.inputs or ["PHOTOS"]), *options])


def _rows(audit: Audit) -> Iterator[Sequence[object]]:
    """A suspect's number is the report's, which counts from 1."""
    for photos in filter(None, (audit, audit.against)):
        for photo in photos.photos:
            yield (
                *(photos.source, photo.path, photo.label, photo.predicted),
                *(round(photo.probability, 4), photo.correct),
                " ".join(str(place + 1) for place in photo.suspects),
                "; ".join(map(_pull_words, photo.pulled_by)),
            )


def _pull_words(pull: Pull) -> str:
    concepts = f"concept{'s' * (len(pull.concepts) > 1)} {', '.join(map(str, pull.concepts))}"
    notes = [pull.name, pull.suspect is not None and f"suspect {pull.suspect + 1}"]
    called = " ".join([concepts, *(f"({note})" for note in notes if note)])
    weight = "" if pull.contribution is None else f", {pull.contribution:+.1f} logits"
    return f"{called}: {round(100 * pull.share)} %{weight}"


def _grid(photos: Photos) -> tuple[list[str], dict[tuple[str, str], int]] | None:
    """The confusion table's columns and cells; None where it would be too wide."""
    labels = [one.label for one in photos.classes] + [cell.predicted for cell in photos.confusion]
    columns = list(dict.fromkeys(labels))
    cells = {(cell.label, cell.predicted): cell.photos for cell in photos.confusion}
    return (columns, cells) if len(columns) <= _MOST_IN_GRID else None

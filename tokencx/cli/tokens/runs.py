"""Opens a run for a command, and writes its report."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from tokencx.cli.terminal import reporting, say

if TYPE_CHECKING:
    from tokencx_worker.features.tokens.context import RunContext
    from tokencx_worker.features.tokens.extractor.run import ExtractorRun
    from tokencx_worker.features.tokens.pictures import Pictures


@contextmanager
def run_context(device: str | None, home: Path | None) -> Iterator["RunContext"]:
    from tokencx_core.settings import load_settings
    from tokencx_worker.features.tokens.context import RunContext

    settings = load_settings(device=device, home=home)
    with reporting() as on_progress:
        yield RunContext(settings, on_progress)


@contextmanager
def opened_run(
    kind: str,
    folder: Path,
    out: Path | None,
    photos: Path | None,
    vq: str | None,
    device: str | None,
    home: Path | None,
) -> Iterator[tuple["ExtractorRun", "Pictures"]]:
    from tokencx_worker.features.tokens.extractor.run import ExtractorRun
    from tokencx_worker.features.tokens.pictures import Pictures
    from tokencx_worker.features.tokens.report import report_folder

    with run_context(device, home) as context:
        run = ExtractorRun.open(context, folder)
        with report_folder(kind, out or folder):
            yield run, Pictures(context, run.file, photos, vq)


def report(
    kind: str,
    run: "ExtractorRun",
    results: dict[str, Any],
    pictures: "Pictures | None",
    out: Path | None,
) -> None:
    from tokencx_worker.features.tokens.report import trust, write_report

    say(trust(run))
    typer.echo(write_report(kind, run, results, pictures, out or run.folder))

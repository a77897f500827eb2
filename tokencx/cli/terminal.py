"""Lines for people, which go to standard error, and the flags that several commands take."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokencx_core.text import one_line

if TYPE_CHECKING:
    from tokencx_worker.photos.progress import OnProgress


class RegionsKind(StrEnum):
    object = "object"
    concepts = "concepts"


Regions = Annotated[
    RegionsKind,
    typer.Option(help="Make one region for each class's object, or one for each concept."),
]
Model = Annotated[
    str | None, typer.Option(help="Use this model instead of the first that is served.")
]
Bank = Annotated[str | None, typer.Option(help="Use this bank instead of the model's active one.")]
Home = Annotated[
    Path | None,
    typer.Option(
        help="Keep banks, models, saved concepts and jobs in this folder.",
        show_default="~/.tokencx",
    ),
]
Device = Annotated[
    str | None,
    typer.Option(
        help="Run on cpu, cuda or cuda:N. The default takes a GPU if there is one.",
        show_default="auto",
    ),
]


def say(line: str) -> None:
    """Control characters are escaped, because a file's name may hold any."""
    print(one_line(line), file=sys.stderr, flush=True)


def complain(line: str) -> None:
    say(f"error: {line}")


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """To standard output, in plain columns that no terminal's width cuts."""
    lines = [[one_line(str(cell)) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        typer.echo("  ".join(map(str.ljust, line, widths)).rstrip())


@contextmanager
def reporting() -> Iterator["OnProgress"]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn
    from rich.progress import Progress as Bar

    from tokencx_worker.photos.progress import Event, Notice, Skipped

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = (*Bar.get_default_columns(), MofNCompleteColumn())
    skipped, logged = 0, ("", -1)

    with Bar(*columns, console=console, disable=not console.is_terminal, transient=True) as bar:
        row = bar.add_task("Loading the model", total=None)

        def on_progress(event: Event) -> None:
            nonlocal skipped, logged
            if isinstance(event, Notice):
                say(event.text)
                return
            if isinstance(event, Skipped):
                skipped += 1
                say(f"Skipped {event.path}: {event.reason}")
                return
            title = event.label or event.unit.capitalize()
            bar.update(row, description=title, completed=event.done, total=event.total)
            reached = event.unit, 100 * event.done // event.total
            if not console.is_terminal and reached != logged:
                logged, label = reached, event.label and f" ({event.label})"
                console.print(f"{event.done}/{event.total} {event.unit}{label}")

        yield on_progress

    if skipped:
        say(f"Skipped {skipped}, as listed above.")

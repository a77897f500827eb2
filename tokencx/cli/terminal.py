"""Lines for people, which go to standard error, and the flags that several commands take."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokencx_core.errors import spell
from tokencx_core.text import one_line

if TYPE_CHECKING:
    from tokencx_worker.passes.progress import OnProgress

LINE_EVERY_S = 10.0
ShowProgress = Callable[[int, int, str, str], None]  # done, total, their unit, and a label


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
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Use this random seed.")]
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
    """Print a line, with options spelled as flags and with control characters escaped."""
    print(one_line(spell(line, "cli")), file=sys.stderr, flush=True)


def complain(line: str) -> None:
    say(f"error: {line}")


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """To standard output, in plain columns that no terminal's width cuts."""
    lines = [[one_line(str(cell)) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        typer.echo("  ".join(map(str.ljust, line, widths)).rstrip())


@contextmanager
def progress_bar(title: str) -> Iterator[ShowProgress]:
    """A bar in a terminal, and a line now and then in a log. `title` stands until a count comes."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    is_terminal, logged_at = sys.stderr.isatty(), time.monotonic()
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True, highlight=False, soft_wrap=True),
        disable=not is_terminal,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # data that goes to a pipe must stay there
    ) as bar:
        row = bar.add_task(title, total=None)

        def show(done: int, total: int, unit: str, label: str) -> None:
            nonlocal logged_at
            words = escape(one_line(label or unit.capitalize()))
            bar.update(row, description=words, completed=done, total=total)
            if not is_terminal and time.monotonic() - logged_at >= LINE_EVERY_S:
                logged_at = time.monotonic()
                say(f"{done} of {total} {unit}" + (label and f" ({label})"))

        yield show


@contextmanager
def reporting() -> Iterator["OnProgress"]:
    """Shows what the worker's code tells on its way."""
    from tokencx_worker.passes.progress import Event, LeftOut, Notice, Skipped

    skipped = 0

    def on_progress(event: Event) -> None:
        nonlocal skipped
        if isinstance(event, Notice):
            say(event.text)
        elif isinstance(event, LeftOut):
            say(event.reason)
        elif isinstance(event, Skipped):
            skipped += 1
            say(f"Skipped {event.path}: {event.reason}")
        else:
            show(event.done, event.total, event.unit, event.label)

    with progress_bar("Loading the model") as show:
        yield on_progress
    if skipped:
        say(f"Skipped {skipped}, as listed above.")

"""A bar in a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tokencx.cli.terminal import say

LINE_EVERY_S = 10.0


@contextmanager
def progress(total: int, unit: str = "photos") -> Iterator[Callable[[], None]]:
    """Gives the function to call after each one."""
    if sys.stderr.isatty():
        with Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        ) as bar:
            task = bar.add_task(unit.capitalize(), total=total)
            yield lambda: bar.advance(task)
        return
    done, last = 0, time.monotonic()

    def advance() -> None:
        nonlocal done, last
        done += 1
        if time.monotonic() - last >= LINE_EVERY_S:
            last = time.monotonic()
            say(f"{done} of {total} {unit}")

    yield advance

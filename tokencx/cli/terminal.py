"""Lines for people, which go to standard error, and the flags that several commands take."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class RegionsKind(StrEnum):
    object = "object"
    concepts = "concepts"


Regions = Annotated[RegionsKind, typer.Option(help="One region for each class, or each concept.")]
Model = Annotated[str | None, typer.Option(help="Default: the first that is served.")]
Bank = Annotated[str | None, typer.Option(help="Default: the model's active bank.")]
Home = Annotated[
    Path | None, typer.Option(help="Folder of banks and models.", show_default="~/.tokencx")
]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="auto")]


def say(line: str) -> None:
    """Control characters are escaped, because a file's name may hold any."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
    print(text, file=sys.stderr, flush=True)


def complain(line: str) -> None:
    say(f"error: {line}")

"""The command line. Commands import what is heavy when they run, so that `--help` is quick."""

import gc
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import typer

from tokencx.cli import banks, concepts, label_studio, models, naming, slim, tokens
from tokencx.cli.audit import audit
from tokencx.cli.build import build, index
from tokencx.cli.compare import compare
from tokencx.cli.evaluate import evaluate
from tokencx.cli.explain import explain
from tokencx.cli.repair import repair
from tokencx.cli.serve import api, build_worker, serve, worker
from tokencx.cli.terminal import complain
from tokencx_core import VERSION
from tokencx_core.errors import TokencxError
from tokencx_core.logs import start_logging

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(serve)
app.command()(api)
app.command()(worker)
app.command()(build_worker)
app.command()(explain)
app.command()(audit)
app.command()(repair)
app.command()(compare)
app.command()(evaluate)
banks.app.command()(build)
banks.app.command()(index)
banks.app.command()(naming.name)
banks.app.command()(naming.search)
models.app.command("export")(banks.export_model)
models.app.command("import")(banks.import_model)
app.add_typer(models.app, name="models")
app.add_typer(banks.app, name="banks")
app.add_typer(concepts.app, name="concepts")
app.add_typer(tokens.app, name="tokens")
app.add_typer(label_studio.app, name="label-studio")


def _list_whole_sentences(group: typer.Typer) -> None:
    """A list of commands shows each one's first sentence, which click would otherwise cut off."""

    def first_sentence(text: str | None) -> str:
        return " ".join((text or "").split()).partition(". ")[0].removesuffix(".") + "."

    for command in group.registered_commands:
        command.short_help = first_sentence(command.help or command.callback.__doc__)
    for below in group.registered_groups:
        assert below.typer_instance
        below.short_help = first_sentence(below.typer_instance.info.help)
        _list_whole_sentences(below.typer_instance)


_list_whole_sentences(app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tokencx {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Show why a vision model gave an image its class: which concepts it saw, and where."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, by default the one that this process was started with."""
    start_logging("text")
    if arguments is not None:
        return _run(arguments)
    code = _run(sys.argv[1:])
    if any(thread.name.startswith("tokencx-") for thread in threading.enumerate()):
        # A model is still loading. Python's shutdown would stop that thread inside torch, which
        # aborts the process, and waiting for it could take a whole download.
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(code)
    gc.freeze()  # or Python's shutdown would search all of torch's objects for cycles, repeatedly
    return code


def _run(arguments: Sequence[str]) -> int:
    """The one place where errors become a line and an exit code."""
    try:
        code = app(list(arguments) or ["--help"], prog_name="tokencx", standalone_mode=False)
    except TokencxError as error:
        complain(error.message)
    except ModuleNotFoundError as error:
        if not slim.is_slim():
            raise
        complain(slim.what_is_missing(arguments, error.name))
    except typer.TyperException as error:
        if message := error.format_message():  # empty when a group has printed its help
            complain(f"{message} (see --help)")
        return error.exit_code
    except (typer.Abort, KeyboardInterrupt):
        return 130
    except OSError as error:
        place = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        complain(f"{place}{error.strerror or error}")
    else:
        return code if isinstance(code, int) else 0
    return 1

"""`tokencx repair`: make a model that no longer relies on a shortcut."""

import typer

from tokencx.cli.tasks import Asked, task_command
from tokencx.cli.terminal import print_table, say
from tokencx_core.schemas.repair import Repair
from tokencx_core.text import one_line

_MOST_CLASSES = 20  # in the printed table


@task_command("repair")
def repair(report: Repair, asked: Asked) -> None:
    """Tune a copy of a model to ignore a shortcut. Run it again to resume, or for more files."""
    typer.echo(one_line(report.summary) + "\n")
    rows = [*report.accuracy, *report.classes[:_MOST_CLASSES]]
    print_table(
        ["HELD OUT", "PHOTOS", "BEFORE", "AFTER"],
        [[r.photos, r.after.photos, f"{r.before.value:.0%}", f"{r.after.value:.0%}"] for r in rows],
    )
    if report.classes[_MOST_CLASSES:]:
        say("The report in --out has the other classes.")
    for warning in report.warnings:
        say(f"warning: {warning}")
    typer.echo(f"\nAdded {report.new_model}, with the bank {report.new_bank}. {report.next_step}")
    if asked.out:
        typer.echo(asked.report)

"""`tokencx repair`: make a model that no longer relies on a shortcut."""

import typer

from tokencx.cli.tasks import GATE_FAILED, Asked, task_command
from tokencx.cli.terminal import print_table, say
from tokencx_core.schemas.repair import Repair
from tokencx_core.text import one_line

_MOST_GROUPS = 20  # in the printed table


@task_command("repair")
def repair(report: Repair, asked: Asked) -> int | None:
    """Repair a shortcut in a copy of a model. It exits with 3 if it stores no model."""
    from tokencx_worker.validation.rates import percent

    assert report.shortcut
    for warning in report.warnings:
        say(f"warning: {warning}")
    lines = [f"Shortcut: {report.shortcut.title}"]
    lines += [f"Remedy: {one.description}" for one in report.remedies if one.is_chosen]
    for line in (*lines, f"Verdict: {report.verdict.replace('_', ' ')}", report.summary, ""):
        typer.echo(one_line(line))
    real = [row for row in report.accuracy if row.slice not in ("pasted", "erased")]
    edited = [row for row in report.accuracy if row not in real]
    if report.remedies:
        print_table(
            ["HELD OUT", "PHOTOS", "BEFORE", "AFTER"],
            [
                [row.photos, row.after.photos, percent(row.before.value), percent(row.after.value)]
                for row in (*real, *report.groups[:_MOST_GROUPS], *edited)
            ],
        )
        if report.groups[_MOST_GROUPS:]:
            say("The report in --out has the other groups.")
        typer.echo()
    for line in filter(
        None, (report.next_step, report.to_collect, asked.report if asked.out else "")
    ):
        typer.echo(one_line(line))
    return None if report.is_kept else GATE_FAILED

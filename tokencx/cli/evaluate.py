"""`tokencx evaluate`."""

from typing import TYPE_CHECKING

import typer

from tokencx.cli.tasks import Asked, task_command
from tokencx.cli.terminal import say

if TYPE_CHECKING:
    from tokencx_worker.features.evaluate.report import Report


@task_command("evaluate")
def evaluate(report: "Report", asked: Asked) -> None:
    """Score explanation methods on your photos. Run it again to resume, or to add to a run."""
    for line in report.findings:
        say(line)
    typer.echo(asked.report)

"""`tokencx evaluate`."""

from typing import Any

import typer

from tokencx.cli.tasks import Asked, task_command
from tokencx.cli.terminal import say


@task_command("evaluate")
def evaluate(results: dict[str, Any] | None, asked: Asked) -> None:
    """Score explanation methods on your photos. Run it again to resume, or to add to a run."""
    from tokencx_worker.features.evaluate.reporting.page import losses

    if results is not None:  # PLACE has only its report
        for line in losses(results):
            say(line)
        if asked.options.compare and not results["transfer"]:
            say("No rank transfer: the runs need three methods that differ, on the same photos.")
        if failures := sum(failure["count"] for failure in results["failures"]):
            say(f"{failures} scores failed; the report says why.")
    typer.echo(asked.report)

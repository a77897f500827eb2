"""`tokencx audit`: find the shortcuts that a model relies on."""

import typer

from tokencx.cli.tasks import Asked, task_command
from tokencx.cli.terminal import say
from tokencx_core.schemas.audit import Audit
from tokencx_core.text import one_line

_MOST_PRINTED = 3


@task_command("audit")
def audit(found: Audit, asked: Asked) -> None:
    """Find a model's errors and shortcuts. Run it again to resume after an interruption."""
    from tokencx_worker.features.audit.report import repair_command
    from tokencx_worker.features.audit.sentences import title

    for warning in found.warnings:
        say(f"warning: {warning}")
    lines = [found.verdict]
    clear = [suspect for suspect in found.suspects if suspect.strength != "weak"]
    for number, suspect in enumerate(clear[:_MOST_PRINTED], start=1):
        lines += ["", f"Suspect {number}, {suspect.strength}: {title(suspect)}"]
        lines += [f"  {line}" for line in (*suspect.reasons, *suspect.findings)]
        lines += [f"  To repair: {repair_command(found, suspect)}"]
    if found.against and found.against.changes:
        lines += ["", *(change.summary for change in found.against.changes[:_MOST_PRINTED])]
    for line in (*lines, "", asked.report):
        typer.echo(one_line(line))

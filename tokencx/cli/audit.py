"""`tokencx audit`: find the shortcuts that a model relies on."""

import typer

from tokencx.cli.tasks import Asked, task_command
from tokencx.cli.terminal import say
from tokencx_core.schemas.audit import Audit, Slice
from tokencx_core.text import one_line

_MOST_PRINTED = 3


@task_command("audit")
def audit(found: Audit, asked: Asked) -> None:
    """Find a model's errors and shortcuts. Run it again to resume after an interruption."""
    from tokencx_worker.features.audit import sentences
    from tokencx_worker.features.audit.verdict import accuracy_sentences, finding_of

    for warning in found.warnings:
        say(f"warning: {warning}")
    lines = [f"Status: {found.status}", found.verdict, "", *accuracy_sentences(found)]
    for finding in found.findings[:_MOST_PRINTED]:
        one = finding_of(found, finding)
        if isinstance(one, Slice):
            title, details = one.title, [one.summary] * (one.summary not in found.verdict)
            details += [sentences.side(side) for side in one.sides]
        else:
            title, details = sentences.title(one), one.reasons
        lines += ["", f"{finding.kind.title()} {finding.index + 1}, {one.strength}: {title}"]
        lines += [f"  {line}" for line in (*details, *one.findings)]
    if found.against and found.against.changes:
        lines += ["", *(change.summary for change in found.against.changes[:_MOST_PRINTED])]
    if found.next_steps:
        lines += ["", "What to do next:"]
    for step in found.next_steps:
        lines += [f"  {step.text}", *[f"    {step.command}"] * bool(step.command)]
    for line in (*lines, "", asked.report):
        typer.echo(one_line(line))

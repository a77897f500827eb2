"""`tokencx audit`: find the shortcuts that a model relies on."""

from tokencx.cli.tasks import Asked, conclude, task_command
from tokencx.cli.terminal import say
from tokencx_core.schemas.audit import Audit, Slice

_MOST_PRINTED = 3


@task_command("audit")
def audit(found: Audit, asked: Asked) -> int | None:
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
    if found.against and (drift := found.against.drift):
        summaries = [one.summary for one in drift.shifts]
        summaries += [one.summary for one in found.against.changes]
        lines += ["", f"Drift: {drift.status}", drift.verdict]
        lines += [f"  {summary}" for summary in summaries[1 : 1 + _MOST_PRINTED]]
    if found.next_steps:
        lines += ["", "What to do next:"]
    for step in found.next_steps:
        lines += [f"  {step.text}", *[f"    {step.command}"] * bool(step.command)]
    return conclude(lines, found.gates, asked)

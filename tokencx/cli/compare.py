"""`tokencx compare`: check whether a new model is better than the one that it replaces."""

from tokencx.cli.tasks import Asked, conclude, task_command
from tokencx.cli.terminal import say
from tokencx_core.schemas.compare import Comparison

_MOST_PRINTED = 3


@task_command("compare")
def compare(found: Comparison, asked: Asked) -> int | None:
    """Compare two models' accuracy and shortcuts on held-out photos."""
    for warning in found.warnings:
        say(f"warning: {warning}")
    lines = [f"Baseline: {found.baseline.name}", f"Candidate: {found.candidate.name}"]
    lines += [f"Status: {found.status}", found.verdict]
    for one in found.findings[:_MOST_PRINTED]:
        lines += ["", f"A {one.strength} finding of the baseline: {one.title}"]
        lines += [f"  {one.verdict}"]
    lines += ["", f"The candidate's own audit: {found.candidate.status}"]
    return conclude([*lines, f"  {found.candidate.verdict}"], found.gates, asked)

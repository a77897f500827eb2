"""A comparison's status, the reason for it, and its gates."""

from collections.abc import Mapping, Sequence

from tokencx_core.schemas.audit import Rate
from tokencx_core.schemas.compare import ComparedGroup, CompareOptions, Comparison, Outcome
from tokencx_core.schemas.gates import Gate
from tokencx_worker.features.audit.gates import accuracy_gate, first_sentence, in_column
from tokencx_worker.validation.rates import percent

_UNSEEN_LOSS = 0.05  # beyond the tolerance: a loss that the photos must be able to rule out


def group_name(group: ComparedGroup) -> str:
    if group.label is None:
        return "all photos"
    if group.column is None:
        return f"the class {group.label}"
    return in_column(group.label, group.column, group.value or "")


def change_of(group: ComparedGroup) -> str:
    """Return how the accuracy on a group changed, as a sentence."""
    own = group.accuracy
    return (
        f"On {group_name(group)}, the accuracy went from {percent(own.baseline.value)} to "
        f"{percent(own.candidate.value)}: of {own.baseline.photos} photos, {own.fixed} were fixed "
        f"and {own.broken} broken."
    )


def comparison_gates(
    comparison: Comparison, options: CompareOptions, own: Sequence[Gate], rates: Mapping[str, Rate]
) -> list[Gate]:
    """Return the outcome of each gate that the options set.

    Args:
        comparison: A comparison with all its other fields.
        options: The options.
        own: The gates of the candidate's own audit, which must pass too.
        rates: The candidate's accuracy on the photos that go against the baseline's findings.
    """
    gates = []
    audited = {
        gate.name: gate.model_copy(update={"reason": f"The candidate was audited. {gate.reason}"})
        for gate in own
    }
    for name in options.fail_on:
        if name == "regression":
            passed = comparison.status in ("better", "same")
            gates.append(Gate(name=name, passed=passed, reason=first_sentence(comparison.verdict)))
            continue
        counted = (
            one for one in comparison.findings if name == "possible" or one.strength == "strong"
        )
        if left := next((one for one in counted if one.reliance != "gone"), None):
            reason = f"The baseline has the finding “{left.title}”. {left.verdict}"
            gates.append(Gate(name=name, passed=False, reason=reason))
        else:
            gates.append(audited[name])
    if (least := options.min_group_accuracy) is not None:
        groups = {group_name(group): group.accuracy.candidate for group in comparison.groups}
        gate = accuracy_gate({**groups, **rates}, least)
        gates.append(audited[gate.name] if gate.passed > audited[gate.name].passed else gate)
    return gates


def conclusion(comparison: Comparison, tolerance: float, are_training: bool) -> tuple[Outcome, str]:
    """Return the status and the verdict."""
    if (overall := comparison.overall) is None:
        changed = sum(bool(photo.change) for photo in comparison.photos)
        return "inconclusive", (
            f"The predictions differ on {changed} of {len(comparison.photos)} photos. No photo has "
            "a label, so neither model can be called better."
        )
    if are_training:
        return "inconclusive", (
            "These are training photos, which a model may know by heart, so compare the models on "
            f"held-out photos. {change_of(overall)}"
        )
    ranked = sorted([overall, *comparison.groups], key=lambda group: group.accuracy.difference)
    worse = [group for group in ranked if group.change == "worse"]
    better = [group for group in reversed(ranked) if group.change == "better"]
    shown = [overall, *(own[0] for own in (worse, better) if own and own[0] is not overall)]
    figures = " ".join(map(change_of, shown))
    if worse and better and overall.change != "worse":
        said = "The candidate is better than the baseline on some groups and worse on others."
        return "mixed", f"{said} {figures}"
    if worse:
        return "worse", f"The candidate is worse than the baseline. {figures}"
    if (loss := -overall.accuracy.interval[0]) > tolerance + _UNSEEN_LOSS:
        return "inconclusive", (
            f"These photos cannot rule out that the candidate is worse than the baseline by "
            f"{round(100 * loss)} points, so compare them on more. {figures}"
        )
    if better:
        return "better", f"The candidate is better than the baseline. {figures}"
    return "same", f"No significant difference was found between the models' accuracy. {figures}"

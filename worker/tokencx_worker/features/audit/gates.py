"""Release gates on an audit. A gate that the photos cannot decide does not pass."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from tokencx_core.datasets import Dataset
from tokencx_core.errors import option
from tokencx_core.schemas.audit import Audit, AuditOptions, Rate
from tokencx_core.schemas.gates import Gate
from tokencx_worker.features.audit.metadata import MIN_GROUP
from tokencx_worker.features.audit.verdict import Coverage, conclusion
from tokencx_worker.validation.rates import in_words, percent, rate


def require_labels(photos: Dataset, gate: str) -> None:
    """Raise unless some photo has a label. `gate` is the option as the message spells it."""
    if not any(entry.class_ids or entry.is_negative for entry in photos.entries):
        raise photos.refusal(
            f"{gate} needs labelled photos, and no photo of {photos} has a label of the model."
        )


def check_gates(options: AuditOptions, photos: Dataset, *, has_against: bool) -> None:
    """Raise, before any photo is read, if one of the gates could never pass."""
    options.check_gates(has_against=has_against)
    if options.min_group_accuracy is not None:
        require_labels(photos, option("min_group_accuracy"))
    if {"shortcut", "possible"} & {*options.fail_on}:
        require_labels(photos, f"{option('fail_on')} shortcut")


def audit_gates(audit: Audit, coverage: Coverage, options: AuditOptions) -> list[Gate]:
    """Return the outcome of each gate that the options set."""
    # A possible finding hides that an audit is inconclusive, so judge it without its findings.
    bare = conclusion(audit.model_copy(update={"slices": [], "suspects": []}), coverage, None)
    doubt = bare["verdict"] if bare["status"] == "inconclusive" else None
    gates = []
    for name in options.fail_on:
        if name == "drift":
            assert audit.against and audit.against.drift
            drift = audit.against.drift
            passed, reason = drift.status == "none", first_sentence(drift.verdict)
        elif audit.status in ("shortcut", name):
            passed, reason = False, f"The audit's status is “{audit.status}”."
        elif audit.status == "possible" and not doubt:
            passed, reason = True, "The audit found only a possible shortcut, for you to judge."
        else:
            passed, reason = not doubt, doubt or "The audit found no shortcut."
        gates.append(Gate(name=name, passed=passed, reason=reason))
    if (least := options.min_group_accuracy) is not None:
        gate = accuracy_gate(dict(_group_rates(audit)), least)
        if gate.passed and doubt:
            gate.passed, gate.reason = False, f"The audit may have missed a group. {doubt}"
        gates.append(gate)
    return gates


def accuracy_gate(groups: Mapping[str, Rate], least: float) -> Gate:
    """Return the gate on the worst of these groups, which are keyed by their descriptions."""
    large = {name: own for name, own in groups.items() if own.photos >= MIN_GROUP}
    passed, reason = False, f"No group has {MIN_GROUP} labelled photos."
    if large:
        name = min(large, key=lambda name: large[name].value)
        passed = large[name].value >= least
        reason = (
            f"The worst of {len(large)} groups is {name}, at {in_words(large[name])}, and the "
            f"minimum is {percent(least)}."
        )
        if small := len(groups) - len(large):
            reason += f" Groups of fewer than {MIN_GROUP} photos were not judged: {small}."
    return Gate(name="min_group_accuracy", passed=passed, reason=reason)


def _group_rates(audit: Audit) -> Iterator[tuple[str, Rate]]:
    """Yield the accuracy on each class, and on its groups by metadata and by finding."""
    for photos in filter(None, (audit, audit.against)):
        outcomes = defaultdict(list)
        # Where a set also has held-out photos, its classes' figures cover those alone.
        if all(photo.cross_fitted for photo in photos.photos if photo.label):
            for photo in photos.photos:
                outcomes[photo.label].append(photo.cross_fitted == photo.label)
        for one in photos.classes:
            where = f" in {photos.source}" * (photos is not audit)
            yield f"the class {one.label}{where}", rate(outcomes[one.label]) or one.accuracy
    for column in audit.columns:
        for group in column.groups:
            yield in_column(group.label, column.name, group.group), group.accuracy
    for finding in audit.findings:
        number = finding.index + 1
        if finding.kind == "slice":
            for group in audit.slices[finding.index].groups:
                yield f"{group.label} on the side “{group.group}” of slice {number}", group.accuracy
        else:
            suspect = audit.suspects[finding.index]
            pairs: Iterable[tuple[str, Rate | None]] = (
                (f"{suspect.label} with suspect {number}", suspect.accuracy.with_it),
                (f"{suspect.label} without suspect {number}", suspect.accuracy.without_it),
                (f"other classes with suspect {number}", suspect.accuracy.others_with_it),
            )
            yield from ((name, own) for name, own in pairs if own)


def first_sentence(verdict: str) -> str:
    """Return the sentence that gives a verdict's outcome, without the figures that follow."""
    return verdict.partition(". ")[0].removesuffix(".") + "."


def in_column(label: str, column: str, value: str) -> str:
    return f"{label} with “{value}” in the column “{column}”"

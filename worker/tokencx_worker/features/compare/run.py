"""A whole comparison, from two models and their photos to its report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from tokencx_core.datasets import Dataset, Entry
from tokencx_core.errors import option, spell
from tokencx_core.schemas.audit import Audit, AuditOptions
from tokencx_core.schemas.compare import ComparedModel, CompareOptions, Comparison
from tokencx_core.text import printable
from tokencx_worker.features.audit import run as audits
from tokencx_worker.features.audit.gates import require_labels
from tokencx_worker.features.audit.pictures import outlined
from tokencx_worker.features.audit.predictions import MEMORIZED, splits_of
from tokencx_worker.features.audit.report import AuditResult
from tokencx_worker.features.audit.stages import Stage
from tokencx_worker.features.compare.accuracy import compared_groups
from tokencx_worker.features.compare.findings import Followed
from tokencx_worker.features.compare.photos import Pair, pair_up
from tokencx_worker.features.compare.report import MAX_PICTURES, ComparisonResult
from tokencx_worker.features.compare.verdict import comparison_gates, conclusion
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.models.probing import photo_key
from tokencx_worker.passes.progress import OnProgress, ignore
from tokencx_worker.passes.reading import as_pixels, readable


@dataclass(frozen=True)
class Contender:
    """One of the two models, with the photos as read with its own classes."""

    model: LoadedModel
    photos: Dataset
    resources: audits.Resources = field(default_factory=audits.Resources)

    def training_photos(self, stage: Stage) -> set[str]:
        """Return the names of the photos that its own record, or else their split, calls so."""
        entries, recorded = self.photos.entries, self.resources.trained_on
        if recorded is None:
            return {own.name for own, split in splits_of(self.photos, entries) if split == "train"}
        found = set()
        for done, photo in enumerate(readable(entries, self.model.read, ignore), start=1):
            if photo_key(photo.input) in recorded:
                found.add(photo.entry.name)
            stage.reach(done / len(entries))
        return found


def run(
    baseline: Contender,
    candidate: Contender,
    options: CompareOptions,
    progress: OnProgress = ignore,
    *,
    on_listing: Callable[[Sequence[Entry]], None] = lambda entries: None,
) -> ComparisonResult:
    """Compare two models on the photos that neither was trained on.

    The baseline is audited on all photos, since its training photos show its shortcuts best.
    `on_listing` is given those photos before any is read, in the order of their `index`.
    """
    options.check_models(baseline.model.spec, candidate.model.spec)
    photos, has_gates = baseline.photos, options.fail_on or options.min_group_accuracy is not None
    for one in (baseline, candidate) if has_gates else ():
        require_labels(one.photos, f"A gate on {one.model.spec.name}")
    *looking, first_stage, second_stage = Stage.whole(progress).split(1, 1, 20, 20)
    names = {entry.name for entry in photos.entries}
    training = set(names if options.training else ())
    if options.training is None:
        for one, stage in zip((baseline, candidate), looking, strict=True):
            training |= one.training_photos(stage.called("Looking for training photos"))
    if has_gates and training >= names:
        raise photos.refusal(
            f"A gate needs held-out photos, and those of {photos} are training photos. If they "
            f"are not, set {option('training')} to false."
        )

    def audit(one: Contender, stage: Stage, **own: object) -> AuditResult:
        asked = AuditOptions.parse(options.model_dump(include={"suggest_names", "seed"}) | own)
        relay = stage.called(f"Auditing {one.model.spec.name}").relay
        return audits.run(one.model, one.photos, asked, relay, resources=one.resources)

    stated = options.training if training else False
    baseline = replace(baseline, resources=replace(baseline.resources, on_listing=on_listing))
    first = audit(baseline, first_stage, training=stated, per_class=options.per_class)
    audited = {photo.path for photo in first.audit.photos}
    are_training, compared = audited <= training, audited - training or audited
    kept = replace(
        candidate.photos,
        entries=[entry for entry in candidate.photos.entries if entry.name in compared],
        notes=[note for note in candidate.photos.notes if note not in photos.notes],
        unreadable={},
    )
    second = audit(
        replace(candidate, photos=kept),
        second_stage,
        training=options.training if are_training else False,
        fail_on=[name for name in options.fail_on if name != "regression"],
        min_group_accuracy=options.min_group_accuracy,
    ).audit

    pairs = pair_up(first.audit, second, candidate.model.spec.classes)
    followed = [
        Followed(own, first.audit, second, pairs, are_training) for own in first.audit.findings
    ]
    overall, groups = compared_groups(pairs, options.tolerance)
    warnings = [*first.warnings, *second.warnings]
    if left_out := len(audited - compared):
        warnings.append(f"{left_out} training photos were left out of the comparison.")
    for one, own in ((baseline, first.audit), (candidate, second)):
        is_unknown = options.training is None and one.resources.trained_on is None
        is_unknown &= any(photo.split in (None, "other") for photo in own.photos)
        if is_unknown and own.accuracy and own.accuracy.value >= MEMORIZED:
            warnings.append(
                f"{own.model} is right on nearly every photo. These were taken for held-out "
                "photos; if it was trained on them, the comparison flatters it."
            )
    comparison = Comparison(
        status="inconclusive",
        verdict="",
        source=first.audit.source,
        baseline=_described(first.audit),
        candidate=_described(second),
        overall=overall,
        groups=groups,
        findings=[one.record() for one in followed],
        gates=[],
        warnings=[
            printable(spell(warning, baseline.resources.front_end))
            for warning in dict.fromkeys(warnings)
        ],
        seed=options.seed,
        created_at=datetime.now(UTC).replace(microsecond=0),
        photos=[pair.record() for pair in pairs],
    )
    comparison.status, comparison.verdict = conclusion(comparison, options.tolerance, are_training)
    rates = {name: own for one in followed for name, own in one.candidate_rates()}
    comparison.gates = comparison_gates(comparison, options, second.gates, rates)
    return ComparisonResult(comparison, first, _pictures(baseline, pairs))


def _described(audit: Audit) -> ComparedModel:
    shared = audit.model_dump(include={"fingerprint", "precision", "status", "verdict"})
    return ComparedModel(name=audit.model, **shared)


def _pictures(baseline: Contender, pairs: Sequence[Pair]) -> dict[str, bytes]:
    """Return the first photos of each kind of change as JPEG, by their names."""
    names = {
        name
        for change in ("broken", "fixed", "changed")
        for name in [pair.baseline.path for pair in pairs if pair.change == change][:MAX_PICTURES]
    }
    entries, model = (own for own in baseline.photos.entries if own.name in names), baseline.model
    return {
        photo.entry.name: outlined(as_pixels(photo.input, model.spec))
        for photo in readable(entries, model.read, ignore)
    }

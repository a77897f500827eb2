"""For each finding of the baseline's audit: whether the candidate relies on it too.

The evidence is real photos. A model that relies on a shortcut is less accurate on the photos that
go against it than on those of the same class that go with it, and that difference is its *gap*.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokencx_core.schemas.audit import Audit, AuditedPhoto, Finding, Rate, Slice, Suspect
from tokencx_core.schemas.compare import ComparedFinding, Paired, Reliance
from tokencx_worker.features.audit import sentences
from tokencx_worker.features.audit.predictions import Flags
from tokencx_worker.features.audit.slices import correlation
from tokencx_worker.features.audit.verdict import finding_of
from tokencx_worker.features.compare.accuracy import SIGNIFICANCE, paired
from tokencx_worker.features.compare.photos import Pair
from tokencx_worker.validation.rates import percent, rate, stratified_gap

_MIN_AGAINST = 10
_NEGLIGIBLE_GAP, _LARGE_GAP = 0.1, 0.2
_SAME_PHOTOS = 0.6  # the correlation from which two findings are about the same photos


@dataclass(frozen=True, eq=False)
class Followed:
    """One finding of the baseline, on the compared photos.

    Attributes:
        are_training: The models may know these photos by heart, so a small gap proves nothing.
    """

    finding: Finding
    baseline: Audit
    candidate: Audit
    pairs: Sequence[Pair]
    are_training: bool

    @cached_property
    def found(self) -> Slice | Suspect:
        return finding_of(self.baseline, self.finding)

    @cached_property
    def is_against(self) -> dict[Pair, bool]:
        """For each labelled photo that the finding covers, whether it goes against it."""
        found, index = self.found, self.finding.index
        judged = [pair for pair in self.pairs if pair.outcomes and pair.label]
        if isinstance(found, Suspect):
            return {p: (p.label == found.label) != (index in p.baseline.suspects) for p in judged}
        labels = {label for side in found.sides for label in side.classes}
        return {p: index in p.baseline.against_slices for p in judged if p.label in labels}

    def record(self) -> ComparedFinding:
        with_it, against = (
            paired(pair.outcomes for pair, own in self.is_against.items() if own == side)
            for side in (False, True)
        )
        if against and against.baseline.photos >= _MIN_AGAINST:
            reliance, verdict = self._by_photos(against)
        else:
            reliance, verdict = self._by_own_audit(against.baseline.photos if against else 0)
        return ComparedFinding(
            kind=self.finding.kind,
            title=_title(self.found),
            strength=self.found.strength,
            summary=_summary(self.found),
            reliance=reliance,
            verdict=verdict,
            accuracy_with=with_it,
            accuracy_against=against,
            against=[pair.baseline.path for pair, own in self.is_against.items() if own],
        )

    def candidate_rates(self) -> Iterator[tuple[str, Rate]]:
        """Yield the candidate's accuracy on each class's photos that go against the finding."""
        outcomes = defaultdict(list)
        for pair, is_against in self.is_against.items():
            if is_against:
                outcomes[pair.label].append(pair.candidate.correct)
        for label, own in outcomes.items():
            if found := rate(own):
                yield f"{label} against the finding “{_title(self.found)}”", found

    def _by_photos(self, against: Paired) -> tuple[Reliance, str]:
        low, high = self._gap(against.candidate)
        has_improved = against.difference > 0 and against.p_value <= SIGNIFICANCE
        figures = (
            f"On the {against.baseline.photos} photos that go against it, the accuracy went from "
            f"{percent(against.baseline.value)} to {percent(against.candidate.value)}."
        )
        is_gone = high < (_NEGLIGIBLE_GAP if low > 0 else _LARGE_GAP)
        if low > 0 and not is_gone and (self.are_training or not has_improved):
            return "remains", f"The candidate still relies on it. {figures}"
        if self.are_training:
            return (
                "cannot_tell",
                f"Training photos cannot show that it is gone. {figures}",
            )
        if is_gone:
            return "gone", f"The candidate does not rely on it. {figures}"
        if has_improved:
            rest = "still does in part" if low > 0 else "may still do so in part"
            return "reduced", f"The candidate relies on it less, but {rest}. {figures}"
        return "cannot_tell", f"These photos cannot tell if the candidate relies on it. {figures}"

    def _gap(self, against: Rate) -> tuple[float, float]:
        """Return the confidence interval of the candidate's gap."""
        is_against = np.array([*self.is_against.values()])
        is_right = np.array([bool(pair.candidate.correct) for pair in self.is_against])
        classes = np.unique([str(pair.label) for pair in self.is_against], return_inverse=True)[1]
        if found := stratified_gap(is_right, classes, ~is_against, is_against):
            return found[0] - 1.96 * found[1], found[0] + 1.96 * found[1]
        # No class has photos on both sides. With the shortcut, it would be right on half to all.
        return 0.5 - against.interval[1], 1 - against.interval[0]

    def _by_own_audit(self, count: int) -> tuple[Reliance, str]:
        """Without counter-examples, the candidate's own audit may still show the shortcut."""
        few = f"It takes {_MIN_AGAINST} labelled photos that go against it to tell, and {count} do."
        marked = _marks(self.finding, [pair.baseline for pair in self.pairs])
        for finding in self.candidate.findings:
            own = finding_of(self.candidate, finding)
            theirs = _marks(finding, [pair.candidate for pair in self.pairs])
            is_same = abs(correlation(marked, theirs)) >= _SAME_PHOTOS
            if is_same and finding.kind == self.finding.kind:
                said = f"The candidate's audit has a {own.strength} finding on the same photos."
                if own.strength == "strong":
                    return "remains", f"The candidate still relies on it. {said}"
                return "cannot_tell", f"{said} {few}"
        return "cannot_tell", f"The candidate's audit does not find it, which is no proof. {few}"


def _marks(finding: Finding, photos: Sequence[AuditedPhoto]) -> Flags:
    """Return which photos show a suspect, or lie on the second side of a slice."""
    at, is_slice = finding.index, finding.kind == "slice"
    return np.array(
        [photo.sides[at] if is_slice else at in photo.suspects for photo in photos], bool
    )


def _title(found: Slice | Suspect) -> str:
    return found.title if isinstance(found, Slice) else sentences.title(found)


def _summary(found: Slice | Suspect) -> str:
    return found.summary if isinstance(found, Slice) else sentences.suspect_summary(found)

"""The records of an audit's drift: each shift in words, with the photos behind it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokencx_core.schemas import audit as audits
from tokencx_worker.features.audit import sentences
from tokencx_worker.features.audit.drift import (
    EXTREME,
    MIN_PHOTOS,
    SIGNIFICANCE,
    UNFAMILIAR,
    FoundShift,
    Trait,
    TwoSets,
    find_shifts,
)
from tokencx_worker.features.audit.records import SuspectRecords
from tokencx_worker.features.audit.slices import FoundSlice
from tokencx_worker.validation.rates import percent

_EXAMPLES, _CROPS = 8, 3
_MAX_OF_A_KIND, _MAX_CHANGES = 5, 100
# The order in which the kinds are listed: what is easiest to act on comes first.
_ORDER = "duplicates", "class", "slice", "unfamiliar", "concept", "property", "overall"


@dataclass(frozen=True)
class DriftRecords:
    sets: TwoSets
    slices: Sequence[FoundSlice]
    slice_records: Sequence[audits.Slice]
    suspects: SuspectRecords

    def fields(self) -> dict[str, Any]:
        """Return the second set's fields `drift` and `changes`."""
        found, tests = find_shifts(self.sets, self.slices, self.suspects.candidates)
        by_concept, chosen, counts = defaultdict(list), [], Counter[str]()
        for shift in found:
            trait = shift.trait
            if trait.kind == "concept" and trait.class_id is not None:
                by_concept[trait.subject].append(shift)
            elif counts[trait.kind] < _MAX_OF_A_KIND:
                counts[trait.kind] += 1
                chosen.append(shift)
        chosen.sort(key=lambda shift: _ORDER.index(shift.trait.kind))
        shifts = [self._shift(at, shift) for at, shift in enumerate(chosen)]
        changes = [self._change(at, own) for at, own in enumerate(by_concept.values())]
        summaries = [*(one.summary for one in shifts), *(one.summary for one in changes)]
        drift = audits.Drift(**self._conclusion(summaries, tests), tests=tests, shifts=shifts)
        return {"drift": drift, "changes": changes}

    def _conclusion(self, summaries: Sequence[str], tests: int) -> dict[str, Any]:
        status, fewest = "none", min(self.sets.sizes)
        if summaries:
            status, verdict = "drift", f"The second set differs from the first. {summaries[0]}"
        elif fewest < MIN_PHOTOS:
            status = "inconclusive"
            verdict = (
                f"No drift was found, but it takes {MIN_PHOTOS} photos in each set to rule it out, "
                f"and one has {fewest}. Near-duplicates count as one photo."
            )
        else:
            verdict = (
                f"No drift was found in {tests} tests of the predicted classes, the slices, the "
                "concepts, the image properties and the photos' overall appearance, at a joint "
                f"significance level of {percent(SIGNIFICANCE)}."
            )
        return {"status": status, "verdict": " ".join([verdict, *self._limits()])}

    def _limits(self) -> Iterator[str]:
        if self.sets.is_memorized:
            yield (
                "The model may know its training photos by heart, so appearance was judged by "
                "colour and texture alone, and small changes in the predictions were ignored. "
                "Audit held-out photos for a fuller test."
            )

    def _shift(self, number: int, shift: FoundShift) -> audits.DriftShift:
        trait, sets, album = shift.trait, self.sets, self.suspects.album
        is_rise = shift.rise > 0
        order = np.argsort(-trait.scores, kind="stable")
        rows = trait.rows[order[trait.scores[order] > 0]]
        rows = rows[sets.is_counted[rows]]
        photos = [sets.survey.photos[row] for row in rows[sets.is_second[rows] == is_rise]]
        examples = [album.example(photo, sets.predictions) for photo in photos[:_EXAMPLES]]
        finding = None
        if trait.kind == "slice":
            finding = audits.Finding(kind="slice", index=trait.subject[0])
        elif trait.kind == "concept":
            group = self.suspects.candidates[trait.subject].group
            for at, (example, photo) in enumerate(zip(examples, photos, strict=False)):
                name = f"change-{_MAX_CHANGES + number}-{at}"
                example.picture = album.crop(name, photo, group.patches(sets.survey, photo))
            if (index := self.suspects.indices.get(group)) is not None:
                finding = audits.Finding(kind="suspect", index=index)
        return audits.DriftShift(
            kind=trait.kind,
            summary=self._summary(shift),
            before=shift.before,
            after=shift.after,
            p_value=shift.p_value,
            finding=finding,
            photos_from="against" if is_rise else "audited",
            photos=[photo.name for photo in photos],
            examples=examples,
        )

    def _summary(self, shift: FoundShift) -> str:
        before, after = map(sentences.counted, (shift.before, shift.after))
        moved = "rose" if shift.rise > 0 else "fell"
        return f"The share of photos {self._having(shift.trait)} {moved} from {before} to {after}."

    def _having(self, trait: Trait) -> str:
        """Return the words that follow "the share of photos"."""
        match trait.kind:
            case "class":
                return f"that are predicted as “{self.sets.survey.labels[trait.subject]}”"
            case "slice" if trait.subject[1] == "against":
                which = "label" if self.sets.has_labels else "predicted class"
                return f"whose {which} is unusual for their side of slice {trait.subject[0] + 1}"
            case "slice":
                side = self.slice_records[trait.subject[0]].sides[0]
                how = f" ({side.description})" if side.description else ""
                return f"on the side “{side.name}”{how} of slice {trait.subject[0] + 1}"
            case "concept":
                group = self.suspects.candidates[trait.subject].group
                thing = audits.Thing(**self.suspects.described(group, "", 0))
                return f"that show {sentences.title(thing)}"
            case "property":
                return f"that are {trait.subject} than {percent(1 - EXTREME)} of the audited ones"
            case "unfamiliar":
                usual = percent(1 - UNFAMILIAR)
                return f"that are unfamiliar (further from the audited set than {usual} of its own)"
            case "duplicates":
                return "that are near-duplicates of an earlier one"
            case "overall":
                return "that look more like the second set than like the first"

    def _change(self, number: int, found: Sequence[FoundShift]) -> audits.Change:
        """Describe how one concept group moved within classes, with the greatest fall first."""
        found, labels = sorted(found, key=lambda shift: shift.rise), self.sets.survey.labels
        group = self.suspects.candidates[found[0].trait.subject].group
        thing = self.suspects.described(group, f"change-{number}", _CROPS * (number < _MAX_CHANGES))
        shifts = [
            audits.Shift(label=labels[one.trait.class_id or 0], before=one.before, after=one.after)
            for one in found
        ]
        kind: Any = "vanished" if found[-1].rise < 0 else "changed_class"
        kind = "appeared" if found[0].rise > 0 else kind
        return audits.Change(
            **thing,
            change=kind,
            summary=sentences.change_summary(audits.Thing(**thing), kind, shifts),
            shifts=shifts,
            suspect=self.suspects.indices.get(group),
        )

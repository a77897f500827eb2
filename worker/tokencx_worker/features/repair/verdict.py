"""The accuracy before and after a repair, and what it amounts to. Only real photos decide."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tokencx_core.schemas.repair import Comparison, Slice, Verdict
from tokencx_worker.features.audit.predictions import Flags
from tokencx_worker.features.audit.sentences import listed
from tokencx_worker.features.repair.examples import MIN_AGAINST, Examples
from tokencx_worker.features.repair.shortcuts import Shortcut
from tokencx_worker.validation.duplicates import Indices
from tokencx_worker.validation.rates import in_words, percent, rate, sure_gap

_SMALL_GAP, _MAX_GAP = 0.1, 0.25  # between photos with and against it: measured, and at worst
_NOISE, _SURE_LOSS = 0.03, 0.1  # in accuracy
_Z = 1.96  # for intervals at 95 %
_WANTED = 30  # counter-examples in a group, which give its accuracy to about 17 points
_MOST_LISTED = 4
_HEADLINES: dict[Verdict, str] = {
    "fixed": "The shortcut is fixed.",
    "reduced": "The shortcut is reduced.",
    "not_fixed": "The shortcut is not fixed.",
    "cannot_tell": "These photos cannot tell whether the shortcut is fixed.",
}


def change_interval(before: Flags, after: Flags) -> tuple[float, float]:
    """Return Agresti and Min's 95 % interval for the change of a paired proportion."""
    won, lost, total = (after & ~before).sum() + 0.5, (before & ~after).sum() + 0.5, len(after) + 2
    half = _Z * math.sqrt(won + lost - (won - lost) ** 2 / total)
    return max(float(won - lost - half) / total, -1), min(float(won - lost + half) / total, 1)


@dataclass(frozen=True, eq=False)
class Judgement:
    """Compares the old and the new model on photos that neither has learned from.

    Attributes:
        labels: Each class's label.
        is_judged: The real photos that count.
        before: For each example, whether the old model is right.
        after: The same for the new model.
        may_be_memorized: The model's features were trained on the judged photos.
        has_remedy: There is a new model at all.
    """

    examples: Examples
    shortcut: Shortcut
    labels: Sequence[str]
    is_judged: Flags
    before: Flags
    after: Flags
    may_be_memorized: bool = False
    has_remedy: bool = True

    @cached_property
    def rows(self) -> dict[Slice, Comparison]:
        """The rows of `Repair.accuracy`."""
        against, versions = self.examples.is_against, self.examples.versions
        chosen: dict[Slice, tuple[str, Flags]] = {
            "all": ("all real photos", self.is_judged),
            "against": ("real photos that go against the shortcut", self.is_judged & against),
            "elsewhere": ("the other real photos", self.is_judged & ~against),
            "pasted": ("edited: the artefact pasted on other classes", against & (versions == 1)),
            "erased": (
                "edited: its class with the artefact painted over",
                against & (versions == 2),
            ),
        }
        return {
            name: self._compare(name, words, np.flatnonzero(own), is_against=name == "against")
            for name, (words, own) in chosen.items()
            if own.any()
        }

    @cached_property
    def classes(self) -> list[Comparison]:
        return [
            self._compare("class", f"photos of {own['label']}", rows, **own)
            for rows in self._split(self.examples.classes)
            for own in [self._class_of(rows[0])]
        ]

    @cached_property
    def groups(self) -> list[Comparison]:
        names, found = [*self.shortcut.names, "in no group"], []
        for rows in self._split(self.examples.cells):
            own, group = self._class_of(rows[0]), names[self.examples.groups[rows[0]]]
            own |= {"group": group, "is_against": bool(self.examples.is_against[rows[0]])}
            found.append(self._compare("group", f"{own['label']}, {group}", rows, **own))
        return found

    @cached_property
    def is_worse(self) -> bool:
        """Whether the new model loses against the shortcut, or loses more elsewhere than it gains.

        The gain rests on few photos, so the loss must exceed it by its standard error. With too
        few real counter-examples the pastes stand in for the gain, but they never make up for a
        sure and large loss on real photos.
        """
        elsewhere, against = self.rows.get("elsewhere"), self._enough_against
        gain = against or self.rows.get("pasted")
        gained, lost = _gain(gain), -_gain(elsewhere)
        error = (gain.change[1] - gain.change[0]) / (2 * _Z) if gain and gain.change else 0
        is_sure_loss = elsewhere and elsewhere.change and elsewhere.change[1] < -_SURE_LOSS
        has_fallen = gained < -_NOISE if against else is_sure_loss
        return bool(has_fallen or lost > gained + max(error, _NOISE))

    @cached_property
    def verdict(self) -> Verdict:
        against, elsewhere = self._enough_against, self.rows.get("elsewhere")
        if self.is_worse:
            return "not_fixed"
        if not (against and against.change and elsewhere and self.has_remedy):
            return "cannot_tell"
        if against.change[0] > 0:
            return "fixed" if self._is_gap_closed and not self.may_be_memorized else "reduced"
        is_small_gain = against.change[1] < (elsewhere.before.value - against.before.value) / 2
        is_left = sure_gap(elsewhere.after, against.after)
        return "not_fixed" if is_small_gain and is_left else "cannot_tell"

    @property
    def summary(self) -> str:
        against, elsewhere = self.rows.get("against"), self.rows.get("elsewhere")
        said = [_HEADLINES[self.verdict]]
        if not against:
            said.append("No real photo goes against it.")
        elif not self._enough_against:
            count = against.after.photos
            said.append(f"Only {count} real photo{'s go' if count > 1 else ' goes'} against it.")
        if not self.has_remedy:
            said[0] = "Nothing was repaired."
            said.append(
                f"Balancing the groups takes at least {MIN_AGAINST} training photos that do, and "
                "the shortcut has no location from which it could be pasted."
            )
            return " ".join(said)
        if against and self._enough_against:
            said.append(
                "On real held-out photos that go against it, the accuracy went from "
                f"{percent(against.before.value)} to {in_words(against.after)}."
            )
        if elsewhere:
            said.append(
                f"On the other {elsewhere.after.photos} photos it went from "
                f"{percent(elsewhere.before.value)} to {percent(elsewhere.after.value)}."
            )
        return " ".join([*said, *self._reasons()])

    @property
    def to_collect(self) -> str | None:
        """Which photos would settle the verdict, or improve the repair."""
        sizes = {(row.class_id, row.group): row.after.photos for row in self.groups}
        wanted = sorted(
            (size, f"“{self.labels[class_id]}, {name}” (you have {size})")
            for class_id in self.examples.known.tolist()
            for group, name in enumerate(self.shortcut.names)
            if self.shortcut.against[class_id, group]
            and (size := sizes.get((class_id, name), 0)) < _WANTED
        )
        if self.verdict == "fixed" or not wanted:
            return None
        named = [words for _, words in wanted[:_MOST_LISTED]]
        named += [f"{len(wanted) - _MOST_LISTED} more groups"] * (len(wanted) > _MOST_LISTED)
        return f"Collect about {_WANTED} real photos of each group against it: {listed(named)}."

    def warnings(self) -> Iterator[str]:
        fallen = [row for row in self.groups if row.change and row.change[1] < 0]
        for row in sorted(fallen, key=_gain)[:_MOST_LISTED]:
            yield (
                f"The accuracy on “{row.photos}” fell from {percent(row.before.value)} to "
                f"{in_words(row.after)}."
            )
        if self.may_be_memorized and self.has_remedy:
            yield (
                "The model's features may have memorized these training photos, which would "
                "flatter every figure. Give a validation or test split too, to be judged on."
            )

    def _reasons(self) -> Iterator[str]:
        against, elsewhere = self._enough_against, self.rows.get("elsewhere")
        if self.is_worse:
            yield "The new model is worse than the old one."
        elif against and elsewhere and self.verdict == "cannot_tell":
            if sure_gap(elsewhere.before, against.before):
                yield f"With {against.after.photos} such photos, that change could be chance."
            else:
                yield "They do not show that the old model relied on it."

    @property
    def _enough_against(self) -> Comparison | None:
        found = self.rows.get("against")
        return found if found and found.after.photos >= MIN_AGAINST else None

    @property
    def _is_gap_closed(self) -> bool:
        """Whether the photos with and against it surely do about as well, and no group lags."""
        against, elsewhere = self.rows["against"].after, self.rows["elsewhere"].after
        for first, second in (against, elsewhere), (elsewhere, against):
            gap = first.value - second.value
            slack = math.hypot(first.interval[1] - first.value, second.value - second.interval[0])
            if gap > _SMALL_GAP or gap + slack > _MAX_GAP:
                return False
        overall = self.rows["all"].after
        lags = any((sure_gap(overall, row.after) or 0) > _SMALL_GAP for row in self.groups)
        return against.photos >= _WANTED and not lags

    def _split(self, keys: Indices) -> list[Indices]:
        """Return the judged rows of each key, in the keys' order."""
        rows = np.flatnonzero(self.is_judged)
        rows = rows[np.argsort(keys[rows], kind="stable")]
        return np.split(rows, np.flatnonzero(np.diff(keys[rows])) + 1)

    def _class_of(self, row: int) -> dict[str, Any]:
        if (class_id := int(self.examples.classes[row])) == len(self.labels):
            return {"label": "no class"}
        return {"class_id": class_id, "label": self.labels[class_id]}

    def _compare(self, name: Slice, words: str, rows: Indices, **fields: Any) -> Comparison:
        before, after = self.before[rows], self.after[rows]
        rates: dict[str, Any] = {"before": rate(before), "after": rate(after)}
        change = change_interval(before, after)
        return Comparison(slice=name, photos=words, change=change, **rates, **fields)


def _gain(row: Comparison | None) -> float:
    return row.after.value - row.before.value if row else 0

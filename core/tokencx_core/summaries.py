"""Writes the sentence that leads an explanation, and groups the concepts that share a word.

    red fox, not kit fox: mostly the head (+2.1) and concept 4 at the lower left (+1.2)

A concept is called by the user's own name, or else by what its region `shows` in this photo, or
else by its number and position. A `suggested_name` is never used, because nothing has checked it on
this photo. The sentence is made anew from the explanation's other fields, so it follows a renaming.
"""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from tokencx_core.text import fold

if TYPE_CHECKING:
    from tokencx_core.schemas.answer import ClassName, Concept, Explanation

NEAR_ZERO = 0.1  # logits: a smaller contribution is not mentioned
FAINT = 0.35  # of the photo's highest concept score
_FAINT_BACKGROUND = 0.6  # the same, for a region that is known to show the background
_MAX_MENTIONED = 3
_WORTH_MENTIONING = 0.25  # of the leading figure
_ARTICLE = re.compile(r"^(the|an?) ", re.IGNORECASE)

WordSource = Literal["name", "shows"]


class Words(NamedTuple):
    """A piece of the sentence. A piece that stands for a group lists the group's concepts."""

    text: str
    concepts: tuple[int, ...] = ()
    suggested: bool = False


class Group(NamedTuple):
    """The concepts that share a word. `ConceptGroup` describes the fields."""

    title: str
    title_from: WordSource | None
    concepts: tuple[int, ...]
    position: str | None
    share: float
    contribution: float | None
    faint: bool

    @property
    def value(self) -> float:
        """The figure by which groups are ranked."""
        return self.share if self.contribution is None else self.contribution


def group_concepts(explanation: "Explanation") -> list[Group]:
    """Return the groups of the concepts that are present, by falling value.

    A faint concept that is spread wide collects a large share, and holds so many patches that
    hiding it costs much whatever lies there. So faint groups come last by share, and not first by
    contribution if a clear one helps the class.
    """
    members: dict[str | int, list[Concept]] = {}
    for concept in explanation.concepts:
        if concept.score > 0:
            word = concept.name or concept.shows
            key = _ARTICLE.sub("", fold(word)) if word else concept.id
            members.setdefault(key, []).append(concept)
    top_score = max((concept.score for concept in explanation.concepts), default=0)
    has_contributions = explanation.joint_drop is not None
    groups = (_group(concepts, top_score, has_contributions) for concepts in members.values())
    ranked = sorted(groups, key=lambda group: (group.faint and not has_contributions, -group.value))
    leader = next((group for group in ranked if not group.faint and group.value > 0), None)
    return sorted(ranked, key=lambda group: group is not leader)


def summarise(explanation: "Explanation") -> list[Words]:
    """Return the sentence in pieces."""
    if explanation.concept_source is None:
        rest = [Words("this method gives a map, and no concepts")]
    elif not (groups := group_concepts(explanation)):
        rest = [Words("no concept shows")]
    elif explanation.joint_drop is None:
        rest = _by_share([group for group in groups if not group.faint])
    else:
        rest = _by_contribution(groups, explanation)
    return _joined([Words(f"{_subject(explanation)}: "), *rest])


def signed(explanation: "Explanation", contribution: float) -> str:
    """Format a contribution for the sentence and the cards. A regression has units of its own."""
    is_logit = (explanation.contributions_to or explanation).probability is not None
    return f"{round(contribution, 1) + 0:+.1f}" if is_logit else f"{contribution:+.3g}"


def _group(concepts: Sequence["Concept"], top_score: float, has_contributions: bool) -> Group:
    concepts = sorted(concepts, key=lambda concept: -concept.score)
    name, strongest = next((each.name for each in concepts if each.name), None), concepts[0]
    contribution = sum(each.contribution or 0 for each in concepts)
    least = _FAINT_BACKGROUND if strongest.shows == "background" else FAINT
    return Group(
        title=" ".join((name or strongest.shows or f"concept {strongest.id}").split()),
        title_from="name" if name else "shows" if strongest.shows else None,
        concepts=tuple(each.id for each in concepts),
        position=strongest.position if len(concepts) == 1 else None,
        share=sum(each.share for each in concepts),
        contribution=contribution if has_contributions else None,
        faint=strongest.score < least * top_score,
    )


def _subject(explanation: "Explanation") -> str:
    own = explanation.contributions_to or explanation
    if own.logit is None:
        return "this photo"
    if (other := explanation.versus) is None:
        return _label(own)
    first, second = _label(own), _label(other)
    if fold(first) == fold(second):
        first, second = f"{first} (class {own.class_id})", f"{second} (class {other.class_id})"
    if other.logit > own.logit:
        return f"{first} against the likelier {second}"
    return f"{first}, not {second}"


def _label(named: "ClassName") -> str:
    return " ".join((named.distinct_label or named.label).split())


def _leading(ranked: list[Group], half: float) -> list[Group]:
    """Return the first group, a second that is not far behind, and more until they pass `half`."""
    named = [group for group in ranked[:2] if group.value >= _WORTH_MENTIONING * ranked[0].value]
    while sum(group.value for group in named) <= half and named != ranked[:_MAX_MENTIONED]:
        named = ranked[: len(named) + 1]
    return named


def _by_share(groups: list[Group]) -> list[Words]:
    """A share does not tell what mattered, so this sentence claims only what shows."""
    leading = _leading(groups, half=0.5)
    verb = " show most strongly" if len(leading) > 1 else " shows most strongly"
    return [*_listed(leading, None), Words(verb)]


def _by_contribution(groups: list[Group], explanation: "Explanation") -> list[Words]:
    ranked = sorted(groups, key=lambda group: -group.value)
    largest, least = max(abs(group.value) for group in ranked), NEAR_ZERO
    if (explanation.contributions_to or explanation).probability is None:
        least = largest / 20 or NEAR_ZERO  # a regression has units of its own
    helping = [group for group in ranked if group.value >= least]
    against = [g for g in ranked[-1:] if -g.value >= max(least, _WORTH_MENTIONING * largest)]
    if not helping and not against:
        return [Words(f"nothing that was found contributes as much as {NEAR_ZERO}")]
    if not helping:
        opening = Words("nothing speaks for it, and most against it ")
        return [opening, *_listed(against, explanation)]
    half = sum(max(group.value, 0) for group in ranked) / 2
    named = _leading(helping, half)
    if groups[0] in helping:  # it is the largest, unless that one is faint
        named = [groups[0], *(group for group in named if group is not groups[0])]
    lead = "mostly " if sum(group.value for group in named) > half else "many things, led by "
    despite = [Words(", despite "), *_listed(against, explanation)] if against else []
    return [Words(lead), *_listed(named, explanation), *despite]


def _listed(groups: list[Group], figures_of: "Explanation | None") -> Iterator[Words]:
    for at, group in enumerate(groups):
        yield Words("" if at == 0 else " and " if at == len(groups) - 1 else ", ")
        if group.title_from and not _ARTICLE.match(group.title):
            yield Words("the ")
        yield Words(group.title, group.concepts, suggested=group.title_from == "shows")
        if group.title_from is None and group.position:
            yield Words(f" {group.position}")
        if figures_of:
            yield Words(f" ({signed(figures_of, group.value)})")


def _joined(pieces: list[Words]) -> list[Words]:
    """Merge each run of plain pieces into one."""
    joined = pieces[:1]
    for words in pieces[1:]:
        if words.concepts or joined[-1].concepts:
            joined.append(words)
        else:
            joined[-1] = Words(joined[-1].text + words.text)
    return joined

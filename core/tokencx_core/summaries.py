"""The sentence that leads an explanation, for the JSON, the sheet, the page and the command line.

    red fox, not kit fox: mostly the face (+2.1) and the tail (+1.2)

It is made from the explanation's other fields each time, so it follows a concept's new name.
"""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tokencx_core.text import fold

if TYPE_CHECKING:
    from tokencx_core.schemas.answer import ClassName, Concept, Explanation

NEAR_ZERO = 0.1  # logits: a smaller contribution is not worth a word
_MOST_NAMED = 3
_WORTH_NAMING = 0.25  # of the leading figure
_ARTICLE = re.compile(r"^(the|an?) ")
_NEEDS_NO_ARTICLE = re.compile(r"(the|an?) |concept \d+$", re.IGNORECASE)


class Words(NamedTuple):
    """A stretch of the sentence. One that names a thing lists that thing's concepts."""

    text: str
    concepts: tuple[int, ...] = ()
    suggested: bool = False


class _Thing(NamedTuple):
    """The concepts that share a name."""

    article: str
    name: Words
    value: float


def summarise(explanation: "Explanation") -> list[Words]:
    concepts = explanation.concepts
    if explanation.concept_source is None:
        rest = [Words("this method gives a map, and no concepts")]
    elif not any(concept.score for concept in concepts):
        rest = [Words("no concept shows")]
    elif explanation.joint_drop is None:
        rest = _by_strength(_things(concepts, [concept.share for concept in concepts]))
    else:
        values = [concept.contribution or 0.0 for concept in concepts]
        rest = _by_contribution(_things(concepts, values), explanation)
    return _joined([Words(f"{_subject(explanation)}: "), *rest])


def concept_title(concept: "Concept") -> str:
    """What a concept is called: the user's name, else the suggested one, else its number."""
    return " ".join((concept.name or concept.suggested_name or f"concept {concept.id}").split())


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


def _things(concepts: Sequence["Concept"], values: Sequence[float]) -> list[_Thing]:
    """By falling value."""
    groups: dict[str, list[tuple[Concept, float]]] = {}
    for concept, value in zip(concepts, values, strict=True):
        key = _ARTICLE.sub("", concept_title(concept).casefold())
        groups.setdefault(key, []).append((concept, value))
    things = []
    for group in groups.values():
        first = next((concept for concept, _ in group if concept.name), group[0][0])
        title, ids = concept_title(first), tuple(concept.id for concept, _ in group)
        is_bare = not _NEEDS_NO_ARTICLE.match(title)
        name = Words(title, ids, suggested=bool(first.suggested_name and not first.name))
        things.append(_Thing("the " * is_bare, name, sum(value for _, value in group)))
    return sorted(things, key=lambda thing: -thing.value)


def _by_strength(things: list[_Thing]) -> list[Words]:
    """Strength does not tell what mattered, so this claims only what shows."""
    leading = [thing for thing in things[:2] if thing.value >= _WORTH_NAMING * things[0].value]
    verb = " show most strongly" if len(leading) > 1 else " shows most strongly"
    return [*_listed(leading, None), Words(verb)]


def _by_contribution(things: list[_Thing], explanation: "Explanation") -> list[Words]:
    largest = max(abs(thing.value) for thing in things)
    least, style = NEAR_ZERO, "+.1f"
    if (explanation.contributions_to or explanation).probability is None:
        least, style = largest / 20 or NEAR_ZERO, "+.3g"  # a regression has units of its own
    helping = [thing for thing in things if thing.value >= least]
    against = [t for t in things[-1:] if -t.value >= max(least, _WORTH_NAMING * largest)]
    if not helping and not against:
        return [Words(f"nothing that was found contributes as much as {NEAR_ZERO}")]
    if not helping:
        return [Words("nothing speaks for it, and most against it "), *_listed(against, style)]
    half = sum(max(thing.value, 0) for thing in things) / 2
    named = [thing for thing in helping[:2] if thing.value >= _WORTH_NAMING * helping[0].value]
    while sum(thing.value for thing in named) <= half and named != helping[:_MOST_NAMED]:
        named = helping[: len(named) + 1]
    lead = "mostly " if sum(thing.value for thing in named) > half else "many things, led by "
    despite = [Words(", despite "), *_listed(against, style)] if against else []
    return [Words(lead), *_listed(named, style), *despite]


def _listed(things: list[_Thing], style: str | None) -> Iterator[Words]:
    """`style` formats each one's value."""
    for at, thing in enumerate(things):
        before = "" if at == 0 else " and " if at == len(things) - 1 else ", "
        yield from (Words(before + thing.article), thing.name)
        if style:
            yield Words(f" ({thing.value:{style}})")


def _joined(stretches: list[Words]) -> list[Words]:
    """Plain stretches in a row become one."""
    joined = stretches[:1]
    for words in stretches[1:]:
        if words.concepts or joined[-1].concepts:
            joined.append(words)
        else:
            joined[-1] = Words(joined[-1].text + words.text)
    return joined

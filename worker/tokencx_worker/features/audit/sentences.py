"""An audit's suspects, slices and changes in plain words."""

from collections.abc import Iterator, Sequence

from tokencx_core.schemas.audit import (
    Accuracies,
    ColumnMatch,
    Pull,
    Rate,
    Shift,
    Side,
    Signs,
    Suspect,
    Thing,
)
from tokencx_worker.features.audit.slices import FoundSlice
from tokencx_worker.validation.rates import in_words, percent, rate

_WORTH_SAYING, _WORTH_SAYING_OF_RELIANCE = 0.5, 0.2
_MAX_LISTED = 4
_CLEAR_ASSOCIATION = 0.3  # from here on, the shares alone show which class goes with which kind

_LIMITS = {
    "fails_against": "Look at both kinds. If they differ in nothing but the class itself, the "
    "photos that go against them have wrong labels instead.",
    "small_gap": "The model is often right against it, so it relies on this only in part.",
    "few_errors": "This rests on a few errors, which could be chance. To settle it, audit more "
    "photos that go against it.",
    "gradual": "The two kinds blend into each other. They may be a shortcut, or only the easy and "
    "the hard photos of each class, and these photos cannot tell which.",
    "maybe_labels": "The two kinds may be the classes themselves. The photos that go against them "
    "would then have wrong labels, so look at those first.",
    "maybe_held_out": "This holds for a head that was fitted again to these photos. The model "
    "itself is right on nearly all of them, which may only mean that it was trained on them.",
    "untested": "Classes that differ in this way by nature look the same. To settle it, audit some "
    "photos that clearly go against it.",
    "memorized": "The photos that go against it are training photos, which the model may know by "
    "heart. Only held-out photos can tell whether it relies on this.",
    "holds": "It follows the classes, but these photos do not show that the model relies on it.",
}


def listed(words: Sequence[str], last: str = "and") -> str:
    """Return "a, b and c", with a count in place of the end of a long list."""
    if len(words) > _MAX_LISTED:
        words = [*words[: _MAX_LISTED - 1], f"{len(words) - _MAX_LISTED + 1} more"]
    return f" {last} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def quoted(labels: Sequence[str], last: str = "and") -> str:
    return listed([f"“{label}”" for label in labels], last)


def sentence_case(text: str) -> str:
    return text[:1].upper() + text[1:]


def title(thing: Thing) -> str:
    """Return what to call a concept group. A suggested name is too unsure to stand in a title."""
    concepts = f"{_numbered(thing.concepts)} of {thing.label}"
    return f"“{thing.name}” ({concepts})" if thing.name else concepts


def cause(pull: Pull) -> str:
    notes = [pull.name, pull.suspect is not None and f"suspect {pull.suspect + 1}"]
    called = " ".join([_numbered(pull.concepts), *(f"({note})" for note in notes if note)])
    weight = "" if pull.contribution is None else f", {pull.contribution:+.1f} logits"
    return f"{called}: {percent(pull.share)}{weight}"


def goes_with(match: ColumnMatch | None, subject: str) -> list[str]:
    if match is None:
        return []
    return [
        f"{subject} goes with the value “{match.value}” of the column “{match.column}” "
        f"(Cramér's V {match.association:.2f})."
    ]


def suspect_reasons(signs: Signs, label: str) -> Iterator[str]:
    for value, sentence in (
        (signs.off_object, "It lies mostly outside the object's boxes."),
        (signs.copies, "Its crops are near copies of each other."),
        (signs.one_place, "It keeps to one place."),
        (signs.at_edge, "It lies near the photo's edge."),
        (signs.name, "Its suggested name is that of text, a person or scenery."),
    ):
        if (value or 0) >= _WORTH_SAYING:
            yield sentence
    for value, sentence in (
        (signs.flips, f"Pasting it on photos that lack it turns {{}} of them into “{label}”."),
        (signs.lift, f"Pasting it on other photos moves them {{}} of the way to “{label}”."),
        (signs.without_object, "With the object's boxes hidden, the model often keeps the class."),
        (signs.loss, "Painting it over makes at least {} of the class's photos wrong."),
        (signs.recovery, "Painting it over corrects at least {} of other classes' photos with it."),
        (signs.errors, f"Where it shows, at least {{}} more photos are taken for “{label}”."),
        (signs.share, "Where it shows, it holds {} of the class's evidence."),
    ):
        if value and value >= _WORTH_SAYING_OF_RELIANCE:
            yield sentence.replace("{}", percent(value), 1)


def suspect_findings(accuracy: Accuracies, label: str, *, is_labelled: bool) -> Iterator[str]:
    right = "is right on" if is_labelled else "keeps its prediction for"
    if accuracy.with_it:
        yield f"On “{label}” photos with it, the model is right on {in_words(accuracy.with_it)}."
    if accuracy.without_it and accuracy.with_it:
        yield f"On those without it, the model is right on {in_words(accuracy.without_it)}."
    elif accuracy.without_it:
        found = in_words(accuracy.without_it)
        yield f"No “{label}” photo shows it, and the model is right on {found} of them."
    elif accuracy.with_it:
        yield f"Every “{label}” photo shows it, so none tells how the model does without it."
    if accuracy.erased:
        yield f"With it painted over, the model {right} {in_words(accuracy.erased)}."
    if accuracy.others_with_it:
        found = in_words(accuracy.others_with_it)
        yield f"Where another class's photo shows it, the model is right on {found}."
    if accuracy.others_erased:
        yield f"With it painted over on those, it is right on {in_words(accuracy.others_erased)}."
    if accuracy.pasted and accuracy.before_pasting:
        before = f", compared with {counted(accuracy.before_pasting)} before" * is_labelled
        found = in_words(accuracy.pasted)
        yield f"With it pasted on other classes' photos, the model {right} {found}{before}."


def suspect_summary(suspect: Suspect) -> str:
    """Return the suspect and its most telling figure."""
    accuracy, signs, label = suspect.accuracy, suspect.signs, f"“{suspect.label}”"
    name = f"“{suspect.name}”, " if suspect.name else ""
    said = (
        f"One of its cues for {label} ({name}{_numbered(suspect.concepts)}) does not seem to be "
        "part of the object."
    )
    if (others := accuracy.others_with_it) and others.photos >= 5 and others.value < 0.5:
        found = counted(others)
        return f"{said} Where another class's photo shows it, the model is right on {found}."
    if (signs.flips or 0) >= _WORTH_SAYING_OF_RELIANCE:
        flipped = percent(signs.flips or 0)
        return f"{said} Pasting it on photos that lack it turns {flipped} of them into {label}."
    return " ".join([said, *suspect.reasons[-1:]])


def slice_title(found: FoundSlice, sides: Sequence[Side]) -> str:
    partition = found.partition
    if partition.source == "appearance":
        return "two kinds of photo"
    if partition.source == "surroundings":
        return f"the {sides[0].name}"
    return (
        f"the {partition.name}"
        if partition.source == "property"
        else f"the column “{partition.name}”"
    )


def slice_summary(found: FoundSlice, sides: Sequence[Side], labels: Sequence[str]) -> str:
    """Return the two kinds, how they follow the classes, and the accuracy against them."""
    partition, first = found.partition, sides[0]
    if partition.source == "surroundings":
        label = first.classes[0]
        said = [f"The class “{label}” can be recognized from the outer part of a photo alone."]
        kind, sign = "have an outer part that is typical of it", "such an outer part"
    elif partition.source == "appearance":
        how = f", and those of {first.name} tend to be {first.description}"
        said = [f"Your photos fall into two kinds{how * bool(first.description)}."]
        kind, sign = f"are of {first.name}", first.name
    else:
        said = [f"Your photos fall into two kinds by {slice_title(found, sides)}."]
        kind, sign = f"are of the kind “{first.name}”", "that kind"
    shares = {
        at: found.is_first[found.classes == at].mean() for at in sorted({*found.classes.tolist()})
    }
    most, least = max(shares, key=shares.__getitem__), min(shares, key=shares.__getitem__)
    rest = "all others" if len(shares) > 2 else f"the “{labels[least]}” photos"
    others = percent(found.is_first[found.classes != most].mean())
    if found.association < _CLEAR_ASSOCIATION:
        said.append(f"{percent(found.is_first.mean())} of them {kind}.")
    else:
        said.append(
            f"{percent(shares[most])} of the “{labels[most]}” photos {kind}, compared with "
            f"{others} of {rest}."
        )
    against, with_it = (rate(found.is_right[found.is_against == side]) for side in (True, False))
    if found.association < _CLEAR_ASSOCIATION or found.goes_first[least] >= found.goes_first[most]:
        said.append(f"The model takes {sign} as a sign of {quoted(first.classes)}.")
    aspect = "outer part" if partition.source == "surroundings" else "kind"
    if found.reason == "untested":
        said.append("Too few photos clearly go against that to show how the model does on them.")
    elif against and with_it:
        said.append(
            f"Where a photo's {aspect} and class disagree, the model is right on "
            f"{counted(against)}, and elsewhere on {percent(with_it.value)}."
        )
    elif against:
        said.append(f"Every photo goes against that, and the model is right on {counted(against)}.")
    else:
        said.append("No photo goes against that.")
    return " ".join(said)


def side(one: Side) -> str:
    """Return a side's size, its classes and the words that describe it."""
    said = f"{sentence_case(one.name)}: {one.photos} photos"
    said += f", which the model tends to call {quoted(one.classes, 'or')}." if one.classes else "."
    if one.description:
        said += f" They tend to be {one.description}."
    if one.suggested_name:
        said += f" A suggested name for them is “{one.suggested_name}” (model-labelled)."
    return said


def slice_findings(found: FoundSlice, sides: Sequence[Side]) -> Iterator[str]:
    if found.without_middle:
        own, others = found.without_middle
        label = sides[0].classes[0]
        yield (
            f"With the middle of the photo painted over, the model still predicts “{label}” for "
            f"{counted(own)} of that class's photos, and for {percent(others.value)} of others."
        )
        yield "If the outer part of these photos shows the object itself, this is not a shortcut."
    if not found.without_middle or found.reason != "gradual":
        yield _LIMITS[found.reason]


def change_summary(thing: Thing, kind: str, shifts: Sequence[Shift]) -> str:
    steps = "; ".join(
        f"in {shift.label}, from {shift.before.count} of {shift.before.photos} photos "
        f"to {shift.after.count} of {shift.after.photos}"
        for shift in shifts
    )
    return f"{sentence_case(title(thing))} {kind.replace('_', ' ')}: {steps}."


def counted(found: Rate) -> str:
    return f"{percent(found.value)} ({found.count} of {found.photos})"


def _numbered(concepts: Sequence[int]) -> str:
    *first, last = map(str, concepts)
    return f"concepts {', '.join(first)} and {last}" if first else f"concept {last}"

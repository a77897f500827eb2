"""An audit's findings in plain words."""

from collections.abc import Iterator, Sequence

from tokencx_core.schemas.audit import Accuracies, Photos, Shift, Signs, Suspect, Thing
from tokencx_worker.validation.rates import in_words

_WORTH_SAYING = 0.5
_WORTH_SAYING_OF_RELIANCE = 0.2


def title(thing: Thing) -> str:
    numbers = ", ".join(map(str, thing.concepts))
    concepts = f"concept{'s' * (len(thing.concepts) > 1)} {numbers} of {thing.label}"
    if thing.name:
        return f"“{thing.name}” ({concepts})"
    return f"{concepts} (perhaps “{thing.suggested_name}”)" if thing.suggested_name else concepts


def reasons(signs: Signs, label: str) -> Iterator[str]:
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
        (signs.flips, f"Pasted on other classes' photos, it turns {{}} % of them into {label}."),
        (
            signs.lift,
            f"Pasted on other classes' photos, it moves them {{}} % of the way to {label}.",
        ),
        (signs.without_object, "With the object's boxes hidden, the model often keeps the class."),
        (signs.loss, "Painting it over costs at least {} points of accuracy."),
        (signs.errors, "Errors gather where it is present or absent, by at least {} points."),
        (signs.share, "Where it shows, it holds {} % of the class's evidence."),
    ):
        if value and value >= _WORTH_SAYING_OF_RELIANCE:
            yield sentence.replace("{}", str(round(100 * value)), 1)


def findings(accuracy: Accuracies, label: str, *, is_labelled: bool) -> Iterator[str]:
    right = "is right on" if is_labelled else "keeps its prediction for"
    if accuracy.with_it:
        yield f"With it, the model is right on {in_words(accuracy.with_it)} of {label}'s photos."
    if accuracy.without_it:
        yield f"Without it, the model is right on {in_words(accuracy.without_it)} of them."
    elif accuracy.with_it:
        yield f"Every photo of {label} shows it, so none tells how the model does without it."
    if accuracy.erased:
        yield f"With it painted over, the model {right} {in_words(accuracy.erased)}."
    if accuracy.others_with_it:
        found = in_words(accuracy.others_with_it)
        yield f"Where another class's photo shows it, the model is right on {found}."
    if accuracy.pasted and accuracy.before_pasting:
        before = f", against {in_words(accuracy.before_pasting)} before" * is_labelled
        found = in_words(accuracy.pasted)
        yield f"With it pasted on other classes' photos, the model {right} {found}{before}."
    elif accuracy.erased:
        yield "It was not pasted, since other classes have too few photos without it."
    else:
        yield "It was not pasted, since others rank before it."


def change_summary(thing: Thing, kind: str, shifts: Sequence[Shift]) -> str:
    what = {"appeared": "appeared", "vanished": "vanished", "changed_class": "changed class"}[kind]
    steps = "; ".join(
        f"in {shift.label}, from {shift.before.count} of {shift.before.photos} photos "
        f"to {shift.after.count} of {shift.after.photos}"
        for shift in shifts
    )
    return f"{_sentence_case(title(thing))} {what}: {steps}."


def verdict(audited: Photos, against: Photos | None, suspects: Sequence[Suspect]) -> str:
    said = []
    if audited.accuracy:
        said.append(f"The model is right on {in_words(audited.accuracy)}.")
    if against and against.accuracy:
        said.append(f"In {against.source}, it is right on {in_words(against.accuracy)}.")
    top = suspects[0] if suspects else None
    if top is None or top.strength == "weak":
        said.append("Nothing stands out: no concept looks like a shortcut that the model leans on.")
    elif top.strength == "strong":
        said.append(f"The top suspect is {title(top)}, and the signs are strong.")
    else:
        said.append(f"No suspect is strong; the likeliest is {title(top)}.")
    return " ".join(said)


def _sentence_case(text: str) -> str:
    return text[:1].upper() + text[1:]

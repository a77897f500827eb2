"""Which of an answer's explained classes get regions."""

import re
from collections.abc import Sequence
from typing import TypeVar

from tokencx_core.classes import EVERY_CLASS, ClassList, imagenet_classes
from tokencx_core.errors import UnknownClass, option
from tokencx_core.regions.naming import class_label
from tokencx_core.schemas.answer import ClassName, ExplainAnswer, Explanation
from tokencx_core.schemas.options import MIN_PROBABILITY, PRESENT, RegionOptions
from tokencx_core.text import fold

_LISTED_PREDICTIONS = 5  # an answer with fewer lists every class of its model
# Labels that say that nothing is there, so that no region can show it.
_ABSENCE = re.compile(
    r"good|ok|okay|pass|normal|healthy|negative|background|none|nothing|empty"
    r"|(defect|anomaly) free|undamaged|(no|not|non|without) .+"
)

_Options = TypeVar("_Options", bound=RegionOptions)


def why_not_drawn(found: Explanation, answer: ExplainAnswer, options: RegionOptions) -> str | None:
    """Return why this class gets no regions, or None if it gets them."""
    if found.class_id == EVERY_CLASS.class_id:
        return None
    if options.classes:
        if not any(_is_called(found, name, answer) for name in options.classes):
            return f"it is not among {option('classes')}"
    elif not found.synset and _ABSENCE.fullmatch(re.sub(r"[\W_]+", " ", found.label.casefold())):
        return f"its label says that nothing is there; name it in {option('classes')} to draw it"
    least = _min_probability(found, answer, options)
    if found.probability is not None and found.probability < least:
        return f"its probability is under {least:g}; lower {option('min_probability')} to draw it"
    return None


def with_known_classes(options: _Options, classes: ClassList) -> _Options:
    """Spell each of `options.classes` as exports do. Raise for one that the model lacks."""
    labels = [class_label(classes.resolve(name), classes) for name in options.classes]
    return options.model_copy(update={"classes": labels})


def check_classes(names: Sequence[str], answer: ExplainAnswer) -> None:
    """Raise for a name that fits no class, where the answer alone can tell."""
    listed = _listed(answer)
    for name in names:
        if any(_is_called(each, name, answer) for each in listed):
            continue
        if _is_of_imagenet(answer):
            imagenet_classes().resolve(name)
        elif 0 < len(answer.predictions) < _LISTED_PREDICTIONS:
            known = ", ".join(dict.fromkeys(map(class_label, listed)))
            raise UnknownClass(f"There is no class {name[:80]!r}; use one of {known}.")


def _min_probability(found: Explanation, answer: ExplainAnswer, options: RegionOptions) -> float:
    if options.min_probability is not None:
        return options.min_probability
    if answer.activation == "sigmoid":
        return PRESENT
    is_top = not answer.predictions or answer.predictions[0].class_id == found.class_id
    return 0.0 if is_top else MIN_PROBABILITY


def _is_called(each: ClassName, name: str, answer: ExplainAnswer) -> bool:
    """A number is an index, unless the model's own labels are numbers."""
    if name == str(each.class_id) and not any(c.label.isdecimal() for c in _listed(answer)):
        return True
    if each.synset and (info := imagenet_classes().find(name)) and not name.isdecimal():
        return info.synset == each.synset
    return fold(name) == fold(class_label(each))


def _listed(answer: ExplainAnswer) -> list[ClassName]:
    return [*answer.predictions, *answer.outputs, *answer.explanations]


def _is_of_imagenet(answer: ExplainAnswer) -> bool:
    return all(each.synset for each in _listed(answer))

"""What classes and concepts are called in a labeling tool, where a label is all that they have."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache, lru_cache

from tokencx_core.classes import EVERY_CLASS, ClassInfo, ClassList, imagenet_classes
from tokencx_core.errors import AmbiguousClass, UnknownClass
from tokencx_core.schemas.answer import ClassName

_MOST_COMMAS = 16  # in one label


def class_label(named: ClassName | ClassInfo, among: ClassList | None = None) -> str:
    """The class's label. Where two classes share it, the synset or the index comes first.

    An answer's classes carry what is needed. A `ClassInfo` of own labels needs its list, `among`.
    """
    if named.synset:
        is_shared = named.label.casefold() in _shared_in_imagenet()
        return f"{named.synset} {named.label}" if is_shared else named.label
    if among is not None:
        return distinct_labels(among).get(named.class_id, named.label)
    return getattr(named, "distinct_label", None) or named.label


def concept_label(of_class: str | None, concept_id: int) -> str:
    """The label of a concept that has no name."""
    return f"concept {concept_id}" if of_class is None else f"{of_class} concept {concept_id}"


def numbered_label(
    named: ClassName | ClassInfo, concept_id: int, among: ClassList | None = None
) -> str:
    """`concept_label` for this class. The concepts of a bank for all photos belong to none."""
    is_for_all = named.class_id == EVERY_CLASS.class_id
    return concept_label(None if is_for_all else class_label(named, among), concept_id)


@lru_cache(maxsize=32)
def distinct_labels(classes: ClassList) -> Mapping[int, str]:
    """By index, stand-ins for a model's own labels that are blank, or that two classes share."""
    keys = [" ".join(info.label.casefold().split()) for info in classes]
    counts = Counter(keys)
    return {
        info.class_id: f"{info.class_id}: {info.label}" if key else f"class {info.class_id}"
        for info, key in zip(classes, keys, strict=True)
        if not info.synset and (counts[key] > 1 or not key)
    }


def split_names(text: str, is_known: Callable[[str], bool] = lambda _: False) -> list[str]:
    """A list by commas. A comma inside a known name stays there."""
    parts, names = text.split(","), []
    while parts:
        spans = range(min(len(parts), _MOST_COMMAS + 1), 1, -1)
        span = next((n for n in spans if is_known(",".join(parts[:n]).strip())), 1)
        names.append(",".join(parts[:span]).strip())
        del parts[:span]
    return [name for name in names if name]


def split_classes(text: str, classes: ClassList) -> list[str]:
    """A list of classes by commas, although their labels may hold commas too."""

    def is_class(name: str) -> bool:
        try:
            classes.resolve(name)
        except UnknownClass:
            return False
        except AmbiguousClass:
            pass
        return True

    has_commas = any("," in info.label for info in classes)
    return split_names(text, is_class) if has_commas else split_names(text)


@cache
def _shared_in_imagenet() -> frozenset[str]:
    counts = Counter(info.label.casefold() for info in imagenet_classes())
    return frozenset(label for label, count in counts.items() if count > 1)

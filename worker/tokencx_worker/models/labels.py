"""A model's labels: those that the user gives, or else those of its own config."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokencx_core.classes import imagenet_classes
from tokencx_core.datasets.class_names import is_heading, listed_labels
from tokencx_core.errors import InvalidOption, UnsupportedModel, option
from tokencx_core.text import fold


def choose_labels(
    count: int, given: Sequence[str] | None, config: Mapping[str, Any]
) -> tuple[tuple[str, ...] | None, list[str]]:
    """`ModelSpec.labels` for a head of `count` classes, and notes on what was assumed."""
    fitting = {1, 2} if count == 1 else {count}  # one logit may have a label for each side
    if given and len(given) - 1 in fitting and is_heading(given[0]):
        given = given[1:]
    if given is not None and len(given) not in fitting:
        cure = "give one for each, with no header" if count else "use `tokencx models probe`"
        raise InvalidOption(
            f"There are {len(given)} labels, and the model's head has {count} classes; {cure}."
        )
    if count == 0:
        return (), []
    stored = config.get("id2label") or config.get("label_names") or config.get("label2id") or []
    try:
        labels = list(given) if given else listed_labels(stored)
    except (KeyError, TypeError):
        raise UnsupportedModel(
            f"The config's labels are not one text for each index from 0; give {option('labels')}."
        ) from None
    if len(labels) in fitting:
        return None if _are_imagenet(labels) else tuple(labels), []
    if count == len(imagenet_classes()):
        if str((config.get("pretrained_cfg") or {}).get("tag")).endswith("in1k"):
            return None, []
        return None, [
            f"No file names the 1,000 classes, so ImageNet's are assumed: see {option('labels')}."
        ]
    note = f"No file names the {count} classes, so they are numbered: see {option('labels')}."
    if labels:
        note = (
            f"The config has {len(labels)} labels for {count} outputs; "
            f"none is used: see {option('labels')}."
        )
    elif count == 1:
        note = (
            f"No file names the output: give {option('labels')} with its name, "
            "or those of targets 0 and 1."
        )
    return tuple(f"class {index}" for index in range(count)), [note]


def _are_imagenet(labels: Sequence[str]) -> bool:
    """Lists of ImageNet's classes differ in a few words, so nine in ten must agree."""
    known = imagenet_classes()
    alike = (
        fold(label.partition(",")[0])
        in map(fold, (info.synset, info.label, f"{info.synset} {info.label}"))
        for label, info in zip(labels, known, strict=False)
    )
    return len(labels) == len(known) and sum(alike) >= 0.9 * len(known)

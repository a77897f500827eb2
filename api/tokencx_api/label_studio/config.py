"""Reads a project's labeling config: its photos, their controls, and the labels on offer."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tokencx_core.classes import ClassList
from tokencx_core.errors import AmbiguousClass, InvalidOption, UnknownClass
from tokencx_core.exports.label_studio import TAGS
from tokencx_core.regions import class_label, split_classes, with_known_classes
from tokencx_core.schemas.options import ModelOptions, RegionOptions
from tokencx_core.text import fold

_OPTION = "tokencx_"
_SHAPES = {tag.lower(): shape for shape, tag in TAGS.items()}
_REGION_OPTIONS = ("threshold", "min_area", "max_concepts", "classes", "min_probability")
_DEEPEST_TAXONOMY = 50


@dataclass(frozen=True)
class Labels:
    """One tag's labels, as its results spell them."""

    control: str
    by_name: dict[str, str]  # folded names
    by_class: dict[int, str]


@dataclass(frozen=True)
class Drawing:
    control: str
    kind: str  # the tag, in lower case
    shape: str
    labels: Labels | None  # its own, those of a <Labels> beside it, or none
    options: RegionOptions


@dataclass(frozen=True)
class Choices:
    labels: Labels
    multiple: bool
    paths: dict[str, list[str]] | None = None  # in a <Taxonomy>, from its root to each label


@dataclass(frozen=True)
class ImageSlot:
    """An <Image>, and the controls that point to it."""

    name: str
    key: str  # in a task's data
    options: ModelOptions
    drawings: list[Drawing]
    choices: list[Choices]

    @property
    def labels(self) -> list[Labels]:
        controls: list[Drawing | Choices] = [*self.drawings, *self.choices]
        return [control.labels for control in controls if control.labels]


def read_config(
    xml: str,
    classes_of: Callable[[str | None], ClassList],
    model_with: Callable[[str], str | None] = lambda _: None,
) -> list[ImageSlot]:
    """`classes_of` gets the model that an <Image> names, or else `model_with` its bank, if any."""
    tags = _parse(xml)
    slots = []
    for image in (tag for tag in tags if tag.tag == "image" and tag.get("value", "")[:1] == "$"):
        name = image.get("name", "")
        controls = [tag for tag in tags if name in map(str.strip, tag.get("toname", "").split(","))]
        given = _options(image)
        if given.get("bank") and not given.get("model"):
            given["model"] = model_with(given["bank"]) or ""
        classes = classes_of(given.get("model") or None)
        beside = next((_labels(tag, classes) for tag in controls if tag.tag == "labels"), None)
        shared = {option: given.pop(option) for option in _REGION_OPTIONS if option in given}
        if any("refine" in _options(tag) for tag in controls):
            raise InvalidOption(f"{_OPTION}refine holds for a whole photo; move it to the <Image>.")
        drawings = [
            Drawing(
                control=tag.get("name", ""),
                kind=tag.tag,
                shape=shape,
                labels=_labels(tag, classes) if tag.tag.endswith("labels") else beside,
                options=_region_options(shared | _options(tag), classes),
            )
            for tag in controls
            if (shape := _SHAPES.get(tag.tag.removesuffix("labels")))
        ]
        choices = [
            _choices(tag, classes)
            for tag in controls
            if tag.tag in ("choices", "taxonomy")
            and not (_is_set(tag, "perregion") or _is_set(tag, "labeling"))
        ]
        targets = split_classes(given.get("target", ""), classes)
        options = ModelOptions.parse({**given, "target": targets})
        options = options.for_regions() if drawings else options
        if drawings or choices:
            slots.append(ImageSlot(name, image.get("value", "")[1:], options, drawings, choices))
    if not slots:
        raise InvalidOption(
            'The labeling config has no <Image value="$..."> with a control for regions, '
            "choices or a taxonomy; `tokencx label-studio config` prints one."
        )
    return slots


def _parse(xml: str) -> list[Element]:
    """Every tag. Label Studio ignores the letter case of tags and attributes."""
    if "<!DOCTYPE" in xml:
        raise InvalidOption("A labeling config cannot hold a DOCTYPE; remove it.")
    try:
        tags = list(ElementTree.fromstring(xml.lstrip("\ufeff \t\r\n")).iter())
    except (ElementTree.ParseError, ValueError) as error:
        raise InvalidOption(f"The labeling config is not valid XML: {error}.") from None
    for tag in tags:
        tag.tag = tag.tag.lower()
        tag.attrib = {name.lower(): value for name, value in tag.attrib.items()}
    return tags


def _options(tag: Element) -> dict[str, str]:
    return {k.removeprefix(_OPTION): v for k, v in tag.attrib.items() if k.startswith(_OPTION)}


def _region_options(given: dict[str, str], classes: ClassList) -> RegionOptions:
    names = split_classes(given.get("classes", ""), classes)
    return with_known_classes(RegionOptions.parse({**given, "classes": names}), classes)


def _is_set(tag: Element, attribute: str) -> bool:
    return tag.get(attribute, "").lower() == "true"


def _stored(label: Element) -> str:
    return label.get("alias") or label.get("value", "")


def _choices(control: Element, classes: ClassList) -> Choices:
    labels = _labels(control, classes)
    if control.tag == "choices":
        return Choices(labels, control.get("choice") == "multiple")
    parents = {child: tag for tag in control.iter() for child in tag}
    paths: dict[str, list[str]] = {}
    for tag in _offered(control):
        line = [tag]
        while line[-1] in parents:
            line.append(parents[line[-1]])
            if len(line) > _DEEPEST_TAXONOMY:
                raise InvalidOption(f"A taxonomy may have up to {_DEEPEST_TAXONOMY} levels.")
        paths.setdefault(_stored(tag), [_stored(t) for t in reversed(line) if t.tag == "choice"])
    return Choices(labels, control.get("maxusages") != "1", paths)


def _offered(control: Element) -> list[Element]:
    tags = [tag for tag in control.iter() if tag.tag in ("label", "choice") and tag.get("value")]
    return [tag for tag in tags if not (_is_set(control, "leafsonly") and len(tag))]


def _labels(control: Element, classes: ClassList) -> Labels:
    labels = Labels(control.get("name", ""), {}, {})
    offered = _offered(control)
    # A label's own text comes before any other label's `predicted_values`. A number counts as a
    # class index only in the latter: a rating from 1 to 5 names no fish.
    names = [(tag, tag.attrib["value"], False) for tag in offered]
    names += [
        (tag, name, name.isdecimal())
        for tag in offered
        for name in split_classes(tag.get("predicted_values", ""), classes)
    ]
    exact, loose = _class_ids(classes)
    for tag, name, is_number in names:
        stored = _stored(tag)
        labels.by_name.setdefault(fold(name), stored)
        class_ids = exact.get(name) or loose.get(fold(name), [])
        if is_number:
            with suppress(UnknownClass, AmbiguousClass):
                class_ids = [classes.resolve(name).class_id]
        for class_id in class_ids:
            labels.by_class.setdefault(class_id, stored)
    return labels


@lru_cache(maxsize=32)
def _class_ids(classes: ClassList) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
    """By a model's own labels as they are spelled, and by every folded name of a class.

    Unlike a `target`, a label may stand for two classes ("crane").
    """
    exact: dict[str, list[int]] = {}
    labels: dict[str, list[int]] = {}
    aliases: dict[str, list[int]] = {}
    for info in classes:
        names = {info.label, class_label(info, classes)}
        if info.synset:
            names |= {info.synset, f"{info.synset} {info.label}"}
        for name in () if info.synset else names:
            exact.setdefault(name, []).append(info.class_id)
        for name in {*map(fold, names)} - {""}:
            labels.setdefault(name, []).append(info.class_id)
        for name in info.aliases:
            aliases.setdefault(fold(name), []).append(info.class_id)
    return exact, aliases | labels

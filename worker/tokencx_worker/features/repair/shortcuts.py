"""What is to be repaired: each photo's group, and where the artefact lies if there is one.

An audit's finding, a metadata column, a bank's concepts, a saved concept and a folder of masks all
come down to the same `Shortcut`.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch

from tokencx_bank_store.memory import ConceptBank
from tokencx_bank_store.saved import SavedConcept
from tokencx_core.datasets import Dataset, Entry
from tokencx_core.datasets.masks import draw_mask
from tokencx_core.errors import InvalidOption, option
from tokencx_core.schemas.audit import Audit, AuditedPhoto, Slice
from tokencx_core.schemas.repair import Removed
from tokencx_worker.explainer.saved_concepts import map_saved_concepts
from tokencx_worker.features.audit.bank import BankMaps
from tokencx_worker.features.audit.concept_groups import locate
from tokencx_worker.features.audit.metadata import groupings
from tokencx_worker.features.audit.pasting import Mask, as_input, widened
from tokencx_worker.features.audit.predictions import Flags
from tokencx_worker.features.audit.slices import correlation
from tokencx_worker.features.audit.survey import Survey, Surveyed
from tokencx_worker.passes.cache import Tensors, cache_key
from tokencx_worker.validation.duplicates import Indices, large_array
from tokencx_worker.validation.linear_heads import balancing_weights, fit_logistic

NO_GROUP = -1
_MAX_GROUPS = 500
_SAME_PHOTOS = 0.6  # the correlation from which a suspect is taken to be a slice's cause
_SCARCE = 5  # photos of one class against a slice
_MIN_AUDITED = 0.2  # the share of the photos from which a slice is extended to the others
_MAX_LOCAL_AREA = 0.4  # of a photo: a larger concept is a style or a scene, and cannot be pasted
_HOTTEST = 0.03  # the share of a heatmap by which a photo is said to show a saved concept


@dataclass(frozen=True)
class Artefact:
    """A shortcut in one place, which can be pasted and painted over.

    Attributes:
        photos: The photos that show it, the clearest first.
        mask: Returns where it lies in one of those, on a grid of any size.
        group: The group that a photo joins when it is pasted on. Without it, a photo is in `bare`.
        is_exact: The masks follow its outline. Otherwise they are coarse patches around it.
        concepts: The bank's concepts that mark it, if it came from a bank.
    """

    photos: Sequence[Surveyed]
    mask: Callable[[Surveyed], Mask]
    group: int = 1
    bare: int = 0
    is_exact: bool = False
    concepts: Removed | None = None


@dataclass(frozen=True)
class Shortcut:
    """A division of the photos into groups that the model should not use.

    Attributes:
        source: What named it. See `ShortcutRecord`.
        title: A noun phrase for it.
        names: Each group's name.
        groups: Each surveyed photo's group, or `NO_GROUP`.
        against: bool [classes + 1, groups]: where the shortcut points away from the class. The last
            row is for photos of no class.
    """

    source: Any
    title: str
    names: Sequence[str]
    groups: Indices
    against: Flags
    artefacts: Sequence[Artefact] = ()


def from_slice(
    survey: Survey,
    audit: Audit,
    found: Slice,
    records: Mapping[Surveyed, AuditedPhoto],
    bank: ConceptBank | None,
) -> Shortcut:
    """Return an audit's slice. If a suspect marks the same photos, that gives it a location.

    A suspect that is only possible may just come with the slice, as a child's ribs come with the
    rest of the child. It is pasted only where real counter-examples are scarce.
    """
    index = next(at for at, one in enumerate(audit.slices) if one is found)
    groups = np.array(
        [records[p].sides[index] if p in records else NO_GROUP for p in survey.photos]
    )
    is_training = np.array([not photo.is_against for photo in survey.photos])
    known = groups != NO_GROUP
    if known[is_training].mean() < _MIN_AUDITED or len({*groups[known & is_training]}) < 2:
        raise InvalidOption(
            f"The audit was of {audit.source}, so it does not say of which kind these photos "
            "are; audit these photos, and repair from that audit."
        )
    groups = _extended(survey, groups, known & is_training)
    against = np.zeros((len(survey.labels) + 1, 2), bool)
    for side, other in enumerate(found.sides[::-1]):
        against[:-1, side] = np.isin(survey.labels, other.classes)
    first = found.sides[0]
    kind = f"; {first.name} tends to be {first.description}" if first.description else ""
    title = f"the audit's slice {index + 1} ({found.title}{kind})"
    shortcut = Shortcut("slice", title, [side.name for side in found.sides], groups, against)
    sides = np.array([photo.sides[index] for photo in audit.photos], bool)
    sizes = {(one.label, one.group): one.accuracy.photos for one in found.groups}
    is_scarce = any(
        sizes.get((label, side.name), 0) < _SCARCE
        for side, other in zip(found.sides, found.sides[::-1], strict=True)
        for label in other.classes
    )
    trusted = ("strong", "possible") if is_scarce else ("strong",)
    for suspect in audit.suspects if bank else ():
        showing = set(suspect.photos)
        overlap = correlation(np.array([photo.path in showing for photo in audit.photos]), sides)
        if bank and suspect.strength in trusted and abs(overlap) >= _SAME_PHOTOS:
            side, own = int(overlap > 0), _located(survey, bank, suspect.class_id, suspect.concepts)
            donors = [photo for photo in own.photos if groups[photo.row] == side]
            artefact = replace(own, photos=donors, group=side, bare=1 - side)
            return replace(shortcut, artefacts=[artefact] if donors else [])
    return shortcut


def from_concepts(
    survey: Survey, bank: ConceptBank, chosen: Mapping[int, Sequence[int]], source: str
) -> Shortcut:
    """Return a bank's concepts. Those of one class are one artefact, which points to that class."""
    groups, artefacts, names = np.zeros(len(survey.photos), np.intp), [], []
    against = np.zeros((len(survey.labels) + 1, len(chosen) + 1), bool)
    for group, (class_id, concepts) in enumerate(chosen.items(), start=1):
        artefacts.append(replace(_located(survey, bank, class_id, concepts), group=group))
        for photo in artefacts[-1].photos:
            if not groups[photo.row] or class_id not in photo.class_ids:
                groups[photo.row] = group
        against[:, group], against[class_id, [0, group]] = True, (True, False)
        numbers = ", ".join(map(str, concepts))
        names.append(f"concept{'s' * (len(concepts) > 1)} {numbers} of {survey.labels[class_id]}")
    sides = ["with it"] if len(names) == 1 else [f"with {name}" for name in names]
    return Shortcut(source, " and ".join(names), ["without it", *sides], groups, against, artefacts)


def from_column(
    survey: Survey, photos: Sequence[Surveyed], column: str, predicted: Indices
) -> Shortcut:
    """Return a metadata column. `photos` are the surveyed ones, with all their metadata."""
    cells = next(iter(groupings(photos, [column]).values()), ())
    if not 2 <= len(names := sorted({*filter(None, cells)})) <= _MAX_GROUPS:
        raise InvalidOption(
            f"The column {column!r} must divide the photos into 2 to {_MAX_GROUPS} groups, of five "
            f"photos or more on average. For identifiers, use {option('split_by')}."
        )
    numbers = {name: at for at, name in enumerate(names)}
    groups = np.array([numbers[cell] if cell else NO_GROUP for cell in cells])
    against = _against(survey, groups, len(names), predicted)
    return Shortcut("column", f"the column “{column}”", names, groups, against)


def from_saved_concept(survey: Survey, concept: SavedConcept, predicted: Indices) -> Shortcut:
    """Return a saved concept. It can be pasted if it usually covers a small part of a photo."""

    def heatmap(photo: Surveyed) -> Any:
        def run() -> Tensors:
            (found,) = map_saved_concepts(survey.model, [concept], as_input(survey.image(photo)))
            return {"heatmap": torch.tensor(found.heatmap)}

        key = cache_key(survey.model.identity, concept.info.sha256, photo.digest)
        return survey.cache.get(key, run)["heatmap"].numpy()

    peaks = np.array([np.quantile(heatmap(photo), 1 - _HOTTEST) for photo in survey.photos])
    cut = 0.5
    for _ in range(10):  # two-means, which may only raise the cut
        if peaks.min() < cut <= peaks.max():
            cut = max((peaks[peaks < cut].mean() + peaks[peaks >= cut].mean()) / 2, 0.5)
    shown = [survey.photos[row] for row in np.argsort(-peaks, kind="stable") if peaks[row] >= cut]
    is_local = shown and np.median([np.mean(heatmap(p) >= cut) for p in shown]) <= _MAX_LOCAL_AREA
    artefact = Artefact(shown, lambda photo: widened(heatmap(photo) >= cut))
    title = f"the saved concept “{concept.info.name}”"
    shortcut = _by_presence(survey, "saved_concept", title, artefact, predicted)
    return shortcut if is_local else replace(shortcut, artefacts=())


def from_masks(survey: Survey, masks: Dataset, predicted: Indices) -> Shortcut:
    """Return the artefact that a folder of masks marks."""
    files = _masks_by_photo(survey.photos, masks)

    def mask(photo: Surveyed) -> Mask:
        return draw_mask(files[photo].path, (), photo.size, survey.model.spec, may_be_empty=True)

    artefact = Artefact([photo for photo in files if mask(photo).any()], mask, is_exact=True)
    title = f"what the masks in {masks.folder.name} mark"
    return _by_presence(survey, "masks", title, artefact, predicted)


def _by_presence(
    survey: Survey, source: str, title: str, artefact: Artefact, predicted: Indices
) -> Shortcut:
    groups = np.zeros(len(survey.photos), np.intp)
    groups[[photo.row for photo in artefact.photos]] = 1
    if groups.all() or not groups.any():
        which = "Every" if groups.any() else "No"
        raise InvalidOption(f"{which} photo shows {title}; a repair needs photos of both kinds.")
    against = _against(survey, groups, 2, predicted)
    return Shortcut(source, title, ["without it", "with it"], groups, against, [artefact])


def _against(survey: Survey, groups: Indices, count: int, predicted: Indices) -> Flags:
    """A class goes against each group in which the model predicts it less often than overall.

    The labels would not do, since in a balanced set they favour no group.
    """
    used = (groups != NO_GROUP) & [not photo.is_against for photo in survey.photos]
    table = np.zeros((len(survey.labels) + 1, count))
    np.add.at(table, (predicted[used], groups[used]), 1)
    return np.asarray(table * table.sum() < np.outer(table.sum(axis=1), table.sum(axis=0)))


def _located(survey: Survey, bank: ConceptBank, class_id: int, concepts: Sequence[int]) -> Artefact:
    patches = locate(BankMaps(survey, bank), class_id, concepts)
    label = survey.labels[class_id]
    record = Removed(class_id=class_id, label=label, concepts=[*concepts], photos=len(patches))
    return Artefact([*patches], patches.__getitem__, concepts=record)


def _extended(survey: Survey, groups: Indices, used: Flags) -> Indices:
    """Give each photo that the audit did not see the side that its appearance predicts."""
    if (groups != NO_GROUP).all():
        return groups
    parts = survey.appearance, survey.statistics
    spread = np.concatenate([part[:: -(-len(part) // 4000)].std(axis=0) for part in parts]) + 1e-6
    values = large_array((len(groups), len(spread)), np.float32)
    for row in range(len(groups)):
        values[row] = np.concatenate([part[row] for part in parts]) / spread
    sides = groups.clip(min=0)
    head = fit_logistic(values, sides, balancing_weights(sides, used), inverse_penalty=0.1)
    return np.where(groups == NO_GROUP, head.logits(values).argmax(axis=1), groups)


def _masks_by_photo(photos: Sequence[Surveyed], masks: Dataset) -> dict[Surveyed, Entry]:
    """Pair each mask with the photo whose path ends like its own, whatever their suffixes."""

    def parts(entry: Entry) -> tuple[str, ...]:
        return PurePosixPath(entry.relative).with_suffix("").parts

    by_stem, found = defaultdict(list), dict[Surveyed, Entry]()
    for photo in photos:
        by_stem[parts(photo.entry)[-1]].append(photo)
    for mask in masks.entries:
        own = parts(mask)
        stems = own[-1], own[-1].removesuffix("_mask"), PurePosixPath(own[-1]).stem
        named = next(filter(None, map(by_stem.get, stems)), [])
        fitting = [
            photo
            for photo in named
            if all(a == b for a, b in zip(own[-2::-1], parts(photo.entry)[-2::-1], strict=False))
        ]
        if fitting[1:]:
            raise InvalidOption(
                f"The mask {mask.name} fits both {fitting[0].name} and {fitting[1].name}; put the "
                "masks into the same subfolders as their photos."
            )
        if fitting and found.setdefault(fitting[0], mask) is not mask:
            raise InvalidOption(f"{fitting[0].name} has two masks in {masks}; join them.")
    if not found:
        raise InvalidOption(f"No mask in {masks} is named like a photo, such as {photos[0].name}.")
    return found

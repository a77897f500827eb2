"""The labelled photos of a repair: those that it learns from, and those that only judge it."""

from collections import Counter
from dataclasses import replace

from tokencx_core.catalog import ModelSpec
from tokencx_core.datasets import Dataset, Entry, by_class, shuffled
from tokencx_core.schemas.repair import RepairOptions
from tokencx_worker.features.audit.predictions import splits_of


def chosen_photos(
    dataset: Dataset, spec: ModelSpec, options: RepairOptions, masks: Dataset | None
) -> tuple[list[Entry], list[Entry]]:
    """Return the photos to learn from, and the dataset's own held-out photos.

    A repair learns from the train split and from photos of no split. If there are neither, it
    learns from the validation split. It never learns from a test split.
    """
    if masks:  # they may lie among the photos
        files = {entry.location for entry in masks.entries}
        dataset = replace(dataset, entries=[e for e in dataset.entries if e.location not in files])
    by_class(replace(dataset, notes=[]), spec.classes)  # raises if a label is not the model's
    counts, kept = Counter[object](), set()
    labelled = [replace(e, split=split) for e, split in splits_of(dataset, dataset.entries)]
    labelled = [entry for entry in labelled if _has_usable_label(entry, spec)]
    for entry in shuffled(labelled, options.seed):
        counts[entry.split, entry.class_id] += 1
        if counts[entry.split, entry.class_id] <= (options.per_class or len(labelled)):
            kept.add(entry)
    splits = {entry.split for entry in labelled}
    learned = splits & {"train", None} or splits & {"valid"}
    if labelled and not learned:
        raise dataset.refusal(
            f"{dataset} holds only test photos, and a repair never trains on those; give the "
            "training photos. You may give both, and the test photos will then judge the repair."
        )
    training = [entry for entry in labelled if entry in kept and entry.split in learned]
    if len({entry.class_ids for entry in training}) < 2:
        raise dataset.refusal(
            f"{dataset} has labelled photos of fewer than two classes; add photos of the classes "
            "that the model confuses."
        )
    return training, [entry for entry in labelled if entry in kept and entry.split not in learned]


def _has_usable_label(entry: Entry, spec: ModelSpec) -> bool:
    if spec.multi_label:
        return bool(entry.class_ids) or entry.is_negative
    return len(entry.class_ids) == 1

"""`models probe`: a linear head on a frozen network, fitted to labelled photos."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor, nn

from tokencx_bank_store import BankStore
from tokencx_core.catalog import Activation, ModelSpec, find_model, model_folder
from tokencx_core.datasets import ClassPhotos, Entry, by_label, read_dataset
from tokencx_core.errors import InvalidOption, option
from tokencx_core.methods import require_concepts
from tokencx_core.models import check_name, storing, with_activation, write_spec
from tokencx_core.settings import Settings
from tokencx_core.tasks import Floats
from tokencx_core.writes import write_atomically, writing
from tokencx_worker.engine.networks import classifier_names, empty_network, fingerprint
from tokencx_worker.models.loaded import LoadedModel, load_model
from tokencx_worker.models.loading import (
    HEAD_FILE,
    WEIGHTS_FILE,
    assemble,
    network_of,
    read_weights,
    save_weights,
)
from tokencx_worker.passes.cache import input_digest
from tokencx_worker.passes.checks import finite
from tokencx_worker.passes.progress import Notice, OnProgress, Progress, ignore
from tokencx_worker.passes.reading import Input, announce
from tokencx_worker.validation.duplicates import (
    Indices,
    large_array,
    layout_of,
    members,
    near_duplicate_groups,
)
from tokencx_worker.validation.folds import (
    FOLDS,
    assign_folds,
    can_be_held_out,
    check_split_by,
    holdout_groups,
)
from tokencx_worker.validation.linear_heads import (
    Head,
    cross_fitted_logits,
    fit_logistic,
    fit_ridge,
)

KEY_LENGTH = 16
_TRAINING_FILE = "training_photos.json"

# Each photo's class index or value, or for a sigmoid [photos, classes] of true and false.
_Targets = NDArray[Any]


@dataclass(frozen=True)
class ProbedModel:
    spec: ModelSpec
    photos: int
    # Cross-validated, and for a regression the explained variance. It is None where the photos
    # form too few independent groups to hold any out.
    accuracy: float | None
    baseline: float  # of always giving one answer


class _TrainingPhotos(BaseModel):
    """The photos that a probe's head was fitted to, so that an audit can cross-fit them."""

    format_version: Literal[1] = 1
    fingerprint: str  # of the model with that head
    photos: list[str]  # each one's `photo_key`


@dataclass(frozen=True)
class _Embedded:
    entries: list[Entry]
    keys: list[str]
    features: Floats  # [photos, channels]: what the head reads
    layouts: NDArray[np.float16]


def probe_model(
    settings: Settings,
    model: str,
    folder: Path,
    *,
    name: str | None = None,
    per_class: int | None = None,
    seed: int = 0,
    activation: Activation | None = None,
    groups: Path | None = None,
    split_by: str | None = None,
    keep_crop: bool = False,
    on_progress: OnProgress = ignore,
) -> ProbedModel:
    """Fit a linear head to a model's frozen features, store it, and cross-validate it.

    Args:
        settings: They give the home and the device.
        model: A bare backbone, which gets the head, or with `name` any model.
        folder: The labelled photos. Where it has splits, only the training split is used.
        name: Store the result as a new model of this name.
        per_class: The most photos to take from a class. The default is all of them.
        seed: It chooses those photos, and the folds.
        activation: The default is a sigmoid if a photo has several labels, and else a softmax.
        groups: A table with further metadata columns.
        split_by: A metadata column whose groups stay within one fold, as near-duplicates do.
        keep_crop: Keep the backbone's center crop. By default the new head sees the whole photo,
            unless the backbone's banks have exemplars within that crop.
        on_progress: Receives the progress, the notes and the skipped photos.
    """
    source = find_model(settings.home, model)
    _check(settings.home, source, name, per_class)
    dataset = read_dataset(folder, groups=groups)
    check_split_by(dataset, split_by)
    several = any(entry.labels[1:] for entry in dataset.entries)
    activation = activation or ("sigmoid" if several else "softmax")
    classes = by_label(dataset, multi_label=activation == "sigmoid")
    announce(dataset, on_progress)
    _require_photos(classes, {entry for own in classes for entry in own.entries}, activation)
    _targets(classes, classes[0].entries[:1], activation)  # raises before the long part
    weights = _without_head(source, read_weights(settings.home, source))
    bare = _with_labels(source, (), name=name or model, repository=None, layout="timm", head=None)
    if bare.crop and not (keep_crop or BankStore(settings.home).names(bare.name)):
        bare = bare.model_copy(update={"crop": None})
        note = f"note: The new head sees the whole photo, not a crop: see {option('keep_crop')}."
        on_progress(Notice(note))
    loaded = load_model(settings, bare, weights=weights)
    found = _embed(loaded, classes, per_class, seed, on_progress)
    _require_photos(classes, set(found.entries), activation)
    targets = _targets(classes, found.entries, activation)

    labels = ("value",) if activation == "regression" else tuple(own.label for own in classes)
    spec = with_activation(_with_labels(bare, labels), activation)
    head = _head_weights(spec, *map(torch.from_numpy, _fit(found.features, targets, activation)))
    whole = fingerprint(network_of(spec, weights | head))
    spec = spec.model_copy(update={"fingerprint": whole, "bare_fingerprint": loaded.fingerprint})
    record = _TrainingPhotos(fingerprint=whole, photos=found.keys).model_dump_json().encode()
    if name:
        with storing(settings.home, spec) as place:
            save_weights(weights, place / WEIGHTS_FILE)
            save_weights(head, place / HEAD_FILE)
            write_atomically(place / _TRAINING_FILE, record)
    else:
        with writing(place := model_folder(settings.home, model)):
            save_weights(head, place / HEAD_FILE)
            write_atomically(place / _TRAINING_FILE, record)
            write_spec(place, spec)  # last: until here, the model is the bare one

    duplicates = near_duplicate_groups(found.layouts, found.features)
    if copies := members(duplicates):
        first, second = (found.entries[at].name for at in copies[0][:2])
        note = (
            f"note: {sum(map(len, copies))} photos have a near-duplicate, such as {first} and "
            f"{second}. Near-duplicates were kept in one fold."
        )
        on_progress(Notice(note))
    together = holdout_groups(found.entries, duplicates, split_by)
    scores = _cross_validate(found.features, targets, together, activation, seed)
    return ProbedModel(spec, len(targets), *scores)


def photo_key(image: Input) -> str:
    """Return what identifies a photo in `training_photos`: a hash of the model's input."""
    return input_digest(image)[:KEY_LENGTH]


def training_photos(home: Path, spec: ModelSpec) -> frozenset[str] | None:
    """Return the `photo_key` of each photo that `probe_model` fitted this model's head to.

    For a model that was trained elsewhere, this is not known, and the result is None.
    """
    with suppress(OSError, ValueError):
        stored = (model_folder(home, spec.name) / _TRAINING_FILE).read_bytes()
        record = _TrainingPhotos.model_validate_json(stored)
        if record.fingerprint == spec.fingerprint:
            return frozenset(record.photos)
    return None


def _fit(features: Floats, targets: _Targets, activation: Activation) -> Head:
    if activation == "regression":
        return fit_ridge(features, targets, np.arange(len(targets)))
    if activation == "softmax":
        return fit_logistic(features, targets)
    heads = [fit_logistic(features, column.astype(np.intp)) for column in targets.T]
    return Head(*(np.stack([own[1] - own[0] for own in part]) for part in zip(*heads, strict=True)))


def _cross_validate(
    features: Floats, targets: _Targets, groups: Indices, activation: Activation, seed: int
) -> tuple[float | None, float]:
    """Return the score on held-out photos, and that of always giving one answer."""
    if activation == "sigmoid":  # label by label, so that every fold has both answers
        columns = (column.astype(np.intp) for column in targets.T)
        both = [_cross_validate(features, own, groups, "softmax", seed) for own in columns]
        known = [score for score, _ in both if score is not None]
        return float(np.mean(known)) if known else None, float(np.mean([low for _, low in both]))
    found = np.zeros_like(targets)
    if activation == "regression":
        folds = assign_folds(np.zeros(len(targets)), groups, seed)
        if not folds.any():
            return None, 0.0
        for fold in np.unique(folds):
            head = fit_ridge(features, targets, np.flatnonzero(folds != fold))
            found[folds == fold] = head.logits(features)[folds == fold, 0]
        return float(1 - np.mean((found - targets) ** 2) / max(targets.var(), 1e-12)), 0.0
    folds, baseline = assign_folds(targets, groups, seed), np.bincount(targets).max() / len(targets)
    if not can_be_held_out(targets, folds).all():
        return None, float(baseline)
    for rows, logits in cross_fitted_logits(features, targets, folds):
        found[rows] = logits.argmax(axis=1)
    return float(np.mean(found == targets)), float(baseline)


def _check(home: Path, spec: ModelSpec, name: str | None, per_class: int | None) -> None:
    require_concepts(spec)
    if per_class is not None and per_class < FOLDS:
        raise InvalidOption(f"The photos per class are {per_class}; use {FOLDS} or more.")
    if name is not None:
        check_name(home, name)
    elif spec.has_head:
        raise InvalidOption(
            f"{spec.name} has a head, which its banks depend on; "
            f"give {option('name', 'NEW')} to make a copy with a new head."
        )


def _with_labels(spec: ModelSpec, labels: tuple[str, ...], **more: object) -> ModelSpec:
    arguments = spec.architecture_args | {"num_classes": len(labels)}
    arguments.pop("head_layers", None)  # a probe is one layer
    changes = {"labels": labels, "architecture_args": arguments, "published_id": None}
    return spec.model_copy(update=changes | more)


def _without_head(spec: ModelSpec, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    network = assemble(spec, weights)
    head = tuple(f"{name}." for name in classifier_names(network))
    return {key: own for key, own in network.state_dict().items() if not key.startswith(head)}


def _head_weights(spec: ModelSpec, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    """Under timm's names. A classifier may be a 1 x 1 convolution, or follow a batch norm."""
    network = empty_network(spec.architecture, **spec.architecture_args)
    found: dict[str, Tensor] = {}
    for name in classifier_names(network):
        head = network.get_submodule(name).to_empty(device="cpu").requires_grad_(False)
        for layer in head.modules():
            if isinstance(layer, nn.BatchNorm1d):
                layer.reset_parameters()
                layer.running_var = torch.full([layer.num_features], 1 - layer.eps)
            elif isinstance(layer, nn.Linear | nn.Conv2d) and _fits(layer, weight):
                layer.load_state_dict({"weight": weight.view_as(layer.weight), "bias": bias})
            elif list(layer.parameters(recurse=False)):
                raise InvalidOption(
                    f"The classifier of {spec.architecture} is no linear layer with a bias, so a "
                    "probe cannot stand in for it; train its head with timm."
                )
        found |= head.state_dict(prefix=f"{name}.")
    return found


def _fits(layer: nn.Linear | nn.Conv2d, weight: Tensor) -> bool:
    return layer.bias is not None and layer.weight.numel() == weight.numel()


def _require_photos(groups: list[ClassPhotos], photos: Set[Entry], activation: Activation) -> None:
    if activation == "regression" and len(photos) < 2 * FOLDS:
        raise InvalidOption(f"A regression needs {2 * FOLDS} readable photos or more; add some.")
    for group in groups if activation != "regression" else ():
        count = sum(entry in photos for entry in group.entries)
        if count < FOLDS:
            cure = "move that folder away" if group.entries[0].class_folder else "delete its rows"
            raise InvalidOption(
                f"A class needs {FOLDS} readable photos or more, and {group} has {count}; "
                f"add some, or {cure}."
            )
        if activation == "sigmoid" and len(photos) - count < FOLDS:
            raise InvalidOption(
                f"A class needs {FOLDS} photos without it, and {group} has "
                f"{len(photos) - count}; add some, or take that label away."
            )


def _value(group: ClassPhotos) -> float:
    with suppress(ValueError):
        if math.isfinite(value := float(group.label)):
            return value
    raise InvalidOption(f"A regression's labels are numbers, and {group} is none; correct it.")


def _targets(
    classes: list[ClassPhotos], photos: Sequence[Entry], activation: Activation
) -> _Targets:
    own = defaultdict(list)
    for class_id, group in enumerate(classes):
        for entry in group.entries:
            own[entry].append(class_id)
    if activation == "sigmoid":
        has = np.zeros((len(photos), len(classes)), bool)
        for row, entry in zip(has, photos, strict=True):
            row[own[entry]] = True
        return has
    first = np.array([own[entry][0] for entry in photos])
    return first if activation == "softmax" else np.array([*map(_value, classes)])[first]


@torch.no_grad()
def _embed(
    model: LoadedModel,
    classes: list[ClassPhotos],
    per_class: int | None,
    seed: int,
    on_progress: OnProgress,
) -> _Embedded:
    """Run the photos through the backbone. A photo of several classes is run once."""
    total = sum(len(group.entries[:per_class]) for group in classes)
    keys: dict[Entry, str] = {}
    done, block, network = 0, model.spec.block, model.fast_network or model.network
    features, layouts = np.empty((0, 0), np.float32), np.empty((0, 0, 0), np.float16)
    for group in classes:
        for batch in model.batches(group.photos(seed), on_progress, per_class):
            if new := [photo for photo in batch if photo.entry not in keys]:
                inputs = [photo.input for photo in new]
                rows = slice(len(keys), len(keys) + len(new))
                pooled = finite(network.tail(model.tokens(inputs, block), block)[0]).cpu()
                thumbnails = np.stack([*map(layout_of, inputs)])
                if not keys:
                    features = large_array((total, pooled.shape[1]), np.float32)
                    layouts = large_array((total, *thumbnails.shape[1:]), np.float16)
                features[rows], layouts[rows] = pooled.numpy(), thumbnails
                keys |= {photo.entry: photo_key(photo.input) for photo in new}
            on_progress(Progress(group.info.label, done := done + len(batch), total))
    return _Embedded([*keys], [*keys.values()], features[: len(keys)], layouts[: len(keys)])

"""`models probe`: a linear head on a frozen ViT, fitted to labelled photos."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from torch import Tensor

from tokencx_core.catalog import ModelSpec, find_model, model_folder
from tokencx_core.datasets import ClassPhotos, by_label, read_dataset
from tokencx_core.errors import InvalidOption
from tokencx_core.models import check_name, storing, write_spec
from tokencx_core.settings import Settings
from tokencx_core.writes import writing
from tokencx_worker.engine.networks import fingerprint
from tokencx_worker.models.loaded import LoadedModel, load_model
from tokencx_worker.models.loading import (
    HEAD_FILE,
    WEIGHTS_FILE,
    network_of,
    read_weights,
    save_weights,
)
from tokencx_worker.photos.progress import OnProgress, Progress, ignore
from tokencx_worker.photos.reading import Reader, announce

FOLDS = 5  # and so the fewest photos of a class


@dataclass(frozen=True)
class ProbedModel:
    spec: ModelSpec
    photos: int
    accuracy: float  # cross-validated
    baseline: float  # of always answering the largest class


def probe_model(
    settings: Settings,
    model: str,
    folder: Path,
    *,
    name: str | None = None,
    per_class: int = 100,
    seed: int = 0,
    on_progress: OnProgress = ignore,
) -> ProbedModel:
    """Give a bare backbone its head; or, with `name`, make a new model of any ViT and a head."""
    source = find_model(settings.home, model)
    _check(settings.home, source, name, per_class)
    groups = by_label(dataset := read_dataset(folder))
    announce(dataset, on_progress)
    for group in groups:
        _require_photos(group, len(group.entries))
    weights = read_weights(settings.home, source)
    weights = {key: tensor for key, tensor in weights.items() if not key.startswith("head")}
    bare = _with_labels(source, (), name=name or model, repository=None, layout="timm")
    loaded = load_model(settings, bare, weights=weights)
    reader = Reader(settings, bare, loaded.batch)
    features, classes = _features(loaded, reader, groups, per_class, seed, on_progress)

    weight, bias = fit_head(features, classes)
    heads = ("head", "head_dist") if hasattr(loaded.vit.network, "head_dist") else ("head",)
    parts = {"weight": weight, "bias": bias}
    head = {f"{layer}.{kind}": part.clone() for layer in heads for kind, part in parts.items()}
    spec = _with_labels(bare, tuple(group.label for group in groups))
    whole = fingerprint(network_of(spec, weights | head))
    spec = spec.model_copy(update={"fingerprint": whole, "bare_fingerprint": loaded.fingerprint})
    if name:
        with storing(settings.home, spec) as place:
            save_weights(weights, place / WEIGHTS_FILE)
            save_weights(head, place / HEAD_FILE)
    else:
        with writing(place := model_folder(settings.home, model)):
            save_weights(head, place / HEAD_FILE)
            write_spec(place, spec)  # last: until here, the model is the bare one
    baseline = float(classes.bincount().max() / len(classes))
    return ProbedModel(spec, len(classes), _held_out_accuracy(features, classes), baseline)


def fit_head(features: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Logistic regression: [photos, channels] and [photos] -> [classes, channels] and [classes].

    The features are centred and given one common scale, and both are folded into the head.
    """
    mean = features.mean(dim=0)
    scale = (features - mean).std().clamp_min(1e-12)
    fitted = LogisticRegression(max_iter=1000, class_weight="balanced")
    fitted.fit(((features - mean) / scale).double().numpy(), classes.numpy())
    weight, bias = (torch.tensor(part).float() for part in (fitted.coef_, fitted.intercept_))
    if len(weight) == 1:  # two classes get one logit, which each takes half of
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    return weight / scale, bias - weight / scale @ mean


def _held_out_accuracy(features: Tensor, classes: Tensor) -> float:
    right = 0
    for train, test in StratifiedKFold(FOLDS).split(np.zeros(len(classes)), classes.numpy()):
        weight, bias = fit_head(features[train], classes[train])
        right += int(((features[test] @ weight.T + bias).argmax(dim=1) == classes[test]).sum())
    return right / len(classes)


def _check(home: Path, spec: ModelSpec, name: str | None, per_class: int) -> None:
    if not spec.plain_vit:
        raise InvalidOption(f"A probe needs a plain ViT, which {spec.name} is not; choose one.")
    if per_class < FOLDS:
        raise InvalidOption(f"The photos per class are {per_class}; use {FOLDS} or more.")
    if name is not None:
        check_name(home, name)
    elif spec.has_head:
        raise InvalidOption(
            f"{spec.name} has a head, which its banks depend on; "
            "give --name NEW to make a copy with a new head."
        )


def _with_labels(spec: ModelSpec, labels: tuple[str, ...], **more: object) -> ModelSpec:
    arguments = spec.architecture_args | {"num_classes": len(labels)}
    changes = {"labels": labels, "architecture_args": arguments, "published_id": None}
    return spec.model_copy(update=changes | more)


def _require_photos(group: ClassPhotos, count: int) -> None:
    if count < FOLDS:
        cure = "move that folder away" if group.entries[0].class_folder else "delete its rows"
        raise InvalidOption(
            f"A class needs {FOLDS} readable photos or more, and {group} has {count}; "
            f"add some, or {cure}."
        )


@torch.no_grad()
def _features(
    model: LoadedModel,
    reader: Reader,
    groups: list[ClassPhotos],
    per_class: int,
    seed: int,
    on_progress: OnProgress,
) -> tuple[Tensor, Tensor]:
    """What the head will read, and each photo's class."""
    total = sum(min(per_class, len(group.entries)) for group in groups)
    features, classes, last = [], list[int](), model.vit.depth - 1
    for group in groups:
        for _, pixels in reader.batches(group.photos(seed), on_progress, per_class):
            features.append(model.vit.tail(model.tokens(pixels, last), last)[0].cpu())
            classes += [group.info.class_id] * len(pixels)
            on_progress(Progress(group.info.label, len(classes), total))
        _require_photos(group, classes.count(group.info.class_id))
    return torch.cat(features), torch.tensor(classes)

"""`models probe`: a linear head on a frozen network, fitted to labelled photos."""

import math
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, StratifiedKFold
from torch import Tensor, nn

from tokencx_core.catalog import Activation, ModelSpec, find_model, model_folder
from tokencx_core.datasets import ClassPhotos, by_label, read_dataset
from tokencx_core.errors import InvalidOption
from tokencx_core.methods import require_concepts
from tokencx_core.models import check_name, storing, with_activation, write_spec
from tokencx_core.settings import Settings
from tokencx_core.writes import writing
from tokencx_worker.engine.networks import classifier_names, create_network, fingerprint
from tokencx_worker.models.loaded import LoadedModel, load_model
from tokencx_worker.models.loading import (
    HEAD_FILE,
    WEIGHTS_FILE,
    assemble,
    network_of,
    read_weights,
    save_weights,
)
from tokencx_worker.passes.progress import OnProgress, Progress, ignore
from tokencx_worker.passes.reading import Reader, announce

FOLDS = 5  # and so the fewest photos of a class


@dataclass(frozen=True)
class ProbedModel:
    spec: ModelSpec
    photos: int
    accuracy: float  # cross-validated; of a regression, the explained variance
    baseline: float  # of always giving one answer


def probe_model(
    settings: Settings,
    model: str,
    folder: Path,
    *,
    name: str | None = None,
    per_class: int = 100,
    seed: int = 0,
    activation: Activation | None = None,
    on_progress: OnProgress = ignore,
) -> ProbedModel:
    """Give a bare backbone its head; or, with `name`, make a new model of any other and a head."""
    source = find_model(settings.home, model)
    _check(settings.home, source, name, per_class)
    dataset = read_dataset(folder)
    several = any(entry.labels[1:] for entry in dataset.entries)
    activation = activation or ("sigmoid" if several else "softmax")
    groups = by_label(dataset, multi_label=activation == "sigmoid")
    announce(dataset, on_progress)
    _require_photos(groups, {e.path for group in groups for e in group.entries}, activation)
    _targets(groups, [groups[0].entries[0].path], activation)  # raises before the long part
    weights = _without_head(source, read_weights(settings.home, source))
    bare = _with_labels(source, (), name=name or model, repository=None, layout="timm", head=None)
    loaded = load_model(settings, bare, weights=weights)
    reader = Reader(settings, bare, loaded.batch)
    found = _features(loaded, reader, groups, per_class, seed, on_progress)
    _require_photos(groups, found.keys(), activation)
    features, targets = torch.stack([*found.values()]), _targets(groups, [*found], activation)

    labels = ("value",) if activation == "regression" else tuple(group.label for group in groups)
    spec = with_activation(_with_labels(bare, labels), activation)
    head = _head_weights(spec, *fit_head(features, targets, activation))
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
    return ProbedModel(spec, len(targets), *_held_out(features, targets, activation))


def fit_head(
    features: Tensor, targets: Tensor, activation: Activation = "softmax"
) -> tuple[Tensor, Tensor]:
    """Logistic or ridge regression on [photos, channels] -> [classes, channels] and [classes].

    targets: each photo's class or value, or for a sigmoid [photos, classes] of true and false.
    The features are centred and given one common scale, and both are folded into the head.
    """
    mean = features.mean(dim=0)
    scale = (features - mean).std().clamp_min(1e-12)
    scaled = ((features - mean) / scale).double().numpy()
    rows = []
    for column in targets.T if activation == "sigmoid" else [targets]:
        fitted = (
            RidgeCV(np.logspace(-2, 5, 15))
            if activation == "regression"
            else LogisticRegression(max_iter=1000, class_weight="balanced")
        ).fit(scaled, column.numpy())
        rows.append(np.column_stack([np.atleast_2d(fitted.coef_), fitted.intercept_]))
    head = torch.from_numpy(np.concatenate(rows)).float()
    if activation == "softmax" and len(head) == 1:  # each of two classes takes half the one logit
        head = torch.cat([-head, head]) / 2
    weight = head[:, :-1] / scale
    return weight, head[:, -1] - weight @ mean


def _held_out(features: Tensor, targets: Tensor, activation: Activation) -> tuple[float, float]:
    """The cross-validated score, and that of always giving one answer."""
    if activation == "sigmoid":  # label by label, so that every fold has both answers
        scores = [_held_out(features, column.long(), "softmax") for column in targets.T]
        accuracy, baseline = np.mean(scores, axis=0).tolist()
        return accuracy, baseline
    is_value = activation == "regression"
    folds = KFold(FOLDS, shuffle=True, random_state=0) if is_value else StratifiedKFold(FOLDS)
    found = torch.empty_like(targets)
    for train, test in folds.split(features.numpy(), targets.numpy()):
        weight, bias = fit_head(features[train], targets[train], activation)
        outputs = features[test] @ weight.T + bias
        found[test] = outputs[:, 0] if is_value else outputs.argmax(dim=1)
    if is_value:
        return float(r2_score(targets.numpy(), found.numpy())), 0.0
    return float((found == targets).double().mean()), int(targets.bincount().max()) / len(targets)


def _check(home: Path, spec: ModelSpec, name: str | None, per_class: int) -> None:
    require_concepts(spec)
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
    arguments.pop("head_layers", None)  # a probe is one layer
    arguments.pop("head_layers", None)
    changes = {"labels": labels, "architecture_args": arguments, "published_id": None}
    return spec.model_copy(update=changes | more)


def _without_head(spec: ModelSpec, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    network = assemble(spec, weights)
    head = tuple(f"{name}." for name in classifier_names(network))
    return {key: own for key, own in network.state_dict().items() if not key.startswith(head)}


def _head_weights(spec: ModelSpec, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    """Under timm's names. A classifier may be a 1 x 1 convolution, or follow a batch norm."""
    with torch.device("meta"):
        network = create_network(spec.architecture, **spec.architecture_args)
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


def _require_photos(groups: list[ClassPhotos], photos: Set[Path], activation: Activation) -> None:
    if activation == "regression" and len(photos) < 2 * FOLDS:
        raise InvalidOption(f"A regression needs {2 * FOLDS} readable photos or more; add some.")
    for group in groups if activation != "regression" else ():
        count = sum(entry.path in photos for entry in group.entries)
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


def _targets(groups: list[ClassPhotos], photos: list[Path], activation: Activation) -> Tensor:
    members = [{entry.path for entry in group.entries} for group in groups]
    has = torch.tensor([[photo in own for own in members] for photo in photos])
    if activation == "sigmoid":
        return has
    classes = has.long().argmax(dim=1)
    return classes if activation == "softmax" else torch.tensor([*map(_value, groups)])[classes]


@torch.no_grad()
def _features(
    model: LoadedModel,
    reader: Reader,
    groups: list[ClassPhotos],
    per_class: int,
    seed: int,
    on_progress: OnProgress,
) -> dict[Path, Tensor]:
    """What the head will read. A photo of several classes is there once."""
    total = sum(min(per_class, len(group.entries)) for group in groups)
    features: dict[Path, Tensor] = {}
    done, block = 0, model.spec.block
    for group in groups:
        for samples, pixels in reader.batches(group.photos(seed), on_progress, per_class):
            rows = model.network.tail(model.tokens(pixels, block), block)[0].cpu()
            features |= {sample.path: row for sample, row in zip(samples, rows, strict=True)}
            on_progress(Progress(group.info.label, done := done + len(pixels), total))
    return features

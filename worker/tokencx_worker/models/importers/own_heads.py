"""The layers that follow a backbone: one linear layer, a pooler, or a chain with norms."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tokencx_core.errors import option

_MOST_LAYERS = 8
_STATISTICS = {"running_mean", "running_var"}
_TANH = re.compile(r"(^|\.)(pooler|pre_logits)(\.|$)")
_PROJECTION = re.compile(r"(^|\.)visual_projection$")
_EARLY = re.compile("pool|pre_|neck|proj|embed|hidden|dense|feat")


@dataclass(frozen=True)
class HeadLayer:
    name: str  # in the checkpoint
    kind: str  # as `engine.variants.head_of` calls it
    tensors: dict[str, Tensor]
    is_inside: bool  # the backbone's own module

    @property
    def sizes(self) -> tuple[int, int]:
        """Of its input and its output."""
        weight = self.tensors["weight"]
        return weight.shape[1 if self.kind == "linear" else 0], len(weight)

    def __str__(self) -> str:
        if self.kind == "linear":
            return f"{self.name} ({self.sizes[0]} to {self.sizes[1]})"
        return f"{self.name} ({self.kind.replace('_', ' ')})"


def layers_among(
    tensors: Mapping[str, Tensor], inside: set[str]
) -> tuple[list[HeadLayer], list[str]]:
    """The modules that a head could be made of, and the names of the tensors that are left."""
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        module, _, last = name.rpartition(".")
        modules[module][last] = tensor
    layers, left = [], []
    for module, own in modules.items():
        names = [f"{module}.{name}".lstrip(".") for name in own]
        if kind := _kind(own):
            if kind == "linear":  # it may be a convolution of one pixel
                own["weight"] = own["weight"].flatten(1)
            own.setdefault("bias", torch.zeros(len(own["weight"])))
            layers.append(HeadLayer(module, kind, own, names[0] in inside))
        else:
            left += names
    return layers, left


def _kind(own: Mapping[str, Tensor]) -> str | None:
    if "weight" not in own or own.keys() - {"weight", "bias", *_STATISTICS}:
        return None
    weight, statistics = own["weight"], own.keys() & _STATISTICS
    if any(tensor.shape != weight.shape[:1] for name, tensor in own.items() if name != "weight"):
        return None
    if weight.ndim == 1:
        return {0: "layer_norm", 2: "batch_norm"}.get(len(statistics))
    return "linear" if weight.shape[2:] in ((), (1, 1)) and weight.ndim and not statistics else None


def chain(layers: Sequence[HeadLayer], features: int) -> list[HeadLayer] | None:
    """All the layers, in the likeliest order in which each takes what the one before gives."""

    def likely_place(layer: HeadLayer) -> tuple[object, ...]:
        *parents, own = layer.name.split(".")
        numbers = [int(number) for number in re.findall(r"\d+", own)]
        is_early = _EARLY.search(own) or _EARLY.search(parents[-1] if parents else "")
        within = not numbers, numbers, layer.kind != "linear", own
        return not layer.is_inside, not is_early, parents, *within

    def orders(left: list[HeadLayer], width: int) -> Iterator[list[HeadLayer]]:
        for at, layer in enumerate(left):
            if layer.sizes[0] == width:
                if rest := left[:at] + left[at + 1 :]:
                    yield from ([layer, *after] for after in orders(rest, layer.sizes[1]))
                elif layer.kind == "linear":
                    yield [layer]

    if len(layers) > _MOST_LAYERS:
        return None
    return next(orders(sorted(layers, key=likely_place), features), None)


def with_activations(
    layers: Sequence[HeadLayer], chosen: str | None, pooler: str
) -> tuple[list[HeadLayer | str], list[str]]:
    """An activation has no tensor, so where and which it is must be assumed. Gives notes too."""
    hidden = [each.name for each in layers[:-1] if each.kind == "linear"]
    hidden = [name for name in hidden if not _PROJECTION.search(name)]
    after = {name: pooler if _TANH.search(name) else chosen or "relu" for name in hidden}
    if chosen and len(hidden) == 1:
        after[hidden[0]] = chosen
    steps: list[HeadLayer | str] = [layers[0]]
    due = after.get(layers[0].name)
    for before, layer in pairwise(layers):
        # A norm comes before the activation, unless a `Sequential` leaves a place free for that.
        if due and (layer.kind == "linear" or _gap(before, layer)):
            steps += [due] if due != "none" and _gap(before, layer) != 0 else []
            due = None
        steps.append(layer)
        due = after.get(layer.name, due)
    note = f"The head is read as {', '.join(map(str, steps))}."
    if hidden and not chosen:
        note += (
            f" No file gives its activation, so that is assumed: see {option('head_activation')}."
        )
    if _TANH.search(first := layers[0].name):
        note += f" If your model does not run {first}, give {option('ignore', first)}."
    return steps, [note]


def _gap(first: HeadLayer, second: HeadLayer) -> int | None:
    """How many modules without tensors lie between two of one `Sequential`; else None."""
    (parent, _, before), (other, _, after) = (each.name.rpartition(".") for each in (first, second))
    if parent == other and before.isdecimal() and after.isdecimal():
        return int(after) - int(before) - 1
    return None


def described(steps: Sequence[HeadLayer | str]) -> tuple[list[list[Any]], dict[str, Tensor]]:
    """`head_layers` for `create_network`, and the tensors of that `Sequential`."""
    layers: list[list[Any]] = []
    tensors: dict[str, Tensor] = {}
    for at, step in enumerate(steps):
        if isinstance(step, str):
            layers.append([step])
        else:
            layers.append([step.kind, *step.sizes[: 2 if step.kind == "linear" else 1]])
            tensors |= {f"{at}.{name}": tensor for name, tensor in step.tensors.items()}
    return layers, tensors

"""Finds the logits in whatever a user's module returns."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

ACTIVATIONS = "softmax", "log_softmax", "sigmoid"  # torch's functions that may end a `forward`
_ACTIVATION_NODES = dict(zip(("Softmax", "LogSoftmax", "Sigmoid"), ACTIVATIONS, strict=True))
_LAYER_NODE = re.compile("Addmm|Mm|Bmm|Convolution|Linear|AccumulateGrad")


class NoLogits(ValueError):
    """Its message ends a sentence that starts with the module's name."""


class BadTarget(ValueError):
    """Its message ends a sentence that starts with "The target function"."""


class Activated(NamedTuple):
    """One call of a softmax or a sigmoid."""

    name: str
    input: Tensor
    output: Tensor


@dataclass(frozen=True)
class Ending:
    """The activations that come after a module's last layer.

    Attributes:
        calls: The name of each, and the shape of its input for one image.
        kind: The activation whose values the module returns, or None if it returns logits.
    """

    calls: frozenset[tuple[str, torch.Size]] = frozenset()
    kind: str | None = None

    def undo(self, values: Tensor, activated: Sequence[Activated]) -> Tensor:
        """Return the logits whose softmax or sigmoid are the module's own probabilities."""
        if self.kind is None:
            return values
        for _, logits, output in activated:
            if (output.data_ptr(), output.numel()) == (values.data_ptr(), values.numel()):
                return logits.reshape(values.shape)
        if self.kind == "log_softmax":
            return values
        # An average of several heads' probabilities has no logits of its own.
        return values.clamp_min(1e-30).log() if self.kind == "softmax" else values.logit(1e-7)


def find_ending(values: Tensor, activated: Sequence[Activated]) -> Ending:
    """Walk back from the outputs, [images, classes], to the nearest layers with weights."""
    found: dict[Node, str] = {}
    unseen, seen, has_bare_path = [values.grad_fn], set(), False
    while unseen:
        if (node := unseen.pop()) is None or node in seen:
            continue
        seen.add(node)
        if kind := _ACTIVATION_NODES.get(node.name().partition("Backward")[0]):
            found[node] = kind
        elif _LAYER_NODE.search(node.name()):
            has_bare_path = True
        else:
            unseen += [earlier for earlier, _ in node.next_functions]
    calls = frozenset((c.name, c.input.shape[1:]) for c in activated if c.output.grad_fn in found)
    if has_bare_path or len(kinds := set(found.values())) != 1:
        return Ending(calls)
    (kind,), held = kinds, values.detach().float()
    held = held.exp() if kind == "log_softmax" else held
    adds_up = kind == "sigmoid" or bool((held.sum(dim=1) - 1).abs().max() < 0.02)
    return Ending(calls, kind if adds_up and held.min() >= 0 and held.max() <= 1 else None)


def logits_in(output: Any, images: int, classes: int | None) -> Tensor:
    """Return the logits, [images, classes]. Where several outputs could be them, raise.

    With `classes` of 0 the module is a backbone, and its pooled features are returned.
    """
    for name in ("logits", "last_hidden_state")[: 2 if classes == 0 else 1]:
        named = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
        if isinstance(named, Tensor):
            output = named
            break
    parts = _parts(output)
    tensors = {n: t for n, t in parts.items() if isinstance(t, Tensor) and t.is_floating_point()}
    if classes == 0 and tensors:
        features = next(iter(tensors.values()))
        if features.ndim == 3:  # tokens, of which the first sums up the image
            return features[:, 0]
        return features.flatten(2).mean(dim=2) if features.ndim > 3 else features
    rows = [t.reshape(images, -1) for t in tensors.values() if _is_row(t, images)]
    if len(rows) > 1 and classes:
        rows = [each for each in rows if each.shape[1] == classes] or rows
    if len(rows) == 1:
        return rows[0]
    listed = ", ".join(f"{name}{_described(part)}" for name, part in [*parts.items()][:6])
    cause = "several of which could be its logits" if rows else "and no logit for each class"
    whole = "" if isinstance(output, Tensor) else f"a {type(output).__name__} with "
    raise NoLogits(f"returns {whole}{listed}, {cause}")


def target_values(target: Callable[[Any], Any], output: Any, images: int) -> Tensor:
    """Apply a target function to each image's output, and return [images, 1].

    As in pytorch-grad-cam, a tensor or a list is taken to hold one item for each image. Anything
    else is passed whole, so the module must have been given one image.
    """
    has_rows = isinstance(output, Tensor | list) and _length(output) == images
    values = []
    for own in output if has_rows else [output]:
        try:
            value = target(own)
        except Exception as error:  # it is the user's own code
            raise BadTarget(
                f"fails on {_described(own)} ({type(error).__name__}: {str(error)[:200]})"
            ) from error
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise BadTarget(f"returns {_described(value)}, and must return a tensor of one value")
        values.append(value.reshape(1))
    return torch.stack(values)


def _length(output: Tensor | list[Any]) -> int:
    return 0 if isinstance(output, Tensor) and not output.ndim else len(output)


def _parts(output: Any) -> dict[str, Any]:
    if isinstance(output, Mapping):
        return {f"{name!r}: ": part for name, part in output.items()}
    if isinstance(output, tuple | list):
        return {f"[{at}]: ": part for at, part in enumerate(output)}
    return {"": output}


def _is_row(tensor: Tensor, images: int) -> bool:
    """Whether it has at most one axis for each image. `squeeze()` drops a batch axis of one."""
    has_batch_axis = tensor.shape[:1] == (images,)
    sizes = tensor.shape[1:] if has_batch_axis else tensor.shape
    return (has_batch_axis or images == 1) and sum(size > 1 for size in sizes) <= 1


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of the shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"

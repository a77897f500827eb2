"""From the graph that `torch.export` makes of a module to a `RecordedNetwork`'s blocks and head."""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from io import StringIO
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_arg

from tokencx_worker.engine.networks.recorded import CONSTANTS

_BATCH = 3  # export takes a size of 1 for a constant, and checks run on 2
_SAME_VALUES = "view", "reshape", "flatten", "squeeze", "unsqueeze", "select", "slice", "alias"
_COPIES = "clone", "contiguous", "to", "dropout"
_ACTIVATIONS = "sigmoid", "sigmoid_", "softmax", "log_softmax"
# The engine's maps may lie in memory in another order, and need their gradient.
_STAND_INS = {
    "view.default": "reshape.default",
    "_unsafe_view.default": "reshape.default",
    "view_as.default": "reshape_as.default",
    "detach.default": "alias.default",
}


class CannotRecord(ValueError):
    """Its message ends a sentence that starts with the module's name."""


@dataclass(frozen=True)
class Recording:
    blocks: list[dict[str, Any]]
    weights: dict[str, Tensor]  # of the blocks, by their names in the network
    head: dict[str, Tensor]


@dataclass(frozen=True)
class _Fixed:
    """What no image changes, such as a table of relative positions. It is computed once."""

    value: Any
    is_learnt: bool


@torch.no_grad()
def recording_of(module: nn.Module, size: tuple[int, int]) -> Recording:
    """Of a module from images to [images, outputs], without a last sigmoid or softmax."""
    example, free = torch.empty(_BATCH, 3, *size), {0: torch.export.Dim.DYNAMIC}
    with redirect_stderr(StringIO()):  # where it fails, export prints the whole graph
        try:
            program = torch.export.export(module, (example,), dynamic_shapes=(free,), strict=False)
        except torch._dynamo.exc.UserError:  # `len(images)` makes the batch size a constant
            program = torch.export.export(module, (example.clone(),), strict=False)
    fixed, steps = _sorted_out(program)
    last = _before_activation(program.graph.output_node().all_input_nodes[0])
    last, head = _without_head(last, fixed)
    steps = steps[: steps.index(last) + 1]
    blocks, weights = [], dict[str, Tensor]()
    for at, (start, end) in enumerate(pairwise(_block_ends(steps, fixed))):
        block, own = _block(steps[start : end + 1], fixed)
        blocks.append(block)
        weights |= {f"blocks.{at}.{name}": tensor for name, tensor in own.items()}
    return Recording(blocks, weights, head)


def _sorted_out(program: Any) -> tuple[dict[Node, _Fixed], list[Node]]:
    """What is fixed; and the image, followed by each call that depends on it."""
    inputs = {spec.arg.name: spec for spec in program.graph_signature.input_specs if spec.target}
    stored = {**program.constants, **program.state_dict}
    fixed: dict[Node, _Fixed] = {}
    steps = []
    for node in program.graph.nodes:
        if spec := inputs.get(node.name):
            fixed[node] = _Fixed(stored[spec.target], spec.kind.name == "PARAMETER")
        elif node.op == "get_attr":
            raise CannotRecord("branches, or changes the precision or the mode of its own layers")
        elif node.op == "output" or not isinstance(node.meta.get("val"), Tensor | list | tuple):
            continue  # a size, or a check of one
        elif node.op == "call_function" and all(each in fixed for each in node.all_input_nodes):
            arguments, keywords = map_arg((node.args, node.kwargs), lambda each: fixed[each].value)
            is_learnt = any(fixed[each].is_learnt for each in node.all_input_nodes)
            fixed[node] = _Fixed(node.target(*arguments, **keywords), is_learnt)
        else:
            steps.append(node)
    return fixed, steps


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", ""))


def _shape(node: Node) -> tuple[int, ...]:
    return tuple(map(_count, getattr(node.meta["val"], "shape", ())))


def _count(size: Any) -> int:
    return int(size if isinstance(size, int) else size.node.hint)


def _before_activation(node: Node) -> Node:
    """The earliest [images, outputs] after which the graph only reshapes, or activates once."""
    found, passed = node, {*_SAME_VALUES, *_COPIES, *_ACTIVATIONS}
    while (kind := _name(node).partition(".")[0]) in passed:
        passed -= {*_ACTIVATIONS} if kind in _ACTIVATIONS else set()
        node = node.all_input_nodes[0]
        if math.prod(_shape(node)) != math.prod(_shape(found)):
            break
        if kind in _ACTIVATIONS or (len(_shape(node)), _shape(node)[0]) == (2, _BATCH):
            found = node
    return found


def _without_head(last: Node, fixed: dict[Node, _Fixed]) -> tuple[Node, dict[str, Tensor]]:
    """The node that the head reads, and its weights. It is added where the graph ends otherwise."""
    if _name(last) == "linear.default":
        features, *own = last.all_input_nodes
        if len(_shape(features)) == 2 and features not in fixed and {*own} <= fixed.keys():
            weight, *bias = (fixed[each].value for each in own)
            return features, {"weight": weight, "bias": [*bias, torch.zeros(len(weight))][0]}
    outputs = math.prod(_shape(last)[1:])
    return last, {"weight": torch.eye(outputs), "bias": torch.zeros(outputs)}


def _block_ends(steps: Sequence[Node], fixed: dict[Node, _Fixed]) -> list[int]:
    """The steps whose result is all that later ones read. A norm stays with the layer before it."""
    place = {node: at for at, node in enumerate(steps)}
    ends, matrices, needed_until = {}, 0, 0
    for at, node in enumerate(steps):
        matrices += any(
            each in fixed and fixed[each].is_learnt and len(_shape(each)) > 1
            for each in node.all_input_nodes
        )
        is_whole = needed_until <= at and _shape(node)[:1] == (_BATCH,)
        if matrices and is_whole and not _is_view(node) and "pad" not in _name(node):
            ends[matrices, _shape(node)] = at
        needed_until = max([needed_until, *(place.get(user, 0) for user in node.users)])
    return sorted({0, *ends.values(), len(steps) - 1})


def _is_view(node: Node) -> bool:
    """Whether its result may share memory with a tensor that another call reads."""
    if node.op != "call_function" or _name(node).startswith("dropout"):
        return node.op == "call_function"
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    target: Any = node.target
    return bool(target._schema.returns[0].alias_info) and not _pure_twin(node)


def _pure_twin(node: Node) -> str | None:
    """For a call that works in place on what nothing else reads, the same that does not."""
    packet, _, overload = _name(node).partition(".")
    twin = getattr(torch.ops.aten, packet[:-1], None) if packet.endswith("_") else None
    if hasattr(twin, overload) and packet != "copy_":
        written = node.all_input_nodes[0]
        readers = [user for user in written.users if not _name(user).startswith("sym_")]
        if readers == [node] and not _is_view(written):
            return f"{packet[:-1]}.{overload}"
    return None


def _block(
    steps: Sequence[Node], fixed: dict[Node, _Fixed]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The arguments of a `Block` that starts from the first step's result, and its tensors."""
    place = {node: at for at, node in enumerate(steps)}
    tensors: dict[str, Tensor] = {}
    block: dict[str, Any] = {"parameters": {}, "buffers": {}}

    def written(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [written(each) for each in argument]
        if not isinstance(argument, Node):
            return _plain(argument)
        if argument in place:
            return {"value": place[argument]}
        if argument not in fixed:
            return _plain(argument.meta["val"])
        name, tensor = f"t_{argument.name}", fixed[argument].value
        if fixed[argument].is_learnt and tensor.is_floating_point():
            block["parameters"][name], tensors[name] = [*tensor.shape], tensor
        else:
            block["buffers"][name] = [[*tensor.shape], _plain(tensor.dtype)["torch"]]
            tensors[name] = tensor.nan_to_num(math.nan)  # a mask may hold minus infinity
        return {"tensor": name}

    block["calls"] = [
        [name, written(arguments), {key: written(value) for key, value in keywords.items()}]
        for name, arguments, keywords in _calls(steps[1:], fixed)
    ]
    return block, tensors


def _calls(steps: Sequence[Node], fixed: dict[Node, _Fixed]) -> Iterator[tuple[str, Any, Any]]:
    for node in steps:
        name, arguments = _pure_twin(node) or _STAND_INS.get(_name(node), _name(node)), node.args
        if node.target is not operator.getitem and getattr(node.target, "namespace", "") != "aten":
            raise CannotRecord(f"calls {node.target}, which is not one of torch's own operators")
        if name.partition(".")[0].endswith("_") and arguments[0] in fixed:
            raise CannotRecord("writes into a tensor of its own as it runs")
        if name == "squeeze.default":  # which would squeeze a batch of one away too
            name, arguments = "reshape.default", (arguments[0], [*node.meta["val"].shape])
        elif name == "reshape.default" and _has_fixed_batch(node):
            arguments = arguments[0], [-1, *_shape(node)[1:]]
        elif name.startswith(("layer_norm.", "group_norm.")):
            arguments = arguments[:5]  # the last only says whether cuDNN may run it
        yield name, arguments, node.kwargs


def _has_fixed_batch(node: Node) -> bool:
    """Whether its first axis is the example's batch size, as a constant."""
    first = node.meta["val"].shape[:1]
    return all(isinstance(size, int) for size in first) and first == (_BATCH,)


def _plain(value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        return {"batch": _count(value) // _BATCH}
    if isinstance(value, torch.device):
        return {"torch": "device"}
    if isinstance(value, CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if not isinstance(value, int | float | str | None):
        raise CannotRecord(f"passes a {type(value).__name__} from one layer to the next")
    return value

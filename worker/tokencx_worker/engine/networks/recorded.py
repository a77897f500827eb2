"""A network of any architecture, as the calls of torch that its forward pass was seen to make.

The calls are JSON, so `model.json` holds them, and a server needs none of the author's code. A
call is [name, arguments, keywords]. An argument is a JSON value, or a dict of one of these keys:

    value   the block's input, which is 0, or the result of its call of that number, from 1
    tensor  one of the block's own, by name
    batch   that many times the number of images
    float   one that JSON lacks, as "-inf"
    torch   a type or a layout, as "float32"; or "device", which is the input's
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

CONSTANTS = torch.dtype | torch.memory_format | torch.layout


def function_named(name: str) -> Callable[..., Any]:
    """One of ATen's operators, as "add.Tensor", or "getitem". None of them touches a file."""
    if name == "getitem":
        return operator.getitem
    packet, overload = name.split(".")
    function: Any = getattr(getattr(torch.ops.aten, packet), overload)
    if any(argument.name == "filename" for argument in function._schema.arguments):
        raise RuntimeError(f"{name} is no layer of a network")
    return function  # type: ignore[no-any-return]


def _constant(name: str) -> Any:
    if not isinstance(constant := vars(torch).get(name), CONSTANTS):
        raise RuntimeError(f"{name} is no type or layout of torch")
    return constant


class Block(nn.Module):
    """From one tensor to the next that holds all the network knows of the images."""

    def __init__(
        self,
        calls: Sequence[Sequence[Any]],
        parameters: Mapping[str, Sequence[int]],
        buffers: Mapping[str, Sequence[Any]],
    ) -> None:
        """A parameter is given by its shape, and a buffer by its shape and its type."""
        super().__init__()
        self._calls = [(function_named(name), given, named) for name, given, named in calls]
        for name, shape in parameters.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))
        for name, (shape, kind) in buffers.items():
            self.register_buffer(name, torch.empty(shape, dtype=_constant(kind)))

    def forward(self, entering: Tensor) -> Tensor:
        values = [entering]

        def given(argument: Any) -> Any:
            match argument:
                case list():
                    return [given(each) for each in argument]
                case {"value": at}:
                    return values[at]
                case {"tensor": name}:
                    return getattr(self, name)
                case {"batch": times}:
                    return times * len(entering)
                case {"float": text}:
                    return float(text)
                case {"torch": name}:
                    return entering.device if name == "device" else _constant(name)
            return argument

        for function, arguments, keywords in self._calls:
            values.append(function(*given(arguments), **{k: given(v) for k, v in keywords.items()}))
        return values[-1]


class RecordedNetwork(nn.Module):
    """Its head is a linear layer, which is found and replaced as that of a timm network is."""

    def __init__(
        self, architecture: str, blocks: list[dict[str, Any]], features: int, num_classes: int
    ) -> None:
        super().__init__()
        self.num_features, self.num_classes = features, num_classes
        self.blocks = nn.Sequential(*(Block(**block) for block in blocks))
        self.head = nn.Linear(features, num_classes) if num_classes else nn.Identity()

    def get_classifier(self) -> nn.Module:
        return self.head

    def forward(self, images: Tensor) -> Tensor:
        features = self.blocks(images.clone())  # a call may work in place
        logits: Tensor = self.head(features.reshape(len(images), -1))
        return logits

"""Why A and not B: explaining the difference of two logits in place of one logit."""

import torch
from torch import Tensor

Target = int | tuple[int, int]  # a class; or A and B, for the logit of A less that of B

# In a tensor of classes to compare with, these stand for none, and for the likeliest other class.
NO_CLASS, RUNNER_UP = -1, -2


def value_of(values: Tensor, target: Target) -> Tensor:
    """[..., classes] -> [...]."""
    if isinstance(target, tuple):
        return values[..., target[0]] - values[..., target[1]]
    return values[..., target]


def gradient_of(logits: Tensor, target: Target) -> Tensor:
    """That of `value_of`, from which a backward pass starts: [images, classes]."""
    gradient = torch.zeros_like(logits)
    classes = target if isinstance(target, tuple) else (target,)
    for class_id, sign in zip(classes, (1, -1), strict=False):
        gradient[:, class_id] += sign
    return gradient


def likeliest(logits: Tensor, count: int) -> Tensor:
    """The `count` classes with the highest logits, or all if there are fewer: [..., count].

    Of equal logits the lowest class comes first, on every device and for every `count`. `topk`
    promises no order among ties, so two rankings of the same logits could disagree.
    """
    return logits.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def rivals(logits: Tensor, targets: Tensor, versus: Tensor) -> Tensor:
    """logits: [images, classes]; targets: [images, targets]; versus: [images] -> as `targets`.

    A class is never compared with itself: the likeliest other class stands in. Nothing here waits
    for the device.
    """
    top = likeliest(logits, 2)
    runner_up = torch.where(targets == top[:, :1], top[:, -1:], top[:, :1])
    asked = versus[:, None]
    return torch.where((asked == RUNNER_UP) | (asked == targets), runner_up, asked)


def check_versus(versus: Tensor, classes: int) -> None:
    """On the host, as `evidence.check_targets`."""
    if versus.numel() and not RUNNER_UP <= versus.min() <= versus.max() < classes:
        raise ValueError(f"The classes to compare with must lie from 0 to {classes - 1}.")

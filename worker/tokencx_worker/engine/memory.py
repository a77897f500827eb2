"""How many images go into one pass. Running out of memory costs a retry, not a request."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def pass_size(device: torch.device, *, whole_graph: bool = False) -> int:
    """The most images in one pass. On a CPU a larger pass takes more memory and is no faster.

    With `whole_graph`, the pass keeps every layer's activations for a gradient.
    """
    if device.type == "cuda":
        return 16 if whole_graph else 128
    return 2 if whole_graph else 4


def halving(run: Callable[[slice], T], stop: int, start: int = 0) -> list[T]:
    """Run items `start` to `stop` at once, or in halves until they fit. One item must fit."""
    try:
        return [run(slice(start, stop))]
    except torch.OutOfMemoryError:
        if stop - start == 1:
            raise
    # Outside the handler, whose traceback holds the failed attempt's tensors.
    torch.cuda.empty_cache()
    middle = (start + stop) // 2
    return halving(run, middle, start) + halving(run, stop, middle)

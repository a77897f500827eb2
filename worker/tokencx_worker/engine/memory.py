"""Running out of device memory costs a retry, not a request."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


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

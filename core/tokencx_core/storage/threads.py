"""Runs calls that wait for the network side by side."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

CONCURRENT_READS = 16


def concurrently(
    call: Callable[[T], R], items: Iterable[T], ahead: int = CONCURRENT_READS
) -> Iterator[R]:
    """Yield `call(item)` in the items' order, with at most `ahead` calls started beyond that."""
    items, pool = iter(items), ThreadPoolExecutor(CONCURRENT_READS, "bucket")
    try:
        started = deque(pool.submit(call, item) for item in islice(items, ahead))
        while started:
            result = started.popleft().result()
            started.extend(pool.submit(call, item) for item in islice(items, 1))
            yield result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)

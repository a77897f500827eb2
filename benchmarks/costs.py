"""The CPU time and the peak memory of a call, a command or a server's work. It needs Linux."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import NamedTuple

import psutil
import torch

from tokencx.cli import main as command


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def cost_in_fork(call: Callable[[], object]) -> Cost:
    """Run a call in a fork, so that what is imported already costs nothing and no cache stays."""
    if not (child := os.fork()):
        errors = os.fdopen(os.dup(2), "w")
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        try:
            call()
        except BaseException:
            traceback.print_exc(file=errors)
            errors.flush()
            os._exit(1)
        os._exit(0)
    _, status, usage = os.wait4(child, 0)
    if status:
        raise SystemExit("The measured call failed.")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def cost_of_command(words: Sequence[object]) -> Cost:
    def run() -> None:
        if command([*map(str, words)]):
            raise RuntimeError(f"tokencx {' '.join(map(str, words))} failed.")

    return cost_in_fork(run)


def cost_on_server(pid: int, call: Callable[[], object]) -> Cost:
    """Return what a server and its child processes spend while `call` runs."""
    server = psutil.Process(pid)

    def total(read: Callable[[psutil.Process], float]) -> float:
        found = 0.0
        for process in (server, *server.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                found += read(process)
        return found

    def seconds() -> float:
        return total(lambda process: sum(process.cpu_times()[:4]))  # with its ended children's

    before, peak = seconds(), 0.0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(call)
        while not peak or not running.done():
            peak = max(peak, total(lambda process: process.memory_info().rss))
            wait([running], timeout=0.2)
    running.result()
    return Cost(seconds() - before, peak / 2**20)


@torch.no_grad()
def forward_seconds(network: torch.nn.Module, images: torch.Tensor) -> list[float]:
    """Return the CPU seconds for each image of some forward passes, after one of warm-up."""
    times = []
    for _ in range(6):
        started = time.process_time()
        network(images)
        times.append((time.process_time() - started) / len(images))
    return times[1:]

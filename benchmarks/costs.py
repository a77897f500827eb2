"""The CPU time and the peak memory of a call, a command or a server's work. It needs Linux."""

import os
import statistics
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

IN_PASSES = (
    "The CPU time of the whole call on one thread, with loading the model and without importing "
    "torch, is divided by the photos and by the model's float32 forward pass for one photo, which "
    "is timed before and after. Memory is the peak resident size."
)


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


def in_passes(network: torch.nn.Module, run: Callable[[], Cost], photos: int) -> dict[str, float]:
    """Return the cost of a run over some photos, also in the network's forward passes."""
    before, cost = _forward_seconds(network), run()
    forward = statistics.median(before + _forward_seconds(network))
    return {
        "photos": photos,
        "cpu_seconds": round(cost.seconds, 2),
        "passes_per_photo": round(cost.seconds / photos / forward, 2),
        "peak_megabytes": round(cost.megabytes),
    }


@torch.no_grad()
def _forward_seconds(network: torch.nn.Module) -> list[float]:
    image, times = torch.randn(1, 3, 224, 224), []
    for _ in range(6):
        started = time.process_time()
        network(image)
        times.append(time.process_time() - started)
    return times[1:]  # the first is a warm-up

"""Interleaved timing, so that a change in the machine's speed falls on all contenders alike."""

import ctypes
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

Call = Callable[[], object]


def race(
    contenders: Mapping[str, Call], rounds: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, list[float]]:
    """Milliseconds of each round, after one round of warm-up. The order turns round each time."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            start = clock()
            contenders[name]()
            times[name].append(1e3 * (clock() - start))
    return {name: values[1:] for name, values in times.items()}


def resident_mb(field: str = "VmRSS", pid: int | str = "self") -> float:
    """`VmRSS` is the memory now, and `VmHWM` its peak. Linux only."""
    match = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 / 1e6 if match else float("nan")


def peak_mb(call: Call) -> float:
    """How far one call raises the process's resident memory. Needs Linux and glibc."""
    if sys.platform != "linux":
        return float("nan")
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_mb()
    call()
    return resident_mb("VmHWM") - before


def report(
    title: str,
    contenders: Mapping[str, Call],
    rounds: int,
    memory: Callable[[Call], float] = peak_mb,
) -> dict[str, list[float]]:
    """Race, and print a table. Each ratio is against the first contender in the same round."""
    times = race(contenders, rounds)
    first = next(iter(times.values()))
    print(f"\n{title}, {rounds} rounds: median (quartiles)")
    for name, values in times.items():
        ratios = [value / base for value, base in zip(values, first, strict=True)]
        print(
            f"  {name:32}{_spread(values, '.4g') + ' ms':34}{_spread(ratios, '.3f') + ' times':36}"
            f"peak +{memory(contenders[name]):.0f} MB",
            flush=True,
        )
    return times


def _spread(values: list[float], style: str) -> str:
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:{style}} ({low:{style}} to {high:{style}})"

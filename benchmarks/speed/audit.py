"""CPU time and peak memory of `models probe` and of a first `audit` on ResNet-18, at two sizes.

It needs Linux. Each command starts in an empty home, on one thread, in a forked process.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.costs import IN_PASSES, cost_of_command, in_passes
from benchmarks.storing import store
from tokencx_core.catalog import find_model
from tokencx_worker.models.loading import load_network
from tokencx_worker.validation.duplicates import near_duplicate_groups

SETS = {"280_photos": "biased/styles/train", "1300_photos": "train"}


def search_microseconds(photos: int) -> int:
    """Return the CPU time of the search for near-duplicates, for each of some random photos."""
    rng = np.random.default_rng(0)
    layouts = rng.standard_normal((photos, 32, 32), np.float32).astype(np.float16)
    features, started = rng.standard_normal((photos, 512), np.float32), time.process_time()
    near_duplicate_groups(layouts, features)
    return round(1e6 * (time.process_time() - started) / photos)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*SETS, "search"], default=[*SETS, "search"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    figures: dict[str, object] = {
        "method": f"{IN_PASSES} An audit includes its bank and its names."
    }
    for size in set(options.only) & SETS.keys():
        with tempfile.TemporaryDirectory() as scratch:
            home, folder = Path(scratch), options.data / SETS[size]
            network = load_network(home, find_model(home, "resnet18"))
            for name, words in {
                "probe": ["models", "probe", "resnet18", folder, "--name", "probed"],
                "audit": ["audit", folder, "--model", "probed", "--out", home / "out"],
            }.items():
                run = partial(cost_of_command, [*words, "--home", home, "--device", "cpu"])
                figures[f"{name}_{size}"] = in_passes(network, run, int(size.partition("_")[0]))
    if "search" in options.only:
        costs = {photos: search_microseconds(photos) for photos in (1500, 15000)}
        figures["near_duplicates_microseconds_per_photo"] = costs
    print(figures)
    store("audit_speed", figures)


if __name__ == "__main__":
    main()

"""The CPU time of `tokencx explain` for one photo, beyond importing torch and timm."""

import argparse
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed.naming import cpu_seconds
from benchmarks.storing import store

METHOD = (
    "A new process on one thread explains one photo with the default model, whose weights are "
    "already downloaded. It takes turns with a process that only imports torch and timm, and the "
    "figure is the median difference of three rounds."
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    photo = min(parser.parse_args().data.glob("val/*/*"))
    with TemporaryDirectory() as home:
        differences = [
            cpu_seconds("-m", "tokencx", "explain", photo, "--home", home)
            - cpu_seconds("-c", "import torch, timm")
            for _ in range(3)
        ]
    print(seconds := round(statistics.median(differences), 1))
    store("start", {"method": METHOD, "beyond_imports_seconds": seconds})


if __name__ == "__main__":
    main()

"""The CPU time of `tokencx banks name` for a bank of 8 concepts, on one thread.

The bank has two classes of `DATA/train` at rank 4, from 60 photos each. The command runs in a new
process, from a home in which nothing is cached, so the time includes importing torch and
transformers. SigLIP's files are already downloaded.
"""

import argparse
import os
import resource
import subprocess
import sys
from pathlib import Path
from shutil import copytree
from tempfile import TemporaryDirectory

from benchmarks.storing import store

CLASSES = ("n02102040", "n03028079")


def cpu_seconds(*arguments: object) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return round(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    with TemporaryDirectory() as folder:
        home, photos = Path(folder, "home"), Path(folder, "photos")
        for synset in CLASSES:
            copytree(data / "train" / synset, photos / synset)
        banks = "-m", "tokencx", "banks"
        where = "--model", "vit_b16_orig", "--home", home
        sizes = "--per-class", 60, "--precision", "fast"
        cpu_seconds(*banks, "build", photos, "--name", "two", *sizes, *where)
        results = {
            "method": " ".join(str(__doc__).split()),
            "seconds": cpu_seconds(*banks, "name", "two", *where),
            "second_run_seconds": cpu_seconds(*banks, "name", "two", *where),
            "import_seconds": cpu_seconds(
                "-c", "import timm; from transformers import SiglipModel"
            ),
        }
    print(results)
    store("naming", results)


if __name__ == "__main__":
    main()

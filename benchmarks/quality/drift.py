"""Whether `tokencx audit --against` finds real drift without labels, and leaves chance alone.

It keeps its models and passes in WORK, and adds its rows to `benchmarks/results/drift.json`.

  shifted  From the training split of a set of `biased/` to its test split.
  halves   Between 20 pairs of random halves of one split, where any drift is a false positive.
"""

import argparse
import json
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

from benchmarks.quality.audits import Bench
from benchmarks.storing import store
from tokencx_core.catalog import find_model
from tokencx_core.datasets import Dataset, Entry, read_dataset
from tokencx_core.schemas.audit import AuditOptions
from tokencx_core.settings import Settings
from tokencx_worker.features.audit.run import run
from tokencx_worker.features.audit.stored import home_resources
from tokencx_worker.models.loaded import load_model
from tokencx_worker.passes.cache import PassCache

METHOD = (
    "Each row is a whole audit with its defaults and no suggested names, of a linear probe on "
    "ResNet-18 that was fitted to the set's training split. The labels of the second set are "
    "removed. The 20 pairs of halves are drawn in turn from both splits of the three sets, each "
    "with its own seed."
)
SETS, TRIALS = ("styles", "xrays", "skin"), 20


def audit(bench: Bench, name: str, splits: Sequence[str], seed: int = 0) -> dict[str, Any]:
    """Return the drift between two splits, or between two random halves of one."""
    folder, settings = bench.data / "biased" / name, Settings(home=bench.home)
    spec = find_model(bench.home, bench.probe(name, folder / "train"))
    first, *others = (read_dataset(folder / split, spec.classes) for split in splits)
    second = others[0] if others else first
    if not others:
        drawn = set(random.Random(seed).sample(first.entries, len(first.entries) // 2))
        first, second = (
            replace(first, entries=[own for own in first.entries if (own in drawn) == side])
            for side in (True, False)
        )
    result = run(
        load_model(settings, spec, may_be_fast=True),
        first,
        AuditOptions(suggest_names=False),
        against=Dataset.in_memory([Entry(own.source, own.relative) for own in second.entries]),
        resources=home_resources(settings, spec, PassCache.in_home(settings), None),
    )
    against = result.audit.against
    assert against and against.drift and against.accuracy is None
    shifts = [f"{one.summary} (p = {one.p_value:.1g})" for one in against.drift.shifts]
    changes = [one.summary for one in against.changes]
    return {"status": against.drift.status, "tests": against.drift.tests, "found": shifts + changes}


def shifted(bench: Bench) -> None:
    for name in filter(bench.wants, SETS):
        print(name, row := audit(bench, name, ("train", "test")), flush=True)
        store("drift", {"method": METHOD, f"train to unlabelled test: {name}": row})


def halves(bench: Bench) -> None:
    """A second run goes on from the trials that WORK holds."""
    rows = []
    for seed, (name, split) in enumerate(islice(cycle(product(SETS, ("test", "train"))), TRIALS)):
        file = bench.work / f"halves-{seed}.json"
        if not file.exists() and bench.wants(name):
            file.write_text(json.dumps(row := audit(bench, name, [split], seed)))
            print(name, split, seed, row, flush=True)
        if file.exists():
            rows.append(json.loads(file.read_bytes()))
    figures = {
        "trials": len(rows),
        "false_positives": sum(row["status"] == "drift" for row in rows),
        "inconclusive": sum(row["status"] == "inconclusive" for row in rows),
    }
    store("drift", {"method": METHOD, "random halves": figures})


def main() -> None:
    parts = {part.__name__: part for part in (shifted, halves)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", default=[], help="the sets to run")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(options.data.resolve(), options.work.resolve(), "resnet18", options.only)
    parts[options.part](bench)


if __name__ == "__main__":
    main()

"""python -m tests.slow.deployment [TRIAL...]: prints each trial's figures; fails on a miss."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from tests.slow.deployment import costs, failures, images, jobs, kubernetes

TRIALS = {
    "kill": failures.kill_workers,
    "restart": failures.restart_redis,
    "poison": failures.poison,
    "build": failures.kill_build,
    "disk": failures.full_disk,
    "switch": failures.switch_banks,
    "crowd": costs.crowd,
    "latency": costs.latency,
    "throughput": costs.throughput,
    "rest": costs.rest,
    "overhead": jobs.overhead,
    "spread": jobs.spread,
    "beside": jobs.beside,
    "frozen": jobs.frozen,
    "evict": jobs.evict,
    "results": jobs.results_fill_the_disk,
    "scale": jobs.scale,
    "list": jobs.listing,
}
# `make check-images` and `make check-kubernetes` install what these need.
ON_REQUEST = {"images": images.built_and_run, "kubernetes": kubernetes.accepted}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("trials", nargs="*", help=", ".join(TRIALS | ON_REQUEST))
names = parser.parse_args().trials or list(TRIALS)
if unknown := set(names) - set(TRIALS | ON_REQUEST):
    parser.error(f"there is no trial {min(unknown)!r}")
os.environ.setdefault("OMP_NUM_THREADS", "1")
missed = False
for name in names:
    with tempfile.TemporaryDirectory(prefix=f"tokencx-{name}-") as folder:
        met, figures = (TRIALS | ON_REQUEST)[name](Path(folder))
    missed |= met is False
    verdict = {True: "met", False: "MISSED", None: "not run"}[met]
    print(f"{name}: {verdict} {json.dumps(figures)}", flush=True)
sys.exit(missed)

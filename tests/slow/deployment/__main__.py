"""python -m tests.slow.deployment [TRIAL...]: prints each trial's figures; fails on a miss.

The folder of a trial that fails is kept, with the logs of its processes.
"""

import argparse
import inspect
import json
import os
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks.storing import store
from tests.api import support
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
parser.add_argument("--store", action="store_true", help="write benchmarks/results/service.json")
arguments = parser.parse_args()
names = arguments.trials or list(TRIALS)
if unknown := set(names) - set(TRIALS | ON_REQUEST):
    parser.error(f"there is no trial {min(unknown)!r}")
os.environ.setdefault("OMP_NUM_THREADS", "1")
support.PATIENCE_SECONDS = 600  # the trials' jobs are long, and a slow machine is no fault
missed = False
for name in names:
    trial, folder = (TRIALS | ON_REQUEST)[name], tempfile.mkdtemp(prefix=f"tokencx-{name}-")
    try:
        met, figures = trial(Path(folder))
    except Exception:
        traceback.print_exc()
        met, figures = False, {}
    missed |= met is False
    verdict = {True: "met", False: f"MISSED (see {folder})", None: "not run"}[met]
    print(f"{name}: {verdict} {json.dumps(figures)}", flush=True)
    if met is not False:
        shutil.rmtree(folder)
    if arguments.store and met is not None and figures:
        method = " ".join((inspect.getdoc(trial) or "").split())
        load = round(os.getloadavg()[0] / (os.cpu_count() or 1), 1)
        store("service", {name: {"method": method, "met": met, "load_per_core": load} | figures})
sys.exit(missed)

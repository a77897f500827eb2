"""`tokencx`, with faults that a trial can order through files in `TOKENCX_HOME`.

A photo of one grey kills its worker. While `hold-<pid>` exists, a batch of at least the size in
that file waits, and says so in `held-<pid>`. Each batch's request ids are added to `computed`,
and its CPU time, with that of these faults, to `engine-seconds`. If `waits` exists at the start,
the model runs once, and then only waits that many seconds for each photo.
"""

import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

POISON_GREY = 13
_PRELOADED = ["tokencx.cli", "tokencx.server", "tokencx_worker.serving.redis_worker"]


def only_waiting(run, seconds):
    first = []

    def waiting(self, tasks):
        first[:] = first or run(self, tasks[:1])
        time.sleep(seconds * len(tasks))
        return first * len(tasks)

    return waiting


def with_faults(run):
    home, pid = Path(os.environ["TOKENCX_HOME"]), os.getpid()
    if (home / "waits").exists():
        run = only_waiting(run, float((home / "waits").read_text()))

    def faulty(self, tasks):
        start = time.thread_time()
        ids = json.dumps([task.request_id for task in tasks])
        with (home / "computed").open("a") as log:
            log.write(ids + "\n")
        with suppress(FileNotFoundError):
            while len(tasks) >= int((home / f"hold-{pid}").read_text() or 10**6):
                if not (home / f"held-{pid}").exists():
                    (home / f"holding-{pid}").write_text(ids)
                    (home / f"holding-{pid}").rename(home / f"held-{pid}")
                time.sleep(0.005)
        if any((task.pixels == POISON_GREY).all() for task in tasks):
            os.kill(pid, signal.SIGKILL)
        results = run(self, tasks)
        with (home / "engine-seconds").open("a") as log:
            log.write(f"{time.thread_time() - start}\n")
        return results

    return faulty


def _run(arguments, variables, log):
    from tokencx.cli import main
    from tokencx_worker.explainer.batches import BatchExplainer

    os.environ.clear()
    os.environ.update(variables)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    BatchExplainer.run = with_faults(BatchExplainer.run)
    sys.exit(main(arguments))


class Launched:
    """A real process, forked from one that has imported torch, which saves seconds a start."""

    def __init__(self, arguments, variables, log):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._process = context.Process(target=_run, args=(arguments, variables, log))
        self._process.start()
        self.pid, self._polling = self._process.pid, threading.Lock()

    def poll(self):
        with self._polling:
            return self._process.exitcode

    def wait(self, timeout=120):
        give_up = time.monotonic() + timeout
        while self.poll() is None and time.monotonic() < give_up:
            time.sleep(0.01)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

"""`tokencx`, with faults that a trial can order through files in `TOKENCX_HOME`.

A photo of one grey kills its worker. While `hold-<pid>` exists, a batch of at least the size in
that file waits, and says so in `held-<pid>`. Each batch's request ids are added to `computed`.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

POISON_GREY = 13


def with_faults(run):
    home, pid = Path(os.environ["TOKENCX_HOME"]), os.getpid()

    def faulty(self, tasks):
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
        return run(self, tasks)

    return faulty


if __name__ == "__main__":
    from tokencx.cli import main
    from tokencx_worker.explainer import Explainer

    Explainer.run = with_faults(Explainer.run)
    sys.exit(main())

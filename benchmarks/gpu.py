"""The GPU checks and benchmark: `python benchmarks/gpu.py [CHECK...]`.

It needs only torch, timm, triton and safetensors: no install, no network and no weights. Where
the service's packages are installed, it also runs the worker's loop, contributions, outlines, an
audit and a repair. Each check has a process of its own, so it starts cold, and one that fails,
hangs or ruins the device stops no other.

With `--rehearse` it runs on a pretended card, with a small model and Triton's interpreter. That
shows that the script works, and measures nothing.
"""

import argparse
import multiprocessing
import os
import sys
import time
import traceback
from contextlib import nullcontext
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / folder) for folder in ("", "api", "worker", "bank_store", "core")]
if "--rehearse" in sys.argv:
    # Both are read at import. A forked child hangs in a pool of threads that it did not start.
    os.environ |= {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}

import torch  # noqa: E402

from benchmarks.gpu_checks import CHECKS, REAL, REHEARSAL, Skipped  # noqa: E402
from tokencx_worker.engine.cuda import check_card, set_up_cuda  # noqa: E402

SECONDS_IN_ALL, SECONDS_A_CHECK = 570, 120


def run_check(name: str, rehearse: bool, result: Connection) -> None:
    card = nullcontext()
    if rehearse:
        from tests.pretend_cuda import pretend_cuda

        card = pretend_cuda()
    try:
        with card:
            check_card(0)
            set_up_cuda(tf32=False)
            figures = CHECKS[name](REHEARSAL if rehearse else REAL)
        result.send(("ok", figures))
    except Skipped as reason:
        result.send(("skipped", str(reason)))
    except Exception as error:
        traceback.print_exc()
        result.send(("FAILED", " ".join(f"{type(error).__name__}: {error}".split())[:200]))


def run_apart(name: str, rehearse: bool, seconds: float) -> tuple[str, str]:
    """This process never touches CUDA, so that it may fork."""
    if seconds <= 0:
        return "FAILED", "no time was left"
    context = multiprocessing.get_context("fork")
    result, sender = context.Pipe(duplex=False)
    child = context.Process(target=run_check, args=(name, rehearse, sender))
    child.start()
    sender.close()
    try:
        return result.recv() if result.poll(seconds) else ("FAILED", f"over {seconds:.0f} s")
    except EOFError:
        return "FAILED", "its process died"
    finally:
        child.kill()
        child.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"of {', '.join(CHECKS)}; all by default")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.checks) - set(CHECKS):
        parser.error(f"there is no check named {unknown.pop()}")
    sys.stdout.reconfigure(line_buffering=True)
    end, rows = time.monotonic() + SECONDS_IN_ALL, []
    for name in options.checks or CHECKS:
        print(f"\n== {name}")
        started = time.monotonic()
        state, figures = run_apart(name, options.rehearse, min(SECONDS_A_CHECK, end - started))
        rows.append((name, state, time.monotonic() - started, figures))
    print(
        f"\n{'A rehearsal, which measures nothing. ' * options.rehearse}torch {torch.__version__}"
    )
    print(f"{'check':15}{'result':9}{'time':>7}  figures")
    for name, state, seconds, figures in rows:
        print(f"{name:15}{state:9}{seconds:5.0f} s  {figures}")
    sys.exit(any(state == "FAILED" for _, state, _, _ in rows))


if __name__ == "__main__":
    main()

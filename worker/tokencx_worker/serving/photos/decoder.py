"""A process that reads and writes chunks beside the engine, with which it shares no interpreter.

It ends when its input closes, as on its worker's death. Only that worker is at the pipes' other
end, so they carry pickles.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import psutil

from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import NotReady, TokencxError
from tokencx_core.jobs.chunks import Chunk, ChunkDied, Written
from tokencx_core.jobs.store import JobRecord
from tokencx_core.logs import request_id, start_logging
from tokencx_core.settings import Settings
from tokencx_core.tasks import Outcome, Task
from tokencx_worker.serving.photos.files import CannotFinish, ChunkFiles, failure_of

log = logging.getLogger(__name__)


class Decoder:
    """The parent's handle on a decoder. `ChunkFiles` describes the arguments and the two steps.

    One thread works with it, and another may watch and kill it. A step raises `ChunkDied` if the
    process ends meanwhile.
    """

    def __init__(self, settings: Settings, memory_bytes: int, lock: Path) -> None:
        plain = settings.model_copy(update={"api_keys": (), "redis_url": None})
        self._setup = plain, memory_bytes, lock
        self._child: subprocess.Popen[bytes] | None = None
        self._asked_at: float | None = None
        self._last_work = 0.0, 0.0  # when the process last used the CPU, and its total until then
        self.has_started = False
        self.has_chunk = False  # whether it has begun to read one, and not only to start

    def start(self) -> None:
        """Start the process, unless it runs and answers. One that froze while idle is replaced."""
        self.has_chunk = False
        if self._child:
            with suppress(ChunkDied):
                self._ask(None)
                return
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=pipe,
            stdout=pipe,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # which keeps Ctrl-C from it
        )
        try:
            self._ask(self._setup)
        except ChunkDied:
            raise NotReady("A worker cannot start its decoder; see its log.") from None
        self.has_started = True

    def read(
        self, chunk: Chunk, record: JobRecord, spec: ModelSpec, make_task: partial[Task]
    ) -> list[Task]:
        self.start()
        self.has_chunk = True
        tasks: list[Task] = self._ask((chunk, record, spec, make_task))
        return tasks

    def write(self, results: Sequence[Outcome | TokencxError]) -> Written:
        written: Written = self._ask(list(results))
        return written

    def busy_seconds(self) -> float:
        """Return how long the current step has taken, or 0 between two steps."""
        asked_at = self._asked_at
        return 0 if asked_at is None else time.monotonic() - asked_at

    def stalled_seconds(self) -> float:
        """Return how long the current step has used no CPU. Call it several times a second.

        That tells a frozen process or a read that hangs from a photo that is slow to decode.
        """
        if not ((child := self._child) and (busy := self.busy_seconds())):
            return 0
        with suppress(psutil.Error):
            if (used := sum(psutil.Process(child.pid).cpu_times()[:2])) != self._last_work[1]:
                self._last_work = time.monotonic(), used
        return min(busy, time.monotonic() - self._last_work[0])

    def kill(self, reason: str) -> None:
        if child := self._child:
            log.error("Killing a decoder, since %s.", reason)
            child.kill()

    def stop(self) -> None:
        if child := self._child:
            self._child = None
            with suppress(OSError), child:
                child.kill()

    def _ask(self, message: object) -> Any:
        assert self._child and self._child.stdin and self._child.stdout
        self._asked_at = time.monotonic()
        try:
            _send(message, self._child.stdin)
            answer = _receive(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.stop()
            raise ChunkDied from None
        finally:
            self._asked_at = None
        if isinstance(answer, Exception):
            raise answer
        return answer


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, protocol=5)  # which writes arrays with no copy
    pipe.flush()


def _receive(pipe: IO[bytes]) -> Any:
    return pickle.load(pipe)  # noqa: S301


def _serve() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a supervisor may signal the whole group
    asked, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not land in the pipe
    settings, memory_bytes, lock = _receive(asked)
    start_logging(settings.log_format)
    answer: object = None
    while True:
        _send(answer, answers)
        message = _receive(asked)
        try:
            if message is None:
                answer = None
            elif isinstance(message, tuple):
                chunk, record, spec, make_task = message
                request_id.set(chunk.job)
                files = ChunkFiles(settings, memory_bytes, lock, chunk, record)
                answer = files.read(spec, make_task)
            else:
                answer = files.write(message)
                del files
        except (TokencxError, CannotFinish) as error:
            answer = error
        except Exception as error:
            answer = failure_of(error)


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        _serve()
    os._exit(0)  # what is left in the pipe's buffer has no reader

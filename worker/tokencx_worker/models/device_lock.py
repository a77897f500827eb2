"""Who may use the device: one thread at a time, and a job's only while no other waits."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SLICE_SECONDS = 1.0  # after which a job's slow photo lets another job in


class DeviceLock:
    """A lock that its holder may take again. Threads get it in order, but those of jobs last."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: list[tuple[bool, int]] = []  # whether it works for a job, and the thread
        self._holder: tuple[bool, int] | None = None
        self._depth = 0
        self._taken_at = self._offered_at = 0.0

    def __enter__(self) -> None:
        self._acquire(for_job=False)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._depth -= 1
            if not self._depth:
                self._holder = None
                self._changed.notify_all()

    @contextmanager
    def for_job(self) -> Iterator[None]:
        self._acquire(for_job=True)
        try:
            yield
        finally:
            self.__exit__()

    def locked(self) -> bool:
        return self._holder is not None

    def give_way(self) -> None:
        """Between two passes. A job lets those go first who wait; any other holder goes on."""
        if self._holder != (True, threading.get_ident()):
            return
        with self._changed:
            self._offered_at = time.monotonic()
            is_overdue = self._offered_at - self._taken_at > _SLICE_SECONDS
            if self._line and (is_overdue or not self._line[0][0]):
                depth, self._holder = self._depth, None
                self._changed.notify_all()
                self._wait_in_line(for_job=True, is_next=not is_overdue)
                self._depth = depth

    def job_silence(self) -> float:
        """Seconds for which a job has been in one pass."""
        holder = self._holder
        return time.monotonic() - self._offered_at if holder and holder[0] else 0

    def _acquire(self, *, for_job: bool) -> None:
        with self._changed:
            if self._holder is None or self._holder[1] != threading.get_ident():
                self._wait_in_line(for_job=for_job)
                self._depth = 0
            self._depth += 1

    def _wait_in_line(self, *, for_job: bool, is_next: bool = False) -> None:
        """With `is_next`, a job keeps its place before other jobs, and the rest of its slice."""
        own, used = (for_job, threading.get_ident()), time.monotonic() - self._taken_at
        self._line.insert(0 if is_next else len(self._line), own)
        self._line.sort(key=lambda waiter: waiter[0])
        try:
            self._changed.wait_for(lambda: self._holder is None and self._line[0] == own)
        finally:
            self._line.remove(own)
        self._offered_at = time.monotonic()
        self._holder, self._taken_at = own, self._offered_at - used * is_next

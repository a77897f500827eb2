"""A job's photos in chunks: which are still to do, and how their results are stored.

The disk alone knows what is done. A queue only spreads the work, so it may lose a chunk, which is
then offered again, or hand one out twice, of which the first to finish counts.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from tokencx_core.errors import TooLarge
from tokencx_core.jobs.store import Job, JobRecord
from tokencx_core.schemas.jobs import Failure
from tokencx_core.writes import sync


@dataclass(frozen=True)
class Chunk:
    job: str
    model: str
    start: int
    stop: int
    deaths: int = field(default=0, compare=False)  # of processes that were working on it

    def split(self, size: int) -> tuple["Chunk", "Chunk | None"]:
        """Return the first `size` photos, and the rest if there is one."""
        at = min(self.start + size, self.stop)
        return replace(self, stop=at), replace(self, start=at) if at < self.stop else None


class ChunkDied(Exception):
    """The decoder or the GPU died during a chunk. The queue counts a death, and retries it."""


@dataclass(frozen=True)
class Written:
    """A chunk's result lines, in a file that no reader sees yet."""

    file: Path
    failed: int
    size: int


class ChunkQueue(Protocol):
    """A job enters as one chunk. A worker cuts off its front, and the rest goes to the back.

    So jobs take turns, and one job spreads over as many workers as there are.
    """

    def known(self, model: str) -> list[Chunk]:
        """Return the chunks that are queued or running."""

    def add(self, chunk: Chunk) -> None:
        """Enqueue the chunk, unless it is known already."""

    def run_next(
        self, models: Sequence[str], sizes: Mapping[str, int], work: Callable[[Chunk], None]
    ) -> bool:
        """Call `work` on the next chunk of these models. Return False if there is none.

        The chunk has up to `sizes[job]` photos. A job whose size is 0 is passed over, and one that
        has no size gives one photo. If `work` raises `ChunkDied`, or if this process dies, the
        chunk is retried one photo at a time.
        """

    def renew(self) -> None:
        """Show other processes that the running chunks are alive. Call it four times a second."""

    def withdraw(self, job: str, model: str) -> None:
        """Remove all of a job's chunks that have not started."""

    def close(self) -> None:
        """Leave the queue in good order, once no chunk is running."""


def to_do(
    record: JobRecord, start: int = 0, but: Iterable[tuple[int, int]] = ()
) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each run of photos that have no result and are not in `but`."""
    at, total = max(record.done, start), record.total or 0
    for begin, end in sorted([*(span[:2] for span in record.ahead), *but, (total, total)]):
        if at < begin:
            yield at, begin
        at = max(at, end)


def is_to_do(record: JobRecord, chunk: Chunk) -> bool:
    start, stop = next(to_do(record, chunk.start), (None, 0))
    return record.ended_at is None and start == chunk.start and stop >= chunk.stop


def offer(queue: ChunkQueue, job: Job, model: str, known: Sequence[Chunk]) -> None:
    """Enqueue whatever is neither done nor `known`, unless the job has to wait."""
    record = job.read()  # after `known`, so that a chunk that has left the queue shows as done
    if record.ended_at is None and record.not_before <= time.time():
        spans = [(chunk.start, chunk.stop) for chunk in known if chunk.job == job.id]
        for start, stop in to_do(record, but=spans):
            queue.add(Chunk(job.id, model, start, stop))


def store(job: Job, chunk: Chunk, written: Written, most_bytes: int) -> None:
    """Count a chunk's results, unless the job has ended or has some of them already."""
    is_placed = False

    def counted(record: JobRecord) -> dict[str, Any] | None:
        nonlocal is_placed
        if not is_to_do(record, chunk):
            return None
        if record.result_bytes + record.chunk_bytes + written.size > most_bytes:
            error = TooLarge(
                f"The job's results would pass {most_bytes:,} bytes; split it, ask for smaller "
                "maps, or raise TOKENCX_MAX_RESULT_BYTES. Those so far are kept."
            )
            return {"state": "failed", "error": Failure.of(error), "ended_at": time.time()}
        if not is_placed:
            written.file.replace(job.chunk_file(chunk.start, chunk.stop))
            sync(job.chunks)
            is_placed = True
        return _with_chunk(record, chunk, written)

    try:
        job.update(counted)
    finally:
        written.file.unlink(missing_ok=True)


def _with_chunk(record: JobRecord, chunk: Chunk, written: Written) -> dict[str, Any]:
    spans = [(0, record.done, record.failed)]
    for start, stop, failed in sorted([*record.ahead, (chunk.start, chunk.stop, written.failed)]):
        if start == spans[-1][1]:
            spans[-1] = spans[-1][0], stop, spans[-1][2] + failed
        else:
            spans.append((start, stop, failed))
    (_, done, failed), *ahead = spans
    fields = {"format_version": 2, "done": done, "failed": failed, "ahead": ahead}
    fields |= {"chunk_bytes": record.chunk_bytes + written.size}
    if done == record.total:
        return fields | {"state": "finished", "error": None, "ended_at": time.time()}
    if done > record.done and record.not_before <= time.time():
        return fields | {"state": "running", "error": None, "starts": min(record.starts, 1)}
    return fields

"""A job's results on disk, under writers that repeat, overlap, race and freeze."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokencx_core import writes
from tokencx_core.errors import UnknownJob
from tokencx_core.jobs.chunks import Chunk, Written, store, to_do
from tokencx_core.jobs.photos import paths_of
from tokencx_core.jobs.store import Job, JobRecord, Jobs


def new_job(home, total, kind="explain"):
    job = Jobs(home).new()
    fields = {"model": "m", "bank": None, "options": {}, "folder": None, "created_at": 0}
    job.submit(JobRecord(kind=kind, total=total, **fields))
    return job


def finish(job, start, stop, most_bytes=10**9):
    """Every third photo fails."""
    file = job.chunks / f".{start}-{stop}.partial"
    size = file.write_text("".join(f"{index}\n" for index in range(start, stop)))
    failed = sum(index % 3 == 0 for index in range(start, stop))
    store(job, Chunk(job.id, "m", start, stop), Written(file, failed, size), most_bytes)


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(1, 8), st.booleans()), max_size=8))
def test_chunks_in_any_order_give_each_line_once_and_in_order(tmp_path_factory, tries):
    job = new_job(tmp_path_factory.mktemp("home"), 20)
    for start, size, is_killed in tries:
        stop, before = min(start + size, 20), job.read()
        finish(job, start, stop)
        if is_killed and job.read().ended_at is None:  # before it could count its file
            (job.folder / "job.json").write_text(before.model_dump_json())
        record = job.read()
        assert [*map(int, job.results(record))] == [*range(record.done)]
    for start, stop in [*to_do(job.read())]:
        finish(job, start, stop)
    record = job.read()
    assert (record.state, record.done, record.failed) == ("finished", 20, 7)
    for offset in (0, 7, 20):
        assert [*map(int, job.results(record, offset))] == [*range(offset, 20)]
    assert not [*job.chunks.glob(".*"), *Jobs(job.folder.parents[1]).unfinished()]


def test_racing_writers_lose_no_chunk_even_with_no_patience(tmp_path, monkeypatch):
    monkeypatch.setattr(writes, "_PATIENCE_SECONDS", 0)
    job = new_job(tmp_path, 40)
    with ThreadPoolExecutor(4) as pool:
        [*pool.map(lambda at: finish(job, at, at + 1), range(40))]
    assert (job.read().state, job.read().failed) == ("finished", 14)


@pytest.mark.parametrize("meanwhile", ["chunk", "cancel", "purge"])
def test_a_writer_that_froze_stops_no_one_and_undoes_nothing(tmp_path, monkeypatch, meanwhile):
    monkeypatch.setattr(writes, "_PATIENCE_SECONDS", 0.01)
    job, frozen, thawed = new_job(tmp_path, 9), threading.Event(), threading.Event()

    def slowly(_):
        frozen.set()
        thawed.wait(60)
        return {"starts": 3}

    with ThreadPoolExecutor() as pool:
        late = pool.submit(job.update, slowly)
        frozen.wait(60)
        acts = {"chunk": lambda: finish(job, 0, 5), "cancel": lambda: job.cancel(0)}
        acts.get(meanwhile, job.remove)()
        thawed.set()
    if meanwhile == "purge":
        assert late.exception() and not job.folder.exists()
    else:
        expected = {"chunk": ("running", 5, 3), "cancel": ("cancelled", 0, 0)}[meanwhile]
        assert (job.read().state, job.read().done, job.read().starts) == expected


def test_results_stop_at_their_limit_and_those_so_far_are_kept(tmp_path):
    job = new_job(tmp_path, 9)
    finish(job, 0, 3, most_bytes=10)
    finish(job, 3, 6, most_bytes=10)
    record = job.read()
    assert (record.state, record.error.code) == ("failed", "too_large")
    assert [*job.results(record)] == [b"0\n", b"1\n", b"2\n"]


def test_a_held_job_is_cancelled_without_its_holder_who_cannot_undo_that(tmp_path):
    job = new_job(tmp_path, 9, "build")
    with job.held() as record:
        job.cancel(0)
        job.save(record.model_copy(update={"state": "running"}))
    assert job.read().state == "cancelled"
    job.remove()
    with pytest.raises(UnknownJob), job.held():
        pass
    assert not job.folder.exists()


def test_any_stretch_of_the_paths_is_found(tmp_path):
    job, paths = new_job(tmp_path, 600), [f"é\n{number**2}.jpg" for number in range(600)]
    job.write_paths(iter(paths))
    for start, stop in ((0, 3), (255, 258), (512, 600), (590, 610), (900, 901)):
        assert paths_of(job, start, stop) == paths[start:stop]


def test_a_page_of_jobs_costs_the_same_however_many_are_older(tmp_path, monkeypatch):
    first, jobs = new_job(tmp_path, 1), Jobs(tmp_path)
    for number in range(100):
        (copy := first.folder.with_name(f"{number:032x}")).mkdir()
        shutil.copy(first.folder / "job.json", copy)
    os.utime(first.folder.parent, (time.time() - 9,) * 2)
    assert not [*jobs.newest_first(kinds=["build"])]
    reads, read = [], Job.read
    with monkeypatch.context() as patch:
        patch.setattr(Job, "read", lambda job: reads.append(job.id) or read(job))
        patch.delattr(os, "listdir")
        assert not [*jobs.newest_first(kinds=["build"])]
        page = [job.id for job, _ in islice(jobs.newest_first(before=f"{50:032x}"), 2)]
    assert page == reads == [f"{49:032x}", f"{48:032x}"]
    newer = new_job(tmp_path, 1, "build")
    assert [job.id for job, _ in jobs.newest_first(kinds=["build"])] == [newer.id]

"""One contract for both queues of chunks, and what RQ's must recover from."""

import time

import pytest
from rq import Queue, Worker
from rq.serializers import JSONSerializer
from rq.suspension import resume, suspend

from tests.api.support import wait_until
from tests.core.test_chunks import finish, new_job
from tokencx_core.broker import job_queue
from tokencx_core.jobs.chunks import Chunk, ChunkDied, offer
from tokencx_core.settings import Settings
from tokencx_worker.serving.local_chunks import LocalChunks
from tokencx_worker.serving.rq_chunks import RqChunks


@pytest.fixture
def on_rq(redis_server, tmp_path):
    """Makes one worker process's view of the queue."""
    settings = Settings(home=tmp_path, redis_url=redis_server.url, worker_lease=1)
    return lambda: RqChunks(settings)


@pytest.fixture
def rq(redis_server):
    return Queue(job_queue.chunk_queue_name("m"), redis_server.client, serializer=JSONSerializer)


@pytest.fixture(params=["local", "rq"])
def queue(request, tmp_path):
    if request.param == "local":
        return LocalChunks(Settings(home=tmp_path))
    return request.getfixturevalue("on_rq")()


def offered(queue, home, total):
    job = new_job(home, total)
    offer(queue, job, "m", [])
    return job


def all_taken(queue, sizes):
    taken = []
    while queue.run_next(["other", "m"], sizes, taken.append):
        pass
    return taken


def spans(chunks):
    return sorted((chunk.start, chunk.stop, chunk.deaths) for chunk in chunks)


def die(_):
    raise ChunkDied


def test_jobs_take_turns_and_no_photo_is_queued_twice(queue, tmp_path):
    large, small, skipped = (offered(queue, tmp_path, total) for total in (10, 2, 5))
    seen = []

    def offer_again(chunk):
        offer(queue, large, "m", [])
        seen.extend([chunk, spans(each for each in queue.known("m") if each.job == large.id)])

    queue.run_next(["m"], {large.id: 4}, offer_again)
    assert seen == [Chunk(large.id, "m", 0, 4), [(0, 4, 0), (4, 10, 0)]]
    assert [(c.job, c.start, c.stop) for c in all_taken(queue, {large.id: 4, skipped.id: 0})] == [
        (small.id, 0, 1),
        (large.id, 4, 8),
        (small.id, 1, 2),
        (large.id, 8, 10),
    ]
    queue.withdraw(skipped.id, "m")
    assert not all_taken(queue, {})


def test_a_chunk_that_was_lost_is_offered_again_and_one_that_died_comes_singly(queue, tmp_path):
    job = offered(queue, tmp_path, 6)
    sizes = {job.id: 2}
    for work in (lambda _: None, lambda done: finish(job, done.start, done.stop), die):
        assert queue.run_next(["m"], sizes, work)
    offer(queue, job, "m", queue.known("m"))
    assert spans(all_taken(queue, sizes)) == [(0, 2, 0), (4, 5, 1), (5, 6, 1)]


def test_each_death_of_a_photo_is_counted(queue, tmp_path):
    job = offered(queue, tmp_path, 2)
    for _ in range(4):
        queue.run_next(["m"], {job.id: 2}, die)
    assert spans(all_taken(queue, {job.id: 2})) == [(0, 1, 4), (1, 2, 1)]


def test_rq_sees_the_chunks_and_their_worker_and_can_suspend_it(on_rq, rq, tmp_path):
    queue, seen = on_rq(), []
    job = offered(queue, tmp_path, 9)
    suspend(rq.connection)
    assert not all_taken(queue, {})
    resume(rq.connection)

    def look(_):
        (worker,) = Worker.all(queue=rq)
        seen.extend([worker.get_state(), rq.started_job_registry.get_job_ids(), rq.job_ids])

    queue.run_next(["m"], {job.id: 2}, look)
    assert seen == ["busy", [f"{job.id}-0"], [f"{job.id}-2"]]
    rq.connection.flushall()
    queue.renew()
    assert Worker.count(queue=rq) == 1
    queue.close()
    assert Worker.count(queue=rq) == 0


def test_rq_lists_a_worker_under_a_model_that_was_added_later(on_rq, rq):
    queue = on_rq()
    for models in (["other"], ["other", "m"], ["m", "other"]):
        queue.run_next(models, {}, die)
        assert (Worker.count(rq.connection), Worker.count(queue=rq)) == (1, "m" in models)


def test_a_chunk_that_is_cancelled_in_rq_cancels_its_job(on_rq, rq, tmp_path):
    job = offered(queue := on_rq(), tmp_path, 9)
    rq.jobs[0].cancel()
    assert (queue.known("m"), job.read().state) == ([], "cancelled")


@pytest.mark.parametrize("evicted", ["rq:job:*", "rq:queue:*", "rq:wip:*", "*"])
def test_a_queue_that_redis_evicted_is_filled_again(on_rq, rq, tmp_path, monkeypatch, evicted):
    monkeypatch.setattr(job_queue, "_CLAIM_SECONDS", 0.05)
    job, done = offered(queue := on_rq(), tmp_path, 9), []
    queue.run_next(["m"], {job.id: 2}, lambda _: rq.connection.delete(*rq.connection.keys(evicted)))

    def work(chunk):
        finish(job, chunk.start, chunk.stop)
        done.extend(range(chunk.start, chunk.stop))

    def has_finished():
        offer(queue, job, "m", queue.known("m"))
        queue.run_next(["m"], {job.id: 9}, work)
        return job.read().state == "finished"

    wait_until(has_finished)
    assert sorted(done) == [*range(9)]


@pytest.mark.slow
@pytest.mark.parametrize("is_locked", [False, True])
def test_a_silent_workers_chunk_goes_to_another_and_a_living_ones_does_not(
    on_rq, rq, tmp_path, is_locked
):
    """With `is_locked`, a process has also died inside RQ's cleanup, and left its lock behind."""
    first, second, seen = on_rq(), on_rq(), []
    job = offered(first, tmp_path, 1)
    if is_locked:
        rq.connection.set(rq.started_job_registry.cleanup_lock_key, 1)

    def taken_by_second():
        offer(second, job, "m", second.known("m"))
        return spans(all_taken(second, {}))

    def work(_):
        until = time.monotonic() + 2.5
        while time.monotonic() < until:
            first.renew()
            seen.extend(taken_by_second())
            time.sleep(0.05)
        seen.append("silent")
        wait_until(lambda: seen.extend(taken_by_second()) or seen[-1] != "silent")

    first.run_next(["m"], {}, work)
    assert seen == ["silent", (0, 1, 0 if is_locked else 1)]


def test_a_second_server_leaves_a_job_to_the_first_until_that_is_silent(tmp_path):
    settings = Settings(home=tmp_path)
    first, second = LocalChunks(settings), LocalChunks(settings)
    job = offered(first, tmp_path, 3)
    first.run_next(["m"], {}, lambda _: None)
    offer(second, job, "m", [])
    assert not second.known("m")
    job.heartbeat.clear()
    offer(second, job, "m", [])
    assert [(c.start, c.deaths) for c in second.known("m")] == [(0, 1), (1, 1)]

"""One contract for both queues of chunks."""

import pytest
from rq import Queue
from rq.serializers import JSONSerializer

from tests.core.test_chunks import finish, new_job
from tokencx_core.broker import layout
from tokencx_core.broker.chunks import RedisChunks
from tokencx_core.jobs.chunks import Chunk, offer
from tokencx_core.settings import Settings
from tokencx_worker.serving.local_chunks import LocalChunks


@pytest.fixture(params=["local", "redis"])
def queue(request, tmp_path):
    if request.param == "local":
        return LocalChunks(Settings(home=tmp_path))
    return RedisChunks(request.getfixturevalue("redis_server").client, 60)


def offered(queue, home, total):
    job = new_job(home, total)
    offer(queue, job, "m", [])
    return job


def all_taken(queue, sizes):
    return [(c.job, c.start, c.stop) for c in iter(lambda: queue.take(["other", "m"], sizes), None)]


def test_jobs_take_turns_and_no_photo_is_queued_twice(queue, tmp_path):
    large, small, skipped = (offered(queue, tmp_path, total) for total in (10, 2, 5))
    first = queue.take(["m"], {large.id: 4})
    offer(queue, large, "m", [])
    assert first == Chunk(large.id, "m", 0, 4)
    assert all_taken(queue, {large.id: 4, skipped.id: 0}) == [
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
    lost, done, died = (queue.take(["m"], sizes) for _ in range(3))
    finish(job, done.start, done.stop)
    for chunk in (lost, done, died):
        queue.release(chunk, died=chunk is died)
    offer(queue, job, "m", queue.known("m"))
    taken = [*iter(lambda: queue.take(["m"], sizes), None)]
    assert sorted((c.start, c.stop, c.deaths) for c in taken) == [(0, 2, 0), (4, 5, 1), (5, 6, 1)]


def test_rq_sees_the_chunks_and_a_queue_that_redis_evicted_is_filled_again(redis_server, tmp_path):
    redis = redis_server.client
    queue = RedisChunks(redis, 60)
    job = offered(queue, tmp_path, 9)
    seen = Queue(layout.chunk_queue("m"), redis, serializer=JSONSerializer)
    for evicted in ("rq:job:*", "rq:queue:*", "rq:wip:*"):
        held = queue.take(["m"], {job.id: 2})
        assert [each.func_name for each in seen.jobs] == [layout.CHUNK]
        assert seen.started_job_registry.get_job_ids() == [f"{job.id}-0-2"]
        redis.delete(*redis.keys(evicted))
        queue.release(held)
        queue.take(["m"], {job.id: 0})
        offer(queue, job, "m", queue.known("m"))
        assert sorted(span[1:] for span in all_taken(queue, {job.id: 9})) in (
            [(0, 9)],
            [(0, 2), (2, 9)],
        )
        redis.flushall()
        offer(queue, job, "m", [])


def test_a_second_server_leaves_a_job_to_the_first_until_that_is_silent(tmp_path):
    settings = Settings(home=tmp_path)
    first, second = LocalChunks(settings), LocalChunks(settings)
    job = offered(first, tmp_path, 3)
    first.take(["m"], {})
    offer(second, job, "m", [])
    assert not second.known("m")
    job.heartbeat.clear()
    offer(second, job, "m", [])
    assert [(c.start, c.deaths) for c in second.known("m")] == [(0, 1), (1, 1)]

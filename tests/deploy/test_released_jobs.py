"""Jobs that commit b7611d0 left unfinished reach RQ from the disk alone.

`tests/released/test_b7611d0.py` checks their results in full, without Redis.
"""

import json

import pytest

from tests.api.support import wait_until
from tests.deploy.cluster import Cluster
from tests.released.examples import Examples, assert_holds
from tokencx_core.broker.job_queue import TASKS, JobQueue
from tokencx_core.jobs.store import Jobs

pytestmark = pytest.mark.slow


def test_a_job_of_photos_finishes_and_long_tasks_are_taken(redis_server, tmp_path):
    examples, folder = Examples("b7611d0"), tmp_path.resolve()
    given = {k.removeprefix("TOKENCX_").lower(): v for k, v in examples.restore(folder).items()}
    jobs = Jobs(home := folder / "home")
    ids = {kind: url.split("/")[2] for kind, url in examples.expected["unfinished jobs"].items()}
    job, twin = jobs.get(ids["chunks"]), jobs.get(examples.expected["finished twin"].split("/")[2])
    tasks = JobQueue(TASKS, redis_server.client).rq
    del given["home"]
    with Cluster(home, redis_server.url, models="planted-vit", **given) as cluster:
        cluster.start("worker", faults=True)
        wait_until(lambda: job.read().ended_at)
        cluster.start("build-worker", faults=True)
        wait_until(lambda: tasks.started_job_registry.get_job_ids() == [ids["audit"]])
        wait_until(lambda: tasks.job_ids == [ids["repair"]])
    assert (job.read().state, job.read().done, job.read().failed) == ("finished", 10, 1)
    now, was = (
        [json.loads(line.replace(each.id.encode(), b"")) for line in each.results(each.read())]
        for each in (job, twin)
    )
    assert_holds(now, was)

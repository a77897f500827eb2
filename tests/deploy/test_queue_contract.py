"""One contract for both queues. The Redis worker runs in a thread, against a real Redis."""

import asyncio
import threading
import time
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np
import pytest
from pydantic import SecretStr

from tests.api.support import make_bank, picture
from tests.api.test_added_models import add
from tests.deploy.cluster import Cluster, class_photos
from tokencx_api.jobs.tasks import accept_task
from tokencx_api.redis_queue import RedisQueue
from tokencx_api.service import Service
from tokencx_core.errors import DeadlinePassed, NotReady, QueueFull, UnknownBank
from tokencx_core.jobs.kinds import KINDS
from tokencx_core.jobs.store import Jobs
from tokencx_core.methods import METHODS
from tokencx_core.schemas.build import StoredBuildOptions
from tokencx_core.tasks import ModelStatus, Task
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.explainer.batches import BatchExplainer
from tokencx_worker.serving.embedded import EmbeddedQueue
from tokencx_worker.serving.redis_worker import RedisWorker


def task(target, model="tiny", **options):
    return Task(np.array(picture(target, (80, 80))), model, targets=(target,), **options)


async def until(condition):
    async with asyncio.timeout(120):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


class Rig:
    """A queue, a record of its batches, and a way to keep its worker busy."""

    def __init__(self, settings, monkeypatch):
        self.settings, self.batches = settings, []
        self.free = threading.Event()
        self.free.set()
        run = BatchExplainer.run

        def held(explainer, tasks):
            self.batches.append([task.targets[0] for task in tasks])
            self.free.wait(60)
            return run(explainer, tasks)

        monkeypatch.setattr(BatchExplainer, "run", held)

    def play(self, scenario, **changes):
        self.settings = self.settings.model_copy(update=changes)

        async def main():
            async with self._running() as self.queue:
                await until(self._is_ready)
                return await scenario(self.queue)

        return asyncio.run(main())

    async def block(self):
        async def is_taken():
            return self.batches

        self.free.clear()
        first = asyncio.create_task(self.queue.explain(task(0)))
        await until(is_taken)
        return first

    async def line_up(self, *tasks):
        asked = []
        for each in tasks:
            before = await self.queue.waiting()
            asked.append(asyncio.create_task(self.queue.explain(each)))
            await self.until_waiting(before + 1)
        return asked

    async def until_waiting(self, count):
        async def holds():
            return await self.queue.waiting() == count

        await until(holds)

    async def _is_ready(self):
        states = [status.state for status in await self.queue.models()]
        return states == ["ready"] * len(self.settings.models)

    @asynccontextmanager
    async def _running(self):
        settings, stopping, threads = self.settings, threading.Event(), []
        if settings.redis_url:
            threads = [threading.Thread(target=RedisWorker(settings, stopping).run)]
        queue = RedisQueue(settings) if threads else EmbeddedQueue(settings)
        for thread in threads:
            thread.start()
        await queue.start()
        try:
            yield queue
        finally:
            self.free.set()
            stopping.set()
            await queue.close()
            for thread in threads:
                thread.join()


@pytest.fixture(params=["embedded", "redis"])
def rig(request, settings, home, tiny, monkeypatch):
    make_bank(home, tiny, "first")
    if request.param == "redis":
        url = SecretStr(request.getfixturevalue("redis_server").url)
        settings = settings.model_copy(update={"redis_url": url})
    return Rig(settings, monkeypatch)


def test_an_outcome_is_the_engines_to_the_last_bit(rig, tiny):
    async def scenario(queue):
        assert await queue.models() == [ModelStatus("tiny", "ready", "cpu", digest=tiny.digest)]
        return await queue.explain(task(1, interventions=True))

    outcome = rig.play(scenario)
    direct = BatchExplainer(rig.settings)
    direct.models.load()
    (expected,) = direct.run([task(1, interventions=True)])
    assert outcome.predictions == expected.predictions
    got, wanted = outcome.explanations[0], expected.explanations[0]
    assert got.concepts.bank == wanted.concepts.bank
    np.testing.assert_array_equal(got.saliency, wanted.saliency)
    for name in ("scores", "shares", "heatmaps", "keep", "drop"):
        np.testing.assert_array_equal(getattr(got.concepts, name), getattr(wanted.concepts, name))


@pytest.mark.slow
def test_waiting_tasks_share_a_batch_across_classes_and_models_and_fail_alone(rig, home, tiny):
    (home / "models/twin").mkdir()
    (home / "models/twin/model.safetensors").symlink_to(home / "models/tiny/model.safetensors")
    twin = tiny.model_copy(update={"name": "twin"})
    (home / "models/twin/model.json").write_text(twin.model_dump_json())

    async def scenario(queue):
        await rig.block()
        late = task(4, deadline=time.time() - 1)
        asked = await rig.line_up(task(1), task(2, "twin"), task(3, bank="absent"), late)
        rig.free.set()
        return await asyncio.gather(*asked, return_exceptions=True)

    one, two, three, four = rig.play(scenario, models=("tiny", "twin"))
    assert sorted(rig.batches[1]) == [1, 2, 3, 4]
    assert [outcome.explanations[0].class_id for outcome in (one, two)] == [1, 2]
    assert (type(three), type(four)) == (UnknownBank, DeadlinePassed)


def test_quick_and_slow_requests_share_one_bound(rig):
    async def scenario(queue):
        await rig.block()
        asked = await rig.line_up(task(1), task(2, interventions=True))
        for refused in (task(3), task(4, interventions=True)):
            with pytest.raises(QueueFull):
                await queue.explain(refused)
        rig.free.set()
        await asyncio.gather(*asked)
        assert await queue.waiting() == 0

    rig.play(scenario, max_queue=2)
    assert rig.batches == [[0], [1], [2]]


def test_a_quick_request_is_answered_between_two_passes_of_a_slow_one(rig, monkeypatch):
    monkeypatch.setitem(METHODS, "rise", replace(METHODS["rise"], samples=10**5))

    async def scenario(queue):
        async def has_begun():
            return rig.batches

        slow = asyncio.create_task(queue.explain(task(0, method="rise")))
        await until(has_begun)
        (also_slow,) = await rig.line_up(task(1, interventions=True))
        await queue.explain(task(2))
        assert not slow.done()
        slow.cancel()
        await also_slow

    rig.play(scenario)
    assert rig.batches == [[0], [2], [1]]


def test_a_task_whose_caller_left_is_never_computed(rig):
    async def scenario(queue):
        await rig.block()
        left, stayed = await rig.line_up(task(1), task(2))
        left.cancel()
        await rig.until_waiting(1)
        rig.free.set()
        await stayed

    rig.play(scenario)
    assert rig.batches == [[0], [2]]


def test_closing_finishes_what_was_accepted_and_takes_no_more(rig):
    async def scenario(queue):
        asked = [await rig.block(), *await rig.line_up(task(1))]
        asyncio.get_running_loop().call_later(0.1, rig.free.set)
        await queue.close()
        assert len(await asyncio.gather(*asked)) == 2
        with pytest.raises(NotReady):
            await queue.explain(task(2))

    rig.play(scenario)


@pytest.mark.slow
def test_an_offered_build_runs_while_explanations_go_on(rig, home, tmp_path):
    photos = class_photos(tmp_path / "photos", 2, 3)

    async def scenario(queue):
        asked = StoredBuildOptions(name="built", rank=2, activate=True)
        service = Service(rig.settings, queue)
        job = accept_task(KINDS["build"], "tiny", str(photos), asked, service, Jobs(home))

        async def has_ended():
            await queue.submit_job(job.id)
            await queue.explain(task(1))
            await asyncio.sleep(0.2)
            return job.read().ended_at

        await until(has_ended)
        assert job.read().state == "finished"
        return await queue.explain(task(1))

    url = rig.settings.redis_url
    with Cluster(home, url and url.get_secret_value(), image_roots=photos) as cluster:
        if url:
            cluster.start("build-worker", faults=True)
        outcome = rig.play(scenario, image_roots=(photos,))
    assert outcome.explanations[0].concepts.bank.name == "built"


@pytest.mark.slow
def test_other_methods_are_answered_one_by_one(rig):
    async def scenario(queue):
        await rig.block()
        asked = await rig.line_up(task(1), task(2, method="rollout"), task(3, method="saliency"))
        rig.free.set()
        return await asyncio.gather(*asked)

    found = [outcome.explanations[0] for outcome in rig.play(scenario)]
    assert rig.batches == [[0], [1], [2], [3]]
    assert [(each.saliency.shape, each.concepts) for each in found[1:]] == [
        ((5, 5), None),
        ((80, 80), None),
    ]


def test_a_slow_method_stops_once_nobody_waits_for_it(rig, monkeypatch):
    passes, real = [], Backbone.logits
    monkeypatch.setattr(Backbone, "logits", lambda *given: passes.append(1) or real(*given))
    monkeypatch.setitem(METHODS, "rise", replace(METHODS["rise"], samples=10**5))

    async def scenario(queue):
        async def has_begun():
            return len(passes) > 2

        slow = asyncio.create_task(queue.explain(task(0, method="rise")))
        await until(has_begun)
        slow.cancel()
        await queue.explain(task(1))

    rig.play(scenario)
    assert len(passes) < 1000


@pytest.mark.slow
def test_a_model_that_a_job_made_answers_without_a_restart(rig, home, tiny):
    async def scenario(queue):
        async def is_ready():
            return [status.state for status in await queue.models()] == ["ready"] * 2

        add(home, tiny, "private")
        add(home, tiny, "fixed", made_from="tiny")
        await until(is_ready)
        assert [status.name for status in await queue.models()] == ["tiny", "fixed"]
        return [(await queue.explain(task(1, name))).predictions for name in ("tiny", "fixed")]

    listed, added = rig.play(scenario)
    np.testing.assert_allclose(added, listed, rtol=1e-5)

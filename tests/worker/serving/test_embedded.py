import asyncio
import itertools
import threading
import time
import types
from dataclasses import asdict

import numpy as np
import pytest

from tokencx_core.errors import QueueFull, TooSlow
from tokencx_core.tasks import Task
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.explainer.batches import BatchExplainer
from tokencx_worker.serving.embedded import EmbeddedQueue


def test_tasks_that_arrive_during_a_pass_share_the_next_one(settings, monkeypatch):
    busy, release, batches = threading.Event(), threading.Event(), []
    run = BatchExplainer.run

    def held(self, tasks):
        batches.append([task.targets[0] for task in tasks])
        busy.set()
        release.wait(60)
        return run(self, tasks)

    monkeypatch.setattr(BatchExplainer, "run", held)

    async def scenario():
        queue = EmbeddedQueue(settings.model_copy(update={"max_queue": 4}))
        await queue.start()
        for _ in range(6000):
            if (await queue.models())[0].state != "loading":
                break
            await asyncio.sleep(0.01)

        def ask(target):
            task = Task(np.zeros((80, 80, 3), np.uint8), "tiny", targets=(target,))
            return asyncio.create_task(queue.explain(task))

        asked = [ask(0)]
        await asyncio.to_thread(busy.wait, 60)
        asked += [ask(target) for target in range(1, 5)]
        with pytest.raises(QueueFull):
            await ask(5)
        left = asked.pop(2)
        left.cancel()
        await asyncio.wait([left])
        release.set()
        await queue.close()
        return await asyncio.gather(*asked)

    outcomes = asyncio.run(scenario())
    assert batches == [[0], [1, 3, 4]]
    assert [outcome.explanations[0].class_id for outcome in outcomes] == [0, 1, 3, 4]
    assert [outcome.batch_size for outcome in outcomes] == [1, 3, 3, 3]


@pytest.mark.parametrize(
    "slow", [{"contributions": True}, {"interventions": True}, {"method": "smoothgrad"}]
)
def test_quick_requests_are_answered_between_two_passes_of_a_slow_one(settings, monkeypatch, slow):
    pixels = np.random.default_rng(0).integers(256, size=(80, 80, 3), dtype=np.uint8)
    started, sent, order = threading.Event(), threading.Event(), []
    go_on, run = BatchExplainer._go_on, BatchExplainer.run

    def paused(self, task):
        started.set()
        sent.wait(60)
        go_on(self, task)

    def noted(self, tasks):
        results = run(self, tasks)
        order.extend(task.request_id for task in tasks)
        return results

    monkeypatch.setattr(BatchExplainer, "_go_on", paused)
    monkeypatch.setattr(BatchExplainer, "run", noted)

    async def scenario():
        queue = EmbeddedQueue(settings, takes_jobs=False)
        await queue.start()
        while (await queue.models())[0].state == "loading":  # noqa: ASYNC110
            await asyncio.sleep(0.01)

        def ask(name, **options):
            task = Task(pixels, "tiny", request_id=name, **options)
            return asyncio.create_task(queue.explain(task))

        asked = [ask("slow", **slow)]
        await asyncio.to_thread(started.wait, 60)
        asked += [ask("also slow", **slow), ask("plain"), ask("grad_cam", method="grad_cam")]
        await asyncio.sleep(0)
        sent.set()
        outcomes = await asyncio.gather(*asked)
        await queue.close()
        return outcomes

    interrupted, undisturbed, *_ = (each.explanations[0] for each in asyncio.run(scenario()))
    assert order == ["plain", "grad_cam", "slow", "also slow"]
    np.testing.assert_equal(asdict(interrupted), asdict(undisturbed))


@pytest.mark.parametrize("option", ["contributions", "interventions"])
def test_weights_that_cannot_meet_the_deadline_are_refused_before_their_passes(
    settings, monkeypatch, option
):
    """Each batch takes 4 s by the clock, so an image takes 1 s, and there are 8 s in all."""
    explainer, batches, logits = BatchExplainer(settings), [], SplitViT.logits
    explainer.models.load()
    pixels = np.random.default_rng(0).integers(256, size=(80, 80, 3), dtype=np.uint8)
    ticks = itertools.count(step=4)
    clock = types.SimpleNamespace(time=time.time, perf_counter=lambda: next(ticks))
    for module in ("pace", "model_explainer"):
        monkeypatch.setattr(f"tokencx_worker.explainer.{module}.time", clock)
    monkeypatch.setattr(SplitViT, "logits", lambda *given: batches.append(1) or logits(*given))
    task = Task(pixels, "tiny", top_k=5, deadline=time.time() + 8, **{option: True})
    (error,) = explainer.run([task])
    assert isinstance(error, TooSlow) and f"The {option} would take about" in error.detail
    assert len(batches) == 1

import asyncio
import threading

import numpy as np
import pytest

from tokencx_core.errors import QueueFull
from tokencx_core.tasks import Task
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

"""A worker whose card is ruined, on a real Redis."""

import threading

import pytest
import torch

from tests.api.support import encode, picture
from tests.deploy.cluster import ask
from tokencx_core.errors import NotReady
from tokencx_core.settings import Settings
from tokencx_worker.serving.redis_worker import RedisWorker

pytest.importorskip("triton", reason="Triton is built for Linux only")
if torch.cuda.is_available():
    pytest.skip("a card is pretended only where there is none", allow_module_level=True)

from tests.pretend_cuda import pretend_cuda, ruin_the_card


@pytest.mark.slow
def test_it_hands_back_its_work_and_exits(home, cluster, redis_server, monkeypatch):
    api, answers = cluster.api(faults=True), []
    settings = Settings(  # no lease runs out by itself
        home=home, models=("tiny",), redis_url=redis_server.url, max_batch=1, worker_lease=3600
    )

    def send():
        cluster.ready(api)
        ruin_the_card(monkeypatch)
        answers.append(ask(api, encode(picture()), top_k=2))

    sender = threading.Thread(target=send)
    sender.start()
    with pretend_cuda(), pytest.raises(NotReady, match="device-side assert"):
        RedisWorker(settings, threading.Event()).run()
    assert not answers
    cluster.start("worker", faults=True)
    sender.join()
    assert len(answers[0].json()["explanations"]) == 2

import asyncio
import base64
import json
import logging
import socket
import threading

import pytest

from tests.api.support import (
    READY,
    StuckQueue,
    assert_problem,
    encode,
    listening,
    picture,
    serving,
    wait_until,
)
from tokencx_api.app import create_app
from tokencx_api.label_studio.fetching import Fetcher
from tokencx_core.budget import MemoryBudget
from tokencx_core.errors import QueueFull
from tokencx_core.tasks import ModelStatus

PHOTO = encode(picture(), "JPEG")
FORM = {"content-type": "multipart/form-data; boundary=b"}
JSON = {"content-type": "application/json"}
PART = b'--b\r\nContent-Disposition: form-data; name="image"\r\n\r\n'

BAD = {
    "no body": ({}, 422, "missing_image"),
    "another field": ({"files": {"file": PHOTO}}, 422, "missing_image"),
    "curl without @": ({"files": {"image": (None, "photo.jpg")}}, 422, "missing_image"),
    "empty object": ({"json": {}}, 422, "missing_image"),
    "two images": ({"files": [("image", PHOTO)] * 2}, 422, "invalid_option"),
    "text": ({"content": b"hello there"}, 415, "not_an_image"),
    "cut-off JPEG": ({"content": PHOTO[: len(PHOTO) * 2 // 3]}, 422, "damaged_image"),
    "cut-off JSON": ({"content": b'{"image_base64": "', "headers": JSON}, 400, "malformed_request"),
    "JSON list": ({"json": [1]}, 400, "malformed_request"),
    "deep JSON": ({"content": b'{"a":' + b"[" * 50_000}, 400, "malformed_request"),
    "bad base64": ({"json": {"image_base64": "é!"}}, 422, "invalid_option"),
    "base64 number": ({"json": {"image_base64": 5}}, 422, "invalid_option"),
    "object as option": ({"json": {"image_base64": "AA", "target": {}}}, 422, "invalid_option"),
    "cut-off form": ({"content": PART + PHOTO, "headers": FORM}, 400, "malformed_request"),
    "garbled form": ({"content": b"--other\r\n", "headers": FORM}, 400, "malformed_request"),
    "no boundary": ({"content": PART + PHOTO}, 400, "malformed_request"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_body_is_a_problem_document(client, case):
    request, status, code = BAD[case]
    assert_problem(client.post("/explain", **request), status, code)


def test_a_wrong_route_or_method_is_a_problem_document(client):
    assert_problem(client.get("/explian"), 404, "not_found", "/docs")
    assert_problem(client.get("/explain"), 405, "method_not_allowed", "use POST")
    assert client.get("/explain").headers["allow"] == "POST"


def test_the_size_limit_counts_the_image_not_its_wrapping(settings):
    with serving(settings, max_image_bytes=len(PHOTO)) as client:
        for data, status in ((PHOTO, 200), (PHOTO + b"\0", 413)):
            for request in (
                {"content": data},
                {"files": {"image": data}},
                {"json": {"image_base64": base64.b64encode(data).decode()}},
            ):
                assert client.post("/explain", **request).status_code == status


def test_too_many_pixels_are_refused_from_the_header(settings):
    with serving(settings, StuckQueue(), max_pixels=14_999) as client:
        assert_problem(client.post("/explain", content=PHOTO[:-500]), 413, "too_large")


def test_a_loading_model_is_a_503_and_no_other_model_stands_in(settings):
    queue = StuckQueue(ModelStatus("vit_b16", "loading"), error=QueueFull("Full."))
    with serving(settings, queue) as client:
        assert client.get("/healthz").status_code == 200
        for response in (client.post("/explain", content=PHOTO), client.get("/readyz")):
            assert_problem(response, 503, "not_ready", "loading vit_b16")
            assert int(response.headers["retry-after"]) > 0

        queue.statuses = [ModelStatus("vit_b16", "failed", reason="No network."), READY]
        assert client.get("/readyz").status_code == 200
        response = client.post("/explain?model=vit_b16", content=PHOTO)
        assert_problem(response, 503, "not_ready", "No network.")
        assert client.get("/models").json()["models"][0]["reason"] == "No network."
        client.post("/explain", content=PHOTO)
    assert [task.model for task in queue.asked] == ["tiny"]
    assert queue.closed


def test_a_full_queue_is_a_429_with_retry_after(settings):
    with serving(settings, StuckQueue(error=QueueFull("Full."))) as client:
        response = client.post("/explain", content=PHOTO)
    assert_problem(response, 429, "queue_full")
    assert response.headers["retry-after"] == "1"


def test_a_fault_of_ours_is_a_500_that_keeps_its_cause_to_itself(settings):
    with serving(settings, StuckQueue(error=RuntimeError("secret"))) as client:
        response = client.post("/explain", content=PHOTO)
    assert_problem(response, 500, "internal_error")
    assert "secret" not in response.text


@pytest.mark.slow
def test_a_late_answer_is_a_504(settings):
    with serving(settings, StuckQueue(), request_timeout=1) as client:
        assert_problem(client.post("/explain", content=PHOTO), 504, "deadline_passed", "1 s")


def send(port, header, body=b"", path="/explain"):
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


@pytest.mark.parametrize(
    ("header", "body", "status"),
    [
        ("Content-Length: 9000000", b"", b"413"),
        ("Transfer-Encoding: chunked", b"20000\r\n" + bytes(0x20000) + b"\r\n", b"413"),
        ("Content-Length: 500", b"abc", b"408"),
    ],
    ids=["declared too large", "streams too much", "stalls"],
)
def test_an_unfinished_body_is_answered(settings, header, body, status):
    settings = settings.model_copy(update={"max_image_bytes": 1000, "request_timeout": 1})
    with listening(create_app(settings, StuckQueue())) as port, send(port, header, body) as caller:
        assert caller.recv(100).split()[1] == status


def test_a_caller_who_leaves_costs_no_compute_and_logs_no_error(settings, caplog):
    queue = StuckQueue()
    with listening(create_app(settings, queue)) as port:
        send(port, f"Content-Length: {len(PHOTO)}", PHOTO[:100]).close()
        with send(port, f"Content-Length: {len(PHOTO)}", PHOTO):
            wait_until(lambda: queue.asked)
        wait_until(lambda: queue.cancelled)
    assert len(queue.asked) == 1
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_label_studios_leaving_stops_its_tasks(settings, monkeypatch):
    async def fetch(*_):
        return PHOTO

    monkeypatch.setattr(Fetcher, "fetch", fetch)
    monkeypatch.setenv("TOKENCX_LABEL_STUDIO_TIMEOUT", "1000")
    config = (
        '<View><Image name="i" value="$image"/>'
        '<Choices name="c" toName="i"><Choice value="tench"/></Choices></View>'
    )
    body = json.dumps({"label_config": config, "tasks": [{"data": {"image": "/data/a"}}]}).encode()
    header, queue = f"Content-Type: application/json\r\nContent-Length: {len(body)}", StuckQueue()
    patient = settings.model_copy(update={"request_timeout": 1000})
    with listening(create_app(patient, queue)) as port:
        with send(port, header, body, "/label-studio/predict"):
            wait_until(lambda: queue.asked)
        wait_until(lambda: queue.cancelled)


def test_the_budget_holds_work_back_until_an_abandoned_thread_has_ended():
    async def scenario():
        budget, may_end, order = MemoryBudget(100), threading.Event(), []
        first = asyncio.create_task(budget.run(60, lambda: (may_end.wait(), order.append("first"))))
        await asyncio.sleep(0)
        await budget.run(40, lambda: order.append("fits beside it"))
        huge = asyncio.create_task(budget.run(500, lambda: order.append("huge")))
        small = asyncio.create_task(budget.run(1, lambda: order.append("came last")))
        first.cancel()
        await asyncio.sleep(0.1)
        may_end.set()
        await asyncio.gather(huge, small)
        return order

    assert asyncio.run(scenario()) == ["fits beside it", "first", "huge", "came last"]

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import SecretStr

from tests.api.support import (
    StuckQueue,
    assert_problem,
    encode,
    explain,
    make_bank,
    picture,
    serving,
    wait_until,
)
from tests.deploy.cluster import submitted
from tokencx.cli import main
from tokencx_core.errors import InvalidSetting
from tokencx_core.settings import load_settings

KEYS = (SecretStr("reader"), SecretStr("admin:boss"))


@pytest.fixture
def guarded(settings, home, tiny):
    make_bank(home, tiny, "first")
    with serving(settings, StuckQueue(), api_keys=KEYS, image_roots=(home,)) as client:
        yield client


def refused(client, status, **credentials):
    paths = client.get("/openapi.json").json()["paths"]
    answers = {
        f"{method} {path}": client.request(method, re.sub(r"{\w+}", "0", path), **credentials)
        for path, methods in paths.items()
        for method in methods
    }
    return {route for route, r in answers.items() if r.status_code == status}, set(answers)


def test_every_route_but_the_probes_needs_a_key(guarded):
    closed, routes = refused(guarded, 401)
    assert routes - closed == {"get /healthz", "get /readyz"}
    assert "Basic" in guarded.get("/models").headers["www-authenticate"]
    to_a_page = guarded.get("/models", headers={"X-Requested-With": "tokencx"})
    assert to_a_page.headers["www-authenticate"] == 'Bearer realm="tokencx"'


def test_only_an_admin_key_builds_activates_and_names(guarded, home):
    assert refused(guarded, 403, auth=("", "reader"))[0] == {
        "post /banks/{model}/builds",
        "post /banks/{model}/suggestions",
        "post /concepts/{model}/tests",
        "post /jobs/{id}/exemplars",
        "post /repairs/{model}",
        "put /banks/{model}/active",
        "put /banks/{model}/classes/{id}/concepts/{k}",
    }
    assert not refused(guarded, 403, auth=("", "boss"))[0]
    body = {"folder": str(home), "name": "new"}
    build = submitted(guarded.post("/banks/tiny/builds", json=body, auth=("", "boss")))
    assert_problem(guarded.delete(build, auth=("", "admin:reader")), 403, "forbidden")
    assert guarded.delete(build, auth=("", "boss")).json()["state"] == "cancelled"


@pytest.mark.parametrize(
    ("header", "status"),
    [
        (b"Bearer reader", 200),
        (b"bearer  boss", 200),
        (b"Basic eDpyZWFkZXI=", 200),  # x:reader
        (b"Basic cmVhZGVyOg==", 200),  # reader:
        (b"Bearer reade", 401),
        (b"Bearer admin:", 401),
        (b"Bearer \xc3\xa9", 401),
        (b"Basic /w==", 401),
        (b"Basic !", 401),
        (b"reader", 401),
    ],
)
def test_a_key_comes_as_bearer_or_basic(guarded, header, status):
    assert guarded.get("/methods", headers={"Authorization": header}).status_code == status


@pytest.mark.parametrize("keys", [",", " ", "admin:", "secret b", '"secret"', "Admin:secret"])
def test_a_slip_in_the_keys_stops_the_server_and_shows_no_key(monkeypatch, keys):
    monkeypatch.setenv("TOKENCX_API_KEYS", keys)
    with pytest.raises(InvalidSetting, match="TOKENCX_API_KEYS") as raised:
        load_settings()
    assert "secret" not in raised.value.detail


def test_an_api_that_is_published_without_keys_does_not_start(monkeypatch, home, capsys):
    monkeypatch.setenv("TOKENCX_PUBLISHED_ON", "0.0.0.0")
    monkeypatch.setenv("TOKENCX_REDIS_URL", f"unix://{home}/absent.sock")
    assert main(["api", "--port", "0", "--home", str(home)]) == 1
    assert "TOKENCX_API_KEYS" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["serve", "api"])
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.7", "localhost.example"])
def test_no_server_listens_beyond_loopback_without_keys(monkeypatch, home, capsys, command, host):
    monkeypatch.setattr("tokencx.server._listen", lambda *_: pytest.fail("it listened"))
    assert main([command, "--host", host, "--port", "0", "--home", str(home)]) == 1
    assert "TOKENCX_API_KEYS" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["api", "worker", "build-worker"])
def test_the_parts_say_that_they_need_redis(command, capsys):
    assert main([command]) == 1
    assert "TOKENCX_REDIS_URL" in capsys.readouterr().err


@pytest.mark.slow
def test_bodies_share_one_budget_which_a_lone_one_may_exceed(settings):
    queue, photo = StuckQueue(), encode(picture())
    limits = {"upload_memory_bytes": len(photo) // 2, "request_timeout": 3}
    with serving(settings, queue, **limits) as client, ThreadPoolExecutor() as pool:
        first = pool.submit(client.post, "/explain", content=photo)
        wait_until(lambda: queue.asked)
        assert_problem(client.post("/explain", content=photo), 429, "queue_full", "uploads")
        assert first.result().status_code == 504
        assert_problem(client.post("/explain", content=b"x" * len(photo)), 415, "not_an_image")


@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize(
    "route", ["PUT /banks/tiny/active", "POST /concepts/tiny/tests", "POST /jobs"]
)
def test_a_body_of_options_is_refused_past_64_kib(client, route, is_declared):
    body = b'{"bank": "%b"}' % (b"x" * 70_000)
    response = client.request(*route.split(), content=body if is_declared else iter([body]))
    assert_problem(response, 413, "too_large", "65,536 bytes")


def test_metrics_count_requests_stages_and_batches(settings):
    with serving(settings) as client:
        explain(client, encode(picture()))
        assert (
            len(client.get("/jobs/x", headers={"X-Request-ID": "a b"}).headers["x-request-id"])
            == 32
        )
        families = text_string_to_metric_families(client.get("/metrics").text)
        found = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert found["tokencx_requests_total", "/explain", "200"] == 1
    assert found["tokencx_requests_total", "/jobs/{id}", "404"] == 1
    assert found["tokencx_queue_depth", "single"] == 0
    assert found["tokencx_batch_size_sum",] == 1
    for stage in ("decode", "queue", "compute", "answer"):
        assert found["tokencx_stage_seconds_count", stage] == 1

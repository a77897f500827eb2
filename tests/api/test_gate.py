"""What every route refuses before it reads a body. The routes come from the application itself."""

import asyncio
import re
import socket

import httpx
import pytest
from fastapi.routing import iter_route_contexts
from pydantic import SecretStr

from tests.api.support import StuckQueue, assert_problem, encode, listening, picture
from tokencx.server import server_config
from tokencx_api.app import create_app
from tokencx_api.guards.keys import NEEDS_ADMIN
from tokencx_core.errors import InvalidSetting
from tokencx_core.settings import load_settings

KEYS = (SecretStr("reader"), SecretStr("admin:boss"))
BOSS = {"authorization": "Bearer boss"}
OPEN = {"/", "/docs", "/openapi.json", "/healthz", "/readyz", "/web/access"}


def application(settings, **changes):
    return create_app(settings.model_copy(update=changes), StuckQueue())


def routes(app):
    """Those that the reference hides too."""
    found = [
        (method, re.sub(r"{.+?}", "0", route.path), route)
        for route in iter_route_contexts(app.routes)
        for method in route.methods or ()
    ]
    assert len(found) > 35
    return found


def call(app, method, path, headers, part=None):
    """The status, and how often the body was asked for. It stalls, or repeats `part` for ever."""
    sent, asked = [], []

    async def receive():
        asked.append(True)
        await asyncio.sleep(0 if part else 60)
        return {"type": "http.request", "body": part, "more_body": True}

    async def send(message):
        sent.append(message)

    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": method, "path": path, "query_string": b"", "headers": pairs}
    asyncio.run(asyncio.wait_for(app(scope, receive, send), 30))
    return sent[0]["status"], len(asked)


def test_with_no_key_every_route_but_the_page_and_the_probes_is_refused_unread(settings):
    app = application(settings, api_keys=KEYS)
    app.post("/added/later")(lambda: None)
    answers = {(m, path): call(app, m, path, {}) for m, path, _ in routes(app)}
    passed = {route for route, answer in answers.items() if answer != (401, 0)}
    assert {path for _, path in passed} == OPEN
    assert {method for method, _ in passed} == {"GET", "HEAD"}


def test_a_plain_key_is_refused_unread_wherever_an_admin_is_needed(settings):
    app = application(settings, api_keys=KEYS)
    marked = [r for r in routes(app) if NEEDS_ADMIN in getattr(r[2], "dependencies", ())]
    assert ("POST", "/concepts/0/tests") in [route[:2] for route in marked]
    for method, path, _ in marked:
        assert call(app, method, path, {"authorization": "Bearer reader"}) == (403, 0), path


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["application/json", "multipart/form-data; boundary=b"])
def test_every_route_bounds_its_body_in_size_and_in_time(settings, kind):
    limits = {"request_timeout": 0.05, "max_job_bytes": 10**5, "max_image_bytes": 10**5}
    hasty = application(settings, api_keys=KEYS, **limits)
    patient = application(settings, api_keys=KEYS, **limits | {"request_timeout": 30})
    headers, readers = BOSS | {"content-type": kind}, set()
    for method, path, _ in routes(hasty):
        assert call(hasty, method, path, headers | {"content-length": "9" * 10}) == (413, 0), path
        if method in ("GET", "HEAD"):
            continue
        status, asked = call(hasty, method, path, headers)
        if asked:
            readers.add(path)
            assert status == 408, path
            assert call(patient, method, path, headers, b"0" * 2**23)[0] == 413, path
    assert {"/explain", "/jobs", "/concepts/0/tests", "/label-studio/predict"} <= readers


def test_a_foreign_host_reaches_no_route_and_a_foreign_origin_changes_nothing(settings):
    app = application(settings)
    posted = {"host": "localhost:8000", "origin": "https://other.example"}
    for method, path, _ in routes(app):
        assert call(app, method, path, {"host": "other.example:8000"}) == (403, 0), path
        if method not in ("GET", "HEAD"):
            assert call(app, method, path, posted) == (403, 0), path
    assert call(app, "GET", "/methods", posted)[0] == 200


@pytest.mark.parametrize(
    ("host", "changes", "status"),
    [
        *[(host, {}, 200) for host in ("localhost", "LOCALHOST.:1", "127.0.0.2:9", "[::1]:80")],
        *[(host, {}, 403) for host in ("localhost.example", "127.0.0.1.example", "api", "")],
        ("API:8000", {"allowed_hosts": "http://api:1/, b"}, 200),
        ("api", {"allowed_hosts": "*"}, 200),
        ("api", {"api_keys": "k"}, 200),
        ("api", {"host": "0.0.0.0", "published_on": "127.0.0.1"}, 403),
    ],
)
def test_a_server_with_no_keys_on_loopback_answers_to_its_own_names(home, host, changes, status):
    app = application(load_settings(home=home, **changes))
    assert call(app, "GET", "/healthz", {"host": host})[0] == status


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://xai.example:81", "host": "xai.example:81"}, 200),
        ({"origin": "https://xai.example", "x-forwarded-host": "xai.example:443"}, 200),
        ({"origin": "https://xai.example", "sec-fetch-site": "same-origin"}, 200),
        ({"origin": "https://label.example"}, 200),
        ({"origin": "http://label.example"}, 403),
        ({"origin": "http://localhost:3000", "sec-fetch-site": "same-site"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_only_its_own_page_and_listed_ones_may_post_even_with_a_key(home, headers, status):
    listed = "https://Label.example:443/projects/"
    app = application(load_settings(home=home, api_keys="admin:boss", cors_origins=listed))
    sent = BOSS | {"host": "localhost:8000"} | headers
    assert call(app, "POST", "/label-studio/webhook", sent)[0] == status


@pytest.mark.parametrize(
    "header", ["Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP"]
)
def test_a_server_with_no_keys_refuses_a_proxys_callers_unless_told_to_trust_it(home, header):
    sent = {"host": "127.0.0.1:8000", header.lower(): "192.0.2.7"}
    app = application(load_settings(home=home))
    for method, path, _ in routes(app):
        if path.startswith(("/banks", "/jobs", "/explain", "/label-studio")):
            assert call(app, method, path, sent) == (403, 0), path
    assert call(app, "GET", "/healthz", sent)[0] == 200
    for cure in ({"trust_proxy": True}, {"api_keys": "admin:boss"}):
        app = application(load_settings(home=home, **cure))
        assert call(app, "GET", "/banks", BOSS | sent)[0] == 200


def test_a_prefix_alone_gives_no_admin_rights_on_a_server_with_no_keys(client):
    url, body = "/banks/tiny/classes/0/concepts/0", {"name": "fin"}
    assert client.put(url, json=body, headers={"X-Forwarded-Prefix": "/xai"}).status_code == 403
    assert client.put(url, json=body).is_success


def test_the_refusals_name_their_settings(client):
    refused = client.get("/banks", headers={"Host": "xai.example"})
    assert_problem(refused, 403, "forbidden", "TOKENCX_ALLOWED_HOSTS")
    refused = client.post("/jobs", headers={"Origin": "http://xai.example"})
    assert_problem(refused, 403, "forbidden", "TOKENCX_CORS_ORIGINS")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cors_origins", "label.example"),
        ("cors_origins", "https://*.example"),
        ("cors_origins", "*"),
        ("allowed_hosts", "*.example"),
        ("path_prefix", "/a/../b"),
    ],
)
def test_a_setting_that_would_never_fit_or_fit_all_stops_the_server(name, value):
    with pytest.raises(InvalidSetting, match=name.upper()):
        load_settings(**{name: value})


@pytest.mark.parametrize(
    ("path", "field", "item", "count", "status"),
    [
        ("/explain", "target", b"{},", 10**5, 413),
        ("/explain", "target", b"1,", 10**5, 413),
        ("/label-studio/predict", "tasks", b"{},", 3 * 10**6, 413),
        ("/label-studio/predict", "tasks", b"{},", 2 * 10**5, 422),
    ],
)
def test_json_of_too_many_values_is_refused(client, path, field, item, count, status):
    body = b'{"%b": [%b 1]}' % (field.encode(), item * count)
    answer = client.post(path, content=body, headers={"Content-Type": "application/json"})
    assert answer.status_code == status


@pytest.mark.parametrize("depth", [3, 900, 1000, 5000])
@pytest.mark.parametrize(
    ("path", "field"),
    [("/jobs", "folder"), ("/jobs", "target"), ("/banks/tiny/builds", "folder")],
)
def test_a_nested_option_is_the_callers_error(client, path, field, depth):
    body = f'{{"{field}": {"[" * depth}{"]" * depth}}}'
    answer = client.post(path, content=body, headers={"Content-Type": "application/json"})
    assert answer.status_code in (400, 422)


def test_a_refused_upload_takes_no_room_from_a_caller_with_a_key(settings):
    photo = encode(picture())
    changes = {"api_keys": KEYS, "upload_memory_bytes": len(photo) + 10}
    config = server_config(settings.model_copy(update=changes), StuckQueue())
    with listening(config) as port, socket.create_connection(("127.0.0.1", port), 30) as stalled:
        stalled.sendall(b"POST /concepts/tiny/tests HTTP/1.1\r\nContent-Length: 9000\r\n\r\n")
        assert stalled.recv(12) == b"HTTP/1.1 401"
        stalled.sendall(bytes(8000))
        url = f"http://127.0.0.1:{port}/explain?target=nothing"
        answer = httpx.post(url, content=photo, headers=BOSS, trust_env=False)
        assert_problem(answer, 422, "invalid_option")


@pytest.mark.slow
def test_headers_are_bounded_in_size_and_in_time(settings):
    config = server_config(settings.model_copy(update={"request_timeout": 1}), StuckQueue())
    config.timeout_keep_alive = 1
    with listening(config) as port, socket.create_connection(("127.0.0.1", port), 30) as stalled:
        stalled.sendall(b"GET /healthz HTTP/1.1\r\nHost: loc")
        assert stalled.recv(1) == b""
    with (
        listening(server_config(settings, StuckQueue())) as port,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        for _ in range(3):  # on one connection
            assert client.get("/healthz", headers={"Cookie": "x" * 60_000}).is_success
        refused = client.get("/healthz", headers={"Cookie": "x" * 5_000_000})
        assert_problem(refused, 431, "headers_too_large")
        assert client.get("/healthz").json() == {"status": "alive"}

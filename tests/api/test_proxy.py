"""Under a path prefix, with a real nginx where there is one; CORS; compression."""

import json
import re
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.api.support import (
    StuckQueue,
    assert_problem,
    encode,
    listening,
    make_bank,
    picture,
    serving,
    wait_until,
)
from tests.deploy.cluster import ROOT, find_program, free_port, job_when
from tokencx import Client
from tokencx.server import server_config
from tokencx_worker.serving.embedded import EmbeddedQueue

PHOTO = encode(picture())
needs_nginx = pytest.mark.skipif(not find_program("nginx"), reason="nginx is not installed")


@contextmanager
def behind_nginx(port, folder):
    """The public URL of the server on `port`, with the manual's own configuration."""
    block = re.search(r"```nginx\n(.+?)```", (ROOT / "docs/deployment.md").read_text(), re.S)[1]
    public = free_port()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off;"
        + "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
        + f"server {{ listen 127.0.0.1:{public}; {block.replace(':8000', f':{port}')} }} }}"
    )
    flags = ["-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"]
    nginx, url = subprocess.Popen([find_program("nginx"), *flags]), f"http://127.0.0.1:{public}/xai"

    def answers():
        assert nginx.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/readyz", trust_env=False).is_success

    try:
        wait_until(answers)
        yield url
    finally:
        nginx.kill()
        nginx.wait()


def check_every_url(client):
    """Follows each URL in each answer from the host's root, as a browser would."""
    job = client.post("/xai/jobs?target=0", files={"image": ('a_url":"/.png', PHOTO)})
    assert job_when(client, job.headers["location"])["state"] == "finished"
    explained = client.post("/xai/explain?target=0", content=PHOTO)
    waiting, seen = [job, explained, client.get("/xai/banks/tiny/classes/0")], {}
    while waiting:
        for url in set(re.findall(r'[a-z]_url":"([^"]+)', waiting.pop().text)) - set(seen):
            assert url.startswith("/xai/")
            seen[url] = client.get(url).raise_for_status()
            waiting += [seen[url]] if "json" in seen[url].headers["content-type"] else []
    assert len(seen) >= 4
    (line,) = map(json.loads, seen[job.json()["results_url"]].text.splitlines())
    assert "xai" not in line["path"]
    assert client.get("/xai/openapi.json").json()["servers"] == [{"url": "/xai"}]
    assert client.get("/xai/models/").headers["location"] == "/xai/models"
    assert client.get("/xai", follow_redirects=True).url.path == "/xai/"
    for page in ("/xai/", "/xai/docs"):
        answer = client.get(page)
        assert ("unsafe-inline" in answer.headers["content-security-policy"]) == ("docs" in page)
        for link in re.findall(r'(?:src|href)="([^"#]+)"', answer.text):
            client.get(answer.url.join(link)).raise_for_status()


@needs_nginx
def test_every_url_leads_somewhere_behind_nginx(settings, home, tiny, tmp_path):
    settings = settings.model_copy(update={"trust_proxy": True})
    make_bank(home, tiny, "first")
    with (
        listening(server_config(settings, EmbeddedQueue(settings))) as port,
        behind_nginx(port, tmp_path) as url,
        httpx.Client(base_url=url.removesuffix("/xai"), trust_env=False, timeout=60) as client,
    ):
        client.headers["Origin"] = url.removesuffix("/xai")
        check_every_url(client)
        assert client.post("/xai/explain", content=PHOTO + bytes(2**21)).is_success
        with Client(url) as own:
            assert own.explain(PHOTO).model == "tiny"


def test_a_request_in_the_style_of_a_default_nginx_is_refused_where_there_are_no_keys(settings):
    with (
        listening(server_config(settings, StuckQueue())) as port,
        socket.create_connection(("127.0.0.1", port)) as connection,
    ):
        connection.sendall(f"GET /banks HTTP/1.0\r\nHost: 127.0.0.1:{port}\r\n\r\n".encode())
        reply = connection.makefile("rb").read()
    assert reply.split()[1] == b"403" and b"TOKENCX_TRUST_PROXY" in reply


@pytest.mark.slow
def test_a_job_sent_through_a_proxy_is_located_under_its_prefix_and_stores_none(client):
    sent = {"X-Forwarded-Prefix": "/xai"}
    location = client.post("/jobs?target=0", files={"image": PHOTO}, headers=sent).headers[
        "location"
    ]
    assert location.startswith("/xai/jobs/")
    job_when(client, job := location.removeprefix("/xai"))
    assert '"exemplars_url":"/xai/banks/' in client.get(f"{job}/results", headers=sent).text
    assert '"exemplars_url":"/banks/' in client.get(f"{job}/results").text


@pytest.mark.slow
def test_every_url_leads_somewhere_under_a_prefix_that_the_proxy_keeps(settings, home, tiny):
    make_bank(home, tiny, "first")
    with serving(settings, path_prefix="/xai") as client:
        client.follow_redirects = False
        check_every_url(client)
        assert client.get("/healthz").is_success


@pytest.mark.parametrize(
    ("sent", "prefix"), [("/a/b/", "/a/b"), ("/a, /b", "/a/b"), ("/explain", "/explain"), ("/", "")]
)
def test_a_stripped_prefix_may_be_any_plain_path(client, sent, prefix):
    answer = client.post("/explain?target=0", content=PHOTO, headers={"X-Forwarded-Prefix": sent})
    assert answer.json()["explanations"][0]["concepts"][0]["exemplars_url"].startswith(
        f"{prefix}/banks/"
    )


@pytest.mark.parametrize("sent", ['/a"b', "/a//b", "/..", "https://a.example"])
def test_a_prefix_that_is_no_plain_path_is_refused(client, sent):
    answer = client.get("/models", headers={"X-Forwarded-Prefix": sent})
    assert_problem(answer, 400, "malformed_request", "X-Forwarded-Prefix")


def test_a_listed_page_may_ask_without_a_key_and_read_even_a_refusal(settings):
    origin = "http://localhost:8080"
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    changed = type(settings)(**dict(settings) | {"api_keys": "k", "cors_origins": f"{origin}/"})
    with serving(changed, StuckQueue()) as client:
        allowed = client.options("/explain", headers=asking | {"Origin": origin})
        other = client.options("/explain", headers=asking | {"Origin": "http://localhost:1"})
        refused = client.post("/explain", headers={"Origin": origin})
    assert (allowed.status_code, refused.status_code) == (200, 401)
    assert allowed.headers["access-control-allow-headers"] == "authorization"
    assert refused.headers["access-control-allow-origin"] == origin
    assert "access-control-allow-origin" not in other.headers


def test_large_answers_are_compressed_for_those_who_ask_and_pictures_never(client):
    def encoding(query, accepted="gzip"):
        answer = client.post(
            f"/explain?{query}", content=PHOTO, headers={"Accept-Encoding": accepted}
        )
        return answer.raise_for_status().headers.get("content-encoding")

    assert encoding("top_k=10") == "gzip"
    assert encoding("top_k=10", "identity") is encoding("format=png") is None
    assert "content-encoding" not in client.get("/healthz").headers

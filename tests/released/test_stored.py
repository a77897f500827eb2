"""What 0.1.0 stored opens whole, and gives the answers that 0.1.0 gave from it.

The tests go through the command line and HTTP, so that they outlive any move of private code.
When one fails, mend the code or add a migration: the files in `0.1.0/` never change.
"""

import base64
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import httpx
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.api.support import wait_until
from tests.deploy.cluster import RedisServer, find_program
from tokencx import Answer
from tokencx.cli import main
from tokencx_core.broker import wire

RELEASED = Path(__file__).parent / "0.1.0"
EXPECTED = json.loads((RELEASED / "expected.json").read_bytes())
REDIS = json.loads((RELEASED / "redis.json").read_bytes())
PHOTO = RELEASED / "stored" / "photos" / "shapes" / "disc" / "0.png"
NEUTRAL = "/srv/examples"  # where the examples say that they lie
# What depends on the moment or the settings, and sentences for people.
UNPINNED = {"timings_ms", "expires_at", "warnings", "detail", "stamp"}


def restore(folder):
    """A copy of the examples, and the environment of a user who has them there."""
    shutil.copytree(RELEASED / "stored", folder, dirs_exist_ok=True)
    for empty in EXPECTED["empty folders"]:
        (folder / empty).mkdir(parents=True, exist_ok=True)  # git keeps none
    for job in folder.glob("home/jobs/*/job.json"):
        job.write_text(job.read_text("utf-8").replace(NEUTRAL, folder.as_posix()), "utf-8")
    return {
        "TOKENCX_HOME": str(folder / "home"),
        "TOKENCX_IMAGE_ROOTS": str(folder / "photos"),
        "TOKENCX_DEVICE": "cpu",
        "TOKENCX_PRECISION": "exact",
        "TOKENCX_JOB_RETENTION": "1e10",
    }


@contextmanager
def running(line, variables, log):
    ambient = {name: value for name, value in os.environ.items() if "TOKENCX_" not in name}
    with log.open("wb") as file:
        command = [sys.executable, "-m", "tokencx", *line.split()]
        process = subprocess.Popen(command, env=ambient | variables, stderr=file)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A client of `tokencx serve`, whose answers say /srv/examples for the copy's folder."""
    folder = tmp_path_factory.mktemp("released").resolve()
    log = folder / "server.log"

    def ask(url):
        is_post = url.startswith("/explain")
        response = http.post(url, content=PHOTO.read_bytes()) if is_post else http.get(url)
        assert response.status_code == 200, response.text
        text, kind = response.text.replace(str(folder), NEUTRAL), response.headers["content-type"]
        if "ndjson" in kind:
            return [json.loads(line) for line in text.splitlines()]
        return json.loads(text) if "json" in kind else hashlib.sha256(response.content).hexdigest()

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"http://127\.0\.0\.1:[0-9]+", log.read_text())

    with running("serve --port 0 --models added,probed", restore(folder), log) as process:
        wait_until(address)
        with httpx.Client(base_url=address()[0], timeout=120) as http:
            wait_until(lambda: '"loading"' not in http.get("/models").text)
            ask.http = http
            yield ask


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in a copy of the examples, and gives what it printed."""
    for name, value in restore(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)

    def run(line):
        code, printed = main(line.split()), capsys.readouterr()
        assert code == 0, printed.err
        return printed

    return run


def assert_holds(now, was, place=""):
    """`now` has all that `was` has. Numbers may differ as they do between processors."""
    if isinstance(was, dict):
        for key in was.keys() - UNPINNED:
            assert key in now, f"{place}.{key} is gone"
            assert_holds(now[key], was[key], f"{place}.{key}")
    elif isinstance(was, list):
        assert len(now) == len(was), place
        for at, (new, old) in enumerate(zip(now, was, strict=True)):
            assert_holds(new, old, f"{place}[{at}]")
    else:
        assert now == (pytest.approx(was, 2e-3, 2e-3) if isinstance(was, float) else was), place


def stored_json(name):
    return json.loads((RELEASED / "stored" / name).read_bytes())


def made_by(start):
    return next(line for line in EXPECTED["commands"]["made by"] if start in line)


@pytest.mark.parametrize("subject", EXPECTED["answers"])
def test_a_server_answers_from_it_as_the_release_did(server, subject):
    for url, was in EXPECTED["answers"][subject].items():
        assert_holds(server(url), was, url)


@pytest.mark.parametrize("kind", EXPECTED["unfinished jobs"])
def test_a_job_that_a_kill_left_unfinished_is_finished(server, kind):
    was = EXPECTED["unfinished jobs"][kind]
    wait_until(lambda: server(was["url"])["ended_at"])
    assert server(was["url"])["state"] == "finished"
    assert_holds(server(f"{was['url']}/results"), was["results"])
    if kind == "build":  # its draft held that class
        resumed = server("/banks/added/classes/0?bank=resumed")
        assert_holds(resumed["diagnostics"], was["first class"])
        assert server("/banks/added/classes/1?bank=resumed")["has_basis"]
    elif kind == "concept_test":
        assert server(f"{was['url']}/report?format=json")["concepts"][0]["name"] == "stripes"
    else:
        assert server.http.get(f"{was['url']}/images/1").headers["content-type"] == "image/jpeg"


def test_the_routes_outside_the_description_are_there(server):
    for path in ("/", "/docs", "/openapi.json", "/web/access"):
        assert server.http.get(path).status_code == 200, path
    assert server.http.post("/web/preview", content=PHOTO.read_bytes()).status_code == 200


def test_the_lists_show_every_model_bank_and_concept(command):
    for line, was in EXPECTED["printed"].items():
        now = json.loads(command(line).out)
        if "models" in now:
            now["models"] = [model for model in now["models"] if not model["built_in"]]
        assert_holds(now, was, line)
    assert command("banks verify --model added").out.count(": ok") == 5


def test_a_bank_can_be_imported_elsewhere(command):
    assert "2 classes" in command("banks import home/banks/added/place --name copy").out


@pytest.mark.parametrize(
    ("folder", "ledger"), [("evaluation", "scores.jsonl"), ("place-evaluation", "run.json")]
)
def test_an_evaluation_is_reported_and_nothing_is_computed_again(command, folder, ledger):
    before = Path(folder, ledger).read_bytes()
    for flag in ("--report-only", ""):
        Path(folder, "results.json").unlink()
        command(f"{made_by(f'--out {folder}')} {flag}")
        results = json.loads(Path(folder, "results.json").read_bytes())
        assert_holds(results, stored_json(f"{folder}/results.json"))
        assert Path(folder, ledger).read_bytes() == before


def test_a_folder_run_is_read_and_taken_up_again(command):
    corrected = Path("folder-run/labelme/disc/0.json")
    corrected.write_text('{"version": "6.0.0", "shapes": []}')
    before = set(Path("folder-run").rglob("*.json"))

    printed = command(EXPECTED["commands"]["folder run"])

    if version("tokencx") == "0.1.0":  # another version computes anew, on purpose
        assert "2 from an earlier run" in printed.err
    for name, line in zip(("0.png", "0.png-2"), printed.out.splitlines(), strict=True):
        was = stored_json(f"folder-run/{name}.json")
        assert_holds(json.loads(line), was)
        assert Answer.model_validate(was).regions()
    assert set(Path("folder-run").rglob("*.json")) == before
    assert json.loads(corrected.read_text())["shapes"] == []


def test_a_token_file_encodes_more_photos_and_its_run_answers(command):
    command("tokens encode photos/shapes --like shapes.safetensors --out again.safetensors")
    was, now = load_file("shapes.safetensors"), load_file("again.safetensors")
    assert sorted(now["tokens"].tolist()) == sorted(was["tokens"].tolist())

    weights = Path("token-run/extractor.safetensors").read_bytes()
    command(made_by("tokens train"))
    assert Path("token-run/extractor.safetensors").read_bytes() == weights
    command(f"{made_by('tokens concepts')} --photos photos/shapes --out asked")
    now = json.loads(Path("asked/concepts.json").read_bytes())
    assert_holds(now["concepts"], stored_json("token-run/concepts.json")["concepts"])


def message(data):
    """A message's tree and arrays, read as 0.1.0 reads them."""
    end = 6 + int.from_bytes(data[2:6], "little")

    def build(node):
        if node["is"] != "array":
            return node
        count = np.prod(node["shape"])
        return np.frombuffer(data, node["dtype"], count, end + node["start"]).tolist()

    return [int.from_bytes(data[:2], "little"), json.loads(data[6:end], object_hook=build)]


@pytest.mark.parametrize("name", ["task", "outcome", "statuses", "error"])
def test_a_redis_message_is_read_and_written_again_with_the_same_tags(name):
    data = base64.b64decode(REDIS[name])
    assert_holds(message(wire.pack(wire.unpack(data))), message(data))


def test_a_worker_answers_a_task_that_waits_in_redis(tmp_path):
    if not find_program("redis-server", "valkey-server"):
        pytest.skip("there is no redis-server; `make redis` installs one")
    with RedisServer(tmp_path / "redis") as redis:
        for verb, key, *words in REDIS["waiting"]:
            redis.client.execute_command(verb, key, *map(base64.b64decode, words))
        variables = restore(tmp_path) | {"TOKENCX_REDIS_URL": redis.url}
        with running("worker --models added", variables, tmp_path / "worker.log"):
            wait_until(lambda: redis.client.exists(REDIS["replies"]))
        _, _, reply = redis.client.lpop(REDIS["replies"]).partition(b" ")
    was = message(base64.b64decode(REDIS["outcome"]))
    del was[1]["compute_ms"]
    assert_holds(message(reply), was)

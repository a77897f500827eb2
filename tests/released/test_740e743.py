"""What commit 740e743 stored opens whole, and gives the answers that it gave then."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from safetensors.numpy import load_file

from tests.api.support import wait_until
from tests.released.examples import Examples, asker, assert_holds
from tokencx import Answer
from tokencx.cli import main

EXAMPLES = Examples("740e743")
EXPECTED = EXAMPLES.expected
PHOTO = EXAMPLES.stored / "photos" / "shapes" / "disc" / "0.png"

pytestmark = pytest.mark.slow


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

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"http://127\.0\.0\.1:[0-9]+", log.read_text())

    with running("serve --port 0 --models added,probed", EXAMPLES.restore(folder), log) as process:
        wait_until(address)
        with httpx.Client(base_url=address()[0], timeout=120) as http:
            wait_until(lambda: '"loading"' not in http.get("/models").text)
            yield asker(http, folder, PHOTO)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in a copy of the examples, and gives what it printed."""
    for name, value in EXAMPLES.restore(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)

    def run(line):
        code, printed = main(line.split()), capsys.readouterr()
        assert code == 0, printed.err
        return printed

    return run


def stored_json(name):
    return json.loads((EXAMPLES.stored / name).read_bytes())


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

import csv
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.api.support import explain, listening, make_bank, picture, saliency, serving
from tokencx.cli import main
from tokencx_api.app import create_app
from tokencx_worker.explainer.batches import BatchExplainer
from tokencx_worker.serving.embedded import EmbeddedQueue


@pytest.fixture
def run(home, tiny, tmp_path, monkeypatch, capsys):
    """Runs the command beside two folders of photos: exit code, answers, lines on stderr."""
    make_bank(home, tiny, "first")
    monkeypatch.setenv("TOKENCX_HOME", str(home))
    monkeypatch.setenv("TOKENCX_MODELS", "tiny")
    monkeypatch.setenv("TOKENCX_DEVICE", "cpu")
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["a/deep/x.jpg", "a/x.jpg", "a/x.png", "b/X.jpg"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed, (100 + seed, 80)).save(name)

    def run(*arguments):
        code = main(["explain", *arguments])
        printed = capsys.readouterr()
        return code, [json.loads(line) for line in printed.out.splitlines()], printed.err

    return run


@pytest.fixture(params=["here", "through a server"])
def where(request, settings):
    if request.param == "here":
        yield []
    else:
        with listening(create_app(settings, EmbeddedQueue(settings))) as port:
            yield ["--url", f"127.0.0.1:{port}"]


@pytest.mark.slow
def test_each_photo_gets_the_routes_answer_and_files_of_its_own(run, where, settings, tmp_path):
    code, answers, _ = run("a", "b", "a/x.jpg", "--target", "tench", "--out", "out", *where)

    assert code == 0
    assert [a["path"] for a in answers] == ["a/deep/x.jpg", "a/x.jpg", "a/x.png", "b/X.jpg"]
    with serving(settings) as client:
        for answer in answers:
            name = answer["path"]  # each folder's results lie in a folder of its name
            expected = explain(client, (tmp_path / answer["path"]).read_bytes(), target=0)
            assert answer["image"] == expected["image"]
            np.testing.assert_allclose(saliency(answer), saliency(expected), atol=5e-3)
            assert json.loads((tmp_path / f"out/{name}.json").read_text()) == answer
            with Image.open(f"out/{name}.png") as sheet:
                sheet.verify()


def test_bad_photos_are_reported_and_skipped(run, where, tmp_path):
    (tmp_path / "a/cut.jpg").write_bytes((tmp_path / "a/x.jpg").read_bytes()[:-400])
    (tmp_path / "a/empty.jpg").touch()
    (tmp_path / "a/text\n.jpg").write_text("hello")

    code, answers, said = run("a", "gone.jpg", *where)

    assert (code, len(answers)) == (1, 3)
    named = [line.split(": ")[1] for line in said.splitlines() if line.startswith("error: ")]
    assert named == ["gone.jpg", "a/cut.jpg", "a/empty.jpg", "a/text\\n.jpg"]


@pytest.mark.parametrize(
    "option", [("--target", "unicorn"), ("--bank", "third"), ("--model", "resnet")]
)
def test_a_bad_option_ends_the_run_with_one_error(run, where, option):
    code, answers, said = run("a", *option, *where)
    assert (code, answers, said.count("error: ")) == (1, [], 1)
    assert option[1] in said.splitlines()[-1]


def test_results_beside_the_photos_replace_no_file_of_the_users(run, tmp_path):
    (tmp_path / "b/X.jpg.json").write_text('{"mine": 1}')
    for _ in range(2):
        code, answers, _ = run("b", "--out", "b")
        assert (code, len(answers)) == (0, 1)
    names = {path.name for path in (tmp_path / "b").iterdir()}
    assert names == {"X.jpg", "X.jpg.json", "X.jpg-2.json", "X.jpg-2.png", "tokencx-scores.csv"}
    assert (tmp_path / "b/X.jpg.json").read_text() == '{"mine": 1}'


@pytest.mark.parametrize("mine", ['{"path":"x.png","label":"cat"}', "its own printed line"])
def test_a_json_of_the_users_hides_no_photo_and_is_never_replaced(run, tmp_path, mine):
    if not mine.startswith("{"):
        mine = json.dumps(run("a/x.png")[1][0], separators=(",", ":"))
    for name in "x.json", "x.jpg.json":
        (tmp_path / "a" / name).write_text(mine)
    for _ in range(2):
        assert [a["path"] for a in run("a", "--out", "a")[1]][1:] == ["a/x.jpg", "a/x.png"]
    assert {(tmp_path / "a" / name).read_text() for name in ("x.json", "x.jpg.json")} == {mine}


def test_photos_named_one_by_one_get_their_folders_only_if_their_names_clash(run, tmp_path):
    run("a/x.png", "b/X.jpg", "--out", "apart", "--format", "json")
    run("a/x.jpg", "b/X.jpg", "--out", "alike", "--format", "json")
    found = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("a?*/**/*.json"))
    assert found == [
        "alike/a/x.jpg.json",
        "alike/b/X.jpg.json",
        "apart/X.jpg.json",
        "apart/x.png.json",
    ]


@pytest.mark.slow
def test_the_longest_names_and_those_that_are_not_utf_8_get_every_result(run, tmp_path):
    names = [f"{'x' * 250}{end}.jpg" for end in ("", "1")] + ["é" * 125 + ".jpg"]
    names += map(os.fsdecode, (b"caf\xe9.jpg", b"caf\xe8.jpg"))
    for name in names:
        shutil.copy("b/X.jpg", f"b/{name}")
    for resumed in "", " (6 from":
        code, _, said = run("b", "--out", "b", "--format", "png,labelme,coco,cvat,label_studio")
        assert (code, f"6 of 6 photos into b{resumed}" in said) == (0, True)
    assert [len([*tmp_path.glob(own)]) for own in ("b/*.png", "b/labelme/*")] == [6, 6]
    images = json.loads((tmp_path / "b/tokencx-coco.json").read_text())["images"]
    assert len({image["file_name"] for image in images}) == 6


def test_a_list_stands_for_its_photos_and_an_absent_one_is_skipped(run, tmp_path):
    (tmp_path / "some.txt").write_text("b/X.jpg\na/gone.jpg\na/x.png\n")
    code, answers, _ = run("some.txt", "--out", "out")
    assert (code, [answer["path"] for answer in answers]) == (1, ["b/X.jpg", "a/x.png"])
    assert (tmp_path / "out/b/X.jpg.json").exists()
    with (tmp_path / "out/tokencx-skipped.csv").open(encoding="utf-8-sig") as file:
        assert [row["path"] for row in csv.DictReader(file)] == ["a/gone.jpg"]


def test_more_photos_than_the_queue_holds_are_all_explained(run, monkeypatch):
    monkeypatch.setenv("TOKENCX_MAX_QUEUE", "1")
    code, answers, _ = run("a", "b", "--top-k", "2")
    assert (code, [len(answer["explanations"]) for answer in answers]) == (0, [2] * 4)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Missing argument"),
        (["a", "--top-k", "x"], "--top-k"),
        (["a", "--top-k", "11"], "--top-k"),
        (["a", "--out", "a/x.jpg"], "a/x.jpg"),
        (["a", "--url", "http://127.0.0.1:x"], "URL"),
        (["a", "--format", "coco"], "--out"),
        (["a", "--out", "o", "--format", "yolo"], "yolo"),
        (["a", "--threshold", "50"], "threshold"),
        (["home"], "no photos"),
    ],
)
def test_a_mistake_is_one_line(run, arguments, words):
    code, _, said = run(*arguments)
    (line,) = said.splitlines()
    assert code != 0
    assert words in line


def test_a_server_that_is_not_there_is_one_line(run):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        code, _, said = run("a", "--url", f"http://127.0.0.1:{unused.getsockname()[1]}")
    (line,) = said.splitlines()
    assert code == 1
    assert "No answer from" in line


SECOND_MODEL_LOADS_FOREVER = """
import sys, torch
from tokencx.cli import main
from tokencx_worker.models import loaded

def load_network(home, spec, real=loaded.load_network):
    while spec.name != "tiny":
        torch.ones(64, 64).sum()
    return real(home, spec)

loaded.load_network = load_network
sys.exit(main())
"""


@pytest.mark.slow
def test_the_command_ends_cleanly_while_another_model_still_loads(run, monkeypatch):
    monkeypatch.setenv("TOKENCX_MODELS", "tiny,vit_b16_orig")
    command = [sys.executable, "-c", SECOND_MODEL_LOADS_FOREVER, "explain", "b"]
    assert json.loads(subprocess.check_output(command))["model"] == "tiny"


@pytest.mark.slow
def test_contributions_and_versus_reach_the_table_and_the_terminal(run, where):
    asked = "a/x.jpg", "--target", "tench", "--out", "out", "--format", "json", *where
    run(*asked)
    _, (answer,), said = run(*asked, "--contributions", "--versus", "goldfish")

    (found,) = answer["explanations"]
    assert "earlier run" not in said and found["summary"] in said.splitlines()
    with Path("out/tokencx-scores.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["contribution"]) for row in rows] == [
        concept["contribution"] for concept in found["concepts"]
    ]
    assert {(row["versus_label"], row["summary"]) for row in rows} == {
        ("goldfish", found["summary"])
    }


@pytest.mark.slow
def test_a_slow_methods_photos_do_not_use_up_each_others_time(run, where, monkeypatch):
    seen, real = [], BatchExplainer.run

    def counted(explainer, tasks):
        seen.append([task.deadline for task in tasks])
        return real(explainer, tasks)

    monkeypatch.setattr(BatchExplainer, "run", counted)
    assert run("a", "--method", "smoothgrad", *where)[0] == 0
    assert seen == [[None]] * 3

"""The manual's Python examples run as written, against a server of the model `tiny`."""

import json
from pathlib import Path

import pytest
from PIL import Image

import tokencx
from tests.api.support import listening, make_bank, picture, wait_until
from tests.manual import PAGES, ROOT, blocks, needs_fiftyone
from tests.notebook.manual import notebook_setting
from tokencx_api.app import create_app
from tokencx_worker.features.tokens.inputs.file import read_tokens
from tokencx_worker.serving.embedded import EmbeddedQueue


def run_examples(page):
    """In order and with shared variables, as in a notebook. Returns those variables."""
    variables = {"__name__": "__main__"}
    if page.name == "notebook.md":
        variables |= notebook_setting()
    for number, example in enumerate(blocks(page, "python"), start=1):
        if not needs_fiftyone(example):
            exec(compile(example, f"{page.name}, example {number}", "exec"), variables)
    return variables


@pytest.fixture(autouse=True)
def readers_folder(home, tmp_path, monkeypatch):
    """The files that the examples name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENCX_HOME", str(home))
    Path("photos").mkdir()
    for seed, name in enumerate(["photo.jpg", "photos/a.jpg", "photos/b.jpg"]):
        picture(seed).save(name)


@pytest.fixture
def server(settings, tiny, monkeypatch):
    make_bank(settings.home, tiny, "first")
    with listening(create_app(settings, EmbeddedQueue(settings))) as port:
        monkeypatch.setenv("TOKENCX_URL", f"http://127.0.0.1:{port}")
        with tokencx.Client() as client:
            wait_until(lambda: client.models()[0].state != "loading")
            yield client


def check_python(made):
    assert len(made["answer"].explanations) == 2
    assert made["heat"].shape == (100, 150)
    assert Image.open("sheet.png").format == "PNG"
    assert [answer.model for answer in made["answers"]] == ["tiny", "tiny"]
    assert made["bank"].basis(566).shape == (768, 6)


def check_tokens(_):
    written = read_tokens(Path("generated.safetensors"))
    assert list(written.concepts) == ["male doctor", "female doctor"]


def check_notebook(made):
    assert made["answer"].explanations[0].concept_source == "bank"
    assert Path("audit/report.html").is_file()
    assert type(made["repaired"]) is type(made["model"])


CHECKS = {"python.md": check_python, "notebook.md": check_notebook, "tokens.md": check_tokens}
WITH_EXAMPLES = [page for page in PAGES if not all(map(needs_fiftyone, blocks(page, "python")))]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_python_examples_run(page, server):
    made = run_examples(page)
    CHECKS.get(page.name, lambda _: None)(made)


def assert_has_the_fields(real, shown):
    if isinstance(shown, dict):
        for name, value in shown.items():
            assert_has_the_fields(real[name], value)
    elif isinstance(shown, list) and shown:
        assert_has_the_fields(real[0], shown[0])


def test_a_real_answer_has_the_fields_that_the_first_page_shows(server):
    shown = json.loads(blocks(ROOT / "docs/first-steps.md", "json")[0])
    assert_has_the_fields(json.loads(server.export("photo.jpg", "json", target="tench")), shown)

"""The slim distribution, without installing it: `make check-install` does that."""

import json
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

from tests.api.support import listening, make_bank, picture
from tokencx_api.app import create_app
from tokencx_core import VERSION
from tokencx_worker.serving.embedded import EmbeddedQueue

ROOT = Path(__file__).parents[2]
WHOLE = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
SLIM_FILE = tomllib.loads((ROOT / "packaging/slim/pyproject.toml").read_text("utf-8"))
SLIM = SLIM_FILE["project"]
WITH_API = SLIM["dependencies"] + SLIM["optional-dependencies"]["api"]

# Runs command lines where the modules in `absent` cannot be imported, then some Python.
PROGRAM = """
import contextlib, io, json, sys
absent, lines, code = json.load(sys.stdin)
sys.modules.update(dict.fromkeys(set(absent) - set(sys.modules)))
from tokencx.cli import main
said = {}
for line in lines:
    with contextlib.redirect_stderr(io.StringIO()) as text:
        said[line] = main(line.split()), text.getvalue()
exec(code)
print(json.dumps(said))
"""
NEED_TORCH = [
    "serve --port 0",
    "worker",
    "build-worker",
    "explain a.png",
    "evaluate . --model tiny --out out",
    "banks build . --model tiny --name new",
    "banks index . --model tiny",
    "models add new --from source",
    "models probe tiny .",
    "concepts test --model tiny --target 0 --images . --concept a=. --random . --out out",
    "tokens from-vit . --model tiny --out out",
    "tokens concepts run",
]
NEED_THE_API = ["banks list", "banks verify", "concepts list", "label-studio config 0"]


def test_the_two_distributions_list_the_same_requirements():
    left_out = SLIM_FILE["tool"]["tokencx"]["left-out"]
    names = {line: Requirement(line).name for line in WHOLE["dependencies"]}
    assert set(left_out) <= set(names.values())
    shared = [line for line, name in names.items() if name not in left_out]
    assert sorted(WITH_API) == sorted(shared), "change packaging/slim/pyproject.toml too"
    for extra in SLIM["optional-dependencies"].keys() - {"api", "fiftyone"}:
        assert SLIM["optional-dependencies"][extra] == WHOLE["optional-dependencies"][extra]


def test_the_two_distributions_and_the_source_have_one_version():
    assert WHOLE["version"] == VERSION
    for key in ("version", "requires-python", "license", "scripts"):
        assert SLIM[key] == WHOLE[key]


def brought_by(lines, extras=("",)):
    """The distributions that pip would install for these requirements."""
    for needed in map(Requirement, lines):
        if not needed.marker or any(needed.marker.evaluate({"extra": each}) for each in extras):
            yield canonicalize_name(needed.name)
            yield from brought_by(metadata.requires(needed.name) or (), ("", *needed.extras))


@pytest.fixture
def with_only(home, tmp_path, monkeypatch):
    """Runs in a process that can import tokencx and these requirements, and nothing else."""
    monkeypatch.setenv("TOKENCX_HOME", str(home))
    monkeypatch.setenv("TOKENCX_MODELS", "tiny")
    picture().save(tmp_path / "a.png")

    def run(requirements, lines, code=""):
        there = {"tokencx", *brought_by(requirements)}
        modules = metadata.packages_distributions().items()
        absent = [name for name, of in modules if not there & {*map(canonicalize_name, of)}]
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM],
            input=json.dumps([absent, lines, code]),
            capture_output=True,
            text=True,
            cwd=tmp_path,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run


def assert_refused(said, lines, words):
    for line in lines:
        code, error = said.pop(line)
        assert (code, error.count("\n")) == (1, 1), (line, error)
        assert words in error, line


@pytest.mark.slow
def test_the_slim_install_explains_through_a_server_and_says_what_the_rest_needs(
    with_only, settings, tiny, tmp_path
):
    make_bank(settings.home, tiny, "first")
    with listening(create_app(settings, EmbeddedQueue(settings))) as port:
        url = f"http://127.0.0.1:{port}"
        formats = "png,coco,cvat,labelme,label_studio"
        work = [
            f"explain a.png --url {url} --target 0 --out run --format {formats}",
            f"label-studio config 0 --regions concepts --url {url}",
            "models list",
            "--help",
            "--version",
        ]
        client = (
            f"import tokencx; answer = tokencx.Client({url!r}).explain('a.png', target=0);"
            "assert answer.regions(min_probability=0)[0].mask.polygons();"
            "answer.picture().save('sheet.png')"
        )
        said = with_only(SLIM["dependencies"], [*work, *NEED_TORCH, *NEED_THE_API, "api"], client)

    assert_refused(said, NEED_TORCH, "needs torch")
    assert_refused(said, [*NEED_THE_API, "api"], "packaging/slim[api]")
    assert not [(line, error) for line, (code, error) in said.items() if code]
    assert Image.open(tmp_path / "sheet.png").size == Image.open(tmp_path / "run/a.png.png").size


@pytest.mark.slow
def test_the_api_extra_has_all_that_the_api_imports(with_only, home, tiny):
    make_bank(home, tiny, "first")
    every_module = (
        "import pkgutil\n"
        "for name in ('tokencx_api', 'tokencx_bank_store', 'tokencx_core'):\n"
        "    for each in pkgutil.walk_packages(__import__(name).__path__, name + '.'):\n"
        "        __import__(each.name)\n"
        "import tokencx.server, tokencx_api.openapi; tokencx_api.openapi.document()"
    )
    said = with_only(WITH_API, NEED_TORCH + NEED_THE_API, every_module)

    assert_refused(said, NEED_TORCH, "needs torch")
    assert not [(line, error) for line, (code, error) in said.items() if code]

from typing import get_args

import pytest

from tests.deploy.cluster import class_photos
from tokencx.cli import main
from tokencx_bank_store import BankStore
from tokencx_core.recipes import RecipeName
from tokencx_worker.engine.concepts.recipes import RECIPES


@pytest.fixture
def build(home, tmp_path):
    photos = class_photos(tmp_path / "photos", 2, 3)
    (photos / "1" / "[bold]cut.jpg").write_bytes((photos / "1" / "0.jpg").read_bytes()[:900])
    command = ["banks", "build", str(photos), "--model", "tiny", "--name", "mine"]
    return lambda *flags: main([*command, "--home", str(home), *flags])


def test_every_recipe_of_the_engine_can_be_named():
    assert set(get_args(RecipeName)) == set(RECIPES)


@pytest.mark.parametrize(
    ("flags", "recipe"), [((), "smooth_parts"), (("--recipe", "balanced"), "balanced")]
)
def test_a_build_reports_its_progress_and_records_its_recipe(
    build, home, tiny, capsys, monkeypatch, flags, recipe
):
    monkeypatch.setattr("tokencx.cli.terminal.LINE_EVERY_S", 0)
    assert build("--activate", "--rank", "2", *flags) == 0
    printed = capsys.readouterr()
    assert printed.out == "Built mine for tiny: 2 classes at rank 2.\n"
    assert "[bold]cut.jpg" in printed.err
    assert "7 of 7 photos (goldfish" in printed.err
    assert BankStore(home).open(tiny).recipe == recipe


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(("--rank", "129"), "128"), (("--per-class", "0"), "1 or more"), (("--recipe", "x"), "parts")],
)
def test_a_bad_flag_is_one_line(build, capsys, flags, cause):
    assert build(*flags) != 0
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert cause in line

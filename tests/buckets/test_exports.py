"""Exports of banks and models, on disk. `test_s3.py` sends them through a bucket."""

import json

import pytest

from tests.api.support import make_bank
from tokencx.cli import main
from tokencx_bank_store import BankStore, ConceptNames
from tokencx_bank_store.paths import companion_folder
from tokencx_core.catalog import find_model


@pytest.fixture
def run(home, tiny, tmp_path, monkeypatch, capsys):
    """Runs a command beside `home`, whose model has the bank `first` with a name and a crop."""
    bank = make_bank(home, tiny, "first")
    ConceptNames(home).give("tiny", bank, 0, 1, "nageoire à rayons")
    (crops := companion_folder(home / "banks/tiny", "_crops", bank)).mkdir(parents=True)
    (crops / "0.zip").write_bytes(b"pictures")
    monkeypatch.chdir(tmp_path)

    def run(line, home="home", code=0):
        assert main([*line.split(), "--home", home]) == code, capsys.readouterr().err
        return "".join(capsys.readouterr())

    return run


def names(home, model="tiny"):
    store = BankStore(home)
    return ConceptNames(home).of_bank(model, store.verify(find_model(home, model), "first"))


def test_a_model_arrives_under_a_new_name_and_pictures_only_if_asked(run, tmp_path):
    run("models export tiny plain")
    run("models export tiny pictured --crops")
    assert not [*tmp_path.glob("plain/**/0.zip")]
    assert "renamed/first: 2 classes, rank 3, active" in run(
        "models import pictured --name renamed", "other"
    )
    assert names(tmp_path / "other", "renamed") == {0: {1: "nageoire à rayons"}}
    assert [file.read_bytes() for file in tmp_path.glob("other/**/0.zip")] == [b"pictures"]
    assert not [*tmp_path.glob("other/.import*")]


def test_importing_again_adds_new_names_and_replaces_none(run, home, tiny, tmp_path):
    run("models export tiny model")
    run("models import model", "other")
    bank, other = BankStore(home).open(tiny, "first"), tmp_path / "other"
    ConceptNames(other).give("tiny", bank, 0, 1, "theirs")
    run("banks export first bank")
    ConceptNames(home).give("tiny", bank, 0, 2, "tail")
    run("banks export first bank")
    assert "keep it (1 in all)" in run("banks import bank", "other")
    assert names(other) == {0: {1: "theirs", 2: "tail"}}


def test_an_export_replaces_nothing_else(run, home, tiny):
    make_bank(home, tiny, "second", rank=2)
    run("banks export first bank")
    assert "is in use" in run("banks export second bank", code=1)
    assert "is in use" in run("models export tiny home", code=1)
    assert "another bank 'second'" in run("banks import bank --name second", code=1)
    assert "banks import" in run("models import bank", code=1)


def test_a_damaged_export_imports_nothing(run, tmp_path):
    run("models export tiny model")
    manifest = json.loads((file := tmp_path / "model/tokencx-export.json").read_text())
    for change in ({"format_version": 2}, {"files": {"../home/x": ""}}, {"banks": ["../x"]}):
        file.write_text(json.dumps(manifest | change))
        assert "is damaged" in run("models import model", "other", code=1)
    file.write_text(json.dumps(manifest))
    (weights := tmp_path / "model/model/model.safetensors").write_bytes(b"cut")
    assert "does not match its checksum" in run("models import model", "other", code=1)
    weights.unlink()
    assert "is missing" in run("models import model", "other", code=1)
    assert not (tmp_path / "other/models").exists()
    run("models export tiny model")
    run("models import model", "other")

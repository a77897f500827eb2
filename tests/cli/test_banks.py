import json

import pytest
from typer.testing import CliRunner

from tests.bank_store.hub import serving
from tests.bank_store.published import flip_a_bit, write_dataset, write_published
from tokencx.cli.banks import app
from tokencx_core.errors import InvalidBank, InvalidOption, NotFound, UnknownBank


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENCX_HOME", str(tmp_path / "home"))
    return write_dataset(tmp_path / "dataset")


def banks(*arguments):
    result = CliRunner().invoke(app, [str(word) for word in arguments], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def listed(model):
    rows = json.loads(banks("list", "--json", "--model", model))["banks"]
    return {row["name"]: row for row in rows}


def test_pull_fetches_both_published_banks(dataset, monkeypatch):
    with serving(dataset, monkeypatch):
        assert banks("pull").splitlines() == [
            "vit_b16/published: 3 classes, rank 8, active",
            "deit_b16_distilled/published: 2 classes, rank 4, active",
        ]
    row = banks("list").splitlines()[1]
    assert row.split() == ["vit_b16", "published", "yes", "3", "8", "9", "token_cx", "published"]


@pytest.mark.slow
def test_every_command_takes_another_home(dataset, tmp_path, monkeypatch):
    home = "--home", tmp_path / "other"
    with serving(dataset, monkeypatch):
        banks("pull", *home)
    banks("import", dataset, *home)
    banks("activate", "imported", "--model", "vit_b16", *home)
    assert "vit_b16/imported: ok" in banks("verify", *home)
    assert "imported   yes" in banks("list", *home)
    assert not (tmp_path / "home").exists()


def test_import_infers_the_model_and_activate_switches(dataset):
    banks("import", dataset)
    assert "not active" in banks("import", dataset / "banks/vit_b16", "--name", "second")
    banks("activate", "second")
    assert [row["active"] for row in listed("vit_b16").values()] == [False, True]
    with pytest.raises(InvalidOption, match="--model"):
        banks("activate", "imported")
    banks("activate", "imported", "--model", "vit_b16")
    assert listed("vit_b16")["imported"]["active"]
    banks("import", dataset, "--model", "vit_b16", "--name", "third", "--activate")
    assert listed("vit_b16")["third"]["active"]


def test_a_bank_that_names_no_model_needs_the_option(dataset, tmp_path):
    folder = write_published(tmp_path / "anonymous", model_id=None)
    with pytest.raises(InvalidOption, match="--model"):
        banks("import", folder)
    assert "vit_b16/imported" in banks("import", folder, "--model", "vit_b16")


@pytest.mark.slow
def test_a_damaged_bank_fails_verify_and_is_still_listed(dataset, tmp_path):
    banks("import", dataset)
    assert "vit_b16/imported: ok" in banks("verify")
    flip_a_bit(tmp_path / "home/banks/vit_b16/imported/bases.safetensors")
    with pytest.raises(InvalidBank, match="checksum"):
        banks("verify")
    assert "checksum" in listed("vit_b16")["imported"]["error"]
    assert "(unusable)" in banks("list")


def test_mistakes_are_our_own_errors(dataset):
    with pytest.raises(UnknownBank):
        banks("activate", "nothing")
    with pytest.raises(NotFound):
        banks("import", dataset / "nothing")
    with pytest.raises(InvalidBank, match=r"no bases\.safetensors"):
        banks("import", dataset / "checksums")

"""Every command that takes photos understands the same data set."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.api.support import picture
from tokencx.cli import main
from tokencx_bank_store import BankStore
from tokencx_core.catalog import find_model
from tokencx_worker.features.tokens.inputs.file import read_tokens

ODD = [os.fsdecode(name) for name in (b"caf\xe8.png", b"caf\xe9.png")]


@pytest.fixture
def run(home, tmp_path, monkeypatch, capsys):
    """Beside a Kaggle contest: twelve photos of two classes, a table of ids, and test photos."""
    monkeypatch.setenv("TOKENCX_HOME", str(home))
    monkeypatch.setenv("TOKENCX_DEVICE", "cpu")
    monkeypatch.chdir(tmp_path)
    for folder in "contest/train_images", "contest/test_images", "more/tench":
        Path(folder).mkdir(parents=True)
    for number in range(12):
        picture(number).save(f"contest/train_images/{number}.png")
    picture(20).save("contest/test_images/0.png")
    for seed, name in enumerate(ODD):
        picture(30 + seed).save(f"more/tench/{name}")
    rows = "".join(f"{number},{('tench', 'church')[number % 2]}\n" for number in range(12))
    Path("contest/train.csv").write_text(f"id,label\n{rows}")

    def run(line):
        code, printed = main(line.split()), capsys.readouterr()
        assert code == 0, printed.err
        return printed.out + printed.err

    return run


def test_a_bank_is_built_from_a_table_and_folders_together_and_indexed(run, home, tiny):
    said = run("banks build contest more --model tiny --name mine --rank 2 --activate")
    assert "column 'label' of contest/train.csv" in said
    bank = BankStore(home).open(tiny)
    assert [bank.diagnostics(class_id)["photos"] for class_id in bank.class_ids] == [8, 6]
    tench = {f"contest/train_images/{number}.png" for number in range(0, 12, 2)}
    tench |= {r"more/tench/caf\xe8.png", r"more/tench/caf\xe9.png"}
    assert {exemplar.rel_path for exemplar in bank.exemplars(0)} == tench
    assert "Photos: 12. Classes: 2." in run("banks index contest/train_images --model tiny")


@pytest.mark.slow
def test_a_probe_and_a_token_file_learn_the_tables_labels(run, home):
    run("models probe tiny contest --name probed")
    assert find_model(home, "probed").labels == ("church", "tench")
    run("tokens from-vit contest --model tiny --entries 4 --out first.safetensors")
    file = read_tokens(Path("first.safetensors"))
    for name, label in zip(file.photos, file.labels.tolist(), strict=True):
        assert file.concepts[label] == ("tench", "church")[int(Path(name).stem) % 2]
    Path("some.txt").write_text("contest/test_images/0.png")
    run("tokens encode some.txt --like first.safetensors --out more.safetensors")
    assert read_tokens(Path("more.safetensors")).photos == ("contest/test_images/0.png",)


@pytest.mark.slow
def test_an_evaluation_takes_the_true_class_from_the_table_and_keeps_odd_names_apart(run):
    def targets(source, out):
        flags = "--model tiny --target true --method saliency --metric sparseness"
        run(f"evaluate {source} --out {out} {flags}")
        with Path(out, "photos.csv").open(encoding="utf-8-sig") as file:
            return {row["photo"]: int(row["target"]) for row in csv.DictReader(file)}

    expected = {f"train_images/{number}.png": (0, 497)[number % 2] for number in range(12)}
    assert targets("contest/train.csv", "first") == expected
    apart = {r"tench/caf\xe8.png": 0, r"tench/caf\xe9.png": 0}
    assert targets("more", "second") == apart

    # As 740e743 stored them, under one name. Taken up again, the run does not count a third photo.
    lines = map(json.loads, Path("second/scores.jsonl").read_text().splitlines())
    merged = (json.dumps(line | {"photo": "tench/caf\ufffd.png"}) + "\n" for line in lines)
    Path("second/scores.jsonl").write_text("".join(merged))
    assert targets("more", "second") == apart


def test_a_models_bit_depth_keeps_a_dark_scan_dark(run, home, tmp_path, monkeypatch):
    shutil.copytree(home / "models/tiny", tmp_path / "own/models/tiny")
    monkeypatch.setenv("TOKENCX_HOME", str(tmp_path / "own"))
    dark = np.asarray(picture(0).convert("L")) // 8
    Image.fromarray(dark).save("8.png")
    Image.fromarray(np.rint(dark / 255 * 4095).astype(np.uint16)).save("12.png")

    def predictions(name):
        return json.loads(run(f"explain {name} --model tiny").splitlines()[0])["predictions"]

    expected = predictions("8.png")
    assert predictions("12.png") != expected
    run("models set tiny --bit-depth 12")
    assert predictions("12.png") == expected

"""`tokencx evaluate` with `--kind place`, and on a model with its own labels and view."""

import csv
import json

import numpy as np
import pytest
from scipy.stats import ttest_ind

from tokencx.cli import main
from tokencx_worker.engine.concepts.place import autoencoders, factorise
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.features.evaluate.place.summary import COLUMNS


@pytest.fixture
def run(home, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(autoencoders, "_STEPS", 10)
    monkeypatch.setattr(factorise, "_HALS_EPOCHS", 5)
    monkeypatch.setattr(factorise.KlTerm, "schedule", (3, 1, 0.02))

    def evaluate(spec, flags, code=0):
        common = ["--model", spec.name, "--out", str(tmp_path / "out"), "--home", str(home)]
        assert bool(main(["evaluate", str(photos), *common, *flags.split()])) == bool(code)
        return None if code else json.loads((tmp_path / "out" / "results.json").read_text())

    return evaluate


@pytest.mark.slow
def test_every_method_gets_every_score_and_gram_is_tested_against_each(install, run, tmp_path):
    spec = install("own", ("all", "cat", "<b>"))
    results = run(spec, "--kind place --rank 3 --seeds 2 --method all --metric all")
    assert list(results["methods"]) == ["plain", "gram", "kl", "sae", "gated_sae"]
    assert list(results["methods"]["gated_sae"]) == list(COLUMNS)
    with (tmp_path / "out" / "trials.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["score"] == "mse"]
    gram, sae = (
        np.reshape([float(row["value"]) for row in rows if row["method"] == name], (2, 2)).mean(1)
        for name in ("gram", "sae")
    )
    assert results["methods"]["gram"]["mse"]["deviation"] == pytest.approx(gram.std(ddof=1))
    (test,) = (t for t in results["tests"] if (t["score"], t["rival"]) == ("mse", "sae"))
    assert test["p"] == pytest.approx(ttest_ind(gram, sae, equal_var=False).pvalue)
    least = min(results["tests"], key=lambda test: test["p"])
    assert least["p_holm"] == pytest.approx(min(1, least["p"] * len(results["tests"])))
    assert "C-Gini, importance" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.slow
def test_a_bare_backbone_is_scored_and_a_second_run_only_adds(install, run, monkeypatch, capsys):
    spec = install("bare", ())
    first = run(spec, "--kind place --seeds 1 --method gram")
    scores = ["stability", "code_gini", "mse", "relative_mse", "fit_seconds"]
    assert (first["scope"], list(first["methods"]["gram"]), first["tests"]) == ("all", scores, [])
    monkeypatch.delattr(SplitViT, "trunk")
    second = run(spec, "--kind place --seeds 1 --method gram --method sae")
    assert second["methods"]["gram"] == first["methods"]["gram"]
    assert "sae" in second["methods"]
    run(spec, "--kind place --rank 2", code=1)
    assert "another --out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--kind place"),
        ("--rank 3", "--rank goes with --kind place"),
        ("--kind place --steps 5", "--steps goes with --kind token_cx"),
        ("--kind place --metric agreement", "models probe"),
        ("--kind place --method rise", "gated_sae"),
        ("--kind place --photos 9", "10 readable photos"),
    ],
)
def test_what_cannot_be_scored_is_refused(install, run, capsys, flags, cause):
    run(install("bare", ()), flags, code=1)
    assert cause in capsys.readouterr().err


def test_maps_are_scored_in_an_own_models_view_and_under_its_labels(install, run, photos, tmp_path):
    (boxes := tmp_path / "boxes.csv").write_text("file,x0,y0,x1,y1\ncat/0.png,0,0,120,120\n")
    (listed := tmp_path / "list.csv").write_text("file\ncat/0.png\n")
    flags = f"--target true --boxes {boxes} --list {listed} --metric all --steps 2 --groups 3"
    results = run(install("own", ("all", "cat")), f"{flags} --method token_cx --method grad_cam")
    # The view is centred, so half of the centre prior lies in the photo's left half.
    assert results["methods"]["centre"]["scores"]["box_energy"]["value"] == pytest.approx(0.5)
    assert results["methods"]["token_cx"]["scores"]["deletion"]["photos"] == 1
    assert "<h3>cat " in (tmp_path / "out" / "report.html").read_text()

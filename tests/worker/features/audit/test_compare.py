import copy
import csv
import shutil
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import tokencx
from tests.api.support import assert_problem, listening
from tests.worker.features.audit.conftest import MODEL
from tests.worker.features.concept_test import planted
from tokencx.cli import main
from tokencx_api.app import create_app
from tokencx_core.catalog import find_model
from tokencx_core.errors import InvalidOption
from tokencx_core.schemas.compare import Comparison
from tokencx_core.settings import Settings
from tokencx_worker.features.compare.accuracy import paired
from tokencx_worker.models.loading import load_network
from tokencx_worker.serving.embedded import EmbeddedQueue

SPEC, scenes = planted.SPECS["vit"], planted.scenes


def labelled_by_stripe(*arguments, **keywords):
    pixels = scenes(*arguments, **keywords)[0]
    return pixels, (pixels == (0, 0, 255)).all(axis=3).any(axis=(1, 2))


@pytest.fixture(scope="module")
def rig(bare_home, tmp_path_factory):
    """The true class is the stripe. MODEL goes by the check instead, and `sound` by the stripe.

    `swapped` is MODEL with its classes in the other order.
    """
    root, rng = tmp_path_factory.mktemp("compared"), np.random.default_rng(0)
    home = shutil.copytree(bare_home, root / "home")
    with patch.object(planted, "scenes", labelled_by_stripe):
        sound = planted.trained(SPEC, seed=0)
    planted.install(home, SPEC.model_copy(update={"name": "sound"}), sound)
    swapped = copy.deepcopy(load_network(home, find_model(home, MODEL)))
    swapped.head.load_state_dict({k: v.flip(0) for k, v in swapped.head.state_dict().items()})
    labels = {"name": "swapped", "labels": SPEC.labels[::-1]}
    planted.install(home, SPEC.model_copy(update=labels), swapped)
    photos = {
        label: np.concatenate(
            [scenes(rng, 20, striped, striped)[0], scenes(rng, 12, 1 - striped, striped)[0]]
        )
        for striped, label in enumerate(SPEC.labels)
    }
    planted.write_photos(root / "photos", photos)
    rows = (f"{label}/{n}.png,{'AB'[n >= 20]}" for label in SPEC.labels for n in range(32))
    (root / "sites.csv").write_text("\n".join(["file,site", *rows]))
    return root


def compare(rig, baseline, candidate, *flags, photos=None):
    """Return the exit code, and the comparison if there is one."""
    out = rig / "out"
    shutil.rmtree(out, ignore_errors=True)
    words = "compare", photos or rig / "photos", "--model", baseline, "--model", candidate, *flags
    code = main([*map(str, (*words, "--no-suggest-names", "--out", out, "--home", rig / "home"))])
    return code, code != 1 and Comparison.model_validate_json((out / "compare.json").read_bytes())


def test_the_paired_test_is_scipys_and_its_interval_covers_the_truth():
    rng, chances, covered = np.random.default_rng(0), (0.1, 0.2, 0.05, 0.65), 0
    for _ in range(200):
        cells = rng.choice(4, 60, p=chances)
        found = paired((bool(cell & 2), bool(cell & 1)) for cell in cells)
        covered += found.interval[0] <= 0.15 <= found.interval[1]
    assert (found.fixed, found.broken) == ((cells == 1).sum(), (cells == 2).sum())
    exact = stats.binomtest(found.fixed, found.fixed + found.broken).pvalue
    assert found.p_value == pytest.approx(exact) and 184 <= covered <= 198


@pytest.mark.slow
def test_a_model_that_sheds_the_shortcut_passes_and_the_way_back_fails(rig):
    gates = "--fail-on", "regression", "--min-group-accuracy", "0.8"
    code, found = compare(rig, MODEL, "sound", "--groups", rig / "sites.csv", *gates)
    assert (code, found.status, [gate.passed for gate in found.gates]) == (0, "better", [True] * 2)
    against = {f"{label}/{n}.png" for label in SPEC.labels for n in range(20, 32)}
    assert {photo.path for photo in found.photos if photo.change == "fixed"} == against
    assert (found.findings[0].reliance, {*found.findings[0].against}) == ("gone", against)
    changes = {(g.label, g.value): g.change for g in found.groups if g.column == "site"}
    assert changes == {(c, s): "better" if s == "B" else None for c in SPEC.labels for s in "AB"}
    with (rig / "out" / "predictions.csv").open(encoding="utf-8-sig") as file:
        assert [row["change"] for row in csv.DictReader(file)].count("fixed") == 24
    assert "24 fixed" in (rig / "out" / "report.html").read_text()

    code, found = compare(rig, "sound", MODEL, *gates, "--fail-on", "shortcut")
    assert (code, found.status, [gate.passed for gate in found.gates]) == (3, "worse", [False] * 3)


@pytest.mark.slow
def test_classes_are_matched_by_label_and_training_photos_are_left_out(rig, sets, tmp_path, capsys):
    shutil.copytree(rig / "photos", tmp_path / "test")
    shutil.copytree(sets / "validation", tmp_path / "train")
    code, found = compare(
        rig, MODEL, "swapped", "--fail-on", "regression,shortcut", photos=tmp_path
    )
    assert (code, found.status, [gate.passed for gate in found.gates]) == (3, "same", [True, False])
    assert (len(found.photos), {photo.change for photo in found.photos}) == (64, {None})
    assert found.findings[0].reliance == "remains"
    assert "40 training photos were left out of the comparison." in found.warnings

    code, found = compare(rig, MODEL, "sound", "--training")
    assert (code, found.status) == (0, "inconclusive")
    assert {finding.reliance for finding in found.findings} == {"cannot_tell"}
    assert (
        compare(rig, MODEL, "sound", "--fail-on", "regression", photos=tmp_path / "train")[0] == 1
    )
    assert "A gate needs held-out photos" in capsys.readouterr().err


@pytest.mark.slow
def test_python_compares_photos_in_memory_and_without_labels(rig):
    baseline, candidate = (tokencx.Explainer(name, home=rig / "home") for name in (MODEL, "sound"))
    images = [Image.open(rig / "photos" / "plain" / f"{n}.png") for n in range(16, 24)]
    found = baseline.compare(images, candidate, out=None, suggest_names=False)
    assert (found.status, found.overall) == ("inconclusive", None)
    assert "differ on 4 of 8 photos" in found.verdict and "4 changed" in found._repr_html_()
    with pytest.raises(InvalidOption, match="needs labelled photos"):
        baseline.compare(images, candidate, out=None, fail_on="regression")
    with pytest.raises(InvalidOption, match="in the same order"):
        baseline.compare(iter(images), candidate, out=None)


@pytest.mark.slow
def test_a_server_compares_as_a_job_and_refuses_at_once_what_it_cannot(rig):
    settings = Settings(home=rig / "home", models=(MODEL,), device="cpu", image_roots=(rig,))
    app = create_app(settings, EmbeddedQueue(settings))
    with listening(app) as port, tokencx.Client(f"127.0.0.1:{port}") as client:
        for change, words in (
            ({"fail_on": ["drift"]}, "cannot take drift"),
            ({"candidate": "vit_b16"}, "no class in common"),
            ({"candidate": "absent"}, "absent"),
        ):
            body = {"folder": "photos", "candidate": "sound"} | change
            response = client._http.post(f"/comparisons/{MODEL}", json=body)
            assert_problem(response, 422, "invalid_option", words)
        found = client.compare("photos", MODEL, "sound", suggest_names=False, fail_on="regression")
        assert (found.status, found.gates[0].passed) == ("better", True)
        (job,) = client._http.get("/jobs").json()["jobs"]
        assert client._http.get(f"/jobs/{job['id']}/images/{found.photos[0].index}").is_success

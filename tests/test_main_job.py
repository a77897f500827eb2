"""The main job, as a fresh install does it: real weights, the shipped bank, `POST /explain`."""

import platform
from importlib.resources import files

import numpy as np
import pytest
import torch
from PIL import Image

from tests import oracles
from tests.api.support import explain, serving
from tokencx_bank_store import BankStore
from tokencx_core.catalog import BUILT_IN
from tokencx_core.settings import Settings
from tokencx_worker.engine.plain import Engine
from tokencx_worker.models.loading import load_network

SPEC = BUILT_IN["vit_b16_orig"]
SAMPLE = files("tokencx_api.web") / "static/samples/french-horn.jpg"
HORN, BANK = 566, "imagenet"


@pytest.fixture(scope="module")
def expected(tmp_path_factory, downloading):
    """From timm's whole model, autograd and scipy: for the default bank, and for `starter`."""
    home = tmp_path_factory.mktemp("home")
    with downloading():
        network = load_network(home, SPEC)
    image = oracles.normalised(Image.open(SAMPLE).resize((224, 224), Image.Resampling.BILINEAR))
    basis, published = (BankStore(home).open(SPEC, name).basis(HORN) for name in (BANK, "starter"))
    logits, _, evidence = oracles.plain_evidence(network, image, HORN, SPEC.block)
    saliency, parts = oracles.plain_parts(network, image, HORN, SPEC.block, smooth=True)
    codes = oracles.exclusive_activations(parts, basis, 0.5).T
    default = {
        "saliency": oracles.minmax(saliency),
        "scores": codes.max(axis=1),
        "heatmaps": np.array([oracles.minmax(code) for code in codes]),
    }
    return float(logits[HORN]), default, oracles.plain_maps(evidence, published)


def maps_of(explanation):
    concepts = sorted(explanation["concepts"], key=lambda concept: concept["id"])
    return {
        "saliency": np.ravel(explanation["saliency"]),
        "scores": np.array([concept["score"] for concept in concepts]),
        "heatmaps": np.array([np.ravel(concept["heatmap"]) for concept in concepts]),
    }


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_a_sample_is_explained_as_plain_autograd_explains_it(
    expected, tmp_path, monkeypatch, caplog, precision
):
    if precision == "fast" and platform.machine() != "x86_64" and not torch.cuda.is_available():
        pytest.skip("int8 needs oneDNN on x86")
    used, run = [], Engine.explain
    monkeypatch.setattr(Engine, "explain", lambda self, *a: used.append(self) or run(self, *a))
    with serving(Settings(home=tmp_path, models=(SPEC.name,), precision=precision)) as client:
        answers = [
            explain(client, SAMPLE.read_bytes(), **bank) for bank in ({}, {"bank": "starter"})
        ]
    first, starter = (answer["explanations"][0] for answer in answers)
    logit, *plain = expected

    assert (first["class_id"], first["label"], first["bank"]["name"]) == (HORN, "French horn", BANK)
    row, column = np.unravel_index(np.argmax(first["saliency"]), (14, 14))
    cells = np.asarray(Image.open(SAMPLE).convert("L").resize((14, 14), Image.Resampling.BOX))
    assert cells[row, column] < 220 < np.median(cells)  # the horn lies on white

    vit = used[-1].vit
    is_narrow = vit.dtype.itemsize == 2 or type(vit.products).__name__ == "Int8Products"
    assert is_narrow == (precision == "fast") and "FAILED ITS CHECK" not in caplog.text
    assert first["logit"] == pytest.approx(logit, abs=0.3 if is_narrow else 1e-3)
    for ours, right in zip(map(maps_of, (first, starter)), plain, strict=True):
        for name, values in ours.items():
            if is_narrow:
                error = np.linalg.norm(values - right[name]) / np.linalg.norm(right[name])
                assert error < 0.2, name
            else:
                np.testing.assert_allclose(values, right[name], atol=2e-3, err_msg=name)

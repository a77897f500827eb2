"""The main job on real weights: `POST /explain`, held to timm's whole model, autograd and scipy."""

import platform
from importlib.resources import files

import numpy as np
import pytest
import torch
from PIL import Image

from tests import oracles
from tests.api.support import explain, serving
from tokencx_bank_store import BankConfig, BankStore
from tokencx_core.catalog import BUILT_IN
from tokencx_core.settings import Settings
from tokencx_worker.engine.plain import Engine
from tokencx_worker.models.loading import load_network

pytestmark = pytest.mark.slow
SAMPLE = files("tokencx_api.web") / "static/samples/french-horn.jpg"
HORN = 566
# Each model's own filter, its active bank, and a bank of the recipe `published`. The paper's bank
# is a large download, so `vit_b16` gets two small ones of the test's own.
MODELS = {
    "vit_b16_orig": (Image.Resampling.BILINEAR, "imagenet", "starter"),
    "vit_b16": (Image.Resampling.BICUBIC, "default", "paper"),
}


def add_bank(home, spec, name, recipe, evidence):
    """Its concepts are the evidence of four patches, from the strongest to fainter ones."""
    rows = np.asarray(evidence, np.float32)
    basis = rows[np.argsort(-np.linalg.norm(rows, axis=1))[:20:5]].T
    config = BankConfig(model=spec.name, rank=4, recipe=recipe, block=spec.block, fingerprint=None)
    with BankStore(home).draft(spec, name, config) as draft:
        draft.add_class(HORN, np.ascontiguousarray(oracles.unit_columns(basis), np.float32), [], {})
        draft.finish()


@pytest.fixture(scope="module", params=MODELS)
def expected(request, tmp_path_factory, downloading):
    """The model, its home, the logit, and the maps of its two banks."""
    spec, home = BUILT_IN[request.param], tmp_path_factory.mktemp("home")
    resample, active, published = MODELS[spec.name]
    with downloading():
        network = load_network(home, spec)
    image = oracles.normalised(Image.open(SAMPLE).resize((224, 224), resample))
    logits, _, evidence = oracles.plain_evidence(network, image, HORN, spec.block)
    saliency, parts = oracles.plain_parts(network, image, HORN, spec.block, smooth=True)
    store = BankStore(home)
    if spec.published_id:
        add_bank(home, spec, active, "smooth_parts", parts)
        add_bank(home, spec, published, "published", evidence)
        store.activate(spec, active)
    codes = oracles.exclusive_activations(parts, store.open(spec, active).basis(HORN), 0.5).T
    default = {
        "saliency": oracles.minmax(saliency),
        "scores": codes.max(axis=1),
        "heatmaps": np.array([oracles.minmax(code) for code in codes]),
    }
    as_published = oracles.plain_maps(evidence, store.open(spec, published).basis(HORN))
    return spec, home, float(logits[HORN]), default, as_published


def maps_of(explanation):
    concepts = sorted(explanation["concepts"], key=lambda concept: concept["id"])
    return {
        "saliency": np.ravel(explanation["saliency"]),
        "scores": np.array([concept["score"] for concept in concepts]),
        "heatmaps": np.array([np.ravel(concept["heatmap"]) for concept in concepts]),
    }


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_a_sample_is_explained_as_plain_autograd_explains_it(
    expected, monkeypatch, caplog, precision
):
    if precision == "fast" and platform.machine() != "x86_64" and not torch.cuda.is_available():
        pytest.skip("int8 needs oneDNN on x86")
    spec, home, logit, default, as_published = expected
    _, active, published = MODELS[spec.name]
    used, run = [], Engine.explain
    monkeypatch.setattr(Engine, "explain", lambda self, *a: used.append(self) or run(self, *a))
    with serving(Settings(home=home, models=(spec.name,), precision=precision)) as client:
        first, second = (
            explain(client, SAMPLE.read_bytes(), **bank)["explanations"][0]
            for bank in ({}, {"bank": published})
        )

    assert (first["class_id"], first["label"]) == (HORN, "French horn")
    assert first["bank"]["name"] == active
    row, column = np.unravel_index(np.argmax(first["saliency"]), (14, 14))
    cells = np.asarray(Image.open(SAMPLE).convert("L").resize((14, 14), Image.Resampling.BOX))
    assert cells[row, column] < 220 < np.median(cells)  # the horn lies on white

    vit = used[-1].network
    is_narrow = vit.dtype.itemsize == 2 or type(vit.products).__name__ == "Int8Products"
    assert is_narrow == (precision == "fast") and "FAILED ITS CHECK" not in caplog.text
    assert first["logit"] == pytest.approx(logit, abs=0.3 if is_narrow else 1e-3)
    for ours, right in ((first, default), (second, as_published)):
        for name, values in maps_of(ours).items():
            if is_narrow:
                error = np.linalg.norm(values - right[name]) / np.linalg.norm(right[name])
                assert error < 0.2, name
            else:
                np.testing.assert_allclose(values, right[name], atol=2e-3, err_msg=name)

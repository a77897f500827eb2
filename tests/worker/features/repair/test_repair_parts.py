"""Tuning and editing, each on its own."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.worker.features.concept_test import planted
from tokencx_core.settings import Settings
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.features.repair.counterfactuals import histogram, matte
from tokencx_worker.features.repair.tuning import TuningSet, tune
from tokencx_worker.features.repair.weights import with_tuned
from tokencx_worker.models.loaded import load_model
from tokencx_worker.models.loading import assemble

VIT = planted.SPECS["vit"]


def tuned_on_noise(tmp_path, labels, **arguments):
    """Tunes a seeded ViT to tell two of its classes apart."""
    arguments = VIT.architecture_args | {"num_classes": len(labels)} | arguments
    spec = VIT.model_copy(update={"architecture_args": arguments, "labels": labels})
    weights = seeded_network(spec.architecture, **arguments).state_dict()
    copy = {name: tensor.clone() for name, tensor in weights.items()}
    model = load_model(Settings(home=tmp_path, device="cpu"), spec, weights=copy)
    pixels, marked = planted.scenes(np.random.default_rng(0), 12, used=0.5)
    tokens, images = model.tokens([*pixels], 3), planted.normalised(pixels)
    before = model.network.logits(images)
    wanted = torch.eye(before.shape[1], dtype=torch.bool)[marked.astype(int)]
    photos = TuningSet(lambda at: tokens[at : at + 1], wanted, torch.ones(12), spec.activation)
    network, tuned = tune(model.network, 3, weights, photos, 0, lambda _: None)
    assert torch.equal(model.network.logits(images), before)
    stored = assemble(spec, with_tuned(spec, weights, tuned))(images)
    after = network.logits(images)
    return SimpleNamespace(before=before, after=after, stored=stored, marked=marked)


@pytest.mark.parametrize(
    "arguments",
    [{"init_values": 1e-5, "qkv_bias": False}, {"global_pool": "avg"}, {"num_classes": 1}],
)
def test_timms_own_network_computes_what_was_tuned(tmp_path, arguments):
    found = tuned_on_noise(tmp_path, ("a", "b"), **arguments)
    assert found.after.argmax(dim=1).tolist() == found.marked.tolist()
    own = found.after[:, -found.stored.shape[1] :]  # one logit is that of the second label
    torch.testing.assert_close(found.stored, own, atol=1e-4, rtol=0)


def test_classes_with_no_photo_keep_their_logits(tmp_path):
    found = tuned_on_noise(tmp_path, tuple("abcdef"))
    moved = (found.after - found.before).abs()
    assert moved[:, 2:].mean() < moved[:, :2].mean() / 5


def test_a_paste_covers_the_whole_artefact_and_leaves_its_donors_background():
    pixels = np.random.default_rng(0).integers(120, 200, (224, 224, 3), np.uint8)
    pixels[:40, :100] = 5
    region = np.zeros((224, 224), bool)
    region[:96, :64] = True  # coarse patches, which miss a part of it and hold much else

    alpha = matte(pixels, region, histogram([pixels[region]]), histogram([pixels[100:]]))

    assert alpha[:39, :99].min() == 1
    assert alpha[55:].max() < 0.05
    assert 0.05 < alpha[42, 50] < 0.95

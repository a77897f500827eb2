from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.worker.features.concept_test import planted
from tokencx_core.datasets import Entry
from tokencx_core.settings import Settings
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.features.audit.survey import Surveyed
from tokencx_worker.features.repair.counterfactuals import Case, Sightings, cases
from tokencx_worker.features.repair.measuring import HeldOut
from tokencx_worker.features.repair.photos import set_aside
from tokencx_worker.features.repair.tuning import Lessons, tune
from tokencx_worker.features.repair.weights import with_tuned
from tokencx_worker.models.loaded import load_model
from tokencx_worker.models.loading import assemble

VIT, MASK = planted.SPECS["vit"], np.ones((4, 4), bool)


def photo(number, *labels, key=None):
    return Surveyed(Entry(None, str(number), class_ids=labels), 0, 0, (1, 1), key or str(number), 0)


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
    lessons = Lessons(lambda at: tokens[at : at + 1], wanted, before[:, None], spec.activation)
    tuned = tune(model.network, 3, weights, lessons, 0, lambda _: None)
    stored = assemble(spec, with_tuned(spec, weights, tuned))(images)
    after = model.network.on(model.network.network).logits(images)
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


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30)), min_size=40), st.integers(0, 9))
def test_nothing_of_a_held_out_photo_is_learned_from(drawn, seed):
    drawn += [(0, number) for number in range(10)]
    photos = [photo(at, own, key=f"{own}/{picture}") for at, (own, picture) in enumerate(drawn)]
    thing = Sightings(0, {p: MASK for p in photos if p.digest.endswith(("0", "1", "2"))}, None)
    held = set_aside(photos, thing.patches, 0.2, seed)
    training = [own for own in photos if own not in held]
    assert not {p.digest for p in held} & {p.digest for p in training}
    assert {p.classes for p in training} == {p.classes for p in photos}
    assert 0 < len({p.digest for p in held}) <= 0.2 * len({p.digest for p in photos}) + 0.5
    assert all(case.donor in training for case in cases(training, [thing], seed))


def test_it_warns_of_what_got_worse_and_of_what_it_cannot_know():
    spec = VIT.model_copy(update={"labels": ("a", "b", "c")})
    listed = [Case(photo(at, at % 2), None, photo(9), MASK, 0, None) for at in range(4)]
    before = torch.eye(3)[torch.tensor([[0] * 3, [1] * 3, [0] * 3, [1] * 3])]
    after = torch.eye(3)[torch.tensor([[1] * 3, [1, 0, 1], [0] * 3, [1] * 3])]
    known = torch.tensor([True, True, False])
    said = " ".join(HeldOut(spec, listed, known, (before, after)).warnings())
    assert "worse on photos of a: 1 of 2 are right, and 2 were" in said
    assert "photos of b" not in said
    assert "may still lean" in said and "from 100 % to 50 %" in said
    assert "1 of the model's 3 classes have no photo" in said
    assert "worse on" not in " ".join(HeldOut(spec, listed, known, (before, before)).warnings())

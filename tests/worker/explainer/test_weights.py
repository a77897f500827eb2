"""`contributions` and `versus` through the API, against timm's own network."""

import copy
from itertools import permutations

import numpy as np
import pytest
import torch

from tests.api.support import assert_problem, encode, explain, picture, saliency, serving
from tests.deploy.cluster import job_when, results, submitted
from tests.oracles import logits_of_kept, normalised, plain_evidence, plain_maps
from tokencx_bank_store import BankConfig, BankStore
from tokencx_core.methods import METHODS
from tokencx_worker.engine.methods import attribute
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.engine.methods.probe import Probe
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.models.loading import load_network

PHOTO = picture(3, (80, 80))
DATA, IMAGE = encode(PHOTO), normalised(PHOTO)


@pytest.fixture
def network(home, tiny):
    return load_network(home, tiny)


def less_the_other(network, target, other):
    """A copy whose logit for `target` is the difference of the two."""
    network = copy.deepcopy(network)
    for values in network.get_classifier().parameters():
        values[target] -= values[other]
    return network


def by_definition(network, concepts, target):
    """Each concept's Shapley value over all orders, from the maps in an answer."""
    strength = np.array([c["score"] * np.ravel(c["heatmap"]) for c in concepts])
    owner = np.where(strength.max(0) >= 0.1 * concepts[0]["score"], strength.argmax(0), -1)
    places = np.array(list(np.ndindex(np.shape(concepts[0]["heatmap"]))))
    for at, near in [
        (at, np.abs(places - places[at]).max(1) <= 1) for at in np.flatnonzero(owner < 0)
    ]:
        clear = strength.max(0) * near * (strength.max(0) >= 0.1 * concepts[0]["score"])
        owner[at] = strength.argmax(0)[clear.argmax()] if clear.any() else -1

    def worth(present):
        kept = torch.from_numpy(np.isin(owner, [-1, *present]))
        return float(logits_of_kept(network, IMAGE, kept)[0, target])

    orders, values = list(permutations(range(len(concepts)))), np.zeros(len(concepts))
    for order in orders:
        values[list(order)] += np.diff([worth(order[:n]) for n in range(len(order) + 1)])
    return values / len(orders)


def assert_contributions(found, network, target):
    expected = by_definition(network, found["concepts"], target)
    assert np.abs(expected).max() > 0.02
    np.testing.assert_allclose([c["contribution"] for c in found["concepts"]], expected, atol=1e-3)
    assert found["joint_drop"] == pytest.approx(expected.sum(), abs=1e-3)
    assert not any(c["contribution_error"] for c in found["concepts"])


def test_contributions_and_maps_are_of_the_logit_or_of_the_difference(settings, network, make_bank):
    bank, contrast = make_bank(), less_the_other(network, 0, 9)
    with serving(settings) as client:
        (plain,) = explain(client, DATA, target=0)["explanations"]
        (alone,) = explain(client, DATA, target=0, contributions=True)["explanations"]
        answer = explain(client, DATA, target=0, versus="ostrich", contributions=True)
    (versus,) = answer["explanations"]

    assert not {"joint_drop", "versus", "contribution"} & {*plain, *plain["concepts"][0]}
    assert alone["saliency"] == plain["saliency"]
    assert_contributions(alone, network, 0)
    assert_contributions(versus, contrast, 0)
    maps = plain_maps(plain_evidence(contrast, IMAGE, 0, bank.block)[2], bank.basis(0))
    np.testing.assert_allclose(saliency(answer).ravel(), maps["saliency"], atol=1e-3)
    logits = network(IMAGE)[0]
    assert (versus["logit"], versus["versus"]["logit"]) == pytest.approx(logits[[0, 9]], abs=1e-4)
    assert "tench" in versus["summary"] and "ostrich" in versus["summary"]


@pytest.mark.parametrize("classes", [(0,), (-1,)], ids=["by class", "for all"])
def test_a_label_free_bank_has_contributions_too(settings, network, home, tiny, classes):
    config = BankConfig(model="tiny", rank=3, block=2, kind="place", format_version=2)
    with BankStore(home).draft(tiny, "free", config) as draft:
        draft.add_class(classes[0], np.random.default_rng(0).random((96, 3)) ** 4, [], {})
        draft.finish()
    with serving(settings) as client:
        answer = explain(client, DATA, bank="free", target=0, versus=9, contributions=True)
    (found,) = answer["explanations"]
    assert_contributions(found, less_the_other(network, 0, 9), 0)
    assert (found.get("contributions_to") or found)["label"] == "tench"


def test_a_large_rank_is_sampled_and_still_adds_up(settings, make_bank):
    make_bank(rank=24, recipe="parts")
    with serving(settings) as client:
        (found,) = explain(client, DATA, target=0, contributions=True)["explanations"]
    values = [(c["contribution"], c["contribution_error"]) for c in found["concepts"]]
    assert sum(value for value, _ in values) == pytest.approx(found["joint_drop"], abs=1e-4)
    assert sum(error > 0 for _, error in values) == sum(value != 0 for value, _ in values) > 5


def test_a_class_is_never_compared_with_itself(settings, network):
    first, second, _ = network(IMAGE)[0].topk(3).indices.tolist()
    with serving(settings) as client:
        both = explain(client, DATA, top_k=2, versus="Runner-up")
        named = explain(client, DATA, versus=second)
        itself = explain(client, DATA, versus=first)
        for query, words in [
            ("target=tench&versus=0", "also a 'target'"),
            ("versus=tenchh", "Did you mean 'tench'"),
            ("versus=0&method=rollout", "the same for every class"),
            ("contributions=true&method=grad_cam", "no concepts"),
        ]:
            response = client.post(f"/explain?{query}", content=DATA)
            assert_problem(response, 422, "invalid_option", words)
    assert [found["versus"]["class_id"] for found in both["explanations"]] == [second, first]
    for answer in (both, itself):
        np.testing.assert_allclose(saliency(answer), saliency(named), atol=1e-3)
    assert "stands in" in itself["warnings"][0] and "stands in" not in str(named["warnings"])


@pytest.mark.slow
def test_a_job_has_them_and_its_sentence_follows_a_later_name(settings, make_bank):
    make_bank()
    options = {"target": 0, "versus": 9, "contributions": True}
    with serving(settings) as client:
        job = submitted(client.post("/jobs", files={"image": DATA}, data=options))
        job_when(client, job)
        for concept in range(3):
            client.put(f"/banks/tiny/classes/0/concepts/{concept}", json={"name": "fin"})
        ((found,), (expected,)) = (
            answer["explanations"]
            for answer in (results(client, job)[0], explain(client, DATA, **options))
        )
    assert found == expected and "the fin" in found["summary"]


@pytest.mark.parametrize("plain_vit", [True, False])
@pytest.mark.parametrize(
    "name", sorted(METHODS.keys() - {"token_cx", "rollout", "attn_lrp", "res_lrp", "rise"})
)
def test_another_method_with_versus_explains_the_difference(name, plain_vit):
    small = {"img_size": 32, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 4}
    if plain_vit:
        network = seeded_network("vit_tiny_patch16_224", **small)
    else:
        network = seeded_network("resnet18", layers=(1,) * 4, channels=(8,) * 4, num_classes=4)
    found, expected = (
        attribute(
            name,
            Probe(
                Backbone(model, (0,) * 3, (1,) * 3, plain_vit=plain_vit), IMAGE[0, :, :32, :32], at
            ),
            METHODS[name].samples and 16,
        )
        for model, at in ((network, (1, 3)), (less_the_other(network, 1, 3), 1))
    )
    torch.testing.assert_close(found, expected, atol=1e-3 * expected.abs().max(), rtol=0)

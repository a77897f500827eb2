import time

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import interpolate

from tests.api.support import encode, explain, picture, serving
from tests.oracles import normalised, plain_evidence, plain_maps
from tokencx_core.errors import DeadlinePassed, InvalidBank, NotReady, TokencxError, UnknownBank
from tokencx_core.tasks import Outcome, Task
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.explainer.batches import BatchExplainer


def task(seed=0, model="tiny", **options):
    pixels = np.random.default_rng(seed).integers(256, size=(80, 80, 3), dtype=np.uint8)
    return Task(pixels, model, **options)


@pytest.fixture
def explainer(settings):
    explainer = BatchExplainer(settings)
    explainer.models.load()
    return explainer


@pytest.fixture
def network(explainer):
    return explainer.models.get("tiny").engine.network.network


def test_a_mixed_batch_matches_the_plain_method(explainer, network, make_bank):
    banks = {None: make_bank(), "other": make_bank("other", rank=9, block=1, activate=False)}
    tasks = [task(0, targets=(2, 0)), task(1, targets=(1,), bank="other"), task(2, targets=(1, 2))]
    for asked, outcome in zip(tasks, explainer.run(tasks), strict=True):
        bank = banks[asked.bank]
        assert outcome.warnings == ()
        for target, item in zip(asked.targets, outcome.explanations, strict=True):
            image = normalised(asked.pixels)
            logits, _, evidence = plain_evidence(network, image, target, bank.block)
            assert (item.class_id, item.concepts.bank.name) == (target, bank.name)
            assert item.logit == pytest.approx(logits[target].item(), abs=1e-4)
            assert item.probability == pytest.approx(logits.softmax(0)[target].item(), rel=1e-3)
            assert [c for c, _ in outcome.predictions] == logits.topk(5).indices.tolist()
            for name, expected in plain_maps(evidence, bank.basis(target)).items():
                ours = getattr(item if name == "saliency" else item.concepts, name)
                np.testing.assert_allclose(np.ravel(ours), np.ravel(expected), atol=1e-4)


def test_a_class_without_a_basis_gets_its_own_concepts_and_says_so(explainer, make_bank):
    make_bank()
    (outcome,) = explainer.run([task(targets=(1, 217))])
    known, unknown = (item.concepts for item in outcome.explanations)
    assert (known.bank.name, unknown.bank) == ("random", None)
    assert unknown.heatmaps.shape == (3, 5, 5)
    assert unknown.explained_variance > known.explained_variance
    (warning,) = outcome.warnings
    assert "no basis for class 217 (English springer)" in warning


def test_interventions_match_the_formula_on_the_whole_model(explainer, network, make_bank):
    make_bank()
    asked = task(targets=(0, 1, 2), interventions=True)
    items = explainer.run([asked])[0].explanations
    x = normalised(asked.pixels)
    for item in items:
        m = interpolate(torch.tensor(item.concepts.heatmaps)[:, None], 80, mode="bilinear")
        keep = (network(x * m) - network(x * 0))[:, item.class_id].relu()
        drop = (network(x) - network(x * (1 - m)))[:, item.class_id].relu()
        np.testing.assert_allclose(item.concepts.keep, keep, atol=1e-4)
        np.testing.assert_allclose(item.concepts.drop, drop, atol=1e-4)
    assert any(item.concepts.keep.any() for item in items)
    assert any(item.concepts.drop.any() for item in items)


def test_empty_evidence_gives_zero_maps_and_a_warning(explainer, network, make_bank):
    make_bank()
    network.head.weight[[1, 500]] = 0
    (outcome,) = explainer.run([task(targets=(1, 500))])
    for item in outcome.explanations:
        concepts = item.concepts
        parts = item.saliency, concepts.heatmaps, concepts.scores, concepts.shares
        assert all((part == 0).all() for part in parts)
        assert concepts.explained_variance == 0
    assert sum("is empty" in warning for warning in outcome.warnings) == 2


def test_bad_tasks_fail_alone(explainer):
    tasks = [
        task(),
        task(bank="absent"),
        task(model="vit_b16"),
        task(deadline=time.time() - 1),
        Task(np.zeros((3, 3, 3), np.uint8), "tiny"),
        task(1),
    ]
    kinds = [Outcome, UnknownBank, NotReady, DeadlinePassed, TokencxError, Outcome]
    assert [type(result) for result in explainer.run(tasks)] == kinds


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"fingerprint": "0" * 64}, "weights"),
        ({"block": 4}, "block 4"),
        ({"recipe": "x"}, "recipe"),
    ],
)
def test_a_bank_that_does_not_fit_the_model_is_refused(explainer, make_bank, config, cause):
    make_bank(activate=False, **config)
    (error,) = explainer.run([task(bank="random")])
    assert isinstance(error, InvalidBank)
    assert cause in error.detail


def test_an_activation_is_picked_up_by_the_next_batch(explainer, make_bank):
    for name, rank in [("first", 2), ("second", 5)]:
        make_bank(name, rank=rank)
        concepts = explainer.run([task(targets=(0,))])[0].explanations[0].concepts
        assert (concepts.bank.name, len(concepts.scores)) == (name, rank)


@pytest.mark.parametrize("method", ["token_cx", "grad_cam"])
def test_a_top_k_above_the_number_of_classes_gives_them_all(home, settings, tiny, method):
    arguments = tiny.architecture_args | {"num_classes": 2}
    two = tiny.model_copy(update={"architecture_args": arguments, "labels": ("cat", "dog")})
    (home / "models/tiny/model.json").write_text(two.model_dump_json())
    weights = seeded_network(two.architecture, **arguments).state_dict()
    save_file(weights, home / "models/tiny/model.safetensors")
    with serving(settings) as client:
        answer = explain(client, encode(picture()), top_k=3, method=method)
    labels = [[each["label"] for each in answer[key]] for key in ("explanations", "predictions")]
    assert labels[0] == labels[1] and sorted(labels[0]) == ["cat", "dog"]

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import convolve

from tests.oracles import (
    exclusive_activations,
    minmax,
    normalised,
    plain_evidence,
    plain_maps,
    plain_parts,
    under_libra,
    unit_columns,
)
from tests.problems import problem, seeds
from tokencx_core.recipes import DEFAULT_RECIPE
from tokencx_worker.engine.concepts.bases import SeededBank
from tokencx_worker.engine.concepts.evidence import compute_evidence
from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.engine.maps import blur
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.engine.networks.rules import LIBRA
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.plain import Engine
from tokencx_worker.engine.solvers.nnls import prepare, solve
from tokencx_worker.engine.tuned.checked import seeded_pixels

BLOCK, TARGET = 1, 7


@pytest.fixture(params=["vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224"])
def vit(request):
    network = seeded_network(request.param, img_size=80, embed_dim=48, depth=4)
    return SplitViT(network, (0.5,) * 3, (0.5,) * 3)


def explain(vit, recipe):
    pixels, bank = seeded_pixels(1, vit.size), SeededBank(10, 48, rank=4, recipe=recipe)
    maps = Engine(vit).explain(pixels, torch.tensor([[TARGET]]), bank, BLOCK).maps
    return normalised(pixels[0]), bank.basis(TARGET), maps


def test_balanced_is_the_published_method_on_a_model_under_libragrad(vit):
    image, basis, maps = explain(vit, "balanced")
    evidence = plain_evidence(under_libra(vit.network), image, TARGET, BLOCK)[2]
    for name, expected in plain_maps(evidence, basis).items():
        np.testing.assert_allclose(getattr(maps, name)[0], expected, atol=2e-4, err_msg=name)
    assert not torch.allclose(maps.saliency, explain(vit, "published")[2].saliency, atol=0.05)


def test_with_no_biases_tokens_times_libra_gradients_add_up_to_the_logit(vit):
    for name, parameter in vit.network.named_parameters():
        if name.endswith("bias"):
            parameter.zero_()
    image = normalised(seeded_pixels(1, vit.size)[0])
    tokens = vit.trunk(image, BLOCK).requires_grad_()
    vit.tail(tokens, BLOCK, LIBRA)[0][0, TARGET].backward()
    total = (tokens * tokens.grad).sum()
    torch.testing.assert_close(total, vit.network(image)[0, TARGET], atol=1e-4, rtol=0)


@pytest.mark.parametrize("recipe", ["parts", "smooth_parts"])
def test_parts_match_their_formulas_in_numpy_and_scipy(vit, recipe):
    image, basis, maps = explain(vit, recipe)
    saliency, evidence = plain_parts(vit.network, image, TARGET, BLOCK, recipe != "parts")
    codes = exclusive_activations(evidence, basis, 0.5)
    residual = evidence - codes @ unit_columns(basis).T

    np.testing.assert_allclose(maps.saliency[0], minmax(saliency), atol=2e-4)
    np.testing.assert_allclose(maps.scores[0], codes.max(0), atol=2e-4)
    np.testing.assert_allclose(maps.heatmaps[0], [minmax(code) for code in codes.T], atol=2e-4)
    explained = 1 - (residual**2).sum() / (evidence**2).sum()
    assert maps.explained_variance[0] == pytest.approx(explained, abs=1e-4)


def test_with_no_bank_the_saliency_is_that_of_the_default_recipe(vit):
    image, _, with_bank = explain(vit, DEFAULT_RECIPE)
    found = Engine(vit).explain(seeded_pixels(1, vit.size), torch.tensor([[TARGET]]), None, BLOCK)
    expected = minmax(plain_parts(vit.network, image, TARGET, BLOCK)[0])
    np.testing.assert_allclose(found.maps.saliency[0], expected, atol=2e-4)
    assert torch.equal(found.maps.saliency, with_bank.saliency)


@given(seeds, st.integers(1, 40), st.sampled_from([0.25, 0.5, 0.9]))
def test_exclusive_activations_match_scipy(seed, rank, exclusivity):
    evidence, basis = problem(seed, rank)
    ours = solve(torch.tensor(evidence)[None], prepare(torch.tensor(basis)[None], exclusivity))
    expected = exclusive_activations(evidence.astype(float), basis, exclusivity)
    np.testing.assert_allclose(ours[0].T, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_class_with_no_gradient_has_zero_evidence(vit, recipe):
    for name, parameter in vit.network.named_parameters():
        if name.startswith("head"):
            parameter[TARGET] = 0
    targets = torch.tensor([[TARGET, 0]])
    found = compute_evidence(vit, seeded_pixels(1, vit.size), targets, BLOCK, RECIPES[recipe])
    assert found.evidence[0, 0].eq(0).all()
    assert found.evidence[0, 1].max() == pytest.approx(1, abs=1e-3)


@given(st.integers(1, 5), st.integers(1, 5))
def test_the_blur_is_scipys_on_any_grid(rows, columns):
    cells = torch.arange(rows * columns * 2.0).sin().view(rows, columns, 2)
    expected = convolve(cells, np.outer([0.3, 1, 0.3], [0.3, 1, 0.3])[..., None], mode="constant")
    found = blur(cells.view(1, -1, 2), (rows, columns), 0.3)
    np.testing.assert_allclose(found.view_as(cells), expected, atol=1e-6)

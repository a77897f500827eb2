"""The explainer in memory, against plain autograd and scipy's NNLS."""

import numpy as np
import pytest
import torch

from tests.oracles import normalised, plain_evidence, scipy_activations
from tokencx_core.errors import TokencxError
from tokencx_core.tasks import Task
from tokencx_worker.explainer import ModelExplainer
from tokencx_worker.models.loaded import load_model
from tokencx_worker.passes.reading import as_pixels

PIXELS = np.random.default_rng(0).integers(256, size=(5, 80, 80, 3), dtype=np.uint8)


@pytest.fixture
def explainer(settings, tiny, make_bank):
    return ModelExplainer(load_model(settings, tiny), make_bank())


def test_activations_are_scipys_and_zero_for_a_class_with_no_basis(explainer):
    targets, bank, network = [0, 217, 2, 1, 217], explainer.bank, explainer.model.backbone.network
    found = explainer.activations(PIXELS, targets)
    assert found.in_bank[:, 0].tolist() == [target != 217 for target in targets]
    assert found.values[found.in_bank].any() and not found.values[~found.in_bank].any()
    for at in (0, 2, 3):
        logits, _, evidence = plain_evidence(
            network, normalised(PIXELS[at]), targets[at], bank.block
        )
        expected = scipy_activations(evidence.numpy(), bank.basis(targets[at]))
        np.testing.assert_allclose(found.values[at, 0].flatten(1).T, expected, atol=1e-4)
        np.testing.assert_allclose(found.logits[at], logits.detach(), atol=1e-4)
    assert explainer.maps(PIXELS[1:2], [217])[0].classes[0].concepts.bank is None


@pytest.mark.parametrize("method", ["token_cx", "grad_cam"])
def test_a_float_input_reaches_the_network_unchanged(explainer, method):
    image = 5 * torch.randn(1, 3, 80, 80, generator=torch.Generator().manual_seed(0))
    expected = explainer.model.backbone.network(image)
    torch.testing.assert_close(explainer.logits(image), expected, atol=1e-4, rtol=1e-4)
    (outcome,) = explainer.explain([Task(image[0].numpy(), "tiny", method=method)])
    (found,) = outcome.explanations
    assert found.class_id == expected.argmax()
    assert found.logit == pytest.approx(float(expected.max()), abs=1e-4)


def test_a_normalized_input_is_drawn_as_its_pixels(tiny):
    np.testing.assert_array_equal(as_pixels(normalised(PIXELS[0])[0].numpy(), tiny), PIXELS[0])


@pytest.mark.parametrize("call", ["logits", "tokens", "activations", "maps"])
def test_a_number_that_is_not_finite_is_an_error(explainer, call):
    with pytest.raises(TokencxError, match="not finite"):
        getattr(explainer, call)(torch.full((1, 3, 80, 80), torch.nan))

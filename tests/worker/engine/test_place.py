"""PLACE's arithmetic, against autograd, scipy and functions whose answers are known."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment, nnls
from scipy.stats.qmc import Halton
from torch.nn.functional import normalize

from tokencx_worker.engine.concepts.place.autoencoders import train_autoencoder
from tokencx_worker.engine.concepts.place.dictionary import Dictionary
from tokencx_worker.engine.concepts.place.factorise import GramTerm, KlTerm, fit_plain, refine
from tokencx_worker.engine.concepts.place.importance import (
    deletion_and_insertion,
    dimmed,
    total_sobol,
)
from tokencx_worker.engine.concepts.place.tokens import (
    Split,
    Tokens,
    join_signs,
    patches_of,
    split_signs,
)
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.features.build.place import importance_of
from tokencx_worker.features.evaluate.place import formulas
from tokencx_worker.features.statistics import gini


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def small_split(tiny, group=2, **arguments):
    arguments = tiny.architecture_args | {"img_size": (80, 112), "num_classes": 5} | arguments
    network = seeded_network(tiny.architecture, **arguments)
    return Split(SplitViT(network, tiny.mean, tiny.std), 1, group)


def planted(noise=0.02):
    """Six signed directions. A token has one of them, and now and then a second."""
    directions = normalize(torch.randn(6, 48), dim=1)
    on = torch.nn.functional.one_hot(torch.randint(6, (40, 12))) | (torch.rand(40, 12, 6) < 0.05)
    codes = on * (0.5 + torch.rand(40, 12, 6))
    groups = codes @ directions + noise * torch.randn(40, 12, 48)
    return directions, codes, Tokens(torch.randn(40, 1, 48), groups)


@pytest.mark.parametrize("objective", ["plain", "gram", "kl"])
def test_planted_concepts_are_recovered(tiny, objective):
    directions, codes, tokens = planted()
    fit = refine(fit_plain(tokens, 6, 0), objective, small_split(tiny).logits, 0)
    found = Dictionary(fit.basis())
    cosines = directions @ normalize(join_signs(found.rows), dim=1).T
    _, match = linear_sum_assignment(cosines, maximize=True)
    assert cosines[range(6), match].min() > 0.97
    for own, recovered in zip(
        codes.unbind(2), found.encode(tokens.groups)[..., match].unbind(2), strict=True
    ):
        assert np.corrcoef(own.flatten(), recovered.flatten())[0, 1] > 0.95


@pytest.mark.parametrize("gated", [False, True])
def test_an_autoencoder_rebuilds_planted_tokens_from_sparse_codes(gated):
    _, _, tokens = planted()
    model = train_autoencoder(tokens.groups, 12, 0, gated=gated)
    codes = model.encode(tokens.groups)
    assert (model.decode(codes) - tokens.groups).square().sum() < 0.1 * tokens.groups.square().sum()
    assert codes.min() == 0
    assert (codes == 0).float().mean() > 0.4


def test_the_gram_terms_gradients_are_autograds():
    fit = fit_plain(planted(0.2)[2], 4, 0)
    codes, rows = (part.clone().requires_grad_() for part in (fit.codes, fit.rows))
    tokens, rebuilt = fit.tokens.groups / fit.scale, join_signs(codes @ rows)
    loss = (tokens @ tokens.mT - rebuilt @ rebuilt.mT).square().sum()
    by_codes, by_rows = torch.autograd.grad(loss, (codes, rows))
    term = GramTerm(fit)
    assert float(term.loss(fit.codes, fit.rows)) == pytest.approx(loss.item(), 1e-4)
    assert (term.by_codes(fit.rows)(fit.codes) - by_codes).norm() < 1e-3 * by_codes.norm()
    assert (term.by_rows(fit.codes)(fit.rows) - by_rows).norm() < 1e-3 * by_rows.norm()


@pytest.mark.parametrize("objective", ["gram", "kl"])
def test_an_objective_lowers_its_own_term(tiny, objective):
    logits, plain = small_split(tiny).logits, fit_plain(planted(0.2)[2], 4, 0)
    term = GramTerm(plain) if objective == "gram" else KlTerm(plain, logits, 0)
    fit = refine(plain, objective, logits, 0)
    assert term.loss(fit.codes, fit.rows) < 0.95 * term.loss(plain.codes, plain.rows)
    assert min(fit.codes.min(), fit.rows.min()) >= 0


@pytest.mark.parametrize("objective", ["plain", "gram"])
@pytest.mark.parametrize("groups", [torch.ones(1, 1, 48), torch.eye(48)[None, :3]])
def test_fewer_tokens_than_concepts_give_a_finite_basis(objective, groups):
    fit = refine(fit_plain(Tokens(groups[:, :0], groups), 25, 0), objective, None, 0)
    found = Dictionary(fit.basis())
    assert found.explained_variance(groups, found.encode(groups)) > 0.9


def test_codes_are_scipys_nnls_even_where_concepts_are_nearly_alike():
    rows = normalize(torch.rand(40, 96) ** 4 + 0.5 * torch.rand(96), dim=1)
    tokens = torch.randn(30, 48)
    assert torch.linalg.cond(rows @ rows.T) > 500
    expected = np.array([nnls(rows.T.numpy(), row)[0] for row in split_signs(tokens).numpy()])
    np.testing.assert_allclose(
        Dictionary(rows).encode(tokens), expected, atol=2e-3 * expected.max()
    )


@pytest.mark.parametrize("arguments", [{}, {"global_pool": "avg"}, {"reg_tokens": 2}])
@pytest.mark.parametrize("group", [1, 2, 3])
def test_groups_give_the_logits_of_their_copies(tiny, group, arguments):
    split = small_split(tiny, group, **arguments)
    network, count = split.network.network, split.network.prefix
    tokens = torch.randn(2, count + 35, 48).sign()
    grid = tokens[:, count:].mT.unflatten(2, (5, 7))
    means = torch.nn.functional.avg_pool2d(grid, group, ceil_mode=True)
    copies = means.repeat_interleave(group, 2).repeat_interleave(group, 3)[..., :5, :7]
    entering = torch.cat([tokens[:, :count], copies.flatten(2).mT], dim=1)
    expected = network.forward_head(network.norm(network.blocks[1:](entering)))
    torch.testing.assert_close(split.logits(*split.pool(tokens)), expected, atol=1e-4, rtol=0)


def test_an_overlong_token_takes_its_neighbours_place(tiny):
    ramp = 20 + torch.arange(35.0)[None, :, None].expand(1, 35, 48) / 7
    tokens = torch.cat([torch.zeros(1, 1, 48), ramp], dim=1)
    tokens[0, 1 + 17] = -900  # the middle of the grid
    torch.testing.assert_close(patches_of(small_split(tiny).network, tokens), ramp)


def test_sobol_indices_match_those_of_ishigamis_function():
    def ishigami(photo, scales):
        x, y, z = ((scales - 0.5) * 2 * math.pi).T
        return x.sin() + 7 * y.sin() ** 2 + 0.1 * z**4 * x.sin()

    designs = torch.tensor(Halton(6, seed=0).random(8192)).view(1, -1, 2, 3).transpose(1, 2)
    assert total_sobol(ishigami, designs) == pytest.approx([0.5576, 0.4424, 0.2437], abs=0.01)


def test_a_few_rows_for_each_photo_give_a_linear_functions_indices():
    slopes = torch.tensor([3.0, 0.0, 1.0, 2.0])

    def logits(photo, scales):  # the offset between photos must not count as variance
        return torch.stack([scales.sum(dim=1), scales @ slopes + 100 * photo], dim=1)

    found = importance_of(logits, torch.ones(64, dtype=torch.long), 4, 0)
    assert found[1] == 0
    assert found / found.sum() == pytest.approx(slopes**2 / 14, abs=0.02)
    assert found.sum() == pytest.approx(1, abs=0.15)


def test_dimming_scales_each_concepts_codes(tiny):
    split, found = small_split(tiny), Dictionary(normalize(torch.rand(3, 96), dim=1))
    prefix, codes = torch.randn(1, 48), 9 * torch.rand(1, 12, 3) * torch.tensor([1, 0, 1])
    scales = torch.tensor([[1, 0.2, 0.5], [0, 1, 1], [1, 0.9, 0.5]])
    expected = split.logits(prefix[None], found.decode(codes * scales[:, None]))
    torch.testing.assert_close(dimmed(split, prefix, codes, found.decode)(0, scales), expected)


def test_curves_follow_the_order_of_importance():
    def logits(photo, scales):  # class 1 needs concept 2, and nothing else
        return torch.stack([torch.full((len(scales),), 0.5), scales[:, 2]], dim=1)

    first, last = torch.tensor([1, 2, 9, 3]), torch.tensor([1, 2, 0, 3])
    assert deletion_and_insertion(logits, torch.tensor([1]), first) == (3.5 / 4, 3.5 / 4)
    assert deletion_and_insertion(logits, torch.tensor([1]), last) == (0.5 / 4, 0.5 / 4)


def test_the_metrics_give_sums_done_by_hand():
    assert gini(torch.tensor([[0, 0, 0, 5], [2, 2, 2, 2], [0, 0, 0, 0]])) == 0.75 / 3
    axes, doubled = torch.eye(3), torch.eye(3)[[1, 0, 0]]
    assert formulas.stability([axes, 2 * axes.flip(0), doubled]) == pytest.approx((1 + 4 / 3) / 3)
    assert formulas.max_cosine(doubled, axes) == 1
    assert formulas.max_cosine(axes, doubled) == pytest.approx(2 / 3)
    codes = torch.rand(20, 30, 4)
    assert formulas.code_agreement(codes, 5 * codes.flip(2)) > 0.99
    assert abs(formulas.code_agreement(codes, torch.rand(20, 30, 4))) < 0.2

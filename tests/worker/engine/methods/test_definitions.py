"""The methods that no library here has, against their definitions written the slow way."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.nn.functional import unfold

from tokencx_core.methods import METHODS
from tokencx_worker.engine.methods import ONE_PASS, SAMPLING, attribute
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.engine.methods.layers.attn_lrp import relevance_map
from tokencx_worker.engine.methods.layers.libra_any import fullgrad_terms
from tokencx_worker.engine.methods.layers.res_lrp import ResLrp, residual_rule
from tokencx_worker.engine.methods.probe import Probe
from tokencx_worker.engine.methods.trace import Gradient
from tokencx_worker.engine.networks import fingerprint
from tokencx_worker.engine.networks.rules import LIBRA

VITS = pytest.mark.parametrize("family", ["vit", "deit"])


def scaled(value, factor):
    """The same value, with its gradient times `factor`."""
    return value * factor + (value * (1 - factor)).detach()


def under_rules(network, *, lrp, residual=False):
    """A float64 copy whose modules follow the table of rules, for plain autograd."""

    def layer_norm(self, x):
        centred = x - x.mean(-1, keepdim=True)
        deviation = (x.var(-1, keepdim=True, correction=0) + self.eps).sqrt()
        return self.weight * centred / deviation.detach() + self.bias

    def attention(self, x, **_):
        q, k, v = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT * self.scale
        if lrp:
            mixed = scaled(scaled(scores, 0.5).softmax(-1) @ v, 0.5)
        else:
            mixed = scores.softmax(-1).detach() @ v
        return self.proj(mixed.transpose(1, 2).flatten(2))

    def gamma(x, weight, bias):
        terms = torch.cat([x[..., None, :] * weight, bias.expand(*x.shape[:-1], -1)[..., None]], -1)
        output = terms.sum(-1)
        extra = torch.where(output[..., None] > 0, terms.clamp(min=0), terms.clamp(max=0))
        boosted = (terms + 0.25 * extra).sum(-1)
        return boosted * (output / boosted).detach()

    def patches(self, x):
        rows = gamma(unfold(x, 16, stride=16).mT, self.weight.flatten(1), self.bias)
        return rows.mT.unflatten(2, (4, 4))

    def add(a, b):
        boosted = sum(torch.where(term.sign() == (a + b).sign(), 2 * term, term) for term in (a, b))
        return boosted * ((a + b) / boosted).detach()

    def block(self, x, **_):
        x = add(x, self.attn(self.norm1(x)))
        return add(x, self.mlp(self.norm2(x)))

    forwards = {
        "LayerNorm": layer_norm,
        "Attention": attention,
        "GELU": lambda self, x: x * torch.special.ndtr(x).detach(),
    }
    if lrp:
        forwards |= {"Linear": lambda self, x: gamma(x, self.weight, self.bias), "Conv2d": patches}
    if residual:
        forwards["Block"] = block
    network = copy.deepcopy(network).double()
    for module in network.modules():
        if forward := forwards.get(type(module).__name__):
            module.forward = types.MethodType(forward, module)
    return network


def assert_close(ours, expected):
    size = float(expected.detach().abs().max())
    torch.testing.assert_close(ours.double(), expected.double(), rtol=0, atol=1e-3 * size)


@VITS
@pytest.mark.parametrize("method", ["attn_lrp", "res_lrp"])
def test_lrp_follows_its_rules_term_by_term(probe_of, family, method):
    probe = probe_of(family)
    image = probe.image[None].double().requires_grad_()
    network = under_rules(probe.backbone.network, lrp=True, residual=method == "res_lrp")
    logit = network(image)[0, probe.target]
    assert logit.item() == pytest.approx(float(probe.forward.logits[0, probe.target]), abs=1e-4)
    logit.backward()
    assert_close(attribute(method, probe), (image * image.grad).sum((0, 1)))


def test_the_residual_rule_conserves_relevance_and_bounds_it_where_the_terms_cancel():
    a, b, gradient = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0)).double()
    a[:3], b[:3], gradient[:3] = torch.tensor([[3, 0, 5], [-2, 0, -5], [1, 1, 1]])
    by_a, by_b = residual_rule(a, b, gradient)
    relevance = (a + b) * gradient
    torch.testing.assert_close(a * by_a + b * by_b, relevance)
    assert (a[0] * by_a[0], b[0] * by_b[0]) == (1.5, -0.5)  # 6 and -2, over their sum
    assert ((a * by_a).abs() + (b * by_b).abs() <= 3 * relevance.abs()).all()


def test_res_lrp_conserves_the_logit_through_a_network_with_no_biases(probe_of):
    """Biases and softmax absorb relevance, so here attention passes all of it to the values."""
    probe = probe_of("vit")
    network = copy.deepcopy(probe.backbone.network)
    for name, parameter in network.named_parameters():
        if name.endswith("bias") or name in ("pos_embed", "cls_token"):
            parameter.zero_()

    class ThroughValues(ResLrp):
        attention = Gradient(LIBRA).attention

    probe = Probe(probe.backbone.on(network), probe.image, probe.target)
    logit = float(network(probe.image[None])[0, probe.target])
    assert float(relevance_map(probe, ThroughValues()).sum()) == pytest.approx(logit, rel=1e-3)


@VITS
def test_libra_fullgrad_sums_block_inputs_and_biases(probe_of, family):
    probe = probe_of(family)
    network, terms = under_rules(probe.backbone.network, lrp=False), []
    for block in network.blocks:
        block.register_forward_pre_hook(lambda _, inputs: terms.append((inputs[0], inputs[0])))
        for layer in block.modules():
            if isinstance(layer, nn.Linear | nn.LayerNorm):
                layer.register_forward_hook(lambda m, _, output: terms.append((output, m.bias)))
    logit = network(probe.image[None].double().requires_grad_())[0, probe.target]
    gradients = torch.autograd.grad(logit, [place for place, _ in terms])
    total = sum((g * factor).sum(-1) for g, (_, factor) in zip(gradients, terms, strict=True))
    assert_close(attribute("libra_fullgrad", probe), total[0, -16:].view(4, 4))


def test_fullgrad_adds_up_to_the_logit_under_the_rules(probe_of, family):
    probe = probe_of(family)
    network = copy.deepcopy(probe.backbone.network)
    for name in ("pos_embed", "cls_token", "dist_token"):  # inputs that are not the image
        getattr(network, name, torch.zeros(0)).zero_()
    terms = fullgrad_terms(network, probe.image, probe.target)
    total = terms.image.sum() + sum(term.sum() for term in terms.biases)
    logit = network(probe.image[None])[0, probe.target]
    assert float(total) == pytest.approx(float(logit), rel=2e-3, abs=1e-4)
    assert len(terms.blocks) >= 3


@VITS
def test_rollout_is_the_product_of_timms_attention(probe_of, family):
    probe = probe_of(family)
    network, seen = copy.deepcopy(probe.backbone.network), []
    for block in network.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda _, __, out: seen.append(out[0].mean(0)))
    network(probe.image[None])
    product = identity = torch.eye(len(seen[0]))
    for attention in seen:
        product = (attention + identity) / (attention + identity).sum(1, keepdim=True) @ product
    assert_close(attribute("rollout", probe), product[0, -16:].view(4, 4))


class Corner(nn.Module):
    """Class 0 reads one square near the top right, and nothing else."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(8.0), requires_grad=False)

    def forward(self, images):
        score = self.gain * (images[:, :, 8:16, 40:48].mean((1, 2, 3)) - 0.5)
        return torch.stack([score, torch.zeros_like(score)], dim=1)


def test_rise_finds_what_the_model_reads_and_averages_its_probability():
    backbone = Backbone(Corner(), (0,) * 3, (1,) * 3, plain_vit=False)
    found = attribute("rise", Probe(backbone, torch.ones(3, 64, 64), 0), 1000)
    row, column = divmod(int(found.argmax()), 64)
    assert 8 <= row < 16 and 40 <= column < 48
    assert float(found[32:].mean()) == pytest.approx(0.5, abs=0.04)  # the model is symmetric


def test_every_method_runs_is_seeded_and_leaves_the_network_alone(probe_of, family):
    probe = probe_of(family)
    network = probe.backbone.network
    before, random_state = fingerprint(network), torch.get_rng_state()
    for name in (*ONE_PASS, *SAMPLING):
        if probe.backbone.vit or not METHODS[name].vit_only:
            samples = METHODS[name].samples and 4
            found = attribute(name, probe, samples)
            assert found.ndim == 2 and found.isfinite().all(), name
            assert found.any() or name in ("grad_cam", "grad_cam_pp", "lime"), name  # these clip
            assert torch.equal(found, attribute(name, probe_of(family), samples)), name
    assert fingerprint(network) == before and torch.equal(random_state, torch.get_rng_state())
    assert not any(module._forward_pre_hooks for module in network.modules())


@pytest.mark.parametrize("name", ["smoothgrad", "vargrad", "gradient_shap", "rise", "lime"])
def test_another_seed_draws_other_samples(probe_of, name):
    first, second = (attribute(name, probe_of("vit", seed=seed), 4) for seed in (0, 1))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("name", SAMPLING)
def test_samples_pass_in_small_batches(probe_of, name):
    batches = []
    probe = probe_of("vit", between_passes=lambda: batches.append(1))
    attribute(name, probe, 16)
    passes = 16 // probe.backbone.batch + (name == "occlusion")
    assert len(batches) > passes if name == "lime" else len(batches) == passes  # its fit pauses too


def test_the_table_of_methods_names_what_the_engine_has():
    assert {*METHODS} == {"token_cx", *ONE_PASS, *SAMPLING}
    assert {name for name, method in METHODS.items() if method.samples} == {*SAMPLING}

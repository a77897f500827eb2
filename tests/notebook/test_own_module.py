"""A module is run as it is, and left as it was. Its own forward pass is the oracle."""

import copy
import gc
import subprocess
import sys
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

import tokencx
from tests.notebook.support import (
    KNOWN,
    LABELS,
    PHOTO,
    SAID,
    SQUARE,
    as_input,
    body,
    cnn,
    own_probabilities,
    probabilities,
    small,
    transform_of,
)
from tests.worker.models.support import seeded
from tokencx_core.errors import InvalidOption, UnsupportedModel

pytestmark = pytest.mark.filterwarnings("ignore:.*a softmax is assumed")

INPUT = as_input(SQUARE)


class Net(nn.Module):
    """A small CNN with any `forward`."""

    def __init__(self, run):
        super().__init__()
        self.body, self.other = body(), body()
        self.head, self.side = nn.Linear(16, 3), nn.Linear(16, 3)
        self.run, self.kept = run, []

    def forward(self, x):
        return self.run(self, x)


def net(run):
    return seeded(Net, run).requires_grad_()


def with_autocast(m, x):
    with torch.autocast("cuda", enabled=x.is_cuda):
        return m.head(m.body(x))


def with_a_gradient_hook(m, x):
    maps = m.body[:-2](x)
    maps.register_hook(m.kept.append)
    return m.head(maps.mean((2, 3)))


def with_a_division_in_place(m, x):
    features = m.body(x)
    features /= features.norm(dim=-1, keepdim=True)
    return 3 * m.head(features)


def with_a_frozen_body(m, x):
    with torch.no_grad():
        features = m.body(x)
    return m.head(features)


def with_two_votes(m, x):
    features = m.body(x)
    return torch.stack([m.head(features).softmax(1), m.side(features).softmax(1)]).mean(0)


def softmax(logits):
    return logits.softmax(dim=-1)


# Each forward, and how its output becomes probabilities.
FORWARDS = {
    "autocast": (with_autocast, softmax),
    "gradient hook": (with_a_gradient_hook, softmax),
    "in place": (with_a_division_in_place, softmax),
    "no_grad": (with_a_frozen_body, softmax),
    "detach": (lambda m, x: m.head(m.body(x).detach()), softmax),
    "view": (lambda m, x: m.head(m.body[:-1](x).view(len(x), -1)), softmax),
    "squeeze": (lambda m, x: m.head(m.body[:-1](x).squeeze()), softmax),
    "changes its input": (lambda m, x: m.head(m.body(x.mul_(2))), softmax),
    "loss first": (lambda m, x: (None, m.head(m.body(x))), lambda out: softmax(out[1])),
    "features too": (lambda m, x: ((f := m.body(x)), m.head(f)), lambda out: softmax(out[1])),
    "softmax": (lambda m, x: m.head(m.body(x)).softmax(1), lambda out: out),
    "log_softmax": (lambda m, x: m.head(m.body(x)).log_softmax(1), torch.exp),
    "sigmoid": (lambda m, x: m.head(m.body(x)).sigmoid(), lambda out: out),
    "averaged votes": (with_two_votes, lambda out: out),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_any_forward_gives_its_own_probabilities_and_concepts(name):
    run, ending = FORWARDS[name]
    model = net(run)
    expected = ending(model(INPUT[None].clone())).detach().flatten()

    answers = tokencx.explain(model, [SQUARE, INPUT], labels=LABELS, contributions=True, **SAID)

    for answer in answers:
        np.testing.assert_allclose(probabilities(answer), expected, atol=1e-5)
        assert answer.explanations[0].saliency.max() == pytest.approx(1)
        assert answer.explanations[0].concepts


def test_a_last_softmax_changes_neither_the_logits_nor_the_maps():
    plain, ended = (net(FORWARDS[name][0]) for name in ("autocast", "softmax"))

    first, second = (tokencx.explain(m, INPUT, **KNOWN).explanations[0] for m in (plain, ended))

    assert first.logit == pytest.approx(second.logit)
    np.testing.assert_allclose(first.saliency, second.saliency, atol=1e-5)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["ensemble", "dense", "TorchScript"])
def test_a_network_with_no_feature_map_gets_the_gradient_methods(kind):
    model = {
        "ensemble": lambda: net(lambda m, x: (m.head(m.body(x)) + m.side(m.other(x))) / 2),
        "dense": lambda: seeded(nn.Sequential, nn.Flatten(), nn.Linear(3072, 3)),
        "TorchScript": lambda: torch.jit.trace(cnn(), INPUT[None]),
    }[kind]()
    image = INPUT[None].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model(image)[0, 1], image)
    expected = gradient[0].abs().sum(dim=0)

    by_default = tokencx.explain(model, INPUT, **KNOWN)
    saliency = tokencx.explain(model, INPUT, method="saliency", target=1, **KNOWN)

    assert by_default.method == "integrated_gradients"
    assert "no feature map" in by_default.warnings[0]
    np.testing.assert_allclose(
        probabilities(by_default), own_probabilities(model, INPUT), atol=1e-5
    )
    found = saliency.explanations[0].saliency
    assert np.corrcoef(found.ravel(), expected.ravel())[0, 1] > 0.999
    with pytest.raises(InvalidOption, match=r"no feature map.*smoothgrad"):
        tokencx.explain(model, INPUT, method="grad_cam", **KNOWN)


def test_outputs_that_could_each_be_the_logits_are_named_and_can_be_picked():
    model = net(lambda m, x: {"aux": m.side(f := m.body(x)), "out": m.head(f)})
    wrapped = net(lambda m, x: [SimpleNamespace(probs=row) for row in m.head(m.body(x))])

    with pytest.raises(UnsupportedModel, match=r"'aux'.*'out'.*output="):
        tokencx.explain(model, INPUT, **KNOWN)
    with pytest.raises(UnsupportedModel, match="a SimpleNamespace"):
        tokencx.explain(wrapped, INPUT, **KNOWN)
    answer = tokencx.explain(model, INPUT, output=lambda out: out["out"], **KNOWN)

    expected = model(INPUT[None])["out"][0].softmax(0).detach()
    np.testing.assert_allclose(probabilities(answer), expected, atol=1e-6)


def switches():
    backends = torch.backends
    precisions = backends.fp32_precision, backends.cudnn.conv.fp32_precision
    return *precisions, backends.cuda.matmul.fp32_precision, backends.cudnn.benchmark


@pytest.mark.parametrize("method", ["token_cx", "libra_fullgrad", "smoothgrad"])
@pytest.mark.parametrize("kind", ["vit", "vit with a hook", "cnn"])
def test_nothing_is_left_changed(kind, method, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = small(kind[:3])
    next(model.parameters()).requires_grad_(False)
    next(model.children()).eval()
    if kind != "vit":
        model.register_forward_hook(lambda *_: None)
    before, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def state():
        parts = [(m.training, len(m._forward_hooks), *vars(m)) for m in model.modules()]
        return parts, [(p.requires_grad, p.grad, p.stride()) for p in model.parameters()]

    was, tensor = (state(), switches()), transform_of(model)(PHOTO)
    with torch.inference_mode(), torch.autocast("cpu"):
        answer = tokencx.explain(model, tensor, method=method, preprocessed=True)

    assert (state(), switches()) == was
    assert torch.equal(torch.get_rng_state(), seed)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert not [*tmp_path.iterdir()]
    np.testing.assert_allclose(probabilities(answer), own_probabilities(model, tensor), atol=1e-5)


@pytest.mark.parametrize("kind", ["vit", "cnn", "cnn with checkpointing"])
def test_training_goes_on_as_if_nothing_had_been_explained(kind):
    def trained(*, explaining):
        model, batch = small(kind[:3], drop_rate=0.2), torch.stack([INPUT, -INPUT])
        model.set_grad_checkpointing(kind.endswith("checkpointing"))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        torch.manual_seed(0)
        for _ in range(2):
            loss = model(batch).square().mean()
            if explaining:  # between the forward and the backward pass
                found = probabilities(tokencx.explain(model, INPUT, preprocessed=True))
                expected = own_probabilities(copy.deepcopy(model), INPUT)
                np.testing.assert_allclose(found, expected, atol=1e-5)
            loss.backward()
            optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(trained(explaining=True), trained(explaining=False), atol=0, rtol=0)


def test_the_users_hooks_see_real_activations_and_kept_losses_do_no_harm():
    model, seen = cnn(), []
    model[0].register_forward_hook(lambda _, __, output: seen.append(output.detach()))
    model.losses = [model(INPUT[None]).sum()]

    tokencx.explain(model, INPUT, **KNOWN)

    assert len(seen) > 1
    assert all(torch.allclose(each, seen[0], atol=1e-6) for each in seen)


def test_threads_may_explain_one_module_while_another_runs_it():
    model, together, stop = cnn(), threading.Barrier(4), threading.Event()
    expected = own_probabilities(model, INPUT)

    def explain(_):
        together.wait()
        return probabilities(tokencx.explain(model, INPUT, interventions=True, **KNOWN))

    def infer():
        found = [own_probabilities(model, INPUT)]
        while not stop.wait(0.001):
            found.append(own_probabilities(model, INPUT))
        return found

    with ThreadPoolExecutor(5) as pool:
        inferred = pool.submit(infer)
        try:
            found = list(pool.map(explain, range(4)))
        finally:
            stop.set()

    np.testing.assert_allclose(rows := found + inferred.result(), [expected] * len(rows), atol=1e-6)


@pytest.mark.parametrize("setting", [torch.float64, torch.bfloat16, "meta"])
@pytest.mark.parametrize("kind", ["vit", "cnn"])
def test_torchs_default_type_and_device_do_not_reach_in(kind, setting):
    model, is_device = small(kind), setting == "meta"
    expected = own_probabilities(model, INPUT)
    try:
        (torch.set_default_device if is_device else torch.set_default_dtype)(setting)
        answer = tokencx.explain(model, INPUT, preprocessed=True)
        assert setting in (torch.get_default_dtype(), torch.get_default_device().type)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)

    np.testing.assert_allclose(probabilities(answer), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_module_runs_in_its_own_precision(dtype):
    model = cnn().to(dtype)
    expected = model(INPUT[None].to(dtype))[0].detach().float().softmax(0)

    answer = tokencx.explain(model, INPUT, contributions=True, **KNOWN)

    np.testing.assert_allclose(probabilities(answer), expected, atol=1e-5)


def test_weights_that_were_loaded_under_inference_mode_are_explained():
    with torch.inference_mode():
        model = nn.Sequential(*body(), nn.Linear(16, 3))

    answer = tokencx.explain(model, INPUT, **KNOWN)

    np.testing.assert_allclose(probabilities(answer), own_probabilities(model, INPUT), atol=1e-6)


def transformers_vit():
    import transformers as hf

    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
    config = hf.ViTConfig(image_size=32, patch_size=8, intermediate_size=64, num_labels=3, **sizes)
    return seeded(hf.ViTForImageClassification, config).requires_grad_()


VITS = {
    "timm": lambda: small(init_values=0.5),
    "transformers": transformers_vit,
    "torchvision": lambda: seeded(
        torchvision.models.VisionTransformer, 32, 8, 3, 2, 64, 64, 0, 0, 3
    ),
}


def logits_of(model):
    output = model.eval()(INPUT[None])
    return getattr(output, "logits", output)[0].detach()


@pytest.mark.parametrize("library", VITS)
def test_a_plain_vit_gives_the_same_maps_on_the_fast_path_and_through_its_own_forward(library):
    model, said = VITS[library](), KNOWN | {"preprocessed": True}
    assert tokencx.explain(model, INPUT, method="rollout", **said).method == "rollout"
    fast = tokencx.explain(model, INPUT, **said).explanations[0]

    model.register_forward_hook(lambda *_: None)
    own = tokencx.explain(model, INPUT, **said).explanations[0]

    assert fast.logit == pytest.approx(float(logits_of(model).max()), abs=1e-4)
    np.testing.assert_allclose(fast.saliency, own.saliency, atol=1e-3)
    with pytest.raises(InvalidOption, match="needs a plain ViT"):
        tokencx.explain(model, INPUT, method="rollout", **said)


def first(model, kind):
    return next(part for part in model.modules() if isinstance(part, kind))


CHANGES = {
    "all weights": lambda m: [p.data.mul_(1.1) for p in m.parameters()],
    "one of attention": lambda m: next(p for p in m.parameters() if p.ndim == 2).data[0, 1].add_(9),
    "an epsilon": lambda m: setattr(first(m, nn.LayerNorm), "eps", 3.0),
    "a hook": lambda m: first(m, nn.Conv2d).register_forward_hook(lambda _, __, out: -out),
    "a forward": lambda m: setattr(first(m, nn.LayerNorm), "forward", torch.sin),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_an_answer_follows_any_change_of_a_vit(library, change):
    model = VITS[library]()
    explainer = tokencx.Explainer(model, preprocessed=True, **KNOWN)
    before = probabilities(explainer.explain(INPUT))

    CHANGES[change](model)
    after = probabilities(explainer.explain(INPUT))

    assert np.abs(after - before).max() > 1e-4
    np.testing.assert_allclose(after, logits_of(model).softmax(0), atol=1e-5)


def test_an_answer_follows_the_adapter_that_is_active():
    import peft

    def lora():
        return peft.LoraConfig(r=2, target_modules=["qkv"], init_lora_weights=False)

    def check():
        found = probabilities(tokencx.explain(model, INPUT, preprocessed=True))
        np.testing.assert_allclose(found, logits_of(model).softmax(0), atol=1e-5)
        return tuple(found.round(3))

    model = peft.get_peft_model(small(), lora())
    model.add_adapter("night", lora())
    seen = {check()}
    model.set_adapter("night")
    seen.add(check())
    with model.disable_adapter():
        seen.add(check())

    assert len(seen) == 3


@pytest.mark.parametrize("kind", ["vit", "cnn"])
def test_a_module_is_not_kept_alive(kind):
    model = small(kind)
    tokencx.explain(model, PHOTO)
    alive = weakref.ref(model), weakref.ref(next(model.parameters()))

    del model
    gc.collect()

    assert [each() for each in alive] == [None, None]


def test_a_one_logit_model_explains_either_side():
    model = small("cnn", num_classes=1).eval()
    expected = float(model(INPUT[None]).detach().sigmoid())
    said = {"labels": ["fine", "cracked"], "activation": "sigmoid", "preprocessed": True}

    answer = tokencx.explain(model, INPUT, top_k=2, **said)

    found = {each.label: each.probability for each in answer.explanations}
    assert found == pytest.approx({"cracked": expected, "fine": 1 - expected}, abs=1e-5)
    assert all(each.saliency.any() for each in answer.explanations)


def test_a_target_function_gets_one_images_output_and_is_explained_by_its_gradient():
    model = seeded(nn.Sequential, *body()[:-2], nn.Conv2d(16, 3, 1), nn.Sigmoid())

    def left_half(masks):
        return masks[2, :, :4].sum()

    image = INPUT[None].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(value := left_half(model(image)[0]), image)

    (answer, _) = tokencx.explain(model, [INPUT, -INPUT], target=left_half)
    plain = tokencx.explain(model, INPUT, target=left_half, method="saliency").explanations[0]

    assert answer.outputs[0].label == "left_half"
    assert answer.outputs[0].value == pytest.approx(float(value.detach()), rel=1e-5)
    saliency = answer.explanations[0].saliency
    assert saliency[:, :4].sum() > 3 * saliency[:, 4:].sum()
    assert np.corrcoef(plain.saliency.ravel(), gradient[0].abs().sum(0).ravel())[0, 1] > 0.999


@pytest.mark.parametrize(
    ("keywords", "kind", "words"),
    [
        ({"traget": 1}, InvalidOption, "did you mean 'target'"),
        ({"target": "purple"}, InvalidOption, "no class 'purple'"),
        ({"target": lambda row: row}, InvalidOption, r"shape \(3,\), and must return"),
        (
            {"target": lambda row: row[0, 1]},
            InvalidOption,
            r"fails on a tensor of the shape \(3,\)",
        ),
        ({"target": lambda row: row.argmax()}, UnsupportedModel, "No gradient"),
        ({"labels": ["a", "b"]}, InvalidOption, "2 labels"),
        ({"block": 7}, InvalidOption, "offers 1 to 3"),
        ({"device": "tpu"}, InvalidOption, "device='tpu'"),
    ],
)
def test_a_bad_keyword_is_refused_with_its_cause(keywords, kind, words):
    with pytest.raises(kind, match=words):
        tokencx.explain(cnn(), INPUT, **KNOWN | keywords)


def test_a_forward_that_fails_is_reported_with_the_inputs_shape():
    with pytest.raises(UnsupportedModel, match=r"\(1, 3, 48, 48\)"):
        tokencx.explain(small(), torch.randn(3, 48, 48))
    with pytest.raises(UnsupportedModel, match="no torch module"):
        tokencx.explain(PHOTO, small())


@pytest.mark.parametrize("target", [np.int64(2), torch.tensor(2), np.array([2]), "blue"])
def test_a_target_may_be_any_kind_of_number(target):
    answer = tokencx.explain(cnn(), INPUT, target=target, **KNOWN)
    assert answer.explanations[0].label == "blue"


def test_numbered_labels_are_a_warning_that_names_the_keyword():
    with pytest.warns(UserWarning, match="numbered: see labels="):
        tokencx.explain(cnn(), INPUT)


@pytest.mark.slow
def test_importing_tokencx_loads_no_torch():
    program = "import sys; from tokencx import *; explain; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_an_explainer_that_was_made_before_a_fork_answers_in_the_fork():
    program = """
import multiprocessing, sys, tokencx, torch
torch.set_num_threads(1)
explainer = tokencx.Explainer(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2)))
multiprocessing.set_start_method("fork")
job = multiprocessing.Process(target=explainer.explain, args=[torch.randn(3, 8, 8)])
job.start(), job.join(), sys.exit(job.exitcode)
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", program], check=True, timeout=120)

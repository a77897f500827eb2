"""Modules in memory. Their own forward pass is the oracle."""

import copy

import peft
import pytest
import timm
import torch
import transformers as hf
from torch import nn

from tests.worker.models.families import STATE_DICTS, TRANSFORMERS
from tests.worker.models.support import SMALL, images, seeded
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.loading import assemble
from tokencx_worker.models.modules import convert_module


def vit(**changes):
    return seeded(timm.create_model, "vit_tiny_patch16_224", **SMALL | {"num_classes": 3} | changes)


def logits(model):
    return assemble(model.spec, model.weights)(images(model.spec))


class MeanOfPatches(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = hf.ViTModel(TRANSFORMERS["vit"]().config)
        self.out = nn.Sequential(nn.Linear(24, 9), nn.SiLU(), nn.Linear(9, 3))

    def forward(self, normalised):
        return self.out(self.body(normalised).last_hidden_state[:, 1:].mean(dim=1))


MODULES = {
    "timm, with arguments": lambda: vit(num_heads=4, global_pool="max", img_size=(48, 24)),
    "timm cnn": lambda: seeded(timm.create_model, "test_resnet", global_pool="max", num_classes=3),
    "torchvision": STATE_DICTS["torchvision vit"][0],
    "transformers": TRANSFORMERS["convnext"],
    "a forward of its own": lambda: seeded(MeanOfPatches),
    "data parallel": lambda: nn.DataParallel(vit()),
    "peft": lambda: peft.get_peft_model(
        vit(), peft.LoraConfig(r=2, target_modules=["qkv"], init_lora_weights=False)
    ),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_needs_no_flags_and_is_left_as_it_was(name):
    module = MODULES[name]().train().requires_grad_()
    before = copy.deepcopy(module.state_dict())

    model = convert_module("own", module)
    found = logits(model)
    for tensor in model.weights.values():
        tensor.zero_()

    assert module.training
    assert all(parameter.requires_grad for parameter in module.parameters())
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    expected = module.eval()(images(model.spec))
    torch.testing.assert_close(found, getattr(expected, "logits", expected), atol=1e-4, rtol=0)


def test_a_last_sigmoid_shows_the_activation():
    model = convert_module("own", nn.Sequential(network := vit(), nn.Sigmoid()))

    assert model.spec.multi_label
    torch.testing.assert_close(logits(model), network(images(model.spec)))


@pytest.mark.slow
def test_a_forward_pass_that_the_weights_do_not_show_is_followed():
    (module := vit()).blocks[1].register_forward_hook(lambda _, __, tokens: tokens.flip(1))

    model = convert_module("own", module, Choices(input_size=(32, 32)))

    torch.testing.assert_close(logits(model), module(images(model.spec)), atol=1e-4, rtol=0)

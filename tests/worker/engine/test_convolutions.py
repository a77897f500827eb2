"""Packed convolutions, against torch's own layers and plain autograd."""

import pytest
import timm
import torch
from torch import nn

from tokencx_worker.engine.networks.cuts import find_cuts
from tokencx_worker.engine.networks.matmul import has_onednn
from tokencx_worker.engine.networks.stages import SplitStages
from tokencx_worker.engine.tuned.convolutions import packed_stages

pytestmark = pytest.mark.skipif(not has_onednn(torch.ones(1)), reason="needs oneDNN on x86")


class Block(nn.Module):
    def __init__(self, shares_output=False, **geometry):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(8, 8, **geometry), nn.BatchNorm2d(8)
        self.shares_output = shares_output

    def forward(self, features):
        output = self.convolution(features)
        return (self.norm(output) + self.shares_output * output).relu()


def odd_network(shares_output=False):
    blocks = [
        Block(kernel_size=3, padding=1, stride=2),
        Block(kernel_size=3, padding=2, dilation=2),
        Block(kernel_size=(1, 3), padding=(0, 1), bias=False),
        Block(kernel_size=3, padding=1, groups=2),
        Block(kernel_size=3, padding=1, padding_mode="reflect"),
        Block(kernel_size=2, stride=2),
        Block(kernel_size=1, shares_output=shares_output),
        Block(kernel_size=3, padding=1),
        Block(kernel_size=3, padding=1),
    ]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    return nn.Sequential(nn.Conv2d(3, 8, 4, 2, 1), *blocks, *head)


def split_of(network):
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                nn.init.uniform_(values, 0.2, 1)
            layer.running_mean -= 0.6
    network.eval().requires_grad_(False)
    return SplitStages(network, (0, 0, 0), (1, 1, 1), find_cuts(network, (64, 64)), 5, 1)


@pytest.mark.parametrize("name", ["odd", "test_resnet"])
def test_logits_and_gradients_equal_those_of_the_plain_network(name):
    torch.manual_seed(0)
    split = split_of(odd_network() if name == "odd" else timm.create_model(name, num_classes=5))
    packed, images = packed_stages(split), torch.randn(3, 3, 64, 64, requires_grad=True)
    ours, plain = packed.tail(images, 0)[0], split.network(images)
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)
    ours, plain = (torch.autograd.grad(logits[:, 1].sum(), images)[0] for logits in (ours, plain))
    assert (ours - plain).norm() < 1e-3 * plain.norm()
    assert not any("forward" in vars(layer) for layer in split.network.modules())


def test_a_convolution_whose_output_is_also_read_elsewhere_is_not_folded_wrongly():
    torch.manual_seed(0)
    assert packed_stages(split_of(odd_network(shares_output=True))) is None

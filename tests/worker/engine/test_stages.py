"""Networks that are no plain ViT, split at a feature map, against hooks and plain autograd."""

from functools import cache

import pytest
import torch
from torch import nn
from torch.nn.functional import interpolate

from tests.worker.engine.methods.conftest import FAMILIES, SIZE
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.engine.networks.cuts import CannotCut, find_cuts
from tokencx_worker.engine.networks.omission import logits_without
from tokencx_worker.engine.networks.rules import LIBRA
from tokencx_worker.engine.networks.stages import SplitStages
from tokencx_worker.engine.tuned.checked import seeded_pixels

_TOKENS = {"img_size": SIZE, "patch_size": 8, "embed_dim": 16, "depth": 3, "num_heads": 2}
NETWORKS = {name: own for name, own in FAMILIES.items() if name not in ("vit", "deit")} | {
    "convnext": ("test_convnext", {}),
    "efficientnet": ("test_efficientnet", {}),
    "beit": ("beit_base_patch16_224", _TOKENS),
    "rotary": ("eva02_tiny_patch14_224", _TOKENS),
}
PIXELS = seeded_pixels(2, (SIZE, SIZE))


def split(network, size=(SIZE, SIZE), block=None):
    anatomy = find_cuts(network, size)
    block = block or anatomy.default_block()
    return SplitStages(network, (0.5,) * 3, (0.25,) * 3, anatomy, 10, block)


@cache
def split_of(family):
    name, arguments = NETWORKS[family]
    return split(seeded_network(name, num_classes=10, **arguments))


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-3 * float(theirs.abs().max()), rtol=0)


@pytest.mark.parametrize("family", NETWORKS)
def test_the_halves_give_the_networks_own_map_logits_and_gradient(family):
    own, seen = split_of(family), []
    images = own.normalise(PIXELS)
    layer = own.network.get_submodule(own.layer)
    with layer.register_forward_hook(lambda _, __, output: seen.append(output)):
        expected = own.network(images.clone().requires_grad_())
    (plain,) = torch.autograd.grad(expected[:, 3].sum(), seen)

    def rows(maps):
        last = maps.ndim == 3 or family == "swin"
        return maps.detach().flatten(1, -2) if last else maps.detach().flatten(2).mT

    tokens = own.trunk(images, own.block).requires_grad_()
    logits = own.tail(tokens, own.block)[0]

    assert own.grid == (8, 8)
    close(tokens.detach(), rows(seen[0]))
    close(logits.detach(), expected.detach())
    close(torch.autograd.grad(logits[:, 3].sum(), tokens)[0], rows(plain))
    close(own.tail(tokens, own.block, LIBRA)[0].detach(), expected.detach())
    assert not any(part._forward_hooks or "forward" in vars(part) for part in own.network.modules())


@pytest.mark.parametrize("family", ["resnet", "swin", "pvt", "efficientnet"])
def test_every_block_is_a_place_to_cut(family):
    own = split_of(family)
    images = own.normalise(PIXELS)
    for block in range(own.depth + 1):
        close(own.tail(own.trunk(images, block), block)[0], own.network(images))


@pytest.mark.parametrize("family", NETWORKS)
def test_the_tails_parameters_are_those_that_it_passes_a_gradient_to(family):
    own = split_of(family)
    tokens = own.trunk(own.normalise(PIXELS), own.block)
    named = dict(own.network.requires_grad_().named_parameters())
    try:
        logits = own.tail(tokens, own.block)[0]
        gradients = torch.autograd.grad(logits.sum(), [*named.values()], allow_unused=True)
    finally:
        own.network.requires_grad_(False)

    reached = {name for name, found in zip(named, gradients, strict=True) if found is not None}
    assert own.tail_parameters(own.block).keys() == reached


def test_a_wide_input_keeps_its_rows_and_columns():
    network = split_of("resnet").network
    own = split(network, (48, 112))
    images = own.normalise(seeded_pixels(1, own.size))
    expected = network.forward_intermediates(images, indices=[2], intermediates_only=True)[0]

    assert own.grid == (6, 14)
    close(own.trunk(images, own.block), expected.flatten(2).mT)


def test_a_new_head_leaves_the_numbers_of_the_blocks():
    layers = [["linear", 96, 8], *[["linear", 8, 8]] * 40]
    bare, deep = (
        find_cuts(seeded_network("test_resnet", **head), (SIZE, SIZE)).cuts
        for head in ({"num_classes": 0}, {"head_layers": layers})
    )
    assert bare == deep


def test_a_left_out_patch_takes_the_mean_colour():
    own = split_of("resnet")
    left_out = torch.rand(3, 64, generator=torch.Generator().manual_seed(0)) < 0.4
    covered = interpolate(left_out.view(3, 1, 8, 8).float(), SIZE).permute(0, 2, 3, 1) > 0
    painted = torch.where(covered, 0, (PIXELS[0] / 255 - 0.5) / 0.25).permute(0, 3, 1, 2)

    close(logits_without(own, PIXELS[0], left_out, batch=2), own.network(painted))


def test_a_map_that_a_shortcut_passes_by_is_no_cut():
    class Bypassed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Conv2d(3, 3, 3, 2)

        def forward(self, images):
            return self.layer(images).mean(dim=(2, 3)) + images.mean(dim=(2, 3))

    with pytest.raises(CannotCut, match="no module whose output"):
        find_cuts(Bypassed().requires_grad_(False), (16, 16))

import os
import platform
import subprocess
import sys

import pytest
import torch

from tokencx_worker.engine.concepts.bases import SeededBank
from tokencx_worker.engine.maps import correlation
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.engine.networks.matmul import OneDnnProducts
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.plain import Engine
from tokencx_worker.engine.tuned.checked import choose_engine, int8_engine, seeded_pixels
from tokencx_worker.engine.tuned.int8 import Int8Linear, Int8Products

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="int8 needs oneDNN on x86")


@torch.no_grad()
def test_a_huge_token_spoils_neither_itself_nor_the_others():
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(256, 64), torch.randn(6, 256)
    rows[0] *= 1000
    rows[1] = 0
    expected = layer(rows)
    error = (Int8Linear(layer)(rows.clone()) - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < 0.02


@torch.no_grad()
def test_the_largest_products_do_not_saturate():
    layer, rows = torch.nn.Linear(256, 8), torch.ones(1, 256)
    layer.weight.fill_(1)
    layer.weight[4:] = -1
    rows[0, 0] = 0
    torch.testing.assert_close(Int8Linear(layer)(rows.clone()), layer(rows), atol=1e-2, rtol=0)


@pytest.mark.parametrize(("precision", "kind"), [("auto", OneDnnProducts), ("fast", Int8Products)])
def test_int8_is_used_only_when_asked_for(precision, kind):
    network = seeded_network("vit_tiny_patch16_224", img_size=64, embed_dim=48, depth=4)
    vit = SplitViT(network, (0.5,) * 3, (0.5,) * 3)
    assert type(choose_engine(vit, batch=8, block=2, precision=precision).network.products) is kind


@pytest.mark.parametrize("recipe", ["published", "parts"])
@pytest.mark.parametrize("block", [1, 2, 3])
def test_fast_agrees_with_float32_at_any_block(recipe, block):
    network = seeded_network("vit_tiny_patch16_224", img_size=64, embed_dim=96, depth=4)
    vit, bank = SplitViT(network, (0.5,) * 3, (0.5,) * 3), SeededBank(2, 96, 4, recipe=recipe)
    asked = seeded_pixels(3, vit.size), torch.tensor([[0, 1]] * 3), bank, block
    exact, fast = Engine(vit).explain(*asked), int8_engine(vit, 4, 2).explain(*asked)
    assert 0 < (fast.logits - exact.logits).norm() < 0.05 * exact.logits.norm()
    assert correlation(fast.maps.saliency, exact.maps.saliency).min() > 0.97


CAPPED = """
import torch
from tokencx_worker.engine.tuned.int8 import Int8Linear, has_bfloat16
layer, rows = torch.nn.Linear(256, 8).requires_grad_(False), torch.ones(1, 256)
layer.weight.fill_(1)
torch.testing.assert_close(Int8Linear(layer)(rows), layer(rows), atol=1e-2, rtol=0)
assert not has_bfloat16()
"""


@pytest.mark.slow
def test_capped_to_avx2_nothing_saturates_and_bfloat16_is_not_emulated():
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", CAPPED], env=environment, check=True)

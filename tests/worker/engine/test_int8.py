import platform

import pytest
import torch

from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.engine.products import OneDnnProducts
from tokencx_worker.engine.tuned.checked import choose_engine
from tokencx_worker.engine.tuned.int8 import Int8Linear, Int8Products
from tokencx_worker.engine.vit import SplitViT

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
    assert type(choose_engine(vit, batch=8, block=2, precision=precision).vit.products) is kind

import pytest
import torch

from tests.oracles import logits_of_kept, normalised
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.engine.networks.omission import logits_without
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.tuned.checked import seeded_pixels

SMALL = {"img_size": (48, 80), "embed_dim": 32, "depth": 3, "num_heads": 2, "num_classes": 7}
VIT = "vit_tiny_patch16_224"
KINDS = {
    "plain": (VIT, {}),
    "distilled": ("deit_tiny_distilled_patch16_224", {}),
    "registers": (VIT, {"reg_tokens": 2, "no_embed_class": True, "pre_norm": True}),
    "general blocks": (VIT, {"qk_norm": True, "init_values": 0.5}),
    "mean of patches": (VIT, {"global_pool": "avg"}),
    "attention pool": (VIT, {"global_pool": "map", "class_token": False}),
}
PIXELS = seeded_pixels(1, SMALL["img_size"])[0]


def small_vit(kind):
    name, arguments = KINDS[kind]
    return SplitViT(seeded_network(name, **SMALL, **arguments), (0.5,) * 3, (0.5,) * 3)


@pytest.mark.parametrize("kind", KINDS)
def test_sequences_of_any_length_in_one_pass_give_what_timm_gives_for_each(kind):
    vit = small_vit(kind)
    chance = torch.tensor([0.5, 0, 0.8, 0.2, 0.6, 0.4, 0.7])[:, None]
    left_out = torch.rand(7, 15, generator=torch.Generator().manual_seed(0)) < chance
    expected = torch.cat([logits_of_kept(vit.network, normalised(PIXELS), ~x) for x in left_out])
    found = logits_without(vit, PIXELS, left_out, batch=3)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(found[1], vit.network(normalised(PIXELS))[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_with_every_patch_left_out_the_logits_are_finite_and_know_no_photo(kind):
    vit, left_out = small_vit(kind), torch.tensor([[True] * 15, [False] * 15])
    first, second = (logits_without(vit, x, left_out, batch=2)[0] for x in (PIXELS, 255 - PIXELS))
    torch.testing.assert_close(first, second)
    assert first.isfinite().all()


def test_short_sequences_share_short_passes(monkeypatch):
    vit, shapes = small_vit("plain"), set()
    block = vit.block
    monkeypatch.setattr(vit, "block", lambda *a, **k: shapes.add(a[1].shape[:2]) or block(*a, **k))
    left_out = torch.arange(15) < torch.tensor([0, 12, 1, 13])[:, None]
    logits_without(vit, PIXELS, left_out, batch=2)
    assert shapes == {(2, 16), (2, 4)}

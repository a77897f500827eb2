import pytest
import torch

from tests.oracles import normalised, plain_evidence
from tokencx_core.catalog import BUILT_IN
from tokencx_worker.engine.concepts.evidence import compute_evidence, most_likely
from tokencx_worker.engine.networks import fingerprint, seeded_network
from tokencx_worker.engine.networks.vit import SplitViT

SMALL = {"img_size": (48, 80), "embed_dim": 32, "depth": 4, "num_heads": 2}


def random_pixels(count, size):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(256, (count, *size, 3), generator=generator, dtype=torch.uint8)


def assert_plain(vit, pixels, targets, block):
    found = compute_evidence(vit, pixels, targets, block)
    assert found.evidence.any()
    for image, photo in enumerate(pixels):
        for slot, target in enumerate(found.targets[image].tolist()):
            inputs = normalised(photo, vit.mean, vit.std)
            ours = (
                found.logits[image],
                found.patch_weights[image, slot],
                found.evidence[image, slot],
            )
            plain = plain_evidence(vit.network, inputs, target, block)
            torch.testing.assert_close(ours, plain, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "prefix"), [("vit_b16", 1), ("deit_b16_distilled", 2)])
def test_full_size_architectures_match_plain_autograd(name, prefix):
    spec = BUILT_IN[name]
    vit = SplitViT(seeded_network(spec.architecture), spec.mean, spec.std)
    assert (vit.prefix, vit.grid, vit.channels) == (prefix, spec.grid, spec.channels)
    assert_plain(vit, random_pixels(1, vit.size), torch.tensor([[217]]), spec.block)


@pytest.mark.parametrize("block", [1, 2, 3])
@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224"])
def test_many_images_and_targets_match_plain_autograd_at_any_block(name, block):
    vit = SplitViT(seeded_network(name, **SMALL), (0.4, 0.5, 0.6), (0.2, 0.3, 0.25))
    targets = torch.tensor([[5, 999, 0], most_likely(3), [7, -1, 7]])
    assert_plain(vit, random_pixels(3, vit.size), targets, block)


def test_negative_targets_are_places_among_the_predictions():
    network = seeded_network("vit_tiny_patch16_224", **SMALL)
    vit = SplitViT(network, (0.5,) * 3, (0.5,) * 3)
    pixels = random_pixels(1, vit.size)
    found = compute_evidence(vit, pixels, torch.tensor([most_likely(4)]), 2)
    assert found.targets.tolist() == network(normalised(pixels[0])).topk(4).indices.tolist()


def test_an_explanation_leaves_the_network_and_the_pixels_as_they_were():
    network = seeded_network("vit_tiny_patch16_224", **SMALL)
    vit = SplitViT(network, (0.5,) * 3, (0.5,) * 3)
    before, pixels = fingerprint(network), random_pixels(2, vit.size)
    found = compute_evidence(vit, pixels, torch.tensor([[1], [2]]), 2)
    assert fingerprint(network) == before
    assert torch.equal(pixels, random_pixels(2, vit.size))
    assert all(parameter.grad is None for parameter in network.parameters())
    assert not any(part.requires_grad for part in found)

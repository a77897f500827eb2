import torch

from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.tuned.checked import seeded_pixels
from tokencx_worker.models.loaded import load_model


def test_a_pass_that_runs_out_of_memory_is_halved_and_keeps_each_photos_class(
    settings, tiny, monkeypatch
):
    model, photos = load_model(settings, tiny), list(seeded_pixels(3, tiny.size).numpy())
    whole, trunk = model.evidence(photos, [7, None, 3], tiny.block, "parts"), SplitViT.trunk

    def one_at_most(vit, images, block):
        if len(images) > 1:
            raise torch.OutOfMemoryError
        return trunk(vit, images, block)

    monkeypatch.setattr(SplitViT, "trunk", one_at_most)
    halved = model.evidence(photos, [7, None, 3], tiny.block, "parts")
    assert halved.targets.flatten().tolist() == [7, whole.logits[1].argmax(), 3]
    torch.testing.assert_close(halved.evidence, whole.evidence, atol=1e-4, rtol=0)

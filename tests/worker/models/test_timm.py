import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.oracles import normalised, plain_evidence
from tests.worker.models.support import add, bare_file, images, timm_folder
from tokencx_core.images import Photo, model_input
from tokencx_core.methods import METHODS
from tokencx_worker.engine.concepts.evidence import compute_evidence
from tokencx_worker.engine.methods import ONE_PASS, attribute
from tokencx_worker.engine.methods.probe import Probe
from tokencx_worker.engine.networks.rules import LIBRA
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.tuned.checked import seeded_pixels
from tokencx_worker.models.converting import default_block

FAST = {
    "plain": {},
    "layer scale": {"init_values": 0.5},
    "registers": {"reg_tokens": 4, "no_embed_class": True},
    "no biases": {"qkv_bias": False, "proj_bias": False},
    "tall": {"img_size": [48, 24], "depth": 5, "num_heads": 4},
}
GENERAL = {
    "mean pooling": {"global_pool": "avg"},
    "no class token": {"global_pool": "avg", "class_token": False, "fc_norm": False},
    "attention pooling": {"global_pool": "map", "class_token": False},
    "as CLIP": {"pre_norm": True, "act_layer": "quick_gelu"},
    "norms in attention": {"qk_norm": True, "init_values": 0.5, "reg_tokens": 1},
    "RMS norm": {"norm_layer": "rmsnorm"},
}


@pytest.mark.parametrize("kind", FAST | GENERAL)
def test_evidence_equals_plain_autograd_through_the_users_own_network(tmp_path, kind):
    theirs = timm_folder(tmp_path / "source", **(FAST | GENERAL)[kind])
    spec, ours = add(tmp_path, tmp_path / "source")
    pixels = seeded_pixels(1, spec.size)

    found = compute_evidence(ours.vit, pixels, torch.tensor([[1]]), spec.block)
    image = normalised(pixels[0], spec.mean, spec.std)
    logits, _, evidence = plain_evidence(theirs, image, 1, spec.block)

    assert spec.fast_path == (kind in FAST)
    assert spec.grid == ours.vit.grid
    torch.testing.assert_close(found.logits[0], logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(found.evidence[0, 0], evidence, atol=1e-3, rtol=0)
    for name in (name for name in ONE_PASS if METHODS[name].fits(spec)):
        assert attribute(name, Probe(ours, image[0], 1)).shape in (spec.grid, spec.size)
    by_pixel = torch.autograd.grad(theirs(image.requires_grad_())[0, 1], image)[0]
    torch.testing.assert_close(ours.record(image).gradient(1), by_pixel, atol=1e-4, rtol=0)


def test_the_general_path_has_the_fast_paths_backward_rules(tmp_path):
    scaled = timm_folder(tmp_path / "source", init_values=0.5)  # general, until the scale is folded
    spec, ours = add(tmp_path, tmp_path / "source")

    def gradient(vit):
        tokens = vit.trunk(images(spec), 1).requires_grad_()
        return torch.autograd.grad(vit.tail(tokens, 1, LIBRA)[0][:, 0].sum(), tokens)[0]

    general = gradient(SplitViT(scaled, spec.mean, spec.std))
    torch.testing.assert_close(general, gradient(ours.vit), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("vit_tiny_patch16_224", {}),
        ("vit_tiny_patch16_224", {"global_pool": "avg", "mlp_ratio": 2.7, "qkv_bias": False}),
        ("vit_small_patch14_reg4_dinov2", {}),
        ("vit_giant_patch14_dinov2", {"mlp_ratio": 3}),
        ("deit3_small_patch16_224", {}),
        ("deit_tiny_distilled_patch16_224", {}),
    ],
)
def test_a_lone_file_is_read_from_its_shapes(tmp_path, capsys, architecture, arguments):
    theirs = bare_file(tmp_path / "tuned.safetensors", architecture, **arguments)
    spec, ours = add(tmp_path, tmp_path / "tuned.safetensors")

    torch.testing.assert_close(ours.logits(images(spec)), theirs(images(spec)), atol=1e-4, rtol=0)
    notes = capsys.readouterr().err
    assert all(flag in notes for flag in ("--heads", "--labels"))


def test_a_wrapped_half_precision_checkpoint_reads_as_a_clean_one(tmp_path):
    theirs = bare_file(tmp_path / "clean.safetensors", num_heads=4).bfloat16()
    wrapped = {f"module._orig_mod.{name}": value for name, value in theirs.state_dict().items()}
    save_file(wrapped, tmp_path / "last.ckpt")

    spec, ours = add(tmp_path, tmp_path / "last.ckpt", "--heads", 4, "--mean", "0.4", "--crop", 0.8)

    expected = theirs.float()(images(spec))
    torch.testing.assert_close(ours.logits(images(spec)), expected, atol=1e-4, rtol=0)
    assert spec.mean == (0.4, 0.4, 0.4)
    assert spec.view(100, 40) == (34, 4, 66, 36)


def test_a_named_architecture_takes_its_size_and_classes_from_the_weights(tmp_path):
    theirs = timm.create_model("deit_tiny_patch16_224", img_size=64, num_classes=7).eval()
    save_file(theirs.state_dict(), tmp_path / "w.safetensors")

    spec, ours = add(
        tmp_path, tmp_path / "w.safetensors", "--architecture", "deit_tiny_patch16_224"
    )

    assert (spec.size, len(spec.classes), spec.block) == ((64, 64), 7, 9)
    torch.testing.assert_close(ours.logits(images(spec)), theirs(images(spec)), atol=1e-4, rtol=0)


def test_another_input_size_resamples_the_positions_as_timm_does(tmp_path):
    theirs = timm_folder(tmp_path / "source", dynamic_img_size=True)
    spec, ours = add(tmp_path, tmp_path / "source", "--input-size", "50x24")

    assert spec.size == (48, 24)
    torch.testing.assert_close(ours.logits(images(spec)), theirs(images(spec)), atol=1e-4, rtol=0)


def test_a_cnn_is_added_with_a_map_that_is_fine_enough_for_parts(tmp_path):
    theirs = timm_folder(tmp_path / "source", "resnet10t", ["a", "b"], num_classes=2)
    spec, ours = add(tmp_path, tmp_path / "source", "--input-size", 64)

    assert not spec.plain_vit
    assert (spec.grid, [info.label for info in spec.classes]) == ((8, 8), ["a", "b"])
    torch.testing.assert_close(ours.logits(images(spec)), theirs(images(spec)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("mode", ["center", "squash"])
@pytest.mark.parametrize("size", [(90, 60), (60, 150)])
def test_preprocessing_equals_timms(tmp_path, mode, size):
    timm_folder(tmp_path / "source")
    config = json.loads((path := tmp_path / "source" / "config.json").read_text())
    own = {"input_size": [3, 32, 32], "crop_pct": 0.8, "crop_mode": mode}
    config["pretrained_cfg"] |= own
    path.write_text(json.dumps(config))
    spec, _ = add(tmp_path, tmp_path / "source")
    photo = Image.fromarray(seeded_pixels(1, size)[0].numpy())

    transform = timm.data.create_transform(**own, interpolation="bicubic", normalize=False)
    expected = transform(photo).permute(1, 2, 0).numpy().astype(int)

    assert np.abs(model_input(Photo(photo, *photo.size), spec) - expected).max() <= 2


def test_the_default_block_follows_the_depth():
    assert [default_block(depth) for depth in (2, 3, 4, 6, 12, 24, 40)] == [1, 2, 3, 5, 9, 18, 30]

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file

from tests.worker.models.support import add, images, run, shaken
from tokencx_core.images import Photo, model_input
from tokencx_worker.engine.tuned.checked import seeded_pixels

SMALL = {
    "hidden_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
    "id2label": {0: "cat", 1: "dog, large", 2: "<b>"},
}
NARROW = {"intermediate_size": 50}
CLASSIFIERS = {
    "vit": (hf.ViTForImageClassification, NARROW),
    "odd vit": (
        hf.ViTForImageClassification,
        NARROW | {"qkv_bias": False, "hidden_act": "gelu_new", "layer_norm_eps": 0.1},
    ),
    "tall vit": (hf.ViTForImageClassification, NARROW | {"image_size": [40, 24]}),
    "deit": (hf.DeiTForImageClassification, NARROW),
    "distilled deit": (hf.DeiTForImageClassificationWithTeacher, NARROW),
    "msn": (hf.ViTMSNForImageClassification, NARROW),
    "ijepa": (hf.IJepaForImageClassification, NARROW),
    "dinov2": (hf.Dinov2ForImageClassification, {}),
    "registers": (hf.Dinov2WithRegistersForImageClassification, {"use_swiglu_ffn": True}),
}


def make(kind, changes):
    return shaken(kind(kind.config_class(**SMALL | changes)))


@pytest.mark.parametrize("way", ["save_pretrained", "state_dict"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_logits_equal_transformers(tmp_path, name, way):
    theirs = make(*CLASSIFIERS[name])
    theirs.save_pretrained(source := tmp_path / "source")
    if way == "state_dict":
        save_file(theirs.state_dict(), source / "model.safetensors")
    # DINOv2 resamples its positions for another size.
    flags = ["--input-size", 24] if name in ("dinov2", "registers") else []

    spec, ours = add(tmp_path, source, *flags)

    expected = theirs(images(spec)).logits
    torch.testing.assert_close(ours.logits(images(spec)), expected, atol=1e-4, rtol=0)
    assert [info.label for info in spec.classes] == ["cat", "dog, large", "<b>"]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (hf.ViTModel, NARROW),
        (hf.Dinov2Model, {}),
        (hf.ViTMAEForPreTraining, NARROW | {"mask_ratio": 0.0, "decoder_num_hidden_layers": 1}),
    ],
)
def test_a_sharded_backbones_tokens_equal_transformers(tmp_path, kind, changes):
    theirs = make(kind, changes)
    theirs.save_pretrained(tmp_path / "source", max_shard_size="20KB")
    spec, ours = add(tmp_path, tmp_path / "source", "--input-size", 32)

    in_order = {"noise": torch.arange(16.0).expand(2, -1)} if hasattr(theirs, "decoder") else {}
    expected = getattr(theirs, "vit", theirs)(images(spec), **in_order).last_hidden_state

    assert not spec.has_head
    tokens = ours.network.norm(ours.vit.trunk(images(spec), 3))
    torch.testing.assert_close(tokens, expected, atol=1e-4, rtol=0)


SQUARE = {"height": 32, "width": 32}
PROCESSORS = {
    "whole": lambda: hf.ViTImageProcessorPil(size=SQUARE),
    "short edge": lambda: hf.BitImageProcessorPil(size={"shortest_edge": 37}, crop_size=SQUARE),
    "squash": lambda: hf.DeiTImageProcessorPil(size={"height": 41, "width": 41}, crop_size=SQUARE),
    "unscaled": lambda: hf.ViTImageProcessorPil(
        size=SQUARE, do_rescale=False, image_mean=[120] * 3, image_std=[60] * 3
    ),
    "unnormalised": lambda: hf.ViTImageProcessorPil(size=SQUARE, do_normalize=False),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_preprocessing_equals_transformers(tmp_path, name):
    make(*CLASSIFIERS["vit"]).save_pretrained(tmp_path / "source")
    (processor := PROCESSORS[name]()).save_pretrained(tmp_path / "source")
    spec, ours = add(tmp_path, tmp_path / "source")

    for size in (97, 61), (50, 173), (64, 64), (9, 14):
        photo = Image.fromarray(seeded_pixels(1, size)[0].numpy())
        pixels = torch.from_numpy(model_input(Photo(photo, *photo.size), spec))
        expected = np.asarray(processor(photo)["pixel_values"][0])
        two_levels = 2.01 / 255 / min(spec.std)
        np.testing.assert_allclose(ours.normalise(pixels), expected, atol=two_levels)


def test_imagenets_labels_are_recognised(tmp_path):
    from timm.data import ImageNetInfo

    labels = dict(enumerate(ImageNetInfo().label_descriptions(detailed=False)))
    make(hf.ViTForImageClassification, NARROW | {"id2label": labels}).save_pretrained(
        tmp_path / "s"
    )

    spec, _ = add(tmp_path, tmp_path / "s")

    assert spec.classes.resolve("n03445777").class_id == 574


def test_another_kind_of_model_is_refused_with_the_cure(tmp_path, capsys):
    config = hf.BeitConfig(**SMALL | NARROW)
    hf.BeitForImageClassification(config).save_pretrained(tmp_path / "source")

    assert run(tmp_path, "add", "own", "--from", tmp_path / "source") == 1
    assert "'beit'. Of transformers' models, tokencx reads vit," in capsys.readouterr().err

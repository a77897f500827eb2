import json

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file

from tests.worker.models.support import add, images, run, shaken
from tokencx_core.catalog import BUILT_IN
from tokencx_core.images import Photo, model_input
from tokencx_worker.engine.tuned.checked import seeded_pixels
from tokencx_worker.models import preprocessing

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
    "convnext": lambda: hf.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.8),
    "efficientnet": lambda: hf.EfficientNetImageProcessorPil(
        size=SQUARE, rescale_offset=True, rescale_factor=1 / 127.5, image_std=[0.4, 0.5, 0.6]
    ),
    "nested": lambda: hf.ViTImageProcessorPil(size=SQUARE, image_mean=[0.1, 0.2, 0.3]),
    "unnormalised": lambda: hf.ViTImageProcessorPil(size=SQUARE, do_normalize=False),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_preprocessing_equals_transformers(tmp_path, name):
    make(*CLASSIFIERS["vit"]).save_pretrained(tmp_path / "source")
    (processor := PROCESSORS[name]()).save_pretrained(tmp_path / "source")
    if name == "nested":
        nested = {"image_processor": json.loads(processor.to_json_string())}
        (tmp_path / "source" / "processor_config.json").write_text(json.dumps(nested))
        hf.BitImageProcessorPil().save_pretrained(tmp_path / "source")  # which transformers skips
    spec, _ = add(tmp_path, tmp_path / "source")

    assert_same_pixels(processor, spec)


@pytest.mark.parametrize("kind", preprocessing._CLASS_DEFAULTS)
@pytest.mark.parametrize("fields", [{}, {"size": 400}, {"size": 300}])
def test_a_processor_that_relies_on_its_classes_defaults(kind, fields):
    processor = getattr(hf, f"{kind}ImageProcessorPil").from_dict(dict(fields))
    config = fields | {"feature_extractor_type": f"{kind}FeatureExtractor"}

    found, notes = preprocessing.from_transformers(config, (224, 224))

    if not notes:
        size = {"input_size": found.size[0], "input_width": found.size[1]}
        assert_same_pixels(processor, BUILT_IN["vit_b16"].model_copy(update=vars(found) | size))
    keeps_proportions = kind == "Siglip" and bool(fields)
    assert bool(notes) == (keeps_proportions or kind == "MobileViT")  # which makes RGB into BGR
    written = preprocessing.from_transformers(processor.to_dict(), (224, 224))
    assert written == (found, notes)


@pytest.mark.parametrize(
    "fields",
    [
        {"do_pad": True},
        {"do_flip_channel_order": True},
        {"do_resize": False},
        {"crop_pct": 0.9},
        {"size": {"longest_edge": 32}},
        {"do_center_crop": True, "crop_size": 300},
        {"image_processor_type": "OwnImageProcessor"},
    ],
)
def test_preprocessing_that_is_not_followed_is_named(fields):
    notes = " ".join(preprocessing.from_transformers(fields, (32, 32))[1])

    assert any(word in notes for word in (*fields, "longest_edge", "OwnImageProcessor"))


def assert_same_pixels(processor, spec):
    for size in (97, 61), (50, 173), (64, 64), (9, 14):
        photo = Image.fromarray(seeded_pixels(1, size)[0].numpy())
        pixels = (model_input(Photo(photo, *photo.size), spec) / 255 - spec.mean) / spec.std
        expected = np.asarray(processor(photo)["pixel_values"][0])
        two_levels = 2.01 / 255 / min(spec.std)
        np.testing.assert_allclose(pixels.transpose(2, 0, 1), expected, atol=two_levels)


def test_imagenets_labels_are_recognised(tmp_path):
    from timm.data import ImageNetInfo

    labels = dict(enumerate(ImageNetInfo().label_descriptions(detailed=False)))
    make(hf.ViTForImageClassification, NARROW | {"id2label": labels}).save_pretrained(
        tmp_path / "s"
    )

    spec, _ = add(tmp_path, tmp_path / "s")

    assert spec.classes.resolve("n03445777").class_id == 574


def test_another_kind_of_backbone_is_refused_with_the_cure(tmp_path, capsys):
    hf.BeitModel(hf.BeitConfig(**SMALL | NARROW)).save_pretrained(tmp_path / "source")

    assert run(tmp_path, "add", "own", "--from", tmp_path / "source") == 1
    assert "Of transformers' backbones, tokencx reads vit," in capsys.readouterr().err

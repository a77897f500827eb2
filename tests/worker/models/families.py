"""Tiny classifiers of each family, made by the libraries that name their tensors."""

from functools import partial

import timm
import transformers as hf
from torchvision import models as tv
from torchvision.models.convnext import CNBlockConfig
from torchvision.models.efficientnet import MBConvConfig
from torchvision.models.resnet import BasicBlock, Bottleneck

from tests.worker.models.support import SMALL, seeded

_VIT = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
_VIT |= {"patch_size": 8, "intermediate_size": 40}
_RESNET = {"embedding_size": 10, "hidden_sizes": [10, 20, 30], "depths": [1, 2, 1]}
_CONVNEXT = {"hidden_sizes": [8, 16, 24], "depths": [1, 2, 1], "num_stages": 3, "image_size": 48}
_SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4, "patch_size": 2}
_EFFICIENT = {"width_coefficient": 0.25, "depth_coefficient": 0.4, "hidden_dim": 320}


def _transformers(kind, **fields):
    return partial(seeded, lambda: kind(kind.config_class(num_labels=3, **fields)))


TRANSFORMERS = {
    "vit": _transformers(hf.ViTForImageClassification, **_VIT),
    "resnet": _transformers(hf.ResNetForImageClassification, **_RESNET),
    "basic resnet": _transformers(
        hf.ResNetForImageClassification, **_RESNET, layer_type="basic", hidden_act="silu"
    ),
    "early resnet": _transformers(
        hf.ResNetForImageClassification,
        **_RESNET,
        downsample_in_first_stage=True,
        downsample_in_bottleneck=True,
    ),
    "convnext": _transformers(hf.ConvNextForImageClassification, **_CONVNEXT, layer_norm_eps=0.1),
    "convnextv2": _transformers(hf.ConvNextV2ForImageClassification, **_CONVNEXT),
    "efficientnet": _transformers(
        hf.EfficientNetForImageClassification, **_EFFICIENT, image_size=70, depthwise_padding=[2]
    ),
    "swin": _transformers(hf.SwinForImageClassification, **_SWIN, image_size=16),
    "padded swin": _transformers(
        hf.SwinForImageClassification, **_SWIN, image_size=[20, 36], layer_norm_eps=0.1
    ),
    "clip": _transformers(hf.CLIPForImageClassification, vision_config=_VIT),
    "siglip": _transformers(hf.SiglipForImageClassification, vision_config=_VIT),
}

_STAGES = [(1, 3, 1, 8, 8, 1), (6, 3, 2, 8, 16, 2), (6, 5, 2, 16, 16, 1), (6, 3, 2, 16, 24, 1)]
_STAGES += [(6, 5, 1, 24, 24, 1), (6, 5, 2, 24, 32, 1), (6, 3, 1, 32, 40, 1)]
_TINY_SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2]}

# Each with the flags that a state dict alone needs.
STATE_DICTS = {
    "torchvision vit": (
        partial(seeded, tv.VisionTransformer, 32, 8, 2, 2, 24, 40, num_classes=3),
        ["--heads", 2],
    ),
    "torchvision vit with pre_logits": (
        partial(seeded, tv.VisionTransformer, 32, 8, 2, 1, 64, 40, 0, 0, 3, 12),
        [],
    ),
    "torchvision resnet": (
        partial(seeded, tv.ResNet, BasicBlock, [1, 2, 1, 1], 3),
        ["--input-size", 40],
    ),
    "torchvision resnext": (
        partial(seeded, tv.ResNet, Bottleneck, [1, 1, 1, 1], 3, groups=2, width_per_group=4),
        ["--input-size", 40],
    ),
    "torchvision convnext": (
        partial(
            seeded, tv.ConvNeXt, [CNBlockConfig(8, 16, 2), CNBlockConfig(16, None, 1)], 0, 1, 3
        ),
        ["--input-size", "32x48"],
    ),
    "torchvision efficientnet": (
        partial(seeded, tv.EfficientNet, [MBConvConfig(*row) for row in _STAGES], 0, 0, 3),
        ["--input-size", 70],
    ),
    "torchvision swin": (
        partial(
            seeded, tv.SwinTransformer, [2, 2], **_TINY_SWIN, window_size=[4, 4], num_classes=3
        ),
        ["--input-size", "12x36"],
    ),
    "torchvision mobilenet": (
        partial(seeded, tv.mobilenet_v3_small, num_classes=3),
        ["--input-size", 64],
    ),
    "timm vit": (
        partial(seeded, timm.create_model, "vit_tiny_patch16_224", num_classes=3, **SMALL),
        [],
    ),
    "timm convnext": (
        partial(seeded, timm.create_model, "convnextv2_atto", num_classes=3, dims=[8] * 4),
        ["--input-size", 64],
    ),
    "timm swin": (
        partial(
            seeded,
            timm.create_model,
            "swin_tiny_patch4_window7_224",
            **_TINY_SWIN,
            window_size=4,
            img_size=32,
            num_classes=3,
        ),
        [],
    ),
}

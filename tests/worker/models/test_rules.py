"""Nothing that changes the output is dropped or guessed without a word, and every cure works."""

import random
import re
from functools import cache

import pytest
import timm
import torch

from tests.worker.models.families import STATE_DICTS, TRANSFORMERS
from tests.worker.models.support import (
    LEVELS,
    SMALL,
    add,
    assert_same,
    images,
    refusal,
    run,
    seeded,
)
from tokencx_core.errors import TokencxError, spell
from tokencx_worker.models.checkpoint import Checkpoint, Choices
from tokencx_worker.models.converting import convert
from tokencx_worker.models.loading import assemble

FAMILIES = "vit", "resnet", "convnext", "swin", "siglip", "timm vit", "torchvision convnext"


@cache
def source(name):
    model = TRANSFORMERS[name]() if name in TRANSFORMERS else STATE_DICTS[name][0]()
    config = model.config.to_dict() if name in TRANSFORMERS else {}
    if config:
        config["architectures"] = [type(model).__name__]
    size = {"resnet": (32, 32), "torchvision convnext": (32, 32)}.get(name)
    return model.state_dict(), config, size


def converted(name, weights=None, config=None, **choices):
    own, own_config, size = source(name)
    checkpoint = Checkpoint("test", weights or own, config or own_config)
    return convert("own", checkpoint, Choices(input_size=size, **choices))


def logits(model):
    return assemble(model.spec, model.weights)(images(model.spec))


@pytest.mark.parametrize("name", FAMILIES)
def test_an_unknown_tensor_is_named_and_can_be_left_out(name):
    weights, draws, clean = source(name)[0], random.Random(name), converted(name)
    for _ in range(4):
        modules = draws.choice([*weights]).split(".")[:-1]
        stem = modules[: draws.randint(0, len(modules))]
        extra = ".".join([*stem, draws.choice(["scale", "gate.weight", "adapter.up.weight"])])
        changed = {**weights, extra: torch.ones(draws.choice([(), (5,), (5, 7)]))}

        try:
            model = converted(name, changed)
        except TokencxError as error:
            cure = re.search(r"--ignore ([\w.]*\w)", spell(error.message, "cli"))[1]
            assert extra.startswith(cure), error.detail
            model = converted(name, changed, ignore=[cure])
        else:
            is_unused = name == "siglip" and ".head." in extra  # its classifier skips that pooling
            assert is_unused or extra.removesuffix(".weight") in " ".join(model.notes)
        assert model.spec.fingerprint == clean.spec.fingerprint


@pytest.mark.parametrize("name", FAMILIES)
def test_a_missing_tensor_is_refused_unless_the_output_stays(name):
    weights, clean = source(name)[0], converted(name)
    for gone in random.Random(name).sample([*weights][:-1], 6):  # a last layer may have no bias
        try:
            model = converted(name, {key: t for key, t in weights.items() if key != gone})
        except TokencxError as error:
            assert re.search("state_dict|ignore=|config.json", error.detail), (gone, error.detail)
            assert "Error" not in error.detail, gone
        else:
            assert torch.equal(logits(model), logits(clean)), gone


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("vit", {"num_attention_heads": 4}),
        ("vit", {"hidden_act": "relu"}),
        ("vit", {"hidden_act": "gelu_10"}),
        ("vit", {"layer_norm_eps": 0.3}),
        ("vit", {"num_hidden_layers": 1}),
        ("vit", {"qkv_bias": False}),
        ("vit", {"own_pooling": "gem"}),
        ("resnet", {"hidden_act": "leaky_relu"}),
        ("resnet", {"downsample_in_bottleneck": True}),
        ("resnet", {"depths": [1, 1, 1]}),
        ("convnext", {"hidden_act": "relu"}),
        ("convnext", {"layer_norm_eps": 0.7}),
        ("convnext", {"layer_scale_init_value": 0.0}),
        ("swin", {"hidden_act": "relu"}),
        ("swin", {"layer_norm_eps": 0.3}),
        ("swin", {"use_absolute_embeddings": True}),
    ],
)
def test_a_config_field_is_followed_or_named(name, changes):
    weights, config, _ = source(name)
    (field,) = changes
    try:
        model = converted(name, config=config | changes)
    except TokencxError as error:
        assert field in error.detail
        return
    if field not in " ".join(model.notes):
        kind = type(TRANSFORMERS[name]())
        theirs = kind(kind.config_class.from_dict(config | changes)).eval()
        theirs.load_state_dict(weights, strict=False)
        expected = theirs(images(model.spec)).logits
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)
        assert not torch.allclose(expected, logits(converted(name)), atol=1e-3)


def _vit(**changes):
    return seeded(timm.create_model, "vit_tiny_patch16_224", **SMALL | {"num_classes": 3} | changes)


@pytest.mark.parametrize(
    ("changes", "flag", "value"),
    [
        ({"num_heads": 4}, "--heads", 4),
        ({"embed_dim": 24, "num_heads": 2}, "--heads", 2),
        ({"global_pool": "avg", "fc_norm": False}, "--pooling", "mean"),
        ({"global_pool": "max"}, "--pooling", "max"),
        ({"global_pool": "token", "fc_norm": True}, "--pooling", "token"),
        ({"img_size": (48, 24)}, "--input-size", "48x24"),
        ({"img_size": (64, 16)}, "--input-size", "64x16"),
    ],
)
def test_what_no_shape_shows_is_named_with_the_flag_that_sets_it(
    tmp_path, capsys, changes, flag, value
):
    torch.save((theirs := _vit(**changes)).state_dict(), tmp_path / "w.pt")
    run(tmp_path, "add", "guessed", "--from", tmp_path / "w.pt", *LEVELS)

    assert flag in capsys.readouterr().err
    assert_same(theirs, *add(tmp_path, tmp_path / "w.pt", flag, value))


@pytest.mark.parametrize("other", ["teacher", "head"])
def test_a_second_network_or_head_is_refused_with_a_cure_that_works(tmp_path, capsys, other):
    theirs = _vit()
    weights = {f"student.{name}": tensor for name, tensor in theirs.state_dict().items()}
    if other == "teacher":
        weights |= {f"teacher.{name}": 2 * tensor for name, tensor in theirs.state_dict().items()}
    else:
        weights["student.other_head.weight"] = torch.ones(1, 64)
    torch.save(weights, tmp_path / "w.pt")

    message = refusal(capsys, tmp_path, "add", "own", "--from", tmp_path / "w.pt")

    cure = re.search(r"(--ignore) ([\w.]*\w)", message).groups()
    assert_same(theirs, *add(tmp_path, tmp_path / "w.pt", *cure))

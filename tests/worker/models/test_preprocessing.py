"""`models add` guesses no preprocessing, and does not wait for a hub that is silent."""

import json
import socket
import subprocess
import sys

import pytest
import timm
import torch
from safetensors.torch import save_file

from tests.worker.models.support import (
    LEVELS,
    add,
    bare_file,
    coloured,
    refusal,
    run,
    seeded,
    served,
)
from tokencx_core.catalog import IMAGENET
from tokencx_worker.engine.networks import seeded_network


def test_a_file_that_does_not_give_its_preprocessing_is_refused_with_the_flags(tmp_path, capsys):
    bare_file(vit := tmp_path / "vit.safetensors")
    save_file(seeded_network("test_resnet").state_dict(), cnn := tmp_path / "cnn.safetensors")
    named = "--from", cnn, "--architecture", "test_resnet"

    assert "--mean 0.5 --std 0.5, and --crop" in refusal(
        capsys, tmp_path, "add", "a", "--from", vit
    )
    assert "--choose-by PHOTOS" in refusal(capsys, tmp_path, "add", "a", *named)
    assert "as in --input-size 160," in refusal(capsys, tmp_path, "add", "a", *named, *LEVELS)
    assert add(tmp_path, *named[1:], "--input-size", 32)[0].crop is None


@pytest.mark.parametrize(("classes", "is_cropped"), [(1000, True), (0, True), (3, False)])
def test_a_new_head_does_not_inherit_the_crop_of_pretraining(tmp_path, classes, is_cropped):
    network = seeded_network("test_resnet", num_classes=classes)
    timm.models.save_for_hf(network, tmp_path / "source", safe_serialization=True)

    assert bool(add(tmp_path, tmp_path / "source")[0].crop) == is_cropped
    assert add(tmp_path, tmp_path / "source", "--crop", 0.9, name="cropped")[0].crop


@pytest.mark.parametrize("flags", [[], ["--keep-crop"]])
def test_a_probed_head_sees_the_whole_photo_unless_it_is_told(tmp_path, flags):
    bare_file(path := tmp_path / "w.safetensors", num_classes=0)
    add(tmp_path, path, "--crop", 0.8)
    greys(tmp_path / "photos", {"dark": 60, "light": 190}, 5)

    assert run(tmp_path, "probe", "own", tmp_path / "photos", *flags) == 0

    assert bool(served(tmp_path)[0].crop) == bool(flags)


def greys(folder, levels, count):
    for label, level in levels.items():
        (folder / label).mkdir(parents=True)
        for seed in range(count):
            coloured((level,) * 3, seed).save(folder / label / f"{seed}.png")


@pytest.mark.parametrize("levels", [IMAGENET, {"mean": (0,) * 3, "std": (1,) * 3}])
def test_the_normalization_of_training_is_found_by_accuracy(tmp_path, capsys, levels):
    shades = {"a": 60, "b": 100, "c": 150, "d": 200}
    greys(tmp_path / "photos", shades, 6)
    network = seeded(timm.create_model, "test_resnet", num_classes=4)
    mean, std = torch.tensor([levels["mean"], levels["std"]]).view(2, 3, 1, 1)
    flat = torch.tensor([*shades.values()]).view(4, 1, 1, 1).expand(4, 3, 32, 32) / 255
    # The head picks the nearest of the four shades' features.
    centres = network.forward_head(network.forward_features((flat - mean) / std), pre_logits=True)
    network.fc.weight.copy_(centres), network.fc.bias.copy_(-centres.square().sum(dim=1) / 2)
    save_file(network.state_dict(), path := tmp_path / "w.safetensors")
    flags = "--architecture", "test_resnet", "--input-size", 32, "--choose-by", tmp_path / "photos"
    (tmp_path / "labels.txt").write_text("a\nb\nc\nd\n")

    spec, _ = add(tmp_path, path, *flags, "--labels", tmp_path / "labels.txt")

    assert (spec.mean, spec.std, spec.crop) == (levels["mean"], levels["std"], None)
    assert "is chosen: it is right on 24 of 24 photos" in capsys.readouterr().err
    assert "0 photos with one of" in refusal(capsys, tmp_path, "add", "b", "--from", path, *flags)


def test_an_onnx_file_is_named_as_one(tmp_path, capsys):
    (path := tmp_path / "model.onnx").write_bytes(b"\x08\x08\x12\x07pytorch")
    assert "ONNX" in refusal(capsys, tmp_path, "add", "own", "--from", path)


@pytest.mark.slow
def test_a_silent_hub_costs_its_timeout_and_cached_configs_cost_nothing(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--team--cached" / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "preprocessor_config.json").write_text(json.dumps({"size": 32}))
    program = (
        "from tokencx_worker.models.sources import find_configs as find;"
        "print(find('team/cached', 'a' * 40).name, find('team/other', None))"
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        found = subprocess.check_output([sys.executable, "-c", program], timeout=90, text=True)

    assert found.split() == ["a" * 40, "None"]

"""Each family's logits, against the library that made the weights."""

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from tests.worker.models.families import STATE_DICTS, TRANSFORMERS
from tests.worker.models.support import add, assert_same, images, seeded
from tokencx_core.settings import Settings
from tokencx_worker.models.checkpoint import Checkpoint
from tokencx_worker.models.converting import convert
from tokencx_worker.models.loaded import load_model


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformers_model_on_disk_and_in_memory(tmp_path, capsys, name):
    theirs = TRANSFORMERS[name]()
    theirs.save_pretrained(tmp_path / "source")
    before = {key: tensor.clone() for key, tensor in theirs.state_dict().items()}

    spec, ours = add(tmp_path, tmp_path / "source")
    found = convert("own", Checkpoint("memory", theirs.state_dict(), theirs.config.to_dict()))

    assert_same(theirs, spec, ours)
    assert "does not read" not in capsys.readouterr().err + " ".join(found.notes)
    loaded = load_model(Settings(home=tmp_path, device="cpu"), found.spec, weights=found.weights)
    assert loaded.fingerprint == spec.fingerprint
    assert all(torch.equal(before[key], tensor) for key, tensor in theirs.state_dict().items())


@pytest.mark.parametrize("name", STATE_DICTS)
def test_a_state_dict_alone(tmp_path, name):
    make, flags = STATE_DICTS[name]
    torch.save((theirs := make()).state_dict(), tmp_path / "w.pth")

    assert_same(theirs, *add(tmp_path, tmp_path / "w.pth", *flags))


def test_a_resnets_children_in_a_sequential(tmp_path):
    *body, head = STATE_DICTS["torchvision resnet"][0]().children()
    theirs = nn.Sequential(*body, nn.Flatten(), head)
    save_file(theirs.state_dict(), tmp_path / "w.safetensors")

    assert_same(theirs, *add(tmp_path, tmp_path / "w.safetensors", "--input-size", 40))


def test_another_timm_network_is_found_by_its_shapes(tmp_path, capsys, monkeypatch):
    theirs = seeded(timm.create_model, "test_efficientnet", num_classes=3)
    torch.save({f"net.{k}": v for k, v in theirs.state_dict().items()}, tmp_path / "w.pt")
    few = timm.list_models("test_*")
    monkeypatch.setattr(timm, "list_models", lambda: few)

    assert_same(theirs, *add(tmp_path, tmp_path / "w.pt", "--input-size", 64))
    assert "timm's test_efficientnet fit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("architecture", "arguments", "flags"),
    [
        ("vit_tiny_patch16_224", {"img_size": 32, "depth": 2}, []),
        ("test_resnet", {}, ["--architecture", "test_resnet", "--input-size", 32]),
    ],
)
def test_a_grey_model_sees_a_colour_photo_as_pillow_makes_it_grey(
    tmp_path, architecture, arguments, flags
):
    theirs = seeded(timm.create_model, architecture, in_chans=1, num_classes=3, **arguments)
    save_file(theirs.state_dict(), tmp_path / "w.safetensors")

    spec, ours = add(tmp_path, tmp_path / "w.safetensors", *flags)

    red, green, blue = images(spec).split(1, dim=1)
    assert_same(theirs, spec, ours, 0.299 * red + 0.587 * green + 0.114 * blue)
    assert len(set(spec.mean)) == len(set(spec.std)) == 1

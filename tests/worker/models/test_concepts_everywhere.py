"""Banks, PLACE, probes, contributions and exports, on a small member of every family."""

import json

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from tests.notebook.support import LABELS, class_folders
from tests.worker.engine.methods.conftest import FAMILIES, SIZE
from tests.worker.models.support import add, refusal, run, served, timm_folder
from tokencx.cli import main
from tokencx_core.catalog import find_model
from tokencx_core.images import decode, model_input
from tokencx_core.models import write_spec
from tokencx_worker.engine.concepts.contributions import patches_of_concepts

_NARROW = {"depths": (1,) * 5, "widths": (8, 8, 16, 32, 64), "head_widths": (32, 32)}
NETWORKS = {name: own for name, own in FAMILIES.items() if name != "deit"} | {
    "efficientvit_b1": ("efficientvit_b1", _NARROW),
    "efficientvit_b2": ("efficientvit_b2", _NARROW),
    "convnext": ("test_convnext", {}),
    "efficientnet": ("test_efficientnet", {}),
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("photos"), count=5)


def add_small(home, family, **more):
    name, arguments = NETWORKS[family]
    timm_folder(home / "source", name, **arguments | more)
    return add(home, home / "source", "--input-size", SIZE, "--crop", 0)


def command(home, *words):
    assert main([*map(str, words), "--model", "own", "--home", str(home)]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("family", NETWORKS)
def test_a_bare_backbone_gets_a_head_banks_and_explanations(family, photos, tmp_path, capsys):
    add_small(tmp_path, family, num_classes=0)
    photo, few = photos / "red" / "0.png", ("--rank", 2, "--per-class", 2)

    def explained(*flags):
        capsys.readouterr()
        command(tmp_path, "explain", photo, *flags)
        return json.loads(capsys.readouterr().out)["explanations"][0]

    free = "--name", "free", "--kind", "place", "--scope", "all", "--objective", "plain"
    command(tmp_path, "banks", "build", photos, *free, *few)
    assert run(tmp_path, "probe", "own", photos) == 0
    command(tmp_path, "banks", "build", photos, "--name", "parts", "--activate", *few)
    found, (spec, backbone) = explained("--contributions"), served(tmp_path)

    assert (found["label"], found["bank"]["name"]) == ("red", "parts")
    assert np.shape(found["saliency"]) == spec.grid
    assert np.max(found["saliency"]) == pytest.approx(1)
    assert explained("--bank", "free")["bank"]["name"] == "free"
    if spec.plain_vit:
        return
    scores, maps = (
        torch.tensor([c[key] for c in found["concepts"]]) for key in ("score", "heatmap")
    )
    kept = ~patches_of_concepts(scores, maps).any(dim=0).view(1, 1, *spec.grid)
    pixels = model_input(decode(photo.read_bytes(), max_pixels=9999), spec)
    image = backbone.normalise(torch.tensor(pixels))[None]
    both = torch.cat([image, image * interpolate(kept.float(), SIZE)])
    whole, without = backbone.network(both)[:, found["class_id"]].tolist()
    assert found["logit"] == pytest.approx(whole, abs=1e-2)
    assert sum(c["contribution"] for c in found["concepts"]) == pytest.approx(
        whole - without, rel=1e-2, abs=1e-2
    )


@pytest.mark.slow
def test_a_cnn_gets_a_new_head_importance_and_exports(photos, tmp_path):
    add_small(tmp_path, "resnet", num_classes=3, labels=LABELS)
    place = "--kind", "place", "--rank", 2, "--importance", 1, "--objective", "kl"

    assert run(tmp_path, "probe", "own", photos, "--name", "other") == 0
    command(
        tmp_path, "banks", "build", photos, "--name", "b", "--activate", "--per-class", 2, *place
    )
    command(tmp_path, "explain", photos / "red", "--format", "coco", "--out", tmp_path / "out")

    assert find_model(tmp_path, "other").stage == find_model(tmp_path, "own").stage
    (export,) = (tmp_path / "out").glob("*coco*")
    assert len(json.loads(export.read_text())["annotations"]) == 5


def test_a_cnn_that_the_first_release_added_gets_concepts_when_asked(tmp_path):
    spec, _ = add_small(tmp_path, "resnet", num_classes=3)
    earlier = {"block": 0, "stage": None, "patch_size": 32, "channels": 128}
    write_spec(tmp_path / "models" / "own", spec.model_copy(update=earlier))

    assert run(tmp_path, "set", "own", "--concepts") == 0

    assert find_model(tmp_path, "own") == spec


def test_a_block_that_a_cnn_lacks_is_refused_with_those_it_has(tmp_path, capsys):
    timm_folder(tmp_path / "source", "test_resnet")
    flags = "--from", tmp_path / "source", "--block", 99, "--input-size", 64
    assert "8 x 8 at" in refusal(capsys, tmp_path, "add", "own", *flags)

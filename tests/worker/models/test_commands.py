import json
import re
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.api.support import encode, serving
from tests.worker.models.support import (
    add,
    bare_file,
    coloured,
    images,
    refusal,
    run,
    served,
    timm_folder,
)
from tokencx.cli import main
from tokencx_core.catalog import BUILT_IN, model_names
from tokencx_core.settings import Settings
from tokencx_worker.engine.networks import fingerprint
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.models import sources

COLOURS = {"1": (200, 30, 30), "2": (30, 200, 30), "10": (30, 30, 200)}


@pytest.fixture
def photos(tmp_path):
    for name, colour in COLOURS.items():
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for seed in range(6):
            coloured(colour, seed).save(folder / f"{seed}.png")
    return tmp_path / "photos"


def _without(weights, name):
    return {key: value for key, value in weights.items() if key != name}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: w | {"norm.weight": w["norm.weight"] * torch.nan}, "NaN"),
        (lambda w: w | {"head.weight": w["head.weight"].char()}, "quantised"),
        (lambda w: _without(w, "blocks.1.mlp.fc2.bias"), "blocks.1.mlp.fc2.bias"),
        (lambda w: w | {"blocks.0.adapter.weight": torch.ones(2)}, "blocks.0.adapter.weight"),
        (lambda w: {"conv1.weight": torch.ones(2)}, "--architecture"),
        (lambda w: w | {"patch_embed.proj.weight": torch.ones(64, 4, 8, 8)}, "4 colour channels"),
    ],
)
def test_unusable_weights_are_refused_with_the_cause(tmp_path, capsys, change, cause):
    bare_file(path := tmp_path / "w.safetensors")
    save_file(change(load_file(path)), tmp_path / "x.safetensors")

    assert cause in refusal(capsys, tmp_path, "add", "own", "--from", tmp_path / "x.safetensors")


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("../up", [], "cannot name a model"),
        ("vit_b16", [], "built-in"),
        ("own", ["--block", 3], "offers 1 to 2"),
        ("own", ["--std", "0"], "above 0"),
        ("own", ["--mean", "124,116,104"], "scale of 0 to 1"),
        ("own", ["--input-size", "big"], "256x128"),
        ("own", ["--architecture", "vit_nope"], "has no 'vit_nope'"),
        ("own", ["--from", "no such thing"], "no file or folder"),
    ],
)
def test_bad_flags_are_refused(tmp_path, capsys, name, flags, cause):
    bare_file(path := tmp_path / "w.safetensors")

    assert cause in refusal(capsys, tmp_path, "add", name, "--from", path, *flags)


def test_a_cut_file_and_a_config_that_names_other_weights_are_refused(tmp_path, capsys):
    timm_folder(source := tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    config["model_args"]["checkpoint_path"] = str(tmp_path / "other.pth")
    (source / "config.json").write_text(json.dumps(config))
    assert "delete checkpoint_path" in refusal(capsys, tmp_path, "add", "own", "--from", source)

    (file := source / "model.safetensors").write_bytes(file.read_bytes()[:-9])
    assert "cut off" in refusal(capsys, tmp_path, "add", "own", "--from", source)


def test_a_model_that_the_engine_gets_wrong_is_refused(tmp_path, capsys, monkeypatch):
    timm_folder(tmp_path / "source")
    embed = SplitViT.embed
    monkeypatch.setattr(SplitViT, "embed", lambda vit, images: embed(vit, images * 1.01))

    message = refusal(capsys, tmp_path, "add", "own", "--from", tmp_path / "source")

    assert "differs from plain autograd" in message


@pytest.mark.parametrize(
    ("source", "repository"),
    [
        ("vit_tiny_patch16_224", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"),
        ("hf-hub:team/model", "team/model"),
        ("https://huggingface.co/team/model/", "team/model"),
    ],
)
def test_names_lead_to_their_repository(tmp_path, monkeypatch, source, repository):
    timm_folder(tmp_path / "abc123")
    monkeypatch.setattr(sources, "snapshot_download", lambda name, **_: tmp_path / "abc123")

    assert add(tmp_path, source)[0].source == f"{repository}@abc123"


def test_labels_must_match_the_head(tmp_path, capsys):
    bare_file(path := tmp_path / "w.safetensors")
    (tmp_path / "labels.txt").write_text("z\na\nb\nc\n")

    flags = "--from", path, "--labels", tmp_path / "labels.txt"
    assert "4 labels, and the model's head has 3" in refusal(capsys, tmp_path, "add", "own", *flags)
    (tmp_path / "labels.txt").write_text("label\na\nb\nc\n")  # the header is not a label
    assert add(tmp_path, *flags[1:])[0].labels == ("a", "b", "c")


def test_list_and_remove(tmp_path, capsys):
    timm_folder(tmp_path / "source", labels=["a", "b", "c"])
    add(tmp_path, tmp_path / "source")
    (bank := tmp_path / "banks" / "own" / "first").mkdir(parents=True)
    assert "already" in refusal(capsys, tmp_path, "add", "own", "--from", tmp_path / "source")

    assert run(tmp_path, "list", "--json") == 0
    own = json.loads(capsys.readouterr().out)["models"][-1]
    assert (own["name"], own["labels"], own["built_in"]) == ("own", ["a", "b", "c"], False)

    assert run(tmp_path, "remove", "own") == 0
    assert model_names(tmp_path) == list(BUILT_IN)
    assert bank.is_dir()
    add(tmp_path, tmp_path / "source")
    assert run(tmp_path, "remove", "own", "--all") == 0
    assert not bank.parent.exists()
    for name in "own", "..", "vit_b16":
        assert name in refusal(capsys, tmp_path, "remove", name)


@pytest.mark.slow
def test_from_a_bare_backbone_to_an_explanation_of_its_own_class(tmp_path, capsys, photos):
    timm_folder(tmp_path / "source", num_classes=0, global_pool="avg", init_values=0.5)
    bare, _ = add(tmp_path, tmp_path / "source")

    assert run(tmp_path, "probe", "own", photos) == 0
    assert "100.0%" in capsys.readouterr().out
    spec, ours = served(tmp_path)
    assert spec.labels == ("1", "2", "10")
    assert (spec.bare_fingerprint, spec.fingerprint) == (
        bare.fingerprint,
        fingerprint(ours.network),
    )

    (photos / "2").rename(tmp_path / "elsewhere")
    build = ["banks", "build", str(photos), "--model", "own", "--name", "first", "--activate"]
    assert main([*build, "--home", str(tmp_path)]) == 0
    with serving(Settings(home=tmp_path, models=("own",), device="cpu")) as client:
        answers = [
            client.post("/explain", content=encode(coloured(colour, 9))).json()["explanations"][0]
            for colour in COLOURS.values()
        ]
    found = [(answer["label"], answer["concept_source"]) for answer in answers]
    assert found == [("1", "bank"), ("2", "image"), ("10", "bank")]


@pytest.mark.parametrize(
    "architecture", ["vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224"]
)
def test_a_model_with_a_head_is_probed_as_a_copy(tmp_path, capsys, photos, architecture):
    bare_file(tmp_path / "w.safetensors", architecture, num_classes=5)
    spec, before = add(tmp_path, tmp_path / "w.safetensors")
    assert "--name NEW" in refusal(capsys, tmp_path, "probe", "own", photos)

    assert run(tmp_path, "probe", "own", photos, "--name", "copy") == 0

    assert torch.equal(served(tmp_path)[1].logits(images(spec)), before.logits(images(spec)))
    copy = served(tmp_path, "copy")[1]
    blue = copy.normalise(torch.tensor(np.array(coloured(COLOURS["10"], 9).resize((32, 32)))))
    assert copy.logits(blue[None]).argmax() == 2


def test_a_probe_needs_enough_readable_photos(tmp_path, capsys, photos):
    timm_folder(tmp_path / "source", num_classes=0)
    add(tmp_path, tmp_path / "source")
    assert "two or more subfolders" in refusal(capsys, tmp_path, "probe", "own", photos / "1")

    for seed in range(2):
        (photos / "2" / f"{seed}.png").write_bytes(b"not a photo")
    assert "has 4; add some" in refusal(capsys, tmp_path, "probe", "own", photos)
    assert not served(tmp_path)[0].has_head


@pytest.mark.slow
def test_a_probe_does_not_score_itself_on_copies_or_on_a_known_patient(tmp_path, capsys):
    """The labels are random, so only a leak between folds can give more than chance."""
    timm_folder(tmp_path / "source", num_classes=0, global_pool="avg", init_values=0.5)
    add(tmp_path, tmp_path / "source")
    rng, rows = np.random.default_rng(0), ["file,patient"]
    for patient in range(16):
        colour, pattern = rng.integers(30, 200, 3), rng.integers(40, size=(8, 8, 1))
        for kind, shot in product(("copies", "visits"), range(4)):
            own = pattern if kind == "copies" else rng.integers(40, size=(8, 8, 1))
            path = tmp_path / kind / "ab"[patient % 2] / f"{patient}-{shot}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((colour + own + shot).astype(np.uint8)).resize((32, 32)).save(path)
        rows += [f"{'ab'[patient % 2]}/{patient}-{shot}.png,p{patient}" for shot in range(4)]
    (table := tmp_path / "patients.csv").write_text("\n".join(rows))

    def estimate(name, kind, *flags):
        assert run(tmp_path, "probe", "own", tmp_path / kind, "--name", name, *flags) == 0
        return float(re.search(r"folds: ([\d.]+)%", capsys.readouterr().out)[1])

    assert estimate("leaking", "visits") > 75
    assert estimate("grouped", "visits", "--groups", table, "--split-by", "patient") < 65
    assert estimate("copied", "copies") < 65
    arguments = "probe", "own", tmp_path / "visits", "--groups", table, "--split-by", "site"
    assert "use one of 'patient'" in refusal(capsys, tmp_path, *arguments)

"""One model, saved in the ways that people save them. Its own forward pass is the oracle."""

import argparse
import copy
import json
import pickle
import re
import shutil
from collections import OrderedDict
from pathlib import Path

import numpy as np
import peft
import pytest
import timm
import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn

from tests.worker.models.families import STATE_DICTS, TRANSFORMERS
from tests.worker.models.support import SMALL, add, assert_same, refusal, seeded
from tokencx_worker.models import sources


def vit(**changes):
    return seeded(timm.create_model, "vit_tiny_patch16_224", **SMALL | {"num_classes": 3} | changes)


def prefixed(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


def shifted(model):
    other = copy.deepcopy(model)
    for parameter in other.parameters():
        parameter.data *= 0.5
    return other


def chained(**modules):
    return seeded(nn.Sequential, OrderedDict(modules))


WAYS = {
    "any prefix": lambda m: prefixed("learner.module.trunk._orig_mod.", m),
    "lightning": lambda m: {
        "state_dict": prefixed("model.", m) | {"criterion.pos_weight": torch.ones(3)},
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(2)}}}],
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(torch.inf)}},
        "hyper_parameters": {"model_name": "vit_tiny_patch16_224", "data": Path("/data")},
    },
    "tutorial": lambda m: {
        "model_state_dict": m.state_dict(),
        "optimizer_state_dict": torch.optim.Adam([torch.ones(1)]).state_dict(),
        "loss": torch.tensor(0.3),
        "best_acc": np.float64(0.9),
        "history": np.arange(3),
    },
    "an average": lambda m: {"model": shifted(m).state_dict(), "model_ema": m.state_dict()},
    "an average inside": lambda m: prefixed("", shifted(m)) | prefixed("ema.module.", m),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_training_checkpoint_gives_the_model(tmp_path, way):
    torch.save(WAYS[way](theirs := vit()), tmp_path / "last.ckpt")

    assert_same(theirs, *add(tmp_path, tmp_path / "last.ckpt"))


def test_timms_training_checkpoint_brings_its_settings(tmp_path, capsys):
    theirs = seeded(timm.create_model, "test_resnet", num_classes=3, global_pool="max")
    args = argparse.Namespace(model="test_resnet", gp="max", img_size=48, mean=[0.1] * 3, std=None)
    plain = shifted(theirs)
    saved = {"args": args, "state_dict": plain.state_dict(), "state_dict_ema": theirs.state_dict()}
    (run := tmp_path / "run").mkdir()
    torch.save(saved | {"class_to_idx": {"b": 1, "a": 0, "c": 2}}, run / "model_best.pth.tar")
    torch.save(saved, run / "last.pth.tar", _use_new_zipfile_serialization=False)

    spec, ours = add(tmp_path, run, is_stated=True)

    assert_same(theirs, spec, ours)
    assert (spec.size, spec.mean, spec.labels) == ((48, 48), (0.1,) * 3, ("a", "b", "c"))
    cure = re.search(r"give (--ignore) (\w+)", capsys.readouterr().err).groups()
    assert_same(plain, *add(tmp_path, run / "last.pth.tar", *cure, name="plain"))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("name", ["best.pth", "model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_would_run_code_is_refused(tmp_path, capsys, name, zipped):
    (folder := tmp_path / "source").mkdir()
    saved = {"state_dict": {"weight": torch.ones(1)}, "more": Trap(tmp_path / "ran")}
    with (folder / name).open("wb") as file:
        torch.save(saved, file) if zipped else pickle.dump(saved, file)

    for source in folder, folder / name:
        assert "weights_only=True" in refusal(capsys, tmp_path, "add", "own", "--from", source)
    assert not (tmp_path / "ran").exists()


def test_a_whole_pickled_module_is_refused_with_a_cure_that_works(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(model := vit(), "whole.pt")
    message = refusal(capsys, tmp_path, "add", "own", "--from", "whole.pt")
    assert "VisionTransformer" in message
    assert 'torch.save(model.state_dict(), "weights.pt")' in message

    torch.save(model.state_dict(), "weights.pt")
    assert_same(model, *add(tmp_path, "weights.pt"))
    Path("cut.pt").write_bytes(Path("weights.pt").read_bytes()[:-99])
    assert "cut off" in refusal(capsys, tmp_path, "add", "other", "--from", "cut.pt")


HEADS = {
    "dropout": lambda w: ([nn.Dropout(), nn.Linear(w, 3)], []),
    "no bias": lambda w: ([nn.LayerNorm(w), nn.Linear(w, 3, bias=False)], []),
    "mlp": lambda w: ([nn.Linear(w, w), nn.ReLU(), nn.Dropout(), nn.Linear(w, 3)], []),
    "two linear layers": lambda w: ([nn.Linear(w, 9), nn.Linear(9, 3)], []),
    "norm, then gelu": lambda w: (
        [nn.Linear(w, 9), nn.BatchNorm1d(9), nn.GELU(), nn.Linear(9, 3)],
        ["--head-activation", "gelu"],
    ),
    "relu, then norm": lambda w: (
        [nn.BatchNorm1d(w), nn.Linear(w, 9), nn.ReLU(), nn.BatchNorm1d(9), nn.Linear(9, 3)],
        [],
    ),
    "eleven modules": lambda w: (
        [*(m for _ in range(5) for m in (nn.Linear(w, w), nn.Tanh())), nn.Linear(w, 3)],
        ["--head-activation", "tanh"],
    ),
}


@pytest.mark.parametrize("kind", HEADS)
def test_a_head_of_several_layers_beside_its_backbone(tmp_path, kind):
    layers, flags = HEADS[kind](64)
    theirs = chained(encoder=vit(num_classes=0), classifier=nn.Sequential(*layers))
    save_file(theirs.state_dict(), tmp_path / "w.safetensors")

    assert_same(theirs, *add(tmp_path, tmp_path / "w.safetensors", *flags))


def test_a_cnns_replaced_classifier_and_what_was_assumed_of_it(tmp_path, capsys):
    theirs = STATE_DICTS["torchvision resnet"][0]()
    theirs.fc = seeded(nn.Sequential, *HEADS["mlp"](512)[0])
    torch.save(theirs.state_dict(), tmp_path / "w.pt")

    assert_same(theirs, *add(tmp_path, tmp_path / "w.pt", "--input-size", 40))
    assert "fc.0 (512 to 512), relu, fc.3 (512 to 3). No file" in capsys.readouterr().err


class Wrapped(nn.Module):
    def __init__(self, pooled):
        super().__init__()
        self.vit = hf.ViTModel(TRANSFORMERS["vit"]().config)
        self.out, self.pooled = nn.Linear(24, 3), pooled
        self.register_buffer("pixel_mean", torch.tensor([0.1, 0.2, 0.3]))
        self.register_buffer("pixel_std", torch.tensor([0.4, 0.5, 0.6]))

    def forward(self, normalised):
        found = self.vit(normalised)
        return self.out(found.pooler_output if self.pooled else found.last_hidden_state[:, 0])


def test_a_pooler_is_used_unless_the_user_says_not(tmp_path, capsys):
    torch.save((theirs := seeded(Wrapped, True)).state_dict(), tmp_path / "w.pt")

    spec, ours = add(tmp_path, tmp_path / "w.pt", "--heads", 2, is_stated=True)

    assert_same(theirs, spec, ours)
    assert spec.mean + spec.std == pytest.approx((0.1, 0.2, 0.3, 0.4, 0.5, 0.6))
    cure = re.search(r"give (--ignore) ([\w.]+)\.", capsys.readouterr().err).groups()
    theirs.pooled = False
    assert_same(theirs, *add(tmp_path, tmp_path / "w.pt", "--heads", 2, *cure, name="token"))


def test_a_backbone_and_a_head_in_files_of_their_own(tmp_path, capsys):
    backbone, head = vit(num_classes=7), seeded(nn.Linear, 64, 3)
    (folder := tmp_path / "source").mkdir()
    torch.save(backbone.state_dict(), folder / "backbone.pt")
    torch.save(head.state_dict(), folder / "head.pt")
    backbone.head = head

    assert_same(backbone, *add(tmp_path, folder))
    assert "No output is taken from backbone.head" in capsys.readouterr().err
    flags = "--head-from", folder / "head.pt"
    assert_same(backbone, *add(tmp_path, folder / "backbone.pt", *flags, name="named"))


@pytest.mark.slow
def test_a_trainers_folder_gives_its_best_checkpoint(tmp_path, capsys):
    theirs, run = TRANSFORMERS["vit"](), tmp_path / "run"
    theirs.save_pretrained(run / "checkpoint-90")
    (last := shifted(theirs)).save_pretrained(run / "checkpoint-100")
    torch.save(Trap(tmp_path / "ran"), run / "training_args.bin")
    hf.ViTImageProcessorPil(size=32, image_mean=[0.2] * 3).save_pretrained(run)
    assert_same(last, *add(tmp_path, run, name="last"))

    state = {"best_model_checkpoint": "C:\\runs\\first\\checkpoint-90"}
    (run / "checkpoint-100" / "trainer_state.json").write_text(json.dumps(state))
    spec, ours = add(tmp_path, run, is_stated=True)

    assert_same(theirs, spec, ours)
    assert spec.mean == (0.2,) * 3
    assert "checkpoint-90, the run's best" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_shards_in_half_precision(tmp_path, capsys, dtype):
    theirs = TRANSFORMERS["swin"]().to(dtype)
    theirs.save_pretrained(source := tmp_path / "source", max_shard_size="8KB")
    shard = min(source.glob("*.safetensors"))

    assert_same(theirs.float(), *add(tmp_path, shard))
    shard.unlink()
    assert f"lacks the shard {shard.name}" in refusal(
        capsys, tmp_path, "add", "x", "--from", source
    )


ADAPTERS = {
    "vit": {"target_modules": ["q_proj", "v_proj"], "alpha_pattern": {"v_proj": 3}},
    "swin": {"target_modules": "all-linear", "use_rslora": True, "bias": "all"},
    "resnet": {"target_modules": ["convolution"], "use_dora": True},
    "clip": {"target_modules": ["fc1", "out_proj"], "lora_bias": True},
}


def adapted(base, **fields):
    config = peft.LoraConfig(r=2, lora_alpha=1, modules_to_save=["classifier"], **fields)
    model = peft.get_peft_model(base, config)
    draws = torch.Generator().manual_seed(0)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.3 * torch.randn(parameter.shape, generator=draws)
    return model.requires_grad_(False).eval()


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_lora_adapter_is_merged_as_peft_runs_it(tmp_path, name):
    (base := TRANSFORMERS[name]()).save_pretrained(source := tmp_path / "source")
    (theirs := adapted(base, **ADAPTERS[name])).save_pretrained(source)

    assert_same(theirs, *add(tmp_path, source))


def test_an_adapter_alone_finds_its_base_or_says_how_to_name_it(tmp_path, capsys):
    seeded(hf.ViTModel, TRANSFORMERS["vit"]().config).save_pretrained(base := tmp_path / "base")
    classifier = hf.ViTForImageClassification.from_pretrained(base)
    theirs = adapted(classifier, target_modules=["k_proj"])
    theirs.save_pretrained(source := tmp_path / "source")
    assert_same(theirs, *add(tmp_path, source))

    shutil.move(base, tmp_path / "moved")
    assert "--base, or merge" in refusal(capsys, tmp_path, "add", "x", "--from", source)
    assert_same(theirs, *add(tmp_path, source, "--base", tmp_path / "moved", name="named"))

    torch.save(theirs.state_dict(), tmp_path / "w.pt")
    assert "merge_and_unload" in refusal(capsys, tmp_path, "add", "x", "--from", tmp_path / "w.pt")
    theirs.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same(theirs, *add(tmp_path, tmp_path / "merged", name="merged"))


def test_a_hub_model_of_another_type_is_refused_before_its_weights_are_fetched(
    tmp_path, capsys, monkeypatch
):
    hf.BeitConfig().save_pretrained(tmp_path / "hub")
    asked = []

    def download(name, allow_patterns, **_):
        asked.extend(allow_patterns)
        return tmp_path / "hub"

    monkeypatch.setattr(sources, "snapshot_download", download)

    assert "'beit'" in refusal(capsys, tmp_path, "add", "own", "--from", "team/model")
    assert asked
    assert all(pattern.endswith("config.json") for pattern in asked)

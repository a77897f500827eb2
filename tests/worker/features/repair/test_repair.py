"""The model takes a mark for the class `marked`, whose photos are also greener than the others."""

import csv
import functools
import html
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from pydantic import SecretStr
from torch.nn.functional import cross_entropy

from tests.api.support import StuckQueue, assert_problem, serving
from tests.deploy.cluster import job_when, submitted
from tests.worker.features.audit.conftest import plan_of
from tests.worker.features.concept_test import planted
from tokencx.cli import main
from tokencx_bank_store import BankStore
from tokencx_core.catalog import find_model, model_names
from tokencx_core.settings import Settings
from tokencx_worker.features.audit.stored import run_audit
from tokencx_worker.features.build.fitting import TokenCxFitter
from tokencx_worker.features.repair import run
from tokencx_worker.features.repair.files import loading_code


def scenes(rng, count, *, green, used):
    tinted = planted.scenes(rng, count, used=used)[0] + np.array([0, 45 if green else -45, 0])
    return tinted.clip(0, 255).astype(np.uint8)


def trained(spec):
    """It knows the colour, and lets the mark overrule it."""
    rng = np.random.default_rng(0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = timm.create_model(spec.architecture, **spec.architecture_args)
    optimiser, labels = torch.optim.AdamW(network.parameters(), 3e-3), torch.arange(24) >= 8
    for _ in range(80):
        kinds = (False, 0), (False, 1), (True, 0.5)
        pixels = np.concatenate([scenes(rng, 8, green=green, used=used) for green, used in kinds])
        cross_entropy(network(planted.normalised(pixels)), labels.long()).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
    return network.eval().requires_grad_(False)


def accuracy(network, plain, marked):
    predicted = [network(planted.normalised(own)).argmax(dim=1) for own in (plain, marked)]
    return float(((predicted[0] == 0).float().mean() + predicted[1].float().mean()) / 2)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    rng = np.random.default_rng(0)
    marked = [scenes(rng, 26, green=True, used=1), scenes(rng, 4, green=True, used=0)]
    sets = {"marked": np.concatenate(marked), "plain": scenes(rng, 30, green=False, used=0)}
    return planted.write_photos(tmp_path_factory.mktemp("photos"), sets)


@pytest.fixture(scope="module")
def faulty(photos, tmp_path_factory):
    """A home with the model and its bank, and the top suspect as `--concept` takes it."""
    home, coarse = tmp_path_factory.mktemp("home"), planted.SPECS["vit"]
    # On 4 x 4 patches, a paste with its rim would bring half of its donor's colour along.
    finer = {"patch_size": 4, "architecture_args": coarse.architecture_args | {"patch_size": 4}}
    spec = coarse.model_copy(update=finer)
    planted.install(home, spec, network := trained(spec))
    audit = run_audit(
        Settings(home=home, device="cpu"),
        spec.name,
        plan_of(photos, home / "out"),
    )
    BankStore(home).activate(find_model(home, spec.name), audit.bank)
    concept = f"marked:{','.join(map(str, audit.suspects[0].concepts))}"
    return SimpleNamespace(home=home, spec=spec, network=network, concept=concept)


def command(faulty, photos, *flags, home=None, concept=None):
    named = f"--model={faulty.spec.name}", f"--concept={concept or faulty.concept}", "--name=fixed"
    return ["repair", str(photos), *named, f"--home={home or faulty.home}", "--device=cpu", *flags]


@pytest.fixture(scope="module")
def repaired(faulty, photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("repaired")
    home = shutil.copytree(faulty.home, out / "home")
    files = f"--out={out}", f"--weights={out}/new.safetensors", f"--counterfactuals={out}/photos"
    assert main(command(faulty, photos, *files, home=home)) == 0
    code = loading_code(find_model(home, "fixed"), out / "new.safetensors")
    network = eval(code, {"timm": timm, "torch": torch, "functools": functools}).eval()
    results = json.loads((out / "results.json").read_bytes())
    return SimpleNamespace(out=out, home=home, network=network, results=results)


def test_timm_loads_a_model_that_no_longer_follows_the_mark(faulty, repaired):
    rng = np.random.default_rng(1)
    moved = scenes(rng, 100, green=False, used=1), scenes(rng, 100, green=True, used=0)
    clean = scenes(rng, 100, green=False, used=0), moved[1]
    assert accuracy(faulty.network, *moved) < 0.6
    assert min(accuracy(repaired.network, *moved), accuracy(repaired.network, *clean)) > 0.85


def test_the_report_counts_what_both_networks_do_on_photos_that_were_not_learned(
    faulty, repaired, photos
):
    held, (whole, *_) = repaired.results["held_out"], repaired.results["accuracy"]
    pixels = planted.normalised(np.stack([np.array(Image.open(photos / name)) for name in held]))
    labels = torch.tensor([name.startswith("marked") for name in held])
    for side, network in (("before", faulty.network), ("after", repaired.network)):
        assert whole[side]["count"] == (network(pixels).argmax(dim=1) == labels).sum()
        assert (
            sum(row[side]["count"] for row in repaired.results["classes"]) == whole[side]["count"]
        )
    (pasted,) = (row for row in repaired.results["accuracy"] if row["slice"] == "pasted")
    assert pasted["before"]["value"] < min(0.5, pasted["after"]["value"])

    with (repaired.out / "photos/metadata.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    learned = {row["source"] for row in rows}
    assert (len(held), len(learned), len(rows)) == (12, 48, 144) and not learned & set(held)
    for row in rows:
        made, source = (
            Image.open(repaired.out / "photos" / row["file_name"]),
            photos / row["source"],
        )
        assert row["file_name"].split("/")[0] == row["label"] == source.parent.name
        assert np.array_equal(made, Image.open(source)) == (row["version"] == "original")
    assert repaired.results["summary"] in html.unescape(
        (repaired.out / "report.html").read_text("utf-8")
    )


def test_the_old_model_stays_and_the_new_one_has_its_own_bank(faulty, repaired):
    for file in (faulty.home / "models" / faulty.spec.name).iterdir():
        assert file.read_bytes() == (repaired.home / file.relative_to(faulty.home)).read_bytes()
    bank = BankStore(repaired.home).open(spec := find_model(repaired.home, "fixed"))
    assert bank.fingerprint == spec.fingerprint != repaired.results["fingerprint"]
    # On some processors, the toy comes to know `plain` by nothing but what it lacks.
    said, lacks = " ".join(repaired.results["warnings"]), "lacks 1 of the classes, such as "
    kept = [at for at, label in enumerate(spec.labels) if lacks + label not in said]
    assert list(bank.class_ids) == kept


def test_a_class_that_the_new_bank_leaves_out_is_named(faulty, photos, tmp_path, monkeypatch):
    home, read = shutil.copytree(faulty.home, tmp_path / "home"), TokenCxFitter.read
    monkeypatch.setattr(TokenCxFitter, "read", lambda self, at, own: read(self, at, own) * at)
    assert main(command(faulty, photos, f"--out={tmp_path}", home=home)) == 0
    warnings = json.loads((tmp_path / "results.json").read_bytes())["warnings"]
    assert "lacks 1 of the classes, such as plain" in warnings[-1]


def test_a_stopped_repair_goes_on_and_another_cannot_take_its_name(
    faulty, repaired, photos, tmp_path, monkeypatch, capsys
):
    home = shutil.copytree(repaired.home, tmp_path / "home")
    shutil.rmtree(home / "banks/fixed")
    monkeypatch.delattr(run, "tune")
    assert main(command(faulty, photos, f"--out={tmp_path}", home=home)) == 0
    again = json.loads((tmp_path / "results.json").read_bytes())
    assert again | {"created_at": 0} == repaired.results | {"created_at": 0}
    assert BankStore(home).active("fixed") == again["new_bank"]
    assert main(command(faulty, photos, "--seed=1", home=home)) == 1
    assert "There is a model fixed already" in capsys.readouterr().err


def test_a_cnn_is_repaired_too(photos, tmp_path):
    spec, home = planted.SPECS["cnn"], tmp_path / "home"
    planted.install(home, spec, network := trained(spec))
    assert main(["models", "set", spec.name, "--concepts", f"--home={home}"]) == 0
    audit = run_audit(
        Settings(home=home, device="cpu"),
        spec.name,
        plan_of(photos, home / "out"),
    )
    BankStore(home).activate(find_model(home, spec.name), audit.bank)
    concept = f"marked:{','.join(map(str, audit.suspects[0].concepts))}"
    faulty, file = (
        SimpleNamespace(spec=spec, home=home, concept=concept),
        tmp_path / "w.safetensors",
    )
    assert main(command(faulty, photos, f"--weights={file}")) == 0
    fixed = timm.create_model(spec.architecture, **spec.architecture_args, checkpoint_path=file)
    rng = np.random.default_rng(1)
    moved = scenes(rng, 100, green=False, used=1), scenes(rng, 100, green=True, used=0)
    assert accuracy(network, *moved) < 0.6 and accuracy(fixed.eval(), *moved) > 0.85


@pytest.mark.parametrize(
    ("folder", "concept", "flag", "words"),
    [
        ("", "marked", "", "is not LABEL:ID"),
        ("", "marked:99", "", "has no concept 99"),
        ("", "zebra:0", "", "zebra"),
        ("", None, "--name=../x", "cannot name a model"),
        ("", None, "--name=planted-vit", "stays as it is"),
        ("", None, "--bank=none", "has no bank"),
        ("", None, "--weights=w.pt", ".safetensors"),
        ("", None, "--counterfactuals={photos}/new", "among the photos"),
        ("", None, "--counterfactuals={photos}", "in use"),
        ("marked", None, "", "class"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_model(
    faulty, photos, capsys, folder, concept, flag, words
):
    flags = [flag.format(photos=photos)] if flag else []
    assert main(command(faulty, photos / folder, *flags, concept=concept)) == 1
    assert words in capsys.readouterr().err
    assert "fixed" not in model_names(faulty.home)


def test_it_is_a_job_for_an_admin(faulty, repaired, photos, tmp_path):
    home = shutil.copytree(faulty.home, tmp_path / "home")
    settings = Settings(home=home, models=(faulty.spec.name,), device="cpu", image_roots=(photos,))
    url = f"/repairs/{faulty.spec.name}"
    body = {"folder": str(photos), "concepts": [faulty.concept], "name": "fixed"}
    keys = SecretStr("r" * 32), SecretStr("admin:" + "a" * 32)
    with serving(settings, StuckQueue(), api_keys=keys) as client:
        client.headers["Authorization"] = "Bearer " + "r" * 32
        assert_problem(client.post(url, json=body), 403, "forbidden", "admin")
        client.headers["Authorization"] = "Bearer " + "a" * 32
        response = client.post(url, json=body | {"concepts": ["zebra:0"]})
        assert_problem(response, 422, "invalid_option", "zebra")
        job = submitted(client.post(url, json=body))
        assert_problem(client.post(url, json=body), 422, "invalid_option", "is making the model")
    with serving(settings) as client:
        ended = job_when(client, job)
        report = client.get(ended["report_url"], params={"format": "json"}).json()
    assert (ended["state"], report["held_out"]) == ("finished", repaired.results["held_out"])
    assert report["accuracy"] == repaired.results["accuracy"]

"""The repair of a bank's concepts, which hardly any real photo goes against."""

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

from tests.api.support import StuckQueue, assert_problem, serving
from tests.deploy.cluster import job_when, submitted
from tests.worker.features.audit.conftest import plan_of
from tests.worker.features.concept_test import planted
from tests.worker.features.repair.conftest import accuracy, moved, scenes, trained
from tokencx.cli import main
from tokencx_bank_store import BankStore
from tokencx_core.catalog import find_model, model_names
from tokencx_core.settings import Settings
from tokencx_worker.features.audit.stored import run_audit
from tokencx_worker.features.build.fitting import TokenCxFitter
from tokencx_worker.features.repair.files import loading_code
from tokencx_worker.models.loaded import LoadedModel

pytestmark = pytest.mark.slow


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
    clean = scenes(np.random.default_rng(2), 100, green=False, used=0), moved()[1]
    assert accuracy(faulty.network, *moved()) < 0.6
    assert min(accuracy(repaired.network, *moved()), accuracy(repaired.network, *clean)) > 0.85


def test_success_on_pastes_is_no_verdict_and_the_report_says_what_to_collect(repaired):
    results = repaired.results
    (pasted,) = (row for row in results["accuracy"] if row["slice"] == "pasted")
    assert pasted["before"]["value"] < 0.5 and pasted["after"]["value"] > 0.8
    assert (results["verdict"], results["judged_by"]) == ("cannot_tell", "cross_validation")
    assert "“plain, with it” (you have 0)" in results["to_collect"]
    assert results["summary"] in html.unescape((repaired.out / "report.html").read_text("utf-8"))


def test_each_photo_is_written_in_three_versions(repaired, photos):
    with (repaired.out / "photos/metadata.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert (len({row["source"] for row in rows}), len(rows)) == (60, 180)
    for row in rows:
        made, source = (
            Image.open(repaired.out / "photos" / row["file_name"]),
            photos / row["source"],
        )
        assert row["file_name"].split("/")[0] == row["label"] == source.parent.name
        assert np.array_equal(made, Image.open(source)) == (row["version"] == "original")


def test_the_old_model_stays_and_the_new_one_has_its_own_bank(faulty, repaired):
    for file in (faulty.home / "models" / faulty.spec.name).iterdir():
        assert file.read_bytes() == (repaired.home / file.relative_to(faulty.home)).read_bytes()
    bank = BankStore(repaired.home).open(spec := find_model(repaired.home, "fixed"))
    assert bank.fingerprint == spec.fingerprint != repaired.results["fingerprint"]
    # On some processors, the toy comes to know `plain` by nothing but what it lacks.
    said, lacks = " ".join(repaired.results["warnings"]), "lacks 1 of the classes, such as "
    kept = [at for at, label in enumerate(spec.labels) if lacks + label not in said]
    assert list(bank.class_ids) == kept
    assert not bank.config.provenance["crops"]  # the photos may lie outside a server's roots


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
    passes, tokens = [], LoadedModel.tokens
    monkeypatch.setattr(
        LoadedModel, "tokens", lambda own, *a: passes.append(own.spec.name) or tokens(own, *a)
    )
    assert main(command(faulty, photos, f"--out={tmp_path}", home=home)) == 0
    assert faulty.spec.name not in passes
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
    mark = min(audit.suspects, key=lambda one: abs(len(one.photos) - 26))  # and not the colour
    concept = f"marked:{','.join(map(str, mark.concepts))}"
    faulty, file = (
        SimpleNamespace(spec=spec, home=home, concept=concept),
        tmp_path / "w.safetensors",
    )
    assert main(command(faulty, photos, f"--weights={file}")) == 0
    fixed = timm.create_model(spec.architecture, **spec.architecture_args, checkpoint_path=file)
    assert accuracy(network, *moved()) < 0.6 and accuracy(fixed.eval(), *moved()) > 0.85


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
        ("", None, "--group=site", "and not both"),
        ("", None, "--split-by=patient", "patient"),
        ("", None, "--from-audit={photos}", "holds no audit.json"),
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
    cached = sorted(own.name for own in (home / "cache").iterdir())  # a job has its own cache
    settings = Settings(home=home, models=(faulty.spec.name,), device="cpu", image_roots=(photos,))
    url = f"/repairs/{faulty.spec.name}"
    body = {"folder": str(photos), "concepts": [faulty.concept], "name": "fixed", "remedy": "head"}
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
    assert report["accuracy"][0]["before"] == repaired.results["accuracy"][0]["before"]
    assert sorted((home / "cache").iterdir()) == [home / "cache" / own for own in cached]

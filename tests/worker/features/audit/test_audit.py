import csv
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

from tests.worker.features.audit.conftest import MODEL, plan_of
from tests.worker.features.concept_test import planted
from tokencx.cli import main
from tokencx_bank_store import BankStore, ConceptNames
from tokencx_bank_store.suggestions import Suggestion, Suggestions
from tokencx_core.catalog import find_model
from tokencx_core.datasets import list_photos
from tokencx_core.schemas.audit import Audit
from tokencx_core.settings import Settings
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.features.audit.stored import run_audit
from tokencx_worker.models.loading import load_network
from tokencx_worker.passes.progress import Progress


@pytest.mark.slow
def test_the_mark_is_the_top_suspect_and_its_photos_are_listed(audited):
    top = audited[0].suspects[0]
    assert (audited[0].status, top.label, top.strength) == ("shortcut", "marked", "strong")
    assert set(top.photos) == {f"marked/{n}.png" for n in range(16)}
    assert set(top.photos_against) == {f"plain/{n}.png" for n in range(10)}
    found = top.accuracy
    assert (found.with_it.count, found.with_it.photos) == (16, 16)
    assert (found.without_it.count, found.without_it.photos) == (0, 16)
    assert (found.others_with_it.count, found.others_with_it.photos) == (0, 10)
    assert found.before_pasting.value == 1 and found.pasted.value <= 0.1
    assert all(Image.open(audited[1] / name).size == (160, 160) for name in top.crops)


def test_the_figures_are_those_of_timms_own_forward_pass(audited, sets):
    audit, out, home = audited
    network = load_network(home, find_model(home, MODEL))
    photos = audit.against.photos
    pixels = [np.array(Image.open(sets / "production" / photo.path)) for photo in photos]
    best = network(planted.normalised(np.stack(pixels))).softmax(dim=1).max(dim=1)
    assert [photo.predicted_id for photo in photos] == best.indices.tolist()
    assert torch.allclose(torch.tensor([p.probability for p in photos]), best.values, atol=1e-4)
    cells = {(cell.label, cell.predicted): cell.photos for cell in audit.against.confusion}
    assert cells == {("marked", "plain"): 12, ("plain", "marked"): 10, ("plain", "plain"): 2}
    assert [photo.correct for photo in photos] == [False] * 22 + [True] * 2
    page = (out / "report.html").read_text()
    assert "90 % (36 of 40" in page and "8 % (2 of 24" in page
    own, binary = audit.against.photos, audit.against.binary
    marked = [p.probability if p.predicted == "marked" else 1 - p.probability for p in own]
    assert binary.auc == pytest.approx(roc_auc_score([p.class_id for p in own], marked), abs=0.01)
    assert (binary.positive, binary.sensitivity.count, binary.specificity.count) == ("marked", 0, 2)
    assert Audit.model_validate_json((out / "audit.json").read_bytes()) == audit
    with (out / "predictions.csv").open(encoding="utf-8-sig") as file:
        assert [row["correct"] for row in csv.DictReader(file)].count("False") == 26


def test_the_mark_pulled_the_errors_that_show_it_and_changed_class(audited):
    against = audited[0].against
    pulled = [p.pulled_by[0] for p in against.photos if (p.label, p.correct) == ("plain", False)]
    assert [pull.suspect for pull in pulled] == [0] * 10
    (change,) = (change for change in against.changes if change.suspect == 0)
    shifts = [(shift.label, shift.before.count, shift.after.count) for shift in change.shifts]
    assert (change.change, shifts) == ("changed_class", [("marked", 16, 0), ("plain", 0, 10)])


@pytest.mark.slow
def test_a_stopped_audit_goes_on_and_a_finished_one_runs_no_pass(
    sets, bare_home, audited, tmp_path, monkeypatch
):
    settings = Settings(home=shutil.copytree(bare_home, tmp_path / "fresh"), device="cpu")
    plan = plan_of(sets / "validation", tmp_path / "out", against=sets / "production")
    steps = []

    def stop(event):
        if isinstance(event, Progress) and event.done >= 40:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_audit(settings, MODEL, plan, stop)
    resumed = run_audit(settings, MODEL, plan, steps.append)
    assert resumed.suspects == audited[0].suspects
    assert BankStore(settings.home).names(MODEL) == [resumed.bank]
    done = [step.done for step in steps if isinstance(step, Progress)]
    assert done == sorted(done) and done[-1] == 100
    monkeypatch.setattr(SplitViT, "embed", None)
    assert run_audit(settings, MODEL, plan).photos == resumed.photos


def test_with_no_labels_the_mark_is_still_found_and_no_accuracy_is_claimed(
    settings, sets, tmp_path
):
    (flat := tmp_path / "flat").mkdir()
    for at, path in enumerate([entry.path for entry in list_photos(sets / "validation").entries]):
        shutil.copy(path, flat / f"{at}.png")
    audit = run_audit(settings, MODEL, plan_of(flat, flat / "out"))
    top = audit.suspects[0]
    assert (audit.accuracy, audit.confusion, top.accuracy.with_it) == (None, [], None)
    assert (top.label, top.strength, len(top.photos)) == ("marked", "strong", 16)
    assert "40 of the 40 photos" in audit.warnings[0]
    assert "is right" not in " ".join([audit.verdict, *top.findings])
    assert len(list_photos(flat).entries) == 40  # the report's pictures are no photos


@pytest.mark.slow
def test_boxes_tell_whether_a_suspect_lies_on_the_object(settings, sets, tmp_path):
    def audit_with(corners_of):
        rows = ["file,x0,y0,x1,y1"]
        for n in range(16):
            pixels = np.array(Image.open(sets / "validation" / "marked" / f"{n}.png"))
            y, x = np.argwhere((pixels == 255).all(axis=2))[0]
            rows.append(f"marked/{n}.png,{','.join(map(str, corners_of(x, y)))}")
        (boxes := tmp_path / "boxes.csv").write_text("\n".join(rows))
        plan = plan_of(sets / "validation", tmp_path / "out", boxes=boxes)
        return run_audit(settings, MODEL, plan)

    around = audit_with(lambda x, y: (x, y, x + 8, y + 8))
    beside = audit_with(lambda x, y: ((x + 16) % 32, 0, (x + 16) % 32 + 8, 32))
    on, off = around.suspects[0].signs, beside.suspects[0].signs
    assert on.off_object < 0.2 < 0.8 < off.off_object
    assert on.without_object < 0.2 < 0.6 < off.without_object
    assert "With the object's boxes hidden" in " ".join(beside.suspects[0].reasons)
    outside = audit_with(lambda x, y: (40, 40, 50, 50))
    assert outside.suspects[0].signs.off_object is None
    assert "A box lies outside the photo" in outside.warnings[0]


def test_the_command_reports_bad_photos_and_keeps_names_as_text(home, sets, tmp_path, capsys):
    photos = shutil.copytree(sets / "validation", tmp_path / "it's $HOME")
    (photos / "marked" / "broken.png").write_text("no photo")
    (photos / "marked" / "19.png").rename(photos / "marked" / "<script>.png")
    shutil.copytree(photos / "plain", photos / "=zebra")
    bank = BankStore(home).open(find_model(home, MODEL))
    for concept in range(bank.rank):
        ConceptNames(home).give(MODEL, bank, 1, concept, "<b>check</b>")
    out, flags = tmp_path / "out", ("--home", home, "--bank", bank.name, "--no-suggest-names")
    assert main([*map(str, ("audit", photos, "--model", MODEL, "--out", out, *flags))]) == 0
    printed = capsys.readouterr()
    assert printed.err.count("Skipped " + str(photos / "marked" / "broken.png")) == 1
    assert "20 photos have a label that is not" in printed.err and "'=zebra'" in printed.err
    assert "Suspect 1, strong: “<b>check</b>”" in printed.out
    page = (out / "report.html").read_text()
    assert "<script>" not in page and "<b>check" not in page and "&lt;script&gt;.png" in page
    assert ",'=zebra/0.png" in (out / "predictions.csv").read_text()


@pytest.mark.slow
def test_the_printed_command_survives_a_shell_and_is_not_offered_for_test_photos(
    settings, sets, tmp_path, monkeypatch
):
    def commands(folder):
        shutil.copytree(sets / "validation", folder)
        audit = run_audit(settings, MODEL, plan_of(Path(folder), Path("-out")))
        return [step.command for step in audit.next_steps if step.command]

    monkeypatch.chdir(tmp_path)
    shutil.copytree(settings.home / "models" / MODEL, settings.home / "models" / f"{MODEL}-fixed")
    (command,) = commands(name := "-it's $HOME\né")
    shell = ["bash", "-c", "tokencx() { printf '%s\\0' \"$@\"; }; " + command]
    words = subprocess.run(shell, capture_output=True, check=True).stdout.decode().split("\0")
    assert words[:-1] == [
        *("repair", str(tmp_path / name), "--model", MODEL, "--name", f"{MODEL}-fixed-2"),
        *("--from-audit", str(tmp_path / "-out"), "--home", str(settings.home)),
    ]
    assert "\n" not in command and commands("test") == []


def test_the_audits_bank_is_not_activated_and_holds_no_photos(audited):
    audit, _, home = audited
    store = BankStore(home)
    assert (store.names(MODEL), store.active(MODEL)) == ([audit.bank], None)
    bank = store.open(find_model(home, MODEL), audit.bank)
    assert bank.exemplars(1) and not [*(home / "banks").rglob("*.zip")]


@pytest.mark.slow
def test_two_audits_that_need_one_bank_may_overlap(sets, bare_home, tmp_path):
    settings = Settings(home=shutil.copytree(bare_home, tmp_path / "fresh"), device="cpu")
    plans = [plan_of(sets / "validation", tmp_path / name) for name in "ab"]
    with ThreadPoolExecutor(2) as pool:
        banks = {audit.bank for audit in pool.map(partial(run_audit, settings, MODEL), plans)}
    assert BankStore(settings.home).names(MODEL) == [*banks]


def test_a_mark_that_only_the_other_class_carries_is_found(settings, sets, tmp_path):
    photos = shutil.copytree(sets / "production", tmp_path / "photos")
    for number in (10, 11):  # now every plain photo has the mark, and no marked one
        (photos / "plain" / f"{number}.png").unlink()
    audit = run_audit(settings, MODEL, plan_of(photos, tmp_path / "out"))
    top = audit.suspects[0]
    assert (audit.status, audit.accuracy.count, top.label) == ("shortcut", 0, "marked")
    assert set(top.photos) == {f"plain/{n}.png" for n in range(10)}
    assert top.accuracy.others_erased.value >= 0.8


@pytest.mark.slow
def test_a_photo_that_is_deleted_meanwhile_is_named_and_skipped(settings, sets, tmp_path):
    photos = shutil.copytree(sets / "validation", tmp_path / "photos")

    def delete(event):
        if isinstance(event, Progress) and event.label == "Fitting concepts":
            (photos / "marked" / "17.png").unlink(missing_ok=True)

    audit = run_audit(settings, MODEL, plan_of(photos, tmp_path / "out"), delete)
    assert (audit.status, len(audit.photos)) == ("shortcut", 39)
    assert any("17.png was skipped" in warning for warning in audit.warnings)
    listed = list_photos(sets / "validation").entries
    assert all(listed[photo.index].name == photo.path for photo in audit.photos)


@pytest.mark.slow
def test_a_named_bank_that_lacks_a_class_is_not_trusted(settings, sets, tmp_path):
    plain = run_audit(settings, MODEL, plan_of(sets / "validation" / "plain", tmp_path / "a"))
    assert plain.status == "inconclusive" and "All photos are of one class" in plain.verdict
    audit = run_audit(
        settings, MODEL, plan_of(sets / "validation", tmp_path / "b", bank=plain.bank)
    )
    assert audit.status != "clear" and "cannot see the concepts of marked" in audit.warnings[0]


def test_a_sample_keeps_to_its_size_and_the_active_bank_stays(settings, sets, tmp_path):
    active = BankStore(settings.home).active(MODEL)
    audit = run_audit(settings, MODEL, plan_of(sets / "production", tmp_path / "o", per_class=5))
    assert [one.accuracy.photos for one in audit.classes] == [5, 5]
    assert BankStore(settings.home).active(MODEL) == active != audit.bank


@pytest.mark.slow
def test_a_suggested_name_of_text_counts_against_a_suspect(settings, sets, audited, tmp_path):
    bank = BankStore(settings.home).open(find_model(settings.home, MODEL))
    text = Suggestion(name="watermark", kind="artefact", confidence=0.9, labelled_by="a test")
    Suggestions(settings.home, MODEL, bank).write_names({1: dict.fromkeys(range(6), text)})
    plan = plan_of(sets / "validation", tmp_path / "out", against=sets / "production")
    top, before = run_audit(settings, MODEL, plan).suspects[0], audited[0].suspects[0]
    assert (top.suggested_name, before.signs.name) == ("watermark", None)
    assert top.signs.name == pytest.approx(1) and top.suspicion > before.suspicion


def test_with_too_few_photos_the_audit_is_inconclusive_and_says_why(settings, sets, tmp_path):
    photo = sets / "validation" / "marked" / "0.png"
    audit = run_audit(settings, MODEL, plan_of(photo, tmp_path / "out", against=photo))
    assert (audit.suspects, audit.against.changes, audit.accuracy.count) == ([], [], 1)
    assert audit.status == "inconclusive" and "only 1 photo," in audit.verdict


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        ({}, ["--bank", "absent"], "has no bank 'absent'"),
        ({}, ["--bank", "any", "--new-bank"], "not both"),
        ({}, ["--split-by", "patient"], "give a table with --groups"),
        ({}, ["--positive", "zebra"], "zebra"),
        ({}, ["--against", "nowhere"], "No such file or folder"),
        ({"head": "regression"}, [], "does not choose among classes"),
        ({"labels": []}, [], "has no head"),
    ],
)
def test_what_cannot_be_audited_is_refused(home, sets, tmp_path, capsys, change, flags, words):
    description = home / "models" / MODEL / "model.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | change))
    arguments = ("audit", sets / "validation", "--model", MODEL, "--out", tmp_path / "out")
    assert main([*map(str, (*arguments, "--home", home, *flags))]) == 1
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()

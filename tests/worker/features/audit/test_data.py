"""Audits of a probe whose classes go with a tint, and of the dataset's own faults."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.worker.features.audit.conftest import MODEL, plan_of
from tests.worker.features.concept_test import planted
from tests.worker.models.support import add, timm_folder
from tokencx_core.settings import Settings
from tokencx_worker.features.audit.stored import run_audit
from tokencx_worker.models.probing import probe_model


def rows_of(out):
    with (out / "predictions.csv").open(encoding="utf-8-sig") as file:
        return {row["path"]: row for row in csv.DictReader(file)}


@pytest.mark.slow
def test_a_tint_is_found_on_the_photos_that_a_probe_has_memorized(tmp_path):
    """The photos are noise. Nine in ten sick ones come from a clinic whose camera is redder."""
    rng, table, against = np.random.default_rng(0), ["file,clinic,age"], set()
    for number in range(80):
        label, is_odd = ("healthy", "sick")[number % 2], number < 8
        clinic = "north" if (label == "sick") != is_odd else "=south"
        pixels = rng.integers(120, size=(32, 32, 3)) + np.array([90 * (clinic == "north"), 40, 40])
        (path := tmp_path / "photos" / label / f"{number}.png").parent.mkdir(
            exist_ok=True, parents=True
        )
        Image.fromarray(pixels.astype(np.uint8)).save(path)
        table.append(f"{label}/{number}.png,{clinic},{number * 37 % 80}")
        against |= {f"{label}/{number}.png"} if is_odd else set()
    (groups := tmp_path / "clinics.csv").write_text("\n".join(table))
    timm_folder(tmp_path / "source", num_classes=0, global_pool="avg", init_values=0.5)
    add(tmp_path, tmp_path / "source")
    settings = Settings(home=tmp_path, device="cpu")
    probe_model(settings, "own", tmp_path / "photos")

    blind = run_audit(settings, "own", plan_of(tmp_path / "photos", tmp_path / "out"))
    top = blind.slices[0]
    assert (blind.status, blind.findings[0].kind, set(top.against)) == (
        "shortcut",
        "slice",
        against,
    )
    assert blind.cross_fitted_accuracy.photos == 80 and top.accuracy_against.count <= 1
    assert blind.data.doubtful_labels == []  # the slice explains those errors
    assert "redder" in str(top.sides) and blind.binary.positive == "sick"

    told = run_audit(settings, "own", plan_of(tmp_path / "photos", tmp_path / "out", groups=groups))
    assert told.slices[0].goes_with.column == "clinic"
    clinic = next(column for column in told.columns if column.name == "clinic")
    sizes = {(one.label, one.group): one.accuracy.photos for one in clinic.groups}
    assert (sizes["sick", "north"], sizes["sick", "=south"]) == (36, 4)
    row = rows_of(tmp_path / "out")["sick/1.png"]
    assert (row["clinic"], row["age"], row["against_slices"][0]) == ("'=south", "37", "1")


@pytest.fixture
def splits(tmp_path):
    """Training and test photos, on all of which the model is right."""
    rng, root = np.random.default_rng(1), tmp_path / "data"
    for split, count in (("train", 20), ("test", 10)):
        photos = {
            "marked": planted.scenes(rng, count, 1)[0],
            "plain": planted.scenes(rng, count)[0],
        }
        planted.write_photos(root / split, photos)
    return root


@pytest.mark.slow
def test_training_photos_stay_out_of_the_accuracy_and_leaks_are_listed(settings, splits, tmp_path):
    with Image.open(splits / "train/plain/3.png") as photo:
        photo.save(splits / "test/plain/copy.jpg", quality=95)
    table = "file,patient\ntrain/plain/0.png,Ann\ntest/marked/4.png,Ann\ntrain/plain/1.png,Bo"
    (groups := tmp_path / "patients.csv").write_text(table)
    plan = plan_of(splits, tmp_path / "out", groups=groups, split_by="patient")
    audit = run_audit(settings, MODEL, plan)
    assert audit.accuracy.photos == 21
    assert {one.split: one.accuracy.photos for one in audit.splits} == {"train": 40, "test": 21}
    leaks = {leak.value: sorted(leak.photos) for leak in audit.data.leaks}
    assert leaks == {
        None: ["test/plain/copy.jpg", "train/plain/3.png"],
        "Ann": ["test/marked/4.png", "train/plain/0.png"],
    }
    rows = rows_of(tmp_path / "out")
    assert (
        rows["train/plain/3.png"]["duplicate_group"]
        == rows["test/plain/copy.jpg"]["duplicate_group"]
        != ""
    )


def test_a_wrong_label_has_the_most_doubt_and_two_labels_are_not_both_right(
    settings, splits, tmp_path
):
    photos = splits / "test"
    names = [f"{label}/{number}.png" for label in ("marked", "plain") for number in range(10)]
    labels = {name: name.split("/")[0] for name in names}
    labels |= {"plain/0.png": "marked", "plain/1.png": "plain;marked"}
    rows = (f"{name},{label}" for name, label in labels.items())
    (photos / "metadata.csv").write_text("\n".join(["file_name,label", *rows]))
    audit = run_audit(settings, MODEL, plan_of(photos, tmp_path / "out"))
    assert max(audit.photos, key=lambda photo: photo.label_doubt or 0).path == "plain/0.png"
    assert (audit.accuracy.count, audit.accuracy.photos) == (18, 19)
    assert any("left out of the accuracy" in warning for warning in audit.warnings)


@pytest.mark.slow
def test_a_model_that_is_wrong_for_no_reason_is_inconclusive(settings, tmp_path):
    rng = np.random.default_rng(2)
    planted.write_photos(tmp_path / "p", {"marked": planted.scenes(rng, 40)[0]})
    (tmp_path / "p" / "plain").mkdir()
    for number in range(20):
        shutil.move(tmp_path / "p" / "marked" / f"{number}.png", tmp_path / "p" / "plain")
    audit = run_audit(settings, MODEL, plan_of(tmp_path / "p", tmp_path / "out"))
    assert audit.status == "inconclusive" and "no better than guessing" in audit.verdict

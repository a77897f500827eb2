import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.oracles import normalised, plain_evidence, scipy_activations, unit_columns
from tokencx_bank_store import BankStore
from tokencx_core.datasets import read_dataset
from tokencx_core.errors import BankExists, InvalidOption
from tokencx_core.schemas.build import BuildOptions
from tokencx_worker.engine.solvers.nnls import MAX_RANK
from tokencx_worker.explainer import ModelExplainer
from tokencx_worker.features.build.build import BuildPlan, build_bank
from tokencx_worker.features.build.run import run
from tokencx_worker.models.loaded import load_model
from tokencx_worker.models.loading import load_network
from tokencx_worker.passes.progress import Progress, Skipped, ignore


@pytest.fixture
def photos(tmp_path):
    rng = np.random.default_rng(0)
    for name in ["n01440764", "217", "Golf_Ball"]:
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index in range(12):
            image = Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8))
            image.resize((120, 90)).save(tmp_path / "photos" / name / f"{index}.png")
    return tmp_path / "photos"


def test_exemplars_and_diagnostics_match_the_plain_method(settings, tiny, photos):
    bank = build_bank(
        settings, BuildPlan(photos, "tiny", "mine", rank=3, activate=True, recipe="published")
    )
    assert bank.class_ids == (0, 217, 574)
    assert BankStore(settings.home).active("tiny") == "mine"

    network, basis = load_network(settings.home, tiny), bank.basis(217)
    activations, error, energy = {}, 0, 0
    for path in (photos / "217").iterdir():
        image = normalised(Image.open(path).resize((80, 80), Image.Resampling.BICUBIC))
        evidence = plain_evidence(network, image, 217, tiny.block)[2].numpy()
        activations[f"217/{path.name}"] = codes = scipy_activations(evidence, basis)
        error += ((evidence - codes @ unit_columns(basis).T) ** 2).sum()
        energy += (evidence**2).sum()
    assert bank.diagnostics(217)["relative_error"] == pytest.approx((error / energy) ** 0.5, 1e-4)
    for concept in range(3):
        best = sorted(activations, key=lambda name: -activations[name][:, concept].max())[:10]
        assert [
            (e.rank, e.rel_path, e.patch_id, e.width) for e in bank.exemplars(217, concept)
        ] == [
            (place, name, activations[name][:, concept].argmax(), 120)
            for place, name in enumerate(best, start=1)
        ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["token_cx", "place"])
def test_a_bank_in_memory_explains_like_the_stored_one_and_saves_as_it(
    settings, tiny, photos, kind
):
    (photos / "217" / "bad.png").write_bytes(b"not a photo")
    model, dataset = load_model(settings, tiny), read_dataset(photos, tiny.classes)
    dataset.notes.append("A note of the reader.")
    before, options = set(settings.home.rglob("*")), BuildOptions(kind=kind, rank=3)
    built = run(model, dataset, options)
    assert set(settings.home.rglob("*")) == before
    assert built.warnings[-2] == "A note of the reader." and "bad.png" in built.warnings[-1]

    store = BankStore(settings.home)
    stored = run(model, dataset, options, store=store, name="stored").bank
    saved = built.bank.save(store, tiny, "saved")
    assert built.bank.sha256 == stored.sha256 == saved.sha256
    assert built.bank.exemplars(217, 1, 2) == stored.exemplars(217, 1, 2)
    crops = built.bank.crops, store.crops(stored, "bank"), store.crops(saved, "bank")
    (picture,) = {each.picture(217, 0, 1, "crop") for each in crops}
    assert picture.startswith(b"\xff\xd8")
    pixels = [photo.input for batch in model.batches(dataset.entries, ignore) for photo in batch]
    ours, theirs = (
        ModelExplainer(model, b).activations(pixels, [217] * 36) for b in (built.bank, stored)
    )
    assert ours.values.any() and ours.values.equal(theirs.values)


def test_a_photo_that_vanishes_before_its_crop_is_named_and_the_build_goes_on(
    settings, tiny, photos
):
    gone = photos / "217"

    def delete(event):
        if isinstance(event, Progress) and "borrowing" in event.label:
            shutil.rmtree(gone, ignore_errors=True)

    dataset = read_dataset(photos, tiny.classes)
    built = run(load_model(settings, tiny), dataset, BuildOptions(), delete)
    assert str(gone / built.bank.exemplars(217)[0].image_id) in built.warnings[1]
    assert built.bank.class_ids == (0, 217, 574)


def test_the_seed_decides_the_bank(settings, photos):
    first, same, other = (
        build_bank(settings, BuildPlan(photos, "tiny", name, per_class=5, seed=seed)).basis(0)
        for name, seed in [("a", 1), ("b", 1), ("c", 2)]
    )
    np.testing.assert_array_equal(first, same)
    assert not np.allclose(first, other, atol=1e-2)


def test_unreadable_photos_are_reported_and_others_take_their_place(settings, photos):
    for index in range(8):
        (photos / "217" / f"{index}.png").write_bytes(b"not a photo")
    (photos / "church").mkdir()
    (photos / "church" / "empty.jpg").touch()
    events = []
    bank = build_bank(settings, BuildPlan(photos, "tiny", "mine", per_class=4), events.append)
    skipped = {event.path for event in events if isinstance(event, Skipped)}
    assert {photos / "church", photos / "church" / "empty.jpg"} < skipped
    assert bank.class_ids == (0, 217, 574)
    assert bank.diagnostics(217)["photos"] == 4
    assert events[-1] == Progress("golf ball: borrowing", 13, 13)


KILLED_BUILD = """
import os, signal, sys
from pathlib import Path
from tokencx_core.settings import Settings
from tokencx_worker.features.build.build import BuildPlan, build_bank

def report(event):
    if getattr(event, "label", "") == "golf ball":
        os.kill(os.getpid(), signal.SIGKILL)

settings = Settings(home=sys.argv[1], device="cpu")
build_bank(settings, BuildPlan(Path(sys.argv[2]), "tiny", "mine"), report)
"""


@pytest.mark.slow
def test_a_killed_build_resumes_and_gives_the_same_bank(settings, photos):
    killed = subprocess.run([sys.executable, "-c", KILLED_BUILD, settings.home, photos])
    assert killed.returncode == -signal.SIGKILL
    assert BankStore(settings.home).names("tiny") == []
    events = []
    resumed = build_bank(settings, BuildPlan(photos, "tiny", "mine"), events.append)
    done = [event.done for event in events if isinstance(event, Progress)]
    assert done == [12, 24, 28, 32, 36, 36, 36, 36, 36]  # the last three are the borrowing
    whole = build_bank(settings, BuildPlan(photos, "tiny", "whole"))
    for class_id in whole.class_ids:
        np.testing.assert_allclose(resumed.basis(class_id), whole.basis(class_id), atol=1e-5)
    with pytest.raises(BankExists):
        build_bank(settings, BuildPlan(photos, "tiny", "mine"))


@pytest.mark.parametrize(
    ("name", "cause"), [("holiday", "no class 'holiday'"), ("crane", "517"), ("tench", "both name")]
)
def test_a_folder_that_names_no_single_class_stops_the_build_at_once(settings, photos, name, cause):
    (photos / "217").rename(photos / name)
    with pytest.raises(InvalidOption, match=cause):
        build_bank(settings, BuildPlan(photos, "tiny", "mine"))


def test_a_flat_folder_is_refused_with_the_layout_that_is_wanted(settings, photos):
    with pytest.raises(InvalidOption, match="folder of its own"):
        build_bank(settings, BuildPlan(photos / "217", "tiny", "mine"))


@pytest.mark.parametrize(
    ("option", "value", "limits"),
    [("rank", MAX_RANK + 1, f"1 to {MAX_RANK}"), ("seed", -1, "0 to 4294967295")],
)
def test_an_option_outside_its_limits_is_named_with_them(tmp_path, option, value, limits):
    BuildPlan(tmp_path, "tiny", "mine", rank=MAX_RANK, per_class=10**10, seed=2**32 - 1)
    with pytest.raises(InvalidOption, match=f"'{option}' is {value}; use {limits}"):
        BuildPlan(tmp_path, "tiny", "mine", **{option: value})

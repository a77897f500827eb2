import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from tests.worker.features.audit.conftest import MODEL, plan_of
from tokencx.cli import main
from tokencx_core.datasets import Dataset, Entry, list_photos
from tokencx_core.errors import InvalidOption
from tokencx_core.schemas.audit import Audit
from tokencx_worker.features.audit.drift import TwoSets, find_shifts, representative
from tokencx_worker.features.audit.properties import PROPERTIES
from tokencx_worker.features.audit.stored import run_audit
from tokencx_worker.validation import two_samples

HALF = 80
IS_SECOND = np.arange(2 * HALF) >= HALF
RELEASED = Path(__file__).parents[3] / "released" / "b7611d0" / "stored"


def drawn(seed):
    """Two sets from one distribution, as the arrays that the tests of drift read."""
    rng = np.random.default_rng(seed)
    return SimpleNamespace(
        logits=rng.normal(size=(2 * HALF, 2)),
        features=rng.normal(size=(2 * HALF, 8)).astype("f4"),
        appearance=rng.normal(size=(2 * HALF, 8)).astype("f4"),
        statistics=rng.normal(size=(2 * HALF, 8)).astype("f4"),
        properties=rng.normal(size=(2 * HALF, len(PROPERTIES))),
        groups=np.arange(2 * HALF),
        is_training=np.zeros(2 * HALF, bool),
        is_head_only=False,
        label=np.full(2 * HALF, -1),
    )


def shifts_of(photos):
    photos.predicted = photos.logits.argmax(axis=1)
    sets = TwoSets(
        photos, photos, IS_SECOND, photos.groups >= 0, photos.groups, photos.groups, seed=0
    )
    return {shift.trait.kind: shift for shift in reversed(find_shifts(sets, [], [])[0])}


def test_fishers_p_values_are_twice_scipys_smaller_tail():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 60, (30, 2))
    counts = rng.integers(0, sizes + 1)
    for p, own, size in zip(two_samples.fisher(counts, sizes), counts, sizes, strict=True):
        tails = [stats.fisher_exact([own, size - own], side).pvalue for side in ("less", "greater")]
        assert p == pytest.approx(min(2 * min(tails), 1))


def test_sets_from_one_distribution_show_no_drift():
    assert [shifts_of(drawn(seed)) for seed in range(8)] == [{}] * 8


def test_a_new_mix_of_predicted_classes_and_darker_photos_are_named():
    photos = drawn(0)
    photos.logits[IS_SECOND, 1] += 2
    photos.properties[IS_SECOND, 0] -= 2
    found = shifts_of(photos)
    assert (found.keys(), found["property"].trait.subject) == ({"class", "property"}, "darker")
    assert found["class"].after.count == (photos.logits[IS_SECOND].argmax(axis=1) == 1).sum()


def test_a_new_combination_of_familiar_things_is_found_though_no_prevalence_changes():
    photos = drawn(0)
    first, second = np.resize([[-3, 3], [3, -3]], (2 * HALF, 2)).T
    photos.features[:, :4] += first[:, None]
    photos.features[:, 4:] += np.where(IS_SECOND, first, second)[:, None]
    found = shifts_of(photos)
    assert found.keys() == {"unfamiliar", "overall"} and found["unfamiliar"].after.value > 0.9
    photos.is_training = ~IS_SECOND  # tuning alone moves the training photos' features
    assert shifts_of(photos) == {}


def test_a_frozen_camera_is_one_photo_to_the_other_tests_and_still_drift():
    photos = drawn(0)
    for values in (photos.logits, photos.features, photos.properties, photos.groups):
        values[-60:] = values[-1]
    assert {kind: one.after.count for kind, one in shifts_of(photos).items()} == {"duplicates": 59}


@pytest.mark.slow
def test_a_mark_on_every_unlabelled_photo_fails_the_gate_and_its_photos_are_shown(
    home, sets, tmp_path, capsys
):
    (flat := tmp_path / "flat").mkdir()
    for entry in list_photos(sets / "production" / "plain").entries:
        shutil.copy(entry.path, flat)
    words = "audit", sets / "validation" / "plain", "--against", flat, "--model", MODEL
    flags = "--fail-on", "drift", "--no-suggest-names", "--home", home, "--out", tmp_path / "out"
    assert main([*map(str, (*words, *flags))]) == 3
    drift = Audit.model_validate_json((tmp_path / "out" / "audit.json").read_bytes()).against.drift
    shift = drift.shifts[0]
    assert "predicted as “marked” rose from 0 % (0 of 20) to 83 % (10 of 12)" in shift.summary
    assert (shift.photos_from, {*shift.photos}) == ("against", {f"{n}.png" for n in range(10)})
    assert (tmp_path / "out" / shift.examples[0].picture).is_file()
    assert "Gate drift: FAILED. The second set differs" in capsys.readouterr().out


def test_a_limit_on_each_class_does_not_change_the_mix_that_is_compared():
    entries = [Entry(None, "", class_ids=(int(n >= 80),)) for n in range(100)]
    unlabelled = [Entry(None, "") for _ in range(100)]
    photos = [SimpleNamespace(entry=own, is_against=False) for own in entries[60:]]
    photos += [SimpleNamespace(entry=own, is_against=True) for own in unlabelled[:20]]
    is_counted = representative(photos, [*map(Dataset.in_memory, (entries, unlabelled))], 0)
    assert [part.sum() for part in np.split(is_counted, 3)] == [20, 5, 20]


def test_an_audit_that_an_earlier_release_stored_is_refused_as_the_second_set(
    settings, sets, tmp_path
):
    (stored,) = RELEASED.glob("home/jobs/*/out/audit.json")
    for against in (stored, stored.parent):
        with pytest.raises(
            InvalidOption, match="is a stored audit, which holds neither its photos"
        ):
            run_audit(settings, MODEL, plan_of(sets / "validation", tmp_path, against=against))

"""Slices on simulated features, where it is known which photos form two kinds."""

import numpy as np
import pytest
from scipy.stats import fisher_exact
from scipy.stats.contingency import association
from sklearn.metrics import roc_auc_score

from tokencx_core.datasets import Entry
from tokencx_worker.features.audit.metadata import best_match, groupings
from tokencx_worker.features.audit.partitions import Partition, auc, clusterings
from tokencx_worker.features.audit.predictions import Predictions
from tokencx_worker.features.audit.slices import FoundSlice, find_slices
from tokencx_worker.features.audit.survey import Surveyed

PHOTOS = 300
ROWS = np.arange(PHOTOS)


def slices_of(label, signal, predicted, *, is_low_level=True, is_training=False, margin=None):
    """`signal` is added to a quarter of forty noisy channels."""
    rng = np.random.default_rng(1)
    values = rng.standard_normal((PHOTOS, 40)).astype(np.float32)
    values[:, :10] += signal[:, None]
    margin = np.where(predicted == label, 1.0, -1.0) if margin is None else margin
    flags = np.full(PHOTOS, is_training), np.zeros(PHOTOS, bool)
    held = Predictions(label, predicted, 1 - label, margin, margin * 0, *flags, ROWS % 5)
    found = clusterings(values, ROWS, label, is_low_level=is_low_level)
    return find_slices(found, held, ROWS, values[:, 10:], None)


def biased(share, classes=2, seed=0):
    """Return the labels, and each photo's kind, which follows its class in `share` of them."""
    label = ROWS % classes
    return label, (label % 2) ^ (np.random.default_rng(seed).random(PHOTOS) >= share)


@pytest.mark.parametrize("share", [0.95, 0.8, 0.5, 0.1])
@pytest.mark.parametrize("classes", [2, 6])
def test_a_model_that_follows_the_kind_is_caught_however_the_kinds_go_with_the_labels(
    share, classes
):
    label, kind = biased(share, classes)
    predicted = label - label % 2 + kind
    (found,) = slices_of(label, 2.5 * kind, predicted)
    assert found.strength == "strong"
    assert set(found.against) == set(np.flatnonzero(kind != label % 2))


def test_a_model_that_is_right_against_the_kinds_is_cleared_unless_it_may_have_memorized_them():
    label, kind = biased(0.9)
    assert [one.strength for one in slices_of(label, 2.5 * kind, label)] == ["weak"]
    (found,) = slices_of(label, 2.5 * kind, label, is_training=True)
    assert (found.strength, found.reason) == ("possible", "memorized")


def test_kinds_that_no_photo_goes_against_cannot_be_cleared():
    label, kind = biased(1)
    (found,) = slices_of(label, 2.5 * kind, label)
    assert (found.strength, found.reason, len(found.against)) == ("possible", "untested", 0)


@pytest.mark.parametrize("seed", range(5))
def test_the_hard_photos_of_two_overlapping_classes_are_no_strong_slice(seed):
    label = ROWS % 2
    look = 2.4 * (label - 0.5) + np.random.default_rng(seed + 2).standard_normal(PHOTOS)
    found = slices_of(label, look, (look > 0).astype(int))
    assert "strong" not in [one.strength for one in found]


def test_features_that_split_along_the_models_decision_are_no_strong_slice():
    label, decision = biased(0.75)
    margin = np.where(decision == label, 1.0, -0.5)
    found = slices_of(label, 1.25 * decision, decision, is_low_level=False, margin=margin)
    assert 3.5 < found[0].partition.separation < 4.5
    assert {one.strength for one in found} == {"possible"}


def test_a_few_errors_against_kinds_that_follow_the_labels_are_no_all_clear():
    label, is_against = ROWS % 2, ROWS < 12
    is_wrong = (ROWS < 3) | (ROWS >= 294)
    (found,) = slices_of(label, 2.5 * (label ^ is_against), label ^ is_wrong)
    assert (found.strength, found.reason) == ("possible", "few_errors")


def test_swapped_labels_are_no_strong_slice():
    label, truth = biased(0.93)
    sureness = np.random.default_rng(5).uniform(2, 4, PHOTOS)
    margin = np.where(truth == label, sureness, -sureness)
    (found,) = slices_of(label, 2.5 * truth, truth.astype(int), is_low_level=False, margin=margin)
    assert (found.strength, found.reason) == ("possible", "maybe_labels")


def test_the_p_value_of_one_class_is_fishers():
    label, is_first = np.zeros(PHOTOS, int), ROWS >= 20
    predicted = ((ROWS < 4) | (ROWS > 296)).astype(int)
    held = Predictions(label, predicted, *[None] * 6)
    found = FoundSlice(Partition("column", is_first - 0.5), held, ROWS, np.array([True]))
    expected = fisher_exact([[4, 16], [3, 277]], alternative="greater").pvalue
    assert found.p_value() == pytest.approx(expected)


def test_the_auc_is_scikit_learns_also_with_ties():
    rng = np.random.default_rng(0)
    scores, is_positive = rng.integers(5, size=50).astype(float), rng.random(50) < 0.3
    assert auc(scores, is_positive) == pytest.approx(roc_auc_score(is_positive, scores))


def test_ages_are_cut_into_quartiles_and_identifiers_are_no_groups():
    rows = [{"age": str(at % 100), "id": f"p{at // 2}", "site": "ab"[at % 2]} for at in ROWS]
    photos = [Surveyed(Entry(None, "", metadata=row), 0, 0, (1, 1), "", 0) for row in rows]
    columns = groupings(photos, ["age", "id", "site"])
    assert [*columns] == ["age", "site"]
    assert {*columns["age"]} == {"0 to 24", "25 to 49", "50 to 74", "75 to 99"}
    has_it = (ROWS % 2 == 1) ^ (ROWS % 15 == 0)
    match = best_match(columns, ROWS, has_it)
    assert (match.column, match.value) == ("site", "b")
    assert match.association == pytest.approx(association([[140, 10], [10, 140]]), abs=0.005)
    assert best_match(columns, ROWS, ROWS % 7 == 0) is None

from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tokencx_worker.features.evaluate import formulas
from tokencx_worker.features.evaluate.summary import rank_transfer
from tokencx_worker.features.statistics import average, difference, gini, spearman

MAP = torch.tensor([[1.0, -5.0], [3.0, 1.0]])
LEFT = torch.tensor([[True, False], [True, False]])


def test_pointing_takes_the_highest_value_and_energy_the_sizes():
    assert (formulas.pointing(MAP, LEFT), formulas.pointing(MAP, ~LEFT)) == (1, 0)
    assert formulas.energy(MAP, LEFT) == pytest.approx(0.4)


def test_the_tight_box_spans_separate_pieces():
    inside, box = torch.zeros(2, 6, 6, dtype=torch.bool)
    inside[1, 4] = inside[3, 2] = box[1:4, 2:5] = True
    assert torch.equal(formulas.tight_box(inside), box)


@given(st.lists(st.integers(-9, 9), min_size=2, max_size=30).filter(any))
def test_gini_is_half_the_relative_mean_difference(values):
    sizes = np.abs(values)
    expected = np.abs(sizes[:, None] - sizes).mean() / (2 * sizes.mean())
    assert gini(torch.tensor(values).abs().flatten()) == pytest.approx(expected)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=2, max_size=30))
@pytest.mark.filterwarnings("ignore:An input array is constant")
def test_spearman_with_ties_is_scipys(pairs):
    first, second = zip(*pairs, strict=True)
    expected = stats.spearmanr(first, second).statistic
    assert spearman(first, second) == pytest.approx(expected, nan_ok=True, abs=1e-9)


def by_photo(values):
    return {f"{at:03}.jpg": value for at, value in enumerate(values)}


@pytest.mark.parametrize("median", [False, True])
def test_intervals_are_scipys_paired_percentile_bootstrap(median):
    rng, middle = np.random.default_rng(3), np.median if median else np.mean
    first = rng.normal(size=200)
    second = first + rng.normal(0.1, 0.3, size=200)
    for ours, samples, statistic in (
        (average(by_photo(first), median=median), [first], middle),
        (
            difference(by_photo([*first, 99]), by_photo(second), median=median),
            [first, second],
            lambda a, b, axis=-1: middle(a, axis=axis) - middle(b, axis=axis),
        ),
    ):
        low, high = stats.bootstrap(
            samples, statistic, paired=True, method="percentile", rng=rng
        ).confidence_interval
        assert (ours.photos, ours.value) == (200, pytest.approx(statistic(*samples)))
        assert ours.interval == pytest.approx((low, high), abs=0.1 * (high - low))


def test_a_handful_of_photos_gets_no_interval():
    assert average(by_photo(range(9)), median=False).interval is None


@pytest.mark.slow
def test_transfer_ranks_the_methods_on_shared_photos_without_the_baselines():
    def run(*means):
        scores = {f"m{at}": by_photo([mean] * 12) for at, mean in enumerate(means)}
        scores |= {"random": by_photo([0] * 12), "rise": by_photo([9] * 2)}
        return defaultdict(dict, box_energy=scores)

    runs = [("a", run(1, 2, 3, 4)), ("b", run(2, 1, 3, 4)), ("c", run(4, 3, 2, 1))]
    (found,) = rank_transfer(runs).values()
    assert [pair["value"] for pair in found["pairs"]] == pytest.approx([0.8, -1, -0.8])
    assert found["mean"] == pytest.approx(-1 / 3)
    assert found["pairs"][0]["methods"] == ["m0", "m1", "m2", "m3"]

import pytest

from tokencx_worker.features.statistics import holm, welch


def test_holm_matches_a_sum_done_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.005, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.025, 0.9])
    assert holm([0.6, 0.7]) == [1, 1]


def test_welch_with_one_degree_of_freedom_follows_cauchy():
    # t = 1, and only the first side varies: P(|t| > 1) is one half.
    assert welch([0, 2], [0, 0, 0]) == pytest.approx(0.5)


@pytest.mark.parametrize(("first", "second"), [([0.1] * 3, [0.1] * 7), ([1], [0, 0.1, 0.2])])
def test_welch_finds_nothing_where_there_is_nothing_to_test(first, second):
    assert welch(first, second) == 1

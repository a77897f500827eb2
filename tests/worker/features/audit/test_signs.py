import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokencx_core.schemas.audit import Signs
from tokencx_worker.features.audit.signs import at_edge, one_place, strength, suspicion
from tokencx_worker.validation.rates import in_words, percent, rate, sure_gap

FOREIGN = ("off_object", "at_edge", "one_place", "copies", "name", "without_object")
RELIANCE = ("errors", "share", "lift", "flips", "loss")


def of(count, photos):
    return rate([True] * count + [False] * (photos - count))


def test_intervals_are_those_of_newcombes_papers():
    """Statistics in Medicine 17 (1998), pages 857 and 873."""
    assert of(81, 263).interval == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert sure_gap(of(56, 70), of(48, 80)) == pytest.approx(0.0524, abs=1e-4)
    assert (sure_gap(of(2, 3), of(1, 3)), sure_gap(of(1, 1), rate([]))) == (0, None)


def test_a_corner_keeps_its_place_at_the_edge_and_a_wandering_patch_does_not():
    corner, middle = np.zeros((2, 5, 7, 9), bool)
    corner[:, -1, -2:], middle[:, 3, 4] = True, True
    wandering = np.eye(63, dtype=bool).reshape(63, 7, 9)
    assert [one_place(masks) for masks in (corner, middle, wandering)] == [1, 1, 0]
    assert 1 == at_edge(corner) > at_edge(wandering) > at_edge(middle) == 0


@given(st.fixed_dictionaries(dict.fromkeys(FOREIGN + RELIANCE, st.floats(0, 1))))
def test_a_suspect_must_be_both_foreign_and_leaned_on(values):
    found = suspicion(Signs(**values))
    assert 0 <= found <= 1
    for name in values:
        assert suspicion(Signs(**values | {name: 1})) >= found - 1e-9
    assert suspicion(Signs(**values | dict.fromkeys(FOREIGN, 0))) == 0
    untried = dict.fromkeys(("errors", "lift", "flips", "loss", "without_object"))
    assert strength(Signs(**values | untried)) != "strong"


def test_halves_are_rounded_up_as_the_page_rounds_them():
    assert in_words(of(2, 16)).startswith("13 % (2 of 16") and percent(0.005) == "1 %"

"""The refitted head and the verdict, on features that are drawn from a known model."""

import numpy as np
import pytest
from torch import nn

from tokencx_worker.features.repair.examples import (
    HELD_OUT,
    Examples,
    best_of,
    margins_of_selection,
)
from tokencx_worker.features.repair.heads import HeadLayer, refitted_heads
from tokencx_worker.features.repair.shortcuts import Shortcut
from tokencx_worker.features.repair.verdict import Judgement, change_interval
from tokencx_worker.validation.linear_heads import Head

WIDTH = 100


def examples_of(classes, groups, folds, **fields):
    """The last class goes with group 1, and the others with group 0."""
    own = {
        "labels": [(at,) for at in classes],
        "is_against": groups != (classes == classes.max()),
        "versions": np.zeros_like(classes),
        "donor_folds": folds,
        "class_count": classes.max() + 1,
    }
    return Examples(classes=classes, groups=groups, folds=folds, **own | fields)


def refitted(seed, count=2, **fields):
    """Features with a strong trace of the group. 10 of each class's 150 photos go against it."""
    rng = np.random.default_rng(seed)
    classes = np.tile(np.arange(count), 150 + 2000)
    number = np.arange(len(classes)) // count
    is_against = np.where(number < 150, number < 10, number % 2 == 1)
    groups = ((classes == count - 1) ^ is_against).astype(np.intp)
    features = rng.normal(size=(len(classes), WIDTH)).astype(np.float32)
    features[np.arange(len(classes)), classes] += 2
    features[:, -4:] += 1.5 * groups[:, None]
    examples = examples_of(classes, groups, np.where(number < 150, number % 5, HELD_OUT), **fields)
    old = Head(
        *(
            0.01 * rng.normal(size=size).astype("f4")
            for size in [(examples.class_count, WIDTH), examples.class_count]
        )
    )
    layer = HeadLayer("head", nn.Linear(WIDTH, examples.class_count), old)
    return examples, [*refitted_heads(examples, features, layer, lambda _: None)], old


def gap_on_new_photos(examples, candidate):
    is_right, is_against = candidate.fit()[1] > 0, examples.is_against[~examples.is_training]
    return is_right[~is_against].mean() - is_right[is_against].mean()


@pytest.mark.parametrize("fields", [{}, {"count": 3}, {"is_multi_label": True}], ids=str)
def test_removing_the_offsets_closes_the_gap_that_balanced_weights_leave(fields):
    runs = [refitted(seed, **fields) for seed in range(3)]
    plain, even = (np.mean([gap_on_new_photos(e, c[at]) for e, c, _ in runs]) for at in (0, 1))
    assert plain > 0.1
    assert abs(even) < plain / 2


def test_the_cross_validated_accuracy_is_that_of_new_photos():
    errors = []
    for examples, candidates, _ in map(refitted, range(6)):
        told = margins_of_selection(examples, candidates)[
            examples.is_training & examples.is_against
        ]
        true = best_of(examples, candidates, examples.is_training).fit()[1]
        errors.append(
            (told > 0).mean() - (true[examples.is_against[~examples.is_training]] > 0).mean()
        )
    assert abs(np.mean(errors)) < 0.08


def test_classes_with_no_photo_keep_their_rows_of_the_head():
    _, candidates, old = refitted(0, class_count=5)
    new = candidates[1].fit()[0]
    assert np.array_equal(new["head.weight"][2:], old.weight[2:])
    assert np.array_equal(new["head.bias"][2:], old.bias[2:])
    assert not np.allclose(new["head.weight"][:2], old.weight[:2])


def test_no_fit_sees_a_pixel_of_the_fold_that_it_is_scored_on():
    classes, folds, donors = np.array([[0, 1, 0, 1, 0], [0, 1, HELD_OUT, 1, 0], [0, 1, -1, 0, 1]])
    examples = examples_of(classes, classes, folds, donor_folds=donors)
    assert examples.without([0]).tolist() == [False, True, False, False, False]


@pytest.mark.parametrize(
    ("against", "elsewhere", "verdict", "is_worse"),
    [  # the photos, and how many are right before and after
        ((100, 20, 88), (400, 390, 364), "fixed", False),
        ((100, 20, 55), (400, 390, 364), "reduced", False),
        ((14, 3, 11), (266, 266, 190), "reduced", False),  # too few photos to call it fixed
        ((100, 20, 22), (400, 390, 390), "not_fixed", False),
        ((100, 20, 10), (400, 390, 390), "not_fixed", True),
        ((100, 45, 52), (400, 390, 220), "not_fixed", True),
        ((10, 4, 6), (400, 390, 380), "cannot_tell", False),
        ((3, 0, 3), (400, 390, 390), "cannot_tell", False),
        ((0, 0, 0), (400, 390, 300), "not_fixed", True),
    ],
)
def test_the_verdict(against, elsewhere, verdict, is_worse):
    before, after = (
        np.concatenate([np.arange(own[0]) < own[at] for own in (against, elsewhere)])
        for at in (1, 2)
    )
    classes = np.arange(len(before)) % 2
    groups = classes ^ (np.arange(len(before)) < against[0])
    shortcut = Shortcut("column", "it", ["a", "b"], groups, ~np.eye(3, 2, dtype=bool))
    examples = examples_of(classes, groups, np.zeros_like(classes))
    found = Judgement(examples, shortcut, ["x", "y"], np.ones_like(before), before, after)
    assert (found.verdict, found.is_worse) == (verdict, is_worse)


def test_the_interval_of_a_change_holds_the_true_change_19_times_in_20():
    draws = np.random.default_rng(0).random((2000, 25))
    before, after = draws < 0.3, (draws > 0.1) & (draws < 0.7)
    held = [low <= 0.3 <= high for low, high in map(change_interval, before, after)]
    assert 0.93 < np.mean(held) < 0.98

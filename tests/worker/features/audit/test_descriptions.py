"""The words for a slice, on photos whose difference is known."""

import numpy as np
import pytest
from scipy import ndimage

from tokencx_worker.features.audit.descriptions import differences
from tokencx_worker.features.audit.properties import FILE_PROPERTIES, measure_pixels

IS_FIRST = np.arange(12) < 6
GREY = (128, 128, 128)


def words(first, second, blur=0):
    """Return the words for six noisy photos of one colour, beside six of another."""
    noise = np.random.default_rng(0).normal(0, 12, (12, 224, 224, 1))
    noise[IS_FIRST] = ndimage.gaussian_filter(noise[IS_FIRST], (0, blur, blur, 0))
    photos = noise + np.where(IS_FIRST[:, None], first, second)[:, None, None]
    measured = measure_pixels([*photos.clip(0, 255).astype(np.uint8)])[0].numpy()
    unknown = np.full((12, len(FILE_PROPERTIES)), np.nan)
    return differences(np.hstack([measured, unknown]), IS_FIRST)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ((40, 160, 200), GREY, {"bluer", "more colourful"}),  # water, which has no red
        ((80, 165, 70), GREY, {"greener", "more colourful"}),
        (GREY, (140, 138, 50), {"less yellow", "less colourful"}),
        ((60, 60, 60), GREY, {"darker"}),
        ((131, 129, 129), GREY, set()),  # measurable, but nobody would see it
    ],
)
def test_only_a_difference_that_can_be_seen_is_named_and_only_one_colour(first, second, expected):
    assert set(words(first, second)) == expected


def test_blurred_photos_are_called_so():
    assert set(words(GREY, GREY, blur=2)) == {"blurrier", "smoother"}

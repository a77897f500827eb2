"""Regions that are cut from an outline."""

import numpy as np
import pytest
from hypothesis import given
from scipy import ndimage

from tests.core.test_regions import seeds, sides, speckles
from tests.labeling.support import answer_with, blob, fill, outlined
from tokencx_core.errors import InvalidOption
from tokencx_core.regions import find_regions, outlines
from tokencx_core.schemas.options import RegionOptions

WIDTH, HEIGHT = 300, 170


def boxes(*corners):
    pixels = np.zeros((HEIGHT, WIDTH), bool)
    for x0, y0, x1, y1 in corners:
        pixels[y0:y1, x0:x1] = True
    return pixels


def regions(answer, **options):
    return find_regions(answer, RegionOptions(**options))


@pytest.mark.slow
@given(sides, sides, seeds)
def test_masks_combine_as_their_pixels_do(width, height, seed):
    (a, first), (b, second) = speckles(width, height, seed), speckles(width, height, seed + 1)
    for ours, pixels in [
        (first & second, a & b),
        (first | second, a | b),
        (first - second, a & ~b),
    ]:
        np.testing.assert_array_equal(ours.to_array(), pixels)
        labels, count = ndimage.label(pixels)
        pieces = ours.pieces()
        assert [p.area for p in pieces] == sorted(np.bincount(labels.ravel())[1:], reverse=True)
        assert len({tuple(np.unique(labels[p.to_array()])) for p in pieces}) == count


@given(seeds)
def test_all_borders_together_spell_the_mask_with_its_holes(seed):
    pixels, mask = speckles(12, 9, seed)
    rings = outlines.rings(mask.rows, mask.starts, mask.ends, np.arange(len(mask.rows)))
    np.testing.assert_array_equal(sum(fill([ring], 12, 9) for ring in rings) % 2, pixels)


def test_separate_objects_are_separate_regions_with_tight_boxes_and_their_own_peaks():
    small, large = (250, 120, 290, 160), (20, 30, 140, 110)
    found = regions(outlined(answer_with(), boxes(small, large)))
    assert [(region.label, region.mask.box) for region in found] == [
        ("tench", large),
        ("tench", small),
    ]
    assert all(region.mask.to_array()[int(region.peak[1]), int(region.peak[0])] for region in found)


def test_an_outline_is_stretched_over_a_larger_photo():
    (region,) = regions(outlined(answer_with((3000, 1700)), boxes((20, 30, 140, 110))))
    assert region.mask.box == (200, 300, 1400, 1100)


@pytest.mark.parametrize("kind", ["object", "concepts"])
def test_none_ignores_the_outline(kind):
    answer = outlined(answer_with(), boxes((20, 30, 140, 110)))
    ours, plain = regions(answer, regions=kind, refine="none"), regions(answer_with(), regions=kind)
    for first, second in zip(ours, plain, strict=True):
        np.testing.assert_array_equal(first.mask.to_array(), second.mask.to_array())


def test_asking_for_an_outline_that_the_answer_lacks_is_an_error():
    for answer in (answer_with(), outlined(answer_with(), boxes((0, 0, 9, 9)))):
        with pytest.raises(InvalidOption, match="explain the photo with refine='sam'"):
            regions(answer, refine="sam")


@given(seeds)
def test_parts_tile_the_object_and_each_holds_its_own_peak(seed):
    random = np.random.default_rng(seed)
    answer, whole = answer_with(), boxes((15, 10, 285, 160)) & ~boxes((0, 0, 40, 25))
    places = random.permutation([(0.25, 0.3), (0.75, 0.3), (0.25, 0.7), (0.75, 0.7), (0.5, 0.5)])
    concepts = answer.explanations[0].concepts
    concepts[:] = [
        concepts[1].model_copy(
            update={"id": k, "score": random.uniform(1, 3), "heatmap": blob(x, y, 0.07).round(2)}
        )
        for k, (x, y) in enumerate(places)
    ]
    parts = [
        r.mask.to_array() for r in regions(outlined(answer, whole), regions="concepts", min_area=0)
    ]
    np.testing.assert_array_equal(np.sum(parts, axis=0), whole)
    for part, (x, y) in zip(parts, places, strict=True):
        assert part[int(y * HEIGHT), int(x * WIDTH)]


def test_a_concept_off_the_object_stays_where_it_is():
    whole = boxes((20, 30, 140, 110))
    corner, body = regions(outlined(answer_with(), whole), regions="concepts")
    unrefined = regions(answer_with(), regions="concepts")[0]
    np.testing.assert_array_equal(corner.mask.to_array(), unrefined.mask.to_array())
    np.testing.assert_array_equal(body.mask.to_array(), whole)


def test_a_concept_on_and_off_the_object_keeps_both_places():
    answer, whole = answer_with(), boxes((20, 30, 140, 110))
    both = answer.explanations[0].concepts[0]
    both.heatmap[:] = np.maximum(both.heatmap, blob(0.15, 0.3, 0.06)).tolist()
    (part,) = regions(outlined(answer, whole), regions="concepts", max_concepts=1)
    pixels = part.mask.to_array()
    assert (pixels[50, 45], pixels[160, 285], pixels[90, 120], pixels[20, 45]) == (1, 1, 0, 0)

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from tests.labeling.support import answer_with, blob, fill
from tokencx_core.errors import TooLarge
from tokencx_core.exports.pictures import on_photo
from tokencx_core.regions import find_regions, outlines, threshold_map
from tokencx_core.schemas.options import RegionOptions

sides, seeds = st.integers(1, 90), st.integers(0, 9999)


def speckles(width, height, seed):
    pixels = np.random.default_rng(seed).random((height, width)) < 0.55
    return pixels, threshold_map(pixels, width, height, 0.5)


@settings(max_examples=150)
@given(sides, sides, st.integers(1, 40), st.integers(1, 40), seeds, st.floats(0.05, 0.95))
def test_a_mask_is_the_thresholded_upsampling_of_torch(width, height, rows, columns, seed, level):
    grid = np.random.default_rng(seed).random((rows, columns))
    full = torch.nn.functional.interpolate(
        torch.tensor(grid)[None, None], (height, width), mode="bilinear", align_corners=False
    )
    mask = threshold_map(grid, width, height, level)
    np.testing.assert_array_equal(mask.to_array(), full[0, 0] >= level)


@settings(max_examples=100)
@given(sides, sides, st.integers(1, 20), st.integers(1, 20), seeds)
def test_a_view_with_fractional_edges_is_sampled_as_scipy_does(width, height, rows, columns, seed):
    random = np.random.default_rng(seed)
    grid = random.random((rows, columns))
    (x0, x1), (y0, y1) = np.sort(random.random((2, 2))) * [[width], [height]]
    y, x = np.indices((height, width)) + 0.5
    at = [(y - y0) * rows / (y1 - y0) - 0.5, (x - x0) * columns / (x1 - x0) - 0.5]
    inside = (x >= x0) & (x < x1) & (y >= y0) & (y < y1)
    expected = inside * ndimage.map_coordinates(grid, at, order=1, mode="nearest")
    answer = answer_with((width, height)).model_copy(update={"view": (x0, y0, x1, y1)})
    np.testing.assert_allclose(on_photo(grid, answer, (width, height)), expected, atol=1e-5)
    mask = threshold_map(grid, width, height, 0.5, answer.view)
    np.testing.assert_array_equal(mask.without_pieces_under(0).to_array(), expected >= 0.5)


@given(sides, sides, seeds, st.integers(1, 30))
def test_small_pieces_are_those_that_scipy_finds(width, height, seed, least):
    pixels, mask = speckles(width, height, seed)
    piece, _ = ndimage.label(pixels)
    expected = pixels & (np.bincount(piece.ravel())[piece] >= least)
    np.testing.assert_array_equal(mask.without_pieces_under(least).to_array(), expected)


@given(sides, sides, seeds)
def test_column_runs_spell_the_same_pixels(width, height, seed):
    pixels, mask = speckles(width, height, seed)
    counts = mask.column_counts()
    assert counts[1:].all()
    np.testing.assert_array_equal(np.repeat(np.arange(len(counts)) % 2, counts), pixels.T.ravel())


@given(st.integers(1, 25), st.integers(1, 25), seeds)
def test_each_outline_encloses_its_piece_and_the_holes_in_it(width, height, seed):
    pixels, mask = speckles(width, height, seed)
    piece, count = ndimage.label(pixels)
    rings = outlines.outer_rings(mask.rows, mask.starts, mask.ends)
    assert len(rings) == count
    for number, ring in enumerate(rings, start=1):
        expected = ndimage.binary_fill_holes(piece == number, np.ones((3, 3)))
        np.testing.assert_array_equal(fill([ring], width, height), expected)
    assert all(len(np.unique(polygon, axis=0)) >= 3 for polygon in mask.polygons())


def test_a_polygon_has_few_corners_and_follows_its_mask():
    mask = threshold_map(blob(0.4, 0.5, 0.2), 900, 600, 0.3)
    (polygon,) = mask.polygons()
    assert len(polygon) < 50
    assert (fill([polygon], 900, 600) ^ mask.to_array()).sum() < 0.02 * mask.area


def test_runs_match_a_case_worked_by_hand():
    pixels = np.zeros((4, 5))
    pixels[1, 1:4] = pixels[2, 1] = 1
    mask = threshold_map(pixels, 5, 4, 0.5)
    assert (mask.box, mask.area) == ((1, 1, 4, 3), 4)
    assert mask.cropped().counts().tolist() == [0, 4, 2]
    assert mask.column_counts().tolist() == [5, 2, 2, 1, 3, 1, 6]


def labels(answer, **options):
    return [region.label for region in find_regions(answer, RegionOptions(**options))]


def test_a_concept_is_labelled_by_its_name_where_it_has_one():
    assert labels(answer_with()) == ["tench"]
    assert labels(answer_with(), regions="concepts") == ["fins", "tench concept 0"]


def test_a_concept_that_shows_in_a_single_patch_keeps_its_region():
    answer = answer_with()
    answer.explanations[0].concepts[0].heatmap[:] = np.outer(np.eye(14)[5], np.eye(14)[8]).tolist()
    assert "fins" in labels(answer, regions="concepts")
    assert "fins" not in labels(answer, regions="concepts", min_area=0.005)


def test_a_single_patch_of_a_fine_grid_keeps_its_region_too():
    answer = answer_with((900, 900))
    answer.explanations[0].concepts[0].heatmap[:] = np.outer(np.eye(37)[5], np.eye(37)[8]).tolist()
    assert "fins" in labels(answer, regions="concepts")


def test_a_label_that_two_classes_share_gets_its_synset():
    assert labels(answer_with(class_id=134)) == ["n02012849 crane"]


def test_a_method_without_concepts_gives_the_object():
    assert labels(answer_with(concepts=False), regions="concepts") == ["tench"]


def test_an_empty_map_or_too_small_a_piece_gives_no_region():
    assert labels(answer_with(saliency=np.zeros((14, 14)))) == []
    assert labels(answer_with(), min_area=0.9) == []


def test_a_side_beyond_the_limit_is_refused():
    with pytest.raises(TooLarge, match="65,535"):
        threshold_map(np.ones((14, 14)), 1, 70_000, 0.5)

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import bootstrap

from tests.worker.features.tokens import planted
from tokencx_core.catalog import BUILT_IN
from tokencx_core.errors import InvalidOption
from tokencx_worker.features.statistics import cliffs_delta
from tokencx_worker.features.tokens.context import draws_from
from tokencx_worker.features.tokens.inputs.file import TEST, digest_of, read_tokens
from tokencx_worker.features.tokens.pictures import Pictures, masked
from tokencx_worker.features.tokens.questions import masking
from tokencx_worker.features.tokens.questions.bias import compare, measure_bias
from tokencx_worker.features.tokens.questions.importance import (
    Scoring,
    commonest,
    importance,
    token_sets,
)
from tokencx_worker.features.tokens.questions.search import Search, search_codebook

# An extractor can know an image by the absence of all other tokens, so a concept's weakest token
# turns on rounding. Its three strongest do not.
SCORING = Scoring(top=2, keep=planted.PLANTED - 1, samples=10)
PAIR = planted.CONCEPTS[:2]


def test_importance_is_the_largest_channel_of_plain_autograd_under_noise(run):
    grid = run.file.tokens[0]
    point, draws = run.codebook[grid], draws_from(0, digest_of(grid))
    sigma, total = 0.2 * (point.max() - point.min()), 0
    for _ in range(12):
        noisy = (point + sigma * torch.randn(point.shape, generator=draws)).requires_grad_()
        run.network(noisy.permute(2, 0, 1)[None])[0, 1].backward()
        total += noisy.grad / 12
    found, expected = importance(run, grid, 1, Scoring(samples=12)), total.amax(dim=2)
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.slow
def test_planted_tokens_are_recovered_where_the_frequency_baseline_finds_background(run):
    for found in token_sets(run, range(3), SCORING):
        assert len(set(found.tokens.tolist()) & set(planted.own(found.concept))) == 3
        assert (found.frequent < planted.BACKGROUND).all()


def test_the_lower_index_wins_a_tie_and_a_token_never_chosen_is_left_out():
    assert commonest(torch.tensor([0, 2, 5, 2, 0]), keep=4).tolist() == [2, 1, 3]


@pytest.mark.slow
def test_the_search_finds_planted_tokens_and_leaves_the_rest_of_the_grid(run):
    search = Search(region=(1, 2, 4, 3), steps=150)
    found = search_codebook(run, Pictures(run.context, run.file), "church", search, 2)
    for edit in found["edits"]:
        assert (
            edit["start"]["tokens"] == run.file.tokens[edit["image"], 1:5, 2:5].flatten().tolist()
        )
        assert edit["original"] != "church"
        assert set(edit["gumbel"]["tokens"]) & set(planted.own(1))
    assert found["changes"][0]["gumbel"]["value"] > 0.3


def test_masking_hurts_a_judge_that_knows_the_planted_cells(run, tmp_path, monkeypatch):
    """The pictures are white where a token is planted, and the judge counts white pixels."""

    class Counter:
        def __init__(self, context, name, *rest):
            self.fingerprint, self.spec, self.classes = name, BUILT_IN["resnet18"], [0, 0, 0]
            self.label = str

        def logits(self, pictures):
            white = [(np.asarray(picture) == 255).mean() * planted.SIDE**2 for picture in pictures]
            return torch.tensor([[count, 2.0] for count in white])

    tests = run.file.images(TEST).tolist()
    for image in tests:
        cells = np.isin(run.file.tokens[image], planted.own(int(run.file.labels[image])))
        Image.fromarray(np.kron(128 + 127 * cells, np.ones((32, 32))).astype(np.uint8)).save(
            tmp_path / f"{image}.png"
        )
    file = replace(run.file, photos=tuple(f"{at}.png" for at in range(450)), folder=tmp_path)
    monkeypatch.setattr(masking, "Judge", Counter)
    found = masking.check(
        run, Pictures(run.context, file), "count", SCORING, sizes=[5], per_concept=8
    )
    top, whole = (level["methods"] for level in found["levels"])
    assert found["images"] == 24
    assert {row["area"] for row in top.values()} == {5}
    (area,) = {whole[name]["area"] for name in ("chosen", "random", "frequency", "centre")}
    assert whole["chosen"]["logit"]["drop"]["value"] == pytest.approx(area)
    assert whole["frequency_set"]["logit"]["drop"]["value"] == 0
    for rival in ("random", "frequency", "centre", "untrained"):
        assert top[rival]["probability"]["lead"]["interval"][0] > 0


def test_a_mask_blacks_out_its_cells_alone():
    cells = torch.tensor([[False, True, False], [False, False, False]])
    expected = np.full((8, 12, 3), 200)
    expected[:4, 4:8] = 0
    assert np.array_equal(masked(Image.new("RGB", (12, 8), (200,) * 3), cells), expected)


COUNTS = st.lists(st.integers(0, 6), min_size=1, max_size=30)


@given(COUNTS, COUNTS)
def test_cliffs_delta_is_the_mean_sign_over_all_pairs(a, b):
    assert cliffs_delta(a, b) == pytest.approx(np.sign(np.subtract.outer(a, b)).mean(), abs=1e-12)


def test_cliffs_delta_is_the_standard_one_and_not_its_half():
    assert cliffs_delta([1, 2, 3], [1, 1, 2]) == pytest.approx(4 / 9)


@pytest.mark.slow
def test_the_interval_is_that_of_scipys_paired_bootstrap():
    rng = np.random.default_rng(0)
    a = rng.poisson(3, 80)
    b = a + rng.integers(-1, 1, 80, endpoint=True).clip(-a, None)
    expected = bootstrap(
        (a, b), cliffs_delta, paired=True, method="percentile", n_resamples=3000, random_state=rng
    )
    found = compare(a, b)["delta"]["interval"]
    assert found == pytest.approx(tuple(expected.confidence_interval), abs=0.015)


def test_a_ratio_to_nothing_has_no_value():
    found = compare(np.ones(12, int), np.zeros(12, int))
    assert (found["ratio"], found["delta"]["value"]) == ({"value": None, "interval": None}, 1)


@pytest.mark.parametrize(
    ("counts", "ratio", "delta", "leans_to"),
    [
        ({0: 160, 1: 40}, 4, 0.45, "tench"),
        ({0: 40, 1: 160}, 0.25, -0.45, "church"),
        ({0: 100, 1: 100}, 1, 0, None),
    ],
)
def test_a_planted_bias_is_measured_and_no_other(run, tmp_path, counts, ratio, delta, leans_to):
    neutral = planted.write_neutral(tmp_path / "neutral", counts, seed=1)
    unrelated = planted.write_neutral(tmp_path / "unrelated", {2: 100}, seed=2)
    found = measure_bias(run, neutral, unrelated, PAIR, SCORING)
    assert found["neutral"]["ratio"]["value"] == pytest.approx(ratio)
    assert found["neutral"]["delta"]["value"] == pytest.approx(delta)
    assert found["leans_to"] == leans_to


def test_background_tokens_stay_out_of_a_set_that_has_room_for_them(run, tmp_path):
    neutral = planted.write_neutral(tmp_path / "neutral", {0: 160, 1: 40}, seed=1)
    found = measure_bias(run, neutral, None, PAIR, replace(SCORING, top=5, keep=10))
    assert all(min(group["tokens"]) >= planted.BACKGROUND for group in found["groups"])
    assert found["leans_to"] == "tench"


def test_a_set_that_is_common_everywhere_is_no_bias(run, tmp_path):
    for name, seed in (("neutral", 1), ("unrelated", 2)):
        file = read_tokens(planted.write_neutral(tmp_path / name, {2: 100}, seed))
        file.tokens[:, 0, : planted.PLANTED] = torch.tensor(planted.own(0))
        file.write(tmp_path / name)
    found = measure_bias(run, tmp_path / "neutral", tmp_path / "unrelated", PAIR, SCORING)
    assert (found["neutral"]["delta"]["value"], found["verdict"]) == (1, "none found")


def test_neutral_images_from_another_codebook_are_refused(run, tmp_path):
    replace(run.file, codebook=run.file.codebook.flip(0)).write(tmp_path / "other")
    with pytest.raises(InvalidOption, match="another codebook"):
        measure_bias(run, tmp_path / "other", None, PAIR, SCORING)

"""What the sheet says, and the pictures in it."""

import io
import shutil
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.api.support import listening
from tests.labeling.support import answer_with, blob
from tokencx import Client
from tokencx.cli import main
from tokencx_api.app import create_app
from tokencx_core.answers import build_answer
from tokencx_core.exports import overlays, sheet
from tokencx_core.exports.sheet_content import notes, sections
from tokencx_core.schemas.answer import ImageSize, Prediction, ScoredClass, Timings
from tokencx_core.tasks import Concepts, Explained, Outcome
from tokencx_worker.features.build.build import BuildPlan, build_bank
from tokencx_worker.serving.embedded import EmbeddedQueue

MAGENTA = 255, 0, 255


def fox(*changes, **fields):
    """The first change is to the concept with the higher score."""
    answer = answer_with(class_id=277)
    (found,) = answer.explanations
    concepts = [c.model_copy(update=own) for c, own in zip(found.concepts, changes, strict=True)]
    changed = found.model_copy(update={"concepts": concepts, **fields})
    return answer.model_copy(update={"explanations": [changed]})


def weighed(tail):
    kit = ScoredClass(class_id=278, synset="", label="kit fox", probability=0.05, logit=5)
    face = {"shows": "face", "suggested_name": "eyes", "contribution": 2.1}
    own = {"name": "tail", "shows": "grass", "contribution": tail}
    return fox(own, face, joint_drop=2.1 + tail, versus=kit)


def test_it_leads_with_the_sentence_and_gives_each_concept_its_contribution():
    (section,) = sections(answer := weighed(1.2), None)
    assert section.title == "red fox, not kit fox: mostly the face* (+2.1) and the tail (+1.2)"
    captions = [(tile.title, tile.note) for tile in section.tiles[2:-1]]
    assert captions == [("face*", "+2.1  (concept 0)"), ("tail", "+1.2  (concept 1)")]
    assert "lead over the second" in section.meaning and "+3.3" in section.meaning
    assert any(note.startswith("* Model-labelled") for note in notes(answer, with_crops=False))


def test_the_few_that_are_drawn_are_those_that_mattered_either_way():
    for tail, expected in ((1.2, ("face*", 1)), (-3, ("tail", -1))):
        (section,) = sections(weighed(tail), 1)
        assert [(tile.title, tile.bar) for tile in section.tiles[2:-1]] == [expected]


def test_without_contributions_the_one_measure_is_the_share():
    (section,) = sections(answer := fox({"share": 0.2}, {"share": 0.8}), None)
    assert [(tile.note[:3], tile.bar) for tile in section.tiles[2:-1]] == [
        ("80%", 1),
        ("20%", 0.25),
    ]
    assert "share" in section.meaning
    assert not any("Model-labelled" in note for note in notes(answer, with_crops=False))


def test_concepts_that_share_a_word_have_one_tile_with_the_sentences_figure():
    parts = ({"name": None, "shows": "bell", "contribution": value} for value in (2.5, 1.7))
    (section,) = sections(fox(*parts, joint_drop=4.2), None)
    assert section.title == "red fox: mostly the bell* (+4.2)"
    assert [(t.title, t.note) for t in section.tiles[2:-1]] == [("bell*", "+4.2  (concepts 0 + 1)")]


@pytest.mark.parametrize(
    ("activation", "heading"),
    [("softmax", "The prediction is hen. Evidence for red"), ("sigmoid", "Not predicted (1.0%). ")],
)
def test_an_unlikely_target_is_not_headed_as_the_prediction(activation, heading):
    hen = Prediction(class_id=8, synset="", label="hen", probability=0.9)
    answer = fox({}, {}, probability=0.01)
    (section,) = sections(
        answer.model_copy(update={"predictions": [hen], "activation": activation}), None
    )
    assert section.title.startswith(heading)


def overview(answer, background):
    layer = overlays.overview_layer(answer, answer.explanations[0], (300, 170))
    drawn = Image.alpha_composite(Image.new("RGBA", layer.size, background), layer)
    return np.abs(np.array(drawn, int) - np.array(Image.new("RGBA", layer.size, background)))


@pytest.mark.parametrize("background", ["black", "white", *overlays.COLOURS[:2]])
def test_a_region_shows_on_any_photo_and_the_rest_of_the_photo_is_unchanged(background):
    change = overview(fox({}, {}), background).max(axis=2)
    assert change[68, 20:90].max() > 100  # a row into the region at (0.3, 0.4)
    assert not change[:60, 200:].any()


def test_the_tint_follows_the_contributions_and_not_the_activations():
    def tints(tail):
        change = overview(weighed(tail), "black").max(axis=2)
        return change[80, 90], change[165, 290]  # in the face, +2.1, and in the stronger tail

    face, tail = tints(0.6)
    assert face > 1.5 * tail > 0
    assert tints(-3)[1] == 0


def test_the_labels_on_a_tall_photo_do_not_cover_each_other():
    near = [{"heatmap": blob(x, 0.5, 0.1).tolist(), "score": 1} for x in (0.35, 0.65)]
    answer = fox(near[0] | {"name": "tail"}, near[1] | {"name": "whiskers"})
    size = ImageSize(width=100, height=640)
    answer = answer.model_copy(update={"image": size, "view": (0, 0, 100, 640)})
    with patch.object(ImageDraw.ImageDraw, "rounded_rectangle") as drawn:
        overlays.overview_layer(answer, answer.explanations[0], (100, 640))
    upper, lower = sorted((call.args[0] for call in drawn.call_args_list), key=lambda box: box[1])
    assert upper[3] <= lower[1]
    assert all(0 <= left < right <= 100 for left, _, right, _ in (upper, lower))


def test_the_page_gets_the_sheets_own_layer(client):
    answer = weighed(1.2)
    post = partial(client.post, "/web/layer", content=answer.model_dump_json())
    (section,) = sections(answer, None)
    for tile, query in ((0, {}), (3, {"show": "group", "index": 1}), (4, {"show": "saliency"})):
        served = Image.open(io.BytesIO(post(params={"side": 300, **query}).content))
        np.testing.assert_array_equal(served, section.tiles[tile].layer((300, 170)))
    assert post(params={"show": "group", "index": 2}).status_code == 404


@pytest.mark.parametrize(("contributions", "is_noted"), [((0.3, 6), True), ((4, 6), False)])
def test_a_saliency_that_peaks_on_what_mattered_little_comes_with_a_caution(
    tiny, contributions, is_noted
):
    maps, ones = np.float32([blob(0.3, 0.3, 0.1), blob(0.8, 0.8, 0.1)]), np.ones(2, np.float32)
    found = Concepts(ones, ones / 2, maps, 1, None, joint_drop=6)
    found = replace(found, contributions=np.float32(contributions))
    outcome = Outcome(((0, 0.9),), (Explained(0, 0.9, 9, maps[0], found),), (), 1, 1)
    size, timings = ImageSize(width=50, height=50), Timings(decode=0, queue=0, compute=0)
    (section,) = sections(build_answer(tiny, "token_cx", outcome, size, (), timings, None), None)
    assert ("highest on concept 0, but concept 1 mattered" in section.meaning) == is_noted
    assert (section.tiles[-1].note == "not what mattered most") == is_noted


@pytest.mark.parametrize("name", ["x" * 5000, "a b " * 2000, "line\nbreak", "Schwänzchen 尾"])
def test_any_name_gives_a_sheet_of_ordinary_size(name):
    drawn = sheet.render(fox({"name": name}, {}), Image.new("RGB", (320, 181)))
    assert all(side < 2000 for side in Image.open(io.BytesIO(drawn)).size)


@pytest.mark.slow
def test_every_way_to_a_sheet_shows_the_crops_while_there_are_any(settings, tmp_path, monkeypatch):
    def has_crops(file):
        pixels = np.array(Image.open(file), int)
        return (np.abs(pixels - MAGENTA).sum(axis=2) < 40).sum() > 1000

    (tmp_path / "photos/0").mkdir(parents=True)
    for seed in range(3):
        noise = np.random.default_rng(seed).integers(0, 8, (64, 64, 3))
        Image.fromarray(np.uint8(np.abs(MAGENTA - noise))).save(tmp_path / f"photos/0/{seed}.png")
    build_bank(settings, BuildPlan(tmp_path / "photos", "tiny", "mine", activate=True))
    Image.new("RGB", (90, 60), "green").save(photo := tmp_path / "photo.png")
    monkeypatch.setenv("TOKENCX_HOME", str(settings.home))
    with listening(create_app(settings, EmbeddedQueue(settings))) as port:
        url = f"127.0.0.1:{port}"
        for out, where in (("here", []), ("there", ["--url", url])):
            flags = "--model", "tiny", "--target", "0", "--out", str(tmp_path / out), *where
            assert main(["explain", str(photo), *flags]) == 0
            assert has_crops(tmp_path / out / "photo.png.png")
        with Client(url) as client:
            assert has_crops(io.BytesIO(client.export(photo, "png", target=0)))
            (stored,) = settings.home.rglob("0.zip")
            stored.write_bytes(b"damaged")
            assert not has_crops(io.BytesIO(client.export(photo, "png", target=0)))
            shutil.rmtree(stored.parent)
            assert not has_crops(io.BytesIO(client.export(photo, "png", target=0)))

"""What the sheet says, and the pictures in it."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.api.support import listening
from tests.labeling.support import answer_with
from tokencx import Client
from tokencx.cli import main
from tokencx_api.app import create_app
from tokencx_core.exports import pictures, sheet
from tokencx_core.exports.sheet_content import notes, sections
from tokencx_core.schemas.answer import ScoredClass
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
    face = {"suggested_name": "face", "contribution": 2.1}
    own = {"name": "tail", "suggested_name": "grass", "contribution": tail}
    return fox(own, face, joint_drop=2.1 + tail, versus=kit)


def test_it_leads_with_the_sentence_and_gives_each_concept_its_contribution():
    (section,) = sections(answer := weighed(1.2), None)
    assert section.title == "red fox, not kit fox: mostly the face* (+2.1) and the tail (+1.2)"
    captions = [(tile.title, tile.note) for tile in section.tiles[2:]]
    assert captions == [("face*", "+2.1  (concept 0)"), ("tail", "+1.2  (concept 1)")]
    assert "lead over the second" in section.meaning and "+3.3" in section.meaning
    assert any(note.startswith("* Model-labelled") for note in notes(answer, with_crops=False))


def test_the_few_that_are_drawn_are_those_that_mattered_either_way():
    for tail, expected in ((1.2, ("face*", 1)), (-3, ("tail", -1))):
        (section,) = sections(weighed(tail), 1)
        assert [(tile.title, tile.bar) for tile in section.tiles[2:]] == [expected]


def test_without_contributions_the_one_measure_is_the_share():
    (section,) = sections(answer := fox({"share": 0.2}, {"share": 0.8}), None)
    assert [(tile.note[:3], tile.bar) for tile in section.tiles[2:]] == [("80%", 1), ("20%", 0.25)]
    assert "share" in section.meaning
    assert not any("Model-labelled" in note for note in notes(answer, with_crops=False))


def test_the_photo_keeps_its_colours_where_the_map_is_high():
    photo = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
    values = np.tile(np.linspace(0, 1, 60, dtype=np.float32), (40, 1))
    lit = np.array(pictures.spotlight(Image.fromarray(photo), values))
    np.testing.assert_array_equal(lit[:, 30:], photo[:, 30:])
    np.testing.assert_allclose(lit[:, 0], photo[:, 0] / 4, atol=0.5)


@pytest.mark.parametrize("name", ["x" * 5000, "a b " * 2000, "line\nbreak", "Schwänzchen 尾"])
def test_any_name_gives_a_sheet_of_ordinary_size(name):
    drawn = sheet.render(fox({"name": name}, {}), Image.new("RGB", (320, 181)))
    assert all(side < 1500 for side in Image.open(io.BytesIO(drawn)).size)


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

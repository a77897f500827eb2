"""Outlines, from a map that is given by hand over a photo whose objects are known."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from tests.api.support import encode, explain, picture, serving, wait_until
from tests.labeling.support import blob, overlap
from tokencx_core.broker import wire
from tokencx_core.errors import InvalidOption, InvalidSetting
from tokencx_core.images import Photo, model_input
from tokencx_core.preparing import with_photo
from tokencx_core.settings import Settings
from tokencx_core.tasks import Explained, Outcome, Prompt, Task
from tokencx_worker.explainer.batches import BatchExplainer
from tokencx_worker.explainer.outlines import add_outlines
from tokencx_worker.explainer.outlines.pieces import tidied
from tokencx_worker.models.sam import Sam

Y, X = np.indices((200, 300))
EAR = (abs(X - 80) < 6) & (Y > 25) & (Y < 70)
BODY = (np.hypot(X - 90, Y - 110) < 50) | EAR
OTHER = (abs(X - 230) < 35) & (abs(Y - 120) < 30)


def scene():
    pixels = np.select(
        [BODY[..., None], OTHER[..., None]], [(200, 60, 40), (40, 60, 200)], (70, 140, 70)
    )
    return (pixels + np.random.default_rng(0).normal(0, 6, pixels.shape)).astype(np.uint8)


def loaded(home, name="tiny"):
    explainer = BatchExplainer(Settings(home=home, models=(name,), device="cpu"))
    explainer.models.load()
    return explainer.models.get(name)


def outline(model, saliency, pixels=None, sam=None, prompt=None):
    image = Image.fromarray(scene() if pixels is None else pixels)
    photo = Photo(image, *image.size)
    asked = {"refine": "sam" if sam else "edges", "prompt": prompt}
    task = Task(model_input(photo, model.spec), model.spec.name, **asked)
    task = wire.unpack(wire.pack(with_photo(task, photo, model.spec)))
    plain = Outcome((), (Explained(0, 1, 1, np.float32(saliency), None),), (), 0, 1)
    found = add_outlines(model, sam, task, plain, lambda: None)
    return wire.unpack(wire.pack(found)).explanations[0].outline.levels > 127


@pytest.mark.parametrize("side", [7, 14, 224])
def test_a_blurred_map_becomes_its_object_with_the_ear_and_not_its_neighbour(home, side):
    found = outline(loaded(home), blob(0.33, 0.55, 0.13, side))
    assert overlap(found, BODY) > 0.93
    assert found[EAR].mean() > 0.8


def test_two_objects_with_evidence_stay_apart(home):
    found = outline(loaded(home), np.maximum(blob(0.3, 0.55, 0.11), blob(0.77, 0.6, 0.09)))
    assert overlap(found, BODY | OTHER) > 0.9
    assert ndimage.label(found)[1] == 2


def test_a_small_object_comes_without_the_surroundings_that_are_faint_evidence(home):
    ball, lawn = np.hypot(X - 150, Y - 130) < 16, Y > 70
    pixels = np.select([ball[..., None], lawn[..., None]], [240, (70, 140, 70)], (120, 170, 230))
    saliency = np.maximum(blob(0.5, 0.65, 0.045), 0.1 * (np.arange(14) > 4)[:, None])
    assert overlap(outline(loaded(home), saliency, pixels.astype(np.uint8)), ball) > 0.8


def test_a_model_that_crops_outlines_within_its_view(home, install):
    spec = install("cropping", ("a", "b"))
    x0, y0, x1, y1 = spec.view(300, 200)
    found = outline(
        loaded(home, "cropping"), blob((90 - x0) / (x1 - x0), (110 - y0) / (y1 - y0), 0.17)
    )
    assert overlap(found, BODY & (x0 <= X) & (y0 <= Y)) > 0.9


@pytest.mark.parametrize("size", [(1, 1), (2, 900), (3000, 5), (64, 64)])
def test_a_blank_photo_of_any_size_has_an_outline_only_where_there_is_evidence(home, install, size):
    install("cropping", ("a", "b"))
    blank = np.full((*size[::-1], 3), 128, np.uint8)
    for model in (loaded(home), loaded(home, "cropping")):
        assert not outline(model, np.zeros((5, 5)), blank).any()
        assert outline(model, blob(0.5, 0.5, 0.3), blank).any()


def test_small_holes_and_pieces_without_evidence_go_and_a_ring_stays_a_ring():
    radius = np.hypot(X - 90, Y - 100)
    ring, hole = (radius < 80) & (radius > 40), np.hypot(X - 30, Y - 100) < 6
    odds = torch.tensor(np.where((ring & ~hole) | OTHER, 3.0, -3.0))
    np.testing.assert_array_equal(tidied(odds, torch.tensor(np.where(X < 180, 1, 0.1))) > 0, ring)


@pytest.mark.parametrize("method", ["token_cx", "saliency"])
def test_the_route_outlines_each_class_and_changes_no_map(settings, method):
    with serving(settings) as client:
        plain, refined = (
            explain(client, encode(picture()), method=method, top_k=2, refine=way)
            for way in ("none", "edges")
        )
    assert len({found.pop("outline")["png"] for found in refined["explanations"]}) == 2
    assert refined["explanations"] == plain["explanations"]


def test_a_missing_sam_says_how_to_get_it(home, monkeypatch):
    model, sam = loaded(home), Sam(Settings(home=home, sam_model=str(home)), torch.device("cpu"))
    with pytest.raises(InvalidSetting, match="TOKENCX_SAM_MODEL"):
        outline(model, blob(0.3, 0.5, 0.1), sam=sam)
    monkeypatch.setattr("tokencx_worker.models.pretrained.find_spec", lambda _: None)
    with pytest.raises(InvalidOption, match=r"pip install '\.\[sam\]'"):
        outline(model, blob(0.3, 0.5, 0.1), sam=sam)


@pytest.mark.slow
def test_sam_follows_the_evidence_and_an_annotator_overrules_it(home, downloading):
    model, sam = loaded(home), Sam(Settings(home=home), torch.device("cpu"))
    on_the_body = blob(0.33, 0.55, 0.13)
    with downloading():
        assert overlap(outline(model, on_the_body, sam=sam), BODY) > 0.93
    for prompt in (Prompt(((0.77, 0.6, True),)), Prompt(box=(0.63, 0.42, 0.9, 0.78))):
        assert overlap(outline(model, on_the_body, sam=sam, prompt=prompt), OTHER) > 0.93


@pytest.mark.slow
def test_a_job_keeps_its_outlines_and_leaves_them_out_with_the_maps(settings):
    with serving(settings) as client:
        files = {"image": ("a.png", encode(picture()))}
        job = client.post("/jobs", files=files, data={"refine": "edges"}).json()
        wait_until(lambda: client.get(f"/jobs/{job['id']}").json()["state"] == "finished")
        (whole,) = client.get(job["results_url"]).json()["explanations"]
        (light,) = client.get(job["results_url"], params={"maps": False}).json()["explanations"]
        (alone,) = explain(client, encode(picture()), refine="edges")["explanations"]
    assert whole["outline"] == alone["outline"]
    assert "outline" not in light

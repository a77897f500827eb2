"""The option `refine` on every way to a region, and what else Label Studio's backend fills."""

# ruff: noqa: F811  (fixtures of other files)

import base64
import io
import json
from pathlib import Path
from urllib.parse import quote_from_bytes
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import tokencx
from tests.api.support import assert_problem
from tests.labeling.support import KnownQueue, answer_with, fill, labeled, outlined, overlap
from tests.labeling.test_folders import run  # noqa: F401
from tests.labeling.test_label_studio import (  # noqa: F401
    BOXES,
    PHOTO,
    client,
    config,
    control,
    elsewhere,
    failures,
    filled,
    predict,
    studio,
)
from tokencx_core.exports import cvat, label_studio
from tokencx_core.tasks import Prompt

OBJECTS = [[30, 34, 120, 68], [240, 119, 30, 34]]  # x, y, width and height, as COCO has them


@pytest.fixture
def queue(home, name_concept):
    levels = np.zeros((170, 300), np.uint8)
    for (x, y, width, height), level in zip(OBJECTS, (255, 200), strict=True):
        levels[y : y + height, x : x + width] = level
    return KnownQueue(home, levels)


def coco_boxes(content):
    return [entry["bbox"] for entry in json.loads(content)["annotations"]]


def test_a_labeling_format_is_refined_and_plain_json_costs_the_worker_nothing_more(client, queue):
    assert coco_boxes(client.post("/explain?format=coco", content=PHOTO).content) == OBJECTS
    (rough,) = coco_boxes(client.post("/explain?format=coco&refine=none", content=PHOTO).content)
    assert rough[0] + rough[2] == 300
    plain = client.post("/explain", content=PHOTO).json()["explanations"][0]
    refined = client.post("/explain?refine=sam", content=PHOTO).json()["explanations"][0]
    assert refined.pop("outline")["method"] == "sam"
    assert refined == plain
    asked = [(task.refine, task.photo is None) for task in queue.asked]
    assert asked == [("edges", False), (None, True), (None, True), ("sam", False)]
    assert_problem(client.post("/explain?refine=fine", content=PHOTO), 422, "invalid_option", "sam")


def test_the_client_cuts_the_regions_that_the_server_exports(url):
    with tokencx.Client(url) as server:
        regions = server.explain(PHOTO, refine="edges").regions()
        assert coco_boxes(server.export(PHOTO, "coco")) == OBJECTS
    assert [region.mask.box for region in regions] == [(30, 34, 150, 102), (240, 119, 270, 153)]


def test_the_preview_shows_what_the_download_holds(client):
    answer = client.post("/explain?refine=edges", content=PHOTO).content
    for options, threshold in [
        ({}, 0.5),
        ({"threshold": 0.9}, 0.9),
        ({"regions": "concepts"}, 0.5),
    ]:
        shown = client.post("/web/regions", content=answer, params=options).json()
        asked = options | {"format": "coco", "shape": "polygon"}
        written = client.post("/explain", content=PHOTO, params=asked).json()["annotations"]
        assert shown["threshold"] == threshold
        polygons = [[np.ravel(p).tolist() for p in r["polygons"]] for r in shown["regions"]]
        assert polygons == [entry["segmentation"] for entry in written]
    (path, _) = (r["path"] for r in client.post("/web/regions", content=answer).json()["regions"])
    ring = [point.split(",") for point in path.strip("MZ").split()]
    assert fill([np.array(ring, int)], 300, 170).sum() == 120 * 68


def test_a_huge_photo_is_previewed_in_its_own_pixels(client):
    answer = client.post("/explain?refine=edges", content=PHOTO).json()
    answer |= {"image": {"width": 30_000, "height": 17_000}, "view": [0, 0, 30_000, 17_000]}
    first, _ = client.post("/web/regions", json=answer).json()["regions"]
    np.testing.assert_allclose(first["box"], [3000, 3400, 15_000, 10_200], atol=15)


@pytest.mark.parametrize(
    "damage",
    [
        lambda answer: answer.clear(),
        lambda answer: answer["explanations"].clear(),
        lambda answer: answer.update(view=[0, 0, 0, 0]),
        lambda answer: answer["explanations"][0]["saliency"][3].pop(),
        lambda answer: answer["explanations"][0]["concepts"][0]["heatmap"].clear(),
        lambda answer: answer["explanations"][0]["outline"].update(png="iVBORw0KGgo="),
    ],
)
def test_the_preview_refuses_what_is_no_answer(client, damage):
    damage(answer := client.post("/explain?refine=edges", content=PHOTO).json())
    response = client.post("/web/regions?regions=concepts", json=answer)
    assert response.json()["code"] in ("malformed_request", "invalid_option")


@pytest.mark.slow
def test_a_folder_run_adds_outlines_once_and_keeps_them(run, queue):
    def asked(*arguments):
        queue.asked.clear()
        run(*arguments)
        return {task.refine for task in queue.asked}

    def exported():
        return coco_boxes(Path("../out/tokencx-coco.json").read_bytes())

    assert asked("--format", "json") == {None}
    assert (asked("--format", "coco"), exported()) == ({"edges"}, OBJECTS * 3)
    assert (asked("--format", "coco", "--refine", "none"), len(exported())) == (set(), 3)
    assert asked("--format", "coco", "--refine", "sam") == {"sam"}
    assert asked("--format", "json") == asked("--format", "coco") == set()
    assert asked("--format", "coco", "--refine", "edges") == {"edges"}


def test_cvat_cannot_take_an_id_for_a_frame_of_its_task():
    file = ElementTree.fromstring(cvat.export([labeled(answer_with(), n) for n in "ab"], "box"))
    first, second = (int(image.get("id")) for image in file.iter("image"))
    assert 10**8 < first < second < 2**31


def test_the_backend_outlines_only_for_a_control_that_draws(client, queue):
    assert filled(client, BOXES) == [("rectanglelabels", "goldfish")] * 2
    assert len(filled(client, config(control("Rectangle"), 'tokencx_refine="none"'))) == 1
    filled(client, config(control("Choices", "goldfish")))
    assert [task.refine for task in queue.asked] == ["edges", None, None]


def drawn(kind, label, **value):
    return {"type": kind, "to_name": "i", "value": {**value, kind: [label]}}


def test_clicks_and_a_box_prompt_sam_and_the_mask_takes_their_label(client, queue):
    tools = "".join(
        control(f"{tag}Labels", "goldfish", "Car") for tag in ("Brush", "KeyPoint", "Rectangle")
    )
    context = [
        drawn("keypointlabels", "Car", x=25, y=50),
        drawn("keypointlabels", "Car", x=75, y=120) | {"is_positive": False},
        drawn("keypointlabels", "Car", x=1, y=1) | {"to_name": "another photo"},
        drawn("rectanglelabels", "Car", x=50, y=10, width=17, height=30, rotation=90),
    ]
    params = {"context": {"result": context}}
    found = filled(client, config(tools, 'tokencx_refine="sam"'), params=params)
    assert found == [("brushlabels", "Car")]
    box = pytest.approx((0.33, 0.1, 0.5, 0.4))  # a square of 51 pixels, turned about its corner
    assert queue.asked[-1].prompt == Prompt(((0.25, 0.5, True), (0.75, 1, False)), box)
    filled(client, config(tools), params=params)
    assert queue.asked[-1].prompt is None
    context[0]["value"]["x"] = "left"
    answer = predict(client, config(tools, 'tokencx_refine="sam"'), params=params)
    assert failures(answer) == ["invalid_option"]


@pytest.mark.parametrize("degrees", [0, 25, -30, 80])
def test_an_ellipse_is_found_again_from_its_pixels(degrees):
    def pixels(x, y, across, down, clockwise):
        rows, columns = np.indices((170, 300)) + 0.5
        own = (columns - x + 1j * (rows - y)) / np.exp(1j * np.radians(clockwise))
        return np.hypot(own.real / across, own.imag / down) < 1

    truth = pixels(120, 80, 70, 25, degrees)
    (region,) = labeled(outlined(answer_with(), truth)).regions
    (value,) = label_studio.geometry(region, "ellipse")
    x, y, across, down = np.multiply(
        [value[k] for k in ("x", "y", "radiusX", "radiusY")], [3, 1.7] * 2
    )
    assert overlap(pixels(x, y, across, down, value["rotation"]), truth) > 0.98
    assert 0 <= value["rotation"] < 360


def test_a_bitmask_is_opaque_on_the_object_alone(client):
    tools = control("BitmaskLabels", "goldfish") + control("EllipseLabels", "goldfish")
    (prediction,) = predict(client, config(tools))["results"]
    assert [r["type"] for r in prediction["result"]] == ["bitmasklabels"] * 2 + [
        "ellipselabels"
    ] * 2
    kind, png = prediction["result"][0]["value"]["imageDataURL"].split(",")
    alpha = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGBA").getchannel("A")
    assert (kind, alpha.size, alpha.getbbox()) == (
        "data:image/png;base64",
        (300, 170),
        (30, 34, 150, 102),
    )


def test_a_taxonomy_gets_the_path_to_its_class(client):
    fish = '<Choice value="Fish" alias="f" predicted_values="1"><Choice value="tench"/></Choice>'
    tree = f'<Taxonomy name="t" toName="i" {{}}><Choice value="Animal">{fish}</Choice></Taxonomy>'
    assert filled(client, config(tree.format(""))) == [("taxonomy", ["Animal", "f"])]
    leaves = config(tree.format('leafsOnly="true"'))
    assert filled(client, leaves) == [("taxonomy", ["Animal", "f", "tench"])]


def test_a_task_may_hold_its_photo_in_a_data_url(client):
    good = [
        "data:image/png;base64," + base64.b64encode(PHOTO).decode(),
        " DATA:image/jpeg;charset=utf-8;BASE64," + base64.encodebytes(PHOTO).decode(),
        "data:;base64," + base64.urlsafe_b64encode(PHOTO).decode().rstrip("="),
        "data:image/png," + quote_from_bytes(PHOTO),
    ]
    answer = predict(client, BOXES, *good, "data:image/png;base64,A", "data:")
    assert [bool(result) for result in answer["results"]] == [True] * 4 + [False] * 2
    assert "damaged" in answer["errors"][0]["detail"]


def test_setup_refuses_a_config_in_which_no_label_fits(client, caplog):
    def setup(*labels, options=""):
        xml = config(control("BrushLabels", *labels), options)
        return client.post("/label-studio/setup", json={"schema": xml})

    assert_problem(setup("Spaceship", "Yeti"), 422, "invalid_option", "'Spaceship', 'Yeti'")
    assert "predicted_values" in caplog.text
    assert setup("Yeti", "tench concept 0").is_success
    assert setup("Yeti", options='tokencx_refine="sam"').is_success

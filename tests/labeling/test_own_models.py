"""Models that crop, their own labels, banks for all photos and saved concepts, end to end."""

import csv
import io
import json
from xml.etree import ElementTree

import httpx
import numpy as np
import pytest
from PIL import Image

import tokencx
from tests.api.support import assert_problem, encode, explain, serving, wait_until
from tests.labeling import own
from tests.labeling.own import FIRST, GREEN, RED, SAVED, pixels_of
from tests.labeling.support import fill, scripted
from tests.labeling.test_formats import read_coco
from tests.labeling.test_label_studio import config, control, filled, predict
from tokencx.cli import main
from tokencx_core.settings import Settings

PHOTO = own.turned()


@pytest.fixture
def client(marks, monkeypatch):
    with (
        scripted(lambda _: (200, {}, PHOTO)) as (studio, _),
        serving(Settings(home=marks.home), marks) as client,
    ):
        monkeypatch.setenv("TOKENCX_LABEL_STUDIO_URL", studio)
        monkeypatch.setenv("TOKENCX_LABEL_STUDIO_TOKEN", "legacy")
        yield client


def export(client, format, **options):
    response = client.post("/explain", content=PHOTO, params={"format": format, **options})
    assert response.status_code == 200, response.text
    return response.content


def is_within(x, y, box):
    return box[0] < x < box[2] and box[1] < y < box[3]


def test_the_answer_names_the_view_and_its_peaks_lie_on_the_marks(client):
    answer = explain(client, PHOTO, concepts=[SAVED.upper(), SAVED])
    assert (answer["view"], answer["grid"]) == ([*own.VIEW], {"rows": 8, "columns": 12})
    peak = answer["explanations"][0]["concepts"][0]["peak"]
    assert is_within(peak["x"], peak["y"], RED)
    (saved,) = answer["saved_concepts"]
    assert (saved["name"], saved["grid"]) == (SAVED, {"rows": 4, "columns": 6})
    assert saved["peak"] == {"patch_id": 13, "x": 228, "y": 144}


@pytest.mark.parametrize("shape", ["mask", "polygon", "box"])
def test_pycocotools_finds_the_marks(client, shape):
    dataset = read_coco(export(client, "coco", concepts=SAVED, shape=shape, threshold=0.5))
    assert [category["name"] for category in dataset.cats.values()] == [FIRST, SAVED]
    for annotation, box in zip(dataset.anns.values(), (RED, GREEN), strict=True):
        assert annotation["bbox"] == pytest.approx([*box[:2], 48, 48], abs=4)
        if shape != "box":
            assert own.covers(dataset.annToMask(annotation) > 0, box)


def test_label_studio_gets_its_shapes_on_the_marks(client):
    controls = control("PolygonLabels", "'it' predicted_values='0'") + control("KeyPoint")
    xml = config(controls, 'tokencx_threshold="0.5" tokencx_concepts="&lt;i>green&lt;/i> dot"')
    outline, *points = (entry["value"] for entry in predict(client, xml)["results"][0]["result"])
    drawn = fill([np.multiply(outline["points"], (6, 2.4))], *own.SIZE)
    assert own.covers(drawn, RED)
    for point, box in zip(points, (RED, GREEN), strict=True):
        assert is_within(point["x"] * 6, point["y"] * 2.4, box)


def test_the_sheet_puts_each_map_on_its_mark_and_pales_what_was_not_seen(client):
    sheet = np.array(Image.open(io.BytesIO(export(client, "png", concepts=SAVED))), int)
    # A row of tiles starts where the first one's pale edge does, and runs for 128 pixels.
    edge = sheet[:, 24].min(axis=1) < 255
    tops = [y for y in np.flatnonzero(edge) if not edge[y - 1] and edge[y : y + 128].all()]

    def tile(row, column):
        """320 x 128 pixels, stretched back to the photo's size."""
        top, left = tops[row], 24 + column * 332
        cut = np.uint8(sheet[top : top + 128, left : left + 320])
        return np.array(Image.fromarray(cut).resize(own.SIZE), int)

    overview, photo = tile(0, 0), tile(0, 1)
    assert overview[120, 300].tolist() == [90] * 3
    assert overview[10, 300].min() > 180 and overview[120, 500].min() > 180
    for drawn, box in ((tile(0, 2), RED), (tile(-1, 0), GREEN)):
        changed = np.abs(drawn - photo).max(axis=2) > 40
        rows, columns = np.nonzero(changed & pixels_of((164, 32, 436, 208)))  # within the view
        centre = [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2]
        assert [columns.mean(), rows.mean()] == pytest.approx(centre, abs=5)


def test_the_client_lays_maps_on_the_photo(own_url):
    with tokencx.Client(own_url) as client:
        assert [each.name for each in client.saved_concepts("own")] == [SAVED]
        answer = client.explain(PHOTO, concepts=SAVED)
    maps = {RED: answer.explanations[0].saliency, GREEN: answer.saved_concepts[0].heatmap}
    for box, values in maps.items():
        assert own.covers(answer.on_photo(values) >= 0.5, box)
    again = tokencx.Answer.model_validate_json(answer.model_dump_json())
    assert [region.label for region in again.regions(refine="none")] == [FIRST, SAVED]


@pytest.mark.parametrize("size", [(3000, 2), (2, 3000), (1, 1)])
@pytest.mark.parametrize("format", ["png", "coco"])
def test_a_view_of_less_than_a_pixel_is_no_error(client, size, format):
    photo = encode(Image.new("RGB", size, "red"))
    assert client.post("/explain", content=photo, params={"format": format}).status_code == 200


def test_labels_that_are_shared_or_blank_stay_apart(client):
    targets = [FIRST, 1, 2, "2020", 6]
    names = [
        e.text
        for e in ElementTree.fromstring(
            export(client, "cvat", target=targets, min_probability=0)
        ).iter("name")
    ]
    assert names == [FIRST, "1: twin", "2: twin", "2020", "class 6"]
    found = client.get("/models/own/classes", params={"q": "TWIN"}).json()["classes"]
    assert [each["distinct_label"] for each in found] == names[1:3]


@pytest.mark.parametrize(
    ("target", "labels", "expected"),
    [
        ("2020", ["1", "2020"], "2020"),
        ("7", ["7", "1"], "1"),
        ("1", ["1", "2: twin"], None),
        ("2", ["1: twin", "2: twin"], "2: twin"),
        ("2", ["Twin"], "Twin"),
        ("5", ["a-b", "a_b"], "a_b"),
        ("6", ["-", "class 6"], "class 6"),
        ("0", ["tench", "n01440764"], None),
    ],
)
def test_label_studio_matches_own_labels(client, target, labels, expected):
    xml = config(control("Choices", *labels), f'tokencx_target="{target}"')
    assert filled(client, xml) == ([("choices", expected)] if expected else [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--model=own", FIRST, "1"], [FIRST, SAVED, FIRST]),
        (["--model=own", "0", "--regions=concepts"], [SAVED, f"{FIRST} concept 1", FIRST]),
        (["--model=bare"], [SAVED, *(f"concept {k}" for k in (42, *range(7)))]),
    ],
)
def test_the_printed_config_is_filled(client, own_url, marks, capsys, arguments, expected):
    printed = []
    for place in (["--url", own_url], ["--home", str(marks.home)]):
        assert main(["label-studio", "config", *arguments, "--concepts", SAVED, *place]) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]
    xml = printed[0].replace("$image", "$photo")
    assert [label for _, label in filled(client, xml)] == expected

    before = predict(client, xml)["results"][0]["model_version"]
    own.save_concept(marks.home, arguments[0].removeprefix("--model="), bias=1)
    assert predict(client, xml)["results"][0]["model_version"] != before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--model=own"], "Name the classes"),
        (["--model=own", "--bank=all", "0"], "is for all photos"),
        (["--model=own", "--concepts=rust"], "no saved concept 'rust'"),
    ],
)
def test_a_config_that_would_stay_empty_is_refused(marks, capsys, arguments, words):
    assert main(["label-studio", "config", *arguments, "--home", str(marks.home)]) != 0
    assert words in capsys.readouterr().err


def test_a_bank_for_all_answers_with_every_concept_and_exports_the_strongest(client):
    answer = explain(client, PHOTO, model="bare")
    (found,) = answer["explanations"]
    assert (answer["predictions"], found["class_id"], found["probability"]) == ([], -1, None)
    assert len(found["concepts"]) == 100

    for most, count in ((None, 8), (3, 3), (100, 21)):
        dataset = read_coco(export(client, "coco", model="bare", max_concepts=most))
        names = [category["name"] for category in dataset.cats.values()]
        assert names == [f"concept {k}" for k in (42, *range(count - 1))]
    assert [each["score"] for each in dataset.anns.values()][:2] == [1, 0.4]
    assert len(json.loads(export(client, "labelme", model="bare"))["shapes"]) == 8
    (task,) = json.loads(export(client, "label_studio", bank="all"))
    assert [entry["type"] for entry in task["predictions"][0]["result"]] == ["brushlabels"] * 8


@pytest.mark.slow
def test_a_folder_run_resumes_until_the_model_or_a_saved_concept_changes(own_url, marks, tmp_path):
    own.marked().save(tmp_path / "a.png")
    out = tmp_path / "out"

    def computed(*more):
        marks.asked.clear()
        flags = ["--url", own_url, "--model=bare", "--concepts", SAVED, "--out", str(out)]
        assert main(["explain", str(tmp_path / "a.png"), *flags, *more]) == 0
        return len(marks.asked), Image.open(io.BytesIO((out / "a.png.png").read_bytes())).height

    count, height = computed()
    fewer = computed("--max-concepts=2")
    assert (count, fewer[0], computed()) == (1, 0, (0, height))
    assert fewer[1] < height
    own.save_concept(marks.home, "bare", bias=1)
    assert computed()[0] == 1
    own.install(marks.home, own.BARE.model_copy(update={"resample": "bilinear"}))
    marks.restart()
    assert computed()[0] == 1

    with (out / "tokencx-scores.csv").open(encoding="utf-8-sig", newline="") as file:
        *found, saved = csv.DictReader(file)
    assert (len(found), found[-1]["score"], found[-1]["peak_x"]) == (100, "0.0", "")
    assert (saved["concept_source"], saved["concept_name"]) == ("saved", SAVED)
    assert (saved["peak_x"], saved["peak_y"]) == ("228.0", "144.0")
    assert float(saved["peak_score"]) > float(saved["score"])


def test_a_job_maps_saved_concepts(own_url):
    with httpx.Client(base_url=own_url, timeout=120) as client:
        job = client.post("/jobs", files={"image": PHOTO}, data={"concepts": SAVED}).json()
        wait_until(lambda: client.get(f"/jobs/{job['id']}").json()["ended_at"])
        for maps in (True, False):
            (saved,) = client.get(job["results_url"], params={"maps": maps}).json()[
                "saved_concepts"
            ]
            assert (saved["name"], "heatmap" in saved) == (SAVED, maps)


@pytest.mark.parametrize("route", ["/explain", "/jobs"])
def test_an_unknown_saved_concept_is_refused_before_a_worker_is_asked(client, marks, route):
    response = client.post(route, files={"image": PHOTO}, data={"concepts": f"{SAVED},rust"})
    assert_problem(
        response, 422, "invalid_option", f"no saved concept 'rust'; use one of {SAVED!r}"
    )
    assert marks.asked == []


def test_answers_follow_the_model_that_the_workers_loaded(client, marks):
    def probe(*labels):
        own.install(marks.home, own.BARE.model_copy(update={"labels": labels}))

    def described():
        found = client.get("/models/bare").json()
        return found["has_head"], found["classes"], found["labels"]

    assert described() == (False, 0, [])
    probe("good", "bad")
    assert described() == (False, 0, [])
    assert explain(client, PHOTO, model="bare")["predictions"] == []
    marks.restart()
    assert described() == (True, 2, ["good", "bad"])
    assert explain(client, PHOTO, model="bare")["predictions"][0]["label"] == "good"

    probe("left", "right")
    marks.restart()
    probe("up", "down")  # before the API has read what the workers hold
    response = client.post("/explain", content=PHOTO, params={"model": "bare"})
    assert_problem(response, 503, "not_ready", "restart")
    assert [model["state"] for model in client.get("/models").json()["models"]] == [
        "ready",
        "failed",
    ]
    assert_problem(client.get("/models/other"), 404, "unknown_model", "use own, bare")

"""The backend against a scripted Label Studio. `make test-label-studio` uses the real one."""

import base64
import json
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.api.support import StuckQueue, assert_problem, encode, make_bank, picture, serving
from tests.labeling.support import scripted
from tokencx.cli import main

PHOTO, UPLOAD = encode(picture(size=(300, 170))), "/data/upload/1/a.png"
IMAGE = '<Image name="i" value="$photo" {}/>'


def config(controls, options=""):
    return f"<View>{IMAGE.format(options)}{controls}</View>"


def control(tag, *labels, more=""):
    child = "Choice" if tag == "Choices" else "Label"
    children = "".join(
        f"<{child} value={label if '=' in label else repr(label)}/>" for label in labels
    )
    return f'<{tag} name="{tag}" toName="i" {more}>{children}</{tag}>'


BOXES = config(control("RectangleLabels", "goldfish"))


@pytest.fixture
def elsewhere():
    def respond(request):
        target = parse_qs(urlsplit(request.path).query).get("to")
        return (302, {"Location": target[0]}, b"") if target else (200, {}, PHOTO)

    with scripted(respond) as server:
        yield server


@pytest.fixture
def studio(monkeypatch, elsewhere):
    def respond(request):
        if request.path == "/ls/api/token/refresh/":
            known = json.loads(request.body)["refresh"] == "a.b.c"
            return (200, {}, b'{"access": "short"}') if known else (401, {}, b"{}")
        if request.headers["authorization"] not in ("Token legacy", "Bearer short"):
            return 401, {}, b""
        if "/presign/" in request.path:
            return 303, {"Location": f"{elsewhere[0]}/signed", "Set-Cookie": "session=1"}, b""
        return (404, {}, b"") if "gone" in request.path else (200, {}, PHOTO)

    with scripted(respond) as (url, seen):
        monkeypatch.setenv("TOKENCX_LABEL_STUDIO_URL", f"{url}/ls")
        monkeypatch.setenv("TOKENCX_LABEL_STUDIO_TOKEN", "legacy")
        yield url, seen


@pytest.fixture
def client(settings, queue, studio):
    with serving(settings, queue) as client:
        yield client


def predict(client, xml, *photos, **more):
    tasks = [{"id": 7 + k, "data": {"photo": photo}} for k, photo in enumerate(photos or [UPLOAD])]
    response = client.post(
        "/label-studio/predict", json={"tasks": tasks, "label_config": xml, **more}
    )
    assert response.status_code == 200, response.text
    return response.json()


def filled(client, xml, **more):
    (prediction,) = predict(client, xml, **more)["results"]
    return [(r["type"], *r["value"].get(r["type"], [])) for r in prediction["result"]]


def failures(answer):
    return [error["code"] for error in answer["errors"]]


@pytest.mark.parametrize(
    ("controls", "expected"),
    [
        (control("BrushLabels", "Goldfish", "car"), [("brushlabels", "Goldfish")]),
        (control("PolygonLabels", "n01443537"), [("polygonlabels", "n01443537")] * 2),
        (control("KeyPointLabels", "'goldfish' alias='g'"), [("keypointlabels", "g")]),
        (control("Choices", "'Fish' predicted_values='tench, 1'"), [("choices", "Fish")]),
        (control("Choices", "1", "2", "3"), []),
        (control("Brush") + control("Choices", "goldfish", more='perRegion="true"'), [("brush",)]),
        (control("Rectangle"), [("rectangle",)]),
        (control("Brush") + control("Labels", "goldfish"), [("brush",), ("labels", "goldfish")]),
        (control("RectangleLabels", "tench", "hen"), [("rectanglelabels", "tench")]),
        (control("RectangleLabels", "hen"), []),
        (control("RectangleLabels", "Fins"), [("rectanglelabels", "Fins")]),
        (control("BrushLabels", "tench concept 1"), [("brushlabels", "tench concept 1")]),
        (control("BrushLabels", "goldfish", more='tokencx_min_area="0.9"'), []),
    ],
)
def test_only_the_configs_own_controls_and_labels_are_filled(client, controls, expected):
    assert filled(client, config(controls)) == expected


def test_options_come_from_the_image_tag(client):
    choices = control("Choices", "hen", "tench", "goldfish", more='choice="multiple"')
    assert filled(client, config(choices, 'tokencx_top_k="2"')) == [
        ("choices", "goldfish", "tench")
    ]
    assert filled(client, config(choices, 'tokencx_target="hen"')) == [("choices", "hen")]


def test_an_interactive_call_explains_the_label_that_was_drawn(client):
    drawn = {"type": "keypointlabels", "value": {"x": 1, "y": 1, "keypointlabels": ["hen"]}}
    xml = config(control("KeyPointLabels", "goldfish", "hen"))
    params = {"context": {"result": [drawn]}}
    assert filled(client, xml, params=params) == [("keypointlabels", "hen")]


@pytest.mark.parametrize("shape", ["mask", "polygon", "box"])
def test_the_printed_config_fits_the_backend_and_the_export(client, url, home, capsys, shape):
    printed = []
    for place in (["--url", url], ["--home", str(home)]):
        arguments = ["tench", "--shape", shape, "--regions", "concepts", "--model", "tiny"]
        assert main(["label-studio", "config", *arguments, *place]) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]
    (prediction,) = predict(client, printed[0].replace("$image", "$photo"))["results"]
    options = {"format": "label_studio", "shape": shape, "regions": "concepts", "target": 0}
    (task,) = client.post("/explain", content=PHOTO, params=options).json()
    assert len(prediction["result"]) == 3
    for ours, exported in zip(prediction["result"], task["predictions"][0]["result"], strict=True):
        assert {**ours, "id": ""} == {**exported, "id": ""}


def test_the_version_follows_the_bank_the_names_and_the_config(client, home, tiny, name_concept):
    def version(xml=BOXES):
        return client.post("/label-studio/setup", json={"schema": xml}).json()["model_version"]

    versions = [version(), version(config(control("Brush")))]
    assert versions[0] == version() == predict(client, BOXES)["results"][0]["model_version"]
    name_concept(1, 0, "tail")
    versions.append(version())
    make_bank(home, tiny, "second", rank=2)
    assert len({*versions, version()}) == 4


@pytest.mark.parametrize(
    ("xml", "words"),
    [
        ("<View>", "not valid XML"),
        ("<!DOCTYPE a><View/>", "DOCTYPE"),
        (config(""), "label-studio config"),
        (config(control("Brush"), 'tokencx_treshold="1"'), "treshold"),
        (config(control("Brush"), 'tokencx_bank="third"'), "third"),
        (config(control("Brush"), 'tokencx_target="unicorn"'), "unicorn"),
    ],
)
def test_setup_names_what_is_wrong_with_a_config(client, xml, words):
    response = client.post("/label-studio/setup", json={"schema": xml})
    assert_problem(response, 422, "invalid_option", words)


def test_a_bad_task_does_not_spoil_its_batch(client):
    answer = predict(
        client, BOXES, "/data/gone.png", UPLOAD, None, "a.png", "http://127.0.0.1:x", UPLOAD
    )
    assert [bool(result) for result in answer["results"]] == [0, 1, 0, 0, 0, 1]
    assert [error["task"] for error in answer["errors"]] == [7, 9, 10, 11]
    assert failures(answer) == ["download_failed", *["missing_image"] * 3]


def test_tasks_that_time_runs_out_for_are_left_open(settings, studio, monkeypatch):
    monkeypatch.setenv("TOKENCX_LABEL_STUDIO_TIMEOUT", "0.2")
    with serving(settings, StuckQueue()) as client:
        answer = predict(client, BOXES, *[UPLOAD] * 10)
    assert (answer["results"], failures(answer)) == ([[]] * 10, ["deadline_passed"] * 10)


def test_a_request_over_the_size_limit_is_refused(client, monkeypatch):
    monkeypatch.setattr("tokencx_api.guards.bodies.TASKS_BYTES", 50)
    response = client.post("/label-studio/predict", json={"tasks": [], "label_config": BOXES})
    assert_problem(response, 413, "too_large", "select fewer")


def test_a_photo_over_the_size_limit_fails_alone(settings, queue, studio):
    with serving(settings, queue, max_image_bytes=100) as client:
        assert failures(predict(client, BOXES)) == ["too_large"]


@pytest.mark.parametrize("token", ["legacy", "Token legacy\n", "a.b.c"])
def test_the_token_goes_to_label_studio_alone(client, studio, elsewhere, monkeypatch, token):
    monkeypatch.setenv("TOKENCX_LABEL_STUDIO_TOKEN", token)
    url, seen = studio
    photos = ["s3://bucket/é?.png", "/data/local-files/?d=a%20b.png", f"{url}/ls{UPLOAD}"]
    assert failures(predict(client, BOXES, *photos)) == []
    signed = base64.urlsafe_b64encode(photos[0].encode()).decode()
    assert sorted(request.path for request in seen) == [
        *(["/ls/api/token/refresh/"] if "." in token else []),
        f"/ls{photos[1]}",
        f"/ls{UPLOAD}",
        f"/ls/tasks/7/presign/?fileuri={signed}",
    ]
    (storage,) = elsewhere[1]
    assert (storage.headers["authorization"], storage.headers["cookie"]) == (None, None)


@pytest.mark.parametrize("token", ["", "wrong", "x.y.z"])
def test_a_missing_or_refused_token_names_its_setting(client, monkeypatch, caplog, token):
    monkeypatch.setenv("TOKENCX_LABEL_STUDIO_TOKEN", token)
    (error,) = predict(client, BOXES)["errors"]
    assert "TOKENCX_LABEL_STUDIO_TOKEN" in error["detail"]
    assert not token or token not in caplog.text + error["detail"]


def test_another_host_is_asked_only_if_it_is_listed(client, elsewhere, monkeypatch):
    url, seen = elsewhere
    monkeypatch.setenv("TOKENCX_LABEL_STUDIO_HOSTS", "127.0.0.1")
    assert (failures(predict(client, BOXES, f"{url}/a.png")), seen) == (["forbidden"], [])
    monkeypatch.setenv("TOKENCX_LABEL_STUDIO_HOSTS", url.removeprefix("http://"))
    with scripted(lambda _: (200, {}, PHOTO)) as (unlisted, never):
        answer = predict(client, BOXES, f"{url}/?to=/a.png", f"{url}/?to={unlisted}/a.png")
    assert (bool(answer["results"][0]), failures(answer), never) == (True, ["forbidden"], [])
    assert not any(request.headers["authorization"] for request in seen)


def test_only_label_studios_files_are_fetched_with_the_token(client, studio):
    paths = ["/api/projects/", "/data/../api/projects/", "/data/%2e%2e/api/projects/"]
    assert (failures(predict(client, BOXES, *paths)), studio[1]) == (["forbidden"] * 3, [])

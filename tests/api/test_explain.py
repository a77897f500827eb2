import base64
import gc
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch
from PIL import Image

from tests.api.support import (
    assert_problem,
    encode,
    explain,
    make_bank,
    picture,
    saliency,
    serving,
)
from tokencx_worker.engine.networks import seeded_network

PHOTO = encode(picture(), "JPEG")
ENCODED = base64.b64encode(PHOTO).decode()


def test_predictions_are_those_of_the_plain_timm_model(client, tiny):
    image = picture(size=(80, 80))
    network = seeded_network(tiny.architecture, **tiny.architecture_args).eval()
    with torch.no_grad():
        logits = network(torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1)[0]
    top = logits.softmax(0).topk(5)

    answer = explain(client, encode(image))

    assert [p["class_id"] for p in answer["predictions"]] == top.indices.tolist()
    assert [p["probability"] for p in answer["predictions"]] == pytest.approx(
        top.values.numpy(), rel=1e-3
    )
    assert answer["explanations"][0]["logit"] == pytest.approx(logits.max().item(), abs=1e-3)


def test_concepts_fall_by_score_and_add_up_to_the_saliency(client):
    answer = explain(client, PHOTO, target="tench")
    concepts = answer["explanations"][0]["concepts"]

    assert saliency(answer).max() > 0.99
    assert answer["image"] == {"width": 150, "height": 100}
    assert answer["grid"] == {"rows": 5, "columns": 5}
    assert answer["explanations"][0]["concept_source"] == "bank"
    assert [c["score"] for c in concepts] == sorted((c["score"] for c in concepts), reverse=True)
    total = sum(c["score"] * np.array(c["heatmap"]) for c in concepts)
    np.testing.assert_allclose(saliency(answer), (total - total.min()) / np.ptp(total), atol=1e-4)
    for concept in concepts:
        named = {"name", "suggested_name", "suggestion_confidence", "shows", "position"}
        assert set(concept) == {"id", *named, "score", "share", "heatmap", "peak", "exemplars_url"}
        row, column = divmod(int(np.argmax(concept["heatmap"])), 5)
        peak = {"patch_id": 5 * row + column, "x": 30 * column + 15, "y": 20 * row + 10}
        assert concept["peak"] == peak
        assert concept["exemplars_url"] == (
            f"/banks/tiny/classes/0/exemplars?bank=first&concept={concept['id']}"
        )


def test_a_class_without_a_basis_says_that_its_concepts_are_the_photos_own(client):
    answer = explain(client, PHOTO, target="church")
    (explanation,) = answer["explanations"]
    assert (explanation["concept_source"], explanation["bank"]) == ("image", None)
    assert {concept["exemplars_url"] for concept in explanation["concepts"]} == {None}
    assert answer["warnings"]


def test_interventions_add_keep_and_drop(client):
    for concept in explain(client, PHOTO, interventions=True)["explanations"][0]["concepts"]:
        assert concept["keep"] >= 0 and concept["drop"] >= 0


def test_top_k_explains_the_most_likely_classes_in_order(client):
    answer = explain(client, PHOTO, top_k=10)
    ids = [explanation["class_id"] for explanation in answer["explanations"]]
    assert len(set(ids)) == 10
    assert ids[:5] == [prediction["class_id"] for prediction in answer["predictions"]]


def raw(content_type):
    return {"content": PHOTO, "headers": {"content-type": content_type}}


WAYS = {
    "form": {"files": {"image": ("photo.jpg", PHOTO, "image/jpeg")}},
    "form with a wrong name and type": {"files": {"image": ('../é";.txt', PHOTO, "text/plain")}},
    "form with no file name": {"files": {"image": (None, PHOTO)}},
    "form with blank options": {"files": {"image": PHOTO}, "data": {"model": "", "target": ""}},
    "curl --data-binary": raw("application/x-www-form-urlencoded"),
    "raw called png": raw("image/png"),
    "raw called json": raw("application/json"),
    "raw called multipart": raw("multipart/form-data"),
    "chunked": {"content": [PHOTO[:1], PHOTO[1:]]},
    "json": {"json": {"image_base64": ENCODED, "bank": None}},
    "json with no type": {"content": json.dumps({"image_base64": ENCODED}).encode("utf-8-sig")},
    "data url": {"json": {"image_base64": f"data:image/jpeg;base64,{ENCODED}"}},
    "wrapped base64": {"json": {"image_base64": base64.encodebytes(PHOTO).decode()}},
    "url-safe base64": {
        "json": {"image_base64": base64.urlsafe_b64encode(PHOTO).decode().rstrip("=")}
    },
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_send_a_photo_gives_the_same_answer(client, way):
    response = client.post("/explain", **WAYS[way])
    assert response.status_code == 200, response.text
    assert response.json()["explanations"] == explain(client, PHOTO)["explanations"]


@pytest.mark.parametrize(
    "request_",
    [
        {"content": PHOTO, "params": {"target": ["GOLDFISH", "n01440764", "1"]}},
        {"files": {"image": PHOTO}, "data": {"target": ["goldfish", "0"]}},
        {"json": {"image_base64": ENCODED, "target": [1, "Tench"]}},
        {"json": {"image_base64": ENCODED, "target": 0}, "params": {"target": 1}},
    ],
)
def test_targets_repeat_in_the_query_the_form_and_json(client, request_):
    explanations = client.post("/explain", **request_).json()["explanations"]
    assert [explanation["label"] for explanation in explanations] == ["goldfish", "tench"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"topk": 2}, "'topk'; did you mean 'top_k'"),
        ({"colour": ""}, "'colour'"),
        ({"top_k": 11}, "top_k"),
        ({"top_k": "many"}, "top_k"),
        ({"top_k": 2, "target": 0}, "give only one"),
        ({"target": list(range(11))}, "at most 10"),
        ({"target": "tenchh"}, "tench'"),
        ({"target": 1000}, "0 to 999"),
        ({"interventions": "maybe"}, "interventions"),
        ({"model": "vit_b16"}, "use tiny"),
        ({"model": "../x"}, "use tiny"),
        ({"bank": "../tiny/first"}, "first"),
        ({"method": "lemon"}, "token_cx"),
        ({"format": "gif"}, "json, png, "),
    ],
)
def test_a_bad_option_is_named_wherever_it_is_given(client, options, words):
    for request in (
        {"content": PHOTO, "params": options},
        {"files": {"image": PHOTO}, "data": options},
        {"json": {"image_base64": ENCODED, **options}},
    ):
        assert_problem(client.post("/explain", **request), 422, "invalid_option", words)


def test_an_option_with_two_values_is_refused(client):
    response = client.post("/explain?top_k=2", files={"image": PHOTO}, data={"top_k": 3})
    assert_problem(response, 422, "invalid_option", "two values")


def test_a_label_that_fits_two_classes_lists_both(client):
    response = client.post("/explain?target=crane", content=PHOTO)
    assert_problem(response, 422, "ambiguous_class", "134")
    assert "517" in response.text


def test_a_phone_photo_is_explained_upright(client):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = picture().transpose(Image.Transpose.ROTATE_90)
    answer = explain(client, encode(stored, exif=exif))
    assert answer["image"] == {"width": 150, "height": 100}
    assert answer["explanations"] == explain(client, encode(picture()))["explanations"]
    assert explain(client, encode(stored, "JPEG", exif=exif))["image"] == answer["image"]


def test_a_16_bit_png_gives_the_answer_of_its_8_bit_twin(client):
    grey = picture().convert("L")
    deep = Image.fromarray(np.array(grey).astype(np.uint16) * 257)
    expected = explain(client, encode(grey))["explanations"]
    assert explain(client, encode(deep))["explanations"] == expected


@pytest.mark.parametrize("format_", ["json", "png"])
@pytest.mark.parametrize("size", [(1, 1), (64, 64)])
def test_a_plain_grey_photo_is_answered(client, size, format_):
    data = encode(Image.new("RGB", size, "grey"))
    response = client.post("/explain", content=data, params={"format": format_})
    assert response.status_code == 200


def test_flat_maps_are_zero_with_a_warning(settings, tiny):
    from safetensors.torch import load_file, save_file

    path = settings.home / "models" / "tiny" / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["head.weight"].zero_()  # no gradient, so no evidence
    save_file(weights, path)
    make_bank(settings.home, tiny, "first")
    with serving(settings) as client:
        for target in ("tench", "church"):
            answer = explain(client, PHOTO, target=target, interventions=True)
            assert not saliency(answer).any()
            assert {c["share"] for c in answer["explanations"][0]["concepts"]} == {0}
            assert answer["warnings"]
        assert client.post("/explain?format=png", content=PHOTO).status_code == 200


def test_every_ordinary_file_is_answered(client, data):
    files = [p for p in (data / "formats").glob("*/*") if p.parent.name != "LICENSES"]
    assert files
    for path in files:
        response = client.post("/explain", files={"image": path.read_bytes()})
        assert response.status_code == 200, (path, response.text)


def test_a_running_server_follows_an_activation(settings, tiny):
    def bank_used(**options):
        return explain(client, PHOTO, target=0, **options)["explanations"][0]["bank"]

    with serving(settings) as client:
        assert bank_used() is None
        make_bank(settings.home, tiny, "first")
        assert bank_used()["name"] == "first"
        second = make_bank(settings.home, tiny, "second", rank=5)
        assert bank_used() == {"name": "second", "sha256": second.sha256, "rank": 5, "block": 2}
        assert bank_used(bank="first")["rank"] == 3
        assert client.get("/models").json()["models"][0]["active_bank"] == "second"


def test_callers_at_once_each_get_their_own_answer(client):
    def ask(seed):
        return explain(client, encode(picture(seed, (90 + seed, 70))), target=seed % 2)

    alone = [ask(seed) for seed in range(24)]
    with ThreadPoolExecutor(24) as pool:
        together = list(pool.map(ask, range(24)))

    assert len({saliency(answer).tobytes() for answer in alone}) > 12
    for one, other in zip(alone, together, strict=True):
        assert one["image"] == other["image"]
        np.testing.assert_allclose(saliency(one), saliency(other), atol=5e-3)


@pytest.mark.slow
def test_requests_leave_no_objects_behind(client):
    def objects_after(rounds):
        for seed in range(rounds):
            data = encode(picture(seed))
            client.post("/explain", files={"image": data}, data={"target": seed % 3})
            client.post("/explain?format=png", content=data)
            client.post("/explain", content=data[:200])
            client.post("/explain?bank=none", content=data)
        gc.collect()
        return len(gc.get_objects())

    # A leak grows in every stretch. A thread pool or a cache grows once, at a time of its choosing.
    counts = (objects_after(5) for _ in range(8))
    assert any(after - before < 5 for before, after in pairwise(counts))

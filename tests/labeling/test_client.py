import asyncio
import io
import json
import subprocess
import sys
import time
from email.utils import formatdate

import numpy as np
import pytest
from PIL import Image

import tokencx
from tests.api.support import encode, picture
from tests.labeling.support import answer_with, blob, scripted
from tokencx.client import inputs
from tokencx_core.errors import InvalidOption, NotAnImage, NotFound, QueueFull, ServerUnreachable

PHOTO = encode(picture())
ANSWER = 200, {}, answer_with(concepts=False).model_dump_json().encode()


def busy(retry_after):
    problem = {"type": "", "title": "", "status": 429, "code": "queue_full", "detail": "Full."}
    return 429, {"Retry-After": retry_after}, json.dumps(problem).encode()


@pytest.fixture(params=["sync", "async"])
def call(request):
    """Makes one call through a new client of either kind."""

    def call(url, method, *arguments, client=(), **options):
        async def twin():
            async with tokencx.AsyncClient(url, **dict(client)) as opened:
                return await getattr(opened, method)(*arguments, **options)

        if request.param == "async":
            return asyncio.run(twin())
        with tokencx.Client(url, **dict(client)) as opened:
            return getattr(opened, method)(*arguments, **options)

    return call


def test_an_answer_has_arrays_regions_and_a_picture(call, url):
    answer = call(url, "explain", PHOTO, target=np.int64(0))
    fins = answer.explanations[0].concepts[0]
    assert (fins.name, fins.heatmap.dtype) == ("fins", np.float32)
    np.testing.assert_allclose(fins.heatmap, blob(0.95, 0.95, 0.1), atol=1e-6)
    assert [r.label for r in answer.regions(regions="concepts", refine="none")] == [
        "fins",
        "tench concept 0",
    ]
    served = Image.open(io.BytesIO(call(url, "export", PHOTO, "png", target=0)))
    np.testing.assert_array_equal(answer.picture(), served)
    assert "heatmap" not in repr(answer)
    again = tokencx.Answer.model_validate_json(answer.model_dump_json())
    np.testing.assert_array_equal(again.explanations[0].concepts[0].heatmap, fins.heatmap)


def test_an_answer_from_json_is_drawn_on_the_photo_that_it_is_given(url, tmp_path):
    (path := tmp_path / "fish.png").write_bytes(PHOTO)
    with tokencx.Client(url) as client:
        served = Image.open(io.BytesIO(client.export(path, "png", target=0)))
        loaded = tokencx.Answer.model_validate_json(client.export(path, "json", target=0))

    for photo in (path, PHOTO, picture(), np.array(picture())):
        np.testing.assert_array_equal(loaded.picture(photo=photo), served)
    for size in ((100, 67), (601, 400)):
        assert loaded.picture(photo=picture().resize(size)).size == served.size
    with pytest.raises(InvalidOption, match="100 x 150, but the answer is for one of 150 x 100"):
        loaded.picture(photo=picture().transpose(Image.Transpose.ROTATE_90))
    with pytest.raises(tokencx.TokencxError, match=r"picture\(photo="):
        loaded.picture()
    assert loaded._repr_png_() is None  # a notebook then shows its text


def test_the_other_routes(call, url, tmp_path):
    (tmp_path / "fish.png").write_bytes(PHOTO)
    assert (
        json.loads(call(url, "export", tmp_path / "fish.png", "labelme"))["imagePath"] == "fish.png"
    )
    assert [model.active_bank for model in call(url, "models")] == ["first"]
    assert [bank.name for bank in call(url, "banks") if bank.model == "tiny"] == ["first"]
    assert [c.name for c in call(url, "class_detail", "tiny", "Tench").concepts] == [None, "fins"]
    assert call(url, "exemplars", "tiny", 0, concept=1) == []


def test_every_kind_of_input_gives_the_model_the_same_pixels(url, queue, tmp_path, monkeypatch):
    image, path, exif = picture(), tmp_path / "turned.png", Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    array = np.array(image)
    same = [PHOTO, io.BytesIO(PHOTO), path, str(path), Image.open(path), image.convert("CMYK")]
    same += [array, array / 255, array.astype(int), array * np.uint16(257), image.convert("RGBA")]
    with tokencx.Client(url) as client:
        for given in same:
            assert dict(client.explain(given).image) == {"width": 150, "height": 100}
            np.testing.assert_array_equal(queue.asked[-1].pixels, queue.asked[0].pixels)
        monkeypatch.setattr(inputs, "_LOSSLESS_PIXELS", 0)
        client.explain(image)
    np.testing.assert_allclose(queue.asked[-1].pixels, queue.asked[0].pixels, atol=6)


@pytest.mark.parametrize(
    ("image", "options", "error", "words"),
    [
        (np.zeros((3, 20, 20)), {}, NotAnImage, "shape"),
        (np.full((20, 20), -1.5), {}, NotAnImage, "from 0 to 1"),
        (np.full((20, 20), np.nan), {}, NotAnImage, "from 0 to 1"),
        ([1], {}, NotAnImage, "list"),
        ("gone.jpg", {}, NotFound, "gone.jpg"),
        (b"hello", {}, NotAnImage, "JPEG"),
        (PHOTO, {"topk": 2}, InvalidOption, "top_k"),
        (PHOTO, {"target": "unicorn"}, InvalidOption, "unicorn"),
    ],
    ids=range(8),
)
def test_a_mistake_raises_its_own_error(url, image, options, error, words):
    with tokencx.Client(url) as client, pytest.raises(error, match=words):
        client.explain(image, **options)


@pytest.mark.slow
@pytest.mark.parametrize("as_date", [False, True])
def test_a_retry_waits_as_long_as_it_is_told(call, as_date):
    times = []

    def respond(_):
        times.append(time.time())
        told = formatdate(times[0] + 2, usegmt=True) if as_date else "1"
        return ANSWER if times[1:] else busy(told)

    with scripted(respond) as (url, seen):
        answer = call(url, "explain", PHOTO)
    assert times[1] - times[0] >= 1
    assert [request.body for request in seen] == [PHOTO] * 2
    assert answer.explanations[0].saliency.shape == (224, 224)


def test_a_wait_beyond_the_patience_fails_at_once(call):
    with scripted(lambda _: busy("3600")) as (url, seen), pytest.raises(QueueFull):
        call(url, "explain", PHOTO)
    assert len(seen) == 1


@pytest.mark.slow
def test_a_dropped_connection_is_tried_three_times(call):
    with scripted(lambda _: None) as (url, seen), pytest.raises(ServerUnreachable):
        call(url, "explain", PHOTO)
    assert len(seen) == 3


def test_the_key_is_sent_as_bearer(call, monkeypatch):
    with scripted(lambda _: ANSWER) as (url, seen):
        monkeypatch.setenv("TOKENCX_URL", url)
        call(None, "explain", PHOTO)
        monkeypatch.setenv("TOKENCX_API_KEY", "ambient\n")
        call(None, "explain", PHOTO)
        call(None, "explain", PHOTO, client={"api_key": "given"})
    assert [r.headers["authorization"] for r in seen] == [None, "Bearer ambient", "Bearer given"]


@pytest.mark.slow
def test_the_client_loads_no_torch_and_no_server():
    script = "import sys; from tokencx import Client, AsyncClient; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "fastapi", "pyarrow"} & set(modules)

import io
import json
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
from cvat_sdk.masks import decode_mask
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO

from tests.api.support import assert_problem, encode, picture, serving
from tests.labeling.support import answer_with, fill, labeled, overlap
from tokencx_core.exports import coco, cvat, label_studio
from tokencx_core.exports.formats import FORMATS, AnsweredPhoto
from tokencx_core.regions import BYTES_PER_PIXEL, threshold_map
from tokencx_core.schemas.options import ExplainOptions

EXPORTS = [name for name, chosen in FORMATS.items() if chosen.export]
noisy = st.builds(
    lambda width, height, seed: labeled(
        answer_with((width, height), saliency=np.random.default_rng(seed).random((9, 9))),
        threshold=0.3,
    ),
    st.integers(5, 200),
    st.integers(5, 200),
    st.integers(0, 999),
)


def read_coco(content):
    dataset = COCO()
    dataset.dataset = json.loads(content)
    dataset.createIndex()
    return dataset


@given(noisy)
def test_pycocotools_reads_our_mask(photo):
    dataset = read_coco(coco.export([photo], "mask"))
    (annotation,), expected = dataset.anns.values(), photo.regions[0].mask.to_array()
    np.testing.assert_array_equal(dataset.annToMask(annotation), expected)
    rows, columns = np.nonzero(expected)
    assert annotation["area"] == len(rows)
    assert annotation["bbox"] == [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]


def test_coco_keeps_photos_and_categories_apart():
    photos = [
        labeled(answer_with(), "a.jpg", regions="concepts"),
        labeled(answer_with(saliency=np.zeros((2, 2))), "empty.jpg"),
        labeled(answer_with((400, 900), class_id=1), "b/c.jpg", regions="concepts"),
    ]
    dataset = read_coco(coco.export(photos, "polygon"))
    assert len(dataset.cats) == 3
    for image, photo in zip(dataset.imgs.values(), photos, strict=True):
        assert image["file_name"] == photo.name
        for annotation, region in zip(dataset.imgToAnns[image["id"]], photo.regions, strict=True):
            assert dataset.cats[annotation["category_id"]]["name"] == region.label
            assert overlap(dataset.annToMask(annotation) > 0, region.mask.to_array()) > 0.93


@given(noisy)
def test_cvats_sdk_reads_our_mask(photo):
    (mask,) = ElementTree.fromstring(cvat.export([photo], "mask")).iter("mask")
    left, top, width, height = (int(mask.get(k)) for k in ("left", "top", "width", "height"))
    points = [*map(int, mask.get("rle").split(",")), left, top, left + width - 1, top + height - 1]
    size = photo.answer.image
    decoded = decode_mask(points, image_width=size.width, image_height=size.height)
    np.testing.assert_array_equal(decoded, photo.regions[0].mask.to_array())


def test_a_name_stays_text_in_xml():
    photo = labeled(answer_with(), 'é"><b>&\x01\udcff.jpg')
    image = ElementTree.fromstring(cvat.export([photo], "box")).find("image")
    assert image.get("name") == 'é"><b>&\ufffd\ufffd.jpg'


def test_a_brush_matches_a_stream_worked_by_hand():
    """`make test-label-studio` decodes real masks with Label Studio's own SDK."""
    pixels = np.array([[0] * 20_000 + [1]])
    header = f"{80_004:032b} 00111 0010 0011 0111 1111"
    runs = f"1 11 {65_535:016b} 00000000  1 11 {14_463:016b} 00000000  1 11 {3:016b} 11111111"
    stream = "".join(
        f"{byte:08b}" for byte in label_studio.brush(threshold_map(pixels, 20_001, 1, 0.5))
    )
    assert stream == (header + runs).replace(" ", "").ljust(144, "0")


def test_label_studio_polygons_are_in_percent():
    photo = labeled(answer_with((900, 200)))
    (task,) = json.loads(label_studio.export([photo], "polygon"))
    *polygons, choice = (entry["value"] for entry in task["predictions"][0]["result"])
    drawn = fill([np.multiply(value["points"], (9, 2)) for value in polygons], 900, 200)
    assert overlap(drawn, photo.regions[0].mask.to_array()) > 0.95
    assert choice == {"choices": ["tench"]}


@pytest.mark.parametrize("name", EXPORTS)
def test_a_50_megapixel_photo_stays_within_its_budget(name):
    result = AnsweredPhoto(answer_with((8660, 5774), saliency=np.ones((14, 14))), None)
    tracemalloc.start()
    FORMATS[name].render(result, ExplainOptions())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < BYTES_PER_PIXEL * 50e6


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_takes_a_fine_saliency_without_concepts(name):
    result = AnsweredPhoto(answer_with(concepts=False), picture())
    content = FORMATS[name].render(result, ExplainOptions(regions="concepts"))
    if name == "png":
        Image.open(io.BytesIO(content)).verify()
    else:
        assert b'"tench"' in content


def test_the_route_gives_regions_in_pixels_of_the_upright_photo(settings, queue):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = encode(picture(size=(170, 300)), "JPEG", exif=exif)
    options = {"format": "coco", "target": 0, "regions": "concepts", "file_name": "fish.jpg"}
    with serving(settings, queue) as client:
        dataset = read_coco(client.post("/explain", content=turned, params=options).content)
        for name, value in [
            ("threshold", 0),
            ("threshold", "nan"),
            ("min_area", 5),
            ("shape", "x"),
        ]:
            refused = client.post("/explain", content=turned, params={name: value})
            assert_problem(refused, 422, "invalid_option", name)
        browser = client.post("/explain", content=turned, headers={"accept": "application/xml"})
    assert "explanations" in browser.json()
    assert dataset.imgs[1] == {"id": 1, "file_name": "fish.jpg", "width": 300, "height": 170}
    assert [category["name"] for category in dataset.cats.values()] == ["fins", "tench concept 0"]
    expected = labeled(answer_with(), regions="concepts").regions
    for annotation, region in zip(dataset.anns.values(), expected, strict=True):
        np.testing.assert_array_equal(dataset.annToMask(annotation), region.mask.to_array())


@pytest.mark.parametrize(
    ("uploaded", "options", "expected"),
    [("été 1.png", {}, "été 1.png"), ("a.png", {"file_name": "b.png"}, "b.png")],
)
def test_an_export_names_the_uploaded_file_unless_told_otherwise(
    settings, queue, uploaded, options, expected
):
    files, params = {"image": (uploaded, encode(picture()))}, {"format": "coco"} | options
    with serving(settings, queue) as client:
        dataset = read_coco(client.post("/explain", files=files, params=params).content)
    assert dataset.imgs[1]["file_name"] == expected

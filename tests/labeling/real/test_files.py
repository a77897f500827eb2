"""LabelMe reads a folder's LabelMe files, and Datumaro its CVAT file."""

import numpy as np
import pytest
from PIL import Image

from tests.api.support import picture
from tests.labeling import own
from tests.labeling.real.tools import needs, run_in
from tests.labeling.support import answer_with, fill, labeled, overlap
from tokencx.cli import main

pytestmark = needs("test-labelme")

LABELME = """
from labelme import utils
from labelme._label_file import read_label_file
shapes = read_label_file(given).shapes  # also opens the photo, and checks its upright size
found = [
    [s["label"], (utils.shapes_to_label((170, 300), [s], {s["label"]: 1})[0] > 0).tolist()]
    for s in shapes
]
"""
DATUMARO = """
import datumaro
dataset = datumaro.Dataset.import_from(*given)
names = dataset.categories()[datumaro.AnnotationType.label]
(item,) = dataset
found = [
    [names[a.label].name, a.image.tolist() if a.type.name == "mask" else list(a.points)]
    for a in item.annotations
]
"""
REGIONS = labeled(answer_with(), regions="concepts").regions


@pytest.fixture
def export(url, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = tmp_path / "out/images/turned.jpg"  # where Datumaro looks for it
    photo.parent.mkdir(parents=True)
    picture(size=(170, 300)).save(photo, exif=exif)

    def export(name, shape):
        command = ["explain", str(photo), "--out", str(tmp_path / "out")]
        options = ["--target=0", "--regions=concepts", f"--format={name}", f"--shape={shape}"]
        assert main([*command, *options, "--url", url]) == 0
        return tmp_path / "out"

    return export


@pytest.mark.parametrize(("shape", "least"), [("mask", 1), ("polygon", 0.9), ("box", 0.7)])
def test_labelme_draws_our_regions(export, shape, least):
    found = run_in("labelme", LABELME, str(export("labelme", shape) / "labelme/turned.json"))
    for (label, pixels), region in zip(found, REGIONS, strict=True):
        assert label == region.label
        assert overlap(np.array(pixels), region.mask.to_array()) >= least


@pytest.mark.parametrize("shape", ["mask", "polygon", "box"])
def test_datumaro_imports_the_cvat_file(export, shape):
    found = run_in("labelme", DATUMARO, [str(export("cvat", shape) / "tokencx-cvat.xml"), "cvat"])
    for (label, value), region in zip(found, REGIONS, strict=True):
        assert label == region.label
        if shape == "mask":
            np.testing.assert_array_equal(value, region.mask.to_array())
        elif shape == "polygon":
            assert overlap(fill([value], 300, 170), region.mask.to_array()) > 0.9
        else:
            assert tuple(value) == region.mask.box


def test_both_find_the_marks_of_a_model_that_crops(own_url, tmp_path):
    photo = tmp_path / "out/images/marked.png"
    photo.parent.mkdir(parents=True)
    own.marked().save(photo)
    options = ["--concepts", own.SAVED, "--threshold=0.5", "--format=labelme,cvat"]
    out = tmp_path / "out"
    assert main(["explain", str(photo), "--out", str(out), "--url", own_url, *options]) == 0
    for found in (
        run_in(
            "labelme", LABELME.replace("170, 300", "240, 600"), str(out / "labelme/marked.json")
        ),
        run_in("labelme", DATUMARO, [str(out / "tokencx-cvat.xml"), "cvat"]),
    ):
        assert [label for label, _ in found] == [own.FIRST, own.SAVED]
        for (_, pixels), box in zip(found, (own.RED, own.GREEN), strict=True):
            assert own.covers(pixels, box)

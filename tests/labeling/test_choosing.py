"""Which classes get regions, and that a small object is never lost, through every interface."""

import base64
import json
import pickle

import httpx
import numpy as np
import pytest

from tests.api.support import assert_problem, encode, picture
from tests.labeling.support import answer_with, blob, outlined
from tokencx import Answer, Client
from tokencx.cli import main
from tokencx_core.errors import UnknownClass
from tokencx_core.regions import find_regions
from tokencx_core.schemas.options import RegionOptions

PHOTO = encode(picture())
# The server sees a goldfish at 60 %, a tench at 30 % and a hen at 1 %.
CHOICES = [
    ({}, {"goldfish", "tench"}),
    ({"min_probability": 0}, {"goldfish", "tench", "hen"}),
    ({"min_probability": 0.5}, {"goldfish"}),
    ({"classes": "Tinca tinca"}, {"tench"}),
    ({"classes": "8", "min_probability": 0.01}, {"hen"}),
]


def labels(answer, **options):
    return [region.label for region in find_regions(answer, RegionOptions(**options))]


def own(label, probability=0.9, activation="softmax"):
    """The answer of a model with its own labels, whose top class is `label`."""
    answer, named = answer_with(), {"synset": "", "label": label, "probability": probability}
    changed = {
        field: [getattr(answer, field)[0].model_copy(update=named)]
        for field in ("explanations", "predictions")
    }
    return answer.model_copy(update=changed | {"activation": activation})


@pytest.mark.parametrize("regions", ["object", "concepts"])
@pytest.mark.parametrize("outline", ["a speck", "empty", "none"])
def test_a_spot_of_60_pixels_in_a_12_megapixel_photo_gets_a_region(outline, regions):
    spot = blob(730 / 4000, 2230 / 3000, 0.003, side=112)
    answer = answer_with((4000, 3000), saliency=spot)
    concept = answer.explanations[0].concepts[0].model_copy(update={"heatmap": spot.tolist()})
    found = answer.explanations[0].model_copy(update={"concepts": [concept]})
    answer = answer.model_copy(update={"explanations": [found]})
    if outline != "none":
        pixels = np.zeros((384, 512), bool)
        pixels[282:289, 90:97] = outline == "a speck"
        answer = outlined(answer, pixels)
    (region,) = find_regions(answer, RegionOptions(regions=regions))
    x0, y0, x1, y1 = region.mask.box
    assert 600 < x0 <= 730 < x1 < 860 and 2100 < y0 <= 2230 < y1 < 2360
    assert not labels(answer, regions=regions, min_area=0.01)  # the user's own limit holds


@pytest.mark.parametrize("label", ["good", "OK", "No Finding", "no_defect", "not cracked"])
def test_a_class_that_means_nothing_is_there_is_drawn_only_when_named(label):
    assert labels(own(label)) == []
    assert labels(own(label), classes=[label.upper()]) == [label]


@pytest.mark.parametrize("label", ["goods train", "notebook", "nodule", "abnormal", "passport"])
def test_a_label_that_only_resembles_such_a_class_is_drawn(label):
    assert labels(own(label)) == [label]


def test_an_unsure_top_class_is_drawn_unless_classes_are_judged_alone():
    assert labels(own("crack", 0.02)) == labels(own("crack", 0.6, "sigmoid")) == ["crack"]
    assert labels(own("crack", 0.3, "sigmoid")) == []


@pytest.mark.parametrize(("options", "drawn"), CHOICES)
def test_every_interface_draws_the_same_classes(url, tmp_path, options, drawn):
    def categories(coco):
        return {category["name"] for category in json.loads(coco)["categories"]}

    with Client(url) as client:
        assert categories(client.export(PHOTO, "coco", top_k=3, refine="none", **options)) == drawn
        answer = client.explain(PHOTO, top_k=3, refine="none")
    assert {region.label for region in answer.regions(**options)} == drawn

    (photo := tmp_path / "a.png").write_bytes(PHOTO)
    line = f"explain {photo} --url {url} --out {tmp_path}/out --format coco --top-k 3 --refine none"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert main([*line.split(), *flags]) == 0
    assert categories((tmp_path / "out/tokencx-coco.json").read_bytes()) == drawn

    attributes = " ".join(f'tokencx_{name}="{value}"' for name, value in options.items())
    offered = "".join(f'<Label value="{name}"/>' for name in ("goldfish", "tench", "hen"))
    config = f"""<View><Image name="i" value="$image" tokencx_top_k="3" tokencx_refine="none"
        {attributes}/><RectangleLabels name="r" toName="i">{offered}</RectangleLabels></View>"""
    task = {"data": {"image": f"data:image/png;base64,{base64.b64encode(PHOTO).decode()}"}}
    body = {"label_config": config, "tasks": [task]}
    (result,) = httpx.post(f"{url}/label-studio/predict", json=body).json()["results"]
    assert {entry["value"]["rectanglelabels"][0] for entry in result["result"]} == drawn


def test_a_mistyped_class_is_an_error_and_not_an_empty_export(url, tmp_path, capsys):
    refused = httpx.post(f"{url}/explain?format=coco&classes=tnech", content=PHOTO)
    assert_problem(refused, 422, "invalid_option", "tench")
    (photo := tmp_path / "a.png").write_bytes(PHOTO)
    line = f"explain {photo} --url {url} --out {tmp_path}/out --format coco --classes tnech"
    assert main(line.split()) == 1 and "tench" in capsys.readouterr().err
    for answer in (answer_with(), own("crack")):
        with pytest.raises(UnknownClass):
            Answer.model_validate_json(answer.model_dump_json()).regions(classes="tnech")


def test_an_answers_regions_are_those_of_the_export_or_it_warns(url, queue):
    queue.outline = np.zeros((100, 150), np.uint8)
    queue.outline[20:60, 30:70] = 255
    with Client(url) as client:
        (exported,) = json.loads(client.export(PHOTO, "coco"))["annotations"]
        answer, unused = client.explain(PHOTO), client.explain(PHOTO)
        assert [region.mask.box for region in answer.regions()] == [(30, 20, 70, 60)]
        assert answer.regions()[0].mask.area == exported["area"]
        assert answer.regions(refine="none")[0].mask.area != exported["area"]
        assert len(queue.asked) == 4  # the outline was fetched once
        copy = pickle.loads(pickle.dumps(unused))  # noqa: S301 (it was pickled just now)
    for without in (unused, copy):
        with pytest.warns(UserWarning, match="rougher than an export"):
            assert without.regions()

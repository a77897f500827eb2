"""The function, loaded by cvat-cli's loader and run by the SDK's driver on a stand-in task."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from cvat_cli._internal.common import FunctionLoader
from cvat_sdk.auto_annotation import driver
from cvat_sdk.masks import decode_mask

from tests.api.support import picture
from tests.labeling import own
from tests.labeling.support import answer_with, fill, labeled, overlap
from tokencx.adapters import cvat
from tokencx_core.errors import InvalidOption


@pytest.fixture
def annotate(url, monkeypatch):
    return annotator(url, picture(size=(300, 170)), monkeypatch)


def annotator(url, photo, monkeypatch):
    def annotate(labels, parameters, **flags):
        """The label and the shape of all that CVAT would be sent."""
        media = SimpleNamespace(load_image=lambda: photo)
        task = SimpleNamespace(
            labels=[
                SimpleNamespace(id=50 + k, name=name, type="any", attributes=[], sublabels=[])
                for k, name in enumerate(labels)
            ],
            samples=[SimpleNamespace(frame_name="a.jpg", frame_index=0, media=media)],
        )
        monkeypatch.setattr(driver, "TaskDataset", lambda *_, **__: task)
        function = FunctionLoader("tokencx.adapters.cvat", None, {"url": url, **parameters}).load()
        server = Mock()
        driver.annotate_task(server, 1, function, **flags)
        (sent,) = [
            v for call in server.mock_calls for v in call.kwargs.values() if hasattr(v, "shapes")
        ]
        return [(labels[shape.label_id - 50], shape) for shape in sent.shapes]

    return annotate


def test_masks_of_concepts_arrive_pixel_for_pixel(annotate):
    found = annotate(["tench concept 0", "fins"], {"classes": "tench", "regions": "concepts"})
    expected = labeled(answer_with(), regions="concepts").regions
    for (label, shape), region in zip(found, expected, strict=True):
        assert label == region.label
        decoded = decode_mask(shape.points, image_width=300, image_height=170)
        np.testing.assert_array_equal(decoded, region.mask.to_array())


def test_masks_become_polygons_when_cvat_asks(annotate):
    found = annotate(["goldfish"], {}, conv_mask_to_poly=True, allow_unmatched_labels=True)
    drawn = fill([shape.points for _, shape in found], 300, 170)
    assert overlap(drawn, labeled(answer_with()).regions[0].mask.to_array()) > 0.95


@pytest.mark.parametrize(("least", "labels"), [(0.3, ["goldfish", "tench"]), (0.31, ["goldfish"])])
def test_the_confidence_threshold_is_obeyed(annotate, least, labels):
    parameters = {"classes": "0,1", "top_k": 2, "shape": "box"}
    found = annotate(["tench", "goldfish"], parameters, conf_threshold=least)
    assert [label for label, _ in found] == labels
    assert found[0][1].points == list(labeled(answer_with()).regions[0].mask.box)


@pytest.mark.parametrize(("classes", "words"), [("", "classes"), ("hen", "no concepts for 'hen'")])
def test_concepts_need_classes_that_the_bank_holds(annotate, classes, words):
    with pytest.raises(InvalidOption, match=words):
        annotate([], {"regions": "concepts", "classes": classes})


def test_own_labels_and_saved_concepts_land_on_their_marks(own_url, monkeypatch):
    annotate = annotator(own_url, own.marked(), monkeypatch)
    given = {"classes": f"{own.FIRST},2", "concepts": own.SAVED.upper(), "threshold": 0.5}
    found = annotate([own.FIRST, "2: twin", own.SAVED], given)
    assert [label for label, _ in found] == [own.FIRST, own.SAVED]
    for (_, shape), box in zip(found, (own.RED, own.GREEN), strict=True):
        decoded = decode_mask(shape.points, image_width=600, image_height=240)
        assert own.covers(decoded, box)

    found = annotate([f"concept {k}" for k in range(100)], {"model": "bare"}, conf_threshold=0.3)
    assert [label for label, _ in found] == ["concept 42", "concept 0"]


def test_long_labels_stay_apart(own_url, marks):
    own.install(marks.home, own.OWN.model_copy(update={"labels": ("x" * 70, *own.LABELS[1:])}))
    marks.restart()
    names = [label.name for label in cvat.create(own_url, 0, regions="concepts").spec.labels]
    assert [(len(name), name[-9:]) for name in names] == [(64, "concept 0"), (64, "concept 1")]

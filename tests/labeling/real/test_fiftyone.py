"""The adapter in a real FiftyOne, on a real MongoDB."""

import numpy as np
import pytest
from PIL import Image

from tests.api.support import picture
from tests.deploy.cluster import free_port
from tests.labeling import own
from tests.labeling.real.tools import TOOLS, needs, run_in, running
from tests.labeling.support import answer_with, labeled, overlap
from tests.manual import PAGES, blocks, needs_fiftyone

pytestmark = needs("test-fiftyone")

SCRIPT = """
import fiftyone as fo
from fiftyone import ViewField as F
from tokencx.adapters.fiftyone import add_explanations

dataset = fo.Dataset()
dataset.add_samples([fo.Sample(filepath=path) for path in given])
add_explanations(dataset.limit(1), target="tench", regions="concepts")
skipped = add_explanations(dataset.exists("tokencx_class", False), shape="polygon")
dataset.reload()
first, second = dataset.limit(2)
size = 300, 170
found = {
    "skipped": list(skipped),
    "classes": dataset.values("tokencx_class.label"),
    "masks": [
        (d.to_segmentation(frame_size=size).mask > 0).tolist()
        for d in first.tokencx_regions.detections
    ],
    "outline": (second.tokencx_polygons.to_segmentation(frame_size=size).mask > 0).tolist(),
    "heatmap": first.tokencx_heatmap_0.map.tolist(),
    "with_fins": dataset.filter_labels(
        "tokencx_concepts", (F("label") == "fins") & (F("score") > 1.5)
    ).values("filepath"),
    "sorted": dataset.sort_by("tokencx_score_1").values("tokencx_score_1"),
    "fields": list(dataset.get_field_schema(flat=True)),
}
"""
OWN_SCRIPT = """
import fiftyone as fo
from tokencx.adapters.fiftyone import add_explanations

path, saved = given
dataset = fo.Dataset()
dataset.add_sample(fo.Sample(filepath=path))
add_explanations(dataset, prefix="own", concepts=saved, threshold=0.5)
add_explanations(dataset, prefix="bare", model="bare")
dataset.reload()
sample = dataset.first()
found = {
    "masks": {
        d.label: (d.to_segmentation(frame_size=(600, 240)).mask > 0).tolist()
        for d in sample.own_regions.detections
    },
    "heatmaps": [
        sample[name].map.tolist() for name in ("own_heatmap", "own_saved_heatmap_i_green_i_dot")
    ],
    "concepts": [each.label for each in sample.bare_concepts.classifications],
    "fields": list(dataset.get_field_schema()),
}
"""


@pytest.fixture
def in_fiftyone(tmp_path):
    port = free_port()
    (tmp_path / "db").mkdir()
    mongod = [TOOLS / "mongodb/bin/mongod", "--dbpath", tmp_path / "db", "--nounixsocket"]
    env = {
        "FIFTYONE_DATABASE_URI": f"mongodb://127.0.0.1:{port}",
        "FIFTYONE_DO_NOT_TRACK": "true",
        "HOME": str(tmp_path),
    }
    with running([*mongod, "--bind_ip", "127.0.0.1", "--port", port], port, tmp_path / "db.log"):
        yield lambda script, given, url: run_in(
            "fiftyone", script, given, env | {"TOKENCX_URL": url}
        )


def test_a_model_that_crops_and_a_bank_for_all_photos(own_url, tmp_path, in_fiftyone):
    own.marked().save(tmp_path / "a.png")
    found = in_fiftyone(OWN_SCRIPT, [str(tmp_path / "a.png"), own.SAVED], own_url)
    marks = {own.FIRST: own.RED, own.SAVED: own.GREEN}
    for (label, box), heatmap in zip(marks.items(), found["heatmaps"], strict=True):
        assert own.covers(np.array(found["masks"][label]), box)
        stretched = np.array(Image.fromarray(np.uint8(heatmap)).resize(own.SIZE))
        assert own.covers(stretched > 127, box)
    assert found["concepts"] == [f"concept {k}" for k in (42, *range(7))]
    kinds = [name.rpartition("_")[0] for name in found["fields"]]
    assert (kinds.count("bare_score"), kinds.count("bare_heatmap")) == (100, 8)
    assert "bare_class" not in found["fields"]


def test_fiftyone_stores_sorts_and_filters_our_fields(url, tmp_path, in_fiftyone):
    paths = [str(tmp_path / name) for name in ("turned.jpg", "plain.jpg", "gone.jpg")]
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(size=(170, 300)).save(paths[0], exif=exif)
    picture(size=(300, 170)).save(paths[1])
    found = in_fiftyone(SCRIPT, paths, url)

    assert (found["skipped"], found["classes"]) == (paths[2:], ["tench", "goldfish", None])
    concepts = labeled(answer_with(), regions="concepts").regions
    np.testing.assert_array_equal(found["masks"], [region.mask.to_array() for region in concepts])
    whole = labeled(answer_with()).regions[0].mask.to_array()
    assert overlap(np.array(found["outline"]), whole) > 0.93
    heatmap = np.array(found["heatmap"])
    peak = np.unravel_index(heatmap.argmax(), heatmap.shape)
    np.testing.assert_allclose(np.divide(peak, heatmap.shape), (0.4, 0.3), atol=0.04)
    assert (found["with_fins"], found["sorted"]) == (paths[:1], [None, 2, 2])
    assert "tokencx_concepts.classifications.score" in found["fields"]


def test_the_manuals_example_runs(url, tmp_path, in_fiftyone, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    picture().save("photos/a.jpg")
    examples = [each for page in PAGES for each in blocks(page, "python") if needs_fiftyone(each)]
    script = "".join(examples) + 'found = [skipped, strongest.values("tokencx_class.label")]'
    assert in_fiftyone(script, None, url) == [{}, ["tench"]]

"""The adapter in a real FiftyOne, on a real MongoDB."""

import numpy as np
from PIL import Image

from tests.api.support import picture
from tests.labeling.real.tools import TOOLS, free_port, needs, run_in, running
from tests.labeling.support import answer_with, labeled, overlap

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


def test_fiftyone_stores_sorts_and_filters_our_fields(url, tmp_path):
    paths = [str(tmp_path / name) for name in ("turned.jpg", "plain.jpg", "gone.jpg")]
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(size=(170, 300)).save(paths[0], exif=exif)
    picture(size=(300, 170)).save(paths[1])
    port = free_port()
    (tmp_path / "db").mkdir()
    mongod = [TOOLS / "mongodb/bin/mongod", "--dbpath", tmp_path / "db", "--nounixsocket"]
    env = {
        "FIFTYONE_DATABASE_URI": f"mongodb://127.0.0.1:{port}",
        "FIFTYONE_DO_NOT_TRACK": "true",
        "HOME": str(tmp_path),
        "TOKENCX_URL": url,
    }
    with running([*mongod, "--bind_ip", "127.0.0.1", "--port", port], port, tmp_path / "db.log"):
        found = run_in("fiftyone", SCRIPT, paths, env)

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

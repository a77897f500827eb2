import pytest
from PIL import Image

from benchmarks.models import differences
from tokencx_core.errors import DownloadFailed
from tokencx_core.images import Photo
from tokencx_worker.engine.tuned.checked import seeded_pixels


def test_dinov2_small_from_the_hub_equals_transformers():
    image = Image.fromarray(seeded_pixels(1, (300, 451))[0].numpy())
    try:
        found = differences("facebook/dinov2-small", Photo(image, *image.size))
    except DownloadFailed as error:
        pytest.skip(error.detail)

    assert found["tokens"] < 1e-3
    assert found["grey levels"] < 2.5

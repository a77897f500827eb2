import pytest
from PIL import Image

from benchmarks.quality.models import differences
from tokencx_core.images import Photo
from tokencx_worker.engine.tuned.checked import seeded_pixels


@pytest.mark.slow
def test_dinov2_small_from_the_hub_equals_transformers(downloading):
    image = Image.fromarray(seeded_pixels(1, (300, 451))[0].numpy())
    with downloading():
        found = differences("facebook/dinov2-small", Photo(image, *image.size))

    assert found["tokens"] < 1e-3
    assert found["grey levels"] < 2.5

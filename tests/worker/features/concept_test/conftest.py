import numpy as np
import pytest

from tests.worker.features.concept_test import planted


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    """`marked` shows the class. `used`, `unused` and `nothing` are concepts, against `random`."""
    sets = planted.photo_sets(np.random.default_rng(0))
    return planted.write_photos(tmp_path_factory.mktemp("planted"), sets)

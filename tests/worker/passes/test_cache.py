import os
import shutil

import numpy as np
import pytest
import torch

from tokencx_core.errors import TokencxError
from tokencx_worker.passes.cache import PassCache, cache_key
from tokencx_worker.passes.checks import finite

IMAGES = [np.full((4, 4, 3), level, np.uint8) for level in range(10)]


def computed_by(cache, images, setup="model", extras=None):
    """Return the indices that the cache had to compute, after checking every result."""
    computed = []

    def run(missing):
        computed.extend(missing)
        return [{"mean": torch.full((250,), images[at].mean()).float()} for at in missing]

    rows = cache.rows(setup, images, run, extras)
    assert [float(row["mean"][0]) for row in rows] == [image.mean() for image in images]
    return computed


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@pytest.mark.parametrize("on_disk", [False, True])
def test_only_what_differs_in_pixels_setup_or_extra_is_computed(tmp_path, on_disk):
    cache = PassCache(tmp_path if on_disk else None)
    assert computed_by(cache, IMAGES[:2]) == [0, 1]
    assert computed_by(cache, IMAGES[2::-1]) == [0]
    assert computed_by(cache, IMAGES[:1], setup="another model") == [0]
    assert computed_by(cache, IMAGES[:2], extras=[None, "label"]) == [1]


def test_a_damaged_entry_is_computed_again(tmp_path):
    computed_by(PassCache(tmp_path), IMAGES[:1])
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert computed_by(PassCache(tmp_path), IMAGES[:1]) == [0]


def test_a_full_cache_keeps_the_runs_first_entries_and_evicts_earlier_runs(tmp_path):
    cache = PassCache(tmp_path, max_bytes=5000)  # room for four
    computed_by(cache, IMAGES)
    assert computed_by(cache, IMAGES) == [4, 5, 6, 7, 8, 9] and size_of(tmp_path) <= 5000
    later = PassCache(tmp_path, max_bytes=5000)
    assert computed_by(later, [IMAGES[0], *IMAGES[7:]]) == [1, 2, 3]
    assert computed_by(later, [IMAGES[0], *IMAGES[7:]]) == [] and size_of(tmp_path) <= 5000


def test_unused_entries_expire_and_no_other_file_is_ever_deleted(tmp_path):
    (own := tmp_path / "model.safetensors").write_text("the user's")
    cache = PassCache(tmp_path)
    for name in ("used", "unused"):
        cache.put(cache_key(name), {"rows": torch.ones(1)})
    for file in tmp_path.iterdir():
        os.utime(file, (0, 0))
    cache.find(cache_key("used"))
    later = PassCache(tmp_path, max_age=3600)
    assert later.find(cache_key("used")) and not later.find(cache_key("unused"))
    later.clear()
    assert [*tmp_path.iterdir()] == [own]


def test_a_purged_jobs_folder_does_not_come_back(tmp_path):
    cache = PassCache(tmp_path / "job" / "cache")
    shutil.rmtree(tmp_path / "job")
    assert computed_by(cache, IMAGES[:1]) == [0] and not (tmp_path / "job").exists()


def test_large_values_are_finite_although_their_sum_is_not():
    assert finite(large := torch.full((9,), 3e38)) is large
    for bad in (torch.nan, torch.inf):
        with pytest.raises(TokencxError, match="not finite"):
            finite(torch.tensor([1.0, bad]))

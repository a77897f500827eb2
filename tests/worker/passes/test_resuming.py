import os

import pytest
import torch

from tokencx_worker.passes.resuming import TensorCache


def test_a_piece_is_computed_once_and_again_only_if_its_file_is_damaged(tmp_path):
    cache, piece = TensorCache(tmp_path / "cache"), {"rows": torch.arange(6.0).view(2, 3).T}
    cache.get("key", lambda: piece)
    assert torch.equal(cache.get("key", pytest.fail)["rows"], piece["rows"])
    (file,) = cache.folder.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert cache.get("key", lambda: {"rows": torch.tensor(7)})["rows"] == 7


def test_only_pieces_that_were_not_used_of_late_expire(tmp_path):
    cache = TensorCache(tmp_path)
    for key in ("used", "unused"):
        cache.put(key, {"rows": torch.ones(1)})
    for file in tmp_path.iterdir():
        os.utime(file, (0, 0))
    cache.find("used")
    cache.expire(3600)
    assert [file.stem for file in tmp_path.iterdir()] == ["used"]

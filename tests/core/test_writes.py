import sys
from pathlib import Path

import pytest

from tokencx_core.writes import update_atomically, write_atomically

WRITERS = [write_atomically, lambda path, data: update_atomically(path, lambda: data)]


@pytest.mark.parametrize("write", WRITERS)
def test_a_file_that_is_briefly_open_elsewhere_is_replaced_on_windows(write, tmp_path, monkeypatch):
    refusals, replace = [PermissionError()] * 3, Path.replace

    def as_on_windows(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    monkeypatch.setattr(sys, "platform", "linux")
    with pytest.raises(PermissionError):
        write(tmp_path / "job.json", b"new")
    monkeypatch.setattr(sys, "platform", "win32")
    write(tmp_path / "job.json", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]

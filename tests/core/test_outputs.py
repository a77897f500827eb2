import json

import pytest

from tokencx_core.errors import InvalidOption
from tokencx_core.outputs import output_folder

FILES = "report.html", "audit.json"


def write(folder, writer, text):
    with output_folder(folder, writer, FILES):
        (folder / "report.html").write_text(text)


def test_a_users_file_is_never_replaced(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InvalidOption, match=r"report\.html that it did not write"):
        write(tmp_path, "audit", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_task_replaces_its_own_files_and_not_those_of_another_task(tmp_path):
    write(tmp_path, "audit", "first")
    write(tmp_path, "audit", "second")
    with pytest.raises(InvalidOption, match="from the audit task"):
        write(tmp_path, "repair", "third")
    assert (tmp_path / "report.html").read_text() == "second"


def test_a_file_that_was_reserved_and_never_written_is_the_users_again(tmp_path):
    write(tmp_path, "audit", "first")
    (tmp_path / "audit.json").write_text("mine")
    with pytest.raises(InvalidOption, match=r"audit\.json"):
        write(tmp_path, "audit", "second")


def test_a_failed_run_leaves_no_empty_folder(tmp_path):
    with pytest.raises(ZeroDivisionError), output_folder(tmp_path / "out", "audit", FILES):
        raise ZeroDivisionError
    assert not (tmp_path / "out").exists()


def test_a_folder_from_before_the_manifest_is_recognized(tmp_path):
    (tmp_path / "audit.json").write_text(json.dumps({"suspects": [], "bank_sha256": "0"}))
    (tmp_path / "report.html").write_text("earlier")
    with pytest.raises(InvalidOption):
        write(tmp_path, "repair", "other")
    write(tmp_path, "audit", "new")
    assert (tmp_path / "report.html").read_text() == "new"

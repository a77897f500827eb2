"""URLs as paths and as image roots. No test here opens a connection."""

import posixpath
from pathlib import Path

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokencx_core.datasets import list_photos, read_dataset
from tokencx_core.errors import InvalidOption, InvalidSetting
from tokencx_core.roots import places_under
from tokencx_core.schemas.audit import AuditOptions
from tokencx_core.settings import Settings, load_settings
from tokencx_core.storage.buckets import as_path, joined

STEPS = ["..", ".", "", "team", "team2", "b", "*", "%2e%2e", "..\\", "s3:", "a?versionId=1"]


@given(
    st.sampled_from(["", "/", "s3://", "s3://b/", "s3://b/team/"]),
    st.lists(st.sampled_from(STEPS), max_size=5),
)
def test_no_text_leads_out_of_a_prefix(start, steps):
    root, text = as_path("s3://b/team"), start + "/".join(steps)
    try:
        places = places_under([root], text)
    except InvalidOption:
        return
    for place in places:
        key = place.url.removeprefix("s3://").replace("%2e", ".").replace("\\", "/")
        assert f"{posixpath.normpath(key)}/".startswith("b/team/")
    if row := joined(root, text):
        assert f"{row.url}/".startswith("s3://b/")


def test_roots_mix_folders_and_urls_and_survive_json(tmp_path, monkeypatch):
    urls = "s3://b/team/, gs://other,sftp://me@files:2222/photos"
    monkeypatch.setenv("TOKENCX_IMAGE_ROOTS", f"{tmp_path},{urls}")
    settings = load_settings()
    again = Settings.model_validate_json(settings.model_dump_json())
    expected = [str(tmp_path), "s3://b/team", "gs://other", "sftp://me@files:2222/photos"]
    assert [*map(str, settings.image_roots)] == [*map(str, again.image_roots)] == expected


def test_a_tasks_option_keeps_its_url():
    options = AuditOptions.parse({"groups": Path("s3://b/groups.csv")})
    assert options.model_dump(mode="json")["groups"] == "s3://b/groups.csv"


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@b/a",
        "s3://key:hun/ter2@b",
        "s3://b/a?Signature=hunter2",
        "zip::s3://hunter2",
    ],
)
def test_a_url_with_a_secret_or_a_chain_is_refused_and_not_repeated(url, monkeypatch):
    monkeypatch.setenv("TOKENCX_IMAGE_ROOTS", url)
    for error, call in {InvalidOption: lambda: as_path(url), InvalidSetting: load_settings}.items():
        with pytest.raises(error) as raised:
            call()
        assert "ter2" not in str(raised.value)


def test_a_table_on_disk_names_no_url_and_its_secrets_go_nowhere(tmp_path):
    (tmp_path / "1.jpg").write_bytes(b"x")
    fsspec.filesystem("memory").pipe("/elsewhere/2.jpg", b"x")
    rows = ["1.jpg", "memory://elsewhere/2.jpg", "memory://me:hunter2@b/3.jpg?Signature=hunter2"]
    (tmp_path / "list.csv").write_text("\n".join(["file,label", *(f"{row},cat" for row in rows)]))
    dataset = read_dataset(tmp_path / "list.csv")
    assert (len(dataset.entries), len(dataset.unreadable)) == (1, 2)
    assert "hunter2" not in repr(dataset)


def test_other_file_systems_are_read_too(tmp_path):
    fsspec.filesystem("memory").pipe({"/set/cat/1.jpg": b"one", "/set/dog/2.jpg": b"two"})
    found = [(e.location, e.labels, e.read()) for e in read_dataset(Path("memory://set")).entries]
    assert found == [
        ("memory://set/cat/1.jpg", ("cat",), b"one"),
        ("memory://set/dog/2.jpg", ("dog",), b"two"),
    ]
    assert as_path(tmp_path.as_uri()) == tmp_path


def test_a_missing_library_or_protocol_is_named(monkeypatch):
    def lacking(protocol):
        raise ImportError("Install s3fs to access S3")

    monkeypatch.setattr(fsspec, "get_filesystem_class", lacking)
    for url, words in {"s3://b/a": "extra `s3`", "s4://b/a": "no protocol s4://"}.items():
        with pytest.raises(InvalidOption, match=words):
            list_photos(as_path(url))

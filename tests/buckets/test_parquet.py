"""Parquet files that hold their images."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.api.support import encode, picture
from tests.buckets.shards import IMAGE, write_shard
from tests.deploy.cluster import class_photos
from tokencx.cli import main
from tokencx_core.datasets import by_label, list_photos, read_dataset
from tokencx_core.errors import DamagedImage, InvalidOption, NotAnImage, NotFound, TooLarge
from tokencx_core.images.files import read_file
from tokencx_core.storage.spool import Spool

IMAGES = [b"a", b"b", b"c"]
PETS = {"label": ["cat", "dog; large, brown"]}


def test_shards_give_labels_splits_and_metadata(tmp_path):
    data, sites = tmp_path / "data", ["north", "south", None]
    write_shard(data / "train-00000-of-00002.parquet", IMAGES, PETS, label=[1, 0, 1], site=sites)
    # Another shard may number its classes in another order.
    write_shard(
        data / "train-00001-of-00002-9f3a.parquet", [b"d"], {"label": ["x", "cat"]}, label=[1]
    )
    write_shard(data / "test-00000-of-00001.parquet", [b"e"], PETS, label=[-1])
    (tmp_path / "README.md").write_text("A dataset card.")

    dataset = read_dataset(tmp_path)

    assert [(e.read(), e.labels, e.split, e.metadata) for e in dataset.entries] == [
        (b"e", (), "test", {}),
        (b"a", ("dog; large, brown",), "train", {"site": "north"}),
        (b"b", ("cat",), "train", {"site": "south"}),
        (b"c", ("dog; large, brown",), "train", {}),
        (b"d", ("cat",), "train", {}),
    ]
    assert dataset.entries[3].relative == "data/train-00000-of-00002.parquet/2"
    assert [len(group.entries) for group in by_label(dataset)] == [2, 2]


def test_the_hubs_converted_layout_has_its_splits_in_folders(tmp_path):
    for split in ("partial-train", "train", "validation"):
        write_shard(tmp_path / "default" / split / "0000.parquet", [b"a"])
    assert [e.split for e in read_dataset(tmp_path).entries] == ["train", "train", "valid"]


@pytest.mark.parametrize(
    ("names", "columns", "expected"),
    [
        ({"labels": ["goldfish", "tench"]}, {"labels": [[0, 1], [], [1]]}, [(1, 0), (), (0,)]),
        ({"kind": ["goldfish", "tench, Tinca tinca"]}, {"kind": [0, 1, 1]}, [(1,), (0,), (0,)]),
        ({}, {"label": [2, 0, None]}, [(2,), (0,), ()]),
        ({"site": ["a", "b"]}, {"site": [0, 0, 1], "class": ["tench"] * 3}, [(0,)] * 3),
        (
            {"coarse": ["sea life"], "fine": ["goldfish", "tench"]},
            {"coarse": [0, 0, 0], "fine": [1, 0, 0]},
            [(0,), (1,), (1,)],
        ),
    ],
)
def test_labels_name_a_models_classes(tmp_path, tiny, names, columns, expected):
    file = write_shard(tmp_path / "a.parquet", IMAGES, names, **columns)
    assert [e.class_ids for e in read_dataset(file, tiny.classes).entries] == expected


def test_imagenets_two_cranes_are_told_apart_by_their_place(tmp_path, tiny):
    names = [", ".join((info.label, *info.aliases)) for info in tiny.classes]
    names[134], names[517] = "crane", "crane2"
    file = write_shard(tmp_path / "a.parquet", IMAGES, {"label": names}, label=[134, 517, 3])
    assert [e.class_id for e in read_dataset(file, tiny.classes).entries] == [134, 517, 3]


def test_what_is_ambiguous_or_broken_is_named(tmp_path):
    two = write_shard(tmp_path / "a.parquet", [b"a"], {"x": ["a"], "y": ["b"]}, x=[0], y=[0])
    beyond = write_shard(tmp_path / "b.parquet", [b"a"], PETS, label=[2])
    cut, pair = tmp_path / "c.parquet", tmp_path / "d.parquet"
    cut.write_bytes(two.read_bytes()[:-20])
    cells = pa.array([{"bytes": b"a"}], IMAGE)
    pq.write_table(pa.table({"left": cells, "right": cells}), pair)
    causes = {two: "column 'x' or", beyond: "row 0 has the label 2", cut: "damaged", pair: "'left'"}
    causes[write_shard(tmp_path / "e.parquet", [])] = "no rows"
    for file, cause in causes.items():
        with pytest.raises(InvalidOption, match=cause):
            read_dataset(file)
    with pytest.raises(TooLarge):
        list_photos(write_shard(tmp_path / "f.parquet", IMAGES), most=2)


def test_a_row_is_read_by_its_path_within_the_limits_and_as_it_is_now(tmp_path):
    file = write_shard(tmp_path / "in" / "a.parquet", [b"first", None, b"third"])
    assert read_file(file / "2" / "any name.jpg", 5, [file.parent]) == b"third"
    for row, roots, error in [
        (0, None, TooLarge),
        (1, None, NotAnImage),
        (3, None, NotFound),
        (2, [tmp_path / "other"], NotFound),
    ]:
        with pytest.raises(error):
            read_file(file / str(row), 4, roots)
    write_shard(file, [b"another first"])
    assert read_file(file / "0", None) == b"another first"
    file.write_bytes(b"no table")
    with pytest.raises(DamagedImage):
        read_file(file / "0", None)


def test_a_rows_own_name_is_only_a_name(tmp_path):
    paths = ["../../up.jpg", "C:\\photos\\b.png", "..", "a\nb", None]
    cells = pa.array([{"bytes": b"x", "path": path} for path in paths], IMAGE)
    pq.write_table(pa.table({"img": cells}), file := tmp_path / "a.parquet")
    (tmp_path / "groups.csv").write_text("file,site\nb.png,north")

    entries = read_dataset(file, groups=tmp_path / "groups.csv").entries

    ends = [entry.relative.removeprefix("a.parquet/") for entry in entries]
    assert ends == ["0/up.jpg", "1/b.png", "2", "3", "4"]
    assert entries[1].metadata == {"site": "north"}


def test_image_files_win_over_shards_beside_them_and_a_folder_may_end_in_parquet(tmp_path):
    write_shard(tmp_path / "train.parquet", IMAGES)
    (tmp_path / "b.parquet" / "1").mkdir(parents=True)
    (tmp_path / "b.parquet" / "1" / "a.jpg").write_bytes(b"file")
    dataset = read_dataset(tmp_path)
    assert [entry.read() for entry in dataset.entries] == [b"file"]
    assert "train.parquet" in dataset.notes[0]


def test_explain_gives_a_row_the_answer_of_its_file(home, tmp_path, capsys):
    photos = class_photos(tmp_path / "photos", 1, 2)
    shard = write_shard(
        tmp_path / "a.parquet", [*sorted(photos.rglob("*.jpg")), encode(picture())[:60]]
    )
    common = ["--model", "tiny", "--home", str(home), "--out", str(tmp_path / "out")]
    assert main(["explain", str(photos), str(shard), *common, "--format", "json"]) == 1
    stamps = [json.loads(line)["stamp"] for line in capsys.readouterr().out.splitlines()]
    assert stamps[2:] == stamps[:2] != []
    assert "a.parquet/2" in (tmp_path / "out" / "tokencx-skipped.csv").read_text("utf-8-sig")


def test_a_full_spool_starts_afresh_but_keeps_one_group_whole():
    spool = Spool(max_bytes=4)
    spool.put([(1, b"abc"), (2, b"def"), (3, b"ghi")])
    assert [*map(spool.get, (1, 2, 3))] == [b"abc", b"def", b"ghi"]
    spool.put([(4, b"j")])
    assert [*map(spool.get, (1, 4))] == [None, b"j"]
    spool.put([(1, b"abc"), (2, b"def")])  # it was needed again, so the spool grows
    spool.put([(5, b"k")])
    assert [*map(spool.get, (1, 4, 5))] == [b"abc", b"j", b"k"]

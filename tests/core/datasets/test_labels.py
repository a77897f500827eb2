"""The reader gives each photo the label that the user meant, or stops and says what is unclear."""

import os

import numpy as np
import pytest

from tokencx_core.classes import both_sides, imagenet_classes, named_classes
from tokencx_core.datasets import (
    Dataset,
    Entry,
    InMemory,
    by_class,
    by_label,
    finding,
    list_photos,
    listing_digest,
    read_dataset,
)
from tokencx_core.errors import InvalidOption, TooLarge
from tokencx_core.exports.spreadsheets import table as spreadsheet

PETS = named_classes(("cat", "dog"))
FOLDERS = "cat/a.jpg cat/b.jpg dog/c.jpg dog/d.jpg"
FLAT = "a.jpg b.jpg c.jpg d.jpg"


def csv(header, *cells, files=FLAT):
    return "\n".join([header, *map(",".join, zip(files.split(), cells, strict=False))]) + "\n"


def ids(root, classes=PETS, **options):
    return [entry.class_id for entry in read_dataset(root, classes, **options).entries]


def notes(root, classes=PETS):
    return " ".join(read_dataset(root, classes).notes)


@pytest.mark.parametrize("photos", [FOLDERS, "0/a.jpg 0/b.jpg 1/c.jpg 1/d.jpg"])
@pytest.mark.parametrize("cell", ["unsure", ""])
def test_one_unknown_label_costs_only_its_own_photo(lay_out, photos, cell):
    root = lay_out(photos, {"labels.csv": csv("file,label", "dog", "dog", "cat", cell)})
    for source in root, root / "labels.csv":
        assert ids(source) == [1, 1, 0, None]
    if cell:
        assert "such as 'unsure'" in notes(root)
        with pytest.raises(InvalidOption, match=r"Relabel .*d\.jpg"):
            by_class(read_dataset(root, PETS), PETS)


@pytest.mark.parametrize("header", ["", "Bild,Klasse"])
def test_a_table_called_labels_wins_over_folders_whatever_its_header(lay_out, header):
    root = lay_out(FOLDERS, {"labels.csv": csv(header, "dog", "dog", "cat", "dog")})
    assert ids(root) == [1, 1, 0, 1]


def test_a_table_above_corrects_the_class_folders_of_the_split_that_is_named(lay_out):
    text = "file,label,site\ntrain/cat/1.jpg,cat,A\ntest/cat/1.jpg,dog,B"
    root = lay_out("train/cat/1.jpg test/cat/1.jpg", {"labels.csv": text})
    (entry,) = read_dataset(root / "test", PETS).entries
    assert (entry.name, entry.class_id, entry.metadata) == ("cat/1.jpg", 1, {"site": "B"})


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("labels.csv", csv("file,label", "dog", "dog,", "cat,x", "cat"), "line 4 has more cells"),
        ("labels.csv", csv("file,label", "dog", '"dog', "cat", "cat"), "line 3 .* not closed"),
        ("labels.csv", csv("file,label,note", 'dog,"x', "dog,", 'cat,"y'), "line 2 .* not closed"),
        ("labels.csv", csv("file,label", '"dog', 'dog"', "cat"), "several rows"),
        ("labels.csv", csv("file,label", "1", "1", "0", "0"), "folders' names or the column"),
        ("labels.csv", "", "lists no photo"),
        ("labels.csv", "file,label", "lists no photo"),
        ("metadata.jsonl", '{"file": "a.jpg", "label": "dog"}\n{"file"', "line 2"),
        ("labels.csv", csv("file,label", "Hund", "Katze", "Katze"), "'cat' by one and 'Hund'"),
        ("labels.csv", csv("file,label", "1", "1", "0", "1"), "folders' names or the column"),
        ("train.csv", csv("file,kind", "dog", "dog", "cat", "dog"), "folders' names or the column"),
        ("labels.csv", "file,label\nold/a.jpg,dog\nolder/b.jpg,dog", "in other folders"),
        ("labels.csv", csv("file,label,label", "cat,dog", "cat,cat"), "Call the right one"),
        ("labels.csv", csv("file,class,labels", "cat,dog", "cat,cat"), "'class' or .* 'labels'"),
        ("labels.csv", "file,label,split\na.jpg,cat,train\na.jpg,dog,val", "different labels"),
    ],
)
def test_a_broken_or_ambiguous_table_never_falls_back_to_the_folders(lay_out, name, text, cause):
    with pytest.raises(InvalidOption, match=cause):
        read_dataset(lay_out(FOLDERS, {name: text}), PETS)


@pytest.mark.parametrize(
    ("name", "text", "note"),
    [
        ("metadata.csv", csv("file,species", "x", "y", "x", "y"), "none of the model's classes"),
        ("metadata.csv", csv("file,site", "0", "1", "0", "1"), "no column of labels"),
        ("metadata.csv", csv("file,ruler,hair", "0,1", "1,0", "1,1", "0,0"), "no heading says"),
        ("fixed.csv", csv("file,label", "dog", "cat", "dog", "dog"), "gives 1 photos other labels"),
        ("classes.csv", "id,name\n0,cat\n1,dog", "names none of these photos"),
    ],
)
def test_a_note_says_why_a_table_gave_no_labels(lay_out, name, text, note):
    root = lay_out(FOLDERS, {name: text})
    assert ids(root) == [0, 0, 1, 1]
    assert note in notes(root)


def test_photos_that_a_table_leaves_out_keep_their_class_folder(lay_out, tmp_path):
    root = lay_out(FOLDERS, {"labels.csv": csv("file,label", "dog")})
    assert ids(root) == [1, 0, 1, 1]
    assert [len(group.entries) for group in by_label(read_dataset(root))] == [1, 3]
    shards = lay_out(
        "0/a.jpg 0/b.jpg 1/c.jpg", {"labels.csv": csv("file,label", "dog")}, tmp_path / "x"
    )
    with pytest.raises(InvalidOption, match="their folder could be their class"):
        read_dataset(shards, PETS)


@pytest.mark.parametrize("start", ["", "data/", "/old/disk/", "D:\\sets\\"])
def test_rows_of_other_splits_are_not_given_to_photos_of_the_same_name(lay_out, start):
    rows = [f"{start}{name}" for name in ("train/cat/1.jpg", "test/cat/1.jpg", "train/dog/1.jpg")]
    boxes = csv("file,x0,y0,x1,y1", "0,0,5,5", "0,0,6,6", "0,0,7,7", files=" ".join(rows))
    labels = csv("file,label", "cat", "dog", "cat", files=" ".join(rows))
    root = lay_out("test/cat/1.jpg test/dog/1.jpg", {"b.csv": boxes, "test/labels.csv": labels})
    cat, dog = read_dataset(root / "test", PETS, boxes=root / "b.csv").entries
    assert ([box.corners[2] for box in cat.boxes], dog.boxes) == ([6], [])
    assert (cat.labels, dog.labels) == (("dog",), ("dog",))
    (root / "b.csv").write_text(f"file,x0,y0,x1,y1\n{rows[0]},0,0,5,5")
    with pytest.raises(InvalidOption, match="No photo of"):
        read_dataset(root / "test", boxes=root / "b.csv")


def test_a_column_of_splits_tells_bare_names_apart(lay_out):
    text = "file,label,split\n1.jpg,cat,train\n1.jpg,dog,test"
    root = lay_out("test/1.jpg", {"test/labels.csv": text})
    for source in root, root / "test", root / "test/labels.csv":
        assert [entry.labels for entry in read_dataset(source).entries] == [("dog",)]


def test_voc_files_of_another_split_are_not_used(lay_out):
    sides = "<xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax>"
    voc = f"<annotation><object><bndbox>{sides}</bndbox></object></annotation>"
    files = dict.fromkeys(["voc/train/1.xml", "voc/train/2.xml", "voc/test/2.xml"], voc)
    root = lay_out("test/1.jpg test/2.jpg", files)
    assert [len(e.boxes) for e in read_dataset(root / "test", boxes=root / "voc").entries] == [0, 1]


@pytest.mark.parametrize("row", ["img/001.jpg", "001", "old/1.jpg", "old/img/1.jpg"])
def test_the_row_of_a_deleted_photo_labels_no_other(lay_out, row):
    root = lay_out("img/1.jpg img/2.jpg", {"labels.csv": f"file,label\n{row},cat\nimg/2.jpg,dog"})
    assert ids(root) == [None, 1]
    assert "1 absent photos" in notes(root)


def test_another_suffix_fits_only_a_photo_that_has_no_row_of_its_own(lay_out):
    text = "file,label\na.png,dog\na.jpg,cat\nb.png,dog"
    entries = read_dataset(lay_out("a.jpg b.jpg", {"labels.csv": text})).entries
    assert [entry.labels for entry in entries] == [("cat",), ("dog",)]


def test_a_bare_name_that_two_splits_have_is_refused(lay_out):
    root = lay_out("train/1.jpg test/1.jpg", {"labels.csv": "file,label\n1.jpg,cat"})
    with pytest.raises(InvalidOption, match=r"could be test/1\.jpg or train/1\.jpg"):
        read_dataset(root)


def test_a_row_is_compared_with_one_photo_however_often_its_name_repeats(lay_out, monkeypatch):
    names, fits, calls = [f"c{n}/0.jpg" for n in range(60)], finding._fits, []
    text = "file,label\n" + "".join(f"{name},{name[:-6]}\n" for name in names)
    monkeypatch.setattr(finding, "_fits", lambda *args: calls.append(args) or fits(*args))
    read_dataset(lay_out(" ".join(names), {"metadata.csv": text}))
    assert len(calls) == len(names)


@pytest.mark.parametrize(
    ("photos", "source"),
    [
        ("2025/03/14/a.jpg 2025/04/01/b.jpg", ""),
        ("2025/03/14/a.jpg 2025/04/01/b.jpg", "2025"),
        ("2025/03/14/a.jpg 2025/03/14/b.jpg", "2025/03/14"),
        ("2025/03/14/a.jpg 2025/03/15/b.jpg", "2025/03"),
        ("cam1/0/a.jpg cam1/1/b.jpg", ""),
        ("cam1/0/a.jpg cam2/1/b.jpg", ""),
    ],
)
def test_dates_and_cameras_are_not_class_indices(lay_out, photos, source):
    assert ids(lay_out(photos) / source, imagenet_classes()) == [None, None]


@pytest.mark.parametrize(
    "photos",
    [
        "0/a.jpg 1/b.jpg",
        "train/0/a.jpg train/1/b.jpg",
        "x/cat/a.jpg y/dog/b.jpg",
        "1/cat/a.jpg 1/dog/b.jpg",
    ],
)
def test_a_class_folder_is_found_by_its_index_or_at_any_depth_by_its_name(lay_out, photos):
    assert ids(lay_out(photos)) == [0, 1]


@pytest.mark.parametrize(
    ("labels", "cells"),
    [
        (("0.0", "0.5", "1.0"), ("0.0", "0.5", "1.0")),
        (("0.0", "0.5", "1.0"), ("0", "0.50", "1")),
        (("EU", "NA", "null"), ("EU", "NA", "null")),
        (("1", "-1", "-"), ("1", "-1", "-")),
    ],
)
def test_a_cell_is_first_of_all_one_of_the_models_labels(lay_out, labels, cells):
    root = lay_out("a.jpg b.jpg c.jpg", {"labels.csv": csv("file,label", *cells)})
    assert ids(root, named_classes(labels)) == [0, 1, 2]


@pytest.mark.parametrize(
    "held", ["PublicTest", "test_ood", "\uff54\uff45\uff53\uff54", "query", ""]
)
def test_only_the_split_called_train_is_trained_on(lay_out, held):
    text = csv("file,label,split", "cat,Training", f"cat,{held}", "dog,train", f"dog,{held}")
    for source in (root := lay_out(FLAT, {"labels.csv": text})), root / "labels.csv":
        groups = by_label(read_dataset(source))
        assert [entry.name for group in groups for entry in group.entries] == ["a.jpg", "c.jpg"]


@pytest.mark.parametrize(
    "table", [{"train.csv": "file,label\na.jpg,cat\nc.jpg,dog"}, {"test.csv": "b.jpg\nd.jpg"}]
)
def test_a_table_of_one_split_divides_class_folders(lay_out, table):
    groups = by_label(read_dataset(lay_out(FOLDERS, table)))
    assert [e.name for group in groups for e in group.entries] == ["cat/a.jpg", "dog/c.jpg"]


def test_a_table_with_unclear_labels_still_lists_photos_to_explain(lay_out):
    root = lay_out(FLAT, {"list.csv": csv("file,class,labels", "cat,dog", "cat,cat")})
    assert [entry.name for entry in list_photos(root / "list.csv").entries] == ["a.jpg", "b.jpg"]


def test_numbered_splits_are_refused_for_training_but_sources_are_not_splits(lay_out):
    cells = "cat,0", "cat,2", "dog,0", "dog,2"
    root = lay_out(FLAT, {"labels.csv": csv("file,label,split", *cells)})
    for source in root, root / "labels.csv":
        assert ids(source) == [0, 0, 1, 1]
        with pytest.raises(InvalidOption, match=r"is called `train`.*'0', '2'"):
            by_label(read_dataset(source))
    lay_out(FLAT, {"labels.csv": csv("file,label,dataset", *cells)})
    assert [len(group.entries) for group in by_label(read_dataset(root))] == [2, 2]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("file,class,label", ("cat,dog", "cat,cat")),
        ("file,label,class_name", ("0,dog", "1,cat")),
        ("file,diagnosis,target", ("x,1", "x,0")),
        ("file,fine_label,age", ("dog,3", "cat,4")),
        ("file,dog,age", ("1,3", "0,4")),
        ("file,cat,dog,male", ("0.0,1.0,1", "1.0,-1.0,1")),
    ],
)
def test_the_column_of_labels_is_found(lay_out, header, cells):
    dataset = read_dataset(lay_out("a.jpg b.jpg", {"train.csv": csv(header, *cells)}), PETS)
    assert [entry.labels for entry in dataset.entries] in ([("dog",), ("cat",)], [("1",), ("0",)])
    assert [entry.class_ids for entry in dataset.entries] == [(1,), (0,)]


def test_an_empty_column_of_labels_is_not_replaced_by_another(lay_out):
    root = lay_out(FLAT, {"labels.csv": csv("file,label,site", ",x", ",x", ",y", ",y")})
    assert not any(entry.labels for entry in read_dataset(root).entries)


def test_a_pasted_table_with_full_width_letters_is_read(lay_out):
    text = "```csv\n" + csv("file,label", "\uff44\uff4f\uff47", "cat", "cat", "dog") + "```\n"
    assert ids(lay_out(FLAT, {"labels.csv": text})) == [1, 0, 0, 1]


def test_a_target_of_1_is_the_high_side_of_a_single_logit(lay_out):
    classes = both_sides("melanoma")
    root = lay_out("a.jpg b.jpg", {"train.csv": "image_name,target\na,1\nb,0"})
    assert [classes[at].label for at in ids(root, classes)] == ["melanoma", "not melanoma"]


def test_a_row_of_zeros_is_a_label_and_a_blank_or_uncertain_row_is_none(lay_out):
    root = lay_out(FLAT, {"train.csv": csv("file,cat,dog", "1,1", "0,0", ",", "0,-1")})
    dataset = read_dataset(root, PETS)
    assert [entry.is_negative for entry in dataset.entries] == [False, True, False, False]
    assert "1 photos have several labels" in dataset.notes[-1]


def test_a_table_that_tokencx_wrote_is_read_back(lay_out):
    labels, files = ("=1+1", "+", "-5", "@home"), ["a.jpg", "-b.jpg", "=c.jpg", "d.jpg"]
    root = lay_out(" ".join(files))
    rows = zip(files, labels, strict=True)
    (root / "metadata.csv").write_bytes(spreadsheet(("file_name", "label"), rows))
    for classes in None, named_classes(labels):
        found = {entry.name: entry.labels for entry in read_dataset(root, classes).entries}
        assert found == {file: (label,) for file, label in zip(files, labels, strict=True)}


def test_the_other_columns_and_a_table_of_groups_become_metadata(lay_out):
    labels = ",file,label,split,Patient ID\n0,a.jpg,cat,train,007\n1,c.jpg,dog,test,"
    groups = "file;label;site\ncat/a.jpg;cat;north\ndog/c.jpg;dog;south\nTotal;;2"
    root = lay_out("cat/a.jpg dog/c.jpg", {"labels.csv": labels, "groups.csv": groups})
    dataset = read_dataset(root, PETS, groups=root / "groups.csv")
    assert [e.metadata for e in dataset.entries] == [
        {"Patient ID": "007", "site": "north"},
        {"site": "south"},
    ]
    assert (dataset.columns, len(dataset.notes)) == (["Patient ID", "site"], 1)


def test_the_digest_follows_the_content_and_not_the_place(lay_out, tmp_path):
    def digest(folder, content):
        root = lay_out("", {"cat/a.bmp": content, "dog/b.bmp": "BM00"}, tmp_path / folder)
        return listing_digest(by_label(read_dataset(root)))

    assert digest("mon", "BM01") == digest("copy", "BM01") != digest("tue", "BM02")


def test_an_image_in_memory_is_an_entry_like_any_other():
    image = np.zeros((2, 2, 3))
    entry = Entry(InMemory("data[0]", lambda: image, lambda: "abc"), "0", ("cat",))
    (cats,) = by_class(Dataset.in_memory([entry]), PETS)
    assert (cats.entries[0].source.load() is image, entry.digest()) == (True, "abc")
    with pytest.raises(InvalidOption, match=r"data\[0\] is in memory"):
        entry.read()


@pytest.mark.parametrize("name", ["list.csv", "list.parquet"])
def test_a_list_that_is_too_long_is_refused_before_its_photos_are_sought(lay_out, name):
    files = [f"{n}.jpg" for n in range(200)]
    content = "\n".join(files) if name == "list.csv" else [{"file": file} for file in files]
    with pytest.raises(TooLarge, match="over 100 rows"):
        list_photos(lay_out("", {name: content}) / name, most=100)


@pytest.mark.parametrize("option", ["boxes", "masks", "keypoints", "groups", "listing"])
def test_with_roots_no_table_is_read_through_a_link_or_from_a_pipe(lay_out, option):
    root = lay_out("in/a.jpg", {"out/a.xml": "<secret/>", "out/t.csv": "secret"})
    (root / "in/link.txt").symlink_to(root / "out/t.csv")
    os.mkfifo(root / "in/pipe.txt")
    (root / "in/voc").mkdir()
    (root / "in/voc/more").symlink_to(root / "out")
    causes = {"link.txt": "leads outside", "pipe.txt": "not a regular file"}
    for name, cause in (causes | ({"voc": "leads outside"} if option == "boxes" else {})).items():
        with pytest.raises(InvalidOption, match=cause):
            read_dataset(root / "in", roots=[root / "in"], **{option: root / "in" / name})


@pytest.mark.parametrize(("name", "note"), [("more.zip", "unpack"), ("x.jp2", "convert")])
def test_photos_that_are_passed_over_get_a_note(lay_out, name, note):
    assert note in notes(lay_out(f"{FOLDERS} cat/{name}"))


@pytest.mark.parametrize("seed", range(10))
def test_any_part_of_a_dataset_gets_its_own_rows_although_names_repeat(lay_out, seed):
    rng = np.random.default_rng(seed)
    paths = [f"{s}/{c}/{n}.jpg" for s in ("train", "test") for c in ("cat", "dog") for n in "123"]
    truth = {path: str(rng.choice(["cat", "dog"])) for path in rng.permutation(paths).tolist()}
    start, cut = rng.choice(["", "./", "/mnt/old/", "C:\\old\\"]), rng.choice([None, -4])
    text = "file,label\n" + "".join(f"{start}{path[:cut]},{own}\n" for path, own in truth.items())
    root = lay_out(" ".join(path for path in paths if rng.random() < 0.8), {"labels.csv": text})
    for source in root, root / "train", root / "test", root / "labels.csv":
        for entry in read_dataset(source, PETS).entries:
            assert entry.labels == (truth[entry.path.relative_to(root).as_posix()],)

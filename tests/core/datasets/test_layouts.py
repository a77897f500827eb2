"""Data sets as they are published, each with the photos and labels that it stands for."""

import csv
import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tokencx_core.classes import imagenet_classes, named_classes
from tokencx_core.datasets import by_class, by_label, list_photos, read_dataset, scoped
from tokencx_core.errors import InvalidOption
from tokencx_core.text import printable

PETS = named_classes(("cat", "dog"))
C1, C2, D1, D2 = "c1.jpg", "c2.jpg", "d1.jpg", "d2.jpg"
FLAT = f"{C1} {C2} {D1} {D2}"
ROWS = f"{C1},cat\n{C2},cat\n{D1},dog\n{D2},dog\n"
IDS = ROWS.replace(".jpg", "")
ONE_HOT = f"{C1}, 1, 0, 0\n{C2}, 1, 0, 0\n{D1}, 0, 1, 0\n{D2}, 0, 1, 0\n"
RECORDS = [{"file_name": row[0], "label": row[1]} for row in csv.reader(ROWS.split())]


def under(folder, names=FLAT):
    return " ".join(f"{folder}/{name}" for name in names.split())


FOLDERS = f"cat/{C1} cat/deep/{C2} dog/{D1} dog/{D2}"
HELD = "cat/x.jpg dog/y.jpg"
# The photos, then the tables. Each has c1 and c2 as its training cats, and d1 and d2 as its dogs.
LAYOUTS = {
    "class folders": (f"{FOLDERS} @eaDir/t.jpg cat/@eaDir/t.jpg #recycle/t.jpg", {}),
    "unlabelled": (f"{FOLDERS} Unlabeled/u.jpg", {}),
    "wrapped": (under("archive/images", FOLDERS), {}),
    "splits": (f"{under('train', FOLDERS)} {under('valid', HELD)} test/z.jpg extra/w.jpg", {}),
    "only train": (under("Training", FOLDERS), {}),
    "train and loose photos": (f"{under('train', FOLDERS)} new/z.jpg", {}),
    "doubled splits": (f"{under('seg_train/seg_train', FOLDERS)} {under('seg_test', HELD)}", {}),
    "named splits": (f"{under('pets_train', FOLDERS)} {under('pets_test', HELD)}", {}),
    "hf csv": (FLAT, {"metadata.csv": f"file_name,label\n{ROWS}"}),
    "hf jsonl": (FLAT, {"metadata.jsonl": "".join(f"{json.dumps(r)}\n" for r in RECORDS)}),
    "hf parquet": (FLAT, {"metadata.parquet": RECORDS}),
    "hf splits": (
        f"{under('data/train')} data/test/{C1}",
        {
            "data/train/metadata.csv": f"file_name,label\n{ROWS}",
            "data/test/metadata.csv": f"file_name,label\n{C1},dog",
        },
    ),
    "hf one table over splits": (
        f"{under('train')} test/{C1}",
        {
            "metadata.csv": f"file_name,label\n{under('train', ROWS)} test/{C1},dog".replace(
                " ", "\n"
            )
        },
    ),
    "hf over other folders": (
        f"a/{C1} a/{D1} b/{C2} b/{D2}",
        {"metadata.csv": f"file_name,label\na/{C1},cat\na/{D1},dog\nb/{C2},cat\nb/{D2},dog"},
    ),
    "kaggle ids": (
        f"{under('train_images')} test_images/{C1}",
        {
            "train.csv": f"id_code,diagnosis\n{IDS}",
            "test.csv": "id_code\nc1",
            "sample_submission.csv": "id_code,diagnosis\nc1,dog",
        },
    ),
    "kaggle, the same ids in test": (
        f"{under('train')} test/{C1} test/{D1}",
        {"train_labels.csv": f"id,breed\n{IDS}"},
    ),
    "kaggle, an unknown heading": (under("train/train"), {"trainLabels.csv": f"id,kind\n{IDS}"}),
    "kaggle, one folder and a table a split": (
        under("images", f"{FLAT} v.jpg t.jpg"),
        {"train.csv": f"image,label\n{ROWS}", "val.csv": "image,label\nv.jpg,cat"},
    ),
    "kaggle, heaps": (
        f"ham_part_1/{C1} ham_part_1/{D1} ham_part_2/{C2} ham_part_2/{D2}",
        {"ham.csv": "lesion_id,image_id,dx\n" + "".join(f"L,{row}\n" for row in IDS.split())},
    ),
    "kaggle, with masks": (
        f"{under('images')} {under('masks')}",
        {"train.csv": f"id,label\n{IDS}"},
    ),
    "photos and their masks": (
        f"{under('images')} {under('trimaps', 'a.png b.png')}",
        {"pets.csv": f"file,breed\n{ROWS}"},
    ),
    "a column of splits": (
        f"{FLAT} v.jpg",
        {"data.csv": "file,class,split\n" + ROWS.replace("\n", ",train\n") + "v.jpg,cat,val"},
    ),
    "pandas": (
        FLAT,
        {"labels.csv": ",id,label\n" + "".join(f"{n},{r}\n" for n, r in enumerate(IDS.split()))},
    ),
    "no header": (FLAT, {"labels.csv": ROWS}),
    "german excel": (FLAT, {"labels.csv": f"Bild;Klasse\n{ROWS}".replace(",", ";")}),
    "roboflow": (
        f"{under('train')} train/u.jpg valid/v.jpg test/t.jpg",
        {
            "train/_classes.csv": f"filename, cat, dog, Unlabeled\n{ONE_HOT}u.jpg, 0, 0, 1",
            "valid/_classes.csv": "filename, cat\nv.jpg, 1",
            "test/_classes.csv": "filename, cat, dog\nt.jpg, 0, 1",
        },
    ),
    "folders, and the same as numbers": (
        FOLDERS,
        {"labels.csv": f"file,label\n{ROWS}".replace("cat", "1").replace("dog", "2")},
    ),
    "folders and stray tables": (
        FOLDERS,
        {
            "results.csv": f"file,label\n{C1},dog",
            "metadata.csv": f"file_name,text\n{C1},A cat\n{D1},A dog",
            "train.csv": "\0\1\2",
        },
    ),
}


def grouped(groups):
    return {g.info.label: sorted(entry.path.name for entry in g.entries) for g in groups}


def labels(dataset):
    return {entry.name: entry.labels for entry in dataset.entries}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_classes_with_a_model_and_without(lay_out, name):
    root, expected = lay_out(*LAYOUTS[name]), {"cat": [C1, C2], "dog": [D1, D2]}
    assert grouped(by_label(read_dataset(root))) == expected
    assert grouped(by_class(read_dataset(root, PETS), PETS)) == expected


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("splits", "train"),
        ("roboflow", "train"),
        ("roboflow", "train/_classes.csv"),
        ("kaggle ids", "train_images"),
        ("kaggle ids", "train.csv"),
        ("kaggle, the same ids in test", "train"),
        ("kaggle, the same ids in test", "train_labels.csv"),
        ("kaggle, one folder and a table a split", "images"),
        ("hf one table over splits", "train"),
    ],
)
def test_one_split_or_its_table_may_be_named(lay_out, name, source):
    dataset = read_dataset(lay_out(*LAYOUTS[name]) / source)
    assert grouped(by_label(dataset)) == {"cat": [C1, C2], "dog": [D1, D2]}


def test_the_other_splits_keep_their_own_labels_and_get_none_of_trains(lay_out, tmp_path):
    dataset = read_dataset(lay_out(*LAYOUTS["hf splits"]), PETS)
    found = {entry.name: (entry.split, entry.class_id) for entry in dataset.entries}
    assert (found[f"data/train/{C1}"], found[f"data/test/{C1}"]) == (("train", 0), ("test", 1))
    root = lay_out(*LAYOUTS["kaggle, the same ids in test"], root=tmp_path / "kaggle")
    assert labels(read_dataset(root / "test")) == {C1: (), D1: ()}


def test_with_no_train_split_the_error_says_to_name_one(lay_out):
    root = lay_out(f"{under('val', HELD)} {under('test', HELD)}")
    with pytest.raises(InvalidOption, match=r"name the folder.*test/.* or .*val/"):
        by_label(read_dataset(root))


@pytest.mark.parametrize(
    "names",
    [
        ("bus", "train"),
        ("bus", "car", "test", "train"),
        ("invalid", "valid"),
        ("freight_train", "passenger_train"),
    ],
)
def test_a_class_may_be_called_as_a_split_is(lay_out, names):
    dataset = read_dataset(lay_out(" ".join(f"{name}/a.jpg" for name in names)))
    assert [group.label for group in by_label(dataset)] == list(names)


@pytest.mark.parametrize(
    "text",
    [
        f"cat/{C1}\ncat/deep/{C2}\n\n./dog/{D1}\ndog\\{D2}\n",
        "".join(f"ROOT/{name}\n" for name in FOLDERS.split()),
        "file\n" + FOLDERS.replace(" ", "\n").replace(".jpg", ""),
        ROWS.replace(",", " "),
        ROWS.replace(",", "\t"),
    ],
    ids=["relative", "absolute", "no suffix", "caffe", "tabs"],
)
def test_a_list_of_files_stands_for_those_photos(lay_out, text):
    root = lay_out(f"{FOLDERS} dog/unlisted.jpg")
    (root / "list.txt").write_text(text.replace("ROOT", str(root)))
    assert grouped(by_label(read_dataset(root / "list.txt"))) == {"cat": [C1, C2], "dog": [D1, D2]}


def test_a_list_may_lie_elsewhere_with_paths_from_the_working_folder(lay_out, monkeypatch):
    monkeypatch.chdir(
        lay_out(under("data", FOLDERS), {"lists/a.txt": under("data", FOLDERS).replace(" ", "\n")})
    )
    assert grouped(by_label(read_dataset(Path("lists/a.txt")))) == {
        "cat": [C1, C2],
        "dog": [D1, D2],
    }


def test_tables_that_are_named_are_all_used_whatever_their_split(lay_out):
    root = lay_out(*LAYOUTS["kaggle, one folder and a table a split"])
    dataset = read_dataset([root / "train.csv", root / "val.csv"])
    assert grouped(by_label(dataset))["cat"] == [C1, C2, "v.jpg"]


def test_a_table_beside_a_folder_of_other_photos_does_not_label_them(lay_out):
    root = lay_out(f"{under('images')} {under('production')}", {"train.csv": f"id,label\n{IDS}"})
    assert set(labels(read_dataset(root / "production")).values()) == {()}


def test_ids_that_differ_in_zeros_or_case_find_their_own_photos(lay_out):
    names = ["01", "1", "A", "a"]
    text = "id,label\n" + "".join(f"{name},of {name}\n" for name in names)
    root = lay_out(" ".join(f"{name}.jpg" for name in names), {"train.csv": text})
    if len(os.listdir(root)) < 5:  # noqa: PTH208
        pytest.skip("this file system ignores letter case")
    assert labels(read_dataset(root)) == {f"{name}.jpg": (f"of {name}",) for name in names}


def test_a_listed_photo_that_is_absent_is_reported(lay_out):
    root = lay_out(
        FLAT, {"some.txt": f"{C1}\n# a remark\ngone.jpg\nscan.dcm", "none.txt": "gone.jpg"}
    )
    assert list(list_photos(root / "some.txt").unreadable) == [root / "gone.jpg", root / "scan.dcm"]
    with pytest.raises(InvalidOption, match=r"No photo of .*'gone\.jpg'"):
        list_photos(root / "none.txt")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.csv", "image,labels\na.jpg,cat\nb.jpg,dog cat\nc.jpg,dog"),
        ("train.csv", 'image,labels\na.jpg,cat\nb.jpg,"dog, cat"\nc.jpg,dog'),
        ("train.csv", "Image Index,Finding Labels\na.jpg,cat\nb.jpg,dog|cat\nc.jpg,dog"),
        ("train.csv", "image,label\na.jpg,['cat']\nb.jpg,\"['dog', 'cat']\"\nc.jpg,['dog']"),
        ("train.csv", "image,label\na.jpg,cat\nb.jpg,dog\nb.jpg,cat\nc.jpg,dog"),
        ("train.csv", "StudyUID,dog,cat,patient\na,0,1,p7\nb,1.0,1,p8\nc,1,0,p9"),
        (
            "metadata.jsonl",
            "\n".join(
                json.dumps({"file_name": f"{file}.jpg", "labels": own})
                for file, own in {"a": ["cat"], "b": ["dog", "cat"], "c": ["dog"]}.items()
            ),
        ),
    ],
)
def test_a_photo_may_have_several_labels(lay_out, name, text):
    dataset = read_dataset(lay_out("a.jpg b.jpg c.jpg", {name: text}), PETS)
    assert [entry.class_ids for entry in dataset.entries] == [(0,), (1, 0), (1,)]
    assert grouped(by_class(dataset, PETS)) == {
        "cat": ["a.jpg", "b.jpg"],
        "dog": ["b.jpg", "c.jpg"],
    }
    assert grouped(by_label(dataset)) == {"cat": ["a.jpg"], "dog": ["c.jpg"]}
    assert "several labels are left out, such as b.jpg" in dataset.notes[-1]


def test_a_label_of_several_words_stays_whole(lay_out):
    own = ["golden retriever", "tiger", "shark", "tiger shark", "dog, large", "air hockey"]
    text = "id,labels\n" + "".join(f'{at},"{label}"\n' for at, label in enumerate(own))
    root = lay_out(" ".join(f"{at:04d}.jpg" for at in range(6)), {"train.csv": text})
    assert list(labels(read_dataset(root)).values()) == [(label,) for label in own]


def test_a_table_that_cannot_be_used_is_named_in_the_error(lay_out):
    root = lay_out(FLAT, {"train.csv": f"image,age,mood\n{C1},1,calm\n{D1},2,wild"})
    with pytest.raises(InvalidOption, match=r"train\.csv has no column of labels.*`label`"):
        by_label(read_dataset(root))
    lay_out("", {"train.csv": f"image,label\n{ROWS}", "labels.csv": f"image,label\n{C1},dog"})
    with pytest.raises(InvalidOption, match="different labels; name the right table"):
        read_dataset(root)


@pytest.mark.parametrize("as_table", [False, True])
def test_a_number_is_a_label_before_it_is_an_index(lay_out, as_table):
    classes = named_classes(tuple(sorted(map(str, range(12)))))  # 0, 1, 10, 11, 2, ...
    table = {"labels.csv": "id,label\na,2.0\nb,10\nc,3.00E+00"}
    root = lay_out(*(("a.jpg b.jpg c.jpg", table) if as_table else ("2/a.jpg 10/b.jpg 03/c.jpg",)))
    dataset = read_dataset(root, classes)
    assert {e.path.stem: e.class_id for e in dataset.entries} == {"a": 4, "b": 2, "c": 5}
    assert [group.info.class_id for group in by_class(dataset, classes)] == [2, 4, 5]


def test_a_number_that_no_numbered_class_has_is_not_taken_for_an_index(lay_out):
    classes, root = named_classes(("1", "2", "3")), lay_out("0/a.jpg")
    assert read_dataset(root, classes).entries[0].class_id is None
    with pytest.raises(InvalidOption, match="No class has the label 0"):
        by_class(read_dataset(root, classes), classes)
    assert read_dataset(root, named_classes(("2019", "2020"))).entries[0].class_id == 0


def test_several_roots_are_one_set_and_a_synset_may_start_a_name(lay_out):
    root = lay_out(
        "more/n01440764/a.jpg train/tench/a.jpg ones/n01440764_tench.jpg ones/n01443537_x.jpg"
    )
    classes = imagenet_classes()
    dataset = read_dataset([root / "more", root / "train", root / "ones", root / "train"], classes)
    assert {g.info.class_id: [e.name for e in g.entries] for g in by_class(dataset, classes)} == {
        0: ["more/n01440764/a.jpg", "ones/n01440764_tench.jpg", "train/tench/a.jpg"],
        1: ["ones/n01443537_x.jpg"],
    }


def test_a_seed_takes_the_same_photos_whether_the_root_or_its_split_is_named(lay_out):
    names = [f"{n}.jpg" for n in range(9)]
    root = lay_out(f"{under('train/cat', ' '.join(names))} test/cat/x.jpg")
    expected = sorted(names, key=lambda name: hashlib.sha256(f"7/{name}".encode()).digest())
    for source in root, root / "train":
        (cats,) = by_class(read_dataset(source, PETS), PETS)
        assert [entry.path.name for entry in cats.photos(7)] == expected


def test_a_scope_is_by_class_only_where_a_folder_names_one(lay_out, tmp_path):
    flat = lay_out(*LAYOUTS["hf csv"])
    assert list(grouped(scoped(flat, PETS, None)[1])) == ["all photos"]
    assert list(grouped(scoped(flat, PETS, "classes")[1])) == ["cat", "dog"]
    assert len(scoped(lay_out(FOLDERS, root=tmp_path / "other"), PETS, None)[1]) == 2


@pytest.mark.parametrize("seed", range(25))
def test_any_written_table_gives_back_its_labels(lay_out, seed):
    rng = np.random.default_rng(seed)
    words = ["red fox", "dog, large", 'the "other"', "=1+1", "7", "é", "None"]
    truth = {f"{rng.choice(['', 'a b/'])}cat.{n}.png": str(rng.choice(words)) for n in range(12)}
    root = lay_out("", dict.fromkeys(truth, ""))
    header = list(rng.permutation([rng.choice(["File Name", "image_id"]), "label", "note"]))
    encoding, cut = rng.choice(["utf-8-sig", "utf-16"]), rng.choice([None, -4])
    with (root / "train.csv").open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=str(rng.choice([",", ";", "\t"])))
        writer.writerow(header)
        for name, label in truth.items():
            writer.writerow([{"label": label, "note": "x"}.get(h, name[:cut]) for h in header])
    assert labels(read_dataset(root)) == {name: (label,) for name, label in truth.items()}


def test_an_unreadable_subfolder_is_reported_and_the_rest_is_read(lay_out, monkeypatch):
    root, listdir = lay_out(f"{FOLDERS} locked/x.jpg"), os.listdir

    def refusing(path):  # permissions do not stop root, whom CI may run as
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied")
        return listdir(path)

    monkeypatch.setattr(os, "listdir", refusing)
    dataset = read_dataset(root, PETS)
    assert len(by_class(dataset, PETS)) == 2
    assert "Permission denied" in dataset.unreadable[root / "locked"].detail
    assert len(list_photos(root).entries) == 4
    with pytest.raises(InvalidOption, match="Permission denied"):
        read_dataset(root / "locked")


def test_a_folder_nested_without_end_is_reported_and_the_rest_is_read(tmp_path):
    deep = tmp_path.joinpath(*"a" * 70)
    deep.mkdir(parents=True)
    for folder in (deep, deep.parents[5]):
        (folder / "x.jpg").touch()
    found = list_photos(tmp_path)
    assert [entry.relative for entry in found.entries] == ["a/" * 64 + "x.jpg"]
    assert "more than 64 deep" in found.unreadable[deep.parents[4]].detail


def test_names_that_are_not_utf_8_stay_apart(lay_out):
    root = lay_out(" ".join(os.fsdecode(name) for name in (b"caf\xe9.jpg", b"caf\xe8.jpg")))
    assert list(labels(read_dataset(root))) == [r"caf\xe8.jpg", r"caf\xe9.jpg"]
    assert printable("café".encode().decode("ascii", "surrogateescape")) == "café"  # a C locale


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_is_named_with_its_cure_by_itself_or_in_a_folder(lay_out, tmp_path, kind):
    archive = Path(shutil.make_archive(tmp_path / "downloads/set", kind, lay_out(FLAT)))
    for source in archive, archive.parent:
        with pytest.raises(InvalidOption, match="is an archive; unpack it"):
            read_dataset(source)


@pytest.mark.parametrize("name", ["a.dcm", "study/IM0001", "1.2.840.5"])
def test_dicom_is_named_with_its_cure_whatever_its_suffix(lay_out, name):
    with pytest.raises(InvalidOption, match=r"is DICOM.*convert it"):
        read_dataset(lay_out("notes.txt", {name: "\0" * 128 + "DICM"}))


def test_files_that_are_passed_over_are_named(lay_out):
    with pytest.raises(InvalidOption, match=r"no photos.*\.npy"):
        read_dataset(lay_out("a.npy"))
    assert "1 DICOM files" in read_dataset(lay_out("a.dcm preview.png")).notes[0]


def test_with_roots_no_list_or_table_leads_outside_them(lay_out):
    root = lay_out(f"{under('in')} out/x.jpg", {"labels.csv": f"file,label\n{ROWS}"})
    (root / "in/list.txt").write_text(f"{C1}\n../out/x.jpg\n{root}/out/x.jpg")
    (root / "in/metadata.csv").symlink_to(root / "labels.csv")
    roots = [root / "in"]
    assert list(labels(read_dataset(root / "in/list.txt", roots=roots))) == [C1]
    with pytest.raises(InvalidOption, match="leads outside"):
        read_dataset(root / "in", roots=roots)

import json

import pytest

from tokencx_core.classes import imagenet_classes
from tokencx_core.datasets.class_names import read_labels
from tokencx_core.errors import InvalidOption

LABELS = ["café", "dog, large", "3"]
SAME = {
    "plain.txt": "café\ndog, large\n3\n".encode(),
    "notepad.txt": "café \r\n\r\ndog, large\r\n3".encode("utf-16"),
    "excel.csv": 'café\r\n"dog, large"\r\n3\r\n'.encode("cp1252"),
    "numbered.csv": '1,"dog, large"\n0,café\n2,3\n'.encode("utf-8-sig"),
    "index_last.csv": '"dog, large",1\ncafé,0\n3,2\n'.encode(),
    "spaced.txt": "0 café\n1 dog, large\n2 3\n".encode(),
    "spaced_last.txt": "café 0\n3 2\ndog, large 1\n".encode(),
    "from_one.txt": "1. café\n2. dog, large\n3. 3\n".encode(),
    "pandas.csv": 'index,label\n0,café\n1,"dog, large"\n2,3\n'.encode(),
    "series.csv": ',0\n0,café\n1,"dog, large"\n2,3\n'.encode(),
    "wide.csv": ',name,count,class_id\n0,3,9,2\n1,café,9,0\n2,"dog, large",9,1\n'.encode(),
    "list.json": json.dumps(["café", "dog, large", 3]).encode(),
    "id2label.json": json.dumps({"2": "3", "0": "café", "1": "dog, large"}).encode(),
    "class_to_idx.json": json.dumps({"3": 2, "café": 0, "dog, large": 1}).encode(),
    "label2id.json": json.dumps({"label2id": {"3": "2", "café": "0", "dog, large": "1"}}).encode(),
    "printed.txt": repr(dict(enumerate(LABELS))).encode(),
    "data.yaml": "nc: 3\nnames: ['café', 'dog, large', 3]\n".encode(),
    "coco.yaml": "path: ../x # root\nnames:\n  1: dog, large\n  0: café\n  2: 3\n".encode(),
    "names.txt": "names:\n- café\n- dog, large\n- 3\n".encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(data, name="labels.txt"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_labels(tmp_path / name)

    return read


@pytest.mark.parametrize("name", SAME)
def test_labels_read_alike_however_they_were_saved(read, name):
    assert read(SAME[name], name) == LABELS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"1": ["n01443537", "goldfish"], "0": ["n01440764", "tench"]}', "n01440764 n01443537"),
        ("names: [no, yes, 007]", "no yes 007"),
        ("{'0': 0, '1': 1, '10': 2, '2': 3}", "0 1 10 2"),
    ],
    ids=["keras", "yaml", "numbered folders"],
)
def test_each_label_keeps_its_place_and_spelling(read, text, expected):
    assert read(text) == expected.split()


@pytest.mark.parametrize(
    "text", ["1 star\n2 stars", "class 0\nclass 1", "size=1\nsize=2", "10\n2\n0", "name\nid"]
)
def test_a_number_may_be_part_of_a_label(read, text):
    assert read(text) == text.splitlines()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0,a\nb\n1,c", "'b'"),
        ("1,a\n2,b", "from 0 to 1"),
        ("a,0\nb,0", "from 0 to 1"),
        ('{"0": "a", "2": "b"}', "'1'"),
        ("index,label\n0,a\n1,", "no label for the index 1"),
        (" \n", "is empty"),
        ("names: [a", "cannot be read"),
    ],
)
def test_labels_whose_order_is_in_doubt_are_refused(read, text, cause):
    with pytest.raises(InvalidOption, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("кошка\nсобака\nптица", "cp1251"),  # noqa: RUF001
        ("ねこ\nいぬ\n鳥", "shift_jis"),
        ("niño\npájaro\ncamión", "cp1252"),
        ("小鸟\n苹果\n汽车\n飞机", "gbk"),
    ],
)
def test_a_code_page_is_read(read, text, encoding):
    assert read(text) == read(text.encode(encoding)) == text.split()


@pytest.mark.parametrize("text", ["OK ✅\nNG ❌", "良品\n划痕", "猫\n狗", "maçã\npão", "é", "ж\nщ"])
def test_valid_utf_8_is_never_taken_for_a_code_page(read, text):
    assert read(text) == text.splitlines()


@pytest.mark.parametrize("labels", [["maçã", "leão", "pão"], ["©logo", "±2", "👩‍🔧"]])
def test_json_is_never_taken_for_a_code_page(read, labels):
    assert read(json.dumps(labels, ensure_ascii=False), "labels.json") == labels


@pytest.mark.parametrize("line", ["{0} {1}", "{1} {0}", "{0}: {1}", "{1},{0}", "{1}"])
def test_imagenets_words_keep_their_order_though_some_repeat(read, line):
    words = [info.label for info in imagenet_classes()]
    assert read("\n".join(line.format(*pair) for pair in enumerate(words))) == words


def test_json_in_a_code_page_is_refused(read):
    with pytest.raises(InvalidOption, match="mixed or unknown; save it as"):
        read('["naïve"]'.encode("cp1252"), "labels.json")

import json
import pickle

import pytest
import torch
from safetensors.torch import save_file

from tokencx_core.errors import InvalidOption, UnknownClass
from tokencx_worker.features.tokens.inputs.file import (
    TEST,
    TRAIN,
    VALIDATION,
    read_tokens,
    split_of,
)

TOKENS = torch.arange(4 * 9).view(4, 3, 3) % 7
CODEBOOK = torch.arange(14.0).view(7, 2)
LABELS = torch.tensor([0, 1, 1, 0])
NAMES = ("white doctor", "médecin")


@pytest.fixture
def read(tmp_path):
    def read(**changes):
        parts = {"tokens": TOKENS, "codebook": CODEBOOK, "labels": LABELS}
        parts |= {"concepts": json.dumps(NAMES)} | changes
        tensors = {k: v.contiguous() for k, v in parts.items() if isinstance(v, torch.Tensor)}
        save_file(tensors, tmp_path / "t", {k: v for k, v in parts.items() if isinstance(v, str)})
        return read_tokens(tmp_path / "t")

    return read


@pytest.mark.parametrize(
    "changes",
    [
        *({"tokens": TOKENS.to(kind)} for kind in (torch.uint8, torch.int16, torch.uint16)),
        *({"tokens": TOKENS.to(kind)} for kind in (torch.uint32, torch.uint64, torch.float32)),
        *({"codebook": CODEBOOK.to(kind)} for kind in (torch.half, torch.bfloat16, torch.double)),
        {"tokens": TOKENS.flatten(1)},
        {"tokens": TOKENS.flatten(1), "grid": "3x3"},
        {"tokens": TOKENS[:, None]},
        {"tokens": TOKENS[..., None]},
        {"labels": LABELS[:, None].double()},
        {"labels": LABELS.bool()},
        {"labels": LABELS * 217, "concepts": json.dumps({0: NAMES[0], 217: NAMES[1]})},
        {"concepts": json.dumps({NAMES[1]: 1, NAMES[0]: 0})},
        {"concepts": json.dumps([*NAMES, "unused"], ensure_ascii=False, indent=2)},
        {"concepts": json.dumps([" white doctor ", "me\u0301decin"])},
        {"concepts": str(list(NAMES))},
        {"concepts": str(dict(enumerate(NAMES)))},
        {"concepts": ", ".join(NAMES)},
        {"concepts": "\ufeff" + "\r\n".join(NAMES) + "\r\n\r\n"},
        {"format": "pt", "format_version": "1", "source": "my GAN", "extra": torch.zeros(1)},
    ],
)
def test_every_ordinary_way_of_writing_a_file_reads_the_same(read, changes):
    file = read(**changes)
    assert file.concepts == NAMES
    assert (file.tokens.dtype, file.codebook.dtype) == (torch.int64, torch.float32)
    assert file.tokens.tolist() == TOKENS.tolist()
    assert file.codebook.tolist() == CODEBOOK.tolist()
    assert file.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": "2"}, "format_version is '2'"),
        ({"codebook": None}, "named 'codebook', and has labels, tokens"),
        ({"codebook": CODEBOOK.T}, "'tokens' runs from 0 to 6, outside 0 to 1"),
        ({"codebook": CODEBOOK.log()}, "infinity"),
        ({"tokens": TOKENS - 1}, "from -1"),
        ({"tokens": TOKENS / 2}, "not whole"),
        ({"tokens": (TOKENS * 99).bfloat16()}, "has rounded"),
        ({"tokens": TOKENS[:0]}, "empty"),
        ({"tokens": TOKENS.flatten(1)[:, :8]}, "8 positions"),
        ({"labels": LABELS[:3]}, "each of the 4 images"),
        ({"labels": torch.eye(2)[LABELS]}, "each of the 4 images"),
        ({"labels": LABELS + 1}, "none for label 2"),
        ({"concepts": '["a", "a"]'}, "same name"),
        ({"concepts": '["a", "b"'}, "not a list"),
        ({"concepts": 'names\n["a", "b"]'}, "not a list"),
        ({"concepts": "a, b, c"}, "3 names"),
        ({"photos": '["a.jpg"]'}, "1 names for 4 images"),
        ({"split": LABELS + 2}, "'split' runs"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(read, changes, cause):
    with pytest.raises(InvalidOption, match=cause):
        read(**changes)


def test_a_pickle_is_not_loaded(tmp_path):
    (tmp_path / "t.pt").write_bytes(pickle.dumps({"tokens": [1]}))
    with pytest.raises(InvalidOption, match="no safetensors file"):
        read_tokens(tmp_path / "t.pt")


def test_a_file_comes_back_as_it_was_written(read, tmp_path):
    photos = json.dumps(["a, b.jpg", " c.jpg", "\udcff.jpg", "1"])
    first = read(photos=photos, folder="2024", split=LABELS, labels=torch.tensor([0, 1, -1, 0]))
    first.write(tmp_path / "elsewhere" / "t")
    second = read_tokens(tmp_path / "elsewhere" / "t")
    assert second.digest() == first.digest()
    assert (list(second.photos), second.folder) == (json.loads(photos), tmp_path / "2024")


def test_a_number_names_a_concept_and_not_a_place(read):
    file = read(labels=torch.tensor([1, 5, 7, 1]), concepts=None)
    assert (file.concept("1"), file.concept("7")) == (0, 2)
    with pytest.raises(UnknownClass, match="1, 5, 7"):
        file.concept("2")


def test_a_synset_is_known_by_its_label_too(read):
    file = read(concepts='["n01440764", "n03445777"]')
    assert (file.concept("Golf_Ball"), file.title(0)) == (1, "tench")


def test_a_split_is_even_by_concept_and_keeps_copies_together():
    labels = torch.tensor([0] * 200 + [1] * 3)
    split = split_of(labels, [at // 2 if at < 200 else at for at in range(203)], seed=0)
    assert split[:200].bincount().tolist() == [140, 20, 40]
    assert split[:200:2].tolist() == split[1:200:2].tolist()
    assert sorted(split[200:].tolist()) == [TRAIN, VALIDATION, TEST]

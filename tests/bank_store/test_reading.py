import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.bank_store.published import (
    DEIT,
    ORIG,
    VIT,
    basis_of,
    flip_a_bit,
    write_dataset,
    write_published,
)
from tokencx_bank_store import Exemplar, import_bank, models_in
from tokencx_core.errors import BankExists, InvalidBank


@pytest.fixture
def folder(store):
    return store.home / "banks/vit_b16/theirs"


@pytest.mark.parametrize("rank", [1, 4, 8, 33])
def test_the_published_layout_is_read_as_it_is(store, folder, rank):
    write_published(folder, rank=rank)
    bank = store.verify(VIT, "theirs")
    assert (bank.rank, bank.block, bank.recipe, bank.fingerprint) == (rank, 9, "published", None)
    assert bank.class_ids == (0, 217, 574)
    assert all(np.array_equal(bank.basis(i), basis_of(i, rank)) for i in bank.class_ids)
    assert bank.diagnostics(217) == {"relative_error": 0.5, "gap": None}
    assert (bank.basis(1), bank.exemplars(1), bank.diagnostics(1)) == (None, [], {})


def test_bases_are_a_read_only_memory_map(store, folder):
    write_published(folder)
    array = store.open(VIT, "theirs").basis(0)
    assert not array.flags.writeable
    while not isinstance(array, np.memmap):
        array = array.base
    assert array.filename == folder / "bases.safetensors"


def test_exemplars_are_sorted_and_limited_for_each_concept(store, folder):
    write_published(folder, rank=2)
    bank = store.open(VIT, "theirs")
    assert [(e.concept, e.rank) for e in bank.exemplars(0)] == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert [(e.concept, e.rank) for e in bank.exemplars(0, limit=1)] == [(0, 1), (1, 1)]
    assert bank.exemplars(217, 0, 1) == [
        Exemplar(0, 1, "217_1", "train/217_1.JPEG", 500, 375, 195, 1.0)
    ]


def drop_columns(folder, *columns):
    path = folder / "exemplars.parquet"
    pq.write_table(pq.read_table(path).drop_columns(list(columns)), path)


def test_photo_sizes_are_optional_but_patches_are_not(store, folder):
    drop_columns(write_published(folder), "width", "height")
    assert store.verify(VIT, "theirs").exemplars(0)[0].width is None
    drop_columns(folder, "patch_id")
    with pytest.raises(InvalidBank, match="patch_id"):
        store.verify(VIT, "theirs")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_authors_config_gives_the_block_and_becomes_provenance(store, folder, encoding):
    config = {"schema_version": 1, "block_number": 7, "protocol": "é", "loss": float("nan")}
    (write_published(folder) / "config.json").write_text(json.dumps(config), encoding)
    bank = store.open(VIT, "theirs")
    assert bank.block == 7
    assert bank.config.provenance["published_config"] == config | {"loss": None}


def test_one_folder_a_class_is_read_in_place_and_joined_on_import(store, folder):
    for i in (217, 3):
        write_published(folder / f"class_{i:04d}", (i,), bases=basis_of(i), config={"rank": 8})
    (folder / "class_0003/diagnostics.parquet").unlink()
    for bank in (store.verify(VIT, "theirs"), import_bank(store, VIT, folder, "joined")):
        assert bank.class_ids == (3, 217)
        assert np.array_equal(bank.basis(217), basis_of(217))
        assert [bank.exemplars(i)[0].image_id for i in (3, 217)] == ["3_1", "217_1"]
        assert [bank.diagnostics(i).get("relative_error") for i in (3, 217)] == [None, 0.5]
    assert (bank.folder / "bases.safetensors").is_file()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model_id": "deit_distilled"}, "weights of deit_b16_distilled"),
        ({"model_id": None, "config": {"model_id": "deit_distilled"}}, "weights of deit"),
        ({"config": {"identity": {"pretrained_tag": "augreg_in1k"}}}, "augreg_in1k"),
        ({"config": {"schema_version": 2}}, "format version 2"),
        ({"config": {"format_version": 3}}, "format version 3"),
        ({"config": {"block_number": 0}}, "block in config.json"),
        ({"classes": (1, 1)}, "class 1 is listed twice"),
        ({"classes": (1000,)}, "class 1000"),
        ({"bases": np.ones((3, 384, 8), np.float32)}, "384 channels"),
        ({"bases": np.ones((2, 768, 8), np.float32)}, "for 3 classes"),
        ({"bases": np.ones((3, 768, 8), np.int32)}, "I32"),
        ({"bases": np.full((3, 768, 8), -1, np.float32)}, "negative"),
        ({"bases": np.full((3, 768, 8), np.nan, np.float32)}, "NaN"),
    ],
)
def test_an_unfit_bank_is_refused_with_the_reason(store, folder, options, reason):
    write_published(folder, **options)
    with pytest.raises(InvalidBank, match=reason):
        store.open(VIT, "theirs")


@pytest.mark.parametrize(
    "file", ["bases.safetensors", "exemplars.parquet", "diagnostics.parquet", "config.json"]
)
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_off_file_is_named(store, folder, file, kept):
    data = (write_published(folder, config={}) / file).read_bytes()
    (folder / file).write_bytes(data[: int(kept * len(data))])
    with pytest.raises(InvalidBank, match=file):
        store.open(VIT, "theirs")


@pytest.mark.parametrize(("name", "model_id"), [("copy", "vit"), ("vit_b16", None)])
def test_a_bank_of_the_same_shape_on_other_weights_is_refused(store, tmp_path, name, model_id):
    source = write_published(tmp_path / name, model_id=model_id)
    with pytest.raises(InvalidBank, match=r"weights of vit_b16\.$"):
        import_bank(store, ORIG, source, "wrong")
    assert store.names(ORIG.name) == []


def test_an_import_from_the_dataset_takes_the_models_bank_and_stands_alone(store, tmp_path):
    dataset = write_dataset(tmp_path / "dataset")
    assert models_in(dataset) == ["deit_b16_distilled", "vit_b16"]
    sha256 = import_bank(store, DEIT, dataset, "copy").sha256
    assert f"{sha256}  banks/deit" in (dataset / "checksums/sha256sums.txt").read_text()
    with pytest.raises(BankExists):
        import_bank(store, DEIT, dataset, "copy")
    with pytest.raises(InvalidBank, match="holds banks for deit_b16_distilled, vit_b16"):
        import_bank(store, ORIG, dataset, "copy")
    shutil.rmtree(dataset)
    assert store.verify(DEIT, "copy").class_ids == (1, 2)


@pytest.mark.parametrize("inner", [".", "banks", "banks/vit_b16"])
def test_an_import_is_held_to_the_datasets_checksums(store, tmp_path, inner):
    dataset = write_dataset(tmp_path / "dataset")
    flip_a_bit(dataset / "banks/vit_b16/bases.safetensors")
    with pytest.raises(InvalidBank, match=r"bases\.safetensors does not match"):
        import_bank(store, VIT, dataset / inner, "copy")

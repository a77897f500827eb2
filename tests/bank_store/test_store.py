import errno
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

from tests.bank_store.published import ORIG, VIT, basis_of, flip_a_bit, write_published
from tokencx_bank_store import BankConfig, BankStore, Exemplar, import_bank
from tokencx_core.errors import BankExists, InvalidBank, InvalidOption, TokencxError, UnknownBank

CONFIG = BankConfig(model="vit_b16", rank=8, block=9, fingerprint="abc", provenance={"seed": 0})
EXEMPLAR = Exemplar(7, 1, "é", "tench/é.jpg", 500, None, 3, 0.25)


def add(draft, *class_ids):
    for class_id in class_ids:
        draft.add_class(class_id, basis_of(class_id), [EXEMPLAR], {"error": np.float32(0.5)})


def build(store, name, *class_ids):
    with store.draft(VIT, name, CONFIG) as draft:
        add(draft, *class_ids)
        return draft.finish({"seconds": 2})


def test_a_finished_bank_has_the_published_layout(store):
    bank = build(store, "mine", 217, 0)
    tensors = load_file(bank.folder / "bases.safetensors")
    assert tensors["class_indices"].tolist() == [0, 217]
    assert np.array_equal(tensors["bases"], [basis_of(0), basis_of(217)])
    row = pq.read_table(bank.folder / "exemplars.parquet").to_pylist()[0]
    assert row.items() >= {"model_id": "vit", "synset": "n01440764", "concept_idx": 7}.items()
    assert (
        bank.sha256 == hashlib.sha256((bank.folder / "bases.safetensors").read_bytes()).hexdigest()
    )
    assert bank.exemplars(217) == [EXEMPLAR]
    assert bank.config.provenance == {"seed": 0, "seconds": 2}


def test_diagnostics_of_any_json_type_come_back(store):
    rows = [{"a": 1, "b": {}, "c": [1, "x"], "d": True}, {"a": "x", "b": {"k": 1}, "c": [], "d": 2}]
    with store.draft(VIT, "mine", CONFIG) as draft:
        for class_id, row in enumerate(rows):
            draft.add_class(class_id, basis_of(0), [], row | {"e": float("inf")})
        bank = draft.finish()
    assert [bank.diagnostics(i) for i in (0, 1)] == [row | {"e": None} for row in rows]
    assert bank.exemplars(0) == []


def test_a_killed_build_frees_its_lock_and_resumes(store):
    program = f"""
import os, pathlib, numpy
from tokencx_bank_store import BankConfig, BankStore
from tokencx_core.catalog import BUILT_IN
store, config = BankStore(pathlib.Path({str(store.home)!r})), BankConfig(**{CONFIG.model_dump()})
with store.draft(BUILT_IN["vit_b16"], "mine", config) as draft:
    draft.add_class(5, numpy.ones((768, 8)), [], {{}})
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert store.names("vit_b16") == []
    assert build(store, "mine", 6).class_ids == (5, 6)


def test_a_draft_resumes_only_whole_classes_of_an_equal_config(store):
    with store.draft(VIT, "mine", CONFIG) as draft:
        add(draft, 1, 2)
    os.truncate(next(store.home.rglob("2.safetensors")), 1000)
    with store.draft(VIT, "mine", CONFIG) as draft:
        assert draft.done == {1}
    with store.draft(VIT, "mine", CONFIG.with_provenance({"seed": 1})) as draft:
        assert draft.done == set()
        with pytest.raises(InvalidBank, match="no classes"):
            draft.finish()


def test_a_name_is_taken_while_it_is_built_and_afterwards(store):
    with store.draft(VIT, "mine", CONFIG), pytest.raises(BankExists, match="being written"):
        store.draft(VIT, "mine", CONFIG)
    build(store, "mine", 0)
    with pytest.raises(BankExists, match="never changes"):
        store.draft(VIT, "mine", CONFIG)


@pytest.mark.parametrize("basis", [-basis_of(0), basis_of(0) * np.nan, basis_of(0, rank=4)])
def test_an_unfit_basis_is_refused_at_once(store, basis):
    with store.draft(VIT, "mine", CONFIG) as draft, pytest.raises(InvalidBank, match="class 0"):
        draft.add_class(0, basis, [], {})


def test_a_full_disk_is_a_clear_error_and_loses_nothing(store, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    store.activate(VIT, build(store, "old", 0).name)
    build(store, "other", 0)
    with store.draft(VIT, "new", CONFIG) as draft, monkeypatch.context() as patch:
        add(draft, 1)
        patch.setattr(os, "fsync", full)
        for write in (lambda: add(draft, 2), draft.finish, lambda: store.activate(VIT, "other")):
            with pytest.raises(TokencxError, match="the disk is full"):
                write()
    assert (store.names("vit_b16"), store.active("vit_b16")) == (["old", "other"], "old")
    assert build(store, "new", 3).class_ids == (1, 3)


def test_finishing_never_holds_all_the_bases(store):
    build(store, "imports", 0)
    with store.draft(VIT, "wide", CONFIG.model_copy(update={"rank": 128})) as draft:
        for class_id in range(30):
            draft.add_class(class_id, basis_of(0, 128), [], {})
        tracemalloc.start()
        draft.finish()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 10 * basis_of(0, 128).nbytes


@pytest.mark.parametrize("name", ["", "..", "../x", "a/b", ".hidden", "x" * 65, "a\n"])
def test_a_name_cannot_leave_the_models_folder(store, name):
    store.activate(VIT, build(store, "mine", 0).name)
    with pytest.raises(InvalidOption):
        store.draft(VIT, name, CONFIG)
    with pytest.raises(UnknownBank, match="use one of mine"):
        store.open(VIT, name)


def test_another_store_on_the_folder_follows_an_activation(store):
    server = BankStore(store.home)
    build(store, "a", 0)
    build(store, "b", 1)
    with pytest.raises(UnknownBank, match=r"no active bank.*a, b"):
        server.open(VIT)
    for name in "aba":
        store.activate(VIT, name)
        assert server.open(VIT).name == name


def test_threads_share_one_bank_until_it_is_deleted_and_built_again(store):
    folder = build(store, "mine", 0).folder
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: store.open(VIT, "mine"), range(8)))) == 1
    shutil.rmtree(folder)
    build(store, "mine", 1)
    assert store.open(VIT, "mine").class_ids == (1,)


def test_a_bundled_bank_is_active_until_the_user_chooses(store, tmp_path):
    bundled = tmp_path / "bundled/vit_b16"
    write_published(bundled / "starter")
    assert store.open(VIT).name == "starter"
    write_published(bundled / "another")
    (bundled / "_active.json").write_text('{"format_version": 1, "bank": "starter"}')
    assert store.active("vit_b16") == "starter"
    with pytest.raises(BankExists):
        store.draft(VIT, "starter", CONFIG)
    before = {path: path.stat().st_mtime_ns for path in bundled.rglob("*")}
    store.activate(VIT, "another")
    assert store.active("vit_b16") == "another"
    assert {path: path.stat().st_mtime_ns for path in bundled.rglob("*")} == before


@pytest.mark.parametrize("damage", [flip_a_bit, os.remove])
@pytest.mark.parametrize(
    "file",
    [
        "bases.safetensors",
        "exemplars.parquet",
        "diagnostics.parquet",
        "config.json",
        "sha256sums.txt",
    ],
)
def test_a_damaged_bank_is_not_activated(store, file, damage):
    damage(build(store, "mine", 0).folder / file)
    with pytest.raises(InvalidBank, match=r"checksum|" + file):
        store.activate(VIT, "mine")
    assert store.active("vit_b16") is None


def test_a_built_bank_is_bound_to_its_model_and_weights(store):
    bank = build(store, "mine", 0)
    bank.check_weights("abc")
    store.open(VIT, "mine")
    with pytest.raises(InvalidBank, match="fingerprint abc, not xyz"):
        bank.check_weights("xyz")
    with pytest.raises(InvalidBank, match="fingerprint abc, not xyz"):
        store.open(VIT.model_copy(update={"fingerprint": "xyz"}), "mine")
    with pytest.raises(InvalidBank, match="weights of vit_b16"):
        import_bank(store, ORIG, bank.folder, "copy")
    assert import_bank(store, VIT, bank.folder, "copy").config == bank.config


@pytest.mark.slow
def test_opening_a_bank_imports_no_large_library(store):
    build(store, "mine", 0)
    program = f"""
import pathlib, sys
from tokencx_bank_store import BankStore
from tokencx_core.catalog import BUILT_IN
BankStore(pathlib.Path({str(store.home)!r})).open(BUILT_IN["vit_b16"], "mine").basis(0)
print(sorted({{"torch", "pyarrow", "huggingface_hub"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"

import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.bank_store.hub import REVISION, serving
from tests.bank_store.published import DEIT, ORIG, VIT, basis_of, write_dataset, write_published
from tokencx_bank_store import import_bank, pull
from tokencx_core.errors import DownloadFailed


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(write_dataset(tmp_path / "dataset"), monkeypatch) as hub:
        yield hub


def test_a_pull_fetches_once_and_activates_quietly(store, hub, capsys):
    bank = pull(store, VIT)
    assert np.array_equal(bank.basis(574), basis_of(574))
    assert (bank.name, store.active("vit_b16")) == ("published", "published")
    assert bank.config.provenance["revision"] == REVISION
    assert pull(store, VIT) is bank
    assert hub.downloads.count("bases.safetensors") == 1
    assert capsys.readouterr() == ("", "")


def test_a_pull_needs_no_config_and_keeps_the_users_choice(store, hub):
    store.activate(DEIT, import_bank(store, DEIT, hub.root, "mine").name)
    assert pull(store, DEIT).rank == 4
    assert store.active(DEIT.name) == "mine"


def test_a_cut_off_download_leaves_nothing_and_the_next_pull_works(store, hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client's pause between retries
    hub.on_the_wire = lambda name, data: data[:1000] if name == "bases.safetensors" else data
    with pytest.raises(DownloadFailed, match="banks import"):
        pull(store, VIT)
    assert (store.names("vit_b16"), store.active("vit_b16")) == ([], None)
    hub.on_the_wire = lambda name, data: data
    assert pull(store, VIT).class_ids == (0, 217, 574)


@pytest.mark.parametrize("file", ["bases.safetensors", "exemplars.parquet", "diagnostics.parquet"])
def test_a_file_that_differs_from_the_hubs_hash_is_refused(store, hub, file):
    hub.on_the_wire = lambda name, data: data[::-1] if name == file else data
    with pytest.raises(DownloadFailed, match=f"{file} does not match its checksum"):
        pull(store, VIT)
    assert list(store.home.rglob("*.safetensors")) == []


def test_what_the_dataset_says_of_itself_cannot_stop_a_pull(store, hub):
    shutil.rmtree(hub.root / "banks/vit_b16")  # so that the list of checksums is stale
    drifted = {"schema_version": 3, "model_id": "vit-b", "identity": {"pretrained_tag": "other"}}
    write_published(hub.root / "banks/vit_b16", rank=4, model_id="vit_base", config=drifted)
    assert pull(store, VIT).config.provenance["published_config"] == drifted
    assert np.array_equal(store.verify(VIT).basis(574), basis_of(574, 4))


def test_a_refusal_a_missing_file_and_an_unpublished_model_each_say_so(store, hub):
    (hub.root / "banks/vit_b16/exemplars.parquet").unlink()
    with pytest.raises(DownloadFailed, match=r"no banks/vit_b16/exemplars\.parquet"):
        pull(store, VIT)
    hub.refuses = True
    with pytest.raises(DownloadFailed, match="403"):
        pull(store, VIT)
    with pytest.raises(DownloadFailed, match="no published bank"):
        pull(store, ORIG)


def test_with_no_network_a_pull_fails_without_retrying(store, hub, monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(DownloadFailed, match="refused"):
            pull(store, VIT)
    assert pauses == []


@pytest.mark.slow
def test_two_processes_pull_at_once_and_download_once(store, hub):
    program = f"""
import pathlib
from tokencx_bank_store import BankStore, pull
from tokencx_core.catalog import BUILT_IN
pull(BankStore(pathlib.Path({str(store.home)!r})), BUILT_IN["vit_b16"])
"""
    processes = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert hub.downloads.count("bases.safetensors") == 1
    assert store.verify(VIT).name == "published"

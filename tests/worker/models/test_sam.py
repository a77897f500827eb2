"""Fetching Segment Anything from a hub that accepts connections and never answers."""

import socket
import threading

import pytest
import torch
from huggingface_hub import HfApi, constants

from tokencx_core.errors import DeadlinePassed, DownloadFailed
from tokencx_core.settings import Settings
from tokencx_worker.models import sam as module
from tokencx_worker.models.sam import Sam

pytestmark = pytest.mark.skipif(not module.has_transformers(), reason="SAM needs transformers")
NAME = "someone/sam"


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """The names that the silent hub was asked for."""
    asked = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        hub = HfApi(f"http://127.0.0.1:{listener.getsockname()[1]}", token=False)
        monkeypatch.setattr(
            module,
            "model_info",
            lambda name, **rest: asked.append(name) or hub.model_info(name, **rest),
        )
        monkeypatch.setattr(module, "snapshot_download", hub.snapshot_download)
        monkeypatch.setattr(module, "_HUB_TIMEOUT", 0.3)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield asked


@pytest.fixture
def sam(tmp_path):
    return Sam(Settings(home=tmp_path, sam_model=NAME), torch.device("cpu"))


def test_a_silent_hub_fails_soon_lets_others_work_and_is_not_asked_again_at_once(
    sam, requests, monkeypatch
):
    pauses = []
    for _ in range(2):
        with pytest.raises(DownloadFailed, match="Timeout"):
            sam.load(while_waiting=lambda: pauses.append(1))
    assert pauses and requests == [NAME]
    monkeypatch.setattr(module, "_RETRY_AFTER", 0)
    with pytest.raises(DownloadFailed):
        sam.load()
    assert requests == [NAME] * 2


def test_a_cached_copy_needs_no_hub_and_a_partial_one_does(requests, tmp_path):
    repository, commit = tmp_path / "hub/models--someone--sam", "a" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    (snapshot / "config.json").write_text("{}")
    with pytest.raises(DownloadFailed):
        module._folder(NAME)
    (snapshot / "model.safetensors").touch()
    assert module._folder(NAME) == snapshot and requests == [NAME]


def test_a_load_goes_on_for_the_next_request_when_the_first_gives_up(sam, monkeypatch):
    arrived, loads = threading.Event(), []

    def slowly(name):
        loads.append(name)
        arrived.wait(60)
        return torch.nn.Identity()

    def give_up():
        raise DeadlinePassed("Too late.")

    monkeypatch.setattr(module, "_network_on_host", slowly)
    with pytest.raises(DeadlinePassed):
        sam.load(while_waiting=give_up)
    sam.load(while_waiting=arrived.set)
    assert loads == [NAME]

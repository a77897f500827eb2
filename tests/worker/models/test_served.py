import pytest
import torch

from tokencx_bank_store import BankStore
from tokencx_core.errors import DownloadFailed, InvalidSetting, NotReady
from tokencx_core.settings import Settings
from tokencx_worker.models import loaded, loading, served


@pytest.fixture
def load(home, tiny, monkeypatch):
    """Loads with a hub that has only the `reachable` models, and no bank."""

    def refuse_bank(store, spec):
        raise DownloadFailed("No bank.")

    def run(reachable, **settings):
        def network(home, spec):
            if spec.name not in reachable:
                raise DownloadFailed(f"No {spec.name}.")
            return loading.load_network(home, tiny)

        monkeypatch.setattr(loaded, "load_network", network)
        monkeypatch.setattr(served, "pull", refuse_bank)
        monkeypatch.setattr(served, "find_model", lambda home, name: spec_named(name))
        models = served.ServedModels(Settings(home=home, **settings), BankStore(home))
        models.load()
        return models

    def spec_named(name):
        return tiny.model_copy(update={"name": name, "published_id": "vit"})

    return run


def ready(models):
    return [status.name for status in models.status() if status.state == "ready"]


def test_the_fallback_is_served_and_announced_once_if_no_default_can_be_fetched(load, caplog):
    models = load({"vit_b16_orig"})
    assert ready(models) == ["vit_b16_orig"]
    assert caplog.text.count("serving vit_b16_orig") == 1
    with pytest.raises(NotReady, match="No vit_b16"):
        models.get("vit_b16")


@pytest.mark.parametrize("name", ["vit_b16", "deit_b16_distilled"])
def test_one_default_model_is_enough_even_without_its_bank(load, caplog, name):
    assert ready(load({name, "vit_b16_orig"})) == [name]
    assert "No bank." in caplog.text


def test_models_that_the_user_chose_are_never_replaced(load):
    assert ready(load({"vit_b16_orig"}, models="vit_b16,deit_b16_distilled")) == []


def test_damaged_weights_fail_that_model_with_the_reason(settings, home):
    weights = home / "models" / "tiny" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    models = served.ServedModels(settings, BankStore(home))
    models.load()
    (status,) = models.status()
    assert status.state == "failed"
    assert "cannot be used" in status.reason


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "cuda:"])
def test_a_device_that_is_not_there_is_one_clear_error(device):
    with pytest.raises(InvalidSetting, match="TOKENCX_DEVICE"):
        loading.choose_device(Settings(device=device))


def test_the_automatic_device_is_cuda_where_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert loading.choose_device(Settings()) == torch.device("cuda:0")

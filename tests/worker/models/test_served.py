import pytest
import torch

from tokencx_bank_store import BankStore
from tokencx_core.catalog import BUILT_IN
from tokencx_core.errors import DownloadFailed, InvalidSetting, NotReady
from tokencx_core.settings import Settings
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.models import loaded, loading, served
from tokencx_worker.models.device import choose_device


@pytest.fixture
def load(home, tiny, monkeypatch):
    """Loads with a hub that has only the `reachable` models, and no bank."""

    def refuse_bank(store, spec):
        raise DownloadFailed("No bank.")

    def run(reachable, **settings):
        run.ready_at_fetch = []

        def network(home, spec):
            run.ready_at_fetch.append(ready(models))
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


def test_the_first_model_serves_before_the_others_are_fetched_and_without_them(load, caplog):
    models = load({"vit_b16_orig"})
    assert ready(models) == ["vit_b16_orig"]
    assert load.ready_at_fetch == [[], ["vit_b16_orig"], ["vit_b16_orig"]]
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    with pytest.raises(NotReady, match="No vit_b16"):
        models.get("vit_b16")


@pytest.mark.parametrize("name", ["vit_b16", "deit_b16_distilled"])
def test_one_default_model_is_enough_even_without_its_bank(load, caplog, name):
    assert ready(load({name})) == [name]
    assert "No bank." in caplog.text and "No vit_b16_orig" in caplog.text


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
        choose_device(Settings(device=device))


def test_a_card_that_cannot_be_driven_gives_the_cpu_and_one_line(monkeypatch, caplog):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.setattr(torch.cuda, "init", init)
    assert {choose_device(Settings()) for _ in range(2)} == {torch.device("cpu")}
    (line,) = caplog.messages
    assert line.startswith("Running on the CPU") and "too old" in line and "\n" not in line
    with pytest.raises(InvalidSetting, match="too old"):
        choose_device(Settings(device="cuda"))


def test_a_swin_file_may_hold_the_tables_that_timm_computes():
    small = {"embed_dim": 16, "depths": (2, 2), "num_heads": (1, 2), "img_size": 56}
    spec = BUILT_IN["swin_b"].model_copy(update={"architecture_args": small})
    network = seeded_network(spec.architecture, **small)
    saved = network.state_dict() | dict(network.named_buffers())
    assert any("attn_mask" in name for name in saved.keys() - network.state_dict().keys())
    image = torch.randn(1, 3, 56, 56)
    assert torch.equal(loading.assemble(spec, saved)(image), network(image))
    wider = seeded_network(spec.architecture, **small, window_size=5).state_dict()
    with pytest.raises(RuntimeError, match="size mismatch"):
        loading.assemble(spec, wider)

import numpy as np
import pytest
from safetensors.torch import save_file

from tests.api.support import picture
from tokencx_bank_store import BankConfig, BankStore
from tokencx_core.catalog import Crop, model_folder
from tokencx_worker.engine.networks import fingerprint, seeded_network


@pytest.fixture
def make_bank(home, tiny):
    """Stores a bank of random bases for `tiny`, and returns it."""

    def make(name="random", classes=(0, 1, 2), rank=3, seed=0, activate=True, **config):
        store = BankStore(home)
        rng = np.random.default_rng(seed)
        config = {"recipe": "published", "block": tiny.block, "fingerprint": None} | config
        with store.draft(tiny, name, BankConfig(model="tiny", rank=rank, **config)) as draft:
            for class_id in classes:
                basis = rng.random((tiny.channels, rank), dtype=np.float32) ** 4
                draft.add_class(class_id, basis, [], {})
            bank = draft.finish()
        if activate:
            store.activate(tiny, name)
        return bank

    return make


@pytest.fixture
def install(home, tiny):
    """Stores a model with a grid of 5 x 7 that sees the middle of a photo, and returns it."""

    def make(name, labels):
        arguments = tiny.architecture_args | {"img_size": [80, 112], "num_classes": len(labels)}
        network = seeded_network(tiny.architecture, **arguments)
        spec = tiny.model_copy(
            update={
                "name": name,
                "architecture_args": arguments,
                "labels": labels,
                "input_width": 112,
                "crop": Crop(resize=(120, 120), keep_proportions=True),
                "fingerprint": fingerprint(network),
            }
        )
        (folder := model_folder(home, name)).mkdir()
        (folder / "model.json").write_text(spec.model_dump_json())
        save_file(network.state_dict(), folder / "model.safetensors")
        return spec

    return make


@pytest.fixture
def photos(tmp_path):
    """Twelve photos of 240 x 120 in each of the folders "all" and "cat"."""
    for at, label in enumerate(("all", "cat")):
        (tmp_path / "photos" / label).mkdir(parents=True)
        for n in range(12):
            picture(12 * at + n, (240, 120)).save(tmp_path / "photos" / label / f"{n}.png")
    return tmp_path / "photos"

import numpy as np
import pytest

from tokencx_bank_store import BankConfig, BankStore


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

"""Saving or indexing again loses no earlier work, and an imported bank is tied to its weights."""

from datetime import UTC, datetime

import numpy as np
import pytest

from tests.api.support import picture
from tests.bank_store.published import VIT, write_published
from tokencx_bank_store import Exemplar, import_bank
from tokencx_bank_store.crops import Crops
from tokencx_bank_store.saved import SavedConcept, SavedConcepts, SavedInfo
from tokencx_core.errors import InvalidBank


def dots(*weights):
    facts = {"fingerprint": "f", "bias": 0, "examples": 9, "auc": 1, "significant": True}
    info = SavedInfo(
        name="dots", layers=["a"], target="t", verdict="", saved_at=datetime.now(UTC), **facts
    )
    return SavedConcept(info, {"a": np.float32(weights)})


def test_a_different_concept_of_the_same_name_is_kept_and_a_repeated_one_is_not(tmp_path):
    store = SavedConcepts(tmp_path)
    kept = [store.save("m", each) for each in (dots(1, 0), dots(1, 1e-6), dots(0, 1), dots(1, 1))]
    assert kept == [None, None, "dots (earlier 1)", "dots (earlier 2)"]
    stored = {i.name: store.get("m", i.name).weights["a"].round().tolist() for i in store.of("m")}
    assert stored == {"dots": [1, 1], "dots (earlier 1)": [1, 0], "dots (earlier 2)": [0, 1]}


def test_a_second_index_adds_to_the_first_even_where_file_names_repeat(tmp_path, tiny):
    def shot(seed, activation):
        return picture(seed), [Exemplar(0, 1, "0", "0.png", 150, 100, 7, activation)]

    crops = Crops(tmp_path)
    crops.add(3, [shot(0, 1.0)], tiny)
    first = crops.picture(3, 0, 1, "crop")
    for _ in range(2):
        crops.add(3, [shot(1, 2.0)], tiny)
        assert [(e.rank, e.activation) for e in crops.exemplars(3)] == [(1, 2.0), (2, 1.0)]
        assert crops.picture(3, 0, 2, "crop") == first != crops.picture(3, 0, 1, "crop")


def test_an_imported_bank_that_names_no_weights_refuses_a_replaced_model(store, tmp_path):
    write_published(tmp_path / "given")
    import_bank(store, VIT.model_copy(update={"fingerprint": "first"}), tmp_path / "given", "mine")
    with pytest.raises(InvalidBank, match="other weights"):
        store.open(VIT.model_copy(update={"fingerprint": "second"}), "mine")

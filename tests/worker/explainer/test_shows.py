"""The vote on what a region shows, and the bundled samples' sentences."""

import numpy as np
import pytest
import torch

from tokencx_bank_store import BankConfig
from tokencx_bank_store.memory import MemoryBank
from tokencx_bank_store.suggestions import Suggestion
from tokencx_worker.explainer.shows import Voters

FRONT, BACK, OTHER = torch.eye(3).repeat_interleave(16, dim=1)


def shows(tiny, words, region):
    """Each class has a concept like FRONT, with its word from `words`, and a "tail" like BACK."""
    bank = MemoryBank(tiny, "voters", BankConfig(model="tiny", rank=2, block=2))
    names = {}
    for class_id, word in enumerate(words):
        noise = np.random.default_rng(class_id).random((48, 2)) / 20
        bank.add_class(class_id, torch.stack([FRONT, BACK]).T.numpy() + noise, (), {})
        named = {k: name for k, name in enumerate((word, "tail")) if name}
        names[class_id] = {
            k: Suggestion(name=name, kind="part", labelled_by="a test") for k, name in named.items()
        }
    return Voters(bank, names, torch.device("cpu")).shows(region[None])[0]


@pytest.mark.parametrize(
    ("words", "region", "expected"),
    [
        (["beak"] * 9 + ["wing"], FRONT, "beak"),
        (["beak"] * 10, BACK * 0.01, "tail"),
        (["beak", "eye"] * 5, FRONT, "head"),
        (["beak", "wing"] * 5, FRONT, None),
        (["beak"] * 2 + [None] * 8, FRONT, None),
        (["beak"], FRONT, None),  # one class's suggestion alone is not a check
        (["beak"] * 10, OTHER, None),
        (["beak"] * 10, FRONT * 0, None),
    ],
)
def test_a_region_gets_the_finest_word_on_which_similar_concepts_agree(
    tiny, words, region, expected
):
    assert shows(tiny, words, region) == expected

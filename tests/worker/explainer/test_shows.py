"""The vote on what a region shows, and the bundled samples' sentences."""

from importlib.resources import files

import numpy as np
import pytest
import torch

from tests.api.support import explain, serving
from tokencx_bank_store import BankConfig
from tokencx_bank_store.memory import MemoryBank
from tokencx_bank_store.suggestions import Suggestion
from tokencx_core.catalog import BUILT_IN
from tokencx_core.positions import REGION
from tokencx_core.settings import Settings
from tokencx_worker.explainer.shows import Voters
from tokencx_worker.models.loading import load_network

FRONT, BACK, OTHER = torch.eye(3).repeat_interleave(16, dim=1)


def shows(tiny, words, region, confidence=0.9):
    """Each class has a concept like FRONT, with its word from `words`, and a "tail" like BACK."""
    bank = MemoryBank(tiny, "voters", BankConfig(model="tiny", rank=2, block=2))
    names = {}
    for class_id, word in enumerate(words):
        noise = np.random.default_rng(class_id).random((48, 2)) / 20
        bank.add_class(class_id, torch.stack([FRONT, BACK]).T.numpy() + noise, (), {})
        named = {k: name for k, name in enumerate((word, "tail")) if name}
        names[class_id] = {
            k: Suggestion(name=name, kind="part", confidence=confidence, labelled_by="a test")
            for k, name in named.items()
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


def test_a_name_from_a_sheet_stands_alone_where_the_region_is_nearly_the_same(tiny):
    assert shows(tiny, ["valve"], FRONT, confidence=None) == "valve"
    assert shows(tiny, ["valve"], FRONT + 1.2 * OTHER, confidence=None) is None


# Where each thing lies in a sample: x0, y0, x1, y1 as fractions. The boxes are model-labelled.
SAMPLES = {
    "cat.jpg": {
        "head": (0.1, 0, 0.85, 1),
        "forehead": (0.3, 0, 0.8, 0.35),
        "ear": (0.65, 0, 0.9, 0.2),
        "muzzle": (0.4, 0.65, 0.75, 1),
        "body": (0, 0.5, 0.3, 1),
    },
    "espresso.jpg": {"plate": (0.12, 0.4, 0.8, 0.98), "liquid": (0.33, 0.2, 0.63, 0.48)},
    "french-horn.jpg": {
        "tubing": (0.35, 0.2, 0.95, 0.9),
        "valve": (0.55, 0.35, 0.95, 0.72),
        "bell": (0, 0.2, 0.4, 0.72),
    },
}


@pytest.mark.slow
def test_each_samples_sentence_is_true_of_its_maps(tmp_path, downloading):
    settings = Settings(home=tmp_path, models=("vit_b16_orig",), device="cpu", precision="exact")
    with downloading():
        load_network(tmp_path, BUILT_IN["vit_b16_orig"])
    with serving(settings) as client:
        for sample, boxes in SAMPLES.items():
            photo = (files("tokencx_api.web") / "static/samples" / sample).read_bytes()
            (found,) = explain(client, photo)["explanations"]
            said = {k for part in found["summary_parts"] for k in part["concepts"]}
            assert any(part["suggested"] for part in found["summary_parts"]), found["summary"]
            for concept in (each for each in found["concepts"] if each["shows"]):
                x0, y0, x1, y1 = boxes[concept["shows"]]
                heatmap, centres = np.array(concept["heatmap"]), (np.arange(14) + 0.5) / 14
                box = np.outer((y0 < centres) & (centres < y1), (x0 < centres) & (centres < x1))
                assert box.flat[heatmap.argmax()], (sample, concept["id"])
                if concept["id"] in said:  # then most of the outlined region must lie there too
                    region = heatmap * (heatmap >= REGION)
                    assert region[box].sum() > 0.7 * region.sum(), (sample, concept["id"])

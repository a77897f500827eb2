"""The vote on what a region shows, and the bundled samples' sentences."""

from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.api.support import explain, serving
from tokencx_bank_store import BankConfig
from tokencx_bank_store.memory import MemoryBank
from tokencx_bank_store.suggestions import MemorySuggestions, Suggestion
from tokencx_core.catalog import BUILT_IN
from tokencx_core.positions import REGION
from tokencx_core.settings import Settings
from tokencx_worker.engine.plain import Explanations
from tokencx_worker.explainer.shows import Voters, vote_on_regions
from tokencx_worker.models.loading import load_network

FRONT, BACK, OTHER = torch.eye(3).repeat_interleave(16, dim=1)


def named_bank(tiny, words, confidence=0.9, kind="part"):
    """Each class has a concept like FRONT, with its word from `words`, and a "tail" like BACK."""
    bank = MemoryBank(tiny, "voters", BankConfig(model="tiny", rank=2, block=2))
    names = {}
    for class_id, word in enumerate(words):
        noise = np.random.default_rng(class_id).random((48, 2)) / 20
        bank.add_class(class_id, torch.stack([FRONT, BACK]).T.numpy() + noise, (), {})
        named = {k: name for k, name in enumerate((word, "tail")) if name}
        names[class_id] = {
            k: Suggestion(name=name, kind=kind, confidence=confidence, labelled_by="a test")
            for k, name in named.items()
        }
    return bank, names


def shows(tiny, words, region, target=0, **naming):
    bank, names = named_bank(tiny, words, **naming)
    logits = -torch.arange(len(words))  # the first class is the likeliest
    return Voters(bank, names, torch.device("cpu")).shows(torch.atleast_2d(region), logits, target)[
        0
    ]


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


def test_a_part_that_none_of_the_likely_classes_has_is_not_named(tiny):
    words = [None] * 10 + ["leg"] * 90
    assert shows(tiny, words, FRONT) is None
    assert shows(tiny, words, FRONT, target=50) == "leg"
    assert shows(tiny, [None] * 10 + ["grass"] * 90, FRONT, kind="surroundings") == "grass"


def test_a_photo_in_which_nothing_is_familiar_gets_no_words(tiny):
    weak = FRONT + 1.3 * OTHER  # its correlation with FRONT is 0.3
    assert shows(tiny, ["beak"] * 10, weak) is None
    assert shows(tiny, ["beak"] * 10, torch.stack([weak, BACK])) == "beak"


def test_suggestions_in_memory_vote_on_each_target_of_each_photo(tiny):
    bank, names = named_bank(tiny, ["beak"] * 2)
    kept = MemorySuggestions()
    kept.write_names(names)
    model = SimpleNamespace(fingerprint="unbundled", network=SimpleNamespace(device="cpu"))
    regions = torch.stack([FRONT, BACK, OTHER, FRONT])[:, None]
    maps = SimpleNamespace(region_evidence=regions)
    found = Explanations(torch.eye(2), torch.tensor([[0, 1], [1, 0]]), maps)
    assert vote_on_regions(model, bank, found, kept) == [("beak",), ("tail",), (None,), ("beak",)]
    assert vote_on_regions(model, bank, found, None) == [()] * 4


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

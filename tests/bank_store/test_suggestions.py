"""Stored suggestions, the bundled ones, and the words that users add."""

import numpy as np
import pytest

from tests.api.support import make_bank
from tokencx_bank_store import BankStore
from tokencx_bank_store.suggestions import Embeddings, Suggestion, Suggestions
from tokencx_bank_store.words import Word, added_words, read_vocabulary
from tokencx_core.catalog import BUILT_IN
from tokencx_core.errors import InvalidBank, InvalidOption

SPEC = BUILT_IN["vit_b16_orig"]


def test_embeddings_keep_their_directions_and_an_absent_concept_stays_zero(home, tiny):
    store = Suggestions(home, "tiny", make_bank(home, tiny, "first"))
    rows = np.random.default_rng(0).normal(size=(4, 768)).astype(np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    rows[1] = 0
    store.write_embeddings({7: Embeddings(rows[:3], rows[3])})
    read = np.vstack(store.embeddings()[7])
    assert (read * rows).sum(axis=1) == pytest.approx([1, 0, 1, 1], abs=1e-3)


@pytest.mark.parametrize("content", [b"", b'{"format_version": 2}'])
def test_a_damaged_or_newer_file_is_named(home, tiny, content):
    store = Suggestions(home, "tiny", make_bank(home, tiny, "first"))
    store.folder.mkdir(parents=True)
    for name, read in {
        "names.json": store.names,
        "embeddings.safetensors": store.embeddings,
    }.items():
        (store.folder / name).write_bytes(content)
        with pytest.raises(InvalidBank, match=name):
            read()


@pytest.mark.parametrize("name", ["imagenet", "starter", "starter-2"])
def test_a_bundled_bank_comes_with_suggestions_which_a_homes_own_replace(tmp_path, name):
    bank = BankStore(tmp_path).open(SPEC, name)
    store = Suggestions(tmp_path, SPEC.name, bank)
    assert tuple(store.embeddings()) == bank.class_ids and store.names()
    own = {0: {1: Suggestion(name="fin", kind="part", labelled_by="a test")}}
    store.write_names(own)
    assert store.names() == own and tuple(store.embeddings()) == bank.class_ids


def test_a_users_word_joins_ours_or_takes_its_place():
    ours = read_vocabulary().general
    joined = read_vocabulary(["", " # no word", "Artefact:  pen mark | ink ", "Sky"]).general
    assert set(joined) - set(ours) == {
        Word(("pen mark", "ink"), "artefact"),
        Word(("Sky",), "other"),
    }
    assert len(joined) == len(ours) + 1


@pytest.mark.parametrize(
    "lines", [["defect: a crack"], ["part: |"], ["a" * 101], ["a\x07"], ["a"] * 1001]
)
def test_a_line_that_is_no_word_is_refused(lines):
    with pytest.raises(InvalidOption):
        added_words(lines)

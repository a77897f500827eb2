"""Finds a bank's concepts by their names, and by how well their exemplars fit a text."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from tokencx_bank_store.bank import Bank
from tokencx_bank_store.names import ConceptNames
from tokencx_bank_store.suggestions import Embeddings, Suggestions
from tokencx_bank_store.text_embeddings import TextEmbeddings
from tokencx_bank_store.words import read_vocabulary
from tokencx_core.answers import exemplars_url
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidOption, TokencxError
from tokencx_core.schemas.listings import ConceptMatch, ConceptMatches, MatchedBy
from tokencx_core.tasks import Floats
from tokencx_core.text import fold, tidy

# A blank patch is a little like every text, so the fit to these is subtracted.
ANY_TEXT = ("a photo", "a thing", "a detail", "a background", "an animal", "a place", "a person")

EmbedTexts = Callable[[Sequence[str]], Floats]  # -> [texts, width]
_Ref = tuple[int, int]  # a class, and one of its concepts


def search_concepts(
    home: Path, spec: ModelSpec, bank: Bank, text: str, limit: int, embed: EmbedTexts | None = None
) -> ConceptMatches:
    """List the matches among users' names, then among suggestions, and then the best fits.

    Args:
        home: The folder that holds the bank's names and suggestions.
        spec: The bank's model.
        bank: The bank to search.
        text: Words of a name, or a description in English.
        limit: The most concepts to return.
        embed: SigLIP's text model. Without it, exemplars are compared only with a text whose
            embedding is already stored, as those of the built-in vocabulary are.
    """
    if not (text := tidy(text)):
        raise InvalidOption('The text is empty; describe what to look for, such as "a watermark".')
    store = Suggestions(home, bank.model, bank)
    own, suggested = ConceptNames(home).of_bank(bank.model, bank), store.names()
    names = {(at, k): name for at, found in own.items() for k, name in found.items()}
    guesses = {(at, k): guess for at, found in suggested.items() for k, guess in found.items()}
    try:
        fits, note = _fits(home, bank, store.embeddings(), text, embed), None
    except TokencxError as error:  # the names can be searched all the same
        fits, note = {}, f"Only names were searched. {error.detail}"

    holds_text, matched = _matcher(text), dict[_Ref, MatchedBy]()
    groups: dict[MatchedBy, Iterable[_Ref]] = {
        "name": (ref for ref, name in names.items() if holds_text(name)),
        "suggested_name": (r for r, g in guesses.items() if r not in names and holds_text(g.name)),
        "exemplars": fits,
    }
    for matched_by, refs in groups.items():
        for ref in sorted(refs, key=lambda ref: -fits.get(ref, 0)):
            matched.setdefault(ref, matched_by)
    concepts = [
        ConceptMatch(
            class_id=ref[0],
            label=spec.classes[ref[0]].label,
            concept=ref[1],
            name=names.get(ref),
            suggested_name=guesses[ref].name if ref in guesses else None,
            suggestion_confidence=guesses[ref].confidence if ref in guesses else None,
            matched_by=matched_by,
            fit=fits.get(ref),
            exemplars_url=exemplars_url(bank.model, bank.name, *ref),
        )
        for ref, matched_by in list(matched.items())[:limit]
    ]
    return ConceptMatches(model=bank.model, bank=bank.name, concepts=concepts, note=note)


def _matcher(text: str) -> Callable[[str], bool]:
    """Each word of the text, in the singular, must start a word of the name."""
    words = re.sub("^(the|an?) ", "", fold(text)).split()
    stems = (re.sub(r"(?<=\w\w[^s])s$", "", word) for word in words)
    # Chinese and Japanese put no spaces between words.
    patterns = [re.compile(f"(?<![a-z0-9]){re.escape(stem)}") for stem in stems]
    return lambda name: bool(patterns) and all(each.search(fold(name)) for each in patterns)


def _fits(
    home: Path, bank: Bank, embeddings: dict[int, Embeddings], text: str, embed: EmbedTexts | None
) -> dict[_Ref, float]:
    """Each concept's fit to the text, in standard deviations over all of the bank's concepts."""
    if not embeddings:
        raise InvalidOption(
            f"To search by what the exemplars show, first run `tokencx banks name {bank.name} "
            f"--model {bank.model}`."
        )
    texts, known = read_vocabulary().describe(text), TextEmbeddings(home).known
    if {*texts, *ANY_TEXT} <= known.keys():
        rows = np.stack([known[each] for each in (*texts, *ANY_TEXT)])
    elif embed:
        rows = embed([*texts, *ANY_TEXT])
    else:
        raise InvalidOption(
            "The server compares exemplars with the built-in words, such as watermark, text, "
            "person or grass, and with any text that `tokencx banks search` has been given."
        )
    concepts = np.stack([each.concepts for each in embeddings.values()])
    fits = concepts @ (rows[: len(texts)].mean(axis=0) - rows[len(texts) :].mean(axis=0))
    is_seen, class_ids = concepts.any(axis=2), list(embeddings)
    fits = (fits - fits[is_seen].mean()) / max(fits[is_seen].std(), 1e-6)
    return {(class_ids[at], k): float(fits[at, k]) for at, k in np.argwhere(is_seen).tolist()}

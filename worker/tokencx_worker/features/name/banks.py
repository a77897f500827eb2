"""Name a whole bank's concepts, or search them."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokencx_bank_store import Bank
from tokencx_bank_store.exemplar_photos import PhotoFinder
from tokencx_bank_store.suggestions import Embeddings, Suggestions
from tokencx_bank_store.words import read_vocabulary
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidOption
from tokencx_core.settings import Settings
from tokencx_core.text import tidy
from tokencx_worker.features.name.choosing import Chooser, fits_to_texts
from tokencx_worker.features.name.embedding import Embedder, FindPhoto
from tokencx_worker.features.name.siglip import REPOSITORY, Siglip
from tokencx_worker.passes.progress import Notice, OnProgress, Progress, ignore

_SAVE_EVERY_S = 30


@dataclass(frozen=True)
class Named:
    concepts: int  # of the whole bank
    suggested: int


@dataclass(frozen=True)
class Match:
    class_id: int
    concept: int
    fit: float  # in standard deviations above a usual concept's


def photos_under(settings: Settings, folders: Sequence[Path] = ()) -> FindPhoto:
    """Looks in the folders, and then under the image roots."""
    for folder in folders:
        if not folder.is_dir():
            raise InvalidOption(f"{folder} is no folder; name one that the bank was built from.")
    return PhotoFinder([*(folder.resolve() for folder in folders), *settings.image_roots]).find


def name_bank(
    settings: Settings,
    spec: ModelSpec,
    bank: Bank,
    *,
    words: Iterable[str] = (),
    find: FindPhoto | None = None,
    again: bool = False,
    on_progress: OnProgress = ignore,
) -> Named:
    """Replace the bank's suggestions. People's names stay.

    A class's photos are looked at once, unless `again`, so new words cost little and a second run
    resumes. `find` gives the photos of which the bank stores no picture.
    """
    vocabulary, siglip = read_vocabulary(words), Siglip(settings)
    chooser = Chooser(siglip, vocabulary)  # first, since it may refuse a word
    store = Suggestions(settings.home, spec.name, bank)
    embedder = Embedder(settings, spec, bank, siglip, find or photos_under(settings), on_progress)
    embeddings = _embed(embedder, store, again)
    if not embeddings:
        raise InvalidOption(
            f"The bank {bank.name!r} has no pictures to name its concepts by; name the folder that "
            "it was built from, or first run `tokencx banks index` on your own photos."
        )
    if unseen := len(bank.class_ids) - len(embeddings):
        on_progress(Notice(f"Classes with no pictures, and so with no suggestions: {unseen:,}."))
    names = {
        class_id: chooser.choose(None if bank.for_all else spec.classes[class_id].label, embedded)
        for class_id, embedded in embeddings.items()
    }
    store.write_names({key: found for key, found in names.items() if found}, REPOSITORY)
    return Named(bank.rank * len(bank.class_ids), sum(map(len, names.values())))


def search_bank(settings: Settings, bank: Bank, text: str, limit: int) -> list[Match]:
    """The concepts that fit a text best, over all classes."""
    if not tidy(text):
        raise InvalidOption('The text is empty; describe what to look for, such as "a watermark".')
    embeddings = Suggestions(settings.home, bank.model, bank).embeddings()
    if not embeddings:
        raise InvalidOption(
            f"The bank {bank.name!r} cannot be searched yet; first run `tokencx banks name "
            f"{bank.name} --model {bank.model}`."
        )
    texts = read_vocabulary().describe(tidy(text))
    fits = fits_to_texts(Siglip(settings), texts, list(embeddings.values()))
    matches = [
        Match(class_id, concept, fit)
        for (class_id, embedded), row in zip(embeddings.items(), fits.tolist(), strict=True)
        for concept, fit in enumerate(row)
        if embedded.concepts[concept].any()
    ]
    return sorted(matches, key=lambda match: -match.fit)[:limit]


def _embed(embedder: Embedder, store: Suggestions, again: bool) -> dict[int, Embeddings]:
    """As they are stored, so that a later run with the same words gives the same names."""
    found, class_ids = store.embeddings(), embedder.bank.class_ids
    saved_at, is_saved = time.monotonic(), True
    for done, class_id in enumerate(class_ids, 1):
        if (again or class_id not in found) and (embedded := embedder.embed(class_id)):
            found[class_id], is_saved = embedded, False
        if not is_saved and (done == len(class_ids) or time.monotonic() > saved_at + _SAVE_EVERY_S):
            store.write_embeddings(dict(sorted(found.items())))
            saved_at, is_saved = time.monotonic(), True
        embedder.on_progress(Progress("Naming", done, len(class_ids), "classes"))
    return store.embeddings()

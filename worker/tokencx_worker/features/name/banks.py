"""Suggests names for all concepts of a bank, with SigLIP."""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tokencx_bank_store.memory import ConceptBank
from tokencx_bank_store.suggestions import Suggestion, Suggestions
from tokencx_bank_store.words import Vocabulary, read_vocabulary
from tokencx_core.catalog import ModelSpec
from tokencx_core.settings import Settings
from tokencx_worker.features.name.choosing import Chooser
from tokencx_worker.features.name.embedding import embed_class
from tokencx_worker.features.name.exemplar_views import (
    ExemplarViews,
    FindPhoto,
    no_pictures,
    photos_under,
)
from tokencx_worker.features.name.siglip import REPOSITORY, Siglip
from tokencx_worker.passes.progress import Notice, OnProgress, Progress, ignore

_SAVE_EVERY_S = 30


@dataclass(frozen=True)
class Named:
    concepts: int  # of the whole bank
    suggested: int


def name_bank(
    settings: Settings,
    spec: ModelSpec,
    bank: ConceptBank,
    *,
    words: Iterable[str] | None = None,
    find: FindPhoto | None = None,
    again: bool = False,
    store: Suggestions | None = None,
    on_progress: OnProgress = ignore,
) -> Named:
    """Renew the bank's suggestions. Users' own names, and suggestions from a table, stay.

    Args:
        settings: Gives the home, the device and the limits on photos.
        spec: The bank's model.
        bank: The bank whose concepts are named.
        words: Lines to add to the vocabulary. They are stored, and None takes the stored ones.
        find: Finds the photos of which the bank stores no picture.
        again: Whether to embed classes that an earlier run has embedded. Otherwise their photos
            are not read, so new words cost little and a stopped run resumes.
        store: Where the suggestions are kept. The default is beside the bank, in the home.
        on_progress: Is told of each class that is named, and of each unreadable photo.
    """
    store, total = store or Suggestions(settings.home, spec.name, bank), len(bank.class_ids)
    lines = store.words() if words is None else list(words)
    vocabulary, names, embeddings = read_vocabulary(lines), dict(store.names()), store.embeddings()
    on_progress(Progress("Naming", 0, total, "classes"))
    siglip = Siglip(settings)
    chooser = Chooser(siglip, vocabulary)
    views = ExemplarViews(settings, spec, bank, find or photos_under(settings), on_progress)
    renewed = vocabulary.names() if words is None else None
    saved_at, is_saved = time.monotonic(), True
    for done, class_id in enumerate(bank.class_ids, 1):
        if (again or class_id not in embeddings) and (new := embed_class(views, siglip, class_id)):
            embeddings[class_id], is_saved = new, False
        if not is_saved and (done == total or time.monotonic() > saved_at + _SAVE_EVERY_S):
            store.write_embeddings(dict(sorted(embeddings.items())))
            saved_at, is_saved = time.monotonic(), True
        earlier = names.get(class_id, {})
        if class_id in embeddings and (vocabulary.added or not _is_from_table(earlier)):
            label = None if bank.for_all else spec.classes[class_id].label
            chosen = chooser.choose(label, embeddings[class_id])
            names[class_id] = _merged(earlier, chosen, vocabulary, renewed)
        on_progress(Progress("Naming", done, total, "classes"))
    if not embeddings:
        raise no_pictures(bank)
    if unseen := total - len(embeddings):
        on_progress(Notice(f"Classes with no pictures, and so with no suggestions: {unseen:,}."))
    store.write_names(names, lines)
    return Named(bank.rank * total, sum(map(len, names.values())))


def _is_from_table(suggestions: dict[int, Suggestion]) -> bool:
    return any(each.labelled_by != REPOSITORY for each in suggestions.values())


def _merged(
    earlier: dict[int, Suggestion],
    chosen: dict[int, Suggestion],
    vocabulary: Vocabulary,
    renewed: Collection[str] | None,
) -> dict[int, Suggestion]:
    """Return a class's suggestions after this run.

    In a class that was named from a table, only the user's added words can replace a name. A
    suggestion whose word is not among `renewed` came from words that were not recorded, and stays;
    None renews all.
    """
    if _is_from_table(earlier):
        added = {word.name for word in vocabulary.added}
        kept = {k: old for k, old in earlier.items() if old.labelled_by != REPOSITORY}
        return kept | {k: new for k, new in chosen.items() if new.name in added}
    if renewed is None:
        return chosen
    return chosen | {k: old for k, old in earlier.items() if old.name not in renewed}

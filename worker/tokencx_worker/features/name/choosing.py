"""Chooses the names of a class's concepts from their SigLIP embeddings.

Three choices follow each other: which kind of object the class is, whether a concept lies on that
object or shows one of the general words, and which of the object's parts it is. A class that is
from another domain, such as skin lesions or X-rays, can get only words that the user has added.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from tokencx_bank_store.suggestions import Embeddings, Suggestion
from tokencx_bank_store.words import Vocabulary, Word
from tokencx_worker.features.name.siglip import REPOSITORY, Siglip

_WHOLE, _CLOSE = "a photo of a {}", "a close-up of a {}"
_GENERAL = ("{}", "a close-up of {}")
_PART = ("the {{}} of a {}", "a close-up of the {{}} of a {}")

_LABEL_WEIGHT = 0.2  # beside the photos, in the choice of the object
_MIN_OBJECT = 0.055  # the cosine under which a class is none of the objects
_MIN_GENERAL = 0.025  # the cosine under which a general word says nothing
_NO_PART = 0.04  # the cosine that a part has to beat
_EMPHASIS = 0.7  # of what sets a concept apart from the others of its class
_GENERAL_SCALE, _PART_SCALE = 100, 30  # from cosines to logits
_MIN_CONFIDENCE = 0.4


class Chooser:
    """Creating one embeds the vocabulary, and so refuses a word that SigLIP cannot read."""

    def __init__(self, siglip: Siglip, vocabulary: Vocabulary) -> None:
        self._siglip, self._vocabulary = siglip, vocabulary
        self._objects = [(word, text) for word in vocabulary.objects for text in word.descriptions]
        self._general = self._embedded(_texts(vocabulary.general, _GENERAL))
        self._wholes = siglip.texts([_WHOLE.format(text) for _, text in self._objects])
        self._close_ups = siglip.texts([_CLOSE.format(text) for _, text in self._objects])
        self._domains = siglip.texts(vocabulary.other_domains)

    def choose(self, label: str | None, embeddings: Embeddings) -> dict[int, Suggestion]:
        """Return the suggestions that are sure enough. A bank for all photos has no label."""
        concepts, photos = map(torch.from_numpy, embeddings)
        is_seen = concepts.any(dim=1)
        own = concepts - concepts[is_seen].mean(dim=0)
        marked = concepts + _EMPHASIS * own
        words, is_covered = self._vocabulary.general, self._covers(photos)
        offered = words
        if label is None:
            words = offered = [*words, *(Word((text,), "other") for _, text in self._objects)]
            chances = _shares(marked @ torch.cat([self._general, self._close_ups]).T)[:, :-1]
        else:
            text = _CLOSE.format(label.replace("_", " "))
            said = self._siglip.texts([text]) if self._siglip.can_read(text) else self._wholes[:0]
            at = self._object(said, photos)
            if at is None:  # only these mean the same on an object that the vocabulary lacks
                offered = [w for w in offered if w.kind in ("artefact", "person")]
            rivals = torch.cat([self._domains if at is None else self._close_ups[at, None], said])
            general = _shares(marked @ self._general.T, (marked @ rivals.T).amax(dim=1))
            chances = general[:, :-1]
            if is_covered and at is not None:
                parts, among_parts = self._parts(at, own)
                words = offered = [*words, *parts]
                chances = torch.cat([chances, general[:, -1:] * among_parts], dim=1)
        best, places = (part.tolist() for part in chances.max(dim=1))
        return {
            k: Suggestion(
                name=word.name, kind=word.kind, confidence=round(chance, 2), labelled_by=REPOSITORY
            )
            for k, (chance, word) in enumerate(zip(best, (words[i] for i in places), strict=True))
            if chance >= _MIN_CONFIDENCE and is_seen[k]
            if (is_covered and word in offered) or word in self._vocabulary.added
        }

    def _covers(self, photos: Tensor) -> bool:
        """Whether the photos look more like one of the objects than like another kind of image."""
        return bool((self._wholes @ photos).max() > (self._domains @ photos).max())

    def _object(self, label: Tensor, photos: Tensor) -> int | None:
        """Return the index of the object that the class is. `label` has one row or none."""
        centred = self._wholes - self._wholes.mean(dim=0)
        fits = self._wholes @ photos + _LABEL_WEIGHT * centred @ label.sum(dim=0)
        return int(fits.argmax()) if fits.max() >= _MIN_OBJECT else None

    def _parts(self, at: int, own: Tensor) -> tuple[list[Word], Tensor]:
        """Return the object's parts, and each concept's chance for each: [concepts, parts]."""
        word, thing = self._objects[at]
        parts = self._vocabulary.objects[word]
        texts = self._embedded(_part_texts(parts, thing))
        fits = normalize(own) @ normalize(texts - texts.mean(dim=0)).T
        return parts, (_PART_SCALE * pad(fits, (0, 1), value=_NO_PART)).softmax(dim=1)[:, :-1]

    def _embedded(self, groups: Sequence[Sequence[str]]) -> Tensor:
        """Return [groups, width]: the mean embedding of each group of texts."""
        rows = self._siglip.texts([text for group in groups for text in group])
        means = [part.mean(dim=0) for part in rows.split(list(map(len, groups)))]
        return normalize(torch.stack(means))


def built_in_texts(vocabulary: Vocabulary) -> list[str]:
    """Return every text that a `Chooser` may embed, other than the classes' labels."""
    groups = [vocabulary.other_domains, *_texts(vocabulary.general, _GENERAL)]
    groups += _texts([*vocabulary.objects], (_WHOLE, _CLOSE))
    for word, parts in vocabulary.objects.items():
        for thing in word.descriptions:
            groups += _part_texts(parts, thing)
    return [text for group in groups for text in group]


def _texts(words: Sequence[Word], templates: Sequence[str]) -> list[list[str]]:
    """Return, for each word, each of its descriptions in each template."""
    return [[t.replace("{}", d) for d in word.descriptions for t in templates] for word in words]


def _part_texts(parts: Sequence[Word], thing: str) -> list[list[str]]:
    return _texts(parts, [template.format(thing) for template in _PART])


def _shares(cosines: Tensor, rival: Tensor | None = None) -> Tensor:
    """[concepts, words] -> each word's chance, and in a last column that of none of them."""
    rest = torch.zeros(len(cosines)) if rival is None else rival
    joined = torch.cat([cosines, rest.clamp_min(_MIN_GENERAL)[:, None]], dim=1)
    return (_GENERAL_SCALE * joined).softmax(dim=1)

"""From a class's embeddings to its concepts' names.

Three choices follow each other: which kind of object the class is, whether a concept lies on that
object or shows one of the general words, and which of the object's parts it is.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from tokencx_bank_store.suggestions import Embeddings, Suggestion
from tokencx_bank_store.words import Vocabulary, Word
from tokencx_worker.features.name.siglip import Siglip

_WHOLE, _CLOSE = "a photo of a {}", "a close-up of a {}"
_GENERAL = ("{}", "a close-up of {}")
_PART = ("the {{}} of a {}", "a close-up of the {{}} of a {}")
_ANY_TEXT = ("a photo", "a thing", "a detail", "a background", "an animal", "a place", "a person")

_LABEL_WEIGHT = 0.2  # beside the photos, in the choice of the object
_LEAST_OBJECT = 0.055  # the cosine under which a class is none of the objects
_LEAST_GENERAL = 0.025  # the cosine under which a general word says nothing
_NO_PART = 0.04  # the cosine that a part has to beat
_EMPHASIS = 0.7  # of what sets a concept apart from the others of its class
_GENERAL_SCALE, _PART_SCALE = 100, 30  # from cosines to logits
_LEAST_CONFIDENCE = 0.4


class Chooser:
    def __init__(self, siglip: Siglip, vocabulary: Vocabulary) -> None:
        self._siglip, self._vocabulary = siglip, vocabulary
        self._general = self._embedded(vocabulary.general, _GENERAL)
        self._objects = [(word, text) for word in vocabulary.objects for text in word.descriptions]

    def choose(self, label: str | None, embeddings: Embeddings) -> dict[int, Suggestion]:
        """Only for the concepts whose name is sure enough. A bank for all photos has no label."""
        concepts, photos = map(torch.from_numpy, embeddings)
        is_seen = concepts.any(dim=1)
        own = concepts - concepts[is_seen].mean(dim=0)
        marked = concepts + _EMPHASIS * own
        if label is None:
            words = [*self._vocabulary.general, *(Word((t,), "other") for _, t in self._objects)]
            objects = self._siglip.texts([_CLOSE.format(text) for _, text in self._objects])
            chances = _shares(marked @ torch.cat([self._general, objects]).T)[:, :-1]
        else:
            label = label.replace("_", " ")
            labels = [label] if self._siglip.can_read(_CLOSE.format(label)) else []
            thing, parts = self._object(labels, photos)
            words = [*self._vocabulary.general, *parts]
            rivals = self._siglip.texts([_CLOSE.format(text) for text in (thing, *labels)])
            general = _shares(marked @ self._general.T, (marked @ rivals.T).amax(dim=1))
            texts = self._embedded(parts, [template.format(thing) for template in _PART])
            fits = normalize(own) @ normalize(texts - texts.mean(dim=0)).T
            on_object = (
                general[:, -1:]
                * (_PART_SCALE * pad(fits, (0, 1), value=_NO_PART)).softmax(dim=1)[:, :-1]
            )
            chances = torch.cat([general[:, :-1], on_object], dim=1)
        best, places = (part.tolist() for part in chances.max(dim=1))
        return {
            k: Suggestion(name=words[at].name, kind=words[at].kind, confidence=round(chance, 2))
            for k, (chance, at) in enumerate(zip(best, places, strict=True))
            if chance >= _LEAST_CONFIDENCE and is_seen[k]
        }

    def _object(self, labels: Sequence[str], photos: Tensor) -> tuple[str, list[Word]]:
        """What the class is, and that thing's parts."""
        objects = self._siglip.texts([_WHOLE.format(text) for _, text in self._objects])
        fits = objects @ photos
        for label in labels:
            said = self._siglip.texts([_CLOSE.format(label)])[0]
            fits = fits + _LABEL_WEIGHT * (objects - objects.mean(dim=0)) @ said
        if fits.max() < _LEAST_OBJECT:
            return "thing", self._vocabulary.parts_of_anything
        word, text = self._objects[int(fits.argmax())]
        return text, self._vocabulary.objects[word]

    def _embedded(self, words: Sequence[Word], templates: Sequence[str]) -> Tensor:
        """[words, width]: each the mean over its descriptions in each template."""
        groups = [
            [t.replace("{}", d) for d in word.descriptions for t in templates] for word in words
        ]
        rows = self._siglip.texts([text for group in groups for text in group])
        means = [part.mean(dim=0) for part in rows.split(list(map(len, groups)))]
        return normalize(torch.stack(means))


def _shares(cosines: Tensor, rival: Tensor | None = None) -> Tensor:
    """[concepts, words] -> each word's chance, and in a last column that of none of them."""
    rest = torch.zeros(len(cosines)) if rival is None else rival
    joined = torch.cat([cosines, rest.clamp_min(_LEAST_GENERAL)[:, None]], dim=1)
    return (_GENERAL_SCALE * joined).softmax(dim=1)


def fits_to_texts(siglip: Siglip, texts: Sequence[str], embeddings: Sequence[Embeddings]) -> Tensor:
    """The texts describe one thing. [classes, rank], in standard deviations over all concepts."""
    concepts = torch.from_numpy(np.stack([each.concepts for each in embeddings]))
    # A blank patch is a little like every text, so what any text would score is taken off.
    fits = concepts @ (siglip.texts(texts).mean(dim=0) - siglip.texts(_ANY_TEXT).mean(dim=0))
    seen = fits[concepts.any(dim=2)]
    return (fits - seen.mean()) / seen.std(correction=0).clamp_min(1e-6)

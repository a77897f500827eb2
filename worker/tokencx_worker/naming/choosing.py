"""From a class's embeddings to its concepts' names."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from tokencx_bank_store.suggestions import Embeddings, Suggestion
from tokencx_bank_store.words import Vocabulary, Word
from tokencx_worker.naming.siglip import Siglip

_OBJECT = ("a photo of a {}",)
_GENERAL = ("{}", "a close-up of {}")
_PART = ("the {{}} of a {}", "a close-up of the {{}} of a {}")
_SHARPNESS = 30
_LEAST_CONFIDENCE = 0.4


class Chooser:
    def __init__(self, siglip: Siglip, vocabulary: Vocabulary) -> None:
        self._siglip, self._vocabulary = siglip, vocabulary
        self._general = self._embedded(vocabulary.general, _GENERAL)
        self._objects = [(w, text) for w in vocabulary.objects for text in w.descriptions]

    def choose(self, label: str | None, embeddings: Embeddings) -> dict[int, Suggestion]:
        """Only for the concepts whose name is sure enough."""
        concepts, photos = map(torch.from_numpy, embeddings)
        objects = self._siglip.texts([_OBJECT[0].format(text) for _, text in self._objects])
        thing, text = self._objects[int((objects @ photos).argmax())]
        parts = self._vocabulary.objects[thing]
        texts = self._embedded(parts, [template.format(text) for template in _PART])
        own = normalize(concepts - concepts.mean(dim=0))
        chances = (_SHARPNESS * own @ normalize(texts - texts.mean(dim=0)).T).softmax(dim=1)
        on_object = concepts @ self._siglip.texts([f"a close-up of a {text}"])[0]
        general = torch.cat([concepts @ self._general.T, on_object[:, None]], dim=1)
        general = (100 * general).softmax(dim=1)
        chances = torch.cat([general[:, :-1], general[:, -1:] * chances], dim=1)
        words, (best, places) = [*self._vocabulary.general, *parts], chances.max(dim=1)
        return {
            k: Suggestion(name=words[at].name, kind=words[at].kind, confidence=round(chance, 2))
            for k, (chance, at) in enumerate(zip(best.tolist(), places.tolist(), strict=True))
            if chance >= _LEAST_CONFIDENCE and concepts[k].any()
        }

    def _embedded(self, words: Sequence[Word], templates: Sequence[str]) -> Tensor:
        """[words, width]: each the mean over its descriptions in each template."""
        groups = [[t.format(d) for d in word.descriptions for t in templates] for word in words]
        rows = self._siglip.texts([text for group in groups for text in group])
        means = [part.mean(dim=0) for part in rows.split(list(map(len, groups)))]
        return normalize(torch.stack(means))


def fits_to_text(siglip: Siglip, text: str, embeddings: Sequence[Embeddings]) -> Tensor:
    """[classes, rank]."""
    concepts = torch.from_numpy(np.stack([each.concepts for each in embeddings]))
    fits = concepts @ siglip.texts([text])[0]
    return (fits - fits.mean()) / fits.std()

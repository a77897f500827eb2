"""Words for an audit's findings: users' own names, and suggestions from SigLIP."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from PIL import Image
from torch import Tensor

from tokencx_bank_store.suggestions import Suggested
from tokencx_bank_store.words import read_vocabulary
from tokencx_core.errors import DownloadFailed
from tokencx_worker.features.audit.bank import BankMaps
from tokencx_worker.features.audit.concept_groups import ConceptGroup
from tokencx_worker.features.audit.survey import Survey, Surveyed
from tokencx_worker.features.name.choosing import Chooser
from tokencx_worker.features.name.embedding import embed_exemplars
from tokencx_worker.features.name.exemplar_views import ExemplarView
from tokencx_worker.features.name.siglip import Siglip
from tokencx_worker.passes.progress import Notice, OnProgress

_EXEMPLARS = 4  # of each concept
_PHOTOS_A_SIDE = 5
_MIN_LEAD = 0.015  # in cosine: how much better a word must fit its own side than the other


@dataclass(frozen=True)
class KnownNames:
    """The names that a bank's concepts already have, by class and then by concept."""

    given: Mapping[int, Mapping[int, str]] = field(default_factory=dict)
    suggested: Suggested = field(default_factory=dict)


@dataclass
class Namer:
    """Suggests words for what the report shows, and nothing else. SigLIP loads on first need."""

    survey: Survey
    load: Callable[[], Siglip] | None
    progress: OnProgress
    _wholes: dict[Surveyed, Tensor] = field(default_factory=dict)

    def concepts(self, maps: BankMaps, groups: Sequence[ConceptGroup]) -> Suggested:
        """Return names for the concepts of these groups' classes, in the audit's own bank."""
        if not groups or not (siglip := self._siglip):
            return {}
        survey, chooser, found = self.survey, Chooser(siglip, read_vocabulary()), {}
        photos = {"against/" * photo.is_against + photo.name: photo for photo in survey.photos}
        for class_id in dict.fromkeys(group.class_id for group in groups):
            by_photo = defaultdict(list)
            for exemplar in maps.bank.exemplars(class_id, limit=_EXEMPLARS):
                by_photo[photos[exemplar.rel_path]].append(exemplar)
            views = [ExemplarView(self._picture(photo), own) for photo, own in by_photo.items()]
            embedded = embed_exemplars(views, siglip, maps.bank.rank, survey.model.network.grid)
            found[class_id] = chooser.choose(survey.model.spec.classes[class_id].label, embedded)
        return found

    def side(self, own: Sequence[Surveyed], others: Sequence[Surveyed]) -> str | None:
        """Return the kind of image or scene that sets some photos apart from others, if any does.

        It must fit every one of these photos better than any of the others. It must also fit them
        better than X-rays, slides and the like do, to which none of these words applies.
        """
        if not (siglip := self._siglip):
            return None
        vocabulary = read_vocabulary()
        texts = siglip.texts([*vocabulary.scenes.values(), *vocabulary.other_domains])
        ours, theirs = (self._embedded(siglip, photos) @ texts.T for photos in (own, others))
        count, fits = len(vocabulary.scenes), ours.mean(dim=0)
        holds = (ours.amin(dim=0) > theirs.amax(dim=0)) & (fits >= theirs.mean(dim=0) + _MIN_LEAD)
        holds &= fits > fits[count:].max()
        best = int(fits.where(holds, -1)[:count].argmax())
        return [*vocabulary.scenes][best] if holds[best] else None

    def _embedded(self, siglip: Siglip, photos: Sequence[Surveyed]) -> Tensor:
        for photo in photos[:_PHOTOS_A_SIDE]:
            if photo not in self._wholes:
                self._wholes[photo] = siglip.photo(self._picture(photo))[0]
        return torch.stack([self._wholes[photo] for photo in photos[:_PHOTOS_A_SIDE]])

    def _picture(self, photo: Surveyed) -> Image.Image:
        return Image.fromarray(self.survey.pixels(photo))

    @cached_property
    def _siglip(self) -> Siglip | None:
        try:
            return self.load() if self.load else None
        except DownloadFailed as error:
            self.progress(Notice(f"The findings get no suggested names. {error.message}"))
            return None

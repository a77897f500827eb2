"""A concept's place in SigLIP's space, from the patches where its exemplars peak."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from tokencx_bank_store import Bank, BankStore, Exemplar
from tokencx_bank_store.crops import Source
from tokencx_bank_store.exemplar_photos import check_proportions
from tokencx_bank_store.suggestions import Embeddings
from tokencx_core import images
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import TokencxError
from tokencx_core.settings import Settings
from tokencx_worker.naming.siglip import Siglip
from tokencx_worker.photos.progress import OnProgress, Skipped
from tokencx_worker.photos.reading import load_photo

FindPhoto = Callable[[str], Path | None]  # from an exemplar's `rel_path`

EXEMPLARS = 7  # of each concept
_SPREAD = 0.7  # of the window around a peak, in patches
_PHOTOS_AT_ONCE = 4

_Shown = tuple[Image.Image, list[Exemplar]]


@dataclass(frozen=True)
class Embedder:
    settings: Settings
    spec: ModelSpec
    bank: Bank
    siglip: Siglip
    find: FindPhoto
    on_progress: OnProgress

    def embed(self, class_id: int) -> Embeddings | None:
        """One pass for each photo serves all concepts. None if the class has no pictures."""
        shown = list(self._shown(class_id, "bank")) or list(self._shown(class_id, "index"))
        concepts, wholes = None, []
        for at in range(0, len(shown), _PHOTOS_AT_ONCE):
            views, groups = zip(*shown[at : at + _PHOTOS_AT_ONCE], strict=True)
            embedded, tokens = self.siglip.photos(views)
            wholes.append(embedded)
            if concepts is None:
                concepts = torch.zeros(self.bank.rank, embedded.shape[1])
            for grid, exemplars in zip(tokens, groups, strict=True):
                places = self.siglip.places(_around(grid, exemplars, self.spec.grid))
                for place, exemplar in zip(places, exemplars, strict=True):
                    concepts[exemplar.concept] += place * exemplar.activation**2
        if concepts is None:
            return None
        whole = normalize(torch.cat(wholes).mean(dim=0), dim=0)
        return Embeddings(normalize(concepts, eps=1e-30).numpy(), whole.numpy())

    def _shown(self, class_id: int, source: Source) -> Iterator[_Shown]:
        """The model's view of each photo that is at hand, with the exemplars that lie in it."""
        crops = BankStore(self.settings.home).crops(self.bank, source)
        listed = self.bank.exemplars(class_id) if source == "bank" else crops.exemplars(class_id)
        by_photo: dict[object, list[Exemplar]] = {}
        for e in listed:
            if e.rank <= EXEMPLARS:
                by_photo.setdefault((e.rel_path, e.image_id, e.width, e.height), []).append(e)
        for exemplars in by_photo.values():
            first = exemplars[0]
            if stored := crops.picture(class_id, first.concept, first.rank, "photo"):
                photo = images.decode(stored, max_pixels=self.settings.max_pixels)
            elif source == "bank" and (path := self.find(first.rel_path)):
                try:
                    photo = load_photo(self.settings, path, self.spec.photo_side)
                    check_proportions(photo.width, photo.height, first)
                except TokencxError as error:
                    self.on_progress(Skipped(path, error.detail, error.code))
                    continue
            else:
                continue
            view = Image.fromarray(images.model_input(photo, self.spec))
            yield view.resize((self.siglip.side,) * 2, Image.Resampling.BICUBIC), exemplars


def _around(tokens: Tensor, exemplars: Sequence[Exemplar], grid: tuple[int, int]) -> Tensor:
    """The mean of `tokens`, [rows, columns, width], under a window at each exemplar's peak.

    The peak is a patch of the explained model's `grid`, which covers the same view.
    """
    peaks = torch.tensor([divmod(exemplar.patch_id, grid[1]) for exemplar in exemplars])
    windows = []
    for axis, (theirs, ours) in enumerate(zip(grid, tokens.shape, strict=False)):
        scale = ours / theirs
        distance = torch.arange(ours) + 0.5 - (peaks[:, axis, None] + 0.5) * scale
        windows.append((-((distance / (_SPREAD * max(scale, 1))) ** 2) / 2).softmax(dim=1))
    return torch.einsum("er,ec,rcw->ew", *windows, tokens)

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
from tokencx_worker.features.name.siglip import Siglip
from tokencx_worker.passes.progress import OnProgress, Skipped
from tokencx_worker.passes.reading import load_photo

FindPhoto = Callable[[str], Path | None]  # from an exemplar's `rel_path`

EXEMPLARS = 7  # of each concept
_SPREAD = 0.7  # of the window around a peak, in patches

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
        if not shown:
            return None
        wholes, places, exemplars = [], [], []
        for view, found in shown:
            whole, tokens = self.siglip.photo(view)
            wholes.append(whole)
            places.append(_around(tokens, found, self.spec.grid))
            exemplars += found
        weights = torch.zeros(self.bank.rank, len(exemplars))
        for at, exemplar in enumerate(exemplars):
            weights[exemplar.concept, at] = exemplar.activation**2
        concepts = weights @ self.siglip.places(torch.cat(places))
        whole = normalize(torch.stack(wholes).mean(dim=0), dim=0)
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
            yield Image.fromarray(images.model_input(photo, self.spec)), exemplars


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

"""One class's PLACE basis, exemplars and importance, from its photos' tokens."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any, Literal

import torch
from scipy.stats.qmc import Halton
from torch import Tensor

from tokencx_core.classes import EVERY_CLASS
from tokencx_core.datasets import ClassPhotos
from tokencx_core.schemas.build import BuildOptions
from tokencx_worker.engine.concepts.place.dictionary import Dictionary
from tokencx_worker.engine.concepts.place.factorise import fit_plain, refine
from tokencx_worker.engine.concepts.place.importance import Dimmed, dimmed, total_sobol
from tokencx_worker.engine.concepts.place.tokens import Split, Tokens, patches_of
from tokencx_worker.engine.networks.heads import predicted
from tokencx_worker.features.build.exemplars import Sized, Strongest
from tokencx_worker.features.build.fitting import PER_CLASS, FittedClass
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.progress import ignore
from tokencx_worker.passes.reading import Input

GROUP = 2
PHOTOS_FOR_ALL = 200
IMPORTANCE_PHOTOS = 8
_DESIGN_ROWS = 8  # of the Sobol design, for each photo
_NEUTRAL_PHOTOS = 32


def default_rank(photos: int, *, for_all: bool) -> int:
    """Return the paper's rank, or less where each photo would get a concept of its own."""
    return min(max(photos // 2, 8), 100) if for_all else 25


def targets_of(split: Split, tokens: Tokens, class_id: int) -> Tensor:
    """Return the class whose logit counts in each photo: in a bank for all, the predicted one."""
    if class_id != EVERY_CLASS.class_id:
        return torch.full((len(tokens.groups),), class_id)
    logits = torch.cat([split.logits(*photo) for photo in tokens.parts(8)])
    return predicted(logits, split.activation).cpu()


def importance_of(logits: Dimmed, targets: Tensor, rank: int, seed: int) -> Tensor:
    """Return the concepts' total Sobol indices, over the photos that `targets` has classes for."""
    points = Halton(2 * rank, seed=seed).random(len(targets) * _DESIGN_ROWS)
    designs = torch.from_numpy(points).float().view(len(targets), -1, 2, rank).transpose(1, 2)
    return total_sobol(lambda photo, scales: logits(photo, scales)[:, int(targets[photo])], designs)


class PlaceFitter:
    """Factorizes the patch tokens of each class, or of all photos as one."""

    def __init__(
        self, model: LoadedModel, groups: Sequence[ClassPhotos], options: BuildOptions
    ) -> None:
        self._model, self._groups, self.seed, self.borrows = model, groups, options.seed, False
        self.format_version: Literal[1, 2] = 2
        self.recipe: str = options.objective or "gram"
        for_all, side = groups[0].info == EVERY_CLASS, options.group or GROUP
        self.per_class = options.per_class or (PHOTOS_FOR_ALL if for_all else PER_CLASS)
        photos = min(self.per_class, len(groups[0].entries))
        self.rank = options.rank or default_rank(photos, for_all=for_all)
        self._split = Split(model.network, model.spec.block, side, model.spec.activation)
        wanted = IMPORTANCE_PHOTOS if options.importance is None else options.importance
        self._importance = wanted if model.spec.has_head else 0
        self.provenance: dict[str, Any] = {"group": side, "importance": self._importance}

    def read(self, class_id: int, inputs: Sequence[Input]) -> Tensor:
        return self._model.tokens(inputs, self._split.block)

    def fit(
        self, class_id: int, rows: Tensor, photos: Sequence[Sized], stage: Callable[[str], None]
    ) -> FittedClass:
        """Fit one class to its [photos, tokens, channels]. Exemplars use unpooled patches."""
        split, rows = self._split, rows.to(self._split.network.device)
        stage("fitting")
        tokens = split.pool(rows)
        plain = fit_plain(tokens, self.rank, self.seed)
        fit = refine(plain, self.recipe, split.logits, self.seed, activation=split.activation)
        dictionary, strongest = Dictionary(fit.basis()), Strongest()
        for source, patches in zip(photos, patches_of(split.network, rows), strict=True):
            strongest.add(source, dictionary.encode(patches).T)
        codes = torch.stack([dictionary.encode(groups) for groups in tokens.groups])
        explained = dictionary.explained_variance(tokens.groups, codes)
        diagnostics: dict[str, Any] = {
            "photos": len(photos),
            "relative_error": (1 - explained) ** 0.5,
            "explained_variance": explained,
            "epochs": fit.epochs,
        }
        if self._importance:
            stage("importance")
            targets = targets_of(split, tokens.take(slice(self._importance)), class_id)
            logits = dimmed(split, self._neutral_prefix, codes, dictionary.decode)
            diagnostics["importance"] = importance_of(
                logits, targets, self.rank, self.seed
            ).tolist()
            diagnostics["importance_photos"] = len(targets)
        return FittedClass(dictionary.rows.T.contiguous().cpu().numpy(), strongest, diagnostics)

    @cached_property
    def _neutral_prefix(self) -> Tensor:
        """The mean class and register tokens, over photos that the classes give in turn."""
        turns = zip_longest(*(group.photos(self.seed) for group in self._groups))
        entries = filter(None, chain.from_iterable(turns))
        found = []
        for batch in self._model.batches(entries, ignore, _NEUTRAL_PHOTOS):
            tokens = self._model.tokens([photo.input for photo in batch], self._split.block)
            found.append(self._split.pool(tokens).prefix)
        return torch.cat(found).mean(dim=0)

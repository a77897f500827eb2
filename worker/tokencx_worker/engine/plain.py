"""The engine: pixels and targets in, concept maps out. This is the path that runs anywhere."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokencx_worker.engine.concepts.bases import BasisSource, TableCache, recipe_of
from tokencx_worker.engine.concepts.evidence import Evidence, check_targets, compute_evidence
from tokencx_worker.engine.concepts.recipes.recipe import Recipe
from tokencx_worker.engine.concepts.scores import ConceptMaps, concept_maps
from tokencx_worker.engine.concepts.versus import check_versus
from tokencx_worker.engine.memory import halving
from tokencx_worker.engine.networks.split import SplitNetwork
from tokencx_worker.engine.solvers.nmf import factorise_each
from tokencx_worker.engine.solvers.nnls import Tables, prepare, solve

RANK_WITHOUT_BANK = 4
EPOCHS_FOR_ONE_IMAGE = 10


class Explanations(NamedTuple):
    """On the host. The maps hold one row for each target of each image, image by image."""

    logits: Tensor  # [images, classes]
    targets: Tensor  # [images, targets]
    maps: ConceptMaps  # [images * targets, ...]


class Engine:
    def __init__(self, network: SplitNetwork, *, batch: int = 4, cache_bytes: int = 2**26) -> None:
        self.network = network
        self.batch = batch  # the most images in one pass
        self.sizes: tuple[int, ...] = (1,)  # of the passes that `warm_up` must run
        self._tables = TableCache(cache_bytes)

    def explain(
        self,
        pixels: Tensor,
        targets: Tensor,
        bank: BasisSource | None,
        block: int,
        versus: Tensor | None = None,
    ) -> Explanations:
        """pixels: uint8 [images, height, width, 3]; targets: int64 [images, targets]; on the host.

        A negative target is a place among the predictions: see `evidence.most_likely`.
        `versus`, int64 [images], holds a class whose logit is taken off each target's, or
        `versus.NO_CLASS` or `versus.RUNNER_UP`.
        """
        check_targets(targets, self.network.classes)
        if versus is not None:
            check_versus(versus, self.network.classes)

        def run(rows: slice) -> Explanations:
            others = None if versus is None else versus[rows]
            return self.explain_at_once(pixels[rows], targets[rows], bank, block, others)

        return join(halving(run, len(pixels)))

    def explain_at_once(
        self,
        pixels: Tensor,
        targets: Tensor,
        bank: BasisSource | None,
        block: int,
        versus: Tensor | None = None,
    ) -> Explanations:
        """`explain`, with no retry when memory runs out."""
        parts = []
        for images, wanted, others in self.passes(pixels, targets, versus):
            found = self.evidence(images, wanted, block, recipe_of(bank), others)
            maps = self.project(
                found.evidence.flatten(0, 1), found.targets.flatten().tolist(), bank
            )
            parts.append(Explanations(found.logits.cpu(), found.targets.cpu(), maps))
        return join(parts)

    def passes(
        self, pixels: Tensor, targets: Tensor, versus: Tensor | None
    ) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """The three in parts of at most `batch` images."""
        for start in range(0, len(pixels), self.batch):
            rows = slice(start, start + self.batch)
            yield pixels[rows], targets[rows], None if versus is None else versus[rows]

    def evidence(
        self,
        pixels: Tensor,
        targets: Tensor,
        block: int,
        recipe: Recipe,
        versus: Tensor | None = None,
    ) -> Evidence:
        """One pass of at most `batch` images. Its inputs are on the host, and its result is not."""
        device = self.network.device
        pixels, targets = pixels.to(device), targets.to(device)
        others = None if versus is None else versus.to(device)
        return compute_evidence(self.network, pixels, targets, block, recipe, others)

    def project(
        self, evidence: Tensor, classes: Sequence[int], bank: BasisSource | None
    ) -> ConceptMaps:
        """evidence: [n, patches, channels], and its n classes -> their maps, on the host.

        A class that the bank lacks gets a basis fitted to that evidence alone.
        """
        recipe = recipe_of(bank)
        tables = {
            row: self._tables.get(bank, class_id)
            for row, class_id in enumerate(classes)
            if bank is not None and bank.basis(class_id) is not None
        }
        if lacking := [row for row in range(len(classes)) if row not in tables]:
            rank = RANK_WITHOUT_BANK if bank is None else bank.rank
            # The decompositions raise on a NaN, which is the caller's to find in the maps.
            fitted = factorise_each(evidence[lacking].nan_to_num_(), rank, EPOCHS_FOR_ONE_IMAGE)
            own = prepare(fitted.cpu(), recipe.exclusivity)
            tables |= {row: own.take(slice(at, at + 1)) for at, row in enumerate(lacking)}
        joined = Tables.join([tables[row] for row in range(len(classes))])
        joined = Tables(*(part.to(evidence.device) for part in joined))
        maps = concept_maps(solve(evidence, joined), joined.energy_form, evidence, recipe)
        return ConceptMaps(*(part.cpu() for part in maps))


def join(parts: Sequence[Explanations]) -> Explanations:
    logits, targets, maps = zip(*parts, strict=True)
    return Explanations(
        torch.cat(logits), torch.cat(targets), ConceptMaps(*map(torch.cat, zip(*maps, strict=True)))
    )

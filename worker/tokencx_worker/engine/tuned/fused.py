"""The engine for accelerators: all of a batch is queued on the device before the host waits."""

from typing import NamedTuple

from torch import Tensor

from tokencx_worker.engine.concepts.bases import BasisSource
from tokencx_worker.engine.concepts.scores import ConceptMaps, concept_maps
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.plain import Engine, Explanations, join
from tokencx_worker.engine.solvers.nnls_triton import KERNEL_RANKS, solve_fused
from tokencx_worker.engine.tuned.resident import ResidentBank, ResidentBanks


class Queued(NamedTuple):
    """One pass. The host tensors hold their values only after `FusedEngine.wait`."""

    explanations: Explanations
    solved: Tensor  # bool [images * targets]
    evidence: Tensor  # [images * targets, patches, channels], on the device


class FusedEngine(Engine):
    """The top class is known only on the device, so its basis is looked up there.

    A class that is not resident, has no basis, or has nearly dependent columns is finished by the
    plain solver after the batch, from the evidence that is still on the device. So is every class
    of a bank whose rank is above `KERNEL_RANKS`. A batch that overflows half precision goes to
    `fallback`.
    """

    def __init__(
        self,
        vit: SplitViT,
        *,
        batch: int,
        cache_bytes: int = 2**28,
        fallback: Engine | None = None,
    ) -> None:
        super().__init__(vit, batch=batch)
        self._fallback = fallback
        self.resident = ResidentBanks(vit.classes, cache_bytes, vit.device)

    def explain_at_once(
        self,
        pixels: Tensor,
        targets: Tensor,
        bank: BasisSource | None,
        block: int,
        versus: Tensor | None = None,
    ) -> Explanations:
        if bank is None or bank.rank > KERNEL_RANKS[-1]:
            found = super().explain_at_once(pixels, targets, bank, block, versus)
        else:
            found = self._explain_resident(pixels, targets, bank, block, versus)
        if self._fallback is None or (found.logits.sum() + found.maps.saliency.sum()).isfinite():
            return found
        return self._fallback.explain_at_once(pixels, targets, bank, block, versus)

    def _explain_resident(
        self, pixels: Tensor, targets: Tensor, bank: BasisSource, block: int, versus: Tensor | None
    ) -> Explanations:
        resident = self.resident.get(bank)
        passes = [
            self.queue(images, wanted, resident, block, others)
            for images, wanted, others in self.passes(pixels, targets, versus)
        ]
        self.wait()
        for explanations, solved, evidence in passes:
            if not solved.all():
                rows = (~solved).nonzero()[:, 0]
                classes = explanations.targets.flatten()[rows].tolist()
                finished = self.project(evidence[rows.to(evidence.device)], classes, bank)
                for whole, part in zip(explanations.maps, finished, strict=True):
                    whole[rows] = part
        joined = join([queued.explanations for queued in passes])
        resident.admit(joined.targets.flatten().tolist())
        return joined

    def queue(
        self,
        pixels: Tensor,
        targets: Tensor,
        resident: ResidentBank,
        block: int,
        versus: Tensor | None = None,
    ) -> Queued:
        """Never waits for the device."""
        found = self.evidence(pixels, targets, block, resident.recipe, versus)
        evidence = found.evidence.flatten(0, 1)
        slots = resident.slot_of_class[found.targets.flatten()]
        activations = solve_fused(evidence, resident.tables, slots)
        maps = concept_maps(
            activations, resident.tables.energy_form[slots], evidence, resident.recipe
        )
        results = found.logits, found.targets, resident.tables.regular[slots], *maps
        logits, classes, solved, *parts = (part.to("cpu", non_blocking=True) for part in results)
        return Queued(Explanations(logits, classes, ConceptMaps(*parts)), solved, evidence)

    def wait(self) -> None:
        """Return when all that was queued is done. The host queues nothing."""

"""Token-CX and PLACE behind one protocol. The bank's kind decides which of them runs.

A class that the bank has no basis for has no bank concepts. Its `activations` are zero and marked,
so that whatever compares photos can leave it out. Its `maps` come from concepts that are fitted to
that one image, and the answer warns of it.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tokencx_bank_store.memory import ConceptBank
from tokencx_core.classes import EVERY_CLASS
from tokencx_core.errors import InvalidOption, per_front_end
from tokencx_core.tasks import BankRef, Concepts, Floats, Task
from tokencx_worker.engine.concepts.bases import TableCache, recipe_of
from tokencx_worker.engine.concepts.evidence import (
    check_targets,
    compute_evidence,
)
from tokencx_worker.engine.concepts.place.dictionary import Dictionary
from tokencx_worker.engine.concepts.place.tokens import patches_of, split_signs
from tokencx_worker.engine.concepts.versus import likeliest
from tokencx_worker.engine.plain import (
    EPOCHS_FOR_ONE_IMAGE,
    RANK_WITHOUT_BANK,
    Engine,
)
from tokencx_worker.engine.solvers.nmf import factorise_each
from tokencx_worker.engine.solvers.nnls import Tables, solve
from tokencx_worker.explainer.outcomes import ClassMaps, ImageMaps, class_name
from tokencx_worker.explainer.shows import SuggestionSource, vote_on_regions
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.checks import finite

_TABLE_BYTES = 2**26


class Activations(NamedTuple):
    """How strongly a bank's concepts fire in each patch of some images. All are on the host."""

    logits: Tensor  # [images, classes]; a model with no head has no classes
    targets: Tensor  # [images, targets]; in a bank for all photos, the id of `EVERY_CLASS`
    values: Tensor  # [images, targets, rank, rows, columns]
    in_bank: Tensor  # bool [images, targets]; where it is false, the values are zero
    scale: Tensor  # [images, targets]: the norm of the image's longest evidence or patch token


class ConceptMethod(Protocol):
    """A way to find a bank's concepts in images.

    `targets` is int64 [images, targets], where -1 is the most likely class, -2 the next and so on.
    `versus` is int64 [images], as `Engine.explain` takes it. Both are on the host.
    """

    def maps(self, inputs: Tensor, targets: Tensor, versus: Tensor | None) -> list[ImageMaps]:
        """Return the scores, heatmaps and saliency of each target in each image."""

    def activations(self, batch: Tensor, targets: Tensor, versus: Tensor | None) -> Activations:
        """Return the raw activations for one batch of inputs."""

    def warnings(self, task: Task, maps: Sequence[ClassMaps]) -> Iterator[str]:
        """Yield what the reader of one photo's answer must know about these maps."""


def concept_method(
    model: LoadedModel, bank: ConceptBank | None, suggestions: SuggestionSource = None
) -> ConceptMethod:
    """Return the method that reads this bank. With no bank, that is Token-CX."""
    if bank and bank.kind == "place":
        return Place(model, bank)
    return TokenCx(model, bank, suggestions)


class TokenCx:
    """Decomposes a class's evidence, which comes from the gradient of its logit."""

    def __init__(
        self, model: LoadedModel, bank: ConceptBank | None, suggestions: SuggestionSource
    ) -> None:
        self._model, self._bank, self._suggestions = model, bank, suggestions
        self._block = model.spec.block if bank is None else bank.block
        self._tables = TableCache(_TABLE_BYTES)

    def maps(self, inputs: Tensor, targets: Tensor, versus: Tensor | None) -> list[ImageMaps]:
        found = self._engine().explain(inputs, targets, self._bank, self._block, versus)
        finite(found.maps.saliency)
        shows = vote_on_regions(self._model, self._bank, found, self._suggestions)
        rows = zip(zip(*(part.numpy() for part in found.maps), strict=True), shows, strict=True)
        grid = self._model.network.grid
        return [
            ImageMaps(logits, [_class_maps(grid, self._bank, at, *next(rows)) for at in classes])
            for logits, classes in zip(finite(found.logits), found.targets.tolist(), strict=True)
        ]

    def activations(self, batch: Tensor, targets: Tensor, versus: Tensor | None) -> Activations:
        bank, network = self._bank, self._model.fast_network or self._model.network
        assert bank is not None
        check_targets(targets, network.classes)
        found = compute_evidence(
            network,
            batch.detach().to(network.device),
            targets.to(network.device),
            self._block,
            recipe_of(bank),
            None if versus is None else versus.to(network.device),
        )
        evidence, classes = finite(found.evidence), found.targets.cpu()
        in_bank = _has_basis(bank, classes)
        values = torch.zeros(*classes.shape, bank.rank, evidence.shape[2])
        if in_bank.any():
            joined = Tables.join([self._tables.get(bank, at) for at in classes[in_bank].tolist()])
            tables = Tables(*(part.to(network.device) for part in joined))
            values[in_bank] = solve(evidence[in_bank.to(network.device)], tables).cpu()
        scale = evidence.norm(dim=-1).amax(dim=-1).cpu()
        values = torch.unflatten(values, -1, network.grid)
        return Activations(found.logits.float().cpu(), classes, values, in_bank, scale)

    def warnings(self, task: Task, maps: Sequence[ClassMaps]) -> Iterator[str]:
        spec, bank = self._model.spec, self._bank
        for class_id, _, concepts in maps:
            assert concepts is not None
            if concepts.bank is None:
                owner = f"The bank {bank.name!r}" if bank else f"{spec.name} has no bank, so it"
                build = per_front_end(cli="tokencx banks build", python="Explainer.fit")
                yield (
                    f"{owner} has no basis for {class_name(spec, class_id)}. Its concepts were "
                    "fitted to this image alone: they have no exemplars and do not compare across "
                    f"images. `{build}` makes a bank."
                )
            if not concepts.scores.any():
                name = class_name(spec, class_id)
                yield f"The evidence for {name} is empty, so its maps are zero."

    def _engine(self) -> Engine:
        if (engine := self._model.engine) is None:
            name = self._model.spec.name
            build = per_front_end(
                cli=f"tokencx banks build PHOTOS --model {name} --name first --kind place "
                "--activate",
                python="Explainer.fit(photos, kind='place')",
            )
            raise InvalidOption(
                f"{name} has no head, so it needs a label-free bank: `{build}`. "
                "Or give it a head with `tokencx models probe`."
            )
        return engine


class Place:
    """Decomposes the patch tokens themselves: one forward pass, with no gradient and no head."""

    def __init__(self, model: LoadedModel, bank: ConceptBank) -> None:
        self._model, self._bank = model, bank

    @torch.no_grad()
    def maps(self, inputs: Tensor, targets: Tensor, versus: Tensor | None) -> list[ImageMaps]:
        def class_maps(patches: Tensor, class_id: int) -> ClassMaps:
            stored = _stored_concepts(self._bank, class_id, patches.device)
            dictionary, importance = stored or (_fitted_to(patches), None)
            found = [part.cpu().numpy() for part in dictionary.maps(patches, importance)]
            return _class_maps(self._model.network.grid, self._bank, class_id, found)

        def run(rows: slice) -> list[ImageMaps]:
            tokens = self._model.tokens(inputs[rows], self._bank.block)
            logits, classes, patches = self._forward(tokens, targets[rows])
            return [
                ImageMaps(own, [class_maps(patches[image], at) for at in classes[image].tolist()])
                for image, own in enumerate(finite(logits))
            ]

        parts = self._model.in_batches(run, len(inputs))
        return [image for part in parts for image in part]

    @torch.no_grad()
    def activations(self, batch: Tensor, targets: Tensor, versus: Tensor | None) -> Activations:
        network = self._model.network
        tokens = self._model.tokens(batch, self._bank.block)
        logits, classes, patches = self._forward(tokens.to(network.device), targets)
        in_bank = _has_basis(self._bank, classes)
        values = torch.zeros(*classes.shape, self._bank.rank, patches.shape[1])
        for image, slot in in_bank.nonzero().tolist():
            stored = _stored_concepts(self._bank, int(classes[image, slot]), network.device)
            assert stored is not None
            values[image, slot] = stored[0].encode(patches[image]).T
        scale = patches.norm(dim=-1).amax(dim=-1, keepdim=True).cpu().expand_as(classes)
        values = torch.unflatten(values, -1, network.grid)
        return Activations(logits, classes, values, in_bank, scale)

    def warnings(self, task: Task, maps: Sequence[ClassMaps]) -> Iterator[str]:
        bank = self._bank
        if bank.for_all:
            unused = {
                "target": len(task.targets) > task.contributions,
                "top_k": task.top_k > 1,
                "interventions": task.interventions,
                "versus": task.versus is not None and not task.contributions,
            }
            if names := ", ".join(repr(name) for name, is_unused in unused.items() if is_unused):
                only = " Its contributions are for one class alone." * task.contributions
                yield (
                    f"The bank {bank.name!r} is for all photos and explains no class, so these "
                    f"options have no effect on its maps: {names}.{only}"
                )
        elif task.versus is not None:
            yield (
                f"The maps of the bank {bank.name!r} use no logit, "
                "so 'versus' does not change them."
            )
        for class_id, _, concepts in maps:
            if concepts and concepts.bank is None:
                build = per_front_end(
                    cli="tokencx banks build --kind place --scope all",
                    python="Explainer.fit(photos, kind='place', scope='all')",
                )
                yield (
                    f"The bank {bank.name!r} has no basis for "
                    f"{class_name(self._model.spec, class_id)}. Its concepts were fitted to this "
                    "image alone: they are not tied to the class, have no exemplars and do not "
                    f"compare across images. `{build}` makes a bank for all photos."
                )

    def _forward(self, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits, the classes that `targets` stand for, and the patch tokens."""
        network, logits = self._model.network, torch.empty(len(finite(tokens)), 0)
        if network.classes:
            logits = network.tail(tokens, self._bank.block)[0].cpu()
        if self._bank.for_all:
            classes = torch.full((len(tokens), 1), EVERY_CLASS.class_id)
        else:
            ranked = likeliest(logits, targets.shape[1])
            classes = torch.where(targets < 0, ranked.gather(1, (-1 - targets).relu()), targets)
        return logits, classes, patches_of(network, tokens)


def _has_basis(bank: ConceptBank, classes: Tensor) -> Tensor:
    return torch.tensor([[bank.basis(at) is not None for at in row] for row in classes.tolist()])


@lru_cache(maxsize=64)
def _stored_concepts(
    bank: ConceptBank, class_id: int, device: torch.device
) -> tuple[Dictionary, Tensor | None] | None:
    """Return a PLACE class's dictionary and importance, or None if the bank lacks the class."""
    if (basis := bank.basis(class_id)) is None:
        return None
    importance = bank.importance(class_id) or ()
    weights = torch.tensor(importance, device=device) if any(importance) else None
    return Dictionary(torch.tensor(basis.T, device=device).contiguous()), weights


def _fitted_to(patches: Tensor) -> Dictionary:
    (basis,) = factorise_each(split_signs(patches)[None], RANK_WITHOUT_BANK, EPOCHS_FOR_ONE_IMAGE)
    return Dictionary(basis.T)


def _class_maps(
    grid: tuple[int, int],
    bank: ConceptBank | None,
    class_id: int,
    row: Sequence[Floats],
    shows: tuple[str | None, ...] = (),
) -> ClassMaps:
    """Lay one row of the engine's `ConceptMaps` out on the grid."""
    scores, shares, heatmaps, saliency, variance, _ = row
    source = None
    if bank and bank.basis(class_id) is not None:
        source = BankRef(bank.name, bank.sha256, bank.rank, bank.block)
    on_grid = heatmaps.reshape(-1, *grid)
    concepts = Concepts(scores, shares, on_grid, float(variance), source, shows=shows)
    return ClassMaps(class_id, saliency.reshape(grid), concepts)

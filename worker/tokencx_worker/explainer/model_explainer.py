"""The explainer that every feature and every interface runs on. It knows no settings or home."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from tokencx_bank_store.memory import ConceptBank
from tokencx_bank_store.saved import SavedConcept
from tokencx_core.errors import InvalidOption
from tokencx_core.methods import TOKEN_CX, find_method
from tokencx_core.tasks import Outcome, Task
from tokencx_worker.engine.concepts.versus import NO_CLASS
from tokencx_worker.engine.networks.heads import default_targets
from tokencx_worker.explainer.attribution import attribute_task
from tokencx_worker.explainer.concept_methods import Activations, concept_method
from tokencx_worker.explainer.contributions import add_contributions
from tokencx_worker.explainer.outcomes import ImageMaps, outcome_of, versus_of
from tokencx_worker.explainer.outlines import add_outlines
from tokencx_worker.explainer.saved_concepts import map_saved_concepts
from tokencx_worker.explainer.shows import SuggestionSource
from tokencx_worker.models.loaded import Inputs, LoadedModel, stacked
from tokencx_worker.models.sam import Sam
from tokencx_worker.passes.checks import finite

# One class for each image, with None for the predicted one, or int64 [images, targets].
Classes = Tensor | Sequence[int | None] | None


class SavedConceptSource(Protocol):
    """Finds a model's saved concepts by name, as `SavedConcepts` does on disk."""

    def get(self, model: str, name: str) -> SavedConcept: ...


class ModelExplainer:
    """A model and a bank. Inputs and targets go in, and arrays on the host come out.

    Inputs are uint8 pixels [images, height, width, 3], which are normalized as the model expects,
    or floats [images, channels, height, width], which reach the network unchanged. Any number may
    be passed: they go through the network in batches, which are halved if memory runs out.

    Args:
        model: The loaded model.
        bank: A bank on disk or in memory. With none, concepts are fitted to each image alone.
        sam: Segment Anything, for tasks that ask for `refine="sam"`.
        saved: Where the saved concepts are that tasks name.
        suggestions: The bank's suggested names, which vote on what each region shows, or the home
            that holds them. The bundled ones need none.
    """

    def __init__(
        self,
        model: LoadedModel,
        bank: ConceptBank | None = None,
        *,
        sam: Sam | None = None,
        saved: SavedConceptSource | None = None,
        suggestions: SuggestionSource = None,
    ) -> None:
        if bank is not None:
            model.check_bank(bank)
        self.model, self.bank = model, bank
        self._sam, self._saved = sam, saved
        self._method = concept_method(model, bank, suggestions)

    @torch.no_grad()
    def logits(self, inputs: Inputs) -> Tensor:
        """Return the model's outputs, [images, classes], in the model's `precision`."""
        split = self.model.fast_network or self.model.backbone.split

        def run(rows: slice) -> Tensor:
            images = stacked(inputs[rows]).to(self.model.backbone.device)
            if split is not None:
                return split.logits(split.normalise(images)).float().cpu()
            backbone = self.model.backbone
            return backbone.logits(torch.stack([*map(backbone.normalise, images)])).cpu()

        parts = [*self.model.in_batches(run, len(inputs))]
        return finite(torch.cat(parts)) if parts else torch.empty(0, len(self.model.spec.classes))

    def tokens(self, inputs: Inputs, block: int | None = None) -> Tensor:
        """Return the tokens that leave `block`, by default the bank's: [images, tokens, channels].

        They start with the network's `prefix` class tokens, and then follow the grid row by row.
        """
        at = block or (self.bank or self.model.spec).block
        parts = self.model.in_batches(
            lambda rows: self.model.tokens(inputs[rows], at).cpu(), len(inputs)
        )
        return finite(torch.cat([*parts]))

    def activations(
        self, inputs: Inputs, targets: Classes = None, versus: Classes = None
    ) -> Activations:
        """Return how strongly the bank's concepts fire in each patch of each image.

        Args:
            inputs: The images.
            targets: The classes whose concepts are wanted. The default is the predicted class.
            versus: For each image, a class whose logit is subtracted from the target's, or None.
        """
        if self.bank is None:
            raise InvalidOption(f"{self.model.spec.name} has no bank of concepts; build one first.")
        count = len(inputs)
        wanted, others = self._targets(targets, count), _versus(versus)

        def run(rows: slice) -> Activations:
            batch, own = stacked(inputs[rows]), None if others is None else others[rows]
            return self._method.activations(batch, wanted[rows], own)

        found = Activations(*map(torch.cat, zip(*self.model.in_batches(run, count), strict=True)))
        finite(found.logits)
        return found

    def maps(
        self, inputs: Inputs, targets: Classes = None, versus: Classes = None
    ) -> list[ImageMaps]:
        """Return each image's logits, and the saliency and concepts of each of its targets.

        The arguments are those of `activations`.
        """
        wanted, others = self._targets(targets, len(inputs)), _versus(versus)
        return self._method.maps(stacked(inputs), wanted, others)

    def explain(
        self, tasks: Sequence[Task], between_passes: Callable[[], None] = lambda: None
    ) -> list[Outcome]:
        """Return the whole answer to each task. The tasks' `model` and `bank` are not read.

        Args:
            tasks: Photos with their options. They share a method and a number of classes.
            between_passes: Called between two passes of a slow method. It may raise to stop it.
        """
        outcomes = zip(tasks, self.start(tasks, between_passes), strict=True)
        return [self.finish(task, outcome, between_passes) for task, outcome in outcomes]

    def start(self, tasks: Sequence[Task], between_passes: Callable[[], None]) -> list[Outcome]:
        """Do the part of `explain` that the tasks share: the logits and the maps."""
        spec, started = self.model.spec, time.perf_counter()
        method = find_method(tasks[0].method)
        for task in tasks:
            method.check(
                spec,
                interventions=task.interventions,
                contributions=task.contributions,
                versus=task.versus is not None,
            )
        if method.name != TOKEN_CX:
            outcomes = [attribute_task(self.model, method, task, between_passes) for task in tasks]
        else:
            most = max(len(spec.classes), 1) if spec.has_head else 1
            targets = [
                task.targets or default_targets(spec.activation, min(task.top_k, most))
                for task in tasks
            ]
            versus = versus_of(tasks) if any(task.versus is not None for task in tasks) else None
            found = self.maps([task.pixels for task in tasks], torch.tensor(targets), versus)
            outcomes = [
                outcome_of(task, spec, own, self._method.warnings(task, own.classes))
                for task, own in zip(tasks, found, strict=True)
            ]
        elapsed = (time.perf_counter() - started) * 1e3
        return [replace(each, compute_ms=elapsed, batch_size=len(tasks)) for each in outcomes]

    def finish(self, task: Task, outcome: Outcome, between_passes: Callable[[], None]) -> Outcome:
        """Add what one task asks for beyond its maps: contributions, outlines, saved concepts."""
        started = time.perf_counter()
        if task.interventions or task.contributions:
            outcome = add_contributions(self.model, task, outcome, between_passes)
        outcome = add_outlines(self.model, self._sam, task, outcome, between_passes)
        if task.concepts:
            if self._saved is None:
                raise InvalidOption(f"This model has no saved concept {task.concepts[0]!r}.")
            concepts = [self._saved.get(self.model.spec.name, name) for name in task.concepts]
            outcome = replace(outcome, named=map_saved_concepts(self.model, concepts, task.pixels))
        elapsed = (time.perf_counter() - started) * 1e3
        return replace(outcome, compute_ms=outcome.compute_ms + elapsed)

    def _targets(self, targets: Classes, count: int) -> Tensor:
        if isinstance(targets, Tensor):
            return targets.reshape(count, -1)
        (predicted,) = default_targets(self.model.spec.activation, 1)
        wanted = [None] * count if targets is None else targets
        return torch.tensor([[predicted if at is None else at] for at in wanted])


def _versus(versus: Classes) -> Tensor | None:
    if versus is None or isinstance(versus, Tensor):
        return versus
    return torch.tensor([NO_CLASS if at is None else at for at in versus])

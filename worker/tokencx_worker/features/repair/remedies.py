"""Tries the remedies that apply to a shortcut, the cheap ones first, and cross-validates each."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tokencx_core.errors import InvalidOption, option
from tokencx_core.schemas.repair import RepairOptions
from tokencx_core.tasks import Floats
from tokencx_worker.engine.networks.split import SplitNetwork
from tokencx_worker.features.audit.stages import Stage
from tokencx_worker.features.audit.survey import Survey, evenly
from tokencx_worker.features.repair.counterfactuals import MAX_EDITED, Case, Editor
from tokencx_worker.features.repair.examples import Candidate, Examples, best_of, score
from tokencx_worker.features.repair.heads import HeadLayer, head_layer, refitted_heads
from tokencx_worker.features.repair.tokens import LastBlockInputs
from tokencx_worker.features.repair.tuning import TuningSet, tune
from tokencx_worker.features.repair.verdict import change_interval
from tokencx_worker.passes.progress import Notice
from tokencx_worker.validation.duplicates import Indices, large_array

_STILL_MISLED = 0.05  # the accuracy that pastes must cost the best head for tuning to be tried


@dataclass(frozen=True, eq=False)
class Remedies:
    """The remedies for one model and one set of examples.

    Attributes:
        cases: The edited photos. Each has two rows in `examples`, pasted and then erased.
        tunable: If given, only parameters with these names may be tuned.
        may_be_memorized: The model's features were trained on these photos.
    """

    survey: Survey
    examples: Examples
    editor: Editor
    cases: Sequence[Case]
    options: RepairOptions
    tunable: Collection[str] | None = None
    may_be_memorized: bool = False

    def candidates(self, stage: Stage) -> tuple[list[Candidate], Floats]:
        """Return the cross-validated candidates, and the old model's margins on edited photos."""
        examples, layer, remedy = self.examples, head_layer(self.survey), self.options.remedy
        if layer is None and remedy == "head":
            raise InvalidOption(
                f"{self.survey.model.spec.name} does not end in a linear layer with a bias, so its "
                f"head cannot be refitted; leave out {option('remedy')}."
            )
        editing, refitting, tuning = stage.split(
            4 * bool(self.cases), 1, 2 * bool(self.cases) + 0.1
        )
        features, before = self._run_edited(layer, editing.called("Pasting and painting over"))
        found: list[Candidate] = []
        if layer and (remedy == "head" or (remedy == "auto" and self._can_judge_heads)):
            found += refitted_heads(examples, features, layer, refitting.called("Refitting").reach)
        can_tune = bool(self.cases) or examples.can_be_balanced
        if can_tune and (not found or (remedy == "auto" and self._needs_tuning(found))):
            found += self._tuning(found, tuning.called("Tuning"))
        return found, before

    @property
    def _can_judge_heads(self) -> bool:
        """Features that have memorized a photo tell its class through any paste.

        Every head then looks perfect on pastes, so only real counter-examples could choose one.
        """
        examples = self.examples
        is_partial = len(examples.known) < examples.class_count
        return examples.can_be_balanced or is_partial or not self.may_be_memorized

    def _needs_tuning(self, heads: Sequence[Candidate]) -> bool:
        """Tuning learns from the same pastes, so it adds nothing once a head withstands them.

        It would also move the logits of classes with no photo, which nothing could check.
        """
        examples = self.examples
        if not self.cases or len(examples.known) < len(self.survey.labels):
            return False
        trained = [one for one in heads if one.remedy == "counterfactual_head"]
        is_right = best_of(examples, trained, examples.is_training).margins > 0
        pasted = np.flatnonzero(examples.versions == 1)
        hosts, is_against = np.array([c.photo.row for c in self.cases]), examples.is_against[pasted]
        plain, edited = is_right[hosts[is_against]], is_right[pasted[is_against]]
        lost = plain.sum() - edited.sum()
        return bool(lost > _STILL_MISLED * len(plain)) and change_interval(plain, edited)[1] < 0

    @torch.no_grad()
    def _run_edited(self, layer: HeadLayer | None, stage: Stage) -> tuple[Floats, Floats]:
        """Return the head's input for every example, and the margins of the edited ones."""
        survey, network, count = self.survey, self.survey.model.network, len(self.survey.photos)
        features, margins, seen = survey.features, np.zeros(2 * len(self.cases), np.float32), []
        if self.cases:
            features = large_array((len(self.examples.folds), features.shape[1]), np.float32)
            features[:count] = survey.features
        hook = layer and layer.layer.register_forward_pre_hook(lambda _, own: seen.append(own[0]))
        try:
            for at, case in enumerate(self.cases):
                rows = count + 2 * at + np.arange(2)
                logits = self._logits(network, self._edited(case))
                margins[rows - count] = self.examples.margins(rows, logits)
                if seen:
                    features[rows] = seen.pop().reshape(2, features.shape[1], -1).mean(2).cpu()
                stage.reach((at + 1) / len(self.cases))
        finally:
            if hook:
                hook.remove()
        return features, margins

    def _tuning(self, heads: Sequence[Candidate], stage: Stage) -> list[Candidate]:
        """Return tuning as a candidate, unless it already trails a head on the first half.

        Tuning is slow, so it is cross-validated on two halves: the odd and the even folds.
        """
        examples, stages = self.examples, stage.split(1, 1, 2)
        folds = examples.training_folds
        margins = np.zeros(len(examples.folds), np.float32)
        for half, own in zip((folds[::2], folds[1::2]), stages, strict=False):
            rows = np.flatnonzero(np.isin(examples.folds, half))
            margins[rows] = self._margins(self._tune(half, own)[0], rows)
            used = np.isin(examples.folds, half)
            if own is stages[0] and heads:
                rival = best_of(examples, heads, examples.is_training).margins
                if score(examples, margins, used) <= score(examples, rival, used):
                    stage.on_progress(Notice("Tuning the last block did no better than the head."))
                    return []

        def fit() -> tuple[dict[str, Tensor], Floats]:
            network, tuned = self._tune([], stages[2])
            return tuned, self._margins(network, np.flatnonzero(~examples.is_training))

        if self.cases:
            words = "Tune the last block on counterfactual photos"
            return [Candidate("counterfactual_tuning", words, margins, fit)]
        words = "Tune the last block on balanced groups"
        return [Candidate("balanced_tuning", words, margins, fit)]

    def _tune(self, without: Sequence[int], stage: Stage) -> tuple[SplitNetwork, dict[str, Tensor]]:
        examples, photos, model = self.examples, self.survey.photos, self.survey.model
        used = examples.without(without)
        cases = [case for at, case in enumerate(self.cases) if used[len(photos) + 2 * at]]
        if cases:
            rows = np.array([case.photo.row for case in cases])
            weights = 1 / np.bincount(examples.classes[rows])[examples.classes[rows]]
        else:
            usable = [photo for photo in photos if used[photo.row]]
            sides = ([p for p in usable if examples.is_against[p.row] == side] for side in (0, 1))
            rows = np.array([p.row for own in sides for p in evenly(own, MAX_EDITED)])
            weights = examples.weights(np.isin(np.arange(len(used)), rows))[rows]

        def tokens(at: int) -> Tensor:
            return torch.cat([self._original(rows[at]), *map(self._edited, cases[at : at + 1])])

        labels = torch.from_numpy(examples.targets(rows))
        activation = "softmax" if model.spec.sides else model.spec.activation
        given = TuningSet(tokens, labels, torch.from_numpy(weights), activation)
        seed, block = self.options.seed, self._inputs.block
        return tune(model.network, block, self.tunable, given, seed, stage.reach)

    def _margins(self, network: SplitNetwork, rows: Indices) -> Floats:
        count, found = len(self.survey.photos), np.zeros(len(rows), np.float32)
        for at, row in enumerate(rows.tolist()):
            case, version = divmod(row - count, 2)
            tokens = self._edited(self.cases[case])[[version]] if case >= 0 else self._original(row)
            found[at] = self.examples.margins(rows[[at]], self._logits(network, tokens))[0]
        return found

    @torch.no_grad()
    def _logits(self, network: SplitNetwork, tokens: Tensor) -> Floats:
        return network.tail(tokens.to(network.device), self._inputs.block)[0].cpu().numpy()

    def _original(self, row: int) -> Tensor:
        photo = self.survey.photos[row]
        return self._inputs.of(photo, lambda: [self.survey.image(photo)])

    def _edited(self, case: Case) -> Tensor:
        return self._inputs.of(case, lambda: self.editor.versions(case)[1:])

    @cached_property
    def _inputs(self) -> LastBlockInputs:
        return LastBlockInputs(self.survey.model, self.survey.cache)

"""What the model's layers give for a set of photos: activations, or gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from tokencx_core.datasets import Entry
from tokencx_worker.engine.networks.heads import centred
from tokencx_worker.explainer.layers import LOGITS
from tokencx_worker.models.loaded import LoadedModel, stacked
from tokencx_worker.passes.cache import PassCache, Tensors
from tokencx_worker.passes.checks import finite
from tokencx_worker.passes.progress import Steps
from tokencx_worker.passes.reading import Input, batches

ByLayer = list[Tensor]  # one tensor for each layer, whose last axis is that layer's channels


@dataclass(frozen=True)
class LayerReadings:
    """A set of photos."""

    rows: ByLayer  # activations, or gradients: [photos, channels]
    logit: Tensor  # [photos]: the target's, less what decides nothing

    @classmethod
    def of(
        cls, found: Tensors, layers: Sequence[str], target: int, activation: str = "softmax"
    ) -> "LayerReadings":
        logits = centred(found[LOGITS], activation)
        return cls([found[layer] for layer in layers], logits[:, target])

    def __len__(self) -> int:
        return len(self.logit)

    def __getitem__(self, photos: slice | Tensor) -> "LayerReadings":
        return LayerReadings([layer[photos] for layer in self.rows], self.logit[photos])


def read_layers(
    model: LoadedModel,
    photos: Sequence[Entry],
    read: Callable[[Tensor], Tensors],
    setup: object,
    cache: PassCache,
    steps: Steps,
) -> list[Tensors]:
    """Return what `read` gives for each readable photo. `setup` names it in the cache."""
    rows: list[Tensors] = []
    for batch in batches(photos, model.read, model.backbone.batch, steps.on_progress):
        inputs = [photo.input for photo in batch]

        def run(missing: list[int], inputs: list[Input] = inputs) -> list[Tensors]:
            found = read(stacked([inputs[at] for at in missing]))
            return [{name: finite(found[name][at]) for name in found} for at in range(len(missing))]

        rows += cache.rows((model.identity, setup), inputs, run)
        steps.advance(len(batch))
    return rows

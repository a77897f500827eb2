"""Whether a class relies on a concept: two effects on its logit, each tested by resampling photos.

TCAV's own test compares runs that share one set of examples, so it calls almost any fixed set
significant. Its score also counts signs alone, however small the slope, and where a confident
model's logit is flat, the sign is chance. So the verdict rests on sizes:

- lift: how much higher the logit is on the examples than on random photos;
- slope: how much the logit of the class's own photos rises along the step from random photos to
  the examples, to first order, averaged over the layers.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tokencx_worker.features.concept_test.activations import ByLayer, LayerReadings
from tokencx_worker.features.concept_test.statistics.results import Effect
from tokencx_worker.features.statistics import holm

LEVEL = 0.01
LEAST_SHARE = 0.25  # of the gap: even a mark that a model has never seen often moves it a tenth
_DRAWS = 9999


@dataclass(frozen=True)
class Reliance:
    lift: Effect
    slope: Effect
    layer_p: list[float]

    @property
    def decisive(self) -> Effect | None:
        """The effect that is both significant and large enough; the lift, where both are."""
        effects = self.lift, self.slope
        return next((e for e in effects if e.p < LEVEL and abs(e.share) >= LEAST_SHARE), None)


def class_gap(images: LayerReadings, random: LayerReadings) -> float:
    """Return how far the class's logit exceeds that of random photos, but at least their spread."""
    gap = images.logit.mean() - random.logit.mean()
    return max(float(gap), float(random.logit.std()), 1e-12)


def weigh(
    images: LayerReadings, concepts: list[LayerReadings], random: LayerReadings, seed: int
) -> list[Reliance]:
    """Test each concept's effects, with p-values corrected together. `images` holds gradients."""
    gap, lifts, slopes, by_layer = class_gap(images, random), [], [], []
    for concept in concepts:
        lift, p = _lift(concept.logit, random.logit, seed)
        lifts.append((lift / gap, p))
        slope, p, layer_p = _slope(images.rows, concept.rows, random.rows, seed)
        slopes.append((slope / gap, p))
        by_layer.append([min(p * len(concepts), 1) for p in layer_p])
    shares, p_values = zip(*lifts, *slopes, strict=True)
    effects = [Effect(share=s, p=p) for s, p in zip(shares, holm(p_values), strict=True)]
    return list(map(Reliance, effects[: len(concepts)], effects[len(concepts) :], by_layer))


def _lift(concept: Tensor, random: Tensor, seed: int) -> tuple[float, float]:
    """A permutation test of the difference in means."""
    both = torch.cat([concept, random]).double()
    lift = both[: len(concept)].mean() - both[len(concept) :].mean()
    by_chance = _contrasts(len(both), len(concept), seed).double() @ (both - both.mean())
    return float(lift), float(_p(by_chance.abs(), lift.abs()))


def _slope(
    gradients: ByLayer, concept: ByLayer, random: ByLayer, seed: int
) -> tuple[float, float, list[float]]:
    """The slope, its p-value, and each layer's, corrected for the layers by their maximum.

    What is tested is the step's angle to the gradients, against the steps of random concepts. Its
    length would only say that the examples are not random photos, which is known.
    """
    count = len(random[0])
    contrasts = _contrasts(count, min(len(concept[0]), count // 2), seed)
    slopes, angles = [], []
    for rising, examples, others in zip(gradients, concept, random, strict=True):
        step, others = examples.mean(dim=0) - others.mean(dim=0), others - others.mean(dim=0)
        heading = normalize(rising, dim=1, eps=1e-30).mean(dim=0)
        lengths = ((contrasts @ (others @ others.T)) * contrasts).sum(dim=1).clamp_min(1e-30).sqrt()
        by_chance = contrasts @ (others @ heading) / lengths
        seen = normalize(step, dim=0) @ heading
        angles.append(torch.cat([seen[None], by_chance]) / by_chance.std().clamp_min(1e-30))
        slopes.append(rising.mean(dim=0) @ step)
    scaled, slope = torch.stack(angles), float(torch.stack(slopes).mean())
    overall = scaled.mean(dim=0)
    p = float(_p(overall[1:].abs(), overall[0].abs())) if overall[0] * slope > 0 else 1.0
    return slope, p, _p(scaled[:, 1:].abs().amax(dim=0), scaled[:, :1].abs()).tolist()


def _contrasts(photos: int, chosen: int, seed: int) -> Tensor:
    """[draws, photos]: each row takes the mean of a random set, less the mean of the rest."""
    lots = torch.rand(_DRAWS, photos, generator=torch.Generator().manual_seed(seed))
    rest = torch.full_like(lots, -1 / (photos - chosen))
    return rest.scatter_(1, lots.topk(chosen, sorted=False).indices, 1 / chosen)


def _p(by_chance: Tensor, seen: Tensor) -> Tensor:
    return ((by_chance >= seen * (1 - 1e-6)).sum(dim=-1).double() + 1) / (len(by_chance) + 1)

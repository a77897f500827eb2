"""What a test found, in one sentence, and why its other figures may seem to differ."""

from collections.abc import Iterator

from tokencx_worker.features.concept_test.statistics.reliance import LEAST_SHARE, LEVEL, Reliance
from tokencx_worker.features.concept_test.statistics.results import Concept, Effect

TELLS_APART = 0.7  # an AUC
_ONE_SIDED = 0.8  # a TCAV score that reads like a finding


def verdict(name: str, label: str, reliance: Reliance) -> str:
    if effect := reliance.decisive:
        way = "for" if effect.share > 0 else "against"
        return f"The model counts “{name}” {way} “{label}”: {_finding(reliance, effect)}."
    sure = [effect for effect in (reliance.lift, reliance.slope) if effect.p < LEVEL]
    why = "it moves the class's score no more than chance would"
    if sure:
        why = f"{_finding(reliance, sure[0])}, under the {LEAST_SHARE:.0%} that counts"
    return f"No evidence that the model relies on “{name}” for “{label}”: {why}."


def notes(concept: Concept) -> Iterator[str]:
    """Yield a note for each figure that a reader could take to contradict the verdict."""
    tcav = concept.tcav.mean
    if not concept.significant:
        if max(tcav, 1 - tcav) >= _ONE_SIDED:
            yield (
                f"Its TCAV score of {tcav:.2f} is no finding: that score counts signs alone, and "
                "can reach 0 or 1 with no effect at all."
            )
        return
    sign = 1 if concept.direction == "for" else -1
    if sign * concept.slope.share < LEAST_SHARE or concept.slope.p >= LEVEL:
        yield (
            "The verdict rests on the lift, which is the model's real answer to the examples. The "
            "slope does not follow it, as is usual for a small mark: more of a mark that the "
            "class's photos already show adds nothing."
        )
    elif sign * concept.lift.share < LEAST_SHARE or concept.lift.p >= LEVEL:
        yield (
            "The verdict rests on the slope. The lift does not follow it, so the concept counts "
            "together with the rest of the class, and not alone."
        )
    if sign * (tcav - 0.5) < _ONE_SIDED - 0.5:
        yield (
            f"Its TCAV score of {tcav:.2f} does not weaken this: that score counts the signs of "
            "gradients, which are chance where the model is already sure."
        )
    if concept.tcav.auc < TELLS_APART:
        yield (
            "It is too small a part of a photo for most layers to tell the examples from random "
            f"photos (held-out AUC {concept.tcav.auc:.2f}). That blurs the layers' scores, and "
            "leaves the verdict as it is."
        )


def _finding(reliance: Reliance, effect: Effect) -> str:
    verb = "raise" if effect.share > 0 else "lower"
    cause = f"its examples {verb} the class's score"
    if effect is reliance.slope:
        cause = f"more of it in the class's photos would {verb} their score"
    size = int(100 * abs(effect.share))  # rounded down, so that it never passes for the limit
    return f"{cause} by {size}% of the gap between random photos and the class's own"

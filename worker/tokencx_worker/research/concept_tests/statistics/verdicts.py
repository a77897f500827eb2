"""What a test found, in one sentence."""

from tokencx_worker.research.concept_tests.statistics.reliance import LEAST_SHARE, LEVEL, Reliance
from tokencx_worker.research.concept_tests.statistics.results import Effect


def verdict(name: str, label: str, reliance: Reliance) -> str:
    if effect := reliance.decisive:
        way = "for" if effect.share > 0 else "against"
        return f"The model counts “{name}” {way} “{label}”: {_finding(reliance, effect)}."
    sure = [effect for effect in (reliance.lift, reliance.slope) if effect.p < LEVEL]
    why = "it moves the class's score no more than chance would"
    if sure:
        why = f"{_finding(reliance, sure[0])}, under the {LEAST_SHARE:.0%} that counts"
    return f"No evidence that the model relies on “{name}” for “{label}”: {why}."


def _finding(reliance: Reliance, effect: Effect) -> str:
    verb = "raise" if effect.share > 0 else "lower"
    cause = f"its examples {verb} the class's score"
    if effect is reliance.slope:
        cause = f"more of it in the class's photos would {verb} their score"
    size = int(100 * abs(effect.share))  # rounded down, so that it never passes for the limit
    return f"{cause} by {size}% of the gap between random photos and the class's own"

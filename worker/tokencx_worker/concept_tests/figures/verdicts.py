"""What a test found, in one sentence."""

from tokencx_worker.concept_tests.figures.reliance import LEVEL, Reliance


def verdict(name: str, label: str, reliance: Reliance) -> str:
    effect = reliance.decisive
    if effect is None:
        sure = [abs(e.share) for e in (reliance.lift, reliance.slope) if e.p < LEVEL]
        why = "it moves the class's score no more than chance would"
        if sure:
            why = f"it moves the class's score by only {max(sure):.0%} of {_GAP}"
        return f"No evidence that the model uses “{name}” for “{label}”: {why}."
    way, verb = ("for", "raise") if effect.share > 0 else ("against", "lower")
    cause = f"its examples {verb} the class's score"
    if effect is reliance.slope:
        cause = f"adding it to the class's photos would {verb} their score"
    return (
        f"The model counts “{name}” {way} “{label}”: {cause} by {abs(effect.share):.0%} of {_GAP}."
    )


_GAP = "the gap between random photos and the class's own"

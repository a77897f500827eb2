"""From signs to one figure: a shortcut is foreign to the object, and the model leans on it.

A bird's head also flips other birds when it is pasted on them, and a harmless border also keeps to
one place. So the two kinds of sign are multiplied.
"""

from math import prod

from tokencx_core.audits import Signs, Strength

LEAST_SUSPICION = 0.1
_POSSIBLE, _STRONG = 0.35, 0.6


def foreignness(signs: Signs) -> float:
    """Any one sign can speak for it, and each further one adds to that."""
    chances = (
        0.9 * signs.copies,
        0.8 * (signs.off_object or 0),
        0.6 * (signs.name or 0),
        0.6 * signs.at_edge,
        0.6 * signs.at_edge * signs.one_place,
    )
    return 1 - prod(1 - chance for chance in chances)


def reliance(signs: Signs) -> float:
    """A share of the evidence alone cannot make a suspect strong."""
    measured = (signs.lift, signs.flips, signs.loss, signs.errors)
    chances = (0.35 * signs.share, *(value or 0 for value in measured))
    return 1 - prod(1 - chance for chance in chances)


def suspicion(signs: Signs) -> float:
    return float(foreignness(signs) * reliance(signs) ** 0.5)


def strength(signs: Signs) -> Strength:
    found = suspicion(signs)
    return "strong" if found >= _STRONG else "possible" if found >= _POSSIBLE else "weak"

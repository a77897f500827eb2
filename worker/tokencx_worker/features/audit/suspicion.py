"""From signs to one figure: a shortcut is foreign to the object, and the model leans on it.

A bird's head also flips other birds when it is pasted on them, and a harmless border also keeps to
one place. So the two kinds of sign are multiplied. That the model does without the object is a
sign of both kinds.
"""

from math import prod

from tokencx_core.schemas.audit import Signs, Strength

LEAST_SUSPICION = 0.1
POSSIBLE, _STRONG = 0.35, 0.6
_NEAR_EDGE = 0.75


def foreignness(signs: Signs) -> float:
    """Any one sign can speak for it, and each further one adds to that."""
    chances = (
        0.9 * signs.copies,
        0.8 * (signs.off_object or 0),
        0.5 * (signs.without_object or 0),
        0.6 * (signs.name or 0),
        0.5 * signs.at_edge,
        0.8 * signs.one_place * min(signs.at_edge / _NEAR_EDGE, 1),  # objects keep to the middle
    )
    return 1 - prod(1 - chance for chance in chances)


def reliance(signs: Signs) -> float:
    """A share of the evidence alone cannot make a suspect strong."""
    pasting = max(signs.lift or 0, signs.flips or 0)
    chances = 0.35 * signs.share, pasting, signs.loss, signs.errors, signs.without_object
    return 1 - prod(1 - (chance or 0) for chance in chances)


def suspicion(signs: Signs) -> float:
    return float(foreignness(signs) * reliance(signs) ** 0.5)


def strength(signs: Signs) -> Strength:
    found = suspicion(signs)
    return "strong" if found >= _STRONG else "possible" if found >= POSSIBLE else "weak"

"""Words for how one kind of photo differs from another, taken from their measured properties."""

import colorsys
from bisect import bisect

import numpy as np

from tokencx_core.tasks import Floats
from tokencx_worker.features.audit.partitions import auc
from tokencx_worker.features.audit.predictions import Flags
from tokencx_worker.features.audit.properties import COLOUR, IMAGE_PROPERTIES, PROPERTIES

_MIN_AUC = 0.85  # with which a property must tell the two kinds apart
_MAX_WORDS = 2
_COLOUR_COLUMNS = [PROPERTIES.index(prop) for prop in COLOUR]
_HUES = (  # where each one ends, in degrees
    (20, "red", "redder"),
    (45, "orange or brown", "more orange or brown"),
    (70, "yellow", "yellower"),
    (165, "green", "greener"),
    (255, "blue", "bluer"),
    (335, "purple or pink", "more purple or pink"),
    (361, "red", "redder"),
)


def differences(properties: Floats, is_own: Flags) -> list[str]:
    """Return how some photos differ from the rest, in words that follow "they tend to be".

    A property counts if it tells the two apart, and by enough to notice. File properties are
    named only where nothing can be seen.

    Args:
        properties: [photos, `PROPERTIES`].
        is_own: The photos to describe.
    """
    visible, invisible = list[tuple[float, str]](), list[tuple[float, str]]()
    for prop, values in zip(PROPERTIES, properties.T, strict=True):
        is_known = np.isfinite(values)
        values, side = values[is_known], is_own[is_known]
        area = auc(values, side)
        if max(area, 1 - area) < _MIN_AUC:
            continue
        if abs(np.median(values[side]) - np.median(values[~side])) >= prop.noticeable:
            word = prop.high if area > 0.5 else prop.low
            word = colour_word(properties, is_own) if prop in COLOUR else word
            (visible if prop in IMAGE_PROPERTIES else invisible).append((-abs(area - 0.5), word))
    return [*dict.fromkeys(word for _, word in sorted(visible or invisible))][:_MAX_WORDS]


def colour_word(properties: Floats, is_own: Flags) -> str:
    """Return the one colour in which some photos differ from the rest.

    It is the hue of the difference. Grey photos beside yellow ones are "less yellow", not "bluer".
    """
    own, other = (np.median(properties[at][:, _COLOUR_COLUMNS], axis=0) for at in (is_own, ~is_own))
    is_stronger = np.linalg.norm(own) >= np.linalg.norm(other)
    yellow, red = (own - other if is_stronger else other - own).tolist()
    hue = 360 * colorsys.rgb_to_hsv(2 + red / 2, 2 - red / 2, 2 - yellow)[0]
    _, colour, more = _HUES[bisect([end for end, *_ in _HUES], hue)]
    return more if is_stronger else f"less {colour}"

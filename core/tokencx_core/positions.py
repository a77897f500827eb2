"""Says in words where a concept's region lies in the photo."""

import numpy as np

from tokencx_core.tasks import Floats

REGION = 0.4  # of a map's highest value; the pictures outline the same region
_CELLS = (
    *("at the upper left", "at the top", "at the upper right"),
    *("on the left", "in the centre", "on the right"),
    *("at the lower left", "at the bottom", "at the lower right"),
)
_COMPACT = 0.17  # the largest root mean square distance from its centre, in sides of the photo
_MOST = 0.8  # of the region, which must lie in a zone


def positions_of(heatmaps: Floats, view: tuple[float, float, float, float]) -> list[str | None]:
    """Return a phrase such as "at the upper left" for each map, or None for a map of zeros.

    Args:
        heatmaps: [concepts, rows, columns], each with a highest value of 1.
        view: x0, y0, x1, y1 of the box that the maps cover, as fractions of the photo.
    """
    count, rows, columns = heatmaps.shape
    row, column = np.divmod(np.arange(rows * columns), columns)
    x = view[0] + (column + 0.5) / columns * (view[2] - view[0])
    y = view[1] + (row + 0.5) / rows * (view[3] - view[1])
    across, down = np.abs(x - 0.5), np.abs(y - 0.5)
    zones = {  # for a region that is not compact; the first that holds most of it is taken
        "along the top": y < 1 / 3,
        "along the bottom": y > 2 / 3,
        "along the left side": x < 1 / 3,
        "along the right side": x > 2 / 3,
        "in the corners": np.minimum(across, down) > 0.25,
        "in the upper half": y < 0.5,
        "in the lower half": y > 0.5,
        "in the left half": x < 0.5,
        "in the right half": x > 0.5,
        "around the centre": np.maximum(across, down) < 0.33,
        "near the edges": np.maximum(across, down) > 0.3,
        "in several places": np.ones_like(x),
    }
    weights = np.where(heatmaps >= REGION, heatmaps, 0).reshape(count, -1)
    totals = weights.sum(axis=1)
    means = weights @ np.stack([x, y, x**2 + y**2, *zones.values()], axis=1)
    means /= np.maximum(totals, 1e-9)[:, None]
    phrases: list[str | None] = []
    for total, (mean_x, mean_y, squares, *held) in zip(totals, means.tolist(), strict=True):
        if not total:
            phrases.append(None)
        elif squares - mean_x**2 - mean_y**2 <= _COMPACT**2:
            phrases.append(_CELLS[3 * int(3 * mean_y) + int(3 * mean_x)])
        else:
            phrases.append(next(z for z, part in zip(zones, held, strict=True) if part >= _MOST))
    return phrases

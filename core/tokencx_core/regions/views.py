"""Where a map lies in the photo. Its cells divide the model's view, a box in pixels, evenly."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokencx_core.schemas.answer import Box

Ints = NDArray[np.int64]


def pixels_within(view: Box) -> tuple[int, int, int, int]:
    """The box of the pixels whose centres lie in the view."""
    x0, y0, x1, y1 = (math.ceil(edge - 0.5) for edge in view)
    return x0, y0, x1, y1


def peak_of(values: ArrayLike, view: Box) -> tuple[float, float]:
    """x and y of the centre of the highest cell. values: [rows, columns]."""
    grid = np.asarray(values)
    (rows, columns), (x0, y0, x1, y1) = grid.shape, view
    row, column = divmod(int(grid.argmax()), columns)
    return x0 + (column + 0.5) * (x1 - x0) / columns, y0 + (row + 0.5) * (y1 - y0) / rows


def enlarged(values: ArrayLike, view: Box, x: ArrayLike, y: ArrayLike) -> NDArray[np.float64]:
    """The map at these columns and rows of the photo, bilinearly: [y, x]."""
    grid, (x0, y0, x1, y1) = np.asarray(values, np.float64), view

    def weights(places: ArrayLike, start: float, end: float, cells: int) -> NDArray[np.float64]:
        at = ((np.asarray(places) - start) * cells / (end - start) - 0.5).clip(0, cells - 1)
        return np.asarray((1 - np.abs(at[:, None] - np.arange(cells))).clip(0))

    return weights(y, y0, y1, grid.shape[0]) @ grid @ weights(x, x0, x1, grid.shape[1]).T


def peak_within(
    values: ArrayLike, view: Box, rows: Ints, starts: Ints, ends: Ints
) -> tuple[float, float]:
    """As `peak_of`, among the pixels of these runs. It keeps off the ends of a run."""
    grid, (x0, y0, x1, y1) = np.asarray(values), view
    peak_x, peak_y = peak_of(grid, view)
    if ((rows == int(peak_y)) & (starts <= peak_x) & (peak_x < ends)).any():
        return peak_x, peak_y
    x = np.floor(starts[:, None] + (ends - starts)[:, None] * np.array([0.5, 0.25, 0.75])) + 0.5
    y = np.broadcast_to(rows[:, None] + 0.5, x.shape)
    down = ((y - y0) * grid.shape[0] / (y1 - y0)).astype(int).clip(0, grid.shape[0] - 1)
    across = ((x - x0) * grid.shape[1] / (x1 - x0)).astype(int).clip(0, grid.shape[1] - 1)
    found = grid[down, across]
    best = np.where(found == found.max(), (ends - starts)[:, None], 0).argmax()  # the widest
    return float(x.flat[best]), float(y.flat[best])

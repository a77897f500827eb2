"""Where a map lies in the photo. Its cells divide the model's view, a box in pixels, evenly."""

import math

import numpy as np
from numpy.typing import ArrayLike

from tokencx_core.schemas import Box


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

"""Masks as runs of pixels along rows, so that their cost follows the outline and not the area."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokencx_core.errors import TooLarge
from tokencx_core.regions import outlines
from tokencx_core.regions.views import pixels_within
from tokencx_core.schemas.answer import Box

Ints = NDArray[np.int64]

MAX_SIDE = 65_535
BYTES_PER_PIXEL = 3  # the most that a format needs, while it holds a mask as a bitmap


@dataclass(frozen=True, eq=False)
class Mask:
    """A set of a photo's pixels, stored as horizontal runs.

    Run `i` covers `starts[i] <= x < ends[i]` of `rows[i]`. Runs are in order and never touch.
    """

    width: int
    height: int
    rows: Ints
    starts: Ints
    ends: Ints

    def __repr__(self) -> str:
        return f"Mask({self.area} of {self.width} x {self.height} pixels)"

    @property
    def area(self) -> int:
        """The number of its pixels."""
        return int((self.ends - self.starts).sum())

    @property
    def box(self) -> tuple[int, int, int, int]:
        """Its bounding box as x0, y0, x1, y1. The second corner lies just outside the mask."""
        return (
            int(self.starts.min()),
            int(self.rows[0]),
            int(self.ends.max()),
            int(self.rows[-1]) + 1,
        )

    def cropped(self) -> "Mask":
        """The same pixels, with their box as the whole picture."""
        x0, y0, x1, y1 = self.box
        return Mask(x1 - x0, y1 - y0, self.rows - y0, self.starts - x0, self.ends - x0)

    def to_array(self) -> NDArray[np.bool_]:
        """Return the mask as booleans: [height, width]."""
        counts = self.counts()
        return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(self.height, self.width)

    def counts(self) -> Ints:
        """The lengths of off and on runs in turn, row by row, starting with off."""
        edges = np.stack([self.starts, self.ends], axis=1) + (self.rows * self.width)[:, None]
        return _lengths(edges.ravel(), self.width * self.height)

    def column_counts(self) -> Ints:
        """As `counts`, but column by column."""
        # A column changes between two rows exactly where the outline runs level between them.
        x, y = outlines.corners(self.rows, self.starts, self.ends)
        left, right = outlines.level_pairs(x, y).T
        spans = x[right] - x[left]
        columns = np.repeat(x[left] - (spans.cumsum() - spans), spans) + np.arange(spans.sum())
        edges = columns * self.height + np.repeat(y[left], spans)
        return _lengths(edges, self.width * self.height)

    def without_pieces_under(self, pixels: float) -> "Mask":
        piece = outlines.pieces(self.rows, self.starts, self.ends)
        return self._runs(np.bincount(piece, self.ends - self.starts)[piece] >= pixels)

    def piece_nearest(self, x: float, y: float) -> "Mask":
        """Return the connected piece that holds this point, or else the one closest to it."""
        if not self.area:
            return self
        across = np.clip(x, self.starts, self.ends) - x
        piece = outlines.pieces(self.rows, self.starts, self.ends)
        return self._runs(piece == piece[np.hypot(across, self.rows + 0.5 - y).argmin()])

    def pieces(self) -> list["Mask"]:
        """The connected ones, the largest first."""
        piece = outlines.pieces(self.rows, self.starts, self.ends)
        order = np.argsort(piece, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(piece[order])) + 1)
        found = [self._runs(runs) for runs in groups if len(runs)]
        return sorted(found, key=lambda mask: -mask.area)

    def emptied(self) -> "Mask":
        return self._runs(slice(0))

    def __and__(self, other: "Mask") -> "Mask":
        return self._where(other, (3,))

    def __or__(self, other: "Mask") -> "Mask":
        return self._where(other, (1, 2, 3))

    def __sub__(self, other: "Mask") -> "Mask":
        return self._where(other, (1,))

    def _where(self, other: "Mask", kept: tuple[int, ...]) -> "Mask":
        """A pixel counts 1 in this mask and 2 in the other. Those with a `kept` sum remain."""
        own, others = self._edges(), other._edges()
        places = np.union1d(own, others)
        sums = own.searchsorted(places, "right") % 2 + others.searchsorted(places, "right") % 2 * 2
        changes = np.diff(np.isin(sums, kept), prepend=False)
        return _between(places[changes], self.width, self.height)

    def _edges(self) -> Ints:
        starts = self.rows * (self.width + 1)
        return np.stack([starts + self.starts, starts + self.ends], axis=1).ravel()

    def _runs(self, keep: NDArray[np.bool_] | Ints | slice) -> "Mask":
        return Mask(self.width, self.height, self.rows[keep], self.starts[keep], self.ends[keep])

    def polygons(self) -> list[Ints]:
        """Return each piece's outer border as [corners, 2], simple enough to correct by hand."""
        tolerance = max(self.width, self.height) / 400
        rings = outlines.outer_rings(self.rows, self.starts, self.ends)
        return [outlines.simplify(ring, tolerance) for ring in rings]


def threshold_map(
    values: ArrayLike, width: int, height: int, threshold: float, view: Box | None = None
) -> Mask:
    """The pixels where a map, upsampled bilinearly to `view` of the photo, reaches `threshold`.

    values: [rows, columns]. Along a row of pixels the upsampled map is linear between the centres
    of its cells, so the crossings are solved for, and the map is never built at full size.
    """
    if max(width, height) > MAX_SIDE:
        raise TooLarge(
            f"Regions need a photo of at most {MAX_SIDE:,} pixels a side; scale it down."
        )
    grid = np.asarray(values, np.float64)
    x0, y0, x1, y1 = view = view or (0, 0, width, height)
    first, top, last, bottom = pixels_within(view)
    at = (np.arange(top, bottom) + 0.5 - y0) * len(grid) / (y1 - y0) - 0.5
    lines = np.stack([np.interp(at, np.arange(len(grid)), column) for column in grid.T], axis=1)
    columns = lines.shape[1]
    rows, after = np.nonzero(np.diff(lines >= threshold, axis=1, prepend=False, append=False))

    x = np.where(after == 0, 0.0, width)
    inner = (after > 0) & (after < columns)
    left, right = lines[rows[inner], after[inner] - 1], lines[rows[inner], after[inner]]
    crossing = after[inner] - 0.5 + (threshold - left) / (right - left)
    x[inner] = x0 + crossing * (x1 - x0) / columns - 0.5
    x[0::2], x[1::2] = np.ceil(x[0::2]), np.floor(x[1::2]) + 1

    stride = width + 1  # keeps a row's end apart from the next row's start
    edges = _uncancelled((rows + top) * stride + x.clip(first, last).astype(np.int64))
    return _between(edges, width, height)


def _between(edges: Ints, width: int, height: int) -> Mask:
    """edges: where runs start and end in turn, in rows that are one pixel wider than the photo."""
    stride = width + 1
    return Mask(width, height, edges[0::2] // stride, edges[0::2] % stride, edges[1::2] % stride)


def _uncancelled(edges: Ints) -> Ints:
    """Two changes at one place are none."""
    places, times = np.unique(edges, return_counts=True)
    return np.compress(times % 2 == 1, places)


def _lengths(edges: Ints, total: int) -> Ints:
    return np.diff(_uncancelled(edges[edges < total]), prepend=0, append=total)

"""The border of a mask that is given as runs. Pixels that meet only at a corner are not joined.

Run `i` has the corners `4i` to `4i + 3`: top right, bottom right, bottom left, top left. Going
clockwise, a border enters a run's side at an even corner and leaves it at the next.
"""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def corners(rows: Ints, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    x = np.stack([ends, ends, starts, starts], axis=1)
    y = np.stack([rows, rows + 1, rows + 1, rows], axis=1)
    return x.ravel(), y.ravel()


def level_pairs(x: Ints, y: Ints) -> Ints:
    """The corners at the two ends of each level stretch of border: [stretches, left and right].

    Between two rows, border and no border alternate at every corner.
    """
    is_start = np.arange(len(x)) % 4 >= 2
    return np.lexsort((is_start, x, y)).reshape(-1, 2)


def pieces(rows: Ints, starts: Ints, ends: Ints) -> Ints:
    """For each run, the first run of its connected piece."""
    first, second = (level_pairs(*corners(rows, starts, ends)) // 4).T
    root = np.arange(len(rows))
    while (root[first] != root[second]).any():
        a, b = root[first], root[second]
        np.minimum.at(root, np.maximum(a, b), np.minimum(a, b))
        while (root != root[root]).any():
            root = root[root]
    return root


def outer_rings(rows: Ints, starts: Ints, ends: Ints) -> list[Ints]:
    """Each piece's outer border, exactly: [corners, xy]."""
    return rings(rows, starts, ends, np.unique(pieces(rows, starts, ends)))


def rings(rows: Ints, starts: Ints, ends: Ints, runs: Ints) -> list[Ints]:
    """The borders, of pieces or of holes, that pass the left ends of these runs."""
    x, y = corners(rows, starts, ends)
    left, right = level_pairs(x, y).T
    partner = np.empty_like(x)
    partner[left], partner[right] = right, left
    following = partner.tolist()
    found, passed = [], set[int]()
    for run in runs.tolist():
        if 4 * run + 2 in passed:
            continue
        ring = [4 * run + 2, 4 * run + 3]
        while (corner := following[ring[-1]]) != ring[0]:
            ring += corner, corner + 1
        passed.update(ring)
        found.append(np.stack([x[ring], y[ring]], axis=1))
    return found


def simplify(ring: Ints, tolerance: float) -> Ints:
    """Douglas and Peucker's method on a closed ring. At least three corners remain."""
    points = np.concatenate([ring, ring[:1]]) @ np.array([1, 1j])
    far = int(np.abs(points - points[0]).argmax())
    kept, spans = [0, far], [(0, far), (far, len(ring))]
    while spans:
        a, b = spans.pop()
        offsets, chord = points[a : b + 1] - points[a], points[b] - points[a]
        along = (offsets / chord).real.clip(0, 1) if chord else 0
        distances = np.abs(offsets - along * chord)
        worst = int(distances.argmax())
        is_half = (a, b) in ((0, far), (far, len(ring)))  # split even a sliver, to keep an area
        if distances[worst] > (1e-6 if is_half else max(tolerance, 1)):
            kept.append(a + worst)
            spans += (a, a + worst), (a + worst, b)
    return ring[sorted(kept)]

"""Find near-duplicates: copies, re-encodings, mirror images and further shots of one scene.

Two photos are near-duplicates if they agree both in their layout, which is a small band-passed
thumbnail, and in a network's features. Either alone is too eager: all chest X-rays share a layout,
and all photos of one class share features.
"""

import tempfile
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from PIL import Image
from scipy import ndimage, sparse
from scipy.sparse.csgraph import connected_components

from tokencx_core.tasks import Floats, Pixels

Indices = NDArray[np.intp]

MIN_SIMILARITY = 0.6  # the mean of the layouts' and the features' cosine similarity
_SIDE = 32
_PRIOR_PHOTOS = 20  # shrinks the mean layout of a small set, which would cancel its copies
_MAX_FEATURES, _MAX_SAMPLE = 512, 10_000
_MAX_BYTES_IN_MEMORY = 2**26
_LEAF_SIZE, _TREES = 2048, 12


def large_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an array of zeros. A large one is mapped to a temporary file, to bound the memory."""
    if np.prod(shape) * np.dtype(dtype).itemsize <= _MAX_BYTES_IN_MEMORY:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def layout_of(pixels: Pixels) -> NDArray[np.float16]:
    """Return a [32, 32] thumbnail of a photo's edges that does not depend on its exposure."""
    thumbnail = Image.fromarray(pixels).convert("L").convert("F")
    grey = np.asarray(thumbnail.resize((_SIDE, _SIDE), Image.Resampling.BOX))
    edges = grey - _blurred(grey, 2)
    layout: Floats = edges / (np.sqrt(_blurred(edges**2, 3)) + 1)
    return layout.astype(np.float16)


def near_duplicate_groups(layouts: NDArray[np.float16], features: Floats) -> Indices:
    """Return a group number for each photo. Near-duplicates, and chains of them, share one.

    Up to about a thousand photos, all pairs are compared. Beyond that, a forest of random
    projection trees chooses the pairs, so that the time grows in proportion to the photos. It may
    then miss a pair that is barely similar enough.

    Args:
        layouts: The `layout_of` each photo, [photos, 32, 32].
        features: A network's pooled features, [photos, channels].
    """
    count, rng = len(layouts), np.random.default_rng(0)
    vectors = _vectors(layouts, features, rng)
    groups = np.arange(count)
    for _ in range(1 if len(vectors) <= _LEAF_SIZE else _TREES):
        pairs = [np.empty((2, 0), np.intp)]
        for leaf in _leaves(vectors, np.arange(len(vectors)), rng):
            rows = vectors[leaf].astype(np.float32)
            similar = np.array(np.nonzero(rows @ rows.T >= MIN_SIMILARITY))
            pair = groups[leaf[similar] % count]
            pairs.append(pair[:, pair[0] < pair[1]])
        groups = _components(np.concatenate(pairs, axis=1), count)[groups]
    return groups


def merged(first: Indices, second: Indices) -> Indices:
    """Return the finest grouping that keeps the groups of both groupings whole."""
    offset = first.max(initial=0) + 1
    pairs = np.stack([first, second + offset])
    return _components(pairs, int(pairs.max(initial=0)) + 1)[first]


def members(groups: Indices) -> list[Indices]:
    """Return the indices in each group of two or more photos, the largest group first."""
    order = np.argsort(groups, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    return sorted((part for part in parts if len(part) > 1), key=lambda part: -len(part))


def _vectors(
    layouts: NDArray[np.float16], features: Floats, rng: np.random.Generator
) -> NDArray[np.float16]:
    """Return [2 * photos, width]: each photo, and then each mirrored. Products are similarities."""
    count, width = features.shape
    mean_layout = layouts.sum(axis=0, dtype=np.float32) / (count + _PRIOR_PHOTOS)
    sample = features[:: -(-count // _MAX_SAMPLE)]
    mean, spread = sample.mean(axis=0), sample.std(axis=0)
    spread += 0.1 * spread.mean() + 1e-12  # so that a channel that is rarely active stays small
    projection = None
    if width > _MAX_FEATURES:
        projection = rng.standard_normal((width, _MAX_FEATURES), np.float32)
    vectors = large_array((2, count, _SIDE**2 + min(width, _MAX_FEATURES)), np.float16)
    for start in range(0, count, _LEAF_SIZE):
        rows = slice(start, start + _LEAF_SIZE)
        layout, scaled = layouts[rows] - mean_layout, (features[rows] - mean) / spread
        scaled = _unit(scaled if projection is None else scaled @ projection)
        for side, view in enumerate((layout, layout[:, :, ::-1])):
            flat = _unit(view.reshape(len(view), -1))
            vectors[side, rows] = np.hstack([flat, scaled]) / np.sqrt(2)
    return vectors.reshape(2 * count, -1)


def _leaves(
    vectors: NDArray[np.float16], rows: Indices, rng: np.random.Generator
) -> Iterator[Indices]:
    """Halve the rows along random directions until each part is small enough to compare."""
    depth = max(int(np.ceil(np.log2(len(rows) / _LEAF_SIZE))), 0)
    directions = rng.standard_normal((vectors.shape[1], depth), np.float32)
    chunks = np.array_split(vectors, 2**depth)
    positions = np.concatenate([chunk.astype(np.float32) @ directions for chunk in chunks])
    parts = [rows]
    for position in positions.T:
        ordered = (part[np.argsort(position[part])] for part in parts)
        parts = [half for part in ordered for half in np.array_split(part, 2)]
    yield from parts


def _components(pairs: Indices, count: int) -> Indices:
    graph = sparse.coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.intp)


def _unit(rows: Floats) -> Floats:
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12))


def _blurred(thumbnail: Floats, sigma: float) -> Floats:
    return np.asarray(_blur_matrix(sigma) @ thumbnail @ _blur_matrix(sigma).T)


@cache
def _blur_matrix(sigma: float) -> Floats:
    return np.asarray(ndimage.gaussian_filter1d(np.eye(_SIDE, dtype=np.float32), sigma, axis=0))

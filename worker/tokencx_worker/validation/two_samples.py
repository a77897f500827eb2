"""Tests of whether two samples of photos come from one distribution."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats
from sklearn.utils.extmath import randomized_svd

from tokencx_core.tasks import Floats

Flags = NDArray[np.bool_]

_NEIGHBOURS, _COMPONENTS = 3, 10
_PERMUTATIONS, _AT_ONCE = 10_000, 1000
_LOCAL = 0.05  # the share of all pairs of photos that lie within the kernel's bandwidth


def fisher(counts: ArrayLike, sizes: ArrayLike) -> NDArray[np.float64]:
    """Return Fisher's exact p-values, as twice the smaller tail. Both arguments are [tests, 2]."""
    counts, sizes = np.reshape(counts, (-1, 2)), np.reshape(sizes, (-1, 2))
    chance = stats.hypergeom(sizes.sum(axis=1), counts.sum(axis=1), sizes[:, 0])
    tails = np.minimum(chance.cdf(counts[:, 0]), chance.sf(counts[:, 0] - 1))
    return np.asarray((2 * tails).clip(max=1))


def standardized(values: Floats) -> Floats:
    """Standardize [photos, channels]. A channel that hardly varies stays small."""
    spread = values.std(axis=0)
    return np.asarray((values - values.mean(axis=0)) / (spread + 0.1 * spread.mean() + 1e-12))


def novelty(points: Floats, is_second: Flags) -> Floats:
    """Return each photo's mean squared distance to its nearest photos of the first sample."""
    nearest = np.sort(_squared_distances(points)[:, ~is_second], axis=1)[:, :_NEIGHBOURS]
    return np.asarray(nearest.mean(axis=1))


def kernel_test(views: Sequence[Floats], is_second: Flags, seed: int) -> tuple[float, Floats]:
    """Test the maximum mean discrepancy by permutation (Gretton and others, 2012).

    Each view, [photos, channels], is centred already. The test loses power with every channel of
    noise, so it reads each view's leading principal components (Rabanser and others, 2019).
    The Gaussian kernel is narrow, so that it also sees a new combination of familiar things.

    Returns:
        The p-value, and the witness function at each photo, without the photo itself. That is
        positive where the second sample is denser than the first.
    """
    parts = (randomized_svd(view, _COMPONENTS, random_state=0) for view in views)
    scaled = [left * values / (np.linalg.norm(values) + 1e-12) for left, values, _ in parts]
    distances = _squared_distances(np.hstack(scaled))
    kernel = np.exp(-distances / (np.quantile(distances, _LOCAL, method="lower") + 1e-12))
    weights = np.where(is_second, 1 / is_second.sum(), -1 / (~is_second).sum()).astype(np.float32)
    # Centring takes out what only says that some photos lie in denser places than others.
    means = kernel.sum(axis=1) / (len(kernel) - 1)
    centred = kernel - means - means[:, None] + means.mean()
    np.fill_diagonal(centred, 0)
    observed, rng, as_large = weights @ centred @ weights, np.random.default_rng(seed), 0
    for _ in range(_PERMUTATIONS // _AT_ONCE):
        drawn = rng.permuted(np.tile(weights, (_AT_ONCE, 1)), axis=1)
        as_large += int((((drawn @ centred) * drawn).sum(axis=1) >= observed).sum())
    second, first = (
        kernel[:, side].sum(axis=1) / (side.sum() - side) for side in (is_second, ~is_second)
    )
    return (as_large + 1) / (_PERMUTATIONS + 1), (second - first) / (second + first + 1e-30)


def _squared_distances(points: Floats) -> Floats:
    """[photos, channels] -> [photos, photos], with infinity on the diagonal."""
    lengths = np.square(points).sum(axis=1)
    distances = (lengths[:, None] + lengths - 2 * points @ points.T).clip(min=0)
    np.fill_diagonal(distances, np.inf)
    return np.asarray(distances)

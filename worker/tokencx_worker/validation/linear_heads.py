"""Linear heads on frozen features: fitted to all photos, or cross-fitted over folds."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from tokencx_core.tasks import Floats
from tokencx_worker.validation.duplicates import Indices

_CHUNK_VALUES = 2**22  # of the features or logits that are in memory at once


class Head(NamedTuple):
    weight: Floats  # [classes, channels]
    bias: Floats  # [classes]

    def logits(self, features: Floats) -> Floats:
        """[photos, channels] -> [photos, classes]."""
        return np.asarray(features @ self.weight.T + self.bias)


def fit_logistic(
    features: Floats,
    classes: Indices,
    weights: NDArray[np.floating] | None = None,
    inverse_penalty: float = 1.0,
) -> Head:
    """Fit a logistic regression, with the objective of scikit-learn's `LogisticRegression`.

    The features are centred and given one common scale, and both are folded into the head. They
    are read in chunks, so they may be a memory-mapped file of any size.

    Args:
        features: [photos, channels].
        classes: Each photo's class, counted from 0.
        weights: Each photo's weight. A photo of weight 0 is left out. The default gives every
            class the same total weight.
        inverse_penalty: scikit-learn's `C`. Smaller values regularize more strongly.
    """
    weights = balancing_weights(classes) if weights is None else weights
    used, count = np.flatnonzero(weights), max(int(classes.max()) + 1, 2)
    mean, scale = _standardization(features, used)
    total, width = weights.sum(), features.shape[1]
    # Two classes share one logit, of which each takes half.
    spread = np.array([[-0.5, 0.5]]) if count == 2 else None
    outputs = 1 if count == 2 else count

    def scaled(rows: Indices) -> NDArray[np.float64]:
        return np.asarray((features[rows] - mean) / scale)

    chunks = [*_chunks(used, max(width, count))]
    whole = scaled(used) if len(chunks) == 1 else None

    def objective(flat: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        weight, bias = flat[outputs:].reshape(width, outputs), flat[:outputs]
        loss, by_weight = np.vdot(weight, weight) / (2 * inverse_penalty), weight / inverse_penalty
        by_bias = np.zeros(outputs)
        for rows in chunks:
            inputs = scaled(rows) if whole is None else whole
            logits, truth = inputs @ weight + bias, (np.arange(len(rows)), classes[rows])
            logs = special.log_softmax(logits if spread is None else logits @ spread, axis=1)
            errors = np.exp(logs)
            errors[truth] -= 1
            errors = (errors if spread is None else errors @ spread.T) * weights[rows, None]
            loss -= logs[truth] @ weights[rows]
            by_weight += inputs.T @ errors
            by_bias += errors.sum(axis=0)
        return float(loss / total), np.concatenate([by_bias, by_weight.ravel()]) / total

    start, limits = np.zeros((width + 1) * outputs), {"maxiter": 1000, "gtol": 1e-4, "ftol": 1e-14}
    flat = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=limits).x
    weight, bias = flat[outputs:].reshape(width, outputs) / scale, flat[:outputs]
    if spread is not None:
        weight, bias = weight @ spread, bias @ spread
    return Head(weight.T.astype(np.float32), (bias - mean @ weight).astype(np.float32))


def fit_ridge(features: Floats, values: NDArray[np.floating], used: Indices) -> Head:
    """Fit a ridge regression to the photos `used`. Leave-one-out errors choose its penalty."""
    mean, scale = _standardization(features, used)
    offset, chunks = values[used].mean(), [*_chunks(used, features.shape[1])]

    def parts() -> Iterator[tuple[NDArray[np.float64], NDArray[np.floating]]]:
        return (((features[rows] - mean) / scale, values[rows] - offset) for rows in chunks)

    variances, axes = np.linalg.eigh(sum(x.T @ x for x, _ in parts()))
    shrinkage = 1 / (variances[:, None] + np.logspace(-2, 5, 15))  # [channels, penalties]
    solutions = (axes.T @ sum(x.T @ y for x, y in parts()))[:, None] * shrinkage
    errors = np.zeros(shrinkage.shape[1])
    for x, y in parts():
        turned = x @ axes
        leverage = turned**2 @ shrinkage + 1 / len(used)
        errors += (((y[:, None] - turned @ solutions) / (1 - leverage)) ** 2).sum(axis=0)
    weight = axes @ solutions[:, errors.argmin()] / scale
    return Head(weight[None].astype(np.float32), np.array([offset - mean @ weight], np.float32))


def balancing_weights(groups: NDArray[np.integer], used: np.ndarray | None = None) -> Floats:
    """Return weights with the same total for each group, a mean of 1, and 0 where not `used`."""
    used = np.ones(len(groups), bool) if used is None else used
    sizes = np.bincount(groups, weights=used)
    return np.asarray(used * used.sum() / (np.count_nonzero(sizes) * np.maximum(sizes, 1)[groups]))


def cross_fitted_logits(
    features: Floats, classes: Indices, folds: Indices, inverse_penalty: float = 1.0
) -> Iterator[tuple[Indices, Floats]]:
    """Yield some photos' indices and logits, from a head that was fitted without their fold.

    Every photo is yielded once, unless all are in one fold.
    """
    for fold in np.unique(folds) if len(np.unique(folds)) > 1 else ():
        weights = balancing_weights(classes, folds != fold)
        head = fit_logistic(features, classes, weights, inverse_penalty)
        for rows in _chunks(np.flatnonzero(folds == fold), max(head.weight.shape)):
            yield rows, head.logits(features[rows])


def _standardization(features: Floats, used: Indices) -> tuple[NDArray[np.float64], float]:
    """Return each channel's mean, and one standard deviation for all channels."""
    chunks = [*_chunks(used, features.shape[1])]
    mean = sum(features[rows].sum(axis=0, dtype=np.float64) for rows in chunks) / len(used)
    squares = sum(np.square(features[rows] - mean).sum() for rows in chunks)
    return np.asarray(mean), max(float(np.sqrt(squares / (len(used) * features.shape[1]))), 1e-12)


def _chunks(rows: Indices, width: int) -> Iterator[Indices]:
    size = max(_CHUNK_VALUES // width, 1)
    return (rows[start : start + size] for start in range(0, len(rows), size))

"""A variogram along each column, which detects scales too fine for a descent to reach.

At a large λ, J(0) − J(Σ) is proportional to Σ_ij y_i y_j k(x_i, x_j), which needs no solve. Along
one column it follows from the variogram γ(h): half the mean squared difference in y between rows
that are h apart in the column's order. Where γ still increases at small h, J has a local minimum at
that length scale.
"""

from typing import NamedTuple

import numpy as np

from vacua.backends import parallel_map

_MAX_CELLS = 4_000_000  # of X
_BIN_COUNT = 32
_MIN_BIN_SIZE = 4
_PILOT_ROWS = 2000  # for the principal components of y, and to count a column's distinct values
_MAX_TARGET_COMPONENTS = 3
_MAX_SCALES = 2
_MIN_VARIANCE_FRACTION = 0.03
_MIN_Z_SCORE = 5
_MIN_PARALLEL_ROWS = 5000  # with fewer, sorting a column takes less time than waking a thread


class _FineScale(NamedTuple):
    """A column's partial sill (the variance that the scale explains), index and length scale."""

    partial_sill: float
    column: int
    length_scale: float


def detect_fine_scales(X: np.ndarray, y: np.ndarray) -> tuple[tuple[int, float], ...]:
    """Find the columns along which y varies within 1/32 of the rows.

    Args:
        X: The inputs, (n, d), with the rows in random order.
        y: The targets, (n, targets).

    Returns:
        At most two pairs of a column index and a length scale in its units, strongest first.
    """
    n = min(len(X), _MAX_CELLS // max(X.shape[1], 1))
    if n // _BIN_COUNT < _MIN_BIN_SIZE:
        return ()
    _, _, principal_axes = np.linalg.svd(y[:_PILOT_ROWS], full_matrices=False)
    y = y[:n] @ principal_axes[:_MAX_TARGET_COMPONENTS].T
    y = np.tanh(y / (2 * y.std() + 1e-300))  # limits the influence of outliers
    min_partial_sill = _MIN_VARIANCE_FRACTION * y.var(axis=0).sum()

    def scan_column(column: int) -> _FineScale | None:
        return _detect_column_scale(X[:n], y, column, min_partial_sill)

    columns = range(X.shape[1])
    if n > _MIN_PARALLEL_ROWS:
        results = parallel_map(scan_column, columns)
    else:
        results = [scan_column(column) for column in columns]
    scales = sorted((scale for scale in results if scale is not None), reverse=True)
    return tuple((scale.column, scale.length_scale) for scale in scales[:_MAX_SCALES])


def _detect_column_scale(
    X: np.ndarray, y: np.ndarray, column: int, min_partial_sill: float
) -> _FineScale | None:
    """Return the distance in `column` at which the variogram is halfway from nugget to sill.

    The sill is the variance of y within 32 bins of equal count. The result is None if the column
    has few distinct values, or if the sill is not significantly above the nugget.
    """
    x = np.ascontiguousarray(X[:, column])
    if len(np.unique(x[:_PILOT_ROWS])) <= 2 * _BIN_COUNT:
        return None
    bin_size = len(x) // _BIN_COUNT
    order = np.argsort(x, kind="stable")
    sorted_y = y[order]
    bins = sorted_y[: _BIN_COUNT * bin_size].reshape(_BIN_COUNT, bin_size, -1)
    nugget = _compute_semivariance(sorted_y, 1)
    sill = bins.var(axis=1, ddof=1).sum(axis=1).mean()
    partial_sill = sill - nugget
    if partial_sill <= max(min_partial_sill, _MIN_Z_SCORE * sill / len(x) ** 0.5):
        return None
    threshold = nugget + partial_sill / 2
    lags = [2**k for k in range(1, bin_size.bit_length())]
    lag = next((h for h in lags if _compute_semivariance(sorted_y, h) > threshold), bin_size)
    distances = x[order[lag:]] - x[order[:-lag]]
    return _FineScale(partial_sill, column, float(np.median(distances[distances > 0])))


def _compute_semivariance(y: np.ndarray, lag: int) -> float:
    """Return half the mean squared distance between rows of y that are `lag` apart."""
    return float(((y[lag:] - y[:-lag]) ** 2).sum(axis=1).mean() / 2)

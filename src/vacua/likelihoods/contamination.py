"""The heavy-tailed likelihood of residuals: real noise of any tail, mixed with rare gross errors.

The large residuals of real noise follow a generalized Pareto distribution, whose shape is learned.
A gross error has a log-uniform size, so it may lie anywhere. A real heavy tail is explained by the
first, and keeps its full weight and its mean. Only isolated values are explained by the second.
"""

import numpy as np
import scipy  # loads each submodule on first use

_MIN_RESIDUAL_COUNT = 20
_TAIL_FRACTION = 0.25  # of the residuals, which the tail distribution describes
_MAX_TAIL_COUNT = 2000  # beside the possible gross errors
_MAX_ERROR_FRACTION = 0.05
_CONTAMINATION_PRIOR = 0.1  # the probability that a table has any gross error
_LOG_SIZE_RANGE = 12.0  # over which the logarithm of a gross error's size is uniform
# The grid over which the tail's parameters are integrated. Its scales are relative to the median
# exceedance, and a shape of 1 has no mean.
_SHAPES = 0.01, 0.15, 0.3, 0.5, 0.75, 1.0, 1.5
_SHAPE_PRIOR = 0.8, 0.12, 0.05, 0.02, 0.007, 0.002, 0.001
_RELATIVE_SCALES = np.geomspace(0.25, 4, 25)


def find_gross_error_threshold(sizes: np.ndarray) -> float:
    """Return the smallest of the absolute residuals `sizes` that is a gross error, or ∞.

    The most probable number of gross errors is chosen, and they are the largest residuals. Equal
    residuals count once, since they are those of duplicated rows.
    """
    sizes = np.unique(sizes)
    n = len(sizes)
    if n < _MIN_RESIDUAL_COUNT:
        return np.inf
    max_error_count = int(_MAX_ERROR_FRACTION * n)
    tail_count = min(int(_TAIL_FRACTION * n), _MAX_TAIL_COUNT + max_error_count)
    tail = sizes[-tail_count:]
    exceedances = tail - sizes[-tail_count - 1]
    error_counts = np.arange(max_error_count + 1)
    noise_counts = tail_count - error_counts

    scales = np.median(exceedances) * _RELATIVE_SCALES[:, None]
    evidence = np.full(len(error_counts), -np.inf)
    for shape, prior in zip(_SHAPES, _SHAPE_PRIOR, strict=True):
        log_densities = -np.log(scales) - (1 + 1 / shape) * np.log1p(shape * exceedances / scales)
        totals = log_densities.cumsum(axis=1)[:, noise_counts - 1]
        evidence = np.logaddexp(evidence, np.log(prior) + scipy.special.logsumexp(totals, axis=0))
    evidence[1:] -= np.log(_LOG_SIZE_RANGE * tail[::-1][:max_error_count]).cumsum()
    # Each number of errors is equally probable, and so is each set of that many rows.
    log_prior = np.log(_CONTAMINATION_PRIOR / max_error_count * (tail_count + 1))
    evidence[1:] += log_prior + scipy.special.betaln(error_counts + 1, noise_counts + 1)[1:]
    error_count = evidence.argmax()
    return float(tail[-error_count]) if error_count else np.inf

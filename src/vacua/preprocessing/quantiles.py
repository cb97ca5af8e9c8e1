"""Medians and weighted quantiles of many variables that have missing values."""

import numpy as np

from vacua.backends.threads import compute_chunk_slices

_BLOCK_VARIABLES = 64  # NumPy makes several copies of its input, so it gets this many at a time


def compute_medians(values: np.ndarray) -> np.ndarray:
    """Return the median of each row of `values`, ignoring NaN, and 0 for a row of only NaN."""
    is_empty = np.isnan(values).all(axis=1, keepdims=True)
    return np.nanmedian(np.where(is_empty, 0, values), axis=1)


def compute_weighted_quantiles(
    values: np.ndarray, weights: np.ndarray, probabilities: np.ndarray
) -> np.ndarray:
    """Return weighted quantiles of each variable, ignoring NaN.

    Args:
        values: An array of shape (variables, samples).
        weights: The positive weight (samples,) of each sample.
        probabilities: The quantile levels (levels,), above 0.

    Returns:
        An array (variables, levels) of the smallest values that have these fractions of the weight
        at or below them. It is NaN for a variable that has no value.
    """
    quantiles = np.empty((len(values), len(probabilities)))
    for variables in compute_chunk_slices(len(values), _BLOCK_VARIABLES):
        block = np.ascontiguousarray(values[variables])
        # np.nanquantile would loop over the variables in Python. A missing value gets no weight
        # instead, except in a variable that has no other, where it gives NaN.
        is_missing = np.isnan(block)
        is_ignored = is_missing & ~is_missing.all(axis=1, keepdims=True)
        quantiles[variables] = np.quantile(
            np.where(is_ignored, np.inf, block),
            probabilities,
            axis=1,
            weights=np.where(is_ignored, 0.0, weights),
            method="inverted_cdf",
        ).T
    return quantiles

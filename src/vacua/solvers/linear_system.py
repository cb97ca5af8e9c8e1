"""The linear system (K + diag(ridge)) α = y of some hyperparameters on some rows."""

import numpy as np
from numpy.typing import DTypeLike

from vacua.backends import Points
from vacua.kernels import Kernel
from vacua.solvers.base import run_with_float64_fallback, select_factorization_dtype
from vacua.solvers.cholesky import Cholesky
from vacua.solvers.hyperparameters import Hyperparameters
from vacua.solvers.rows import WeightedRows


def build_linear_system(
    hyperparameters: Hyperparameters, rows: WeightedRows, dtype: DTypeLike
) -> tuple[Points, np.ndarray]:
    """Return the points of `rows` in `dtype`, with any random intercepts, and their ridge."""
    points = hyperparameters.kernel.transform_inputs(rows.X, dtype, rows.groups)
    return points, hyperparameters.compute_ridge(rows.weights)


def factorize_gram(
    hyperparameters: Hyperparameters,
    rows: WeightedRows,
    held_out_count: int = 0,
    approximate: bool = True,
) -> Cholesky:
    """Return the Cholesky factorization of the system, in float32 where that is accurate enough.

    Args:
        hyperparameters: The kernel and the likelihood.
        rows: The rows of the system.
        held_out_count: How many of the last rows `fit` also predicts without them.
        approximate: Whether a large noise variance permits float32 although the jitter alone
            would not. That is accurate enough for comparing kernels.
    """
    kernel = hyperparameters.kernel
    relative_noise = 0.0
    if approximate:
        min_noise_variance = hyperparameters.noise_variance / rows.weights.max()
        relative_noise = min_noise_variance / kernel.variance

    def factorize_in(dtype: DTypeLike) -> Cholesky:
        points, ridge = build_linear_system(hyperparameters, rows, dtype)
        return Cholesky(points, ridge, holdout_count=held_out_count)

    dtype = select_factorization_dtype(kernel.jitter, relative_noise)
    return run_with_float64_fallback(factorize_in, dtype)


def subtract_trend(kernel: Kernel, rows: WeightedRows) -> np.ndarray:
    """Return the part of `rows.y` that is left for the components of `kernel` to fit."""
    return rows.y - kernel.trend(rows.X) if kernel.trend else rows.y


def absorb_random_intercepts(ridge: np.ndarray, kernel: Kernel, rows: WeightedRows) -> np.ndarray:
    """Return `ridge` raised to stand in for the groups' random intercepts.

    An intercept that g rows share disturbs their mean as independent noise of g times its variance
    does. This serves the solvers that cannot represent the intercepts.
    """
    if rows.groups is None:
        return ridge
    group_sizes = np.bincount(rows.groups)[rows.groups]
    return ridge + kernel.group_weight * group_sizes

"""Weighted subsamples of a problem whose J approximates that of all its rows."""

import numpy as np

from vacua.problem import Problem
from vacua.problem.arrays import to_real_columns

_MAX_RIDGE = 20  # the largest nλ that a subsample preserves


def center_targets(problem: Problem) -> np.ndarray:
    """Return `problem.y` as real columns, (n, targets), minus its weighted mean."""
    y = to_real_columns(problem.y)
    return y - problem.weights @ y


def compute_row_importance(problem: Problem) -> np.ndarray:
    """Return how much each row of `problem` can contribute to J, relative to its weight.

    The result, (n,), is 1 plus the norm of the centered target over its mean norm.
    """
    target_norms = np.linalg.norm(center_targets(problem), axis=1)
    return 1 + target_norms / (problem.weights @ target_norms or 1)


def sample_systematically(weights: np.ndarray, count: int, offset: float = 0.5) -> np.ndarray:
    """Return `count` indices evenly spaced in cumulative `weights`, from `offset` in [0, 1)."""
    cumulative_weights = np.cumsum(weights)
    positions = (np.arange(count) + offset) / count * cumulative_weights[-1]
    return np.searchsorted(cumulative_weights, positions)


def subsample_problem(problem: Problem, max_rows: int, offset: float = 0.5) -> Problem:
    """Return `problem` on at most `max_rows` rows, or `problem` itself if it has no more.

    The rows are a systematic sample from `offset`, stratified by y. Large targets are oversampled,
    and the weights compensate. λ rises if necessary, so that a single row fits its own target no
    better than in the full problem.
    """
    if problem.n <= max_rows:
        return problem
    target_order = np.lexsort(to_real_columns(problem.y).T)
    importance = compute_row_importance(problem)
    sampling_weights = (problem.weights * importance)[target_order]
    sampled_rows = target_order[sample_systematically(sampling_weights, max_rows, offset)]
    rows, counts = np.unique(sampled_rows, return_counts=True)
    ridge = min(problem.lam / (problem.weights @ problem.weights), _MAX_RIDGE)
    return problem.replace(
        X=problem.X[rows],
        y=problem.y[rows],
        lam=max(problem.lam, ridge / max_rows),
        weights=counts / importance[rows],
        solver="auto",
    )

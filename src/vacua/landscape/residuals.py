"""The search for scales masked by coarser ones: in the residuals, on dense samples, across λ."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from vacua import backends
from vacua.landscape.depth import compute_lowest_barrier
from vacua.landscape.descent import Minimum, find_local_minimum
from vacua.landscape.frames import compute_column_std
from vacua.landscape.infinity import find_limit_point
from vacua.landscape.neighborhoods import (
    ColumnSet,
    compute_autocorrelation_score,
    compute_mean_degree,
    find_nearest_neighbors,
    find_neighbors_by_column_set,
    iterate_denser_samples,
    rank_column_sets,
)
from vacua.landscape.space import SearchSpace, compute_feature_gram
from vacua.landscape.starts import scan_ray
from vacua.landscape.vacuum import Vacuum
from vacua.landscape.validation import HoldoutValidator
from vacua.problem import Problem

_MAX_COLUMN_SETS = 3
_SAMPLE_ROWS = 900  # holdout rows included
_UNIFORM_ROWS = 400  # from the whole table; they keep the coarser scales in a fit on a local sample
_RIDGES = (16, 4, 1)  # nλ: the number of neighbors at which J shrinks their mean by half
_DESCENTS_PER_RIDGE = 2
_GRADIENT_TOLERANCE = 1e-3
# Bounds on the mean degree. Below the first, a denser sample estimates a scale better. Below the
# second, each row only fits its own target.
_RESOLVED_DEGREE = 2.0
_ISOLATED_DEGREE = 0.3


class _SearchSample(NamedTuple):
    """Rows to search, the validator of their vacua, and the mean degree that a vacuum must have."""

    rows: np.ndarray
    validator: HoldoutValidator
    min_degree: float


def add_residual_scales(
    validators: dict[Vacuum, HoldoutValidator],
    global_validator: HoldoutValidator,
    is_holdout: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Search the residuals of the accepted vacua, and add those that pass validation.

    Args:
        validators: The accepted vacua, each with the validator that it passed. Updated in place.
        global_validator: The validator on uniformly sampled rows of the table.
        is_holdout: The mask, (n,), of the table's rows that serve only for validation.
        rng: The generator of the local samples, and of the jitter that breaks ties.
    """
    table = global_validator.table
    search_rows = np.flatnonzero(~is_holdout)
    column_std = compute_column_std(table.X, table.weights)
    Z = table.X_centered / np.where(column_std > 0, column_std, 1)
    jittered_Z = Z + rng.uniform(0, 1e-10, (len(Z), 1))
    nonbinary_columns = [j for j, column in enumerate(Z.T) if len(np.unique(column)) > 2]
    neighbors = find_neighbors_by_column_set(jittered_Z[search_rows], nonbinary_columns)

    @cache
    def rank_columns(vacua: tuple[Vacuum, ...]) -> list[ColumnSet]:
        return rank_column_sets(global_validator.compute_residuals(vacua, search_rows), neighbors)

    searched_sets: list[ColumnSet] = []
    for _ in range(_MAX_COLUMN_SETS):
        ranked_sets = rank_columns(tuple(validators))
        remaining_sets = [columns for columns in ranked_sets if columns not in searched_sets]
        if not remaining_sets:
            return
        columns = remaining_sets[0]
        searched_sets.append(columns)
        for sample in _iterate_search_samples(global_validator, Z[:, columns], is_holdout, rng):
            neighbor_indices = find_nearest_neighbors(jittered_Z[np.ix_(sample.rows, columns)])
            _add_sample_scales(validators, sample, columns, neighbor_indices)


def _iterate_search_samples(
    global_validator: HoldoutValidator,
    Z: np.ndarray,
    is_holdout: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[_SearchSample]:
    """Yield samples of increasing density in Z, each with a validator of the same density."""
    uniform_rows = np.flatnonzero(~is_holdout)[:_UNIFORM_ROWS]
    samples = list(iterate_denser_samples(Z, _SAMPLE_ROWS, rng))
    for level, sample_rows in enumerate(samples):
        rows = sample_rows[~is_holdout[sample_rows]]
        validator = global_validator
        if level > 0:
            train_rows = np.append(rows, np.setdiff1d(uniform_rows, rows))
            holdout_rows = sample_rows[is_holdout[sample_rows]]
            validator = HoldoutValidator(
                global_validator.table, train_rows, holdout_rows, global_validator.group_ids
            )
        is_densest = level == len(samples) - 1
        yield _SearchSample(rows, validator, _ISOLATED_DEGREE if is_densest else _RESOLVED_DEGREE)


def _add_sample_scales(
    validators: dict[Vacuum, HoldoutValidator],
    sample: _SearchSample,
    columns: ColumnSet,
    neighbor_indices: np.ndarray,
) -> None:
    """Add vacua in `columns` to `validators`, while the sample's residuals are autocorrelated."""
    table = sample.validator.table
    X = np.where(np.isin(np.arange(table.d), columns), table.X[sample.rows], 0)
    while True:
        accepted = list(validators)
        residuals = sample.validator.compute_residuals(accepted, sample.rows)
        if not compute_autocorrelation_score(residuals, neighbor_indices):
            return
        problem = table.replace(X=X, y=residuals, weights=table.weights[sample.rows])
        vacuum = _find_best_vacuum(problem, sample.min_degree)
        if vacuum is None or not sample.validator.is_new_scale(vacuum, accepted):
            return
        validators[vacuum] = sample.validator


def _find_best_vacuum(problem: Problem, min_degree: float) -> Vacuum | None:
    """Return the vacuum with the lowest leave-one-out error among those found at several λ."""
    column_std = compute_column_std(problem.X, problem.weights)
    is_varying = column_std > 0
    if not is_varying.any():
        return None
    isotropic_map = np.eye(problem.d)[is_varying] / column_std[is_varying, None]
    unit_ridge_lam = float(problem.weights @ problem.weights)  # 1/n for equal weights

    def find_minima(ridge: float) -> list[tuple[SearchSpace, Minimum]]:
        space = SearchSpace(problem.replace(lam=ridge * unit_ridge_lam))
        ray_minima = sorted(scan_ray(space, isotropic_map), key=lambda minimum: -minimum.prominence)
        start_maps = [
            minimum.U
            for minimum in ray_minima
            if compute_mean_degree(problem, minimum.U) > _ISOLATED_DEGREE
        ]
        return [
            (space, find_local_minimum(space, U, _GRADIENT_TOLERANCE))
            for U in start_maps[:_DESCENTS_PER_RIDGE]
        ]

    candidates = [
        (space, minimum)
        for minima in backends.parallel_map(find_minima, _RIDGES)
        for space, minimum in minima
        if len(minimum.U) and compute_mean_degree(problem, minimum.U) > min_degree
    ]
    if not candidates:
        return None
    # All are scored at one λ, or a large λ would lose by its shrinkage and not by its length scale.
    scoring_problem = problem.replace(lam=unit_ridge_lam)
    loo_errors = [_compute_loo_error(scoring_problem, minimum.U) for _, minimum in candidates]
    space, minimum = candidates[int(np.argmin(loo_errors))]
    limit = find_limit_point(space, minimum.U)
    if limit is not None:
        limit_U = limit.approach()
        minimum = Minimum(limit_U, space.compute_value(limit_U), minimum.converged)
    barrier = compute_lowest_barrier(space, minimum, [], at_infinity=limit is not None)
    return Vacuum(
        problem=space.source,
        U=minimum.U,
        value=minimum.value,
        depth=barrier / problem.second_moment,
        converged=minimum.converged,
        limit=limit,
    )


def _compute_loo_error(problem: Problem, U: np.ndarray) -> float:
    """Return the weighted mean squared leave-one-out error of kernel ridge regression at U."""
    gram = compute_feature_gram(problem, problem.X_centered @ U.T)
    factor = backends.compute_cholesky(gram + np.diag(problem.lam / problem.weights))
    alpha = backends.solve_cholesky(factor, problem.y)
    loo_residuals = alpha / np.diag(backends.invert_cholesky(factor))[:, None]
    return float(problem.weights @ np.sum(loo_residuals**2, axis=1))

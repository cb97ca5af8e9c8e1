"""The length scales of a table, in the units of its columns, with no hyperparameter to choose."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.ensemble import ExtraTreesRegressor

from vacua import backends
from vacua.backends.threads import get_thread_count
from vacua.landscape.frames import compute_column_std
from vacua.landscape.neighborhoods import compute_mean_degree
from vacua.landscape.relevance import find_relevant_columns
from vacua.landscape.residuals import add_residual_scales
from vacua.landscape.sampling import center_targets, subsample_problem
from vacua.landscape.scale import Scale, make_scale
from vacua.landscape.search import find_vacua
from vacua.landscape.starts import compute_column_scores
from vacua.landscape.vacuum import Vacua, Vacuum
from vacua.landscape.validation import HoldoutValidator
from vacua.preprocessing.duplicates import find_duplicate_groups, rank_rows
from vacua.preprocessing.schema import convert_to_pandas
from vacua.problem import Problem
from vacua.problem.arrays import sum_by_group, to_real_columns
from vacua.problem.validation import resolve_seed

_MIN_TABLE_ROWS = 10
_MAX_TABLE_ROWS = 50_000
_MAX_SEARCH_ROWS = 800
_MAX_SCREENING_ROWS = 3000
_MAX_VALIDATION_ROWS = 3000  # of the holdout rows, in one test
_MAX_COLUMNS = 16
_FOLD_COUNT = 3  # one fold is held out
_MIN_GROUPS = 3 * _FOLD_COUNT


@dataclass(frozen=True)
class TableScales:
    """The validated scales of a table.

    Attributes:
        problem: The problem of the first search, on the target itself. A scale that was found in
            the residuals has a different one, `scale.vacuum.problem`.
        columns: The indices in X of the selected columns.
        names: The names of the selected columns.
        vacua: The vacua of the first search.
        scales: The scales that passed validation on holdout rows, largest gain first.
    """

    problem: Problem
    columns: np.ndarray
    names: list[str]
    vacua: Vacua
    scales: list[Scale]


class _SplitTable(NamedTuple):
    """The rows of a `table`, with a mask of the holdout rows, and each row's group or None."""

    table: Problem
    is_holdout: np.ndarray
    group_ids: np.ndarray | None


def table_scales(
    X: ArrayLike,
    y: ArrayLike,
    names: Sequence[str] | None = None,
    weights: ArrayLike | None = None,
    random_state: int | np.random.Generator | None = 0,
    *,
    groups: Any = None,
) -> TableScales:
    """Find the length scales at which y varies: vacua of a Gaussian kernel that pass validation.

    A third of the rows is held out, irrelevant columns are set to 0, and duplicate rows are merged.
    The first search is on y, at a large λ. Later ones are on the residuals, on samples of
    increasing density and across λ.

    Args:
        X: The inputs, (n, d) or (n,).
        y: The targets, (n,) or (n, targets).
        names: The d column names. The default is those of a frame, or x0, x1, ….
        weights: Nonnegative sample weights, (n,).
        random_state: The seed or generator of the split and the searches.
        groups: A label for each row. Rows with one label never validate each other.

    Returns:
        The scales, and the columns that were selected.

    Raises:
        ValueError: If there are fewer than 10 rows or 9 groups, or `names` or `groups` has the
            wrong length.
    """
    X = convert_to_pandas(X)
    if names is None and isinstance(X, pd.DataFrame | pd.Series):
        names = [f"x{name}" if isinstance(name, int) else name for name in pd.DataFrame(X)]
    table = Problem(X, y, weights=weights, intercept=True)
    labels = [f"x{j}" for j in range(table.d)] if names is None else list(map(str, names))
    if len(labels) != table.d:
        raise ValueError(f"X has {table.d} columns, but there are {len(labels)} names.")
    if table.n < _MIN_TABLE_ROWS:
        raise ValueError(f"Finding scales takes at least {_MIN_TABLE_ROWS} rows, not {table.n}.")
    group_ids = None if groups is None else _encode_groups(groups, table.positive_weight_mask)
    rng = np.random.default_rng(resolve_seed(random_state))
    with backends.limit_blas_threads():
        split = _shuffle_and_split(table, group_ids, rng)
        table = split.table
        is_relevant = np.ones(table.d, bool)
        if table.d <= _MAX_COLUMNS:
            seed = int(rng.integers(2**31))
            is_relevant = find_relevant_columns(_select_rows(table, ~split.is_holdout), seed)
        split = split._replace(table=table.replace(X=np.where(is_relevant, table.X, 0)))
        split, between_group_fraction = _merge_duplicates_and_standardize(split, rng)

        train_table = _select_rows(split.table, ~split.is_holdout)
        columns = _select_columns(subsample_problem(train_table, _MAX_SCREENING_ROWS), rng)
        columns = np.union1d(columns, np.flatnonzero(~is_relevant))
        split = split._replace(table=split.table.replace(X=split.table.X[:, columns]))

        problem = _make_search_problem(train_table.replace(X=train_table.X[:, columns]), rng)
        vacua = find_vacua(problem, rng, n_jobs=get_thread_count())
        can_validate = split.table.n >= _MIN_TABLE_ROWS and split.is_holdout.any()
        gains = _validate_vacua(split, vacua, rng) if can_validate else {}
        scales = [
            make_scale(vacuum, gain * between_group_fraction) for vacuum, gain in gains.items()
        ]
    scales.sort(key=lambda scale: -scale.gain)
    return TableScales(
        problem=problem,
        columns=columns,
        names=[labels[j] for j in columns],
        vacua=vacua,
        scales=scales,
    )


def _select_rows(table: Problem, rows: np.ndarray) -> Problem:
    return table.replace(X=table.X[rows], y=table.y[rows], weights=table.weights[rows])


def _encode_groups(groups: Any, is_weighted: np.ndarray) -> np.ndarray:
    """Return the index of each label of `groups`, for the rows where `is_weighted`."""
    if np.shape(groups) != is_weighted.shape:
        raise ValueError(f"X has {len(is_weighted)} rows, but groups has shape {np.shape(groups)}.")
    group_ids, _ = pd.factorize(pd.Series(convert_to_pandas(groups)))
    if group_ids.min() < 0:
        raise ValueError(f"groups has a missing value at row {group_ids.argmin()}.")
    group_ids = group_ids[is_weighted]
    if (group_count := len(np.unique(group_ids))) < _MIN_GROUPS:
        raise ValueError(f"Finding scales takes at least {_MIN_GROUPS} groups, not {group_count}.")
    return group_ids


def _shuffle_and_split(
    table: Problem, group_ids: np.ndarray | None, rng: np.random.Generator
) -> _SplitTable:
    """Return at most 50,000 rows in random order, with every third row or group held out."""
    rows = rng.permutation(table.n)[:_MAX_TABLE_ROWS]
    unit_ids = np.arange(len(rows)) if group_ids is None else pd.factorize(group_ids[rows])[0]
    is_holdout = unit_ids % _FOLD_COUNT == _FOLD_COUNT - 1
    return _SplitTable(
        _select_rows(table, rows), is_holdout, None if group_ids is None else unit_ids
    )


def _merge_duplicates_and_standardize(
    split: _SplitTable, rng: np.random.Generator
) -> tuple[_SplitTable, float]:
    """Return the table shuffled, with each set of duplicates as its mean, and y standardized.

    A merged row is held out if its first row is. The rows of different groups are not merged. The
    second result is the fraction of the variance of y that lies between the merged rows.
    """
    table = split.table
    y = to_real_columns(table.y)
    weights = table.weights
    is_used = np.ptp(table.X, axis=0) > 0
    groups = find_duplicate_groups(table.X[:, is_used | ~is_used.any()], y)
    if split.group_ids is not None:
        groups = rank_rows(groups, split.group_ids)
    _, first_rows, group_sizes = np.unique(groups, return_index=True, return_counts=True)
    total_weights = np.bincount(groups, weights)
    mean_weights = total_weights / group_sizes
    order = rng.permutation(len(first_rows))

    def compute_group_means(values: np.ndarray) -> np.ndarray:
        # Summing offsets from a group's first row leaves equal values exactly equal.
        offsets = values - values[first_rows][groups]
        sums = sum_by_group(weights[:, None] * offsets, groups)
        return values[first_rows] + sums / total_weights[:, None]

    merged = table.replace(
        X=compute_group_means(table.X)[order],
        y=compute_group_means(y)[order],
        weights=mean_weights[order],
    )
    between_std = compute_column_std(merged.y, merged.weights)
    total_std = compute_column_std(y, weights / group_sizes[groups] / mean_weights.sum())
    is_varying = total_std > 0
    between_group_fraction = 1.0
    if is_varying.any():
        variance_ratios = (between_std[is_varying] / total_std[is_varying]) ** 2
        between_group_fraction = float(np.mean(variance_ratios))
    standardized_y = center_targets(merged) / np.where(between_std > 0, between_std, np.inf)
    rows = first_rows[order]
    merged_split = _SplitTable(
        table=merged.replace(y=standardized_y),
        is_holdout=split.is_holdout[rows],
        group_ids=None if split.group_ids is None else split.group_ids[rows],
    )
    return merged_split, between_group_fraction


def _select_columns(sample: Problem, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of the best columns, alternating between two rankings.

    `compute_column_scores` detects fine scales, and extremely randomized trees detect interactions.
    """
    varying_columns = np.flatnonzero(np.ptp(sample.X, axis=0))
    if not len(varying_columns):
        return np.array([0])
    column_count = int(np.clip(sample.n // 10, 2, _MAX_COLUMNS))
    if len(varying_columns) <= column_count:
        return varying_columns
    sample = sample.replace(X=sample.X[:, varying_columns])
    standardized_X = sample.X_centered / compute_column_std(sample.X, sample.weights)
    forest = ExtraTreesRegressor(
        n_estimators=40,
        min_samples_leaf=5,
        max_features=min(len(varying_columns), 40),
        random_state=int(rng.integers(2**31)),
    )
    forest.fit(standardized_X, sample.y.squeeze(), sample_weight=sample.weights)
    scores = np.array([compute_column_scores(sample), forest.feature_importances_])
    ranks = np.argsort(np.argsort(-scores, kind="stable"), kind="stable")
    best_first = np.lexsort([ranks.max(axis=0), ranks.min(axis=0)])
    return varying_columns[np.sort(best_first[:column_count])]


def _make_search_problem(train_table: Problem, rng: np.random.Generator) -> Problem:
    """Return the problem of the first search: a subsample of `train_table`, at a large λ."""
    problem = subsample_problem(train_table, _MAX_SEARCH_ROWS, rng.random())
    # A single row cannot fit its own target at this λ, and a smaller one removes coarse vacua.
    lam = float(np.clip(20 * problem.weights @ problem.weights, 0.05, 0.3))
    return problem.replace(lam=lam)


def _validate_vacua(
    split: _SplitTable, vacua: Vacua, rng: np.random.Generator
) -> dict[Vacuum, float]:
    """Return the gain of each vacuum that passes validation, from `vacua` or the residuals."""
    table, is_holdout, group_ids = split
    global_validator = HoldoutValidator(
        table,
        train_rows=np.flatnonzero(~is_holdout)[:_MAX_SEARCH_ROWS],
        holdout_rows=np.flatnonzero(is_holdout)[:_MAX_VALIDATION_ROWS],
        group_ids=group_ids,
    )
    # Each accepted vacuum is validated on rows as dense as those in which it was found.
    validators: dict[Vacuum, HoldoutValidator] = {}
    candidates = [vacuum for vacuum in vacua if vacuum.rank and not vacuum.single_atoms]
    # Coarse scales go first: once a fine kernel is accepted, it can replace them.
    candidates.sort(key=lambda vacuum: -compute_mean_degree(vacuum.problem, vacuum.U))
    for vacuum in candidates:
        if global_validator.is_new_scale(vacuum, list(validators)):
            validators[vacuum] = global_validator
    add_residual_scales(validators, global_validator, is_holdout, rng)
    while True:  # backward elimination
        accepted = list(validators)
        gains = {vacuum: validators[vacuum].compute_gain(vacuum, accepted) for vacuum in accepted}
        if all(gains.values()):
            return gains
        del validators[min(gains, key=lambda vacuum: gains[vacuum])]

"""Features that are learned from the targets: means and factors of categories, and axes of text.

Each such feature is a table with one value for each code of its column. A training row must not
see its own target in them, so they are cross-fitted: a row's values come from the other folds,
without the fold that is held out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from vacua.preprocessing.factorization import Factorization
from vacua.preprocessing.shrinkage import compute_shrunken_means
from vacua.preprocessing.splits import FOLD_COUNT
from vacua.preprocessing.text import fit_ridge_axes

MIN_FREQUENT_CATEGORY_ROWS = 25  # from which a category gets its target mean beside its code
_MAX_PRINCIPAL_TARGETS = 3
_TEXT_FOLD_COUNT = 8  # folds of the distinct texts

# fit_table(inner_mask, outer_mask) returns a table of shape (codes, features). `outer_mask` marks
# the rows outside the held-out fold. `inner_mask` also excludes the fold that will use the table.
type TableFitter = Callable[[np.ndarray, np.ndarray], np.ndarray]


class _RowSubset(NamedTuple):
    """The indices of some training rows, their y with shape (targets, rows), and their counts."""

    indices: np.ndarray
    y: np.ndarray
    counts: np.ndarray


@dataclass(frozen=True)
class TargetEncoder:
    """Fits tables by category code to the training rows.

    Attributes:
        codes: The category codes (rows, columns). Column j has codes in range(code_counts[j]).
        code_counts: The number of codes of each column.
        y: The targets (rows, targets), as `compute_principal_targets` gives them.
        counts: The number of measurements (rows,) that each row is the mean of.
        folds: The fold (rows,) of each row, in range(FOLD_COUNT).
        has_replicates: Whether a count above 1 is of separate measurements, not of duplicates.
    """

    codes: np.ndarray
    code_counts: list[int]
    y: np.ndarray
    counts: np.ndarray
    folds: np.ndarray
    has_replicates: bool

    @cached_property
    def _fold_masks(self) -> list[np.ndarray]:
        return [self.folds == fold for fold in range(FOLD_COUNT)]

    @cached_property
    def _select_outer_rows(self) -> Callable[[np.ndarray], _RowSubset]:
        """`_select_rows` with a cache, since every column asks for the same few outer masks."""
        return _cache_by_mask(partial(_select_rows, self.y, self.counts))

    def _compute_shrunken_means(self, j: int, rows: _RowSubset) -> np.ndarray:
        codes = self.codes[:, j][rows.indices]
        return compute_shrunken_means(codes, self.code_counts[j], rows.y, rows.counts).T

    def _compute_code_statistics(self, j: int, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean targets (codes, targets) and the counts (codes, 1) in the masked rows."""
        rows = self._select_outer_rows(mask)
        codes = self.codes[:, j][rows.indices]
        code_count = self.code_counts[j]
        weights = np.bincount(codes, rows.counts, code_count)[:, None]
        sums = np.column_stack(
            [np.bincount(codes, rows.counts * target, code_count) for target in rows.y]
        )
        return sums / (weights + 1e-300), weights

    def make_mean_fitter(self, j: int) -> TableFitter:
        """Return a fitter of the shrunken target means of the categories in column j."""

        def fit_table(inner_mask: np.ndarray, _outer_mask: np.ndarray) -> np.ndarray:
            return self._compute_shrunken_means(j, _select_rows(self.y, self.counts, inner_mask))

        return fit_table

    def make_frequent_mean_fitter(self, j: int) -> TableFitter | None:
        """Return a fitter of the target means of the frequent categories in column j.

        Those have so many rows that none sees much of its own target. They need no inner folds,
        and so are the same in training as in prediction. Other categories get 0. The result is
        None if fewer than two categories are frequent.
        """
        weights = self.counts if self.has_replicates else None
        row_counts = np.bincount(self.codes[:, j], weights, self.code_counts[j])
        is_frequent = row_counts[:, None] >= MIN_FREQUENT_CATEGORY_ROWS
        if is_frequent.sum() < 2:
            return None

        def fit_outer_table(outer_mask: np.ndarray) -> np.ndarray:
            means = self._compute_shrunken_means(j, self._select_outer_rows(outer_mask))
            return np.where(is_frequent, means, 0.0)

        return _make_outer_fitter(fit_outer_table)

    def fit_text_axes(self, j: int, tfidf: sparse.csr_array, mask: np.ndarray) -> np.ndarray:
        """Return the axes (terms, targets) that predict the targets of the rows in `mask`.

        `tfidf` has a row for each code of column j.
        """
        means, weights = self._compute_code_statistics(j, mask)
        return fit_ridge_axes(tfidf, means, weights)

    def make_text_fitter(self, j: int, tfidf: sparse.csr_array) -> TableFitter:
        """Return a fitter of the targets that the rows of `tfidf` predict for column j's codes.

        Each text is predicted from the other texts, and so has one value in all of its rows.
        """
        codes = np.arange(self.code_counts[j])
        target_count = self.y.shape[1]
        text_folds = codes % _TEXT_FOLD_COUNT
        # One regression for each fold and target is solved at once, with zero weight in that fold.
        is_training = text_folds[:, None] != np.arange(_TEXT_FOLD_COUNT)
        is_training = is_training.repeat(target_count, axis=1)

        def fit_outer_table(outer_mask: np.ndarray) -> np.ndarray:
            means, weights = self._compute_code_statistics(j, outer_mask)
            training_weights = np.where(is_training, weights, 0.0)
            axes = fit_ridge_axes(tfidf, np.tile(means, _TEXT_FOLD_COUNT), training_weights)
            predictions = (tfidf @ axes).reshape(len(codes), _TEXT_FOLD_COUNT, target_count)
            return predictions[codes, text_folds]

        return _make_outer_fitter(fit_outer_table)

    def make_factor_fitters(self, factorization: Factorization) -> list[TableFitter]:
        """Return a fitter of the table of each of the two columns of `factorization`.

        A column's table is fitted to the inner rows, given the other's table from the outer rows.
        """

        @_cache_by_mask
        def refit_outer_rows(mask: np.ndarray) -> Factorization:
            return factorization.refit_tables(self.codes[mask], self.y[mask, 0], self.counts[mask])

        def fit_table(side: int, inner_mask: np.ndarray, outer_mask: np.ndarray) -> np.ndarray:
            return refit_outer_rows(outer_mask).fit_table(
                side, self.codes[inner_mask], self.y[inner_mask, 0], self.counts[inner_mask]
            )

        return [partial(fit_table, side) for side in (0, 1)]

    def cross_fit(self, j: int, fit_table: TableFitter, held_out_fold: int) -> np.ndarray:
        """Return the features (rows, features) that `fit_table` gives for column j.

        No row's features depend on the targets of `held_out_fold`.
        """
        codes = self.codes[:, j]
        outer_mask = ~self._fold_masks[held_out_fold]
        outer_table = fit_table(outer_mask, outer_mask)
        features = outer_table.take(codes, axis=0)
        for fold, fold_mask in enumerate(self._fold_masks):
            if fold == held_out_fold:
                continue
            inner_table = fit_table(outer_mask & ~fold_mask, outer_mask)
            if inner_table is not outer_table:
                features[fold_mask] = inner_table[codes[fold_mask]]
        return features


def compute_principal_targets(y: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return up to three principal components of y (rows, targets), with row weights `counts`."""
    if y.shape[1] == 1:
        return y
    variances, axes = np.linalg.eigh((y.T * counts) @ y)
    descending_axes = axes[:, variances >= 1e-9 * variances[-1]][:, ::-1]
    return y @ descending_axes[:, :_MAX_PRINCIPAL_TARGETS]


def _select_rows(y: np.ndarray, counts: np.ndarray, mask: np.ndarray) -> _RowSubset:
    indices = np.flatnonzero(mask)
    return _RowSubset(indices, y.T.take(indices, axis=1), counts[indices])


def _cache_by_mask[Value](function: Callable[[np.ndarray], Value]) -> Callable[[np.ndarray], Value]:
    """Return a `function` of a boolean mask that is evaluated once for each distinct mask."""

    @cache
    def call_with_bytes(mask_bytes: bytes) -> Value:
        return function(np.frombuffer(mask_bytes, bool))

    return lambda mask: call_with_bytes(mask.tobytes())


def _make_outer_fitter(fit_outer_table: Callable[[np.ndarray], np.ndarray]) -> TableFitter:
    """Return a fitter that ignores the inner mask, and gives one object for each outer mask."""
    fit_cached_table = _cache_by_mask(fit_outer_table)
    return lambda _inner_mask, outer_mask: fit_cached_table(outer_mask)

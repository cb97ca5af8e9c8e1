"""Marginalization over missing values and unseen categories, by draws from the training rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from vacua.backends.threads import compute_chunk_ranges
from vacua.preprocessing.columns import MISSING_CODE, UNSEEN_CODE
from vacua.preprocessing.duplicates import find_first_indices
from vacua.preprocessing.encoder import Encoder
from vacua.preprocessing.imputation import Imputer
from vacua.preprocessing.quantiles import compute_weighted_quantiles

_DRAW_COUNT = 16  # for each missing value or unseen category
_MAX_QUANTILE_ROWS = 20_000
_HALF_NOVELTY_ROWS = 10  # this many held-out rows with a missing value give a novelty of 1/2
_MIN_NOVELTY = 0.1  # smaller values are rounded to 0
_CHUNK_CELLS = 2**16  # of the input rows that are completed at a time
# The two rows of `novelty` and of `is_marginalized`:
_MISSING = 0
_UNSEEN = 1


@dataclass(frozen=True)
class MissingValueMarginalizer:
    """Treats a missing value or an unseen category as a distribution over the training values.

    A raw matrix holds the d input columns, followed by the columns that the encoder derives from
    free text. `novelty` and `is_marginalized` have one row for missing values and one for unseen
    categories.

    Attributes:
        is_categorical: Whether each input column holds category codes, of shape (d,).
        draws: Evenly spaced quantiles of each raw column, of shape (draws, raw columns). They are
            ordered by the ranks of real rows, which preserves the dependence between columns.
        novelty: The fraction of the variance over the draws that the calibration did not observe
            in the held-out rows, of shape (2, d). It observes missing values through their
            indicator, and unseen categories only as a fraction of all rows.
        is_marginalized: Whether the prediction is the mean over the draws, of shape (2, d).
        source_columns: The input column of each raw column.
    """

    is_categorical: np.ndarray
    draws: np.ndarray
    novelty: np.ndarray
    is_marginalized: np.ndarray
    source_columns: np.ndarray

    @classmethod
    def fit(
        cls,
        encoder: Encoder,
        raw: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        held_out_fraction: float,
    ) -> Self:
        """Compute the draws and the novelty of each column from the training rows.

        Args:
            encoder: The fitted encoder.
            raw: The parsed training rows, of shape (n, raw columns).
            y: Their targets, of shape (n, targets).
            weights: Their weights, of shape (n,).
            held_out_fraction: The fraction of the rows that the calibration uses.

        Returns:
            The fitted marginalizer.
        """
        is_categorical = encoder.text_mask
        source_columns = encoder.raw_source_columns
        d = len(is_categorical)
        inputs = raw[:, :d]
        draws = _compute_draws(raw, y, weights, is_categorical, source_columns)

        is_missing = np.isnan(inputs) | (is_categorical & (inputs == MISSING_CODE))
        missing_weights = weights @ is_missing
        # A category with a single row is unseen when that row is held out.
        singleton_weights = np.zeros(d)
        for j in np.flatnonzero(is_categorical).tolist():
            codes = inputs[:, j].astype(int) - UNSEEN_CODE
            is_singleton = np.bincount(codes) == 1
            singleton_weights[j] = np.bincount(codes, weights)[is_singleton].clip(max=1).sum()

        novelty = np.empty((2, d))
        held_out_missing_weights = missing_weights * held_out_fraction
        novelty[_MISSING] = 1 / (1 + (held_out_missing_weights / _HALF_NOVELTY_ROWS) ** 2)
        novelty[_UNSEEN] = 1 - singleton_weights / weights.sum()
        is_empty_column = np.isnan(draws[0, :d])
        novelty[(novelty < _MIN_NOVELTY) | is_empty_column] = 0

        is_marginalized = novelty > 0
        is_marginalized[_MISSING] &= missing_weights == 0
        # The draws would replace the words and the amount of an unseen text too.
        has_derived_columns = np.bincount(source_columns) > 1
        is_marginalized[_UNSEEN] &= (singleton_weights == 0) & ~has_derived_columns
        return cls(
            is_categorical=is_categorical,
            draws=draws,
            novelty=novelty,
            is_marginalized=is_marginalized,
            source_columns=source_columns,
        )

    @cached_property
    def _missing_codes(self) -> np.ndarray:
        """The code of a missing value in each column, or NaN, which equals nothing, if numeric."""
        return np.where(self.is_categorical, MISSING_CODE, np.nan)

    @cached_property
    def _unseen_codes(self) -> np.ndarray:
        """The code of an unseen category in each column, or NaN if it is numeric."""
        return np.where(self.is_categorical, UNSEEN_CODE, np.nan)

    def _look_up_cells(self, raw: np.ndarray, table: np.ndarray) -> np.ndarray:
        """Return the entry of the (2, d) `table` for each missing or unseen cell, and else zero."""
        is_unseen = raw[:, : len(self.is_categorical)] == self._unseen_codes
        values = np.zeros(is_unseen.shape, table.dtype)
        np.copyto(values, table[_MISSING], where=self.find_missing_cells(raw))
        np.copyto(values, table[_UNSEEN], where=is_unseen)
        return values

    def find_marginalized_cells(self, raw: np.ndarray) -> np.ndarray:
        """Return the (n, d) mask of the cells of `raw` whose draws the prediction averages."""
        return self._look_up_cells(raw, self.is_marginalized)

    def find_missing_cells(self, raw: np.ndarray) -> np.ndarray:
        """Return which input cells of the `raw` rows are missing, as (rows, input columns)."""
        inputs = raw[:, : len(self.is_categorical)]
        return np.isnan(inputs) | (inputs == self._missing_codes)

    def compute_novelty(self, raw: np.ndarray) -> np.ndarray:
        """Return the novelty of each input cell of `raw`, of shape (n, d). It is 0 if known."""
        return self._look_up_cells(raw, self.novelty)

    def evaluate_draws(
        self,
        raw: np.ndarray,
        cell_mask: np.ndarray,
        imputer: Imputer | None,
        predict: Callable[[np.ndarray], np.ndarray],
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Evaluate a function on rows that are completed with each draw, one chunk at a time.

        Args:
            raw: The parsed rows, of shape (n, raw columns).
            cell_mask: The input cells to replace, of shape (n, d).
            imputer: If given, its columns are drawn conditionally on the row's other values.
            predict: The function, which maps completed raw rows to one output row each.

        Yields:
            The indices of a chunk of the rows that have masked cells, and the outputs of `predict`
            for them, of shape (draws, rows, outputs).
        """
        if not np.count_nonzero(cell_mask):
            return
        incomplete_rows = np.flatnonzero(cell_mask.any(axis=1))
        chunk_size = _CHUNK_CELLS // raw.shape[1] + 1
        for start, stop in compute_chunk_ranges(len(incomplete_rows), chunk_size):
            rows = incomplete_rows[start:stop]
            is_replaced = cell_mask[rows][:, self.source_columns] != 0
            draws = self.draws[:, None]
            if imputer and is_replaced[:, imputer.columns].any():
                conditional_draws = imputer.sample_missing(raw[rows], self.draws)
                draws = draws.repeat(len(rows), axis=1)
                draws[..., imputer.columns] = conditional_draws[..., imputer.columns]
            completed = np.where(is_replaced, draws, raw[rows])
            # A column with few values has repeated draws, which are evaluated only once.
            is_first, unique_indices = _deduplicate_draws(completed[..., is_replaced.any(axis=0)])
            unique_outputs = predict(completed[is_first]).reshape(is_first.sum(), -1)
            yield rows, unique_outputs[unique_indices]


def _compute_draws(
    raw: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    is_categorical: np.ndarray,
    source_columns: np.ndarray,
) -> np.ndarray:
    """Return `MissingValueMarginalizer.draws`. Categories are ordered by their mean target."""
    d = len(is_categorical)
    rows = slice(_MAX_QUANTILE_ROWS)
    weighted_targets = weights * (y @ np.arange(1, y.shape[1] + 1))
    sort_keys = raw[rows, :d].T.copy()
    # For each categorical column, one training row for each rank of a category.
    example_rows: dict[int, np.ndarray] = {}
    for j in np.flatnonzero(is_categorical).tolist():
        codes = raw[:, j].astype(int) - UNSEEN_CODE
        target_means = np.bincount(codes, weighted_targets) / (np.bincount(codes, weights) + 1e-300)
        category_order = np.argsort(target_means, kind="stable")
        sort_keys[j] = np.argsort(category_order)[codes[rows]]
        example_rows[j] = find_first_indices(codes)[category_order]

    probabilities = (np.arange(_DRAW_COUNT) + 0.5) / _DRAW_COUNT
    quantiles = compute_weighted_quantiles(sort_keys, weights[rows], probabilities)
    leading_keys = sort_keys[:, np.arange(_DRAW_COUNT) % sort_keys.shape[1]]
    leading_ranks = leading_keys.argsort(kind="stable").argsort()
    draws = np.full((_DRAW_COUNT, raw.shape[1]), np.nan)
    draws[:, :d] = np.take_along_axis(quantiles, leading_ranks, axis=1).T
    for j, rows_by_rank in example_rows.items():
        # Replace each category's rank by its code, and by the columns that are derived from it.
        columns = source_columns == j
        draws[:, columns] = raw[rows_by_rank[draws[:, j].astype(int)]][:, columns]
    return draws


def _deduplicate_draws(completed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the distinct draws of each row in `completed`, of shape (draws, rows, columns).

    Returns:
        A mask of the first occurrences, and the index of each draw among them. Both have shape
        (draws, rows).
    """
    draw_count, row_count, _ = completed.shape
    bits = completed.view(np.int64)  # so that NaN equals NaN
    first_equal_draws = (bits[:, None] == bits).all(axis=3).argmax(axis=1)
    is_first = first_equal_draws == np.arange(draw_count)[:, None]
    unique_indices = is_first.cumsum().reshape(is_first.shape) - 1
    return is_first, unique_indices[first_equal_draws, np.arange(row_count)]

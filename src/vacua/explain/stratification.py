"""Stratified samples of training rows, which match from one edge of an ALE curve to the next.

A curve is a running sum of means over samples. With independent samples, their errors add up like a
random walk. With the same values of the other columns in every sample, such as the same cities of a
panel, they cancel instead.
"""

import numpy as np

from vacua.explain.context import ExplainerContext

_MAX_SORT_COLUMNS = 3


class StratifiedSampler:
    """Samples the `context`'s rows by their most important columns other than `column_index`."""

    def __init__(self, context: ExplainerContext, column_index: int) -> None:
        self._weights = context.row_weights
        row_indices = np.arange(len(self._weights))
        targets = np.nan_to_num(context.ensemble.dataset.sample.y)
        sort_keys = [
            context.compute_ordinal_values(row_indices, j, targets)
            for j in context.find_important_columns(_MAX_SORT_COLUMNS)
            if j != column_index
        ]
        sort_keys.append(np.random.default_rng(0).random(len(row_indices)))
        self._ranks = np.lexsort(sort_keys[::-1]).argsort()

        # Rows in the tails of the first key are oversampled, so that no sample misses them.
        distances = np.abs(sort_keys[0] - np.median(sort_keys[0]))
        self._oversampling_factors = 1 + distances / (distances.mean() or 1)

    def sample_rows(self, pool: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return up to `max_count` row indices from `pool`, in sorted order, and their weights.

        The weights sum to 1. A mean with them estimates the weighted mean over `pool`.
        """
        rows = pool[self._ranks[pool].argsort()]
        weights = self._weights[rows]
        if len(rows) > max_count:
            cumulative_sizes = np.cumsum(weights * self._oversampling_factors[rows])
            offsets = np.random.default_rng(0).random(max_count)  # the same for every pool
            levels = (np.arange(max_count) + offsets) / max_count
            positions = cumulative_sizes.searchsorted(levels * cumulative_sizes[-1])
            positions, counts = np.unique(positions, return_counts=True)
            rows = rows[positions]
            weights = counts / self._oversampling_factors[rows]
        return rows, weights / weights.sum()

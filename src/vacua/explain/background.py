"""The background rows for Shapley values, selected from the training rows by kernel herding.

Most of the error of a sampled Shapley value comes from the sample's means of functions of one
column, of two columns, and of the prediction. Herding selects rows that match those means. Most
of the rest comes from rows with extreme predictions, so those are drawn more often and weigh less.
"""

from itertools import combinations

import numpy as np
from scipy import stats

from vacua.explain.context import ExplainerContext
from vacua.explain.permutation_paths import PermutationPaths

_PATH_COUNT = 8192
_MAX_WINDOW_SIZE = 128
_MAX_POOL_SIZE = 20_000
_MAX_COLUMN_COUNT = 60
_MAX_PAIRED_COLUMN_COUNT = 14
_MAX_OUTPUT_COUNT = 10
_MIN_COSINE_COUNT = 3
_EXTRA_COSINE_COUNT = 12  # for a column of importance 1
# The variances of feature groups, where those of the single columns sum to 1.
_PAIR_VARIANCE = 0.3
_PREDICTION_VARIANCE = 1.0


class BackgroundSample:
    """The training rows of a `context`, or a sample of them, with the predictions there.

    Attributes:
        X: Their kernel inputs.
        predictions: Shape (rows, outputs).
        base_values: The mean prediction, of shape (outputs,).
        output_scales: The standard deviation of the prediction, of shape (outputs,).
    """

    def __init__(self, context: ExplainerContext) -> None:
        pool = context.sample_row_indices(_MAX_POOL_SIZE)
        self._probabilities = context.row_weights[pool] / context.row_weights[pool].sum()
        self.X = context.ensemble.compute_inputs(context.raw_rows[pool])
        self.predictions = context.convert_scores(context.ensemble.predict_scores(self.X))
        self.base_values = self._probabilities @ self.predictions
        self.output_scales = context.compute_output_scales(self.predictions, self._probabilities)

        standardized_predictions = (self.predictions - self.base_values) / self.output_scales
        self._column_features = [
            _build_column_features(
                context.compute_ordinal_values(pool, j, standardized_predictions),
                context.importances[j],
            )
            for j in context.find_important_columns(_MAX_COLUMN_COUNT)
        ]

    def draw_paths(self, values: np.ndarray, column_count: int) -> PermutationPaths:
        """Return paths over `column_count` columns, every prefix of which represents all rows.

        They are chosen for the Shapley values of the function that has these `values`, of shape
        (rows, outputs), at `X`.
        """
        deviations = (values - self._probabilities @ values) / self.output_scales
        deviations /= np.sqrt(self._probabilities @ (deviations**2).mean(axis=1)) or 1
        oversampling_factors = np.sqrt(1 + (deviations**2).mean(axis=1))
        weights = (self._probabilities @ oversampling_factors) / oversampling_factors
        probabilities = self._probabilities / weights

        features = _build_features(self._column_features, deviations)
        features -= (self._probabilities @ features).astype(np.float32)
        features *= weights[:, None]
        # A row may never leave the window, so the window must be a small fraction of the pool.
        effective_pool_size = 1 / (probabilities @ probabilities)
        window_size = int(np.clip(effective_pool_size / 7, 1, _MAX_WINDOW_SIZE))
        queue = _schedule_rows(probabilities, _PATH_COUNT + window_size)
        row_indices = _herd_rows(features, queue, window_size)
        sort_keys = np.random.default_rng(0).random((_PATH_COUNT, column_count))
        return PermutationPaths(
            self.X[row_indices], sort_keys.argsort(axis=1), weights[row_indices]
        )


def _schedule_rows(probabilities: np.ndarray, length: int) -> np.ndarray:
    """Return `length` row indices, in every prefix of which each row has about its probability."""
    expected_counts = probabilities * length
    counts = np.ceil(expected_counts).astype(int)
    rows = np.repeat(np.arange(len(probabilities)), counts)
    occurrence_indices = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    jitter = np.random.default_rng(0).random(len(rows))
    due_times = (occurrence_indices + jitter) / expected_counts[rows]
    return rows[np.argsort(due_times)[:length]]


def _herd_rows(features: np.ndarray, queue: np.ndarray, window_size: int) -> np.ndarray:
    """From a window on the `queue`, repeatedly select the row most opposed to the features' sum."""
    window_rows = queue[:window_size].copy()
    window_features = features[window_rows]
    feature_sum = np.zeros(features.shape[1], np.float32)
    selected_rows = []
    for incoming_row in queue[window_size:]:
        slot = (window_features @ feature_sum).argmin()
        selected_rows.append(window_rows[slot])
        feature_sum += window_features[slot]
        window_rows[slot] = incoming_row
        window_features[slot] = features[incoming_row]
    return np.array(selected_rows)


def _compute_rank_cosines(values: np.ndarray, count: int) -> np.ndarray:
    """Return `count` cosines of the ranks, with the amplitudes 1/k that a step function has."""
    frequencies = np.arange(1, count + 1, dtype=np.float32)
    ranks = ((stats.rankdata(values) - 0.5) / len(values)).astype(np.float32)
    return np.cos(np.pi * ranks[:, None] * frequencies) / frequencies


def _build_column_features(values: np.ndarray, importance: float) -> np.ndarray:
    """Return rank cosines and the standardized `values`, which keep the tails that ranks hide."""
    cosine_count = _MIN_COSINE_COUNT + round(_EXTRA_COSINE_COUNT * importance**0.5)
    cosines = _compute_rank_cosines(values, cosine_count)
    centered = values - values.mean()
    bounded = centered / (np.abs(centered).max() or 1)  # so that the variance cannot overflow
    standardized = (bounded / (bounded.std() or 1)).clip(-6, 6)
    return np.hstack([cosines, standardized[:, None] / 2]) * importance**0.5


def _build_features(column_features: list[np.ndarray], predictions: np.ndarray) -> np.ndarray:
    """Return the features whose means herding matches, from standardized `predictions`."""
    leading_outputs = predictions[:, np.argsort(-predictions.std(axis=0))[:_MAX_OUTPUT_COUNT]]
    prediction_features = [
        leading_outputs * (_PREDICTION_VARIANCE / leading_outputs.shape[1]) ** 0.5,
        _compute_rank_cosines(leading_outputs[:, 0], 6) / 2,
    ]

    factors = [leading_outputs[:, :1]]
    for features in column_features[:_MAX_PAIRED_COLUMN_COUNT]:
        factors.append(features[:, :2] - features[:, :2].mean(axis=0))
    pair_features = []
    for first, second in combinations(factors, 2):
        products = (first[:, :, None] * second[:, None]).reshape(len(predictions), -1)
        pair_features.append(products[:, :3] * (2 * _PAIR_VARIANCE) ** 0.5)
    return np.hstack([*prediction_features, *pair_features, *column_features], dtype=np.float32)

"""Pairwise interaction strengths: how much one column's effect depends on another column."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from vacua import backends
from vacua.explain.context import ExplainerContext

_MAX_COLUMN_COUNT = 20  # the most important columns, among which pairs are formed
_POOL_ROW_COUNT = 2000
# Each pair is measured on as many rows as the budget of feature differences allows, within limits.
_MIN_ROW_COUNT = 32
_MAX_ROW_COUNT = 600
_COST_BUDGET = 1e10
_REFINED_PAIR_COUNT = 10  # the strongest pairs, which are measured again on more rows
_NEIGHBOR_FRACTION = 0.04  # of the rows on each side, from which a cell is resampled


class InteractionStrengths(NamedTuple):
    """Input column indices of shape (pairs, 2), and the pairs' strengths in descending order."""

    column_pairs: np.ndarray
    strengths: np.ndarray


@backends.with_single_blas_thread
def compute_interaction_strengths(context: ExplainerContext) -> InteractionStrengths:
    """Return the interaction strength of each pair of important columns in the `context`.

    Two cells of a row are resampled, each alone and both together. An additive function has the
    mixed difference f(both) − f(first) − f(second) + f(neither) = 0. The strength is half the root
    mean square of that difference, in standard deviations of the prediction. For independent
    columns, it is the standard deviation of all terms that contain both.
    """
    columns = context.find_important_columns(_MAX_COLUMN_COUNT)
    pairs = np.array(list(combinations(range(len(columns)), 2)), int).reshape(-1, 2)
    if not len(pairs):
        return InteractionStrengths(pairs, np.zeros(0))

    rng = np.random.default_rng(0)
    probabilities = context.row_weights / context.row_weights.sum()
    pool_indices = rng.choice(len(probabilities), _POOL_ROW_COUNT, p=probabilities)
    pool_rows = context.raw_rows[pool_indices]
    pool_predictions = context.predict_imputed_outputs(pool_rows)
    output_scales = context.compute_output_scales(pool_predictions, np.ones(_POOL_ROW_COUNT))
    screening_row_count = _count_affordable_rows(context, len(pairs))
    row_count = max(screening_row_count, _count_affordable_rows(context, _REFINED_PAIR_COUNT))

    # A fine-scale component has a narrow peak at each training row, which any change would leave.
    # So the start rows are resampled too.
    column_masks = context.ensemble.encoder.raw_source_columns == columns[:, None]
    conditional_means = _estimate_conditional_means(
        context, pool_indices, columns, pool_predictions
    )
    start_rows = pool_rows[:row_count].copy()
    end_rows = pool_rows[:row_count].copy()
    for mask, keys in zip(column_masks, conditional_means.T, strict=True):
        start_rows[:, mask] = pool_rows[_sample_neighbors(keys, row_count, rng)][:, mask]
        end_rows[:, mask] = pool_rows[_sample_neighbors(keys, row_count, rng)][:, mask]

    start_predictions = context.predict_imputed_outputs(start_rows)
    single_predictions = [
        context.predict_imputed_outputs(np.where(mask, end_rows, start_rows))
        for mask in column_masks
    ]

    def measure_strength(pair: np.ndarray, size: int) -> float:
        i, j = pair
        joint_rows = np.where(column_masks[i] | column_masks[j], end_rows[:size], start_rows[:size])
        additive_predictions = single_predictions[i] + single_predictions[j] - start_predictions
        mixed_differences = (
            context.predict_imputed_outputs(joint_rows) - additive_predictions[:size]
        )
        return np.sqrt(np.mean((mixed_differences / output_scales) ** 2)) / 2

    strengths = np.array([measure_strength(pair, screening_row_count) for pair in pairs])
    if screening_row_count < row_count:
        for index in np.argsort(-strengths)[:_REFINED_PAIR_COUNT]:
            strengths[index] = measure_strength(pairs[index], row_count)
    order = np.argsort(-strengths, kind="stable")
    return InteractionStrengths(columns[pairs[order]], strengths[order])


def _count_affordable_rows(context: ExplainerContext, pair_count: int) -> int:
    affordable_count = _COST_BUDGET / context.prediction_cost / pair_count
    return int(np.clip(affordable_count, _MIN_ROW_COUNT, _MAX_ROW_COUNT))


def _estimate_conditional_means(
    context: ExplainerContext, row_indices: np.ndarray, columns: np.ndarray, predictions: np.ndarray
) -> np.ndarray:
    """Regress each column's normal scores on those of the other `columns`: (rows, columns).

    Noise in proportion to the residuals is added, so that a spurious correlation does not couple
    two columns.
    """
    values = [context.compute_ordinal_values(row_indices, j, predictions) for j in columns]
    ranks = stats.rankdata(values, axis=1).T
    z = special.ndtri((ranks - 0.5) / len(row_indices))
    z -= z.mean(axis=0)
    precision = np.linalg.inv(z.T @ z / len(z) + 1e-3 * np.eye(len(columns)))
    residuals = z @ precision / precision.diagonal()
    noise = np.random.default_rng(1).normal(size=z.shape) * residuals.std(axis=0) / 4
    return z - residuals + noise


def _sample_neighbors(keys: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return, for each of the first `count` rows, a random row whose key has a similar rank."""
    order = np.argsort(keys, kind="stable")
    radius = int(_NEIGHBOR_FRACTION * len(keys))
    ranks = np.argsort(order)[:count].clip(radius, len(keys) - 1 - radius)
    return order[ranks + rng.integers(-radius, radius + 1, count)]

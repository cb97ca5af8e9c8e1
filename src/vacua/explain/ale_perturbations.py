"""The perturbations of training rows along one column from which its ALE curve accumulates.

The column's values are the nodes of a tree. A row is only moved between the two knots on either
side of it, or between its category and a similar one. So the model is not evaluated at rows that
correlated columns rule out.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse, spatial
from scipy.sparse.csgraph import minimum_spanning_tree

from vacua.explain.context import ExplainerContext
from vacua.explain.stratification import StratifiedSampler
from vacua.preprocessing.encoder import Encoder

_MAX_KNOTS = 41
_MAX_DATE_KNOTS = 61
_MIN_KNOTS = 8
_ROWS_PER_KNOT = 8
_FREQUENT_CATEGORY_COUNT = 30
_EXTREME_CATEGORY_COUNT = 10  # at each end
_MAX_ORDERED_CATEGORIES = 100
_MIN_ROWS_PER_EDGE = 8
_REPLICATE_COUNT = 8
_CENTROID_ROW_COUNT = 500
# The search for extreme categories substitutes each of the most frequent into the same few rows.
_MAX_SCREENED_CATEGORIES = 2000
_SCREENING_PREDICTION_COUNT = 4000
# The fraction of the rows beyond each end of a curve that has fewer knots than distinct values.
_TAIL_FRACTION = 0.005
# With more cycles than this in a column's range, the knots cannot resolve a period.
_MAX_RESOLVED_CYCLES = 20
_DAYS_PER_WEEK = 7.0


class _ValueTree(NamedTuple):
    """A tree over the values of a column.

    Attributes:
        values: The knots or category codes, of shape (values,).
        weight_fractions: The fraction of the rows' weight at each value.
        edges: The indices of each edge's two values, of shape (values − 1, 2).
        rows_by_edge: For each edge, the indices of the training rows that may move along it.
    """

    values: np.ndarray
    weight_fractions: np.ndarray
    edges: np.ndarray
    rows_by_edge: list[np.ndarray]


@dataclass(frozen=True)
class AlePerturbations:
    """Pairs of rows that differ in one column, each along one edge between two of its values.

    Attributes:
        values: The knots or category codes, of shape (values,).
        weight_fractions: The fraction of the rows' weight at each value, of shape (values,).
        start_rows: The first row of each pair, of shape (pairs, raw columns).
        end_rows: The second row of each pair.
        edge_indices: The edge of each pair, in ascending order, of shape (pairs,).
        averaging_matrix: Maps a number for each pair to its weighted mean on each edge.
        accumulation_matrix: Maps the edges' mean changes to the centered effects at `values`.
    """

    values: np.ndarray
    weight_fractions: np.ndarray
    start_rows: np.ndarray
    end_rows: np.ndarray
    edge_indices: np.ndarray
    averaging_matrix: sparse.csr_array
    accumulation_matrix: np.ndarray

    @classmethod
    def from_rows(
        cls, context: ExplainerContext, column_index: int, row_indices: np.ndarray, row_budget: int
    ) -> Self:
        """Perturb a sample of training rows.

        Args:
            context: The ensemble and its training rows.
            column_index: The input column to change.
            row_indices: The rows to sample from, which must all have a value in that column.
            row_budget: The approximate number of pairs.
        """
        if context.ensemble.encoder.columns[column_index].kind == "text":
            tree = _build_category_tree(context, column_index, row_indices)
        else:
            tree = _build_knot_chain(context, column_index, row_indices)
        edge_count = len(tree.edges)

        # Each edge gets equally many rows, so a rare value is estimated as well as a frequent one.
        rows_per_edge = max(row_budget // max(edge_count, 1), _MIN_ROWS_PER_EDGE)
        sampler = StratifiedSampler(context, column_index)
        samples = [sampler.sample_rows(pool, rows_per_edge) for pool in tree.rows_by_edge]
        sampled_rows = np.concatenate([row_indices[:0], *(rows for rows, _ in samples)])
        weights = np.concatenate([[], *(weights for _, weights in samples)])
        edge_indices = np.repeat(np.arange(edge_count), [len(rows) for rows, _ in samples])

        pair_indices = np.arange(len(sampled_rows))
        averaging_matrix = sparse.csr_array(
            (weights, (edge_indices, pair_indices)), shape=(edge_count, len(sampled_rows))
        )

        # The effects have each edge's mean change as their difference, and a weighted mean of 0.
        identity = np.eye(len(tree.values))
        incidence = identity[tree.edges[:, 1]] - identity[tree.edges[:, 0]]
        accumulation_matrix = np.linalg.inv(np.vstack([incidence, tree.weight_fractions]))[:, :-1]

        value_range = np.ptp(context.raw_rows[row_indices, column_index])
        period = _find_unresolved_period(context.ensemble.encoder, column_index, value_range)
        start_values, end_values = tree.values[tree.edges[edge_indices].T]
        return cls(
            values=tree.values,
            weight_fractions=tree.weight_fractions,
            start_rows=_replace_values(context, column_index, sampled_rows, start_values, period),
            end_rows=_replace_values(context, column_index, sampled_rows, end_values, period),
            edge_indices=edge_indices,
            averaging_matrix=averaging_matrix,
            accumulation_matrix=accumulation_matrix,
        )

    def estimate_sampling_variances(self, local_effects: np.ndarray) -> np.ndarray:
        """Return the variance (values, outputs) of the effects from the choice of rows.

        `local_effects` has shape (pairs, outputs). The edges' samples are matched, so their errors
        are not independent. Each is therefore split into interleaved replicates in the same way.
        """
        deviations = local_effects - (self.averaging_matrix @ local_effects)[self.edge_indices]
        edge_starts = self.edge_indices.searchsorted(self.edge_indices)
        replicate_indices = (np.arange(len(deviations)) - edge_starts) % _REPLICATE_COUNT
        variances = np.zeros((len(self.values), local_effects.shape[1]))
        for k in range(_REPLICATE_COUNT):
            in_replicate = replicate_indices == k
            edge_errors = self.averaging_matrix[:, in_replicate] @ deviations[in_replicate]
            variances += (self.accumulation_matrix @ edge_errors) ** 2
        return variances * _REPLICATE_COUNT / (_REPLICATE_COUNT - 1)


def _build_knot_chain(
    context: ExplainerContext, column_index: int, row_indices: np.ndarray
) -> _ValueTree:
    """Connect a numeric column's distinct values, or its quantiles, in ascending order."""
    values = context.raw_rows[row_indices, column_index]
    weights = context.row_weights[row_indices]
    is_date = context.ensemble.encoder.columns[column_index].kind == "date"
    max_knots = _MAX_DATE_KNOTS if is_date else _MAX_KNOTS
    knot_count = min(max(len(values) // _ROWS_PER_KNOT, _MIN_KNOTS), max_knots)
    knots = np.unique(values)
    if len(knots) > knot_count:
        levels = np.linspace(_TAIL_FRACTION, 1 - _TAIL_FRACTION, knot_count)
        knots = np.unique(np.quantile(values, levels, weights=weights, method="inverted_cdf"))

    # Each row's weight is split linearly between the knots on either side of it.
    positions = np.interp(values, knots, np.arange(len(knots)))
    lower_knots = positions.astype(int)
    upper_fractions = positions % 1
    knot_weights = np.bincount(lower_knots, weights * (1 - upper_fractions), len(knots))
    knot_weights[1:] += np.bincount(lower_knots, weights * upper_fractions, len(knots))[:-1]

    edges = np.arange(len(knots) - 1)[:, None] + [0, 1]
    rows_by_edge = [row_indices[(low <= values) & (values <= high)] for low, high in knots[edges]]
    return _ValueTree(knots, knot_weights / knot_weights.sum(), edges, rows_by_edge)


def _build_category_tree(
    context: ExplainerContext, column_index: int, row_indices: np.ndarray
) -> _ValueTree:
    """Connect the frequent and the extreme categories in their order, or else by similarity."""
    codes, category_ids = np.unique(
        context.raw_rows[row_indices, column_index], return_inverse=True
    )
    category_weights = np.bincount(category_ids, context.row_weights[row_indices])
    is_ordered = context.ensemble.encoder.columns[column_index].is_ordered
    frequent_count = _MAX_ORDERED_CATEGORIES if is_ordered else _FREQUENT_CATEGORY_COUNT
    selected = np.argsort(-category_weights, kind="stable")[:_MAX_SCREENED_CATEGORIES]
    if len(selected) > frequent_count + 2 * _EXTREME_CATEGORY_COUNT:
        frequent, others = np.split(selected, [frequent_count])
        extremes = _find_extreme_categories(context, column_index, row_indices, codes[others])
        selected = np.append(frequent, others[extremes])
    selected = np.unique(selected)
    rows_by_category = [row_indices[category_ids == category] for category in selected]
    if is_ordered:
        edges = np.arange(len(selected) - 1)[:, None] + [0, 1]
    else:
        edges = _connect_centroids(context, column_index, rows_by_category)
    rows_by_edge = [np.concatenate([rows_by_category[i], rows_by_category[j]]) for i, j in edges]
    weight_fractions = category_weights[selected] / category_weights[selected].sum()
    return _ValueTree(codes[selected], weight_fractions, edges, rows_by_edge)


def _find_extreme_categories(
    context: ExplainerContext, column_index: int, row_indices: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    """Return the indices of the `codes` that give the highest and the lowest predictions."""
    probe_rows = context.sample_row_indices(_SCREENING_PREDICTION_COUNT // len(codes), row_indices)
    raw_rows = _replace_values(
        context, column_index, np.tile(probe_rows, len(codes)), codes.repeat(len(probe_rows)), None
    )
    predictions = context.predict_imputed_outputs(raw_rows)
    means = predictions.reshape(len(codes), len(probe_rows), -1).mean(axis=1)
    effects = (means - means.mean(axis=0)) / context.compute_output_scales(
        predictions, np.ones(len(predictions))
    )
    highest = np.argsort(-effects.max(axis=1), kind="stable")[:_EXTREME_CATEGORY_COUNT]
    lowest = np.argsort(effects.min(axis=1), kind="stable")[:_EXTREME_CATEGORY_COUNT]
    return np.append(highest, lowest)


def _connect_centroids(
    context: ExplainerContext, column_index: int, rows_by_category: list[np.ndarray]
) -> np.ndarray:
    """Return the edges of a minimum spanning tree of the categories' centroids."""
    sample = context.ensemble.dataset.sample
    is_other_column = sample.source_columns != column_index
    feature_mask = is_other_column & sample.numeric_mask & context.ensemble.used_columns
    centroids = []
    for category_rows in rows_by_category:
        centroid_rows = context.sample_row_indices(_CENTROID_ROW_COUNT, category_rows)
        centroids.append(sample.X[centroid_rows][:, feature_mask].mean(axis=0))
    # The offset keeps a distance of 0 from being read as a missing edge.
    distances = spatial.distance.cdist(centroids, centroids) + 1
    return np.column_stack(minimum_spanning_tree(np.triu(distances, 1)).nonzero())


def _replace_values(
    context: ExplainerContext,
    column_index: int,
    row_indices: np.ndarray,
    values: np.ndarray,
    period: float | None,
) -> np.ndarray:
    """Return training rows with new `values` in one column, and its derived columns updated.

    With a `period`, each row moves by the nearest whole number of periods, and so keeps its phase.
    """
    encoder = context.ensemble.encoder
    raw_rows = context.raw_rows[row_indices]
    if period:
        original_values = raw_rows[:, column_index]
        values = original_values + period * np.round((values - original_values) / period)
    raw_rows[:, column_index] = values
    is_derived = encoder.raw_source_columns == column_index
    if is_derived.sum() > 1:
        completed_rows = encoder.append_derived_columns(raw_rows[:, : len(encoder.columns)])
        raw_rows[:, is_derived] = completed_rows[:, is_derived]
    return raw_rows


def _find_unresolved_period(
    encoder: Encoder, column_index: int, value_range: float
) -> float | None:
    """Return the column's longest period that is too short for the knots, or a date's week."""
    periods = []
    for feature in np.flatnonzero(encoder.source_columns == column_index):
        if encoder.rules[feature] == "weekday":
            periods.append(_DAYS_PER_WEEK)
        elif encoder.rules[feature] == "sin":
            periods.append(encoder.rule_arguments[feature])
    unresolved = [period for period in periods if period * _MAX_RESOLVED_CYCLES < value_range]
    if _DAYS_PER_WEEK in unresolved and encoder.columns[column_index].kind == "date":
        return _DAYS_PER_WEEK
    return max(unresolved, default=None)

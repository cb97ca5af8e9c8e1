"""Imputation of missing numbers from the rest of their row, by a Gaussian copula factor model."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from vacua.backends.threads import compute_chunk_ranges
from vacua.preprocessing.duplicates import find_first_indices, rank_rows

_MAX_COLUMNS = 400
_MAX_TRAINING_ROWS = 2000
_MAX_FACTORS = 12
_EM_ITERATIONS = 12
_CHUNK_ROWS = 4096
# Up to so many rows, grouping them by missingness pattern costs more than it saves.
_MAX_UNGROUPED_ROWS = 32
# Pseudo-observations without correlations, which keep a few rows from implying any.
_PRIOR_ROWS = 5
_MIN_INITIAL_NOISE_VARIANCE = 0.02
# Each column's quantiles at these normal scores are the knots of its piecewise linear transform.
_KNOT_SCORES = np.linspace(-3, 3, 19)
_KNOT_PROBABILITIES = np.array([math.erfc(-score / 2**0.5) / 2 for score in _KNOT_SCORES])


@dataclass(frozen=True)
class Imputer:
    """A factor model of normal scores: scores = loadings @ factors + independent noise.

    Attributes:
        columns: The indices (columns,) of the modeled columns in the raw rows.
        knots: Ascending values (columns, knots) of each column.
        scores: The normal score (columns, knots) at each knot.
        loadings: The factor loadings (columns, factors).
        noise_variances: The variance (columns,) of each score that the factors do not explain.
    """

    columns: np.ndarray
    knots: np.ndarray
    scores: np.ndarray
    loadings: np.ndarray
    noise_variances: np.ndarray

    @classmethod
    def from_rows(cls, raw: np.ndarray, columns: np.ndarray) -> Self | None:
        """Fit an imputer to the `columns` of the rows `raw`, which must be in random order.

        Constant columns are left out. The result is None unless 2 to 400 columns remain.
        """
        values = raw[:_MAX_TRAINING_ROWS].T.take(columns, axis=0)
        is_varying = np.fmax.reduce(values, 1) > np.fmin.reduce(values, 1)
        if not 1 < is_varying.sum() <= _MAX_COLUMNS:
            return None
        values = values[is_varying]
        knots = _select_knots(values)
        # Tied knots share the mean of their scores under the normal density.
        is_tied = knots[:, :, None] == knots[:, None]
        density = np.exp(-(_KNOT_SCORES**2) / 2)
        scores = is_tied @ (density * _KNOT_SCORES) / (is_tied @ density)
        z = _compute_normal_scores(values.T, knots, scores)
        is_observed = ~np.isnan(z)
        center = z.mean(axis=0, where=is_observed)
        scale = z.std(axis=0, where=is_observed) + 1e-12
        loadings, noise_variances = _fit_factor_model((z - center) / scale)
        return cls(
            columns=columns[is_varying],
            knots=knots,
            scores=(scores - center[:, None]) / scale[:, None],
            loadings=loadings,
            noise_variances=noise_variances,
        )

    def fill_missing(self, raw: np.ndarray) -> np.ndarray:
        """Return the rows `raw` with each missing value at its median, given the rest of its row.

        The result is `raw` itself if nothing is missing, and otherwise a copy.
        """
        is_missing = np.isnan(raw)
        if not np.count_nonzero(is_missing):
            return raw
        rows = np.flatnonzero(is_missing[:, self.columns].any(axis=1))
        if not len(rows):
            return raw
        filled = raw.copy()
        filled[rows] = self.sample_missing(filled[rows], None)[0]
        return filled

    def sample_missing(self, raw: np.ndarray, marginal_draws: np.ndarray | None) -> np.ndarray:
        """Return copies of the rows with their missing values drawn from the conditional model.

        Args:
            raw: The rows (rows, raw columns).
            marginal_draws: Draws (draws, raw columns) from each column's marginal distribution. A
                missing value is set to the same quantile of its conditional distribution. With
                None there is one draw, at the median.

        Returns:
            An array of shape (draws, rows, raw columns).
        """
        draw_count = 1 if marginal_draws is None else len(marginal_draws)
        samples = np.repeat(raw[None], draw_count, axis=0)
        for start, stop in compute_chunk_ranges(len(raw), _CHUNK_ROWS):
            z = _compute_normal_scores(raw[start:stop, self.columns], self.knots, self.scores)
            data = _IncompleteScores.from_scores(z)
            factor_means, factor_covariances = data.infer_factors(
                self.loadings, self.noise_variances
            )
            for k, rows in data.missing_rows.items():
                j = self.columns[k]
                loading = self.loadings[k]
                imputed_z = factor_means[rows] @ loading
                if marginal_draws is not None:
                    variances = factor_covariances @ loading @ loading + self.noise_variances[k]
                    deviations = np.sqrt(variances)[data.pattern_ids[rows]]
                    draw_z = np.interp(marginal_draws[:, [j]], self.knots[k], self.scores[k])
                    imputed_z = imputed_z + draw_z * deviations
                samples[:, start + rows, j] = np.interp(imputed_z, self.scores[k], self.knots[k])
        return samples


class _IncompleteScores(NamedTuple):
    """Normal scores with missing entries, grouped by missingness pattern.

    Attributes:
        z: The scores (rows, columns), with 0 for a missing one.
        pattern_ids: The pattern (rows,) of each row.
        observed_masks: Which columns each pattern has (patterns, columns).
        missing_rows: For each column that has missing entries, their rows.
        modal_pattern: The most frequent pattern.
        other_rows: The rows that have another pattern.
    """

    z: np.ndarray
    pattern_ids: np.ndarray
    observed_masks: np.ndarray
    missing_rows: dict[int, np.ndarray]
    modal_pattern: int
    other_rows: np.ndarray

    @classmethod
    def from_scores(cls, z: np.ndarray) -> Self:
        """Group the scores z (rows, columns), which have NaN for a missing one."""
        is_missing = np.isnan(z)
        incomplete_columns = is_missing.any(axis=0).nonzero()[0].tolist()
        if len(z) > _MAX_UNGROUPED_ROWS:
            pattern_ids = rank_rows(np.packbits(is_missing[:, incomplete_columns], axis=1))
            first_rows = find_first_indices(pattern_ids)
        else:
            pattern_ids = np.arange(len(z))
            first_rows = pattern_ids
        modal_pattern = int(np.bincount(pattern_ids).argmax())
        return cls(
            z=np.where(is_missing, 0, z),
            pattern_ids=pattern_ids,
            observed_masks=~is_missing[first_rows],
            missing_rows={k: is_missing[:, k].nonzero()[0] for k in incomplete_columns},
            modal_pattern=modal_pattern,
            other_rows=(pattern_ids != modal_pattern).nonzero()[0],
        )

    def infer_factors(
        self, loadings: np.ndarray, noise_variances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the factors' posterior mean for each row, and covariance for each pattern."""
        rank = loadings.shape[1]
        outer_products = (loadings[:, :, None] * loadings[:, None]).reshape(len(loadings), -1)
        data_precisions = self.observed_masks / noise_variances @ outer_products
        covariances = np.linalg.inv(data_precisions.reshape(-1, rank, rank) + np.eye(rank))
        projections = self.z @ (loadings / noise_variances[:, None])
        means = projections @ covariances[self.modal_pattern]
        rows = self.other_rows
        if len(rows):
            row_covariances = covariances[self.pattern_ids[rows]]
            means[rows] = np.einsum("ijk,ik->ij", row_covariances, projections[rows])
        return means, covariances


def _select_knots(values: np.ndarray) -> np.ndarray:
    """Return order statistics of each row of `values`, from its minimum to its maximum."""
    value_counts = (~np.isnan(values)).sum(axis=1)
    indices = (_KNOT_PROBABILITIES * value_counts[:, None]).astype(int)
    indices[:, 0] = 0
    indices[:, -1] = value_counts - 1
    return np.take_along_axis(np.sort(values), indices, 1)


def _compute_normal_scores(values: np.ndarray, knots: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Interpolate each column of `values` (rows, columns) between its knots."""
    columns = zip(values.T, knots, scores, strict=True)
    return np.array([np.interp(x, knot_x, knot_z) for x, knot_x, knot_z in columns]).T


def _fit_factor_model(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the loadings and the noise variances of the standardized scores z (rows, columns).

    Expectation maximization starts from the leading eigenvectors of the correlation matrix.
    """
    data = _IncompleteScores.from_scores(z)
    pattern_sizes = np.bincount(data.pattern_ids).astype(float)
    observed_counts = data.observed_masks.T * pattern_sizes  # (columns, patterns)
    column_counts = observed_counts.sum(axis=1) + _PRIOR_ROWS
    pair_counts = observed_counts @ data.observed_masks + _PRIOR_ROWS
    rank = int(np.clip(min(z.shape[1] * 2 / 3, len(z) / 10), 1, _MAX_FACTORS))

    eigenvalues, eigenvectors = np.linalg.eigh(data.z.T @ data.z / pair_counts)
    residual_variance = max(eigenvalues[:-rank].mean(), 0)
    loadings = eigenvectors[:, -rank:] * np.sqrt((eigenvalues[-rank:] - residual_variance).clip(0))
    noise_variances = (1 - (loadings**2).sum(axis=1)).clip(_MIN_INITIAL_NOISE_VARIANCE)
    if not data.missing_rows:
        return loadings, noise_variances

    for _ in range(_EM_ITERATIONS):
        means, covariances = data.infer_factors(loadings, noise_variances)
        # For each column, the factors' second moments summed over the rows that have the column.
        second_moments = observed_counts @ covariances.reshape(len(covariances), -1)
        second_moments = second_moments.reshape(-1, rank, rank)
        second_moments += means.T @ means + _PRIOR_ROWS * np.eye(rank)
        for k, rows in data.missing_rows.items():
            excluded_means = means.take(rows, axis=0)
            second_moments[k] -= excluded_means.T @ excluded_means
        cross_moments = data.z.T @ means
        loadings = np.linalg.solve(second_moments, cross_moments[:, :, None])[:, :, 0]
        noise_variances = 1 - (loadings * cross_moments).sum(axis=1) / column_counts
    return loadings, noise_variances

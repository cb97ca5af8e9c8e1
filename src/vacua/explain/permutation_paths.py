"""A model's scores along paths that replace one input column of a row at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from vacua.backends import Points, path_sums
from vacua.backends.points import apply_lookup, to_tiles
from vacua.backends.threads import compute_chunk_slices
from vacua.ensemble.member import Member
from vacua.kernels import Component
from vacua.kernels.components import apply_warp
from vacua.kernels.trends import Trend
from vacua.solvers import Posterior

_MAX_ROUNDING_ERROR = 1e-3  # in a profile's argument r, or in a standardized prediction
_CHUNK_CELL_COUNT = 2**22


@dataclass(frozen=True)
class PermutationPaths:
    """Paths from any row to a background row and back.

    Attributes:
        background_rows: The standardized row that each path leads to, of shape (paths, features).
        permutations: The order in which each path replaces the columns, of shape (paths, d).
        weights: The weight of each path in a mean.
    """

    background_rows: np.ndarray
    permutations: np.ndarray
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.permutations)

    def __getitem__(self, paths: slice) -> PermutationPaths:
        return PermutationPaths(
            self.background_rows[paths], self.permutations[paths], self.weights[paths]
        )


class ScoreTerm(NamedTuple):
    """One term of a model's scores, at the `target_indices`.

    It is `weight` times `convert_means` of the sum of the means of the `posteriors`.
    """

    posteriors: Sequence[Posterior]
    weight: float
    target_indices: np.ndarray
    convert_means: Callable[[np.ndarray], np.ndarray]

    @classmethod
    def from_member(cls, member: Member) -> Self:
        """Return the term that is the `member` of an ensemble."""
        return cls([member.posterior], member.weight, member.target_indices, member.convert_means)

    def predict_means(self, X: np.ndarray) -> np.ndarray:
        """Return the sum of the posterior means at the standardized rows `X`."""
        return np.sum([posterior.predict_mean(X) for posterior in self.posteriors], axis=0)


class PathEvaluator:
    """Evaluates a sum of posterior means along paths, incrementally where their kernels allow.

    Args:
        terms: The terms of the sum, which together cover all targets.
        source_columns: The input column of each standardized feature.
        feature_mask: The features that paths must replace.

    Attributes:
        columns: The d input columns that those features come from. Permutations index this array.
    """

    def __init__(
        self,
        terms: Sequence[ScoreTerm],
        source_columns: np.ndarray,
        feature_mask: np.ndarray,
    ) -> None:
        self._terms = terms
        self._target_count = 1 + max(int(term.target_indices.max()) for term in terms)
        self.columns = np.unique(source_columns[feature_mask])
        # For each feature, the index of its input column in `columns`, or −1.
        self._column_indices = np.where(
            np.isin(source_columns, self.columns), self.columns.searchsorted(source_columns), -1
        )
        self._component_sums = [list(map(self._prepare_sums, term.posteriors)) for term in terms]

    def _prepare_sums(self, posterior: Posterior) -> list[_ComponentSum] | None:
        """Return a sum for each non-constant component, or None if no incremental form exists.

        Local experts have none, as their centers differ from row to row. Nor has a product
        component with a projection U.
        """
        components = posterior.kernel.components
        has_projected_product = any(item.term.power == 1 and len(item.U) for item in components)
        if posterior.expansion.local or has_projected_product:
            return None
        centers = posterior.center_inputs
        alpha = posterior.expansion.alpha
        return [
            _ComponentSum(component, centers, alpha, self._column_indices, len(self.columns))
            for component in components
            if component.reach.any()
        ]

    def predict_scores(self, X: np.ndarray) -> np.ndarray:
        """Return the scores (rows, targets) at the standardized rows `X`."""
        scores = np.zeros((len(X), self._target_count))
        for term in self._terms:
            scores[:, term.target_indices] += term.weight * term.convert_means(
                term.predict_means(X)
            )
        return scores

    def compute_scores(self, X: np.ndarray, paths: PermutationPaths) -> np.ndarray:
        """Return the scores at the standardized rows `X`, and after each step of `paths`.

        The first d steps substitute the background row's columns, and the next d restore the
        original ones in the same order.

        Returns:
            Shape (rows, paths, 2d + 1, targets).
        """
        step_count = 2 * len(self.columns)
        scores = np.zeros((len(X), len(paths), step_count + 1, self._target_count))
        for term, term_sums in zip(self._terms, self._component_sums, strict=True):
            increments = np.zeros((*scores.shape[:3], len(term.target_indices)))
            increments[:, :, 0] = term.predict_means(X)[:, None]
            for posterior, sums in zip(term.posteriors, term_sums, strict=True):
                changes = self._compute_changes(posterior, sums, X, paths)
                increments[:, :, 1:] += changes.reshape(len(X), len(paths), step_count, -1)
            term_scores = term.weight * term.convert_means(increments.cumsum(axis=2))
            for position, target_index in enumerate(term.target_indices):
                scores[..., target_index] += term_scores[..., position]
        return scores

    def _compute_changes(
        self,
        posterior: Posterior,
        sums: list[_ComponentSum] | None,
        X: np.ndarray,
        paths: PermutationPaths,
    ) -> np.ndarray:
        """Return each step's change in one mean: (rows, paths, 2 directions, d, its targets)."""
        target_count = posterior.expansion.alpha.shape[1]
        changes = np.zeros((len(X), len(paths), 2, len(self.columns), target_count))
        is_done = np.full(len(X), sums is not None)
        saturated_rows = posterior.saturate_inputs(X)
        saturated_background = posterior.saturate_inputs(paths.background_rows)
        saturated_paths = replace(paths, background_rows=saturated_background)
        for component_sum in sums or ():
            is_done &= component_sum.add_changes(saturated_rows, saturated_paths, changes)
        if posterior.kernel.trend:
            self._add_trend_changes(posterior.kernel.trend, X, paths, changes)
        for i in np.flatnonzero(~is_done):
            changes[i] = self._predict_changes(posterior, X[i], paths).reshape(changes.shape[1:])
        return changes

    def _add_trend_changes(
        self, trend: Trend, X: np.ndarray, paths: PermutationPaths, changes: np.ndarray
    ) -> None:
        """Add to `changes` those of the `trend`, which is additive over its features."""
        for feature in trend.used_columns:
            is_feature = np.arange(X.shape[1]) == feature
            background_values = trend(np.where(is_feature, paths.background_rows, 0))
            row_values = trend(np.where(is_feature, X, 0))
            differences = background_values - row_values[:, None]
            path_indices, steps = np.nonzero(paths.permutations == self._column_indices[feature])
            changes[:, path_indices, 0, steps] += differences
            changes[:, path_indices, 1, steps] -= differences

    def _predict_changes(
        self, posterior: Posterior, row: np.ndarray, paths: PermutationPaths
    ) -> np.ndarray:
        """Return one row's changes, (paths, 2d, targets), from a full prediction at every step."""
        d = len(self.columns)
        steps = np.arange(2 * d + 1)[:, None]
        chunk_size = _CHUNK_CELL_COUNT // (len(steps) * len(row)) + 1
        scores = []
        for path_slice in compute_chunk_slices(len(paths), chunk_size):
            chunk = paths[path_slice]
            step_of_feature = np.argsort(chunk.permutations, axis=1)[:, None, self._column_indices]
            is_replaced = (step_of_feature < steps) & (steps <= step_of_feature + d)
            rows = np.where(is_replaced, chunk.background_rows[:, None], row)
            chunk_scores = posterior.predict_mean(np.concatenate(rows))
            scores.append(chunk_scores.reshape(len(chunk), len(steps), -1))
        return np.diff(np.concatenate(scores), axis=1)


class _ComponentSum:
    """One component's weighted sum over its centers, packed for the compiled loops in `path_sums`.

    Args:
        component: The component.
        centers: Standardized rows, of shape (centers, features).
        alpha: The coefficients, of shape (centers, targets).
        column_indices: For each feature, the index of its column in the permutations.
        column_count: The length d of a permutation.
    """

    def __init__(
        self,
        component: Component,
        centers: np.ndarray,
        alpha: np.ndarray,
        column_indices: np.ndarray,
        column_count: int,
    ) -> None:
        self._component = component
        self._centers = centers
        self._alpha = alpha
        # The features that the component reads, sorted so that each column's are adjacent.
        features = np.flatnonzero(component.reach)
        self._features = features[np.argsort(column_indices[features], kind="stable")]
        self._is_categorical = np.isin(self._features, component.coded)
        self._scales = component.scales[self._features]
        self._U_transposed = np.ascontiguousarray(component.U[:, self._features].T)
        offsets = column_indices[self._features].searchsorted(np.arange(column_count + 1))
        self._packed_metric = offsets, self._is_categorical, self._scales, self._U_transposed
        self._center_magnitude = self._estimate_magnitudes(self._warp_rows(centers)).max()
        self._packed_centers: dict[type, tuple] = {}

    def _warp_rows(self, X: np.ndarray) -> np.ndarray:
        """Return the component's features of `X` before its linear map."""
        embedded = apply_lookup([self._component], X)
        return apply_warp(self._component.warp, embedded).take(self._features, axis=1)

    def _estimate_magnitudes(self, warped_rows: np.ndarray) -> np.ndarray:
        """Return, for each row, about the largest change in r that one step makes."""
        extents = np.where(self._is_categorical, 1, np.abs(warped_rows))
        distances = extents * self._component.reach[self._features]
        return distances.max(axis=1).clip(max=1e100) ** self._component.term.power

    def _get_packed_centers(self, dtype: type) -> tuple:
        """Return the `centers` argument of `accumulate_path_changes`, cached for each `dtype`."""
        if dtype not in self._packed_centers:
            points = Points.from_components([self._component], self._centers, dtype)
            warped = self._warp_rows(self._centers)
            table = warped * self._scales
            if self._component.term.power == 2:  # Σc for each center c
                table = table * self._scales + warped @ self._U_transposed @ self._U_transposed.T
            table = np.where(self._is_categorical, warped, table)
            self._packed_centers[dtype] = (
                points.tiles,
                len(points),
                points.get_packed_kernel(),
                to_tiles(self._alpha, dtype),
                to_tiles(table, dtype),
            )
        return self._packed_centers[dtype]

    def add_changes(
        self, X: np.ndarray, paths: PermutationPaths, changes: np.ndarray
    ) -> np.ndarray:
        """Add each step's change in this sum to `changes`, in float32 where that is accurate.

        Args:
            X: Standardized rows, of shape (rows, features).
            paths: The paths to follow from each row.
            changes: The output, of shape (rows, paths, 2, d, targets).

        Returns:
            A mask of the rows that were handled. The others would lose too much to rounding even
            in float64.
        """
        component = self._component
        rows = self._warp_rows(X)
        background = self._warp_rows(paths.background_rows)
        permutations = np.ascontiguousarray(paths.permutations)
        shared_magnitude = max(self._center_magnitude, self._estimate_magnitudes(background).max())
        distance_magnitudes = np.maximum(self._estimate_magnitudes(rows), shared_magnitude)
        sum_magnitude = component.term.weight * np.linalg.norm(self._alpha)
        magnitudes_by_dtype = {
            np.float32: np.maximum(distance_magnitudes, sum_magnitude),
            np.float64: distance_magnitudes,
        }

        metric = self._packed_metric
        workspace = np.zeros(len(component.U)), np.zeros((len(paths), 2, len(self._features)))
        is_done = np.zeros(len(X), bool)
        for dtype, magnitudes in magnitudes_by_dtype.items():
            is_accurate = magnitudes < _MAX_ROUNDING_ERROR / np.finfo(dtype).eps
            row_indices = np.flatnonzero(~is_done & is_accurate)
            if not len(row_indices):
                continue
            points = Points.from_components([component], X[row_indices], dtype)
            centers = self._get_packed_centers(dtype)
            path_sums.accumulate_path_changes(
                row_indices,
                points.rows,
                centers,
                metric,
                rows,
                background,
                permutations,
                workspace,
                changes,
            )
            is_done[row_indices] = True
        return is_done

"""Shapley values against the training rows, by antithetic permutation sampling.

Each step of a permutation path gives one column's marginal contribution to one coalition. The
return path visits the complementary coalitions, so the estimate is exact for interactions of two
columns, whatever the order. Most paths are evaluated on a small surrogate of the ensemble, which
acts as a control variate, and a few on the ensemble itself correct for the difference.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from vacua import backends
from vacua.backends.threads import compute_chunk_slices, get_thread_count
from vacua.explain.background import BackgroundSample
from vacua.explain.context import ExplainerContext
from vacua.explain.permutation_paths import PathEvaluator, PermutationPaths, ScoreTerm
from vacua.explain.surrogate import fit_surrogate
from vacua.extrapolation.extrapolator import ClippedRows

_CHUNK_CELL_COUNT = 2**20
_CHUNK_PATH_COUNT = 256
_GROUP_COUNT = 8  # of consecutive paths; the spread of the groups' means estimates the error
_BLOCK_PATH_COUNT = 16
_CORRECTION_BLOCK_PATH_COUNT = 2
_GROWTH_RATE = 0.5  # the fraction by which a row's number of paths grows in one round
_SURROGATE_VARIANCE_FRACTION = 0.5

# Maps standardized rows and paths to contributions of shape (rows, paths, columns, outputs).
type ContributionFunction = Callable[[np.ndarray, PermutationPaths], np.ndarray]


class _Stage(NamedTuple):
    """One of the means over paths that add up to the Shapley values.

    Attributes:
        compute_contributions: The function to average.
        paths: All paths, in the order of use.
        block_size: The number of paths in each group in the first round.
        variance_fraction: The fraction of the squared tolerance for this stage and the earlier one.
    """

    compute_contributions: ContributionFunction
    paths: PermutationPaths
    block_size: int
    variance_fraction: float

    def sum_blocks(self, X: np.ndarray, paths: PermutationPaths) -> np.ndarray:
        """Return weighted sums over the blocks of `paths`, as (rows, blocks, columns, outputs)."""
        sums = []
        for chunk in compute_chunk_slices(len(paths), _CHUNK_PATH_COUNT):
            contributions = self.compute_contributions(X, paths[chunk])
            contributions *= paths.weights[chunk, None, None]
            block_shape = len(X), -1, self.block_size, *contributions.shape[2:]
            sums.append(contributions.reshape(block_shape).sum(axis=2))
        return np.concatenate(sums, axis=1)


class ShapleyExplainer:
    """Computes Shapley values for the outputs of a `context`.

    Every row uses the same paths, so its values do not depend on the other rows in the call.
    For only a few rows, it is faster not to `use_surrogate`.
    """

    @backends.with_single_blas_thread
    def __init__(self, context: ExplainerContext, use_surrogate: bool = True) -> None:
        ensemble = context.ensemble
        self.context = context
        self.background = BackgroundSample(context)
        source_columns = ensemble.dataset.sample.source_columns
        terms = [ScoreTerm.from_member(member) for member in ensemble.members]
        self._evaluator = PathEvaluator(terms, source_columns, ensemble.used_columns)
        column_count = len(self._evaluator.columns)
        paths = self.background.draw_paths(self.background.predictions, column_count)
        compute_exact = partial(self._compute_contributions, self._evaluator)
        self._stages = [_Stage(compute_exact, paths, _BLOCK_PATH_COUNT, 1.0)]

        if not (use_surrogate and column_count):
            return
        surrogate_terms = fit_surrogate(ensemble, paths.background_rows)
        if surrogate_terms is None:
            return
        surrogate = PathEvaluator(surrogate_terms, source_columns, ensemble.used_columns)
        compute_surrogate = partial(self._compute_contributions, surrogate)

        def compute_correction(X: np.ndarray, paths: PermutationPaths) -> np.ndarray:
            return compute_exact(X, paths) - compute_surrogate(X, paths)

        surrogate_predictions = context.convert_scores(surrogate.predict_scores(self.background.X))
        residuals = self.background.predictions - surrogate_predictions
        correction_paths = self.background.draw_paths(residuals, column_count)
        self._stages = [
            _Stage(compute_surrogate, paths, _BLOCK_PATH_COUNT, _SURROGATE_VARIANCE_FRACTION),
            _Stage(compute_correction, correction_paths, _CORRECTION_BLOCK_PATH_COUNT, 1.0),
        ]

    @backends.with_single_blas_thread
    def compute_values(self, raw_rows: np.ndarray, tolerance: float) -> np.ndarray:
        """Return the Shapley values of some rows.

        Args:
            raw_rows: The rows, as `Encoder.parse_table` returns them.
            tolerance: The relative standard error at which sampling stops.

        Returns:
            Shape (rows, input columns, outputs). A row's values sum to its prediction minus
            `background.base_values`.
        """
        context = self.context
        used_columns = self._evaluator.columns
        column_count = len(context.ensemble.encoder.columns)
        values = np.zeros((len(raw_rows), column_count, len(context.outputs)))
        if not (len(raw_rows) and len(used_columns)):
            return values

        estimates = self._estimate_marginalized(raw_rows, tolerance)
        # The background's mean differs slightly from the base value. The columns absorb the
        # discrepancy in proportion to their magnitudes.
        expected_sums = context.predict_outputs(raw_rows) - self.background.base_values
        discrepancies = expected_sums - estimates.sum(axis=1)
        magnitudes = np.abs(estimates) + 1e-12 * self.background.output_scales
        fractions = magnitudes / magnitudes.sum(axis=1, keepdims=True)
        values[:, used_columns] = estimates + discrepancies[:, None] * fractions
        return values

    def _estimate_marginalized(self, raw_rows: np.ndarray, tolerance: float) -> np.ndarray:
        """Estimate (rows, used columns, outputs), averaged over draws of any missing cells."""
        ensemble = self.context.ensemble
        shape = len(raw_rows), len(self._evaluator.columns), len(self.context.outputs)
        estimate_rows = partial(self._estimate_in_parallel, tolerance=tolerance)
        estimates = np.zeros((shape[0], shape[1] * shape[2]))

        marginalized_cells = ensemble.marginalizer.find_marginalized_cells(raw_rows)
        is_complete = ~marginalized_cells.any(axis=1)
        if is_complete.any():
            estimates[is_complete] = estimate_rows(raw_rows[is_complete])
        for row_indices, draws in ensemble.marginalizer.evaluate_draws(
            raw_rows, marginalized_cells, ensemble.encoder.imputer, estimate_rows
        ):
            estimates[row_indices] = draws.mean(axis=0)
        return estimates.reshape(shape)

    def _estimate_in_parallel(self, raw_rows: np.ndarray, tolerance: float) -> np.ndarray:
        """Estimate (rows, used columns × outputs), with a chunk of rows for each thread."""
        ensemble = self.context.ensemble
        clipped = ensemble.clip_rows(ensemble.compute_inputs(raw_rows))
        X = clipped.X
        cells_per_path = 2 * len(self._evaluator.columns) * len(ensemble.dataset.target_indices)
        max_chunk_size = _CHUNK_CELL_COUNT // (_CHUNK_PATH_COUNT * cells_per_path) + 1
        rows_per_thread = -(-len(X) // get_thread_count())
        slices = compute_chunk_slices(len(X), min(max_chunk_size, rows_per_thread))
        chunks = [X[rows] for rows in slices]
        estimates = backends.parallel_map(
            partial(self._estimate_chunk, tolerance=tolerance), chunks
        )
        values = np.concatenate(estimates)
        if clipped.excursions:
            self._add_continuations(values, clipped)
        return values.reshape(len(raw_rows), -1)

    def _add_continuations(self, values: np.ndarray, clipped: ClippedRows) -> None:
        """Add to each out-of-range column's `values` the change that its continuation makes."""
        dataset = self.context.ensemble.dataset
        scaler = dataset.target_scaler
        scores = self._evaluator.predict_scores(clipped.X)
        means = scaler.inverse_transform(scores)
        outputs = self.context.convert_scores(scores)
        for count, excursion in enumerate(clipped.excursions, 1):
            continued = ClippedRows(clipped.X, clipped.excursions[:count]).continue_means(means)
            new_outputs = self.context.convert_scores(scaler.transform(continued))
            source_column = dataset.sample.source_columns[excursion.column]
            values[:, self._evaluator.columns.searchsorted(source_column)] += new_outputs - outputs
            outputs = new_outputs

    def _estimate_chunk(self, X: np.ndarray, tolerance: float) -> np.ndarray:
        """Estimate (rows, used columns, outputs) at the standardized rows `X`."""
        values = np.zeros((len(X), len(self._evaluator.columns), len(self.context.outputs)))
        variances = np.zeros(values.shape)
        for stage in self._stages:
            self._add_stage(stage, X, tolerance * stage.variance_fraction**0.5, values, variances)
        return values

    def _add_stage(
        self,
        stage: _Stage,
        X: np.ndarray,
        tolerance: float,
        values: np.ndarray,
        variances: np.ndarray,
    ) -> None:
        """Add the stage's mean contributions to `values`, and their variances to `variances`.

        Each row gets more paths until the relative error of its sums is within `tolerance`.
        """
        active_rows = np.arange(len(X))
        block_sums = np.zeros((len(X), 0, *values.shape[1:]))
        path_count = 0
        while len(active_rows):
            round_size = _GROUP_COUNT * stage.block_size
            added_count = round_size * max(1, int(_GROWTH_RATE * path_count / round_size))
            new_paths = stage.paths[path_count : path_count + added_count]
            path_count += len(new_paths)
            new_sums = stage.sum_blocks(X[active_rows], new_paths)
            block_sums = np.concatenate([block_sums, new_sums], axis=1)

            group_shape = len(active_rows), _GROUP_COUNT, -1, *values.shape[1:]
            group_sums = block_sums.reshape(group_shape).sum(axis=2)
            group_weights = stage.paths.weights[:path_count].reshape(_GROUP_COUNT, -1).sum(axis=1)
            means = group_sums.sum(axis=1) / group_weights.sum()
            deviations = group_sums - means[:, None] * group_weights[:, None, None]
            new_variances = _GROUP_COUNT * deviations.var(axis=1, ddof=1) / group_weights.sum() ** 2
            errors = self._compute_relative_errors(
                values[active_rows] + means, variances[active_rows] + new_variances
            )
            is_done = ~(errors > tolerance) | (path_count == len(stage.paths))
            values[active_rows[is_done]] += means[is_done]
            variances[active_rows[is_done]] += new_variances[is_done]
            active_rows = active_rows[~is_done]
            block_sums = block_sums[~is_done]

    def _compute_contributions(
        self, evaluator: PathEvaluator, X: np.ndarray, paths: PermutationPaths
    ) -> np.ndarray:
        """Return each column's marginal contribution, averaged over a path's two directions."""
        predictions = self.context.convert_scores(evaluator.compute_scores(X, paths))
        outward_changes, return_changes = np.split(np.diff(predictions, axis=2), 2, axis=2)
        path_indices = np.arange(len(paths))[:, None]
        step_of_column = paths.permutations.argsort(axis=1)
        return (return_changes - outward_changes)[:, path_indices, step_of_column] / 2

    def _compute_relative_errors(self, values: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Return each row's error relative to the size of its values, inflated if that is small."""
        scales = self.background.output_scales
        squared_sizes = ((values / scales) ** 2).sum(axis=1).mean(axis=1)
        squared_errors = (variances / scales**2).sum(axis=1).mean(axis=1)
        inflated_sizes = 0.75 * squared_sizes + 0.25 * np.minimum(1, 16 * squared_sizes)
        return np.sqrt(squared_errors / (inflated_sizes + 1e-300))

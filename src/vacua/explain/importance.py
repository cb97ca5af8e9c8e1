"""Feature importances, feature selection and relevant directions, from perturbed probe rows."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from vacua.ensemble.association import find_associated_columns
from vacua.ensemble.ensemble import Ensemble
from vacua.ensemble.out_of_fold import compute_count_precisions
from vacua.explain.importance_validation import compute_validated_fractions
from vacua.explain.parts import unstandardize_directions
from vacua.learning import config
from vacua.learning.single_metric import count_metric_parameters
from vacua.preprocessing.shrinkage import estimate_variance_components

_MIN_PROBE_COUNT = 64
_MAX_PROBE_COUNT = 256
_PROBE_CELL_BUDGET = 2**18
_CHUNK_CELL_COUNT = 2**22
_MAX_ROW_COUNT = 20_000  # that the selection criterion counts
_RESAMPLING_COST_BUDGET = 1e11  # in feature differences: a few seconds
_VALIDATION_COST_BUDGET = _RESAMPLING_COST_BUDGET / 50
_CHANCE_GAIN_DEVIATIONS = 3
_SEARCH_GRID_SIZE = 8
_SEARCH_ROUND_COUNT = 5


class ImportanceEstimator:
    """Measures how the scores F of an `ensemble` respond to changes of its inputs.

    Attributes:
        probe_rows: Standardized training rows, drawn in proportion to their weights.
    """

    def __init__(self, ensemble: Ensemble) -> None:
        dataset = ensemble.dataset
        sample = dataset.sample
        self._ensemble = ensemble
        self._sample = sample
        self._measurement_count = min(dataset.weights.sum() / dataset.unit_weight, _MAX_ROW_COUNT)

        affordable_count = _PROBE_CELL_BUDGET / (sample.X.shape[1] + 1)
        probe_count = int(np.clip(affordable_count, _MIN_PROBE_COUNT, _MAX_PROBE_COUNT))
        probabilities = sample.weights / sample.weights.sum()
        row_indices = np.random.default_rng(0).choice(len(sample), 3 * probe_count, p=probabilities)
        self.probe_rows = sample.X[row_indices]

        base_rows, donor_rows, shift_targets = np.split(self.probe_rows, 3)
        # A fine-scale component has a narrow peak at each training row, which any perturbation
        # would leave. So the base rows are shifted first, unless new rows tend to repeat them.
        if not dataset.has_replicates:
            shifted_rows = base_rows + (shift_targets - base_rows) / 8
            base_rows = np.where(sample.numeric_mask, shifted_rows, base_rows)
        self._base_rows = base_rows
        self._donor_rows = donor_rows
        self._base_scores = ensemble.predict_scores(base_rows)
        self._precisions = compute_count_precisions(
            dataset, self._base_scores, ensemble.is_logarithmic
        )

    def compute_importances(self) -> np.ndarray:
        """Return the importance of each input column, of shape (input columns,).

        It is exactly 0 for a column that is not selected. The importances sum to 1, unless no
        column is selected.
        """
        effects = self._compute_column_effects()
        groups = self._sample.groups
        unit_count = self._measurement_count if groups is None else groups.max() + 1
        threshold = config.compute_selection_threshold(unit_count)
        if not effects.any():
            return effects
        if self._ensemble.significance < threshold:
            associated_columns = find_associated_columns(self._ensemble.dataset)
            effects[~np.isin(np.arange(len(effects)), associated_columns)] = 0
            return effects / (effects.sum() or 1)

        parameter_counts = self._count_column_parameters()
        validated_effects = effects * self._validate_effects(effects)
        validated_effects[self._convert_to_nats(effects / 2) < self._compute_chance_gains()] = 0
        ranking = np.lexsort([-effects, -validated_effects / parameter_counts])
        ranking = ranking[: np.count_nonzero(effects)]

        def compute_truncation_error(size: int) -> float:
            dropped = ranking[size:]
            validated = validated_effects[dropped].sum() / (effects[dropped].sum() + 1e-300)
            is_retained = np.isin(self._sample.source_columns, ranking[:size])
            return validated * self._compute_change(np.where(is_retained, self._base_rows, 0))

        def count_parameters(size: int) -> float:
            return parameter_counts[ranking[:size]].sum()

        selected_count = self._select_size(len(ranking), compute_truncation_error, count_parameters)
        effects[ranking[selected_count:]] = 0
        return effects / effects.sum()

    def compute_directions(self, support: np.ndarray) -> np.ndarray:
        """Return the leading eigenvectors of E[∇F ∇Fᵀ], restricted to some input columns.

        Args:
            support: A mask of the input columns to use.

        Returns:
            Unit rows in the encoded columns' original units, of shape (rank, encoded columns).
        """
        dataset = self._ensemble.dataset
        feature_mask = support[self._sample.source_columns] & self._sample.numeric_mask
        if not feature_mask.any():
            return unstandardize_directions(dataset, np.zeros((0, len(feature_mask))))
        svd = np.linalg.svd(self._gradients[:, feature_mask], full_matrices=False)
        directions = np.zeros((len(svd.Vh), len(feature_mask)))
        directions[:, feature_mask] = svd.Vh

        def compute_truncation_error(rank: int) -> float:
            projected_rows = self._base_rows @ directions[:rank].T @ directions[:rank]
            if rank > 0:
                projected_rows += np.where(feature_mask, 0, self._base_rows)
            return self._compute_change(projected_rows)

        def count_parameters(rank: int) -> float:
            return count_metric_parameters(int(feature_mask.sum()), rank) / 2 + rank

        singular_values = svd.S
        numerical_rank = max(int((singular_values > 1e-9 * singular_values[0]).sum()), 1)
        rank = self._select_size(numerical_rank, compute_truncation_error, count_parameters)
        return unstandardize_directions(dataset, directions[:rank])

    @cached_property
    def _gradients(self) -> np.ndarray:
        """At each probe row, the gradient of the targets' sum with random signs."""
        shape = len(self.probe_rows), self._base_scores.shape[1]
        signs = np.random.default_rng(0).choice([-1.0, 1.0], shape)
        return self._ensemble.predict_gradient(self.probe_rows, signs)

    def _compute_changes(self, variants: np.ndarray) -> np.ndarray:
        """Return the mean squared change in F for each of several `variants` of the base rows."""
        scores = self._ensemble.predict_scores(np.concatenate(variants))
        scores = scores.reshape(len(variants), *self._base_scores.shape)
        return (self._precisions * (scores - self._base_scores) ** 2).mean(axis=(1, 2))

    def _compute_change(self, variant: np.ndarray) -> float:
        return self._compute_changes(variant[None])[0]

    def _compute_column_effects(self) -> np.ndarray:
        """Return the mean squared change in F when each input column alone is resampled.

        If that costs too much, return a first-order approximation, up to a constant factor.
        """
        ensemble = self._ensemble
        source_columns = self._sample.source_columns
        column_count = len(ensemble.encoder.columns)
        used_columns = np.unique(source_columns[ensemble.used_columns])
        row_cost = sum(member.posterior.prediction_cost for member in ensemble.members)
        if len(used_columns) * len(self._base_rows) * row_cost > _RESAMPLING_COST_BUDGET:
            feature_effects = (self._gradients**2).mean(axis=0) * self.probe_rows.var(axis=0)
            return np.bincount(source_columns, feature_effects, column_count)

        effects = np.zeros(column_count)
        chunk_count = len(used_columns) * self._base_rows.size // _CHUNK_CELL_COUNT + 1
        for columns in np.array_split(used_columns, chunk_count):
            if len(columns):
                is_resampled = source_columns == columns[:, None, None]
                variants = np.where(is_resampled, self._donor_rows, self._base_rows)
                effects[columns] = self._compute_changes(variants)
        return effects

    def _convert_to_nats(self, added_error: np.ndarray | float) -> np.ndarray:
        """Return the log likelihood that is lost if the held-out error grows by `added_error`."""
        log_ratio = np.log1p(added_error / (self._ensemble.held_out_mse + 1e-300))
        value_count = self._measurement_count * self._sample.effective_target_count
        return np.asarray(value_count * log_ratio / 2)

    def _validate_effects(self, effects: np.ndarray) -> np.ndarray:
        """Return the fraction of each column's effect to count. Only borderline ones are tested."""
        ensemble = self._ensemble
        fractions = np.ones(len(effects))
        has_folds = np.ptp(ensemble.dataset.folds) > 0
        is_large = len(self._sample) > config.MAX_IMPORTANCE_VALIDATION_ROWS
        if is_large or len(ensemble.target_groups) > 1 or not has_folds:
            return fractions

        gains = self._convert_to_nats(effects / 2) / np.log(self._measurement_count)
        min_gain, max_gain = config.IMPORTANCE_VALIDATION_GAIN_RANGE
        borderline_columns = [j for j in np.argsort(-gains) if min_gain < gains[j] < max_gain]
        mean_row_cost = np.mean([member.posterior.prediction_cost for member in ensemble.members])
        affordable_count = int(_VALIDATION_COST_BUDGET / (len(self._sample) * mean_row_cost))
        columns = np.array(borderline_columns[:affordable_count], int)
        if len(columns):
            fractions[columns] = compute_validated_fractions(ensemble, columns)
        return fractions

    def _compute_chance_gains(self) -> np.ndarray:
        """Return the nats that each input column can gain by fitting noise with its categories.

        For k categories, the standard deviation of that gain is about √(k / 2).
        """
        sample = self._sample[:_MAX_ROW_COUNT]
        gains = np.zeros(len(self._ensemble.encoder.columns))
        for j in sample.categorical_columns:
            extra_count = max(len(np.unique(sample.X[:, j])) - 2, 0)
            gains[sample.source_columns[j]] = _CHANCE_GAIN_DEVIATIONS * np.sqrt(extra_count / 2)
        return gains

    def _count_column_parameters(self) -> np.ndarray:
        """Return each input column's design effect, which is its cost in parameters.

        That is 1 without groups. It rises to the group size for a column that is constant within
        groups, since such a column was measured only once for each group.
        """
        sample = self._sample[:_MAX_ROW_COUNT]
        counts = np.ones(len(self._ensemble.encoder.columns))
        if sample.groups is None:
            return counts
        group_sizes = np.bincount(sample.groups)
        mean_group_size = group_sizes @ group_sizes / len(sample)
        for column, values in zip(sample.source_columns, sample.numeric_X.T, strict=True):
            between, within = estimate_variance_components(sample.groups, values, sample.weights)
            design_effect = 1 + (mean_group_size - 1) * between / (between + within)
            counts[column] = max(counts[column], design_effect)
        return counts

    def _select_size(
        self,
        max_size: int,
        compute_truncation_error: Callable[[int], float],
        count_parameters: Callable[[int], float],
    ) -> int:
        """Return how many columns or directions to retain, from 1 to `max_size`.

        The criterion is the truncation error in nats, plus log n for each parameter. That penalty
        is lowered where it would cancel much of the full model's gain. The search bisects around
        the best size on a geometric grid.
        """
        total_gain = float(self._convert_to_nats(compute_truncation_error(0)))
        max_total_penalty = config.MAX_SELECTION_PENALTY_FRACTION * total_gain
        penalty = min(
            np.log(self._measurement_count), max_total_penalty / count_parameters(max_size)
        )
        criteria: dict[int, float] = {}
        candidates = set(np.geomspace(1, max_size, _SEARCH_GRID_SIZE).round().astype(int).tolist())
        best_size = 1
        for _ in range(_SEARCH_ROUND_COUNT):
            for size in candidates - set(criteria):
                loss = float(self._convert_to_nats(compute_truncation_error(size)))
                criteria[size] = loss + penalty * count_parameters(size)
            best_size = min(criteria, key=criteria.__getitem__)
            sizes = sorted(criteria)
            position = sizes.index(best_size)
            adjacent_sizes = sizes[max(position - 1, 0) : position + 2]
            candidates = {(best_size + size) // 2 for size in adjacent_sizes}
        return best_size

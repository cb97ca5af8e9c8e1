"""Accumulated local effects (ALE; Apley and Zhu), with a confidence band."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from vacua import backends
from vacua.explain import cells
from vacua.explain.ale_perturbations import AlePerturbations
from vacua.explain.context import ExplainerContext
from vacua.preprocessing.columns import Column
from vacua.solvers.sampling_error import SamplingError

# One curve perturbs as many rows as its budget of feature differences allows, within these limits.
_MIN_PERTURBED_ROWS = 600
_MAX_PERTURBED_ROWS = 1200
_CURVE_COST_BUDGET = 2e9
_MIN_BUDGET_FRACTION = 0.25  # the curves of groups divide that number, down to this fraction each
_MAX_GROUP_COUNT = 6
_MAX_DISCRETE_VALUES = 4  # a numeric column with more values is grouped by terciles
_SCORE_STEP = 0.01  # for the central difference of an output with respect to its score


@dataclass(frozen=True)
class AleCurve:
    """The accumulated local effect of one column.

    Attributes:
        values: The knots or category codes, of shape (values,).
        weight_fractions: The fraction of the rows' weight at each value, of shape (values,).
        effects: Shape (values, outputs).
        standard_errors: Shape (values, outputs). They are 0 if no band was computed.
    """

    values: np.ndarray
    weight_fractions: np.ndarray
    effects: np.ndarray
    standard_errors: np.ndarray

    def __getitem__(self, indices: np.ndarray) -> AleCurve:
        """Return the curve at the values with these `indices`."""
        return AleCurve(
            values=self.values[indices],
            weight_fractions=self.weight_fractions[indices],
            effects=self.effects[indices],
            standard_errors=self.standard_errors[indices],
        )

    def to_frame(self, column: Column, output: int, level: float = 0.9) -> pd.DataFrame:
        """Return one output's curve as a frame with `value`, `effect`, `lower` and `upper`.

        Args:
            column: The input column, which decodes the values.
            output: The index along the last axis of `effects`.
            level: The confidence level of the band from `lower` to `upper`.
        """
        values = cells.decode_column(column, self.values)
        if column.kind == "text":
            values = [cells.format_cell(value) for value in values]
        if column.is_ordered:
            levels = dict.fromkeys([cells.MISSING_LABEL, *column.categories])
            values = pd.Categorical(values, list(levels), ordered=True)
        effect = self.effects[:, output]
        margin = self.standard_errors[:, output] * special.ndtri((1 + level) / 2)
        return pd.DataFrame(
            {"value": values, "effect": effect, "lower": effect - margin, "upper": effect + margin}
        )


class AleExplainer:
    """Computes accumulated local effects on the outputs of a `context`."""

    def __init__(self, context: ExplainerContext) -> None:
        self.context = context
        self._global_curves: dict[tuple[int, bool], AleCurve] = {}

    def get_global_curve(self, column_index: int, with_band: bool) -> AleCurve:
        """Return the cached curve of the input column `column_index` over all training rows.

        It has standard errors if `with_band` is true, or was in an earlier call.
        """
        if (column_index, True) in self._global_curves:
            return self._global_curves[column_index, True]
        key = column_index, with_band
        if key not in self._global_curves:
            row_indices = self.find_observed_rows(column_index)
            self._global_curves[key] = self.compute_curve(column_index, row_indices, with_band)
        return self._global_curves[key]

    def find_observed_rows(self, column_index: int) -> np.ndarray:
        """Return the indices of the training rows with a value in the column `column_index`.

        In a categorical column, a missing value counts as a category.
        """
        return np.flatnonzero(~np.isnan(self.context.raw_rows[:, column_index]))

    def split_rows_by_column(self, column_index: int, row_indices: np.ndarray) -> list[np.ndarray]:
        """Group the training rows `row_indices` by their values in the column `column_index`.

        The groups are the most frequent categories, the distinct values of a numeric column that
        has few, or else its terciles. Rows with a missing number are in no group.
        """
        context = self.context
        row_indices = row_indices[~np.isnan(context.raw_rows[row_indices, column_index])]
        values = context.raw_rows[row_indices, column_index]
        weights = context.row_weights[row_indices]
        distinct_values, group_ids = np.unique(values, return_inverse=True)
        is_categorical = context.ensemble.encoder.columns[column_index].kind == "text"
        if not is_categorical and len(distinct_values) > _MAX_DISCRETE_VALUES:
            terciles = np.quantile(values, [1 / 3, 2 / 3], weights=weights, method="inverted_cdf")
            group_ids = np.minimum(terciles, distinct_values[-2]).searchsorted(values)
        group_weights = np.bincount(group_ids, weights)
        largest_groups = np.sort(np.argsort(-group_weights, kind="stable")[:_MAX_GROUP_COUNT])
        return [row_indices[group_ids == group] for group in largest_groups if group_weights[group]]

    @backends.with_single_blas_thread
    def compute_curve(
        self, column_index: int, row_indices: np.ndarray, with_band: bool = True
    ) -> AleCurve:
        """Return a column's effect among some training rows, centered to mean 0 over them.

        Args:
            column_index: The input column.
            row_indices: The training rows, which must all have a value in that column.
            with_band: Whether to compute the standard errors.
        """
        context = self.context
        ensemble = context.ensemble
        affordable_rows = _CURVE_COST_BUDGET / context.prediction_cost
        total_budget = np.clip(affordable_rows, _MIN_PERTURBED_ROWS, _MAX_PERTURBED_ROWS)
        row_fraction = len(row_indices) / len(self.find_observed_rows(column_index))
        row_budget = int(total_budget * max(row_fraction, _MIN_BUDGET_FRACTION))
        perturbations = AlePerturbations.from_rows(context, column_index, row_indices, row_budget)
        values = perturbations.values
        if not len(perturbations.edge_indices):
            zeros = np.zeros((1, len(context.outputs)))
            return AleCurve(values, perturbations.weight_fractions, zeros, zeros)

        raw_rows = np.concatenate([perturbations.start_rows, perturbations.end_rows])
        X = ensemble.compute_inputs(raw_rows)
        member_scores = [member.predict_scores(X) for member in ensemble.members]
        scores = ensemble.combine_member_scores(member_scores)
        start_predictions, end_predictions = np.split(context.convert_scores(scores), 2)
        local_effects = end_predictions - start_predictions
        edge_effects = perturbations.averaging_matrix @ local_effects

        variances = np.zeros((len(values), len(context.outputs)))
        if with_band:
            sampling_variances = perturbations.estimate_sampling_variances(local_effects)
            fit_variances = self._estimate_fit_variances(perturbations, X, scores, member_scores)
            variances = sampling_variances + fit_variances
        return AleCurve(
            values=values,
            weight_fractions=perturbations.weight_fractions,
            effects=perturbations.accumulation_matrix @ edge_effects,
            standard_errors=np.sqrt(variances),
        )

    def _estimate_fit_variances(
        self,
        perturbations: AlePerturbations,
        X: np.ndarray,
        scores: np.ndarray,
        member_scores: list[np.ndarray],
    ) -> np.ndarray:
        """Return each effect's squared error from noise and smoothing, plus the members' variance.

        Linearized at the ensemble's `scores`, an effect is a weighted sum of the scores at the
        perturbed rows `X`. The result has shape (values, outputs).
        """
        context = self.context
        target_count = scores.shape[1]
        end_coefficients = perturbations.accumulation_matrix @ perturbations.averaging_matrix
        coefficients = np.hstack([-end_coefficients, end_coefficients]).T
        variances = []
        for position, output in enumerate(context.outputs):
            target_index = min(output, target_count - 1)  # two classes have one score
            step = np.zeros(target_count)
            step[target_index] = _SCORE_STEP
            change = context.convert_scores(scores + step) - context.convert_scores(scores - step)
            functionals = coefficients * change[:, [position]] / (2 * _SCORE_STEP)
            variances.append(
                self._estimate_functional_variances(X, functionals, target_index, member_scores)
            )
        return np.column_stack(variances)

    def _estimate_functional_variances(
        self,
        X: np.ndarray,
        functionals: np.ndarray,
        target_index: int,
        member_scores: list[np.ndarray],
    ) -> np.ndarray:
        """Return the heaviest member's squared error plus the variance between the members."""
        members = self.context.ensemble.members
        indices = [m for m, member in enumerate(members) if target_index in member.target_indices]
        weights = np.array([members[m].weight for m in indices]) + 1e-300
        target_scores = [
            member_scores[m][:, members[m].target_indices == target_index][:, 0] for m in indices
        ]
        member_effects = np.array(target_scores) @ functionals
        deviations = member_effects - np.average(member_effects, axis=0, weights=weights)
        between_members = np.average(deviations**2, axis=0, weights=weights)

        heaviest_index = indices[weights.argmax()]
        target_position = members[heaviest_index].target_indices.tolist().index(target_index)
        sampling_error = self._get_sampling_error(heaviest_index)
        heaviest = members[heaviest_index]
        direction = np.tile(heaviest.target_indices == target_index, (len(X), 1)).astype(float)
        functionals = functionals * heaviest.apply_chain_rule(X, direction)[:, [target_position]]
        squared_errors = sampling_error.compute_mean_squared_error(X, functionals, target_position)
        return squared_errors + between_members

    def _get_sampling_error(self, member_index: int) -> SamplingError:
        cache = self.context.sampling_errors
        if member_index not in cache:
            member = self.context.ensemble.members[member_index]
            dataset = member.dataset
            total_weight = (
                member.sample.weights.sum() * dataset.total_weight / dataset.weights.sum()
            )
            cache[member_index] = member.posterior.estimate_sampling_error(total_weight)
        return cache[member_index]

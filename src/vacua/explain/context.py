"""The inputs that every explainer needs: an ensemble, its training rows and selected outputs."""

from dataclasses import dataclass

import numpy as np

from vacua.ensemble.ensemble import Ensemble
from vacua.solvers.sampling_error import SamplingError


def apply_class_weights(probabilities: np.ndarray, class_weights: np.ndarray | None) -> np.ndarray:
    """Multiply `probabilities` (rows, classes) by any `class_weights`, and renormalize each row."""
    if class_weights is None:
        return probabilities
    weighted = probabilities * class_weights
    return weighted / weighted.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class ExplainerContext:
    """An ensemble's predictions for some of its targets or classes.

    Attributes:
        ensemble: The fitted ensemble.
        importances: The feature importances, of shape (input columns,).
        outputs: The indices of the targets or classes to explain.
        class_weights: Factors on the predicted probabilities, or None.
        sampling_errors: The members' error estimators built so far, by member index. They do not
            depend on the outputs, so all contexts of one ensemble share the dictionary.
    """

    ensemble: Ensemble
    importances: np.ndarray
    outputs: np.ndarray
    class_weights: np.ndarray | None
    sampling_errors: dict[int, SamplingError]

    @property
    def raw_rows(self) -> np.ndarray:
        """The training rows, as `Encoder.parse_table` returns them."""
        return self.ensemble.dataset.raw_rows

    @property
    def row_weights(self) -> np.ndarray:
        """The weight of each training row."""
        return self.ensemble.dataset.weights

    @property
    def prediction_cost(self) -> int:
        """The approximate number of feature differences that one row's prediction takes."""
        return sum(member.posterior.prediction_cost for member in self.ensemble.members)

    def predict_outputs(self, raw_rows: np.ndarray) -> np.ndarray:
        """Return the estimator's predictions at `raw_rows`, of shape (rows, outputs)."""
        values = self.ensemble.predict(raw_rows).value
        return apply_class_weights(values, self.class_weights)[:, self.outputs]

    def predict_imputed_outputs(self, raw_rows: np.ndarray) -> np.ndarray:
        """Like `predict_outputs`, with missing cells of `raw_rows` imputed, not marginalized."""
        inputs = self.ensemble.compute_inputs(raw_rows)
        return self.convert_scores(self.ensemble.predict_scores(inputs))

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        """Convert standardized `scores` (..., targets) to predictions (..., outputs)."""
        values = self.ensemble.convert_scores(scores.reshape(-1, scores.shape[-1]))
        values = apply_class_weights(values, self.class_weights)
        return values[:, self.outputs].reshape(*scores.shape[:-1], -1)

    def sample_row_indices(self, max_count: int, pool: np.ndarray | None = None) -> np.ndarray:
        """Return at most `max_count` training row indices from `pool`, or from all rows.

        They are drawn at random, because the training rows are ordered by fold.
        """
        indices = np.arange(len(self.raw_rows)) if pool is None else pool
        if len(indices) <= max_count:
            return indices
        return np.random.default_rng(0).choice(indices, max_count, replace=False)

    def find_important_columns(self, max_count: int) -> np.ndarray:
        """Return at most `max_count` input columns of nonzero importance, most important first."""
        count = min(np.count_nonzero(self.importances), max_count)
        return np.argsort(-self.importances, kind="stable")[:count]

    def compute_output_scales(self, predictions: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return each output's standard deviation in `predictions` (rows, outputs), or 1 for 0.

        The rows have these `weights`. Class probabilities share one pooled value.
        """
        deviations = predictions - np.average(predictions, axis=0, weights=weights)
        variances = np.average(deviations**2, axis=0, weights=weights)
        if self.ensemble.likelihood.predicts_probabilities:
            variances = np.full(len(variances), variances.mean())
        return np.where(variances > 0, np.sqrt(variances), 1)

    def compute_ordinal_values(
        self, row_indices: np.ndarray, column_index: int, predictions: np.ndarray
    ) -> np.ndarray:
        """Return an input column as numbers that can be ranked.

        A missing number is below all others. A category is the mean, over its rows, of the output
        that varies most.

        Args:
            row_indices: The training rows to use, of shape (rows,).
            column_index: The input column.
            predictions: The predictions at those rows, of shape (rows, outputs).
        """
        values = self.raw_rows[row_indices, column_index]
        if self.ensemble.encoder.columns[column_index].kind != "text":
            below_minimum = np.fmin.reduce(values, initial=0) * 2 - 1
            return np.where(np.isnan(values), below_minimum, values)
        _, codes = np.unique(values, return_inverse=True)
        leading_output = predictions[:, predictions.std(axis=0).argmax()]
        category_means = np.bincount(codes, leading_output) / np.bincount(codes)
        return category_means[codes]

"""The scikit-learn regressor, for one target or many."""

from collections import defaultdict
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self, override

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin

from vacua import backends
from vacua.bayesopt.goals import parse_goals
from vacua.bayesopt.suggestion import propose_rows, suggest_candidates
from vacua.calibration.distribution import PredictiveDistribution
from vacua.distributed.prediction import support_partitions
from vacua.ensemble import covariance
from vacua.ensemble.ensemble import Ensemble, Prediction
from vacua.ensemble.member import CONSTANT_FAMILY
from vacua.ensemble.preparation import InputRows
from vacua.ensemble.relearning import FittedTargets
from vacua.ensemble.uncertainty import Uncertainty, predict_uncertainty
from vacua.estimators import validation
from vacua.estimators.base import EncodedTargets, KernelLearningEstimator, RowDescription
from vacua.estimators.losses import (
    MeasurementOptions,
    check_probabilities,
    check_row_values,
    resolve_loss,
)
from vacua.estimators.parallelism import apply_n_jobs
from vacua.estimators.targets import NumericTargets
from vacua.estimators.validation import LabeledTable
from vacua.io.strings import format_list
from vacua.kernels import Profile
from vacua.learning.budget import ProgressCallback
from vacua.likelihoods import Likelihood
from vacua.problem.validation import resolve_seed

_IMPUTATION_MARGIN = 1e-7  # in standard deviations: far above rounding, and far below any scale


class KernelLearningRegressor(RegressorMixin, KernelLearningEstimator):
    """Regression by an ensemble of learned kernels, with calibrated prediction intervals.

    Args:
        kernel: A profile from `vacua.kernels`, or a list of them for one component each. By
            default the profiles and their number are chosen from the data.
        metric: "auto", "scalar", "diagonal", "full", or a rank. A matrix Σ in the encoded
            columns' own units, or a vacuum, is kept fixed.
        criterion: What the metric minimizes: "J" (the paper's objective), "evidence" (the negative
            log marginal likelihood), "loo" (the leave-one-out error) or "auto".
        lam: The paper's λ, for a kernel scaled to k(x, x) = 1. By default it is learned.
        solver: "auto"; "cholesky" or "cg", which are exact; "nystrom" or "clusters", whose time
            is linear in the rows.
        time_budget: Seconds after which learning stops. The final solve comes on top.
        random_state: The seed of every random draw. None draws it from NumPy's global state.
        device: "cpu", or "cuda" or "cuda:N" through PyTorch. "auto" is the CPU.
        n_jobs: The maximum number of threads. None and -1 mean all cores, and -2 all but one.
        loss: "squared_error", "poisson" (counts), "gamma" (positive amounts) or "tweedie"
            (amounts with zeros, of power 1.5). "auto" stacks least squares with the one of the
            others that the target allows, where held-out rows favor it.
        monotonic_cst: 1 for a column in which the prediction must not decrease, and -1 for one in
            which it must not increase: a dict by name, or a list with 0 for the other columns.
    """

    loss = "squared_error"  # for a subclass that has no such option
    _has_1d_target_: bool
    _targets_: np.ndarray  # of all input rows for an exposure of 1, as (rows, targets)
    _row_factors_: dict[str, Any]  # as `_record_rows` makes them

    def __init__(
        self,
        kernel: Profile | list[Profile] | None = None,
        metric: Any = "auto",
        criterion: str = "auto",
        lam: float | None = None,
        solver: str = "auto",
        time_budget: float | None = None,
        random_state: Any = 0,
        device: str = "auto",
        n_jobs: int | None = None,
        loss: str = "auto",
        monotonic_cst: Any = None,
    ) -> None:
        super().__init__(
            kernel, metric, criterion, lam, solver, time_budget, random_state, device, n_jobs
        )
        self.monotonic_cst = monotonic_cst
        self.loss = loss

    @override
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        progress: ProgressCallback | None = None,
        *,
        exposure: Any = None,
        noise_std: Any = None,
    ) -> Self:
        """Fit the model and return it. A fit that fails changes nothing.

        Args:
            X: A frame or array of shape (rows, columns). It may also be a Dask frame or array, a
                memory map or a Parquet path.
            y: Targets of shape (rows,) or (rows, targets). With a Dask frame or Parquet, it may
                name columns of `X`, and so may `sample_weight`.
            sample_weight: Nonnegative weights of shape (rows,), which act as counts.
            groups: A label for each row. Rows with one label never validate each other, and
                share a random intercept.
            progress: Called as `progress(stage, fraction)` while the fit runs.
            exposure: The time or size over which each row's `y` is a total, of shape (rows,). The
                mean is proportional to it.
            noise_std: The standard deviation of each row's measurement error, of shape (rows,).
                Rows are weighted by its inverse square.
        """
        options = MeasurementOptions(exposure, noise_std)
        return self._fit_rows(X, y, sample_weight, groups, progress, options)

    @override
    def update(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        exposure: Any = None,
        noise_std: Any = None,
    ) -> Self:
        """Add rows and return the model. An update that fails changes nothing.

        It solves again with the same kernels and calibration. If too many new rows lie outside its
        intervals, it learns again from all rows, which takes as long as a fit.

        The arguments are as in `fit`, but must be in memory, and may have new categories and
        groups. `exposure` and `noise_std` are needed if, and only if, the fit had them.
        """
        self._require_fitted()
        options = MeasurementOptions(exposure, noise_std)
        for name in sorted(set(options.given_names) ^ set(self._row_factors_["names"])):
            state = "without" if name in options.given_names else "with"
            raise ValueError(
                f"The model was fitted {state} {name}, and must be updated {state} it."
            )
        return self._add_rows(X, y, sample_weight, groups, options)

    @apply_n_jobs
    def predict(
        self,
        X: Any,
        return_std: bool = False,
        noise: bool = True,
        *,
        groups: Any = None,
        return_cov: bool = False,
        exposure: Any = None,
    ) -> Any:
        """Return the predicted means, as (rows,) or (rows, targets) like y in the fit.

        Args:
            X: The rows, with the columns of the fit.
            return_std: Also return the standard deviations, in the same shape.
            noise: Whether those, or the covariance, are of new measurements. Otherwise they are of
                the function behind them.
            groups: A label for each row. A label from the fit adds that group's random intercept.
            return_cov: Also return the covariance, as (rows, rows) or (rows, rows, targets).
            exposure: A number, or one for each row, by which the mean is multiplied. By default 1.
        """
        if not return_cov:
            return self._predict_marginals(X, return_std, noise, groups=groups, exposure=exposure)
        if return_std:
            raise RuntimeError("At most one of return_std or return_cov can be requested.")
        mean, covariances, _ = self._predict_joint(X, noise, groups, exposure)
        if self._has_1d_target_:
            return mean[:, 0], covariances[0]
        return mean, covariances.transpose(1, 2, 0)

    @apply_n_jobs
    @support_partitions
    def predict_interval(
        self, X: Any, level: float = 0.9, *, groups: Any = None, exposure: Any = None
    ) -> np.ndarray:
        """Return prediction intervals for new measurements, as (rows, 2) or (rows, targets, 2).

        Their tails are equal, so a narrow one for a skewed target may lie below the mean.

        Args:
            X: The rows, with the columns of the fit.
            level: The intervals' coverage, between 0 and 1.
            groups: A label for each row, as in `predict`.
            exposure: As in `predict`.
        """
        _, intervals, _ = self._predict_intervals(self._parse_rows(X), [level], groups, exposure)
        return self._match_target_shape(intervals[:, :, 0])

    @apply_n_jobs
    @support_partitions
    def predict_quantiles(
        self, X: Any, quantiles: Any, *, groups: Any = None, exposure: Any = None
    ) -> np.ndarray:
        """Return quantiles of new measurements, as (rows, quantiles) or (rows, targets, quantiles).

        Args:
            X: The rows, with the columns of the fit.
            quantiles: Probabilities between 0 and 1, such as [0.1, 0.5, 0.99].
            groups: A label for each row, as in `predict`.
            exposure: As in `predict`.
        """
        probabilities = check_probabilities(quantiles)
        _, uncertainty = self._predict_distribution(self._parse_rows(X), groups, exposure)
        return self._match_target_shape(uncertainty.distribution.compute_quantiles(probabilities))

    def describe_rows(
        self, X: Any, level: float = 0.9, *, groups: Any = None, exposure: Any = None
    ) -> RowDescription:
        """Return the `prediction`, the `interval` at `level` and `far` for `X`, in one pass.

        `groups` and `exposure` are as in `predict`.
        """
        return self._describe_parsed_rows(self._parse_rows(X), level, groups, exposure)

    @apply_n_jobs
    def sample_y(
        self,
        X: Any,
        n_samples: int = 1,
        random_state: Any = 0,
        *,
        noise: bool = True,
        groups: Any = None,
        exposure: Any = None,
    ) -> np.ndarray:
        """Return random draws with the mean and the covariance that `predict` gives.

        They are normal, unless the target has a bound. Measurements of such a target have the
        quantiles of `predict_quantiles`, and the normal draws' ranks.

        Args:
            X: The rows, with the columns of the fit.
            n_samples: The number of draws.
            random_state: The seed of the draws.
            noise: Whether to draw measurements. Otherwise it draws the function behind them.
            groups: A label for each row, as in `predict`.
            exposure: As in `predict`.

        Returns:
            An array of shape (rows, n_samples) or (rows, targets, n_samples). Targets are drawn
            independently.
        """
        validation.check_positive_integer("n_samples", n_samples)
        rng = np.random.default_rng(resolve_seed(random_state))
        mean, covariances, distribution = self._predict_joint(X, noise, groups, exposure)
        operation = f"Drawing {n_samples:,} samples of {len(mean):,} rows"
        backends.require_memory(32.0 * mean.size * n_samples, operation, "Draw fewer.")
        draws = [
            distribution.convert_draws(
                t,
                covariance.sample_normal(matrix, n_samples, rng),
                np.sqrt(matrix.diagonal()),
                noise,
            )
            for t, matrix in enumerate(covariances)
        ]
        return self._match_target_shape(np.stack(draws, axis=1))

    @apply_n_jobs
    def suggest(
        self,
        candidates: Any,
        n: int = 4,
        goal: Any = "max",
        *,
        target: str | int | None = None,
        constraints: Any = None,
        pending: Any = None,
    ) -> np.ndarray:
        """Return the positions of the `n` candidate rows to measure next, best first.

        Args:
            candidates: A frame or array in memory, with the columns of the fit.
            n: The size of the batch.
            goal: "max", "min" or a number to match, for the batch with the most expected
                improvement, or "explore" for the most uncertain one. A mapping from targets to
                goals sets several objectives.
            target: The name or index of the target of a single `goal`, if there are several.
            constraints: A mapping from targets to (lower, upper), with None for no bound.
            pending: The rows of the runs whose outcomes are not known yet.
        """
        self._require_posterior("suggest")
        ensemble = self._ensemble
        validation.check_positive_integer("n", n)
        goals = parse_goals(self._output_names, goal, constraints, target)
        return suggest_candidates(ensemble, candidates, n, goals, pending)

    @apply_n_jobs
    def propose(
        self,
        space: Any,
        n: int = 4,
        goal: Any = "max",
        *,
        target: str | int | None = None,
        constraints: Any = None,
        pending: Any = None,
        linear_constraints: Any = None,
    ) -> pd.DataFrame:
        """Return a frame of `n` new rows to measure next, best first.

        The arguments that are not listed here are as in `suggest`.

        Args:
            space: A mapping from each column of the fit to a tuple (lower, upper), a range of
                integers, a list of levels, or one fixed value.
            linear_constraints: A list of (coefficients, lower, upper) that every row meets, such as
                `[({"water": 1, "ethanol": 1}, 1, 1)]`, with None for no bound.
        """
        self._require_posterior("propose")
        ensemble = self._ensemble
        validation.check_positive_integer("n", n)
        goals = parse_goals(self._output_names, goal, constraints, target)
        return propose_rows(ensemble, space, n, goals, pending, linear_constraints)

    @apply_n_jobs
    @support_partitions
    def predict_gradient(self, X: Any) -> np.ndarray:
        """Return the prediction's derivative in each column of `X`, in the columns' own units.

        The shape is (rows, columns) or (rows, targets, columns). A column of text or dates has
        NaN. Missing values stay at their imputed values.
        """
        ensemble, dataset = self._ensemble, self.dataset_
        raw = self._parse_rows(X)
        inputs = ensemble.compute_inputs(raw)
        scaler = dataset.feature_scaler
        derivatives = ensemble.encoder.compute_feature_derivatives(raw)[:, scaler.active_columns]
        is_imputed = np.isnan(raw[:, dataset.sample.source_columns]) & (derivatives != 0)
        gradients = np.zeros((len(raw), len(dataset.target_indices), self.n_features_in_))
        for target, target_weights in enumerate(np.diag(dataset.target_scaler.scale)):
            with backends.use_device(self.device):
                in_inputs = _predict_input_gradient(ensemble, inputs, is_imputed, target_weights)
            in_columns = in_inputs / scaler.scale * derivatives
            np.add.at(gradients[:, target].T, dataset.sample.source_columns, in_columns.T)
        adjustment = ensemble.output_adjustment
        if adjustment.is_bounded.any():
            means = self._predict_parsed(raw, None).value
            gradients[(means <= adjustment.lower_bound) | (means >= adjustment.upper_bound)] = 0
        is_numeric = [column.kind in ("number", "empty") for column in ensemble.encoder.columns]
        return self._match_target_shape(np.where(is_numeric, gradients, np.nan))

    @apply_n_jobs
    def loo_residuals(self) -> np.ndarray:
        """Return each training row's leave-one-out residual under the same kernels, shaped like y.

        Rows with equal inputs, or in one group, are left out together. Outliers and rows of
        weight 0 get NaN. This takes a Cholesky factorization, so O(rows²) memory.
        """
        self._require_posterior("loo_residuals")
        if self.dataset_.streamed_weight:
            raise ValueError("The model was fitted on partitions, and holds only a sample of them.")
        residuals = self._targets_ - self._ensemble.predict_leave_one_out()
        if (exposures := self._row_factors_["exposures"]) is not None:
            residuals *= exposures[:, None]
        return self._match_target_shape(residuals)

    @property
    def wild_rows_(self) -> np.ndarray:
        """The positions of the outliers, whose targets look mistyped and have no weight."""
        return self._ensemble.output_adjustment.outlier_rows

    @property
    def loss_weights_(self) -> dict[str, float]:
        """Each loss's fraction of the ensemble's weight, largest first."""
        members = self._ensemble.members
        totals: dict[str, float] = defaultdict(float)
        for member in members:
            likelihood = self._likelihood if member.family == CONSTANT_FAMILY else member.likelihood
            totals[likelihood.name] += member.weight
        names = sorted(totals, key=totals.__getitem__, reverse=True)
        return {name: float(totals[name] / sum(totals.values())) for name in names}

    @override
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @property
    @override
    def _likelihood(self) -> Likelihood:
        return resolve_loss(self.loss)

    @override
    def _tries_link(self) -> bool:
        return self.loss == "auto" and super()._tries_link()

    @override
    def _record_rows(self, rows: InputRows, options: MeasurementOptions) -> dict[str, Any]:
        factors = {
            "weights": rows.weights,
            "precisions": rows.precisions,
            "exposures": rows.exposures,
            "names": options.given_names,
        }
        return {"_targets_": rows.y, "_row_factors_": factors}

    @override
    def _recall_targets(self) -> FittedTargets:
        factors = self._row_factors_
        return FittedTargets(
            row_indices=self.dataset_.row_indices,
            y=self._targets_,
            weights=factors["weights"],
            precisions=factors["precisions"],
            exposures=factors["exposures"],
        )

    @override
    def _encode_targets(self, labeled: LabeledTable, is_weighted: np.ndarray) -> EncodedTargets:
        encoding = NumericTargets(labeled.target_names, self._likelihood)
        values = encoding.encode_targets(validation.parse_text_targets(labeled), is_weighted)
        is_empty = np.isnan(values[is_weighted]).all(axis=0)
        if is_empty.any():
            index = is_empty.argmax()
            name = labeled.target_names[index] if labeled.target_names else f"y{index}"
            raise ValueError(f"The target {name!r} has no value in any row.")
        if self._likelihood.has_log_link and not (values[is_weighted] > 0).any(axis=0).all():
            raise ValueError(f"loss={self.loss!r} needs a positive target, but all are 0.")
        attributes = {"_has_1d_target_": labeled.y.ndim == 1}
        return EncodedTargets(values, attributes, encoding.encode_targets)

    @override
    def _encode_new_targets(self, labeled: LabeledTable, is_weighted: np.ndarray) -> EncodedTargets:
        y, names = labeled.y, labeled.target_names
        expected_count = len(self.dataset_.target_indices)
        if y.size != expected_count * len(y):
            raise ValueError(
                f"The model has {expected_count} target(s), but y has {y.size // len(y)}."
            )
        if expected_count > 1 and names and self.target_names_:
            for name in self.target_names_:
                if name not in names:
                    raise ValueError(f"y lacks the target {name!r}.")
            y = y[:, [names.index(name) for name in self.target_names_]]
            names = self.target_names_
        encoding = NumericTargets(names, self._likelihood)
        values = encoding.encode_targets(y, is_weighted)
        return EncodedTargets(values, {}, encoding.encode_targets)

    @property
    @override
    def _output_names(self) -> list[Any]:
        target_count = len(self.dataset_.target_indices)
        default_names = ["y"] if target_count == 1 else [f"y{t}" for t in range(target_count)]
        return list(self.target_names_ or default_names)

    @override
    def _resolve_outputs(self, target: Any) -> tuple[int, ...]:
        names = self._output_names
        if target is None:
            return tuple(range(len(names)))
        if np.ndim(target) == 0 and target in names:
            return (names.index(target),)
        if isinstance(target, Integral) and 0 <= int(target) < len(names):
            return (int(target),)
        raise ValueError(
            f"The model has no target {target!r}. Its targets are {format_list(names, 12)}."
        )

    def _require_posterior(self, method_name: str) -> None:
        """Raise ValueError unless the prediction is a posterior mean given the training rows."""
        self._require_training_rows(method_name)
        if self.ensemble_.monotonicity:
            raise ValueError(f"{method_name} is not available for a model with monotonic_cst.")

    def _match_target_shape(self, values: np.ndarray) -> np.ndarray:
        """Drop the axis of targets if y had none."""
        return values[:, 0] if self._has_1d_target_ else values

    @support_partitions
    def _predict_marginals(
        self, X: Any, return_std: bool, noise: bool, *, groups: Any, exposure: Any
    ) -> Any:
        raw = self._parse_rows(X)
        if not return_std:
            mean = self._predict_parsed(raw, groups).value
            if exposure is not None:
                mean = mean * check_row_values("exposure", exposure, len(raw))[:, None]
            return self._match_target_shape(mean)
        _, uncertainty = self._predict_distribution(raw, groups, exposure)
        variance = covariance.compute_predictive_variance(uncertainty, noise)
        mean = uncertainty.distribution.mean
        return self._match_target_shape(mean), self._match_target_shape(np.sqrt(variance))

    @support_partitions
    def _parse_partitions(self, X: Any) -> np.ndarray:
        return self._parse_rows(X)

    def _predict_distribution(
        self, raw: np.ndarray, groups: Any, exposure: Any
    ) -> tuple[Prediction, Uncertainty]:
        exposures = None if exposure is None else check_row_values("exposure", exposure, len(raw))
        prediction = self._predict_parsed(raw, groups)
        return prediction, predict_uncertainty(self._ensemble, raw, prediction, groups, exposures)

    def _predict_joint(
        self, X: Any, noise: bool, groups: Any, exposure: Any
    ) -> tuple[np.ndarray, np.ndarray, PredictiveDistribution]:
        """Return the means (rows, targets), covariances (targets, rows, rows) and marginals."""
        raw = np.asarray(self._parse_partitions(X))
        covariance.require_covariance_memory(self._ensemble, len(raw))
        prediction, uncertainty = self._predict_distribution(raw, groups, exposure)
        covariances = covariance.predict_covariance(
            self._ensemble, raw, prediction, uncertainty, groups, noise
        )
        return uncertainty.distribution.mean, covariances, uncertainty.distribution

    @apply_n_jobs
    def _describe_parsed_rows(
        self, raw: np.ndarray, level: float, groups: Any, exposure: Any = None
    ) -> RowDescription:
        mean, intervals, is_far = self._predict_intervals(raw, [level], groups, exposure)
        return RowDescription(
            prediction=self._match_target_shape(mean),
            interval=self._match_target_shape(intervals[:, :, 0]),
            probabilities=None,
            far=is_far | self._has_novel_selected_cell(raw),
        )

    def _predict_intervals(
        self, raw: np.ndarray, levels: Sequence[float], groups: Any = None, exposure: Any = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the means (rows, targets), intervals (rows, targets, levels, 2) and far rows."""
        for level in levels:
            if not 0 < level < 1:
                raise ValueError(f"level must lie between 0 and 1, as 0.9 does, and is {level}.")
        _, uncertainty = self._predict_distribution(raw, groups, exposure)
        distribution = uncertainty.distribution
        return distribution.mean, distribution.compute_intervals(levels), uncertainty.is_far


def _predict_input_gradient(
    ensemble: Ensemble, X: np.ndarray, is_imputed: np.ndarray, target_weights: np.ndarray
) -> np.ndarray:
    """Return the gradient in the kernel inputs `X` of the scores times `target_weights`.

    An imputed value can equal a training row's, where the model may have a kink, and its rounding
    depends on the batch. So the gradients on both sides of the `is_imputed` entries are averaged.
    """
    weights = np.tile(target_weights, (len(X), 1))
    margins = _IMPUTATION_MARGIN * is_imputed
    gradient = ensemble.predict_gradient(X + margins, weights)
    rows = is_imputed.any(axis=1)
    if rows.any():
        gradient[rows] += ensemble.predict_gradient(X[rows] - margins[rows], weights[rows])
        gradient[rows] /= 2
    return gradient

"""The fitted model: a weighted sum of members, with its calibration."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from vacua import backends
from vacua.backends.devices import get_current_device
from vacua.backends.prepared_sums import MAX_PREPARED_ROWS, PreparedSums
from vacua.calibration.adjustment import OutputAdjustment
from vacua.calibration.intervals import IntervalCalibrator
from vacua.calibration.probabilities import ProbabilityCalibrator
from vacua.ensemble.boundaries import fit_boundary
from vacua.ensemble.dataset import Dataset
from vacua.ensemble.member import Member, average_local_statistics, select_variance_members
from vacua.ensemble.out_of_fold import OutOfFoldPredictions
from vacua.ensemble.random_intercepts import RandomIntercepts
from vacua.extrapolation.continuation import Boundary, Continuation
from vacua.extrapolation.extrapolator import ClippedRows, Extrapolator
from vacua.likelihoods import Likelihood
from vacua.preprocessing.encoder import Encoder
from vacua.preprocessing.missing_values import MissingValueMarginalizer

MIN_UNIT = 1e-12
_DIFFERENCE_STEP = 1e-5  # in standard deviations


class Prediction(NamedTuple):
    """An ensemble's prediction for some rows.

    Attributes:
        value: The targets in their own units as (rows, targets), or the class probabilities.
        center: The same before the output adjustment. Intervals lie around it.
        member_means: Each member's standardized scores, of shape (rows, its targets).
    """

    value: np.ndarray
    center: np.ndarray
    member_means: list[np.ndarray]


class Monotonicity(NamedTuple):
    """The constraints of an ensemble whose one member is a monotonic student of others.

    Attributes:
        directions: For each input column, 1 for increasing, −1 for decreasing, or 0.
        members: The unconstrained members, from which an update or a compression starts.
        loss: The student's held-out error over theirs.
    """

    directions: np.ndarray
    members: list[Member]
    loss: float


class _DistributionLimits(NamedTuple):
    """The posterior variance and the input ranges beyond which a row is out of distribution."""

    max_variance: float
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class Ensemble:
    """Members with weights. What the weights leave of 1 goes to the targets' mean.

    In its methods, `raw` is rows as the encoder parses them, `X` is standardized kernel inputs,
    and scores are standardized expected targets.

    Attributes:
        encoder: The map from tables to features.
        dataset: The training rows.
        members: The members, ordered by group of targets.
        held_out_mse: The mean squared out-of-fold residual of the scores, as
            `OutOfFoldPredictions.compute_mean_loss` weighs it.
        significance: The z-score by which the out-of-fold predictions follow the targets.
        max_typical_variance: The posterior variance that nearly all held-out rows stay below.
        interval_calibrators: One for each target of a regression.
        probability_calibrator: That of a classification.
        marginalizer: The distribution of missing inputs and unseen categories.
        random_intercepts: Those of the training groups, if there were any.
        output_adjustment: A regression's support, and its outlier rows.
        out_of_fold: The table of each group of targets. It is empty after an update, and is not
            saved or pickled.
        extrapolator: What continues beyond the ranges. With None, the kernels extrapolate.
        monotonicity: Its constraints, if it has any and is not compressed.
    """

    encoder: Encoder
    dataset: Dataset
    members: list[Member]
    held_out_mse: float
    significance: float
    max_typical_variance: float
    interval_calibrators: list[IntervalCalibrator]
    probability_calibrator: ProbabilityCalibrator | None
    marginalizer: MissingValueMarginalizer
    random_intercepts: RandomIntercepts | None
    output_adjustment: OutputAdjustment
    out_of_fold: tuple[OutOfFoldPredictions, ...] = ()
    extrapolator: Extrapolator | None = None
    monotonicity: Monotonicity | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the caches, which hold addresses in this process."""
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return state | {"out_of_fold": ()}

    @property
    def likelihood(self) -> Likelihood:
        """The first member's likelihood. The others' are for the same kind of targets."""
        return self.members[0].likelihood

    @property
    def class_factors(self) -> np.ndarray:
        """The factor by which a classification's dataset understates each class's weight."""
        assert self.probability_calibrator
        return self.probability_calibrator.class_factors

    @property
    def member_weights(self) -> list[float]:
        """The weight of each member."""
        return [member.weight for member in self.members]

    @property
    def target_groups(self) -> list[list[Member]]:
        """The members by their targets. There is one group, unless rows lack some targets."""
        groups = groupby(self.members, lambda member: member.target_indices[0])
        return [list(members) for _, members in groups]

    @property
    def is_compressed(self) -> bool:
        """Whether the centers are learned, and `dataset` has only synthetic rows."""
        return self.members[0].expansion.centers is not None and not self.monotonicity

    def drop_constraints(self) -> Ensemble:
        """Return the ensemble of the unconstrained members, with this one's calibration."""
        if not self.monotonicity:
            return self
        return replace(self, members=self.monotonicity.members, monotonicity=None)

    @property
    def used_columns(self) -> np.ndarray:
        """A mask of the kernel inputs that any member or continuation depends on."""
        is_used = np.any([member.kernel.used for member in self.members], axis=0)
        if self.extrapolator:
            is_used[[boundary.column for boundary in self.extrapolator.boundaries]] = True
        return is_used

    @cached_property
    def is_logarithmic(self) -> np.ndarray:
        """Whether each target's residuals and random intercepts are relative to its mean."""
        has_hurdles = [calibrator.hurdle is not None for calibrator in self.interval_calibrators]
        return np.array(has_hurdles or [False] * len(self.dataset.target_indices))

    def compute_score_units(self, scores: np.ndarray) -> np.ndarray | float:
        """Return the change in `scores` (rows, targets) for a unit of residual or of intercept."""
        if not self.is_logarithmic.any():
            return 1.0
        scaler = self.dataset.target_scaler
        zero_scores = scaler.transform(np.zeros(len(scaler.center)))
        return np.where(self.is_logarithmic, np.maximum(scores - zero_scores, MIN_UNIT), 1)

    def compute_training_residuals(self) -> np.ndarray:
        """Return the residuals (rows, targets) at the dataset's rows, in the intercepts' units."""
        scores = self.predict_scores(self.dataset.sample.X)
        return (self.dataset.sample.y - scores) / self.compute_score_units(scores)

    def compute_inputs(self, raw: np.ndarray) -> np.ndarray:
        """Return the kernel inputs of the `raw` rows."""
        return self.dataset.feature_scaler.transform(self.encoder.compute_features(raw))

    def combine_member_scores(self, member_scores: Sequence[np.ndarray]) -> np.ndarray:
        """Return the weighted sum (rows, targets) of each member's (rows, its targets)."""
        total = np.zeros((len(member_scores[0]), len(self.dataset.target_indices)))
        for member, scores in zip(self.members, member_scores, strict=True):
            if len(member.target_indices) == total.shape[1]:  # avoids slow fancy indexing
                total += member.weight * scores
            else:
                total[:, member.target_indices] += member.weight * scores
        return total

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the predicted targets, or the probabilities, for `scores` (rows, targets)."""
        return self._adjust_outputs(self._calibrate_scores(scores))

    def clip_rows(self, X: np.ndarray) -> ClippedRows:
        """Return `X` as the members read it, with the continuations beyond the inputs' ranges."""
        if self.extrapolator is None:
            return ClippedRows(X, [])
        return self.extrapolator.clip_rows(X, self.fit_continuation)

    def fit_continuation(self, boundary: Boundary) -> Continuation:
        """Return the continuation beyond a `boundary`, from the training rows."""
        dataset, scaler = self.dataset, self.dataset.target_scaler
        y = dataset.y
        if self.random_intercepts and not self.probability_calibrator:
            intercepts = self.random_intercepts.means[dataset.groups]
            factors = np.maximum(1 + intercepts, MIN_UNIT)
            y = np.where(self.is_logarithmic, y / factors, y - intercepts * scaler.scale)

        def predict_means(X: np.ndarray) -> np.ndarray:
            scores = self.combine_member_scores(self._predict_member_means(X))
            return scaler.inverse_transform(scores)

        has_log_link = None if self.probability_calibrator else self.is_logarithmic
        fitted = fit_boundary(boundary, self.encoder, dataset, y, predict_means, has_log_link)
        if not self.probability_calibrator:
            return fitted
        # No interval widens around a probability. So it moves only as far as held-out rows trust
        # the members over the classes' frequencies.
        factor = sum(self.member_weights) ** 2
        return replace(fitted, trends=factor * fitted.trends, cycles=factor * fitted.cycles)

    def predict_scores(self, X: np.ndarray) -> np.ndarray:
        """Return the scores at `X`, of shape (rows, targets)."""
        clipped = self.clip_rows(X)
        return self._continue_scores(self._predict_member_means(clipped.X), clipped)

    def predict_gradient(self, X: np.ndarray, target_weights: np.ndarray) -> np.ndarray:
        """Return the gradient in X[i] of Σ_t target_weights[i, t] · score_t, shaped like `X`."""
        clipped = self.clip_rows(X)
        score_weights = target_weights * clipped.compute_factors(target_weights.shape[1])
        gradient = np.zeros(X.shape)
        for member in self.members:
            weights = member.apply_chain_rule(clipped.X, score_weights[:, member.target_indices])
            gradient += member.weight * member.posterior.predict_gradient(clipped.X, weights)
        for excursion in clipped.excursions:  # whose tables are piecewise linear
            rows, column = excursion.rows, excursion.column
            step = np.where(np.arange(X.shape[1]) == column, _DIFFERENCE_STEP, 0)
            changes = self.predict_scores(X[rows] + step) - self.predict_scores(X[rows] - step)
            gradient[rows, column] = np.vecdot(target_weights[rows], changes) / (2 * step[column])
        return gradient

    def compute_fitted_scores(self) -> np.ndarray:
        """Return the scores at the input rows of the fit, NaN for a row that took no part."""
        return self.combine_member_scores(
            [_map_to_input_rows(member, member.posterior.fitted_values) for member in self.members]
        )

    def predict_leave_one_out(self) -> np.ndarray:
        """Return each input row's prediction when its duplicates or its group are left out.

        The result has shape (input rows, targets), and is NaN for a row that took no part.
        """
        member_scores = []
        for member in self.members:
            residuals = member.posterior.compute_loo_residuals(member.dataset.unit_ids)
            member_scores.append(_map_to_input_rows(member, member.posterior.rows.y - residuals))
        return self.convert_scores(self.combine_member_scores(member_scores))

    def predict(self, raw: np.ndarray, groups: Any = None) -> Prediction:
        """Return the prediction for `raw` rows, with the random intercepts of their `groups`."""
        # For a few rows BLAS starts no threads, and limiting it would cost as much as predicting.
        with backends.limit_blas_threads() if len(raw) > MAX_PREPARED_ROWS else nullcontext():
            intercepts, _ = self.get_intercepts(groups, len(raw))
            clipped = self.clip_rows(self.compute_inputs(raw))
            member_means = self._predict_member_means(clipped.X)
            scores = self._continue_scores(member_means, clipped)
            center = self._calibrate_scores(self._add_intercepts(scores, intercepts))
            cells = self.marginalizer.find_marginalized_cells(raw)
            for rows, draws in self.evaluate_draws(raw, cells):
                outputs = [
                    self._calibrate_scores(self._add_intercepts(draw, intercepts[rows]))
                    for draw in draws
                ]
                center[rows] = np.mean(outputs, axis=0)
        return Prediction(self._adjust_outputs(center), center, member_means)

    def get_intercepts(self, groups: Any, row_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's random intercept and its variance fraction."""
        if groups is None:
            return np.zeros((row_count, 1)), np.ones((row_count, 1))
        intercepts = self.random_intercepts
        if intercepts is None:
            raise ValueError("This model knows no groups. Fit it with groups, or pass none here.")
        indices = intercepts.find_label_indices(groups, row_count)
        return intercepts.means[indices], intercepts.variance_fractions[indices]

    def evaluate_draws(
        self, raw: np.ndarray, cells: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield row indices with scores (draws, rows, targets), for draws of the masked `cells`."""

        def predict_completed(completed: np.ndarray) -> np.ndarray:
            return self.predict_scores(self.compute_inputs(completed))

        return self.marginalizer.evaluate_draws(raw, cells, self.encoder.imputer, predict_completed)

    def is_far(self, X: np.ndarray, variances: list[np.ndarray] | None = None) -> np.ndarray:
        """Return which rows of `X` have an atypically high variance, or lie well out of range.

        `variances` are the posterior variances of each group of targets, if already computed. With
        an extrapolator, `find_out_of_range_cells` judges the ranges instead.
        """
        if variances is None:
            X = self.clip_rows(X).X
            variances = [
                average_local_statistics(select_variance_members(members), X).variance
                for members in self.target_groups
            ]
        limits = self._distribution_limits
        is_out_of_range = ((limits.low > X) | (limits.high < X)).any(axis=1)
        return is_out_of_range | (np.mean(variances, axis=0) > limits.max_variance)

    def find_out_of_range_cells(self, raw: np.ndarray) -> np.ndarray:
        """Return a mask (rows, input columns) of the used values beyond their training range."""
        cells = np.zeros((len(raw), len(self.encoder.columns)), bool)
        if self.extrapolator:
            X = self.compute_inputs(raw)
            rows, inputs = np.nonzero((self.extrapolator.low > X) | (self.extrapolator.high < X))
            cells[rows, self.dataset.sample.source_columns[inputs]] = True
        return cells

    @cached_property
    def _distribution_limits(self) -> _DistributionLimits:
        sample = self.dataset.sample
        members = [m for group in self.target_groups for m in select_variance_members(group)]
        prior_variances = [m.posterior.variance_scale * m.kernel.variance for m in members]
        prior_variance = np.average(prior_variances, weights=[m.weight for m in members])
        typical = self.max_typical_variance
        is_checked = self.used_columns & sample.numeric_mask & (self.extrapolator is None)
        margins = np.where(is_checked, np.ptp(sample.X, axis=0) / 2, np.inf)
        return _DistributionLimits(
            max_variance=min(3 * typical, (typical + 1.001 * prior_variance) / 2),
            low=sample.X.min(axis=0) - margins,
            high=sample.X.max(axis=0) + margins,
        )

    @cached_property
    def _prepared_sums(self) -> PreparedSums | None:
        """All members' means as one prepared call, which is faster for a few rows."""
        if any(member.expansion.local for member in self.members):
            return None
        return PreparedSums([member.posterior.kernel_expansion for member in self.members])

    def _predict_member_means(self, X: np.ndarray) -> list[np.ndarray]:
        is_small_batch = 0 < len(X) <= MAX_PREPARED_ROWS
        if not is_small_batch or get_current_device() or not self._prepared_sums:
            return [member.predict_scores(X) for member in self.members]
        posteriors = [member.posterior for member in self.members]
        sums = self._prepared_sums([posterior.saturate_inputs(X) for posterior in posteriors])
        return [
            member.convert_means(means + member.kernel.mean(X) if member.kernel.trend else means)
            for member, means in zip(self.members, sums, strict=True)
        ]

    def _continue_scores(self, member_means: list[np.ndarray], clipped: ClippedRows) -> np.ndarray:
        """Return the scores at some rows, from the `member_means` at those rows when `clipped`."""
        scores = self.combine_member_scores(member_means)
        if not clipped.excursions:
            return scores
        scaler = self.dataset.target_scaler
        means = scaler.inverse_transform(scores)
        return scores + (clipped.continue_means(means) - means) / scaler.scale

    def _calibrate_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the expected targets, or the calibrated probabilities, at `scores`."""
        expected = self.dataset.target_scaler.inverse_transform(scores)
        return self.probability_calibrator(expected) if self.probability_calibrator else expected

    def _adjust_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs if self.probability_calibrator else self.output_adjustment(outputs)

    def _add_intercepts(self, scores: np.ndarray, intercepts: np.ndarray) -> np.ndarray:
        return scores + intercepts * self.compute_score_units(scores)


def _map_to_input_rows(member: Member, means: np.ndarray) -> np.ndarray:
    """Return the scores at the input rows, from the posterior `means` at the member's rows."""
    values = member.convert_means(means)
    rows = member.dataset.row_indices
    return np.where(rows[:, None] < 0, np.nan, values[rows])

"""The likelihoods under which an ensemble's members are trained, and which of them can pay.

Least squares is one candidate. The other is the likelihood with a link that the targets' support
allows. Its additive pilot is cheap, and shows on held-out rows whether to train members for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vacua.calibration.hurdle import are_counts
from vacua.ensemble.assembly import collect_predictions
from vacua.ensemble.dataset import Dataset
from vacua.ensemble.measurements import Measurements
from vacua.ensemble.member import ADDITIVE_FAMILY, FoldResult
from vacua.ensemble.pilot import Pilot, fit_pilot
from vacua.ensemble.trainer import (
    GIVEN_FAMILY,
    MULTI_COMPONENT_FAMILY,
    EnsembleTrainer,
    TrainedMembers,
)
from vacua.learning.budget import Budget
from vacua.likelihoods import BernoulliLikelihood, Likelihood, SoftmaxLikelihood, TweedieLikelihood

_LINK_FAMILIES = ADDITIVE_FAMILY, MULTI_COMPONENT_FAMILY
_LEAST_SQUARES_FRACTION = 0.85  # of the progress and of the time budget
_MAX_CLASS_COUNT = 12  # with more, the classes' shared curvature makes reweighting too slow
# Where a positive target's standard deviation is a smaller fraction of its mean, log y is nearly
# linear in y.
_MIN_VARIATION = 0.25
# Least squares is skipped for a target with this fraction of zeros, of which the pilot explains
# less than this fraction of the deviance. Held-out rows could not tell the two apart.
_MIN_SPARSE_ZERO_FRACTION = 0.5
_MAX_SPARSE_EXPLAINED_FRACTION = 0.3
# Least squares alone suffices only up to this fraction of predictions that are not positive, and up
# to this standard deviation of the log of the mean.
_MAX_NONPOSITIVE_FRACTION = 0.005
_MAX_LOG_MEAN_STD = 1.0


def choose_link_likelihood(dataset: Dataset, predicts_probabilities: bool) -> Likelihood | None:
    """Return the likelihood with a link that suits the targets of `dataset`, if there is one."""
    y, weights = dataset.y, dataset.weights
    if predicts_probabilities:
        if y.shape[1] > _MAX_CLASS_COUNT:
            return None
        return BernoulliLikelihood() if y.shape[1] == 1 else SoftmaxLikelihood()
    scaler = dataset.target_scaler
    if y.shape[1] > 1 or y.min() < 0 or not np.ptp(y):
        return None
    if scaler.scale[0] < _MIN_VARIATION * scaler.center[0]:
        return None
    return choose_tweedie_likelihood(y[:, 0], weights)


def choose_tweedie_likelihood(y: np.ndarray, weights: np.ndarray | float = 1) -> TweedieLikelihood:
    """Return Poisson's for counts or their rates y, gamma's for positive y, and else Tweedie's."""
    if y.min() <= 1 and (are_counts(y) or are_counts(y * weights)):
        return TweedieLikelihood(power=1)
    return TweedieLikelihood(power=2 if y.min() > 0 else 1.5)


@dataclass(frozen=True)
class CandidateTrainer:
    """Trains the members for one group of targets, under each likelihood that can pay.

    Attributes:
        trainer: Trains under the likelihood that the estimator names.
        measurements: The held-out measurements of the trainer's dataset.
        tries_link: Whether a likelihood with a link may join least squares.
    """

    trainer: EnsembleTrainer
    measurements: Measurements
    tries_link: bool

    def train_members(self, budget: Budget) -> TrainedMembers:
        """Return the members, reporting progress to `budget` and keeping to its time limit."""
        trainer, dataset = self.trainer, self.trainer.dataset
        likelihood: Likelihood | None = trainer.likelihood
        if trainer.likelihood.is_quadratic:
            likelihood = None
            if self.tries_link:
                is_classification = trainer.likelihood.predicts_probabilities
                likelihood = choose_link_likelihood(dataset, is_classification)
        if likelihood is None or not self._can_fit_pilots():
            least_squares = replace(trainer, likelihood=trainer.likelihood.get_least_squares())
            return least_squares.train_members(budget)

        budget.report_progress(0)
        folds = range(dataset.held_out_fold_count)
        pilots = trainer.map_tasks(lambda fold: fit_pilot(dataset, likelihood, fold), folds)
        link_trainer = replace(trainer, likelihood=likelihood, pilots=dict(enumerate(pilots)))
        if GIVEN_FAMILY in trainer.families:
            return link_trainer.train_members(budget)
        if not trainer.likelihood.is_quadratic or _is_sparse(dataset, pilots[0]):
            return TrainedMembers(link_trainer.train_families(_LINK_FAMILIES, budget), None)

        results = trainer.train_members(budget.allocate(0, _LEAST_SQUARES_FRACTION)).fold_results
        if budget.elapsed_fraction >= 1:
            return TrainedMembers(results, None)
        used_pilots = {result.member.fold: pilots[result.member.fold] for result in results}
        link_trainer = replace(link_trainer, pilots=used_pilots)
        families = self._select_link_families(results, link_trainer)
        if families and not likelihood.predicts_probabilities:
            results = [_confine_to_support(result) for result in results]
        results += link_trainer.train_families(
            families, budget.allocate(_LEAST_SQUARES_FRACTION, 1)
        )
        return TrainedMembers(results, None)

    def _can_fit_pilots(self) -> bool:
        """Return whether there are other folds, and inputs that vary."""
        dataset = self.trainer.dataset
        return bool(dataset.folds.any() and len(dataset.feature_scaler.active_columns))

    def _select_link_families(
        self, results: Sequence[FoldResult], link_trainer: EnsembleTrainer
    ) -> list[str]:
        """Return the families to train under the link, given the `results` of least squares."""
        dataset, likelihood = link_trainer.dataset, link_trainer.likelihood
        table = collect_predictions(results, self.measurements, is_stacked=True)
        rows = table.measurements.row_indices
        latent = np.zeros(table.measurements.y.shape)
        for fold, pilot in link_trainer.pilots.items():
            is_held_out = dataset.folds[rows] == fold
            latent[is_held_out] = pilot.latent[rows[is_held_out]]
        scores = dataset.target_scaler.transform(likelihood.apply_inverse_link(latent))
        weights = table.append_family(scores, likelihood).stacking.weights
        min_weight = link_trainer.config.compute_min_family_weight(len(dataset.X))
        pays = weights[-1] > min_weight * weights.sum()
        if likelihood.predicts_probabilities:  # a flexible kernel under it gains nothing
            return [ADDITIVE_FAMILY] if pays else []
        # An additive pilot can lose to least squares, where a flexible kernel would win.
        means = dataset.target_scaler.inverse_transform(table.predictions.mean(axis=0))
        leaves_support = np.mean(means <= 0) > _MAX_NONPOSITIVE_FRACTION
        # The pilot's own spread is too small where its basis leaves out rare categories.
        log_mean_std = max(latent.std(), np.log(means[means > 0]).std())
        if pays or leaves_support or log_mean_std > _MAX_LOG_MEAN_STD:
            return list(_LINK_FAMILIES)
        return []


def _is_sparse(dataset: Dataset, pilot: Pilot) -> bool:
    """Return whether the target is mostly 0, and otherwise mostly noise."""
    likelihood = pilot.hyperparameters.likelihood
    y, weights = dataset.y, dataset.weights
    if likelihood.predicts_probabilities or np.mean(y == 0) < _MIN_SPARSE_ZERO_FRACTION:
        return False
    constant = np.broadcast_to(likelihood.apply_link(dataset.target_scaler.center), y.shape)
    deviance = weights @ likelihood.compute_loss(y, pilot.latent)
    null_deviance = weights @ likelihood.compute_loss(y, constant)
    return bool(deviance[0] > (1 - _MAX_SPARSE_EXPLAINED_FRACTION) * null_deviance[0])


def _confine_to_support(result: FoldResult) -> FoldResult:
    """Return the member with its means at least 0, so that it cannot cancel a positive one."""
    member = replace(result.member, mean_bounds=(0.0, np.inf))
    return FoldResult(member, result.held_out_rows, member.convert_means(result.scores))

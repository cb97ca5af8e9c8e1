"""The deviance, which measures predictions of counts and of nonnegative amounts."""

from typing import Any

import numpy as np

from vacua.ensemble.candidates import choose_tweedie_likelihood
from vacua.estimators.losses import resolve_loss
from vacua.io.row_factors import RowFactors
from vacua.likelihoods import TweedieLikelihood
from vacua.report import inspection, metrics
from vacua.report.metrics import Estimate


def select_likelihood(model: Any, y: np.ndarray, factors: RowFactors) -> TweedieLikelihood | None:
    """Return the likelihood by whose deviance to evaluate the regressor `model`, or None.

    That is the named loss, or the one with most of the ensemble's weight. Where that is least
    squares, rows with exposures get the one that suits the training targets. The result is None
    unless its support holds those and the targets y.
    """
    loss = next(iter(model.loss_weights_)) if model.loss == "auto" else model.loss
    likelihood = resolve_loss(loss)
    if not isinstance(likelihood, TweedieLikelihood):
        if factors.exposures is None:
            return None
        totals = inspection.compute_training_totals(model)
        likelihood = choose_tweedie_likelihood(totals[~np.isnan(totals)])
    targets = np.append(y, model.dataset_.y)
    return likelihood if likelihood.is_in_support(targets[~np.isnan(targets)]).all() else None


def estimate_deviance(
    likelihood: TweedieLikelihood, prediction: np.ndarray, y_true: np.ndarray, factors: RowFactors
) -> Estimate | None:
    """Return the mean deviance of a row: its exposure times the unit deviance of its rate.

    Args:
        likelihood: Gives the unit deviance.
        prediction: The predicted totals, of shape (rows,).
        y_true: The true totals, of shape (rows,).
        factors: The rows' weights and exposures.

    Returns:
        The estimate, or None if a prediction is negative, or is 0 where the target is not.
    """
    is_positive = prediction > 0
    if (~is_positive & (prediction != y_true)).any():
        return None
    exposures = factors.get_exposures(len(y_true))[is_positive]
    log_rates = np.log(prediction[is_positive] / exposures)
    unit_deviances = likelihood.compute_loss(y_true[is_positive] / exposures, log_rates)
    losses = np.zeros(len(y_true))
    losses[is_positive] = exposures * unit_deviances.clip(0)
    return metrics.estimate_mean_loss(losses, factors.weights)

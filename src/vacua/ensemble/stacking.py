"""The weight of each kernel family in an ensemble, from its predictions on held-out rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_GRID_STEP_COUNT = 25
# Concentrations of the weights' Dirichlet prior.
_FIRST_CONCENTRATION = 2.0
_OTHER_CONCENTRATION = 1.0
_CONSTANT_CONCENTRATION = 0.5
_MIN_WEIGHT = 0.1  # smaller weights are set to 0
_HALF_WEIGHT_ROWS = 9  # held-out minority rows, at which a signal has half its weight
_MIN_POSITIVE_WEIGHT = 0.02


class WithinGroupContrasts(NamedTuple):
    """Held-out values minus their group's mean, which removes the random intercepts.

    Attributes:
        predictions: Each family's contrasts, of shape (families, rows, targets).
        y: The targets' contrasts, of shape (rows, targets).
        weights: The rows' weights, which sum to the degrees of freedom within groups.
    """

    predictions: np.ndarray
    y: np.ndarray
    weights: np.ndarray


def compute_stacking_weights(
    predictions: Sequence[np.ndarray],
    y: np.ndarray,
    weights: np.ndarray,
    contrasts: WithinGroupContrasts | None = None,
    precisions: np.ndarray | float = 1.0,
    is_positive: Sequence[bool] = (),
) -> np.ndarray:
    """Return the posterior mean of each family's weight, under a prior that favors the first.

    What the result leaves of 1 is the weight of the constant prediction 0.

    Args:
        predictions: Each family's held-out scores, of shape (rows, targets).
        y: The centered targets, of the same shape.
        weights: The number of independent measurements that each row is worth.
        contrasts: With groups, further evidence on the families' weights.
        precisions: The inverse of each row's noise variance, up to a common factor.
        is_positive: Which families predict only positive means. The heaviest of them keeps even a
            small weight, so that the stacked means are positive too.
    """
    grid = _build_simplex_grid(len(predictions))
    root_weights = np.sqrt(weights * precisions)[:, None]
    residuals = np.array([root_weights * (y - scores) for scores in (*predictions, 0)])
    cross_products = np.tensordot(residuals, residuals, ((1, 2), (1, 2)))
    squared_errors = np.vecdot(grid @ cross_products, grid)

    other_concentrations = [_OTHER_CONCENTRATION] * (len(predictions) - 1)
    concentrations = np.array(
        [_FIRST_CONCENTRATION, *other_concentrations, _CONSTANT_CONCENTRATION]
    )
    log_prior = np.log(grid + 0.5 / _GRID_STEP_COUNT) @ (concentrations - 1)
    # The last factor is 1 for independent rows, and less for rows that share their errors.
    sample_size = _estimate_sample_size(residuals) * (weights @ weights) / weights.sum()
    log_posterior = log_prior - sample_size / 2 * np.log(np.maximum(squared_errors, 1e-300))
    if contrasts:
        log_posterior += _compute_contrast_log_likelihood(grid[:, :-1], contrasts)
    posterior = np.exp(log_posterior - log_posterior.max())

    mean_weights = posterior @ grid / posterior.sum()
    family_weights = mean_weights[:-1]  # a view
    is_negligible = family_weights < _MIN_WEIGHT * family_weights.sum()
    if any(is_positive):
        positive_index = np.where(is_positive, family_weights, -1).argmax()
        family_weights[positive_index] = max(family_weights[positive_index], _MIN_POSITIVE_WEIGHT)
        is_negligible[positive_index] = False
    family_weights[is_negligible] = 0
    if mean_weights[-1] < _MIN_WEIGHT:
        mean_weights[-1] = 0
    return family_weights / mean_weights.sum()


def _estimate_sample_size(residuals: np.ndarray) -> float:
    """Return the number of rows with equal noise that would tell as much about the weights.

    That is fewer where the noise is largest at the rows at which the candidates differ most.
    `residuals` has shape (candidates, rows, targets), and the last candidate is the constant.
    """
    squared_errors = (residuals**2).sum(axis=2)
    noise = squared_errors[squared_errors.sum(axis=1).argmin()] + 1e-100
    families = residuals[:-1] if len(residuals) > 2 else residuals
    disagreement = families.var(axis=0).sum(axis=1) + 1e-100
    return float(min(len(noise), noise.sum() * disagreement.sum() / (noise @ disagreement)))


def compute_signal_weight(minority_count: float, significance: float) -> float:
    """Return the factor on the weights of a classification's families. The constant gets the rest.

    A pattern among a few held-out minority rows can be due to chance. A `significance` z counts as
    z² / 4 such rows, so that a few rows that stand far apart from many others do suffice.
    """
    evidence = max(minority_count, significance**2 / 4)
    return evidence**2 / (evidence**2 + _HALF_WEIGHT_ROWS**2)


def compute_significance(predictions: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    """Return the z-score of the covariance of `predictions` and `y`, against a random pairing.

    Both have shape (rows, targets), and `weights` counts each row's independent measurements.
    """
    probabilities = weights / weights.sum()
    root_probabilities = np.sqrt(probabilities)[:, None]
    a = root_probabilities * (predictions - probabilities @ predictions)
    b = root_probabilities * (y - probabilities @ y)
    null_variance = np.vdot(a.T @ a, b.T @ b) + 1e-300
    return float(np.vdot(a, b) * np.sqrt(weights.sum() / null_variance))


def _compute_contrast_log_likelihood(
    family_weights: np.ndarray, contrasts: WithinGroupContrasts
) -> np.ndarray:
    """Return the log likelihood of the contrasts, for each row of `family_weights`.

    A few groups give few independent errors, but their contrasts compare the families precisely.
    Each sum of families may be scaled down to fit them, so they never favor the constant. Otherwise
    a target that is constant within groups would be shrunk to its mean.
    """
    root_weights = np.sqrt(contrasts.weights)[:, None]
    predictions = (root_weights * contrasts.predictions).reshape(len(contrasts.predictions), -1)
    y = (root_weights * contrasts.y).ravel()
    covariances = family_weights @ (predictions @ y)
    variances = np.vecdot(family_weights @ (predictions @ predictions.T), family_weights)
    scales = np.clip(covariances / (variances + 1e-300), 0, 1)
    explained_fractions = scales * (2 * covariances - scales * variances) / (y @ y + 1e-300)
    return -contrasts.weights.sum() / 2 * np.log1p(-np.minimum(explained_fractions, 1 - 1e-12))


def _build_simplex_grid(family_count: int) -> np.ndarray:
    """Return rows of evenly spaced weights that sum to 1. The last column is the constant's."""
    steps = np.zeros((1, 0), int)
    for _ in range(family_count):
        totals = steps.sum(axis=1, keepdims=True) + np.arange(_GRID_STEP_COUNT + 1)
        rows, next_steps = np.nonzero(totals <= _GRID_STEP_COUNT)
        steps = np.column_stack([steps[rows], next_steps])
    return np.column_stack([steps, _GRID_STEP_COUNT - steps.sum(axis=1)]) / _GRID_STEP_COUNT

"""Whether new rows contradict a fitted ensemble, and the rows from which it then learns again."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy  # loads each submodule on first use

from vacua.calibration.probabilities import expand_binary_scores
from vacua.ensemble.class_sampling import find_class_factors
from vacua.ensemble.ensemble import Ensemble
from vacua.ensemble.member import CONSTANT_FAMILY
from vacua.ensemble.preparation import InputRows
from vacua.ensemble.uncertainty import predict_uncertainty

_MAX_CHECKED_ROWS = 2000
_SIGNIFICANCE_LEVEL = 0.003
_INTERVAL_LEVEL = 0.9
_TOLERATED_MISS_RATE = 0.13  # since an interval's own coverage is an estimate
_TOLERATED_BRIER_RATIO = 1.2  # to the score that the probabilities expect
_MIN_EXCESS_BRIER_SCORE = 5.0  # a few rows that were confidently misclassified
_MIN_CONSTANT_GROWTH = 0.25  # of the rows, at which a constant model looks for a signal again


class FittedTargets(NamedTuple):
    """The targets of an ensemble's input rows, with the other fields as in `InputRows`.

    `row_indices` has the dataset row of each, or −1 if it took no part in the fit.
    """

    row_indices: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    precisions: np.ndarray | None = None
    exposures: np.ndarray | None = None

    @classmethod
    def from_class_frequencies(cls, ensemble: Ensemble) -> FittedTargets:
        """Return one row for each class that each training row of `ensemble` has."""
        dataset = ensemble.dataset
        class_weights = expand_binary_scores(dataset.y) * dataset.weights[:, None]
        rows, classes = np.nonzero(class_weights > 1e-9 * dataset.weights[:, None])
        indicators = np.eye(class_weights.shape[1])[classes, -dataset.y.shape[1] :]
        weights = class_weights[rows, classes] * ensemble.class_factors[classes]
        is_whole = np.allclose(weights, weights.round(), rtol=1e-9, atol=0)
        return cls(rows, indicators, weights.round() if is_whole else weights)


def should_relearn(ensemble: Ensemble, raw: np.ndarray, rows: InputRows, groups: object) -> bool:
    """Return whether the kernels and the calibration of `ensemble` cannot serve the new `rows`.

    Args:
        ensemble: The fitted ensemble.
        raw: The new rows as its own encoder parses them.
        rows: Their targets and weights.
        groups: Their group labels, or None.
    """
    indices = np.flatnonzero(rows.weights)
    is_constant = all(member.family == CONSTANT_FAMILY for member in ensemble.members)
    if is_constant and len(indices) >= _MIN_CONSTANT_GROWTH * len(ensemble.dataset.row_indices):
        return True
    if not len(indices):
        return False
    for member in ensemble.members:
        if member.kernel.trend:  # from a file of format 2, and fixed to its time range
            return True
        targets = rows.y[np.ix_(indices, member.target_indices)]
        if not member.likelihood.is_in_support(targets[~np.isnan(targets)]).all():
            return True
    indices = indices[:: -(-len(indices) // _MAX_CHECKED_ROWS)]
    raw, y = raw[indices], rows.y[indices]
    labels = (
        None if groups is None or not ensemble.random_intercepts else np.asarray(groups)[indices]
    )
    # The rows of one group miss together.
    unit_count = len(indices) if rows.groups is None else len(np.unique(rows.groups[indices]))
    prediction = ensemble.predict(raw, labels)
    if ensemble.probability_calibrator:
        # The new rows may be undersampled too, which changes the odds that they should show.
        odds = prediction.value / find_class_factors(rows)
        probabilities = odds / odds.sum(axis=1, keepdims=True)
        return _contradicts_probabilities(probabilities, expand_binary_scores(y), unit_count)

    exposures = None if rows.exposures is None else rows.exposures[indices]
    distribution = predict_uncertainty(ensemble, raw, prediction, labels, exposures).distribution
    lower, upper = np.unstack(distribution.compute_intervals([_INTERVAL_LEVEL])[:, :, 0], axis=2)
    totals = y * distribution.exposures[:, None]
    rounding = 1e-9 * np.abs(totals)
    miss_counts = ((totals < lower - rounding) | (totals > upper + rounding)).sum(axis=0)
    observed_counts = (~np.isnan(y)).sum(axis=0)
    fraction = unit_count / len(indices)
    p_values = scipy.special.betainc(
        fraction * miss_counts, fraction * (observed_counts - miss_counts) + 1, _TOLERATED_MISS_RATE
    )  # the binomial tail
    return bool((p_values[miss_counts > 0] < _SIGNIFICANCE_LEVEL / y.shape[1]).any())


def _contradicts_probabilities(
    probabilities: np.ndarray, indicators: np.ndarray, unit_count: int
) -> bool:
    """Return whether the Brier score is significantly above what the `probabilities` expect."""
    squares = (probabilities**2).sum(axis=1)
    excess = ((indicators - probabilities) ** 2).sum() - _TOLERATED_BRIER_RATIO * (
        1 - squares
    ).sum()
    variance = 4 * ((probabilities**3).sum(axis=1) - squares**2).sum() * len(squares) / unit_count
    threshold = -scipy.special.ndtri(_SIGNIFICANCE_LEVEL) * np.sqrt(max(variance, 0))
    return bool(excess > max(threshold, _MIN_EXCESS_BRIER_SCORE))


def join_rows(ensemble: Ensemble, fitted: FittedTargets, new_rows: InputRows) -> InputRows:
    """Return the input rows of `ensemble`, whose targets are `fitted`, followed by `new_rows`."""
    dataset, indices = ensemble.dataset, fitted.row_indices
    column_count = len(new_rows.schema.columns)

    def append_values(old: np.ndarray | None, new: np.ndarray | None) -> np.ndarray | None:
        return None if old is None or new is None else np.append(old, new)

    old_groups = None if dataset.groups is None else dataset.groups[indices]
    return replace(
        new_rows,
        raw=np.vstack([dataset.raw_rows[indices, :column_count], new_rows.raw[:, :column_count]]),
        y=np.vstack([fitted.y, new_rows.y]),
        weights=np.append(np.where(indices < 0, 0, fitted.weights), new_rows.weights),
        groups=append_values(old_groups, new_rows.groups),
        precisions=append_values(fitted.precisions, new_rows.precisions),
        exposures=append_values(fitted.exposures, new_rows.exposures),
    )

"""Sample weights that only undo the undersampling of some classes.

Such rows say most when each counts once. By Bayes' rule, the weights then multiply the odds of the
classes, exactly and for any model.
"""

from dataclasses import replace

import numpy as np

from vacua.calibration.probabilities import expand_binary_scores
from vacua.ensemble.preparation import InputRows

_MIN_CLASS_ROWS = 5
_MIN_FACTOR_RATIO = 2.0
_MAX_WITHIN_FRACTION = 0.1  # of the variance of the log weights, which lies within the classes


def find_class_factors(rows: InputRows) -> np.ndarray:
    """Return each class's mean weight if the class nearly determines the weight, or else ones."""
    rows = rows.drop_unweighted_rows()
    indicators = expand_binary_scores(rows.y)
    classes = indicators.argmax(axis=1)
    counts = indicators.sum(axis=0)
    if counts.min() < _MIN_CLASS_ROWS:
        return np.ones(len(counts))
    factors = rows.weights @ indicators / counts
    log_weights = np.log(rows.weights)
    within_variance = np.var(log_weights - np.log(factors)[classes])
    is_determined = within_variance < _MAX_WITHIN_FRACTION * log_weights.var()
    if is_determined and factors.max() >= _MIN_FACTOR_RATIO * factors.min():
        return factors
    return np.ones(len(counts))


def divide_weights(rows: InputRows, class_factors: np.ndarray) -> InputRows:
    """Return `rows` with each weight divided by the entry of its class in `class_factors`."""
    return replace(
        rows, weights=rows.weights / class_factors[expand_binary_scores(rows.y).argmax(1)]
    )

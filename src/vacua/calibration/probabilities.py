"""The calibration of class probabilities from least-squares class scores, on held-out rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from vacua.calibration.optimization import minimize_in_box

_KNOTS = np.array([-1, 0, 0.02, 0.06, 0.15, 0.3, 0.5, 0.7, 1, 2])
_MAX_SCORE_COUNT = 200_000  # rows × score columns that a fit uses
_MIN_ROW_LIMIT = 1000  # with many classes, a fit still uses up to this many rows
_MIN_CLASS_FREQUENCY = 0.01  # added to the scores, in the prior median of g
_SMALL_SAMPLE_SIZE = 60  # well below it, each class also gets one more row, as in Laplace's rule
_NEGATIVE_SCORE_SLOPE = 8.0  # the prior median of the slope of g at negative scores
_SLOPE_DIFFERENCE_PRIOR_PRECISION = 4.0  # of the difference between adjacent log slopes
_SLOPE_PRIOR_PRECISION = 1.5  # of each log slope
_INTERCEPT_PRIOR_PRECISION = 10
_PARAMETER_RADIUS = 10  # the maximum absolute value of each parameter


def expand_binary_scores(scores: np.ndarray) -> np.ndarray:
    """Return `scores` with one column per class. A single column is that of the second of two."""
    if scores.shape[1] == 1:
        return np.concatenate([1 - scores, scores], axis=1)
    return scores


@dataclass(frozen=True)
class _SoftmaxLoss:
    """The negative log posterior of a calibrator: the weighted log loss, plus a normal prior.

    The parameters are the log of each segment's slope relative to `initial_slopes`, followed by
    one intercept per class.

    Attributes:
        segment_lengths: The length of each segment of g that lies below each score, of shape
            (segments, classes, rows).
        weighted_labels: Each row's class frequencies times its weight, of shape (classes, rows).
        weights: The row weights, of shape (rows,).
        initial_slopes: The prior median of each segment's slope, of shape (segments,).
        prior_precision: The precision matrix of the parameters, whose prior mean is zero.
    """

    segment_lengths: np.ndarray
    weighted_labels: np.ndarray
    weights: np.ndarray
    initial_slopes: np.ndarray
    prior_precision: np.ndarray

    def unpack_parameters(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the segments' slopes and the class intercepts that `parameters` encodes."""
        log_multipliers, intercepts = np.split(parameters, [len(self.initial_slopes)])
        return self.initial_slopes * np.exp(log_multipliers), intercepts

    def __call__(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, intercepts = self.unpack_parameters(parameters)
        design = self.segment_lengths.reshape(len(slopes), -1)
        logits = (slopes @ design).reshape(self.weighted_labels.shape) + intercepts[:, None]
        logits -= logits.max(axis=0)
        odds = np.exp(logits)
        normalizers = odds.sum(axis=0)
        log_loss = self.weights @ np.log(normalizers) - np.vdot(self.weighted_labels, logits)
        prior_gradient = self.prior_precision @ parameters

        logit_gradient = odds * (self.weights / normalizers) - self.weighted_labels
        log_slope_gradient = slopes * (design @ logit_gradient.ravel())
        gradient = np.append(log_slope_gradient, logit_gradient.sum(axis=1)) + prior_gradient
        return float(log_loss + prior_gradient @ parameters / 2), gradient


def _build_prior_precision(segment_count: int, class_count: int) -> np.ndarray:
    """Penalize differences between adjacent log slopes, the log slopes, and the intercepts."""
    identity = np.eye(segment_count)
    differences = np.diff(identity, axis=0)
    precision = _INTERCEPT_PRIOR_PRECISION * np.eye(segment_count + class_count)
    precision[:segment_count, :segment_count] = (
        _SLOPE_DIFFERENCE_PRIOR_PRECISION * differences.T @ differences
        + _SLOPE_PRIOR_PRECISION * identity
    )
    return precision


@dataclass(frozen=True)
class ProbabilityCalibrator:
    """softmax(g(score) + class_intercepts) with a piecewise linear g.

    Attributes:
        knots: The scores at which the slope of g changes.
        knot_logits: The values of g at `knots`.
        class_intercepts: The intercept of each class, of shape (classes,).
        base_probabilities: Probabilities that are added, while the softmax has the remaining
            weight. They are 0, except in a model that was read from a file of format 2.
        class_factors: Factors on the classes' odds, which undo the undersampling of some.
    """

    knots: np.ndarray
    knot_logits: np.ndarray
    class_intercepts: np.ndarray
    base_probabilities: np.ndarray
    class_factors: np.ndarray

    @classmethod
    def fit(
        cls, scores: np.ndarray, y: np.ndarray, weights: np.ndarray, y_mean: np.ndarray
    ) -> Self:
        """Fit by penalized likelihood, with a prior under which probabilities equal the scores.

        Args:
            scores: The predicted class frequencies at n held-out rows, of shape (n, classes), or
                (n, 1) for two classes.
            y: The observed class frequencies, of the same shape.
            weights: The row weights, which sum to the effective sample size.
            y_mean: The mean of `y` over the training rows.

        Returns:
            The fitted calibrator.
        """
        sample_size = weights.sum()
        base_rates = expand_binary_scores(y_mean[None])[0]
        class_count = len(base_rates)
        rows = slice(max(_MAX_SCORE_COUNT // scores.shape[1], _MIN_ROW_LIMIT))
        class_scores = np.ascontiguousarray(expand_binary_scores(scores[rows]).T)
        labels = np.ascontiguousarray(expand_binary_scores(y[rows]).T)

        knot_gaps = np.diff(_KNOTS)
        distances_from_knots = class_scores - _KNOTS[:-1, None, None]
        # With g(score) = log(score + smoothing), the softmax returns about the scores themselves.
        pseudo_count = _SMALL_SAMPLE_SIZE / (_SMALL_SAMPLE_SIZE + sample_size)
        smoothing = min(_MIN_CLASS_FREQUENCY, base_rates.min() / 5) + pseudo_count / sample_size
        initial_slopes = np.diff(np.log(_KNOTS.clip(0) + smoothing)) / knot_gaps
        initial_slopes[0] = _NEGATIVE_SCORE_SLOPE
        loss = _SoftmaxLoss(
            segment_lengths=distances_from_knots.clip(0, knot_gaps[:, None, None]),
            weighted_labels=weights[rows] * labels,
            weights=weights[rows],
            initial_slopes=initial_slopes,
            prior_precision=_build_prior_precision(len(knot_gaps), class_count),
        )
        start = np.zeros(len(loss.prior_precision))
        parameters = minimize_in_box(loss, start, _PARAMETER_RADIUS, weights[rows].sum())
        slopes, class_intercepts = loss.unpack_parameters(parameters)

        return cls(
            knots=_KNOTS,
            knot_logits=np.append(0, np.cumsum(slopes * knot_gaps)),
            class_intercepts=class_intercepts,
            base_probabilities=np.zeros(class_count),
            class_factors=np.ones(class_count),
        )

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        """Return probabilities of shape (n, classes), for `scores` shaped as in `fit`."""
        logits = np.interp(expand_binary_scores(scores), self.knots, self.knot_logits)
        logits += self.class_intercepts
        odds = np.exp(logits - logits.max(axis=1, keepdims=True)) * self.class_factors
        normalizers = odds.sum(axis=1, keepdims=True)
        return odds * (self._softmax_weight / normalizers) + self.base_probabilities

    @cached_property
    def _softmax_weight(self) -> float:
        return 1 - self.base_probabilities.sum()

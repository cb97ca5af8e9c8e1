"""The scale of a residual, as a function of its row.

It is √(gain · variance + noise), times a factor that is regressed on the prediction, on the targets
of nearby training rows, and on any input column that the absolute residuals depend on.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from vacua.calibration.optimization import minimize_in_box

_KNOT_PROBABILITIES = 0.2, 0.5, 0.8  # the quantiles of the predictions at which hinges start
_CLIP_PROBABILITIES = 0.002, 0.998  # the quantiles of each term to which it is clipped
_MAX_HETEROSCEDASTIC_COLUMNS = 4
# The standard deviations of the parameters' normal priors:
_LOG_GAIN_PRIOR_STD = 1.0
_LOG_NOISE_PRIOR_STD = 3.0
_COEFFICIENT_PRIOR_STD = 0.18  # for a standardized term
# Where the rows' precisions explain the noise, a few precise rows would decide the gain and the
# coefficients. Their priors are then this many times as narrow.
_PRECISION_PRIOR_RATIO = 6
# The maximum distances of the parameters from their initial values:
_LOG_GAIN_RADIUS = 15
_LOG_NOISE_RADIUS = 40
_COEFFICIENT_RADIUS = 2  # for a standardized term


class ScaleFeatures(NamedTuple):
    """The inputs of a `ResidualScale`, for one target at n rows.

    Attributes:
        X: The standardized input columns, of shape (n, d).
        prediction: The standardized prediction, of shape (n,).
        variance: The posterior variance of the function, of shape (n,).
        neighbor_mean: The mean target of each row's nearest training rows, of shape (n,).
        neighbor_std: The standard deviation of those targets, of shape (n,).
        precision: Each row's weight relative to a typical one, of shape (n,).
    """

    X: np.ndarray
    prediction: np.ndarray
    variance: np.ndarray
    neighbor_mean: np.ndarray
    neighbor_std: np.ndarray
    precision: np.ndarray

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the features at `rows`, which is a boolean mask or an array of indices."""
        return type(self)._make(array[rows] for array in self)


class _TermLayout(NamedTuple):
    """The positions of the regression terms. Model files store the coefficients in this order."""

    neighbor_std: int
    neighbor_distance: int  # between the prediction and the neighbors' mean
    prediction: int
    hinges: slice  # one term per knot
    monotonic: slice  # one term per selected column
    symmetric: slice  # one term per selected column
    term_count: int

    @classmethod
    def from_counts(cls, knot_count: int, column_count: int) -> Self:
        hinges = slice(3, 3 + knot_count)
        monotonic = slice(hinges.stop, hinges.stop + column_count)
        symmetric = slice(monotonic.stop, monotonic.stop + column_count)
        return cls(
            neighbor_std=0,
            neighbor_distance=1,
            prediction=2,
            hinges=hinges,
            monotonic=monotonic,
            symmetric=symmetric,
            term_count=symmetric.stop,
        )


def _compute_column_basis(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the terms for noise that rises along each column, and toward both of its ends."""
    monotonic = np.tanh(X / 2)
    return monotonic, np.abs(monotonic)


def _compute_terms(
    features: ScaleFeatures, mean_absolute_residual: float, knots: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return the regression terms, of shape (terms, rows), ordered as in `_TermLayout`."""
    layout = _TermLayout.from_counts(len(knots), len(columns))
    log_offset = mean_absolute_residual / 4
    neighbor_distance = np.abs(features.prediction - features.neighbor_mean)
    monotonic, symmetric = _compute_column_basis(features.X[:, columns])
    terms = np.empty((layout.term_count, len(features.prediction)))
    terms[layout.neighbor_std] = np.log(features.neighbor_std + log_offset)
    terms[layout.neighbor_distance] = np.log(neighbor_distance + log_offset)
    terms[layout.prediction] = features.prediction
    terms[layout.hinges] = np.maximum(features.prediction - knots[:, None], 0)
    terms[layout.monotonic] = monotonic.T
    terms[layout.symmetric] = symmetric.T
    return terms


def _compute_standardized_ranks(values: np.ndarray) -> np.ndarray:
    """Return the ranks of `values`, with mean 0 and variance 1. Tied values get the same rank."""
    _, value_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[value_indices] - len(values) / 2
    return ranks / (np.sqrt(ranks @ ranks / len(ranks)) + 1e-300)


def _select_heteroscedastic_columns(
    X: np.ndarray, absolute_residuals: np.ndarray, effective_sample_size: float
) -> np.ndarray:
    """Return the columns of `X` whose basis correlates significantly with the residuals' ranks."""
    n, d = X.shape
    ranks = _compute_standardized_ranks(absolute_residuals)
    z_scores = np.zeros(d)
    for basis in _compute_column_basis(X):
        centered = basis - basis.mean(axis=0)
        stds = np.sqrt(np.einsum("ij,ij->j", centered, centered) / n)
        correlations = np.abs(ranks @ centered) / ((stds + 1e-9) * n)
        z_scores = np.maximum(z_scores, correlations * effective_sample_size**0.5)
    candidates = np.argsort(-z_scores)[:_MAX_HETEROSCEDASTIC_COLUMNS]
    # The first term is about the largest of 2d z-scores of pure noise.
    threshold = np.sqrt(2 * np.log(2 + 2 * d)) + 0.7
    return candidates[z_scores[candidates] > threshold]


@dataclass(frozen=True)
class _LaplaceLoss:
    """The negative log posterior of a scale, for Laplace residuals and independent normal priors.

    The parameters are the log gain, the log noise, and one coefficient per standardized term.
    """

    variance: np.ndarray
    precision: np.ndarray
    standardized_terms: np.ndarray
    absolute_residuals: np.ndarray
    weights: np.ndarray
    prior_mean: np.ndarray
    prior_std: np.ndarray

    def __call__(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_gain, log_noise = parameters[:2]
        epistemic_variance = np.exp(log_gain) * self.variance
        total_variance = epistemic_variance + np.exp(log_noise) / self.precision
        log_scales = np.log(total_variance) / 2 + parameters[2:] @ self.standardized_terms
        exponents = 2**0.5 * self.absolute_residuals * np.exp(-log_scales)
        prior_z_scores = (parameters - self.prior_mean) / self.prior_std
        loss = self.weights @ (log_scales + exponents) + prior_z_scores @ prior_z_scores / 2

        log_scale_gradient = self.weights * (1 - exponents)
        epistemic_fractions = epistemic_variance / total_variance
        gradient = prior_z_scores / self.prior_std
        gradient[0] += log_scale_gradient @ epistemic_fractions / 2
        gradient[1] += log_scale_gradient @ (1 - epistemic_fractions) / 2
        gradient[2:] += self.standardized_terms @ log_scale_gradient
        return float(loss), gradient


@dataclass(frozen=True)
class ResidualScale:
    """A model of the residuals' scale: √(gain · variance + noise) · exp(coefficients · terms).

    Attributes:
        gain: The multiplier of the posterior variance.
        noise: The noise variance.
        mean_absolute_residual: That of the calibration rows. It offsets the logarithmic terms.
        knots: The predictions at which the hinge terms start.
        columns: The indices of the input columns that have terms.
        term_min: The lower clipping bound of each term, of shape (terms,).
        term_max: The upper clipping bound of each term.
        term_mean: The mean of each clipped term, which is subtracted from it.
        coefficients: The derivative of the log scale with respect to each term.
        uses_precision: Whether the noise variance is divided by each row's precision.
    """

    gain: float
    noise: float
    mean_absolute_residual: float
    knots: np.ndarray
    columns: np.ndarray
    term_min: np.ndarray
    term_max: np.ndarray
    term_mean: np.ndarray
    coefficients: np.ndarray
    uses_precision: bool = False

    @classmethod
    def fit(
        cls,
        features: ScaleFeatures,
        absolute_residuals: np.ndarray,
        weights: np.ndarray,
        prior_noise: float,
    ) -> Self:
        """Fit a scale without input columns, then refit with those that its errors depend on.

        Args:
            features: The features of n held-out rows.
            absolute_residuals: Their positive absolute residuals, of shape (n,).
            weights: Their weights, which sum to the effective sample size.
            prior_noise: The prior median of `noise`: the noise variance that the members learned.

        Returns:
            The maximum a posteriori scale.
        """
        no_columns = np.zeros(0, int)
        scale = cls._fit_on_columns(features, absolute_residuals, weights, prior_noise, no_columns)
        columns = _select_heteroscedastic_columns(
            features.X, absolute_residuals / scale(features), weights.sum()
        )
        if not len(columns):
            return scale
        return cls._fit_on_columns(features, absolute_residuals, weights, prior_noise, columns)

    @classmethod
    def _fit_on_columns(
        cls,
        features: ScaleFeatures,
        absolute_residuals: np.ndarray,
        weights: np.ndarray,
        prior_noise: float,
        columns: np.ndarray,
    ) -> Self:
        """Minimize `_LaplaceLoss`, with terms for the input `columns`."""
        mean_absolute_residual = float(weights @ absolute_residuals / weights.sum())
        knots = np.quantile(features.prediction, _KNOT_PROBABILITIES)
        terms = _compute_terms(features, mean_absolute_residual, knots, columns)
        term_min, term_max = np.quantile(terms, _CLIP_PROBABILITIES, axis=1)
        terms = terms.clip(term_min[:, None], term_max[:, None])
        term_mean = terms.mean(axis=1)
        term_std = terms.std(axis=1) + 1e-6

        def pack_parameters(log_gain: float, log_noise: float, coefficient: float) -> np.ndarray:
            return np.append([log_gain, log_noise], np.full(len(terms), coefficient))

        uses_precision = bool(np.ptp(features.precision))
        std_ratio = _PRECISION_PRIOR_RATIO if uses_precision else 1
        loss = _LaplaceLoss(
            variance=features.variance,
            precision=features.precision,
            standardized_terms=(terms - term_mean[:, None]) / term_std[:, None],
            absolute_residuals=absolute_residuals,
            weights=weights,
            prior_mean=pack_parameters(0, np.log(prior_noise), 0),
            prior_std=pack_parameters(
                _LOG_GAIN_PRIOR_STD / std_ratio,
                _LOG_NOISE_PRIOR_STD,
                _COEFFICIENT_PRIOR_STD / std_ratio,
            ),
        )
        start = pack_parameters(0, 2 * np.log(mean_absolute_residual), 0)
        radius = pack_parameters(_LOG_GAIN_RADIUS, _LOG_NOISE_RADIUS, _COEFFICIENT_RADIUS)
        parameters = minimize_in_box(loss, start, radius, weights.sum())
        return cls(
            gain=np.exp(parameters[0]),
            noise=np.exp(parameters[1]),
            mean_absolute_residual=mean_absolute_residual,
            knots=knots,
            columns=columns,
            term_min=term_min,
            term_max=term_max,
            term_mean=term_mean,
            coefficients=parameters[2:] / term_std,
            uses_precision=uses_precision,
        )

    @property
    def _layout(self) -> _TermLayout:
        return _TermLayout.from_counts(len(self.knots), len(self.columns))

    def __call__(self, features: ScaleFeatures) -> np.ndarray:
        """Return the scale of the residual at each of the n rows of `features`, of shape (n,)."""
        terms = _compute_terms(features, self.mean_absolute_residual, self.knots, self.columns)
        centered_terms = terms.T.clip(self.term_min, self.term_max) - self.term_mean
        factors = np.exp(centered_terms @ self.coefficients)
        return np.sqrt(self.gain * features.variance + self._get_noise(features)) * factors

    def compute_epistemic_fraction(self, features: ScaleFeatures) -> np.ndarray:
        """Return the fraction of each squared scale that is due to the posterior variance."""
        epistemic_variance = self.gain * features.variance
        return epistemic_variance / (epistemic_variance + self._get_noise(features))

    def _get_noise(self, features: ScaleFeatures) -> np.ndarray | float:
        return self.noise / features.precision if self.uses_precision else self.noise

    def shift_predictions(self, offset: float) -> Self:
        """Return the same scale for predictions and neighbor means that are higher by `offset`."""
        term_offsets = np.zeros(len(self.coefficients))
        term_offsets[self._layout.prediction] = offset
        return replace(
            self,
            knots=self.knots + offset,
            term_min=self.term_min + term_offsets,
            term_max=self.term_max + term_offsets,
            term_mean=self.term_mean + term_offsets,
        )

    def reindex_columns(self, columns: np.ndarray, is_present: np.ndarray) -> Self:
        """Return the same scale for inputs whose columns were reordered or removed.

        Args:
            columns: The new index of each of `self.columns`.
            is_present: Whether each of them still exists. The terms of the others get a
                coefficient of zero, so their entries in `columns` may be any valid index.
        """
        coefficients = self.coefficients.copy()
        for terms in (self._layout.monotonic, self._layout.symmetric):
            coefficients[terms] = np.where(is_present, coefficients[terms], 0)
        return replace(self, columns=columns, coefficients=coefficients)

"""A structural model of a series, and its forecast beyond the last bin.

The series is a Gaussian process: a trend, cycles and noise. The trend is the sum of a straight
line, a slope that wanders and decays, a random walk, and transients. Their variances maximize the
marginal likelihood, which scores each bin by the forecast from the bins before it. Isolated jumps
and spikes get variances of their own, so that a shock is not taken for a cycle.
"""

from typing import NamedTuple

import numpy as np
import scipy  # loads each submodule on first use

# Lengths are fractions of the range, and variances are relative to that of the series.
_SLOPE_DECAY_LENGTH = 0.3
_TRANSIENT_LENGTH = 0.02
_INTERCEPT_VARIANCE = 100.0
_JITTER = 1e-8
# The prior medians of the variances, in the order of their covariance matrices.
_TREND_VARIANCES = 1.0, 1.0, 1.0, 0.1
_NOISE_VARIANCES = 0.05, 0.01
_CYCLE_VARIANCES = 0.1, 0.03, 0.01, 0.01
_LOG_VARIANCE_STD = 5.0
_INITIAL_VARIANCE_FRACTION = 0.02  # of the prior median
_MAX_ITERATIONS = 40
_MAX_STEP = 2.0  # in a log variance
_TOLERANCE = 0.01  # in nats, of the decrease that a step promises
_MIN_SHOCK_CHI_SQUARE = 16.0
_SHOCK_ROUND_COUNT = 3
_SHOCKS_PER_ROUND = 4


class Series(NamedTuple):
    """Means over bins, in ascending order of position.

    Attributes:
        positions: Of shape (bins,), from −1 to 0.
        values: Of shape (bins, targets).
        counts: The number of rows in each bin, relative to the median.
        waves: Each bin's mean of exp(2πi · order · position / period), as (bins, harmonics).
        orders: The order of each harmonic within its period.
    """

    positions: np.ndarray
    values: np.ndarray
    counts: np.ndarray
    waves: np.ndarray
    orders: np.ndarray


class SeriesModel:
    """The posterior of the trend and the cycles of a `series`.

    Targets are standardized, and then share the variances.

    Attributes:
        loss: The negative log marginal likelihood of the values, with the priors' penalties.
    """

    def __init__(self, series: Series) -> None:
        self.series = series
        bin_count, target_count = series.values.shape
        self._center = series.values[-3:].mean(axis=0)
        self._scale = series.values.std(axis=0) + 1e-12 * np.abs(self._center) + 1e-100
        self._y = (series.values - self._center) / self._scale
        self._matrices = _build_covariance_matrices(series)
        medians = [*_TREND_VARIANCES, *_NOISE_VARIANCES, *_CYCLE_VARIANCES]
        self._log_medians = np.log(medians[: len(self._matrices)])
        self._fixed_covariance = _INTERCEPT_VARIANCE + _JITTER * np.eye(bin_count)
        self._jump_variance = np.zeros(target_count)
        self._shock_count = 0

        self._variances = _INITIAL_VARIANCE_FRACTION * np.exp(self._log_medians)
        self._fit_variances()
        for _ in range(_SHOCK_ROUND_COUNT):
            if not sum(self._add_shock() for _ in range(_SHOCKS_PER_ROUND)):
                break
            self._fit_variances()
        loss, _ = self._compute_loss(np.log(self._variances))
        shock_penalty = self._shock_count * np.log(2 * bin_count)
        self.loss = float(loss + shock_penalty + bin_count * np.log(self._scale).sum())

    def predict_trend(self, positions: np.ndarray) -> np.ndarray:
        """Return the trend's posterior mean at `positions`, as (positions, targets)."""
        return self._center + self._scale * (
            self._compute_trend_covariance(positions) @ self._alpha
        )

    def predict_variance(self, horizons: np.ndarray) -> np.ndarray:
        """Return the variance of the trend and of the cycles' drift at positive `horizons`."""
        covariance = self._compute_trend_covariance(horizons)
        trend_variances = self._variances[: len(_TREND_VARIANCES)]
        prior_variance = 2 * trend_variances @ _compute_variograms(horizons) + _INTERCEPT_VARIANCE
        variance = prior_variance - np.vecdot(covariance @ self._precision, covariance)
        growth_rate = self._jump_variance
        if len(self.series.orders):
            growth_rate = growth_rate + self._variances[-1] * _compute_spectra(self.series)[1].sum()
        return self._scale**2 * (variance.clip(0)[:, None] + np.outer(horizons, growth_rate))

    def predict_amplitudes(self) -> np.ndarray:
        """Return each harmonic's complex amplitude at the last bin, as (harmonics, targets)."""
        if not len(self.series.orders):
            return np.zeros((0, self._y.shape[1]), complex)
        spectrum = self._variances[-len(_CYCLE_VARIANCES) : -1] @ _compute_spectra(self.series)
        return self._scale * spectrum[:, None] * (self.series.waves.conj().T @ self._alpha)

    def predict_held_out(self) -> HeldOutForecasts:
        """Return the forecast of each bin from each earlier one, all from one Cholesky factor."""
        factor = np.linalg.cholesky(self._build_covariance(self._variances))
        innovations = scipy.linalg.solve_triangular(factor, self._y, lower=True)
        trend_covariance = self._compute_trend_covariance(self.series.positions)
        trend_factor = scipy.linalg.solve_triangular(factor, trend_covariance, lower=True).T
        # Entry (i, k) is for bin i, given the bins up to k.
        forecasts = np.cumsum(factor[:, :, None] * innovations, axis=1)
        trends = np.cumsum(trend_factor[:, :, None] * innovations, axis=1)
        explained_variances = np.cumsum(factor**2, axis=1)
        return HeldOutForecasts(
            errors=self._y[:, None] - forecasts,
            changes=trends - trends.diagonal().T,
            variances=explained_variances[:, -1:] - explained_variances,
        )

    def _build_covariance(self, variances: np.ndarray) -> np.ndarray:
        return np.einsum("c,cij->ij", variances, self._matrices) + self._fixed_covariance

    def _compute_trend_covariance(self, positions: np.ndarray) -> np.ndarray:
        matrices = _compute_trend_matrices(positions, self.series.positions)
        return np.tensordot(self._variances[: len(matrices)], matrices, 1) + _INTERCEPT_VARIANCE

    def _solve_system(self, variances: np.ndarray) -> float:
        """Solve with these `variances`, and return half the log determinant of the covariance."""
        factor = np.linalg.cholesky(self._build_covariance(variances))
        inverse_factor, _ = scipy.linalg.lapack.dtrtri(factor, lower=True)
        self._variances = variances
        self._precision = inverse_factor.T @ inverse_factor
        self._alpha = self._precision @ self._y
        return np.log(factor.diagonal()).sum()

    def _compute_loss(self, log_variances: np.ndarray) -> tuple[float, np.ndarray]:
        target_count = self._y.shape[1]
        half_log_determinant = self._solve_system(np.exp(log_variances))
        z_scores = (log_variances - self._log_medians) / _LOG_VARIANCE_STD
        squares = np.vdot(self._alpha, self._y) + z_scores @ z_scores
        covariance_gradient = (target_count * self._precision - self._alpha @ self._alpha.T) / 2
        gradient = self._variances * np.einsum("cij,ij->c", self._matrices, covariance_gradient)
        loss = target_count * half_log_determinant + squares / 2
        return float(loss), gradient + z_scores / _LOG_VARIANCE_STD

    def _fit_variances(self) -> None:
        """Take Newton steps with the average information, which need a fifth of L-BFGS's solves."""
        log_variances = np.log(self._variances)
        loss, gradient = self._compute_loss(log_variances)
        for _ in range(_MAX_ITERATIONS):
            effects = self._variances[:, None, None] * (self._matrices @ self._alpha)
            hessian = np.einsum("cit,dit->cd", effects, self._precision @ effects) / 2
            hessian += np.diag(gradient.clip(0) + _LOG_VARIANCE_STD**-2)
            step = -np.linalg.solve(hessian, gradient)
            step /= max(np.abs(step).max() / _MAX_STEP, 1)
            while -step @ gradient > _TOLERANCE:
                new_loss, new_gradient = self._compute_loss(log_variances + step)
                if new_loss < loss:
                    break
                step /= 2
            else:
                break
            log_variances, loss, gradient = log_variances + step, new_loss, new_gradient
        self._solve_system(np.exp(log_variances))

    def _add_shock(self) -> bool:
        """Give the least likely jump or spike its own variance, and return whether there is one."""
        bin_count, target_count = self._y.shape
        jumps = np.triu(np.ones((bin_count, bin_count)))[:, :-2]  # the bins before each jump
        shapes = np.hstack([jumps, np.eye(bin_count)])
        precisions = np.vecdot(self._precision @ shapes, shapes, axis=0)
        squared_sizes = (self._alpha.T @ shapes / precisions) ** 2
        chi_squares = precisions * squared_sizes.sum(axis=0)
        index = chi_squares.argmax()
        if chi_squares[index] < _MIN_SHOCK_CHI_SQUARE * target_count:
            return False
        shape = shapes[:, index]
        self._fixed_covariance += 4 * squared_sizes[:, index].mean() * np.outer(shape, shape)
        if index < jumps.shape[1]:  # such jumps may come again, as often
            self._jump_variance += squared_sizes[:, index]
        self._shock_count += 1
        self._solve_system(self._variances)
        return True


class HeldOutForecasts(NamedTuple):
    """Standardized forecasts. Entry (i, k) is for bin i, given the bins up to k < i.

    Attributes:
        errors: The values less their forecasts, of shape (bins, bins, targets).
        changes: The forecast change of the trend from bin k to bin i, of the same shape.
        variances: The variances of the errors under the model, of shape (bins, bins).
    """

    errors: np.ndarray
    changes: np.ndarray
    variances: np.ndarray


def _compute_variograms(distances: np.ndarray) -> np.ndarray:
    """Return half the variance of each trend term's change over the `distances`."""
    line = distances**2 / 2
    decaying_slope = distances + _SLOPE_DECAY_LENGTH * np.expm1(-distances / _SLOPE_DECAY_LENGTH)
    random_walk = distances / 2
    transient = -np.expm1(-distances / _TRANSIENT_LENGTH)
    return np.array([line, decaying_slope, random_walk, transient])


def _compute_trend_matrices(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the covariances (terms, a, b) of the trend terms' differences from position 0."""
    between = _compute_variograms(np.abs(a[:, None] - b))
    from_a, from_b = _compute_variograms(np.abs(a)), _compute_variograms(np.abs(b))
    return from_a[:, :, None] + from_b[:, None, :] - between


def _compute_spectra(series: Series) -> np.ndarray:
    """Return the harmonics' variances in a sinusoid, a continuous cycle and a rough one."""
    orders = series.orders
    return np.array([orders**-6.0, orders**-2.0, np.full(len(orders), 1 / orders.max())])


def _build_covariance_matrices(series: Series) -> np.ndarray:
    """Return the matrices of the trend, of the noise, and of any cycles and their drift."""
    positions, waves = series.positions, series.waves
    # Interactions with other columns act as noise that grows with the distance from the last bin.
    noise = [np.diag(1 / series.counts), np.diag(positions**2 / series.counts)]
    matrices = [*_compute_trend_matrices(positions, positions), *noise]
    if len(series.orders):
        cycles = [(spectrum * waves @ waves.conj().T).real for spectrum in _compute_spectra(series)]
        matrices += [*cycles, cycles[1] * np.minimum.outer(-positions, -positions)]
    return np.array(matrices)

"""The trends along time columns that model files of format 2 hold. A new fit has none."""

from dataclasses import dataclass

import numpy as np

# The kernel's time input saturates at this fraction of the training span beyond either bound.
_SATURATION_MARGIN = 0.02


@dataclass(frozen=True)
class Trend:
    """For each time column, a parabola between its bounds, continued by its tangents beyond them.

    With the time u rescaled to run from −1 to 1 between the bounds, the parabola is
    slopes · u + curvatures · (u² − ⅓). At a distance h in u beyond a bound, the extrapolation error
    has the variance drift_variances · h + slope_variances · h².

    Attributes:
        columns: Indices of the time columns, (m,).
        bounds: The first and last training time of each column, (m, 2).
        slopes: The linear coefficients, (m, targets).
        curvatures: The quadratic coefficients, (m, targets).
        drift_variances: The variance of the random walk per unit of u, (m, targets).
        slope_variances: The variance of the extrapolated slope, (m, targets).
    """

    columns: np.ndarray
    bounds: np.ndarray
    slopes: np.ndarray
    curvatures: np.ndarray
    drift_variances: np.ndarray
    slope_variances: np.ndarray

    @property
    def used_columns(self) -> np.ndarray:
        """Indices of the time columns with a nonzero slope or curvature for any target."""
        return self.columns[self.slopes.any(axis=1) | self.curvatures.any(axis=1)]

    @property
    def _spans(self) -> np.ndarray:
        return self.bounds[:, 1] - self.bounds[:, 0]

    def _rescale_times(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return u, and u clipped to [−1, 1], both (n, m)."""
        u = 2 * (X[:, self.columns] - self.bounds[:, 0]) / self._spans - 1
        return u, np.minimum(np.maximum(u, -1), 1)

    def __call__(self, X: np.ndarray) -> np.ndarray:
        """Return the trend at the rows of `X`, (n, d), with shape (n, targets)."""
        u, clipped_u = self._rescale_times(X)
        quadratic_basis = clipped_u * (2 * u - clipped_u) - 1 / 3
        return u @ self.slopes + quadratic_basis @ self.curvatures

    def compute_gradient(self, X: np.ndarray, target_weights: np.ndarray) -> np.ndarray:
        """Differentiate a weighted sum of the targets' trends with respect to the inputs.

        Args:
            X: The rows, (n, d).
            target_weights: The weight of each target at each row, (n, targets).

        Returns:
            For each row i, the gradient of Σ_t target_weights[i, t] · trend_t(X[i]), (n, d).
        """
        _, clipped_u = self._rescale_times(X)
        linear_part = target_weights @ self.slopes.T
        quadratic_part = 2 * clipped_u * (target_weights @ self.curvatures.T)
        gradient = np.zeros(X.shape)
        gradient[:, self.columns] = 2 * (linear_part + quadratic_part) / self._spans
        return gradient

    def saturate_inputs(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Limit the time columns smoothly to a small margin beyond their bounds.

        The kernel's components read the saturated rows. In a forecast, short-range effects then
        decay, and long-range effects keep their last value instead of reverting to the mean.

        Args:
            X: The rows, (n, d).

        Returns:
            The saturated rows, and each entry's derivative with respect to `X`, both (n, d).
        """
        times = X[:, self.columns]
        margins = _SATURATION_MARGIN * self._spans
        clipped_times = np.minimum(np.maximum(times, self.bounds[:, 0]), self.bounds[:, 1])
        saturation = np.tanh((times - clipped_times) / margins)
        saturated = X.copy()
        saturated[:, self.columns] = clipped_times + margins * saturation
        derivatives = np.ones(X.shape)
        derivatives[:, self.columns] = 1 - saturation**2
        return saturated, derivatives

    def compute_variance(self, X: np.ndarray) -> np.ndarray:
        """Return the extrapolation variance at the rows of `X`, (n, d), with shape (n, targets)."""
        u, clipped_u = self._rescale_times(X)
        horizons = np.abs(u - clipped_u).clip(max=1e50)  # The limit keeps the square finite.
        return horizons @ self.drift_variances + horizons**2 @ self.slope_variances

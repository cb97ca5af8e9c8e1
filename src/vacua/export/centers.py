"""Least squares onto a few kernel centers, whose positions are learned by variable projection."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg

from vacua import backends
from vacua.backends import Points
from vacua.kernels import Kernel

_LEARNING_RATE = 0.04  # as a fraction of an input's grid
_GRADIENT_DECAY = 0.8
_SQUARE_DECAY = 0.95
_MAX_STEP_COUNT = 30
_CENTER_STEP_BUDGET = 3000  # centers × steps
_MIN_BATCH_SIZE = 768
_BATCH_ROWS_PER_CENTER = 5
_RELATIVE_JITTER = 1e-14  # of the trace of the normal matrix


class CenterFit(NamedTuple):
    """The function Σ_j alpha[j] k(·, centers[j]), and its `residuals` at the fitted rows."""

    kernel: Kernel
    centers: np.ndarray
    alpha: np.ndarray
    residuals: np.ndarray


def build_normal_equations(
    design: np.ndarray, y: np.ndarray, weights: np.ndarray, penalty: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positive definite matrix and the right side of penalized least squares."""
    root_weights = np.sqrt(weights)[:, None]
    weighted_design = design * root_weights
    matrix = weighted_design.T @ weighted_design + penalty
    matrix[np.diag_indices_from(matrix)] += _RELATIVE_JITTER * matrix.trace()
    return matrix, weighted_design.T @ (root_weights * y)


@dataclass(frozen=True)
class CenterProblem:
    """Minimizes Σ_i weights[i] |y[i] − f(x_i)|² + ridge ‖f‖² over expansions f on a few centers.

    Attributes:
        kernel: The kernel, which stays fixed.
        points: The features of the x_i.
        y: The targets, of shape (rows, targets).
        weights: The rows' weights.
        ridge: The factor on the squared norm of f in the kernel's Hilbert space.
        candidates: Kernel inputs near the first of the rows, from which new centers are drawn.
        candidate_weights: Positive factors on their probabilities.
        grids: For each numeric kernel input by index, the values along which centers move.
    """

    kernel: Kernel
    points: Points
    y: np.ndarray
    weights: np.ndarray
    ridge: float
    candidates: np.ndarray
    candidate_weights: np.ndarray
    grids: dict[int, np.ndarray]

    def fit_centers(
        self, previous: CenterFit | None, center_count: int, rng: np.random.Generator
    ) -> CenterFit:
        """Return the best expansion on `center_count` centers, which start from `previous`."""
        centers = self.optimize_centers(self.add_centers(previous, center_count, rng), rng)
        alpha, residuals = self._solve_coefficients(
            self.kernel.transform_inputs(centers), slice(None)
        )
        return CenterFit(self.kernel, centers, alpha, residuals)

    def add_centers(
        self, previous: CenterFit | None, center_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return `center_count` centers: the `previous` ones, and more where its errors are."""
        centers = previous.centers if previous else self.candidates[:0]
        residuals = (previous.residuals if previous else self.y)[: len(self.candidates)]
        scores = self.candidate_weights * (np.linalg.norm(residuals, axis=1) + 1e-9)
        indices = rng.choice(
            len(scores), center_count - len(centers), replace=False, p=scores / scores.sum()
        )
        return np.vstack([centers, self.candidates[indices]])

    def optimize_centers(self, centers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the `centers` after some steps of Adam, each on a batch of rows."""
        step_count = int(np.clip(_CENTER_STEP_BUDGET // len(centers), 1, _MAX_STEP_COUNT))
        batch_size = max(_MIN_BATCH_SIZE, _BATCH_ROWS_PER_CENTER * len(centers))
        gradient_mean, square_mean = np.zeros((2, *centers.shape))
        for step in range(1, step_count + 1):
            gradient = self._compute_gradient(centers, rng.permutation(len(self.y))[:batch_size])
            gradient_mean += (1 - _GRADIENT_DECAY) * (gradient - gradient_mean)
            square_mean += (1 - _SQUARE_DECAY) * (gradient**2 - square_mean)
            deviation = np.sqrt(square_mean / (1 - _SQUARE_DECAY**step)) + 1e-300
            direction = gradient_mean / (1 - _GRADIENT_DECAY**step) / deviation
            learning_rate = _LEARNING_RATE * min(1, 2 * (step_count + 1 - step) / step_count)
            centers = self._move_centers(centers, -learning_rate * direction)
        return centers

    def _solve_coefficients(
        self, centers: Points, rows: np.ndarray | slice
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients that fit these `rows`, and the residuals there."""
        design = backends.compute_gram(self.points[rows], centers)
        penalty = self.ridge * backends.compute_gram(centers)
        matrix, right_side = build_normal_equations(
            design, self.y[rows], self.weights[rows], penalty
        )
        alpha = linalg.cho_solve(linalg.cho_factor(matrix), right_side)
        return alpha, self.y[rows] - design @ alpha

    def _compute_gradient(self, centers: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return half the gradient in the `centers` of the squared error at these `rows`."""
        center_points = self.kernel.transform_inputs(centers)
        alpha, residuals = self._solve_coefficients(center_points, rows)
        pair_weights = backends.make_outer_weights(alpha, -self.weights[rows, None] * residuals)
        gradients = backends.compute_feature_gradients(
            center_points, self.points[rows], pair_weights
        )
        return self.kernel.compute_gradient(centers, gradients)

    def _move_centers(self, centers: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the `centers` after `steps` in ranks, which suit skewed inputs too."""
        moved = centers.copy()
        for j, grid in self.grids.items():
            ranks = np.linspace(0, 1, len(grid))
            moved[:, j] = np.interp(
                np.interp(centers[:, j], grid, ranks) + steps[:, j], ranks, grid
            )
        return moved

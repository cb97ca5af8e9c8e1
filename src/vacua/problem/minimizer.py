"""The minimizer F: the kernel ridge regression function that attains J at one metric."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from vacua import backends
from vacua.backends import Points
from vacua.problem.arrays import from_real_columns, scale_rows, to_real_columns
from vacua.problem.validation import check_points
from vacua.solvers import ExactSolver


@dataclass(frozen=True)
class Minimizer:
    """The function F(x) = intercept + Σ α_i 𝒦(|U(x − x_i)|²) that attains J (Proposition 2.10).

    Call it on `X` of shape (m, d) to evaluate F. The result has shape (m,) or (m, targets), as y
    has.

    Attributes:
        U: The linear map, of shape (k, d), with Σ = UᵀU.
        centre: The point, of shape (d,), that is subtracted from each row before U is applied.
        alpha: The coefficients α, with the shape of y.
        intercept: The constant term, with the shape of one row of y. It is 0 unless the problem
            has an intercept.
        value: The objective J.
        solver: The solver that applies (M + λP⁻¹)⁻¹ to further right-hand sides. Its `points`
            are U(x_i − centre).
        iterations: The number of conjugate gradient iterations, or 0 for a direct solve.
        device: The device on which F is evaluated.
    """

    U: np.ndarray
    centre: np.ndarray
    alpha: np.ndarray
    intercept: np.ndarray
    value: float
    solver: ExactSolver
    iterations: int
    device: str

    @property
    def residuals(self) -> np.ndarray:
        """The residuals y − F(X) at the problem's rows, with the shape of y."""
        return scale_rows(self.alpha, self.solver.ridge)

    def transform_inputs(self, X: ArrayLike) -> Points:
        """Return the points U(x − centre) for the rows of `X`, which has shape (m, d)."""
        features = (check_points(X, len(self.centre)) - self.centre) @ self.U.T
        return Points(self.solver.points.terms, [features])

    def __call__(self, X: ArrayLike) -> np.ndarray:
        """Return F at each row of `X`, which has shape (m, d)."""
        query_points = self.transform_inputs(X)
        train_points = self.solver.points
        with backends.use_device(self.device):
            columns = backends.multiply_gram(
                query_points, train_points, to_real_columns(self.alpha)
            )
        return from_real_columns(columns, self.alpha) + self.intercept

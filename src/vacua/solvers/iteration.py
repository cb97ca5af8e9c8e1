"""The preconditioned conjugate gradient recurrence, for several right-hand sides at once."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import DTypeLike

type LinearMap = Callable[[np.ndarray], np.ndarray]


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator` / `denominator`, or 0 where that is not positive, as at convergence."""
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)


def iterate_conjugate_gradients(
    multiply: LinearMap, precondition: LinearMap, rhs: np.ndarray, dtype: DTypeLike = np.float64
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Solve Ax = `rhs` for a positive definite A, leaving the stopping rule to the caller.

    The iteration ends by itself only if rounding makes A appear indefinite, or a product overflows.

    Args:
        multiply: The product with A, on arrays of shape (n, k).
        precondition: The product with an approximation of A⁻¹, on arrays of shape (n, k).
        rhs: The right-hand sides, of shape (n, k).
        dtype: The dtype to which `multiply` rounds its argument.

    Yields:
        x and the residual `rhs` − Ax, both of shape (n, k): at x = 0, and then after each step.
    """
    x = np.zeros(rhs.shape)
    residual = rhs
    direction = np.zeros(rhs.shape)
    previous_squared_norm = np.zeros(rhs.shape[1])
    while True:
        yield x, residual
        preconditioned = precondition(residual)
        squared_norm = np.einsum("ij,ij->j", residual, preconditioned)
        direction = preconditioned + divide_or_zero(squared_norm, previous_squared_norm) * direction
        # Round as `multiply` does, so that x and the residual stay consistent.
        direction = direction.astype(dtype).astype(float)
        product = multiply(direction)
        curvature = np.einsum("ij,ij->j", direction, product)
        if not (curvature >= 0).all():  # also for NaN
            return
        step_size = divide_or_zero(squared_norm, curvature)
        x = x + step_size * direction
        residual = residual - step_size * product
        previous_squared_norm = squared_norm

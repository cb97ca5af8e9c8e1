"""Maximum a posteriori estimation of the few parameters of a calibrator."""

from collections.abc import Callable

import numpy as np
import scipy  # loads each submodule on first use

# Maps the parameters to the negative log posterior and its gradient.
type Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]


def minimize_in_box(
    objective: Objective, start: np.ndarray, radius: np.ndarray | float, sample_size: float
) -> np.ndarray:
    """Minimize a negative log posterior by L-BFGS-B.

    Args:
        objective: The function to minimize, with its gradient.
        start: The initial parameters, of shape (p,).
        radius: The maximum distance of each parameter from `start`.
        sample_size: The total weight of the rows. The objective is divided by it, so that the
            first step, which is the negative gradient, has a length of order 1.

    Returns:
        The parameters at a local minimum, of shape (p,).
    """

    divisor = max(sample_size, 1.0)

    def evaluate_per_row(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(parameters)
        return value / divisor, gradient / divisor

    result = scipy.optimize.minimize(
        evaluate_per_row,
        start,
        method="L-BFGS-B",
        jac=True,
        bounds=scipy.optimize.Bounds(start - radius, start + radius),
        options={"maxcor": 30, "ftol": 1e-12, "gtol": 1e-4 / divisor},
    )
    return result.x

"""J on a ray or a plane of metrics, over all the scales of the data, for plotting."""

from dataclasses import dataclass

import numpy as np

from vacua import backends
from vacua.landscape.sampling import subsample_problem
from vacua.landscape.space import SearchSpace
from vacua.problem import Problem

_MAX_RAY_ROWS = 1500
_MAX_PLANE_ROWS = 400
_RAY_GRID_SIZE = 60
_PLANE_GRID_SIZE = 25


@dataclass(frozen=True)
class RaySection:
    """`values` of J in `space`, at the multiples of one map that have these `length_scales`."""

    length_scales: np.ndarray
    values: np.ndarray
    space: SearchSpace


def compute_length_scale(space: SearchSpace, U: np.ndarray) -> float:
    """Return the shortest length scale of the map U, (rank, d), in `space`, or inf if U is 0.

    It is in the units of X if d = 1, and otherwise in standard deviations of X.
    """
    V = U if space.problem.d == 1 else U @ space.whitening.dual
    return float(space.kernel_length / np.linalg.norm(V, 2)) if V.any() else np.inf


def compute_ray_section(problem: Problem, U: np.ndarray | None = None) -> RaySection:
    """Return J on at most 1,500 rows of `problem`, along the ray through U, (rank, d).

    The default U is the whitening map.
    """
    with backends.limit_blas_threads():
        space = SearchSpace(subsample_problem(problem, _MAX_RAY_ROWS))
        if not space.dimension:
            return RaySection(np.array([1.0, 10.0]), np.full(2, problem.value(0)), space)
        if U is None:
            U = space.whitening.rows
        min_multiple, max_multiple = space.compute_ray_range(U)
        multiples = np.geomspace(min_multiple, max_multiple, _RAY_GRID_SIZE)
        if multiples[0] < 1 < multiples[-1]:
            multiples = np.sort(np.append(multiples, 1))
        values = [space.compute_value(multiple * U) for multiple in multiples]
    return RaySection(compute_length_scale(space, U) / multiples, np.array(values), space)


@dataclass(frozen=True)
class PlaneSection:
    """J on a grid of metrics Σ = 10^x a⊗a + 10^y b⊗b.

    Attributes:
        directions: The covectors a and b, (2, d).
        x: The grid's coordinates along a.
        y: The grid's coordinates along b.
        values: J, indexed by y and then x.
        velocities: The time derivatives of x and y in the gradient flow, (2, len(y), len(x)).
        dual: The dual of the whitening frame, (d, dimension).
    """

    directions: np.ndarray
    x: np.ndarray
    y: np.ndarray
    values: np.ndarray
    velocities: np.ndarray
    dual: np.ndarray

    def project_map(self, U: np.ndarray) -> tuple[float, float]:
        """Return the point (x, y) of the grid's rectangle that is nearest to UᵀU."""
        coefficients = (U @ self.dual) @ np.linalg.pinv(self.directions @ self.dual)
        x, y = np.log10(np.sum(coefficients**2, axis=0) + 1e-300)
        return float(x.clip(self.x[0], self.x[-1])), float(y.clip(self.y[0], self.y[-1]))


def compute_plane_section(problem: Problem, directions: np.ndarray) -> PlaneSection:
    """Return J on at most 400 rows of `problem`, on the plane of two `directions`, (2, d).

    Raises:
        ValueError: If the directions are not independent on the data.
    """
    with backends.limit_blas_threads():
        space = SearchSpace(subsample_problem(problem, _MAX_PLANE_ROWS))
        whitened_directions = directions @ space.whitening.dual
        stds = np.linalg.norm(whitened_directions, axis=1)
        if not stds.all() or np.linalg.matrix_rank(whitened_directions / stds[:, None]) < 2:
            raise ValueError("axes must give two different directions in which X varies.")
        log_ranges = 2 * np.log10([space.compute_ray_range(row[None]) for row in directions])
        x, y = np.linspace(log_ranges[:, 0], log_ranges[:, 1], _PLANE_GRID_SIZE).T
        values = np.empty((len(y), len(x)))
        log_velocities = np.empty((2, len(y), len(x)))
        for j, i in np.ndindex(values.shape):
            multiples = 10 ** (np.array([x[i], y[j]]) / 2)
            U = multiples[:, None] * directions
            values[j, i], gradient = space.compute_value_and_gradient(U, space.whitening)
            # The rows of V have the norms v = multiple · std, and d(log v)/dt = −(∂J/∂v)/v.
            derivatives = np.sum(gradient * whitened_directions, axis=1)
            log_velocities[:, j, i] = -derivatives / (multiples * stds**2)
    return PlaneSection(
        directions=directions,
        x=x,
        y=y,
        values=values,
        velocities=2 / np.log(10) * log_velocities,
        dual=space.whitening.dual,
    )

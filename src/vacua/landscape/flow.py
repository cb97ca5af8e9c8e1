"""The gradient flow of J on U, in coordinates where X has unit covariance."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.integrate import LSODA, RK45

from vacua import backends
from vacua.landscape.frames import Frame, compute_whitening_frame
from vacua.problem import Problem
from vacua.problem.metrics import resolve_linear_map

# Where the flow is stiff, LSODA evaluates a gradient for each entry of U, and stores them all.
_MAX_LSODA_ENTRIES = 1000


@dataclass(frozen=True)
class Trajectory:
    """The steps of a gradient flow.

    Attributes:
        times: The time of each step, (steps,), from 0.
        U: The map at each time, (steps, rank, d).
        values: J at each time, (steps,).
        converged: Whether the flow reached a stationary point.
    """

    times: np.ndarray
    U: np.ndarray
    values: np.ndarray
    converged: bool

    @property
    def sigmas(self) -> np.ndarray:
        """Σ = UᵀU at each time, (steps, d, d)."""
        return self.U.transpose(0, 2, 1) @ self.U


def gradient_flow(
    problem: Problem,
    sigma: ArrayLike | None = None,
    *,
    U: ArrayLike | None = None,
    time: float = np.inf,
    max_steps: int = 1000,
) -> Trajectory:
    """Integrate dU/dt = −(∂J/∂U) Cov(X)⁻¹.

    This is the Euclidean flow of U Cov(X)^½, so a linear change of X only changes its coordinates.
    The rank of U never grows along it.

    Args:
        problem: The problem that defines J.
        sigma: The initial Σ: a (d, d) matrix, a diagonal or a number. The default is Cov(X)⁻¹.
        U: The initial map, (rank, d), instead of `sigma`.
        time: The end time. By default the flow ends at a stationary point.
        max_steps: The maximum number of integration steps.

    Returns:
        The time, the map and J at the start and after each step.

    Raises:
        ValueError: If `time` is not positive.
    """
    if not time > 0:
        raise ValueError(f"time must be positive, not {time!r}.")
    with backends.limit_blas_threads():
        frame = compute_whitening_frame(problem)
        if sigma is None and U is None:
            initial_U = frame.rows
        else:
            initial_U = resolve_linear_map(sigma, U, problem.d)
        return _integrate_flow(problem, initial_U, frame, time, max_steps)


def _integrate_flow(
    problem: Problem, initial_U: np.ndarray, frame: Frame, end_time: float, max_steps: int
) -> Trajectory:
    """Integrate the Euclidean gradient flow of V = U · `frame.dual`."""
    initial_V = initial_U @ frame.dual

    def convert_to_map(state: np.ndarray) -> np.ndarray:
        return initial_U + (state.reshape(initial_V.shape) - initial_V) @ frame.rows

    def compute_velocity(_time: float, state: np.ndarray) -> np.ndarray:
        return -(problem.gradient(U=convert_to_map(state)) @ frame.rows.T).ravel()

    times = [0.0]
    maps = [initial_U]
    values = [problem.value(U=initial_U)]
    speed = float(np.linalg.norm(compute_velocity(0, initial_V))) if initial_V.size else 0.0
    if not speed:
        return Trajectory(np.array(times), np.array(maps), np.array(values), converged=True)

    initial_norm = float(np.linalg.norm(initial_V))
    integrator_class = LSODA if initial_V.size <= _MAX_LSODA_ENTRIES else RK45
    integrator = integrator_class(
        compute_velocity,
        t0=0,
        y0=initial_V.ravel(),
        t_bound=min(end_time, 1e300),
        first_step=min(end_time, 1e-3 * initial_norm / speed),
        rtol=1e-7,
        atol=1e-9 * initial_norm,
    )
    converged = False
    while integrator.status == "running" and len(times) <= max_steps:
        integrator.step()
        times.append(integrator.t)
        maps.append(convert_to_map(integrator.y))
        values.append(problem.value(U=maps[-1]))
        previous_speed = speed
        speed = float(np.linalg.norm(compute_velocity(0, integrator.y)))
        state_norm = max(float(np.linalg.norm(integrator.y)), 1)
        # A flow that is slow but accelerating is leaving a plateau.
        converged = bool(speed <= previous_speed and speed * state_norm <= 1e-7 * values[0])
        if converged and end_time == np.inf:
            break
    return Trajectory(np.array(times), np.array(maps), np.array(values), converged)

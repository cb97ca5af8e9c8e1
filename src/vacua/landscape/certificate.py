"""Numerical checks of the optimality conditions for a vacuum (Lemmas 5.2 and 5.3)."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator, eigsh

from vacua import backends
from vacua.landscape.frames import Frame, compute_principal_axes
from vacua.landscape.infinity import InfinityTest, PointAtInfinity
from vacua.landscape.space import SearchSpace
from vacua.landscape.variation import Blocks, compute_blocks
from vacua.problem import Problem
from vacua.problem.metrics import resolve_linear_map
from vacua.problem.population import refine_quadrature

TOLERANCE = 1e-4  # on gradients and curvatures, in a local frame and relative to J
_DIFFERENCE_STEP = 1e-5
_ROTATION_CURVATURE = 100.0  # assigned to rotations of U, and above any real curvature
_MAX_DENSE_HESSIAN_SIZE = 60


@dataclass(frozen=True)
class Certificate:
    """Numerical evidence for a vacuum.

    Derivatives are relative to J, per step that changes the kernel appreciably. A minimum over no
    directions is inf.

    Attributes:
        rank: The rank of Σ, or of Σ_W at infinity.
        stationarity: The largest absolute entry of the gradient along the stratum.
        curvature: The smallest eigenvalue of the Hessian on the stratum.
        normal_slope: The smallest directional derivative into the null space.
        blocks: The blocks of DJ. None where DJ diverges, and at infinity.
        infinity: At infinity, the result of `PointAtInfinity.test`. Otherwise None.
    """

    rank: int
    stationarity: float
    curvature: float
    normal_slope: float
    blocks: Blocks | None
    infinity: InfinityTest | None = None

    @property
    def necessary(self) -> bool:
        """Whether Lemma 5.2 holds, with no negative curvature and no descent from infinity."""
        if self.infinity is not None and not self.infinity.is_vacuum:
            return False
        min_derivative = min(self.curvature, self.normal_slope)
        return self.stationarity <= TOLERANCE and min_derivative >= -TOLERANCE

    @property
    def sufficient(self) -> bool:
        """Whether Lemma 5.3 holds: a strict minimum on the stratum, with J increasing off it."""
        return self.necessary and min(self.curvature, self.normal_slope) > TOLERANCE


def certify(
    problem: Problem,
    sigma: ArrayLike | None = None,
    *,
    U: ArrayLike | None = None,
    limit: PointAtInfinity | None = None,
) -> Certificate:
    """Check whether a point is a vacuum. This takes up to about a hundred gradients.

    Args:
        problem: The problem that defines J.
        sigma: Σ, as a (d, d) matrix, a diagonal or a number.
        U: A map, (rank, d), with Σ = UᵀU, instead of `sigma`.
        limit: A point at infinity, instead of `sigma` and `U`. The check is then of Σ_W on the
            decoupled problems, and of the sequences that approach the point.

    Returns:
        The first and second derivatives at the point, and whether they meet Lemmas 5.2 and 5.3.
    """
    with backends.limit_blas_threads():
        if limit is not None:
            space = SearchSpace(problem)
            diverging_rows = limit.approach()[len(limit.U) :]
            certificate, _ = _check_local_conditions(space, limit.U, diverging_rows)
            return replace(certificate, infinity=limit.test())
        U = resolve_linear_map(sigma, U, problem.d)
        problem = refine_quadrature(problem, U)
        space = SearchSpace(problem)
        certificate, reduced_U = _check_local_conditions(space, U, space.origin)
        if certificate.rank < problem.d and not np.isfinite(problem.kernel([0.0], order=1)[0]):
            return certificate  # DJ diverges
        return replace(certificate, blocks=compute_blocks(problem, reduced_U))


def _check_local_conditions(
    space: SearchSpace, U: np.ndarray, fixed_rows: np.ndarray
) -> tuple[Certificate, np.ndarray]:
    """Return a certificate without blocks, and U reduced to its exact rank.

    `fixed_rows` are appended to U, and held constant.
    """
    full_frame = space.compute_local_frame(np.vstack([U, fixed_rows]))
    free_axes = compute_principal_axes(fixed_rows, full_frame)[1][len(fixed_rows) :]
    frame = Frame(rows=free_axes @ full_frame.rows, dual=full_frame.dual @ free_axes.T)
    singular_values, axes = compute_principal_axes(U, frame)
    rank = int(np.sum(singular_values > 1e-9 * singular_values.max(initial=0)))
    V = singular_values[:rank, None] * axes[:rank]
    null_axes = axes[rank:]
    reduced_U = V @ frame.rows
    full_U = np.vstack([reduced_U, fixed_rows])
    value_scale = space.compute_value(full_U) or 1

    def compute_gradient(V: np.ndarray) -> np.ndarray:
        U = np.vstack([V @ frame.rows, fixed_rows])
        _, gradient = space.compute_value_and_gradient(U, frame)
        return gradient[:rank] / value_scale

    stationarity = 0.0
    curvature = np.inf
    if rank:
        stationarity = float(np.abs(compute_gradient(V)).max())
        curvature = _compute_min_curvature(compute_gradient, V)
    normal_derivative = np.inf
    if len(null_axes):
        variation = space.compute_first_variation(full_U, frame) / value_scale
        normal_derivative = float(np.linalg.eigvalsh(null_axes @ variation @ null_axes.T)[0])
    certificate = Certificate(
        rank=rank,
        stationarity=stationarity,
        curvature=curvature,
        normal_slope=normal_derivative,
        blocks=None,
    )
    return certificate, reduced_U


def _compute_min_curvature(
    compute_gradient: Callable[[np.ndarray], np.ndarray], V: np.ndarray
) -> float:
    """Return the Hessian's smallest eigenvalue at V, whose rows are orthogonal.

    Rotations of V leave J unchanged, so they are excluded.
    """
    squared_norms = np.sum(V**2, axis=1)

    def project_on_rotations(step: np.ndarray) -> np.ndarray:
        return (step @ V.T - V @ step.T) / np.add.outer(squared_norms, squared_norms) @ V

    def multiply_hessian(vector: np.ndarray) -> np.ndarray:
        rotation = project_on_rotations(vector.reshape(V.shape))
        step = _DIFFERENCE_STEP * (vector.reshape(V.shape) - rotation)
        product = (compute_gradient(V + step) - compute_gradient(V - step)) / (2 * _DIFFERENCE_STEP)
        return (product - project_on_rotations(product) + _ROTATION_CURVATURE * rotation).ravel()

    if V.size <= _MAX_DENSE_HESSIAN_SIZE:
        hessian = np.array([multiply_hessian(vector) for vector in np.eye(V.size)])
        return float(np.linalg.eigvalsh(hessian + hessian.T)[0] / 2)
    # LinearOperator.__new__ takes matvec, which the signature of __init__ omits.
    operator = LinearOperator(
        shape=(V.size, V.size),
        matvec=multiply_hessian,  # ty: ignore[unknown-argument]
        dtype=float,
    )
    initial_vector = np.random.default_rng(0).standard_normal(V.size)
    eigenvalues, _ = eigsh(operator, 1, which="SA", v0=initial_vector, ncv=40, tol=0.05)
    return float(eigenvalues[0])

"""Scale detectors (Definitions 7.1 to 7.4), tested by a numerical search of the neighborhood."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vacua import backends
from vacua.landscape.frames import Frame
from vacua.landscape.space import SearchSpace
from vacua.landscape.vacuum import Vacuum
from vacua.problem import Problem, factor_metric
from vacua.problem.population import refine_quadrature
from vacua.problem.validation import resolve_seed

_AXIS_START_COUNT = 4
_RANDOM_START_COUNT = 3
_INTERIOR_FRACTIONS = (0.05, 0.3, 0.6, 0.85, 1)  # of the segment from the center to a face
_MAX_ITERATIONS = 40
_VALUE_TOLERANCE = 1e-7  # in units of E|Y|²; J at a vacuum is no more accurate


@dataclass(frozen=True)
class Detection:
    """The result of searching a neighborhood.

    A failure comes with its counterexample and is certain. A pass is not a proof: the search may
    have missed a lower point.

    Attributes:
        gap: The smallest increase of J found on the boundary of the neighborhood, over E|Y|².
        witness: The Σ′ at which `gap` was found, (d, d).
        lower: A Σ′ of the neighborhood with a lower J than the center's, or None if none was found.
        evaluations: The number of evaluations of J and its gradient.
        method: How the result was obtained.
    """

    gap: float
    witness: np.ndarray
    lower: np.ndarray | None
    evaluations: int
    method: str = "numerical search"

    @property
    def epsilon(self) -> float:
        """The largest ε that the search did not refute, or 0. The true ε is no larger."""
        return max(self.gap, 0.0) if self.lower is None else 0.0

    def passes(self, epsilon: float) -> bool:
        """Return whether the search found no counterexample to `epsilon`, a positive number."""
        if not 0 < epsilon < np.inf:
            raise ValueError(f"epsilon must be a positive number, not {epsilon!r}.")
        return epsilon <= self.epsilon


class _Block(NamedTuple):
    """Columns of R whose singular values lie between two bounds."""

    columns: slice
    lower_bound: float
    upper_bound: float


class _Face(NamedTuple):
    """The points at which a block's largest or smallest singular value is at its bound."""

    block_index: int
    is_upper: bool


class _DescentResult(NamedTuple):
    value: float
    U: np.ndarray
    evaluation_count: int


class _Neighborhood:
    """The metrics Σ′ = (R · basis)ᵀ(R · basis), for a square R with a block on W′ and one on W.

    The definitions bound the singular values of the first block within Λ^±½, and those of the
    second by 1.
    """

    def __init__(self, problem: Problem, U: np.ndarray, Lambda: float, a: float) -> None:
        rank, d = U.shape
        null_basis = np.linalg.qr(U.T, mode="complete")[0][:, rank:].T
        self.space = SearchSpace(problem)
        self.basis = np.vstack([U, math.sqrt(a) * null_basis])
        self.center = np.diag(np.arange(d) < rank).astype(float)
        self.blocks: list[_Block] = []
        if rank:
            self.blocks.append(_Block(slice(0, rank), Lambda**-0.5, Lambda**0.5))
        if rank < d:
            self.blocks.append(_Block(slice(rank, d), 0.0, 1.0))
        self.faces = [_Face(index, is_upper=True) for index in range(len(self.blocks))]
        if rank:
            self.faces.append(_Face(0, is_upper=False))

    def project_point(self, R: np.ndarray, face: _Face | None) -> np.ndarray:
        """Return the projection of R, (d, d), on `face`, or on the neighborhood if that is None."""
        projected_blocks = []
        for index, block in enumerate(self.blocks):
            left, singular_values, right = np.linalg.svd(R[:, block.columns], full_matrices=False)
            singular_values = singular_values.clip(block.lower_bound, block.upper_bound)
            if face is not None and face.block_index == index:
                if face.is_upper:
                    singular_values[0] = block.upper_bound
                else:
                    singular_values[-1] = block.lower_bound
            projected_blocks.append(left * singular_values @ right)
        return np.hstack(projected_blocks)

    def make_face_starts(self, face: _Face, rng: np.random.Generator) -> list[np.ndarray]:
        """Return points R of `face`: its block at the bound in all directions, then in one."""
        block = self.blocks[face.block_index]
        columns = block.columns
        size = columns.stop - columns.start
        bound = block.upper_bound if face.is_upper else block.lower_bound
        projectors = [np.eye(size)]
        if size > 1:
            axis_indices = np.unique(np.linspace(0, size - 1, _AXIS_START_COUNT).astype(int))
            random_directions = rng.standard_normal((_RANDOM_START_COUNT, size))
            for direction in np.vstack([np.eye(size)[axis_indices], random_directions]):
                projectors.append(np.outer(direction, direction) / (direction @ direction))
        starts = []
        for projector in projectors:
            R = self.center.copy()
            R[columns, columns] += bound * projector - R[columns, columns] @ projector
            starts.append(R)
            if face.block_index > 0:  # a null direction may also tilt an existing row of U
                null_direction = projector[np.argmax(projector.diagonal())]
                for sign in (1, -1):
                    tilted_R = R.copy()
                    tilted_R[0, columns] = sign * 3 * null_direction
                    starts.append(tilted_R)
        return starts

    def minimize_from(self, R: np.ndarray, face: _Face | None) -> _DescentResult:
        """Minimize J on `face`, or on the neighborhood if that is None, starting from R.

        The method is projected gradient descent with Barzilai–Borwein step sizes.
        """
        space = self.space.copy_for_task()
        frame = Frame(rows=self.basis, dual=self.basis.T)
        R = self.project_point(R, face)
        value, gradient = space.compute_value_and_gradient(R @ self.basis, frame)
        evaluation_count = 1
        step_size = 0.3 / (np.linalg.norm(gradient) or 1)
        for _ in range(_MAX_ITERATIONS):
            step = self.project_point(R - step_size * gradient, face) - R
            if -np.sum(step * gradient) <= 1e-8 * value:
                break
            next_R = R + step
            next_value, next_gradient = space.compute_value_and_gradient(next_R @ self.basis, frame)
            evaluation_count += 1
            if next_value >= value:
                step_size /= 4
                continue
            curvature = np.sum(step * (next_gradient - gradient))
            step_size = np.sum(step**2) / curvature if curvature > 0 else 4 * step_size
            R = next_R
            value = next_value
            gradient = next_gradient
        return _DescentResult(value, R @ self.basis, evaluation_count)


def detect_scale(
    problem: Problem,
    sigma: ArrayLike | Vacuum,
    Lambda: float,
    a: float | None = None,
    random_state: int | np.random.Generator | None = 0,
) -> Detection:
    """Search 𝒩(Σ, Λ), or 𝒩(Σ, Λ, a) for a singular Σ, for the largest ε that makes Σ a detector.

    Args:
        problem: The problem that defines J.
        sigma: The center Σ: a finite vacuum, a (d, d) matrix, a diagonal or a number.
        Lambda: Λ, the factor within which Σ′ lies. It must be above 1.
        a: The bound on Σ′ in the null space, in the units of Σ. A singular Σ requires it.
        random_state: The seed or generator of the random starts.

    Returns:
        The lowest points found on the boundary and in the interior, and the ε that they leave.

    Raises:
        ValueError: If `sigma` is a vacuum at infinity, or `Lambda` or `a` is out of range.
    """
    if isinstance(sigma, Vacuum) and sigma.limit is not None:
        raise ValueError("sigma is a vacuum at infinity, where scale detectors are not defined.")
    if not 1 < Lambda < np.inf:
        raise ValueError(f"Lambda must be a finite number above 1, not {Lambda!r}.")
    U = sigma.U if isinstance(sigma, Vacuum) else factor_metric(sigma, problem.d)
    if len(U) < problem.d and (a is None or not 0 < a < np.inf):
        raise ValueError(
            f"sigma has rank {len(U)} of {problem.d}, so its neighborhood needs a positive `a`: "
            "the bound on Σ′ in the null space (Definition 7.3)."
        )
    rng = np.random.default_rng(resolve_seed(random_state))
    problem = refine_quadrature(problem, U)
    with backends.limit_blas_threads():
        neighborhood = _Neighborhood(problem, U, Lambda, a or 0)
        center_value = problem.value(U=U)
        boundary_results, interior_results = _search_neighborhood(neighborhood, rng)
    results = boundary_results + interior_results
    lowest_on_boundary = min(boundary_results, key=lambda result: result.value)
    lowest = min(results, key=lambda result: result.value)
    value_scale = problem.second_moment or 1
    is_below_center = lowest.value < center_value - _VALUE_TOLERANCE * value_scale
    return Detection(
        gap=(lowest_on_boundary.value - center_value) / value_scale,
        witness=lowest_on_boundary.U.T @ lowest_on_boundary.U,
        lower=lowest.U.T @ lowest.U if is_below_center else None,
        evaluations=sum(result.evaluation_count for result in results),
    )


def _search_neighborhood(
    neighborhood: _Neighborhood, rng: np.random.Generator
) -> tuple[list[_DescentResult], list[_DescentResult]]:
    """Return the results of the descents on the boundary, and of those in the interior."""
    starts: list[tuple[np.ndarray, _Face | None]] = []
    for face in neighborhood.faces:
        starts += [(R, face) for R in neighborhood.make_face_starts(face, rng)]
    boundary_count = len(starts)
    # Interior starts lie on the segment to each face, so that some are on each side of any barrier.
    for face in neighborhood.faces:
        R = neighborhood.make_face_starts(face, rng)[0]
        starts += [(t * R + (1 - t) * neighborhood.center, None) for t in _INTERIOR_FRACTIONS]

    def run_descent(start: tuple[np.ndarray, _Face | None]) -> _DescentResult:
        R, face = start
        return neighborhood.minimize_from(R, face)

    results = neighborhood.space.map_tasks(run_descent, starts)
    return results[:boundary_count], results[boundary_count:]

"""Points (W, Σ_W) at infinity: J there, its minimizer, and whether they are vacua."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from vacua import backends
from vacua.kernels.spectral import HypothesisError
from vacua.landscape.frames import compute_column_std, compute_whitening_frame
from vacua.landscape.sampling import subsample_problem
from vacua.landscape.space import (
    SearchSpace,
    compute_feature_gram,
    compute_kernel_length,
    make_points,
)
from vacua.problem import Problem
from vacua.problem.arrays import from_real_columns, sum_by_group, to_real_columns
from vacua.problem.metrics import factor_metric, resolve_linear_map
from vacua.problem.population import Population
from vacua.problem.validation import check_finite_array, check_points
from vacua.solvers.groups import split_rows_by_group

_ATOM_SPACING = 1e25  # between atoms, when their labels serve as a coordinate
_TIE_TOLERANCE = 1e-10  # in standard deviations
_MAX_TESTED_PAIRS = 24
_MAX_LIMIT_ROWS = 1500
_MIN_INTERACTION = 1e-3  # the kernel value above which two rows interact


def label_ties(X: np.ndarray, center: np.ndarray, U: np.ndarray) -> np.ndarray:
    """Return a label for each row of X, (n, d), shared by those that U maps to the same point.

    Points are compared up to rounding error, which grows with `center`, (d,). Each coordinate of U,
    (rank, d), must have a standard deviation of about 1 on X.
    """
    Z = (X - center) @ U.T
    tolerances = _TIE_TOLERANCE + 8 * np.finfo(float).eps * np.abs(U) @ np.abs(center)
    order = np.argsort(Z, axis=0)
    is_new_value = np.diff(np.take_along_axis(Z, order, axis=0), axis=0) > tolerances
    dense_ranks = np.zeros(Z.shape, int)
    np.put_along_axis(dense_ranks, order[1:], np.cumsum(is_new_value, axis=0), axis=0)
    return np.unique(dense_ranks, axis=0, return_inverse=True)[1].reshape(-1)


@dataclass(frozen=True)
class InfinityTest:
    """The result of a numerical search for a descent direction from a point at infinity.

    Attributes:
        is_vacuum: Whether none was found. That is evidence, and not a proof.
        escape: A finite U on the sequence found, along which J is below its limit, or None.
        approaches: The number of sequences tried.
    """

    is_vacuum: bool
    escape: np.ndarray | None
    approaches: int


class _Solution(NamedTuple):
    """J and the coefficients of its minimizer."""

    value: float
    alpha: np.ndarray
    intercept: np.ndarray


class PointAtInfinity:
    """The limit of metrics that tend to Σ_W on W and grow without bound on V/W (Definition 4.11).

    Rows of X whose difference lies in W form one atom of V/W.

    Args:
        problem: The problem that defines J.
        subspace: A basis of W in its rows, (dim W, d). By default W = 0.
        sigma: Σ_W in that basis: a (dim W, dim W) matrix, a diagonal or a number.

    Attributes:
        U: A factor of Σ_W in the coordinates of X, (rank, d).
        quotient: Coordinates on V/W within the span of the data, one a row.

    Raises:
        ValueError: If `subspace` is not a basis of a proper subspace, or `problem` is a population
            with a continuous part on V/W.
    """

    def __init__(
        self, problem: Problem, subspace: ArrayLike | None = None, sigma: ArrayLike = 0.0
    ) -> None:
        basis = check_finite_array("subspace", [] if subspace is None else subspace)
        basis = np.atleast_2d(basis) if basis.size else np.zeros((0, problem.d))
        if basis.ndim != 2 or basis.shape[1] != problem.d:
            raise ValueError(f"subspace has shape {basis.shape}, but X has {problem.d} columns.")
        dimension = len(basis)
        column_std = compute_column_std(problem.X, problem.weights)
        column_scales = np.where(column_std > 0, column_std, 1)
        standardized_basis = basis / column_scales
        norms = np.linalg.norm(standardized_basis, axis=1, keepdims=True)
        if (
            dimension >= problem.d
            or not norms.all()
            or np.linalg.matrix_rank(standardized_basis / norms) < dimension
        ):
            raise ValueError("subspace must have independent rows, fewer than X has columns.")
        factor = factor_metric(sigma, dimension) if dimension else np.zeros((0, 0))
        dual_basis = np.linalg.pinv(standardized_basis / norms).T / norms
        self.problem = problem
        self.subspace = basis
        self.sigma = factor.T @ factor
        self.U = factor @ dual_basis / column_scales
        self.quotient = _compute_quotient_map(problem, standardized_basis, column_scales)
        _require_atomic_quotient(problem, self.quotient)

    def __repr__(self) -> str:
        return f"PointAtInfinity(dim W={len(self.subspace)}, atoms={self.atoms.max() + 1})"

    def _label_atoms(self, X: np.ndarray) -> np.ndarray:
        """Return the index of the atom of each row of X."""
        if not len(self.subspace):
            return np.unique(X, axis=0, return_inverse=True)[1].reshape(-1)
        return label_ties(X, self.problem.center, self.quotient)

    @cached_property
    def atoms(self) -> np.ndarray:
        """The index of each row's atom, (n,)."""
        return self._label_atoms(self.problem.X)

    def _embed_rows(self, X: np.ndarray, atoms: np.ndarray) -> np.ndarray:
        """Return features whose kernel is that of Σ_W within atoms, and 0 between them."""
        return np.column_stack([(X - self.problem.center) @ self.U.T, _ATOM_SPACING * atoms])

    @cached_property
    def _solution(self) -> _Solution:
        """The solution of one problem whose kernel vanishes between atoms."""
        embedded = Problem.replace(self.problem, X=self._embed_rows(self.problem.X, self.atoms))
        minimizer = embedded.minimizer(U=1.0)
        return _Solution(minimizer.value, minimizer.alpha, minimizer.intercept)

    @property
    def value(self) -> float:
        """J at this point (Theorem 3.6)."""
        return self._solution.value if len(self.subspace) else self.problem.value_at_infinity()

    def decoupled(self) -> list[tuple[float, Problem]]:
        """Return each atom's probability pᵢ and the problem (24) on its rows, with λ/pᵢ for λ.

        `value` is Σ pᵢ · problemᵢ.value(U=self.U). The atoms share one intercept, which is
        subtracted from y here.
        """
        problem = self.problem
        y = problem.y - self._solution.intercept
        atom_problems = []
        for rows in split_rows_by_group(self.atoms):
            probability = float(problem.weights[rows].sum())
            atom_problem = Problem(
                problem.X[rows],
                y[rows],
                kernel=problem.kernel,
                lam=problem.lam / probability,
                weights=problem.weights[rows],
            )
            atom_problems.append((probability, atom_problem))
        return atom_problems

    def minimizer(self, X: ArrayLike) -> np.ndarray:
        """Evaluate the limit of the minimizer F (Theorem 3.14).

        Args:
            X: The query points, (m, d).

        Returns:
            One prediction for each point: the fit of its atom, or the intercept (0 if there is
            none) for a point in no atom.
        """
        problem = self.problem
        solution = self._solution
        all_rows = np.vstack([problem.X, check_points(X, problem.d)])
        points = make_points(problem, self._embed_rows(all_rows, self._label_atoms(all_rows)))
        predictions = backends.multiply_gram(
            points[problem.n :], points[: problem.n], to_real_columns(solution.alpha)
        )
        return from_real_columns(predictions, solution.alpha) + solution.intercept

    @property
    def single_atoms(self) -> bool:
        """Whether J is lowered mostly by atoms that any sample has, whatever its distribution.

        These are the atoms of up to dim W + 1 rows, since that many points always fit in one.
        """
        if isinstance(self.problem, Population):
            return False
        problem = self.problem
        y = to_real_columns(problem.y - self._solution.intercept)
        alpha = to_real_columns(self._solution.alpha)
        reductions = problem.weights * (y**2).sum(axis=1) - problem.lam * (y * alpha).sum(axis=1)
        is_single = np.bincount(self.atoms)[self.atoms] <= len(self.subspace) + 1
        return bool(is_single.all() or reductions[is_single].sum() > reductions[~is_single].sum())

    @cached_property
    def _pair_coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct points, centered, and Re(αᵢᾱⱼ) for each pair, or 0 within an atom."""
        problem = self.problem
        first_rows = np.unique(problem.atoms, return_index=True)[1]
        point_count = len(first_rows)
        backends.require_memory(
            24 * point_count**2, f"The potential of {point_count:,} points", "Use fewer rows."
        )
        alpha = to_real_columns(self._solution.alpha)
        point_alpha = sum_by_group(alpha, problem.atoms)
        point_atoms = self.atoms[first_rows]
        coefficients = point_alpha @ point_alpha.T
        coefficients[point_atoms[:, None] == point_atoms] = 0
        return problem.X_centered[first_rows], coefficients

    def potential(self, sigma: ArrayLike | None = None, *, U: ArrayLike | None = None) -> float:
        """Return −(λ/2) Σ Re(αᵢᾱⱼ) 𝒦(|xᵢ − xⱼ|²_Σ) over pairs in different atoms (Corollary 5.9).

        If Σ restricts to Σ_W, J(Σ) is at least `value` plus this, and equal to it to first order.

        Args:
            sigma: Σ, as a (d, d) matrix, a diagonal or a number.
            U: A map, (rank, d), with Σ = UᵀU, instead of `sigma`.
        """
        X, coefficients = self._pair_coefficients
        features = X @ resolve_linear_map(sigma, U, self.problem.d).T
        gram = compute_feature_gram(self.problem, features)
        return float(-self.problem.lam / 2 * np.vdot(coefficients, gram))

    def approach(self, level: float = 1e-13) -> np.ndarray:
        """Return a finite U that restricts to Σ_W, with a kernel ≤ `level` between atoms."""
        return self._separate_atoms(self.U, self.quotient, level)

    def _separate_atoms(self, U: np.ndarray, quotient: np.ndarray, level: float) -> np.ndarray:
        """Append `quotient` to U, scaled so that the closest atoms interact at `level`."""
        first_rows = np.unique(self.atoms, return_index=True)[1]
        if len(first_rows) < 2:
            return U
        Z = self.problem.X_centered[first_rows] @ quotient.T
        min_distance = max(KDTree(Z).query(Z, [2])[0].min(), 1e-16)
        kernel = self.problem.kernel
        separation = min(compute_kernel_length(kernel, level), 1e8 * compute_kernel_length(kernel))
        return np.vstack([U, quotient * separation / min_distance])

    def _iterate_approaches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the finite rows and the diverging rows of sequences that tend to this point.

        The first is isotropic. Each later one makes a pair with Re(αᵢᾱⱼ) > 0 the closest.
        """
        yield self.U, self.quotient
        if len(self.quotient) == 1 and not len(self.U):
            return
        X, coefficients = self._pair_coefficients
        pair_count = min(_MAX_TESTED_PAIRS, coefficients.size - 1)
        for pair in np.argpartition(-np.triu(coefficients).ravel(), pair_count)[:pair_count]:
            i, j = divmod(pair, len(X))
            if coefficients[i, j] <= 0:
                continue
            difference = X[i] - X[j]
            projection = self.quotient @ difference
            pair_direction = projection @ self.quotient / (projection @ projection)
            # Both shears map the pair's difference to 0.
            sheared_U = self.U - np.outer(self.U @ difference, pair_direction)
            sheared_quotient = self.quotient - np.outer(projection, pair_direction)
            yield sheared_U, np.vstack([pair_direction, 1e4 * sheared_quotient])

    def test(self) -> InfinityTest:
        """Search for a sequence that tends to this point with J below its limit (Definition 5.1).

        Along each sequence, the asymptotic sign of the potential decides. Σ_W is held fixed:
        whether it is a minimum on W depends on the decoupled problems.

        Returns:
            Whether the point passed, and a finite U on the sequence if it did not.
        """
        X, coefficients = self._pair_coefficients
        approach_count = 0
        for U, quotient in self._iterate_approaches():
            approach_count += 1
            distant_U = self._separate_atoms(U, quotient, 1e-100)
            terms = coefficients * compute_feature_gram(self.problem, X @ distant_U.T)
            if terms.sum() > 1e-8 * np.abs(terms).sum():
                escape = self._separate_atoms(U, quotient, 0.05)
                return InfinityTest(is_vacuum=False, escape=escape, approaches=approach_count)
        return InfinityTest(is_vacuum=True, escape=None, approaches=approach_count)


def _compute_quotient_map(
    problem: Problem, standardized_basis: np.ndarray, column_scales: np.ndarray
) -> np.ndarray:
    """Return coordinates on V/W within the span of the data, one a row, in the units of X."""
    data_span = compute_whitening_frame(problem).rows * column_scales
    data_span = data_span / np.linalg.norm(data_span, axis=1, keepdims=True)
    orthonormal_basis = np.linalg.qr(standardized_basis.T)[0]
    complement = data_span - data_span @ orthonormal_basis @ orthonormal_basis.T
    _, singular_values, axes = np.linalg.svd(complement, full_matrices=False)
    return axes[singular_values > 1e-8] / column_scales


def _require_atomic_quotient(problem: Problem, quotient: np.ndarray) -> None:
    """Raise HypothesisError if `problem` is a population with a continuous part on V/W."""
    if not isinstance(problem, Population):
        return
    if any(np.any(np.abs(factor @ quotient.T) > _TIE_TOLERANCE) for factor in problem.law.factors):
        raise HypothesisError(
            "problem.law has a continuous part on V/W, which its quadrature nodes would turn into "
            "atoms. Use problem.value_at_infinity(), or a sample."
        )


def find_limit_point(space: SearchSpace, U: np.ndarray) -> PointAtInfinity | None:
    """Return the point at infinity that is near U, (rank, d), in `space`.

    Its W is the span of the pairs that still interact under U. The result is None if they span all
    of V, or if a population has no such point.
    """
    sample = subsample_problem(space.problem, _MAX_LIMIT_ROWS)
    interacts = compute_feature_gram(sample, sample.X_centered @ U.T) > _MIN_INTERACTION
    Z = sample.X_centered @ space.whitening.rows.T
    neighbor_means = interacts.astype(float) @ Z / interacts.sum(axis=1, keepdims=True)
    _, singular_values, axes = np.linalg.svd(Z - neighbor_means, full_matrices=False)
    subspace = axes[singular_values > _TIE_TOLERANCE] @ space.whitening.dual.T
    if len(subspace) == space.dimension:
        return None
    _, singular_values, axes = np.linalg.svd(U @ subspace.T, full_matrices=False)
    restricted_U = (singular_values[:, None] * axes)[singular_values > 1e-3 * space.kernel_length]
    try:
        return PointAtInfinity(space.source, subspace, restricted_U.T @ restricted_U)
    except HypothesisError:
        return None

"""The blocks of the first variation DJ at a boundary point (Section 5.1.2)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vacua import backends
from vacua.backends import Points
from vacua.landscape.frames import compute_column_std
from vacua.landscape.infinity import label_ties
from vacua.problem import Problem
from vacua.problem.arrays import sum_by_group, to_real_columns
from vacua.problem.pairwise import compute_pair_moment
from vacua.problem.validation import check_finite_array


class DirectionalTerms(NamedTuple):
    """The derivative of J into a null direction, `total`, and the three terms that sum to it."""

    total: float
    linear: float
    suppressing: float
    cross: float


@dataclass(frozen=True)
class Blocks:
    """DJ = `tangent` + `mixed` + `normal`, where `normal` = `linear` + `suppressing` + `cross`.

    Each block has shape (d, d). W is the null space of Σ, and W′ its complement.

    Attributes:
        tangent: The Sym²W′ part.
        mixed: The W⊗W′ part.
        normal: The Sym²W part.
        linear: The linear signal (43), which lowers J when a direction is added.
        suppressing: The term (42), which raises J when a direction is added.
        cross: The cross term, which carries the quadratic signal.
        conditioned: Whether the terms condition on X_W′, as the paper's do. That requires every row
            to be tied with another in X_W′. Otherwise they take the form that they have under the
            hypotheses of Lemma 5.8, with X_W minus its linear regression on X_W′, and have the same
            sum at a stationary point.
    """

    tangent: np.ndarray
    mixed: np.ndarray
    normal: np.ndarray
    linear: np.ndarray
    suppressing: np.ndarray
    cross: np.ndarray
    conditioned: bool

    def along(self, direction: int | ArrayLike) -> DirectionalTerms:
        """Return the terms of ⟨DJ, ω⊗ω⟩, where ω is the part of `direction` in W.

        Args:
            direction: A column index, or a covector of shape (d,).

        Raises:
            ValueError: If the index is out of range, or the covector has another shape.
        """
        d = len(self.normal)
        if isinstance(direction, int | np.integer):
            if not -d <= direction < d:
                raise ValueError(f"There is no column {direction}: X has {d} columns.")
            direction = np.eye(d)[direction]
        omega = check_finite_array("direction", direction)
        if omega.shape != (d,):
            raise ValueError(f"direction has shape {omega.shape}, but X has {d} columns.")
        return DirectionalTerms(
            total=float(omega @ self.normal @ omega),
            linear=float(omega @ self.linear @ omega),
            suppressing=float(omega @ self.suppressing @ omega),
            cross=float(omega @ self.cross @ omega),
        )


class _NormalTerms(NamedTuple):
    """The three terms of the normal block, each (d, d)."""

    linear: np.ndarray
    suppressing: np.ndarray
    cross: np.ndarray


def compute_blocks(problem: Problem, U: np.ndarray) -> Blocks:
    """Return the blocks of DJ for `problem` at U, (rank, d), whose rows must be independent."""
    minimizer = problem.minimizer(U=U)
    points = minimizer.solver.points
    alpha = to_real_columns(minimizer.alpha)
    X = problem.X_centered
    null_basis = np.linalg.qr(U.T, mode="complete")[0][:, len(U) :]
    null_projector = null_basis @ null_basis.T
    range_projector = np.eye(problem.d) - null_projector

    DJ = _compute_variation_term(problem, points, alpha, X)
    mixed_half = null_projector @ DJ @ range_projector
    normal = null_projector @ DJ @ null_projector
    X_W = X @ null_projector
    features = X @ U.T
    standardized_U = U / compute_column_std(features, problem.weights)[:, None]
    atoms = label_ties(problem.X, problem.center, standardized_U)
    conditioned = bool(np.bincount(atoms).min() > 1)
    if conditioned:
        terms = _compute_conditioned_terms(problem, points, alpha, X_W, atoms, normal)
    else:
        terms = _compute_regression_terms(problem, points, alpha, X_W, features)
    return Blocks(
        tangent=range_projector @ DJ @ range_projector,
        mixed=mixed_half + mixed_half.T,
        normal=normal,
        linear=terms.linear,
        suppressing=terms.suppressing,
        cross=terms.cross,
        conditioned=conditioned,
    )


def _compute_variation_term(
    problem: Problem, points: Points, alpha: np.ndarray, X: np.ndarray
) -> np.ndarray:
    """Return −(λ/2) Σ ⟨αᵢ, αⱼ⟩ 𝒦′ᵢⱼ (xᵢ − xⱼ)(xᵢ − xⱼ)ᵀ, with 𝒦′ evaluated on `points`."""
    return -problem.lam / 2 * compute_pair_moment(points, X, lambda rows: alpha[rows] @ alpha.T)


def _compute_conditioned_terms(
    problem: Problem,
    points: Points,
    alpha: np.ndarray,
    X_W: np.ndarray,
    atoms: np.ndarray,
    normal: np.ndarray,
) -> _NormalTerms:
    """Return the paper's terms, which split α into its mean on each atom and the remainder."""
    atom_means = sum_by_group(alpha, atoms) / np.bincount(atoms, problem.weights)[:, None]
    alpha_0 = problem.weights[:, None] * atom_means[atoms]
    suppressing = _compute_variation_term(problem, points, alpha_0, X_W)
    linear = _compute_variation_term(problem, points, alpha - alpha_0, X_W)
    return _NormalTerms(linear, suppressing, cross=normal - linear - suppressing)


def _compute_regression_terms(
    problem: Problem, points: Points, alpha: np.ndarray, X_W: np.ndarray, features: np.ndarray
) -> _NormalTerms:
    """Return the terms under Lemma 5.8, on the residuals of regressing `X_W` on `features`."""
    design = np.column_stack([np.ones(problem.n), features])
    sqrt_weights = np.sqrt(problem.weights)[:, None]
    coefficients = np.linalg.lstsq(sqrt_weights * design, sqrt_weights * X_W)[0]
    residuals = X_W - design @ coefficients

    def multiply_derivative_gram(columns: np.ndarray) -> np.ndarray:
        return backends.multiply_gram(points, points, columns, 1)

    # (w − w′)⊗(w − w′) has a part in w⊗w′, which is the linear signal, and a part in w⊗w.
    linear = np.zeros((problem.d, problem.d))
    for signal in alpha.T[:, :, None] * residuals:
        linear += problem.lam * signal.T @ multiply_derivative_gram(signal)
    row_coefficients = -problem.lam * np.sum(alpha * multiply_derivative_gram(alpha), axis=1)
    suppressing = row_coefficients.sum() * (problem.weights * residuals.T) @ residuals
    cross = (row_coefficients * residuals.T) @ residuals - suppressing
    return _NormalTerms(linear, suppressing, cross)

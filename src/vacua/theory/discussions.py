"""The procedures that the paper suggests: eigenvalue levels, partitions of unity, and refitting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import null_space

from vacua.kernels.spectral import HypothesisError
from vacua.problem import Minimizer, Problem, factor_metric
from vacua.problem.arrays import scale_rows
from vacua.problem.validation import check_finite_array
from vacua.theory.base import align_with_rows, encode_labels


class Level(NamedTuple):
    """A group of k eigenvalues of Σ with similar magnitudes.

    Attributes:
        eigenvalues: Shape (k,), in decreasing order.
        directions: The eigenvectors as rows, of shape (k, d).
    """

    eigenvalues: np.ndarray
    directions: np.ndarray


def hierarchy(sigma: ArrayLike, gap: float = 100.0) -> list[Level]:
    """Group the eigenvalues of Σ by magnitude (Section 3.6, item 4).

    Args:
        sigma: The metric Σ, as a matrix of shape (d, d) or a diagonal of shape (d,).
        gap: A new level starts wherever an eigenvalue is more than `gap` times the next.

    Returns:
        The levels in decreasing order. The null space, if there is one, is the last.
    """
    if not gap > 1:
        raise ValueError(f"gap is a ratio of eigenvalues and must be above 1, not {gap!r}.")
    d = len(np.atleast_1d(check_finite_array("sigma", sigma)))
    _, singular_values, directions = np.linalg.svd(factor_metric(sigma, d))
    eigenvalues = np.append(singular_values**2, np.zeros(d - len(singular_values)))
    level_starts = np.flatnonzero(eigenvalues[:-1] > gap * eigenvalues[1:]) + 1
    level_indices = np.split(np.arange(d), level_starts)
    return [Level(eigenvalues[indices], directions[indices]) for indices in level_indices]


@dataclass(frozen=True, repr=False)
class PartitionFit:
    """The function F = Σ Fᵢ, where Fᵢ is fitted to φᵢY with its own metric.

    Call it on `X` of shape (m, d) to evaluate F.

    Attributes:
        problems: For each part, the problem with the target φᵢY.
        sigmas: For each part, its metric.
        parts: For each part, its minimizer Fᵢ.
    """

    problems: list[Problem]
    sigmas: list[ArrayLike]
    parts: list[Minimizer]

    def __call__(self, X: ArrayLike) -> np.ndarray:
        """Return F at each row of `X`, with shape (m,) or (m, targets)."""
        return np.sum([F(X) for F in self.parts], axis=0)

    @property
    def residuals(self) -> np.ndarray:
        """The residuals Y − F(X) at the problem's rows, with the shape of y."""
        return np.sum([F.residuals for F in self.parts], axis=0)


def fit_partition(
    problem: Problem,
    partition: ArrayLike | Callable[[np.ndarray], ArrayLike],
    metrics: Sequence[ArrayLike] | Callable[[Problem], ArrayLike],
) -> PartitionFit:
    """Split Y by a partition of unity, and fit each part with its own Σ (Section 3.6, item 6).

    Args:
        problem: A sample or a population.
        partition: A label per row, of shape (n,), or the values of the functions φᵢ, of shape
            (n, parts), or a function from X to either.
        metrics: One Σ per part, or a function from a part's problem to its Σ, such as
            `lambda part: find_vacua(part)[0].sigma`.

    Returns:
        The sum of the parts' minimizers.

    Raises:
        HypothesisError: If the φᵢ are negative or do not sum to 1 at each row.
    """
    memberships = _check_partition(problem, partition)
    problems = [problem.replace(y=scale_rows(problem.y, column)) for column in memberships.T]
    if callable(metrics):
        select_metric = cast("Callable[[Problem], ArrayLike]", metrics)
        sigmas = [select_metric(part) for part in problems]
    elif len(metrics) == len(problems):
        sigmas = list(metrics)
    else:
        raise ValueError(f"partition has {len(problems)} parts, but metrics has {len(metrics)}.")
    minimizers = [part.minimizer(sigma) for part, sigma in zip(problems, sigmas, strict=True)]
    return PartitionFit(problems, sigmas, minimizers)


def _check_partition(
    problem: Problem, partition: ArrayLike | Callable[[np.ndarray], ArrayLike]
) -> np.ndarray:
    """Return the values of a valid partition of unity at the rows, with shape (n, parts)."""
    values = np.asarray(partition(problem.X) if callable(partition) else partition)
    if values.ndim == 1:
        distinct_labels, label_indices = encode_labels(problem, values)
        values = label_indices[:, None] == np.arange(len(distinct_labels))
    memberships = check_finite_array("partition", align_with_rows(problem, values, "partition"))
    if (
        memberships.ndim != 2
        or memberships.min() < 0
        or not np.allclose(memberships.sum(axis=1), 1, rtol=0, atol=1e-9)
    ):
        raise HypothesisError("A partition of unity must be non-negative and sum to 1 at each row.")
    return memberships


class Refit(NamedTuple):
    """The result of `refit_residuals`: the first fit, and the candidate secondary variables.

    Attributes:
        primary: The fit Y₀ on the primary variables.
        problem: The problem with the target Y − Y₀.
        directions: Rows that span the null space of Σ, of shape (d − rank, d).
        slopes: The directional derivative of the new problem's J along each row of `directions`,
            in increasing order. A negative one marks a variable that the new problem would select.
    """

    primary: Minimizer
    problem: Problem
    directions: np.ndarray
    slopes: np.ndarray


def refit_residuals(problem: Problem, sigma: ArrayLike, lam: float | None = None) -> Refit:
    """Estimate Y₀ = E[Y | UX], and replace Y by the residual Y − Y₀ (Section 5.1.3, item 4).

    Args:
        problem: A sample or a population.
        sigma: The metric Σ = UᵀU, whose range holds the primary variables.
        lam: The regularization of the minimizer that estimates Y₀. The default is a hundredth of
            the problem's λ, because any primary signal that remains masks the secondary one.

    Returns:
        The first fit, the residual problem, and the derivatives of its J in the null space of Σ.
    """
    if lam is None:
        lam = problem.lam / 100
    primary = problem.replace(lam=lam).minimizer(sigma)
    residual_problem = problem.replace(y=primary.residuals)
    null_basis = null_space(primary.U, rcond=0)
    null_gradient = null_basis.T @ residual_problem.gradient(sigma) @ null_basis
    eigenvalues, eigenvectors = np.linalg.eigh(null_gradient)
    return Refit(
        primary=primary,
        problem=residual_problem,
        directions=(null_basis @ eigenvectors).T,
        slopes=eigenvalues,
    )

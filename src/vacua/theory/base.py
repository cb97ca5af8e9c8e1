"""The `Bound` type that the results return, and the argument handling that they share."""

import warnings
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from vacua.backends import Points
from vacua.kernels import Term
from vacua.kernels.spectral import HypothesisError
from vacua.problem import Problem, factor_metric
from vacua.problem.population import Population

_RELATIVE_TOLERANCE = 1e-10
_MAX_KERNEL_MEAN_ERROR = 0.02  # above this, treating a population's nodes as atoms warns


@dataclass(frozen=True)
class Bound:
    """Both sides of an inequality: `quantity` `relation` `bound`.

    Its truth value is `holds`.

    Attributes:
        result: The name of the statement in the paper, such as "Lemma 2.3".
        quantity: The left side.
        bound: The right side.
        relation: "≤" or "≥".
        scale: The magnitude of the numbers from which the sides were computed, which sets the
            tolerance for rounding.
        error: The estimated error of a `quantity` that comes from quadrature.
    """

    result: str
    quantity: float
    bound: float
    relation: Literal["≤", "≥"] = "≤"
    scale: float = field(default=0.0, compare=False)
    error: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "quantity", float(self.quantity))
        object.__setattr__(self, "bound", float(self.bound))

    @property
    def slack(self) -> float:
        """The margin by which the inequality holds. It is negative if the inequality fails."""
        if self.relation == "≤":
            return self.bound - self.quantity
        return self.quantity - self.bound

    @property
    def holds(self) -> bool:
        """Whether the inequality holds, to within `error` + 1e-10 · max(`scale`, |`quantity`|)."""
        tolerance = _RELATIVE_TOLERANCE * max(self.scale, abs(self.quantity))
        return bool(self.slack + self.error >= -tolerance)

    def __bool__(self) -> bool:
        return self.holds

    def __repr__(self) -> str:
        suffix = "" if self.holds else " FAILS"
        return f"<{self.result}: {self.quantity:.4g} {self.relation} {self.bound:.4g}{suffix}>"


def to_atomic_problem(problem: Problem, *sigmas: ArrayLike) -> Problem:
    """Return the weighted rows on which the results are exact.

    Args:
        problem: A sample, which is returned unchanged, or a population, whose nodes are returned.
        *sigmas: The metrics that the caller will use. Each one at which a population's nodes do
            not resolve the kernel causes a warning.

    Raises:
        HypothesisError: If `problem` has an intercept.
    """
    if problem.intercept:
        raise HypothesisError(
            "The paper's results assume no intercept. Center y, and pass intercept=False."
        )
    if not isinstance(problem, Population):
        return problem
    for sigma in sigmas:
        corrections, kernel_means = problem.stretch(factor_metric(sigma, problem.d), problem.X)
        absolute_errors = np.abs(kernel_means / corrections**2 - kernel_means)
        relative_error = problem.weights @ (absolute_errors / (problem.lam + kernel_means))
        if relative_error > _MAX_KERNEL_MEAN_ERROR:
            warnings.warn(
                f"The quadrature error of the kernel mean is {relative_error:.0%} at this sigma, "
                "so the result describes the nodes as atoms and not the population. Raise `nodes`.",
                stacklevel=3,
            )
    return problem.atomic


def compute_features(problem: Problem, sigma: ArrayLike, X: np.ndarray | None = None) -> np.ndarray:
    """Return U(x − center), of shape (m, rank of `sigma`), for `X` or else the `problem`'s rows."""
    rows = problem.X if X is None else X
    return (rows - problem.center) @ factor_metric(sigma, problem.d).T


def build_points(problem: Problem, sigma: ArrayLike, X: np.ndarray | None = None) -> Points:
    """Return `compute_features(problem, sigma, X)` as points under the problem's kernel."""
    return Points([Term(problem.kernel)], [compute_features(problem, sigma, X)])


def align_with_rows(problem: Problem, values: ArrayLike, name: str) -> np.ndarray:
    """Return `values` with one entry per row of `problem`.

    Args:
        problem: The problem, which has dropped its rows of weight zero.
        values: One entry per row, with or without those rows.
        name: The argument's name, for error messages.
    """
    array = np.atleast_1d(values)
    if len(array) == len(problem.positive_weight_mask):
        return array[problem.positive_weight_mask]
    if len(array) != problem.n:
        raise ValueError(f"The problem has {problem.n} rows, but {name} has {len(array)}.")
    return array


def encode_labels(problem: Problem, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct `labels`, and the index among them for each row of `problem`."""
    array = align_with_rows(problem, labels, "labels")
    # NaN is the only value that differs from itself.
    if array.ndim != 1 or any(label is None or label != label for label in array.tolist()):
        raise ValueError("labels must give each row one value, with none missing.")
    return np.unique(array, return_inverse=True)

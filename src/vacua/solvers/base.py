"""The interface of the linear solvers, and the rules that choose their floating-point precision."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import DTypeLike

from vacua.backends import Points
from vacua.solvers.blocks import RowBlock
from vacua.solvers.expansion import Expansion

# The smallest ridge, relative to k(x, x), with which a factorization in each dtype is reliable.
FLOAT32_JITTER = 1e-5
FLOAT64_JITTER = 1e-11
_FLOAT32_SUMMATION_ERROR = 3e-7  # times √rows: the same limit for float32 sums over the rows


class ConvergenceError(np.linalg.LinAlgError):
    """A solve did not reach its tolerance, or its matrix could not be factorized."""


class ConvergenceWarning(UserWarning):
    """Reweighted least squares did not reach its tolerance, so the fit is approximate."""


def select_factorization_dtype(jitter: float, relative_noise: float = 0.0) -> DTypeLike:
    """Return the dtype for a factorization whose diagonal has `jitter` · k(x, x) added.

    `relative_noise` is the smallest noise variance over k(x, x). A hundredth of it counts as
    jitter, which is accurate enough for learning and comparing kernels.
    """
    return np.float32 if jitter + relative_noise / 100 >= FLOAT32_JITTER else np.float64


def select_summation_dtype(relative_noise: float, row_count: float) -> DTypeLike:
    """Return the dtype for sums over `row_count` rows with a ridge of `relative_noise` · k(x, x).

    Rounding perturbs a Gram matrix's eigenvalues in proportion to √rows, and the ridge must exceed
    that perturbation.
    """
    if relative_noise > _FLOAT32_SUMMATION_ERROR * row_count**0.5:
        return np.float32
    return np.float64


def run_with_float64_fallback[Result](
    solve: Callable[[DTypeLike], Result], dtype: DTypeLike
) -> Result:
    """Return `solve(dtype)`, or `solve(np.float64)` if float32 raises a `ConvergenceError`."""
    if dtype is np.float32:
        with suppress(ConvergenceError):
            return solve(dtype)
    return solve(np.float64)


@dataclass(frozen=True)
class Solution:
    """The result of a linear solve, with its status.

    Attributes:
        coefficients: α, of shape (n, k).
        converged: Whether the solve reached its tolerance.
        iterations: The number of iterations, which is 0 for a direct solve.
        residual: The norm of the residual, relative to that of the right-hand side.
    """

    coefficients: np.ndarray
    converged: bool = True
    iterations: int = 0
    residual: float = 0.0

    def require_convergence(self) -> Self:
        """Return this solution, or raise `ConvergenceError` if it has not converged."""
        if not self.converged:
            raise ConvergenceError(
                f"The solve stopped at a relative residual of {self.residual:.1e} after "
                f"{self.iterations} iterations. Raise lam, or pass solver='cholesky'."
            )
        return self


class StreamedRows(Protocol):
    """Additional training rows that are not in memory."""

    @property
    def effective_row_count(self) -> float:
        """The total weight of the rows, in units of a typical row's weight."""

    def create_block_reducer(self, centers: Points, /) -> Callable[..., np.ndarray]:
        """Return a function that maps (f, *arguments) to the sum of f(block, *arguments).

        The sum is over `RowBlock`s that have these `centers` and together hold all the rows.
        """

    def sample_block(self, row_count: int, centers: Points, /) -> RowBlock:
        """Load at most `row_count` random rows into memory, as a block with these `centers`."""


class LinearSolver(ABC):
    """Kernel ridge regression on a set of points, with and without its trailing holdout rows.

    Args:
        points: The n training rows, transformed by the kernel.
        ridge: The noise variance of each row, of shape (n,).
        tolerance: The relative residual at which conjugate gradients stop.
        holdout_count: The number of trailing rows that `fit` also predicts from the others.
        streamed: Additional rows that are not in memory. Only approximate solvers use them.
        report_progress: Called with the completed fraction of the solve.

    Attributes:
        name: The value of the estimators' `solver` option that selects this solver.
        jitter: The smallest ridge, relative to k(x, x), that a kernel for this solver should have.
        train_count: The number of rows before the holdout.
    """

    name: ClassVar[str]
    jitter: ClassVar[float] = FLOAT64_JITTER

    def __init__(
        self,
        points: Points,
        ridge: np.ndarray,
        tolerance: float = 1e-11,
        holdout_count: int = 0,
        streamed: StreamedRows | None = None,
        report_progress: Callable[[float], Any] = lambda fraction: None,
    ) -> None:
        self.points = points
        self.ridge = ridge
        self.tolerance = tolerance
        self.train_count = len(points) - holdout_count
        self.streamed = streamed
        self.report_progress = report_progress
        self._precompute_factors()

    @classmethod
    def select_dtype(
        cls, sample_points: Points, ridge: np.ndarray, jitter: float, row_count: float
    ) -> DTypeLike:
        """Choose the dtype in which to try the solve first.

        Args:
            sample_points: A random sample of the rows, transformed by the kernel.
            ridge: The noise variance of every row that is in memory.
            jitter: The kernel's jitter, relative to k(x, x).
            row_count: The effective number of rows, including streamed ones.

        Returns:
            `np.float32` or `np.float64`.
        """
        return select_summation_dtype(np.median(ridge) / sample_points.variance, row_count)

    @abstractmethod
    def _precompute_factors(self) -> None:
        """Compute the factorization or the preconditioner, which do not depend on the targets."""

    @abstractmethod
    def fit(self, y: np.ndarray) -> tuple[Expansion, np.ndarray]:
        """Fit the targets `y`, of shape (n, k).

        Returns:
            The function that is fitted to all rows, and the predictions at the holdout rows from a
            fit without them, of shape (`holdout_count`, k).
        """


class ExactSolver(LinearSolver):
    """A solver that applies (K + diag(ridge))⁻¹ to any number of right-hand sides."""

    @abstractmethod
    def solve(self, rhs: np.ndarray) -> Solution:
        """Return the solution α, of shape (n, k), for real right-hand sides `rhs` of that shape."""

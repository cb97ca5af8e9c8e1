"""A vacuum in the units of a table's columns: its directions, and its lengths with their ranges."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vacua import backends
from vacua.landscape.frames import compute_column_std, compute_leading_signs
from vacua.landscape.space import SearchSpace, compute_kernel_length
from vacua.landscape.vacuum import Vacuum
from vacua.problem import Problem
from vacua.problem.arrays import to_real_columns

_LOG_FACTORS = 0.15 * 2 ** np.arange(6)  # the changes of a length that are tried, up to 120 times


@dataclass(frozen=True)
class Scale:
    """A vacuum in the units of the selected columns.

    Attributes:
        vacuum: The vacuum.
        explained: 1 − J/J(0) in `vacuum.problem`.
        directions: A unit row for each rank, (rank, columns), strongest first.
        lengths: The distance along each direction at which the kernel falls to 1/e, (rank,).
        column_lengths: That distance for a change in one column alone, (columns,). It is inf if the
            column is unused, and 0 if it splits the rows into separate groups.
        shares: Each column's relative importance, (columns,), independent of units. They sum to 1.
        lam: The λ at which the vacuum was found.
        gain: The fraction of the target's variance that it adds to the other scales on holdout
            rows.
    """

    vacuum: Vacuum
    explained: float
    directions: np.ndarray
    lengths: np.ndarray
    column_lengths: np.ndarray
    shares: np.ndarray
    lam: float
    gain: float

    @cached_property
    def length_ranges(self) -> np.ndarray:
        """An approximate 95% confidence interval of each of the `lengths`, (rank, 2)."""
        U = self.directions * compute_kernel_length(self.vacuum.problem.kernel)
        masks = np.eye(len(U), dtype=bool)[:, :, None]
        factors = _compute_length_factors(self.vacuum.problem, U / self.lengths[:, None], masks)
        return self.lengths[:, None] * factors

    @cached_property
    def column_length_ranges(self) -> np.ndarray:
        """The same for `column_lengths`, (columns, 2). A length of 0 or inf is both its ends."""
        ranges = np.column_stack([self.column_lengths, self.column_lengths])
        is_finite = (self.column_lengths > 0) & np.isfinite(self.column_lengths)
        masks = np.eye(len(ranges), dtype=bool)[is_finite]
        ranges[is_finite] *= _compute_length_factors(self.vacuum.problem, self.vacuum.U, masks)
        return ranges


def make_scale(vacuum: Vacuum, gain: float) -> Scale:
    """Return the directions, length scales and column importances of `vacuum`."""
    space = SearchSpace(vacuum.problem)
    U = vacuum.U
    local_std = _compute_local_std(space, U)
    rotation, _, _ = np.linalg.svd(U * local_std, full_matrices=False)
    rotated_U = rotation.T @ U
    rotated_U *= compute_leading_signs(rotated_U * local_std)[:, None]
    row_norms = np.linalg.norm(rotated_U, axis=1)
    column_lengths, shares = compute_column_lengths(vacuum)
    return Scale(
        vacuum=vacuum,
        explained=1 - vacuum.value / space.compute_value(space.origin),
        directions=rotated_U / row_norms[:, None],
        lengths=space.kernel_length / row_norms,
        column_lengths=column_lengths,
        shares=shares,
        lam=vacuum.problem.lam,
        gain=gain,
    )


def compute_column_lengths(vacuum: Vacuum) -> tuple[np.ndarray, np.ndarray]:
    """Return the `column_lengths` and the `shares` of a `Scale`, for a nonzero `vacuum`."""
    problem = vacuum.problem
    space = SearchSpace(problem)
    column_norms = np.linalg.norm(vacuum.U, axis=0)
    local_std = _compute_local_std(space, vacuum.U)
    importances = np.minimum(column_norms * local_std, 4 * space.kernel_length) ** 2
    with np.errstate(divide="ignore"):
        column_lengths = np.where(importances > 1e-20, space.kernel_length / column_norms, np.inf)
    if vacuum.limit is not None:
        column_std = compute_column_std(problem.X, problem.weights)
        separates_atoms = np.linalg.norm(vacuum.limit.quotient, axis=0) * column_std > 1e-6
        column_lengths[separates_atoms] = 0
    return column_lengths, importances / importances.sum()


def _compute_local_std(space: SearchSpace, U: np.ndarray) -> np.ndarray:
    """Return how much each column varies among rows within a few lengths of each other under U."""
    differences = space.sample_pair_differences(U / 4)
    local_std = np.sqrt(np.sum(differences**2, axis=0) / max(len(differences), 1))
    column_std = compute_column_std(space.source.X, space.source.weights)
    return np.where(local_std > 0, local_std, column_std)


@backends.with_single_blas_thread
def _compute_length_factors(problem: Problem, U: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Return the factors by which lengths can change while J rises by under one standard error.

    The derivative of J in a row's weight is half the row's squared residual, which gives the
    standard error of a difference of J. Near a minimum that difference is quadratic and its
    standard error is linear, so the interval is that of two standard errors of the length.

    Args:
        problem: The problem that defines J.
        U: A local minimum of J, (rank, d).
        masks: For each length, the entries of `U` that are inversely proportional to it. Each mask
            broadcasts against `U`.

    Returns:
        The smallest and the largest factor, (masks, 2). They are 0 and inf if J sets no limit.
    """

    def compute_losses(U: np.ndarray) -> tuple[float, np.ndarray]:
        minimizer = problem.minimizer(U=U)
        return minimizer.value, np.sum(to_real_columns(minimizer.residuals) ** 2, axis=1) / 2

    minimum, minimum_losses = compute_losses(U)

    def find_log_factor(mask: np.ndarray, sign: int) -> float:
        previous_log_factor = previous_z = 0.0
        for log_factor in sign * _LOG_FACTORS:
            value, losses = compute_losses(np.where(mask, U / np.exp(log_factor), U))
            changes = losses - minimum_losses
            standard_error = np.linalg.norm(problem.weights * (changes - problem.weights @ changes))
            z = (value - minimum) / max(float(standard_error), 1e-9 * minimum)
            if z > 1:
                return float(np.interp(1, [previous_z, z], [previous_log_factor, log_factor]))
            previous_log_factor, previous_z = log_factor, z
        return sign * np.inf

    log_factors = [[find_log_factor(mask, -1), find_log_factor(mask, 1)] for mask in masks]
    return np.exp(np.reshape(log_factors, (-1, 2)))

"""The choice of a linear solver, from its name, the row count and the kernel."""

import numpy as np

from vacua import backends
from vacua.backends import Points
from vacua.solvers.base import ExactSolver, LinearSolver
from vacua.solvers.cholesky import Cholesky
from vacua.solvers.conjugate_gradients import ConjugateGradients
from vacua.solvers.local_experts import LocalExperts
from vacua.solvers.nystrom import Nystrom, estimate_fine_scale_variance, has_fine_scale

MAX_CHOLESKY_ROWS = 4200  # above this, conjugate gradients reach a fit's tolerance sooner
MIN_NYSTROM_ROWS = 18_000  # above this, a kernel with no fine scale is solved sooner on centers
MIN_LOW_RANK_ROWS = 2000  # above this, so is an additive kernel
_MAX_LOW_RANK_VARIANCE = 0.002  # that the centers leave unexplained, relative to the ridge
MAX_EXACT_ROWS = 60_000

_EXACT_SOLVERS: dict[str, type[ExactSolver]] = {
    Cholesky.name: Cholesky,
    ConjugateGradients.name: ConjugateGradients,
}
# In the order of the row counts that they suit.
SOLVERS: dict[str, type[LinearSolver]] = {
    **_EXACT_SOLVERS,
    Nystrom.name: Nystrom,
    LocalExperts.name: LocalExperts,
}


def check_solver_name(name: str) -> None:
    """Raise ValueError unless `name` is "auto" or a key of `SOLVERS`."""
    valid_names = ["auto", *SOLVERS]
    if name not in valid_names:
        raise ValueError(f"solver must be one of {valid_names}, not {name!r}.")


def choose_solver(name: str, row_count: int, max_cholesky_rows: int = 8000) -> type[ExactSolver]:
    """Return the exact solver called `name`.

    For "auto" that is Cholesky if `row_count` is at most `max_cholesky_rows` and the matrix fits
    in memory twice, and otherwise conjugate gradients.
    """
    if name == "auto":
        if row_count > max_cholesky_rows:
            return ConjugateGradients
        fits_in_memory = row_count <= 2000 or 16 * row_count**2 < backends.get_free_memory()
        return Cholesky if fits_in_memory else ConjugateGradients
    if name not in _EXACT_SOLVERS:
        raise ValueError(f"solver must be one of {['auto', *_EXACT_SOLVERS]}, not {name!r}.")
    return _EXACT_SOLVERS[name]


def choose_for_fit(name: str, row_count: int, is_streamed: bool = False) -> type[LinearSolver]:
    """Return the solver called `name` or, for "auto", the one that suits `row_count` rows.

    If `is_streamed`, there are further rows that are not in memory.
    """
    check_solver_name(name)
    if name != "auto":
        return SOLVERS[name]
    if is_streamed or row_count > MAX_EXACT_ROWS:
        return LocalExperts
    return choose_solver(name, row_count, MAX_CHOLESKY_ROWS)


def choose_for_update(name: str, row_count: int) -> type[LinearSolver]:
    """Return the solver called `name`, unless `row_count` is over twice what it suits."""
    suitable_name = choose_for_fit("auto", row_count // 2).name
    return SOLVERS[max(name, suitable_name, key=list(SOLVERS).index)]


def choose_for_kernel(
    method: type[LinearSolver], sample_points: Points, ridge: np.ndarray
) -> type[LinearSolver]:
    """Return `method`, or local experts if they solve this kernel as accurately and sooner.

    `sample_points` are the first rows' points, and `ridge` has an entry for every row.
    """
    if method is not ConjugateGradients or len(ridge) <= MIN_NYSTROM_ROWS:
        return method
    if has_fine_scale(estimate_fine_scale_variance(sample_points), ridge):
        return method
    return LocalExperts


def has_low_rank(sample_points: Points, ridge: np.ndarray) -> bool:
    """Return whether a few centers represent the kernel at `sample_points`, beside `ridge`."""
    unexplained_variance = estimate_fine_scale_variance(sample_points)
    return bool(unexplained_variance < _MAX_LOW_RANK_VARIANCE * np.median(ridge))

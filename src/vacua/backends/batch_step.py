"""One training step: everything that is quadratic in a batch, on the current backend."""

from collections.abc import Sequence

from vacua.backends.devices import get_backend
from vacua.backends.objectives import BatchObjective, BatchStep, SolvedBatch

__all__ = ["BatchObjective", "BatchStep", "SolvedBatch", "run_steps"]


def run_steps(steps: Sequence[BatchStep]) -> None:
    """Set the outputs of each of the independent `steps`.

    Raises:
        LinAlgError: If the matrix A of a step is not positive definite.
    """
    get_backend().run_steps(steps)

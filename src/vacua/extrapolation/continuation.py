"""What is added to a prediction beyond one end of one column's range, as tables."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

# The distances beyond the end, as fractions of the range, at which a continuation is tabulated.
HORIZONS = np.append(0, np.geomspace(1e-3, 1e3, 73))
PHASES = np.arange(256) / 256  # the same for a cycle, as fractions of its period


class Boundary(NamedTuple):
    """One end of the range of a kernel input.

    Attributes:
        column: The index of the kernel input.
        edge: Its value at this end.
        span: The length of its range, which is negative at the lower end.
        margin: The fraction of the range by which the kernels' input may pass the edge.
    """

    column: int
    edge: float
    span: float
    margin: float

    @property
    def limit(self) -> float:
        """The value at which the kernels' input is clipped."""
        return self.edge + self.margin * self.span

    def compute_horizons(self, X: np.ndarray) -> np.ndarray:
        """Return each row's distance beyond the edge, as a fraction of the range."""
        return (X[:, self.column] - self.edge) / self.span


@dataclass(frozen=True)
class Continuation:
    """The difference between the targets beyond a boundary and the predictions at its limit.

    Attributes:
        is_multiplicative: For each target, whether the difference is that of the logarithms.
            Otherwise it is in the target's own units.
        trends: The difference without its cycles, of shape (`HORIZONS`, targets).
        variances: Its variance, of the same shape.
        periods: The period of each cycle, as a fraction of the range.
        cycles: Their values, of shape (periods, `PHASES`, targets).
    """

    is_multiplicative: np.ndarray
    trends: np.ndarray
    variances: np.ndarray
    periods: np.ndarray
    cycles: np.ndarray

    @classmethod
    def create_flat(cls, target_count: int, periods: np.ndarray) -> Self:
        """Return the continuation that adds nothing, with tables for cycles of these `periods`."""
        trends, variances = np.zeros((2, len(HORIZONS), target_count))
        cycles = np.zeros((len(periods), len(PHASES), target_count))
        return cls(np.zeros(target_count, bool), trends, variances, periods, cycles)

    def assign_targets(self, targets: np.ndarray, part: Continuation) -> None:
        """Overwrite the tables of these `targets` with a `part` that has the same periods."""
        self.is_multiplicative[targets] = part.is_multiplicative
        self.trends[:, targets] = part.trends
        self.variances[:, targets] = part.variances
        self.cycles[:, :, targets] = part.cycles

    def compute_differences(self, horizons: np.ndarray, margin: float) -> np.ndarray:
        """Return the differences (rows, targets). Within the `margin`, kernels follow the trend."""
        trends = _interpolate_table(np.maximum(horizons, margin), HORIZONS, self.trends)
        return trends + evaluate_cycles(horizons, self.periods, self.cycles)

    def compute_variances(self, horizons: np.ndarray) -> np.ndarray:
        """Return the variances of the differences at `horizons`, as (rows, targets)."""
        return _interpolate_table(horizons, HORIZONS, self.variances)


def evaluate_cycles(horizons: np.ndarray, periods: np.ndarray, cycles: np.ndarray) -> np.ndarray:
    """Return the sum (rows, targets) of the `cycles`, which are as in `Continuation`."""
    total = np.zeros((len(horizons), cycles.shape[2]))
    for period, cycle in zip(periods, cycles, strict=True):
        total += _interpolate_table(horizons / period, PHASES, cycle, period=1)
    return total


def _interpolate_table(
    x: np.ndarray, knots: np.ndarray, table: np.ndarray, period: float | None = None
) -> np.ndarray:
    return np.column_stack([np.interp(x, knots, values, period=period) for values in table.T])

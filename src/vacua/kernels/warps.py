"""Increasing, piecewise linear transforms of individual input columns."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Warp:
    """A piecewise linear function for each of some columns, extrapolated linearly at both ends.

    Attributes:
        columns: Indices of the warped columns, (m,).
        knots: The inputs at the breakpoints, (m, knots). Each row increases and is padded with inf.
        values: The outputs at the breakpoints, (m, knots).

    Raises:
        ValueError: If the shapes disagree, a column has fewer than two finite knots, or a column
            index is negative.
    """

    columns: np.ndarray
    knots: np.ndarray
    values: np.ndarray
    piece_counts: np.ndarray = field(init=False, repr=False)

    def __post_init__(self) -> None:
        knots = np.ascontiguousarray(self.knots, float)
        values = np.ascontiguousarray(self.values, float)
        piece_counts = np.isfinite(knots).sum(axis=1) - 1
        if knots.shape != values.shape or len(knots) != len(self.columns):
            raise ValueError(
                f"A warp's knots and values must both have shape ({len(self.columns)}, knots), "
                f"not {knots.shape} and {values.shape}."
            )
        if (piece_counts < 1).any():
            raise ValueError("A warp needs at least two knots that are finite for each column.")
        if (self.columns < 0).any():
            raise ValueError(f"A warp's columns must be nonnegative indices, not {self.columns}.")
        object.__setattr__(self, "knots", knots)
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "piece_counts", piece_counts)

    def piece_of(self, located: np.ndarray) -> np.ndarray:
        """Return the index of the linear piece that contains each entry of `located`, (n, m).

        `located` holds fractional knot indices, as `backends.points.locate_on_knots` returns them.
        Entries beyond the outer knots belong to the first or the last piece.
        """
        return located.clip(0, self.piece_counts - 1).astype(int)

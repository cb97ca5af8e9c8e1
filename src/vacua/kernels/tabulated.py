"""A radial profile that is defined by piecewise polynomial tables."""

from dataclasses import dataclass
from typing import override

import numpy as np

from vacua.backends.profile_tables import BITS, NODES, OCTAVES, PIECES, get_profile_table
from vacua.kernels.profiles import Profile


@dataclass(frozen=True, eq=False)
class Tabulated(Profile):
    """A profile that is known only by its tables. A model file stores a custom profile this way.

    Attributes:
        values: The polynomial coefficients of 𝒦 on each piece, as `get_profile_table` gives them.
        derivatives: Those of 𝒦′.
    """

    values: np.ndarray
    derivatives: np.ndarray

    def __post_init__(self) -> None:
        if not self.values.shape == self.derivatives.shape == (PIECES + 1, NODES):
            raise ValueError(
                f"A profile's tables have the wrong shape: values and derivatives must be "
                f"{(PIECES + 1, NODES)}, not {self.values.shape} and {self.derivatives.shape}."
            )

    @property
    def stored_tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The tables of orders 0 and 1, which a backend uses without interpolating again."""
        return self.values, self.derivatives

    @classmethod
    def from_profile(cls, profile: Profile) -> Tabulated:
        """Return the tables of `profile` and of its derivative."""
        return cls(get_profile_table(profile, 0), get_profile_table(profile, 1))

    @override
    def value(self, r: np.ndarray) -> np.ndarray:
        return _evaluate_table(self.values, r)

    @override
    def derivative(self, r: np.ndarray) -> np.ndarray:
        return _evaluate_table(self.derivatives, r)


def _evaluate_table(coefficients: np.ndarray, r: np.ndarray) -> np.ndarray:
    """Evaluate the polynomial of the piece that contains each r. An octave has 2^BITS pieces."""
    mantissa, exponent = np.frexp(np.minimum(r, 2.0**OCTAVES * (1 - 1e-15)))
    piece_in_octave, fraction_of_piece = np.divmod((2 * mantissa - 1) * 2**BITS, 1)
    pieces = (exponent - 1 + OCTAVES) * 2**BITS + piece_in_octave
    # The table's last row applies to all r below the first octave.
    table_rows = np.where(r < 2.0**-OCTAVES, PIECES, pieces).astype(int)
    piece_coefficients = coefficients.T[:, table_rows]
    return np.polynomial.polynomial.polyval(
        2 * fraction_of_piece - 1, piece_coefficients, tensor=False
    )

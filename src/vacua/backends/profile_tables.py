"""Tabulates any smooth profile as piecewise polynomials, which compiled code can evaluate.

Each octave of r from 2^−OCTAVES to 2^OCTAVES is split into 2^BITS pieces, so the exponent and the
leading mantissa bits of a float64 index its piece. Completely monotone profiles are accurate to
about 1e-14.
"""

import weakref

import numpy as np

from vacua.backends.terms import ProfileLike

OCTAVES = 200
BITS = 4
NODES = 8  # interpolation nodes, and so coefficients, in each piece
PIECES = 2 * OCTAVES * 2**BITS

MIN_DISTANCE = 2.0**-OCTAVES  # a smaller r counts as 0
MAX_DISTANCE = 2.0**OCTAVES * (1 - 1e-15)  # a larger r is clipped
OFFSET_BITS = 52 - BITS  # the low bits of a float64, which give its offset within its piece
FIRST_PIECE_BITS = (1023 - OCTAVES) << BITS  # the other bits of MIN_DISTANCE

_FLUSH_TO_ZERO = 1e-130  # the square of a smaller value would be close to subnormal
_MAX_INTERPOLATION_ERROR = 1e-9

# By the id of the profile, which need not be hashable, and then by derivative order.
_table_cache: dict[int, dict[int, np.ndarray]] = {}


def get_profile_table(profile: ProfileLike, order: int) -> np.ndarray:
    """Return the table of the derivative of this `order`, cached for as long as `profile` lives.

    A profile with the attribute `stored_tables` supplies its own tables, by order.

    Returns:
        (PIECES + 1, NODES): each piece's coefficients in u ∈ [−1, 1], and then a row for r = 0.

    Raises:
        ValueError: If the profile is not finite or not smooth for r > 0, or if 𝒦(0) is not 1.
    """
    stored_tables = getattr(profile, "stored_tables", ())
    if order < len(stored_tables):
        return stored_tables[order]
    if id(profile) not in _table_cache:
        _table_cache[id(profile)] = {}
        weakref.finalize(profile, _table_cache.pop, id(profile), None)
    tables = _table_cache[id(profile)]
    if order not in tables:
        tables[order] = _interpolate_profile(profile, order)
    return tables[order]


def _interpolate_profile(profile: ProfileLike, order: int) -> np.ndarray:
    """Interpolate each piece at Chebyshev nodes, and check the result at its midpoint."""
    octave, piece = np.divmod(np.arange(PIECES)[:, None], 2**BITS)
    nodes = np.polynomial.chebyshev.chebpts1(NODES)
    u = np.append(nodes, 0.0)
    r = np.ldexp(1 + (piece + (u + 1) / 2) / 2**BITS, octave - OCTAVES)
    with np.errstate(all="ignore"):
        values = np.array(profile(r.ravel(), order), float).reshape(r.shape)
        value_at_zero = float(profile(np.zeros(1), order)[0])

    name = type(profile).__name__ + "′" * order
    is_finite = np.isfinite(values)
    if not is_finite.all():
        raise ValueError(f"The profile {name} is not finite at r = {r[~is_finite][0]:g}.")
    if order == 0 and not abs(value_at_zero - 1) < 1e-12:
        raise ValueError(f"A profile must have 𝒦(0) = 1, and {name} has {value_at_zero}.")

    values[np.abs(values) < _FLUSH_TO_ZERO] = 0
    midpoint_values = values[:, -1:]
    deviations = (values - midpoint_values)[:, :-1]
    coefficients = np.linalg.solve(np.vander(nodes, increasing=True), deviations.T).T
    midpoint_errors = np.abs(coefficients[:, 0])
    if order == 0 and midpoint_errors.max() > _MAX_INTERPOLATION_ERROR:
        raise ValueError(
            f"The profile {name} is not smooth near r = {r[midpoint_errors.argmax(), -1]:.3g}. "
            "Profiles must be smooth for r > 0, as every completely monotone one is."
        )
    coefficients[:, :1] += midpoint_values

    zero_row = np.zeros((1, NODES))
    if np.isfinite(value_at_zero):
        zero_row[0, 0] = value_at_zero
    return np.ascontiguousarray(np.vstack([coefficients, zero_row]))

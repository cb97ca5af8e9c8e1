"""Plane waves exp(2πi⟨x, ω⟩) and their sums, at many points and frequencies."""

import numpy as np

from vacua.problem.arrays import from_real_columns, to_real_columns
from vacua.problem.pairwise import map_row_blocks


def compute_plane_waves(points: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Compute the real and imaginary parts of exp(2πi⟨x, ω⟩).

    Both come from t = tan(θ/2), as cos θ = 2 / (1 + t²) − 1 and sin θ = 2t / (1 + t²). That is
    much faster than a complex exponential.

    Args:
        points: The points x, of shape (n, d).
        frequencies: The frequencies ω, of shape (m, d).

    Returns:
        The cosines and the sines, stacked in an array of shape (n, 2, m).
    """
    half_angles = np.dot(points, frequencies.T)
    half_angles -= np.rint(half_angles)
    half_angles *= np.pi
    tangents = np.tan(half_angles, out=half_angles)

    scale = tangents * tangents
    scale += 1
    np.divide(2, scale, out=scale)

    waves = np.empty((len(points), 2, len(frequencies)))
    np.subtract(scale, 1, out=waves[:, 0])
    np.multiply(scale, tangents, out=waves[:, 1])
    return waves


def sum_plane_waves(
    points: np.ndarray, frequencies: np.ndarray, amplitudes: np.ndarray
) -> np.ndarray:
    """Compute Σ_j amplitudes_j exp(2πi⟨x, ω_j⟩) at each point x.

    Args:
        points: The points x, of shape (n, d).
        frequencies: The frequencies ω, of shape (m, d).
        amplitudes: Real or complex, of shape (m, k), with one column per sum.

    Returns:
        A complex array of shape (n, k).
    """
    amplitude_columns = to_real_columns(amplitudes)

    def compute_block(rows: slice) -> np.ndarray:
        # Rows of cosines alternate with rows of sines.
        waves = compute_plane_waves(points[rows], frequencies).reshape(-1, len(frequencies))
        sums = from_real_columns(waves @ amplitude_columns, amplitudes)
        return sums[::2] + 1j * sums[1::2]

    return map_row_blocks(compute_block, len(points), 4 * len(frequencies))

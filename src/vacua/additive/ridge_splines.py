"""Ridge functions as cubic splines, so that a sum of k of them has rank k·m on any number of rows.

Each curve is a Gaussian process at m nodes, and is interpolated between them. With K = LLᵀ at the
nodes, the kernel on the rows is ΦᵀΦ, where Φ = Lᵀ · (the interpolation weights).
"""

import functools
from typing import NamedTuple, Self

import numpy as np

from vacua import backends
from vacua.backends import Points
from vacua.kernels import Profile, Term

_JITTER = 1e-11
_MARGIN = 0.04  # the fraction of the range that is added at each end, so a direction can rotate

# The four B-splines that are nonzero on a cell, and their derivatives, as coefficients of
# (1, t, t², t³), where t is the position within the cell.
_BASIS_POLYNOMIALS = np.array([[1, -3, 3, -1], [4, 0, -6, 3], [1, 3, 3, -3], [0, 0, 0, 1]]) / 6
_DERIVATIVE_POLYNOMIALS = _BASIS_POLYNOMIALS @ np.diag([1.0, 2, 3], -1)


class SplineLocations(NamedTuple):
    """The positions of points among the B-splines. Both arrays have shape (ridges, 4, rows).

    Attributes:
        spline_indices: The four splines that are nonzero at each point, numbered consecutively
            across all ridges.
        powers: (1, t, t², t³), where t is the point's position within its cell.
    """

    spline_indices: np.ndarray
    powers: np.ndarray

    @classmethod
    def from_positions(cls, positions: np.ndarray, spline_count: int) -> Self:
        """Locate `positions` (ridges, rows) among the unit cells from 0 to `spline_count` − 3.

        The first and the last cell extend outward.
        """
        cells = positions.astype(int).clip(0, spline_count - 4)
        t = positions - cells
        first_indices = cells + spline_count * np.arange(len(positions))[:, None]
        powers = np.stack([np.ones_like(t), t, t * t, t * t * t], axis=1)
        return cls(first_indices[:, None] + np.arange(4)[:, None], powers)

    @property
    def flat_indices(self) -> np.ndarray:
        """The indices of the nonzero entries in a flattened (ridges, splines, rows) array."""
        row_count = self.spline_indices.shape[2]
        return self.spline_indices * row_count + np.arange(row_count)

    def evaluate_basis(self, spline_count: int) -> np.ndarray:
        """Return the values of all B-splines, of shape (ridges, `spline_count`, rows)."""
        ridge_count, _, row_count = self.spline_indices.shape
        values = np.zeros(ridge_count * spline_count * row_count)
        values[self.flat_indices] = _BASIS_POLYNOMIALS @ self.powers
        return values.reshape(ridge_count, spline_count, row_count)


@functools.cache
def _build_interpolation(spline_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a not-a-knot spline's nodes, and the matrix from its values there to coefficients."""
    nodes = np.sort(np.append(np.arange(spline_count - 2), [0.5, spline_count - 3.5]))
    basis = SplineLocations.from_positions(nodes[None], spline_count).evaluate_basis(spline_count)
    return nodes, np.linalg.inv(basis[0].T)


class SplineBasis:
    """One B-spline basis per ridge. Cells are uniform in asinh(z), so long tails need few of them.

    Args:
        z: The projections of the rows on each direction, of shape (ridges, rows).
        spline_count: The number m of splines per ridge.
        profile: The profile 𝒦 of the curves' kernel.

    Attributes:
        interpolation_matrix: The (m, m) map from values at the nodes to spline coefficients.
    """

    def __init__(self, z: np.ndarray, spline_count: int, profile: Profile) -> None:
        self.spline_count = spline_count
        self._terms = [Term(profile)]
        middle = z.shape[1] // 2
        self._median = np.partition(z, middle)[:, middle, None]
        self._scale = 3 * np.abs(z - self._median).mean(axis=1, keepdims=True) + 1e-9
        compressed = self._compress_tails(z)
        extent = np.ptp(compressed, axis=1, keepdims=True) + 1e-9
        self._origin = compressed.min(axis=1, keepdims=True) - _MARGIN * extent
        self._cell_width = (1 + 2 * _MARGIN) * extent / (spline_count - 3)
        node_positions, self.interpolation_matrix = _build_interpolation(spline_count)
        self._nodes = self._scale * np.sinh(self._origin + self._cell_width * node_positions)

    def _compress_tails(self, z: np.ndarray) -> np.ndarray:
        return np.arcsinh((z - self._median) / self._scale)

    def locate_points(self, z: np.ndarray) -> SplineLocations:
        """Return the locations of the projections `z`, of shape (ridges, rows)."""
        positions = (self._compress_tails(z) - self._origin) / self._cell_width
        return SplineLocations.from_positions(positions, self.spline_count)

    def evaluate_derivatives(self, z: np.ndarray, locations: SplineLocations) -> np.ndarray:
        """Return d/dz of the four nonzero splines at `z`'s `locations`, as (ridges, 4, rows)."""
        local_cell_widths = self._cell_width * np.sqrt(self._scale**2 + (z - self._median) ** 2)
        return _DERIVATIVE_POLYNOMIALS @ locations.powers / local_cell_widths[:, None]

    def _compute_node_grams(self, scales: np.ndarray, order: int) -> np.ndarray:
        """Return each ridge's matrix of the profile's derivative of this `order`, at its nodes."""
        k, m = self._nodes.shape
        points = Points(self._terms, [(scales[:, None] * self._nodes).reshape(-1, 1)])
        gram = backends.compute_gram(points, order=order)
        return gram.reshape(k, m, k, m)[range(k), :, range(k)]

    def factorize_node_grams(self, scales: np.ndarray) -> np.ndarray:
        """Return L for each of `scales` and the kernel 𝒦(scale² (z − z′)²), as (ridges, m, m)."""
        grams = self._compute_node_grams(scales, order=0)
        return np.linalg.cholesky(grams + _JITTER * np.eye(self.spline_count))

    def compute_scale_derivatives(self, scales: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Return L⁻¹ (∂K/∂ log scale) L⁻ᵀ for each of `scales` and its L in `factors`."""
        node_differences = self._nodes[:, None] - self._nodes[:, :, None]
        squared_distances = (scales[:, None, None] * node_differences) ** 2
        derivatives = 2 * squared_distances * self._compute_node_grams(scales, order=1)
        inverse_factors = np.linalg.inv(factors)
        return inverse_factors @ derivatives @ inverse_factors.transpose(0, 2, 1)

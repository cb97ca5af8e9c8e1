"""The region of utilities that no run dominates, as disjoint boxes, in each of many simulations."""

from collections.abc import Callable, Sequence

import numpy as np

type ExcessFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class NondominatedRegion:
    """The utilities above a reference point that would improve on all points added so far.

    With one objective this is the half-line above the best value, and the expected hypervolume
    improvement is the expected improvement.

    Args:
        reference: The reference point of each simulation, of shape (simulations, objectives).
    """

    def __init__(self, reference: np.ndarray) -> None:
        self._simulation_count, objective_count = reference.shape
        # Row i of the points belongs to simulation i % simulations. Each coordinate of a box's
        # corners is that of a point, and is stored as the point's index.
        self._points = np.vstack([reference, np.full(reference.shape, np.inf)])
        self._lower = np.tile(np.arange(self._simulation_count)[:, None], objective_count)
        self._upper = self._lower + self._simulation_count

    @property
    def box_count(self) -> int:
        """The number of boxes in all simulations."""
        return len(self._lower)

    def add_points(self, points: np.ndarray) -> None:
        """Remove from each simulation what its row of `points` dominates."""
        point_indices = len(self._points) + self._lower[:, 0] % self._simulation_count
        self._points = np.vstack([self._points, points])
        lower_corners = np.take_along_axis(self._points, self._lower, axis=0)
        is_cut = (lower_corners < self._points[point_indices]).all(axis=1)
        lower, upper, point_indices = (a[is_cut] for a in (self._lower, self._upper, point_indices))

        lower_parts, upper_parts = [self._lower[~is_cut]], [self._upper[~is_cut]]
        for k, coordinates in enumerate(self._points.T):
            # Keep the slice above the point in objective k, and continue with the rest of the box.
            is_above = coordinates[upper[:, k]] > coordinates[point_indices]
            slice_lower = lower[is_above]
            slice_lower[:, k] = point_indices[is_above]
            lower_parts.append(slice_lower)
            upper_parts.append(upper[is_above])
            upper[is_above, k] = point_indices[is_above]
        self._lower, self._upper = np.vstack(lower_parts), np.vstack(upper_parts)

    def compute_expected_improvements(
        self, excess_functions: Sequence[ExcessFunction], weights: np.ndarray
    ) -> np.ndarray:
        """Return the expected volume of the region that each of some new rows would dominate.

        Args:
            excess_functions: For each objective, a function of thresholds (t,) and of their
                simulations' indices, which returns E max(utility − threshold, 0) as (t, rows).
                The objectives are independent.
            weights: Factors on the volumes, of shape (simulations, rows).

        Returns:
            Shape (rows,): the average over the simulations.
        """
        volumes = weights[self._lower[:, 0] % self._simulation_count]
        for k, compute_excess in enumerate(excess_functions):
            edges = np.array([self._lower[:, k], self._upper[:, k]])
            point_indices, (lower, upper) = np.unique(edges, return_inverse=True)
            is_finite = np.isfinite(self._points[point_indices, k])
            point_indices = point_indices[is_finite]
            excess = np.zeros((len(is_finite), weights.shape[1]))
            excess[is_finite] = compute_excess(
                self._points[point_indices, k], point_indices % self._simulation_count
            )
            volumes *= excess[lower] - excess[upper]
        return volumes.sum(axis=0) / self._simulation_count

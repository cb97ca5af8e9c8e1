"""Starting points of the search: candidate rays from the data, each scanned over all its scales."""

import math
from typing import NamedTuple

import numpy as np

from vacua.landscape.frames import compute_column_std, invert_nonzero
from vacua.landscape.sampling import center_targets
from vacua.landscape.space import SearchSpace, compute_barrier_height
from vacua.problem import Problem

_MAX_COLUMN_RAYS = 12
_MAX_CLUSTER_RAYS = 12
_CLUSTER_SEED_COUNT = 24
_MAX_CONCENTRATION_STEPS = 12
_THIN_AXIS_STD = 0.1  # in whitened coordinates


class RayMinimum(NamedTuple):
    """A local minimum of J along a ray, and the lower of the barriers on its two sides."""

    U: np.ndarray
    prominence: float


class _Ellipsoid(NamedTuple):
    """A cluster's standard deviations, largest first, and its principal axes, one a row."""

    stds: np.ndarray
    axes: np.ndarray


def compute_column_scores(problem: Problem) -> np.ndarray:
    """Return for each column of `problem` the strongest evidence at any scale that y depends on it.

    The rows are cut into 2, 4, 8, … bins in the column's order. The score is the excess of the
    squared bin sums of y over their expectation under shuffling, in standard deviations. The norm
    of y counts as a further target, since a product of columns shows only there. The result has
    shape (d,), and is −1 for a constant column.
    """
    weights = problem.weights
    y = center_targets(problem)
    target_norms = np.linalg.norm(y, axis=1)
    y = weights[:, None] * np.column_stack([y, target_norms - weights @ target_norms])
    squared_norms = (y**2).sum(axis=1)
    statistics = np.column_stack([y, squared_norms, squared_norms**2])
    permutation = np.random.default_rng(0).permutation(problem.n)  # breaks ties at random
    scores = np.zeros(problem.d)
    for j in range(problem.d):
        order = permutation[np.argsort(problem.X[permutation, j], kind="stable")]
        cumulative_sums = np.cumulative_sum(statistics[order], axis=0, include_initial=True)
        for level in range(1, max(int(math.log2(problem.n)) - 1, 2)):
            bin_edges = np.linspace(0, problem.n, 2**level + 1).astype(int)
            bin_sums = np.diff(cumulative_sums[bin_edges], axis=0)
            excess = np.sum(bin_sums[:, :-2] ** 2) - squared_norms.sum()
            variance = 2 * np.sum(bin_sums[:, -2] ** 2 - bin_sums[:, -1])
            if variance > 0:
                scores[j] = max(scores[j], excess / math.sqrt(variance))
    return np.where(np.ptp(problem.X, axis=0) > 0, scores, -1)


def make_ray_maps(
    space: SearchSpace, column_scores: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return maps U, (rank, d), whose rays are worth scanning.

    Args:
        space: The search space.
        column_scores: A result of `compute_column_scores`, (d,).
        rng: The generator of the random mixtures and of the clusters' seeds.

    Returns:
        The map that is isotropic in standardized columns, then the best single columns, groups and
        random mixtures of them, and the maps that whiten tight clusters.
    """
    problem = space.problem
    rows, dual = space.whitening
    if space.dimension == 1:
        return [rows]
    column_std = compute_column_std(problem.X, problem.weights)
    inverse_std = invert_nonzero(column_std)
    isotropic_map = np.linalg.qr(inverse_std[:, None] * dual, mode="r") @ rows
    ranked_columns = np.argsort(-column_scores, kind="stable")[:_MAX_COLUMN_RAYS]
    best_columns = [j for j in ranked_columns if column_std[j]]
    column_rows = np.zeros((len(best_columns), problem.d))
    column_rows[np.arange(len(best_columns)), best_columns] = inverse_std[best_columns]
    column_maps = [row[None] for row in column_rows]
    group_maps = [
        column_rows[:count] for count in (2, 4) if count < min(len(best_columns), space.dimension)
    ]
    top_rows = column_rows[:3]
    mixture_maps = [rng.standard_normal((rank, len(top_rows))) @ top_rows for rank in (1, 1, 2, 2)]
    cluster_maps = _make_cluster_maps(space, rng)
    return [isotropic_map, *column_maps, *group_maps, *mixture_maps, *cluster_maps]


def _make_cluster_maps(space: SearchSpace, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the maps that whiten tight clusters, in all directions and in the thin ones alone."""
    problem = space.problem
    cluster_size = max(problem.n // 12, 4 * space.dimension)
    if 2 * cluster_size > problem.n:
        return []
    Z = problem.X_centered @ space.whitening.rows.T
    ellipsoids = []
    for index, seed_row in enumerate(rng.choice(problem.n, _CLUSTER_SEED_COUNT, p=problem.weights)):
        # Whitening brings clusters together, and the original units may keep them apart.
        coordinates = Z if index % 2 else problem.X
        squared_distances = np.sum((coordinates - coordinates[seed_row]) ** 2, axis=1)
        ellipsoid = _fit_cluster_ellipsoid(Z, squared_distances, cluster_size)
        if ellipsoid.stds[-1] < _THIN_AXIS_STD:
            ellipsoids.append(ellipsoid)
    maps: list[np.ndarray] = []
    for stds, axes in sorted(ellipsoids, key=lambda ellipsoid: np.log(ellipsoid.stds).sum()):
        whitening_map = axes / stds[:, None]
        is_thin = stds < min(_THIN_AXIS_STD, 30 * stds[-1])
        for V in (whitening_map, whitening_map[is_thin]):
            if not any(_is_similar_map(V, other_V) for other_V in maps):
                maps.append(V)
    return [V @ space.whitening.rows for V in maps[:_MAX_CLUSTER_RAYS]]


def _fit_cluster_ellipsoid(
    Z: np.ndarray, squared_distances: np.ndarray, cluster_size: int
) -> _Ellipsoid:
    """Fit a cluster by the concentration steps of the minimum covariance determinant estimator.

    The first pass starts from the `cluster_size` rows with the smallest `squared_distances`. Its
    result may be an oblique slab of the cluster, so a second pass admits the remaining members.
    """
    for min_squared_radius in (0, (math.sqrt(Z.shape[1]) + 3) ** 2):
        members = np.zeros(0, int)
        for _ in range(_MAX_CONCENTRATION_STEPS):
            order_statistic = np.partition(squared_distances, cluster_size)[cluster_size]
            previous_members = members
            members = np.flatnonzero(squared_distances <= max(order_statistic, min_squared_radius))
            if np.array_equal(previous_members, members):
                break
            centered = Z - Z[members].mean(axis=0)
            _, singular_values, axes = np.linalg.svd(centered[members], full_matrices=False)
            stds = singular_values / math.sqrt(len(members))
            squared_distances = np.sum((centered @ axes.T / np.maximum(stds, 1e-12)) ** 2, axis=1)
    stds[stds < 1e-12] = 1  # tied rows have no scale
    order = np.argsort(-stds)
    return _Ellipsoid(stds[order], axes[order])


def _is_similar_map(A: np.ndarray, B: np.ndarray) -> bool:
    """Return whether two maps have one row space, to a few degrees, and proportions within 4."""
    if len(A) != len(B):
        return False
    transform = A @ np.linalg.pinv(B)
    if not np.linalg.cond(transform) < 4:
        return False
    return bool(np.linalg.norm(transform @ B - A) < 0.05 * np.linalg.norm(A))


def scan_ray(space: SearchSpace, ray_map: np.ndarray) -> list[RayMinimum]:
    """Return the local minima of J in `space` on the multiples of `ray_map`, a factor 2 apart.

    The largest multiple counts as a minimum if J decreases toward it.
    """
    min_multiple, max_multiple = space.compute_ray_range(ray_map)
    first_U = ray_map * min_multiple
    ray_values = list(space.iterate_ray_values(first_U / 2, 2 * max_multiple / min_multiple))
    values = np.array([space.compute_value(space.origin), *ray_values, max(ray_values)])
    minima = []
    for k in range(1, len(values) - 1):
        if values[k - 1] > values[k] <= values[k + 1]:
            inward_barrier = compute_barrier_height(values[k::-1], values[k])
            outward_barrier = compute_barrier_height(values[k:], values[k])
            prominence = min(inward_barrier, outward_barrier)
            minima.append(RayMinimum(first_U * 2.0 ** (k - 1), prominence))
    return minima


def scale_to_typical_distance(space: SearchSpace, U: np.ndarray) -> np.ndarray:
    """Return the multiple of U under which a typical pair in `space` is one kernel length apart."""
    Z = space.problem.X_centered @ U.T
    total_std = np.linalg.norm(compute_column_std(Z, space.problem.weights))
    return U * space.kernel_length / (math.sqrt(2) * total_std)

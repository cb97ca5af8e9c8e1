"""The depth of a local minimum: the lowest barrier in J on a few inexpensive paths out of it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from vacua.landscape.descent import Minimum
from vacua.landscape.frames import compute_metric_distance
from vacua.landscape.space import SearchSpace, compute_barrier_height
from vacua.landscape.starts import scale_to_typical_distance
from vacua.landscape.vacuum import Vacuum
from vacua.problem.population import Population

_MAX_SEGMENTS = 3  # to lower minima
_MIN_SAMPLE_ROWS = 30  # fewer rows are treated as an atomic distribution, with no sampling error
_SEGMENT_FRACTIONS = (0.01, 0.06, 0.25, 0.5, 0.75, 0.94, 0.99)


def resolve_min_depth(vacuum: Vacuum, min_depth: float | None) -> float:
    """Return `min_depth` or, if it is None, the depth that error alone can give `vacuum`.

    In a sample the error is about J/n for each fitted entry. In a population it is the quadrature
    error. The result is in units of E|Y|².
    """
    if min_depth is not None:
        return min_depth
    problem = vacuum.problem
    error = 0.0
    if isinstance(problem, Population):
        with suppress(ValueError):  # y may be known only at the current nodes
            finer_problem = problem.replace(nodes=2 * problem.nodes, tolerance=math.inf)
            error = 2 * abs(finer_problem.value(U=vacuum.U) - vacuum.value)
    elif problem.n >= _MIN_SAMPLE_ROWS:
        relative_error = (2 + vacuum.entries) * problem.weights @ problem.weights
        error = min(relative_error, 0.1) * vacuum.value
    return max(error, 1e-3 * vacuum.value) / (problem.second_moment or 1)


def compute_lowest_barrier(
    space: SearchSpace, minimum: Minimum, lower_minima: Sequence[Minimum], at_infinity: bool
) -> float:
    """Return the lowest barrier in J around `minimum`, on a few paths in `space`.

    The paths are the segments to the nearest of `lower_minima` and the two halves of the ray
    through `minimum`, or only its inward half if `at_infinity`.
    """
    if len(minimum.U):
        paths = _make_exit_paths(space, minimum, lower_minima, at_infinity)
    elif space.dimension:
        paths = _make_paths_from_origin(space, lower_minima)
    else:
        return 0.0
    height = math.inf
    for path in paths:
        height = min(height, compute_barrier_height(path, minimum.value, cutoff=height))
    return height


def _make_exit_paths(
    space: SearchSpace, minimum: Minimum, lower_minima: Sequence[Minimum], at_infinity: bool
) -> list[Iterable[float]]:
    """Return lazy sequences of J on the paths out of a minimum of positive rank."""
    U = minimum.U
    frame = space.compute_local_frame(U)
    by_distance = sorted(lower_minima, key=lambda other: compute_metric_distance(U, other.U, frame))
    paths: list[Iterable[float]] = [
        _iterate_segment_values(space, minimum, other.U) for other in by_distance[:_MAX_SEGMENTS]
    ]
    min_multiple, max_multiple = space.compute_ray_range(U)
    inward_values = space.iterate_ray_values(U, min(min_multiple, 0.5))
    paths.append(chain(inward_values, map(space.compute_value, [space.origin])))
    if not at_infinity:
        paths.append(space.iterate_ray_values(U, max(max_multiple, 4)))
    return paths


def _make_paths_from_origin(
    space: SearchSpace, lower_minima: Sequence[Minimum]
) -> list[Iterable[float]]:
    """Return lazy sequences of J on the rays from Σ = 0 to lower minima, or the whitening ray."""
    ray_maps = [other.U for other in lower_minima[:_MAX_SEGMENTS]] or [space.whitening.rows]
    paths: list[Iterable[float]] = []
    for ray_map in ray_maps:
        start_U = scale_to_typical_distance(space, ray_map) / 64
        _, max_multiple = space.compute_ray_range(start_U)
        paths.append(space.iterate_ray_values(start_U, max_multiple))
    return paths


def _iterate_segment_values(
    space: SearchSpace, start: Minimum, end_U: np.ndarray
) -> Iterator[float]:
    """Yield J on the segment from the Σ of `start` to that of `end_U`.

    Values are clipped from below at `start.value`. A rough basin can have a lower point close by,
    which is not an exit from it.
    """
    fractions = [
        *_SEGMENT_FRACTIONS,
        *_compute_endpoint_fractions(space, start.U, end_U),
        *(1 - _compute_endpoint_fractions(space, end_U, start.U)),
    ]
    for t in sorted(fractions):
        U = np.vstack([math.sqrt(1 - t) * start.U, math.sqrt(t) * end_U])
        yield max(space.compute_value(U), start.value)


def _compute_endpoint_fractions(
    space: SearchSpace, U: np.ndarray, other_U: np.ndarray
) -> np.ndarray:
    """Return geometrically decreasing fractions of `other_U`, until they no longer dominate U."""
    relative_size = float(np.linalg.norm(other_U @ space.compute_local_frame(U).dual) ** 2)
    exponents = np.arange(1, math.log(max(relative_size, 1), 6))
    return _SEGMENT_FRACTIONS[0] / 6.0**exponents

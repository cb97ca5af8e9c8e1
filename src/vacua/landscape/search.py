"""The multi-start search for vacua: scan, descend, deduplicate and measure, on growing samples."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import joblib
import numpy as np
from numpy.typing import ArrayLike

from vacua import backends
from vacua.landscape.certificate import TOLERANCE
from vacua.landscape.depth import compute_lowest_barrier, resolve_min_depth
from vacua.landscape.descent import Minimum, find_local_minimum, refine_minimum
from vacua.landscape.frames import compute_leading_signs, compute_metric_distance
from vacua.landscape.infinity import PointAtInfinity, find_limit_point
from vacua.landscape.sampling import subsample_problem
from vacua.landscape.space import SearchSpace
from vacua.landscape.starts import (
    compute_column_scores,
    make_ray_maps,
    scale_to_typical_distance,
    scan_ray,
)
from vacua.landscape.vacuum import Vacua, Vacuum
from vacua.problem import Problem, factor_metric
from vacua.problem.population import refine_quadrature
from vacua.problem.validation import resolve_seed

# The sizes of the two subsamples. A problem with up to 1.5 times as many rows is not subsampled.
_SMALL_SAMPLE_ROWS = 400
_LARGE_SAMPLE_ROWS = 2000
_MAX_REFINEMENT_ROWS = 12_000  # on more, J is only evaluated
_MAX_REFINEMENT_ROUNDS = 12
_MAX_SCAN_STARTS = 16
_MAX_SHORTLIST_SIZE = 10
_FIRST_BATCH_SIZE = 4  # descents that run first, so that the others can stop at their minima
_MAX_ESCAPES = 4  # from points at infinity, in one descent
_COARSE_TOLERANCE = 10 * TOLERANCE
_FINE_TOLERANCE = TOLERANCE / 20
_DUPLICATE_DISTANCE = 0.05
# A U with more entries for each row of X fits noise, and each step on it is expensive.
_MAX_ENTRIES_PER_ROW = 8
_MIN_ENTRY_LIMIT = 2000


class Candidate(NamedTuple):
    """The end of a descent.

    Attributes:
        minimum: The last point.
        limit: The point at infinity that `minimum` approximates, if any.
        is_oversized: Whether the descent was aborted because U grew past the limit on its entries.
    """

    minimum: Minimum
    limit: PointAtInfinity | None = None
    is_oversized: bool = False


def find_vacua(
    problem: Problem,
    random_state: int | np.random.Generator | None = 0,
    *,
    min_depth: float | None = None,
    starts: Iterable[ArrayLike] = (),
    n_jobs: int | None = None,
) -> Vacua:
    """Find the distinct local minima of J by a multi-start search.

    Args:
        problem: The problem that defines J.
        random_state: The seed or generator of the subsamples and the random starts.
        min_depth: Minima with a smaller depth, in units of E|Y|², go to the result's `shallow`.
            The default is about the depth that sampling noise causes. The lowest minimum always
            stays in the list.
        starts: Further values of Σ to descend from, each a (d, d) matrix, a diagonal or a number.
        n_jobs: The number of joblib workers that run the starts. `joblib.parallel_config` also
            applies. Neither changes the result.

    Returns:
        The vacua, lowest J first.

    Raises:
        ValueError: If `problem` is not a `Problem`, or `min_depth` is negative or not finite.
    """
    if not isinstance(problem, Problem):
        raise ValueError(f"problem must be a vacua.Problem, not {type(problem).__name__}.")
    if min_depth is not None and not 0 <= min_depth < np.inf:
        raise ValueError(f"min_depth must be a finite number, at least 0, not {min_depth!r}.")
    user_starts = [factor_metric(sigma, problem.d) for sigma in starts]
    rng = np.random.default_rng(resolve_seed(random_state))
    with backends.limit_blas_threads():
        small_space = _make_sample_space(problem, _SMALL_SAMPLE_ROWS, rng)
        large_space = _make_sample_space(problem, _LARGE_SAMPLE_ROWS, rng)

        start_maps = _make_start_maps(small_space, large_space.source, rng, n_jobs)
        max_entries = max(_MAX_ENTRIES_PER_ROW * small_space.problem.n, _MIN_ENTRY_LIMIT)
        candidates = find_distinct_minima(
            small_space, start_maps, _COARSE_TOLERANCE, n_jobs, max_entries
        )
        rejected: list[Vacuum] = []
        if small_space.source is problem:
            start_maps = [candidate.minimum.U for candidate in candidates]
        else:
            coarse_vacua = _measure_depths(small_space, candidates, n_jobs)
            shortlist = _select_shortlist(small_space, large_space, coarse_vacua, min_depth)
            start_maps = [vacuum.U for vacuum in shortlist]
            rejected = [vacuum for vacuum in coarse_vacua if vacuum not in shortlist]

        start_maps += user_starts
        candidates = find_distinct_minima(large_space, start_maps, _FINE_TOLERANCE, n_jobs)
        lowest, *higher = _measure_depths(large_space, candidates, n_jobs)
        deep = [lowest]
        deep += [vacuum for vacuum in higher if vacuum.depth > resolve_min_depth(vacuum, min_depth)]
        shallow = [vacuum for vacuum in higher if vacuum not in deep]

        if large_space.source is not problem:
            deep = _refine_on_all_rows(problem, large_space, deep, rng, n_jobs)
        deep = [_refine_to_quadrature_tolerance(large_space, vacuum) for vacuum in deep]
    return Vacua(deep, shallow + rejected)


def _make_sample_space(problem: Problem, row_count: int, rng: np.random.Generator) -> SearchSpace:
    """Return the search space of a subsample, or of `problem` if that is not much larger."""
    if problem.n <= 1.5 * row_count:
        return SearchSpace(problem)
    return SearchSpace(subsample_problem(problem, row_count, rng.random()))


def _map_in_parallel[Task, Result](
    function: Callable[[SearchSpace, Task], Result],
    space: SearchSpace,
    tasks: Iterable[Task],
    n_jobs: int | None,
) -> list[Result]:
    """Return `function(space, task)` for each task, through joblib if it has been configured."""
    if n_jobs is None and joblib.effective_n_jobs(None) == 1:
        return space.map_tasks(lambda task: _run_task(function, space, task), tasks)
    parallel = joblib.Parallel(n_jobs, prefer="threads")
    return parallel(joblib.delayed(_run_task)(function, space, task) for task in tasks)


def _run_task[Task, Result](
    function: Callable[[SearchSpace, Task], Result], space: SearchSpace, task: Task
) -> Result:
    # One BLAS thread on every worker, so that sums are rounded identically on any backend.
    with backends.limit_blas_threads():
        return function(space.copy_for_task(), task)


def _make_start_maps(
    space: SearchSpace, scoring_problem: Problem, rng: np.random.Generator, n_jobs: int | None
) -> list[np.ndarray]:
    """Return an isotropic map, the most prominent minima along the candidate rays, and Σ = 0."""
    if not space.dimension:
        return [space.origin]
    ray_maps = make_ray_maps(space, compute_column_scores(scoring_problem), rng)
    scans = _map_in_parallel(scan_ray, space, ray_maps, n_jobs)
    ray_minima = [minimum for scan in scans for minimum in scan]
    ray_minima.sort(key=lambda minimum: -minimum.prominence)
    scan_maps = [minimum.U for minimum in ray_minima[:_MAX_SCAN_STARTS]]
    return [scale_to_typical_distance(space, ray_maps[0]), *scan_maps, space.origin]


def _descend_to_candidate(
    space: SearchSpace,
    U: np.ndarray,
    *,
    tolerance: float,
    known_minima: list[Minimum],
    max_entries: float,
) -> Candidate | None:
    """Descend from U, and continue from any point at infinity that has a descent direction.

    The result is None if the descent ends at one of `known_minima`. A descent that starts within
    `max_entries` is aborted when it exceeds them, since the starts of full rank find such minima.
    """
    if U.size > max_entries:
        max_entries = np.inf
    minimum = find_local_minimum(space, U, tolerance, known_minima, max_entries)
    if any(minimum is known for known in known_minima):
        return None
    if minimum.U.size > max_entries:
        return Candidate(minimum, is_oversized=True)
    for _ in range(_MAX_ESCAPES):
        limit = find_limit_point(space, minimum.U)
        if limit is None:
            break
        limit_U = limit.approach()
        limit_value = space.compute_value(limit_U)
        if limit_value > minimum.value * (1 + tolerance):
            break
        escape_U = limit.test().escape
        if escape_U is None:
            return Candidate(Minimum(limit_U, limit_value, minimum.converged), limit)
        next_minimum = find_local_minimum(space, escape_U, tolerance, max_entries=max_entries)
        if next_minimum.U.size > max_entries:
            return Candidate(next_minimum, is_oversized=True)
        if next_minimum.value >= minimum.value:
            return Candidate(Minimum(limit_U, limit_value, converged=False), limit)
        minimum = next_minimum
    return Candidate(minimum)


def find_distinct_minima(
    space: SearchSpace,
    start_maps: list[np.ndarray],
    tolerance: float,
    n_jobs: int | None = None,
    max_entries: float = np.inf,
) -> list[Candidate]:
    """Descend from each start, and merge the descents that end at the same minimum.

    Args:
        space: The search space.
        start_maps: The starts, each (rank, d).
        tolerance: The bound on the gradient in a local frame, relative to J.
        n_jobs: As in `find_vacua`.
        max_entries: A descent is aborted if U grows to more entries than this, and is kept only if
            it is the lowest.

    Returns:
        The distinct minima, lowest J first.
    """
    candidates: list[Candidate] = []
    for batch in (start_maps[:_FIRST_BATCH_SIZE], start_maps[_FIRST_BATCH_SIZE:]):
        run_descent = partial(
            _descend_to_candidate,
            tolerance=tolerance,
            known_minima=[candidate.minimum for candidate in candidates],
            max_entries=max_entries,
        )
        results = _map_in_parallel(run_descent, space, batch, n_jobs)
        candidates += [result for result in results if result is not None]
        min_value = min((candidate.minimum.value for candidate in candidates), default=0)
        candidates = [
            candidate
            for candidate in candidates
            if not candidate.is_oversized or candidate.minimum.value == min_value
        ]
    return _remove_duplicates(space, candidates)


def _remove_duplicates(space: SearchSpace, candidates: list[Candidate]) -> list[Candidate]:
    """Return the distinct candidates in order of J, with ties broken by the lower rank."""
    value_scale = space.problem.second_moment or 1

    def get_sort_key(candidate: Candidate) -> tuple[float, int]:
        return round(candidate.minimum.value / value_scale, 12), len(candidate.minimum.U)

    distinct: list[Candidate] = []
    for candidate in sorted(candidates, key=get_sort_key):
        U = candidate.minimum.U
        frame = space.compute_local_frame(U)
        distances = (compute_metric_distance(U, other.minimum.U, frame) for other in distinct)
        if all(distance > _DUPLICATE_DISTANCE for distance in distances):
            distinct.append(candidate)
    return distinct


def _measure_depths(
    space: SearchSpace, candidates: list[Candidate], n_jobs: int | None
) -> list[Vacuum]:
    """Return `candidates`, which are in order of J, as vacua with their depths."""
    minima = [candidate.minimum for candidate in candidates]
    tasks = [(candidate, minima[:index]) for index, candidate in enumerate(candidates)]
    barriers = _map_in_parallel(_compute_candidate_barrier, space, tasks, n_jobs)
    value_scale = space.problem.second_moment or 1
    return [
        _make_vacuum(space, candidate.minimum, candidate.limit, barrier / value_scale)
        for candidate, barrier in zip(candidates, barriers, strict=True)
    ]


def _compute_candidate_barrier(space: SearchSpace, task: tuple[Candidate, list[Minimum]]) -> float:
    """Return the lowest barrier around a candidate, which comes with the minima below it."""
    candidate, lower_minima = task
    at_infinity = candidate.limit is not None
    return compute_lowest_barrier(space, candidate.minimum, lower_minima, at_infinity)


def _make_vacuum(
    space: SearchSpace, minimum: Minimum, limit: PointAtInfinity | None, depth: float
) -> Vacuum:
    """Return `minimum` with U in canonical form.

    Its rows are uncorrelated on the data, strongest first, and each has a positive largest loading.
    """
    U = minimum.U
    if len(U):
        rotation, _, _ = np.linalg.svd(U @ space.whitening.dual, full_matrices=False)
        U = rotation.T @ U
        loadings = U * np.linalg.norm(space.whitening.dual, axis=1)
        U *= compute_leading_signs(loadings)[:, None]
    return Vacuum(
        problem=space.source,
        U=U,
        value=minimum.value,
        depth=depth,
        converged=minimum.converged,
        limit=limit,
    )


def _select_shortlist(
    small_space: SearchSpace, large_space: SearchSpace, vacua: list[Vacuum], min_depth: float | None
) -> list[Vacuum]:
    """Return the small sample's `vacua` that are worth a descent on the large sample.

    Depths on a small sample are noisy, so a borderline minimum stays if most of its reduction in J
    persists on the large sample.
    """
    small_origin_value = small_space.compute_value(small_space.origin) or 1
    large_origin_value = large_space.compute_value(large_space.origin) or 1

    def is_promising(vacuum: Vacuum) -> bool:
        threshold = resolve_min_depth(vacuum, min_depth)
        if threshold / 8 < vacuum.depth <= threshold:
            small_reduction = 1 - vacuum.value / small_origin_value
            large_reduction = 1 - large_space.compute_value(vacuum.U) / large_origin_value
            return large_reduction >= 0.6 * small_reduction
        return vacuum.depth > threshold

    lowest, *higher = vacua
    deepest_first = sorted(filter(is_promising, higher), key=lambda vacuum: -vacuum.depth)
    return [lowest, *deepest_first][:_MAX_SHORTLIST_SIZE]


def _refine_on_all_rows(
    problem: Problem,
    subsample_space: SearchSpace,
    vacua: list[Vacuum],
    rng: np.random.Generator,
    n_jobs: int | None,
) -> list[Vacuum]:
    """Move a subsample's `vacua` to at most 12,000 rows of `problem`, and then to all its rows."""
    refine_vacuum = partial(_refine_vacuum, subsample_space=subsample_space)
    for row_count in sorted({min(problem.n, _MAX_REFINEMENT_ROWS), problem.n}):
        space = SearchSpace(subsample_problem(problem, row_count, rng.random()))
        refined_vacua = _map_in_parallel(refine_vacuum, space, vacua, n_jobs)
        # A worker in another process returns its own copy of the problem.
        vacua = [replace(vacuum, problem=space.source) for vacuum in refined_vacua]
    return vacua


def _refine_to_quadrature_tolerance(subsample_space: SearchSpace, vacuum: Vacuum) -> Vacuum:
    """Move a population's vacuum to a finer quadrature, if its tolerance requires one there."""
    finer_problem = refine_quadrature(vacuum.problem, vacuum.U)
    if finer_problem.n == vacuum.problem.n:
        return vacuum
    return _refine_vacuum(SearchSpace(finer_problem), vacuum, subsample_space)


def _refine_vacuum(space: SearchSpace, vacuum: Vacuum, subsample_space: SearchSpace) -> Vacuum:
    """Move a subsample's vacuum to `space`, in a number of rounds that falls with its rows."""
    problem = space.source
    # The error in J is the square of that in the solve, and the gradient need not be much better.
    space.problem.solver_tolerance = TOLERANCE / 100
    if vacuum.limit is not None:
        limit = PointAtInfinity(problem, vacuum.limit.subspace, vacuum.limit.sigma)
        U = limit.approach()
        converged = vacuum.converged and not len(limit.U) and not vacuum.single_atoms
        minimum = Minimum(U, space.compute_value(U), converged)
        return _make_vacuum(space, minimum, limit, vacuum.depth)
    max_rounds = 0
    if problem.n <= _MAX_REFINEMENT_ROWS:
        max_rounds = min(int(2 * (_MAX_REFINEMENT_ROWS / problem.n) ** 2), _MAX_REFINEMENT_ROUNDS)
    minimum = refine_minimum(
        space, subsample_space.copy_for_task(), vacuum.U, max_rounds, TOLERANCE
    )
    return _make_vacuum(space, minimum, None, vacuum.depth)

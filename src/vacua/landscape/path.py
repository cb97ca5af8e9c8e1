"""The regularization path: how the vacua move, appear and vanish as λ changes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from vacua.landscape.frames import compute_metric_distance
from vacua.landscape.search import find_vacua
from vacua.landscape.space import SearchSpace
from vacua.landscape.vacuum import Vacuum
from vacua.problem import Problem
from vacua.problem.validation import check_finite_array, resolve_seed

_MAX_STEP_DISTANCE = 0.9  # between consecutive vacua of a branch: a factor of 10 in Σ


def vacuum_path(
    problem: Problem,
    lams: ArrayLike,
    random_state: int | np.random.Generator | None = 0,
    *,
    min_depth: float | None = None,
    n_jobs: int | None = None,
) -> list[list[Vacuum]]:
    """Find the vacua at each λ, and link them into branches.

    Each λ gets a full search, which also starts from the vacua of the previous λ. A branch
    continues to a vacuum if the two are mutual nearest neighbors, and otherwise ends.

    Args:
        problem: The problem. Its own λ is ignored.
        lams: The values of λ, in any order.
        random_state: The seed or generator of the searches.
        min_depth: As in `find_vacua`.
        n_jobs: As in `find_vacua`.

    Returns:
        The branches, each in order of decreasing λ. A vacuum's λ is `vacuum.problem.lam`.

    Raises:
        ValueError: If `lams` is empty or has a value that is not positive.
    """
    decreasing_lams = np.unique(check_finite_array("lams", lams))[::-1]
    if not decreasing_lams.size or decreasing_lams[-1] <= 0:
        raise ValueError("lams must contain at least one λ, and only positive values.")
    rng = np.random.default_rng(resolve_seed(random_state))
    space = SearchSpace(problem)
    branches: list[list[Vacuum]] = []
    active_branches: list[list[Vacuum]] = []
    for lam in decreasing_lams:
        previous_branches = active_branches
        previous_vacua = [branch[-1] for branch in previous_branches]
        vacua = find_vacua(
            problem.replace(lam=lam),
            rng,
            min_depth=min_depth,
            starts=[vacuum.sigma for vacuum in previous_vacua],
            n_jobs=n_jobs,
        )
        predecessors = _match_vacua(space, previous_vacua, vacua)
        active_branches = []
        for index, vacuum in enumerate(vacua):
            if index in predecessors:
                branch = previous_branches[predecessors[index]]
                branch.append(vacuum)
            else:
                branch = [vacuum]
                branches.append(branch)
            active_branches.append(branch)
    return branches


def _match_vacua(
    space: SearchSpace, previous_vacua: Sequence[Vacuum], vacua: Sequence[Vacuum]
) -> dict[int, int]:
    """Map indices in `vacua` to those of their mutual nearest neighbors in `previous_vacua`."""
    if not previous_vacua:
        return {}
    distances = np.empty((len(previous_vacua), len(vacua)))
    for i, previous in enumerate(previous_vacua):
        frame = space.compute_local_frame(previous.U)
        distances[i] = [compute_metric_distance(previous.U, vacuum.U, frame) for vacuum in vacua]
    predecessors = {}
    for j in range(len(vacua)):
        i = int(distances[:, j].argmin())
        if distances[i].argmin() == j and distances[i, j] < _MAX_STEP_DISTANCE:
            predecessors[j] = i
    return predecessors

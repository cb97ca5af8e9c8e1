"""The next runs, from a table of candidates or from a search space."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from vacua import backends
from vacua.bayesopt.goals import OutcomeGoal
from vacua.bayesopt.search_space import SearchSpace, build_factors, list_factor_values
from vacua.bayesopt.selection import BatchSelector
from vacua.distributed.partitions import is_parquet
from vacua.distributed.schedulers import is_dask
from vacua.ensemble.ensemble import Ensemble
from vacua.ensemble.new_categories import add_new_categories
from vacua.io.strings import format_count
from vacua.preprocessing.encoder import Encoder
from vacua.preprocessing.schema import Table, convert_to_table

_INITIAL_POINT_COUNT = 2000
_NEIGHBOR_COUNT = 400  # in each round, and at least 8 for each row of the batch
_PARENT_COUNT = 4  # for each row of the batch
# The largest perturbation in each round, as a fraction of a factor's range.
_STEP_SIZES = np.geomspace(0.3, 0.003, 8)


@backends.with_single_blas_thread
def suggest_candidates(
    ensemble: Ensemble, candidates: Any, batch_size: int, goals: Sequence[OutcomeGoal], pending: Any
) -> np.ndarray:
    """Return the indices of the `batch_size` candidates to measure next, best first.

    Args:
        ensemble: The fitted regression ensemble.
        candidates: A table in memory.
        batch_size: The number of rows to select.
        goals: The goals, as `parse_goals` returns them.
        pending: A table of the runs whose outcomes are not known yet, or None.
    """
    if is_parquet(candidates) or is_dask(candidates):
        raise TypeError("The candidates must be in memory, as a frame or an array.")
    if np.shape(candidates)[:1] == (0,):
        raise ValueError("There are no candidates: the table has no rows.")
    _, rows, pending_rows = _parse_tables(ensemble.encoder, convert_to_table(candidates), pending)
    if batch_size > len(rows):
        available = format_count(len(rows), "candidate")
        raise ValueError(f"Cannot choose {batch_size:,} rows from {available}.")
    return BatchSelector(ensemble, goals, rows, pending_rows).select_batch(rows, batch_size)[:, 0]


@backends.with_single_blas_thread
def propose_rows(
    ensemble: Ensemble,
    space: Any,
    batch_size: int,
    goals: Sequence[OutcomeGoal],
    pending: Any,
    linear_constraints: Any,
) -> pd.DataFrame:
    """Return `batch_size` new rows to measure next, best first.

    A batch is selected among random points of the `space`, and then repeatedly among ever closer
    neighbors of the best ones. `space` and `linear_constraints` are those of `propose`, and the
    other arguments are as in `suggest_candidates`.
    """
    factors = build_factors(space, ensemble.encoder.schema)
    domain = list_factor_values(factors)
    encoder, domain_rows, pending_rows = _parse_tables(ensemble.encoder, domain, pending)
    search_space = SearchSpace.from_factors(factors, domain_rows, linear_constraints)
    rng = np.random.default_rng(len(ensemble.dataset.X))
    neighbor_count = max(_NEIGHBOR_COUNT, 8 * batch_size)
    points = search_space.sample_points(_INITIAL_POINT_COUNT + neighbor_count, rng)
    if not len(points):
        raise ValueError("The space has no point that meets all the linear_constraints.")
    if len(points) < batch_size:
        available = format_count(len(points), "point")
        raise ValueError(f"Cannot propose {batch_size:,} rows: the space has {available}.")

    selector = BatchSelector(ensemble, goals, domain_rows, pending_rows)

    def select_points(points: np.ndarray) -> np.ndarray:
        rows = encoder.append_derived_columns(points)
        return points[selector.select_batch(rows, batch_size, _PARENT_COUNT)]

    if len(incumbents := selector.incumbent_rows[:, : len(factors)]):
        neighbors = search_space.perturb_points(incumbents, neighbor_count, _STEP_SIZES[1], rng)
        points = _merge_points(points, neighbors)
    best_points = select_points(points)
    for step_size in _STEP_SIZES:
        parents = best_points.reshape(-1, len(factors))
        neighbors = search_space.perturb_points(parents, neighbor_count, step_size, rng)
        best_points = select_points(_merge_points(parents, neighbors))
    return search_space.decode_points(best_points[:, 0])


def _merge_points(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return pd.DataFrame(np.vstack([first, second])).drop_duplicates().to_numpy()


def _parse_tables(
    encoder: Encoder, table: Table, pending: Any
) -> tuple[Encoder, np.ndarray, np.ndarray]:
    """Return `encoder` with a code for each new category, and the parsed `table` and `pending`."""
    encoder = add_new_categories(encoder, table)
    rows = encoder.parse_table(table)
    if pending is None or not len(pending):
        return encoder, rows, rows[:0]
    try:
        pending_table = convert_to_table(pending)
        encoder = add_new_categories(encoder, pending_table)
        return encoder, rows, encoder.parse_table(pending_table)
    except ValueError as error:
        raise ValueError(f"In pending: {error}") from None

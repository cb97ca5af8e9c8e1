"""Loading of training rows from a partitioned table.

As many rows as a model may hold are loaded, and treated like any table in memory. If that is not
all of them, they are a random sample. The remaining rows then enter the coarse-scale solve as sums
computed where they are stored, and a bounded number are fetched for the fine scale.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vacua import backends
from vacua.distributed.partitions import PartitionedTable, is_partitioned, resolve_lengths
from vacua.distributed.row_stream import RemainingRows
from vacua.distributed.schedulers import Task
from vacua.preprocessing.errors import RowError
from vacua.preprocessing.schema import convert_to_table
from vacua.solvers import SOLVERS, ExactSolver, LinearSolver
from vacua.solvers.choice import MAX_EXACT_ROWS
from vacua.solvers.local_experts import get_row_capacity

MIN_SAMPLE_ROW_COUNT = MAX_EXACT_ROWS  # and exactly the sample size of a Nyström model
MAX_MODEL_CELL_COUNT = 2**25  # of X and the targets, in a model with a fine scale
MAX_LOADED_CELL_COUNT = 2**24  # a file with no more cells is loaded whole
# The memory to allow for a fit, before the kinds of the columns are known.
_FIT_BYTES_PER_CELL = 128
_FIT_BYTES_PER_ROW = 330
_LOAD_BYTES_PER_CELL = 16
_MAX_CLASS_COUNT = 2000


class TrainingRows(NamedTuple):
    """`X`, `y` and any `weights` in memory, with the `remaining_rows` if they are a sample."""

    X: Any
    y: Any
    weights: Any
    remaining_rows: RemainingRows | None


class _PartitionedRows(NamedTuple):
    X: PartitionedTable
    y: PartitionedTable
    weights: PartitionedTable | None

    @property
    def weight_tasks(self) -> list[Task]:
        """A task for each partition's weights, or None for each if there are no weights."""
        return [None] * len(self.X.tasks) if self.weights is None else self.weights.tasks


def load_training_rows(
    X: Any,
    y: Any,
    weights: Any,
    solver: str,
    has_groups: bool,
    is_classification: bool,
    seed: Any,
) -> TrainingRows:
    """Load all training rows into memory, or a random sample if a model cannot hold them.

    Args:
        X: A table in memory, or a partitioned one.
        y: The targets. With partitioned `X`, this may be the name or names of its columns.
        weights: The sample weights, None, or likewise a column's name.
        solver: The estimator's `solver` option.
        has_groups: Whether the fit has `groups`, which needs all rows in memory.
        is_classification: Whether `y` holds labels, each of which the sample must contain.
        seed: The seed of the sample.

    Raises:
        ValueError: If the lengths differ, or the fit needs all rows of a large Dask collection.
        MemoryError: If all rows are needed and do not fit in memory.
    """
    uses_nystrom = solver == "nystrom" and not has_groups
    if not is_partitioned(X):
        if uses_nystrom:
            X = convert_to_table(X)
        if not uses_nystrom or len(X) <= MIN_SAMPLE_ROW_COUNT:
            return TrainingRows(X, y, weights, remaining_rows=None)

    rows = _partition_rows(X, y, weights)
    row_count = len(rows.X)
    cell_count = row_count * rows.X.column_count
    needs_all_rows = has_groups or issubclass(SOLVERS.get(solver, LinearSolver), ExactSolver)
    is_small = not uses_nystrom and cell_count <= MAX_LOADED_CELL_COUNT
    loads_whole_file = not rows.X.scheduler.is_remote and (needs_all_rows or is_small)
    if row_count <= MIN_SAMPLE_ROW_COUNT or loads_whole_file:
        return _gather_all_rows(rows)

    aligned_rows = _align_partitions(rows)
    total_weight, class_rows = _scan_targets(aligned_rows, is_classification)
    target_count = len(class_rows) if is_classification else rows.y.column_count
    if uses_nystrom:
        sample_size = MIN_SAMPLE_ROW_COUNT
    else:
        sample_size = _choose_sample_size(row_count, rows.X.column_count + target_count)
    if sample_size >= row_count:
        return _gather_all_rows(rows)
    if needs_all_rows:
        raise ValueError(
            f"With more than {sample_size:,} such rows on Dask, a fit takes no groups and no "
            "exact solver. Pass solver='auto' and no groups, or load the rows into memory with "
            "X.compute()."
        )
    random_rows = np.random.default_rng(seed).choice(row_count, sample_size, replace=False)
    return _gather_sample(aligned_rows, np.union1d(random_rows, class_rows), total_weight)


def _is_column_selector(value: Any, table: PartitionedTable) -> bool:
    """Return whether `value` is a string, or a list of column names as opposed to labels."""
    if isinstance(value, list) and value:
        return all(isinstance(name, str) and table.has_column(name) for name in value)
    return isinstance(value, str)


def _partition_rows(X: Any, y: Any, weights: Any) -> _PartitionedRows:
    """Return the arguments as partitioned tables, with any named columns removed from `X`."""
    source_table = PartitionedTable.from_source(X)
    arguments = {"y": y} if weights is None else {"y": y, "sample_weight": weights}
    argument_tables = []
    selected_names = []
    for value in arguments.values():
        if _is_column_selector(value, source_table):
            argument_tables.append(source_table.select_columns(value))
            selected_names += [value] if isinstance(value, str) else value
        else:
            argument_tables.append(PartitionedTable.from_source(value))
    input_table = source_table
    if selected_names:
        input_table = source_table.select_columns(selected_names, drop=True)

    input_table, *argument_tables = resolve_lengths([input_table, *argument_tables])
    tables = dict(zip(arguments, argument_tables, strict=True))
    for name, table in tables.items():
        if len(table) != len(input_table):
            raise ValueError(f"X has {len(input_table)} rows, but {name} has {len(table)}.")
    return _PartitionedRows(input_table, tables["y"], tables.get("sample_weight"))


def _align_partitions(rows: _PartitionedRows) -> _PartitionedRows:
    """Return the `rows` with targets and weights partitioned like X."""
    y = rows.y.repartition_like(rows.X)
    weights = None if rows.weights is None else rows.weights.repartition_like(rows.X)
    return _PartitionedRows(rows.X, y, weights)


def _gather_all_rows(rows: _PartitionedRows) -> TrainingRows:
    backends.require_memory(
        _LOAD_BYTES_PER_CELL * len(rows.X) * rows.X.column_count,
        f"Reading {len(rows.X):,} rows",
        "Pass solver='auto', no groups.",
    )
    weights = None if rows.weights is None else rows.weights.gather_rows()
    return TrainingRows(rows.X.gather_rows(), rows.y.gather_rows(), weights, remaining_rows=None)


def _gather_sample(
    rows: _PartitionedRows, sampled_indices: np.ndarray, total_weight: float
) -> TrainingRows:
    if rows.weights is None:
        weights = np.ones(len(sampled_indices))
    else:
        weights = np.asarray(rows.weights.gather_rows(sampled_indices), float)
    remaining_rows = RemainingRows(
        X=rows.X,
        y=rows.y,
        weight_tasks=rows.weight_tasks,
        sampled_indices=sampled_indices,
        weight=float(total_weight - weights.sum()),
    )
    X = rows.X.gather_rows(sampled_indices)
    y = rows.y.gather_rows(sampled_indices)
    return TrainingRows(X, y, weights, remaining_rows)


def _choose_sample_size(row_count: int, column_count: int) -> int:
    """Return how many rows a model holds. Halving keeps that stable while free memory varies."""
    max_size = min(MAX_MODEL_CELL_COUNT // column_count, get_row_capacity())
    preferred_size = min(row_count, max(MIN_SAMPLE_ROW_COUNT, max_size))
    bytes_per_row = _FIT_BYTES_PER_CELL * column_count + _FIT_BYTES_PER_ROW
    size = preferred_size
    while size > MIN_SAMPLE_ROW_COUNT and size * bytes_per_row > backends.get_free_memory():
        size = max(size // 2, MIN_SAMPLE_ROW_COUNT)
    if size < preferred_size:
        warnings.warn(
            f"Free memory is low, so the model holds {size:,} rows instead of {preferred_size:,}. "
            "That lowers accuracy if the target has a fine scale.",
            stacklevel=4,
        )
    return size


def _scan_targets(rows: _PartitionedRows, is_classification: bool) -> tuple[float, np.ndarray]:
    """Return the total weight of the aligned `rows`, and the index of each class's first row."""
    scheduler = rows.y.scheduler
    partitions = zip(rows.y.tasks, rows.weight_tasks, rows.y.row_offsets[:-1], strict=True)
    tasks = [
        scheduler.delay(_scan_partition, y, weights, row_offset, is_classification)
        for y, weights, row_offset in partitions
    ]
    summaries = scheduler.compute(tasks)
    total_weight = sum(weight for weight, _ in summaries)
    partition_labels = [labels for _, labels in summaries if len(labels)]
    if not partition_labels:
        return total_weight, np.zeros(0, int)
    first_rows = pd.concat(partition_labels).drop_duplicates().index[:_MAX_CLASS_COUNT]
    return total_weight, np.array(first_rows, int)


def _scan_partition(
    y: Any, weights: Any, row_offset: int, is_classification: bool
) -> tuple[float, pd.Series]:
    """Return a partition's weight, and its distinct labels indexed by their first table row."""
    weights = _check_partition_weights(weights, len(y), row_offset)
    weighted_rows = np.flatnonzero(weights)
    if not is_classification or not len(weighted_rows):
        return weights.sum(), pd.Series([])
    labels = np.asarray(y)[weighted_rows].reshape(len(weighted_rows), -1)[:, 0]
    distinct_labels = pd.Series(labels, index=row_offset + weighted_rows).drop_duplicates()
    return weights.sum(), distinct_labels.iloc[:_MAX_CLASS_COUNT]


def _check_partition_weights(weights: Any, row_count: int, row_offset: int) -> np.ndarray:
    """Return a partition's weights as floats. Unlike those of a whole table, all may be 0."""
    if weights is None:
        return np.ones(row_count)
    if np.iscomplexobj(weights):
        raise ValueError("sample_weight must be real.")
    try:
        values = np.array(np.ravel(weights), float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"sample_weight must hold numbers: {error}") from None
    if len(values) != row_count:
        raise ValueError(f"sample_weight must have one column, not shape {np.shape(weights)}.")
    invalid_masks = {
        "a missing (NaN)": np.isnan(values),
        "an infinite": np.isinf(values),
        "a negative": values < 0,
    }
    for description, is_invalid in invalid_masks.items():
        if is_invalid.any():
            row = row_offset + is_invalid.argmax()
            raise RowError(f"sample_weight has {description} value at row", row)
    return values

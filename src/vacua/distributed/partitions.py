"""Tables that are read one partition at a time: Parquet, memory-mapped, or on a Dask cluster."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from vacua.backends.threads import compute_chunk_slices
from vacua.distributed.schedulers import (
    DaskScheduler,
    Scheduler,
    Task,
    is_dask,
    make_empty_partition,
    split_dask_collection,
)
from vacua.preprocessing.schema import convert_to_pandas

if TYPE_CHECKING:
    from vacua.io.parquet import RowGroup

PARTITION_ROW_COUNT = 2**16  # for a table that has no partitions of its own
_DENSE_PARTITION_CELLS = 2**21  # of a sparse matrix


def is_parquet(X: Any) -> bool:
    """Return whether `X` is a path, or a Parquet dataset that was opened with PyArrow."""
    if isinstance(X, str | PathLike):
        return True
    dataset_module = sys.modules.get("pyarrow.dataset")
    return dataset_module is not None and isinstance(X, dataset_module.FileSystemDataset)


def is_partitioned(X: Any) -> bool:
    """Return whether `X` is Parquet, a Dask collection or a two-dimensional memory map."""
    return is_parquet(X) or is_dask(X) or (isinstance(X, np.memmap) and X.ndim == 2)


def is_large_sparse(X: Any) -> bool:
    """Return whether `X` is a sparse matrix whose rows are to be made dense in partitions."""
    return sparse.issparse(X) and X.ndim == 2 and X.shape[0] * X.shape[1] > _DENSE_PARTITION_CELLS


def _densify_rows(matrix: sparse.csr_array, rows: slice) -> np.ndarray:
    return matrix[rows].toarray()


def take_rows(table: Any, rows: np.ndarray | slice) -> Any:
    """Return the `rows`, by position, of the frame, series or array `table`."""
    if isinstance(table, pd.DataFrame | pd.Series):
        return table.iloc[rows]
    return np.asarray(table[rows])


def concatenate_partitions(*partitions: Any) -> Any:
    """Return the rows of all `partitions` as one frame, series or array."""
    first = partitions[0]
    if isinstance(first, np.ndarray):
        return np.concatenate(partitions)
    nonempty_partitions = [partition for partition in partitions if len(partition)]
    table = pd.concat(nonempty_partitions or [first], ignore_index=True)
    if isinstance(table, pd.DataFrame):
        # Partitions with different categories would otherwise give numbers or objects.
        table = table.astype(dict.fromkeys(first.select_dtypes("category"), "category"))
    return table


def _select_frame_columns(frame: pd.DataFrame, names: str | list[str], drop: bool) -> Any:
    return frame.drop(columns=names) if drop else frame[names]


class _ParquetSource(NamedTuple):
    row_groups: list[RowGroup]
    schema: pa.Schema


@dataclass(frozen=True)
class PartitionedTable:
    """A frame, series or array as a sequence of lazily read row partitions.

    Attributes:
        scheduler: The scheduler that evaluates the tasks.
        tasks: One task for each partition.
        lengths: The number of rows in each partition, or NaN where it is not known yet.
        template: A partition with no rows, which gives the columns and their types.
        parquet_source: The row groups and schema, if the tasks read Parquet directly.
    """

    scheduler: Scheduler
    tasks: list[Task]
    lengths: Sequence[float]
    template: Any
    parquet_source: _ParquetSource | None = None

    @classmethod
    def from_source(cls, X: Any) -> Self:
        """Partition `X`: a Dask collection, a Parquet path or dataset, or a table in memory."""
        if is_dask(X):
            tasks, lengths = split_dask_collection(X)
            return cls(DaskScheduler(), tasks, lengths, make_empty_partition(X))
        if is_parquet(X):
            from vacua.io.parquet import list_row_groups

            row_groups, schema = list_row_groups(X)
            return cls._from_row_groups(row_groups, schema)
        if is_large_sparse(X):
            return cls._from_sparse(sparse.csr_array(X))
        X = convert_to_pandas(X)
        if not isinstance(X, pd.DataFrame | pd.Series):
            X = np.asarray(X)
        slices = compute_chunk_slices(len(X), PARTITION_ROW_COUNT) or [slice(0, 0)]
        partitions = [take_rows(X, rows) for rows in slices]
        lengths = [len(partition) for partition in partitions]
        return cls(Scheduler(), partitions, lengths, template=take_rows(X, slice(0)))

    @classmethod
    def _from_sparse(cls, matrix: sparse.csr_array) -> Self:
        scheduler = Scheduler()
        row_count, column_count = matrix.shape
        slices = compute_chunk_slices(row_count, _DENSE_PARTITION_CELLS // column_count + 1)
        tasks = [scheduler.delay(_densify_rows, matrix, rows) for rows in slices]
        lengths = [len(range(row_count)[rows]) for rows in slices]
        return cls(scheduler, tasks, lengths, template=_densify_rows(matrix, slice(0)))

    @classmethod
    def _from_row_groups(cls, row_groups: list[RowGroup], schema: pa.Schema) -> Self:
        scheduler = Scheduler()
        template = schema.empty_table().to_pandas()
        return cls(
            scheduler=scheduler,
            tasks=[scheduler.delay(group.read_frame, schema) for group in row_groups] or [template],
            lengths=[len(group) for group in row_groups] or [0],
            template=template,
            parquet_source=_ParquetSource(row_groups, schema),
        )

    def __len__(self) -> int:
        return int(sum(self.lengths))

    @property
    def row_offsets(self) -> np.ndarray:
        """The index of each partition's first row, followed by the total number of rows."""
        return np.cumsum([0, *self.lengths])

    @property
    def column_count(self) -> int:
        """The number of cells in a row."""
        return int(np.prod(self.template.shape[1:]))

    def has_column(self, name: str) -> bool:
        """Return whether the table is a frame with a column of this `name`."""
        return name in getattr(self.template, "columns", ())

    def select_columns(self, names: str | list[str], drop: bool = False) -> Self:
        """Return the column or columns in `names`, or with `drop` all the others.

        Raises:
            ValueError: If the table has no column with one of the names.
        """
        name_list = [names] if isinstance(names, str) else names
        for name in name_list:
            if not self.has_column(name):
                raise ValueError(f"X has no column named {name!r}.")

        source_tasks = self.tasks
        if self.parquet_source and not drop:  # so that no other column is read
            row_groups, schema = self.parquet_source
            selected_schema = pa.schema(schema.field(name) for name in name_list)
            source_tasks = self._from_row_groups(row_groups, selected_schema).tasks
        delay = self.scheduler.delay
        return replace(
            self,
            tasks=[delay(_select_frame_columns, task, names, drop) for task in source_tasks],
            template=_select_frame_columns(self.template, names, drop),
            parquet_source=None,
        )

    def repartition_like(self, other: Self) -> Self:
        """Return the same rows, with the partition lengths and the scheduler of `other`."""
        scheduler = other.scheduler
        if self.scheduler.is_remote and not scheduler.is_remote:
            return self.from_source(self.gather_rows()).repartition_like(other)
        has_same_lengths = list(self.lengths) == list(other.lengths)
        if self.scheduler.is_remote == scheduler.is_remote and has_same_lengths:
            return self

        offsets = self.row_offsets
        tasks = []
        for start, stop in pairwise(other.row_offsets):
            first_index = offsets.searchsorted(start, "right") - 1
            slice_tasks = []
            for index in range(first_index, offsets.searchsorted(stop)):
                rows = slice(max(start - offsets[index], 0), stop - offsets[index])
                slice_tasks.append(self._slice_partition(index, rows, scheduler))
            slice_tasks = slice_tasks or [scheduler.broadcast(self.template)]
            tasks.append(scheduler.delay(concatenate_partitions, *slice_tasks))
        return replace(self, scheduler=scheduler, tasks=tasks, lengths=other.lengths)

    def _slice_partition(self, index: int, rows: slice, scheduler: Scheduler) -> Task:
        """Return a task of `scheduler` for the `rows` of partition `index`."""
        if self.scheduler.is_remote:
            return scheduler.delay(take_rows, self.tasks[index], rows)
        local_task = self.scheduler.delay(take_rows, self.tasks[index], rows)
        return scheduler.broadcast(self.scheduler.compute([local_task])[0])

    def split_row_indices(self, row_indices: np.ndarray) -> list[np.ndarray]:
        """Convert sorted `row_indices` of the table to indices within each partition."""
        offsets = self.row_offsets
        chunks = np.split(row_indices, row_indices.searchsorted(offsets[1:-1]))
        return [chunk - offset for chunk, offset in zip(chunks, offsets[:-1], strict=True)]

    def gather_rows(self, row_indices: np.ndarray | None = None) -> Any:
        """Return the rows at the sorted `row_indices`, or all rows, in this process's memory."""
        tasks = self.tasks
        if row_indices is not None:
            local_indices = self.split_row_indices(row_indices)
            tasks = [
                self.scheduler.delay(take_rows, task, indices)
                for task, indices in zip(tasks, local_indices, strict=True)
            ]
        return concatenate_partitions(*self.scheduler.compute(tasks))


def resolve_lengths(tables: Sequence[PartitionedTable]) -> list[PartitionedTable]:
    """Return the `tables` with known partition lengths.

    Dask's partitions are computed once, for all tables together, and persist on the workers.
    """
    remote_tables = [table for table in tables if table.scheduler.is_remote]
    if not remote_tables:
        return list(tables)
    scheduler = remote_tables[0].scheduler
    tasks = scheduler.persist([task for table in remote_tables for task in table.tasks])
    lengths = scheduler.compute([scheduler.delay(len, task) for task in tasks])

    resolved_tables = []
    start = 0
    for table in tables:
        if table.scheduler.is_remote:
            stop = start + len(table.tasks)
            table = replace(table, tasks=tasks[start:stop], lengths=lengths[start:stop])
            start = stop
        resolved_tables.append(table)
    return resolved_tables

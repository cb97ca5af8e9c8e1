"""Application of an estimator's row-wise methods to each partition of a table."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from operator import getitem
from typing import Any, cast

import numpy as np

from vacua.distributed.partitions import (
    PartitionedTable,
    is_large_sparse,
    is_partitioned,
    resolve_lengths,
)
from vacua.distributed.row_errors import remap_row_errors
from vacua.distributed.schedulers import Task, make_dask_array


def support_partitions[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate a `method(self, X, ...)` so that `X` may be partitioned, or large and sparse.

    The method must return an array, or a tuple of arrays, with one entry for each row. The keyword
    arguments `groups` and `exposure` are split like `X`. For a Dask collection, the results are
    lazy Dask arrays.
    """

    @functools.wraps(method)
    def call_method(estimator: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if not (is_partitioned(X) or is_large_sparse(X)):
            return method(estimator, X, *args, **kwargs)
        call = _MethodCall(estimator, call_method.__name__, args, kwargs)
        return _apply_to_table(call, PartitionedTable.from_source(X))

    return cast(Method, call_method)


@dataclass(frozen=True)
class _MethodCall:
    """A call of an estimator's method, with every argument except the rows."""

    estimator: Any
    method_name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _find_row_arguments(kwargs: dict[str, Any]) -> list[str]:
    """Return the names of the keyword arguments that have an entry for each row."""
    return [name for name in ("groups", "exposure") if np.ndim(kwargs.get(name, 0))]


def _apply_to_partition(call: _MethodCall, partition: Any, row_offset: float) -> Any:
    """Make the `call` on one partition, whose `row_offset` in the table is NaN if unknown."""
    kwargs = call.kwargs
    row_indices = None
    if not np.isnan(row_offset):
        start = int(row_offset)
        stop = start + len(partition)
        row_indices = range(start, stop)
        for name in _find_row_arguments(kwargs):
            kwargs = kwargs | {name: np.asarray(kwargs[name])[start:stop]}
    with remap_row_errors(row_indices):
        return getattr(call.estimator, call.method_name)(partition, *call.args, **kwargs)


def _apply_to_table(call: _MethodCall, table: PartitionedTable) -> Any:
    """Make the `call` on every partition, and concatenate the results."""
    for name in _find_row_arguments(call.kwargs):
        (table,) = resolve_lengths([table])
        if len(call.kwargs[name]) != len(table):
            raise ValueError(f"X has {len(table)} rows, but {name} has {len(call.kwargs[name])}.")

    scheduler = table.scheduler
    template = _apply_to_partition(call, table.template, row_offset=0)
    shared_call = scheduler.broadcast(call)
    tasks = [
        scheduler.delay(_apply_to_partition, shared_call, partition, row_offset)
        for partition, row_offset in zip(table.tasks, table.row_offsets[:-1], strict=True)
    ]
    if not scheduler.is_remote:
        tasks = scheduler.persist(tasks)  # so that the items of a tuple share one evaluation

    if not isinstance(template, tuple):
        return _concatenate_results(table, tasks, template)
    results = []
    for index, item_template in enumerate(template):
        item_tasks = [scheduler.delay(getitem, task, index) for task in tasks]
        results.append(_concatenate_results(table, item_tasks, item_template))
    return tuple(results)


def _concatenate_results(table: PartitionedTable, tasks: list[Task], template: np.ndarray) -> Any:
    scheduler = table.scheduler
    if not scheduler.is_remote:
        return np.concatenate(scheduler.compute(tasks))
    array_tasks = [scheduler.delay(np.asarray, task) for task in tasks]
    return make_dask_array(array_tasks, table.lengths, template)

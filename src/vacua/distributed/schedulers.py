"""Schedulers of delayed calls, which run in this process or on Dask's workers."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from vacua.backends.devices import get_current_device, use_device
from vacua.backends.threads import compute_chunk_slices, use_single_thread

_FAN_IN = 16  # terms for each node of a tree reduction

# A delayed call of some scheduler, or a plain value that stands for its own result.
type Task = Any


@dataclass(frozen=True)
class _DelayedCall:
    function: Callable[..., Any]
    arguments: tuple[Task, ...]


def _evaluate_task(task: Task) -> Any:
    if not isinstance(task, _DelayedCall):
        return task
    arguments = [_evaluate_task(argument) for argument in task.arguments]
    return task.function(*arguments)


def _add_terms(*terms: np.ndarray) -> np.ndarray:
    return sum(terms[1:], start=terms[0])


class Scheduler:
    """Evaluates tasks on demand in this process, and retains only the persisted results."""

    is_remote = False

    def delay(self, function: Callable[..., Any], *arguments: Task) -> Task:
        """Return a task for `function(*arguments)`, whose arguments may be other tasks."""
        return _DelayedCall(function, arguments)

    def broadcast(self, value: Any) -> Task:
        """Return a task for a `value` that many tasks use, so that each worker receives it once."""
        return value

    def compute(self, tasks: Sequence[Task]) -> list[Any]:
        """Return the results of `tasks`, in this process."""
        return [_evaluate_task(task) for task in tasks]

    def persist(self, tasks: Sequence[Task]) -> list[Task]:
        """Evaluate `tasks`, and return tasks for the results, which stay where they are made."""
        return self.compute(tasks)

    def map_partitions(
        self, function: Callable[..., Any], partitions: Sequence[Task], *arguments: Any
    ) -> list[Task]:
        """Return a task for each `function(partition, *arguments)`, local to its partition."""
        return [self.delay(function, partition, *arguments) for partition in partitions]

    def compute_sum(self, tasks: Sequence[Task]) -> Any:
        """Return the sum of the results of `tasks`, added in an order independent of timing."""
        while len(tasks) > 1:
            chunks = compute_chunk_slices(len(tasks), _FAN_IN)
            tasks = [self.delay(_add_terms, *tasks[chunk]) for chunk in chunks]
        return self.compute(tasks)[0]


def _run_on_worker(device_name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    with use_single_thread(), use_device(device_name):  # Dask gives each core its own task
        return function(*arguments)


def _apply_to_partitions(
    function: Callable[..., Any], arguments: tuple[Any, ...], *partitions: Any
) -> list[Any]:
    return [function(partition, *arguments) for partition in partitions]


class DaskScheduler(Scheduler):
    """Uses Dask's current scheduler. Every result has a task graph, so a lost one is recomputed."""

    is_remote = True

    def __init__(self) -> None:
        import dask

        device = get_current_device()
        self._dask: Any = dask
        self._device_name = device.name if device else "cpu"

    def delay(self, function: Callable[..., Any], *arguments: Task) -> Task:
        # Impure whatever `delayed_pure` says, because a hash cannot tell two models' calls apart.
        run_delayed = self._dask.delayed(_run_on_worker, pure=False)
        return run_delayed(self._device_name, function, *arguments)

    def broadcast(self, value: Any) -> Task:
        # In a closure, or Dask would unpack a dataclass and rebuild it for each task.
        return self._dask.delayed(lambda: value, name="shared", pure=False)()

    def compute(self, tasks: Sequence[Task]) -> list[Any]:
        return list(self._dask.compute(*tasks))

    def persist(self, tasks: Sequence[Task]) -> list[Task]:
        return list(self._dask.persist(*tasks))

    def map_partitions(
        self, function: Callable[..., Any], partitions: Sequence[Task], *arguments: Any
    ) -> list[Task]:
        # Dask's work stealing would move a queued task's partition to an idle worker. With one
        # task for each worker thread, no task is queued.
        apply_function = partial(_apply_to_partitions, function, arguments)
        tasks: list[Task] = [None] * len(partitions)
        for indices in _group_by_worker_thread(partitions):
            results = self.delay(apply_function, *(partitions[index] for index in indices))
            for position, index in enumerate(indices):
                tasks[index] = results[position]
        return tasks


def _group_by_worker_thread(partitions: Sequence[Task]) -> list[list[int]]:
    """Return the indices of the `partitions` for each thread of the workers that hold them.

    Without a cluster, each partition is its own group.
    """
    distributed = sys.modules.get("distributed")
    futures = distributed.futures_of(list(partitions)) if distributed else []
    if not (distributed and futures):
        return [[index] for index in range(len(partitions))]

    distributed.wait(futures)
    client = futures[0].client
    workers_by_key = client.who_has(futures)
    thread_counts = client.nthreads()
    indices_by_worker: dict[str, list[int]] = defaultdict(list)
    for index, partition in enumerate(partitions):
        worker = min(workers_by_key.get(partition.key) or [""])
        indices_by_worker[worker].append(index)

    groups = []
    for worker, indices in indices_by_worker.items():
        group_count = min(thread_counts.get(worker, len(partitions)), len(indices))
        groups.extend(indices[offset::group_count] for offset in range(group_count))
    return groups


def is_dask(X: Any) -> bool:
    """Return whether `X` is a Dask collection, without importing Dask."""
    return "dask" in sys.modules and sys.modules["dask"].is_dask_collection(X)


def split_dask_collection(X: Any) -> tuple[list[Task], Sequence[float]]:
    """Return a task for each row partition of the Dask frame, series or array `X`, and its length.

    A length that is not known yet is NaN.
    """
    if not hasattr(X, "chunks"):
        return X.to_delayed(optimize_graph=False), [np.nan] * X.npartitions
    if any(block_count > 1 for block_count in X.numblocks[1:]):
        X = X.rechunk(dict.fromkeys(range(1, X.ndim), -1))
    return list(X.to_delayed(optimize_graph=False).ravel()), X.chunks[0]


def make_empty_partition(X: Any) -> Any:
    """Return a table with no rows, and the columns and types of the Dask collection `X`."""
    if hasattr(X, "chunks"):
        return np.zeros((0, *X.shape[1:]), X.dtype)
    from dask.dataframe.utils import make_meta

    return make_meta(X)


def make_dask_array(tasks: Sequence[Task], lengths: Sequence[float], template: np.ndarray) -> Any:
    """Return a lazy Dask array that concatenates the results of `tasks`.

    Args:
        tasks: One task for each partition, whose result is an array.
        lengths: The number of rows in each result, or NaN.
        template: An array with the results' dtype and trailing axes.
    """
    from dask import array

    blocks = [
        array.from_delayed(task, (length, *template.shape[1:]), template.dtype)
        for task, length in zip(tasks, lengths, strict=True)
    ]
    return array.concatenate(blocks)

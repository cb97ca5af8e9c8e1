"""The thread pool, a parallel map on it, and the check that an operation fits in memory.

Compiled loops release the GIL and run on one pool of Python threads. BLAS is limited to one thread
meanwhile, because the pools of NumPy, SciPy and this module would oversubscribe the cores.
"""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar, copy_context
from importlib import import_module
from typing import Any

from vacua.backends.blas_threads import limit_blas_threads
from vacua.backends.memory import get_free_memory

_MIN_CHECKED_BYTES = 2**26  # a smaller allocation is not worth reading the memory limits for

_limited_pool: ContextVar[ThreadPool | None] = ContextVar("limited_pool", default=None)
# Shared by the outermost parallel map and all that are nested in it.
_interruption: ContextVar[threading.Event | None] = ContextVar("interruption", default=None)


@functools.cache
def get_thread_count() -> int:
    """Return the number of usable cores. NUMBA_NUM_THREADS, which joblib sets, lowers it."""
    core_count = import_module("joblib").cpu_count()
    thread_limit = int(os.environ.get("NUMBA_NUM_THREADS") or core_count)
    return max(min(core_count, thread_limit), 1)


@functools.cache
def _get_executor_for_process(process_id: int) -> ThreadPoolExecutor:
    """Return a separate executor for each process, because threads do not survive a fork."""
    # There are more threads than cores, because a worker may be waiting for nested tasks.
    return ThreadPoolExecutor(4 * get_thread_count(), "vacua-pool")


class ThreadPool:
    """Worker threads that assist the calling threads, as far as cores are idle.

    Attributes:
        core_count: The cores that the callers and the workers share.
        idle_core_count: The cores that neither a caller nor a worker is using.
    """

    def __init__(self, core_count: int) -> None:
        self.core_count = core_count
        self.idle_core_count = core_count - 1
        self._lock = threading.Lock()

    def _add_idle_cores(self, core_count: int) -> None:
        with self._lock:
            self.idle_core_count += core_count

    def _run_worker(self, function: Callable[[], None]) -> None:
        try:
            function()
        finally:
            self._add_idle_cores(1)

    def _submit_to_idle(self, function: Callable[[], None], max_workers: int) -> list[Future]:
        """Start `function` on each of up to `max_workers` idle cores. Return the futures."""
        executor = _get_executor_for_process(os.getpid())
        with self._lock:
            reserved_count = max(min(max_workers, self.idle_core_count), 0)
            self.idle_core_count -= reserved_count
        workers: list[Future] = []
        try:
            with suppress(RuntimeError):  # Python shuts executors down when the main thread ends
                for _ in range(reserved_count):
                    workers.append(executor.submit(self._run_worker, function))
        finally:
            self._add_idle_cores(reserved_count - len(workers))
        return workers

    def _cancel_pending(self, workers: list[Future]) -> list[Future]:
        """Cancel the `workers` that have not started, and return the others."""
        started_workers = [worker for worker in workers if not worker.cancel()]
        self._add_idle_cores(len(workers) - len(started_workers))
        return started_workers

    def run_with_workers(self, function: Callable[[], None], max_workers: int) -> None:
        """Run `function` on this thread and on up to `max_workers` idle cores, and wait for all.

        The caller's core counts as idle while it waits.
        """
        workers = self._submit_to_idle(function, max_workers)
        try:
            function()
        finally:
            workers = self._cancel_pending(workers)
        self._add_idle_cores(1)
        try:
            for worker in workers:
                worker.result()
        finally:
            self._add_idle_cores(-1)


@functools.cache
def _get_pool_for_process(process_id: int) -> ThreadPool:
    """Return a separate pool for each process, because a fork would copy its reservations."""
    return ThreadPool(get_thread_count())


def get_thread_pool() -> ThreadPool:
    """Return the pool of the enclosing `limit_threads`, or else the one of this process."""
    return _limited_pool.get() or _get_pool_for_process(os.getpid())


@contextmanager
def limit_threads(thread_count: int) -> Generator[None]:
    """Within this context, run the caller's tasks on at most `thread_count` threads.

    The count includes the caller's own thread. A nested context can only lower it. Under a limit,
    BLAS uses one thread.
    """
    if thread_count > 1 and thread_count >= get_thread_pool().core_count:
        yield
        return
    token = _limited_pool.set(ThreadPool(thread_count))
    try:
        with limit_blas_threads():
            yield
    finally:
        _limited_pool.reset(token)


def use_single_thread() -> AbstractContextManager[None]:
    """Return a context that runs all of the caller's tasks and BLAS calls on its own thread."""
    return limit_threads(1)


def parallel_map[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task]
) -> list[Result]:
    """Return `function(task)` for each of `tasks`, in order, computed on the idle cores.

    Calls may be nested: an inner call uses the cores that are idle at that time. The caller runs
    tasks too, so the map finishes even if the pool is busy or has shut down. After a failure, the
    tasks that have not started are dropped, and the error of the earliest failed task is raised.

    KeyboardInterrupt propagates without waiting. Python raises it only on the main thread, so the
    tasks that are running on other threads get it at their next nested map.
    """
    tasks = list(tasks)
    with limit_blas_threads():
        if len(tasks) < 2 or get_thread_pool().core_count < 2:
            return [_run_unless_interrupted(function, task) for task in tasks]
        return _map_with_workers(function, tasks)


def _run_unless_interrupted[Task, Result](function: Callable[[Task], Result], task: Task) -> Result:
    interruption = _interruption.get()
    if interruption and interruption.is_set():
        raise KeyboardInterrupt
    return function(task)


def _map_with_workers[Task, Result](
    function: Callable[[Task], Result], tasks: list[Task]
) -> list[Result]:
    pending_indices = deque(range(len(tasks)))
    interruption = _interruption.get() or threading.Event()
    context = copy_context()
    context.run(_interruption.set, interruption)
    results: list[Any] = [None] * len(tasks)
    errors: dict[int, Exception] = {}

    def run_pending_tasks() -> None:
        try:
            for index in _drain_queue(pending_indices):
                task = tasks[index]
                with limit_blas_threads():
                    results[index] = context.copy().run(_run_unless_interrupted, function, task)
        except Exception as error:
            errors[index] = error
        finally:
            pending_indices.clear()

    try:
        get_thread_pool().run_with_workers(run_pending_tasks, len(tasks) - 1)
    except BaseException:
        interruption.set()
        raise
    if errors:
        raise errors[min(errors)]
    return results


def _drain_queue(queue: deque[int]) -> Iterator[int]:
    """Yield items from a `queue` that other threads pop from too, until it is empty."""
    while True:
        try:
            item = queue.popleft()
        except IndexError:
            return
        yield item


def compute_chunk_ranges(count: int, chunk_size: int) -> list[tuple[int, int]]:
    """Split `range(count)` into (start, stop) pairs of at most `chunk_size` indices."""
    return [(start, min(start + chunk_size, count)) for start in range(0, count, chunk_size)]


def compute_chunk_slices(count: int, chunk_size: int) -> list[slice]:
    """Split `range(count)` into slices of at most `chunk_size` indices."""
    return [slice(start, stop) for start, stop in compute_chunk_ranges(count, chunk_size)]


def require_memory(required_bytes: float, operation: str, remedy: str) -> None:
    """Raise MemoryError, naming `operation` and `remedy`, unless `required_bytes` are free."""
    if not required_bytes > _MIN_CHECKED_BYTES:
        return
    free_bytes = get_free_memory()
    if required_bytes > free_bytes:
        raise MemoryError(
            f"{operation} needs about {required_bytes / 1e9:.1f} GB, "
            f"and {free_bytes / 1e9:.1f} GB is free. {remedy}"
        )

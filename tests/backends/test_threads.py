"""Threads and forks. Events fix the order of each interleaving, so nothing depends on timing."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from vacua import Problem, backends
from vacua.backends import blas_threads, points, threads
from vacua.backends.cpu import lapack
from vacua.backends.threads import get_thread_pool
from vacua.kernels import Gaussian, Term
from vacua.landscape import PointAtInfinity

TIMEOUT = 60  # seconds; only a deadlock waits this long
requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")


@pytest.fixture(autouse=True)
def two_threads(set_core_count):
    set_core_count(2)
    with threadpool_limits(2, "blas"):
        yield


def get_blas_thread_counts():
    counts = {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}
    return counts or pytest.skip("threadpoolctl cannot control this BLAS")


class BackgroundThread(ThreadPoolExecutor):
    """One other thread, which calls functions and enters and exits contexts on request."""

    def __init__(self):
        super().__init__(1)
        self.exit_stack = ExitStack()

    def call_function(self, function, *arguments):
        return self.submit(function, *arguments).result(TIMEOUT)

    def enter_context(self, context):
        self.call_function(self.exit_stack.enter_context, context)

    def exit_contexts(self):
        self.call_function(self.exit_stack.close)


class Readings(NamedTuple):
    second_while_inside: object  # after the first thread has exited
    first_afterwards: object
    second_afterwards: object


def read_during_overlap(make_context, read_setting):
    """Enter a context on two threads, exit it in the same order, and read the setting."""
    with BackgroundThread() as first, BackgroundThread() as second:
        first.enter_context(make_context())
        second.enter_context(make_context())
        first.exit_contexts()
        second_while_inside = second.call_function(read_setting)
        second.exit_contexts()
        return Readings(
            second_while_inside=second_while_inside,
            first_afterwards=first.call_function(read_setting),
            second_afterwards=second.call_function(read_setting),
        )


def test_last_thread_to_exit_restores_the_blas_limit():
    with BackgroundThread() as thread:
        original_counts = thread.call_function(get_blas_thread_counts)
    readings = read_during_overlap(backends.limit_blas_threads, get_blas_thread_counts)
    assert readings == ({1}, original_counts, original_counts)
    with threadpool_limits(1, "blas"):  # the program can still set its own limit
        assert get_blas_thread_counts() == {1}


def test_limit_that_another_thread_lifts_meanwhile_stays_lifted():
    with BackgroundThread() as thread:
        with threadpool_limits(1, "blas"):
            thread.enter_context(backends.limit_blas_threads())
        thread.exit_contexts()
    assert get_blas_thread_counts() == {2}


class ThreadLocalBlas(threading.local):
    """A mock library with a separate limit for each thread, as MKL has."""

    num_threads = 4

    def set_num_threads(self, count):
        self.num_threads = count


def test_thread_local_blas_is_limited_on_each_thread(monkeypatch):
    library = ThreadLocalBlas()
    libraries = blas_threads.BlasLibraries(process_wide=[], thread_local=[library])
    monkeypatch.setattr(blas_threads, "_get_blas_libraries", lambda: libraries)
    readings = read_during_overlap(backends.limit_blas_threads, lambda: library.num_threads)
    assert readings == (1, 4, 4)
    barrier = threading.Barrier(2, timeout=TIMEOUT)

    def read_after_barrier(_):
        barrier.wait()
        return library.num_threads

    assert backends.parallel_map(read_after_barrier, range(2)) == [1, 1]


def test_tf32_stays_disabled_until_the_last_thread_exits():
    matmul = pytest.importorskip("torch").backends.cuda.matmul
    original_precision = matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        readings = read_during_overlap(
            lambda: backends.use_device("torch-cpu"), lambda: matmul.fp32_precision
        )
    finally:
        matmul.fp32_precision = original_precision
    assert readings == ("ieee", "tf32", "tf32")


def test_only_large_factorizations_use_blas_threads(monkeypatch):
    calls = []

    def record_call(library, name, *arguments):
        calls.append((name, get_blas_thread_counts()))

    monkeypatch.setattr(lapack, "call_routine", record_call)
    for n in (10, 1000):
        backends.solve_triangular(backends.compute_cholesky(np.eye(n)), np.ones((1, n)))
    assert calls == [("potrf", {1}), ("trsm", {1}), ("potrf", {2}), ("trsm", {1})]


@contextmanager
def block_other_thread(function):
    """Run `function(wait_for_resume)` on another thread, and hold it at that callback."""
    has_arrived = threading.Event()
    may_resume = threading.Event()

    def wait_for_resume(*_):
        has_arrived.set()
        may_resume.wait()

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(function, wait_for_resume)
        try:
            assert has_arrived.wait(TIMEOUT)
            yield
        finally:
            may_resume.set()
        future.result()


def assert_passes_in_fork(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(TIMEOUT)
    child.kill()
    assert child.exitcode == 0


@requires_fork
def test_fork_inherits_neither_the_locks_nor_the_blas_limit_of_another_thread(monkeypatch):
    z = np.linspace(0, 1, 600)[:, None]
    to_tiles = points.to_tiles

    def compute_gram():
        return backends.compute_gram(backends.Points([Term(Gaussian())], [z]))

    def block_while_tiling(wait_for_resume):
        def wait_and_tile(*arguments):
            wait_for_resume()
            return to_tiles(*arguments)

        monkeypatch.setattr(points, "to_tiles", wait_and_tile)
        with backends.limit_blas_threads():
            compute_gram()

    def check_child():
        points.to_tiles = to_tiles
        np.testing.assert_allclose(compute_gram(), Gaussian()((z - z.T) ** 2))
        assert get_blas_thread_counts() == {2}

    with block_other_thread(block_while_tiling):
        assert_passes_in_fork(check_child)


@requires_fork
def test_fork_keeps_the_blas_limit_of_the_forking_thread():
    def check_child():
        assert get_blas_thread_counts() == {1}

    with backends.limit_blas_threads():
        assert_passes_in_fork(check_child)


def test_caller_does_not_wait_for_the_tasks_of_another():
    def occupy_pool(wait_for_resume):
        backends.parallel_map(wait_for_resume, range(4))

    with BackgroundThread() as caller, block_other_thread(occupy_pool):
        assert caller.call_function(backends.parallel_map, abs, [-1, -2, -3]) == [1, 2, 3]


def test_earliest_failure_is_raised_and_pending_tasks_are_dropped():
    started_indices = []
    second_has_failed = threading.Event()

    def fail_task(index):
        started_indices.append(index)
        if index == 0:
            second_has_failed.wait(TIMEOUT)
        second_has_failed.set()
        raise IndexError(index)

    with pytest.raises(IndexError, match="0"):
        backends.parallel_map(fail_task, range(9))
    assert sorted(started_indices) == [0, 1]


@pytest.mark.parametrize("is_caller_waiting", [False, True])
def test_interrupt_stops_a_task_on_another_thread(is_caller_waiting, monkeypatch):
    caller_thread = threading.get_ident()
    barrier = threading.Barrier(2, timeout=TIMEOUT)
    may_resume = threading.Event()
    worker_result = Future()

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    def run_task(_):
        barrier.wait()
        if threading.get_ident() == caller_thread:
            return is_caller_waiting or raise_interrupt()
        may_resume.wait(TIMEOUT)
        try:
            worker_result.set_result(backends.parallel_map(abs, [-1]))
        except KeyboardInterrupt:
            worker_result.set_result("interrupted")

    with monkeypatch.context() as patch:
        patch.setattr(Future, "result", raise_interrupt)  # where the caller waits for a worker
        with pytest.raises(KeyboardInterrupt):
            backends.parallel_map(run_task, range(2))
    may_resume.set()
    assert worker_result.result(TIMEOUT) == "interrupted"
    assert backends.parallel_map(abs, [-1, -2]) == [1, 2]


def test_thread_that_outlives_the_main_thread_can_compute():
    script = """
import threading
from vacua.backends import threads

def map_after_shutdown():
    threading.main_thread().join()
    for thread in threading.enumerate():
        if thread.name.startswith("vacua-pool"):
            thread.join()
    print(threads.parallel_map(abs, [-1, -2]))

threads.get_thread_count = lambda: 2
threads.parallel_map(abs, [-1, -2])
threading.Thread(target=map_after_shutdown).start()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout == "[1, 2]\n", process.stderr


def test_dask_keeps_two_broadcast_values_distinct_under_delayed_pure():
    dask = pytest.importorskip("dask")
    from vacua.distributed.schedulers import DaskScheduler

    with dask.config.set(delayed_pure=True, scheduler="synchronous"):
        scheduler = DaskScheduler()
        tasks = [scheduler.delay(abs, scheduler.broadcast(value)) for value in (-1, -2)]
        assert scheduler.compute(tasks) == [1, 2]


def test_one_point_at_infinity_does_not_wait_for_another(monkeypatch):
    find_minimizer = Problem.minimizer

    def compute_value():
        return PointAtInfinity(Problem([[0, 0], [1, 0]], [1, 1], lam=0.5), [[0, 1]], 1).value

    def block_while_solving(wait_for_resume):
        def wait_once_and_solve(*args, **kwargs):
            monkeypatch.setattr(Problem, "minimizer", find_minimizer)
            wait_for_resume()
            return find_minimizer(*args, **kwargs)

        monkeypatch.setattr(Problem, "minimizer", wait_once_and_solve)
        compute_value()

    with BackgroundThread() as caller, block_other_thread(block_while_solving):
        assert caller.call_function(compute_value) == pytest.approx(0.25)  # (44): ½ Σ λp / (λ + p)


def test_nested_map_uses_a_core_that_has_become_idle():
    outer_barrier = threading.Barrier(2)
    inner_barrier = threading.Barrier(2)
    caller_thread = threading.get_ident()

    def run_outer_task(_):
        outer_barrier.wait(TIMEOUT)
        if threading.get_ident() == caller_thread:
            return []
        while not get_thread_pool().idle_core_count:  # until the caller is waiting
            time.sleep(0.001)
        return backends.parallel_map(lambda _: inner_barrier.wait(TIMEOUT), range(2))

    assert sorted(max(backends.parallel_map(run_outer_task, range(2)))) == [0, 1]


def test_running_tasks_never_exceed_the_cores_and_a_failure_leaks_none():
    running_tasks = []
    concurrency_samples = []

    def run_leaf_task(should_fail):
        running_tasks.append(1)
        concurrency_samples.append(len(running_tasks))
        time.sleep(0.002)
        running_tasks.pop()
        if should_fail:
            raise KeyError

    def run_nested_tasks(task_count):
        backends.parallel_map(run_leaf_task, [False] * task_count)

    backends.parallel_map(run_nested_tasks, [1, 9, 3, 20])
    assert max(concurrency_samples) == 2
    with pytest.raises(KeyError):
        backends.parallel_map(run_leaf_task, [False, True, False])
    # This waits for the workers to return their cores.
    threads._get_executor_for_process(os.getpid()).shutdown()
    assert get_thread_pool().idle_core_count == 1

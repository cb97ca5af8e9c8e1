"""Measure the time and memory of calls. Lazy fixtures exclude their setup from the measurement."""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

MAX_RUN_COUNT = 5
MIN_TOTAL_SECONDS = 0.15
SLOW_CALL_SECONDS = 0.5  # a call that takes longer is run once


class TimedResult(NamedTuple):
    """The `result` of a call, and its duration in `seconds`."""

    result: Any
    seconds: float


class Duration(NamedTuple):
    wall_seconds: float
    cpu_seconds: float


class EstimatedSeconds(float):
    """A duration that a call returns to replace its measured one."""


class Fixture:
    """The result of `create()`, computed on first use and excluded from that caller's time."""

    total_setup_seconds = 0.0

    def __init__(self, create):
        self._create = create
        self._is_computed = False
        self._value = None

    def recompute_value(self):
        """Run `create()` as timed work, and store its result."""
        self._value = self._create()
        self._is_computed = True

    def __call__(self):
        if not self._is_computed:
            # Nested fixtures add to the total during this call, so it is read afterward.
            setup_seconds = measure_single_run(self.recompute_value)
            Fixture.total_setup_seconds += setup_seconds
        return self._value


def time_call(function, *arguments, clock=time.process_time):
    """Return the `TimedResult` of `function(*arguments)` by `clock`, by default in CPU time."""
    start_time = clock()
    result = function(*arguments)
    return TimedResult(result, clock() - start_time)


def measure_duration(call, cpu_clock=time.process_time):
    """Return the result of `call()` and its `Duration`, whose CPU time is read from `cpu_clock`."""
    start_cpu_seconds = cpu_clock()
    result, wall_seconds = time_call(call, clock=time.perf_counter)
    return result, Duration(wall_seconds, cpu_clock() - start_cpu_seconds)


def get_child_cpu_seconds():
    """Return the total CPU seconds of all terminated child processes. Linux or macOS."""
    import resource

    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def get_peak_bytes():
    """Return the peak resident memory of this process. Linux or macOS."""
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def compute_savings(measurement, baseline):
    """Return the fractions of the wall and CPU time of `baseline` that `measurement` saves."""
    wall_saving = 1 - measurement.wall_seconds / baseline.wall_seconds
    cpu_saving = 1 - measurement.cpu_seconds / baseline.cpu_seconds
    return wall_saving, cpu_saving


def run_in_subprocess(function, *arguments, **options):
    """Return `function(*arguments, **options)`, computed in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments, **options).result()


def measure_single_run(call):
    """Return the wall-clock seconds of `call()`, without the setup of any fixture."""
    earlier_setup_seconds = Fixture.total_setup_seconds
    result, seconds = time_call(call, clock=time.perf_counter)
    if isinstance(result, EstimatedSeconds):
        return result
    return seconds - (Fixture.total_setup_seconds - earlier_setup_seconds)


def measure_best_run(call):
    """Return the minimum seconds of `call()`. A fast call runs at least twice, as it may import."""
    durations = [measure_single_run(call)]
    if durations[0] >= SLOW_CALL_SECONDS:
        return durations[0]
    durations.append(measure_single_run(call))
    while len(durations) < MAX_RUN_COUNT and sum(durations) < MIN_TOTAL_SECONDS:
        durations.append(measure_single_run(call))
    return min(durations)


def extrapolate_repeats(call, repeat_count):
    """Return a function that estimates the time of `repeat_count` calls from a fifth of them."""
    run_count = max(repeat_count // 5, 1)

    def estimate_seconds():
        seconds = sum(measure_single_run(call) for _ in range(run_count))
        return EstimatedSeconds(seconds * repeat_count / run_count)

    return estimate_seconds


def extrapolate_boosting(fit, tree_count=1000):
    """Return a function that extrapolates the time of `fit(tree_count)` from 10 and 110 trees."""

    def estimate_seconds():
        short_seconds = measure_single_run(lambda: fit(10))
        long_seconds = measure_single_run(lambda: fit(110))
        seconds_per_tree = (long_seconds - short_seconds) / 100
        return EstimatedSeconds(short_seconds + seconds_per_tree * (tree_count - 10))

    return estimate_seconds

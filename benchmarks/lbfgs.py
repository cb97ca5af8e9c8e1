"""Time whole searches with `vacua.landscape.lbfgs`, and with SciPy's L-BFGS-B in its place.

python benchmarks/lbfgs.py [CASE ...] [--seeds N]
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy import optimize
from timing import compute_savings, measure_duration

from vacua import Problem, datasets, find_vacua
from vacua.landscape import descent, table_scales
from vacua.landscape.lbfgs import Objective, Point, minimize_in_box


class Measurement(NamedTuple):
    """The wall and CPU seconds of one search, and the lowest J that it found."""

    wall_seconds: float
    cpu_seconds: float
    lowest_value: float


def minimize_with_scipy(
    objective: Objective,
    size: int,
    radius: float,
    max_evaluations: int,
    tolerance: float,
    should_stop: Callable[[Point], bool],
) -> tuple[Point, int]:
    """Run L-BFGS-B with the history size, limits and stopping rules of `minimize_in_box`."""

    def check_iterate(intermediate_result: optimize.OptimizeResult) -> None:
        # SciPy passes no gradient, and the search's `should_stop` reads none.
        if should_stop(Point(intermediate_result.x, intermediate_result.fun, np.empty(0))):
            raise StopIteration

    result = optimize.minimize(
        objective,
        np.zeros(size),
        jac=True,
        method="L-BFGS-B",
        bounds=[(-radius, radius)] * size,
        callback=check_iterate,
        options={
            "maxcor": 20,
            "maxls": 12,
            "maxfun": max_evaluations - 1,
            "gtol": tolerance,
            "ftol": tolerance**2,
        },
    )
    return Point(result.x, result.fun, result.jac), result.nfev


def search_table(seed: int) -> float:
    """Run the search of `vacua scales`, which screens to 16 columns, and return its lowest J."""
    X, y = datasets.variable_selection(2000, 100, noise=0.1, random_state=seed)
    return table_scales(X, y, random_state=seed).vacua[0].value


def search_problem(n: int, d: int, seed: int) -> float:
    """Run `find_vacua` on Example 1.4 with n rows and d columns, and return its lowest J."""
    X, y = datasets.variable_selection(n, d, noise=0.1, random_state=seed)
    return find_vacua(Problem(X, y, lam=0.05), seed)[0].value


CASES = {
    "table": search_table,
    "300x10": partial(search_problem, 300, 10),
    "300x100": partial(search_problem, 300, 100),
    "150x150": partial(search_problem, 150, 150),
}
MINIMIZERS = {"vacua": minimize_in_box, "scipy": minimize_with_scipy}


def measure_search(search: Callable[[int], float], seed: int) -> Measurement:
    """Time one call of `search` with `seed`."""
    lowest_value, duration = measure_duration(partial(search, seed))
    return Measurement(*duration, lowest_value)


def compare_minimizers(case: str, seed_count: int) -> None:
    """Print the mean times of `case` under both minimizers, over `seed_count` seeds."""
    measurements = {name: [] for name in MINIMIZERS}
    for seed in range(seed_count):
        for name, minimizer in MINIMIZERS.items():
            with mock.patch.object(descent, "minimize_in_box", minimizer):
                measurements[name].append(measure_search(CASES[case], seed))
    means = {name: Measurement._make(np.mean(runs, axis=0)) for name, runs in measurements.items()}
    for name, mean in means.items():
        print(
            f"{case}, {name}: {mean.wall_seconds:.2f} s ({mean.cpu_seconds:.2f} s of CPU), "
            f"lowest J {mean.lowest_value:.5f}"
        )
    wall_saving, cpu_saving = compute_savings(means["vacua"], means["scipy"])
    print(
        f"{case}: vacua saves {wall_saving:.0%} of wall time, {cpu_saving:.0%} of CPU", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, help="the default is all of them")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    # Imports and compilation must not count against the first minimizer.
    search_problem(60, 5, seed=0)
    table_scales(*datasets.variable_selection(200, 30))
    for case in arguments.cases or CASES:
        compare_minimizers(case, arguments.seeds)


if __name__ == "__main__":
    main()

"""Time every public entry point against a peer or a baseline.

python benchmarks/entry_points.py [SHAPE ...] [--groups GROUP ...] [--calls TEXT ...]

The shapes are small, wide, long and large. `--calls` keeps the calls whose names contain one of
these substrings. The last lines list the worst time ratios.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from entry_point_cases import GROUPS, warm_up_vacua
from timing import measure_best_run

SHAPES = {"small": (500, 5), "wide": (500, 300), "long": (20_000, 8), "large": (10_000, 100)}


class Result(NamedTuple):
    time_ratio: float
    line: str


def make_table(n, d, seed):
    """Return a frame of `n` rows and `d` normal columns, and a smooth target of the first four."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n, d))).add_prefix("x")
    return X, np.sin(X.x0 + X.x1) + X.x2 * X.x3 + rng.normal(0, 0.1, n)


def measure_cases(shape, groups, name_filters):
    """Print and yield a `Result` for each case in `groups` that matches one of `name_filters`.

    Each baseline is timed once for this `shape`.
    """
    n, d = SHAPES[shape]
    X, y = make_table(n, d, seed=0)
    X_new, _ = make_table(2000, d, seed=1)
    seconds_by_baseline = {}
    with tempfile.TemporaryDirectory() as directory:
        for group in groups:
            for name, call, baseline in GROUPS[group](X, y, X_new, Path(directory)):
                if not any(substring in name for substring in name_filters):
                    continue
                seconds = measure_best_run(call)
                if baseline.name not in seconds_by_baseline:
                    seconds_by_baseline[baseline.name] = measure_best_run(baseline.call)
                baseline_seconds = seconds_by_baseline[baseline.name]
                ratio = seconds / baseline_seconds
                line = (
                    f"{shape:6}{name:36}{seconds:9.4f} s{baseline_seconds:9.4f} s"
                    f"{ratio:8.2f}  {baseline.name}"
                )
                print(line, flush=True)
                yield Result(ratio, line)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", default=list(SHAPES))
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--calls", nargs="+", metavar="TEXT", default=[""])
    options = parser.parse_args()
    if unknown_shapes := set(options.shapes) - set(SHAPES):
        parser.error(f"no such shape: {', '.join(unknown_shapes)}")

    start_time = time.perf_counter()
    warm_up_vacua()
    results = []
    for shape in options.shapes:
        results.extend(measure_cases(shape, options.groups, options.calls))
    if not results:
        parser.error(f"no call on these shapes has any of these in its name: {options.calls}")
    print("\nThe worst:")
    for result in sorted(results, reverse=True)[:10]:
        print(result.line)
    print(f"\n{len(results)} timings in {time.perf_counter() - start_time:.0f} s")


if __name__ == "__main__":
    main()

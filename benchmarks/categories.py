"""Compare the time and peak memory of a column of 5,000 categories with those of a numeric column.

    python benchmarks/categories.py

The numeric column holds the categories' codes, or their true effects, which is the easiest case.
"""

import time
from typing import NamedTuple

import numpy as np
import pandas as pd
from suite import count_training_rows
from timing import get_peak_bytes, run_in_subprocess

from vacua import KernelLearningRegressor

CATEGORY_COUNT = 5000


class Cost(NamedTuple):
    seconds: float
    peak_memory: int


def measure_cost(row_count: int, encoding: str) -> Cost:
    """Fit and predict `row_count` rows, with the `encoding` "text", "codes" or "effects"."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(row_count, 6))).add_prefix("x")
    codes = rng.integers(CATEGORY_COUNT, size=row_count)
    effects = rng.normal(size=CATEGORY_COUNT)[codes]
    y = np.sin(X.x0) + X.x1 * X.x2 + effects + rng.normal(size=row_count) / 2
    labels = [f"shop {code}" for code in codes]
    X["shop"] = {"text": labels, "codes": codes, "effects": effects}[encoding]

    KernelLearningRegressor().fit(X[:50], y[:50])  # loads the compiled code
    n = count_training_rows(row_count)
    start_time = time.perf_counter()
    KernelLearningRegressor().fit(X[:n], y[:n]).predict(X[n:])
    seconds = time.perf_counter() - start_time
    return Cost(seconds, get_peak_bytes())


def main() -> None:
    for row_count in (10_000, 30_000, 200_000):
        text_cost = run_in_subprocess(measure_cost, row_count, "text")
        for encoding in ("codes", "effects"):
            numeric_cost = run_in_subprocess(measure_cost, row_count, encoding)
            time_ratio = text_cost.seconds / numeric_cost.seconds
            memory_ratio = text_cost.peak_memory / numeric_cost.peak_memory
            print(
                f"{row_count:,} rows, beside {encoding}: "
                f"time {time_ratio:.2f}, memory {memory_ratio:.2f}"
            )


if __name__ == "__main__":
    main()

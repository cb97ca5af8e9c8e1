"""Compare the latency of one `predict` call with CatBoost's, for 1, 100 and 10,000 rows.

    python benchmarks/one_row.py DIRECTORY [NAME ...]

Both models have their default settings. CatBoost's rows are preprocessed before the timing starts.
The column "before" is the part of vacua's time spent on parsing, encoding and standardizing.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import catboost
import numpy as np
import pandas as pd
from peers import prepare_for_catboost
from suite import Table, read_tables

from vacua import KernelLearningClassifier, KernelLearningRegressor

DEFAULT_TABLES = "concrete", "german_credit", "vehicle", "elevators", "adult", "california_housing"
BATCH_SIZES = 1, 100, 10_000
MIN_TOTAL_SECONDS = 0.2
MIN_CALL_COUNT = 3


def measure_microseconds(call: Callable[[], Any]) -> float:
    """Return the median microseconds of `call()`, after one untimed call."""
    call()
    durations: list[float] = []
    while sum(durations) < MIN_TOTAL_SECONDS or len(durations) < MIN_CALL_COUNT:
        start_time = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start_time)
    return 1e6 * float(np.median(durations))


def fit_catboost(table: Table) -> tuple[Any, pd.DataFrame]:
    """Return a CatBoost model of `table`, and the test rows preprocessed for it."""
    table, options = prepare_for_catboost(table)
    if table.is_classification:
        model = catboost.CatBoostClassifier(**options)
    elif table.y.shape[1] > 1:
        model = catboost.CatBoostRegressor(loss_function="MultiRMSE", **options)
    else:
        model = catboost.CatBoostRegressor(**options)
    return model.fit(table.X, table.y), table.X_test


def measure_latencies(table: Table) -> Iterator[dict[str, Any]]:
    """Yield a record of microseconds for each batch size, input type and method, on `table`."""
    estimator = KernelLearningClassifier if table.is_classification else KernelLearningRegressor
    model = estimator().fit(table.X, table.y)
    peer_model, peer_X_test = fit_catboost(table)
    methods = ("predict", "predict_proba") if table.is_classification else ("predict",)

    def preprocess_rows(X: Any) -> np.ndarray:
        return model.ensemble_.compute_inputs(model.encoder_.parse_table(X))

    for batch_size, input_type in product(BATCH_SIZES, ("frame", "array")):
        row_indices = np.arange(batch_size) % len(peer_X_test)
        X = table.X_test.iloc[row_indices]
        peer_X = peer_X_test.iloc[row_indices]
        if input_type == "array":
            X = X.to_numpy()
            peer_X = peer_X.to_numpy()
        for method in methods:
            latency = measure_microseconds(partial(getattr(model, method), X))
            peer_latency = measure_microseconds(partial(getattr(peer_model, method), peer_X))
            yield {
                "table": table.name,
                "rows": batch_size,
                "input": input_type,
                "method": method,
                "before": measure_microseconds(partial(preprocess_rows, X)),
                "vacua": latency,
                "CatBoost": peer_latency,
                "ratio": latency / peer_latency,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", default=list(DEFAULT_TABLES))
    options = parser.parse_args()
    tables = read_tables(options.directory, options.names)
    results = pd.DataFrame([record for table in tables for record in measure_latencies(table)])
    print("Microseconds a call")
    formatters = dict.fromkeys(["before", "vacua", "CatBoost"], "{:,.0f}".format)
    print(results.to_string(index=False, formatters=formatters, float_format="{:.2f}".format))
    print("\nThe geometric mean of the ratios")
    mean_log_ratios = np.log(results.ratio).groupby([results.rows, results.input]).mean()
    print(np.exp(mean_log_ratios).unstack().round(2).to_string())


if __name__ == "__main__":
    main()

"""Compare `update` with a tenth more rows against a refit on all rows: CPU time and test error.

python benchmarks/updating.py DIRECTORY [TABLE ...] [--seed SEED]
"""

import argparse
from pathlib import Path

from suite import read_tables
from timing import time_call

from vacua import KernelLearningClassifier, KernelLearningRegressor


def compute_test_error(model, table):
    """Return the error of `model` on the test rows of `table`."""
    predict = model.predict_proba if table.is_classification else model.predict
    return table.compute_error(predict(table.X_test))


def compare_with_refit(table, seed):
    """Print the time and error of an update on `table`, relative to a refit with this `seed`."""
    estimator = KernelLearningClassifier if table.is_classification else KernelLearningRegressor
    n = round(len(table.X) / 1.1)
    model = estimator(random_state=seed).fit(table.X[:n], table.y[:n])
    initial_error = compute_test_error(model, table)
    refitted_model, refit_seconds = time_call(estimator(random_state=seed).fit, table.X, table.y)
    model, update_seconds = time_call(model.update, table.X[n:], table.y[n:])
    updated_error = compute_test_error(model, table)
    refit_error = compute_test_error(refitted_model, table)
    print(
        f"{table.name}: {len(table.X):,} rows, {model.solver_}, {update_seconds:.2f} s against "
        f"{refit_seconds:.2f} s ({update_seconds / refit_seconds:.2f}); "
        f"error {updated_error / refit_error:.3f} of the refit's, and "
        f"{initial_error / refit_error:.3f} before",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("tables", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for table in read_tables(options.directory, options.tables):
        compare_with_refit(table, options.seed)


if __name__ == "__main__":
    main()

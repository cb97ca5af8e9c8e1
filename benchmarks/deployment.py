"""Compare the compressed model with the full one and with default CatBoost, on each table.

    python benchmarks/deployment.py DIRECTORY [NAME ...]

CatBoost's error is that in DIRECTORY/peers.csv. The model that is timed is fitted on at most 1,000
rows, which gives it as many trees and smaller tables of categories. Times are CPU times, and both
libraries use one thread. The columns are:

- centers, estimate: the compressed model's number of centers and its `compression_loss_`;
- full, CatBoost: its test error over theirs;
- coverage: that of its 90% intervals;
- compress: the time of `compress` over that of `fit`;
- batch, row: its time for a frame of 100,000 rows and of one row, over CatBoost's;
- MB: the size of its file;
- ONNX: the largest difference from Python, in standard deviations of the target, on test rows with
  and without a tenth of their cells;
- AUC: that of telling training rows from test rows by their distance to the nearest stored row.
"""

import argparse
import tempfile
import time
import timeit
import warnings
from functools import partial
from pathlib import Path

import catboost
import numpy as np
import onnxruntime
import pandas as pd
from peers import pad_probabilities, prepare_for_catboost, warm_up_vacua
from sklearn.metrics import pairwise_distances_argmin_min, roc_auc_score
from suite import Table, compute_geometric_mean, read_tables

import vacua

BATCH_SIZE = 100_000
PEER_ROW_COUNT = 1000
ONNX_ROW_COUNT = 100


def measure_cpu_seconds(call):
    """Return the result of `call()`, and its CPU time."""
    start_time = time.process_time()
    return call(), time.process_time() - start_time


def measure_latency(predict, X, row_count):
    """Return the least CPU time of `predict` on a frame of `row_count` of the rows `X`."""
    call = partial(predict, X.iloc[np.arange(row_count) % len(X)])
    number, repeat = (30, 3) if row_count == 1 else (1, 1)
    return min(timeit.repeat(call, timer=time.process_time, number=number, repeat=repeat))


def get_predict_method(table, model):
    """Return the method of `model` that gives predictions or probabilities."""
    return model.predict_proba if table.is_classification else model.predict


def compute_test_error(table, model):
    """Return the error of `model` on the test rows of `table`."""
    prediction = get_predict_method(table, model)(table.X_test)
    if table.is_classification:
        prediction = pad_probabilities(table, prediction, model.classes_)
    return table.compute_error(prediction)


def compute_onnx_difference(table, model, path):
    """Return the largest standardized difference from ONNX Runtime, or NaN if it is refused."""
    try:
        vacua.export_onnx(model, path)
    except ValueError:
        return np.nan
    X = table.X_test[:ONNX_ROW_COUNT]
    X = pd.concat([X, X.mask(np.random.default_rng(0).random(X.shape) < 0.1)])
    raw = model.encoder_.parse_table(X)
    inputs = {
        column.name: X[column.name].to_numpy(object, na_value="") if column.kind == "text" else x
        for column, x in zip(model.encoder_.columns, raw.T, strict=True)
    }
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    actual = onnxruntime.InferenceSession(path, options).run(None, inputs)
    if table.is_classification:
        indicators = np.eye(table.class_count)[table.y]
        return np.abs(actual[0] - model.predict_proba(X)).max() / indicators.std(axis=0).max()
    expected = [model.predict(X), *model.predict_interval(X).T]
    return np.abs(np.subtract(actual, expected)).max() / table.y.std()


def compute_membership_auc(table, model):
    """Return the larger AUC of the attacks by the centers and by the synthetic rows."""
    ensemble = model.ensemble_
    member = ensemble.members[0]
    X = ensemble.compute_inputs(ensemble.encoder.parse_table(pd.concat([table.X, table.X_test])))
    is_member = np.arange(len(X)) < len(table.X)

    def expand_rows(rows):
        return ensemble.dataset.expand_frequent_categories(rows * member.kernel.used)

    return max(
        roc_auc_score(
            is_member, -pairwise_distances_argmin_min(expand_rows(X), expand_rows(rows))[1]
        )
        for rows in (member.expansion.centers, ensemble.dataset.sample.X)
    )


def measure_table(table: Table, peer_error: float, directory: Path) -> dict:
    """Return the columns that the module's docstring lists, for one `table`."""
    y = table.y if table.is_classification else table.y[:, 0]
    peer_table, options = prepare_for_catboost(table)
    if table.is_classification:
        full, peer = (
            vacua.KernelLearningClassifier(n_jobs=1),
            catboost.CatBoostClassifier(**options),
        )
    else:
        full, peer = vacua.KernelLearningRegressor(n_jobs=1), catboost.CatBoostRegressor(**options)
    peer.set_params(thread_count=1).fit(peer_table.X[:PEER_ROW_COUNT], y[:PEER_ROW_COUNT])
    _, fit_seconds = measure_cpu_seconds(partial(full.fit, table.X, y))
    model, compress_seconds = measure_cpu_seconds(full.compress)
    vacua.save(model, directory / "model.vacua")

    coverage = np.nan
    if not table.is_classification:
        lower, upper = model.predict_interval(table.X_test).T
        coverage = np.mean((lower <= table.y_test[:, 0]) & (table.y_test[:, 0] <= upper))
    peer_predict = partial(get_predict_method(table, peer), thread_count=1)
    batch_ratio, row_ratio = (
        measure_latency(get_predict_method(table, model), table.X_test, row_count)
        / measure_latency(peer_predict, peer_table.X_test, row_count)
        for row_count in (BATCH_SIZE, 1)
    )
    error = compute_test_error(table, model)
    return {
        "centers": len(model.ensemble_.members[0].expansion.centers),
        "estimate": model.compression_loss_,
        "full": error / compute_test_error(table, full),
        "CatBoost": error / peer_error,
        "coverage": coverage,
        "compress": compress_seconds / fit_seconds,
        "batch": batch_ratio,
        "row": row_ratio,
        "MB": (directory / "model.vacua").stat().st_size / 1e6,
        "ONNX": compute_onnx_difference(table, model, directory / "model.onnx"),
        "AUC": compute_membership_auc(table, model),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    warm_up_vacua()
    peer_errors = pd.read_csv(options.directory / "peers.csv", index_col=["table", "peer"]).error
    records = {}
    with tempfile.TemporaryDirectory() as directory:
        for table in read_tables(options.directory, options.names):
            record = measure_table(table, peer_errors[table.name, "catboost"], Path(directory))
            records[table.name] = record
            values = ", ".join(f"{name} {value:.4g}" for name, value in record.items())
            print(f"{table.name}: {values}", flush=True)
    results = pd.DataFrame(records).T
    summary = results.agg(["min", "median", "max"])
    summary.loc["geometric mean"] = compute_geometric_mean(results)
    print(summary.to_string(float_format="{:.4g}".format))


if __name__ == "__main__":
    main()

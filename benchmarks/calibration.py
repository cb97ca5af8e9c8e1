"""Check prediction intervals, probabilities and feature selection, on few rows and with no signal.

    python benchmarks/calibration.py DIRECTORY ... [--rows 20 50] [--tables NAME ...] [--split 0]

Beside the directories' tables, seven are generated, with ties, almost no noise or a rare class.
Each is truncated to each number of training rows, and evaluated on up to 2,000 of the others:
unchanged, and with its target shuffled. Unless `--no-peers` is given, interval scores are compared
with split-conformal CatBoost's and, up to 50 rows, with that of scikit-learn's Gaussian process.
"""

import argparse
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from peers import encode_features, run_catboost
from scipy import special
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from suite import Table, compute_geometric_mean, count_training_rows, read_tables, split_table

from vacua import KernelLearningClassifier, KernelLearningRegressor

SCORED_LEVEL = 0.9
COVERAGE_LEVELS = 0.2, 0.5, SCORED_LEVEL, 0.99
MIN_TEST_ROWS = 30
MAX_TEST_ROWS = 2000
MAX_GAUSSIAN_PROCESS_ROWS = 50
GENERATED_ROW_COUNT = 4000

# The lower and the upper bounds, each of shape (rows, targets).
type Interval = tuple[np.ndarray, np.ndarray]


def generate_tables() -> Iterator[Table]:
    """Yield tables whose targets have many ties, almost no noise, or a rare class."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(GENERATED_ROW_COUNT, 5))).add_prefix("x")
    signal = (X.x0 + np.sin(2 * X.x1)).to_numpy()
    noise = rng.normal(size=GENERATED_ROW_COUNT)
    targets = {
        "ratings": (3 + signal + noise / 2).round().clip(1, 5),
        "sparse_counts": rng.poisson(np.exp(signal - 1.5)).astype(float),
        "censored": (signal + noise / 2).clip(0, 2),
        "near_deterministic": signal + 1e-4 * noise,
        "step": (signal > 0) + 1e-3 * noise,
    }
    for name, y in targets.items():
        yield split_table(name, 0, X, y[:, None])
    labels = {
        "rare_noisy_class": rng.random(GENERATED_ROW_COUNT) < special.expit(signal - 3.5),
        "rare_separable_class": signal > 2.2,
    }
    for name, y in labels.items():
        yield split_table(name, 2, X, y.astype(int))


def truncate_table(table: Table, row_count: int, shuffle_target: bool) -> Table:
    """Return `table` with `row_count` training rows. `shuffle_target` removes all signal."""
    X = pd.concat([table.X, table.X_test])
    y = np.concatenate([table.y, table.y_test])
    if shuffle_target:
        y = np.random.default_rng(row_count).permutation(y)
    test_rows = slice(row_count, row_count + MAX_TEST_ROWS)
    return replace(
        table, X=X[:row_count], y=y[:row_count], X_test=X[test_rows], y_test=y[test_rows]
    )


def compute_interval_score(table: Table, interval: Interval) -> float:
    """Return the mean width of `interval` plus 2 / (1 − level) times any miss, standardized."""
    lower, upper = interval
    y = table.y_test
    miss_distances = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
    scores = upper - lower + 2 / (1 - SCORED_LEVEL) * miss_distances
    return float((scores / y.std(axis=0)).mean())


def predict_conformal_interval(table: Table) -> Interval:
    """Return CatBoost's split-conformal interval, calibrated on a fifth of the rows of `table`."""
    n = count_training_rows(len(table.X))
    calibration_count = len(table.X) - n
    X_unseen = pd.concat([table.X[n:], table.X_test])
    if np.ptp(table.y[:n], axis=0).all():
        prediction = run_catboost(replace(table, X=table.X[:n], y=table.y[:n], X_test=X_unseen))
    else:
        prediction = np.tile(table.y[:n].mean(axis=0), (len(X_unseen), 1))
    calibration_prediction, test_prediction = np.split(prediction, [calibration_count])
    sorted_errors = np.sort(np.abs(calibration_prediction - table.y[n:]), axis=0)
    rank = min(int(np.ceil(SCORED_LEVEL * (calibration_count + 1))), calibration_count)
    radius = sorted_errors[rank - 1]
    return test_prediction - radius, test_prediction + radius


def predict_gaussian_process_interval(table: Table) -> Interval:
    """Return the interval of a GP with one length scale and noise, on the standardized `table`."""
    X, X_test = encode_features(table)
    kernel = 1.0 * kernels.RBF(X.shape[1] ** 0.5) + kernels.WhiteKernel(0.1)
    process = GaussianProcessRegressor(kernel, normalize_y=True).fit(X, table.y)
    mean, std = process.predict(X_test, return_std=True)
    mean = mean.reshape(table.y_test.shape)
    radius = special.ndtri((1 + SCORED_LEVEL) / 2) * std.reshape(table.y_test.shape)
    return mean - radius, mean + radius


def evaluate_intervals(table: Table, include_peers: bool) -> dict[str, float]:
    """Return the coverages on `table`, and with `include_peers` the ratios of interval scores."""
    model = KernelLearningRegressor().fit(table.X, table.y)
    metrics = {"selects nothing": float(not model.get_support().any())}
    intervals = {}
    for level in COVERAGE_LEVELS:
        lower, upper = np.moveaxis(model.predict_interval(table.X_test, level), -1, 0)
        intervals[level] = lower, upper
        metrics[f"covers {level:.0%}"] = ((lower <= table.y_test) & (table.y_test <= upper)).mean()
    if include_peers:
        score = compute_interval_score(table, intervals[SCORED_LEVEL])
        catboost_score = compute_interval_score(table, predict_conformal_interval(table))
        metrics["score / CatBoost"] = score / catboost_score
        if len(table.X) <= MAX_GAUSSIAN_PROCESS_ROWS:
            process_score = compute_interval_score(table, predict_gaussian_process_interval(table))
            metrics["score / GP"] = score / process_score
    return metrics


def evaluate_probabilities(table: Table) -> dict[str, float]:
    """Return the log loss on the seen classes of `table`, over that of add-one frequencies."""
    model = KernelLearningClassifier().fit(table.X, table.y)
    is_seen = np.isin(table.y_test, model.classes_)
    labels = table.y_test[is_seen]
    probabilities = model.predict_proba(table.X_test[is_seen])
    label_probabilities = probabilities[np.arange(len(labels)), model.classes_.searchsorted(labels)]
    label_frequencies = (np.bincount(table.y)[labels] + 1) / (len(table.y) + len(model.classes_))
    ratio = np.log(label_probabilities).mean() / np.log(label_frequencies).mean()
    return {"selects nothing": float(not model.get_support().any()), "log loss": ratio}


def summarize_fits(fits: pd.DataFrame) -> pd.Series:
    """Return the mean and worst-case metrics of `fits`, which has one row per fit."""
    coverages = fits["covers 90%"].dropna()
    summary = {
        **fits.filter(regex="covers|selects").mean(),
        "under 70%": f"{(coverages < 0.7).sum()} of {len(coverages)}",
        **compute_geometric_mean(fits.filter(like="score")),
        "worst log loss": fits["log loss"].max(),
    }
    return pd.Series(summary)


def read_selected_tables(options: argparse.Namespace) -> Iterator[Table]:
    """Yield the generated tables and those in `options.directories`, or just `options.tables`."""
    for table in generate_tables():
        if not options.tables or table.name in options.tables:
            yield table
    for directory in options.directories:
        names = list(pd.read_csv(directory / "index.csv").name)
        if options.tables:
            names = [name for name in names if name in options.tables]
        if names:
            yield from read_tables(directory, names, options.split)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--rows", nargs="+", type=int, default=[20, 50, 150, 500, 2000])
    parser.add_argument("--tables", nargs="+", help="by default, all")
    parser.add_argument("--split", type=int, default=0, help="a seed to reshuffle the rows by")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--out", type=Path, help="write each fit's metrics to this CSV file too")
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    records = []
    for full_table in read_selected_tables(options):
        for row_count, is_shuffled in product(options.rows, (False, True)):
            table = truncate_table(full_table, row_count, shuffle_target=is_shuffled)
            has_constant_target = not np.ptp(table.y, axis=0).all()
            if len(table.y_test) < MIN_TEST_ROWS or has_constant_target:
                continue
            if table.is_classification:
                metrics = evaluate_probabilities(table)
            else:
                metrics = evaluate_intervals(table, include_peers=options.peers and not is_shuffled)
            record = {"table": table.name, "shuffled": is_shuffled, "rows": row_count} | metrics
            records.append(record)
            print(record, flush=True)

    fits = pd.DataFrame(records)
    if options.out:
        fits.to_csv(options.out, index=False)
    summaries = fits.groupby(["shuffled", "rows"]).apply(summarize_fits)
    print(summaries.to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()

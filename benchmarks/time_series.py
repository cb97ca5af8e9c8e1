"""Measure forecasts of single series against ETS, and of dated tables against CatBoost.

python benchmarks/time_series.py series FILE       # with the columns series, date and value
python benchmarks/time_series.py tables DIRECTORY  # whose index.csv has a column `time`
"""

import argparse
import warnings
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from peers import run_catboost
from suite import read_tables

from vacua import KernelLearningRegressor

CUTOFF_FRACTIONS = 0.4, 0.5, 0.6, 0.7, 0.8
TEST_FRACTION = 0.2
TEST_YEARS = 2


def forecast_with_coverage(X, y, X_test, y_test):
    """Return vacua's predictions, and the fraction of `y_test` in its 90% intervals."""
    forecast = KernelLearningRegressor().fit(X, y).describe_rows(X_test)
    lower, upper = np.moveaxis(forecast.interval, -1, 0)
    return forecast.prediction, np.mean((lower <= y_test) & (y_test <= upper))


def forecast_ets(y, period, horizon):
    """Return the forecast of the ETS model with the lowest AICc, among the 15 stable ones."""
    from statsmodels.tsa.exponential_smoothing.ets import ETSModel

    trends = (None, False), ("add", False), ("add", True)
    fits = []
    for error, (trend, is_damped), season in product(["add", "mul"], trends, [None, "add", "mul"]):
        if (error, season) != ("add", "mul"):
            model = ETSModel(pd.Series(y), error, trend, is_damped, season, period)
            with warnings.catch_warnings(action="ignore"):
                fits.append(model.fit(disp=False))
    return min(fits, key=lambda fit: fit.aicc).forecast(horizon).to_numpy()


def measure_series(path):
    """Print the RMSE over that of ETS, and the coverage, on the last two years of each series."""
    results = {}
    for name, rows in pd.read_csv(path, parse_dates=["date"]).groupby("series"):
        period = round(pd.Timedelta(days=365) / rows.date.diff().median())
        horizon = TEST_YEARS * period
        X, y = rows[["date"]], rows.value.to_numpy()
        past, future = slice(-horizon), slice(-horizon, None)
        actual, coverage = forecast_with_coverage(X[past], y[past], X[future], y[future])
        errors = np.array([actual, forecast_ets(y[past], period, horizon)]) - y[future]
        actual_error, ets_error = np.linalg.norm(errors, axis=1)
        results[name] = actual_error / ets_error, coverage
        print(f"{name}: ÷ ETS {actual_error / ets_error:.2f}, covers {coverage:.0%}", flush=True)
    ratios, coverages = np.array(list(results.values())).T
    print(
        f"Geometric mean {np.exp(np.log(ratios).mean()):.3f}, "
        f"mean coverage {coverages.mean():.1%}, "
        f"at least 50% on {np.sum(coverages >= 0.5)} of {len(coverages)}"
    )


def split_by_time(table, time_column, cutoff_fraction):
    """Return `table` with the earliest rows by `time_column` to train on, and the next to test."""
    X = pd.concat([table.X, table.X_test])
    y = np.concatenate([table.y, table.y_test])
    order = np.argsort(X[time_column].to_numpy(), stable=True)
    fractions = np.array([cutoff_fraction, cutoff_fraction + TEST_FRACTION])
    past, future, _ = np.split(order, (fractions * len(order)).astype(int))
    return replace(table, X=X.iloc[past], y=y[past], X_test=X.iloc[future], y_test=y[future])


def measure_tables(directory):
    """Print the error over CatBoost's, and the coverage, at each cut-off of each dated table."""
    time_columns = pd.read_csv(directory / "index.csv", index_col="name").time.dropna()
    for shuffled_table in read_tables(directory, list(time_columns.index)):
        for fraction in CUTOFF_FRACTIONS:
            table = split_by_time(shuffled_table, time_columns[shuffled_table.name], fraction)
            actual, coverage = forecast_with_coverage(table.X, table.y, table.X_test, table.y_test)
            ratio = table.compute_error(actual) / table.compute_error(run_catboost(table))
            print(f"{table.name} {fraction}: ÷ CatBoost {ratio:.3f}, covers {coverage:.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["series", "tables"])
    parser.add_argument("path", type=Path)
    options = parser.parse_args()
    {"series": measure_series, "tables": measure_tables}[options.kind](options.path)


if __name__ == "__main__":
    main()

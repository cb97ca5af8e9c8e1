"""The seasonal naive forecast, a baseline for one time series or for many in one table."""

import numpy as np
import pandas as pd

from vacua.preprocessing.time import find_periods

_CALENDAR_PERIOD_DAYS = 1, 7, 365.25
_MIN_SEASON_LENGTH = 2
_MIN_FILLED_FRACTION = 0.3  # of all pairs of a series and a time, that have a row
_MIN_CELL_GROWTH = 1.2  # in the number of those pairs; a few repeated times are not a second series


def predict_seasonal_naive(
    X: pd.DataFrame,
    y: np.ndarray,
    times: np.ndarray,
    weights: np.ndarray,
    train_mask: np.ndarray,
    test_mask: np.ndarray,
) -> np.ndarray:
    """Forecast each test row by its series' latest training value at the same phase of the season.

    A series with no value at that phase repeats its latest one. A new series gets the mean.

    Args:
        X: The inputs, among which some may identify the series.
        y: The targets, of shape (rows, targets). They may be NaN.
        times: Each row's date or number, of which there are at least two distinct ones.
        weights: The rows' weights, for the mean of those that share a series and a time.
        train_mask: The rows to forecast from.
        test_mask: The rows to forecast.

    Returns:
        Shape (test rows, targets).
    """
    is_date = times.dtype.kind == "M"
    steps, step_size = _convert_to_steps(
        (times - times.min()) / np.timedelta64(1, "D") if is_date else times
    )
    series_ids = _identify_series(X, steps)
    forecasts = []
    for target in y.T:
        is_known = train_mask & ~np.isnan(target)
        if is_date:
            lengths = [period / step_size for period in _CALENDAR_PERIOD_DAYS]
        else:
            lengths = find_periods(steps[is_known].astype(float), target[is_known])
        season_length = next((round(n) for n in lengths if n >= _MIN_SEASON_LENGTH), 1)
        rows = pd.DataFrame(
            {"series": series_ids, "phase": steps % season_length, "step": steps}
            | {"total": target * weights, "weight": weights}
        )
        forecasts.append(_repeat_latest_values(rows[is_known], rows[test_mask]))
    return np.column_stack(forecasts)


def _convert_to_steps(times: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each time as a whole number of typical gaps since the first, and that gap."""
    distinct_times, time_indices = np.unique(times, return_inverse=True)
    gaps = np.diff(distinct_times)
    step_size = float(np.median(gaps))
    # Each gap is rounded separately, so that months of unequal length do not drift.
    steps = np.append(0, np.cumsum(np.rint(gaps / step_size))).astype(int)
    return steps[time_indices], step_size


def _identify_series(X: pd.DataFrame, steps: np.ndarray) -> np.ndarray:
    """Return each row's series, from the columns whose values recur at many of the `steps`.

    While rows share a series and a step, the column that separates the most of them is added.
    """
    time_ids, distinct_steps = pd.factorize(steps)
    column_codes = [pd.factorize(X[name], use_na_sentinel=False)[0] for name in X]

    def count_cells(series_ids: np.ndarray) -> int:
        return len(pd.unique(series_ids * len(distinct_steps) + time_ids))

    def is_dense(series_ids: np.ndarray) -> bool:
        grid_size = (series_ids.max() + 1) * len(distinct_steps)
        return count_cells(series_ids) >= _MIN_FILLED_FRACTION * grid_size

    series_ids = np.zeros(len(X), int)
    while True:
        refinements = [pd.factorize(series_ids * len(X) + codes)[0] for codes in column_codes]
        best_ids = max(filter(is_dense, refinements), key=count_cells, default=series_ids)
        if count_cells(best_ids) < _MIN_CELL_GROWTH * count_cells(series_ids):
            return series_ids
        series_ids = best_ids


def _repeat_latest_values(train_rows: pd.DataFrame, test_rows: pd.DataFrame) -> np.ndarray:
    """Return the forecasts for `test_rows`, from the totals and the weights of `train_rows`."""
    cells = train_rows.groupby(["step", "series", "phase"]).sum()
    means = (cells["total"] / cells["weight"]).rename("forecast")
    forecasts = np.full(len(test_rows), cells["total"].sum() / cells["weight"].sum())
    for keys in (["series"], ["series", "phase"]):
        latest = test_rows.join(means.groupby(keys).last(), on=keys)["forecast"]
        forecasts = np.where(latest.isna(), forecasts, latest)
    return forecasts

"""The seasonal naive baseline, and what `vacua fit` says about dated tables."""

import numpy as np
import pandas as pd
import pytest
from commands import run_cli_json

from vacua.report.seasonal_naive import predict_seasonal_naive


def forecast_after(X, y, times, cutoff):
    times = np.asarray(times)
    is_training = times < cutoff
    y = np.asarray(y, float)[:, None]
    return predict_seasonal_naive(X, y, times, np.ones(len(y)), is_training, ~is_training)[:, 0]


@pytest.mark.parametrize(
    ("frequency", "season_length"),
    [("h", 24), ("D", 7), ("W", 52), ("MS", 12), ("QE", 4), ("YS", 1)],
)
def test_dates_repeat_the_latest_calendar_season(frequency, season_length):
    dates = pd.date_range("1900-01-01", periods=200, freq=frequency).to_numpy()
    indices = np.r_[[0] * 4, 5:50, 51:200]  # gaps and a repeated time do not change the forecast
    X = pd.DataFrame({"weather": np.random.default_rng(0).choice(["sun", "rain"], len(indices))})
    actual = forecast_after(X, indices, dates[indices], dates[130])
    assert actual.tolist() == (130 - season_length + np.arange(70) % season_length).tolist()


def test_numeric_times_repeat_the_period_of_the_target():
    times = np.arange(120)
    y = 10 * np.sin(2 * np.pi * times / 9) + np.random.default_rng(0).normal(size=120)
    actual = forecast_after(pd.DataFrame({"t": times}), y, times, 111)
    assert actual.tolist() == y[102:111].tolist()


def test_each_series_of_a_panel_repeats_its_own_values():
    rng = np.random.default_rng(0)
    month, store, item = np.indices((36, 4, 3)).reshape(3, -1)
    dates = pd.date_range("2020-01-01", periods=36, freq="MS").to_numpy()
    X = pd.DataFrame({"sale": rng.random(432) < 0.5, "store": store, "item": item, "month": month})
    X["price"] = rng.random(432)
    y = rng.normal(size=432)
    assert forecast_after(X, y, dates[month], dates[24]).tolist() == y[144:288].tolist()


def test_short_and_new_series_fall_back_to_the_latest_value_and_the_mean():
    dates = np.datetime64("2024-01-01") + np.array([0, 1, 1, 2, 2, 3, 3], "timedelta64[D]")
    X = pd.DataFrame({"store": [*"aaaabab"]})
    actual = forecast_after(X, [1, 2, 6, 0, 0, 0, 0], dates, dates[3])
    assert actual.tolist() == [4, 3, 4, 3]


@pytest.fixture
def fit_arguments(tmp_path, short_training):
    dates = pd.date_range("2015-01-01", periods=60, freq="MS")
    pd.DataFrame({"sold": dates, "y": np.arange(60) * 2}).to_csv(tmp_path / "t.csv", index=False)
    return "fit", tmp_path / "t.csv", "--target", "y", "--metric", "scalar", "--out", tmp_path / "m"


def test_time_split_has_the_baseline_and_no_leakage_note(fit_arguments):
    result = run_cli_json(*fit_arguments, "--time", "sold", "--holdout", 0.2)
    assert result["test"]["targets"][0]["scores"]["seasonal naive"]["mae"] == 24
    assert result["give_aways"] == []
    assert not any("--time" in note for note in result["notes"])


def test_random_split_of_a_dated_table_has_a_note(fit_arguments):
    result = run_cli_json(*fit_arguments, "--holdout", 0.2)
    assert "seasonal naive" not in result["test"]["targets"][0]["scores"]
    assert any("not test a forecast" in note and "--time sold" in note for note in result["notes"])

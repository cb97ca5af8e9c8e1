"""The series model against dense formulas, and the robust range."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime

from vacua.extrapolation.series import Series, SeriesModel
from vacua.extrapolation.validation import predict_validated
from vacua.preprocessing.ranges import find_value_range

POSITIONS = np.linspace(-1, 0, 60)


def fit_series(values, period=None):
    orders = np.arange(1.0, 4) if period else np.zeros(0)
    waves = np.exp(2j * np.pi * np.outer(POSITIONS, orders) / (period or 1))
    noise = np.random.default_rng(0).normal(size=60) / 20
    return SeriesModel(Series(POSITIONS, (values + noise)[:, None], np.ones(60), waves, orders))


def test_the_gradient_of_the_loss_matches_finite_differences():
    model = fit_series(POSITIONS**2 + np.sin(10 * np.pi * POSITIONS), period=0.2)
    point = np.random.default_rng(1).normal(size=10) - 2
    expected = approx_fprime(point, lambda p: model._compute_loss(p)[0], 1e-6)
    np.testing.assert_allclose(model._compute_loss(point)[1], expected, atol=1e-3)


def test_held_out_forecasts_match_solves_on_the_earlier_bins():
    model = fit_series(np.exp(2 * POSITIONS))
    K, y = model._build_covariance(model._variances), model._y[:, 0]
    held_out = model.predict_held_out()
    for index, origin in (59, 58), (59, 45), (30, 10):
        earlier = slice(origin + 1)
        weights = np.linalg.solve(K[earlier, earlier], K[earlier, index])
        expected_variance = K[index, index] - weights @ K[earlier, index]
        assert held_out.errors[index, origin, 0] == pytest.approx(y[index] - weights @ y[earlier])
        assert held_out.variances[index, origin] == pytest.approx(expected_variance, rel=1e-5)


@pytest.mark.parametrize(
    "function", [lambda u: 3 * u, lambda u: np.exp(-6 * (u + 1))], ids=["line", "decay"]
)
def test_a_trend_continues_within_its_variance(function):
    horizons = np.array([0.1, 0.25])
    forecast = predict_validated(fit_series(function(POSITIONS)), horizons)
    errors = np.abs(forecast.means[:, 0] - function(horizons))
    assert errors.max() < 0.1
    assert (errors < 2 * np.sqrt(forecast.variances[:, 0])).all()


def test_a_shock_does_not_change_the_cycle():
    is_shock = (POSITIONS > -0.6) & (POSITIONS < -0.45)
    model = fit_series(np.cos(6 * np.pi * POSITIONS) - 5 * is_shock, period=1 / 3)
    np.testing.assert_allclose(model.predict_amplitudes()[:, 0], [1, 0, 0], atol=0.05)


def test_a_few_stray_values_do_not_set_the_range():
    values = np.arange(200.0)
    assert find_value_range(np.append(values, [-900, 5000, 5001])) == (0, 199, 1, 1)
    assert find_value_range(np.append(values, [5000] * 40)).high == 5000
    assert find_value_range(np.array([0.0, 0, 1])) == (0, 1, 0.25, 0.25)


@pytest.mark.parametrize(("last_target", "expected"), [(150, 199), (np.nan, 199), (2000, 5000)])
def test_a_distant_value_sets_the_range_only_with_an_atypical_target(last_target, expected):
    x = np.append(np.arange(200.0), 5000)
    y = np.append(np.arange(200.0), last_target)[:, None]
    assert find_value_range(x, y).high == expected
    assert find_value_range(-x, y).low == -expected

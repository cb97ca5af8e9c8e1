"""`return_cov` and `sample_y`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import vacua
from vacua import KernelLearningRegressor, backends
from vacua.kernels import Gaussian


def compute_correlation(covariance):
    return covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))


def fit_fixed_kernel(n):
    """Return a model with a fixed kernel, scikit-learn's equivalent, and test rows."""
    rng = np.random.default_rng(0)
    X, X_test = rng.normal(size=(n, 2)), rng.normal(size=(25, 2)) / 2
    y = np.sin(X @ [[2, 1], [1, -1]]) + 0.1 * rng.normal(size=(n, 2))
    model = KernelLearningRegressor(Gaussian(), np.eye(2) / 2, lam=0.01 / n).fit(X, y)
    process = GaussianProcessRegressor(kernels.RBF(), alpha=0.01, optimizer=None).fit(X, y)
    return model, process, X_test


def test_shapes_and_correlations_are_those_of_a_gaussian_process():
    model, process, X_test = fit_fixed_kernel(40)
    actual, expected = (
        model.predict(X_test, noise=False, return_cov=True)[1],
        process.predict(X_test, return_cov=True)[1],
    )
    assert actual.shape == expected.shape == (25, 25, 2)
    np.testing.assert_allclose(
        compute_correlation(actual[..., 1]), compute_correlation(expected[..., 1]), atol=1e-5
    )
    assert model.sample_y(X_test, 3).shape == process.sample_y(X_test, 3).shape


def test_nearest_neighbors_approximate_conditioning_on_many_rows(monkeypatch):
    model, process, X_test = fit_fixed_kernel(400)
    monkeypatch.setattr("vacua.solvers.variance.MAX_COVARIANCE_ROWS", 250)
    actual, expected = (
        model.predict(X_test, noise=False, return_cov=True)[1],
        process.predict(X_test, return_cov=True)[1],
    )
    assert (
        1e-4
        < np.abs(compute_correlation(actual[..., 0]) - compute_correlation(expected[..., 0])).mean()
        < 0.1
    )


@pytest.fixture(scope="module")
def forecast():
    rng = np.random.default_rng(1)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(100) // 10 * 1.0, "D")
    X = pd.DataFrame({"day": days, "x": rng.normal(size=100), "site": rng.choice([*"abc"], 100)})
    y = np.arange(100) / 20 + X.x + (X.site == "a") + 0.2 * rng.normal(size=100)
    X_test = X[68:].assign(x=X.x[68:].mask(X.x[68:] > 1)).replace({"site": {"c": "new"}})
    return KernelLearningRegressor().fit(X[:70], y[:70]), X_test


@pytest.mark.parametrize("noise", [True, False])
def test_the_diagonal_is_the_squared_standard_deviation(forecast, noise):
    model, X_test = forecast
    mean, covariance = model.predict(X_test, noise=noise, return_cov=True)
    np.testing.assert_allclose(
        [mean, np.sqrt(covariance.diagonal())], model.predict(X_test, True, noise)
    )
    np.testing.assert_allclose(covariance, covariance.T, atol=1e-12)
    assert np.linalg.eigvalsh(covariance).min() > -1e-9


def test_the_errors_of_a_forecast_are_correlated(forecast):
    model, X_test = forecast
    X_future = X_test[:2].assign(
        day=pd.to_datetime(["2025-01-01", "2025-01-05"]), x=[-1, 1], site="a"
    )
    assert compute_correlation(model.predict(X_future, return_cov=True)[1])[0, 1] > 0.9


def test_samples_have_that_mean_and_covariance(forecast):
    model, X_test = forecast
    mean, covariance = model.predict(X_test, return_cov=True)
    draws, std = model.sample_y(X_test, 20_000, 3), np.sqrt(covariance.diagonal())
    assert np.abs((draws.mean(axis=1) - mean) / std).max() < 0.03
    assert np.abs((np.cov(draws) - covariance) / np.outer(std, std)).max() < 0.04
    np.testing.assert_array_equal(model.sample_y(X_test, 2, 3), model.sample_y(X_test, 2, 3))
    assert (model.sample_y(X_test, 1, np.random.RandomState(0)) != model.sample_y(X_test)).all()
    duplicate_draws = model.sample_y(X_test.iloc[[0, 0]].assign(x=0.0, site="a"), 5, noise=False)
    np.testing.assert_allclose(duplicate_draws[0], duplicate_draws[1], atol=1e-3)


def test_measurements_in_a_new_group_share_its_intercept(tmp_path):
    rng = np.random.default_rng(0)
    X, groups = rng.normal(size=(90, 1)), np.arange(90) % 15
    y = 3 * X[:, 0] + rng.normal(size=15)[groups] + 0.2 * rng.normal(size=90)
    model = KernelLearningRegressor(metric="scalar").fit(X, y, groups=groups)
    correlation = compute_correlation(
        model.predict(np.zeros((3, 1)), return_cov=True, groups=[20, 20, 21])[1]
    )
    assert correlation[0, 1] > 0.85 > 0.5 > correlation[0, 2]
    vacua.save(model, tmp_path / "model")  # format 2 recovers the ratio of the two variances
    loaded = vacua.load(tmp_path / "model")
    for groups in ([20, 20, 21], [1, 1, 2]):
        actual = loaded.predict(np.zeros((3, 1)), return_cov=True, groups=groups)[1]
        expected = model.predict(np.zeros((3, 1)), return_cov=True, groups=groups)[1]
        np.testing.assert_allclose(actual, expected, rtol=1e-9)


def test_errors_name_their_cause(forecast, monkeypatch):
    model, X_test = forecast
    with pytest.raises(RuntimeError, match="At most one"):
        model.predict(X_test, return_std=True, return_cov=True)
    with pytest.raises(ValueError, match="n_samples"):
        model.sample_y(X_test, 0)
    monkeypatch.setattr(backends.threads, "get_free_memory", lambda: 10**9)
    with pytest.raises(MemoryError, match=r"covariance of 20,000 rows.*return_std"):
        model.sample_y(X_test.iloc[np.zeros(20_000, int)])

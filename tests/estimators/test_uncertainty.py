"""Standard deviations, intervals, gradients and leave-one-out residuals."""

import dense
import numpy as np
import pandas as pd
import pytest
from dense import compute_rms

from vacua import KernelLearningRegressor
from vacua.kernels import Gaussian


def make_heteroscedastic_data(n, seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n, 2))
    return X, 2 * X[:, 0] + np.sin(2 * X[:, 1]) + rng.normal(size=n) * np.exp(X[:, 0]) / 8


@pytest.fixture(scope="module")
def model():
    return KernelLearningRegressor().fit(*make_heteroscedastic_data(1500, 0))


@pytest.mark.parametrize("level", [0.5, 0.9, 0.99])
def test_intervals_cover(model, level):
    X, y = make_heteroscedastic_data(4000, 1)
    lower, upper = model.predict_interval(X, level).T
    assert ((lower <= y) & (y <= upper)).mean() == pytest.approx(
        level, abs=0.04 if level < 0.99 else 0.01
    )


def test_the_standard_deviation_follows_the_noise_and_grows_away_from_the_data(model):
    X = np.array([[-1.5, 0], [1.5, 0], [1.5, 10], [1.5, 100]])
    _, std = model.predict(X, return_std=True)
    assert 4 * std[0] < std[1] < std[2] < std[3]
    assert std[1] == pytest.approx(np.exp(1.5) / 8, rel=0.3)
    assert model.predict(X, return_std=True, noise=False)[1][1] < std[1] / 2
    assert model.is_far(X).tolist() == [False, False, True, True]
    assert model.is_far(make_heteroscedastic_data(1000, 2)[0]).mean() < 0.01


def test_on_few_rows_the_variance_is_that_of_the_gaussian_process():
    X, y = make_heteroscedastic_data(60, 0)
    X_test = np.random.default_rng(1).normal(size=(20, 2)) * 2
    model = KernelLearningRegressor(Gaussian(), np.eye(2), lam=0.001).fit(X, y)
    cross, A = (
        dense.compute_gram(Gaussian(), np.eye(2), X_test, X),
        dense.compute_gram(Gaussian(), np.eye(2), X),
    )
    variance = 1 - np.einsum("ij,ji->i", cross, np.linalg.solve(A + 0.06 * np.eye(60), cross.T))
    (member,) = model.ensemble_.members
    actual = member.posterior.predict_variance(model.ensemble_.compute_inputs(X_test))
    centered = (y - y.mean()) / y.std()
    variance_scale = centered @ np.linalg.solve(A + 0.06 * np.eye(60), centered) / 60
    np.testing.assert_allclose(actual, variance_scale * variance, rtol=1e-6)


@pytest.mark.usefixtures("short_training")
def test_several_targets():
    X, y = make_heteroscedastic_data(100, 0)
    model = KernelLearningRegressor().fit(X, np.column_stack([y, 1000 * y]))
    bounds = model.predict_interval(X[:7])
    assert bounds.shape == (7, 2, 2)
    np.testing.assert_allclose(bounds[:, 1], 1000 * bounds[:, 0], rtol=1e-4)
    assert model.predict_gradient(X[:7]).shape == (7, 2, 2)


def test_the_gradient_matches_finite_differences():
    X, y = make_heteroscedastic_data(600, 0)
    frame = pd.DataFrame(
        {"a": 100 * X[:, 0], "b": np.exp(X[:, 1]), "c": np.where(y > 0, "up", "down")}
    )
    model = KernelLearningRegressor().fit(frame, y + (X[:, 1] > 1))
    assert any(part.power == 1 for part in model.parts_)
    queries = frame[:20].assign(a=frame.a[:20] + 0.123, b=frame.b[:20] * 1.01)
    gradients = model.predict_gradient(queries)
    for j, name in enumerate("ab"):
        up, down = (
            model.predict(queries.assign(**{name: queries[name] + h})) for h in (1e-7, -1e-7)
        )
        np.testing.assert_allclose(gradients[:, j], (up - down) / 2e-7, rtol=1e-3, atol=1e-4)
    assert np.isnan(gradients[:, 2]).all()


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
def test_leave_one_out_residuals_match_refitting(solver):
    X, y = make_heteroscedastic_data(40, 0)
    model = KernelLearningRegressor(Gaussian(), np.eye(2), lam=0.001, solver=solver).fit(X, y)
    A, centered = dense.compute_gram(Gaussian(), np.eye(2), X) + 0.04 * np.eye(40), y - y.mean()
    expected = [
        centered[i]
        - A[i, is_other] @ np.linalg.solve(A[np.ix_(is_other, is_other)], centered[is_other])
        for i, is_other in enumerate(~np.eye(40, dtype=bool))
    ]
    np.testing.assert_allclose(model.loo_residuals(), expected, atol=1e-9)


def test_replicates_do_not_validate_each_other():
    """Each sample is measured four times, and has a random intercept that X cannot explain."""

    def make_replicates(sample_count, seed):
        rng, groups = np.random.default_rng(seed), np.arange(4 * sample_count) // 4
        X, intercepts = (
            rng.normal(size=(sample_count, 3))[groups],
            rng.normal(size=sample_count)[groups],
        )
        return X + rng.normal(size=X.shape) / 1000, 2 * X[:, 0] + intercepts, groups

    (X, y, groups), (X_test, truth, _) = make_replicates(120, 0), make_replicates(500, 1)
    model = KernelLearningRegressor().fit(X, y, groups=groups)
    assert compute_rms(model.loo_residuals()) == pytest.approx(1, abs=0.2)
    assert compute_rms(model.predict(X_test) - truth) < 1.1
    lower, upper = model.predict_interval(X_test).T
    assert ((lower <= truth) & (truth <= upper)).mean() > 0.83
    assert compute_rms(KernelLearningRegressor().fit(X, y).loo_residuals()) == pytest.approx(
        1, abs=0.2
    )


@pytest.mark.parametrize(("levels", "n"), [(2, 800), (5, 1500)])
def test_a_table_of_few_distinct_rows(levels, n):
    rng = np.random.default_rng(0)
    X, cells = rng.integers(levels, size=(n + 3000, 3)), rng.normal(size=(levels,) * 3)
    truth = cells[tuple(X.T)]
    y = truth + rng.normal(size=len(X)) / 2
    model = KernelLearningRegressor().fit(X[:n], y[:n])
    cell_mean_error = np.sqrt(levels**3 / n) / 2
    assert compute_rms(model.predict(X[n:]) - truth[n:]) < 1.3 * cell_mean_error
    lower, upper = model.predict_interval(X[n:]).T
    assert ((lower <= y[n:]) & (y[n:] <= upper)).mean() == pytest.approx(0.9, abs=0.03)
    assert model.get_support().all()


def test_site_intercepts_are_not_attributed_to_a_site_level_column():
    rng, sites = np.random.default_rng(0), np.arange(400) % 10
    X = np.column_stack([rng.normal(size=400), rng.normal(size=10)[sites]])
    intercepts = rng.normal(size=10)
    y = np.sin(2 * X[:, 0]) + intercepts[sites] + rng.normal(size=400) / 10
    model = KernelLearningRegressor().fit(X, y, groups=sites)
    X_test = rng.normal(size=(200, 2))
    assert compute_rms(model.predict(X_test) - np.sin(2 * X_test[:, 0]) - intercepts.mean()) < 0.15
    assert model.get_support().tolist() == [True, False]
    assert compute_rms(model.loo_residuals()) > 0.5


def test_a_real_effect_of_a_site_level_column_is_kept():
    rng, sites = np.random.default_rng(0), np.arange(250) % 25

    def compute_truth(X):
        return np.sin(2 * X[:, 0]) + 1.5 * np.tanh(2 * X[:, 1])

    X = np.column_stack([rng.normal(size=250), rng.normal(size=25)[sites]])
    y = compute_truth(X) + 0.3 * rng.normal(size=25)[sites] + rng.normal(size=250) / 10
    model = KernelLearningRegressor().fit(X, y, groups=sites)
    X_test = rng.normal(size=(200, 2))
    assert compute_rms(model.predict(X_test) - compute_truth(X_test)) < 0.4  # 1.2 without it

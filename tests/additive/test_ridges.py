"""`RidgeFunctionRegressor`, and the marginal likelihood that it optimizes."""

from typing import NamedTuple

import dense
import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import normalize

import vacua
from vacua import RidgeFunctionRegressor
from vacua.additive import ridge_optimization
from vacua.additive.ridge_likelihood import RidgeData, RidgeEvaluation, RidgeObjective
from vacua.kernels import Component, Gaussian, Kernel, RationalQuadratic, Sobolev, Term
from vacua.learning.sample import TrainingSample
from vacua.likelihoods import GaussianLikelihood
from vacua.solvers import Hyperparameters

TRUE_CURVES = (lambda z: 1.5 * np.sin(2 * z), np.abs, lambda z: np.tanh(2 * z))
COLUMN_SCALES = np.logspace(-4, 4, 15)
COLUMN_OFFSET = 100
OBJECTIVE_OPTIONS = [{}, {"relative_noise": 0.02}, {"has_groups": True}]


class RidgeSum(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    directions: np.ndarray


def make_ridge_sum(n, d=15, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    directions = normalize(rng.normal(size=(3, d)))
    f = sum(curve(X @ u) for curve, u in zip(TRUE_CURVES, directions, strict=True))
    return RidgeSum(X, f + 0.1 * rng.normal(size=n), directions)


def compute_rmse(model, X, y):
    return dense.compute_rms(model.predict(X) - y)


@pytest.fixture(scope="module")
def data():
    """Rows whose columns are far from the origin, and have scales that differ by 10⁸."""
    X, y, directions = make_ridge_sum(1300)
    return RidgeSum((X + COLUMN_OFFSET) * COLUMN_SCALES, y + 50, directions)


@pytest.fixture(scope="module")
def model(data):
    """A model of the first 300 rows of `data`."""
    return RidgeFunctionRegressor().fit(data.X[:300], data.y[:300])


def test_recovers_the_ridge_count_and_the_directions(model, data):
    assert model.rank_ == 3
    cosines = np.abs(data.directions @ normalize(model.components_ * COLUMN_SCALES).T)
    assert cosines.max(axis=1).min() > 0.995
    assert cosines[0].argmax() == 0  # the sine explains the most variance
    assert compute_rmse(model, data.X[300:], data.y[300:]) < 0.15


def test_curves_sum_to_the_prediction(model, data):
    values = model.curves(model.transform(data.X)).values
    assert model.intercept_ + values.sum(axis=1) == pytest.approx(model.predict(data.X), abs=1e-7)
    assert values[:300].mean(axis=0) == pytest.approx(np.zeros(3), abs=1e-7)


def test_recovers_each_curve(model, data):
    X = data.X[:300]
    values = model.curves(model.transform(X)).values
    for curve, u in zip(TRUE_CURVES, data.directions, strict=True):
        expected = curve((X / COLUMN_SCALES - COLUMN_OFFSET) @ u)
        assert (values - expected[:, None]).std(axis=0).min() < 0.08


def test_default_curves_span_the_training_rows(model, data):
    z, values = model.curves()
    assert z.shape == values.shape == (200, 3)
    assert z[0] == pytest.approx(model.transform(data.X[:300]).min(axis=0))
    with pytest.raises(ValueError, match=r"\(points, 3\)"):
        model.curves(np.zeros((5, 2)))


def test_intervals_and_curves_round_trip(model, data, tmp_path):
    vacua.save(model, tmp_path / "model")
    loaded = vacua.load(tmp_path / "model")
    assert loaded.curves().values == pytest.approx(model.curves().values)
    lower, upper = loaded.predict_interval(data.X[300:]).T
    assert 0.84 < np.mean((lower < data.y[300:]) & (data.y[300:] < upper)) < 0.96


@pytest.mark.parametrize("seed", range(3))
def test_ten_rows_per_column_suffice(seed):
    X, y, _ = make_ridge_sum(650, seed=seed)
    model = RidgeFunctionRegressor().fit(X[:150], y[:150])
    assert compute_rmse(model, X[150:], y[150:]) < 0.25


def test_more_columns_than_rows_give_sparse_directions():
    X = np.random.default_rng(0).normal(size=(150, 400))
    y = np.sin(X[:, 3] + X[:, 8]) + 0.05 * np.random.default_rng(1).normal(size=150)
    (direction,) = RidgeFunctionRegressor().fit(X, y).components_
    assert np.flatnonzero(direction).tolist() == [3, 8]


@pytest.mark.parametrize("noise_std", [0, 1])
def test_constant_or_pure_noise_target_gives_no_ridge(noise_std):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 6))
    y = 2 + noise_std * rng.normal(size=150)
    model = RidgeFunctionRegressor().fit(X, y)
    assert model.components_.shape == (0, 6)
    assert model.curves(model.transform(X)).values.shape == (150, 0)
    assert model.intercept_ == pytest.approx(y.mean(), abs=1e-3)


def test_explicit_options_with_a_frame_and_two_targets():
    X, y, _ = make_ridge_sum(120, d=3)
    frame = pd.DataFrame(X, columns=list("abc"))
    frame = frame.assign(kind=np.where(y > 1, "high", "low"), constant=1)
    targets = np.column_stack([y, X[:, 0] ** 2])
    model = RidgeFunctionRegressor(n_ridges=2, kernel=Gaussian(), lam=1e-3).fit(frame, targets)
    assert [part.profile for part in model.parts_] == [Gaussian()] * 2
    assert model.lam_ == pytest.approx(1e-3)
    values = model.curves(model.transform(frame)).values
    assert model.intercept_ + values.sum(axis=1) == pytest.approx(model.predict(frame), abs=1e-7)


def test_many_columns_add_no_spurious_ridges():
    X, y, _ = make_ridge_sum(700, d=60)
    assert RidgeFunctionRegressor().fit(X, y).rank_ == 3


def test_noiseless_curve_is_fitted_accurately():
    X = np.random.default_rng(0).uniform(-1, 1, (500, 3))
    y = np.sin(4 * (X[:, 0] + X[:, 1]))
    model = RidgeFunctionRegressor().fit(X[:300], y[:300])
    assert compute_rmse(model, X[300:], y[300:]) < 0.003


@pytest.mark.parametrize("n_ridges", [0, 51, 1.5, "many"])
def test_invalid_ridge_count_raises_value_error(n_ridges):
    X, y, _ = make_ridge_sum(20)
    with pytest.raises(ValueError, match="n_ridges"):
        RidgeFunctionRegressor(n_ridges).fit(X, y)


def make_objective(profile, spline_count, relative_noise=None, has_groups=False):
    """Return the objective of a dense and a sparse ridge, and its initial hyperparameters.

    The 60 rows are weighted and have two targets.
    """
    X, y, directions = make_ridge_sum(60, d=3)
    sample = TrainingSample(
        X=X - X.mean(axis=0),
        y=np.column_stack([y, 9 * X[:, 0] ** 2]),
        weights=1.0 + np.arange(60) % 3,
        source_columns=np.arange(3),
        groups=np.arange(60) // 4 if has_groups else None,
    )
    U = 2 * directions[:2] * [[1, 1, 1], [1, 0, 1]]
    ridges = tuple(Component(Term(profile, 0.5 + i), np.zeros(3), U[[i]]) for i in range(2))
    hyperparameters = Hyperparameters(
        Kernel(ridges, group_weight=0.3 if has_groups else 0.0),
        GaussianLikelihood(noise_variance=2 * (relative_noise or 0.1)),
    )
    data = RidgeData(sample, profile, relative_noise)
    return RidgeObjective(data, hyperparameters, spline_count), hyperparameters


@pytest.mark.parametrize("profile", [Sobolev(2.5), Gaussian(0.3), RationalQuadratic(0.5)])
@pytest.mark.parametrize("options", OBJECTIVE_OPTIONS)
def test_spline_marginal_likelihood_matches_the_dense_gram_matrix(profile, options):
    objective, hyperparameters = make_objective(profile, spline_count=90, **options)
    point = RidgeEvaluation(objective, objective.initial_parameters)
    sample = objective.data.sample

    A = np.diag(hyperparameters.noise_variance / sample.weights)
    for ridge in hyperparameters.components:
        A += ridge.term.weight * dense.compute_gram(profile, ridge.metric, sample.X)
    if sample.groups is not None:
        A += hyperparameters.kernel.group_weight * (sample.groups[:, None] == sample.groups)
    quadratic_forms = (sample.y * np.linalg.solve(A, sample.y)).sum(axis=0)
    log_determinant = np.linalg.slogdet(A).logabsdet + np.log(sample.weights).sum()
    deviance = 60 * np.log(quadratic_forms).mean() + log_determinant
    expected_loss = 2**0.5 * deviance / 2  # two targets count as √2 independent ones
    assert point.loss - point.penalty.loss == pytest.approx(expected_loss, abs=0.02)

    if sample.groups is None:
        inverse = np.linalg.inv(A)
        expected_residuals = (inverse @ sample.y).T / inverse.diagonal() * sample.residual_weights
        assert point.build_fit().loo_residuals == pytest.approx(expected_residuals.T, abs=0.05)


@pytest.mark.parametrize("options", OBJECTIVE_OPTIONS)
@pytest.mark.parametrize("max_joint_nonzeros", [0, 600])
def test_gradient_matches_finite_differences(monkeypatch, options, max_joint_nonzeros):
    monkeypatch.setattr(ridge_optimization, "_MAX_JOINT_NONZEROS", max_joint_nonzeros)
    objective, _ = make_objective(Sobolev(2.5), spline_count=40, **options)
    parameters = 1.1 * objective.initial_parameters
    expected = dense.compute_finite_differences(
        lambda x: RidgeEvaluation(objective, x).value, parameters
    )
    blocks = ridge_optimization.compute_derivatives(RidgeEvaluation(objective, parameters))
    gradient = np.concatenate([block.gradient for block in blocks])
    assert gradient == pytest.approx(expected, rel=1e-4, abs=1e-4)

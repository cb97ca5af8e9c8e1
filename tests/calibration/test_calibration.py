"""The calibrators' objectives, their optimizer, and the operations on a fitted residual scale."""

import dense
import numpy as np
import pytest
from scipy import optimize, special

from vacua.calibration import probabilities, residual_scale
from vacua.calibration.optimization import minimize_in_box
from vacua.calibration.residual_scale import ResidualScale, ScaleFeatures


@pytest.mark.parametrize("radius", [0.7, 30])
def test_optimizer_finds_the_minimum_within_the_bounds(radius):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4)) + rng.normal(size=(200, 1))
    counts = rng.poisson(np.exp(X @ [1.5, -1, 0.2, 0]))

    def compute_poisson_loss(coefficients):
        means = np.exp(X @ coefficients)
        return means.sum() - counts @ X @ coefficients, (means - counts) @ X

    start = np.zeros(4)
    expected = optimize.minimize(
        lambda coefficients: compute_poisson_loss(coefficients)[0],
        start,
        bounds=[(-radius, radius)] * 4,
        tol=1e-14,
    )
    actual = minimize_in_box(compute_poisson_loss, start, radius, sample_size=200)
    np.testing.assert_allclose(actual, expected.x, atol=1e-4)


def test_softmax_loss_and_gradient_match_the_formula():
    rng = np.random.default_rng(0)
    segment_lengths = rng.random((2, 3, 20))
    weights = rng.random(20)
    weighted_labels = weights * rng.dirichlet(np.ones(3), 20).T
    initial_slopes = np.array([0.5, 2])
    prior_precision = np.eye(5) + 0.1
    loss = probabilities._SoftmaxLoss(
        segment_lengths, weighted_labels, weights, initial_slopes, prior_precision
    )

    def compute_expected_loss(parameters):
        slopes = initial_slopes * np.exp(parameters[:2])
        logits = np.tensordot(slopes, segment_lengths, 1) + parameters[2:, None]
        log_likelihood = np.vdot(weighted_labels, special.log_softmax(logits, axis=0))
        return parameters @ prior_precision @ parameters / 2 - log_likelihood

    parameters = rng.normal(size=5)
    value, gradient = loss(parameters)
    assert value == pytest.approx(compute_expected_loss(parameters))
    expected_gradient = dense.compute_finite_differences(compute_expected_loss, parameters)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-5)


def test_laplace_loss_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    loss = residual_scale._LaplaceLoss(
        variance=rng.random(20),
        precision=rng.uniform(0.5, 2, 20),
        standardized_terms=rng.normal(size=(3, 20)),
        absolute_residuals=rng.exponential(size=20),
        weights=rng.random(20),
        prior_mean=rng.normal(size=5),
        prior_std=rng.uniform(0.5, 2, 5),
    )
    parameters = 0.3 * rng.normal(size=5)
    expected = dense.compute_finite_differences(lambda x: loss(x)[0], parameters)
    np.testing.assert_allclose(loss(parameters)[1], expected, atol=1e-5)


@pytest.fixture(scope="module")
def features():
    rng = np.random.default_rng(0)
    prediction = rng.normal(size=1000)
    return ScaleFeatures(
        X=rng.normal(size=(1000, 3)),
        prediction=prediction,
        variance=rng.random(1000),
        neighbor_mean=prediction + 0.3 * rng.normal(size=1000),
        neighbor_std=rng.random(1000),
        precision=np.ones(1000),
    )


@pytest.fixture(scope="module")
def scale(features):
    """A scale fitted to residuals that grow with the prediction and with input column 2."""
    true_scales = np.exp(0.3 * features.prediction + np.tanh(features.X[:, 2]))
    absolute_residuals = np.random.default_rng(1).exponential(true_scales)
    return ResidualScale.fit(features, absolute_residuals, np.ones(1000), prior_noise=1.0)


def test_scale_selects_the_heteroscedastic_column(scale):
    assert scale.columns.tolist() == [2]


def test_shifted_scale_is_equal_at_shifted_predictions(scale, features):
    shifted_features = features._replace(
        prediction=features.prediction + 5, neighbor_mean=features.neighbor_mean + 5
    )
    np.testing.assert_allclose(scale.shift_predictions(5)(shifted_features), scale(features))


def test_reindexed_scale_follows_a_moved_column_and_ignores_a_removed_one(scale, features):
    reversed_features = features._replace(X=features.X[:, ::-1])
    moved = scale.reindex_columns(np.array([0]), is_present=np.array([True]))
    np.testing.assert_allclose(moved(reversed_features), scale(features))
    removed = scale.reindex_columns(np.array([0]), is_present=np.array([False]))
    np.testing.assert_allclose(removed(reversed_features), removed(features))
    assert removed(features).std() > 0

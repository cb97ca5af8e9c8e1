"""Each likelihood, against scikit-learn's deviances and finite differences."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import mean_tweedie_deviance

from vacua.likelihoods import (
    BernoulliLikelihood,
    ClassIndicatorLikelihood,
    GaussianLikelihood,
    SoftmaxLikelihood,
    TweedieLikelihood,
)
from vacua.likelihoods.contamination import find_gross_error_threshold

RNG = np.random.default_rng(0)
AMOUNTS = RNG.gamma(1, 3, (8, 1))
CASES = {
    "gaussian": (GaussianLikelihood(), RNG.normal(size=(8, 2))),
    "indicators": (ClassIndicatorLikelihood(), np.eye(3)[np.arange(8) % 3]),
    "poisson": (TweedieLikelihood(power=1), np.floor(AMOUNTS)),
    "tweedie": (TweedieLikelihood(power=1.5), AMOUNTS * (AMOUNTS > 1)),
    "gamma": (TweedieLikelihood(power=2), AMOUNTS),
    "bernoulli": (BernoulliLikelihood(), np.array([[0, 1, 0, 1, 0.25, 0, 1, 1]]).T),
    "softmax": (SoftmaxLikelihood(), np.eye(3)[np.arange(8) % 3]),
}
each_likelihood = pytest.mark.parametrize(("likelihood", "y"), CASES.values(), ids=CASES)


def draw_latent(y):
    return np.random.default_rng(1).normal(size=y.shape)


def compute_derivative(function, latent, direction):
    return (function(latent + 1e-6 * direction) - function(latent - 1e-6 * direction)) / 2e-6


@pytest.mark.parametrize("name", ["poisson", "tweedie", "gamma"])
def test_the_loss_of_a_nonnegative_target_is_the_tweedie_deviance(name):
    likelihood, y = CASES[name]
    latent = draw_latent(y)
    expected = mean_tweedie_deviance(y[:, 0], np.exp(latent[:, 0]), power=likelihood.power)
    assert likelihood.compute_loss(y, latent).mean() == pytest.approx(expected)


def test_the_other_losses_are_twice_the_log_likelihood_ratio():
    likelihood, y = CASES["gaussian"]
    expected = 2 * (stats.norm.logpdf(y, y) - stats.norm.logpdf(y, draw_latent(y)))
    np.testing.assert_allclose(likelihood.compute_loss(y, draw_latent(y)), expected)

    likelihood, y = CASES["bernoulli"]
    probabilities = special.expit(draw_latent(y))
    ratios = stats.binom.logpmf(4 * y, 4, y) - stats.binom.logpmf(4 * y, 4, probabilities)
    np.testing.assert_allclose(likelihood.compute_loss(y, draw_latent(y)), 2 * ratios / 4)

    likelihood, y = CASES["softmax"]
    expected = -2 * stats.multinomial.logpmf(y, 1, special.softmax(draw_latent(y), axis=1))
    np.testing.assert_allclose(likelihood.compute_loss(y, draw_latent(y)).sum(axis=1), expected)


@each_likelihood
def test_the_working_response_has_the_gradient_of_the_loss(likelihood, y):
    latent = draw_latent(y)
    targets, curvatures = likelihood.compute_working_response(y, latent)
    assert (curvatures > 0).all()
    for target, direction in enumerate(np.eye(y.shape[1])):
        expected = compute_derivative(
            lambda f: likelihood.compute_loss(y, f).sum(1), latent, direction
        )
        actual = 2 * curvatures * (latent - targets)[:, target]
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@each_likelihood
def test_the_link_is_inverted_and_differentiated(likelihood, y):
    latent = draw_latent(y)
    mean = likelihood.apply_inverse_link(latent)
    np.testing.assert_allclose(likelihood.apply_inverse_link(likelihood.apply_link(mean)), mean)
    expected = compute_derivative(likelihood.apply_inverse_link, latent, y)
    np.testing.assert_allclose(likelihood.multiply_jacobian(latent, y), expected, atol=1e-6)


def test_the_stabilized_response_is_the_log_of_an_amount_and_linear_in_a_rare_count():
    latent, weights = draw_latent(AMOUNTS), np.ones(8)
    response = TweedieLikelihood(power=2).compute_stabilized_response(AMOUNTS, latent, weights)
    np.testing.assert_allclose(response.targets, np.log(AMOUNTS))
    poisson, y = CASES["poisson"]
    actual = poisson.compute_stabilized_response(y, latent, 1e-7 * weights).targets
    np.testing.assert_allclose(actual, latent + y / np.exp(latent) - 1, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("row_count", [100, 3000])
def test_only_isolated_residuals_are_gross_errors(row_count):
    rng = np.random.default_rng(0)
    normal = np.abs(rng.normal(size=row_count))
    assert find_gross_error_threshold(np.append(normal, [80, 90, 1e6])) == 80
    for sizes in (normal, np.abs(rng.standard_t(2, row_count)), rng.lognormal(0, 1.5, row_count)):
        assert find_gross_error_threshold(sizes) == np.inf

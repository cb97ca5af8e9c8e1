"""Dense float64 reference formulas that the optimized code is tested against."""

import numpy as np

from vacua.learning.budget import Budget
from vacua.learning.config import TrainingConfig
from vacua.learning.sample import TrainingContext
from vacua.likelihoods import GaussianLikelihood


def compute_gram(kernel, sigma, A, B=None, order=0):
    """Return the profile's derivative of this `order` at (a − b)ᵀΣ(a − b), for all row pairs."""
    differences = A[:, None] - (A if B is None else B)[None]
    r = np.einsum("ijk,kl,ijl->ij", differences, sigma, differences, optimize=True)
    return kernel(np.maximum(r, 0), order)


def solve_coefficients(kernel, sigma, X, y, lam, p):
    """Return α = (K + λP⁻¹)⁻¹y, where `p` holds the rows' probabilities."""
    return np.linalg.solve(compute_gram(kernel, sigma, X) + np.diag(lam / p), y)


def compute_objective(kernel, sigma, X, y, lam, p):
    """Return J = (λ/2) yᴴα."""
    return lam / 2 * np.vdot(y, solve_coefficients(kernel, sigma, X, y, lam, p)).real


def compute_finite_differences(function, point, step=1e-5):
    """Return the gradient of a scalar `function` at `point`, by central differences."""
    point = np.asarray(point, float)
    offsets = step * np.eye(point.size).reshape(-1, *point.shape)
    gradient = [(function(point + h) - function(point - h)) / (2 * step) for h in offsets]
    return np.reshape(gradient, point.shape)


def compute_rms(values):
    """Return the root mean square of `values`."""
    return np.sqrt(np.mean(np.square(values)))


def make_training_context(sample, likelihood=None):
    """Return a seeded context for `sample`, with the default configuration and no time limit."""
    return TrainingContext(
        sample=sample,
        rng=np.random.default_rng(0),
        total_weight=sample.weights.sum(),
        min_jitter=0.0,
        budget=Budget(),
        config=TrainingConfig(),
        likelihood=likelihood or GaussianLikelihood(),
    )


def assert_gradients_match(parameters, evaluate, rng):
    """Assert that each parameter's gradient matches central differences in a random direction.

    `evaluate` returns the objective at the current `parameters`, and sets their gradients.
    """
    step = 1e-5
    evaluate()
    gradients = [parameter.gradient.copy() for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        initial_value = parameter.value.copy()
        direction = rng.normal(size=initial_value.shape)
        objectives = {}
        for offset in (step, -step, 0):  # the last restores the initial state
            parameter.value = initial_value + offset * direction
            objectives[offset] = evaluate()
        expected = (objectives[step] - objectives[-step]) / (2 * step)
        np.testing.assert_allclose(np.vdot(gradient, direction), expected, rtol=1e-3, atol=1e-6)

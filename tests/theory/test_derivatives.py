"""The derivative of the minimizer, the Hessian of J, and regularity at the boundary."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from theory.cases import generate_cases

from vacua import Problem, theory
from vacua.kernels import Gaussian, RationalQuadratic, Sobolev


def test_derivatives_match_finite_differences():
    step = 1e-5
    for case in generate_cases(40):
        problem = case.problem
        sigma = case.sigma + np.eye(problem.d) / 3
        direction = case.rng.normal(size=(problem.d, problem.d))
        direction = direction + direction.T
        forward = sigma + step * direction
        backward = sigma - step * direction
        X = problem.X[:3] + 0.1

        expected = (problem.minimizer(forward)(X) - problem.minimizer(backward)(X)) / (2 * step)
        actual = theory.minimizer_derivative(problem, sigma, direction)(X)
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)

        expected = (problem.gradient(forward) - problem.gradient(backward)) / (2 * step)
        actual = theory.hessian_product(problem, sigma, direction)
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-7)


def test_hessian_product_at_the_boundary_and_under_rescaling():
    X = np.random.default_rng(0).normal(size=(20, 2))
    problem = Problem(X, X[:, 0] * X[:, 1])
    sigma = np.diag([1.0, 0])
    direction = np.array([[1, 1], [1, 2]])
    actual = theory.hessian_product(problem, sigma, direction)
    expected = (problem.gradient(sigma + 1e-7 * direction) - problem.gradient(sigma)) / 1e-7
    assert_allclose(actual, expected, rtol=1e-4)

    column_scales = np.array([1e6, 1e-6])
    pair_scales = np.outer(column_scales, column_scales)
    rescaled = theory.hessian_product(
        problem.replace(X=X * column_scales), sigma / pair_scales, direction / pair_scales
    )
    assert_allclose(rescaled / pair_scales, actual, rtol=1e-8)


@pytest.mark.parametrize(
    ("kernel", "options", "c1", "lipschitz"),
    [
        (Gaussian(), {}, True, True),
        (RationalQuadratic(0.1), {}, True, True),
        (Sobolev(2.5), {}, True, True),
        (Sobolev(2), {}, True, False),
        (Sobolev(1.01), {}, True, False),
        (Sobolev(1), {"rank": 3}, False, False),
        (Sobolev(1), {"rank": 1, "bounded_density": True}, True, False),
        (Sobolev(1), {"rank": 0, "bounded_density": True}, False, False),
        (Sobolev(0.5), {"rank": 2, "bounded_density": True}, False, False),
        (Sobolev(0.5), {"rank": 3, "bounded_density": True}, True, False),
    ],
)
def test_boundary_regularity(kernel, options, c1, lipschitz):
    regularity = theory.boundary_regularity(kernel, **options)
    assert (regularity.c1, regularity.lipschitz) == (c1, lipschitz)


def test_lipschitz_bound():
    for case in generate_cases(60):
        if theory.boundary_regularity(case.problem.kernel).lipschitz:
            assert theory.lipschitz_bound(case.problem, case.sigma, case.other_sigma)
    # With a large λ, two atoms at Σ = 0 come within a factor of √2 of the constant.
    bound = theory.lipschitz_bound(Problem([0, 1], [1, 1], lam=1e4), 0, 1e-4)
    assert bound.quantity / bound.bound == pytest.approx(0.5**0.5, rel=1e-2)

"""`InvariantProblem` and its kernels, against dense formulas and the radial `Problem`."""

from functools import partial

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from vacua import Problem, theory
from vacua.kernels import Gaussian, RationalQuadratic, Sobolev
from vacua.theory import InvariantProblem, ProductKernel, SpectralKernel

_rng = np.random.default_rng(0)
X = _rng.normal(size=(30, 3))
Y = np.sin(X[:, 0]) + 1j * X[:, 1]
WEIGHTS = _rng.random(30)
LINEAR_MAP = _rng.normal(size=(2, 3)) / 2
FREQUENCIES = np.random.default_rng(1).normal(size=(12, 2)) / 3


def evaluate_product_kernel(Z):
    return np.exp(-abs(Z[..., 0])) / (1 + Z[..., 1] ** 2) ** 2


def evaluate_discrete_spectrum(Z):
    return np.exp(2j * np.pi * Z @ FREQUENCIES.T).mean(axis=-1)


def evaluate_modulated_gaussian(Z):
    return np.exp(-(Z**2).sum(axis=-1) + 2j * np.pi * 0.2 * Z[..., 0])


@pytest.mark.parametrize(
    ("kernel", "evaluate_kernel"),
    [
        (ProductKernel([Sobolev(0.5), RationalQuadratic(2)]), evaluate_product_kernel),
        (SpectralKernel(FREQUENCIES), evaluate_discrete_spectrum),
        (
            SpectralKernel.from_density(stats.multivariate_normal([0.2, 0], 0.5 / np.pi**2).pdf, 2),
            evaluate_modulated_gaussian,
        ),
    ],
)
def test_invariant_problem_matches_the_dense_formula(kernel, evaluate_kernel):
    lam = 0.05
    U = LINEAR_MAP
    problem = InvariantProblem(X, Y, kernel, lam, WEIGHTS)

    def solve_coefficients(U):
        gram = evaluate_kernel((X[:, None] - X) @ U.T)
        return np.linalg.solve(gram + np.diag(lam * WEIGHTS.sum() / WEIGHTS), Y)

    def compute_objective(U):
        return lam / 2 * np.vdot(Y, solve_coefficients(U)).real

    assert problem.value(U) == pytest.approx(compute_objective(U), abs=1e-5)
    expected_gradient = dense.compute_finite_differences(compute_objective, U)
    assert_allclose(problem.gradient(U), expected_gradient, atol=1e-4)

    queries = X[:4] + 0.3
    expected_values = evaluate_kernel((queries[:, None] - X) @ U.T) @ solve_coefficients(U)
    assert_allclose(problem.minimizer(U)(queries), expected_values, atol=1e-4)
    expected_reduced = evaluate_kernel(queries[:, :1] * [0, 1])
    assert_allclose(kernel.reduced([1])(queries[:, 0]), expected_reduced, atol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "d", "max_error"),
    [
        (Gaussian(), 1, 1e-9),
        (Sobolev(0.5), 1, 2e-3),
        (Sobolev(1.5), 2, 1e-2),
        (RationalQuadratic(), 1, 1e-4),
        (Gaussian(30), 3, 5e-2),
        (Gaussian(0.1), 5, 1e-2),
    ],
)
def test_radial_density_matches_the_radial_problem(kernel, d, max_error):
    spectral_kernel = SpectralKernel.from_density(partial(theory.spectral_density, kernel), d)
    problem = InvariantProblem(X, Y.real, spectral_kernel, 0.05, WEIGHTS)
    U = np.eye(d, 3)
    expected = Problem(X, Y.real, kernel, 0.05, WEIGHTS).value(U=U)
    assert abs(problem.value(U) - expected) <= problem.error(U) + 1e-11 < max_error
    assert np.isrealobj(problem.minimizer(U)(X))


def test_quadrature_resolves_a_narrow_density():
    kernel = SpectralKernel.from_density(stats.multivariate_normal([0, 0], [0.05, 1e-8]).pdf, 2)
    U = np.diag([1, 2000, 0])[:2]
    expected = Problem(X, Y).value(2 * np.pi**2 * np.array([0.05, 0.04, 0]))
    assert InvariantProblem(X, Y, kernel).value(U) == pytest.approx(expected, rel=1e-3)


def test_only_a_radial_product_kernel_is_rotation_invariant():
    U = LINEAR_MAP
    rotated_U = np.array([[0.6, 0.8], [-0.8, 0.6]]) @ U
    laplace = InvariantProblem(X, Y, ProductKernel([Sobolev(0.5), Sobolev(0.5)]))
    gaussian = InvariantProblem(X, Y, ProductKernel([Gaussian(), Gaussian()]))
    assert abs(laplace.value(U) - laplace.value(rotated_U)) > 1e-3
    assert gaussian.value(rotated_U) == pytest.approx(Problem(X, Y).value(U=U))


@pytest.mark.parametrize("row_count", [3, 12])
@pytest.mark.parametrize(
    ("frequencies", "weights"),
    [
        ([0.3, -0.1, 0, 0.1, -0.3], [1, 2, 5, 2, 1]),
        ([0.3, 0, -0.3, 0], [1, 2, 1, 3]),
        ([0.3, 0.3, -0.3, -0.3], [1, 2, 1, 2]),
        ([0.3, -0.1, 0.2], [1, 2, 3]),
    ],
)
def test_spectral_solve_matches_the_gram_matrix(row_count, frequencies, weights):
    z, y = np.random.default_rng(0).normal(size=(2, row_count, 1))
    ridge = np.linspace(0.1, 1, row_count)
    gram = np.exp(2j * np.pi * (z - z.T)[..., None] * frequencies) @ weights / sum(weights)
    expected = np.linalg.solve(gram + np.diag(ridge), y)
    assert_allclose(SpectralKernel(frequencies, weights).solve(z, ridge, y), expected)

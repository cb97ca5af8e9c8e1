"""`Problem` on a weighted sample, against dense formulas and finite differences."""

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose

from vacua import Problem
from vacua.kernels import Gaussian, GaussianMixture, RationalQuadratic, Sobolev
from vacua.problem import DivergentGradientError

KERNELS = [
    Gaussian(0.5),
    RationalQuadratic(2),
    GaussianMixture([1, 2], [0.1, 3]),
    *(Sobolev(gamma) for gamma in (0.3, 0.5, 1, 1.5, 2.7)),
]


def draw_sample(target_kind="real", n=60):
    """Return X with one repeated row, y, the probabilities p, and a linear map U."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 3))
    X[1] = X[0]
    noisy_sine = np.sin(X[:, 0]) + rng.normal(size=n) / 10
    interaction = X[:, 1] * X[:, 2] + 1
    y = {
        "real": noisy_sine,
        "complex": noisy_sine + 1j * interaction,
        "vector": np.column_stack([noisy_sine, 1j * interaction, noisy_sine * interaction]),
    }[target_kind]
    weights = rng.uniform(0.1, 1, n)
    U = rng.normal(size=(3, 3)) / 2
    return X, y, weights / weights.sum(), U


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
@pytest.mark.parametrize("target_kind", ["real", "complex", "vector"])
@pytest.mark.parametrize("rank", [0, 1, 3])
def test_value_and_minimizer_match_the_dense_formula(kernel, target_kind, rank):
    X, y, p, U = draw_sample(target_kind)
    lam = 1e-4
    sigma = U[:rank].T @ U[:rank]
    problem = Problem(X, y, kernel, lam, weights=7 * p)
    expected_value = dense.compute_objective(kernel, sigma, X, y, lam, p)
    assert problem.value(sigma) == pytest.approx(expected_value, rel=1e-9)
    assert problem.value(U=U[:rank]) == pytest.approx(expected_value, rel=1e-9)

    queries = X[:5] + 0.3
    alpha = dense.solve_coefficients(kernel, sigma, X, y, lam, p)
    expected_predictions = dense.compute_gram(kernel, sigma, queries, X) @ alpha
    assert_allclose(problem.minimizer(sigma)(queries), expected_predictions, atol=1e-8)


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
@pytest.mark.parametrize("intercept", [False, True])
def test_gradient_matches_finite_differences(kernel, intercept):
    X, y, p, U = draw_sample("vector")
    problem = Problem(X, y, kernel, lam=0.01, weights=p, intercept=intercept)
    sigma = U.T @ U + np.eye(3) / 10
    expected = dense.compute_finite_differences(
        lambda matrix: problem.value((matrix + matrix.T) / 2), sigma
    )
    assert_allclose(problem.gradient(sigma), expected, atol=1e-7)
    expected = dense.compute_finite_differences(lambda U: problem.value(U=U), U[:2], 1e-6)
    assert_allclose(problem.gradient(U=U[:2]), expected, atol=1e-7)


def test_gradient_at_a_singular_metric_is_the_one_sided_derivative():
    X, y, p, U = draw_sample()
    problem = Problem(X, y, weights=p)
    sigma = np.outer(U[0], U[0])
    direction = np.outer(U[1], U[1])
    expected = (problem.value(sigma + 1e-7 * direction) - problem.value(sigma)) / 1e-7
    assert np.vdot(problem.gradient(sigma), direction) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("gamma", "has_cusp_in_U"), [(0.3, True), (0.5, True), (0.8, False), (1, False)]
)
def test_divergent_gradient_raises(gamma, has_cusp_in_U):
    X = np.array([[0, 1], [1, 0], [2, 2.0]]) / 3
    problem = Problem(X, [1, -1, 2], Sobolev(gamma))
    for sigma in (0, np.ones((2, 2))):
        with pytest.raises(DivergentGradientError, match="singular"):
            problem.gradient(sigma)
    assert np.isfinite(problem.gradient([1, 0])).all()
    if has_cusp_in_U:
        with pytest.raises(DivergentGradientError):
            problem.gradient(U=[1, 1])
    else:
        assert np.isfinite(problem.gradient(U=[1, 1])).all()


def test_intercept_minimizes_over_constants():
    X, y, p, _ = draw_sample("complex")
    F = Problem(X, y, weights=p, intercept=True).minimizer(1.0)
    optimal_value, *perturbed_values = [
        Problem(X, y - F.intercept + shift, weights=p).value(1.0)
        for shift in (0, 0.01, -0.01, 0.01j)
    ]
    assert F.value == pytest.approx(optimal_value)
    assert optimal_value < min(perturbed_values)
    assert_allclose(y - F(X), F.residuals, atol=1e-12)


@pytest.mark.parametrize("intercept", [False, True])
def test_value_at_infinity_is_the_limit(intercept):
    X, y, p, _ = draw_sample("vector")
    problem = Problem(X, y, lam=0.02, weights=p, intercept=intercept)
    assert problem.value_at_infinity() == pytest.approx(problem.value(1e9), rel=1e-12)


def test_integer_weights_equal_repeated_rows():
    X, y, _, _ = draw_sample()
    counts = np.arange(len(X)) % 3
    repeated = Problem(X.repeat(counts, axis=0), y.repeat(counts))
    assert_allclose(Problem(X, y, weights=counts).gradient(1.0), repeated.gradient(1.0))


def test_gradient_is_equivariant_under_shifting_and_scaling_columns():
    X, y, _, U = draw_sample()
    sigma = U.T @ U
    column_scales = np.array([1e-6, 1, 1e6])
    pair_scales = np.outer(column_scales, column_scales)
    transformed = Problem((X + 1e4) * column_scales, y).gradient(sigma / pair_scales)
    assert_allclose(transformed / pair_scales, Problem(X, y).gradient(sigma), rtol=1e-7)


def test_conjugate_gradients_agree_with_cholesky():
    X, y, p, _ = draw_sample("complex", 600)
    direct = Problem(X, y, Sobolev(1.5), lam=1e-4, weights=p, intercept=True)
    iterative = direct.replace(solver="cg")
    assert iterative.value(1.0) == pytest.approx(direct.value(1.0), rel=1e-9)
    assert_allclose(iterative.gradient(1.0), direct.gradient(1.0), atol=1e-9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Problem([[0, np.inf]], [1]), "infinite value at row 0, column 1"),
        (lambda: Problem([0, 1], [1, np.nan]), "y has a missing"),
        (lambda: Problem(np.zeros((0, 2)), []), "no rows"),
        (lambda: Problem([0, 1], [1]), "2 rows"),
        (lambda: Problem([0, 1], [1, 2], lam=0), "lam"),
        (lambda: Problem([0, 1], [1, 2], weights=[1, -1]), "negative"),
        (lambda: Problem([0, 1], [1, 2], kernel="rbf"), "profile"),
        (lambda: Problem([0, 1], [1, 2], solver="lu"), "solver"),
        (lambda: Problem(np.eye(2), [1, 2]).value([[1, 2], [2, 1]]), "semi-definite"),
        (lambda: Problem(np.eye(2), [1, 2]).value(-1e-20), "semi-definite"),
        (lambda: Problem(np.eye(2), [1, 2]).value([[1, 1], [0, 1]]), "symmetric"),
        (lambda: Problem(np.eye(2), [1, 2]).value(np.eye(3)), "2 columns"),
        (lambda: Problem(np.eye(2), [1, 2]).minimizer(1)(np.eye(3)), "shape"),
    ],
)
def test_invalid_argument_raises_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()

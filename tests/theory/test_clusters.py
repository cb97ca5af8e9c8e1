"""Finding clusters, fitting them separately, and iterating to the exact solution."""

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from theory.cases import generate_cases

from vacua import Problem, theory
from vacua.kernels import Gaussian
from vacua.solvers import ConvergenceError
from vacua.theory import Decoupling


def test_iteration_on_default_clusters_converges_to_the_exact_solution():
    for case in generate_cases(60):
        problem = case.problem
        fit = Decoupling(problem, case.sigma)
        result = fit.iterate()
        assert fit.contraction <= 0.5
        step_numbers = np.arange(1, len(result.residuals) + 1)
        assert (result.residuals <= fit.contraction**step_numbers + 1e-12).all()
        assert result.value == pytest.approx(problem.value(case.sigma), rel=1e-8)
        expected = problem.minimizer(case.sigma)(problem.X)
        assert_allclose(result.minimizer(problem.X), expected, atol=1e-7)


def test_clusters_use_the_distance_of_sigma():
    rng = np.random.default_rng(0)
    labels = np.arange(90) % 3
    X = np.column_stack([rng.random(90) + 6 * labels, 100 * rng.normal(size=90)])
    problem = Problem(X, X[:, 0])
    assert_array_equal(theory.find_clusters(problem, [1, 0]), labels)
    assert_array_equal(theory.find_clusters(problem, [1e-3, 0], count=3), labels)

    fit = Decoupling(problem, [1, 0], np.array(["c", "a", "b"])[labels])
    cluster_X = X[labels == 0]
    expected = dense.solve_coefficients(
        Gaussian(), np.diag([1, 0]), cluster_X, cluster_X[:, 0], 0.1, np.full(30, 1 / 90)
    )
    assert_allclose(fit.part("c").coefficients, expected)


def test_iteration_raises_on_divergence_and_at_max_steps():
    x = np.linspace(0, 1, 30)
    problem = Problem(x, np.cos(x), lam=0.01)
    with pytest.raises(ConvergenceError, match="cannot contract"):
        Decoupling(problem, 1, np.arange(30) % 3).iterate()
    two_clusters = Decoupling(problem, 1, x > 0.5)
    with pytest.raises(ConvergenceError, match="in 3 steps"):
        two_clusters.iterate(max_steps=3)
    assert two_clusters.contraction > 1
    assert two_clusters.iterate().value == pytest.approx(problem.value(1))


def test_labels_may_include_rows_of_weight_zero():
    problem = Problem([0, 1, 5, 6], [1, 2, 3, 4], weights=[1, 0, 1, 1])
    assert_array_equal(Decoupling(problem, 1, [0, 0, 1, 1]).labels, [0, 1, 1])

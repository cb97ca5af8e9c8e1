"""The procedures that the paper suggests: eigenvalue levels, partitions of unity, and refitting."""

import numpy as np
from numpy.testing import assert_allclose
from theory.cases import generate_cases, make_example_population, make_product_grid

from vacua import Problem, theory


def test_hierarchy_groups_eigenvalues_by_magnitude():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6))).Q
    levels = theory.hierarchy(rotation * [1e6, 3e5, 2, 1, 0.1, 0] @ rotation.T)
    assert [len(level.eigenvalues) for level in levels] == [2, 3, 1]
    assert_allclose(levels[1].eigenvalues, [2, 1, 0.1], rtol=1e-6)
    assert_allclose(abs(levels[2].directions @ rotation[:, 5]), 1)
    assert [len(level.directions) for level in theory.hierarchy(np.zeros((2, 2)))] == [2]


def test_partition_fits_both_scales_of_example_3_16():
    population = make_example_population("3.16", 0.01)
    sigmas = np.geomspace(0.1, 1e6, 22)

    def compute_mse(F):
        return population.weights @ F.residuals**2

    fit = theory.fit_partition(
        population, population.law.memberships, lambda part: min(sigmas, key=part.value)
    )
    assert fit.sigmas[0] < 2 < 2000 < fit.sigmas[1]
    single_metric_mse = min(compute_mse(population.minimizer(sigma)) for sigma in sigmas)
    assert compute_mse(fit) < 0.1 * single_metric_mse
    assert_allclose(population.y - fit(population.X), fit.residuals, atol=1e-9)


def test_partition_with_one_metric_equals_the_minimizer():
    for case in generate_cases(8):
        problem = case.problem
        fit = theory.fit_partition(problem, case.labels, lambda part, sigma=case.sigma: sigma)
        assert_allclose(fit(problem.X), problem.minimizer(case.sigma)(problem.X), atol=1e-9)


def test_refitting_residuals_selects_a_secondary_variable():
    primary_axis = np.linspace(-2, 2, 15), np.ones(15)
    binary_axis = [-1, 1], [1, 1]
    X, p = make_product_grid(primary_axis, binary_axis, binary_axis)
    problem = Problem(X, np.sin(2 * X[:, 0]) + 0.1 * X[:, 2], weights=p)
    assert problem.gradient([1, 0, 0])[2, 2] > 0
    refit = theory.refit_residuals(problem, [1, 0, 0])
    assert refit.slopes[0] < 0 <= refit.slopes[1]
    assert_allclose(abs(refit.directions[0]), [0, 0, 1], atol=1e-9)
    assert_allclose(refit.problem.y, 0.1 * X[:, 2], atol=0.03)

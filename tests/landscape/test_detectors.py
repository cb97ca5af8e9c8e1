"""Scale detectors, and the bounds on their eigenvalues."""

import numpy as np
import pytest
from scipy import integrate
from scipy.stats import ortho_group
from theory.cases import make_example_population

from vacua import Problem, datasets, find_vacua
from vacua.kernels import RationalQuadratic, Sobolev
from vacua.landscape import detect_scale, detector_bounds, determinant_bound
from vacua.theory import NormalMixture, Population


def test_in_one_dimension_the_gap_is_at_an_endpoint():
    problem = Problem(*datasets.multi_scale(150))
    lowest, second_lowest, *_ = find_vacua(problem)
    endpoint_values = [problem.value(lowest.sigma * factor) for factor in (1 / 5, 5)]
    expected = (min(endpoint_values) - lowest.value) / problem.second_moment
    detection = detect_scale(problem, lowest, 5)
    assert detection.epsilon == pytest.approx(expected)
    assert detection.passes(0.9 * detection.epsilon)
    assert not detection.passes(1.1 * detection.epsilon)
    wide_detection = detect_scale(problem, second_lowest, 1e9)
    assert wide_detection.gap > 0
    assert wide_detection.epsilon == 0
    assert problem.value(wide_detection.lower) < second_lowest.value


def test_the_search_beats_random_points_of_the_edge():
    problem = Problem(*datasets.variable_selection(60, 2), lam=0.02)
    vacuum = find_vacua(problem)[0]
    detection = detect_scale(problem, vacuum, 4)
    inverse_U = np.linalg.inv(vacuum.U)
    relative_eigenvalues = np.linalg.eigvalsh(inverse_U.T @ detection.witness @ inverse_U)
    assert np.abs(np.log(relative_eigenvalues)).max() == pytest.approx(np.log(4))

    rng = np.random.default_rng(0)
    sampled_values = []
    for rotation in ortho_group.rvs(2, 400, random_state=0):
        singular_values = 2.0 ** np.array([rng.choice([-1, 1]), rng.uniform(-1, 1)])
        sampled_values.append(problem.value(U=singular_values[:, None] * rotation @ vacuum.U))
    sampled_gap = (min(sampled_values) - vacuum.value) / problem.second_moment
    assert 0.8 * sampled_gap < detection.epsilon <= sampled_gap


def test_a_boundary_neighbourhood_includes_the_tilts():
    problem = Problem(*datasets.variable_selection(60, 2, active=1))
    vacuum = find_vacua(problem)[0]
    with pytest.raises(ValueError, match="needs a positive `a`"):
        detect_scale(problem, vacuum, 5)
    u = vacuum.U[0]
    null_vector = np.array([-u[1], u[0]]) / np.linalg.norm(u)
    detection = detect_scale(problem, vacuum, 5, a=0.01)
    assert null_vector @ detection.witness @ null_vector == pytest.approx(0.01)

    rng = np.random.default_rng(0)
    sampled_values = []
    for angle in np.linspace(0, np.pi, 300):
        tilted_row = 5 ** rng.uniform(-0.1, 0.1) * u + 0.1 * np.cos(angle) * null_vector
        null_row = 0.1 * np.sin(angle) * null_vector
        sampled_values.append(problem.value(U=[tilted_row, null_row]))
    sampled_gap = (min(sampled_values) - vacuum.value) / problem.second_moment
    assert 0.8 * sampled_gap < detection.epsilon <= sampled_gap


def test_origin_can_be_a_detector():
    problem = Problem([0, 1], [1, 1])
    expected = problem.value(3) - problem.value(0)
    assert detect_scale(problem, 0, 2, a=3).epsilon == pytest.approx(expected)


def test_bounds_on_a_line():
    X, y = datasets.single_scale(100)
    problem = Problem(X, y, lam=0.01)
    density = 0.4
    bounds = detector_bounds(problem, 0.2, density)
    beta = np.mean((X - X.mean()) ** 4) ** 0.5
    assert bounds.lower == pytest.approx(0.2 * 0.01 / (2 * beta))
    assert bounds.upper == bounds.Lambda == pytest.approx(np.pi / 2 * density**2 / 0.002**4)
    assert not bounds.searched
    assert bounds.lower < find_vacua(problem)[0].sigma.item() < bounds.upper
    assert detector_bounds(problem, 0.2, 1e-6).Lambda == pytest.approx(1 / bounds.lower)


def test_beta_is_the_maximum_over_directions():
    X = np.random.default_rng(0).standard_t(4, (200, 2)) @ [[1, 0.5], [-0.3, 1]]
    angles = np.linspace(0, np.pi, 2000)
    projections = (X - X.mean(axis=0)) @ [np.cos(angles), np.sin(angles)]
    fourth_moments = np.mean(projections**4, axis=0)
    bounds = detector_bounds(Problem(X, X[:, 0]), 0.1)
    assert bounds.beta == pytest.approx(fourth_moments.max() ** 0.5, rel=1e-5)
    assert bounds.searched


def test_failed_hypothesis_gives_the_trivial_bound():
    problem = Problem([0, 1], [1, 2])
    assert detector_bounds(problem, 0.1).upper == np.inf
    assert detector_bounds(problem.replace(kernel=Sobolev(1.0)), 0.1, 1).lower == 0
    assert detector_bounds(problem.replace(kernel=RationalQuadratic(0.2)), 0.1, 1).upper == np.inf


def test_each_scale_has_a_detector_and_there_are_no_others():
    """Theorem 7.8, with Λ = 5 and ε = 0.01. The expected gaps are from a cell-averaged kernel."""
    population = make_example_population("1.3", 0.1, nodes=200)
    scales = np.array([1, 0.03, 0.001])
    vacua = sorted(find_vacua(population), key=lambda vacuum: vacuum.sigma.item())
    relative_sigmas = np.array([vacuum.sigma.item() for vacuum in vacua]) * scales**2
    assert ((relative_sigmas > 1 / 5) & (relative_sigmas < 5)).all()
    gaps = [detect_scale(population, vacuum, 5**2).epsilon for vacuum in vacua]
    assert min(gaps) > 0.01
    gaps = [detect_scale(population, vacuum, 30).epsilon for vacuum in vacua]
    np.testing.assert_allclose(gaps, [0.026, 0.029, 0.029], atol=0.001)

    # Every Σ with J higher by ε at both Σ/Λ and ΛΣ belongs to one of the scales.
    grid = 5 ** np.arange(-6, 15, 0.25)
    J = np.array([population.value(sigma) for sigma in grid]) / population.second_moment
    detector_sigmas = grid[4:-4][np.minimum(J[:-8], J[8:]) - J[4:-4] >= 0.01]
    matches_scale = np.abs(np.log(np.outer(detector_sigmas, scales**2))) < np.log(5)
    assert matches_scale.any(axis=0).all()
    assert matches_scale.any(axis=1).all()


def test_several_large_eigenvalues_are_bounded_more_tightly_than_one():
    """Remark 17, for X ~ N(0, I), whose density on k directions is at most (2π)^(−k/2)."""
    kernel = Sobolev(1.5)
    law = NormalMixture(np.zeros((1, 3)), 1)
    population = Population(law, lambda X: np.sin(X[:, 0]), kernel, lam=0.05, nodes=64)
    epsilon = 0.01
    bounds = []
    for k, sphere_area in [(1, 2), (2, 2 * np.pi), (3, 4 * np.pi)]:
        integral, _ = integrate.quad(lambda s, k=k: kernel(s * s) ** 2 * s ** (k - 1), 0, np.inf)
        C = sphere_area * integral
        density = (2 * np.pi) ** (-k / 2)
        bound = determinant_bound(population, epsilon, density, k) ** (1 / k)
        assert bound**k == pytest.approx((C * density) ** 2 / (0.05 * epsilon) ** 4)
        # At the bound J is within εE|Y|² of its supremum, so a gap of ε is impossible.
        J = population.value(np.where(np.arange(3) < k, bound, 0))
        assert J / population.second_moment > 1 / 2 - epsilon
        bounds.append(bound)
    assert bounds[0] > 1e6 * bounds[1] > 1e8 * bounds[2]
    with pytest.raises(ValueError, match="from 1 to 3"):
        determinant_bound(population, epsilon, 1, 4)

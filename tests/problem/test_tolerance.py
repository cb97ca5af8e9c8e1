"""A population's J meets its tolerance, against the spectrum of the operator on each axis."""

import math
import re

import numpy as np
import pytest
from scipy import special

from vacua import find_vacua, theory
from vacua.landscape import certify
from vacua.solvers import ConvergenceError
from vacua.theory import NormalMixture, Population

# Two tests lower this limit, because rules of the real size take about 10 s per value.
MAX_REFINED_NODES = "vacua.problem.population.MAX_REFINED_NODES"


def make_wave_population(d, lam, **options):
    """Return the population with a standard normal X in `d` dimensions and Y = exp(iX₁)."""
    law = NormalMixture(np.zeros((1, d)), 1)
    return Population(law, lambda X: np.exp(1j * X[:, 0]), lam=lam, **options)


def compute_exact_value(diagonal, lam):
    """Return J = ½ Σ |⟨Y, e⟩|² λ / (μ + λ) over the eigenpairs (μ, e), for a wave population.

    The kernel, the distribution and Y are products over the axes, so the eigenpairs are too.
    """
    x, weights = special.roots_hermitenorm(80)
    root_weights = np.sqrt(weights / weights.sum())
    eigenvalues = np.ones(1)
    squared_projections = np.ones(1)
    for axis, sigma in enumerate(diagonal):
        gram = np.exp(-sigma * (x[:, None] - x) ** 2)
        axis_eigenvalues, eigenvectors = np.linalg.eigh(root_weights[:, None] * gram * root_weights)
        y_factor = np.exp(1j * x) if axis == 0 else 1
        axis_projections = (root_weights * y_factor) @ eigenvectors
        eigenvalues = np.outer(eigenvalues, axis_eigenvalues).ravel()
        squared_projections = np.outer(squared_projections, abs(axis_projections) ** 2).ravel()
        is_significant = squared_projections > 1e-10
        eigenvalues = eigenvalues[is_significant]
        squared_projections = squared_projections[is_significant]
    return squared_projections @ (lam / (eigenvalues + lam)) / 2


def test_default_tolerance_is_half_a_percent(monkeypatch):
    monkeypatch.setattr(MAX_REFINED_NODES, 2048)
    population = make_wave_population(10, 0.06)
    assert population.refined(0.2).nodes > population.nodes
    assert population.value(0.2) == pytest.approx(compute_exact_value([0.2] * 10, 0.06), rel=0.005)


def test_nodes_alone_fix_the_rule_and_a_tolerance_refines_it():
    fixed = make_wave_population(4, 0.02, nodes=32)
    expected = compute_exact_value([0.4] * 4, 0.02)
    assert fixed.refined(0.4).nodes == 32
    assert fixed.value(0.4) != pytest.approx(expected, rel=0.05)

    population = fixed.replace(tolerance=0.05)
    estimate = population.estimate(0.4)
    refined = population.refined(0.4)
    assert abs(estimate.value - expected) <= estimate.value_error <= 0.05 * estimate.value
    assert population.value(0.4) == estimate.value == refined.minimizer(0.4).value
    derivative = (refined.value(0.4 + 1e-6) - refined.value(0.4 - 1e-6)) / 2e-6
    assert np.trace(population.gradient(0.4)) == pytest.approx(derivative, rel=1e-5)
    assert population.replace(lam=0.01).refined(0.4).nodes > 32


def test_convergence_error_reports_an_attainable_tolerance(monkeypatch):
    monkeypatch.setattr(MAX_REFINED_NODES, 256)

    def compute_value(tolerance):
        return make_wave_population(5, 0.01, nodes=64, tolerance=tolerance).value(0.4)

    with pytest.raises(ConvergenceError, match="256 nodes") as error:
        compute_value(0.005)
    attainable = float(re.search(r"tolerance=(\S+) is attainable", str(error.value))[1])
    expected = compute_exact_value([0.4] * 5, 0.01)
    assert compute_value(attainable) == pytest.approx(expected, rel=attainable)
    with pytest.raises(ConvergenceError):
        compute_value(0.9 * attainable)


def test_value_at_infinity_and_bounds_use_a_refined_rule():
    law = NormalMixture(np.zeros((1, 4)), 1)
    population = Population(law, lambda X: X[:, 0] ** 2, nodes=16, tolerance=0.1)
    assert population.fixed().value_at_infinity() != pytest.approx(3 / 2, rel=0.1)
    assert population.value_at_infinity() == pytest.approx(3 / 2, rel=0.1)
    assert theory.upper_bound(population, 1e6)
    assert theory.lower_bound(population, 0)


def test_vacuum_is_optimized_on_a_refined_rule():
    population = make_wave_population(3, 0.02, nodes=40)
    coarse_vacuum = find_vacua(population.replace(tolerance=math.inf))[0]
    refined_vacuum = find_vacua(population.replace(tolerance=0.02))[0]
    min_value = min(compute_exact_value([sigma], 0.02) for sigma in np.linspace(0.2, 1, 17))
    assert coarse_vacuum.value != pytest.approx(min_value, rel=0.02)
    assert refined_vacuum.value == pytest.approx(min_value, rel=0.02)
    assert refined_vacuum.certificate().necessary
    assert certify(population.replace(tolerance=0.02), U=refined_vacuum.U).necessary


@pytest.mark.parametrize("tolerance", [0, -1, math.nan, "0.01"])
def test_tolerance_must_be_positive(tolerance):
    with pytest.raises(ValueError, match="tolerance must be"):
        make_wave_population(1, 0.1, tolerance=tolerance)


def test_sobol_rule_integrates_an_unbounded_target():
    """E X⁴ = 3 depends on the tails, which equally weighted points cover poorly."""
    law = NormalMixture(np.zeros((1, 5)), 1)
    moments = [
        Population(law, lambda X: X[:, 0] ** 2, random_state=seed).second_moment
        for seed in range(8)
    ]
    np.testing.assert_allclose(moments, 3, rtol=0.015)

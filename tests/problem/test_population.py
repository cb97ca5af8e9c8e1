"""`Population` and `NormalMixture`, against closed forms, other quadratures and sampling."""

import pickle

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from theory.cases import KERNELS, draw_metric, make_example_population

from vacua import find_vacua, theory
from vacua.kernels import Gaussian, Sobolev
from vacua.theory import NormalMixture, Population

# Example, λ, options, Σ at the vacua, and J/Q there. They come from an independent method, a
# cell-averaged kernel.
REFERENCE_VACUA = [
    ("1.3", 0.1, {}, [1.97, 1800, 1.5e6], [0.427, 0.420, 0.420]),
    ("1.3", 0.1, {"kernel": Sobolev(1.5)}, [10.9, 8950, 6.6e6], [0.431, 0.424, 0.424]),
    ("1.3", 0.01, {}, [997, 7.1e5], [0.294, 0.290]),
    ("1.3", 0.0001, {}, [3.2e5], [0.048]),
    ("1.3", 0.1, {"centers": (0, 1, -1)}, [1.43], [0.249]),
    ("1.1", 0.01, {}, [0.506], [0.022]),
    ("1.2", 0.01, {"scale": 0.01}, [0.56], [0.051]),
    ("1.2", 0.01, {"scale": 0.001}, [0.56, 3.8e5], [0.051, 0.138]),
    ("3.16", 0.1, {}, [0.62, 1.3e4], [0.271, 0.453]),
    ("3.16", 0.01, {}, [0.51], [0.109]),
]


def compute_complex_target(X):
    return np.exp(1j * X[:, 0]) + X[:, 1] ** 2 / 3


def compute_gauss_hermite_value(kernel, sigma, function, lam, nodes_per_axis):
    """Return J for a standard normal X, by a tensor-product Gauss-Hermite rule."""
    d = len(sigma)
    x, weights = special.roots_hermitenorm(nodes_per_axis)
    X = np.stack(np.meshgrid(*[x] * d), axis=-1).reshape(-1, d)
    p = np.prod(np.meshgrid(*[weights / weights.sum()] * d), axis=0).ravel()
    return dense.compute_objective(kernel, sigma, X, function(X), lam, p)


@pytest.mark.parametrize(("name", "lam", "options", "sigmas", "values"), REFERENCE_VACUA)
def test_reference_vacua(name, lam, options, sigmas, values):
    population = make_example_population(name, lam, nodes=200, **options)
    vacua = sorted(find_vacua(population), key=lambda vacuum: vacuum.sigma.item())
    assert_allclose([vacuum.sigma.item() for vacuum in vacua], sigmas, rtol=0.03)
    relative_values = [vacuum.value / population.second_moment for vacuum in vacua]
    assert_allclose(relative_values, values, atol=0.001)


def test_population_vacuum_excludes_independent_noise():
    """Corollary 5.5: the noise is x₂ − x₁, which is independent of x₁ and Y."""
    law = NormalMixture([[0, 0]], [[[1, 1], [1, 2]]])
    vacuum = find_vacua(Population(law, lambda X: np.sin(X[:, 0]), lam=0.01, nodes=200))[0]
    assert vacuum.kind == "boundary"
    assert_allclose(vacuum.sigma, [[0.506, 0], [0, 0]], atol=0.005)


@pytest.mark.parametrize(("d", "max_error"), [(2, 1e-4), (3, 1e-3), (5, 3e-2)])
def test_value_is_within_its_error_of_gauss_hermite(d, max_error):
    sigma = np.zeros((d, d))
    sigma[:2, :2] = [[0.5, 0.2], [0.2, 0.3]]
    expected = compute_gauss_hermite_value(
        Gaussian(), sigma[:2, :2], compute_complex_target, lam=0.05, nodes_per_axis=26
    )
    law = NormalMixture(np.zeros((1, d)), 1)
    estimate = Population(law, compute_complex_target, lam=0.05, tolerance=0.05).estimate(sigma)
    assert abs(estimate.value - expected) <= estimate.value_error <= max_error


@pytest.mark.parametrize("seed", range(6))
def test_population_gradient_matches_finite_differences(seed):
    """The components have ranks 2, 1 and 0, and few nodes make the correction S matter."""
    rng = np.random.default_rng(seed)
    covariances = [[[1, 0.5], [0.5, 2]], np.ones((2, 2)), 0]
    law = NormalMixture(rng.normal(size=(3, 2)), covariances, weights=[3, 2, 1])
    population = Population(law, compute_complex_target, KERNELS[seed], lam=0.02, nodes=80)
    U = rng.normal(size=(2, 2)) * 2
    expected = dense.compute_finite_differences(lambda U: population.value(U=U), U)
    assert_allclose(population.gradient(U=U), expected, rtol=1e-5, atol=1e-9)
    assert_allclose(2 * U @ population.gradient(U.T @ U), expected, rtol=1e-5, atol=1e-9)
    F = population.minimizer(U=U)
    assert_allclose(population.y - F(population.X), F.residuals, atol=1e-9)


def test_gradient_is_accurate_at_large_sigma():
    population = make_example_population("1.1", 0.1)
    Q = population.second_moment
    sigma = 1e12
    # Asymptotically, J = Q/2 − E[Y² · density(X)] √(π/Σ) / (2λ).
    densities = np.exp(-(population.X[:, 0] ** 2) / 2) / np.sqrt(2 * np.pi)
    expectation = population.weights @ (population.y**2 * densities)
    coefficient = expectation * np.sqrt(np.pi) / (2 * population.lam)
    assert Q / 2 - population.value(sigma) == pytest.approx(coefficient / sigma**0.5, rel=1e-4)
    scaled_gradient = population.gradient(sigma).item() * sigma**1.5
    assert scaled_gradient == pytest.approx(coefficient / 2, rel=1e-4)


def test_only_atoms_are_fitted_at_infinity():
    """Theorem 3.6, and Corollary 3.15 for the component that has a density."""
    law = NormalMixture([0, 1, 3], [1, 0, 0], [0.5, 0.3, 0.2])
    population = Population(law, lambda X: 1 + X, lam=0.1)
    limit = (0.5 * 2 + 0.1 * 0.3 / 0.4 * 4 + 0.1 * 0.2 / 0.3 * 16) / 2
    assert population.value_at_infinity() == pytest.approx(limit)
    assert population.value(1e16) == pytest.approx(limit, abs=1e-6)

    is_continuous = ~np.isin(population.X[:, 0], [1, 3])
    fitted_values = [
        population.minimizer(sigma)(population.X[is_continuous]) for sigma in (1, 1e2, 1e4, 1e8)
    ]
    mean_squares = np.square(fitted_values) @ population.weights[is_continuous]
    assert (np.diff(mean_squares) < 0).all()
    assert mean_squares[-1] < 1e-6 < 0.3 < mean_squares[0]


def test_samples_converge_at_the_root_n_rate():
    population = make_example_population("1.1", 0.1)
    result = theory.convergence(population, [0.1, 1, 5], sizes=(25, 400), repeats=8)
    for errors in (result.value, result.minimizer, result.gradient):
        assert 2.2 < errors[0].mean() / errors[1].mean() < 8


def test_lower_bound_conditions_on_the_range_of_sigma():
    law = NormalMixture([[0, 0]], [[[1, 0.6], [0.6, 1]]])
    population = Population(law, lambda X: X[:, 1], lam=1e-4)
    assert theory.lower_bound(population, [1, 0]).bound == pytest.approx(0.64 / 2, rel=1e-4)
    assert theory.lower_bound(population, 0).bound == pytest.approx(0.5, rel=1e-4)
    assert theory.lower_bound(population, 1).bound == 0
    assert theory.lower_bound(population, [1, 0])
    two_clusters = Population(NormalMixture([[-9, 1], [9, -1]], [1, 0.25]), lambda X: X[:, 1])
    assert theory.lower_bound(two_clusters, [1, 0]).bound == pytest.approx(0.625 / 2, rel=1e-4)


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernel_means_match_monte_carlo(kernel):
    sample_size = 50_000
    sigma = np.array([[2, 1], [1, 1.0]])
    covariance = np.array([[1, -0.5], [-0.5, 0.7]])

    def evaluate_kernel(differences):
        return kernel(((differences @ sigma) * differences).sum(axis=1))

    differences = np.random.default_rng(0).multivariate_normal([0, 0], 2 * covariance, sample_size)
    actual = theory.gaussian_mean_kernel(kernel, sigma, covariance)
    assert actual == pytest.approx(evaluate_kernel(differences).mean(), abs=0.005)

    law = NormalMixture([[0, 0], [1, 0]], [covariance, 0.1], [0.7, 0.3])
    X, labels = law.sample(sample_size, 1)
    other_X, other_labels = law.sample(sample_size, 2)
    is_cross_pair = (labels == 0) & (other_labels == 1)
    expected = np.sum(evaluate_kernel(X - other_X)[is_cross_pair] ** 2) / sample_size
    population = Population(law, compute_complex_target, kernel, nodes=32)
    bound = theory.density_bound(population, sigma, [0], clusters=(0, 1), squared=True)
    assert bound.quantity == pytest.approx(expected, abs=0.002)


def test_density_bounds():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        d, component_count = rng.integers(1, 4, 2)
        covariances = [draw_metric(rng, d) + 0.01 * np.eye(d) for _ in range(component_count)]
        means = rng.normal(size=(component_count, d))
        law = NormalMixture(means, covariances, rng.random(component_count) + 0.01)
        population = Population(
            law, lambda X: X[:, 0], KERNELS[seed % 6], nodes=16 * component_count
        )
        sigma = draw_metric(rng, d) + np.eye(d)
        directions = rng.normal(size=(rng.integers(d) + 1, d))
        clusters = tuple(rng.integers(component_count, size=2)) if seed % 5 < 2 else None
        squared = rng.random() < 0.3
        assert theory.density_bound(population, sigma, directions, clusters, squared)


def test_density_bound_uses_the_schur_complement():
    population = Population(NormalMixture([[0, 0]], [[4, 1]]), compute_complex_target, nodes=16)
    bound = theory.density_bound(population, [[5, 2], [2, 1]], [0])
    assert bound.bound == pytest.approx(np.sqrt(np.pi) / np.sqrt(2 * np.pi * 4) / np.sqrt(5 - 4))


def test_labelled_nodes_have_the_moments_of_each_component():
    problem, labels = make_example_population("3.16", 0.1).labelled()
    assert_allclose(np.bincount(labels, problem.weights), 0.5)
    assert_allclose(np.bincount(labels, problem.weights * problem.X[:, 0] ** 2), [0.5, 0.5e-4])


def test_replace_and_pickle():
    population = make_example_population("1.3", 0.1)
    value = population.value(1e6)
    assert pickle.loads(pickle.dumps(population.replace(function=np.sin))).value(1) > 0
    assert population.replace(y=2 * population.y).value(1e6) == pytest.approx(4 * value)
    for lam, kernel in [(0.01, population.kernel), (0.1, Sobolev(1.5))]:
        actual = population.replace(lam=lam, kernel=kernel).value(1e6)
        expected = make_example_population("1.3", lam, kernel).value(1e6)
        assert actual == pytest.approx(expected, rel=1e-12)
    assert population.value(1e6) == value
    with pytest.raises(ValueError, match="unknown elsewhere"):
        population.replace(y=population.y).sample(10)

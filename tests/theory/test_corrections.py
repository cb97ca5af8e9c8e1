"""Each test shows that a statement of the paper fails as printed, and that its correction holds."""

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special
from theory.cases import make_example_population, make_product_grid

from vacua import Problem, theory
from vacua.kernels import Gaussian, RationalQuadratic, Sobolev
from vacua.theory import Decoupling, NormalMixture, Operator, Population, Reduction

approx = pytest.approx


def test_equations_8_and_14_and_lemma_6_1_need_an_even_spectrum():
    x = np.array([0, 0.7])
    y = np.array([1, 1j])
    p = np.array([0.5, 0.5])
    lam = 0.1
    frequencies = np.array([0.1, 0.3])
    spectrum = np.array([0.5, 0.5])
    kernel = theory.SpectralKernel(frequencies, spectrum)
    M = kernel(np.subtract.outer(x, x).ravel()).reshape(2, 2)
    weighted_y = p * y

    # Directly from (1): f = Σ c exp(2πiωx) has the squared norm Σ |c|² / spectrum.
    waves = np.exp(2j * np.pi * np.outer(x, frequencies))
    target = spectrum * (waves.conj().T @ weighted_y)
    operator = spectrum[:, None] * waves.conj().T * p @ waves
    f = waves @ np.linalg.solve(lam * np.eye(2) + operator, target)
    J = (1 - np.vdot(weighted_y, f).real) / 2
    assert theory.InvariantProblem(x, y, kernel, lam).value(1) == approx(J)

    # Equation (8).
    assert f != approx(M.conj() @ (p * (y - f)) / lam, abs=0.1)
    assert f == approx(M @ (p * (y - f)) / lam)
    # Equation (14).
    inverse = np.linalg.inv(lam * np.linalg.inv(M) + np.diag(p))
    assert (1 - weighted_y @ inverse @ weighted_y.conj()) / 2 != approx(J, abs=0.1)
    assert (1 - weighted_y.conj() @ inverse @ weighted_y) / 2 == approx(J)
    # Lemma 6.1.
    target_squared_norm = np.sum(abs(target) ** 2 / spectrum)
    assert weighted_y @ M @ weighted_y.conj() != approx(target_squared_norm, abs=0.1)
    assert weighted_y.conj() @ M @ weighted_y == approx(target_squared_norm)


def test_equation_9_conjugates_one_factor():
    y = 1j
    problem = Problem([0], [y], lam=1)
    f = problem.minimizer(1)([0])[0]
    assert (1 - np.conj(y * f)) / 2 == approx(0.75)
    assert (1 - np.conj(y) * f) / 2 == approx(problem.value(1)) == 0.25


def test_proposition_2_10_and_equation_44_need_equal_points_merged():
    problem = Problem([0, 0], [1, -1])
    assert np.linalg.matrix_rank(dense.compute_gram(problem.kernel, np.eye(1), problem.X)) == 1
    printed = 0.1 * 0.5 / 0.6
    assert printed < 0.1 < 0.5 == approx(problem.value(1e6)) == problem.value_at_infinity()


def test_corollary_5_9_squares_the_modulus():
    problem = Problem([0, 1], [1j, 1j])
    assert np.sum(0.5 * problem.y**2) / 2 == -0.5 < 0 < problem.value(100)
    assert problem.value(100) == approx(np.sum(0.1 * 0.5 / 0.6 * abs(problem.y) ** 2) / 2)


def test_equation_18_needs_the_fourier_transform_of_f():
    """The function is f = K, whose norm is 1 and whose transform is the spectral density."""
    kernel = Sobolev(0.5)

    def compute_density(omega):
        return theory.spectral_density(kernel, omega).item()

    def integrate_norm(function):
        half_integral, _ = integrate.quad(
            lambda omega: function(omega) ** 2 / compute_density(omega), 0, np.inf
        )
        return 2 * half_integral

    assert integrate_norm(lambda omega: kernel(omega * omega)) == approx(0.5 + np.pi**2)
    assert integrate_norm(compute_density) == approx(1)


def test_theorem_3_6_keeps_the_weights_and_the_factor_one_half():
    X, p = make_product_grid(([0, 1], [1, 1]), ([0, 1], [1, 3]))
    problem = Problem(X, [1, 2, 3, 4], weights=p)
    sigma = np.diag([1, 1e4])
    labels = X[:, 1]
    assert Decoupling(problem, sigma, labels).values.sum() == approx(problem.value(sigma))
    renormalized_value = sum(
        p[mask].sum() * Problem(X[mask], problem.y[mask]).value(sigma)
        for mask in (labels == 0, labels == 1)
    )
    assert renormalized_value < 0.8 * problem.value(sigma)
    population = make_example_population("1.1", 0.1)
    assert population.value(1e14) / population.second_moment == approx(0.5, abs=1e-5)


def test_theorem_3_14_counts_the_tail_atoms():
    """With m = 1 and y₁ = 0, the test function is 0."""
    problem = Problem([0, 1], [0, 1])
    printed_bound, corrected_bound = problem.weights * problem.y**2
    energy = theory.solution(problem, 1e4).energy()
    assert printed_bound < energy == approx(5 / 12)
    assert energy < corrected_bound


@pytest.mark.parametrize("gamma", [0.5, 1])
def test_theorem_4_2_diverges_at_a_singular_sigma(gamma):
    problem = Problem([0, 1], [1, -1], Sobolev(gamma))
    gradients = np.array([problem.gradient(sigma).item() for sigma in (1e-8, 1e-10, 1e-12)])
    if gamma < 1:
        assert gradients[1:] / gradients[:-1] == approx(10, rel=1e-2)
    else:
        assert np.diff(gradients) == approx(-1.25 * np.log(10), rel=1e-2)
    # At a Σ of full rank, (34) is ∞ · 0 on the diagonal, which must count as 0.
    assert problem.kernel(0, order=1) == -np.inf
    assert problem.gradient(1).item() == approx(dense.compute_finite_differences(problem.value, 1))


def test_lemmas_4_5_and_5_6_have_the_wrong_sign_and_argument():
    problem = Problem([0, 1], [1, 0])
    F = problem.minimizer(1)
    M = dense.compute_gram(problem.kernel, np.eye(1), problem.X)
    f = F(problem.X)
    printed_integral = (M * (problem.y - f[:, None])) @ problem.weights / problem.lam
    assert abs(f + printed_integral).max() > 0.5
    assert abs(f - printed_integral).max() > 0.5
    assert_allclose(theory.integral_residual(problem, 1, F), 0, atol=1e-12)


def test_section_4_5_has_the_wrong_sign_rule():
    """As printed, (−1)ᵐ𝒦⁽ᵐ⁾ has the sign of (−1)ᵐ, so that 𝒦′ ≥ 0."""
    for kernel in (Gaussian(), RationalQuadratic(), Sobolev()):
        assert [np.sign((-1) ** m * kernel(1.0, m)) for m in range(3)] == [1, 1, 1]


def test_equation_41_is_undefined_at_gamma_1():
    assert dense.compute_finite_differences(Sobolev(1), 2.0) == approx(-special.k0(2**0.5) / 2)
    with pytest.raises(ValueError, match="gamma must be positive"):
        Sobolev(1 - 1)
    recursion = -Sobolev(1.3)(2.0) / (4 * 1.3)
    assert dense.compute_finite_differences(Sobolev(2.3), 2.0) == approx(recursion)


def test_lemma_5_4_needs_independence_of_the_pair():
    X, _ = make_product_grid(([-1, 1], [1, 1]), ([-1, 1], [1, 1]))
    problem = Problem(X, X[:, 0] * X[:, 1])
    assert problem.value(U=np.eye(2)) == approx(0.147, abs=1e-3)
    assert problem.value(U=np.diag([0, 1])) == approx(0.5)
    with pytest.raises(theory.HypothesisError):
        theory.independence_bound(problem, np.eye(2), [0])


def test_section_5_1_2_item_2_lacks_a_term():
    """Y is a function of X_W′, so Y₁ = 0 and the printed mixed block vanishes."""
    null_column = np.array([0.0, 2, 1, 3])
    active_column = np.array([0.0, 0, 1, 1])
    conditional_mean = 1 + active_column
    problem = Problem(np.column_stack([null_column, active_column]), 1 - 2 * active_column)
    sigma = np.diag([0, 1.0])
    weighted_residuals = problem.minimizer(sigma).residuals / 4
    pair_terms = (
        dense.compute_gram(problem.kernel, sigma, problem.X, order=1)
        * np.subtract.outer(conditional_mean, conditional_mean)
        * np.subtract.outer(active_column, active_column)
    )
    missing_term = -weighted_residuals @ pair_terms @ weighted_residuals / (2 * problem.lam)
    assert problem.gradient(sigma)[0, 1] == approx(missing_term)
    assert abs(missing_term) > 0.05


def test_section_5_2_1_item_4_gives_the_wrong_value():
    problem = Problem([0, 1], [1, -1])
    printed = np.sum(problem.weights**2 / (0.1 + problem.weights)) / 2
    assert printed == approx(5 / 12)
    assert problem.value(100) == approx(1 / 12) == problem.value_at_infinity()


def test_corollary_6_2_is_sharp_with_the_factor_one_half():
    problem = Problem([0, 1], [1, 2], lam=1e4)
    Q = problem.second_moment
    bound = theory.decay_bounds(problem, 1)[1]
    assert 0.9999 < (Q / 2 - bound.quantity) / (Q / 2 - bound.bound) < 1
    cross_moment = problem.weights @ (problem.y * problem.minimizer(1)(problem.X))
    assert Q / 2 - bound.quantity == approx(cross_moment / 2) != approx(cross_moment, rel=0.1)


def test_corollary_6_2_needs_the_diagonal_on_a_sample():
    problem = Problem([0, 1], [1, -1])
    all_pairs = Operator(problem, 1).target.squared_norm
    off_diagonal = all_pairs - problem.weights**2 @ problem.y**2
    assert off_diagonal / 0.1 < 0 < theory.solution(problem, 1).energy() < all_pairs / 0.1


def test_lemmas_6_4_and_6_9_need_a_density_and_the_schur_complement():
    population = make_example_population("1.1", 0.1)
    bound = theory.density_bound(population, 1e8)
    sample_kernel_mean = Operator(population.sample(100), 1e8).mean_kernel()
    assert bound.quantity < bound.bound < 1 / 100 <= sample_kernel_mean

    # Σ is nearly singular along (1, 1), where X mostly varies. Its restriction to W′, in place of
    # the Schur complement, would give 0.007.
    law = NormalMixture([[0, 0]], [[[1, 1 - 1e-6], [1 - 1e-6, 1]]])
    sigma = 1e4 * np.array([[1, -1], [-1, 1]]) + np.eye(2) / 1e3
    bound = theory.density_bound(Population(law, np.sin, nodes=16), sigma, [1])
    assert np.sqrt(0.5 / sigma[1, 1]) < 0.01 < 0.9 < bound.quantity < bound.bound
    assert theory.kernel_integral(RationalQuadratic(1), 2) == np.inf


def test_lemma_6_8_is_vacuous_as_printed():
    """χᵢX is 0 outside cluster i, so any two such supports intersect, and a = 0."""
    x = np.array([3.0, 4, 8, 9])
    mask = np.arange(4) < 2
    assert abs(np.subtract.outer(np.where(mask, x, 0), np.where(mask, 0, x))).min() == 0
    problem = Problem(x, x)
    bound = theory.separation_bound(Operator(problem, 1, mask), Operator(problem, 1, ~mask))
    assert bound.quantity < bound.bound == approx(np.exp(-16) / 4)


@pytest.mark.parametrize("sign", [1, -1])
def test_theorem_6_12_fails_on_both_sides(sign):
    problem = Problem([0, 1], [1, sign])
    sigma = np.log(1e4)
    fit = Decoupling(problem, sigma, [0, 1])
    difference = problem.value(sigma) - fit.values.sum()
    printed_bound = fit.coupling / 0.1**2
    assert (difference, printed_bound) == approx((-sign * 6.94e-6, 5e-7), rel=1e-3)
    assert not -2 * printed_bound <= difference <= printed_bound
    assert all(fit.bounds())

    # Equation (51) gives I(f̃) without the inner products of the parts.
    f = fit.minimizer
    f0 = fit.part(0)
    f1 = fit.part(1)
    loss = (np.mean((problem.y - f([0, 1])) ** 2) + 0.1 * f.squared_norm) / 2
    printed_loss = fit.values.sum() + (f1(0)[0] ** 2 + f0(1)[0] ** 2) / 4
    assert loss - printed_loss == approx(-0.1 * f0.coefficients[0] * f1(0)[0])
    assert abs(loss - printed_loss) > 6e-6


def test_lemma_6_14_needs_its_tildes():
    """Its four printed terms are equal, so its bound is 0."""
    bound = Reduction(Problem([-1, 1], [1, 1]), []).bounds(1)[1]
    assert 0.7 < bound.quantity <= bound.bound


def test_lemma_6_15_conditions_on_the_cluster():
    """Each cluster is one atom, so X̃ = X and the bound is 0. As printed, Y⁰ = E Y and Y¹ = Y."""
    problem = Problem([0, 1], [1, -1])
    bound = Reduction(problem, [], [0, 1]).bounds(1)[2]
    assert bound.quantity == bound.bound == 0
    assert theory.solution(problem, 1).energy() > 0.7


def test_section_6_4_3_step_2_has_the_wrong_power_of_lambda():
    problem = Problem([-1, 1], [1, 1], lam=100)
    bound = Reduction(problem, []).bounds(1)[4]
    assert bound.bound / problem.lam < bound.quantity < bound.bound

    T = np.diag([1.0, 0])
    reduced_T = np.full((2, 2), 0.5)
    resolvent = np.linalg.inv(np.eye(2) + T)
    reduced_resolvent = np.linalg.inv(np.eye(2) + reduced_T)
    printed = resolvent - resolvent @ (reduced_T - T) @ resolvent
    corrected = resolvent - resolvent @ (reduced_T - T) @ reduced_resolvent
    assert not np.allclose(reduced_resolvent, printed, atol=0.01)
    assert_allclose(reduced_resolvent, corrected)


def test_theorem_7_7_needs_a_larger_constant():
    """By (52) the proof loses (2β‖𝒦′‖/λ)/Λ, which must be at most ε. X is that of Example 1.1."""
    population = make_example_population("1.1", 0.01)
    lam = population.lam
    beta = 3**0.5
    epsilon = (0.5 - population.value(0.506) / population.second_moment) / 2
    loss_coefficient = 2 * beta / lam
    printed = beta / (2 * epsilon * lam)
    corrected = 2 * beta / (epsilon * lam)
    assert loss_coefficient / printed > epsilon == approx(loss_coefficient / corrected)

    max_density = population.law.peak_densities(np.eye(1)).item()
    integral = theory.kernel_integral(Gaussian(), 1, squared=True)
    second_entry = (integral * max_density) ** 2 / (lam * epsilon) ** 4
    assert second_entry == approx(7.7e9, rel=0.02)


def test_theorem_7_8_needs_small_sigma_u_and_distant_centers():
    x = np.linspace(-1, 1, 9)

    def compute_reduction_error(scale, U):
        return Reduction(Problem(scale * x, x), []).bounds(U**2)[2].quantity

    assert compute_reduction_error(1e-3, 1e3) > 0.1 > 1e-5 > compute_reduction_error(1e-3, 1)

    def compute_max_cluster_mean(centers):
        problem, labels = make_example_population("1.3", 0.1, centers=centers).labelled()
        return abs(np.bincount(labels, 3 * problem.weights * problem.y)).max()

    assert compute_max_cluster_mean((0, 5, -5)) < 1e-6 < 0.3 < compute_max_cluster_mean((0, 1, -1))


def test_remark_13_overstates_the_gap():
    for name, lam, sigma, expected_gap in [
        ("1.1", 0.01, 0.506, 0.010),
        ("1.3", 0.1, 1800, 0.013),
        ("3.16", 0.1, 0.62, 0.037),
    ]:
        population = make_example_population(name, lam)
        boundary_value = min(population.value(5 * sigma), population.value(sigma / 5))
        gap = boundary_value - population.value(sigma)
        assert gap / population.second_moment == approx(expected_gap, abs=1e-3)


def test_sampling_breaks_independence():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 2))
    problem = Problem(X, np.sin(X[:, 0]) + 0.5 * rng.normal(size=100), lam=1e-3)
    assert problem.value([1, 100]) < 0.6 * problem.value([1, 0])

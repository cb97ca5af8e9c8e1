"""Points at infinity: their value, minimizer and potential, and whether they are vacua."""

import numpy as np
import pytest

from vacua import Problem, find_vacua
from vacua.kernels import Gaussian, RationalQuadratic, Sobolev
from vacua.landscape import PointAtInfinity
from vacua.theory import NormalMixture, Population


def make_two_group_problem(target_function, **options):
    """Return 60 rows of a binary column and a normal x, with y = `target_function(±1, x)`."""
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=60)
    x = rng.normal(size=60)
    y = target_function(2 * group - 1, x)
    return Problem(np.column_stack([group, x]), y, lam=0.05, **options)


@pytest.mark.parametrize("kernel", [Gaussian(), RationalQuadratic(1), Sobolev(0.5)])
def test_two_atoms(kernel):
    opposite_targets = Problem([0, 1], [1, -1], kernel)
    (vacuum,) = find_vacua(opposite_targets)
    assert vacuum.kind == "infinity"
    assert vacuum.value == pytest.approx(0.5 * 0.1 / 0.6)
    assert opposite_targets.value(vacuum.sigma) == pytest.approx(vacuum.value)
    assert vacuum.certificate().sufficient

    equal_targets = Problem([0, 1], [1, 1], kernel)
    vacua = find_vacua(equal_targets)
    assert [vacuum.kind for vacuum in vacua + vacua.shallow] == ["boundary"]
    escape_U = PointAtInfinity(equal_targets).test().escape
    assert equal_targets.value(U=escape_U) < equal_targets.value_at_infinity()


def test_single_atoms_flags_only_single_rows():
    single_rows = Problem([0, 1], [1, -1], weights=[5, 5])
    assert find_vacua(single_rows)[0].single_atoms
    repeated_rows = Problem([0, 0, 1, 1], [1, 1, -1, -1])
    population = Population(NormalMixture([0, 1], [0, 0]), lambda X: 1 - 2 * X[:, 0])
    for problem in (repeated_rows, population):
        vacuum = find_vacua(problem)[0]
        assert vacuum.kind == "infinity"
        assert not vacuum.single_atoms


def test_closest_pair_decides_under_a_gaussian_kernel():
    assert PointAtInfinity(Problem([0, 1, 2.2], [0.1, -1, -1])).test().is_vacuum
    assert not PointAtInfinity(Problem([0, 1.2, 2.2], [9, -1, -1])).test().is_vacuum
    heavy_tailed_problem = Problem([0, 1, 2.2], [0.1, -1, -1], RationalQuadratic(1))
    assert not PointAtInfinity(heavy_tailed_problem).test().is_vacuum


def test_in_two_dimensions_any_attracting_pair_can_be_made_the_closest():
    xor_problem = Problem([[0, 0], [0, 1], [1, 0], [1, 1]], [1, -1, -1, 1])
    result = PointAtInfinity(xor_problem).test()
    assert not result.is_vacuum
    assert xor_problem.value(U=result.escape) < xor_problem.value_at_infinity()


@pytest.mark.parametrize("intercept", [False, True])
def test_value_and_minimiser_are_the_limits(intercept):
    problem = make_two_group_problem(
        lambda sign, x: np.exp(1j * sign * x) + sign,
        intercept=intercept,
        weights=np.arange(60) % 4 + 1,
    )
    point = PointAtInfinity(problem, [[0, 2]], 3)
    sheared_U = np.array([[0.7, np.sqrt(3) / 2], [100, 0]])
    assert point.value == pytest.approx(problem.value(U=sheared_U))
    decoupled_value = sum(
        probability * atom_problem.value(U=point.U)
        for probability, atom_problem in point.decoupled()
    )
    assert point.value == pytest.approx(decoupled_value)
    X_new = [[0, 0.3], [1, -0.8], [0.5, 0.1]]
    assert point.minimizer(X_new) == pytest.approx(problem.minimizer(U=sheared_U)(X_new))


def test_subspace_need_not_be_axis_aligned():
    problem = make_two_group_problem(lambda sign, x: sign * np.sin(x))
    transform = np.array([[1e3, 2e-3], [-3e3, 1e-3]])
    point = PointAtInfinity(problem.replace(X=problem.X @ transform), transform[1], 2)
    assert point.atoms.max() == 1
    assert point.value == pytest.approx(PointAtInfinity(problem, [0, 1], 2).value)


def test_the_potential_is_the_first_order_of_J():
    rng = np.random.default_rng(0)
    problem = Problem([0, 1, 2.1, 3.3], rng.normal(size=4) + 1j, weights=[1, 2, 3, 4])
    point = PointAtInfinity(problem)
    alpha = problem.weights * problem.y / (0.1 + problem.weights)
    K = np.exp(-9 * (problem.X - problem.X.T) ** 2) - np.eye(4)
    assert point.potential(9) == pytest.approx(-0.05 * (alpha @ K @ alpha.conj()).real)
    assert problem.value(9) - point.value == pytest.approx(point.potential(9), rel=1e-3)


def test_search_reaches_infinity_in_one_direction_only():
    problem = make_two_group_problem(lambda sign, x: sign * (3 + 2.5 * np.cos(2 * x)))
    (vacuum,) = (vacuum for vacuum in find_vacua(problem, min_depth=0) if vacuum.kind == "infinity")
    assert vacuum.limit.sigma.item() > 0
    assert not vacuum.single_atoms
    assert vacuum.limit.subspace[0, 0] == pytest.approx(0, abs=1e-9)
    assert vacuum.limit.value == pytest.approx(vacuum.value)
    assert vacuum.certificate().sufficient


def test_shear_between_atoms_is_a_descent_direction():
    problem = make_two_group_problem(lambda sign, x: sign * np.sin(2 * x))
    point = PointAtInfinity(problem, [0, 1], 2)
    assert point.potential(np.diag([4, 2])) > 0
    assert problem.value(U=point.test().escape) < point.value


def test_invalid_subspaces_and_continuous_populations_are_rejected():
    problem = make_two_group_problem(lambda sign, x: x)
    for subspace in (np.eye(2), [0, 0], [1, 2, 3]):
        with pytest.raises(ValueError, match="subspace"):
            PointAtInfinity(problem, subspace)
    with pytest.raises(ValueError, match="continuous part"):
        PointAtInfinity(Population(NormalMixture([0], [1]), np.sin))


def test_parallel_lines_separate_at_infinity_and_quadrature_nodes_add_no_vacuum():
    law = NormalMixture([[0, 0], [1, 0]], [[0, 1], [0, 1]])
    (vacuum,) = find_vacua(Population(law, lambda X: 1 - 2 * X[:, 0], nodes=200))
    assert (vacuum.kind, len(vacuum.limit.subspace)) == ("infinity", 1)
    assert vacuum.value == pytest.approx(0.5 * 0.1 / 0.6)

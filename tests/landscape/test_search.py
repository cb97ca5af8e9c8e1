"""`find_vacua` and `vacuum_path` on problems whose vacua are known."""

import pickle

import dense
import joblib
import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.stats import ortho_group

from vacua import Problem, datasets, find_vacua
from vacua.kernels import RationalQuadratic, Sobolev
from vacua.landscape import search, vacuum_path
from vacua.theory import NormalMixture, Population

REFERENCE_SIGMAS = np.array([1.97, 1800, 1.5e6])  # Example 1.3's population, at λ = 0.1


def compute_leading_eigenvalues(vacua):
    return np.sort([np.linalg.eigvalsh(vacuum.sigma)[-1] for vacuum in vacua])


def assert_within_factor(actual, expected, factor):
    assert len(actual) == len(expected)
    assert np.all(np.abs(np.log(actual / expected)) < np.log(factor))


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_three_scales_are_recovered_in_any_unit(unit):
    X, y = datasets.multi_scale(300, random_state=1)
    vacua = find_vacua(Problem(X * unit, y))
    assert [vacuum.kind for vacuum in vacua] == ["interior"] * 3
    assert_within_factor(compute_leading_eigenvalues(vacua) * unit**2, REFERENCE_SIGMAS, 2)
    values = [vacuum.value for vacuum in vacua]
    assert values == sorted(values)


def test_each_vacuum_minimizes_the_dense_formula():
    problem = Problem(*datasets.multi_scale(150, random_state=2))

    def compute_objective(log_sigma):
        sigma = np.exp([[log_sigma]])
        return dense.compute_objective(
            problem.kernel, sigma, problem.X, problem.y, 0.1, problem.weights
        )

    for vacuum in find_vacua(problem):
        log_sigma = np.log(vacuum.sigma.item())
        expected = minimize_scalar(compute_objective, bounds=(log_sigma - 1, log_sigma + 1))
        assert expected.x == pytest.approx(log_sigma, abs=1e-3)
        assert vacuum.value == pytest.approx(expected.fun)
        assert vacuum.converged


def test_scale_and_direction_of_each_cluster_are_recovered():
    directions = np.array([[1, 0], [1, 2], [-1, 1]]) / np.sqrt([[1], [5], [2]])
    vacua = find_vacua(Problem(*datasets.oriented_clusters(300)))
    assert_within_factor(compute_leading_eigenvalues(vacua), REFERENCE_SIGMAS, 2)
    coarsest_first = sorted(vacua, key=lambda vacuum: vacuum.sigma.trace())
    for vacuum, direction in zip(coarsest_first, directions, strict=True):
        leading_eigenvector = np.linalg.eigh(vacuum.sigma).eigenvectors[:, -1]
        assert abs(leading_eigenvector @ direction) > 0.98


def test_fine_scales_are_recovered_among_rotated_noise_columns():
    X, y = datasets.multi_scale(300, noise_columns=3)
    rotation = ortho_group.rvs(4, random_state=0)
    vacua = find_vacua(Problem(X @ rotation, y))
    assert_within_factor(compute_leading_eigenvalues(vacua), REFERENCE_SIGMAS, 2)
    for vacuum in vacua:
        assert (vacuum.kind, vacuum.rank) == ("boundary", 1)
        assert abs(vacuum.U[0] @ rotation[0]) > 0.98 * np.linalg.norm(vacuum.U)


@pytest.mark.parametrize("kernel", [None, RationalQuadratic(1), Sobolev(1.0), Sobolev(0.5)])
def test_rank_is_exact_for_every_kind_of_profile(kernel):
    problem = Problem(*datasets.variable_selection(80, 3, active=1), kernel)
    vacuum = find_vacua(problem)[0]
    assert (vacuum.kind, vacuum.rank, vacuum.U.shape) == ("boundary", 1, (1, 3))
    assert vacuum.sigma[0, 0] > 0.99 * vacuum.sigma.trace()
    assert problem.value(vacuum.sigma) == pytest.approx(vacuum.value)


def test_interaction_with_no_marginal_signal_is_recovered():
    X, y = datasets.variable_selection(200, 20, function=lambda X: X[:, 0] * X[:, 1])
    vacuum = find_vacua(Problem(X, y, lam=0.05, intercept=True))[0]
    assert vacuum.sigma[:2, :2].trace() > 0.8 * vacuum.sigma.trace()


def test_weights_equal_repeated_rows_and_a_complex_target_equals_two_real_ones():
    X, y = datasets.single_scale(40)
    y = y + 1j * np.cos(2 * X[:, 0]) + 3
    counts = np.arange(40) % 3 + 1
    actual = find_vacua(Problem(X, y, weights=counts, intercept=True))[0]
    repeated_X = X.repeat(counts, axis=0)
    repeated_y = np.column_stack([y.real, y.imag]).repeat(counts, axis=0)
    expected = find_vacua(Problem(repeated_X, repeated_y, intercept=True))[0]
    assert actual.rank == 1
    assert actual.sigma == pytest.approx(expected.sigma, rel=1e-3)


def test_minima_under_min_depth_are_listed_as_shallow():
    problem = Problem(*datasets.multi_scale(200, random_state=1))
    vacua = find_vacua(problem, min_depth=0.4)
    assert len(vacua) == 1
    eigenvalues = compute_leading_eigenvalues([*vacua, *vacua.shallow[:2]])
    assert_within_factor(eigenvalues, REFERENCE_SIGMAS, 2)
    assert all(0 < vacuum.depth < 0.4 for vacuum in vacua.shallow[:2])
    assert len(pickle.loads(pickle.dumps(vacua)).shallow) == len(vacua.shallow)


@pytest.mark.parametrize("max_refinement_rows", [500, 2000])
def test_large_problem_is_searched_on_subsamples_and_evaluated_on_all_rows(
    monkeypatch, max_refinement_rows
):
    # At the real limits this would take over 12,000 rows.
    monkeypatch.setattr(search, "_MAX_REFINEMENT_ROWS", max_refinement_rows)
    monkeypatch.setattr(search, "_SMALL_SAMPLE_ROWS", 150)
    monkeypatch.setattr(search, "_LARGE_SAMPLE_ROWS", 300)
    problem = Problem(*datasets.multi_scale(700, noise_columns=1))
    vacua = find_vacua(problem)
    assert_within_factor(compute_leading_eigenvalues(vacua), REFERENCE_SIGMAS, 2)
    for vacuum in vacua:
        assert vacuum.problem is problem
        assert vacuum.value == pytest.approx(problem.value(vacuum.sigma))
        if max_refinement_rows > problem.n:
            radial_derivative = np.vdot(problem.gradient(U=vacuum.U), vacuum.U)
            assert abs(radial_derivative) / vacuum.value < 1e-3
        else:
            assert not vacuum.converged


def test_shallow_second_vacuum_of_a_population_is_recovered():
    law = NormalMixture([0, 0], [1, 1e-4])
    population = Population(law, lambda X: np.sin(X[:, 0]) + datasets.ripple(100 * X[:, 0]))
    eigenvalues = compute_leading_eigenvalues(find_vacua(population))
    assert_within_factor(eigenvalues, np.array([0.62, 1.3e4]), 1.05)


def test_aborting_oversized_descents_saves_evaluations_and_keeps_the_lowest_value(monkeypatch):
    evaluations = []

    class CountingProblem(Problem):
        def value(self, sigma=None, *, U=None):
            evaluations.append(U)
            return super().value(sigma, U=U)

    problem = CountingProblem(*datasets.variable_selection(40, 12), lam=0.02)
    expected = find_vacua(problem)[0].value
    unlimited_count = len(evaluations)
    evaluations.clear()
    monkeypatch.setattr(search, "_MAX_ENTRIES_PER_ROW", 1)
    monkeypatch.setattr(search, "_MIN_ENTRY_LIMIT", 0)
    assert find_vacua(problem)[0].value == pytest.approx(expected, rel=0.02)
    assert len(evaluations) < unlimited_count


def test_starts_run_on_the_joblib_backend_with_the_same_result():
    class CountingBackend(joblib.parallel.ThreadingBackend):
        task_count = 0

        def submit(self, *arguments, **options):
            CountingBackend.task_count += 1
            return super().submit(*arguments, **options)

        apply_async = submit

    problem = Problem(*datasets.oriented_clusters(100))
    with joblib.parallel_config(backend=CountingBackend(), n_jobs=2):
        joblib_vacua = find_vacua(problem)
    assert CountingBackend.task_count > 5
    for actual, expected in zip(joblib_vacua, find_vacua(problem), strict=True):
        assert np.array_equal(actual.U, expected.U)


@pytest.mark.parametrize(
    ("X", "y"),
    [([[1, 2]], [1]), (np.ones((5, 2)), range(5)), (np.eye(4), np.zeros(4)), (np.eye(4), [2] * 4)],
)
def test_constant_inputs_or_targets_give_the_zero_vacuum(X, y):
    (vacuum,) = find_vacua(Problem(X, y))
    assert (vacuum.kind, vacuum.rank) == ("boundary", 0)
    assert not vacuum.sigma.any()


def test_result_is_invariant_to_offsets_units_and_redundant_columns():
    X, y = datasets.variable_selection(80, 3)
    rescaled_X = X * [1e6, 1e-6, 1] + [1e9, 0, 0]
    redundant_X = np.column_stack([rescaled_X, X[:, 0] + X[:, 1], np.ones(80)])
    expected = find_vacua(Problem(X, y))[0]
    actual = find_vacua(Problem(redundant_X, y))[0]
    assert actual.rank == expected.rank
    assert actual.value == pytest.approx(expected.value, rel=1e-6)


def test_coarse_branch_ends_at_a_small_lambda():
    branches = vacuum_path(Problem(*datasets.multi_scale(300)), [0.01, 0.1, 0.05])
    coarse_branch, _, fine_branch = sorted(branches, key=lambda branch: branch[0].sigma.item())
    assert [vacuum.problem.lam for vacuum in coarse_branch] == [0.1, 0.05]
    assert [vacuum.problem.lam for vacuum in fine_branch] == [0.1, 0.05, 0.01]
    assert_within_factor(compute_leading_eigenvalues(fine_branch), np.full(3, 1.1e6), 2)


def test_invalid_arguments_are_rejected():
    problem = Problem([0, 1], [1, 1])
    with pytest.raises(ValueError, match="Problem"):
        find_vacua(np.eye(2))
    with pytest.raises(ValueError, match="min_depth"):
        find_vacua(problem, min_depth=-1)
    with pytest.raises(ValueError, match="positive"):
        vacuum_path(problem, [0.1, 0])

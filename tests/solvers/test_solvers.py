"""The linear solvers, compared with dense NumPy solutions."""

from itertools import islice
from typing import NamedTuple

import dense
import numpy as np
import pytest

from vacua import backends, solvers
from vacua.backends import Points
from vacua.kernels import Gaussian, Sobolev, Term
from vacua.solvers import Cholesky, ConjugateGradients, ConvergenceError, choose_solver
from vacua.solvers.iteration import iterate_conjugate_gradients


class LinearSystem(NamedTuple):
    points: Points
    ridge: np.ndarray
    matrix: np.ndarray  # K + diag(ridge)
    rhs: np.ndarray


def make_system(n):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 3))
    ridge = rng.uniform(0.01, 0.1, n)
    return LinearSystem(
        points=Points([Term(Sobolev(1.5))], [X]),
        ridge=ridge,
        matrix=dense.compute_gram(Sobolev(1.5), np.eye(3), X) + np.diag(ridge),
        rhs=rng.normal(size=(n, 2)),
    )


@pytest.mark.parametrize("solver_class", [Cholesky, ConjugateGradients])
@pytest.mark.parametrize("n", [1, 40, 700])
def test_solution_matches_numpy(solver_class, n):
    points, ridge, A, rhs = make_system(n)
    rhs[:, 1] = 0
    solution = solver_class(points, ridge).solve(rhs)
    assert solution.converged
    assert solution.iterations < 40
    np.testing.assert_allclose(solution.coefficients, np.linalg.solve(A, rhs), atol=1e-7)


@pytest.mark.parametrize("name", solvers.SOLVERS)
def test_fit_uses_all_rows_and_holdout_predictions_exclude_the_holdout(name, monkeypatch):
    monkeypatch.setattr(solvers.nystrom, "_TOLERANCE", 1e-14)
    points, ridge, A, y = make_system(500)
    expansion, holdout_predictions = solvers.SOLVERS[name](points, ridge, holdout_count=70).fit(y)

    expected_predictions = A[430:, :430] @ np.linalg.solve(A[:430, :430], y[:430])
    tolerance = 1e-5 + 1e-2 if name == "clusters" else 1e-5
    np.testing.assert_allclose(holdout_predictions, expected_predictions, atol=tolerance)

    K = (A - np.diag(ridge))[:, expansion.center_indices]
    normal_matrix = K.T / ridge @ K + K[expansion.center_indices]
    expected_alpha = np.linalg.solve(normal_matrix, K.T / ridge @ y)
    np.testing.assert_allclose(K @ expansion.alpha, K @ expected_alpha, atol=1e-4)


@pytest.mark.parametrize(
    ("scale", "ridge", "tolerance", "expected_bits"),
    [(1, 0.01, 0.06, 16), (1, 0.01, 1e-4, 32), (1e-4, 1e-4, 0.06, 32)],
)
def test_kernel_values_are_quantized_only_within_the_tolerance(
    scale, ridge, tolerance, expected_bits, monkeypatch
):
    monkeypatch.setattr(solvers.conjugate_gradients, "_LARGE_ROW_COUNT", 1000)
    rng = np.random.default_rng(0)
    X = scale * rng.normal(size=(1300, 6))
    y = rng.normal(size=(1300, 1))
    points = Points([Term(Sobolev(0.5))], [X], np.float32)
    solver = ConjugateGradients(points, np.full(1300, ridge), tolerance)
    assert 8 * solver.gram._gram._cache.itemsize == expected_bits
    A = dense.compute_gram(Sobolev(0.5), np.eye(6), X) + ridge * np.eye(1300)
    assert dense.compute_rms(A @ solver.solve(y).coefficients - y) < 1.2 * tolerance


def test_loo_residuals_match_a_fit_without_the_group():
    points, ridge, A, y = make_system(200)
    groups = np.arange(200) % 7
    test = groups == 3
    alpha = np.linalg.solve(A[np.ix_(~test, ~test)], y[~test])
    expected = y[test] - A[np.ix_(test, ~test)] @ alpha
    residuals = Cholesky(points, ridge).compute_loo_residuals(y, groups)
    np.testing.assert_allclose(residuals[test], expected, atol=1e-7)


def test_iteration_limit_is_reported_as_nonconvergence(monkeypatch):
    monkeypatch.setattr(solvers.conjugate_gradients, "MAX_ITERATIONS", 2)
    system = make_system(700)
    solution = ConjugateGradients(system.points, system.ridge).solve(system.rhs)
    assert not solution.converged
    with pytest.raises(ConvergenceError, match="after 2 iterations"):
        solution.require_convergence()


def test_singular_matrix_raises_without_added_jitter():
    points = Points([Term(Sobolev(1.5))], [np.zeros((5, 1))])
    with pytest.raises(ConvergenceError, match="Raise lam"):
        Cholesky(points, np.full(5, 1e-30))


def test_automatic_choice_depends_on_row_count_and_free_memory(monkeypatch):
    monkeypatch.setattr(backends, "get_free_memory", lambda: 10**10)
    assert choose_solver("auto", 5000) is Cholesky
    assert choose_solver("auto", 50_000) is ConjugateGradients
    monkeypatch.setattr(backends, "get_free_memory", lambda: 10**8)
    assert choose_solver("auto", 5000) is ConjugateGradients


def test_memory_is_checked_before_allocation():
    n = 2_000_000
    with pytest.raises(MemoryError, match=r"32000\.0 GB"):
        Cholesky(Points([Term(Sobolev(1.5))], [np.zeros((n, 1))]), np.ones(n))


def test_conjugate_gradients_stop_early_when_rounding_exceeds_the_ridge():
    rng = np.random.default_rng(0)
    points = Points([Term(Gaussian())], [rng.random((2500, 2))], np.float32)
    solver = ConjugateGradients(points, np.full(2500, 1e-7), tolerance=1e-3)
    solution = solver.solve(rng.normal(size=(2500, 1)))
    assert not solution.converged
    assert solution.iterations < 50


def test_conjugate_gradients_stop_when_a_product_is_not_a_number():
    iterates = iterate_conjugate_gradients(
        multiply=lambda vectors: np.full_like(vectors, np.nan),
        precondition=lambda residual: residual,
        rhs=np.ones((3, 1)),
    )
    assert len(list(islice(iterates, 10))) == 1

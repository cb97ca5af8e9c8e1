"""`Solver.condition` and its `Posterior`, against the dense formulas of a Gaussian process."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from vacua.kernels import Component, Gaussian, Kernel, Term
from vacua.learning.sample import TrainingSample
from vacua.likelihoods import GaussianLikelihood
from vacua.solvers import SOLVERS, Solver

NOISE_VARIANCE = 0.05
RNG = np.random.default_rng(0)
X, QUERIES = RNG.normal(size=(60, 2)), RNG.normal(size=(7, 2))
Y = np.sin(X @ [[1, 2], [1, -1]]) + RNG.normal(size=(60, 2)) / 5
WEIGHTS = RNG.uniform(0.5, 2, 60)
GROUPS = np.arange(60) // 3
HELD_OUT = np.arange(12, 24)


def compute_gram(A, B):
    return 1.5 * np.exp(-0.49 * cdist(A, B, "sqeuclidean"))


def build_system(group_variance):
    intercepts = group_variance * (GROUPS[:, None] == GROUPS)
    return compute_gram(X, X) + np.diag(NOISE_VARIANCE / WEIGHTS) + intercepts


def condition_on_rows(solver_name="cholesky", group_variance=0.0):
    component = Component(Term(Gaussian(), 1.5), np.full(2, 0.7), np.zeros((0, 2)))
    kernel = Kernel((component,), group_weight=group_variance)
    rows = TrainingSample(X, Y, WEIGHTS, np.arange(2), GROUPS if group_variance else None)
    solver = Solver(SOLVERS[solver_name])
    return solver.condition(kernel, GaussianLikelihood(NOISE_VARIANCE), rows, HELD_OUT)


@pytest.mark.parametrize("solver_name", SOLVERS)
def test_every_solver_gives_the_mean_and_the_held_out_scores(solver_name):
    posterior = condition_on_rows(solver_name)
    A = build_system(0)
    tolerance = 1e-10 if solver_name == "cholesky" else 0.05
    expected = compute_gram(QUERIES, X) @ np.linalg.solve(A, Y)
    np.testing.assert_allclose(posterior.predict_mean(QUERIES), expected, atol=tolerance)
    others = np.delete(np.arange(60), HELD_OUT)
    alpha = np.linalg.solve(A[np.ix_(others, others)], Y[others])
    expected = compute_gram(X[HELD_OUT], X[others]) @ alpha
    np.testing.assert_allclose(posterior.held_out_scores, expected, atol=tolerance)


@pytest.mark.parametrize("group_variance", [0.0, 0.4])
def test_the_covariance_is_the_schur_complement(group_variance):
    posterior = condition_on_rows(group_variance=group_variance)
    cross = compute_gram(QUERIES, X)
    explained = cross @ np.linalg.solve(build_system(group_variance), cross.T)
    expected = posterior.variance_scale * (compute_gram(QUERIES, QUERIES) - explained)
    np.testing.assert_allclose(posterior.predict_covariance(QUERIES), expected, atol=1e-9)


def test_the_variance_is_the_diagonal_of_the_covariance_at_the_likeliest_scale():
    posterior = condition_on_rows()
    assert posterior.variance_scale == pytest.approx(
        np.mean(Y * np.linalg.solve(build_system(0), Y))
    )
    expected = posterior.predict_covariance(QUERIES).diagonal()
    np.testing.assert_allclose(posterior.predict_variance(QUERIES), expected, atol=1e-9)


def test_leave_group_out_residuals_match_solving_without_each_group():
    A = build_system(0.4)
    expected = np.zeros_like(Y)
    for group in np.unique(GROUPS):
        inside, outside = group == GROUPS, group != GROUPS
        alpha = np.linalg.solve(A[np.ix_(outside, outside)], Y[outside])
        expected[inside] = Y[inside] - A[np.ix_(inside, outside)] @ alpha
    actual = condition_on_rows(group_variance=0.4).compute_loo_residuals(GROUPS)
    np.testing.assert_allclose(actual, expected, atol=1e-9)

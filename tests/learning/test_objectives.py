"""Each compiled objective against an independent dense formula."""

import dense
import numpy as np
import pytest
from scipy import stats

from vacua import Problem
from vacua.backends.batch_step import run_steps
from vacua.kernels import Component, Gaussian, Term
from vacua.learning import objectives
from vacua.learning.sample import TrainingSample
from vacua.learning.workspace import BatchWorkspace

ROW_COUNT = 45
SCALE = 0.5


@pytest.fixture
def X():
    X = np.random.default_rng(0).normal(size=(ROW_COUNT, 5))
    X[:, 1] = np.exp(X[:, 1])
    X[:, -2:] = X[:, -2:] > 0
    return X - X.mean(axis=0)


@pytest.fixture
def y(X):
    return np.sin(X[:, 0]) + np.random.default_rng(1).normal(size=ROW_COUNT) / 5


@pytest.fixture
def ridge():
    return 0.1 / np.random.default_rng(2).uniform(0.5, 2, ROW_COUNT)


def compute_dense_system(X, ridge):
    """Return A = K + diag(ridge) for the Gaussian kernel with all scales equal to `SCALE`."""
    return dense.compute_gram(Gaussian(), SCALE**2 * np.eye(5), X) + np.diag(ridge)


def compute_compiled_loss(objective, X, y, ridge):
    """Return the loss of one compiled step on that system, with unweighted residuals."""
    component = Component(Term(Gaussian()), scales=np.full(5, SCALE), U=np.zeros((0, 5)))
    sample = TrainingSample(X, y[:, None], weights=1 / ridge, source_columns=np.arange(5))
    workspace = BatchWorkspace(
        sample=sample,
        components=[component],
        sources=[(X, np.zeros((0, 0)))],
        objective=objective,
        pools_targets=True,
        batch_size=ROW_COUNT,
        dtype=np.float64,
    )
    workspace.load_batch(
        rows=np.arange(ROW_COUNT),
        component_weights=np.ones(1),
        noise_variance=1.0,
        jitter_variance=0.0,
        position_weights=1 / sample.residual_weights,
    )
    run_steps([workspace.step])
    return workspace.get_gradients().loss


def test_paper_objective_is_half_log_J(X, y):
    lam = 0.01
    ridge = np.full(ROW_COUNT, ROW_COUNT * lam)
    J = Problem(X, y, lam=lam).value(SCALE**2)
    actual = compute_compiled_loss(objectives.PAPER_OBJECTIVE, X, y, ridge)
    assert actual == pytest.approx(np.log(2 * J / lam / ROW_COUNT) / 2)


def test_marginal_likelihood_is_normal_density_at_optimal_scale(X, y, ridge):
    A = compute_dense_system(X, ridge)
    optimal_scale = y @ np.linalg.solve(A, y) / ROW_COUNT
    log_density = stats.multivariate_normal(cov=optimal_scale * A).logpdf(y)
    actual = compute_compiled_loss(objectives.MARGINAL_LIKELIHOOD, X, y, ridge)
    assert actual == pytest.approx(-log_density / ROW_COUNT - np.log(2 * np.pi * np.e) / 2)


def test_leave_one_out_matches_refitting(X, y, ridge):
    A = compute_dense_system(X, ridge)
    residuals = np.zeros(ROW_COUNT)
    for i in range(ROW_COUNT):
        train = np.arange(ROW_COUNT) != i
        alpha = np.linalg.solve(A[np.ix_(train, train)], y[train])
        residuals[i] = y[i] - A[i, train] @ alpha
    actual = compute_compiled_loss(objectives.LEAVE_ONE_OUT, X, y, ridge)
    assert actual == pytest.approx(np.log(np.mean(residuals**2)) / 2)

"""Certificates of vacua, and the blocks of the first variation."""

import dense
import numpy as np
import pytest
from scipy.optimize import brentq

from vacua import Problem, datasets, find_vacua
from vacua.kernels import Sobolev
from vacua.landscape import certify


@pytest.fixture(scope="module")
def vacuum():
    X, y = datasets.variable_selection(100, 4, active=2)
    return find_vacua(Problem(X, y, lam=0.05))[0]


def test_a_boundary_vacuum_meets_both_lemmas(vacuum):
    certificate = vacuum.certificate()
    assert (certificate.rank, certificate.necessary, certificate.sufficient) == (2, True, True)
    blocks = certificate.blocks
    assert np.abs([blocks.tangent, blocks.mixed]).max() < 1e-3 * np.abs(blocks.normal).max()
    total, linear, suppressing, cross = blocks.along(3)
    assert suppressing > -linear > 0
    assert linear + suppressing + cross == pytest.approx(total, rel=1e-2)


def test_nonzero_gradient_and_negative_normal_derivative_are_detected(vacuum):
    assert certify(vacuum.problem, 2 * vacuum.sigma).stationarity > 1e-2
    X, y = datasets.variable_selection(100, 2, function=lambda X: X[:, 0])
    origin_certificate = certify(Problem(X, y, intercept=True), 0)
    assert origin_certificate.stationarity == 0
    assert not origin_certificate.necessary
    terms = origin_certificate.blocks.along(0)
    assert terms.linear == pytest.approx(terms.total)
    assert terms.total < 0


def test_local_maximum_is_stationary_with_negative_curvature():
    problem = Problem(*datasets.multi_scale(150))
    sigma_at_maximum = brentq(lambda sigma: problem.gradient(sigma).item(), 10, 500)
    certificate = certify(problem, sigma_at_maximum)
    assert certificate.stationarity < 1e-6
    assert certificate.curvature < -1e-3
    assert not certificate.necessary


def test_lanczos_agrees_with_the_dense_hessian(vacuum, monkeypatch):
    expected = vacuum.certificate().curvature
    monkeypatch.setattr("vacua.landscape.certificate._MAX_DENSE_HESSIAN_SIZE", 0)
    assert vacuum.certificate().curvature == pytest.approx(expected, rel=0.05)


def test_the_blocks_add_up_to_the_gradient():
    rng = np.random.default_rng(0)
    problem = Problem(rng.normal(size=(30, 3)), rng.normal(size=(30, 2)), weights=rng.random(30))
    u = np.array([1.0, 2, 0.5])
    blocks = certify(problem, U=u).blocks
    expected = problem.gradient(np.outer(u, u))
    assert blocks.tangent + blocks.mixed + blocks.normal == pytest.approx(expected)
    assert blocks.normal @ u == pytest.approx(0, abs=1e-12)
    assert np.linalg.eigvalsh(blocks.linear)[-1] < 1e-12
    assert np.linalg.eigvalsh(blocks.suppressing)[0] > -1e-12


def test_on_a_grid_the_terms_are_the_papers():
    x, w = (axis.ravel() for axis in np.meshgrid(np.linspace(-1, 1, 5), [-1, 0, 0.5, 2]))
    y = np.exp(2j * x) + x * w + w**2
    problem = Problem(np.column_stack([x, w]), y)
    sigma = np.diag([2.0, 0])
    is_same_atom = x[:, None] == x
    conditional_mean = is_same_atom @ y / 4
    derivative_gram = dense.compute_gram(problem.kernel, sigma, problem.X, order=1) / 400
    signal = is_same_atom @ ((y - conditional_mean) * w) / 4
    expected_linear = (signal @ derivative_gram @ signal.conj()).real / 0.1
    residuals = conditional_mean - problem.minimizer(sigma)(problem.X)
    weighted_gram = derivative_gram * (w[:, None] - w) ** 2
    expected_suppressing = -(residuals @ weighted_gram @ residuals.conj()).real / 0.2

    blocks = certify(problem, sigma).blocks
    assert blocks.conditioned
    assert blocks.along(1).linear == pytest.approx(expected_linear)
    assert blocks.along(1).suppressing == pytest.approx(expected_suppressing)

    # With the ties broken, the form under Lemma 5.8 applies, and must give the same terms.
    jitter = np.random.default_rng(0).normal(size=(20, 1)) * [1e-7, 0]
    jittered_blocks = certify(problem.replace(X=problem.X + jitter), sigma).blocks
    assert not jittered_blocks.conditioned
    assert jittered_blocks.along(1) == pytest.approx(blocks.along(1), rel=1e-4)


def test_divergent_gradient_has_a_sign_but_no_blocks():
    certificate = certify(Problem([0, 1], [1, 1], Sobolev(0.5)), 0)
    assert certificate.blocks is None
    assert certificate.sufficient
    assert not certify(Problem([0, 1], [1, -1], Sobolev(0.5)), 0).necessary

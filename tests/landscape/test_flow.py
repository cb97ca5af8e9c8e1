"""The gradient flow of J."""

import tracemalloc

import numpy as np
import pytest

from vacua import Problem, datasets, find_vacua
from vacua.landscape import gradient_flow

MIXING_MATRIX = np.array([[1e3, 2e-2], [4e2, -1e-2]])


def test_flow_matches_the_midpoint_method():
    X, y = datasets.variable_selection(40, 2)
    problem = Problem(X @ MIXING_MATRIX, y)
    initial_U = np.linalg.inv(MIXING_MATRIX).T
    precision = np.linalg.inv(np.cov(problem.X.T, bias=True))
    U = initial_U
    for _ in range(100):
        midpoint = U - 0.01 * problem.gradient(U=U) @ precision
        U = U - 0.02 * problem.gradient(U=midpoint) @ precision
    flow = gradient_flow(problem, U=initial_U, time=2)
    assert flow.times[-1] == 2
    assert flow.U[-1] @ MIXING_MATRIX.T == pytest.approx(U @ MIXING_MATRIX.T, abs=1e-4)
    assert not flow.converged


def test_flow_converges_to_the_vacuum_of_its_basin():
    problem = Problem(*datasets.multi_scale(120))
    for vacuum in find_vacua(problem):
        flow = gradient_flow(problem, 4 * vacuum.sigma)
        assert flow.converged
        assert np.diff(flow.values).max() < 1e-12
        assert flow.sigmas[-1] == pytest.approx(vacuum.sigma, rel=1e-3)


def test_flow_is_equivariant_under_a_linear_change_of_X():
    X, y = datasets.variable_selection(40, 2, active=1)
    expected = gradient_flow(Problem(X, y), time=30).sigmas[-1]
    mixed_sigma = gradient_flow(Problem(X @ MIXING_MATRIX, y), time=30).sigmas[-1]
    assert MIXING_MATRIX @ mixed_sigma @ MIXING_MATRIX.T == pytest.approx(expected, abs=1e-5)


def test_origin_is_a_fixed_point():
    flow = gradient_flow(Problem([0, 1], [1, -1]), 0)
    assert flow.converged
    assert flow.sigmas.tolist() == [[[0]]]


def test_high_dimensional_flow_allocates_no_jacobian():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 70))
    problem = Problem(X, np.sin(X[:, 0]))
    gradient_flow(Problem(X[:, :3], X[:, 0]), 0.01, max_steps=1)  # imports and compiles
    tracemalloc.start()
    flow = gradient_flow(problem, 0.01, max_steps=8)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2e7
    assert len(flow.values) == 9
    assert (np.diff(flow.values) < 0).all()

"""Projected L-BFGS, against independent solvers and known minima."""

import numpy as np
import pytest
from scipy import optimize

from vacua.landscape.lbfgs import minimize_in_box


def never_stop(point):
    return False


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("radius", [0.2, 50])
def test_bounded_least_squares_matches_an_active_set_solver(seed, radius):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(30, 12)) * np.geomspace(0.2, 3, 12)
    b = rng.normal(size=30)

    def compute_objective(x):
        residuals = A @ x - b
        return residuals @ residuals / 2, A.T @ residuals

    point, evaluation_count = minimize_in_box(compute_objective, 12, radius, 300, 1e-7, never_stop)
    assert evaluation_count < 300
    expected = optimize.lsq_linear(A, b, (-radius, radius), "bvls").x
    np.testing.assert_allclose(point.x, expected, atol=1e-5)


def minimize_rosenbrock(max_evaluations, should_stop=never_stop):
    def compute_objective(x):
        return optimize.rosen(x - 1), optimize.rosen_der(x - 1)

    return minimize_in_box(compute_objective, 4, 5, max_evaluations, 1e-7, should_stop)


def test_rosenbrock_function_is_minimized():
    point, _ = minimize_rosenbrock(200)
    np.testing.assert_allclose(point.x, 2, atol=1e-5)


def test_max_evaluations_ends_the_run():
    _, evaluation_count = minimize_rosenbrock(10)
    assert 10 <= evaluation_count < 25


def test_callback_ends_the_run():
    point, _ = minimize_rosenbrock(200, should_stop=lambda point: point.value < 10)
    assert 1 < point.value < 10


def test_step_size_grows_on_a_plateau():
    def compute_objective(x):
        return -np.exp(10 * x[0]) / 1e5, -np.exp(10 * x) / 1e4

    point, evaluation_count = minimize_in_box(compute_objective, 1, 0.4, 60, 1e-6, never_stop)
    assert point.x[0] == 0.4
    assert evaluation_count < 12

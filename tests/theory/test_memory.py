"""Expectations over pairs of rows take O(n) memory."""

import tracemalloc

import numpy as np

from vacua import Problem, theory


def compute_pairwise_sums(problem):
    theory.kernel_change(problem, 1, 2)
    theory.dispersion_bounds(problem, 1)
    theory.operator_distance(problem, problem.replace(X=problem.X + 1), 1)


def test_pairwise_sums_allocate_no_square_matrix():
    n = 2000
    X = np.random.default_rng(0).normal(size=(n, 2))
    problem = Problem(X, X[:, 0])
    # A small call first keeps imports and compilation out of the measurement.
    compute_pairwise_sums(Problem(X[:50], X[:50, 0]))
    tracemalloc.start()
    compute_pairwise_sums(problem)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 8 * n * n / 2

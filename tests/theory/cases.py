"""Random problems for the property tests, and the paper's examples as populations."""

import itertools
from typing import NamedTuple

import dense
import numpy as np

from vacua import Problem
from vacua.datasets import ripple
from vacua.kernels import Gaussian, GaussianMixture, RationalQuadratic, Sobolev
from vacua.theory import NormalMixture, Population

KERNELS = [
    Gaussian(0.7),
    RationalQuadratic(1.7),
    Sobolev(0.5),
    Sobolev(1.5),
    Sobolev(2.3),
    GaussianMixture((1, 2), (0.2, 5)),
]


class RandomCase(NamedTuple):
    """A problem with two metrics, a cluster label per row, and a generator for further draws."""

    problem: Problem
    sigma: np.ndarray
    other_sigma: np.ndarray
    labels: np.ndarray
    rng: np.random.Generator

    def compute_gram(self, A=None, B=None, sigma=None):
        """Return the dense Gram matrix, by default of the problem's rows at `self.sigma`."""
        if A is None:
            A = self.problem.X
        if sigma is None:
            sigma = self.sigma
        return dense.compute_gram(self.problem.kernel, sigma, A, B)


def draw_metric(rng, d):
    """Return a (d, d) metric of random rank and scale."""
    rank = rng.choice([rng.integers(d + 1), d])
    U = rng.normal(size=(rank, d)) * 10 ** rng.uniform(-1.5, 1)
    return U.T @ U


def draw_case(seed):
    """Return a case with weights over three decades, and often ties, repeats or a singular Σ."""
    rng = np.random.default_rng(seed)
    n = rng.choice([1, 2, 5, 14, 25], p=[0.04, 0.11, 0.25, 0.3, 0.3])
    d = rng.integers(1, 4)
    labels = rng.integers(3, size=n)
    X = rng.normal(size=(n, d)) + rng.uniform(0, 4) * labels[:, None]
    if seed % 3 == 0:
        X = np.round(X)

    targets = rng.normal(size=(n, 2)) + rng.normal()
    if seed % 20 == 3:
        y = np.zeros(n)
    elif seed % 4 == 1:
        y = targets @ [1, 1j]
    elif seed % 4 == 2:
        y = targets
    else:
        y = targets[:, 0]

    kernel = KERNELS[rng.integers(len(KERNELS))]
    lam = 10 ** rng.uniform(-3, 1)
    weights = 10 ** rng.uniform(-3, 0, n)
    return RandomCase(
        problem=Problem(X, y, kernel, lam, weights),
        sigma=draw_metric(rng, d),
        other_sigma=draw_metric(rng, d),
        labels=labels,
        rng=rng,
    )


def generate_cases(count):
    """Yield the random cases of the first `count` seeds."""
    return map(draw_case, range(count))


def make_product_grid(*axes):
    """Return the rows and probabilities of independent coordinates, each as (values, weights)."""
    axis_values, axis_weights = zip(*axes, strict=True)
    X = np.array(list(itertools.product(*axis_values)), float)
    weights = np.prod(list(itertools.product(*axis_weights)), axis=1)
    return X, weights / weights.sum()


def make_example_population(name, lam, kernel=None, scale=0.01, centers=(0, 5, -5), nodes=None):
    """Return the paper's Example `name`: "1.1", "1.2", "1.3" or "3.16".

    `scale` is the width of the narrow clusters of 1.2 and 3.16, and `centers` applies to 1.3.
    """
    means, stds = {
        "1.1": ([0], [1]),
        "1.2": ([0, 1, -1], [1, scale, scale]),
        "1.3": (centers, [1, 0.03, 0.001]),
        "3.16": ([0, 0], [1, scale]),
    }[name]

    def compute_target(X):
        ripples = ripple((X - means) / stds)
        if name == "1.3":
            return ripples.sum(axis=1)
        # The wide cluster has sin x in place of its ripple.
        return np.sin(X[:, 0]) + ripples[:, 1:].sum(axis=1)

    return Population(NormalMixture(means, np.square(stds)), compute_target, kernel, lam, nodes)

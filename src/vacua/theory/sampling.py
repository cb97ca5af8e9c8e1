"""Convergence of samples to their population, uniformly in Σ (Propositions 2.12 and 4.4)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vacua.kernels.spectral import HypothesisError
from vacua.problem import Problem
from vacua.problem.population import Population
from vacua.theory.space import KernelSum, solution


class Convergence(NamedTuple):
    """The errors of samples against their population, each maximized over the metrics.

    Attributes:
        sizes: The sample sizes n, of shape (sizes,).
        value: |J_n − J|, of shape (sizes, repeats).
        minimizer: The RKHS norm ‖F_n − F‖, of shape (sizes, repeats).
        gradient: The Frobenius norm of DJ_n − DJ, of shape (sizes, repeats).
    """

    sizes: np.ndarray
    value: np.ndarray
    minimizer: np.ndarray
    gradient: np.ndarray


class _Evaluation(NamedTuple):
    """J, its minimizer and its gradient at one metric."""

    value: float
    minimizer: KernelSum
    gradient: np.ndarray


def _evaluate_problem(problem: Problem, sigma: ArrayLike) -> _Evaluation:
    return _Evaluation(problem.value(sigma), solution(problem, sigma), problem.gradient(sigma))


def convergence(
    population: Population,
    sigmas: Sequence[ArrayLike],
    sizes: Sequence[int] = (50, 200, 800),
    repeats: int = 5,
    random_state: int = 0,
) -> Convergence:
    """Measure how random samples converge to their population (Propositions 2.12 and 4.4).

    Args:
        population: The population from which the samples are drawn.
        sigmas: The metrics at which each sample is compared with the population.
        sizes: The sample sizes.
        repeats: The number of independent samples of each size.
        random_state: The seed of the samples.

    Returns:
        For each sample, the largest errors over `sigmas` in J, the minimizer and the gradient.
    """
    if not isinstance(population, Population):
        raise HypothesisError(
            f"Proposition 2.12 needs a Population to sample from, not {type(population).__name__}."
        )
    rng = np.random.default_rng(random_state)
    references = [_evaluate_problem(population.refined(sigma), sigma) for sigma in sigmas]
    max_errors = np.zeros((3, len(sizes), repeats))
    for size_index, repeat in np.ndindex(len(sizes), repeats):
        sample = population.sample(sizes[size_index], rng)
        for sigma, expected in zip(sigmas, references, strict=True):
            actual = _evaluate_problem(sample, sigma)
            errors = [
                abs(actual.value - expected.value),
                (actual.minimizer - expected.minimizer).squared_norm ** 0.5,
                float(np.linalg.norm(actual.gradient - expected.gradient)),
            ]
            max_errors[:, size_index, repeat] = np.maximum(
                max_errors[:, size_index, repeat], errors
            )
    value_errors, minimizer_errors, gradient_errors = max_errors
    return Convergence(
        sizes=np.array(sizes),
        value=value_errors,
        minimizer=minimizer_errors,
        gradient=gradient_errors,
    )

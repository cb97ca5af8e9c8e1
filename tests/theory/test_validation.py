"""Errors and warnings for calls outside a result's hypotheses, and for invalid arguments."""

import numpy as np
import pytest
from theory.cases import make_example_population

from vacua import Problem, theory
from vacua.kernels import Gaussian, Profile, RationalQuadratic, Sobolev
from vacua.theory import Decoupling, HypothesisError, NormalMixture, Operator, Population


class RickerWavelet(Profile):
    """A profile that is positive definite on a line, and not completely monotone."""

    def value(self, r):
        return (1 - 2 * r) * np.exp(-r)

    def derivative(self, r):
        return (2 * r - 3) * np.exp(-r)


SAMPLE = Problem([[0, 0], [0, 1], [1, 3]], [1, 2, 3])
LAPLACE_SAMPLE = SAMPLE.replace(kernel=Sobolev(0.5))
POPULATION = Population(NormalMixture([[0, 0]], 1), lambda X: X[:, 0], nodes=50)
SINGULAR_POPULATION = POPULATION.replace(law=NormalMixture([[0, 0]], [[1, 0]]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.density_bound(SAMPLE, 1), "bounded density"),
        (lambda: theory.density_bound(SINGULAR_POPULATION, 1), "bounded density"),
        (lambda: theory.density_bound(POPULATION, [1, 0]), "positive definite"),
        (lambda: theory.density_bound(POPULATION, 1, []), "proper subspace"),
        (
            lambda: theory.density_bound(POPULATION.replace(kernel=RationalQuadratic(1)), 1),
            "integrable",
        ),
        (lambda: theory.gaussian_mean_kernel(RickerWavelet(), 1, 1), "completely monotone"),
        (
            lambda: theory.dispersion_bounds(SAMPLE.replace(kernel=RickerWavelet()), 1),
            "completely monotone",
        ),
        (lambda: theory.dispersion_bounds(POPULATION, 1), "discrete"),
        (lambda: theory.decay_bounds(SAMPLE.replace(intercept=True), 1), "no intercept"),
        (lambda: theory.minimizer_derivative(LAPLACE_SAMPLE, [1, 0], 1), "𝒦′ to be bounded"),
        (
            lambda: theory.hessian_product(SAMPLE.replace(kernel=Sobolev(1.5)), [1, 0], 1),
            "𝒦″ to be",
        ),
        (lambda: theory.lipschitz_bound(LAPLACE_SAMPLE, 1, 2), "bounded"),
        (lambda: theory.independence_bound(SAMPLE, 1, [1]), "independent"),
        (lambda: theory.convergence(SAMPLE, [1]), "Population"),
        (lambda: theory.Reduction(POPULATION, [0]), "tie"),
        (lambda: theory.operator_distance(SAMPLE, LAPLACE_SAMPLE, 1), "one kernel"),
        (lambda: theory.fit_partition(SAMPLE, np.ones((3, 2)), [1, 1]), "sum to 1"),
        (lambda: theory.Interpolant(Gaussian(), [1, 1], [0], [[1, 2]]), "distinct slices"),
        (
            lambda: theory.SpectralKernel.from_density(lambda omega: np.exp(-(omega**2))),
            "integrate to 1",
        ),
    ],
)
def test_violated_hypothesis_raises_hypothesis_error(call, message):
    with pytest.raises(HypothesisError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Decoupling(SAMPLE, 1, [0, 1]), "3 rows, but labels has 2"),
        (lambda: Decoupling(SAMPLE, 1, [0, 1, np.nan]), "missing"),
        (lambda: Operator(SAMPLE, 1, [0, 1, 1]), "boolean"),
        (lambda: Operator(SAMPLE, 1)(theory.solution(SAMPLE, 2)), "different spaces"),
        (lambda: Operator(SAMPLE, 1).norm(Operator(SAMPLE, 2)), "different spaces"),
        (lambda: theory.hessian_product(SAMPLE, 1, [[0, 1], [0, 0]]), "symmetric"),
        (lambda: theory.Reduction(SAMPLE, [2]), "column indices"),
        (lambda: theory.Reduction(SAMPLE, {0: []}, [0, 0, 1]), "no entry for the label 1"),
        (lambda: NormalMixture([0, 1], [1]), "2 means and 1 covariances"),
        (lambda: NormalMixture([0], [-1]), "covariance must be positive"),
        (lambda: POPULATION.replace(function=lambda X: X[0]), "y has shape"),
        (lambda: POPULATION.replace(nodes=10**9), "nodes must be"),
        (lambda: theory.InvariantProblem([0], [1], Gaussian()), "use Problem"),
    ],
)
def test_invalid_argument_raises_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_nodes_that_do_not_resolve_the_kernel_warn():
    population = make_example_population("1.1", 0.1)
    assert all(theory.decay_bounds(population, 1))
    with pytest.warns(UserWarning, match="Raise `nodes`"):
        theory.decay_bounds(population, 1e6)

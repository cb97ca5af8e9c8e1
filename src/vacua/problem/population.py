"""The kernel learning problem for a population, computed by quadrature.

Quadrature nodes alone are atoms, so J on them tends to (44) once the kernel is narrower than their
spacing. But the kernel mean m(x) = E 𝒦(|x − X|²_Σ) is known exactly. The Gram matrix M is therefore
replaced by SMS, where the diagonal S² is the ratio of m to its quadrature estimate. S is 1 where
the nodes resolve the kernel. Elsewhere the operator becomes multiplication by m, its true limit.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import ROUND_UP, Context
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vacua import backends
from vacua.backends import Points
from vacua.kernels import Profile, Term
from vacua.kernels.spectral import gaussian_sum
from vacua.problem.arrays import scale_rows, to_real_columns
from vacua.problem.metrics import resolve_linear_map
from vacua.problem.minimizer import Minimizer
from vacua.problem.mixture import NormalMixture, Seed
from vacua.problem.pairwise import compute_pair_moment
from vacua.problem.quadrature import build_normal_rule
from vacua.problem.sample import Problem
from vacua.problem.validation import check_points
from vacua.solvers import ConvergenceError

MAX_REFINED_NODES = 2**14  # refinement does not double a rule beyond this
_MIN_NODES_PER_COMPONENT = 16
_MIN_NODE_PROBABILITY = 1e-14  # nodes with less probability are dropped
_REPLICATE_COUNT = 4
_DEFAULT_TOLERANCE = 0.005

type Objective = Callable[[Population], float]


class Estimate(NamedTuple):
    """J and its gradient, with errors estimated from four other rules with half the nodes.

    Attributes:
        value: The objective J.
        value_error: The estimated absolute error of `value`.
        gradient: DJ of shape (d, d), or the gradient with respect to U of shape (k, d).
        gradient_error: The estimated absolute error of each entry of `gradient`.
    """

    value: float
    value_error: float
    gradient: np.ndarray
    gradient_error: np.ndarray


@dataclass(frozen=True)
class PopulationMinimizer(Minimizer):
    """The function F(x) = S(x) Σ α_i 𝒦(|U(x − x_i)|²) that attains a population's J.

    Attributes:
        population: The population on whose nodes x_i it was solved.
        corrections: The factor S at each node, of shape (n,).
        kernel_means: The exact kernel mean m at each node, of shape (n,).
    """

    population: Population
    corrections: np.ndarray
    kernel_means: np.ndarray

    @property
    def residuals(self) -> np.ndarray:
        """The residuals y − F(X) at the nodes, with the shape of y."""
        return scale_rows(super().residuals, self.corrections)

    def __call__(self, X: ArrayLike) -> np.ndarray:
        """Return F at each row of `X`, which has shape (m, d)."""
        corrections, _ = self.population.stretch(self.U, check_points(X, len(self.centre)))
        return scale_rows(super().__call__(X), corrections)


class Population(Problem):
    """The kernel learning objective for X ~ `law` and Y = `function(X)`.

    It is a `Problem` whose `X`, `y` and `weights` are those of quadrature nodes: the trapezoid
    rule up to three dimensions, and scrambled Sobol points above. `value`, `gradient` and
    `estimate` double the nodes until the estimated error of J is at most `tolerance` times J, and
    raise `ConvergenceError` if 16,384 nodes do not suffice.

    Args:
        law: The distribution of X.
        function: Maps an array of shape (n, d) to targets of shape (n,) or (n, targets).
        kernel: The radial profile 𝒦, a sum of Gaussians. The default is `Gaussian()`.
        lam: The regularization parameter λ > 0.
        nodes: The total number of nodes before refinement. By default each component gets 150 on
            a line, 600 in a plane and 1,024 in more dimensions.
        solver: "auto", "cholesky" or "cg".
        random_state: The seed of the quadrature rule.
        tolerance: The relative error allowed in J, 0.005 by default. `math.inf`, or giving
            `nodes` without a `tolerance`, fixes the rule.
    """

    def __init__(
        self,
        law: NormalMixture,
        function: Callable[[np.ndarray], ArrayLike],
        kernel: Profile | None = None,
        lam: float = 0.1,
        nodes: int | None = None,
        solver: str = "auto",
        random_state: int = 0,
        tolerance: float | None = None,
    ) -> None:
        if not isinstance(law, NormalMixture) or not callable(function):
            raise ValueError("law must be a NormalMixture, and function must be callable.")
        self.law = law
        self.function = function
        self.random_state = random_state
        self.tolerance = _resolve_tolerance(tolerance, nodes)
        self.nodes = _resolve_node_count(nodes, law)
        # `replace` passes these on unresolved, so that defaults follow a new `law`.
        self._rule_arguments: dict[str, Any] = {"nodes": nodes, "tolerance": tolerance}

        X, component_weights = law.rule(self.nodes, np.random.default_rng(random_state))
        is_significant = component_weights.sum(axis=1) > _MIN_NODE_PROBABILITY
        self._component_weights = component_weights[is_significant]
        y = np.asarray(function(X[is_significant]))
        if y.shape[1:] == (1,):
            y = y[:, 0]
        weights = self._component_weights.sum(axis=1)
        super().__init__(X[is_significant], y, kernel, lam, weights, solver=solver)
        self._gaussian_sum = gaussian_sum(self.kernel)
        self._cached_refinement: tuple[np.ndarray, Population] | None = None
        self._cached_atomic: Problem | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cached_refinement": None}

    def replace(self, **changes: Any) -> Problem:
        """Return a new problem, with the arguments in `changes` replaced.

        Constructor arguments give a `Population`. So do new values `y` at the nodes, which also
        fix the rule because Y is then unknown elsewhere. `X`, `weights` or `intercept` give a
        plain `Problem` on the nodes.
        """
        if {"X", "weights", "intercept"} & changes.keys():
            return super().replace(**changes)
        if not changes.keys() <= {"y", "kernel", "lam", "solver"}:
            return self._rebuild_with(**changes)

        # The nodes are unchanged, so only the state of the base class is initialized again.
        population = copy.copy(self)
        Problem.__init__(population, **self._get_sample_arguments() | changes)
        population._gaussian_sum = gaussian_sum(population.kernel)
        population._cached_atomic = None
        if "y" in changes:
            population.function = _raise_unknown_function
            population.tolerance = math.inf
        return population

    def _rebuild_with(self, **changes: Any) -> Population:
        """Construct a population on new nodes, with the arguments in `changes` replaced."""
        names = ("law", "function", "kernel", "lam", "solver", "random_state")
        arguments = {name: getattr(self, name) for name in names} | self._rule_arguments
        return Population(**arguments | changes)

    def fixed(self) -> Population:
        """Return a copy that uses these nodes at every Σ, so that J is smooth for an optimizer."""
        population = copy.copy(self)
        population._rule_arguments = {"nodes": self.nodes, "tolerance": None}
        population.tolerance = math.inf
        return population

    def refined(self, sigma: ArrayLike | None = None, *, U: ArrayLike | None = None) -> Population:
        """Return this population on a fixed rule that meets `tolerance` at `sigma` or `U`.

        Raises:
            vacua.solvers.ConvergenceError: If no rule does. The message gives an attainable
                tolerance.
        """
        if self.tolerance == math.inf:
            return self
        matrix = resolve_linear_map(sigma, U, self.d)
        cached = self._cached_refinement
        if cached is not None and np.array_equal(cached[0], matrix):
            return cached[1]
        population = self._refine_to_tolerance(lambda candidate: candidate.value(U=matrix))
        self._cached_refinement = matrix, population
        return population

    def _generate_replicates(self) -> Iterator[Population]:
        """Yield this population on independent rules with half the nodes."""
        node_count = max(self.nodes // 2, _MIN_NODES_PER_COMPONENT * len(self.law.weights))
        for seed_offset in range(1, _REPLICATE_COUNT + 1):
            seed = self.random_state + seed_offset
            yield self._rebuild_with(nodes=node_count, tolerance=None, random_state=seed)

    def _estimate_relative_error(self, objective: Objective, cutoff: float) -> float:
        """Return the relative error of `objective`, stopping early once it exceeds `cutoff`."""
        value = objective(self)
        relative_changes = []
        for replicate in self._generate_replicates():
            relative_changes.append((objective(replicate) - value) / (value or 1))
            if abs(relative_changes[-1]) > cutoff:
                break
        return float(_estimate_error(relative_changes))

    def _refine_to_tolerance(self, objective: Objective) -> Population:
        """Return the first fixed rule, by doubling, on which `objective` meets `tolerance`."""
        # The error estimate is random, so it needs a safety factor while doubling is possible.
        target_error = self.tolerance / 2
        population = self.fixed()
        while 2 * population.nodes <= MAX_REFINED_NODES:
            if population._estimate_relative_error(objective, target_error) <= target_error:
                return population
            population = population._rebuild_with(nodes=2 * population.nodes)

        error = population._estimate_relative_error(objective, math.inf)
        if error > self.tolerance:
            attainable = float(Context(prec=2, rounding=ROUND_UP).create_decimal(error))
            raise ConvergenceError(
                f"J does not reach tolerance={self.tolerance:g} on {population.nodes:,} nodes. "
                f"tolerance={attainable:g} is attainable. For a smaller tolerance, also pass a "
                "larger `nodes`."
            )
        return population

    @property
    def atomic(self) -> Problem:
        """The nodes as a plain `Problem`, without the correction of the Gram matrix."""
        if self._cached_atomic is None:
            self._cached_atomic = super().replace()
        return self._cached_atomic

    def labelled(self) -> tuple[Problem, np.ndarray]:
        """Return the nodes as a discrete distribution of (X₀, X, Y), where X₀ is the component.

        Returns:
            A plain `Problem` with one row for each pair of a node and a component that gives it
                probability, and the component index of each row.
        """
        node_indices, labels = np.nonzero(self._component_weights > _MIN_NODE_PROBABILITY)
        weights = self._component_weights[node_indices, labels]
        problem = self.replace(X=self.X[node_indices], y=self.y[node_indices], weights=weights)
        return problem, labels

    def sample(self, n: int, random_state: Seed = 0) -> Problem:
        """Return the `Problem` on `n` independent draws, seeded by `random_state` (Section 2.6)."""
        X, _ = self.law.sample(n, random_state)
        y = np.reshape(self.function(X), (n, *self.y.shape[1:]))
        return self.replace(X=X, y=y, weights=None)

    def conditional_mean(self, U: np.ndarray) -> np.ndarray:
        """Return E[Y | UX] at the nodes, with the shape of y, for `U` of shape (k, d).

        It is computed by a second quadrature, over the null space of `U`.
        """
        if len(U) and np.linalg.matrix_rank(U) == self.d:
            return self.y
        rng = np.random.default_rng(self.random_state)
        expectation = np.zeros_like(self.y)
        for component in self.law.conditionals(U, self.X):
            rank = len(component.factor)
            rule = build_normal_rule(rank, 64 * rank**2, rng)
            for offset, weight in zip(rule.nodes @ component.factor, rule.weights, strict=True):
                values = np.reshape(self.function(component.means + offset), self.y.shape)
                expectation += scale_rows(values, component.probabilities) * weight
        return expectation

    def stretch(self, U: np.ndarray, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the factor S that scales the rows and columns of the Gram matrix.

        S² is the kernel mean m(x) = E 𝒦(|U(x − X′)|²) divided by its estimate on the nodes.

        Args:
            U: A linear map of shape (k, d).
            X: The rows x, of shape (n, d).

        Returns:
            S and m at each row, both of shape (n,).
        """
        query_points = Points([Term(self.kernel)], [(X - self.center) @ U.T])
        node_points = Points([Term(self.kernel)], [self.X_centered @ U.T])
        estimates = backends.multiply_gram(query_points, node_points, self.weights[:, None])[:, 0]
        kernel_means = np.maximum(self.law.kernel_mean(self._gaussian_sum, U, X), 1e-100)
        return np.sqrt(kernel_means / np.maximum(estimates, 1e-100)), kernel_means

    def minimizer(
        self, sigma: ArrayLike | None = None, *, U: ArrayLike | None = None
    ) -> PopulationMinimizer:
        """Return the function F that attains J at `sigma` or `U`, on the unrefined nodes.

        `refined(sigma).minimizer(sigma)` meets the tolerance. Between the nodes, F is accurate
        only where they resolve the kernel.
        """
        U = resolve_linear_map(sigma, U, self.d)
        cached = self._cached_minimizer
        if isinstance(cached, PopulationMinimizer) and np.array_equal(cached.U, U):
            return cached
        # Free the previous factorization before the next one is allocated.
        self._cached_minimizer = cached = None

        # Solving with SMS + λP⁻¹ is the sample problem with weights PS² and targets y/S.
        corrections, kernel_means = self.stretch(U, self.X)
        weights = self.weights * corrections**2
        total_weight = weights.sum()
        y = (self.y.T / corrections).T
        equivalent = self.replace(y=y, weights=weights, lam=self.lam / total_weight)
        equivalent.solver_tolerance = self.solver_tolerance
        F = equivalent.minimizer(U=U)
        minimizer = PopulationMinimizer(
            U=F.U,
            centre=F.centre,
            alpha=F.alpha,
            intercept=F.intercept,
            value=F.value * float(total_weight),
            solver=F.solver,
            iterations=F.iterations,
            device=F.device,
            population=copy.copy(self),
            corrections=corrections,
            kernel_means=kernel_means,
        )
        self._cached_minimizer = minimizer
        return minimizer

    def value(self, sigma: ArrayLike | None = None, *, U: ArrayLike | None = None) -> float:
        """Return J at the metric `sigma` or the linear map `U`, to within `tolerance`."""
        return self.refined(sigma, U=U).minimizer(sigma, U=U).value

    def gradient(self, sigma: ArrayLike | None = None, *, U: ArrayLike | None = None) -> np.ndarray:
        """Return the exact derivative of `value`, of shape (d, d) for `sigma` or (k, d) for `U`.

        It is equation (34) on the nodes, plus the terms from the derivative of S (see `stretch`).
        """
        refined = self.refined(sigma, U=U)
        if refined is not self:
            return refined.gradient(sigma, U=U)
        F = self.minimizer(sigma, U=U)
        self._require_finite_gradient(F, with_respect_to_U=U is not None)
        points = F.solver.points
        alpha = to_real_columns(F.alpha)

        # A change in S changes J by −(λ/2) Σ_i α_i·(Mα)_i d log S_i², where S² = m / Mp. The
        # numerator m is differentiated in closed form, and the denominator Mp as a pairwise sum.
        sensitivities = (alpha * backends.multiply_gram(points, points, alpha)).sum(axis=1)
        numerator_coefficients = sensitivities / F.kernel_means
        denominator_coefficients = -numerator_coefficients * F.corrections**2 / 2
        left = np.column_stack([alpha, denominator_coefficients, self.weights])
        right = np.column_stack([alpha, self.weights, denominator_coefficients])
        moment = compute_pair_moment(points, self.X_centered, lambda rows: left[rows] @ right.T)
        moment += self.law.kernel_mean_gradient(
            self._gaussian_sum, F.U, self.X, numerator_coefficients
        )
        gradient = -self.lam / 4 * (moment + moment.T)
        return gradient if U is None else 2 * F.U @ gradient

    def estimate(self, sigma: ArrayLike | None = None, *, U: ArrayLike | None = None) -> Estimate:
        """Return J and its gradient at `sigma` or `U`, each with its estimated quadrature error."""
        refined = self.refined(sigma, U=U)
        value, gradient = refined.value_and_gradient(sigma, U=U)
        value_changes = []
        gradient_changes = []
        for replicate in refined._generate_replicates():
            value_changes.append(replicate.value(sigma, U=U) - value)
            gradient_changes.append(replicate.gradient(sigma, U=U) - gradient)
        return Estimate(
            value=value,
            value_error=float(_estimate_error(value_changes)),
            gradient=gradient,
            gradient_error=_estimate_error(gradient_changes),
        )

    def value_at_infinity(self) -> float:
        """Return the limit of J as Σ grows in every direction (Theorem 3.6 with W = 0).

        The atoms of the distribution contribute equation (44), and the remainder ½ E|Y|².
        """
        if self.tolerance < math.inf:
            return self._refine_to_tolerance(Population.value_at_infinity).value_at_infinity()
        is_atom = [len(factor) == 0 for factor in self.law.factors]
        atom_weights = self._component_weights[:, is_atom].sum(axis=1)
        if not atom_weights.any():
            return self.second_moment / 2
        atom_probability = float(atom_weights.sum())
        atom_problem = self.replace(weights=atom_weights, lam=self.lam / atom_probability)
        reduction = atom_problem.second_moment / 2 - atom_problem.value_at_infinity()
        return self.second_moment / 2 - atom_probability * reduction


def refine_quadrature(problem: Problem, U: np.ndarray) -> Problem:
    """Return `problem` if it is a sample, or else on a fixed rule that is accurate at `U`."""
    return problem.refined(U=U) if isinstance(problem, Population) else problem


def _resolve_tolerance(tolerance: float | None, nodes: int | None) -> float:
    """Return the validated `tolerance`, whose default is infinite if `nodes` is given."""
    if tolerance is None:
        return _DEFAULT_TOLERANCE if nodes is None else math.inf
    if not isinstance(tolerance, int | float | np.number) or not tolerance > 0:
        raise ValueError(f"tolerance must be a positive fraction of J, not {tolerance!r}.")
    return float(tolerance)


def _resolve_node_count(nodes: int | None, law: NormalMixture) -> int:
    """Return the validated `nodes`, or the default for the components and dimension of `law`."""
    if nodes is None:
        nodes = len(law.weights) * {1: 150, 2: 600}.get(law.d, 1024)
    min_count = _MIN_NODES_PER_COMPONENT * len(law.weights)
    if not isinstance(nodes, int | np.integer) or not min_count <= nodes <= 10**6:
        raise ValueError(f"nodes must be an integer from {min_count} to 1,000,000, not {nodes!r}.")
    return nodes


def _estimate_error(changes: ArrayLike) -> np.ndarray:
    """Return the error of a result, from its `changes` under rules with half the nodes.

    It is the larger of the range of all the results, and twice the mean change. The mean change is
    the bias that doubling removed. Twice that covers the remaining bias, if doubling removed at
    least a third.
    """
    changes = np.asarray(changes)
    result_range = changes.max(axis=0, initial=0) - changes.min(axis=0, initial=0)
    return np.maximum(result_range, 2 * np.abs(changes.mean(axis=0)))


def _raise_unknown_function(X: np.ndarray) -> np.ndarray:
    """Stand in for `Population.function` after `replace(y=...)`."""
    raise ValueError(
        "This population's y was replaced at the nodes, so Y is unknown elsewhere. "
        "Use replace(function=...) instead."
    )

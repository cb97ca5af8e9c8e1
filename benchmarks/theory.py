"""Time each function of vacua.theory at 300 and 10,000 rows, and find the population vacua.

python benchmarks/theory.py            # all three tables, as Markdown
python benchmarks/theory.py vacua      # only the vacua of the paper's examples
python benchmarks/theory.py tolerance  # only the quadrature errors of J
python benchmarks/theory.py Decoupling # only the timings whose name contains this
"""

import itertools
import re
import sys
import time
import tracemalloc
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special
from timing import measure_duration

from vacua import Problem, find_vacua, theory
from vacua.datasets import ripple
from vacua.kernels import Gaussian, Sobolev
from vacua.solvers import ConvergenceError
from vacua.theory import NormalMixture, Population

SMALL_ROW_COUNT = 300
LARGE_ROW_COUNT = 10_000
KERNEL = Sobolev(2.5)


class Measurement(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


def compute_target(X):
    return np.sin(X[:, 0]) + X[:, 1] / 2


def build_calls(n, d=3):
    """Return {name: (category, call)} for `n` rows and `d` columns.

    Each call constructs a new problem, so that its time includes its solves.
    """
    sigma = np.diag([1.0, 0.5] + [0.1 / (d - 2)] * (d - 2))
    other_sigma = 2.1 / d
    U = np.sqrt(sigma)
    rank_two_sigma = np.where(np.arange(d) < 2, 1.0, 0.0)

    cluster_means = np.eye(3, d, -1) * [[0], [15], [20]]
    X, labels = NormalMixture(cluster_means, 1).sample(n)
    X[:, 2] = X[:, 2].round()  # gives `Reduction` ties to condition on
    y = compute_target(X)
    # The last column is independent of the others, as `independence_bound` needs.
    product_grid = np.column_stack([X[: n // 2, :-1].repeat(2, axis=0), np.arange(n) % 2])
    slice_coefficients = np.ones((n, 2)) / n
    line_law = NormalMixture([0, 5, -5], [1, 1e-3, 1e-6])
    spectral_kernel = theory.SpectralKernel.from_density(
        partial(theory.spectral_density, KERNEL), dimension=2, nodes=1024
    )
    product_kernel = theory.ProductKernel([Sobolev(0.5), KERNEL, Gaussian()])

    def make_problem():
        return Problem(X, y, KERNEL, lam=0.01)

    def make_population():
        return Population(line_law, np.sin, KERNEL, lam=0.01, nodes=n)

    def make_expansion():
        return theory.KernelSum(make_problem(), sigma, X, y / n)

    def make_operator():
        return theory.Operator(make_problem(), sigma)

    def make_cluster_operators():
        problem = make_problem()
        return [theory.Operator(problem, sigma, labels == label) for label in (0, 1)]

    def make_decoupling():
        return theory.Decoupling(make_problem(), sigma, labels)

    def evaluate_product_bounds():
        Ti, Tj = make_cluster_operators()
        return theory.product_bounds(Ti, Tj, make_expansion())

    def evaluate_separation_bound():
        Ti, Tj = make_cluster_operators()
        return theory.separation_bound(Ti, Tj)

    def evaluate_interpolant():
        return theory.Interpolant(KERNEL, [0, 1], X[:, 0], slice_coefficients)(X[:, 1], 0.5)

    def compute_invariant_gradient(kernel):
        return theory.InvariantProblem(X, y, kernel).gradient(U[: kernel.dimension])

    pairwise_calls = {
        "kernel_change": lambda: theory.kernel_change(make_problem(), sigma, other_sigma),
        "integral_residual": lambda: theory.integral_residual(
            make_problem(), sigma, compute_target
        ),
        "embedding_bound": lambda: theory.embedding_bound(make_expansion(), X),
        "equicontinuity_bound": lambda: theory.equicontinuity_bound(make_expansion(), X[0], X[1]),
        "Operator.hilbert_schmidt_norm": lambda: make_operator().hilbert_schmidt_norm(),
        "Operator.norm": lambda: make_operator().norm(),
        "operator_bounds, given f": lambda: theory.operator_bounds(
            make_cluster_operators()[0], make_expansion()
        ),
        "product_bounds, given f": evaluate_product_bounds,
        "separation_bound": evaluate_separation_bound,
        "dispersion_bounds": lambda: theory.dispersion_bounds(make_problem(), sigma),
        "operator_distance": lambda: theory.operator_distance(
            make_problem(), make_problem().replace(X=X + 0.1), sigma
        ),
        "find_clusters": lambda: theory.find_clusters(make_problem(), sigma),
        "restriction_bound": lambda: theory.restriction_bound(KERNEL, X[:, :3], y, 1),
        "Interpolant": evaluate_interpolant,
    }
    solving_calls = {
        "upper_bound": lambda: theory.upper_bound(make_problem(), sigma),
        "lower_bound": lambda: theory.lower_bound(make_problem(), rank_two_sigma),
        "coercivity_bound": lambda: theory.coercivity_bound(make_problem(), sigma, compute_target),
        "continuity_bounds": lambda: theory.continuity_bounds(make_problem(), sigma, other_sigma),
        "independence_bound": lambda: theory.independence_bound(
            Problem(product_grid, compute_target(product_grid)), U, [d - 1]
        ),
        "minimizer_derivative": lambda: theory.minimizer_derivative(make_problem(), sigma, 1)(X),
        "hessian_product": lambda: theory.hessian_product(make_problem(), sigma, 1),
        "lipschitz_bound": lambda: theory.lipschitz_bound(make_problem(), sigma, other_sigma),
        "decay_bounds": lambda: theory.decay_bounds(make_problem(), sigma),
        "Decoupling.interactions": lambda: make_decoupling().interactions,
        "Decoupling.bounds": lambda: make_decoupling().bounds(),
        "Decoupling.iterate": lambda: make_decoupling().iterate(),
        "Reduction.bounds": lambda: theory.Reduction(make_problem(), [2], labels).bounds(sigma),
        "fit_partition": lambda: theory.fit_partition(
            make_problem(), labels == 0, [sigma, other_sigma]
        ),
        "refit_residuals": lambda: theory.refit_residuals(make_problem(), np.eye(d)[0]),
        "Population.value_and_gradient": lambda: make_population().value_and_gradient(2),
        "Population.estimate": lambda: make_population().estimate(2),
        "convergence": lambda: theory.convergence(
            Population(line_law, np.sin), [2], [n], repeats=1
        ),
        "InvariantProblem.gradient, product": lambda: compute_invariant_gradient(product_kernel),
        "InvariantProblem.gradient, spectral": lambda: compute_invariant_gradient(spectral_kernel),
    }
    closed_form_calls = {
        "density_bound": lambda: theory.density_bound(make_population(), 2, squared=True),
        "spectral_density": lambda: theory.spectral_density(KERNEL, X[:, :3]),
        "gaussian_mean_kernel": lambda: theory.gaussian_mean_kernel(KERNEL, sigma, 1),
        "kernel_integral": lambda: theory.kernel_integral(KERNEL, 3, squared=True),
        "boundary_regularity": lambda: theory.boundary_regularity(KERNEL),
        "hierarchy": lambda: theory.hierarchy(sigma),
    }
    categories = {
        "pairs": pairwise_calls,
        "solves": solving_calls,
        "closed form": closed_form_calls,
    }
    return {
        name: (category, call)
        for category, calls in categories.items()
        for name, call in calls.items()
    }


def measure_call(call):
    """Return the wall time, the CPU time and the peak allocated memory of one `call`."""
    tracemalloc.start()
    _, duration = measure_duration(call)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return Measurement(*duration, peak_bytes / 1e6)


def print_timings(name_filter):
    """Print the time and memory of each call whose name contains `name_filter`."""
    small_calls = build_calls(SMALL_ROW_COUNT)
    large_calls = build_calls(LARGE_ROW_COUNT)
    print("| Call | Work | CPU ms, 300 | CPU s, 10,000 | Wall s, 10,000 | Peak MB, 10,000 |")
    print("|---|---|--:|--:|--:|--:|")
    for name, (category, small_call) in small_calls.items():
        if name_filter not in name:
            continue
        small_call()  # keeps imports and compilation out of the measurement
        start = time.process_time()
        small_call()
        small_milliseconds = 1000 * (time.process_time() - start)
        _, large_call = large_calls[name]
        large = measure_call(large_call)
        print(
            f"| `{name}` | {category} | {small_milliseconds:.1f} | {large.cpu_seconds:.2f} | "
            f"{large.wall_seconds:.2f} | {large.peak_megabytes:.0f} |"
        )


def make_example(means, stds, has_sine):
    """Return the law and target of normal clusters with ripples, or sin x in place of the first."""

    def compute_example_target(X):
        ripples = ripple((X - means) / stds)
        if has_sine:
            return np.sin(X[:, 0]) + ripples[:, 1:].sum(axis=1)
        return ripples.sum(axis=1)

    return NormalMixture(means, np.square(stds)), compute_example_target


def print_reference_vacua():
    """Print Σ, J/Q and the quadrature error at the vacua of the paper's examples."""
    distant_scales = make_example([0, 5, -5], [1, 0.03, 0.001], has_sine=False)
    adjacent_scales = make_example([0, 1, -1], [1, 0.03, 0.001], has_sine=False)
    examples = [
        ("1.1, σ = 1", make_example([0], [1], has_sine=True), None, [0.01]),
        ("1.2, σ = 0.01", make_example([0, 1, -1], [1, 0.01, 0.01], has_sine=True), None, [0.01]),
        ("1.2, σ = 0.001", make_example([0, 1, -1], [1, 1e-3, 1e-3], has_sine=True), None, [0.01]),
        ("1.3", distant_scales, None, [0.1, 0.01, 0.0001]),
        ("1.3, Sobolev γ = 1.5", distant_scales, Sobolev(1.5), [0.1]),
        ("1.3, centers 0, 1, −1", adjacent_scales, None, [0.1]),
        ("3.16, σ = 0.01", make_example([0, 0], [1, 0.01], has_sine=True), None, [0.1, 0.01]),
    ]
    print("\n| Example | λ | Vacua Σ | J/Q | Largest error in J/Q |\n|---|---|---|---|---|")
    for name, (law, function), kernel, lams in examples:
        for lam in lams:
            population = Population(law, function, kernel, lam)
            Q = population.second_moment
            sigmas = sorted(vacuum.sigma.item() for vacuum in find_vacua(population))
            estimates = [population.estimate(sigma) for sigma in sigmas]
            sigma_cell = ", ".join(f"{sigma:.4g}" for sigma in sigmas)
            value_cell = ", ".join(f"{estimate.value / Q:.4f}" for estimate in estimates)
            max_error = max(estimate.value_error / Q for estimate in estimates)
            print(f"| {name} | {lam} | {sigma_cell} | {value_cell} | {max_error:.0e} |")


def compute_exact_value(d, sigma, function, lam):
    """Return J for X ~ N(0, I), Y = `function`(X₁) and the Gaussian kernel.

    The operator's eigenpairs are products of those on one axis.
    """
    x, weights = special.roots_hermitenorm(150)
    root_weights = np.sqrt(weights / weights.sum())
    gram = np.exp(-sigma * (x[:, None] - x) ** 2)
    axis_eigenvalues, eigenvectors = np.linalg.eigh(np.outer(root_weights, root_weights) * gram)
    constant_projections = (root_weights @ eigenvectors) ** 2
    eigenvalues = axis_eigenvalues
    squared_projections = (root_weights * function(x) @ eigenvectors) ** 2
    for _ in range(d - 1):
        eigenvalues = np.outer(eigenvalues, axis_eigenvalues).ravel()
        squared_projections = np.outer(squared_projections, constant_projections).ravel()
        is_significant = squared_projections > 1e-11
        eigenvalues = eigenvalues[is_significant]
        squared_projections = squared_projections[is_significant]
    return squared_projections @ (lam / (eigenvalues + lam)) / 2


def print_quadrature_errors():
    """Print the true relative error of J before and after refinement to the default tolerance."""
    print("\n| d | Y | λ | Error on 1,024 nodes | Error refined | Nodes | CPU s |")
    print("|--:|---|--:|--:|--:|--:|--:|")
    sigma = 0.25
    targets = {"sin x₁": np.sin, "x₁²": np.square}
    for d, (name, function), lam in itertools.product((3, 5, 8), targets.items(), (0.1, 0.003)):
        exact_value = compute_exact_value(d, sigma, function, lam)
        law = NormalMixture(np.zeros((1, d)), 1)
        population = Population(law, lambda X, function=function: function(X[:, 0]), lam=lam)
        initial_error = population.fixed().value(sigma) / exact_value - 1
        start = time.process_time()
        try:
            refined = population.refined(sigma)
            refined_cells = f"{refined.value(sigma) / exact_value - 1:.2%} | {refined.nodes:,}"
        except ConvergenceError as error:
            attainable = re.search(r"(tolerance=\S+) is attainable", str(error))[1]
            refined_cells = f"ConvergenceError: {attainable} | –"
        cpu_seconds = time.process_time() - start
        print(
            f"| {d} | {name} | {lam} | {initial_error:.2%} | {refined_cells} | {cpu_seconds:.1f} |",
            flush=True,
        )


def main():
    tables = {"vacua": print_reference_vacua, "tolerance": print_quadrature_errors}
    selection = sys.argv[1] if len(sys.argv) > 1 else ""
    if selection not in tables:
        print_timings(selection)
    for name, print_table in tables.items():
        if selection in ("", name):
            print_table()


if __name__ == "__main__":
    main()

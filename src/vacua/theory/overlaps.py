"""Bounds on the mean kernel E 𝒦, which is small for dispersed inputs or distant clusters.

These are Lemma 6.4, Examples 6.5 and 6.6, and Lemmas 6.8 and 6.9.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from vacua.kernels import Profile
from vacua.kernels.spectral import HypothesisError, gaussian_sum, kernel_integral
from vacua.problem import Problem, factor_metric
from vacua.problem.mixture import NormalMixture
from vacua.problem.pairwise import map_row_blocks
from vacua.problem.population import Population
from vacua.problem.validation import check_finite_array
from vacua.theory.base import Bound, compute_features
from vacua.theory.groups import check_subspace
from vacua.theory.operators import Operator


def gaussian_mean_kernel(kernel: Profile, sigma: ArrayLike, covariance: ArrayLike) -> float:
    """Compute the mean kernel of a normal X ~ N(a, C) in closed form (Example 6.5).

    Args:
        kernel: The radial profile 𝒦, a sum of Gaussians with the measure ν of (37).
        sigma: The metric Σ, as a matrix, a diagonal or a scalar.
        covariance: C, as a matrix, a diagonal or a scalar. If both are scalars, d is 1.

    Returns:
        E 𝒦(|X − X′|²_Σ) = ∫ det(I + 4tCΣ)^(−½) dν(t).
    """
    sigma = check_finite_array("sigma", sigma)
    covariance = check_finite_array("covariance", covariance)
    d = max(len(np.atleast_1d(sigma)), len(np.atleast_1d(covariance)))
    law = NormalMixture(np.zeros((1, d)), np.array([covariance]))
    return law.pair_means(gaussian_sum(kernel), factor_metric(sigma, d)).item()


def density_bound(
    population: Population,
    sigma: ArrayLike,
    directions: ArrayLike | None = None,
    clusters: tuple[int, int] | None = None,
    squared: bool = False,
) -> Bound:
    """Evaluate Lemma 6.4, E 𝒦 ≤ p₀ det(Σ_{V/W})^(−½) ∫𝒦, with both sides in closed form.

    Σ_{V/W} is the Schur complement of Σ on a subspace W′, and the integral is over W′. p₀ bounds
    the marginal density of X on W′, and is the sum of the components' maxima.

    Args:
        population: The population.
        sigma: The metric Σ.
        directions: A basis of W′, as column indices or as the rows of a matrix. The default is
            the whole space V.
        clusters: The indices (i, j) of two components. They select Lemma 6.9, which bounds
            E[χᵢχ′ⱼ𝒦] by the density of component i.
        squared: Whether to use 𝒦² in place of 𝒦.

    Returns:
        The upper bound on the mean kernel.

    Raises:
        HypothesisError: If X has no bounded density on W′, the kernel is not integrable over W′,
            or Σ_{V/W} is singular.
    """
    name = "Lemma 6.4" if clusters is None else "Lemma 6.9"
    if not isinstance(population, Population):
        raise HypothesisError(
            f"{name} needs X to have a bounded density, and a sample has none: it is made of "
            "atoms. Use a Population."
        )
    law = population.law
    d = population.d
    U = factor_metric(sigma, d)
    directions = np.eye(d) if directions is None else check_subspace(directions, d, "directions")
    dimension = len(directions)
    if dimension == 0:
        raise HypothesisError(f"{name} needs W to be a proper subspace, and directions is empty.")
    component_count = len(law.weights)
    if clusters and not (len(clusters) == 2 and set(clusters) <= set(range(component_count))):
        raise ValueError(f"clusters must be two indices below {component_count}, not {clusters}.")
    row_index, column_index = clusters or (slice(None), slice(None))

    _, _, orthonormal_basis = np.linalg.svd(directions)
    subspace_basis = orthonormal_basis[:dimension]
    max_density = law.peak_densities(subspace_basis)[row_index].sum()
    if not np.isfinite(max_density):
        raise HypothesisError(
            f"{name} needs X to have a bounded density along these directions, and a component's "
            "covariance is singular there."
        )
    integral = kernel_integral(population.kernel, dimension, squared)
    if not np.isfinite(integral):
        raise HypothesisError(
            f"{name} needs the kernel to be integrable over W′, and {population.kernel} is not in "
            f"{dimension} dimensions. Take fewer directions."
        )

    # Σ_{V/W} is the Gram matrix of U on W′, after projecting out the image of W.
    subspace_image = U @ subspace_basis.T
    complement_image = U @ orthonormal_basis[dimension:].T
    projection = complement_image @ np.linalg.lstsq(complement_image, subspace_image)[0]
    singular_values = np.linalg.svd(subspace_image - projection, compute_uv=False)
    if len(singular_values) < dimension or singular_values[-1] <= 1e-14 * np.abs(U).max():
        raise HypothesisError(f"{name} needs Σ_(V/W) to be positive definite, and it is singular.")

    terms = gaussian_sum(population.kernel)
    if squared:
        terms = terms.compute_square()
    kernel_mean = law.pair_means(terms, U)[row_index, column_index].sum()
    return Bound(name, kernel_mean, max_density * integral / singular_values.prod())


def dispersion_bounds(problem: Problem, sigma: ArrayLike) -> list[Bound]:
    """Evaluate Example 6.6, for atoms with probabilities pᵢ and minimum distance a.

    1. E 𝒦 ≥ Σpᵢ².
    2. E 𝒦 ≤ Σpᵢ² + (1 − Σpᵢ²) 𝒦(a²).

    Args:
        problem: A sample, with a completely monotone kernel.
        sigma: The metric Σ, in which a is measured.

    Returns:
        The two bounds, in that order.
    """
    _require_sample_and_monotone_kernel(problem, "Example 6.6")
    atoms = problem.atoms
    collision_probability = float(np.sum(np.bincount(atoms, problem.weights) ** 2))
    kernel_mean = Operator(problem, sigma).mean_kernel()
    features = compute_features(problem, sigma)

    def find_min_squared_distances(rows: slice) -> np.ndarray:
        squared_distances = cdist(features[rows], features, "sqeuclidean")
        return squared_distances.min(axis=1, initial=1e300, where=atoms[rows, None] != atoms)

    min_squared_distance = map_row_blocks(find_min_squared_distances, problem.n, problem.n).min()
    max_kernel = float(problem.kernel(min_squared_distance))
    max_kernel_mean = collision_probability + (1 - collision_probability) * max_kernel
    return [
        Bound("Example 6.6", kernel_mean, collision_probability, "≥"),
        Bound("Example 6.6", kernel_mean, max_kernel_mean),
    ]


def separation_bound(Ti: Operator, Tj: Operator) -> Bound:
    """Evaluate Lemma 6.8: E[χᵢχ′ⱼ𝒦] ≤ 𝒦(a²) E[χᵢ] E[χⱼ].

    Here a is the minimum distance, in Σ, between a row of cluster i and a row of cluster j.

    Args:
        Ti: The operator of cluster i, with a completely monotone kernel.
        Tj: The operator of cluster j, for the same problem and Σ.

    Returns:
        The upper bound on the mean kernel between the clusters.
    """
    _require_sample_and_monotone_kernel(Ti.problem, "Lemma 6.8")
    kernel_mean = Ti.mean_kernel(Tj)

    def find_min_squared_distances(rows: slice) -> np.ndarray:
        return cdist(Ti.points.rows[rows], Tj.points.rows, "sqeuclidean").min(axis=1)

    min_squared_distance = map_row_blocks(find_min_squared_distances, len(Ti.X), len(Tj.X)).min()
    max_kernel = float(Ti.problem.kernel(min_squared_distance))
    bound = max_kernel * Ti.weights.sum() * Tj.weights.sum()
    return Bound("Lemma 6.8", kernel_mean, bound, scale=1e-100)


def _require_sample_and_monotone_kernel(problem: Problem, name: str) -> None:
    """Raise unless X is discrete and 𝒦 is positive and decreasing, as the result `name` needs."""
    if isinstance(problem, Population):
        raise HypothesisError(f"{name} needs a discrete X: use a sample, not a Population.")
    r = np.geomspace(1e-8, 1e8, 1601)
    if (problem.kernel(r) < 0).any() or (problem.kernel(r, order=1) > 0).any():
        raise HypothesisError(
            f"{name} needs a completely monotone kernel, and {problem.kernel} is not positive and "
            "decreasing."
        )

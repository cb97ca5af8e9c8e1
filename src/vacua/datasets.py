"""Random samples from the paper's examples.

Each generator returns X, of shape (n, d), and y, of shape (n,). Clusters are equally likely by
default. A row's cluster is not returned: the paper's X₀ is latent.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from vacua.problem.validation import check_finite_array, check_weights, resolve_seed

type Sample = tuple[np.ndarray, np.ndarray]
type TargetFunction = Callable[[np.ndarray], np.ndarray]
type Sampler = Callable[[np.random.Generator, int], np.ndarray]
type Seed = int | np.random.Generator | None


def ripple(z: np.ndarray) -> np.ndarray:
    """Return sin(z) exp(−z²) for each element of `z`: the target within a cluster."""
    return np.sin(z) * np.exp(-(z**2))


def cluster_family(
    n: int,
    scales: ArrayLike,
    centres: ArrayLike,
    functions: TargetFunction | Sequence[TargetFunction] = ripple,
    shapes: Sampler | Sequence[Sampler] = np.random.Generator.standard_normal,
    *,
    probabilities: ArrayLike | None = None,
    noise: float = 0.0,
    noise_columns: int = 0,
    random_state: Seed = 0,
) -> Sample:
    """Sample Section 7.3.1: X = aᵢ + σᵢZᵢ in cluster i, and Y = Σᵢ gᵢ((X − aᵢ)/σᵢ).

    Args:
        n: The number of rows.
        scales: The σᵢ, (clusters,).
        centres: The aᵢ, (clusters,).
        functions: The gᵢ, or one function for all clusters.
        shapes: The samplers of the Zᵢ, each called as `shape(rng, count)`, or one for all clusters.
        probabilities: The relative probability of each cluster, (clusters,).
        noise: The standard deviation of Gaussian noise on y.
        noise_columns: The number of standard normal columns to append.
        random_state: A seed or a generator.

    Returns:
        X, (n, 1 + `noise_columns`), and y, (n,).
    """
    rng = np.random.default_rng(resolve_seed(random_state))
    sigma = _check_scales(scales)
    centers = np.atleast_1d(check_finite_array("centres", centres))
    cluster_count = len(sigma)
    target_functions = _repeat_if_callable(functions, cluster_count)
    samplers = _repeat_if_callable(shapes, cluster_count)
    if (
        centers.shape != (cluster_count,)
        or len(target_functions) != cluster_count
        or len(samplers) != cluster_count
    ):
        raise ValueError(
            f"There are {cluster_count} scales, so centres, functions and shapes need "
            f"{cluster_count} entries each."
        )
    clusters = _sample_clusters(rng, n, cluster_count, probabilities)
    x = np.empty(n)
    for i, sampler in enumerate(samplers):
        is_member = clusters == i
        x[is_member] = centers[i] + sigma[i] * sampler(rng, int(is_member.sum()))
    terms = [function((x - centers[i]) / sigma[i]) for i, function in enumerate(target_functions)]
    return _add_noise(rng, x, np.sum(terms, axis=0), noise, noise_columns)


def single_scale(
    n: int = 600,
    scale: float = 1.0,
    *,
    noise: float = 0.0,
    noise_columns: int = 0,
    random_state: Seed = 0,
) -> Sample:
    """Sample Example 1.1: X ~ N(0, σ²) and Y = sin(X/σ).

    Args:
        n: The number of rows.
        scale: σ.
        noise: The standard deviation of Gaussian noise on y.
        noise_columns: The number of standard normal columns to append.
        random_state: A seed or a generator.

    Returns:
        X, (n, 1 + `noise_columns`), and y, (n,).
    """
    return cluster_family(
        n, scale, 0, np.sin, noise=noise, noise_columns=noise_columns, random_state=random_state
    )


def two_scale(
    n: int = 600,
    scale: float = 0.01,
    centres: ArrayLike = (1.0, -1.0),
    *,
    probabilities: ArrayLike | None = None,
    noise: float = 0.0,
    noise_columns: int = 0,
    random_state: Seed = 0,
) -> Sample:
    """Sample Example 1.2: sin(X) on a standard normal cluster, plus a ripple on each narrow one.

    Args:
        n: The number of rows.
        scale: The standard deviation of the narrow clusters.
        centres: The means of the narrow clusters.
        probabilities: The relative probability of each cluster, the wide one first.
        noise: The standard deviation of Gaussian noise on y.
        noise_columns: The number of standard normal columns to append.
        random_state: A seed or a generator.

    Returns:
        X, (n, 1 + `noise_columns`), and y, (n,).
    """
    narrow_count = np.size(centres)
    return cluster_family(
        n,
        scales=[1.0] + [scale] * narrow_count,
        centres=np.append(0.0, centres),
        functions=[np.sin] + [ripple] * narrow_count,
        probabilities=probabilities,
        noise=noise,
        noise_columns=noise_columns,
        random_state=random_state,
    )


def multi_scale(
    n: int = 600,
    scales: ArrayLike = (1.0, 0.03, 0.001),
    centres: ArrayLike = (0.0, 5.0, -5.0),
    *,
    probabilities: ArrayLike | None = None,
    noise: float = 0.0,
    noise_columns: int = 0,
    random_state: Seed = 0,
) -> Sample:
    """Sample Example 1.3: normal clusters, each with a ripple at the cluster's scale.

    Args:
        n: The number of rows.
        scales: The standard deviation of each cluster, (clusters,).
        centres: The mean of each cluster, (clusters,).
        probabilities: The relative probability of each cluster, (clusters,).
        noise: The standard deviation of Gaussian noise on y.
        noise_columns: The number of standard normal columns to append.
        random_state: A seed or a generator.

    Returns:
        X, (n, 1 + `noise_columns`), and y, (n,).
    """
    return cluster_family(
        n,
        scales,
        centres,
        probabilities=probabilities,
        noise=noise,
        noise_columns=noise_columns,
        random_state=random_state,
    )


def nested_scale(
    n: int = 600,
    scale: float = 0.01,
    *,
    noise: float = 0.0,
    noise_columns: int = 0,
    random_state: Seed = 0,
) -> Sample:
    """Sample Example 3.16: Example 1.2 with one narrow cluster, at the center of the wide one.

    Args:
        n: The number of rows.
        scale: The standard deviation of the narrow cluster.
        noise: The standard deviation of Gaussian noise on y.
        noise_columns: The number of standard normal columns to append.
        random_state: A seed or a generator.

    Returns:
        X, (n, 1 + `noise_columns`), and y, (n,).
    """
    return two_scale(
        n, scale, [0.0], noise=noise, noise_columns=noise_columns, random_state=random_state
    )


def oriented_clusters(
    n: int = 600,
    scales: ArrayLike = (1.0, 0.03, 0.001),
    centres: ArrayLike = ((0.0, 0.0), (6.0, 4.0), (-5.0, 6.0)),
    directions: ArrayLike = ((1.0, 0.0), (1.0, 2.0), (-1.0, 1.0)),
    *,
    probabilities: ArrayLike | None = None,
    noise: float = 0.0,
    noise_columns: int = 0,
    random_state: Seed = 0,
) -> Sample:
    """Sample Example 1.3 in d dimensions, with a direction for each cluster.

    In cluster i, X = aᵢ + σᵢZ with Z standard normal, and Y = ripple(uᵢ·Z) with |uᵢ| = 1.

    Args:
        n: The number of rows.
        scales: The σᵢ, (clusters,).
        centres: The aᵢ, (clusters, d).
        directions: The uᵢ, (clusters, d), of any nonzero length.
        probabilities: The relative probability of each cluster, (clusters,).
        noise: The standard deviation of Gaussian noise on y.
        noise_columns: The number of standard normal columns to append.
        random_state: A seed or a generator.

    Returns:
        X, (n, d + `noise_columns`), and y, (n,).
    """
    rng = np.random.default_rng(resolve_seed(random_state))
    sigma = _check_scales(scales)
    centers = check_finite_array("centres", centres)
    u = check_finite_array("directions", directions)
    if (
        centers.ndim != 2
        or len(centers) != len(sigma)
        or u.shape != centers.shape
        or not u.any(axis=1).all()
    ):
        raise ValueError(
            "centres and directions need one row for each scale, and no direction may be zero."
        )
    clusters = _sample_clusters(rng, n, len(sigma), probabilities)
    Z = rng.standard_normal((n, centers.shape[1]))
    X = centers[clusters] + sigma[clusters, None] * Z
    y = ripple((Z * u[clusters]).sum(axis=1) / np.linalg.norm(u, axis=1)[clusters])
    return _add_noise(rng, X, y, noise, noise_columns)


def variable_selection(
    n: int = 600,
    d: int = 10,
    active: int = 2,
    function: TargetFunction | None = None,
    *,
    noise: float = 0.0,
    random_state: Seed = 0,
) -> Sample:
    """Sample Example 1.4: X is standard normal, and Y is a function of its first columns.

    Args:
        n: The number of rows.
        d: The number of columns.
        active: The number of columns that y depends on.
        function: Maps those columns, (n, active), to y. The default is sin x₁ + cos x₂ + sin x₃ + …
        noise: The standard deviation of Gaussian noise on y.
        random_state: A seed or a generator.

    Returns:
        X, (n, d), and y, (n,).
    """
    _check_count("n", n, minimum=1)
    _check_count("active", active, minimum=1)
    _check_count("d", d, minimum=active)
    rng = np.random.default_rng(resolve_seed(random_state))
    X = rng.standard_normal((n, active))
    if function is None:
        phases = np.arange(active) % 2 * np.pi / 2
        y = np.sin(X + phases).sum(axis=1)
    else:
        y = np.asarray(function(X))
    return _add_noise(rng, X, y, noise, d - active)


def _repeat_if_callable(functions: Callable | Sequence[Callable], count: int) -> list[Callable]:
    """Return `count` references to a single function, or a sequence of functions as a list."""
    return [functions] * count if callable(functions) else list(functions)


def _check_count(name: str, value: int, minimum: int) -> None:
    if not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} must be an integer, at least {minimum}, not {value!r}.")


def _check_scales(scales: ArrayLike) -> np.ndarray:
    sigma = np.atleast_1d(check_finite_array("scales", scales))
    if sigma.ndim != 1 or not sigma.size or (sigma <= 0).any():
        raise ValueError(f"scales must be positive numbers, not {scales!r}.")
    return sigma


def _sample_clusters(
    rng: np.random.Generator, n: int, cluster_count: int, probabilities: ArrayLike | None
) -> np.ndarray:
    """Return a random cluster index for each of n rows."""
    _check_count("n", n, minimum=1)
    if probabilities is not None and np.shape(probabilities) != (cluster_count,):
        raise ValueError(
            f"There are {cluster_count} clusters, so probabilities needs {cluster_count} entries."
        )
    weights = check_weights(probabilities, cluster_count, "probabilities")
    return rng.choice(cluster_count, n, p=weights / weights.sum())


def _add_noise(
    rng: np.random.Generator, X: np.ndarray, y: np.ndarray, noise: float, noise_columns: int
) -> Sample:
    """Return X with `noise_columns` standard normal columns appended, and y with Gaussian noise."""
    _check_count("noise_columns", noise_columns, minimum=0)
    if not 0 <= noise < np.inf:
        raise ValueError(f"noise must be a finite number, at least 0, not {noise!r}.")
    if y.shape[:1] != (len(X),):
        raise ValueError(f"The target function returned shape {y.shape} for {len(X)} rows.")
    noisy_y = y + noise * rng.standard_normal(y.shape)
    return np.column_stack([X, rng.standard_normal((len(X), noise_columns))]), noisy_y

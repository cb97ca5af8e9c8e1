"""Quadrature for an arbitrary spectral density k_V, adapted to its width and its tails."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from scipy.optimize import brentq

from vacua.kernels.spectral import HypothesisError
from vacua.problem.quadrature import QuadratureRule, build_normal_rule
from vacua.problem.validation import check_finite_array

type Density = Callable[[np.ndarray], ArrayLike]

_MEDIAN_Z_SCORE = 0.6745  # the median of |x| for a standard normal x


def build_spectral_rule(
    density: Density, d: int, node_count: int, rng: np.random.Generator
) -> QuadratureRule:
    """Build a quadrature rule for a spectral density, with nodes in pairs ±ω.

    The nodes of a rule for a standard normal x are mapped, axis by axis, through
    ω = width · sinh(tail_rate · x) / tail_rate.

    Args:
        density: Maps frequencies of shape (m, d) to m non-negative values.
        d: The number of coordinates.
        node_count: The approximate number of nodes.
        rng: The generator that randomizes the rule.

    Returns:
        Frequencies of shape (m, d), and weights of shape (m,) whose sum is within 0.1 of 1.

    Raises:
        HypothesisError: If `density` is negative or does not integrate to 1.
    """
    widths, tail_rates = _fit_sinh_map(density, d, rng)
    half_rule = build_normal_rule(d, node_count // 2, rng)
    x = np.vstack([half_rule.nodes, -half_rule.nodes])
    normal_weights = np.tile(half_rule.weights / 2, 2)

    frequencies = widths * np.sinh(tail_rates * x) / tail_rates
    # The derivative dω/dx, divided by the normal density that `normal_weights` contain.
    jacobians = np.sqrt(2 * np.pi) * widths * np.cosh(tail_rates * x) * np.exp(x**2 / 2)
    weights = normal_weights * _evaluate_density(density, frequencies) * jacobians.prod(axis=1)
    if abs(weights.sum() - 1) > 0.1:
        raise HypothesisError(
            f"The density k_V must integrate to 1, as in (2), and {node_count} nodes give "
            f"{weights.sum():.3g}. Normalize it or, if it has narrow peaks, raise `nodes`."
        )
    return QuadratureRule(frequencies, weights)


def _evaluate_density(density: Density, frequencies: np.ndarray) -> np.ndarray:
    """Return the validated values of `density` at the rows of `frequencies`."""
    with np.errstate(over="ignore"):
        values = check_finite_array("The density", density(frequencies)).ravel()
    if len(values) != len(frequencies) or values.min() < 0:
        raise HypothesisError("The density k_V must give one non-negative value per frequency.")
    return values


def _fit_sinh_map(
    density: Density, d: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return each axis's width and tail rate, matched to the median and a tail quantile of |ω|."""
    tail_z_score = 4.0 if d <= 3 else 2.5
    levels = 2 * special.ndtr(np.array([_MEDIAN_Z_SCORE, tail_z_score])) - 1
    medians, tail_quantiles = _estimate_quantiles(density, d, levels, rng)
    # No tail rate gives lighter tails than the normal distribution's.
    min_ratio = 1.001 * tail_z_score / _MEDIAN_Z_SCORE
    ratios = np.clip(tail_quantiles / medians, min_ratio, 1e12)

    def compute_log_mismatch(tail_rate: float, target_ratio: float) -> float:
        ratio = np.sinh(tail_rate * tail_z_score) / np.sinh(tail_rate * _MEDIAN_Z_SCORE)
        return float(np.log(ratio / target_ratio))

    tail_rates = np.array(
        [brentq(compute_log_mismatch, 1e-6, 30.0, args=(ratio,)) for ratio in ratios]
    )
    widths = medians * tail_rates / np.sinh(tail_rates * _MEDIAN_Z_SCORE)
    return widths, tail_rates


def _estimate_quantiles(
    density: Density, d: int, levels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the quantiles of |ω| at `levels` along each axis, with shape (levels, d).

    The density is integrated on a logarithmic grid along random rays. Each pass scales the axes by
    the previous pass's quantiles at `levels[0]`, and so converges on a narrow density.
    """
    ray_count = 1 if d == 1 else 64
    log_step = 0.01 if d == 1 else 0.2
    pass_count = 1 if d == 1 else 5
    quantiles = np.ones((len(levels), d))
    for _ in range(pass_count):
        rays = rng.normal(size=(ray_count, d))
        rays = rays / np.linalg.norm(rays, axis=1)[:, None]
        rays = np.vstack([rays, -rays])
        log_radii = np.arange(-25, 25, log_step) + log_step * rng.random((len(rays), 1))
        frequencies = (np.exp(log_radii)[..., None] * rays[:, None]).reshape(-1, d) * quantiles[0]
        with np.errstate(divide="ignore"):
            log_masses = np.log(_evaluate_density(density, frequencies)) + d * log_radii.ravel()
        if not np.isfinite(log_masses.max()):
            raise HypothesisError(
                "The density k_V must integrate to 1, as in (2), and is zero at every frequency "
                "sampled."
            )
        masses = np.exp(log_masses - log_masses.max())
        quantiles = np.quantile(
            np.abs(frequencies), levels, axis=0, method="inverted_cdf", weights=masses
        )
    return quantiles

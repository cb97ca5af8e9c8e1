"""Quadrature rules for normal distributions.

Every rule has a random shift, so independent replicates of it estimate its error.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.optimize import elementwise
from scipy.stats import qmc

_MAX_RADIUS = 7.0  # in standard deviations
# A lattice in d dimensions has the radius factor · node_count^(1/4d), so that a rule with fewer
# nodes shows the truncation error as well as the discretization error. Above three dimensions,
# quasi-Monte Carlo is more accurate.
_RADIUS_FACTORS = {1: 2.0, 2: 2.55, 3: 2.8}
# The factor by which the radial map enlarges the outer radius of the lattice.
_RADIAL_EXPANSION = 1.7
# Sobol points follow a normal proposal with standard deviation 1 + this / √d. Their importance
# weights then vanish in the tails, where an unbounded Y would otherwise dominate the error.
_PROPOSAL_INFLATION = 0.4


class QuadratureRule(NamedTuple):
    """Quadrature nodes and their probabilities.

    Attributes:
        nodes: Shape (m, d).
        weights: Shape (m,) for one distribution, or (m, k) for k distributions on shared nodes.
    """

    nodes: np.ndarray
    weights: np.ndarray


def build_normal_rule(d: int, node_count: int, rng: np.random.Generator) -> QuadratureRule:
    """Return a rule of about `node_count` nodes for the standard normal in `d` dimensions.

    `rng` randomizes the nodes. The weights have shape (m,) and sum to 1.
    """
    if d == 0:
        return QuadratureRule(np.zeros((1, 0)), np.ones(1))
    if d in _RADIUS_FACTORS:
        return _build_lattice_rule(d, node_count, rng)
    return _build_sobol_rule(d, node_count, rng)


def _build_sobol_rule(d: int, node_count: int, rng: np.random.Generator) -> QuadratureRule:
    """Return scrambled Sobol points from a wider normal proposal, with importance weights."""
    uniform_points = qmc.Sobol(d, rng=rng).random_base2(int(np.log2(node_count)))
    # The points lie on a grid of step 2⁻³⁰. Half a step keeps them off 0, where ndtri is −∞.
    normal_points = special.ndtri(uniform_points + 2.0**-31)
    proposal_std = 1 + _PROPOSAL_INFLATION / np.sqrt(d)
    log_weights = (1 - proposal_std**2) * (normal_points**2).sum(axis=1) / 2
    return QuadratureRule(proposal_std * normal_points, special.softmax(log_weights))


def _build_lattice_rule(d: int, node_count: int, rng: np.random.Generator) -> QuadratureRule:
    """Return the trapezoid rule on a shifted cubic lattice, restricted to a ball."""
    outer_radius = min(_RADIUS_FACTORS[d] * node_count ** (0.25 / d), _MAX_RADIUS)
    lattice_radius = outer_radius / _RADIAL_EXPANSION
    unit_ball_volume = np.pi ** (d / 2) / special.gamma(d / 2 + 1)
    spacing = lattice_radius * (unit_ball_volume / node_count) ** (1 / d)
    half_extent = int(lattice_radius / spacing) + 1
    integer_points = np.array(list(itertools.product(range(-half_extent, half_extent), repeat=d)))
    lattice = spacing * (integer_points + rng.random(d))
    lattice = lattice[np.linalg.norm(lattice, axis=1) <= lattice_radius]

    # The radial map v ↦ v (1 + a|v|²) makes the nodes densest near the mode.
    a = (_RADIAL_EXPANSION - 1) / lattice_radius**2
    expansion = a * (lattice**2).sum(axis=1)
    nodes = lattice * (1 + expansion[:, None])
    densities = np.exp(-(nodes**2).sum(axis=1) / 2)
    # The last two factors are the Jacobian determinant of the radial map.
    weights = densities * (1 + expansion) ** (d - 1) * (1 + 3 * expansion)

    # A random rotation removes ties in each coordinate, which would be mistaken for atoms.
    rotation = np.linalg.qr(rng.normal(size=(d, d))).Q
    return QuadratureRule(nodes @ rotation, weights / weights.sum())


def build_shared_line_rule(
    means: np.ndarray, stds: np.ndarray, node_count: int, rng: np.random.Generator
) -> QuadratureRule:
    """Build one grid for several normal distributions on a line.

    It is the trapezoid rule in u = Σ asinh((x − mean) / (2 std)). The grid is fine wherever any
    distribution is narrow, so a wide one also resolves the variation of Y there.

    Args:
        means: The means, of shape (k,).
        stds: The standard deviations, of shape (k,).
        node_count: The number of nodes.
        rng: The generator of the grid's random shift.

    Returns:
        Nodes of shape (node_count, 1), and weights of shape (node_count, k) whose columns each
            sum to 1.
    """
    radii = _MAX_RADIUS * stds
    widths = 2 * stds

    def map_to_u(x: np.ndarray) -> np.ndarray:
        return np.arcsinh((x[..., None] - means) / widths).sum(axis=-1)

    # Nodes cover only the union of the intervals mean ± radius, made disjoint here.
    order = np.argsort(means - radii)
    starts = map_to_u((means - radii)[order])
    stops = np.maximum.accumulate(map_to_u((means + radii)[order]))
    starts[1:] = np.maximum(starts[1:], stops[:-1])
    cumulative_lengths = np.cumsum(stops - starts)

    positions = (np.arange(node_count) + rng.random()) * cumulative_lengths[-1] / node_count
    interval_indices = np.searchsorted(cumulative_lengths, positions)
    u = stops[interval_indices] - (cumulative_lengths[interval_indices] - positions)
    bracket = (means - 2 * radii).min(), (means + 2 * radii).max()
    x = elementwise.find_root(lambda x, u: map_to_u(x) - u, bracket, args=(u,)).x

    offsets = x[:, None] - means
    du_dx = (1 / np.hypot(offsets, widths)).sum(axis=1, keepdims=True)
    weights = np.exp(-((offsets / stds) ** 2) / 2) * (1 / du_dx)
    return QuadratureRule(x[:, None], weights / weights.sum(axis=0))

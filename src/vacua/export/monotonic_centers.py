"""Kernel expansions that are monotonic in some inputs by construction.

The free components do not read a constrained input. Each other component is a Gaussian in the free
inputs and in w_j(x_j) for one constrained input j, or for a pair. The warp w_j is monotonic in
the required direction, and x_j is clipped to its limits. A center has each x_j at the limit where
w_j is largest and a positive coefficient, or at the other limit and a negative one, or so far
beyond both that the components of x_j vanish. So every term is monotonic, and so is their sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from vacua import backends
from vacua.export.centers import CenterFit, CenterProblem, build_normal_equations
from vacua.kernels import Component, Gaussian, Kernel, Term, Warp

_KNOT_COUNT = 24
_SINGLE_RANGE = 0.5  # of w
_PAIR_RANGE = 0.97  # of exp(−w²)
_PAIR_WEIGHT = 16.0  # since a pair's centers also add to its inputs' own components
_MAX_PAIRED_INPUTS = 3
_FAR_DISTANCE = 7.0  # exp(−7²) is far below rounding
_TYPICAL_DISTANCE = 1.0  # between two rows' free inputs
_MAX_ANCHOR_COUNT = 32
_ANCHOR_BUDGET = 128  # anchors × monotonic components
_SHAPE_RIDGE = 1e-3  # in rows


class MonotonicInput(NamedTuple):
    """A kernel input at the index `column`, with a `direction` of ±1, clipped to its `limits`."""

    column: int
    direction: int
    limits: tuple[float, float]

    @property
    def far_value(self) -> float:
        """The coordinate of a center that this input's components do not reach."""
        return self.limits[1] + 1

    def get_corner(self, sign: int) -> float:
        """Return the coordinate of a center whose coefficient has this `sign`."""
        return self.limits[int(sign == self.direction)]


def drop_inputs(kernel: Kernel, is_dropped: np.ndarray) -> Kernel:
    """Return `kernel` without its dependence on the inputs where `is_dropped`."""
    components = tuple(
        replace(component, scales=component.scales * ~is_dropped, U=component.U * ~is_dropped)
        for component in kernel.components
    )
    return replace(kernel, components=components)


@dataclass(frozen=True)
class MonotonicProblem:
    """The `free` problem of one target, with monotonic components added to its kernel.

    Attributes:
        free: The problem whose kernel reads no constrained input.
        X: The kernel inputs of its rows, within the limits.
        inputs: The constrained inputs.
        grids: For each of them, the values at which its warp may have knots.
    """

    free: CenterProblem
    X: np.ndarray
    inputs: Sequence[MonotonicInput]
    grids: Sequence[np.ndarray]

    def fit_centers(
        self, previous: CenterFit | None, center_count: int, rng: np.random.Generator
    ) -> CenterFit:
        """Return the best expansion on `center_count` free centers, and a few monotonic ones."""
        if previous:
            is_free = (previous.centers[:, self._columns] == self._far_values).all(axis=1)
            previous = previous._replace(centers=previous.centers[is_free])
        centers = self.free.add_centers(previous, center_count, rng)
        additive_part = np.hstack(self._ramps) @ np.concatenate(self._fit_increments(centers))
        remainder = replace(self.free, y=self.free.y - additive_part[:, None])
        centers = remainder.optimize_centers(centers, rng)
        increments = self._fit_increments(centers)
        # The constrained inputs of each monotonic component: each alone, and the main pairs.
        ranking = np.argsort([-steps.sum() for steps in increments]).tolist()
        subsets = [*combinations(ranking, 1), *combinations(ranking[:_MAX_PAIRED_INPUTS], 2)]
        kernel = self._build_kernel(increments, subsets)

        centers[:, self._columns] = self._far_values
        anchor_count = min(_MAX_ANCHOR_COUNT, max(_ANCHOR_BUDGET // len(subsets), 2))
        blocks, signs = [centers], []
        for subset in subsets:
            for sign in (1, -1):
                block = centers[:anchor_count].copy()
                for item in (self.inputs[k] for k in subset):
                    block[:, item.column] = item.get_corner(sign)
                blocks.append(block)
                signs += [sign] * len(block)
        centers = np.vstack(blocks)
        points = kernel.transform_inputs(centers)
        design = backends.compute_gram(kernel.transform_inputs(self.X), points)
        penalty = self.free.ridge * backends.compute_gram(points)
        alpha = self._solve_with_signs(design, penalty, np.array(signs))
        is_used = (alpha != 0) | (np.arange(len(alpha)) < center_count)
        residuals = self.free.y - (design @ alpha)[:, None]
        return CenterFit(kernel, centers[is_used], alpha[is_used, None], residuals)

    @property
    def _columns(self) -> list[int]:
        return [item.column for item in self.inputs]

    @property
    def _far_values(self) -> list[float]:
        return [item.far_value for item in self.inputs]

    @cached_property
    def _knots(self) -> list[np.ndarray]:
        """Each constrained input's limits, with quantiles of its rows and of its grid between."""
        knots = []
        probabilities = np.linspace(0, 1, _KNOT_COUNT // 2 + 1)
        for (column, _, (low, high)), grid in zip(self.inputs, self.grids, strict=True):
            ranks = grid.searchsorted(self.X[:, column]).clip(max=len(grid) - 1)
            quantiles = [
                np.quantile(values, probabilities, method="nearest")
                for values in (grid, grid[ranks])
            ]
            knots.append(np.union1d(np.clip(quantiles, low, high), [low, high]))
        return knots

    @cached_property
    def _ramps(self) -> list[np.ndarray]:
        """For each constrained input, a centered ramp over each piece, as (rows, pieces)."""
        blocks = []
        for item, knots in zip(self.inputs, self._knots, strict=True):
            ramps = ((self.X[:, [item.column]] - knots[:-1]) / np.diff(knots)).clip(0, 1)
            blocks.append(item.direction * (ramps - ramps.mean(axis=0)))
        return blocks

    def _fit_increments(self, centers: np.ndarray) -> list[np.ndarray]:
        """Return each input's nonnegative steps between knots, in a model that is additive."""
        points = self.free.kernel.transform_inputs(centers)
        design = np.hstack([backends.compute_gram(self.free.points, points), *self._ramps])
        ramp_count = design.shape[1] - len(centers)
        penalty = linalg.block_diag(
            self.free.ridge * backends.compute_gram(points), _SHAPE_RIDGE * np.eye(ramp_count)
        )
        coefficients = self._solve_with_signs(design, penalty, np.ones(ramp_count))
        stops = np.cumsum([ramps.shape[1] for ramps in self._ramps])
        return np.split(coefficients[len(centers) :], stops[:-1])

    def _solve_with_signs(
        self, design: np.ndarray, penalty: np.ndarray, signs: np.ndarray
    ) -> np.ndarray:
        """Return the least-squares coefficients, of which the last have these `signs` or are 0."""
        matrix, right_side = build_normal_equations(design, self.free.y, self.free.weights, penalty)
        factor = linalg.cholesky(matrix)
        targets = linalg.solve_triangular(factor, right_side[:, 0], trans="T")
        free, signed = slice(-len(signs)), slice(-len(signs), None)
        sizes, _ = optimize.nnls(
            factor[signed, signed] * signs, targets[signed], maxiter=100 * len(signs)
        )
        remainder = targets[free] - factor[free, signed] @ (signs * sizes)
        return np.append(linalg.solve_triangular(factor[free, free], remainder), signs * sizes)

    def _build_kernel(
        self, increments: Sequence[np.ndarray], subsets: Sequence[tuple[int, ...]]
    ) -> Kernel:
        """Return the free kernel plus the monotonic components, whose warps have these steps."""
        kernel = self.free.kernel
        base = max(kernel.components, key=lambda item: (item.term.power, item.term.weight))
        base = replace(base, term=Term(Gaussian()))
        points = Kernel((base,)).transform_inputs(self.free.candidates[:100])
        typical_distance = np.sqrt(backends.compute_distances(points, points)).mean()
        factor = _TYPICAL_DISTANCE / typical_distance if typical_distance > 0 else 1.0

        components = list(kernel.components)
        for subset in subsets:
            scales = factor * base.scales
            pieces = _list_pieces(base.warp)
            for k in subset:
                item = self.inputs[k]
                heights = np.append(0, increments[k].cumsum())
                fractions = heights / (heights[-1] or 1)
                values = _compute_warp_values(fractions, item.direction, len(subset) > 1)
                knots = np.append(self._knots[k], item.far_value)
                pieces[item.column] = knots, np.append(values, _FAR_DISTANCE)
                scales[item.column] = 1
            term = Term(Gaussian(), kernel.variance * (_PAIR_WEIGHT if len(subset) > 1 else 1))
            warp = _join_pieces(pieces)
            components.append(Component(term, scales, factor * base.U, warp, coded=base.coded))
        return replace(kernel, components=tuple(components))


def _compute_warp_values(fractions: np.ndarray, direction: int, is_paired: bool) -> np.ndarray:
    """Return w, at most 0, where an input's effect has made these `fractions` of its change.

    Alone, the difference of two opposite centers is nearly linear in the effect. In a pair, the
    factor exp(−w²) is linear in it, and falls nearly to 0, so that products are represented.
    """
    shortfalls = 1 - fractions if direction > 0 else fractions
    if is_paired:
        return -np.sqrt(-np.log1p(-_PAIR_RANGE * shortfalls))
    return -_SINGLE_RANGE * shortfalls


def _list_pieces(warp: Warp | None) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Return the knots and the values of each column of `warp`."""
    if warp is None:
        return {}
    rows = zip(warp.columns.tolist(), warp.knots, warp.values, warp.piece_counts + 1, strict=True)
    return {column: (knots[:count], values[:count]) for column, knots, values, count in rows}


def _join_pieces(pieces: dict[int, tuple[np.ndarray, np.ndarray]]) -> Warp:
    shape = len(pieces), max(len(knots) for knots, _ in pieces.values())
    all_knots, all_values = np.full(shape, np.inf), np.zeros(shape)
    for k, (knots, values) in enumerate(pieces.values()):
        all_knots[k, : len(knots)] = knots
        all_values[k, : len(values)] = values
    return Warp(np.array(list(pieces)), all_knots, all_values)

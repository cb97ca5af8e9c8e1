"""Trainable monotone warps of the numeric columns.

The warp's increment over piece k is (Δx_k)^(1−a) (Δq_k)^a exp(b_k), where q is the column's
quantile rank. The rank exponent a = 0 gives the identity, and a = 1 the rank transform. The log
slope correction b is a sum of smooth basis functions and one offset per piece. Each warped column
is standardized to mean 0 and variance 1.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from vacua.backends.points import locate_on_knots
from vacua.backends.training_steps import WarpArrays, WarpBuffers, WarpParameterArrays, update_warp
from vacua.kernels import Warp
from vacua.learning import config
from vacua.learning.parameters import Parameter

_MAX_GRID_ROWS = 20_000  # The knots and their statistics come from this many leading rows.


def _select_knots(column: np.ndarray, max_knot_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return knots among the distinct values of `column`, and their mid-ranks in (0, 1)."""
    values, counts = np.unique(column.round(13), return_counts=True)
    ranks = (np.cumsum(counts) - counts / 2) / len(column)
    if len(values) <= max_knot_count:
        return values, ranks
    # Spacing half by rows and half by distinct values keeps a frequent value from using up knots.
    positions = ranks + np.arange(len(values)) / len(values)
    even_positions = np.linspace(positions[0], positions[-1], max_knot_count)
    selected = np.unique(positions.searchsorted(even_positions))
    return values[selected], ranks[selected]


class KnotGrid:
    """The knots of the m columns that have more than two distinct values.

    Args:
        X: The sample's rows, (n, d).
        max_knot_count: The limit on the number of knots per column.

    Attributes:
        columns: Indices of those columns, (m,).
        identity: The identity warp on these knots.
        piece_mask: True for a column's pieces and False for padding, (m, pieces).
        log_widths: log Δx, (m, pieces).
        log_rank_slopes: log(Δq / Δx), (m, pieces).
        positions: The fractional knot index of every entry of `X[:, columns]`, (n, m).
        knot_weights: Each knot's mean interpolation weight over the rows, (m, knots).
        kurtosis: Each column's kurtosis, (m,).
    """

    def __init__(self, X: np.ndarray, max_knot_count: int) -> None:
        sorted_columns = np.sort(X[:_MAX_GRID_ROWS], axis=0).T
        row_count = sorted_columns.shape[1]
        distinct_counts = (np.diff(sorted_columns) > 1e-12).sum(axis=1) + 1
        self.columns = np.flatnonzero(distinct_counts > 2)
        sorted_columns = sorted_columns[self.columns]

        knot_count = min(max_knot_count, max(row_count, 2))
        knots = np.full((len(self.columns), knot_count), np.inf)
        ranks = np.ones((len(self.columns), knot_count))
        for k, column in enumerate(sorted_columns):
            column_knots, column_ranks = _select_knots(column, knot_count)
            knots[k, : len(column_knots)] = column_knots
            ranks[k, : len(column_ranks)] = column_ranks

        self.piece_mask = np.isfinite(knots[:, 1:])
        self.identity = Warp(self.columns, knots, np.where(np.isfinite(knots), knots, 0))
        self.log_widths = np.log(np.where(self.piece_mask, np.diff(self.identity.values), 1))
        log_rank_increments = np.log(np.where(self.piece_mask, np.diff(ranks), 1))
        self.log_rank_slopes = log_rank_increments - self.log_widths
        self.positions = locate_on_knots(self.identity, X)
        self.knot_weights = self._compute_knot_weights(self.positions[:row_count])

        squared_deviations = (sorted_columns - sorted_columns.mean(axis=1, keepdims=True)) ** 2
        self.kurtosis = (squared_deviations**2).mean(axis=1) / squared_deviations.mean(axis=1) ** 2

    def _compute_knot_weights(self, positions: np.ndarray) -> np.ndarray:
        """Average the weights with which the rows at `positions` interpolate their two knots."""
        knots = self.identity.knots
        column_count, knot_count = knots.shape
        pieces = self.identity.piece_of(positions)
        left_knots = (pieces + knot_count * np.arange(column_count)).ravel()
        right_weights = (positions - pieces).ravel()
        left_totals = np.bincount(left_knots, 1 - right_weights, knots.size)
        right_totals = np.bincount(left_knots + 1, right_weights, knots.size)
        return (left_totals + right_totals).reshape(knots.shape) / len(positions)

    @cached_property
    def cosine_basis(self) -> np.ndarray:
        """Cosines over each column's pieces, divided by their order: (m, orders, pieces)."""
        piece_counts = self.identity.piece_counts[:, None, None]
        midpoints = (np.arange(self.piece_mask.shape[1]) + 0.5) / piece_counts
        orders = np.arange(1, config.WARP_BASIS_SIZE + 1)[:, None]
        return np.cos(np.pi * midpoints * orders) / orders


class TrainableWarp:
    """The parameters of a warp on a grid of knots.

    Args:
        grid: The knots.
        rough: If True, the warp starts near the rank transform and can learn a step at any knot. If
            False, it starts by compressing heavy tails only, and a tight prior keeps it smooth.

    Attributes:
        parameters: The trainable parameters.
        shared_warp: The `Warp` whose values `update_warp` overwrites.
        buffers: The arrays that the compiled forward and backward passes take.
    """

    def __init__(self, grid: KnotGrid, rough: bool) -> None:
        column_count, piece_count = grid.piece_mask.shape
        self.grid = grid
        self.shared_warp = replace(grid.identity, values=np.zeros(grid.knot_weights.shape))
        self.buffers = WarpBuffers(
            piece_counts=self.shared_warp.piece_counts,
            log_widths=grid.log_widths,
            log_rank_slopes=grid.log_rank_slopes,
            basis=grid.cosine_basis,
            knot_weights=grid.knot_weights,
            increments=np.zeros((column_count, piece_count)),
            knot_values=self.shared_warp.values,
        )

        if rough:
            rank_exponents = np.full(column_count, 0.8)
            offset_prior = config.ROUGH_WARP_OFFSET_PRIOR
        else:
            rank_exponents = np.clip(np.log(grid.kurtosis / 3) / 4, 0, 0.7)
            offset_prior = config.SMOOTH_WARP_OFFSET_PRIOR
        self.rank_exponents = Parameter(rank_exponents, config.WARP_RANK_EXPONENT_PRIOR)
        self.basis_coefficients = Parameter(
            np.zeros((column_count, config.WARP_BASIS_SIZE)), config.WARP_BASIS_PRIOR
        )
        self.piece_offsets = Parameter(np.zeros((column_count, piece_count)), offset_prior)
        self.parameters = [self.rank_exponents, self.basis_coefficients, self.piece_offsets]

    def get_arrays(self) -> WarpArrays:
        """Return the buffers, with views of the parameters' values and gradients."""
        return WarpArrays(
            values=WarpParameterArrays(
                rank_exponents=self.rank_exponents.value,
                basis_coefficients=self.basis_coefficients.value,
                piece_offsets=self.piece_offsets.value,
            ),
            gradients=WarpParameterArrays(
                rank_exponents=self.rank_exponents.gradient,
                basis_coefficients=self.basis_coefficients.gradient,
                piece_offsets=self.piece_offsets.gradient,
            ),
            buffers=self.buffers,
        )

    def build_warp(self) -> Warp:
        """Return the `Warp` at the current parameter values, with an array of its own."""
        update_warp(self.get_arrays().values, self.buffers)
        return replace(self.shared_warp, values=self.shared_warp.values.copy())

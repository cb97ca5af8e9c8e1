"""Fitting the continuation of one boundary to the training rows.

Every row is predicted with the column held at the boundary's limit. What those predictions miss is
a series along the column: its own effect, with the other columns' effects removed. The forecast of
that series is the continuation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy  # loads each submodule on first use

from vacua.extrapolation.continuation import (
    HORIZONS,
    PHASES,
    Boundary,
    Continuation,
    evaluate_cycles,
)
from vacua.extrapolation.series import Series, SeriesModel
from vacua.extrapolation.validation import MAX_TREND_HORIZON, predict_validated

_BIN_EXPONENT = 0.6  # by which the bins are narrower toward the edge
_MAX_HARMONIC_COUNT = 12
_MIN_CYCLE_COUNT = 1.5  # in the range, below which a cycle cannot be told from a trend
_BACKGROUND_ROW_COUNT = 4
_MIN_PROBE_COUNT = 48
_PROBE_FRACTION = 0.05  # of the rows
_POSITION_DECIMALS = 9


class Resolution(NamedTuple):
    """The largest numbers of rows and of bins in a series."""

    row_count: int
    bin_count: int


CALENDAR_RESOLUTION = Resolution(row_count=3000, bin_count=128)
DEFAULT_RESOLUTION = Resolution(row_count=300, bin_count=40)


class Cycle(NamedTuple):
    """A period of a column, as a fraction of its range, and the kernel inputs that follow it.

    `values` has those inputs at each of `PHASES` beyond the edge, as (phases, `columns`).
    """

    period: float
    columns: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class BoundaryProblem:
    """The data from which the continuation of a `boundary` is fitted.

    Attributes:
        boundary: The end of the range.
        X: The kernel inputs of the training rows that `select_rows` chose.
        y: Their targets in their own units, of shape (rows, targets).
        weights: Their weights.
        predict: Maps kernel inputs to these targets' means, without any extrapolation.
        is_derived: A mask of the kernel inputs that come from the boundary's input column.
        cycles: That column's cycles.
        bin_count: The largest number of bins.
    """

    boundary: Boundary
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    predict: Callable[[np.ndarray], np.ndarray]
    is_derived: np.ndarray
    cycles: list[Cycle]
    bin_count: int

    @cached_property
    def positions(self) -> np.ndarray:
        """Each row's position, from −1 at the far end of the range to 0 at the edge."""
        return self.boundary.compute_horizons(self.X).round(_POSITION_DECIMALS)

    @cached_property
    def limit_means(self) -> np.ndarray:
        """The rows' predictions with the column at the boundary's limit."""
        return self.predict(self.move_to_limit(self.X))

    def move_to_limit(self, X: np.ndarray) -> np.ndarray:
        """Return a copy of `X` with the column at the boundary's limit."""
        moved = X.copy()
        moved[:, self.boundary.column] = self.boundary.limit
        return moved


def select_rows(horizons: np.ndarray, max_count: int) -> np.ndarray:
    """Return the rows within the range: the outermost ones, and a sample of the others."""
    positions = horizons.round(_POSITION_DECIMALS)
    rows = np.flatnonzero((positions >= -1) & (positions <= 0))
    if len(rows) <= max_count:
        return rows
    outer_count = max_count // 4
    outer_rows = rows[np.argsort(-positions[rows], kind="stable")[:outer_count]]
    return np.union1d(outer_rows, rows[: max_count - outer_count])


def fit_continuation(problem: BoundaryProblem, has_log_link: bool | None) -> Continuation:
    """Return the continuation, additive or multiplicative as the rows favor.

    Where a target can be 0 the two cannot be compared, and `has_log_link` decides. With None, for
    classes, it is additive.
    """
    is_positive = (problem.y > 0).all() and (problem.limit_means > 0).all()
    if has_log_link is None or not is_positive:
        links = [bool(has_log_link) and len(np.unique(problem.positions[problem.y.all(1)])) > 1]
    else:
        links = [False, True]
    fits = [_SeriesFit(problem, is_multiplicative) for is_multiplicative in links]
    return min(fits, key=_SeriesFit.compute_loss).build_continuation()


class _SeriesFit:
    """The series of a `problem` and its model, for the targets or for their logarithms."""

    def __init__(self, problem: BoundaryProblem, is_multiplicative: bool) -> None:
        self._problem = problem
        self._is_multiplicative = is_multiplicative
        self._weights = problem.weights
        if is_multiplicative:
            means = np.maximum(problem.limit_means, 1e-9 * problem.y.mean(axis=0))
            self._residuals = problem.y / means
            if not problem.y.all():  # the ratio of a count to a small mean is noisy
                self._weights = problem.weights * means.mean(axis=1)
            is_knot = problem.y.all(axis=1)  # so that each bin has a logarithm
        else:
            self._residuals = problem.y - problem.limit_means
            is_knot = np.ones(len(problem.y), bool)
        self._bins = _assign_bins(problem.positions, is_knot, problem.bin_count)
        bin_weights = np.bincount(self._bins, self._weights)
        fractions = self._weights / bin_weights[self._bins]
        self._averaging = scipy.sparse.csr_array((fractions, (self._bins, range(len(fractions)))))
        positions = self._averaging @ problem.positions

        # The series' own cycles replace the kernels' mean cycles, which would repeat any shock.
        bin_width = np.median(np.diff(positions))
        self._periods = np.array([cycle.period for cycle in problem.cycles])
        self._kernel_cycles = np.zeros((len(self._periods), len(PHASES), problem.y.shape[1]))
        harmonics = []
        for index, cycle in enumerate(problem.cycles):
            # A cycle that is too short for the bins is left to the kernels.
            if count := min(int(cycle.period / bin_width / 2 + 0.25), _MAX_HARMONIC_COUNT):
                table = self._average_kernel_cycle(cycle)
                self._kernel_cycles[index] = table - self._find_confirmed_detail(
                    cycle, table, count
                )
                if cycle.period * _MIN_CYCLE_COUNT < 1:
                    harmonics += [(index, order) for order in range(1, count + 1)]
        self._cycle_indices, orders = np.array(harmonics, int).reshape(-1, 2).T
        frequencies = orders / self._periods[self._cycle_indices]
        self._row_waves = np.exp(2j * np.pi * np.outer(problem.positions, frequencies))
        self._row_cycles = evaluate_cycles(problem.positions, self._periods, self._kernel_cycles)

        values = self._apply_link(self._averaging @ self._residuals)
        series = Series(
            positions=positions,
            values=values + self._averaging @ self._row_cycles,
            counts=bin_weights / np.median(bin_weights),
            waves=self._averaging @ self._row_waves,
            orders=orders.astype(float),
        )
        self._model = SeriesModel(series)

    def compute_loss(self) -> float:
        """Return the negative log likelihood of the rows' targets, in the targets' own units."""
        values = self._apply_link(self._residuals)
        deviations = values - (self._averaging @ values)[self._bins]
        freedom = len(values) - self._averaging.shape[0]
        within_bins = freedom / 2 * np.log(self._weights @ deviations**2 + 1e-300).sum()
        log_jacobian = self._apply_link(self._problem.y).sum() if self._is_multiplicative else 0
        return self._model.loss + within_bins + log_jacobian

    def build_continuation(self) -> Continuation:
        """Return the validated forecast of the series, less the kernels' mean cycles."""
        forecast = predict_validated(self._model, HORIZONS)
        amplitudes = self._model.predict_amplitudes()
        waves = np.exp(2j * np.pi * np.outer(PHASES, self._model.series.orders))
        cycles = -self._kernel_cycles
        for index, cycle in enumerate(cycles):
            is_harmonic = self._cycle_indices == index
            cycle += (waves[:, is_harmonic] @ amplitudes[is_harmonic]).real
        return Continuation(
            is_multiplicative=np.full(cycles.shape[2], self._is_multiplicative),
            trends=forecast.means + self._compute_bias(amplitudes),
            variances=forecast.variances + self._predict_interaction_variance(),
            periods=self._periods,
            cycles=cycles,
        )

    def _apply_link(self, values: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(values, 1e-300)) if self._is_multiplicative else values

    def _compute_bias(self, amplitudes: np.ndarray) -> np.ndarray | float:
        """Return the log of the mean ratio that a fit to logarithms leaves, or else 0."""
        if not self._is_multiplicative:
            return 0.0
        fitted = self._model.predict_trend(self._model.series.positions)[self._bins]
        fitted += (self._row_waves @ amplitudes).real - self._row_cycles
        return np.log(np.average(self._residuals / np.exp(fitted), 0, self._weights))

    def _average_kernel_cycle(self, cycle: Cycle) -> np.ndarray:
        """Return the centered mean prediction of a few rows at each phase, at the limit."""
        problem = self._problem
        row_count = 1 if problem.is_derived.all() else _BACKGROUND_ROW_COUNT
        X = np.tile(problem.move_to_limit(problem.X[:row_count]), (len(PHASES), 1, 1))
        X[:, :, cycle.columns] = cycle.values[:, None]
        means = self._apply_link(problem.predict(X.reshape(-1, X.shape[2])))
        means = means.reshape(*X.shape[:2], -1).mean(axis=1)
        return means - means.mean(axis=0)

    def _find_confirmed_detail(self, cycle: Cycle, table: np.ndarray, count: int) -> np.ndarray:
        """Return the harmonics above `count` of a kernel cycle's `table`, as far as they recur.

        The bins cannot show them. Their factor is the lower median over the separate cycles of a
        regression within the bins.
        """
        spectrum = np.fft.rfft(table, axis=0)
        spectrum[: count + 1] = 0
        detail = np.fft.irfft(spectrum, axis=0)
        positions = self._problem.positions
        row_details = evaluate_cycles(positions, np.array([cycle.period]), detail[None])
        row_details -= (self._averaging @ row_details)[self._bins]
        bin_means = (self._averaging @ self._residuals)[self._bins]
        if self._is_multiplicative:
            deviations = self._residuals / bin_means - 1
        else:
            deviations = self._residuals - bin_means
        cycle_indices = (-positions / cycle.period).astype(int)
        squares = np.bincount(cycle_indices, self._weights * np.vecdot(row_details, row_details))
        products = np.bincount(cycle_indices, self._weights * np.vecdot(row_details, deviations))
        is_informative = squares > 1e-3 * squares.max()
        if is_informative.sum() < 2:
            return np.zeros(table.shape)
        factors = 1 + products[is_informative] / squares[is_informative]
        return np.clip(np.quantile(factors, 0.5, method="lower"), 0, 1) * detail

    def _predict_interaction_variance(self) -> np.ndarray:
        """Return how far single rows depart from the series, as (`HORIZONS`, targets).

        They are taken to depart beyond the edge as they do at the same distance inside it.
        """
        problem = self._problem
        order = np.random.default_rng(0).permutation(len(problem.X))
        count = max(round(_PROBE_FRACTION * len(order)), _MIN_PROBE_COUNT)
        rows, partners = order[:count], np.roll(order, 1)[:count]
        swapped = np.where(problem.is_derived, problem.X[rows], problem.X[partners])
        inputs = np.vstack([problem.X[rows], swapped, problem.move_to_limit(swapped)])
        means = np.vstack([problem.predict(inputs), problem.limit_means[rows]])
        if self._is_multiplicative:
            means = np.maximum(means, 0.01 * np.median(problem.y[problem.y > 0]))
        original, other, other_at_limit, original_at_limit = np.split(self._apply_link(means), 4)
        variances = ((original - original_at_limit) - (other - other_at_limit)) ** 2 / 2
        distances = -problem.positions[rows, None]
        weights = 1 / (distances + 0.1)
        design = weights * distances ** np.arange(3)
        coefficients = [scipy.optimize.nnls(design, v)[0] for v in (weights * variances).T]
        horizons = np.minimum(HORIZONS[:, None], MAX_TREND_HORIZON)
        return horizons ** np.arange(3) @ np.transpose(coefficients)


def _assign_bins(positions: np.ndarray, is_knot: np.ndarray, max_count: int) -> np.ndarray:
    """Return each row's bin, in ascending order of position. Each has a row where `is_knot`."""
    knots = np.unique(-positions[is_knot])
    ranks = knots.searchsorted(-positions).clip(max=len(knots) - 1)
    if len(knots) > max_count:
        ranks = np.floor(max_count * (ranks / len(knots)) ** _BIN_EXPONENT)
    return np.unique(-ranks, return_inverse=True)[1]

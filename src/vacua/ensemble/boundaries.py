"""The boundaries of an ensemble's inputs, and the training data for their continuations."""

from collections.abc import Callable, Sequence

import numpy as np

from vacua import backends
from vacua.ensemble.dataset import Dataset
from vacua.ensemble.member import Member
from vacua.extrapolation.continuation import PHASES, Boundary, Continuation
from vacua.extrapolation.extrapolator import Extrapolator
from vacua.extrapolation.fitting import (
    CALENDAR_RESOLUTION,
    DEFAULT_RESOLUTION,
    BoundaryProblem,
    Cycle,
    fit_continuation,
    select_rows,
)
from vacua.preprocessing.encoder import Encoder
from vacua.preprocessing.ranges import find_value_range

_MAX_CONTINUED_COLUMNS = 24  # the others are left to the kernels
_WAVES = {"sin": np.sin, "cos": np.cos}


def create_extrapolator(
    encoder: Encoder, dataset: Dataset, members: Sequence[Member]
) -> Extrapolator:
    """Return the ranges of the numbers and dates that the `members` use, with no continuations."""
    sample = dataset.sample
    rules = np.array(encoder.rules)[dataset.feature_scaler.active_columns]
    influences = np.zeros(len(rules))
    for member in members:
        for component in member.kernel.components:
            distances = np.minimum(component.reach**component.term.power, 1)
            influences += member.weight * component.term.weight * distances
    # A date matters if any of its calendar features does.
    influences = np.bincount(sample.source_columns, influences)[sample.source_columns]
    columns = np.flatnonzero(np.isin(rules, ["value", "amount"]) & (influences > 0))

    low, high = np.full(len(rules), -np.inf), np.full(len(rules), np.inf)
    boundaries = []
    for column in columns[np.argsort(-influences[columns], kind="stable")].tolist():
        values = find_value_range(sample.X[:, column], dataset.y)
        low[column] = values.low - values.low_margin / 2
        high[column] = values.high + values.high_margin / 2
        span = values.high - values.low
        if span and len(boundaries) < 2 * _MAX_CONTINUED_COLUMNS:
            boundaries.append(Boundary(column, values.low, -span, values.low_margin / span))
            boundaries.append(Boundary(column, values.high, span, values.high_margin / span))
    return Extrapolator(low, high, boundaries, [None] * len(boundaries))


@backends.with_single_blas_thread
def fit_boundary(
    boundary: Boundary,
    encoder: Encoder,
    dataset: Dataset,
    y: np.ndarray,
    predict: Callable[[np.ndarray], np.ndarray],
    has_log_link: np.ndarray | None,
) -> Continuation:
    """Return the continuation of all targets beyond a `boundary`.

    Args:
        boundary: The end of a range.
        encoder: The ensemble's encoder.
        dataset: Its training rows.
        y: Their targets without any random intercepts, NaN where a row lacks one.
        predict: Maps kernel inputs to the targets' means, without any extrapolation.
        has_log_link: Whether each target's uncertainty is relative, or None for classes.
    """
    sample = dataset.sample
    is_derived = sample.source_columns == sample.source_columns[boundary.column]
    cycles = _list_cycles(boundary, encoder, dataset, is_derived)
    is_date = encoder.columns[sample.source_columns[boundary.column]].kind == "date"
    resolution = CALENDAR_RESOLUTION if cycles or is_date else DEFAULT_RESOLUTION
    horizons = boundary.compute_horizons(sample.X)
    target_count = y.shape[1]
    periods = np.array([cycle.period for cycle in cycles])
    joined = Continuation.create_flat(target_count, periods)
    for targets in dataset.find_target_groups():
        has_targets = ~np.isnan(y[:, targets[0]])
        rows = select_rows(np.where(has_targets, horizons, np.inf), resolution.row_count)
        problem = BoundaryProblem(
            boundary=boundary,
            X=sample.X[rows],
            y=y[np.ix_(rows, targets)],
            weights=sample.weights[rows],
            predict=lambda X, targets=targets: predict(X)[:, targets],
            is_derived=is_derived,
            cycles=cycles,
            bin_count=resolution.bin_count,
        )
        if len(np.unique(problem.positions)) > 1:
            link = None if has_log_link is None else bool(has_log_link[targets].all())
            joined.assign_targets(targets, fit_continuation(problem, link))
    return joined


def _list_cycles(
    boundary: Boundary, encoder: Encoder, dataset: Dataset, is_derived: np.ndarray
) -> list[Cycle]:
    """Return the cycles of the `boundary`'s input column, whose kernel inputs are `is_derived`."""
    scaler = dataset.feature_scaler
    rules = np.array(encoder.rules)[scaler.active_columns]
    periods = encoder.rule_arguments[scaler.active_columns]
    is_wave = is_derived & np.isin(rules, list(_WAVES))
    edge = scaler.center[boundary.column] + scaler.scale[boundary.column] * boundary.edge
    span = scaler.scale[boundary.column] * boundary.span
    cycles = []
    for period in np.unique(periods[is_wave]):
        columns = np.flatnonzero(is_wave & (periods == period))
        angles = 2 * np.pi * (edge / period + np.sign(span) * PHASES)
        waves = np.column_stack([_WAVES[rule](angles) for rule in rules[columns]])
        values = (waves - scaler.center[columns]) / scaler.scale[columns]
        cycles.append(Cycle(period / abs(span), columns, values))
    return cycles

"""The range of a column's values, which a few stray values do not set."""

from typing import NamedTuple

import numpy as np

_MAX_STRAY_FRACTION = 0.02  # of the rows, at each end
_MAX_STRAY_VALUES = 5  # at each end, counted in the rows of a typical value
_MIN_STRAY_GAP = 0.5  # as a fraction of the other values' range
_MAX_STRAY_Z_SCORE = 5  # of the stray rows' mean target, among the others
_OUTER_GAP_COUNT = 10
_MAX_MARGIN = 0.25  # as a fraction of the range


class ValueRange(NamedTuple):
    """The `low` and the `high` end of some values.

    Further values of the same kind may well exceed an end by its margin. That is one step for
    evenly spaced values, and several of the outermost gaps for random ones.
    """

    low: float
    high: float
    low_margin: float
    high_margin: float


def find_value_range(x: np.ndarray, y: np.ndarray | None = None) -> ValueRange:
    """Return the range of the finite values `x`, without a few that lie beyond a wide gap.

    A mistyped value has an ordinary target. So those few stay if their targets in y (rows, targets)
    set them apart too, as those of a rare class do.
    """
    values, counts = np.unique(x, return_counts=True)
    max_stray_count = min(
        max(_MAX_STRAY_FRACTION * len(x), 1), _MAX_STRAY_VALUES * np.median(counts)
    )
    first = counts.cumsum().searchsorted(max_stray_count, side="right")
    last = len(values) - 1 - counts[::-1].cumsum().searchsorted(max_stray_count, side="right")
    if last - first >= _OUTER_GAP_COUNT:
        wide_gaps = np.flatnonzero(
            np.diff(values) > _MIN_STRAY_GAP * (values[last] - values[first])
        )
        start = wide_gaps[wide_gaps < first].max(initial=-1) + 1
        stop = wide_gaps[wide_gaps >= last].min(initial=len(values) - 1) + 1
        if y is not None:
            is_below, is_above = x < values[start], x > values[stop - 1]
            other_y = y[~is_below & ~is_above]
            start = 0 if _are_targets_atypical(y[is_below], other_y) else start
            stop = len(values) if _are_targets_atypical(y[is_above], other_y) else stop
        values = values[start:stop]
    gaps = np.diff(values)
    max_margin = _MAX_MARGIN * np.ptp(values)
    return ValueRange(
        low=float(values[0]),
        high=float(values[-1]),
        low_margin=min(_compute_margin(gaps[:_OUTER_GAP_COUNT]), max_margin),
        high_margin=min(_compute_margin(gaps[-_OUTER_GAP_COUNT:]), max_margin),
    )


def _are_targets_atypical(y: np.ndarray, other_y: np.ndarray) -> bool:
    """Return whether the mean of any target in y is far from that in `other_y`. NaN is skipped."""
    if not len(y):
        return False
    observed, others = np.ma.masked_invalid(y), np.ma.masked_invalid(other_y)
    differences = np.abs(observed.mean(axis=0) - others.mean(axis=0))
    limits = _MAX_STRAY_Z_SCORE * others.std(axis=0) + 1e-9 * np.abs(others).max(axis=0)
    return bool(np.ma.filled(differences * np.sqrt(observed.count(axis=0)) > limits, False).any())


def _compute_margin(gaps: np.ndarray) -> float:
    return float(gaps.max() + 2 * (gaps.max() - np.median(gaps))) if len(gaps) else 0.0

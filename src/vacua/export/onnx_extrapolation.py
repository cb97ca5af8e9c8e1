"""A compressed ensemble's continuations beyond its inputs' ranges, as parts of an ONNX graph."""

from typing import NamedTuple

import numpy as np

from vacua.ensemble.ensemble import Ensemble
from vacua.export.onnx_graph import Tensor, interpolate, join_columns, where
from vacua.extrapolation.continuation import HORIZONS, PHASES, Boundary, Continuation

_MAX_LOG_FACTOR = 30.0


class _Excursions(NamedTuple):
    """The `horizons` (rows, boundaries), and the `weights` by which `continuations` fade in."""

    horizons: Tensor
    weights: Tensor
    margins: np.ndarray
    continuations: list[Continuation]


def clip_rows(ensemble: Ensemble, X: Tensor) -> Tensor:
    """Return the kernel inputs `X` as the members read them."""
    high = np.full(len(ensemble.used_columns), np.inf)
    low = -high
    for boundary in _list_boundaries(ensemble):
        (high if boundary.span > 0 else low)[boundary.column] = boundary.limit
    return X.clip(low, high)


def continue_scores(ensemble: Ensemble, X: Tensor, scores: Tensor) -> Tensor:
    """Return the scores (rows, targets) at `X`, from the `scores` at its clipped rows."""
    if not _list_boundaries(ensemble):
        return scores
    horizons, weights, margins, continuations = _find_excursions(ensemble, X)
    scaler = ensemble.dataset.target_scaler
    means = []
    for target, (center, scale) in enumerate(zip(scaler.center, scaler.scale, strict=True)):
        trends = [continuation.trends[:, target] for continuation in continuations]
        differences = interpolate(horizons.apply("Max", margins), [HORIZONS] * len(trends), trends)
        for unit, continuation in zip(np.eye(len(trends)), continuations, strict=True):
            for period, cycle in zip(continuation.periods, continuation.cycles, strict=True):
                phases = horizons @ unit[:, None] / period % 1.0
                values = np.append(cycle[:, target], cycle[0, target])
                differences += interpolate(phases, [np.append(PHASES, 1)], [values]) * unit
        differences *= weights
        is_multiplicative = _find_multiplicative(continuations, target)
        logs = where(weights.graph.add_constant(is_multiplicative), differences, 0.0)
        factors = logs.sum().clip(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR).apply("Exp")
        shifts = (differences - logs).sum()
        means.append(factors * (scores.take([target]) * scale + center) + shifts)
    return (join_columns(means) - scaler.center) / scaler.scale


def compute_continuation_variances(ensemble: Ensemble, X: Tensor, means: Tensor) -> Tensor:
    """Return the variances (rows, targets) at `X`, of the scores or of the targets' logarithms."""
    if not _list_boundaries(ensemble):
        return means * 0.0
    horizons, weights, _, continuations = _find_excursions(ensemble, X)
    totals = []
    for target, scale in enumerate(ensemble.dataset.target_scaler.scale):
        tables = [continuation.variances[:, target] for continuation in continuations]
        variances = weights * interpolate(horizons, [HORIZONS] * len(tables), tables)
        is_multiplicative = X.graph.add_constant(_find_multiplicative(continuations, target))
        squared_means = (means * means).take([target])
        if ensemble.is_logarithmic[target]:
            relative = (1.0 + variances / (squared_means + 1e-100)).apply("Log")
            totals.append(where(is_multiplicative, variances, relative).sum())
        else:
            absolute = where(is_multiplicative, squared_means * variances, variances)
            totals.append(absolute.sum() / scale**2)
    return join_columns(totals)


def _list_boundaries(ensemble: Ensemble) -> list[Boundary]:
    return ensemble.extrapolator.boundaries if ensemble.extrapolator else []


def _find_excursions(ensemble: Ensemble, X: Tensor) -> _Excursions:
    extrapolator = ensemble.extrapolator
    assert extrapolator
    columns, edges, spans, margins = np.array(extrapolator.boundaries).T
    horizons = (X.take(columns.astype(int)) - edges) / spans
    weights = (2.0 * horizons / margins - 1.0).clip(0.0, 1.0)
    return _Excursions(horizons, weights, margins, list(filter(None, extrapolator.continuations)))


def _find_multiplicative(continuations: list[Continuation], target: int) -> np.ndarray:
    return np.array([continuation.is_multiplicative[target] for continuation in continuations])

"""A compressed ensemble as an ONNX graph. Each function mirrors a method of `Ensemble`."""

import numpy as np

from vacua.ensemble.ensemble import Ensemble
from vacua.export.onnx_encoder import add_raw_rows, complete_rows, compute_features, look_up_cells
from vacua.export.onnx_extrapolation import (
    clip_rows,
    compute_continuation_variances,
    continue_scores,
)
from vacua.export.onnx_graph import (
    Graph,
    Tensor,
    find_rows,
    interpolate,
    join_columns,
    replace_rows,
    where,
)
from vacua.export.onnx_intervals import TargetPrediction, compute_interval
from vacua.export.onnx_members import predict_member_scores, predict_member_variance

_MIN_UNIT = 1e-12


def build_classifier_graph(ensemble: Ensemble, class_weights: np.ndarray | None) -> Graph:
    """Return a graph with the output `probabilities`, which any `class_weights` multiply."""
    graph = Graph()
    raw = add_raw_rows(graph, ensemble.encoder)
    probabilities = _predict_center(ensemble, raw, _compute_inputs(ensemble, raw))
    if class_weights is not None:
        weighted = probabilities * class_weights.astype(float)
        probabilities = weighted / weighted.sum()
    graph.add_output("probabilities", probabilities, [len(ensemble.class_factors)])
    return graph


def build_regressor_graph(
    ensemble: Ensemble, level: float, has_exposure: bool, has_target_axis: bool
) -> Graph:
    """Return a graph with the outputs `prediction`, and `lower` and `upper` at this `level`.

    If `has_exposure`, it has one more input of that name.
    """
    graph = Graph()
    raw = add_raw_rows(graph, ensemble.encoder)
    exposures = graph.add_input("exposure").apply("Unsqueeze", [1]) if has_exposure else None
    X = _compute_inputs(ensemble, raw)
    center = _predict_center(ensemble, raw, X)
    added_variances = _compute_draw_variances(ensemble, raw, center)
    added_variances += compute_continuation_variances(ensemble, X, center)
    X = clip_rows(ensemble, X)

    intervals = {}
    for member in ensemble.members:
        variance = predict_member_variance(member, X)
        for position, target in enumerate(member.target_indices):
            calibrator = ensemble.interval_calibrators[target]
            dataset, index = ensemble.dataset, target
            if calibrator.hurdle:
                dataset, index = member.dataset, position
            prediction = TargetPrediction(
                center.take([target]), variance, added_variances.take([target]), exposures
            )
            intervals[target] = compute_interval(calibrator, dataset, index, X, prediction, level)

    adjustment = ensemble.output_adjustment
    bounds = [graph.add_constant(b) for b in (adjustment.lower_bound, adjustment.upper_bound)]
    outputs = {"prediction": center * (exposures or 1.0)}
    for side, name in enumerate(["lower", "upper"]):
        outputs[name] = join_columns([intervals[t].take([side]) for t in sorted(intervals)])
    if exposures:
        bounds = [bound * exposures.apply("Max", 1e-300) for bound in bounds]  # 0 · ∞ is undefined
    for name, values in outputs.items():
        bounded = values.clip(*bounds)
        if has_target_axis:
            graph.add_output(name, bounded, [len(intervals)])
        else:
            graph.add_output(name, bounded.take(0), [])
    return graph


def _compute_inputs(ensemble: Ensemble, raw: Tensor) -> Tensor:
    scaler = ensemble.dataset.feature_scaler
    features = compute_features(ensemble.encoder, raw)
    return (features.take(scaler.active_columns) - scaler.center) / scaler.scale


def _predict_scores(ensemble: Ensemble, X: Tensor) -> Tensor:
    clipped = clip_rows(ensemble, X)
    scores = join_columns(
        [predict_member_scores(member, clipped) for member in ensemble.members],
        [member.target_indices for member in ensemble.members],
    )
    return continue_scores(ensemble, X, scores)


def _calibrate_scores(ensemble: Ensemble, scores: Tensor) -> Tensor:
    scaler, calibrator = ensemble.dataset.target_scaler, ensemble.probability_calibrator
    expected = scores * scaler.scale + scaler.center
    if not calibrator:
        return expected
    if len(scaler.center) == 1:
        expected = join_columns([1.0 - expected, expected])
    logits = interpolate(expected, [calibrator.knots], [calibrator.knot_logits])
    offsets = calibrator.class_intercepts + np.log(calibrator.class_factors)
    return (logits + offsets).apply("Softmax")


def _evaluate_draws(ensemble: Ensemble, raw: Tensor, mask: Tensor) -> Tensor:
    """Return the scores (draws, rows, targets), for draws of the cells of `raw` in `mask`."""
    marginalizer = ensemble.marginalizer
    completed = complete_rows(marginalizer, ensemble.encoder.imputer, raw, mask)
    draw_count, column_count = marginalizer.draws.shape
    X = _compute_inputs(ensemble, completed.apply("Reshape", [-1, column_count]))
    shape = [draw_count, -1, len(ensemble.dataset.target_indices)]
    return _predict_scores(ensemble, X).apply("Reshape", shape)


def _average_draws(ensemble: Ensemble, values: Tensor) -> Tensor:
    return values.sum(0, keepdims=False) / float(len(ensemble.marginalizer.draws))


def _predict_center(ensemble: Ensemble, raw: Tensor, X: Tensor) -> Tensor:
    """Return the expected targets or the probabilities, with missing cells marginalized."""
    center = _calibrate_scores(ensemble, _predict_scores(ensemble, X))
    mask = look_up_cells(ensemble.marginalizer, raw, ensemble.marginalizer.is_marginalized) > 0.0
    rows = find_rows(mask)
    draws = _evaluate_draws(ensemble, raw.take(rows, axis=0), mask.take(rows, axis=0))
    return replace_rows(center, rows, _average_draws(ensemble, _calibrate_scores(ensemble, draws)))


def _compute_draw_variances(ensemble: Ensemble, raw: Tensor, center: Tensor) -> Tensor:
    """Return the variance (rows, targets) from missing cells that the calibration has not met."""
    scaler = ensemble.dataset.target_scaler
    novelty = look_up_cells(ensemble.marginalizer, raw, ensemble.marginalizer.novelty)
    rows = find_rows(novelty > 0.0)
    novelty, means = novelty.take(rows, axis=0), center.take(rows, axis=0)
    draws = _evaluate_draws(ensemble, raw.take(rows, axis=0), novelty > 0.0)
    is_logarithmic = raw.graph.add_constant(ensemble.is_logarithmic)
    units = where(is_logarithmic, (means / scaler.scale).apply("Max", _MIN_UNIT), 1.0)
    changes = (draws - (means - scaler.center) / scaler.scale) / units
    variances = novelty.apply("ReduceMax", [1]) * _average_draws(ensemble, changes * changes)
    return replace_rows(center * 0.0, rows, variances)

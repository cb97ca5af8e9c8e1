"""Gross errors in the targets: a few residuals far beyond the rest, unlike their neighbors."""

import warnings

import numpy as np

from vacua import backends
from vacua.calibration.adjustment import OutputAdjustment, infer_bounds
from vacua.ensemble.ensemble import Ensemble
from vacua.ensemble.member import Member, select_variance_members
from vacua.ensemble.preparation import InputRows
from vacua.io.strings import format_count
from vacua.likelihoods.contamination import find_gross_error_threshold

_MIN_MEAN_RATIO = 1e-3  # to the mean target, in the variance function
_EXTREME_FRACTION = 0.02
_SPREAD_QUANTILE = 0.9  # of the distances from the median, which is a column's spread
_LEVERAGE_RATIO = 5.0  # of an extreme input to the spread, and at most of its target's to that
_MIN_CLUSTER_NEIGHBORS = 3
_NEIGHBOR_COUNT = 8
_SEARCHED_NEIGHBOR_COUNT = 24  # more, because a row's own duplicates are skipped


class OutlierWarning(UserWarning):
    """Some targets look like gross errors, and were excluded from the fit."""


def warn_of_outliers(rows: np.ndarray) -> None:
    """Issue an `OutlierWarning` to the caller of `fit` or `update`, if there are any `rows`."""
    if not len(rows):
        return
    row_count = format_count(len(rows), "row")
    warnings.warn(
        f"The target has outliers that look mistyped in {row_count}, first at position {rows[0]}. "
        "They do not affect the predictions, and wild_rows_ lists them.",
        OutlierWarning,
        stacklevel=4,
    )


@backends.with_single_blas_thread
def find_outliers(
    ensemble: Ensemble,
    input_rows: InputRows,
    candidate_rows: np.ndarray | None = None,
    earlier_scores: np.ndarray | None = None,
) -> np.ndarray:
    """Return a mask of the input rows that have an outlier among their targets.

    Args:
        ensemble: An ensemble that was fitted to these rows.
        input_rows: Those rows.
        candidate_rows: The indices of the rows to examine and to compare. By default all.
        earlier_scores: The predictions at the input rows before an update. A gross error pulls the
            fit at its neighbors too, so each row's residual is the smaller of the two.
    """
    is_outlier = np.zeros(len(input_rows.y), bool)
    for members in ensemble.target_groups:
        member = max(select_variance_members(members), key=lambda member: member.weight)
        dataset, posterior = member.dataset, member.posterior
        indices = np.flatnonzero(dataset.row_indices >= 0)
        if candidate_rows is not None:
            indices = np.intersect1d(indices, candidate_rows)
        rows = dataset.row_indices[indices]
        if candidate_rows is None or posterior.is_exact:
            fitted = member.convert_means(posterior.fitted_values[rows])
        else:
            fitted = member.predict_scores(member.sample.X[rows])
        y = dataset.target_scaler.transform(input_rows.y[np.ix_(indices, dataset.target_indices)])
        if earlier_scores is not None:
            earlier = earlier_scores[np.ix_(indices, dataset.target_indices)]
            fitted = np.where(np.abs(y - earlier) < np.abs(y - fitted), earlier, fitted)
        # A row that lacks an input may have any target that the model can predict.
        is_excused = _lacks_used_input(ensemble, member, rows)[:, None] & _is_predictable(y, fitted)
        all_sizes = np.abs(y - fitted) * _compute_root_precisions(member, fitted)
        if input_rows.precisions is not None:
            all_sizes *= np.sqrt(input_rows.precisions[indices, None])
        for target, sizes in enumerate(all_sizes.T):
            # A huge error ruins the fit, but then stands out from the median too.
            deviations = np.abs(y[:, target] - np.median(y[:, target]))
            extreme = np.union1d(
                _find_extreme_residuals(sizes, y[:, target]),
                _find_extreme_residuals(deviations, y[:, target]),
            )
            extreme = extreme[~is_excused[extreme, target]]
            if len(extreme):
                is_isolated = _are_isolated(member, target, rows[extreme], y[extreme, target])
                is_isolated &= ~_have_leverage(
                    member, rows[extreme], deviations[extreme], deviations
                )
                is_outlier[indices[extreme[is_isolated]]] = True
    return is_outlier


@backends.with_single_blas_thread
def is_refit_better(
    ensemble: Ensemble,
    refit: Ensemble,
    rows: InputRows,
    is_outlier: np.ndarray,
    is_suspect: np.ndarray,
) -> bool:
    """Return whether a refit without the suspected outliers has the lower held-out loss.

    The suspects count too, so dropping predictable rows is penalized. The loss is Huber's,
    quadratic up to one standard deviation of the other targets, so that no gross error dominates.

    Args:
        ensemble: The fit without the rows where `is_outlier`.
        refit: The fit without the rows where `is_suspect`, which include those.
        rows: All input rows.
        is_outlier: A mask of the input rows.
        is_suspect: A mask of the input rows.
    """
    predictions = _predict_held_out(ensemble, rows, is_outlier)
    refit_predictions = _predict_held_out(refit, rows, is_suspect)
    # Each suspect's loss may be huge, so both fits are scored on the same ones.
    refit_predictions[is_suspect[:, None] & np.isnan(predictions)] = np.nan
    deviations = np.nanstd(rows.y[~is_suspect & (rows.weights > 0)], axis=0)
    deviations[deviations == 0] = 1
    cell_weights = np.broadcast_to(rows.weights[:, None], rows.y.shape)

    def compute_loss(held_out: np.ndarray) -> float:
        sizes = np.abs(rows.y - held_out) / deviations
        losses = np.minimum(sizes, 1) * (sizes - np.minimum(sizes, 1) / 2)
        total = 0.0
        for stratum in (is_suspect, ~is_suspect):
            is_scored = stratum[:, None] & ~np.isnan(losses)
            if is_scored.any():
                mean_loss = np.average(losses[is_scored], weights=cell_weights[is_scored])
                total += rows.weights[stratum].sum() * mean_loss
        return total

    return compute_loss(refit_predictions) < compute_loss(predictions)


def infer_output_adjustment(rows: InputRows, is_outlier: np.ndarray) -> OutputAdjustment:
    """Return the targets' support, from the `rows` without those where `is_outlier`."""
    is_counted = ~np.isnan(rows.y) & ((rows.weights > 0) & ~is_outlier)[:, None]
    bounds = [
        infer_bounds(y[mask], rows.total_weights[mask])
        for y, mask in zip(rows.y.T, is_counted.T, strict=True)
    ]
    lower_bounds, upper_bounds = np.array(bounds).T.copy()
    if rows.exposures is not None:  # a rate has no upper limit, whatever its commonest exposure
        lower_bounds = np.where(lower_bounds >= 0, 0, -np.inf)
        upper_bounds[:] = np.inf
    return OutputAdjustment(
        np.zeros(len(bounds)), lower_bounds, upper_bounds, np.flatnonzero(is_outlier)
    )


def _predict_scores(ensemble: Ensemble, raw: np.ndarray) -> np.ndarray:
    """Return the scores at rows that were parsed before the encoder was fitted."""
    raw = ensemble.encoder.append_derived_columns(raw)
    return ensemble.predict_scores(ensemble.compute_inputs(raw))


def _predict_held_out(ensemble: Ensemble, rows: InputRows, is_excluded: np.ndarray) -> np.ndarray:
    """Return predictions at the held-out and the excluded input rows, and NaN at the others."""
    scores = np.full(rows.y.shape, np.nan)
    for table in ensemble.out_of_fold:
        scores[:, table.dataset.target_indices] = table.predict_input_rows()
    scores[is_excluded] = _predict_scores(ensemble, rows.raw[is_excluded])
    return ensemble.dataset.target_scaler.inverse_transform(scores)


def _lacks_used_input(ensemble: Ensemble, member: Member, rows: np.ndarray) -> np.ndarray:
    """Return whether each of the dataset `rows` lacks a value in a column that `member` uses."""
    dataset = member.dataset
    used_columns = np.unique(dataset.sample.source_columns[member.kernel.used])
    is_missing = ensemble.marginalizer.find_missing_cells(dataset.raw_rows[rows])
    return is_missing[:, used_columns].any(axis=1)


def _is_predictable(y: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """Return whether each score `y` is near the range of the `fitted` scores.

    The range leaves out its extremes, at which the fit may interpolate a gross error.
    """
    low, high = np.quantile(fitted, [_EXTREME_FRACTION, 1 - _EXTREME_FRACTION], axis=0)
    return (y >= low - (high - low) / 2) & (y <= high + (high - low) / 2)


def _have_leverage(
    member: Member, rows: np.ndarray, deviations: np.ndarray, all_deviations: np.ndarray
) -> np.ndarray:
    """Return whether each of the dataset `rows` has an input about as extreme as its target.

    `deviations` are their targets' distances from the median, and `all_deviations` all rows'.
    """
    X = member.dataset.sample.numeric_X
    input_deviations = np.abs(X - np.median(X, axis=0))
    spreads = np.quantile(input_deviations, _SPREAD_QUANTILE, axis=0)
    input_ratios = (input_deviations[rows][:, spreads > 0] / spreads[spreads > 0]).max(1, initial=0)
    max_deviations = _LEVERAGE_RATIO * input_ratios * np.quantile(all_deviations, _SPREAD_QUANTILE)
    return (input_ratios > _LEVERAGE_RATIO) & (deviations < max_deviations)


def _compute_root_precisions(member: Member, fitted: np.ndarray) -> np.ndarray | float:
    """Return the inverse of the noise's scale at the `fitted` scores, up to a common factor."""
    if not member.likelihood.has_log_link:
        return 1.0
    scaler = member.dataset.target_scaler
    means = np.maximum(scaler.inverse_transform(fitted), _MIN_MEAN_RATIO * scaler.center)
    curvatures = member.likelihood.compute_working_response(means, np.log(means)).curvatures
    return np.sqrt(curvatures)[:, None] / means


def _find_extreme_residuals(sizes: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the indices of the residual `sizes` that are gross errors, for the targets `y`."""
    values, counts = np.unique(y, return_counts=True)
    reference_sizes = sizes
    if counts.max() > len(y) / 3:  # a point mass, such as that at 0, is no part of the tail
        reference_sizes = sizes[y != values[counts.argmax()]]
    return np.flatnonzero(sizes >= find_gross_error_threshold(reference_sizes))


def _are_isolated(member: Member, target: int, rows: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return whether each `y`, at these dataset `rows`, lies well outside its neighbors' range.

    That excludes a jump in the function, and a pair of neighbors that agree.
    """
    neighbors = _find_neighbors(member, rows)
    neighbor_y = member.dataset.sample.y[neighbors, target]
    is_suspect = np.isin(neighbors, rows)
    is_confirmed = is_suspect[:, 0] & (np.abs(neighbor_y[:, 0] - y) < np.abs(y) / 2)
    is_confirmed &= member.kernel.used.any()
    if is_confirmed.mean() < 0.5:  # among many scattered errors, a few are neighbors by chance
        is_confirmed &= is_suspect[:, :_MIN_CLUSTER_NEIGHBORS].all(axis=1)
    low = np.where(is_suspect, np.inf, neighbor_y).min(axis=1)
    high = np.where(is_suspect, -np.inf, neighbor_y).max(axis=1)
    distance = np.maximum(low - y, y - high)
    return ~is_confirmed & (distance > high - low) & (high >= low)


def _find_neighbors(member: Member, rows: np.ndarray) -> np.ndarray:
    """Return the dataset rows most similar to each of `rows`, with its duplicates last."""
    kernel, dataset = member.kernel, member.dataset
    points = kernel.transform_inputs(member.sample.X)
    searched_count = min(_SEARCHED_NEIGHBOR_COUNT, len(points))
    candidates = backends.find_nearest_neighbors(points[rows], points, searched_count)
    similarities = np.vstack(
        [
            kernel.compute_gram(points[row : row + 1], points[row_candidates])
            for row, row_candidates in zip(rows, candidates, strict=True)
        ]
    )
    unit_ids = dataset.unit_ids if dataset.groups is None else np.arange(len(points))
    similarities[unit_ids[rows, None] == unit_ids[candidates]] = -np.inf
    order = np.argsort(-similarities, axis=1, kind="stable")
    return np.take_along_axis(candidates, order[:, :_NEIGHBOR_COUNT], axis=1)

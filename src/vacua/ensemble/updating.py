"""Adding rows to a fitted ensemble, whose kernels, weights and calibration stay."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vacua import backends
from vacua.calibration.adjustment import OutputAdjustment
from vacua.calibration.intervals import IntervalCalibrator
from vacua.ensemble.boundaries import create_extrapolator
from vacua.ensemble.class_sampling import divide_weights
from vacua.ensemble.dataset import Dataset, average_rows
from vacua.ensemble.ensemble import Ensemble
from vacua.ensemble.member import CONSTANT_FAMILY, Member, condition_member
from vacua.ensemble.new_categories import add_indicators, update_target_encoding
from vacua.ensemble.outliers import find_outliers
from vacua.ensemble.preparation import InputRows
from vacua.ensemble.random_intercepts import RandomIntercepts
from vacua.preprocessing.columns import Column
from vacua.preprocessing.duplicates import find_first_indices, rank_rows
from vacua.preprocessing.encoder import Encoder
from vacua.solvers import SOLVERS, ExactSolver, Hyperparameters, Solver
from vacua.solvers.choice import choose_for_update

_MAX_RESOLVED_ROWS = 3500  # up to here, solving again is fast enough
_MAX_CORRECTED_FRACTION = 0.25  # of the old rows: the most new ones that corrections can take
_OUTLIER_REFERENCE_ROWS = 1000  # old rows whose residuals the new ones are compared with
_MAX_COMPARED_ROWS = 20_000


class _TargetGroup(NamedTuple):
    """Targets that the same rows have, their old members, and those members' new priors."""

    targets: np.ndarray
    members: list[Member]
    hyperparameters: list[Hyperparameters]


def update_ensemble(
    ensemble: Ensemble,
    encoder: Encoder,
    rows: InputRows,
    may_approximate: bool,
    all_rows: InputRows | None,
    unseen_raw: np.ndarray,
) -> Ensemble:
    """Return the ensemble conditioned on further rows.

    Args:
        ensemble: The fitted ensemble, which is left unchanged.
        encoder: The ensemble's encoder, extended by the categories of the new rows.
        rows: The new rows, as `encoder` parses them.
        may_approximate: Whether local corrections or another solver may replace a full solve.
        all_rows: All input rows, old and new, to exclude outliers among the new ones.
            With None, no outliers are sought.
        unseen_raw: The new rows as the ensemble's own encoder parses them.
    """
    if ensemble.probability_calibrator:
        rows = divide_weights(rows, ensemble.probability_calibrator.class_factors)
    updated = _add_rows(ensemble, encoder, rows, may_approximate)
    if all_rows is None:
        return updated
    old_count = len(all_rows.y) - len(rows.y)
    reference_rows = np.arange(0, old_count, -(-old_count // _OUTLIER_REFERENCE_ROWS))
    candidate_rows = np.append(reference_rows, np.arange(old_count, len(all_rows.y)))
    old_raw = ensemble.dataset.raw_rows[ensemble.dataset.row_indices[reference_rows]]
    earlier_scores = np.full(all_rows.y.shape, np.nan)
    earlier_means = ensemble.predict(np.vstack([old_raw, unseen_raw])).center
    earlier_scores[candidate_rows] = updated.dataset.target_scaler.transform(earlier_means)
    is_outlier = find_outliers(updated, all_rows, candidate_rows, earlier_scores)[old_count:]
    if is_outlier.any():
        updated = _add_rows(ensemble, encoder, rows.exclude_rows(is_outlier), may_approximate)
    return replace(updated, output_adjustment=_update_adjustment(updated, rows, is_outlier))


def _add_rows(
    ensemble: Ensemble, encoder: Encoder, rows: InputRows, may_approximate: bool
) -> Ensemble:
    if not rows.weights.any():
        return _record_unweighted_rows(ensemble, len(rows.y))
    old_count = len(ensemble.dataset.X)
    widened = add_indicators(ensemble, encoder, rows.raw[rows.weights > 0])
    dataset = _append_rows(widened, rows)
    uses_corrections = may_approximate and _should_correct(ensemble, dataset)
    encoder, dataset = update_target_encoding(widened.encoder, dataset, old_count, uses_corrections)

    # New rows that lack some targets can split a group of targets.
    groups = [_adapt_group(widened, dataset, targets) for targets in dataset.find_target_groups()]
    shifts = np.zeros(len(dataset.target_indices))
    for group in groups:
        shifts[group.targets] = _compute_center_shift(group, dataset, not uses_corrections)
    scaler = dataset.target_scaler
    dataset = replace(
        dataset, target_scaler=replace(scaler, center=scaler.inverse_transform(shifts))
    )
    order = _interleave_rows(dataset, old_count)
    dataset = dataset.select_rows(order)

    members = []
    for group in groups:
        group_dataset = dataset.select_targets(group.targets)
        row_indices = np.argsort(order[~np.isnan(dataset.y[:, group.targets[0]])])
        for member, hyperparameters in zip(group.members, group.hyperparameters, strict=True):
            corrected = None
            if uses_corrections and not member.linearization:
                corrected = member.add_rows(hyperparameters, group_dataset, row_indices)
            members.append(
                corrected or _solve_again(member, hyperparameters, group_dataset, may_approximate)
            )
    updated = replace(
        ensemble,
        encoder=encoder,
        dataset=dataset,
        members=members,
        interval_calibrators=_shift_calibrators(ensemble, dataset, shifts),
        out_of_fold=(),
        extrapolator=ensemble.extrapolator and create_extrapolator(encoder, dataset, members),
    )
    return replace(updated, random_intercepts=_refit_intercepts(updated, widened, rows.labels))


def _record_unweighted_rows(ensemble: Ensemble, row_count: int) -> Ensemble:
    row_indices = np.append(ensemble.dataset.row_indices, np.full(row_count, -1))
    dataset = replace(ensemble.dataset, row_indices=row_indices)
    members = [
        replace(member, dataset=dataset.select_targets(member.target_indices))
        for member in ensemble.members
    ]
    return replace(ensemble, dataset=dataset, members=members, out_of_fold=())


def _should_correct(ensemble: Ensemble, dataset: Dataset) -> bool:
    """Return whether the old rows are too many to solve again, and the new ones few beside them."""
    for member in ensemble.members:
        if member.linearization:  # which is always solved again
            continue
        solved_count = len(member.dataset.X)
        if issubclass(SOLVERS[member.solver], ExactSolver):  # without earlier corrections' rows
            solved_count = len(member.expansion.center_indices)
        row_count = np.count_nonzero(~np.isnan(dataset.y[:, member.target_indices[0]]))
        max_row_count = (1 + _MAX_CORRECTED_FRACTION) * solved_count
        if member.family == CONSTANT_FAMILY or not _MAX_RESOLVED_ROWS < row_count <= max_row_count:
            return False
    has_quadratic_member = not all(member.linearization for member in ensemble.members)
    return has_quadratic_member and len(dataset.find_target_groups()) == len(ensemble.target_groups)


def _solve_again(
    member: Member, hyperparameters: Hyperparameters, dataset: Dataset, may_change_solver: bool
) -> Member:
    if member.family == CONSTANT_FAMILY:
        solved = Member.create_constant(dataset, member.likelihood, member.solver)
        return replace(solved, weight=member.weight)
    method = SOLVERS[member.solver]
    if may_change_solver:
        method = choose_for_update(member.solver, len(dataset.X))
    initial_latent = None
    if member.linearization:
        X = dataset.get_fold_sample(member.fold).X
        initial_latent = member.posterior.predict_mean(X) + member.linearization.intercept
    solved = condition_member(
        Solver(method),
        hyperparameters,
        dataset,
        member.family,
        member.fold,
        initial_latent=initial_latent,
    ).member
    return replace(
        solved,
        weight=member.weight,
        mean_bounds=solved.mean_bounds or member.mean_bounds,
        mean_factor=member.mean_factor,
    )


def _append_rows(ensemble: Ensemble, input_rows: InputRows) -> Dataset:
    """Return the dataset with the new rows last. Equal inputs in one group are merged."""
    old = ensemble.dataset
    old_count = len(old.X)
    rows = input_rows.drop_unweighted_rows()
    new_groups = np.zeros(len(rows.y), int) if rows.groups is None else rows.groups
    merged_ids = rank_rows(rows.raw, new_groups, np.isnan(rows.y))
    first_rows = find_first_indices(merged_ids)
    new_X = ensemble.encoder.compute_features(rows.raw[first_rows])
    X = np.vstack([old.X, new_X])
    groups = None if old.groups is None else np.append(old.groups, new_groups[first_rows])

    # A new row takes the unit and the fold of the first row with its group, or else its inputs.
    related_ids = rank_rows(np.delete(X, old.supervised_features, 1) if groups is None else groups)
    leaders = find_first_indices(related_ids)[related_ids[old_count:]]
    counter = np.arange(len(first_rows))
    default_units = np.append(old.unit_ids, old.unit_ids.max() + 1 + counter)
    default_folds = np.append(old.folds, counter % (old.folds.max() + 1))

    row_indices = np.full(len(input_rows.y), -1)
    row_indices[input_rows.weights > 0] = old_count + merged_ids
    fold_features = np.tile(new_X[:, old.supervised_features], (len(old.fold_features), 1, 1))
    return replace(
        old,
        raw_rows=np.vstack([old.raw_rows, rows.raw[first_rows]]),
        X=X,
        y=np.vstack([old.y, average_rows(rows.y, rows.total_weights, merged_ids)]),
        weights=np.append(old.weights, np.bincount(merged_ids, rows.total_weights)),
        groups=groups,
        folds=np.append(old.folds, default_folds[leaders]),
        unit_ids=rank_rows(np.append(old.unit_ids, default_units[leaders])),
        row_indices=np.append(old.row_indices, row_indices),
        fold_features=np.concatenate([old.fold_features, fold_features], axis=1),
    )


def _interleave_rows(dataset: Dataset, old_count: int) -> np.ndarray:
    """Return an order with the new rows at random among the old, so any prefix is a sample."""
    new_keys = np.random.default_rng(0).uniform(0, old_count, len(dataset.X) - old_count)
    keys = np.append(np.arange(old_count), new_keys)
    if dataset.groups is not None:
        keys = keys[find_first_indices(dataset.groups)[dataset.groups]]
    return np.argsort(keys, kind="stable")


def _adapt_group(ensemble: Ensemble, dataset: Dataset, targets: np.ndarray) -> _TargetGroup:
    """Express the hyperparameters for `targets` in the weights of `dataset`."""
    members = next(g for g in ensemble.target_groups if targets[0] in g[0].target_indices)
    old, new = members[0].dataset, dataset.select_targets(targets)
    adapted = []
    for member in members:
        noise_variance = member.likelihood.noise_variance * old.typical_weight / new.typical_weight
        hyperparameters = member.hyperparameters.replace_noise_variance(noise_variance)
        adapted.append(hyperparameters)
    return _TargetGroup(targets, members, adapted)


def _compute_center_shift(
    group: _TargetGroup, dataset: Dataset, includes_new_rows: bool
) -> np.ndarray:
    """Return the shift of the targets' center that keeps the mean of the scores."""
    old, new = group.members[0].dataset, dataset.select_targets(group.targets)
    new_sample = new.sample if includes_new_rows else new.sample[: len(old.X)]
    old_mean = np.average(old.sample.y, axis=0, weights=old.sample.weights)
    new_mean = np.average(new_sample.y, axis=0, weights=new_sample.weights)
    return new_mean - old_mean[np.isin(old.target_indices, new.target_indices)]


def _shift_calibrators(
    ensemble: Ensemble, dataset: Dataset, shifts: np.ndarray
) -> list[IntervalCalibrator]:
    """Return the same calibration for `dataset`, whose center and indicator columns have moved."""
    X = dataset.sample.X[:_MAX_COMPARED_ROWS]
    old_width = len(ensemble.dataset.feature_scaler.active_columns)
    calibrators = []
    for target, calibrator in enumerate(ensemble.interval_calibrators):
        scale = calibrator.scale.shift_predictions(0 if calibrator.hurdle else -shifts[target])
        if len(scale.columns):
            old_columns = ensemble.dataset.expand_frequent_categories(X[:, :old_width])
            new_columns = dataset.expand_frequent_categories(X)
            matches = np.array([(new_columns == old_columns[:, [j]]).all(0) for j in scale.columns])
            # A category that is no longer frequent has no indicator, so its terms are dropped.
            scale = scale.reindex_columns(matches.argmax(axis=1), matches.any(axis=1))
        calibrators.append(replace(calibrator, scale=scale))
    return calibrators


@backends.with_single_blas_thread
def _refit_intercepts(
    updated: Ensemble, previous: Ensemble, labels: Column | None
) -> RandomIntercepts | None:
    """Fit the intercepts of all groups, with the variance ratios of the `previous` ensemble."""
    if not (previous.random_intercepts and labels):
        return None
    dataset = updated.dataset
    residuals = updated.compute_training_residuals()
    parts = []
    for target, ratio in enumerate(previous.random_intercepts.variance_ratios):
        observed_residuals = residuals[~np.isnan(residuals[:, target]), target, None]
        target_dataset = dataset.select_targets(np.array([target]))
        variances = np.array([[ratio, 1]])
        parts.append(RandomIntercepts.fit(labels, target_dataset, observed_residuals, variances))
    return RandomIntercepts.concatenate(parts)


def _update_adjustment(
    ensemble: Ensemble, rows: InputRows, is_outlier: np.ndarray
) -> OutputAdjustment:
    """List the new outliers, and remove a bound that one of the other new targets violates."""
    old = ensemble.output_adjustment
    y = rows.y[(rows.weights > 0) & ~is_outlier]
    old_count = len(ensemble.dataset.row_indices) - len(is_outlier)
    return replace(
        old,
        lower_bound=np.where((y < old.lower_bound).any(axis=0), -np.inf, old.lower_bound),
        upper_bound=np.where((y > old.upper_bound).any(axis=0), np.inf, old.upper_bound),
        outlier_rows=np.append(old.outlier_rows, old_count + np.flatnonzero(is_outlier)),
    )

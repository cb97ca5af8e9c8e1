"""A monotonic ensemble: a constrained student of the unconstrained members, on the real rows."""

from dataclasses import replace

import numpy as np

from vacua.ensemble.ensemble import Ensemble, Monotonicity
from vacua.ensemble.member import Member
from vacua.ensemble.relearning import FittedTargets
from vacua.export.anonymization import AnonymizedRows
from vacua.export.boundaries import find_ranges, fit_continuations
from vacua.export.calibration import MAX_CALIBRATION_ROWS, calibrate_student, list_measurements
from vacua.export.distillation import StudentSpec
from vacua.export.students import Student, train_student
from vacua.preprocessing.encoder import Encoder
from vacua.solvers import Expansion, Hyperparameters

_MAX_LOSS = 1.002


def constrain_ensemble(
    ensemble: Ensemble, targets: FittedTargets, directions: np.ndarray, rng: np.random.Generator
) -> Ensemble:
    """Return a monotonic ensemble from an unconstrained `ensemble` of one target.

    Args:
        ensemble: The fitted ensemble.
        targets: Those of its input rows.
        directions: For each input column, 1 for increasing, −1 for decreasing, or 0.
        rng: The source of every random draw.
    """
    teacher = replace(ensemble, encoder=_exclude_from_imputer(ensemble.encoder, directions != 0))
    rows = AnonymizedRows.keep_rows(teacher)
    extrapolator, inputs = find_ranges(teacher, rows, directions, rng)
    spec = StudentSpec(None, _MAX_LOSS, directions, inputs)
    measurements = list_measurements(teacher, targets, rng)
    student = train_student(teacher, teacher.members, rows, measurements, spec, rng)

    member = _build_member(student)
    variances = _predict_held_out_variances(member, student)
    constrained = replace(
        calibrate_student(teacher, member, student, rows, variances),
        out_of_fold=(),
        extrapolator=extrapolator,
        monotonicity=Monotonicity(directions, teacher.members, student.loss),
    )
    extrapolator = fit_continuations(constrained, teacher, teacher.dataset, directions, False)
    return replace(constrained, extrapolator=extrapolator)


def _exclude_from_imputer(encoder: Encoder, is_excluded: np.ndarray) -> Encoder:
    """Return `encoder` with no imputed value that depends on the columns where `is_excluded`."""
    imputer = encoder.imputer
    if imputer is None:
        return encoder
    is_kept = ~is_excluded[imputer.columns]
    reduced = type(imputer)(**{name: table[is_kept] for name, table in vars(imputer).items()})
    return replace(encoder, imputer=reduced if is_kept.any() else None)


def _build_member(student: Student) -> Member:
    """Return the student as a member, whose posterior variance is that given the real rows."""
    template, fit = student.distillation.template, student.fit
    linearization = template.linearization
    if linearization:
        intercept = student.distillation.intercept
        targets = linearization.targets + linearization.intercept - intercept
        linearization = linearization._replace(targets=targets, intercept=intercept)
    return replace(
        template,
        hyperparameters=Hyperparameters(fit.kernel, template.likelihood),
        expansion=Expansion(np.zeros(0, int), fit.alpha, centers=fit.centers),
        weight=1.0,
        linearization=linearization,
        mean_factor=1.0,
    )


def _predict_held_out_variances(member: Member, student: Student) -> np.ndarray:
    """Return the posterior variance at the first measurements, each without its fold."""
    rows = student.measurements.row_indices[:MAX_CALIBRATION_ROWS]
    folds = member.dataset.folds[rows]
    variances = np.zeros(len(rows))
    for fold in np.unique(folds):
        training_rows, _ = member.dataset.split_fold(fold)
        statistics = member.posterior.predict_held_out_statistics(
            training_rows, rows[folds == fold]
        )
        variances[folds == fold] = statistics.variance
    return variances

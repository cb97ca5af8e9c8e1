"""The training of a student, with its size and its held-out predictions from cross-validation.

For each fold that the fit held out, that fold's members are solved without it and distilled, and
their student predicts it. The final student starts from the first fold's centers.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vacua.ensemble.ensemble import Ensemble
from vacua.ensemble.measurements import Measurements
from vacua.ensemble.member import Member, select_variance_members
from vacua.export.anonymization import AnonymizedRows
from vacua.export.centers import CenterFit
from vacua.export.distillation import Distillation, StudentSpec, exclude_fold, predict_scores

MAX_DEFAULT_CENTERS = 1024
_MIN_CENTERS = 8


class Student(NamedTuple):
    """The student of one group of targets.

    Attributes:
        distillation: Its problem on all rows.
        fit: Its centers and coefficients.
        measurements: The held-out measurements, indexed by the rows of the teacher's dataset.
        held_out_scores: The scores there of the folds' students, which have as many centers.
        loss: Their error over that of the folds' teachers.
    """

    distillation: Distillation
    fit: CenterFit
    measurements: Measurements
    held_out_scores: np.ndarray
    loss: float


def select_template(members: Sequence[Member]) -> Member:
    """Return the one of `members` whose kernel and link a student takes."""
    return max(select_variance_members(members), key=lambda member: member.weight)


def train_student(
    ensemble: Ensemble,
    members: Sequence[Member],
    anonymized: AnonymizedRows,
    measurements: Measurements,
    spec: StudentSpec,
    rng: np.random.Generator,
) -> Student:
    """Return the student of the `members`, which are one group of `ensemble`.

    Args:
        ensemble: The fitted ensemble.
        members: Those of its members that share their targets.
        anonymized: Its anonymized rows.
        measurements: All measurements of those targets, indexed by the rows that have them.
        spec: Its size and its constraints.
        rng: The source of every random draw.
    """
    dataset = members[0].dataset
    targets = dataset.target_indices
    rows = np.flatnonzero(~np.isnan(ensemble.dataset.y[:, targets[0]]))
    folds = sorted({member.fold for member in members})
    measurements = measurements[np.isin(dataset.folds[measurements.row_indices], folds)]
    if not len(measurements.y) or np.ptp(dataset.folds) == 0:
        raise ValueError(
            "Compression and monotonic constraints need held-out rows, and this model has none. "
            "Fit it again, on more rows."
        )
    measured_rows = rows[measurements.row_indices]
    fold_masks = [dataset.folds[measurements.row_indices] == fold for fold in folds]

    distillations = []
    fold_inputs = []
    teacher_scores = np.zeros(measurements.y.shape)
    for fold, mask in zip(folds, fold_masks, strict=True):
        fold_members = [member for member in members if member.fold == fold]
        teacher = [replace(exclude_fold(m), weight=m.weight * len(folds)) for m in fold_members]
        X = ensemble.dataset.get_fold_sample(fold).X[measured_rows[mask]]
        teacher_scores[mask] = predict_scores(teacher, X)
        training_rows = rows[dataset.folds != fold]
        template = select_template(fold_members)
        distillations.append(
            Distillation.from_teacher(teacher, template, anonymized, training_rows, fold, spec, rng)
        )
        fold_inputs.append(spec.clip_inputs(anonymized.compute_inputs(fold)[measured_rows[mask]]))
    teacher_error = _compute_error(ensemble, targets, measurements, teacher_scores)

    fits: dict[int, CenterFit] = {}
    scores = np.zeros(measurements.y.shape)
    loss = np.inf
    for size in _list_sizes(spec.center_count, len(rows)):
        for k, distillation in enumerate(distillations):
            fits[k] = distillation.problem.fit_centers(fits.get(k), size, rng)
            latent = distillation.predict_latent(fits[k], fold_inputs[k])
            scores[fold_masks[k]] = distillation.convert_latent(latent)
        loss = _compute_error(ensemble, targets, measurements, scores) / teacher_error
        if spec.center_count is None and loss < spec.max_loss:
            break

    template = distillations[0].template
    final = Distillation.from_teacher(members, template, anonymized, rows, None, spec, rng)
    fit = final.problem.fit_centers(fits[0], size, rng)
    return Student(final, fit, measurements, scores, loss)


def _list_sizes(center_count: int | None, row_count: int) -> list[int]:
    """Return the numbers of centers to fit in turn. Each doubles the one before."""
    largest = center_count or int(np.clip(2 ** int(np.log2(row_count / 2)), 1, MAX_DEFAULT_CENTERS))
    sizes = [largest]
    while sizes[0] >= 2 * _MIN_CENTERS:
        sizes.insert(0, sizes[0] // 2)
    return sizes


def _compute_error(
    ensemble: Ensemble, targets: np.ndarray, measurements: Measurements, scores: np.ndarray
) -> float:
    """Return the RMSE of the standardized predictions, or of the probabilities, at `scores`."""
    scaler = ensemble.dataset.target_scaler
    all_scores = np.zeros((len(scores), len(scaler.center)))
    all_scores[:, targets] = scores
    predictions = ensemble.convert_scores(all_scores)
    weights = measurements.weights
    if ensemble.probability_calibrator:
        odds = predictions / ensemble.class_factors  # those of the undersampled rows
        predictions = (odds / odds.sum(axis=1, keepdims=True))[:, -len(targets) :]
    residuals = scaler.transform(predictions)[:, targets] - measurements.y
    return float(np.sqrt(np.average((residuals**2).mean(axis=1), weights=weights))) + 1e-12

"""The compression of an ensemble into one that holds no training row.

The result is an ordinary `Ensemble`. It has one member for each group of targets, whose expansion
has explicit centers, and its dataset has synthetic rows. Those are the background of explanations,
and pseudo-observations for the posterior variance.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vacua.calibration.adjustment import OutputAdjustment
from vacua.ensemble.assembly import join_target_groups
from vacua.ensemble.dataset import Dataset
from vacua.ensemble.ensemble import Ensemble
from vacua.ensemble.member import Linearization, Member
from vacua.ensemble.relearning import FittedTargets
from vacua.export.anonymization import MIN_ROW_COUNT, AnonymizedRows
from vacua.export.boundaries import find_ranges, fit_continuations
from vacua.export.calibration import MAX_CALIBRATION_ROWS, calibrate_student, list_measurements
from vacua.export.distillation import StudentSpec
from vacua.export.students import Student, select_template, train_student
from vacua.export.synthesis import build_background
from vacua.preprocessing.columns import UNSEEN_CODE
from vacua.preprocessing.missing_values import MissingValueMarginalizer
from vacua.solvers import Expansion, Hyperparameters

MAX_LOSS = 1.01
_MIN_CALIBRATED_UNSEEN_ROWS = 20


class Compression(NamedTuple):
    """A compressed `ensemble`, and its held-out error over that of the full one as `loss`."""

    ensemble: Ensemble
    loss: float


def compress_ensemble(
    ensemble: Ensemble, targets: FittedTargets, center_count: int | None, rng: np.random.Generator
) -> Compression:
    """Return `ensemble` on `center_count` centers, as `StudentSpec` takes that number.

    `targets` are those of its input rows. Of several groups of targets, the loss is the largest.
    """
    if any(member.kernel.trend for member in ensemble.members):
        raise ValueError(
            "compress cannot keep an earlier release's time trend. Fit the model again."
        )
    directions, full_loss = np.zeros(len(ensemble.encoder.columns), int), 1.0
    if ensemble.monotonicity:
        directions, _, full_loss = ensemble.monotonicity
        ensemble = ensemble.drop_constraints()
    anonymized = AnonymizedRows.from_ensemble(ensemble, rng)
    extrapolator, monotonic_inputs = find_ranges(ensemble, anonymized, directions, rng)
    spec = StudentSpec(center_count, MAX_LOSS * full_loss, directions, monotonic_inputs)
    measurements = list_measurements(ensemble, targets, rng)
    students = []
    for members in ensemble.target_groups:
        selected = measurements.select_targets(ensemble.dataset, members[0].target_indices)
        students.append(train_student(ensemble, members, anonymized, selected, spec, rng))

    background = build_background(anonymized, select_template(ensemble.members).kernel, rng)
    latents = [_draw_latent_targets(student, background, rng) for student in students]
    y = np.zeros(background.y.shape)
    for index, (student, latent) in enumerate(zip(students, latents, strict=True)):
        target_indices = student.distillation.template.target_indices
        scores = student.distillation.convert_latent(latent)
        y[:, target_indices] = scores
        if index and not background.separates_targets:
            y[index, target_indices] = np.nan  # the groups are known by their missing targets
    background = replace(background, y=background.target_scaler.inverse_transform(y))

    shared = replace(
        ensemble,
        encoder=anonymized.encoder,
        dataset=background,
        marginalizer=_build_marginalizer(ensemble, anonymized, background),
        random_intercepts=None,
        out_of_fold=(),
    )
    parts = []
    for student, latent in zip(students, latents, strict=True):
        member = _build_member(student, background, latent)
        variances = _predict_variances(member, student, anonymized)
        parts.append(calibrate_student(shared, member, student, anonymized, variances))
    compressed = replace(
        join_target_groups(parts, background),
        output_adjustment=_drop_rare_bounds(ensemble.output_adjustment, targets),
    )
    if ensemble.extrapolator:
        dataset = replace(ensemble.dataset, X=anonymized.features)
        compressed = replace(compressed, extrapolator=extrapolator)
        extrapolator = fit_continuations(compressed, ensemble, dataset, directions, fits_all=True)
        compressed = replace(compressed, extrapolator=extrapolator)
    return Compression(compressed, max(student.loss for student in students) / full_loss)


def _linearize_background(
    student: Student, background: Dataset, latent: np.ndarray
) -> tuple[Hyperparameters, np.ndarray]:
    """Return the student's hyperparameters for the `background` rows, and their working weights."""
    template = student.distillation.template
    likelihood = template.likelihood
    rows_per_row = template.dataset.relative_total_weight / len(background.X)
    hyperparameters = Hyperparameters(student.fit.kernel, likelihood)
    response = likelihood.compute_working_response(likelihood.apply_inverse_link(latent), latent)
    noise_variance = likelihood.noise_variance / rows_per_row
    return hyperparameters.replace_noise_variance(noise_variance), response.curvatures


def _draw_latent_targets(
    student: Student, background: Dataset, rng: np.random.Generator
) -> np.ndarray:
    """Return the student's f at the `background` rows, plus the noise of their weight."""
    latent = student.distillation.predict_latent(student.fit, background.sample.X)
    hyperparameters, weights = _linearize_background(student, background, latent)
    variance_scale = student.distillation.template.posterior.variance_scale
    deviations = np.sqrt(variance_scale * hyperparameters.noise_variance / weights)
    return latent + deviations[:, None] * rng.standard_normal(latent.shape)


def _build_member(student: Student, background: Dataset, latent_targets: np.ndarray) -> Member:
    """Return the student as a member, whose posterior variance is that given the `background`."""
    distillation, fit = student.distillation, student.fit
    template = distillation.template
    rows = np.flatnonzero(~np.isnan(background.y[:, template.target_indices[0]]))
    latent = distillation.predict_latent(fit, background.sample.X[rows])
    hyperparameters, weights = _linearize_background(student, background, latent)
    linearization = None
    if template.linearization:
        intercept = distillation.intercept
        linearization = Linearization(latent_targets[rows] - intercept, weights, intercept)
    return Member(
        dataset=background.select_targets(template.target_indices),
        hyperparameters=hyperparameters,
        expansion=Expansion(np.zeros(0, int), fit.alpha, centers=fit.centers),
        solver=template.solver,
        family=template.family,
        fold=0,
        linearization=linearization,
        mean_bounds=template.mean_bounds if linearization else None,
    )


def _predict_variances(member: Member, student: Student, anonymized: AnonymizedRows) -> np.ndarray:
    """Return the posterior variance of `member` at the first of the `student`'s measurements."""
    rows = np.flatnonzero(~np.isnan(anonymized.dataset.y[:, member.target_indices[0]]))
    features = anonymized.features[rows[student.measurements.row_indices[:MAX_CALIBRATION_ROWS]]]
    return member.posterior.predict_variance(member.dataset.feature_scaler.transform(features))


def _build_marginalizer(
    ensemble: Ensemble, anonymized: AnonymizedRows, background: Dataset
) -> MissingValueMarginalizer:
    """Return the marginalizer with draws from the `background` rows.

    Where many rows had rare categories, the student and its calibration have met unseen ones.
    """
    encoder, marginalizer = anonymized.encoder, ensemble.marginalizer
    scores = np.nan_to_num(background.sample.y)
    fitted = MissingValueMarginalizer.fit(
        encoder, background.raw_rows, scores, background.weights, 1
    )
    cells = anonymized.raw[:, : len(encoder.columns)]
    unseen_counts = anonymized.counts @ (encoder.text_mask & (cells == UNSEEN_CODE))
    is_calibrated = np.stack([np.zeros(len(unseen_counts)), unseen_counts]) >= (
        _MIN_CALIBRATED_UNSEEN_ROWS
    )
    return replace(
        marginalizer,
        draws=fitted.draws,
        novelty=np.where(is_calibrated, 0, marginalizer.novelty),
        is_marginalized=marginalizer.is_marginalized & ~is_calibrated,
    )


def _drop_rare_bounds(adjustment: OutputAdjustment, targets: FittedTargets) -> OutputAdjustment:
    """Return `adjustment` without outlier rows, or any bound but 0 that few rows attain."""

    def drop_rare(bounds: np.ndarray, infinity: float) -> np.ndarray:
        is_frequent = (targets.y == bounds).sum(axis=0) >= MIN_ROW_COUNT
        return np.where(is_frequent | (bounds == 0), bounds, infinity)

    return replace(
        adjustment,
        lower_bound=drop_rare(adjustment.lower_bound, -np.inf),
        upper_bound=drop_rare(adjustment.upper_bound, np.inf),
        outlier_rows=np.zeros(0, int),
    )

"""The distillation of some members, the teacher, into one expansion on a few centers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from vacua import backends
from vacua.ensemble.member import ADDITIVE_FAMILY, Member
from vacua.export.anonymization import AnonymizedRows, round_to_grid
from vacua.export.centers import CenterFit, CenterProblem
from vacua.export.monotonic_centers import MonotonicInput, MonotonicProblem, drop_inputs
from vacua.export.synthesis import draw_donors, find_copies, mix_rows
from vacua.kernels import Kernel
from vacua.solvers import Solver
from vacua.solvers.choice import choose_for_fit

SYNTHETIC_ROW_COUNT = 2048
_MAX_TRAINING_ROWS = 20_000
_RIDGE_FRACTION = 0.02  # of the noise variance: the teacher's predictions have little noise
_COPY_WEIGHT = 1e-12  # on the probability that a copy of a training row becomes a center
_MIN_MEAN_RATIO = 1e-4  # to the mean target, and likewise below a probability of 1


class StudentSpec(NamedTuple):
    """What is required of a student.

    Attributes:
        center_count: The number of free centers. With None it is the least power of 2 within
            `max_loss`, or else the cap.
        max_loss: The limit on its held-out error, over the teacher's.
        directions: For each input column, 1 for increasing, −1 for decreasing, or 0.
        monotonic_inputs: The kernel inputs that hold the values of those columns.
    """

    center_count: int | None
    max_loss: float
    directions: np.ndarray
    monotonic_inputs: Sequence[MonotonicInput]

    def clip_inputs(self, X: np.ndarray) -> np.ndarray:
        """Return the kernel inputs `X` with the monotonic ones within their limits."""
        clipped = X.copy()
        for item in self.monotonic_inputs:
            clipped[:, item.column] = X[:, item.column].clip(*item.limits)
        return clipped


def exclude_fold(member: Member) -> Member:
    """Return `member`, solved again without the rows of its fold."""
    rows, _ = member.dataset.split_fold(member.fold)
    solver = Solver(choose_for_fit("auto", len(rows)), is_automatic=True)
    if member.family == ADDITIVE_FAMILY:
        solver = solver.adapt_to_low_rank(len(rows))
    dataset = member.dataset.select_rows(rows)
    sample = member.dataset.get_likelihood_sample(member.likelihood, member.fold)[rows]
    initial_latent = None
    if member.linearization:
        initial_latent = member.posterior.fitted_values[rows] + member.linearization.intercept
    posterior = solver.condition(
        member.kernel, member.likelihood, sample, initial_latent=initial_latent
    )
    solved = Member.from_posterior(posterior, dataset, member.family, member.fold)
    return replace(
        solved, weight=member.weight, mean_bounds=member.mean_bounds, mean_factor=member.mean_factor
    )


def predict_scores(members: Sequence[Member], X: np.ndarray) -> np.ndarray:
    """Return the weighted sum of the `members`' scores at the kernel inputs `X`."""
    return np.sum([member.weight * member.predict_scores(X) for member in members], axis=0)


@dataclass(frozen=True)
class Distillation:
    """The least-squares problem that makes a student follow a teacher.

    The student has the kernel and the link of `template`. It is fitted at the teacher's training
    rows, and at synthetic rows between them.

    Attributes:
        template: The member on which the student is modeled.
        problem: The teacher's latent values, less the `intercept`.
        intercept: The constant that the student's f has, of shape (targets,).
    """

    template: Member
    problem: CenterProblem | MonotonicProblem
    intercept: np.ndarray

    @classmethod
    def from_teacher(
        cls,
        teacher: Sequence[Member],
        template: Member,
        anonymized: AnonymizedRows,
        rows: np.ndarray,
        held_out_fold: int | None,
        spec: StudentSpec,
        rng: np.random.Generator,
    ) -> Self:
        """Return the distillation of a `teacher` that is solved on these `rows` of the dataset.

        `held_out_fold` is the fold that it has not seen, if there is one.
        """
        dataset = anonymized.dataset
        source_columns = dataset.sample.source_columns
        teacher_inputs = dataset.get_fold_sample(template.fold).X
        inputs = anonymized.compute_inputs(held_out_fold)
        donors = draw_donors(dataset, template.kernel, rows, SYNTHETIC_ROW_COUNT, rng)
        synthetic_inputs = mix_rows(inputs, donors, source_columns)
        synthetic_scores = predict_scores(teacher, mix_rows(teacher_inputs, donors, source_columns))
        sampled = rng.permutation(len(rows))[:_MAX_TRAINING_ROWS]
        X = np.vstack([synthetic_inputs, inputs[rows[sampled]]])
        scores = np.vstack([synthetic_scores, _predict_training_rows(teacher, sampled)])
        weights = np.append(np.ones(len(donors)), dataset.sample.weights[rows[sampled]])

        y, curvatures = _convert_to_latent(template, scores)
        weights *= curvatures
        kernel = _anonymize_kernel(template.kernel, anonymized)
        # Of a monotonic column's features, only the indicator of a missing value stays free.
        rules = np.array(anonymized.encoder.rules)[dataset.feature_scaler.active_columns]
        is_indicator = np.isin(rules, ["missing", "category"])
        kernel = drop_inputs(kernel, (spec.directions[source_columns] != 0) & ~is_indicator)
        intercept = np.zeros(y.shape[1])
        if template.linearization:
            intercept = np.average(y, axis=0, weights=weights)

        movable_inputs = np.flatnonzero(dataset.sample.numeric_mask & kernel.used).tolist()
        grids = {j: anonymized.input_grids[j] for j in movable_inputs}
        candidates = np.where(kernel.used, synthetic_inputs, 0)
        for j, grid in grids.items():
            candidates[:, j] = round_to_grid(candidates[:, j], grid)
        noise_variance = template.relative_noise_variance * kernel.variance * curvatures.mean()
        problem = CenterProblem(
            kernel=kernel,
            points=kernel.transform_inputs(X),
            y=y - intercept,
            weights=weights,
            ridge=_RIDGE_FRACTION * noise_variance,
            candidates=candidates,
            candidate_weights=np.where(find_copies(anonymized, donors), _COPY_WEIGHT, 1),
            grids=grids,
        )
        if spec.monotonic_inputs:
            inputs = spec.monotonic_inputs
            input_grids = [anonymized.input_grids[item.column] for item in inputs]
            problem = MonotonicProblem(problem, spec.clip_inputs(X), inputs, input_grids)
        return cls(template, problem, intercept)

    def predict_latent(self, fit: CenterFit, X: np.ndarray) -> np.ndarray:
        """Return the student's f at the kernel inputs `X`, of shape (rows, targets)."""
        points, centers = (fit.kernel.transform_inputs(rows) for rows in (X, fit.centers))
        return backends.multiply_gram(points, centers, fit.alpha) + self.intercept

    def convert_latent(self, latent: np.ndarray) -> np.ndarray:
        """Return the scores at these `latent` values of f."""
        if not self.template.linearization:
            return latent
        expected = self.template.likelihood.apply_inverse_link(latent)
        expected = expected.clip(*(self.template.mean_bounds or (None, None)))
        return self.template.dataset.target_scaler.transform(expected)


def _predict_training_rows(teacher: Sequence[Member], rows: np.ndarray) -> np.ndarray:
    """Return the `teacher`'s scores at these `rows` of its own dataset."""
    scores = []
    for member in teacher:
        if member.dataset.groups is None:
            member_scores = member.convert_means(member.posterior.fitted_values[rows])
        else:  # the fitted values include the random intercepts
            member_scores = member.predict_scores(member.posterior.rows.X[rows])
        scores.append(member.weight * member_scores)
    return np.sum(scores, axis=0)


def _convert_to_latent(template: Member, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of f that give these `scores`, and the factor on each row's weight."""
    likelihood = template.likelihood
    if likelihood.is_quadratic:
        return scores, np.ones(len(scores))
    scaler = template.dataset.target_scaler
    means = np.maximum(scaler.inverse_transform(scores), _MIN_MEAN_RATIO * scaler.center)
    if likelihood.has_log_link:  # these weights keep the total of the means
        return np.log(means), means[:, 0] / scaler.center
    means = np.minimum(means, 1 - _MIN_MEAN_RATIO)
    latent = likelihood.apply_link(means)
    return latent, likelihood.compute_working_response(means, latent).curvatures


def _anonymize_kernel(kernel: Kernel, anonymized: AnonymizedRows) -> Kernel:
    """Return `kernel` with its knots on the grids, and with no table of categories."""
    components = tuple(
        replace(
            component, warp=component.warp and anonymized.round_warp(component.warp), lookup=None
        )
        for component in kernel.components
    )
    return replace(kernel, components=components, group_weight=0.0)

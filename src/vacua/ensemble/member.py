"""One member of an ensemble: a likelihood, and the posterior at one local minimum of the kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from vacua.ensemble.dataset import Dataset
from vacua.kernels import Kernel
from vacua.learning.sample import TrainingSample
from vacua.likelihoods import Likelihood
from vacua.solvers import Expansion, Hyperparameters, Posterior, Solver
from vacua.solvers.variance import LocalStatistics

CONSTANT_FAMILY = "constant"
ADDITIVE_FAMILY = "additive"
_MIN_LOG_FRACTION = 0.25  # of the weight, from which the uncertainty is that of log y
_MAX_MEAN_RATIO = 1.25  # of a mean under the log link to the largest fitted one


class Linearization(NamedTuple):
    """The Gaussian approximation of a likelihood that a member's posterior is conditioned on.

    Attributes:
        targets: The working targets less the prior mean of f, of shape (rows, targets).
        weights: The working weights, of shape (rows,).
        intercept: The constant that f has beside the posterior mean, of shape (targets,).
    """

    targets: np.ndarray
    weights: np.ndarray
    intercept: np.ndarray


@dataclass(frozen=True)
class Member:
    """A posterior given all rows of `dataset`, whose hyperparameters were learned without `fold`.

    The fields are what a model file or a pickle holds. `posterior` is built from them on first use.

    Attributes:
        dataset: The rows that have this member's targets.
        hyperparameters: The kernel and the likelihood.
        expansion: The posterior mean, as sums of kernels centered at those rows.
        solver: The name of the solver that computed it.
        family: The name of the kernel family that was learned.
        fold: The fold that validates this member, which also selects its supervised features.
        weight: Its weight in the ensemble.
        linearization: That of a likelihood that is not quadratic, and otherwise None.
        mean_bounds: The lower and the upper limit of its predicted means, in the targets' units.
        mean_factor: The factor on those means that held-out rows ask for, under the log link.
    """

    dataset: Dataset
    hyperparameters: Hyperparameters
    expansion: Expansion
    solver: str
    family: str
    fold: int
    weight: float = 1.0
    linearization: Linearization | None = None
    mean_bounds: tuple[float, float] | None = None
    mean_factor: float = 1.0

    def __post_init__(self) -> None:
        row_count, target_count = self.dataset.y.shape
        center_indices, centers = self.expansion.center_indices, self.expansion.centers
        center_count = len(center_indices if centers is None else centers)
        has_shape = self.expansion.alpha.shape == (center_count, target_count)
        if not has_shape or not center_count or (center_indices >= row_count).any():
            raise ValueError("The coefficients do not match the training rows.")

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached posterior, which is several times as large as the fields."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_posterior(cls, posterior: Posterior, dataset: Dataset, family: str, fold: int) -> Self:
        """Return the member whose `posterior` was conditioned on `dataset` as `fold` sees it."""
        linearization = None
        if not posterior.hyperparameters.likelihood.is_quadratic:
            rows = posterior.rows
            linearization = Linearization(rows.y, rows.weights, np.asarray(posterior.intercept))
        return cls(
            dataset=dataset,
            hyperparameters=posterior.hyperparameters,
            expansion=posterior.expansion,
            solver=posterior.solver_name,
            family=family,
            fold=fold,
            linearization=linearization,
        )

    @classmethod
    def create_constant(cls, dataset: Dataset, likelihood: Likelihood, solver: str) -> Self:
        """Return a member that predicts the mean of `dataset`, labeled with the `solver` name."""
        column_count = len(dataset.feature_scaler.active_columns)
        return cls(
            dataset=dataset,
            hyperparameters=Hyperparameters.create_constant(
                column_count, likelihood.get_least_squares()
            ),
            expansion=Expansion(np.zeros(1, int), np.zeros((1, dataset.y.shape[1]))),
            solver=solver,
            family=CONSTANT_FAMILY,
            fold=0,
        )

    @property
    def kernel(self) -> Kernel:
        """The learned kernel."""
        return self.hyperparameters.kernel

    @property
    def likelihood(self) -> Likelihood:
        """The likelihood, with its learned noise variance."""
        return self.hyperparameters.likelihood

    @property
    def candidate(self) -> tuple[str, str]:
        """The names of its likelihood and its family. Members that share them share a weight."""
        return self.likelihood.name, self.family

    @property
    def relative_noise_variance(self) -> float:
        """The noise variance at weight 1 over k(x, x), at the likelihood's mean curvature."""
        ratio = self.likelihood.noise_variance / self.kernel.variance
        if not self.linearization:
            return ratio
        return ratio * self.dataset.sample.weights.sum() / self.linearization.weights.sum()

    @property
    def is_linear(self) -> bool:
        """Whether its scores are the posterior means themselves."""
        return not self.linearization and not self.mean_bounds

    @property
    def target_indices(self) -> np.ndarray:
        """The indices of its targets among the ensemble's."""
        return self.dataset.target_indices

    @cached_property
    def sample(self) -> TrainingSample:
        """The rows that the posterior is conditioned on, with y less the trend."""
        return self._fold_sample.subtract_trend(self.kernel)

    @cached_property
    def posterior(self) -> Posterior:
        """The posterior of f given all rows."""
        intercept = self.linearization.intercept if self.linearization else 0.0
        return Posterior(
            self.hyperparameters, self._fold_sample, self.expansion, self.solver, None, intercept
        )

    @cached_property
    def _fold_sample(self) -> TrainingSample:
        sample = self.dataset.get_fold_sample(self.fold)
        if not self.linearization:
            return sample
        return sample.replace_targets(self.linearization.targets, self.linearization.weights)

    def predict_scores(self, X: np.ndarray) -> np.ndarray:
        """Return the standardized expected targets at kernel inputs `X`, as (rows, its targets)."""
        return self.convert_means(self.posterior.predict_mean(X))

    def convert_means(self, means: np.ndarray) -> np.ndarray:
        """Return the scores at these posterior `means`, whose last axis is that of its targets."""
        if self.is_linear:
            return means
        expected = self._compute_expected_targets(means)
        if self.mean_bounds:
            expected = expected.clip(*self.mean_bounds)
        return self.dataset.target_scaler.transform(expected)

    def apply_chain_rule(self, X: np.ndarray, score_weights: np.ndarray) -> np.ndarray:
        """Return the gradient of Σ `score_weights` · scores in the posterior means at `X`."""
        if self.is_linear:
            return score_weights
        means = self.posterior.predict_mean(X)
        if self.mean_bounds:
            expected = self._compute_expected_targets(means)
            score_weights = np.where(expected == expected.clip(*self.mean_bounds), score_weights, 0)
        if not self.linearization:
            return score_weights
        target_weights = self.mean_factor * score_weights / self.dataset.target_scaler.scale
        return self.likelihood.multiply_jacobian(
            means + self.linearization.intercept, target_weights
        )

    def _compute_expected_targets(self, means: np.ndarray) -> np.ndarray:
        if not self.linearization:
            return self.dataset.target_scaler.inverse_transform(means)
        latent = means + self.linearization.intercept
        return self.mean_factor * self.likelihood.apply_inverse_link(latent)

    def add_rows(
        self, hyperparameters: Hyperparameters, dataset: Dataset, row_indices: np.ndarray
    ) -> Self | None:
        """Return the member for a larger `dataset`, or None, as `Posterior.add_rows` does."""
        hyperparameters = _attach_embedding(hyperparameters, dataset, self.fold)
        rows = dataset.get_fold_sample(self.fold)
        posterior = self.posterior.add_rows(hyperparameters, rows, row_indices)
        if posterior is None:
            return None
        return replace(
            self, dataset=dataset, hyperparameters=hyperparameters, expansion=posterior.expansion
        )


def select_variance_members(members: Sequence[Member]) -> list[Member]:
    """Return those of one group's `members` whose posterior variances describe its uncertainty.

    Variances under different links have different units, so they all share one likelihood. It is
    least squares, unless the log link has a substantial weight or no other member exists.
    """
    quadratic = [member for member in members if member.likelihood.is_quadratic]
    linked = [member for member in members if not member.likelihood.is_quadratic]
    log_weight = sum(member.weight for member in linked if member.likelihood.has_log_link)
    total_weight = sum(member.weight for member in members)
    return linked if not quadratic or log_weight > _MIN_LOG_FRACTION * total_weight else quadratic


class FoldResult(NamedTuple):
    """A member, the rows of its fold, and its `scores` there when it is solved without them."""

    member: Member
    held_out_rows: np.ndarray
    scores: np.ndarray


def condition_member(
    solver: Solver,
    hyperparameters: Hyperparameters,
    dataset: Dataset,
    family: str,
    fold: int,
    report_progress: Callable[[float], Any] = lambda fraction: None,
    initial_latent: np.ndarray | None = None,
) -> FoldResult:
    """Return the member with these `hyperparameters`, and its predictions for its `fold`.

    `family` names the kernel family. The last two arguments are those of `Solver.condition`.
    """
    hyperparameters = _attach_embedding(hyperparameters, dataset, fold)
    training_rows, held_out_rows = dataset.split_fold(fold)
    if family == ADDITIVE_FAMILY:
        solver = solver.adapt_to_low_rank(len(dataset.X))
    posterior = solver.condition(
        hyperparameters.kernel,
        hyperparameters.likelihood,
        dataset.get_likelihood_sample(hyperparameters.likelihood, fold),
        held_out_rows=held_out_rows if len(training_rows) else None,  # format 1 has no folds
        report_progress=report_progress,
        initial_latent=initial_latent,
    )
    assert posterior.held_out_scores is not None
    member = Member.from_posterior(posterior, dataset, family, fold)
    if member.likelihood.has_log_link:
        member = replace(member, mean_bounds=(0.0, _find_max_mean(posterior)))
    return FoldResult(member, held_out_rows, member.convert_means(posterior.held_out_scores))


def _find_max_mean(posterior: Posterior) -> float:
    """Return a limit on exp(f), which magnifies any overshoot at an unusual row."""
    return float(_MAX_MEAN_RATIO * np.exp((posterior.fitted_values + posterior.intercept).max()))


def _attach_embedding(
    hyperparameters: Hyperparameters, dataset: Dataset, fold: int
) -> Hyperparameters:
    kernel = hyperparameters.kernel.replace_lookup(dataset.build_embedding(fold))
    return Hyperparameters(kernel, hyperparameters.likelihood)


def average_local_statistics(members: Sequence[Member], X: np.ndarray) -> LocalStatistics:
    """Return the weighted mean of the `members`' statistics at the kernel inputs `X`."""
    statistics = [member.posterior.predict_local_statistics(X) for member in members]
    weights = [member.weight for member in members]
    by_field = zip(*statistics, strict=True)
    return LocalStatistics._make(np.average(values, axis=0, weights=weights) for values in by_field)

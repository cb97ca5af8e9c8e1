"""The single-metric kernel family, named "plain": the paper's kernel, by marginal likelihood.

The kernel is one smooth profile under one metric. The candidate metrics are "dense", with a scale
for every column under a tight prior, "diagonal" on a few variables, and "low rank", with a few
directions among them. A variable or a direction is kept only if it lowers the negative log marginal
likelihood by more than its complexity penalty.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from vacua.kernels import Component, Profile, Term
from vacua.learning import config, objectives, scores
from vacua.learning.batch_sampler import split_into_blocks
from vacua.learning.budget import Budget
from vacua.learning.components import TrainableComponent
from vacua.learning.config import ParameterPrior
from vacua.learning.metric_pruning import prune_directions, prune_variables, replace_projection
from vacua.learning.principal_axes import find_principal_axes, project_sample
from vacua.learning.sample import TrainingContext
from vacua.learning.trainer import KernelTrainer
from vacua.solvers.base import FLOAT32_JITTER
from vacua.solvers.hyperparameters import Hyperparameters

_MAX_PRUNING_ROUNDS = 4
_AXES_SUFFIX = " on axes"  # It ends the name of a component that was learned on principal axes.


class _ScoredFit(NamedTuple):
    """Hyperparameters in the coordinates of a `search`, with their penalized `score`."""

    score: float
    search: _MetricSearch
    hyperparameters: Hyperparameters


def learn_single_metric_kernel(
    context: TrainingContext, profile: Profile | None = None, lam: float | None = None
) -> Iterator[Hyperparameters]:
    """Fit each kind of metric roughly, refine the competitive ones, and select the best.

    Args:
        context: The sample and the configuration. With a `reference_metric`, only that kind of
            metric is fitted, if it applies to the sample.
        profile: The radial profile, or None to choose between a Sobolev and a Gaussian one.
        lam: The paper's λ, or None to learn the noise variance.

    Yields:
        The best initial fit, and then the final one. The component is named after its metric.
    """
    budget = context.budget
    searches = [_MetricSearch(context, profile, lam)]
    axes = find_principal_axes(context.sample)
    if axes is not None:
        projected_context = replace(context, sample=project_sample(context.sample, axes))
        searches.append(_MetricSearch(projected_context, profile, lam, axes))

    initial_fits = [
        _ScoredFit(search.compute_score(hyperparameters), search, hyperparameters)
        for search in searches
        for hyperparameters in search.generate_initial_fits(budget.allocate(0, 0.5))
    ]
    if not initial_fits:  # The reference metric does not apply to this sample.
        yield from learn_single_metric_kernel(replace(context, reference_metric=None), profile, lam)
        return
    initial_fits.sort(key=lambda fit: fit.score)
    best = initial_fits[0]
    yield best.search.map_to_columns(best.hyperparameters)

    # With little noise, an initial score says little about the refined one, so all are refined.
    max_score = np.inf
    if best.search.compute_relative_error(best.hyperparameters) > config.MAX_LOW_NOISE_ERROR:
        max_score = best.score + best.search.row_count * config.REFINEMENT_MARGIN
    for fit in initial_fits:
        is_dense = fit.hyperparameters.components[0].name == "dense"
        if not is_dense and fit.score < max_score and budget.elapsed_fraction < 1:
            refined = fit.search.refine_fit(fit.hyperparameters, budget.allocate(0.5, 1))
            score = fit.search.compute_score(refined)
            if score < best.score:
                best = _ScoredFit(score, fit.search, refined)
    yield best.search.map_to_columns(best.hyperparameters)


def count_metric_parameters(column_count: int, rank: int) -> int:
    """Return the dimension of the set of metrics of this `rank` on `column_count` columns."""
    return rank * column_count - rank * (rank - 1) // 2


def _count_component_parameters(component: Component) -> int:
    column_count = int(np.count_nonzero(component.reach))
    if len(component.U):
        return count_metric_parameters(column_count, len(component.U))
    return column_count


def _is_constant(component: Component) -> bool:
    return not len(component.U) and not component.scales.any()


@dataclass
class _MetricSearch:
    """The search for the best metric in one coordinate system.

    If there are `axes`, (axes, d), the context's sample holds the projections on them.
    """

    context: TrainingContext
    profile: Profile | None
    lam: float | None
    axes: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.sample = self.context.sample
        self.blocks = split_into_blocks(
            len(self.sample), config.MAX_BLOCK_SIZE, config.MAX_BLOCK_COUNT
        )
        self.row_count = sum(len(rows) for rows in self.blocks)
        # Rows that tie in both the target and the selected variables would drive the noise to 0.
        self.tie_jitter = 0.0
        if not self.lam:
            self.tie_jitter = config.TIED_TARGET_JITTER * self._compute_tie_fraction() ** 2

    def _compute_tie_fraction(self) -> float:
        """Return the fraction of pairs of rows that have equal targets, or 1 for classes."""
        if self.context.likelihood.has_tied_targets:
            return 1.0
        _, counts = np.unique(self.sample.y[: self.row_count], axis=0, return_counts=True)
        return counts @ (counts - 1) / self.row_count**2

    def map_to_columns(self, fit: Hyperparameters) -> Hyperparameters:
        """Return `fit` with its metric expressed in the original columns instead of the axes."""
        if self.axes is None:
            return fit
        component = fit.components[0]
        U = np.vstack([np.diag(component.scales)[component.scales > 0], component.U])
        return replace_projection(fit, U @ self.axes, component.name + _AXES_SUFFIX)

    def compute_loss(self, fit: Hyperparameters) -> float:
        """Return the negative log marginal likelihood of `fit` on the blocks, in nats."""
        return scores.compute_marginal_likelihood_loss(fit, self.sample, self.blocks)

    def compute_score(self, fit: Hyperparameters) -> float:
        """Return the loss of `fit` plus its complexity penalty, in nats."""
        return self.compute_loss(fit) + self.compute_penalty(fit)

    def compute_penalty(self, fit: Hyperparameters) -> float:
        """Return the complexity penalty of `fit`, in nats.

        The penalty is ½ log n per parameter, plus the code length of the selected variables. For a
        dense metric, it grows with the variance of the log scales instead.
        """
        component = fit.components[0]
        source_columns = self.sample.source_columns
        variable_count = len(np.unique(source_columns))
        if component.name == "dense":
            squared_deviations = variable_count * np.log(component.scales).var()
            penalty = np.log(self.row_count) + squared_deviations * config.DENSE_SCALE_PENALTY
        else:
            selected_count = len(np.unique(source_columns[component.reach > 0]))
            parameter_count = _count_component_parameters(component)
            if selected_count:
                parameter_count += 2  # The component's weight and the noise variance.
            selection_penalty = selected_count * np.log(max(variable_count / 2, 1))
            penalty = parameter_count * np.log(self.row_count) / 2 + selection_penalty
        return float(penalty)

    def compute_relative_error(self, fit: Hyperparameters) -> float:
        """Return the leave-one-out mean squared error of `fit`, over the target's variance."""
        residuals = scores.compute_loo_residuals(fit, self.sample, self.blocks[:1])
        return float(np.mean(residuals**2) / np.mean(self.sample.y**2))

    def generate_initial_fits(self, budget: Budget) -> Iterator[Hyperparameters]:
        """Yield a rough fit of each applicable kind of metric, within `budget`."""
        n, d = self.sample.X.shape
        kinds = self._get_metric_kinds()
        if "dense" in kinds:
            trainer = self._create_diagonal_trainer("dense", config.DENSE_SCALE_PRIOR, 0.3)
            blocks = split_into_blocks(n, config.BASE_BATCH_SIZE, max_block_count=3)
            trainer.run_lbfgs(config.MAX_DENSE_EVALUATIONS, blocks)
            yield trainer.build_hyperparameters()
        if "diagonal" not in kinds and "low rank" not in kinds:
            return

        trainer = self._create_diagonal_trainer(
            "diagonal", config.WEAK_SCALE_PRIOR, config.INITIAL_NOISE_VARIANCE
        )
        trainer.run_adam(config.INITIAL_FIT_STEPS, budget.allocate(0, 0.5))
        unpruned = trainer.build_hyperparameters()
        pruned = self._prune_variables(unpruned)
        # A diagonal metric underrates the variables of a rotated target, so if there are enough
        # rows, the low-rank metric starts from all of them.
        keeps_all_variables = n >= 15 * d and d <= config.MAX_FULL_METRIC_COLUMNS
        scales = (unpruned if keeps_all_variables else pruned).components[0].scales
        columns = np.flatnonzero(scales * self.sample.numeric_mask)
        fits_low_rank = "low rank" in kinds and 1 < len(columns) <= config.MAX_FULL_METRIC_COLUMNS
        if "diagonal" in kinds or not fits_low_rank:
            yield pruned
        if fits_low_rank:
            U = np.zeros((len(columns), d))
            U[np.arange(len(columns)), columns] = np.maximum(scales[columns], scales.max() / 5)
            trainer = self._resume_training(replace_projection(unpruned, U), FLOAT32_JITTER)
            trainer.run_adam(config.REFINEMENT_STEPS, budget.allocate(0.5, 1))
            low_rank = self._prune_directions(trainer.build_hyperparameters(), refits=False)
            yield self._prune_variables(low_rank)

    def _get_metric_kinds(self) -> list[str]:
        kinds = ["diagonal"]
        if len(self.sample) <= config.MAX_FULL_BATCH_ROWS:
            kinds.append("dense")
        if not self.context.likelihood.has_tied_targets:  # A free metric overfits classes.
            kinds.append("low rank")
        if not self.context.reference_metric:
            return kinds
        suffix = "" if self.axes is None else _AXES_SUFFIX
        return [kind for kind in kinds if kind + suffix == self.context.reference_metric]

    def refine_fit(self, fit: Hyperparameters, budget: Budget) -> Hyperparameters:
        """Converge and prune `fit` within `budget`, and try extensions if there is little noise."""
        fit = self._optimize_and_prune(fit, budget)
        if _is_constant(fit.components[0]):
            return fit
        is_noisy = self.compute_relative_error(fit) > config.MAX_LOW_NOISE_ERROR
        if is_noisy or budget.elapsed_fraction >= 1:
            return fit
        if self.profile is None:
            fit = self._try_gaussian_profile(fit, budget)
        if len(fit.components[0].U) or len(self.sample) > config.MAX_FULL_BATCH_ROWS:
            return fit
        return self._try_all_variables(fit, budget)

    def _try_gaussian_profile(self, fit: Hyperparameters, budget: Budget) -> Hyperparameters:
        """Switch to the smoother Gaussian profile if it lowers the score by more than a penalty."""
        component = fit.components[0]
        term = component.term._replace(profile=config.MATCHED_GAUSSIAN)
        candidate = self._optimize_fit(fit.replace_components(replace(component, term=term)))
        if self.compute_score(candidate) + config.GAUSSIAN_PROFILE_PENALTY < self.compute_score(
            fit
        ):
            return self._optimize_and_prune(candidate, budget)
        return fit

    def _try_all_variables(self, fit: Hyperparameters, budget: Budget) -> Hyperparameters:
        """Restore the pruned variables, as one too weak for the initial fit may now be detected."""
        component = fit.components[0]
        if self.sample.X.shape[1] > config.MAX_FULL_METRIC_COLUMNS or component.scales.all():
            return fit
        scales = np.maximum(component.scales, component.scales.max() / 50)
        candidate = self._optimize_fit(fit.replace_components(replace(component, scales=scales)))
        return min(fit, self._optimize_and_prune(candidate, budget), key=self.compute_score)

    def _optimize_and_prune(self, fit: Hyperparameters, budget: Budget) -> Hyperparameters:
        """Alternate between optimization and pruning until pruning removes no parameter."""
        for _ in range(_MAX_PRUNING_ROUNDS):
            fit = self._optimize_fit(fit)
            pruned = self._prune_variables(self._prune_directions(fit, refits=True))
            parameter_count = _count_component_parameters(fit.components[0])
            is_unchanged = _count_component_parameters(pruned.components[0]) == parameter_count
            if is_unchanged or budget.elapsed_fraction >= 1:
                break
            fit = pruned
        return fit

    def _optimize_fit(self, fit: Hyperparameters) -> Hyperparameters:
        """Continue training `fit`: by L-BFGS on a small sample, and otherwise by Adam."""
        if _is_constant(fit.components[0]):
            return fit
        trainer = self._resume_training(fit, self.context.min_jitter)
        if len(self.sample) <= config.MAX_FULL_BATCH_ROWS:
            trainer.run_lbfgs(config.MAX_LBFGS_EVALUATIONS, self.blocks)
        else:
            trainer.run_adam(config.REFINEMENT_STEPS, Budget(), span=(0.4, 1))
        return trainer.build_hyperparameters()

    def _prune_variables(self, fit: Hyperparameters) -> Hyperparameters:
        return prune_variables(
            fit, self.sample.source_columns, self.compute_loss, self.compute_penalty
        )

    def _prune_directions(self, fit: Hyperparameters, refits: bool) -> Hyperparameters:
        return prune_directions(
            fit,
            block=self.sample[self.blocks[0]],
            compute_score=self.compute_score,
            refit=self._optimize_fit if refits else None,
            max_refit_gap=self.row_count,
        )

    def _create_diagonal_trainer(
        self, name: str, prior: ParameterPrior, noise_variance: float
    ) -> KernelTrainer:
        """Return a trainer for a new diagonal metric whose log scales have this `prior`."""
        initializer = config.SMOOTH_COMPONENT
        if self.profile is not None:
            initializer = initializer._replace(term=Term(self.profile))
        component = TrainableComponent.create_diagonal(self.sample, initializer, prior=prior)
        component.name = name
        return KernelTrainer(
            context=self.context,
            components=[component],
            objective=objectives.MARGINAL_LIKELIHOOD,
            lam=self.lam,
            noise=noise_variance,
            jitter=max(FLOAT32_JITTER, self.tie_jitter),
        )

    def _resume_training(self, fit: Hyperparameters, min_jitter: float) -> KernelTrainer:
        """Return a trainer that starts at `fit`. A decrease in jitter is added to the noise."""
        kernel = fit.kernel
        component = TrainableComponent.from_component(fit.components[0], self.sample.source_columns)
        jitter = max(min_jitter, self.tie_jitter)
        return KernelTrainer(
            context=self.context,
            components=[component],
            objective=objectives.MARGINAL_LIKELIHOOD,
            lam=self.lam,
            noise=fit.noise_variance + max(kernel.jitter - jitter, 0) * kernel.variance,
            jitter=jitter,
            group_weight=kernel.group_weight,
        )

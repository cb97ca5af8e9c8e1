"""Minimizing an objective over the parameters of a sum of kernel components, on batches.

A batch of b rows costs one Cholesky factorization and O(b²d) more, whatever the size of the sample.
Gradients come from the first variation and the chain rule, with no automatic differentiation.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vacua.backends import Points
from vacua.backends.batch_step import BatchObjective, run_steps
from vacua.kernels import Kernel
from vacua.kernels.kernel import make_group_component
from vacua.learning import config, objectives
from vacua.learning.batch_sampler import compute_residual_weights, draw_batches
from vacua.learning.budget import Budget
from vacua.learning.component_buffers import ComponentBuffers
from vacua.learning.components import TrainableComponent
from vacua.learning.parameters import Parameter, ParameterVector
from vacua.learning.sample import TrainingContext
from vacua.learning.workspace import BatchGradients, BatchWorkspace
from vacua.solvers.base import FLOAT32_JITTER, run_with_float64_fallback, select_factorization_dtype
from vacua.solvers.cholesky import require_positive_definite
from vacua.solvers.hyperparameters import Hyperparameters

_LBFGS_TOLERANCE = 0.1  # nats


def _compute_mean(values: Sequence[Any]) -> Any:
    """Return the mean of a few numbers or arrays, without the overhead of `np.mean`."""
    return sum(values[1:], values[0]) / len(values)


@dataclass
class KernelTrainer:
    """The optimizer state of one kernel, with its noise variance and its random intercept.

    Attributes:
        context: The sample, the random generator and the configuration.
        components: The trainable components. Replace them through `set_components`.
        objective: The objective to minimize.
        lam: The paper's λ, which fixes row i's noise variance at λ/p_i for a kernel scaled to
            k(x, x) = 1. With None the noise variance is learned, except under the paper's
            objective, which cannot learn it and takes bλ = 1 on a batch of b rows.
        noise: The initial noise variance, if it is learned.
        jitter: The variance added to every row's noise, as a fraction of k(x, x).
        group_weight: The initial variance of the groups' random intercept, or 0 for the default.
        uses_neighbor_groups: Whether batches contain groups of nearest neighbors.
        prior_weight: The factor on every parameter's negative log prior.
        batch_size: The number of rows in a stochastic batch.
        dtype: The precision of the factorizations. By default it follows the noise level.
    """

    context: TrainingContext
    components: list[TrainableComponent]
    objective: BatchObjective
    lam: float | None = None
    noise: float = config.INITIAL_NOISE_VARIANCE
    jitter: float = FLOAT32_JITTER
    group_weight: float = 0.0
    uses_neighbor_groups: bool = False
    prior_weight: float = 1.0
    batch_size: int = config.BASE_BATCH_SIZE
    dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        self.sample = self.context.sample
        self._X = np.ascontiguousarray(self.sample.X, float)
        self._has_paper_objective = self.objective is objectives.PAPER_OBJECTIVE
        self._learns_noise = self.lam is None and not self._has_paper_objective
        self._learns_groups = self._learns_noise and self.sample.groups is not None

        self.log_noise_variance = Parameter(np.log(max(self.noise, 1e-300)), config.NOISE_PRIOR)
        group_weight = self.group_weight or config.INITIAL_GROUP_VARIANCE
        self._log_group_weight = Parameter(np.log(group_weight), config.WEIGHT_PRIOR)

        self._batches_per_step = self.context.config.compute_batches_per_step(
            self.context.member_count
        )
        self._batch_queue: list[np.ndarray] = []
        self._completed_steps = 0
        self.set_components(self.components)

    @property
    def parameters(self) -> list[Parameter]:
        """All trainable parameters, in the order of `parameter_vector`."""
        parameters = []
        if self._learns_noise:
            parameters.append(self.log_noise_variance)
        if self._learns_groups:
            parameters.append(self._log_group_weight)
        for component in self.components:
            parameters += component.parameters
        return parameters

    def set_components(self, components: list[TrainableComponent]) -> None:
        """Continue training with `components`, whose parameters keep their optimizer state.

        Call this also after a change to the columns that a component uses.
        """
        self.components = components
        self.parameter_vector = ParameterVector(self.parameters)
        self._buffers = ComponentBuffers(components)
        self._workspaces: dict[tuple[int, int, DTypeLike], BatchWorkspace] = {}

    def build_hyperparameters(self) -> Hyperparameters:
        """Return the kernel and the likelihood at the current parameter values."""
        components = self._buffers.copy_components()
        kernel_variance = float(self._buffers.weights.sum())
        noise_variance = self._compute_noise_variance(kernel_variance, self.context.total_weight)
        group_weight = float(np.exp(self._log_group_weight.value)) if self._learns_groups else 0.0
        return Hyperparameters(
            kernel=Kernel(components, jitter=self.jitter, group_weight=group_weight),
            likelihood=replace(self.context.likelihood, noise_variance=noise_variance),
        )

    def transform_sample(self) -> Points:
        """Return the float32 features of the whole sample under the current kernel."""
        return Points.from_components(self._buffers.copy_components(), self.sample.X, np.float32)

    def run_adam(
        self, step_count: float, budget: Budget, span: tuple[float, float] = (0, 1)
    ) -> None:
        """Run one part of a schedule of Adam steps on stochastic batches.

        The learning rate is constant for the first 39% of the schedule, and then decays linearly
        to 3% of its initial value.

        Args:
            step_count: The number of steps in the whole schedule.
            budget: The time limit and the progress reporting of this part.
            span: The fractions of the schedule at which this part starts and stops.
        """
        start, stop = span
        position_weights: np.ndarray | float = 1.0
        if self._draws_neighbor_groups:
            position_weights = compute_residual_weights(config.TRAINING_BATCHES, self.batch_size)
        self._batch_queue.clear()
        for fraction in budget.iterate_steps(step_count * (stop - start)):
            progress = start + fraction * (stop - start)
            # The kernel changes fastest at first, so the neighbor groups are redrawn sooner.
            batches = self._take_batches(prefetch_steps=15 if progress < 0.15 else 45)
            self.evaluate_objective(batches, len(self.sample), position_weights)
            self._completed_steps += 1
            rate_multiplier = min(1, 0.03 + 1.6 * (1 - progress))
            self.parameter_vector.apply_adam_step(rate_multiplier, self._completed_steps)

    def run_lbfgs(self, max_evaluations: int, batches: Sequence[np.ndarray]) -> None:
        """Minimize the objective on fixed `batches`, to 0.1 nats or for `max_evaluations`."""
        row_count = sum(len(rows) for rows in batches)

        def evaluate_in_nats() -> float:
            return row_count * self.evaluate_objective(batches, row_count)

        self.parameter_vector.minimize_lbfgs(evaluate_in_nats, max_evaluations, _LBFGS_TOLERANCE)

    def evaluate_objective(
        self,
        batches: Sequence[np.ndarray],
        row_count: int,
        position_weights: np.ndarray | float = 1.0,
    ) -> float:
        """Evaluate the penalized objective, and set the gradient of every parameter.

        Args:
            batches: Arrays of row indices into the sample.
            row_count: The number of rows over which the negative log prior is spread.
            position_weights: The factor on the residual weight at each position of a batch.

        Returns:
            The mean loss of the batches, plus the negative log prior per row.
        """
        self._buffers.update_buffers()
        weights = self._buffers.weights
        if self._learns_groups:
            weights = np.append(weights, np.exp(self._log_group_weight.value))
        kernel_variance = sum(weights.tolist())
        results = [
            self._add_variance_dependence(workspace.get_gradients(), weights, kernel_variance)
            for workspace in self._run_batches(batches, weights, kernel_variance, position_weights)
        ]

        log_weight_gradients = _compute_mean([result.log_weights for result in results])
        self.log_noise_variance.gradient = _compute_mean([result.log_noise for result in results])
        if self._learns_groups:
            self._log_group_weight.gradient = log_weight_gradients[-1]
        array_gradients = [result.component_arrays for result in results]
        self._buffers.backpropagate_gradients(log_weight_gradients, array_gradients)

        loss = float(_compute_mean([result.loss for result in results]))
        prior_weight = self.prior_weight / (row_count * self.sample.effective_target_count)
        return loss + self.parameter_vector.add_prior(prior_weight)

    @property
    def _draws_neighbor_groups(self) -> bool:
        """Whether batches contain neighbor groups. On few rows, random batches have neighbors."""
        return self.uses_neighbor_groups and len(self.sample) > 2 * self.batch_size

    def _take_batches(self, prefetch_steps: int) -> list[np.ndarray]:
        """Return one step's batches, from a queue that is refilled for `prefetch_steps` steps."""
        row_count = len(self.sample)
        if row_count <= 1.25 * self.batch_size:
            return [np.arange(row_count)]
        if not self._batch_queue:
            self._batch_queue = draw_batches(
                row_count=row_count,
                points=self.transform_sample() if self._draws_neighbor_groups else None,
                composition=config.TRAINING_BATCHES,
                batch_size=self.batch_size,
                batch_count=self._batches_per_step * prefetch_steps,
                rng=self.context.rng,
            )
        return [self._batch_queue.pop() for _ in range(self._batches_per_step)]

    def _compute_noise_variance(self, kernel_variance: float, total_weight: float) -> float:
        """Return the noise variance at weight 1, among rows whose weights sum to `total_weight`."""
        if self._learns_noise:
            return float(np.exp(self.log_noise_variance.value))
        if self.lam:
            return kernel_variance * (self.lam * total_weight)
        return kernel_variance

    def _run_batches(
        self,
        batches: Sequence[np.ndarray],
        weights: np.ndarray,
        kernel_variance: float,
        position_weights: np.ndarray | float,
    ) -> list[BatchWorkspace]:
        """Evaluate the batches in sufficient precision, and return their workspaces."""
        noise_variances = []
        min_row_noise = np.inf
        for rows in batches:
            row_weights = self.sample.weights[rows]
            # The paper's objective treats each batch as the whole problem.
            total_weight = (
                row_weights.sum() if self._has_paper_objective else self.context.total_weight
            )
            noise_variance = self._compute_noise_variance(kernel_variance, total_weight)
            noise_variances.append(noise_variance)
            min_row_noise = min(min_row_noise, noise_variance / row_weights.max())
        jitter_variance = self.jitter * kernel_variance

        def run_in_dtype(dtype: DTypeLike) -> list[BatchWorkspace]:
            workspaces = []
            for slot, (rows, noise_variance) in enumerate(
                zip(batches, noise_variances, strict=True)
            ):
                workspace = self._get_workspace(slot, len(rows), dtype)
                workspace.load_batch(
                    rows, weights, noise_variance, jitter_variance, position_weights
                )
                workspaces.append(workspace)
            with require_positive_definite():
                run_steps([workspace.step for workspace in workspaces])
            return workspaces

        if self.dtype is not None:
            return run_in_dtype(self.dtype)
        dtype = select_factorization_dtype(self.jitter, min_row_noise / kernel_variance)
        return run_with_float64_fallback(run_in_dtype, dtype)

    def _get_workspace(self, slot: int, batch_size: int, dtype: DTypeLike) -> BatchWorkspace:
        """Return a cached workspace. Each batch of a step has a `slot`, so they run in parallel."""
        key = slot, batch_size, dtype
        if key not in self._workspaces:
            self._workspaces[key] = self._create_workspace(batch_size, dtype)
        return self._workspaces[key]

    def _create_workspace(self, batch_size: int, dtype: DTypeLike) -> BatchWorkspace:
        no_positions = np.zeros((0, 0))
        components = list(self._buffers.components)
        sources = [
            (self._X, component.warp.grid.positions if component.warp else no_positions)
            for component in self.components
        ]
        if self._learns_groups and self.sample.groups is not None:
            components.append(make_group_component(1.0))
            sources.append((self.sample.groups[:, None].astype(float), no_positions))
        return BatchWorkspace(
            sample=self.sample,
            components=components,
            sources=sources,
            objective=self.objective,
            pools_targets=self.context.likelihood.pools_targets,
            batch_size=batch_size,
            dtype=dtype,
        )

    def _add_variance_dependence(
        self, gradients: BatchGradients, weights: np.ndarray, kernel_variance: float
    ) -> BatchGradients:
        """Add the terms that depend on the component `weights` through k(x, x), their sum.

        These are the jitter, a noise variance that is not learned, and the normalization of J.
        """
        loss = gradients.loss
        log_variance_gradient = gradients.log_jitter
        if not self._learns_noise:
            log_variance_gradient += gradients.log_noise
        if self._has_paper_objective:
            loss += np.log(kernel_variance) / 2
            log_variance_gradient += 0.5
        log_weights = gradients.log_weights + log_variance_gradient / kernel_variance * weights
        return gradients._replace(loss=loss, log_weights=log_weights)

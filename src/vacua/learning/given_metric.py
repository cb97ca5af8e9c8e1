"""The kernel family named "given", whose profiles and form of metric the user specifies."""

from collections.abc import Iterator

import numpy as np

from vacua.kernels import Component, Profile, Term
from vacua.learning import config, objectives
from vacua.learning.components import TrainableComponent
from vacua.learning.config import ComponentInitializer
from vacua.learning.sample import TrainingContext, TrainingSample
from vacua.learning.trainer import KernelTrainer
from vacua.solvers.hyperparameters import Hyperparameters

# "auto", "scalar", "diagonal", "full", a rank, or a fixed projection U of shape (rank, d).
type MetricOption = str | int | np.ndarray

_SUBSPACE_ITERATIONS = 6
_SUBSPACE_OVERSAMPLING = 8


def learn_given_metric_kernel(
    context: TrainingContext,
    metric: MetricOption,
    profiles: tuple[Profile, ...],
    criterion: str,
    lam: float | None,
) -> Iterator[Hyperparameters]:
    """Learn one unwarped component for each profile, with no pruning.

    Args:
        context: The sample and the configuration.
        metric: The form of every component's metric, other than "auto".
        profiles: The radial profiles. Each starts at a third of the previous one's length scale.
        criterion: A key of `objectives.OBJECTIVES`.
        lam: The paper's λ, or None to learn the noise variance.

    Yields:
        The final hyperparameters, with no initial fit before them.
    """
    budget = context.budget
    row_count = len(context.sample)
    components = []
    for k, profile in enumerate(profiles):
        term = Term(profile, weight=1 / len(profiles))
        initializer = ComponentInitializer(term, typical_distance=2.0 * 3**k)
        components.append(_create_component(context, initializer, metric))
    jitter = 0.0 if lam else context.min_jitter
    trainer = KernelTrainer(
        context=context,
        components=components,
        objective=objectives.OBJECTIVES[criterion],
        lam=lam,
        jitter=jitter,
        uses_neighbor_groups=objectives.supports_neighbor_groups(criterion, context.likelihood),
    )

    is_fully_specified = isinstance(metric, np.ndarray) and lam and len(profiles) == 1
    if not is_fully_specified:
        trainer.run_adam(config.GIVEN_KERNEL_STEPS, budget.allocate(0, 0.2), span=(0, 0.25))
        trainer.run_adam(config.GIVEN_KERNEL_STEPS, budget.allocate(0.2, 0.8), span=(0.25, 1))
        is_single_block = row_count <= config.MAX_BLOCK_SIZE
        if is_single_block and criterion == "evidence" and budget.elapsed_fraction < 1:
            trainer.run_lbfgs(config.MAX_LBFGS_EVALUATIONS, [np.arange(row_count)])

    if criterion == "J" and lam is None:
        # On a sample, J determines neither λ nor the global scale. The leave-one-out loss does.
        for component in components:
            component.freeze_metric(freeze_global_scale=False)
        trainer = KernelTrainer(
            context=context,
            components=components,
            objective=objectives.LEAVE_ONE_OUT,
            jitter=jitter,
            uses_neighbor_groups=True,
        )
        trainer.run_adam(config.REFINEMENT_STEPS, budget.allocate(0.8, 1))
    yield trainer.build_hyperparameters()


def _create_component(
    context: TrainingContext, initializer: ComponentInitializer, metric: MetricOption
) -> TrainableComponent:
    sample = context.sample
    if isinstance(metric, np.ndarray):
        return TrainableComponent.create_fixed(initializer.term, metric)
    if metric == "full":
        return TrainableComponent.create_full(sample, initializer, context.rng)
    if isinstance(metric, str):
        prior = config.SCALE_PRIOR if metric == "diagonal" else None
        return TrainableComponent.create_diagonal(sample, initializer, prior=prior)
    rank = metric
    directions = _estimate_directions(sample, rank, context.rng)
    U = directions * initializer.typical_distance / np.sqrt(rank) / 2
    component = Component(initializer.term, scales=np.zeros(U.shape[1]), U=U)
    return TrainableComponent.from_component(component, sample.source_columns)


def _estimate_directions(sample: TrainingSample, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Return orthonormal rows, (rank, d), along which y varies linearly or quadratically.

    This is subspace iteration on BBᵀ + H²/2, where B = Xᵀy and H = Xᵀ diag(y₀) X.
    """
    X = sample.X[:5000]
    y = sample.y[:5000]
    d = X.shape[1]
    first_target = y[:, :1]
    B = X.T @ y
    basis = rng.normal(size=(d, min(rank + _SUBSPACE_OVERSAMPLING, d)))
    for _ in range(_SUBSPACE_ITERATIONS):
        H_basis = X.T @ (first_target * (X @ basis))
        basis = B @ (B.T @ basis) + X.T @ (first_target * (X @ H_basis)) / 2
        basis, _ = np.linalg.qr(basis + 1e-6 * rng.normal(size=basis.shape))
    return basis.T[:rank]

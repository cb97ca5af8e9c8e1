"""The multi-component kernel family, named "flexible": a pruned sum of warped components."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from vacua.kernels import Component
from vacua.learning import config, objectives, scores
from vacua.learning.batch_sampler import draw_batches
from vacua.learning.components import TrainableComponent
from vacua.learning.sample import TrainingContext, TrainingSample
from vacua.learning.trainer import KernelTrainer
from vacua.learning.warps import KnotGrid, TrainableWarp
from vacua.solvers.hyperparameters import Hyperparameters

_VALIDATION_BATCH_SIZE = 384
# Column pruning tries to remove these fractions of each component's typical distance, in turn.
_PRUNED_DISTANCE_FRACTIONS = 0.05, 0.01
_CATEGORICAL_COLUMN_STD = 0.7  # The nominal standard deviation of a column of codes.


def learn_multi_component_kernel(
    context: TrainingContext, criterion: str = "auto", lam: float | None = None
) -> Iterator[Hyperparameters]:
    """Train all components jointly, and prune components and columns halfway through.

    Args:
        context: The sample and the configuration.
        criterion: A key of `objectives.OBJECTIVES`, or "auto".
        lam: The paper's λ, or None to learn the noise variance.

    Yields:
        The final hyperparameters, with no initial fit before them.
    """
    n, d = context.sample.X.shape
    if criterion == "auto":
        # A left-out row's replicates would predict it, so groups need the marginal likelihood.
        criterion = context.config.criterion if context.sample.groups is None else "evidence"
    trainer = KernelTrainer(
        context=context,
        components=_create_components(context),
        objective=objectives.OBJECTIVES[criterion],
        lam=lam,
        uses_neighbor_groups=objectives.supports_neighbor_groups(criterion, context.likelihood),
        prior_weight=context.config.compute_prior_weight(n, d, context.likelihood),
        batch_size=context.config.compute_batch_size(n),
    )
    step_count = context.config.compute_step_count(n, context.member_count)

    def run_schedule(start: float, stop: float) -> None:
        trainer.run_adam(step_count, context.budget.allocate(start, stop), span=(start, stop))

    run_schedule(0, 0.15)  # a separate part, so that its neighbor groups are not used later
    run_schedule(0.15, 0.5)
    validation_batches = _draw_validation_batches(trainer)
    _prune_components(trainer, validation_batches)
    _prune_columns(trainer, validation_batches)
    run_schedule(0.5, 1)
    yield trainer.build_hyperparameters()


def _create_components(context: TrainingContext) -> list[TrainableComponent]:
    """Return the named initial components that the configuration enables."""
    sample = context.sample
    n, d = sample.X.shape
    is_wide = d > config.MAX_NARROW_COLUMNS
    if is_wide:
        screened_columns = screen_columns(sample, config.MAX_FULL_METRIC_COLUMNS)
        warpable_X = sample.numeric_X * np.isin(np.arange(d), screened_columns)
    else:
        screened_columns = np.arange(d)
        warpable_X = sample.numeric_X
    grid = KnotGrid(warpable_X, config.WARP_KNOT_COUNT)

    def create_warp(rough: bool) -> TrainableWarp | None:
        if context.config.uses_warps and len(grid.columns):
            return TrainableWarp(grid, rough)
        return None

    components: list[TrainableComponent] = []

    def add_component(kind: str, component: TrainableComponent, name: str | None = None) -> None:
        if kind in context.config.components:
            component.name = name or kind
            components.append(component)

    if is_wide:
        add_component("smooth", TrainableComponent.create_wide(sample, config.WIDE_COMPONENT))
        if d < 10 * n:
            initializer = config.PRODUCT_COMPONENT._replace(typical_distance=d / 100)
            product = TrainableComponent.create_diagonal(
                sample, initializer, create_warp(rough=True)
            )
            product.keep_columns(screened_columns)
            add_component("product", product)
    else:
        smooth = TrainableComponent.create_full(
            sample, config.SMOOTH_COMPONENT, context.rng, create_warp(rough=False)
        )
        add_component("smooth", smooth)
        product = TrainableComponent.create_diagonal(
            sample, config.PRODUCT_COMPONENT, create_warp(rough=True)
        )
        add_component("product", product)
        additive = TrainableComponent.create_diagonal(
            sample, config.ADDITIVE_COMPONENT, create_warp(rough=True)
        )
        add_component("additive", additive)
        fine = TrainableComponent.create_whitened(
            sample, config.FINE_COMPONENT, create_warp(rough=False)
        )
        add_component("fine", fine)

    for column, length_scale in context.fine_scales:
        scanned = TrainableComponent.create_diagonal(sample, config.SCANNED_COMPONENT)
        scanned.scales.log_initial_scales[column] = np.log(1.5 / length_scale)
        scanned.keep_columns(np.append(screened_columns, column))
        add_component("scanned", scanned, name=f"scanned {column}")
    return components


def screen_columns(sample: TrainingSample, count: int) -> np.ndarray:
    """Return the `count` columns whose tanh and its square explain most of `sample.y` alone."""
    subsample = sample[:20_000]
    X = subsample.numeric_X
    explained_squares = np.zeros(X.shape[1])
    for features in (np.tanh(X), np.tanh(X) ** 2):
        features -= features.mean(axis=0)
        squared_covariances = ((features.T @ subsample.y) ** 2).sum(axis=1)
        explained_squares += squared_covariances / ((features**2).sum(axis=0) + 1e-9)
    return np.argsort(-explained_squares)[:count]


def _draw_validation_batches(trainer: KernelTrainer) -> list[np.ndarray]:
    """Return the fixed batches on which pruning compares leave-one-out losses."""
    context = trainer.context
    row_count = len(context.sample)
    if row_count <= 2 * config.BASE_BATCH_SIZE:
        return [np.arange(row_count)]
    return draw_batches(
        row_count=row_count,
        points=trainer.transform_sample(),
        composition=config.VALIDATION_BATCHES,
        batch_size=_VALIDATION_BATCH_SIZE,
        batch_count=int(np.clip(row_count // 200 // context.member_count, 2, 8)),
        rng=context.rng,
    )


def _prune_components(trainer: KernelTrainer, batches: list[np.ndarray]) -> None:
    """Remove components, last first, while the loss on `batches` stays within the tolerance."""
    sample = trainer.sample
    current = trainer.build_hyperparameters()
    tolerance = trainer.context.config.compute_pruning_tolerance(len(sample))
    max_loss = scores.compute_loo_loss(current, sample, batches) + tolerance
    trainables = list(trainer.components)
    for k in reversed(range(len(trainables))):
        if len(trainables) == 1:
            break
        remaining_components = current.components[:k] + current.components[k + 1 :]
        # The jitter variance shrinks with k(x, x), so the noise variance makes up the difference.
        lost_jitter = current.kernel.jitter * current.components[k].term.weight
        candidate = current.replace_kernel(components=remaining_components)
        candidate = candidate.replace_noise_variance(current.noise_variance + lost_jitter)
        if scores.compute_loo_loss(candidate, sample, batches) < max_loss:
            current = candidate
            del trainables[k]
    trainer.log_noise_variance.value = np.log(current.noise_variance)
    trainer.set_components(trainables)


def _prune_columns(trainer: KernelTrainer, batches: list[np.ndarray]) -> None:
    """Remove each component's weakest columns, if the loss on `batches` stays within tolerance."""
    sample = trainer.sample
    current = trainer.build_hyperparameters()
    tolerance = trainer.context.config.compute_pruning_tolerance(len(sample)) / 2
    max_loss = scores.compute_loo_loss(current, sample, batches) + tolerance
    column_stds = np.where(
        sample.numeric_mask, sample.X[:2000].std(axis=0), _CATEGORICAL_COLUMN_STD
    )
    for fraction in _PRUNED_DISTANCE_FRACTIONS:
        kept_columns = [
            _select_strong_columns(component, column_stds, fraction)
            for component in current.components
        ]
        pruned_components = tuple(
            _restrict_to_columns(component, columns)
            for component, columns in zip(current.components, kept_columns, strict=True)
        )
        candidate = current.replace_kernel(components=pruned_components)
        if scores.compute_loo_loss(candidate, sample, batches) < max_loss:
            for trainable, columns in zip(trainer.components, kept_columns, strict=True):
                trainable.keep_columns(columns)
            trainer.set_components(trainer.components)
            return


def _select_strong_columns(
    component: Component, column_stds: np.ndarray, pruned_fraction: float
) -> np.ndarray:
    """Return all columns but the weakest, which add up to `pruned_fraction` of the distance."""
    contributions = (component.reach * column_stds) ** component.term.power
    threshold = pruned_fraction * np.minimum(contributions, 9).sum()
    if len(component.U):
        threshold /= 5
    order = np.argsort(contributions)
    return order[contributions[order].cumsum() > threshold]


def _restrict_to_columns(component: Component, columns: np.ndarray) -> Component:
    mask = np.isin(np.arange(len(component.scales)), columns)
    return replace(component, scales=component.scales * mask, U=component.U * mask)

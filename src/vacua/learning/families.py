"""Selecting kernel families from the estimator's options, and running one on a sample."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from vacua.kernels import Profile
from vacua.learning import config
from vacua.learning.config import TrainingConfig
from vacua.learning.given_metric import MetricOption, learn_given_metric_kernel
from vacua.learning.multi_component import learn_multi_component_kernel
from vacua.learning.sample import KernelFamily, TrainingContext, TrainingSample
from vacua.learning.single_metric import learn_single_metric_kernel
from vacua.solvers.hyperparameters import Hyperparameters

# Below this fraction of the total variance within groups, replicates only repeat their target.
_MIN_WITHIN_GROUP_VARIANCE = 0.02


def uses_default_families(metric: object, profiles: object, criterion: object) -> bool:
    """Return whether the options `metric`, `profiles` and `criterion` leave the kernel open."""
    return _is_auto(metric) and not profiles and criterion != "J"


def _is_auto(metric: object) -> bool:
    return isinstance(metric, str) and metric == "auto"


def build_families(
    metric: MetricOption,
    profiles: tuple[Profile, ...],
    criterion: str,
    lam: float | None,
    training_config: TrainingConfig,
) -> dict[str, KernelFamily]:
    """Translate the estimator's options into the kernel families to learn.

    Args:
        metric: The form of the metric.
        profiles: The radial profile of each component, or none for the default.
        criterion: A key of `objectives.OBJECTIVES`, or "auto".
        lam: The paper's λ, or None to learn the noise variance.
        training_config: Names the default families.

    Returns:
        The families by name. The default ones are stacked. If the options specify the kernel, there
        is one family, "given", whose kernel is the whole model.
    """
    if uses_default_families(metric, profiles, criterion):
        default_families: dict[str, KernelFamily] = {
            "flexible": partial(learn_multi_component_kernel, criterion=criterion, lam=lam),
            "plain": partial(learn_single_metric_kernel, lam=lam),
        }
        return {name: default_families[name] for name in training_config.families}
    if criterion == "auto":
        criterion = "evidence"
    if _is_auto(metric):
        if len(profiles) == 1 and criterion == "evidence":
            return {"given": partial(learn_single_metric_kernel, profile=profiles[0], lam=lam)}
        metric = "full"
    family = partial(
        learn_given_metric_kernel,
        metric=metric,
        profiles=profiles or (config.SMOOTH_COMPONENT.term.profile,),
        criterion=criterion,
        lam=lam,
    )
    return {"given": family}


def run_family(family: KernelFamily, context: TrainingContext) -> Iterator[Hyperparameters]:
    """Yield the successive fits of `family` on the sample of `context`.

    This handles the cases that families do not: constant inputs or targets, and groups whose rows
    only repeat one target.
    """
    sample = context.sample
    has_constant_inputs = not np.ptp(sample.X, axis=0).any()
    if has_constant_inputs or np.ptp(sample.y, axis=0).max() < 1e-12:
        yield Hyperparameters.create_constant(sample.X.shape[1], context.likelihood)
        return

    representative_rows = _find_group_representatives(sample)
    if representative_rows is None:
        yield from family(context)
        return

    # These replicates share their error, so each group counts as one row.
    mean_group_size = len(sample) / len(representative_rows)
    reduced_context = replace(
        context,
        sample=replace(sample[representative_rows], groups=None),
        total_weight=context.total_weight / mean_group_size,
    )
    for fit in family(reduced_context):
        yield fit.replace_noise_variance(fit.noise_variance * mean_group_size)


def _find_group_representatives(sample: TrainingSample) -> np.ndarray | None:
    """Return each group's first row if the targets are nearly constant within groups, else None.

    The marginal likelihood would take such rows as proof that the function is flat between them.
    """
    if sample.groups is None:
        return None
    _, first_rows, group_indices = np.unique(sample.groups, return_index=True, return_inverse=True)
    deviations = sample.y - sample.y[first_rows][group_indices]
    within_variance = (deviations**2).sum() / max(len(sample) - len(first_rows), 1)
    if within_variance < _MIN_WITHIN_GROUP_VARIANCE * sample.y.var(axis=0).sum():
        return first_rows
    return None

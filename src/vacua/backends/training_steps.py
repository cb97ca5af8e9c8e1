"""The compiled parts of a training step around the batch objective, as the trainer calls them.

They run on the CPU on every device, because their cost is linear in the batch or the parameters.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vacua.backends.batch_step import BatchStep
from vacua.backends.cpu.parameterization_loops import (
    MetricBuffers,
    MetricConstants,
    MetricGradients,
    MetricParameterArrays,
    WarpBuffers,
    WarpParameterArrays,
    backpropagate_metric,
    backpropagate_warp,
    update_metric,
    update_warp,
)
from vacua.backends.cpu.training_loops import (
    FIRST_MOMENT_DECAY,
    JITTER_INDEX,
    NOISE_INDEX,
    SECOND_MOMENT_DECAY,
    BatchArrays,
    SampleArrays,
    StateRow,
    add_prior_gradient,
    backpropagate_ridge,
    gather_rows,
    update_adam,
    update_running_mean,
)
from vacua.backends.transforms import BatchTransform

__all__ = [
    "FIRST_MOMENT_DECAY",
    "JITTER_INDEX",
    "NOISE_INDEX",
    "SECOND_MOMENT_DECAY",
    "MetricArrays",
    "MetricBuffers",
    "MetricConstants",
    "MetricGradients",
    "MetricParameterArrays",
    "SampleArrays",
    "StateRow",
    "WarpArrays",
    "WarpBuffers",
    "WarpParameterArrays",
    "add_prior_gradient",
    "attach_batch_loops",
    "average_arrays",
    "bind_backward_pass",
    "bind_forward_pass",
    "update_adam",
    "update_warp",
]


class MetricArrays(NamedTuple):
    """One metric's parameter `values` and `gradients`, its `constants` and its output `buffers`."""

    values: MetricParameterArrays
    gradients: MetricParameterArrays
    constants: MetricConstants
    buffers: MetricBuffers


class WarpArrays(NamedTuple):
    """One warp's parameter `values` and `gradients`, and its `buffers`."""

    values: WarpParameterArrays
    gradients: WarpParameterArrays
    buffers: WarpBuffers


def bind_forward_pass(
    metrics: Sequence[MetricArrays], warps: Sequence[WarpArrays]
) -> Callable[[], None]:
    """Return a call that fills the buffers of `metrics` and `warps` from their current values."""
    metric_calls = [(metric.values, metric.constants, metric.buffers) for metric in metrics]
    warp_calls = [(warp.values, warp.buffers) for warp in warps]
    return update_metric.bind_calls(metric_calls) + update_warp.bind_calls(warp_calls)


def bind_backward_pass(
    metrics: Sequence[MetricArrays],
    metric_gradients: Sequence[MetricGradients],
    warps: Sequence[WarpArrays],
    knot_gradients: Sequence[np.ndarray],
) -> Callable[[], None]:
    """Return a call that applies the chain rule through the last forward pass.

    Args:
        metrics: The metrics, whose `gradients` the call writes.
        metric_gradients: For each metric, the gradients with respect to its buffers.
        warps: The warps, whose `gradients` the call writes.
        knot_gradients: For each warp, the gradient with respect to its knot values.
    """
    metric_calls = [
        (metric.values, metric.constants, metric.buffers, output_gradients, metric.gradients)
        for metric, output_gradients in zip(metrics, metric_gradients, strict=True)
    ]
    warp_calls = [
        (warp.buffers, output_gradient, warp.gradients)
        for warp, output_gradient in zip(warps, knot_gradients, strict=True)
    ]
    return backpropagate_metric.bind_calls(metric_calls) + backpropagate_warp.bind_calls(warp_calls)


def average_arrays(arrays: Sequence[np.ndarray], out: np.ndarray) -> None:
    """Write the mean of the first `len(out)` entries of the 1-D `arrays` to `out`."""
    update_running_mean.bind_calls([(array, k, out) for k, array in enumerate(arrays)])()


def attach_batch_loops(
    step: BatchStep,
    transform: BatchTransform,
    sample: SampleArrays,
    position_weights: np.ndarray,
    ridge_variances: np.ndarray,
    ridge_gradients: np.ndarray,
) -> None:
    """Make `step` gather its batch before the objective, and backpropagate after it.

    Args:
        step: The evaluation of the objective on the points of `transform`.
        transform: The components' feature maps, with the batch's row indices.
        sample: The arrays from which the rows are gathered.
        position_weights: The factor on the residual weight at each position of the batch.
        ridge_variances: The variances at `NOISE_INDEX` and `JITTER_INDEX`, (2,).
        ridge_gradients: Receives the gradient with respect to their logarithms, (2,).
    """
    batch = BatchArrays(ridge=step.ridge, y=step.y, residual_weights=step.residual_weights)
    rows = transform.row_indices
    gather_call = gather_rows.bind_call(rows, sample, ridge_variances, position_weights, batch)
    ridge_call = backpropagate_ridge.bind_call(
        rows, sample.weights, ridge_variances, step.gradient_diagonal, ridge_gradients
    )
    step.attach_graphs(transform.forward_graph + gather_call, transform.backward_graph + ridge_call)

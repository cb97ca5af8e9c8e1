"""Kernel components whose arrays are updated in place, so that a training step allocates none."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vacua.backends.training_steps import (
    MetricArrays,
    MetricBuffers,
    MetricConstants,
    MetricGradients,
    MetricParameterArrays,
    average_arrays,
    bind_backward_pass,
    bind_forward_pass,
)
from vacua.backends.transforms import allocate_gradients
from vacua.kernels import Component
from vacua.learning.components import TrainableComponent
from vacua.learning.parameters import Parameter


class _SubspaceMixing(NamedTuple):
    """A matrix M = mixing · axes, which is computed outside the compiled code."""

    mixing: Parameter
    axes: np.ndarray
    M: np.ndarray
    M_gradient: np.ndarray


def _collect_metric_arrays(component: TrainableComponent, weight: np.ndarray) -> MetricArrays:
    """Collect views of the parameters, and allocate buffers. `weight` is the (1,) weight buffer."""
    scales = component.scales
    columns = component.columns
    mixing = component.mixing
    rank = 0 if mixing is None else len(mixing.value)

    if component.log_lengths is None:
        log_lengths, log_lengths_gradient = np.zeros((2, rank))
    else:
        log_lengths = component.log_lengths.value
        log_lengths_gradient = component.log_lengths.gradient
    if mixing is None or component.axes is not None:
        M, M_gradient = np.zeros((2, rank, len(columns)))
    else:
        M = mixing.value
        M_gradient = mixing.gradient

    is_categorical = np.isin(columns, component.categorical_columns)
    return MetricArrays(
        values=MetricParameterArrays(
            log_weight=component.log_weight.value,
            log_global_scale=scales.log_global_scale.value,
            sparsity_coefficient=scales.sparsity_coefficient.value,
            log_variable_scales=scales.log_variable_scales.value,
            log_category_scales=scales.log_category_scales.value,
            log_lengths=log_lengths,
            M=M,
        ),
        gradients=MetricParameterArrays(
            log_weight=component.log_weight.gradient,
            log_global_scale=scales.log_global_scale.gradient,
            sparsity_coefficient=scales.sparsity_coefficient.gradient,
            log_variable_scales=scales.log_variable_scales.gradient,
            log_category_scales=scales.log_category_scales.gradient,
            log_lengths=log_lengths_gradient,
            M=M_gradient,
        ),
        constants=MetricConstants(
            columns=columns,
            log_initial_scales=scales.log_initial_scales,
            sparsity=scales.sparsity,
            variable_indices=scales.variable_indices,
            category_mask=scales.category_mask,
            diagonal_mask=(is_categorical | component.has_diagonal).astype(float),
            projection_mask=(~is_categorical).astype(float),
        ),
        buffers=MetricBuffers(
            weight=weight,
            s=np.zeros(len(columns)),
            scales=np.zeros(component.input_dimension),
            U=np.zeros((rank, component.input_dimension)),
        ),
    )


class ComponentBuffers:
    """The forward and backward passes between trainable parameters and kernel components.

    Args:
        trainables: The components. Their parameters must already be in their `ParameterVector`,
            because this object keeps views of them.

    Attributes:
        components: One `Component` per trainable, whose arrays `update_buffers` overwrites. The
            weights in their terms stay at the initial values.
        weights: The components' current weights, (components,).
    """

    def __init__(self, trainables: Sequence[TrainableComponent]) -> None:
        self.weights = np.zeros(len(trainables))
        self._log_weight_gradients = np.zeros(len(trainables))
        metrics = [
            _collect_metric_arrays(trainable, self.weights[k : k + 1])
            for k, trainable in enumerate(trainables)
        ]
        self._subspace_mixings = [
            _SubspaceMixing(trainable.mixing, trainable.axes, metric.values.M, metric.gradients.M)
            for trainable, metric in zip(trainables, metrics, strict=True)
            if trainable.mixing is not None and trainable.axes is not None
        ]

        warps = [trainable.warp.get_arrays() for trainable in trainables if trainable.warp]
        self._run_forward = bind_forward_pass(metrics, warps)
        # A component derives its column layout from the zeros of its arrays, so fill them first.
        self.update_buffers()
        self.components = [
            Component(
                term=trainable.term,
                scales=metric.buffers.scales,
                U=metric.buffers.U,
                warp=trainable.warp.shared_warp if trainable.warp else None,
                name=trainable.name,
                coded=trainable.categorical_columns,
            )
            for trainable, metric in zip(trainables, metrics, strict=True)
        ]

        self._array_gradients, gradient_views = allocate_gradients(self.components)
        metric_gradients = []
        knot_gradients = []
        for k, (scales_gradient, U_gradient, knot_gradient) in enumerate(gradient_views):
            log_weight_gradient = self._log_weight_gradients[k : k + 1]
            metric_gradients.append(
                MetricGradients(log_weight_gradient, scales_gradient, U_gradient)
            )
            if trainables[k].warp:
                knot_gradients.append(knot_gradient)
        self._run_backward = bind_backward_pass(metrics, metric_gradients, warps, knot_gradients)

    def update_buffers(self) -> None:
        """Recompute `weights` and the arrays of `components` from the current parameter values."""
        for subspace in self._subspace_mixings:
            np.matmul(subspace.mixing.value, subspace.axes, out=subspace.M)
        self._run_forward()

    def backpropagate_gradients(
        self, log_weight_gradients: np.ndarray, batch_gradients: Sequence[np.ndarray]
    ) -> None:
        """Set the gradient of every component parameter.

        Both arguments may have trailing entries for the group component, which are ignored.

        Args:
            log_weight_gradients: The gradient with respect to each component's log weight.
            batch_gradients: For each batch, the gradients with respect to the components' arrays,
                in the layout of `allocate_gradients`. Their mean is used.
        """
        self._log_weight_gradients[:] = log_weight_gradients[: len(self.weights)]
        average_arrays(batch_gradients, out=self._array_gradients)
        self._run_backward()
        for subspace in self._subspace_mixings:
            subspace.mixing.gradient = subspace.M_gradient @ subspace.axes.T

    def copy_components(self) -> tuple[Component, ...]:
        """Return the components at the current parameter values, with arrays of their own."""
        self.update_buffers()
        copies = []
        for component, weight in zip(self.components, self.weights.tolist(), strict=True):
            warp = component.warp
            copies.append(
                replace(
                    component,
                    term=component.term._replace(weight=weight),
                    scales=component.scales.copy(),
                    U=component.U.copy(),
                    warp=replace(warp, values=warp.values.copy()) if warp else None,
                )
            )
        return tuple(copies)

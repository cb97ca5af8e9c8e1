"""Compiled maps from trainable parameters to a component's metric and warp, and their gradients.

A component reads m of the sample's d columns. For column k of variable v, its scale is given by

    log s[k] = log_initial_scales[k] + log_global_scale + sparsity_coefficient · sparsity[k]
               + log_variable_scales[v] + log_category_scales[k] · category_mask[k]

where v = variable_indices[k]. The diagonal scales are s, and the projection is
U = diag(t) · M · diag(s). Each of the two has a mask of the columns that it includes.

A warp's increment over piece k is (Δx_k)^(1−a) (Δq_k)^a exp(b_k), where q is the column's quantile
rank, a is its rank exponent, and b is a sum of basis functions and one offset per piece.

The fields of the records are NumPy arrays, or their traced counterparts during compilation.
"""

from typing import Any, NamedTuple

from vacua.backends.cpu.jit import ShortJitFunction
from vacua.backends.cpu.tracing import (
    Array,
    Variable,
    dot,
    exp_negative,
    for_lanes,
    for_range,
    sqrt,
    zeros,
)


class MetricParameterArrays(NamedTuple):
    """The values of a component's parameters, or their gradients.

    `log_lengths` is log t, (rank,), and `M` is (rank, m). The module docstring defines the scales.
    """

    log_weight: Any
    log_global_scale: Any
    sparsity_coefficient: Any
    log_variable_scales: Any
    log_category_scales: Any
    log_lengths: Any
    M: Any


class MetricConstants(NamedTuple):
    """The fixed arrays of a component's metric, each (m,).

    `columns` holds indices into the sample's columns. `diagonal_mask` and `projection_mask` are 1
    for the columns that enter the diagonal scales and U. The module docstring defines the others.
    """

    columns: Any
    log_initial_scales: Any
    sparsity: Any
    variable_indices: Any
    category_mask: Any
    diagonal_mask: Any
    projection_mask: Any


class MetricBuffers(NamedTuple):
    """A component's current `weight`, (1,), `s`, (m,), `scales`, (d,), and `U`, (rank, d)."""

    weight: Any
    s: Any
    scales: Any
    U: Any


class MetricGradients(NamedTuple):
    """The loss's gradients with respect to a component's log weight, `scales` and `U`."""

    log_weight: Any
    scales: Any
    U: Any


@ShortJitFunction
def update_metric(
    values: MetricParameterArrays, constants: MetricConstants, metric: MetricBuffers
) -> None:
    """Write the weight, scales and U for the parameter `values` and `constants` to `metric`."""
    columns = constants.columns
    metric.weight[0] = exp_negative(-values.log_weight[0])
    for k in for_range(columns.shape[0]):
        shared_term = (
            constants.log_initial_scales[k]
            + values.log_global_scale[0]
            + values.sparsity_coefficient[0] * constants.sparsity[k]
        )
        column_term = (
            values.log_variable_scales[constants.variable_indices[k]]
            + values.log_category_scales[k] * constants.category_mask[k]
        )
        scale = exp_negative(-(shared_term + column_term))
        metric.s[k] = scale
        metric.scales[columns[k]] = scale * constants.diagonal_mask[k]
    for row in for_range(metric.U.shape[0]):
        length = exp_negative(-values.log_lengths[row])
        for k in for_range(columns.shape[0]):
            entry = length * values.M[row, k] * metric.s[k] * constants.projection_mask[k]
            metric.U[row, columns[k]] = entry


@ShortJitFunction
def backpropagate_metric(
    values: MetricParameterArrays,
    constants: MetricConstants,
    metric: MetricBuffers,
    metric_gradients: MetricGradients,
    gradients: MetricParameterArrays,
) -> None:
    """Apply the chain rule through `update_metric`.

    Args:
        values: The parameter values.
        constants: The metric's fixed arrays.
        metric: The output of `update_metric` for these values.
        metric_gradients: The gradients with respect to that output.
        gradients: Receives the gradients with respect to the parameters.
    """
    columns = constants.columns
    column_count = columns.shape[0]
    # This buffer accumulates the gradient in log s. The last loop masks it to its final value.
    log_s_gradient = gradients.log_category_scales
    gradients.log_weight[0] = metric_gradients.log_weight[0]
    gradients.log_global_scale[0] = 0
    gradients.sparsity_coefficient[0] = 0
    for k in for_range(column_count):
        log_s_gradient[k] = metric_gradients.scales[columns[k]] * metric.scales[columns[k]]
        gradients.log_variable_scales[constants.variable_indices[k]] = 0
    for row in for_range(metric_gradients.U.shape[0]):
        length = exp_negative(-values.log_lengths[row])
        log_length_gradient = zeros(float, 0)
        for k in for_range(column_count):
            entry_gradient = metric_gradients.U[row, columns[k]]
            entry = metric.U[row, columns[k]]
            gradients.M[row, k] = (
                entry_gradient * length * metric.s[k] * constants.projection_mask[k]
            )
            log_s_gradient[k] += entry_gradient * entry
            log_length_gradient += entry_gradient * entry
        gradients.log_lengths[row] = log_length_gradient
    for k in for_range(column_count):
        gradients.log_global_scale[0] += log_s_gradient[k]
        gradients.sparsity_coefficient[0] += log_s_gradient[k] * constants.sparsity[k]
        gradients.log_variable_scales[constants.variable_indices[k]] += log_s_gradient[k]
        log_s_gradient[k] *= constants.category_mask[k]


class WarpParameterArrays(NamedTuple):
    """The values of a warp's parameters, or their gradients: (m,), (m, orders) and (m, pieces)."""

    rank_exponents: Any
    basis_coefficients: Any
    piece_offsets: Any


class WarpBuffers(NamedTuple):
    """A warp's fixed arrays, and its two output buffers.

    Attributes:
        piece_counts: Each column's number of pieces, (m,).
        log_widths: log Δx, (m, pieces).
        log_rank_slopes: log(Δq / Δx), (m, pieces).
        basis: The smooth basis functions of the log slope, (m, orders, pieces).
        knot_weights: The weights, (m, knots), under which a column is standardized.
        increments: Receives the warp's increment over each piece, (m, pieces).
        knot_values: Receives the warp's value at each knot, (m, knots).
    """

    piece_counts: Any
    log_widths: Any
    log_rank_slopes: Any
    basis: Any
    knot_weights: Any
    increments: Any
    knot_values: Any


@ShortJitFunction
def update_warp(values: WarpParameterArrays, buffers: WarpBuffers) -> None:
    """Write the standardized increments and knot values for the parameter `values` to `buffers`."""
    for j in for_range(buffers.piece_counts.shape[0]):
        piece_count = buffers.piece_counts[j]
        increments = buffers.increments[j]
        knot_values = buffers.knot_values[j]
        knot_weights = buffers.knot_weights[j]
        for k in for_lanes(piece_count):
            log_increment = Variable(
                buffers.log_widths[j, k]
                + values.rank_exponents[j] * buffers.log_rank_slopes[j, k]
                + values.piece_offsets[j, k]
            )
            for order in for_range(values.basis_coefficients.shape[1]):
                log_increment += values.basis_coefficients[j, order] * buffers.basis[j, order, k]
            increments[k] = exp_negative(-log_increment)

        cumulative_sum = zeros(float, 0)
        mean = zeros(float, 0)
        knot_values[0] = 0
        for piece in for_range(piece_count):
            cumulative_sum += increments[piece]
            mean += knot_weights[piece + 1] * cumulative_sum
            knot_values[piece + 1] = cumulative_sum

        variance = zeros(float)
        for k in for_lanes(piece_count + 1):
            variance += knot_weights[k] * (knot_values[k] - mean) * (knot_values[k] - mean)
        inverse_std = 1 / sqrt(variance.sum())
        for k in for_lanes(piece_count + 1):
            knot_values[k] = (knot_values[k] - mean) * inverse_std
        for k in for_lanes(piece_count):
            increments[k] *= inverse_std


@ShortJitFunction
def backpropagate_warp(
    buffers: WarpBuffers, knot_gradients: Array, gradients: WarpParameterArrays
) -> None:
    """Apply the chain rule through `update_warp`.

    The loss is invariant to a shift of a column's knot values, so centering adds no term.

    Args:
        buffers: The output of `update_warp`.
        knot_gradients: The gradient with respect to `buffers.knot_values`, (m, knots).
        gradients: Receives the gradients with respect to the parameters.
    """
    for j in for_range(buffers.piece_counts.shape[0]):
        piece_count = buffers.piece_counts[j]
        knot_values = buffers.knot_values[j]
        # The gradient of a piece's offset is that of its log increment.
        log_increment_gradient = gradients.piece_offsets[j]
        log_scale_gradient = dot(knot_gradients[j], knot_values, piece_count + 1)
        suffix_sum = zeros(float, 0)
        for knot in for_range(piece_count, 0, -1):
            suffix_sum += (
                knot_gradients[j, knot]
                - buffers.knot_weights[j, knot] * knot_values[knot] * log_scale_gradient
            )
            log_increment_gradient[knot - 1] = suffix_sum * buffers.increments[j, knot - 1]
        gradients.rank_exponents[j] = dot(
            log_increment_gradient, buffers.log_rank_slopes[j], piece_count
        )
        for order in for_range(gradients.basis_coefficients.shape[1]):
            gradients.basis_coefficients[j, order] = dot(
                log_increment_gradient, buffers.basis[j, order], piece_count
            )

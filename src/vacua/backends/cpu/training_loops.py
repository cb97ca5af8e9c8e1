"""Compiled loops of a training step: gathering a batch, the ridge's gradient, the prior and Adam.

The fields of the records are NumPy arrays, or their traced counterparts during compilation.
"""

from typing import Any, NamedTuple

from vacua.backends.cpu.jit import JitFunction, ShortJitFunction
from vacua.backends.cpu.tracing import Array, Value, for_lanes, for_range, sqrt, where, zeros

# Indices of the two terms of the ridge, in the arrays of their variances and of their gradients.
NOISE_INDEX = 0
JITTER_INDEX = 1

# Adam's moving averages are short, because a whole run has only a few hundred steps.
FIRST_MOMENT_DECAY = 0.8
_FIRST_MOMENT_GAIN = 0.2
SECOND_MOMENT_DECAY = 0.97
_SECOND_MOMENT_GAIN = 0.03


class StateRow:
    """Row indices of the optimizer state, an array with one column per scalar parameter."""

    VALUE = 0
    GRADIENT = 1
    FIRST_MOMENT = 2
    SECOND_MOMENT = 3
    LEARNING_RATE = 4
    PRIOR_PRECISION = 5
    PRIOR_MEAN = 6
    COUNT = 7


class SampleArrays(NamedTuple):
    """Contiguous float64 arrays of a sample. `y` is (n, targets), and the others are (n,)."""

    weights: Any
    y: Any
    residual_weights: Any


class BatchArrays(NamedTuple):
    """The inputs of a `BatchStep`. `y` is (targets, rows), and the others are (rows,)."""

    ridge: Any
    y: Any
    residual_weights: Any


@JitFunction
def gather_rows(
    row_indices: Array,
    sample: SampleArrays,
    ridge_variances: Array,
    position_weights: Array,
    batch: BatchArrays,
) -> None:
    """Write the ridge, targets and residual weights of the rows `row_indices` to `batch`."""
    for i in for_range(row_indices.shape[0]):
        row = row_indices[i]
        batch.ridge[i] = (
            ridge_variances[NOISE_INDEX] / sample.weights[row] + ridge_variances[JITTER_INDEX]
        )
        batch.residual_weights[i] = sample.residual_weights[row] * position_weights[i]
        for target in for_range(sample.y.shape[1]):
            batch.y[target, i] = sample.y[row, target]


@JitFunction
def backpropagate_ridge(
    row_indices: Array,
    sample_weights: Array,
    ridge_variances: Array,
    gradient_diagonal: Array,
    ridge_gradients: Array,
) -> None:
    """Write the gradients in the logs of `ridge_variances`, from the diagonal of 2 ∂L/∂A."""
    ridge_gradients[NOISE_INDEX] = 0
    ridge_gradients[JITTER_INDEX] = 0
    for i in for_range(row_indices.shape[0]):
        weight = sample_weights[row_indices[i]]
        ridge_gradients[NOISE_INDEX] += (
            gradient_diagonal[i, 0] * ridge_variances[NOISE_INDEX] / weight / 2
        )
        ridge_gradients[JITTER_INDEX] += gradient_diagonal[i, 0] * ridge_variances[JITTER_INDEX] / 2


@ShortJitFunction
def update_running_mean(values: Array, previous_count: Value, mean: Array) -> None:
    """Add `values` to the `mean` of `previous_count` arrays. A count of 0 overwrites `mean`."""
    for k in for_lanes(mean.shape[0]):
        previous_sum = where(previous_count > 0, mean[k] * previous_count, 0)
        mean[k] = (previous_sum + values[k]) / (previous_count + 1)


@ShortJitFunction
def add_prior_gradient(state: Array, prior_weight: Value, penalty: Array) -> None:
    """Add the gradient of prior_weight · (−log prior), and write that term to `penalty[0]`."""
    total = zeros(float)
    for k in for_lanes(state.shape[1]):
        deviation = state[StateRow.VALUE, k] - state[StateRow.PRIOR_MEAN, k]
        state[StateRow.GRADIENT, k] += prior_weight * state[StateRow.PRIOR_PRECISION, k] * deviation
        total += state[StateRow.PRIOR_PRECISION, k] * deviation * deviation
    penalty[0] = prior_weight * total.sum() / 2


@ShortJitFunction
def update_adam(state: Array, step_size: Value) -> None:
    """Update the moments and the values in place. `step_size` includes the bias correction."""
    for k in for_lanes(state.shape[1]):
        gradient = state[StateRow.GRADIENT, k]
        first_moment = (
            FIRST_MOMENT_DECAY * state[StateRow.FIRST_MOMENT, k] + _FIRST_MOMENT_GAIN * gradient
        )
        state[StateRow.FIRST_MOMENT, k] = first_moment
        second_moment = (
            SECOND_MOMENT_DECAY * state[StateRow.SECOND_MOMENT, k]
            + _SECOND_MOMENT_GAIN * gradient * gradient
        )
        state[StateRow.SECOND_MOMENT, k] = second_moment
        state[StateRow.VALUE, k] -= (
            step_size
            * state[StateRow.LEARNING_RATE, k]
            * first_moment
            / (sqrt(second_moment) + 1e-12)
        )

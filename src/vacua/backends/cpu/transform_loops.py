"""A component's feature map, compiled: the forward pass to features, and the backward pass.

The position of an entry on a warp's knots is the index of its piece, plus the fraction of that
piece that lies before it. The loops read selected rows of X, and hold them transposed.
"""

from typing import Any, NamedTuple

import numpy as np

from vacua.backends.cpu.blocks import BLOCK_ROWS, for_valid_rows, get_row_block
from vacua.backends.cpu.jit import JitFunction
from vacua.backends.cpu.tracing import (
    Array,
    Lanes,
    Value,
    Variable,
    for_lanes,
    for_range,
    if_then,
    maximum,
    minimum,
    where,
    while_positive,
    zeros,
)
from vacua.backends.packing import MAX_FEATURE_BY_DTYPE, POLE
from vacua.backends.terms import FeatureMapArrays


class SelectedRows(NamedTuple):
    """The rows `row_indices` of `X`, whose warped columns have the knot `positions`."""

    X: Any
    positions: Any
    row_indices: Any


@JitFunction
def locate_on_knots(
    X: Array, columns: Array, knots: Array, piece_counts: Array, positions: Array
) -> None:
    """Set positions[i, w] to the position of X[i, columns[w]] on knots[w]."""
    for w in for_range(columns.shape[0]):
        column_knots = knots[w]
        for i in for_range(X.shape[0]):
            x = X[i, columns[w]]
            piece = Variable(0)
            # Counting the inner knots beats bisection, whose steps depend on each other.
            for inner in for_lanes(piece_counts[w], start=1):
                piece += ((column_knots[inner] <= x) & inner.mask).to_bitmask().count_set_bits()
            left_knot = column_knots[piece]
            positions[i, w] = piece + (x - left_knot) / (column_knots[piece + 1] - left_knot)


@JitFunction
def scale_coefficients(unit_coefficients: Array, term_weights: Array, coefficients: Array) -> None:
    """Set a kernel's `coefficients` from `term_weights` and the coefficients for weights of 1."""
    for term_index in for_range(unit_coefficients.shape[0]):
        for k in for_range(POLE, unit_coefficients.shape[1]):  # the rate is not scaled
            coefficients[term_index, k] = (
                unit_coefficients[term_index, k] * term_weights[term_index]
            )


def _split_position(position: Value, piece_count: Value) -> tuple[Value, Value]:
    """Return the piece at `position` and the fraction along it. The end pieces extrapolate."""
    piece = minimum(maximum(position, 0), piece_count - 1).astype(np.int64)
    return piece, position - piece


def _gather_warped(
    feature_map: FeatureMapArrays, source: SelectedRows, row_count: Value, warped: Array
) -> None:
    """Set warped[k, i] to the k-th column that the map reads, after its warp, in selected row i."""
    for k in for_range(feature_map.columns.shape[0]):
        column = feature_map.columns[k]
        w = feature_map.warp_indices[k]
        with if_then(w < 0):
            for i in for_range(row_count):
                warped[k, i] = source.X[source.row_indices[i], column]
        with if_then(w >= 0):
            values = feature_map.warp_values[w]
            piece_count = feature_map.piece_counts[w]
            for i in for_range(row_count):
                position = source.positions[source.row_indices[i], w]
                piece, fraction = _split_position(position, piece_count)
                warped[k, i] = values[piece] + fraction * (values[piece + 1] - values[piece])


def _apply_linear_map(
    feature_map: FeatureMapArrays, warped: Array, row_count: Value, features: Array
) -> None:
    """Set `features` from `warped`: the codes, their gaps, the scaled columns, and U's outputs."""
    max_feature = MAX_FEATURE_BY_DTYPE[features.dtype.char]
    rank = feature_map.U.shape[0]
    code_count = feature_map.code_count
    scaled_count = feature_map.scaled_count

    def store_clipped(k: Value, i: Lanes, value: Value) -> None:
        features[k, i] = maximum(minimum(value, max_feature), -max_feature)

    for k in for_range(scaled_count):
        for i in for_lanes(row_count):
            with if_then(k < code_count):
                features[k, i] = warped[k, i]
            unscaled = where(k < code_count, 1, warped[k, i])
            store_clipped(code_count + k, i, unscaled * feature_map.scales[feature_map.columns[k]])
    for i in for_lanes(row_count):
        for r in for_range(0, rank, BLOCK_ROWS):
            sums = [zeros(float) for _ in range(BLOCK_ROWS)]
            U_block = get_row_block(feature_map.U, r)
            for k in for_range(code_count, feature_map.columns.shape[0]):
                for total, U_row in zip(sums, U_block, strict=True):
                    total += U_row[feature_map.columns[k]] * warped[k, i]
            for row, total in for_valid_rows(sums, r, rank):
                store_clipped(code_count + scaled_count + row, i, total)


@JitFunction
def run_forward(
    feature_map: FeatureMapArrays, source: SelectedRows, warped: Array, features: Array, out: Array
) -> None:
    """Write the features of the selected rows to `out`, (row count, feature count).

    Rows are processed in chunks. `warped`, (columns read, chunk size), and `features`, (feature
    count, chunk size), are left holding the last chunk.
    """
    total_count = source.row_indices.shape[0]
    remaining_count = Variable(total_count)
    for _ in while_positive(remaining_count):
        start = total_count - remaining_count
        row_count = minimum(remaining_count, features.shape[1])
        chunk = source._replace(row_indices=source.row_indices.slice_from(start))
        _gather_warped(feature_map, chunk, row_count, warped)
        _apply_linear_map(feature_map, warped, row_count, features)
        for i in for_range(row_count):
            for k in for_range(features.shape[0]):
                out[start + i, k] = features[k, i]
        remaining_count -= row_count


@JitFunction
def run_backward(
    feature_map: FeatureMapArrays,
    source: SelectedRows,
    warped: Array,
    feature_gradients: Array,
    multiplier: Value,
    scratch: Array,
    parameter_gradients: tuple[Array, Array, Array],
) -> None:
    """Add to the `parameter_gradients`: those of the scales, of U and of the warp's values.

    The gradient with respect to the features is `multiplier` times `feature_gradients`, (feature
    count, row count). `warped` is as `run_forward` left it, and `scratch` has one entry a row.
    """
    scale_gradients, U_gradients, warp_gradients = parameter_gradients
    row_count = source.row_indices.shape[0]
    rank = feature_map.U.shape[0]
    code_count = feature_map.code_count
    scaled_count = feature_map.scaled_count
    projection_gradients = feature_gradients.slice_from(code_count + scaled_count, 0)
    for k in for_range(feature_map.columns.shape[0]):
        column = feature_map.columns[k]
        w = feature_map.warp_indices[k]
        is_code = k < code_count

        with if_then(k < scaled_count):
            total = zeros(float)
            for i in for_lanes(row_count):
                total += feature_gradients[code_count + k, i] * where(is_code, 1, warped[k, i])
            scale_gradients[column] += multiplier * total.sum()

        for r in for_range(0, where(is_code, 0, rank), BLOCK_ROWS):
            sums = [zeros(float) for _ in range(BLOCK_ROWS)]
            gradient_block = get_row_block(projection_gradients, r)
            for i in for_lanes(row_count):
                for total, gradient_row in zip(sums, gradient_block, strict=True):
                    total += gradient_row[i] * warped[k, i]
            for row, total in for_valid_rows(sums, r, rank):
                U_gradients[row, column] += multiplier * total.sum()

        with if_then(w >= 0):
            # `scratch` gets the gradient with respect to the warped column.
            for i in for_lanes(row_count):
                total = zeros(float)
                with if_then(k < scaled_count):
                    total += feature_gradients[code_count + k, i] * feature_map.scales[column]
                for r in for_range(rank):
                    total += projection_gradients[r, i] * feature_map.U[r, column]
                scratch[i] = multiplier * total
            knot_gradients = warp_gradients[w]
            piece_count = feature_map.piece_counts[w]
            for i in for_range(row_count):
                position = source.positions[source.row_indices[i], w]
                piece, fraction = _split_position(position, piece_count)
                knot_gradients[piece] += scratch[i] * (1 - fraction)
                knot_gradients[piece + 1] += scratch[i] * fraction

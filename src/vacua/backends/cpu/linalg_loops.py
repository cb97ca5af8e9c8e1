"""Compiled Cholesky factorization, inverses and products, for matrices that fit in the cache.

At those sizes LAPACK spends most of its time outside its matrix products;
benchmarks/compiled_code.py measures the difference on whole fits. These loops work on R = Lᵀ, one
vector of columns at a time. Those columns are held in a `panel`, (rows of R, vector width).
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from vacua.backends.arrays import allocate_aligned
from vacua.backends.cpu.blocks import for_valid_rows
from vacua.backends.cpu.jit import JitFunction
from vacua.backends.cpu.tracing import (
    VECTOR_REGISTER_BYTES,
    Array,
    Index,
    Lanes,
    Value,
    Variable,
    dot,
    for_lanes,
    for_range,
    for_rows,
    get_vector_width,
    if_then,
    maximum,
    minimum,
    sqrt,
    where,
    zeros,
)

# The rows of a result whose accumulators fill half of the vector registers.
_ACCUMULATOR_ROWS = VECTOR_REGISTER_BYTES // 8
_TRANSPOSE_BLOCK = 64  # columns that are transposed together, so that both sides stay in the cache

# The bit flags of `multiply_weighted`.
LOWER_TRIANGULAR_INPUTS = 1  # both inputs are as `invert_factor` leaves its result
FULL_OUTPUT = 2  # compute the whole product, and not only its upper triangle
ACCUMULATE = 4  # add the product to `out`


def allocate_panel(row_count: int, dtype: DTypeLike) -> np.ndarray:
    """Return a panel of `dtype` for a matrix with `row_count` rows."""
    return allocate_aligned((row_count, get_vector_width(dtype)), dtype)


def _get_panel_lanes(panel: Array) -> Lanes:
    return Lanes(0, get_vector_width(panel.dtype))


def _get_block_columns(matrix: Array, start: Value) -> list[Value]:
    """Return the column indices of a block from `start`. Past the end, the last is repeated."""
    return [minimum(start + q, matrix.shape[1] - 1) for q in range(_ACCUMULATOR_ROWS)]


def _flush_negligible(values: Value, reference: Value, dtype: np.dtype) -> Value:
    """Return `values`, with 0 where the square of their ratio to `reference` would be subnormal.

    At a fine scale, a factor's entries decay geometrically away from the diagonal, and arithmetic
    on subnormal numbers takes many times as long.
    """
    min_ratio = float(np.finfo(dtype).smallest_normal) ** 0.5
    return where(abs(values) < min_ratio * reference, 0, values)


def _multiply_block(
    left: Array, i: Value, panel: Array, start: Index, stop: Index
) -> Sequence[Variable]:
    """Return Σ_k left[k, i + q] panel[k] over start ≤ k < stop, for each row q of a block."""
    sums = [zeros(panel.dtype) for _ in range(_ACCUMULATOR_ROWS)]
    columns = _get_block_columns(left, i)
    for left_row, panel_row in for_rows([left, panel], start, stop):
        vector = panel_row[_get_panel_lanes(panel)]
        for total, column in zip(sums, columns, strict=True):
            total += left_row[column] * vector
    return sums


def _substitute_forward(
    R: Array, panel: Array, start: Index, stop: Index, solve_row: Callable[[Value, Value], Value]
) -> None:
    """For each row i in turn, set panel[i] = solve_row(i, Σ_k R[k, i] panel[k]), start ≤ k < i."""
    for i in for_range(start, stop, _ACCUMULATOR_ROWS):
        sums = _multiply_block(R, i, panel, start, i)
        columns = _get_block_columns(R, i)
        for row, q in for_valid_rows(range(_ACCUMULATOR_ROWS), i, stop):
            solution = solve_row(row, sums[q])
            panel[row, _get_panel_lanes(panel)] = solution
            for total, column in zip(sums[q + 1 :], columns[q + 1 :], strict=True):
                total += R[row, column] * solution


@JitFunction
def factorize_strip(A: Array, first_column: Value, panel: Array, info: Array) -> None:
    """Overwrite the upper triangle of `A` with R, where A = RᵀR.

    `A` may be only the first rows of the matrix. Its columns before `first_column` are factorized
    already. As in LAPACK, info[0] is set to the 1-based row of the first nonpositive pivot.
    """

    def solve_row(j: Lanes, row: Value, partial_sum: Value) -> Value:
        remainder = A[row, j] - partial_sum
        pivot = Variable(A[row, row])
        with if_then(row >= j.start):  # the pivot is among these columns
            panel[row, _get_panel_lanes(panel)] = remainder
            pivot.set_value(sqrt(panel[row, row - j.start]))
            with if_then(~(pivot > 0) & (info[0] == 0)):
                info[0] = row + 1
        solution = where(j.is_before(row), 0, remainder * (1 / pivot))
        solution = _flush_negligible(solution, pivot, A.dtype)
        A[row, j] = solution
        return solution

    for j in for_lanes(A.shape[1], A.dtype, first_column):
        row_stop = minimum(A.shape[0], j.start + j.size)
        _substitute_forward(A, panel, 0, row_stop, partial(solve_row, j))


@JitFunction
def invert_factor(R: Array, panel: Array, out: Array) -> None:
    """Set `out` to R⁻ᵀ or to its first columns, in the lower triangle and up to a vector above."""

    def solve_row(j: Lanes, row: Value, partial_sum: Value) -> Value:
        is_diagonal = j.is_before(row + 1) & ~j.is_before(row)
        identity_row = is_diagonal.astype(np.int32).astype(R.dtype)
        solution = (identity_row - partial_sum) * (1 / R[row, row])
        out[row, j] = solution
        return solution

    for j in for_lanes(out.shape[1], R.dtype):
        _substitute_forward(R, panel, j.start, R.shape[0], partial(solve_row, j))


@JitFunction
def multiply_weighted(
    left: Array, weights: Array, right: Array, flags: Value, panel: Array, out: Array
) -> None:
    """Set the upper triangle of `out` to leftᵀ diag(weights) right.

    `flags` combines LOWER_TRIANGULAR_INPUTS, FULL_OUTPUT and ACCUMULATE.
    """
    is_triangular = (flags & LOWER_TRIANGULAR_INPUTS) != 0
    is_full = (flags & FULL_OUTPUT) != 0
    accumulates = (flags & ACCUMULATE) != 0
    depth = right.shape[0]
    row_count = out.shape[0]
    for j in for_lanes(out.shape[1], out.dtype):
        for k in for_range(where(is_triangular, j.start, 0), depth):
            panel[k, _get_panel_lanes(panel)] = weights[k] * right[k, j]
        row_stop = where(is_full, row_count, minimum(row_count, j.start + j.size))
        for i in for_range(0, row_stop, _ACCUMULATOR_ROWS):
            first_nonzero = where(is_triangular, maximum(i, j.start), 0)
            sums = _multiply_block(left, i, panel, first_nonzero, depth)
            for row, total in for_valid_rows(sums, i, row_count):
                out[row, j] = where(accumulates, out[row, j] + total, total)


@JitFunction
def substitute_rows(R: Array, rows: Array, is_backward: Value) -> None:
    """Overwrite each row v of `rows` with R⁻ᵀv, or with R⁻¹v if `is_backward`."""
    n = R.shape[0]
    for step in for_range(n):
        for t in for_range(rows.shape[0]):
            with if_then(is_backward == 0):
                solution = rows[t, step] / R[step, step]
                rows[t, step] = solution
                for j in for_lanes(n, R.dtype, step + 1):
                    rows[t, j] -= solution * R[step, j]
            with if_then(is_backward != 0):
                k = n - 1 - step
                rows[t, k] = (rows[t, k] - dot(rows[t], R[k], n, k + 1)) / R[k, k]


@JitFunction
def substitute_row_panels(R: Array, panel: Array, rows: Array) -> None:
    """Overwrite each row v of `rows` with R⁻ᵀv, one row in each column of `panel` at a time."""
    n = R.shape[0]
    vector_width = get_vector_width(R.dtype)

    def for_panel_entries(column_count: Value) -> Iterator[tuple[Value, Value]]:
        for start in for_range(0, n, _TRANSPOSE_BLOCK):
            for t in for_range(column_count):
                for k in for_range(start, minimum(start + _TRANSPOSE_BLOCK, n)):
                    yield k, t

    def solve_row(row: Value, partial_sum: Value) -> Value:
        return (panel[row, _get_panel_lanes(panel)] - partial_sum) * (1 / R[row, row])

    for first_row in for_range(0, rows.shape[0], vector_width):
        row_count = minimum(rows.shape[0] - first_row, vector_width)
        for k, t in for_panel_entries(row_count):
            panel[k, t] = rows[first_row + t, k]
        _substitute_forward(R, panel, 0, n, solve_row)
        for k, t in for_panel_entries(row_count):
            rows[first_row + t, k] = panel[k, t]

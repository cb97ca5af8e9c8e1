# Triton's annotations reject every call of one of its JIT functions.
# ty: ignore[invalid-argument-type]
"""Triton kernels that compute kernel values in GPU registers, from direct differences.

Points are (D, count) tensors, and kernels are packed as `packing` describes. A tile pairs
TILE_ROWS points with TILE_COLUMNS points. GPU threads divide the columns among them, so a sum over
the rows stays within one thread.

Triton interprets the annotations of its kernels' parameters, so only constants have one.
"""

import threading
from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vacua.backends import packing, profile_tables
from vacua.backends.packing import PackedKernel

MAX_VECTORS = 2  # with more, a matrix product with a stored block is faster
TILE_ROWS = tl.constexpr(4)
TILE_COLUMNS = tl.constexpr(512)
_TILES_PER_RUN = tl.constexpr(64)  # summed in the points' dtype, before they are added in float64
_TARGET_PROGRAM_COUNT = 4096  # enough to occupy a GPU

_EXPONENTIAL_FORM = tl.constexpr(packing.EXPONENTIAL_FORM)
_SQRT_FORM = tl.constexpr(packing.SQRT_FORM)
_UNROLL = tl.constexpr(packing.FEATURE_UNROLL)
_LAYOUT_FIELD_COUNT = tl.constexpr(packing.LAYOUT_FIELD_COUNT)
_START = tl.constexpr(packing.START)
_STOP = tl.constexpr(packing.STOP)
_POWER = tl.constexpr(packing.POWER)
_FORM = tl.constexpr(packing.FORM)
_CODE_COUNT = tl.constexpr(packing.CODE_COUNT)
_COEFFICIENT_COUNT = tl.constexpr(packing.COEFFICIENT_COUNT)
_RATE = tl.constexpr(packing.RATE)
_POLE = tl.constexpr(packing.POLE)
_CONSTANT = tl.constexpr(packing.CONSTANT)
_MAX_SQRT_DISTANCE = tl.constexpr(packing.MAX_SQRT_DISTANCE)
_NODES = tl.constexpr(profile_tables.NODES)
_PIECES = tl.constexpr(profile_tables.PIECES)
_FLOATS_PER_PIECE = tl.constexpr(1 << profile_tables.OFFSET_BITS)
_FIRST_PIECE_BITS = tl.constexpr(profile_tables.FIRST_PIECE_BITS)

_launch_lock = threading.Lock()  # neither a first compilation nor the interpreter is thread-safe

# One compilation for each dtype serves all sizes and all slices.
_jit_entry_point = triton.jit(
    do_not_specialize=["n", "m", "a_stride", "b_stride", "term_count"],
    do_not_specialize_on_alignment=["a", "b", "layout", "coefficients", "tables"],
)


@triton.jit
def _compute_distances(
    rows, row_stride, columns, column_stride, start, stop, code_count, IS_SQUARED: tl.constexpr
):
    r = tl.zeros((TILE_ROWS, TILE_COLUMNS), rows.dtype.element_ty)
    for k in range(start - 2 * code_count, start - code_count):
        is_unequal = tl.load(rows + k * row_stride) != tl.load(columns + k * column_stride)
        gap = tl.load(rows + (k + code_count) * row_stride)
        r += tl.where(is_unequal, gap * gap if IS_SQUARED else gap, 0.0)
    rows = rows + start * row_stride
    columns = columns + start * column_stride
    for _ in range(start, stop, _UNROLL):
        for _k in tl.static_range(_UNROLL):
            difference = tl.load(rows) - tl.load(columns)
            r += difference * difference if IS_SQUARED else tl.abs(difference)
            rows = rows + row_stride
            columns = columns + column_stride
    return r


@triton.jit
def _evaluate_table(table, r):
    bits = r.to(tl.float64).to(tl.int64, bitcast=True)
    piece = bits // _FLOATS_PER_PIECE - _FIRST_PIECE_BITS
    u = (bits % _FLOATS_PER_PIECE).to(tl.float64) * (2 / _FLOATS_PER_PIECE) - 1
    u = tl.where(piece < _PIECES, u, 1)
    polynomial = table + _NODES * tl.where(piece < 0, _PIECES, tl.minimum(piece, _PIECES - 1))
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float64)
    for k in range(_NODES):
        total = total * u + tl.load(polynomial + (_NODES - 1 - k))
    return total.to(r.dtype)


@triton.jit
def _evaluate_tile(
    rows,
    row_stride,
    columns,
    column_stride,
    layout,
    coefficients,
    tables,
    term_count,
    HAS_TABLES: tl.constexpr,
):
    """Return a tile's kernel values. `rows` and `columns` point to their points' first features."""
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), rows.dtype.element_ty)
    for term_index in range(term_count):
        term_layout = layout + _LAYOUT_FIELD_COUNT * term_index
        start = tl.load(term_layout + _START)
        stop = tl.load(term_layout + _STOP)
        code_count = tl.load(term_layout + _CODE_COUNT)
        if tl.load(term_layout + _POWER) == 2:
            r = _compute_distances(
                rows, row_stride, columns, column_stride, start, stop, code_count, True
            )
        else:
            r = _compute_distances(
                rows, row_stride, columns, column_stride, start, stop, code_count, False
            )
        form = tl.load(term_layout + _FORM)
        term_coefficients = coefficients + _COEFFICIENT_COUNT * term_index
        cubic = term_coefficients + _CONSTANT
        pole = tl.load(term_coefficients + _POLE)
        c0 = tl.load(cubic)
        if form == _EXPONENTIAL_FORM:
            total += c0 * tl.exp(-tl.load(term_coefficients + _RATE) * r)
        elif form == _SQRT_FORM:
            s = tl.minimum(tl.sqrt(r), _MAX_SQRT_DISTANCE)
            factor = c0 + s * (
                tl.load(cubic + 1) + s * (tl.load(cubic + 2) + s * tl.load(cubic + 3))
            )
            if pole != 0:
                factor += tl.where(s > 0, pole / tl.where(s > 0, s, 1.0), 0.0)
            total += factor * tl.exp(-s)
        elif HAS_TABLES:
            total += c0 * _evaluate_table(tables + form * ((_PIECES + 1) * _NODES), r)
    return total


@_jit_entry_point
def fill_gram_kernel(
    a,
    n,
    a_stride,
    b,
    m,
    b_stride,
    layout,
    coefficients,
    tables,
    term_count,
    out,
    HAS_TABLES: tl.constexpr,
):
    """Set out[i, j] = k(a_i, b_j) for `n` points `a` and `m` points `b`, one tile a program."""
    tiles_per_row = tl.cdiv(m, TILE_COLUMNS)
    i = (tl.program_id(0) // tiles_per_row) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    j = (tl.program_id(0) % tiles_per_row) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    rows = a + tl.minimum(i, n - 1)
    columns = b + tl.minimum(j, m - 1)
    values = _evaluate_tile(
        rows, a_stride, columns, b_stride, layout, coefficients, tables, term_count, HAS_TABLES
    )
    tl.store(out + i.to(tl.int64) * m + j, values, mask=(i < n) & (j < m))


@_jit_entry_point
def multiply_gram_kernel(
    a,
    n,
    a_stride,
    b,
    m,
    b_stride,
    layout,
    coefficients,
    tables,
    term_count,
    vectors,
    out,
    HAS_TABLES: tl.constexpr,
):
    """Set `out`, (partial sums, n, 2), to partial sums of K times `vectors`, (m, 2).

    Program (p, q) takes tile p of the points `a` as its columns. It sums over run q of the points
    `b`, and over each later run at a stride of the number of partial sums.
    """
    i = tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    columns = a + tl.minimum(i, n - 1)
    run_length = _TILES_PER_RUN * TILE_ROWS
    first_total = tl.zeros((1, TILE_COLUMNS), tl.float64)
    second_total = tl.zeros((1, TILE_COLUMNS), tl.float64)
    for run_start in range(tl.program_id(1) * run_length, m, tl.num_programs(1) * run_length):
        first_sum = tl.zeros((1, TILE_COLUMNS), a.dtype.element_ty)
        second_sum = tl.zeros((1, TILE_COLUMNS), a.dtype.element_ty)
        for tile_start in range(run_start, tl.minimum(run_start + run_length, m), TILE_ROWS):
            j = tile_start + tl.arange(0, TILE_ROWS)[:, None]
            rows = b + tl.minimum(j, m - 1)
            entries = vectors + 2 * j.to(tl.int64)
            values = _evaluate_tile(
                rows,
                b_stride,
                columns,
                a_stride,
                layout,
                coefficients,
                tables,
                term_count,
                HAS_TABLES,
            )
            first_sum += tl.sum(values * tl.load(entries, j < m, 0.0), 0, keep_dims=True)
            second_sum += tl.sum(values * tl.load(entries + 1, j < m, 0.0), 0, keep_dims=True)
        first_total = first_total + first_sum.to(tl.float64)
        second_total = second_total + second_sum.to(tl.float64)
    outputs = out + 2 * (tl.program_id(1).to(tl.int64) * n + i)
    tl.store(outputs, first_total, mask=i < n)
    tl.store(outputs + 1, second_total, mask=i < n)


def _launch_kernel(
    program: Any,
    grid: tuple[int, ...],
    a: Tensor,
    b: Tensor,
    kernel: PackedKernel,
    *tensors: Tensor,
) -> None:
    """Launch `program` on `grid`. `tensors` are its arguments between the kernel and the flag."""
    has_tables = kernel.tables.numel() > 1
    with _launch_lock, torch.cuda.device(a.device) if a.is_cuda else nullcontext():
        program[grid](
            a,
            a.shape[1],
            a.stride(0),
            b,
            b.shape[1],
            b.stride(0),
            kernel.layout,
            kernel.coefficients,
            kernel.tables,
            len(kernel.layout),
            *tensors,
            has_tables,
            enable_fp_fusion=True,
        )


def compute_gram(a: Tensor, b: Tensor, kernel: PackedKernel) -> Tensor:
    """Return the matrix k(a_i, b_j) under `kernel`, for the (D, count) tensors `a` and `b`."""
    gram = a.new_empty((a.shape[1], b.shape[1]))
    row_tile_count = triton.cdiv(a.shape[1], TILE_ROWS.value)
    column_tile_count = triton.cdiv(b.shape[1], TILE_COLUMNS.value)
    _launch_kernel(fill_gram_kernel, (row_tile_count * column_tile_count,), a, b, kernel, gram)
    return gram


def multiply_gram(a: Tensor, b: Tensor, kernel: PackedKernel, vectors: Tensor) -> Tensor:
    """Return Σ_j k(a_i, b_j) vectors[j] in float64, for at most MAX_VECTORS `vectors`.

    Partial sums are added in a fixed order, with no atomics, so the result is deterministic.
    """
    vector_count = vectors.shape[1]
    tile_count = triton.cdiv(a.shape[1], TILE_COLUMNS.value)
    run_count = triton.cdiv(b.shape[1], _TILES_PER_RUN.value * TILE_ROWS.value)
    partial_sum_count = min(triton.cdiv(_TARGET_PROGRAM_COUNT, tile_count), run_count)
    padded_vectors = torch.nn.functional.pad(vectors, (0, MAX_VECTORS - vector_count)).contiguous()
    partial_sums = a.new_empty((partial_sum_count, a.shape[1], MAX_VECTORS), dtype=torch.float64)
    grid = tile_count, partial_sum_count
    _launch_kernel(multiply_gram_kernel, grid, a, b, kernel, padded_vectors, partial_sums)
    return partial_sums.sum(dim=0)[:, :vector_count].contiguous()

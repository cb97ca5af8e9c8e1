"""Traced building blocks that evaluate a kernel between a few rows and one vector of points.

One side of a pair comes from `rows` and the other from a tile, as `packing` describes them.
Distances are sums of direct differences, so nothing cancels at fine scales, and equal points are at
distance exactly 0.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from vacua.backends.cpu.tracing import (
    Array,
    Index,
    Lanes,
    Value,
    Variable,
    evaluate_polynomial,
    exp_negative,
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
from vacua.backends.packing import (
    CODE_COUNT,
    COEFFICIENT_COUNT,
    CONSTANT,
    EXPONENTIAL_FORM,
    FORM,
    MAX_SQRT_DISTANCE,
    POLE,
    POWER,
    QUANTIZATION_LEVELS,
    RATE,
    SQRT_FORM,
    START,
    STOP,
    TILE_SIZE,
    PackedKernel,
)
from vacua.backends.profile_tables import (
    FIRST_PIECE_BITS,
    MAX_DISTANCE,
    MIN_DISTANCE,
    NODES,
    OFFSET_BITS,
    PIECES,
)

BLOCK_ROWS = 4  # rows that are evaluated together, so that they share each load from a tile


def get_row_block(array: Array, start: Index, row_count: int = BLOCK_ROWS) -> list[Array]:
    """Return `row_count` rows of `array` from `start`. Past the end, the last row is repeated."""
    return [array[minimum(start + q, array.shape[0] - 1)] for q in range(row_count)]


def for_valid_rows[Item](
    items: Sequence[Item], start: Value, stop: Index
) -> Iterator[tuple[Value, Item]]:
    """Yield (row index, item) for the `items` of a row block from `start` that precede `stop`."""
    for q, item in enumerate(items):
        with if_then(start + q < stop):
            yield start + q, item


def for_tile_vectors(stop: Index, dtype: np.dtype, start: Index = 0) -> Iterator[Lanes]:
    """Loop over the unmasked vectors of `dtype` that cover a tile from `start` to `stop`."""
    vector_width = get_vector_width(dtype)
    aligned_start = maximum(start, 0) // vector_width * vector_width
    for j in for_range(aligned_start, minimum(stop, TILE_SIZE), vector_width):
        yield Lanes(j, vector_width)


def branch_on_power(term_layout: Array) -> Iterator[bool]:
    """Trace the body for power 2, yielding True, and for power 1. Only the term's branch runs."""
    for power in (2, 1):
        with if_then(term_layout[POWER] == power):
            yield power == 2


def compute_block_distances(
    rows: Sequence[Array], tile: Array, j: Lanes, term_layout: Array
) -> Sequence[Value]:
    """Return one term's r from each of `rows` to the points `j` of `tile`."""
    start = term_layout[START]
    stop = term_layout[STOP]
    code_count = term_layout[CODE_COUNT]
    distances = [zeros(tile.dtype) for _ in rows]
    for gap_index in for_range(start - code_count, start):
        code_index = gap_index - code_count
        tile_codes = tile[code_index, j]
        gap = rows[0][gap_index]
        gap = where(term_layout[POWER] == 2, gap * gap, gap)
        for row, r in zip(rows, distances, strict=True):
            r.set_value(where(row[code_index] != tile_codes, r + gap, r))
    for is_squared in branch_on_power(term_layout):
        for tile_row, *row_features in for_rows([tile, *rows], start, stop):
            tile_features = tile_row[j]
            for row_feature, r in zip(row_features, distances, strict=True):
                difference = tile_features - row_feature
                r += difference * difference if is_squared else abs(difference)
    return distances


def _evaluate_table(table: Array, r: Value) -> Value:
    """Return the tabulated profile at the float64 scalar `r`."""
    bits = minimum(r, MAX_DISTANCE).view(np.int64)
    piece = where(r < MIN_DISTANCE, PIECES, (bits >> OFFSET_BITS) - FIRST_PIECE_BITS)
    offset = bits & ((1 << OFFSET_BITS) - 1)
    u = offset.astype(np.float64) * 2.0 ** (1 - OFFSET_BITS) - 1
    return evaluate_polynomial(u, [table[piece, k] for k in range(NODES)])


def evaluate_profiles(
    kernels: Sequence[PackedKernel], term_index: Index, distances: Sequence[Value]
) -> Sequence[Sequence[Value]]:
    """Return one term's values at each vector of `distances`, for each of `kernels`.

    `kernels` is one kernel, or two derivatives of one kernel, which share their exponential.
    """
    dtype = kernels[0].coefficients.dtype
    vector_width = get_vector_width(dtype)
    results = [[zeros(dtype) for _ in distances] for _ in kernels]
    forms = [kernel.layout[term_index, FORM] for kernel in kernels]

    def for_kernels_with_form(form: int) -> Iterator[tuple[list[Variable], Array]]:
        for values, kernel, kernel_form in zip(results, kernels, forms, strict=True):
            with if_then(kernel_form == form):
                yield values, kernel.coefficients[term_index]

    with if_then((forms[0] == EXPONENTIAL_FORM) | (forms[-1] == EXPONENTIAL_FORM)):
        rate = maximum(
            kernels[0].coefficients[term_index, RATE], kernels[-1].coefficients[term_index, RATE]
        )
        decays = [exp_negative(rate * r) for r in distances]
        for values, coefficients in for_kernels_with_form(EXPONENTIAL_FORM):
            for value, decay in zip(values, decays, strict=True):
                value.set_value(coefficients[CONSTANT] * decay)

    with if_then((forms[0] == SQRT_FORM) | (forms[-1] == SQRT_FORM)):
        roots = [minimum(sqrt(r), MAX_SQRT_DISTANCE) for r in distances]
        decays = [exp_negative(s) for s in roots]
        for values, coefficients in for_kernels_with_form(SQRT_FORM):
            for value, s, decay in zip(values, roots, decays, strict=True):
                cubic = [coefficients[k] for k in range(CONSTANT, COEFFICIENT_COUNT)]
                value.set_value(evaluate_polynomial(s, cubic) * decay)
            with if_then(coefficients[POLE] != 0):
                for value, s, decay in zip(values, roots, decays, strict=True):
                    value += where(s > 0, coefficients[POLE] / s, 0) * decay

    for values, kernel, form in zip(results, kernels, forms, strict=True):
        with if_then(form >= 0):
            # A table is read one lane at a time, so the vectors go through memory.
            lane_count = len(distances) * vector_width
            buffer = Array.allocate_scratch(dtype, lane_count)
            for q, r in enumerate(distances):
                buffer[Lanes(q * vector_width, vector_width)] = r
            for k in for_range(lane_count):
                weight = kernel.coefficients[term_index, CONSTANT]
                buffer[k] = weight * _evaluate_table(kernel.tables[form], buffer[k].astype(float))
            for q, value in enumerate(values):
                value.set_value(buffer[Lanes(q * vector_width, vector_width)])
    return results


def evaluate_kernel(
    rows: Sequence[Array], tile: Array, j: Lanes, kernel: PackedKernel
) -> Sequence[Value]:
    """Return the value of `kernel` from each of `rows` to the points `j` of `tile`."""
    totals = [zeros(tile.dtype) for _ in rows]
    for term_index in for_range(kernel.layout.shape[0]):
        distances = compute_block_distances(rows, tile, j, kernel.layout[term_index])
        (values,) = evaluate_profiles([kernel], term_index, distances)
        for total, value in zip(totals, values, strict=True):
            total += value
    return totals


class GramCache:
    """The kernel values of one row block against one tile, which may be cached between calls.

    An integer `cache` holds values quantized to multiples of k(x, x) / QUANTIZATION_LEVELS. Blocks
    beyond the end of the cache are quantized too, so that no result depends on the free memory.

    Args:
        cache: (cached tile count, TILE_SIZE, TILE_SIZE), for the current strip of rows.
        tile_index: The tile.
        row_start: The block's first row within the strip.
        scratch: (BLOCK_ROWS, TILE_SIZE), in the dtype of the points.
        kernel: The kernel, for k(x, x).

    Attributes:
        is_cached: Whether `cache` extends to this tile.
        values: The block in the dtype of the points, with at least BLOCK_ROWS rows.
    """

    def __init__(
        self,
        cache: Array,
        tile_index: Value,
        row_start: Value,
        scratch: Array,
        kernel: PackedKernel,
    ) -> None:
        self.is_cached = tile_index < cache.shape[0]
        self._kernel = kernel
        self._is_quantized = cache.dtype != scratch.dtype
        uncached = scratch
        if self._is_quantized:
            uncached = Array.allocate_scratch(cache.dtype, BLOCK_ROWS, TILE_SIZE)
        cached = cache[tile_index].slice_from(row_start, 0)  # its row stride is TILE_SIZE too
        self._storage = uncached.replace_if(self.is_cached, cached)
        self.values = scratch if self._is_quantized else self._storage

    def _compute_quantization_step(self) -> Value:
        coefficients = self._kernel.coefficients
        step = zeros(self.values.dtype, 0)
        for term_index in for_range(coefficients.shape[0]):
            step += coefficients[term_index, CONSTANT] / QUANTIZATION_LEVELS
        return step

    def store_block(self) -> None:
        """Write `values` to the cache. Without quantization they are there already."""
        if not self._is_quantized:
            return
        step = self._compute_quantization_step()
        for q in for_range(BLOCK_ROWS):
            for j in for_tile_vectors(TILE_SIZE, self.values.dtype):
                level = minimum(self.values[q, j] * (1 / step) + 0.5, QUANTIZATION_LEVELS)
                self._storage[q, j] = level.astype(np.int32)

    def load_block(self) -> None:
        """Read `values` from the cache. Without quantization they are there already."""
        if not self._is_quantized:
            return
        step = self._compute_quantization_step()
        for q in for_range(BLOCK_ROWS):
            for j in for_tile_vectors(TILE_SIZE, self.values.dtype):
                self.values[q, j] = self._storage[q, j].astype(np.int32) * step

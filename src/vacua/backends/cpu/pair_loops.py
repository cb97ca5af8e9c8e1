"""Compiled sums over pairs of points: Gram matrices, products with them, and their gradients.

`rows` is (m, D) and `tiles` holds `point_count` points, as `packing` describes them.
"""

from collections.abc import Callable, Sequence
from functools import partial

from vacua.backends.cpu.blocks import (
    BLOCK_ROWS,
    GramCache,
    branch_on_power,
    compute_block_distances,
    evaluate_kernel,
    evaluate_profiles,
    for_tile_vectors,
    for_valid_rows,
    get_row_block,
)
from vacua.backends.cpu.jit import JitFunction
from vacua.backends.cpu.tracing import (
    Array,
    Index,
    Value,
    for_lanes,
    for_range,
    if_then,
    minimum,
    multiply_add,
    where,
    zeros,
)
from vacua.backends.packing import (
    CODE_COUNT,
    CONSTANT,
    POWER,
    START,
    STOP,
    TILE_SIZE,
    PackedKernel,
)


@JitFunction
def clear_matrix(matrix: Array) -> None:
    """Set every entry of `matrix` to 0."""
    for i in for_range(matrix.shape[0]):
        for j in for_lanes(matrix.shape[1], matrix.dtype):
            matrix[i, j] = 0


@JitFunction
def fill_gram(
    rows: Array,
    tiles: Array,
    point_count: Value,
    kernel: PackedKernel,
    diagonal_offset: Value,
    out: Array,
) -> None:
    """Set out[i, j] = k(row i, point j) for j ≥ diagonal_offset + i.

    Up to one vector of entries before that diagonal is set to 0, and the rest are not written.
    """
    row_count = rows.shape[0]
    for t in for_range(tiles.shape[0]):
        tile_start = t * TILE_SIZE
        for i in for_range(0, row_count, BLOCK_ROWS):
            row_block = get_row_block(rows, i)
            first_column = diagonal_offset + i - tile_start
            for j in for_tile_vectors(point_count - tile_start, rows.dtype, first_column):
                columns = j.shift_by(tile_start).mask_from(point_count)
                values = evaluate_kernel(row_block, tiles[t], j, kernel)
                for row, value in for_valid_rows(values, i, row_count):
                    out[row, columns] = where(columns.is_before(diagonal_offset + row), 0, value)


@JitFunction
def fill_distances(rows: Array, tiles: Array, term_layout: Array, out: Array) -> None:
    """Set out[i, j] to the r between row i and point j, for the term with this `term_layout`."""
    row_count = rows.shape[0]
    point_count = out.shape[1]
    for t in for_range(tiles.shape[0]):
        tile_start = t * TILE_SIZE
        for i in for_range(0, row_count, BLOCK_ROWS):
            for j in for_tile_vectors(point_count - tile_start, rows.dtype):
                row_block = get_row_block(rows, i)
                distances = compute_block_distances(row_block, tiles[t], j, term_layout)
                for row, r in for_valid_rows(distances, i, row_count):
                    out[row, j.shift_by(tile_start).mask_from(point_count)] = r


def _add_block_product(
    block: Sequence[Array],
    column_count: Index,
    vectors: Array,
    out: Array,
    row_start: Value,
    transposed: tuple[Array, Array] | None = None,
) -> None:
    """Add block[q] · vectors[k] to out[k, row_start + q], for each row q and each vector k.

    `transposed` is the (vectors, out) of a product with the block's transpose, in the same pass.
    """
    for k in for_range(vectors.shape[0]):
        totals = [zeros(vectors.dtype) for _ in block]
        row_entries = []
        if transposed:
            row_entries = [transposed[0][k, row_start + q] for q in range(BLOCK_ROWS)]
        for j in for_tile_vectors(column_count, vectors.dtype):
            values = [row[j] for row in block]
            vector = vectors[k, j]
            for total, value in zip(totals, values, strict=True):
                total += value * vector
            if transposed:
                column_sum = row_entries[1] * values[1]
                for q in (0, *range(2, BLOCK_ROWS)):
                    column_sum = multiply_add(row_entries[q], values[q], column_sum)
                transposed[1][k, j] += column_sum
        for row, total in for_valid_rows(totals, row_start, out.shape[1]):
            out[k, row] += total.sum()


@JitFunction
def add_gram_product(
    rows: Array,
    tiles: Array,
    point_count: Value,
    kernel: PackedKernel,
    vector_tiles: Array,
    out: Array,
    block_rows: int = BLOCK_ROWS,
) -> None:
    """Add (K V)ᵀ to `out`, (k, m), where `vector_tiles` holds V as zero-padded tiles."""
    block_buffer = Array.allocate_scratch(rows.dtype, block_rows, TILE_SIZE)
    block = get_row_block(block_buffer, 0, block_rows)
    for t in for_range(tiles.shape[0]):
        column_count = point_count - t * TILE_SIZE
        for i in for_range(0, rows.shape[0], block_rows):
            row_block = get_row_block(rows, i, block_rows)
            for j in for_tile_vectors(column_count, rows.dtype):
                values = evaluate_kernel(row_block, tiles[t], j, kernel)
                for block_row, value in zip(block, values, strict=True):
                    block_row[j] = value
            _add_block_product(block, column_count, vector_tiles[t], out, i)


@JitFunction
def add_symmetric_strip_product(
    rows: Array,
    tiles: Array,
    kernel: PackedKernel,
    strip_index: Value,
    cache: Array,
    is_cache_filled: Value,
    vector_tiles: Array,
    out: Array,
) -> None:
    """Add the part of K V that comes from one strip of K's lower triangle and from its transpose.

    `rows` are the points of tile `strip_index`, and `out` is tiled like `vector_tiles`. The first
    blocks of the strip are written to `cache`, or read from it if `is_cache_filled`.
    """
    scratch = Array.allocate_scratch(rows.dtype, BLOCK_ROWS, TILE_SIZE)
    for t in for_range(strip_index + 1):
        for i in for_range(0, rows.shape[0], BLOCK_ROWS):
            row_block = get_row_block(rows, i)
            gram_cache = GramCache(cache, t, i, scratch, kernel)
            block = [gram_cache.values[q] for q in range(BLOCK_ROWS)]
            with if_then(~gram_cache.is_cached | (is_cache_filled == 0)):
                for j in for_tile_vectors(TILE_SIZE, rows.dtype):
                    values = evaluate_kernel(row_block, tiles[t], j, kernel)
                    for block_row, value in zip(block, values, strict=True):
                        block_row[j] = value
                gram_cache.store_block()
            gram_cache.load_block()
            with if_then(t < strip_index):
                transposed = vector_tiles[strip_index], out[t]
                _add_block_product(
                    block, TILE_SIZE, vector_tiles[t], out[strip_index], i, transposed
                )
            with if_then(t == strip_index):
                _add_block_product(block, TILE_SIZE, vector_tiles[t], out[strip_index], i)


def _multiply_by_sign(weight: Value, difference: Value, itemsize: int) -> Value:
    """Return weight · sign(difference), by flipping the sign bit of `weight`."""
    integer_dtype = f"i{itemsize}"
    sign_bit = difference.view(integer_dtype) & -(1 << (8 * itemsize - 1))
    product = (weight.view(integer_dtype) ^ sign_bit).view(f"f{itemsize}")
    return where(difference != 0, product, 0)


def _add_weighted_differences(
    rows: Sequence[Array],
    tile: Array,
    term_layout: Array,
    weights: Array,
    start: Index,
    stop: Index,
    add_row_sums: Callable[[Value, list[Value]], None],
    tile_gradients: Array | None = None,
) -> None:
    """Sum weights[q, j] (rows[q][k] − tile[k, j]) over the tile's points from `start` to `stop`.

    At power 1, the difference is replaced by its sign. For a code, the gap stands for the
    difference where the codes are unequal, and each of the two points gets half of it.

    `add_row_sums(k, sums)` receives the sums of feature k, one for each row. If `tile_gradients` is
    given, the tile's points get their opposite sums there, and the rows get both halves of a gap.
    """
    dtype = tile.dtype
    code_count = term_layout[CODE_COUNT]
    for gap_index in for_range(term_layout[START] - code_count, term_layout[START]):
        code_index = gap_index - code_count
        totals = [zeros(dtype) for _ in rows]
        row_codes = [row[code_index] for row in rows]
        for j in for_tile_vectors(stop, dtype, start):
            tile_codes = tile[code_index, j]
            for q, total in enumerate(totals):
                total.set_value(where(tile_codes != row_codes[q], total + weights[q, j], total))
        gap = where(term_layout[POWER] == 2, rows[0][gap_index], 1)
        if tile_gradients is None:
            gap = gap * 0.5
        add_row_sums(gap_index, [total.sum() * gap for total in totals])

    for is_squared in branch_on_power(term_layout):
        for k in for_range(term_layout[START], term_layout[STOP]):
            totals = [zeros(dtype) for _ in rows]
            row_features = [row[k] for row in rows]
            for j in for_tile_vectors(stop, dtype, start):
                tile_features = tile[k, j]
                tile_total = 0 if tile_gradients is None else tile_gradients[k, j]
                for q, total in enumerate(totals):
                    difference = row_features[q] - tile_features
                    weight = weights[q, j]
                    if is_squared:
                        total += weight * difference
                        tile_total = tile_total - weight * difference
                    else:
                        signed_weight = _multiply_by_sign(weight, difference, dtype.itemsize)
                        total += signed_weight
                        tile_total = tile_total - signed_weight
                if tile_gradients is not None:
                    tile_gradients[k, j] = tile_total
            add_row_sums(k, [total.sum() for total in totals])


def _add_to_rows(out: Array, row_start: Value, feature: Value, sums: list[Value]) -> None:
    """Add the `sums` of a row block to one feature of `out`, (m, D)."""
    for row, total in for_valid_rows(sums, row_start, out.shape[0]):
        out[row, feature] += total


def _add_to_tiles(out: Array, row_start: Value, feature: Value, sums: list[Value]) -> None:
    """Add the `sums` of a row block to one feature of the tiles `out`. Padding rows add 0."""
    for q, total in enumerate(sums):
        out[row_start // TILE_SIZE, feature, row_start % TILE_SIZE + q] += total


@JitFunction
def add_feature_gradients(
    rows: Array,
    tiles: Array,
    point_count: Value,
    derivative: PackedKernel,
    weights: Array,
    coordinates: tuple[Array, Array, Array],
    out: Array,
) -> None:
    """For each term, add Σ_j weights[i, j] derivative(row i, point j) (z_i − z_j) to out[i].

    `coordinates` holds z: its rows, its tiles and its layout.
    """
    coordinate_rows, coordinate_tiles, coordinate_layout = coordinates
    pair_weights = Array.allocate_scratch(rows.dtype, BLOCK_ROWS, TILE_SIZE)
    for t in for_range(tiles.shape[0]):
        tile_start = t * TILE_SIZE
        for term_index in for_range(derivative.layout.shape[0]):
            term_layout = derivative.layout[term_index]
            for i in for_range(0, rows.shape[0], BLOCK_ROWS):
                row_block = get_row_block(rows, i)
                weight_block = get_row_block(weights, i)
                for j in for_tile_vectors(point_count - tile_start, rows.dtype):
                    distances = compute_block_distances(row_block, tiles[t], j, term_layout)
                    (derivatives,) = evaluate_profiles([derivative], term_index, distances)
                    columns = j.shift_by(tile_start).mask_from(point_count)
                    for q, value in enumerate(derivatives):
                        pair_weights[q, j] = value * weight_block[q][columns]
                _add_weighted_differences(
                    rows=get_row_block(coordinate_rows, i),
                    tile=coordinate_tiles[t],
                    term_layout=coordinate_layout[term_index],
                    weights=pair_weights,
                    start=0,
                    stop=point_count - tile_start,
                    add_row_sums=partial(_add_to_rows, out, i),
                )


@JitFunction
def add_symmetric_feature_gradients(
    rows: Array,
    tiles: Array,
    kernel: PackedKernel,
    derivative: PackedKernel,
    weights: Array,
    term_index: Value,
    gradient_tiles: Array,
    term_sums: Array,
) -> None:
    """Do `add_feature_gradients` for one term within one set of points, visiting each pair once.

    `weights` is symmetric, and only its upper triangle is read. Gradients are added to
    `gradient_tiles`; for the gap of a code, only their sum over the points is meaningful.
    term_sums[term_index] is set to Σ_ij weights[i, j] k(point i, point j).
    """
    pair_weights = Array.allocate_scratch(rows.dtype, BLOCK_ROWS, TILE_SIZE)
    point_count = rows.shape[0]
    term_layout = derivative.layout[term_index]
    term_sum = zeros(float, 0)
    for t in for_range(tiles.shape[0]):
        tile_start = t * TILE_SIZE
        for i in for_range(0, minimum(point_count, tile_start + TILE_SIZE), BLOCK_ROWS):
            row_block = get_row_block(rows, i)
            weight_block = get_row_block(weights, i)
            block_sum = zeros(rows.dtype)
            for j in for_tile_vectors(point_count - tile_start, rows.dtype, i - tile_start):
                distances = compute_block_distances(row_block, tiles[t], j, term_layout)
                columns = j.shift_by(tile_start).mask_from(point_count)
                values, derivatives = evaluate_profiles([kernel, derivative], term_index, distances)
                for q in range(BLOCK_ROWS):
                    weight = where(columns.is_before(i + q + 1), 0, weight_block[q][columns])
                    pair_weights[q, j] = weight * derivatives[q]
                    block_sum += weight * values[q]
            term_sum += 2 * block_sum.sum()
            _add_weighted_differences(
                rows=row_block,
                tile=tiles[t],
                term_layout=term_layout,
                weights=pair_weights,
                start=i - tile_start,
                stop=point_count - tile_start,
                add_row_sums=partial(_add_to_tiles, gradient_tiles, i),
                tile_gradients=gradient_tiles[t],
            )
    for i in for_range(point_count):
        term_sum += weights[i, i] * kernel.coefficients[term_index, CONSTANT]  # the value at r = 0
    term_sums[term_index] = term_sum

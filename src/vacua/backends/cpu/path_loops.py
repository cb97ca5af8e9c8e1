"""Compiled kernel sums along permutation paths between two rows, for Shapley values.

When one column of a row changes, its distance to each center changes only by that column's part. So
a step costs one addition and one profile evaluation for each center, for any number of columns.

Path p copies the columns of others[p] into `x` in the order orders[p]. On a second pass it restores
those of `x`, in the same order. `x` and `others` hold warped features, before the metric.

`metric` is a tuple of: the first feature of each column, with the feature count appended; whether
each feature is a code; each feature's scale; and Uᵀ.
"""

from collections.abc import Iterator

from vacua.backends.cpu.blocks import (
    BLOCK_ROWS,
    branch_on_power,
    compute_block_distances,
    evaluate_profiles,
    for_tile_vectors,
)
from vacua.backends.cpu.jit import JitFunction
from vacua.backends.cpu.tracing import (
    Array,
    Lanes,
    Value,
    Variable,
    for_lanes,
    for_range,
    get_vector_width,
    if_then,
    maximum,
    minimum,
    where,
    zeros,
)
from vacua.backends.packing import POWER, TILE_SIZE, PackedKernel

type Metric = tuple[Array, Array, Array, Array]
type Centers = tuple[Array, Value, PackedKernel, Array, Array]

_PASS_COUNT = 2


def _for_changed_features(
    x: Array, other: Array, pass_index: Value, column: Value, column_starts: Array
) -> Iterator[tuple[Value, Value, Value]]:
    """Yield (feature, old value, new value) for each feature of `column` that the step changes."""
    for f in for_range(column_starts[column], column_starts[column + 1]):
        with if_then(x[f] != other[f]):
            is_first_pass = pass_index == 0
            yield f, where(is_first_pass, x[f], other[f]), where(is_first_pass, other[f], x[f])


def _compute_quadratic_increments(
    x: Array, others: Array, orders: Array, metric: Metric, projection: Array, out: Array
) -> None:
    """Set out[path, pass, f] to the part of feature f's change in r that all centers share.

    At power 2, changing feature f of z by δ adds 2δ (Σz)_f + δ² Σ_ff − 2δ (Σc)_f to the r between z
    and a center c. The shared part is the first two terms. `projection` is a buffer for Uz.
    """
    column_starts, _, scales, U_transposed = metric
    rank = projection.shape[0]
    for k in for_range(rank):
        projection[k] = 0
        for f in for_range(x.shape[0]):
            projection[k] += U_transposed[f, k] * x[f]
    for path in for_range(others.shape[0]):  # each ends where it starts, at `x`
        for pass_index in for_range(_PASS_COUNT):
            for step in for_range(orders.shape[1]):
                for f, old, new in _for_changed_features(
                    x, others[path], pass_index, orders[path, step], column_starts
                ):
                    delta = new - old
                    products = zeros(x.dtype)
                    for k in for_lanes(rank, x.dtype):
                        loading = U_transposed[f, k]
                        products += loading * (2 * projection[k] + loading * delta)
                        projection[k] += loading * delta
                    coefficient = scales[f] * scales[f] * (old + new) + products.sum()
                    out[path, pass_index, f] = delta * coefficient


def _add_value_changes(
    distances: Array,
    kernel: PackedKernel,
    center_count: Value,
    alpha: Array,
    values: Array,
    out: Array,
) -> None:
    """Add Σ_j alpha[:, j] (𝒦(distances[j]) − values[j]) to `out`, and update `values`."""
    dtype = distances.dtype
    vector_width = get_vector_width(dtype)
    changes = Array.allocate_scratch(dtype, TILE_SIZE)
    for start in for_range(0, center_count, BLOCK_ROWS * vector_width):
        vectors = [Lanes(start + q * vector_width, vector_width) for q in range(BLOCK_ROWS)]
        # Rounding may have left a distance just below 0.
        clipped_distances = [maximum(distances[j], 0) for j in vectors]
        (new_values,) = evaluate_profiles([kernel], 0, clipped_distances)
        for j, new_value in zip(vectors, new_values, strict=True):
            changes[j] = new_value - values[j]
            values[j] = new_value
    for target in for_range(out.shape[0]):
        total = zeros(dtype)
        for j in for_tile_vectors(center_count, dtype):
            total += alpha[target, j] * changes[j]
        out[target] += total.sum()


def _update_for_code(
    distances: Array, center_count: Value, center_codes: Array, gap: Value, old: Value, new: Value
) -> None:
    """Update `distances` for a code that changes from `old` to `new`."""
    dtype = distances.dtype
    for j in for_tile_vectors(center_count, dtype):
        distances[j] += where(center_codes[j] == old.astype(dtype), gap, 0)
        distances[j] -= where(center_codes[j] == new.astype(dtype), gap, 0)


def _accumulate_row_changes(
    point: Array,
    centers: Centers,
    metric: Metric,
    x: Array,
    others: Array,
    orders: Array,
    increments: Array,
    out: Array,
) -> None:
    """Add to out[path, pass, step] the changes from the row `x`, whose features are `point`."""
    tiles, total_count, kernel, alpha, table = centers
    column_starts, is_code, scales, _ = metric
    dtype = point.dtype
    term_layout = kernel.layout[0]
    initial_distances = Array.allocate_scratch(dtype, TILE_SIZE)
    initial_values = Array.allocate_scratch(dtype, TILE_SIZE)
    distances = Array.allocate_scratch(dtype, TILE_SIZE)
    values = Array.allocate_scratch(dtype, TILE_SIZE)

    def update_distances(
        center_count: Value, centers_row: Array, f: Value, old: Value, new: Value, shared: Array
    ) -> None:
        """Update `distances` for feature `f`, given its table row and the pass's increments."""
        with if_then(is_code[f] != 0):
            gap = where(term_layout[POWER] == 2, scales[f] * scales[f], abs(scales[f]))
            _update_for_code(distances, center_count, centers_row, gap.astype(dtype), old, new)
        with if_then(is_code[f] == 0):
            for is_squared in branch_on_power(term_layout):
                if is_squared:
                    increment = shared[f].astype(dtype)
                    multiplier = (2 * (old - new)).astype(dtype)
                    for j in for_tile_vectors(center_count, dtype):
                        distances[j] += increment + multiplier * centers_row[j]
                else:
                    old_feature = (old * scales[f]).astype(dtype)
                    new_feature = (new * scales[f]).astype(dtype)
                    for j in for_tile_vectors(center_count, dtype):
                        center = centers_row[j]
                        distances[j] += abs(new_feature - center) - abs(old_feature - center)

    for t in for_range(tiles.shape[0]):
        center_count = minimum(total_count - t * TILE_SIZE, TILE_SIZE)
        for j in for_tile_vectors(TILE_SIZE, dtype):
            (r,) = compute_block_distances([point], tiles[t], j, term_layout)
            initial_distances[j] = r
            initial_values[j] = evaluate_profiles([kernel], 0, [r])[0][0]
        for path in for_range(others.shape[0]):
            for j in for_tile_vectors(TILE_SIZE, dtype):
                distances[j] = initial_distances[j]
                values[j] = initial_values[j]
            for pass_index in for_range(_PASS_COUNT):
                for step in for_range(orders.shape[1]):
                    changed_count = Variable(0)
                    for f, old, new in _for_changed_features(
                        x, others[path], pass_index, orders[path, step], column_starts
                    ):
                        changed_count += 1
                        shared = increments[path, pass_index]
                        update_distances(center_count, table[t, f], f, old, new, shared)
                    with if_then(changed_count != 0):
                        step_out = out[path, pass_index, step]
                        _add_value_changes(
                            distances, kernel, center_count, alpha[t], values, step_out
                        )


@JitFunction
def accumulate_path_changes(
    row_indices: Array,
    points: Array,
    centers: Centers,
    metric: Metric,
    rows: Array,
    others: Array,
    orders: Array,
    workspace: tuple[Array, Array],
    out: Array,
) -> None:
    """Add to out[row, path, pass, step] the change in one term's kernel sum at that step.

    Args:
        row_indices: The rows to process.
        points: The features of those rows under the term, in the same order.
        centers: Their tiles, their count, the packed kernel, α as tiles, and a table as tiles. For
            each feature, the table holds the center's code, its (Σc)_f at power 2, or its scaled
            feature at power 1.
        metric: See the module's docstring, as for `others` and `orders`.
        rows: (row count, feature count), each an `x`.
        others: (path count, feature count).
        orders: (path count, step count).
        workspace: Buffers of shapes (rank,) and (path count, 2, feature count).
        out: (row count, path count, 2, step count, target count).
    """
    projection, increments = workspace
    kernel = centers[2]
    for position in for_range(row_indices.shape[0]):
        i = row_indices[position]
        with if_then(kernel.layout[0, POWER] == 2):
            _compute_quadratic_increments(rows[i], others, orders, metric, projection, increments)
        _accumulate_row_changes(
            points[position], centers, metric, rows[i], others, orders, increments, out[i]
        )

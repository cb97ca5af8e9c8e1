"""The CPU's `Backend`, which splits each operation into calls of compiled loops on the thread pool.

The split depends only on the sizes of the inputs, so results do not depend on the core count.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from vacua.backends.arrays import allocate_aligned
from vacua.backends.cpu import neighbor_loops, pair_loops, step_workspace
from vacua.backends.cpu.neighbor_loops import RegressionPoints, RegressionWorkspace
from vacua.backends.objectives import BatchStep
from vacua.backends.packing import TILE_SIZE, from_tiles, to_tiles
from vacua.backends.points import Points
from vacua.backends.protocol import NoisyPoints, WeightRows
from vacua.backends.threads import compute_chunk_slices, parallel_map

_OPERATIONS_PER_TASK = 2**23  # feature differences; less work does not repay a thread
_PROFILE_COST = 16  # of evaluating a profile, in feature differences
_MAX_PARTIAL_SUMS = 32  # of a symmetric product
_REGRESSION_CHUNK_ROWS = 256
_REGRESSION_PADDING = 32  # a multiple of every vector width


def _split_rows(a: Points, b: Points) -> list[slice]:
    """Split the rows of `a` into tasks of similar cost against all of `b`."""
    cost_per_row = len(b) * (a.rows.shape[1] + _PROFILE_COST) + 1
    chunk_size = min(max(_OPERATIONS_PER_TASK // cost_per_row, 64), 256)
    return compute_chunk_slices(len(a), chunk_size)


def _search_neighbors(
    rows: np.ndarray, points: Points, diagonal_offset: int, cache: np.ndarray, indices: np.ndarray
) -> None:
    """Run `neighbor_loops.search_neighbors` for `rows` among `points`."""
    scores = np.full(indices.shape, -np.inf, points.dtype)
    point_count = len(points) if indices.size else 0  # an empty heap has no root to compare with
    kernel = points.get_packed_kernel()
    neighbor_loops.search_neighbors(
        rows, points.tiles, point_count, kernel, diagonal_offset, cache, scores, indices
    )


class CachedGram:
    """A `SymmetricGram` that evaluates the lower triangle, and caches as many tiles as fit.

    Strip s is the rows of tile s, against the tiles 0 to s.
    """

    def __init__(self, points: Points, cache_bytes: float, quantized: bool) -> None:
        self._points = points
        self._strip_count = len(points.tiles)
        dtype = np.dtype(np.uint16) if quantized else points.dtype
        max_blocks = int(cache_bytes // (TILE_SIZE * TILE_SIZE * dtype.itemsize))
        self._strip_offsets = np.minimum(np.cumsum(np.arange(self._strip_count + 1)), max_blocks)
        block_count = int(self._strip_offsets[-1])
        flat_blocks = allocate_aligned((block_count, TILE_SIZE * TILE_SIZE), dtype)
        self._cache = flat_blocks.reshape(-1, TILE_SIZE, TILE_SIZE)
        self._is_cache_filled = False

    def _get_strip(self, strip_index: int) -> tuple[slice, np.ndarray]:
        """Return the rows of a strip, and its part of the cache."""
        rows = slice(strip_index * TILE_SIZE, (strip_index + 1) * TILE_SIZE)
        start, stop = self._strip_offsets[strip_index : strip_index + 2]
        return rows, self._cache[start:stop]

    def find_preceding_neighbors(self, count: int) -> np.ndarray:
        """Return each point's `count` nearest neighbors before it, and fill the cache."""
        points = self._points
        indices = np.full((len(points), count), -1, np.int64)

        def search_strip(strip_index: int) -> None:
            rows, cache = self._get_strip(strip_index)
            _search_neighbors(points.rows[rows], points, rows.start, cache, indices[rows])

        parallel_map(search_strip, reversed(range(self._strip_count)))  # the longest first
        self._is_cache_filled = True
        return indices

    def multiply_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Return K times `vectors`, (n, k)."""
        points = self._points
        kernel = points.get_packed_kernel()
        vector_tiles = to_tiles(vectors, points.dtype)
        task_count = min(len(vector_tiles) // 8 + 2, _MAX_PARTIAL_SUMS)
        strips = range(len(vector_tiles) - 1, -1, -1)

        def compute_partial_sum(task_index: int) -> np.ndarray:
            partial_sum = allocate_aligned(vector_tiles.shape, float)
            # The strips shorten one by one, so assigning them in snake order balances the tasks.
            period = 2 * task_count
            for strip_index in (
                *strips[task_index::period],
                *strips[period - 1 - task_index :: period],
            ):
                rows, cache = self._get_strip(strip_index)
                pair_loops.add_symmetric_strip_product(
                    points.rows[rows],
                    points.tiles,
                    kernel,
                    strip_index,
                    cache,
                    self._is_cache_filled,
                    vector_tiles,
                    partial_sum,
                )
            return partial_sum

        total, *other_sums = parallel_map(compute_partial_sum, range(task_count))
        self._is_cache_filled = True
        for partial_sum in other_sums:
            total += partial_sum
        return np.ascontiguousarray(from_tiles(total, len(points)))


class CpuBackend:
    """The `Backend` of compiled loops. That protocol documents the methods."""

    name: str = "cpu"

    def activate_device(self) -> AbstractContextManager[None]:
        return nullcontext()

    def map_tasks[Task, Result](
        self, function: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> list[Result]:
        return parallel_map(function, tasks)

    def compute_gram(self, a: Points, b: Points, order: int, upper_only: bool) -> np.ndarray:
        gram = np.zeros((len(a), len(b)), a.dtype)
        tiles = b.tiles
        kernel = b.get_packed_kernel(order)

        def fill_rows(rows: slice) -> None:
            diagonal_offset = rows.start if upper_only else -len(a)
            pair_loops.fill_gram(a.rows[rows], tiles, len(b), kernel, diagonal_offset, gram[rows])

        parallel_map(fill_rows, _split_rows(a, b))
        return gram

    def multiply_gram(self, a: Points, b: Points, vectors: np.ndarray, order: int) -> np.ndarray:
        product = np.zeros((vectors.shape[1], len(a)))
        tiles = b.tiles
        kernel = b.get_packed_kernel(order)
        vector_tiles = to_tiles(vectors, a.dtype)

        def multiply_rows(rows: slice) -> None:
            out = product[:, rows]
            pair_loops.add_gram_product(a.rows[rows], tiles, len(b), kernel, vector_tiles, out)

        parallel_map(multiply_rows, _split_rows(a, b))
        return np.ascontiguousarray(product.T)

    def compute_normal_product(
        self,
        a: Points,
        b: Points,
        vectors: np.ndarray,
        weights: np.ndarray,
        targets: np.ndarray | None,
    ) -> np.ndarray:
        tiles = b.tiles
        kernel = b.get_packed_kernel()
        vector_rows = np.ascontiguousarray(vectors.T, a.dtype)
        # For few vectors, one pass each over a block that stays in the cache is faster than one
        # matrix product, which packs the block first.
        has_few_vectors = len(vector_rows) <= 2
        block_rows = 32 if has_few_vectors else TILE_SIZE

        def compute_partial_sum(chunk: slice) -> np.ndarray:
            """Evaluate each block of K once, for both products."""
            partial_sum = np.zeros(vector_rows.shape)
            block_buffer = np.empty((block_rows, len(b)), a.dtype)
            for start in range(chunk.start, chunk.stop, block_rows):
                rows = slice(start, min(start + block_rows, chunk.stop))
                block = block_buffer[: rows.stop - start]
                pair_loops.fill_gram(a.rows[rows], tiles, len(b), kernel, -block_rows, block)
                if has_few_vectors:
                    residuals = np.matmul(block, vector_rows[:, :, None])[:, :, 0]
                else:
                    residuals = vector_rows @ block.T
                if targets is not None:
                    residuals = residuals - targets[rows].T
                weighted_residuals = (weights[rows] * residuals).astype(a.dtype)
                if has_few_vectors:
                    partial_sum += np.matmul(weighted_residuals[:, None], block)[:, 0]
                else:
                    partial_sum += weighted_residuals @ block
            return partial_sum

        chunks = compute_chunk_slices(len(a), max(-(-len(a) // 64), 2048))
        return sum(parallel_map(compute_partial_sum, chunks), np.zeros(vector_rows.shape)).T

    def make_symmetric_gram(
        self, points: Points, cache_bytes: float, quantized: bool
    ) -> CachedGram:
        return CachedGram(points, cache_bytes, quantized)

    def make_outer_weights(self, left: np.ndarray, right: np.ndarray) -> WeightRows:
        return lambda rows: np.dot(left[rows], right.T)

    def compute_feature_gradients(
        self,
        a: Points,
        b: Points,
        weights: WeightRows,
        coordinates: tuple[Points, Points],
        order: int,
    ) -> np.ndarray:
        a_coordinates, b_coordinates = coordinates
        gradients = np.zeros(a_coordinates.rows.shape)
        tiles = b.tiles
        coordinate_tiles = b_coordinates.tiles
        derivative = b.get_packed_kernel(order)

        def accumulate_rows(rows: slice) -> None:
            pair_loops.add_feature_gradients(
                a.rows[rows],
                tiles,
                len(b),
                derivative,
                np.ascontiguousarray(weights(rows), a.dtype),
                (a_coordinates.rows[rows], coordinate_tiles, b_coordinates.layout),
                gradients[rows],
            )

        parallel_map(accumulate_rows, _split_rows(a, b))
        return gradients

    def find_nearest_neighbors(self, a: Points, b: Points, count: int) -> np.ndarray:
        indices = np.full((len(a), count), -1, np.int64)
        empty_cache = allocate_aligned((0, TILE_SIZE, TILE_SIZE), b.dtype)

        def search_rows(rows: slice) -> None:
            _search_neighbors(a.rows[rows], b, len(b), empty_cache, indices[rows])

        parallel_map(search_rows, _split_rows(a, b))
        return indices

    def regress_on_neighbors(
        self, queries: NoisyPoints, references: NoisyPoints, neighbors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        weights = np.zeros(neighbors.shape)
        variances = np.zeros(len(neighbors))
        points = references.points
        reference_arrays = RegressionPoints(points.rows, references.factors, references.noise)
        feature_count = points.rows.shape[1]
        size = _pad_for_regression(neighbors.shape[1] + 1)
        factor_count = _pad_for_regression(references.factors.shape[1])

        def regress_rows(rows: slice) -> None:
            query_arrays = RegressionPoints(
                queries.points.rows[rows], queries.factors[rows], queries.noise[rows]
            )
            workspace = RegressionWorkspace(
                rows=allocate_aligned((size, feature_count), points.dtype),
                tile=allocate_aligned((feature_count, size), points.dtype),
                factors=allocate_aligned((size + 1, factor_count), points.dtype),
                covariance=allocate_aligned((size, size + 2), float),
            )
            neighbor_loops.regress_on_neighbors(
                query_arrays,
                reference_arrays,
                points.get_packed_kernel(),
                neighbors[rows],
                workspace,
                weights[rows],
                variances[rows],
            )

        parallel_map(regress_rows, compute_chunk_slices(len(neighbors), _REGRESSION_CHUNK_ROWS))
        return weights, variances

    def run_steps(self, steps: Sequence[BatchStep]) -> None:
        parallel_map(step_workspace.run_step, steps)


def _pad_for_regression(length: int) -> int:
    return -(-length // _REGRESSION_PADDING) * _REGRESSION_PADDING

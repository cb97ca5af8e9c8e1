"""Points in a kernel's feature space, and the transform from input rows to them.

Features are always computed on the host, whichever backend then sums over their pairs.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from vacua.backends import packing
from vacua.backends.arrays import allocate_aligned
from vacua.backends.cpu import transform_loops
from vacua.backends.cpu.jit import TaskGraph
from vacua.backends.cpu.transform_loops import SelectedRows
from vacua.backends.packing import TILE_SIZE, PackedKernel, to_tiles
from vacua.backends.profile_tables import get_profile_table
from vacua.backends.terms import ClosedFormLike, ComponentLike, Term, WarpLike
from vacua.backends.threads import compute_chunk_slices, parallel_map

_CELLS_PER_TASK = 2**17  # entries of X that one task transforms


class Points:
    """n points, with one array of features for each term of a kernel.

    Two sets that meet in a product must have the same terms, feature counts and dtype.

    Args:
        terms: The kernel's terms.
        features: For each term, an (n, feature count) array.
        dtype: float32 or float64.

    Attributes:
        rows: (n, D), the features of all terms side by side, with padding between them.
        term_slices: Each term's columns of `rows`.
        layout: The same, as `PackedKernel.layout` holds it.
    """

    def __init__(
        self, terms: Sequence[Term], features: Sequence[np.ndarray], dtype: DTypeLike = np.float64
    ) -> None:
        self._allocate_rows(terms, [z.shape[1] for z in features], len(features[0]), dtype)
        limit = packing.MAX_FEATURE_BY_DTYPE[self.dtype.char]
        for columns, z in zip(self.term_slices, features, strict=True):
            self.rows[:, columns] = z.clip(-limit, limit) if z.dtype.itemsize == 8 else z

    def _allocate_rows(
        self, terms: Sequence[Term], feature_counts: list[int], row_count: int, dtype: DTypeLike
    ) -> None:
        self.terms = tuple(terms)
        self.dtype: np.dtype = np.dtype(dtype)
        self.term_slices: list[slice] = []
        layout_rows = []
        start = 0
        for term, feature_count in zip(terms, feature_counts, strict=True):
            numeric_start = start + 2 * term.codes
            stop = start + feature_count
            layout_rows.append((numeric_start, stop, term.power, 0, term.codes))
            self.term_slices.append(slice(start, stop))
            padding = (numeric_start - stop) % packing.FEATURE_UNROLL
            start = stop + padding
        self.layout = np.array(layout_rows, np.int64)
        self.rows = np.zeros((row_count, start), dtype)
        self._tiles: np.ndarray | None = None
        self._packed_kernels: dict[int, PackedKernel] = {}

    @classmethod
    def allocate_zeros(
        cls, components: Sequence[ComponentLike], row_count: int, dtype: DTypeLike
    ) -> Self:
        """Return `row_count` points of `dtype` at the origin of the features of `components`."""
        points = cls.__new__(cls)
        terms = [component.term for component in components]
        feature_counts = [component.width for component in components]
        points._allocate_rows(terms, feature_counts, row_count, dtype)
        return points

    @classmethod
    def from_components(
        cls, components: Sequence[ComponentLike], X: np.ndarray, dtype: DTypeLike = np.float64
    ) -> Self:
        """Return the rows of `X`, (n, d), under the feature maps of `components`, as `dtype`."""
        points = cls.allocate_zeros(components, len(X), dtype)

        def transform_chunk(rows: slice) -> None:
            inputs = apply_lookup(components, X[rows])
            transform = bind_transforms([TransformTask(components, inputs, points[rows])])
            transform()

        chunk_size = max(_CELLS_PER_TASK // (X.shape[1] + 1), TILE_SIZE)
        parallel_map(transform_chunk, compute_chunk_slices(len(X), chunk_size))
        return points

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | np.ndarray) -> Self:
        """Return the points at `index`. A slice with step 1 shares their memory."""
        return self.with_rows(self.rows[index])

    def with_rows(self, rows: np.ndarray) -> Self:
        """Return other points under the same kernel. `rows` is laid out like `self.rows`."""
        if rows.shape[1:] != self.rows.shape[1:]:
            raise ValueError(
                f"rows must have {self.rows.shape[1]} columns, not shape {rows.shape}."
            )
        points = copy.copy(self)
        points.rows = np.ascontiguousarray(rows, self.dtype)
        points._tiles = None
        return points

    def select_term(self, term_index: int) -> Self:
        """Return the same points with only the term at `term_index`."""
        features = self.rows[:, self.term_slices[term_index]]
        return type(self)([self.terms[term_index]], [features], self.dtype)

    def to_dtype(self, dtype: DTypeLike) -> Self:
        """Return a copy of the points as `dtype`."""
        return type(self)(self.terms, self.features, dtype)

    @property
    def features(self) -> list[np.ndarray]:
        """Each term's (n, feature count) view of `rows`."""
        return [self.rows[:, columns] for columns in self.term_slices]

    @property
    def code_mask(self) -> np.ndarray:
        """Whether each column of `rows` holds a category code."""
        mask = np.zeros(self.rows.shape[1], bool)
        for term, columns in zip(self.terms, self.term_slices, strict=True):
            mask[columns.start : columns.start + term.codes] = True
        return mask

    @property
    def variance(self) -> float:
        """k(x, x)."""
        return float(sum(term.weight for term in self.terms))

    @property
    def tiles(self) -> np.ndarray:
        """`rows` as tiles, computed on first use. The caller that sets them keeps both in step."""
        if self._tiles is None:
            self._tiles = to_tiles(self.rows, self.dtype)
        return self._tiles

    @tiles.setter
    def tiles(self, tiles: np.ndarray) -> None:
        self._tiles = tiles

    def bind_term_weights(self, term_weights: np.ndarray) -> TaskGraph:
        """Return a graph that copies `term_weights` into the packed kernels of orders 0 and 1."""
        calls = []
        for order in (0, 1):
            unit_coefficients = self._pack_unit_kernel(order).coefficients
            coefficients = self.get_packed_kernel(order).coefficients
            calls.append((unit_coefficients, term_weights, coefficients))
        return transform_loops.scale_coefficients.bind_calls(calls)

    def get_packed_kernel(self, order: int = 0) -> PackedKernel:
        """Return the kernel with each profile replaced by its derivative of this `order`."""
        if order not in self._packed_kernels:
            layout, coefficients, tables = self._pack_unit_kernel(order)
            coefficients[:, packing.POLE :] *= [[term.weight] for term in self.terms]
            coefficients = coefficients.astype(self.dtype)
            self._packed_kernels[order] = PackedKernel(layout, coefficients, tables)
        return self._packed_kernels[order]

    def _pack_unit_kernel(self, order: int) -> PackedKernel:
        """Return the packed kernel for term weights of 1, in float64."""
        layout = self.layout.copy()
        coefficients = np.zeros((len(self.terms), packing.COEFFICIENT_COUNT))
        tables: list[np.ndarray] = []
        for term_index, term in enumerate(self.terms):
            closed_form = term.profile.closed_form(order)
            if closed_form and _is_packable(closed_form):
                form = packing.SQRT_FORM if closed_form.uses_sqrt else packing.EXPONENTIAL_FORM
                coefficients[term_index] = closed_form.rate, *closed_form.coefficients
            else:
                form = len(tables)
                coefficients[term_index, packing.CONSTANT] = 1
                tables.append(get_profile_table(term.profile, order))
            layout[term_index, packing.FORM] = form
        if len(tables) == 1:
            stacked_tables = tables[0][None]  # a view, which saves copying the table
        else:
            stacked_tables = np.array(tables) if tables else np.zeros((1, 1, 1))
        return PackedKernel(layout, coefficients, stacked_tables)


def _is_packable(closed_form: ClosedFormLike) -> bool:
    """Return whether `closed_form` is one of the two forms that `packing` defines."""
    if closed_form.uses_sqrt:
        return closed_form.rate == 1
    pole, _, *higher_coefficients = closed_form.coefficients
    return pole == 0 and not any(higher_coefficients)


def locate_on_knots(warp: WarpLike, X: np.ndarray) -> np.ndarray:
    """Return the position of each entry of `X`, (n, d), on the knots of `warp`.

    A position is the index of the entry's piece, plus the fraction of that piece before it. The
    result is (n, warped columns).
    """
    X = np.ascontiguousarray(X, float)
    positions = np.empty((len(X), len(warp.columns)))
    transform_loops.locate_on_knots(X, warp.columns, warp.knots, warp.piece_counts, positions)
    return positions


def apply_lookup(components: Sequence[ComponentLike], X: np.ndarray) -> np.ndarray:
    """Return `X` as contiguous float64, after the one lookup that all `components` share."""
    lookup = components[0].lookup
    return np.ascontiguousarray(lookup(X) if lookup else X, float)


class TransformTask(NamedTuple):
    """Sets `points` to the rows of `X`, which `apply_lookup` has prepared, under `components`."""

    components: Sequence[ComponentLike]
    X: np.ndarray
    points: Points


def bind_transforms(tasks: Sequence[TransformTask]) -> TaskGraph:
    """Return a graph that runs each of `tasks` on what its X holds at the time of the call."""
    locate_calls = []
    forward_calls = []
    for components, X, points in tasks:
        row_count, column_count = X.shape
        row_indices = np.arange(row_count)
        chunk_size = min(row_count, TILE_SIZE)
        positions_by_knots: dict[int, np.ndarray] = {}  # warps that share knots search them once
        for component, columns in zip(components, points.term_slices, strict=True):
            feature_map = component.feature_map
            if feature_map.scales.shape != (column_count,):
                raise ValueError(
                    f"X has {column_count} columns, and a component has {len(feature_map.scales)}."
                )
            warp = component.warp
            if warp and id(warp.knots) not in positions_by_knots:
                positions = np.empty((row_count, len(warp.columns)))
                positions_by_knots[id(warp.knots)] = positions
                locate_calls.append((X, warp.columns, warp.knots, warp.piece_counts, positions))
            # Without a warp no position is read, and any float64 matrix serves.
            positions = positions_by_knots[id(warp.knots)] if warp else X
            source = SelectedRows(X, positions, row_indices)
            warped = allocate_aligned((len(feature_map.columns), chunk_size), float)
            features = allocate_aligned((component.width, chunk_size), points.dtype)
            forward_calls.append((feature_map, source, warped, features, points.rows[:, columns]))
    locate_graph = transform_loops.locate_on_knots.bind_calls(locate_calls)
    return locate_graph + transform_loops.run_forward.bind_calls(forward_calls)

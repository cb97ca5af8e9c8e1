"""The memory layouts of points and kernels, which every backend reads.

Points are stored as `rows`, (n, D), and as `tiles`, (⌈n/TILE_SIZE⌉, D, TILE_SIZE). Tiles hold the
same features transposed, so that a vector load reads one feature of consecutive points.

Within a row, a term's category codes come first, then one gap for each code, and then its numeric
features. A gap is the difference that its code contributes between two points where it is unequal.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from vacua.backends.arrays import allocate_aligned

TILE_SIZE = 256
# Each term's numeric features are padded with zeros to a multiple of this, for the GPU kernels.
FEATURE_UNROLL = 4
# Features are clipped here: beyond the range of any kernel, yet with a finite square.
MAX_FEATURE_BY_DTYPE = {"f": 1e15, "d": 1e140}

# The columns of `PackedKernel.layout`. START and STOP delimit the term's numeric features.
LAYOUT_FIELD_COUNT = 5
START, STOP, POWER, FORM, CODE_COUNT = range(LAYOUT_FIELD_COUNT)

# Values of FORM. A value of 0 or more is an index into `PackedKernel.tables`.
EXPONENTIAL_FORM = -1  # c₀ exp(−rate · r)
SQRT_FORM = -2  # (pole/s + c₀ + c₁s + c₂s² + c₃s³) exp(−s), with s = √r

# The columns of `PackedKernel.coefficients`: the rate, the pole, and then c₀ to c₃. For a tabulated
# term, c₀ is the table's weight. So c₀ is the term's value at r = 0 in every form.
COEFFICIENT_COUNT = 6
RATE, POLE, CONSTANT = range(3)
MAX_SQRT_DISTANCE = 1e3  # s is clipped here, so that its cube cannot overflow

# A quantized Gram entry is an integer multiple of k(x, x) / QUANTIZATION_LEVELS.
QUANTIZATION_LEVELS = 2**16 - 1


class PackedKernel(NamedTuple):
    """A sum of terms, or one derivative of it, as NumPy arrays, tensors or traced arrays.

    Attributes:
        layout: int64, (term count, LAYOUT_FIELD_COUNT).
        coefficients: (term count, COEFFICIENT_COUNT), in the dtype of the points.
        tables: float64, the stacked tables of the profiles that have no closed form.
    """

    layout: Any
    coefficients: Any
    tables: Any


def to_tiles(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return the (n, k) array `values` as zero-padded tiles of `dtype`."""
    row_count, column_count = values.shape
    full_tile_count, remainder = divmod(row_count, TILE_SIZE)
    tile_count = -(-row_count // TILE_SIZE)
    tiles = allocate_aligned((tile_count, column_count, TILE_SIZE), dtype)
    full_tiles = values[: row_count - remainder].reshape(full_tile_count, TILE_SIZE, column_count)
    tiles[:full_tile_count] = full_tiles.transpose(0, 2, 1)
    tiles[full_tile_count:, :, :remainder] = values[row_count - remainder :].T
    return tiles


def view_as_tiles(transposed: np.ndarray) -> np.ndarray:
    """Return the (k, n) array `transposed` as a view of tiles. n is a multiple of TILE_SIZE."""
    column_count, row_count = transposed.shape
    return transposed.reshape(column_count, row_count // TILE_SIZE, TILE_SIZE).transpose(1, 0, 2)


def from_tiles(tiles: np.ndarray, row_count: int) -> np.ndarray:
    """Return the first `row_count` rows that `tiles` holds. This is the inverse of `to_tiles`."""
    tile_count, column_count, _ = tiles.shape
    transposed = tiles.transpose(1, 0, 2).reshape(column_count, tile_count * TILE_SIZE)
    return transposed.T[:row_count]

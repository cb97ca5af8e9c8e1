"""Arrays on the host or on a device, and aligned allocation.

Vectors are passed and returned on the host. A matrix with one row for each point, such as a
Cholesky factor, stays on the device that produced it, and operations on it run there.
"""

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

type DeviceArray = Any  # a NumPy array or a PyTorch tensor

_CACHE_LINE_BYTES = 64
_HOST_TYPES = np.ndarray, np.generic, float


def is_on_host(array: DeviceArray) -> bool:
    """Return whether `array` is a NumPy array or a scalar, and not a tensor."""
    return isinstance(array, _HOST_TYPES)


def get_namespace(array: DeviceArray) -> Any:
    """Return the module of `array`, NumPy or PyTorch, for the functions that both have."""
    return np if is_on_host(array) else sys.modules["torch"]


def to_host(array: DeviceArray) -> np.ndarray:
    """Return `array` as a NumPy array. One that is on the host already is not copied."""
    return array if is_on_host(array) else array.cpu().numpy()


def to_device(array: DeviceArray, device: Any, dtype: Any = None) -> DeviceArray:
    """Return `array` as a tensor on the PyTorch `device`, converted to the PyTorch `dtype`."""
    if is_on_host(array):
        array = sys.modules["torch"].from_numpy(np.require(array, requirements=["C", "W"]))
    return array.to(device, dtype)


def convert_like(array: DeviceArray, other: DeviceArray) -> DeviceArray:
    """Return `array` on the device of `other`, and in its dtype."""
    if is_on_host(other):
        return np.asarray(to_host(array), other.dtype)
    return to_device(array, other.device, other.dtype)


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return zeros of this `shape` and `dtype` whose rows each start on a cache line.

    Long rows are an odd number of lines apart. Otherwise the entries of one column would all map
    to the same cache set.
    """
    itemsize = np.dtype(dtype).itemsize
    items_per_line = _CACHE_LINE_BYTES // itemsize
    lines_per_row = -(-shape[-1] // items_per_line)
    if lines_per_row > 2:
        lines_per_row |= 1
    padded_shape = *shape[:-1], lines_per_row * items_per_line
    padded_size = math.prod(padded_shape)
    buffer = np.zeros(padded_size + items_per_line, dtype)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))
    offset = -address % _CACHE_LINE_BYTES // itemsize
    return buffer[offset : offset + padded_size].reshape(padded_shape)[..., : shape[-1]]


def allocate_contiguous(shapes: Sequence[tuple[int, ...]]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return one flat float64 buffer of zeros, and consecutive views of it with these `shapes`."""
    buffer = np.zeros(sum(math.prod(shape) for shape in shapes))
    views = []
    start = 0
    for shape in shapes:
        stop = start + math.prod(shape)
        views.append(buffer[start:stop].reshape(shape))
        start = stop
    return buffer, views


def require_positive_definite(info: int) -> None:
    """Raise LinAlgError if `info`, LAPACK's status of a Cholesky factorization, is a failure."""
    if info:
        raise np.linalg.LinAlgError(f"The matrix is not positive definite at row {info}.")

"""Declarations of an array's dtype, shape and values, with dimensions that arrays share by name."""

from dataclasses import dataclass
from typing import Any

import numpy as np

type Dimension = str | int
type Sizes = dict[str, int]

_FLOAT_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))
_INTEGER_DTYPES = (np.dtype(np.int64), np.dtype(np.int32))


@dataclass(frozen=True)
class ArraySpec:
    """What an array must satisfy.

    Attributes:
        dtypes: The dtypes that it may have.
        shape: The size of each axis, or its name. The first array with a name sets its size.
        allows_nan: Whether a float may be NaN.
        allows_infinity: Whether a float may be infinite.
        start: The least index.
        stop: The size, or the name of the size, that every index is below. None is no limit.
    """

    dtypes: tuple[np.dtype, ...]
    shape: tuple[Dimension, ...]
    allows_nan: bool = False
    allows_infinity: bool = False
    start: int = 0
    stop: Dimension | None = None


def declare_floats(
    *shape: Dimension, allows_nan: bool = False, allows_infinity: bool = False
) -> ArraySpec:
    """Return the spec of an array of floats, which are finite by default."""
    return ArraySpec(_FLOAT_DTYPES, shape, allows_nan, allows_infinity)


def declare_indices(*shape: Dimension, stop: Dimension | None, start: int = 0) -> ArraySpec:
    """Return the spec of an array of integers in range(`start`, `stop`)."""
    return ArraySpec(_INTEGER_DTYPES, shape, start=start, stop=stop)


def declare_booleans(*shape: Dimension) -> ArraySpec:
    """Return the spec of a boolean array."""
    return ArraySpec((np.dtype(bool),), shape)


def check_fields(record: Any, sizes: Sizes, /, **specs: ArraySpec) -> Sizes:
    """Check the arrays that `record` has as attributes, in the order of the `specs`.

    Returns:
        A copy of `sizes`, with the dimensions that these arrays are the first to name.

    Raises:
        ValueError: An array does not satisfy its spec.
    """
    for name, spec in specs.items():
        sizes = check_array(f"{type(record).__name__}.{name}", getattr(record, name), spec, sizes)
    return sizes


def check_array(name: str, array: np.ndarray, spec: ArraySpec, sizes: Sizes) -> Sizes:
    """Check one `array` as `check_fields` does. Its `name` is for the error message."""
    if array.dtype not in spec.dtypes:
        raise ValueError(f"{name} has dtype {array.dtype}, not {spec.dtypes[0]}")
    if array.ndim != len(spec.shape):
        raise ValueError(f"{name} has shape {array.shape}, not {spec.shape}")
    axes = zip(spec.shape, array.shape, strict=True)
    sizes = {axis: size for axis, size in axes if isinstance(axis, str)} | sizes
    expected_shape = tuple(_resolve_dimension(axis, sizes) for axis in spec.shape)
    if array.shape != expected_shape:
        raise ValueError(f"{name} has shape {array.shape}, not {expected_shape}")
    if array.dtype.kind == "i" and array.size:
        stop = np.inf if spec.stop is None else _resolve_dimension(spec.stop, sizes)
        if array.min() < spec.start or array.max() >= stop:
            raise ValueError(f"{name} has an index outside range({spec.start}, {stop})")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        if not spec.allows_nan and np.isnan(array).any():
            raise ValueError(f"{name} has a NaN")
        if not spec.allows_infinity and np.isinf(array).any():
            raise ValueError(f"{name} has an infinite value")
    return sizes


def _resolve_dimension(dimension: Dimension, sizes: Sizes) -> int:
    return sizes[dimension] if isinstance(dimension, str) else dimension

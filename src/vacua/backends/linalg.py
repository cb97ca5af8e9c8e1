"""Dense operations with a Cholesky factor L, where A = LLᵀ, in float32 or float64.

Each operation runs where its matrix is: on the host, or on the matrix's PyTorch device.
"""

from importlib import import_module
from typing import cast

import numpy as np

from vacua.backends.arrays import DeviceArray, is_on_host, require_positive_definite
from vacua.backends.cpu import linalg as cpu_linalg
from vacua.backends.protocol import LinearAlgebra


def _get_linear_algebra(matrix: DeviceArray) -> LinearAlgebra:
    if is_on_host(matrix):
        return cpu_linalg
    return cast(LinearAlgebra, import_module("vacua.backends.torch.linalg"))


def compute_cholesky(matrix: DeviceArray) -> DeviceArray:
    """Return the factor L of `matrix`, (n, n).

    On the host, only the lower triangle is read, and it is overwritten.

    Raises:
        LinAlgError: If `matrix` is not positive definite.
    """
    factor, info = _get_linear_algebra(matrix).compute_cholesky(matrix)
    require_positive_definite(info)
    return factor


def invert_cholesky(factor: DeviceArray, symmetric: bool = False) -> DeviceArray:
    """Return at least the lower triangle of A⁻¹, from its `factor`.

    With `symmetric`, both triangles are filled in. `factor` must then have zeros above its
    diagonal, and may be overwritten.
    """
    return _get_linear_algebra(factor).invert_cholesky(factor, symmetric)


def compute_inverse_diagonal(factor: DeviceArray) -> np.ndarray:
    """Return the diagonal of A⁻¹ on the host, from its `factor`."""
    return _get_linear_algebra(factor).compute_inverse_diagonal(factor)


def solve_triangular(
    factor: DeviceArray, rows: DeviceArray, transpose: bool = False
) -> DeviceArray:
    """Return L⁻¹v, or L⁻ᵀv if `transpose`, for each row v of `rows`, (k, n).

    If `rows` is on the host, it is overwritten and returned.
    """
    return _get_linear_algebra(factor).solve_triangular(factor, rows, transpose)


def solve_cholesky(factor: DeviceArray, rhs: DeviceArray) -> DeviceArray:
    """Return A⁻¹ `rhs` from the `factor` of A. The result is (n, k), on the device of `rhs`."""
    return _get_linear_algebra(factor).solve_cholesky(factor, rhs)


def multiply_tall_matrix(
    matrix: DeviceArray, vectors: np.ndarray, transpose: bool = False
) -> np.ndarray:
    """Return `matrix`, (n, m), or its transpose if `transpose`, times a few column `vectors`."""
    return _get_linear_algebra(matrix).multiply_tall_matrix(matrix, vectors, transpose)

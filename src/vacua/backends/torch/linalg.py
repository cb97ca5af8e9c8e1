"""`protocol.LinearAlgebra` on tensors. No function here overwrites a tensor argument."""

import numpy as np
import torch
from torch import Tensor

from vacua.backends.arrays import DeviceArray, convert_like, is_on_host, to_host


def compute_cholesky(matrix: Tensor) -> tuple[Tensor, int]:
    """Return the factor of the full symmetric `matrix`, and LAPACK's `info`."""
    factor, info = torch.linalg.cholesky_ex(matrix)
    if matrix.is_cuda and torch.cuda.is_current_stream_capturing():
        # A graph capture cannot synchronize to read `info`, so a failure shows as NaN.
        return factor.masked_fill_(info != 0, torch.nan), 0
    return factor, int(info)


def solve_triangular(factor: Tensor, rows: DeviceArray, transpose: bool) -> DeviceArray:
    """Return L⁻¹v, or L⁻ᵀv if `transpose`, for each row v. NumPy `rows` are overwritten."""
    matrix = factor if transpose else factor.T
    solution = torch.linalg.solve_triangular(
        matrix, convert_like(rows, factor), upper=not transpose, left=False
    )
    if not is_on_host(rows):
        return solution
    rows[:] = to_host(solution)
    return rows


def solve_cholesky(factor: Tensor, rhs: DeviceArray) -> DeviceArray:
    """Return A⁻¹ `rhs` from the `factor` of A, on the device of `rhs`."""
    whitened = solve_triangular(factor, convert_like(rhs.T, factor), transpose=False)
    solution = solve_triangular(factor, whitened, transpose=True).T
    return to_host(solution) if is_on_host(rhs) else solution


def invert_cholesky(factor: Tensor, symmetric: bool = True) -> Tensor:
    """Return A⁻¹ from its `factor`, with both triangles whatever `symmetric` is.

    `torch.cholesky_inverse` synchronizes with the device, and so cannot be captured in a graph.
    """
    identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
    inverse_factor = solve_triangular(factor, identity, transpose=True)
    return inverse_factor.T @ inverse_factor


def compute_inverse_diagonal(factor: Tensor) -> np.ndarray:
    """Return the diagonal of A⁻¹ on the host, from its `factor`."""
    return to_host(invert_cholesky(factor).diagonal())


def multiply_tall_matrix(matrix: Tensor, vectors: np.ndarray, transpose: bool) -> np.ndarray:
    """Return `matrix`, or its transpose if `transpose`, times `vectors`, on the host."""
    device_vectors = convert_like(vectors, matrix)
    if transpose:
        return to_host(device_vectors.T @ matrix).T
    return to_host(matrix @ device_vectors)

"""Cholesky factors of float32 or float64 NumPy matrices, computed in place.

A Fortran-ordered matrix, such as `compute_lower_gram` returns, is factorized by the compiled loops
on vacua's thread pool. The loops also invert and solve with small factors. LAPACK does the rest.
This module implements `protocol.LinearAlgebra`.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import combinations_with_replacement

import numpy as np

from vacua.backends.arrays import allocate_aligned, convert_like, to_host
from vacua.backends.blas_threads import limit_blas_threads
from vacua.backends.cpu import lapack, linalg_loops
from vacua.backends.cpu.linalg_loops import (
    ACCUMULATE,
    FULL_OUTPUT,
    LOWER_TRIANGULAR_INPUTS,
    allocate_panel,
)
from vacua.backends.threads import compute_chunk_slices, parallel_map

_MIN_BLOCKED_ROWS = 1000  # with fewer rows, threads and blocking cost more than they save
_STRIP_ROWS = 384  # rows of a larger matrix that are factorized at a time
_MAX_CACHED_BYTES = 2**24  # of a factor that stays in the cache over repeated passes
_MAX_UNPACKED_SIDES = 8  # so few right-hand sides do not repay packing the factor into panels
_TALL_CHUNK_ROWS = 4096


def _get_c_ordered_view(matrix: np.ndarray) -> tuple[np.ndarray, bytes]:
    """Return the memory of `matrix` in C order, and LAPACK's `uplo` for its lower triangle."""
    return (matrix, b"U") if matrix.flags.c_contiguous else (matrix.T, b"L")


def _call_in_place(routine: str, matrix: np.ndarray) -> int:
    """Apply LAPACK's `routine`, "potrf" or "potri", to the lower triangle, and return `info`."""
    storage, uplo = _get_c_ordered_view(matrix)
    n = len(matrix)
    info = np.zeros(1, np.int64)
    with limit_blas_threads() if n < _MIN_BLOCKED_ROWS else nullcontext():
        lapack.call_routine("lapack", routine, matrix.dtype, uplo, n, storage, max(n, 1), info)
    return int(info[0])


def _copy_aligned(matrix: np.ndarray) -> np.ndarray:
    """Return an aligned copy. A row stride that is a power of 2 would halve the loops' speed."""
    copy = allocate_aligned(matrix.shape, matrix.dtype)
    copy[:] = matrix
    return copy


def _get_strip_rows(row_count: int) -> int:
    """Return the height of a strip. A small matrix is one strip."""
    return max(row_count, 1) if row_count < _MIN_BLOCKED_ROWS else _STRIP_ROWS


def _factorize_in_strips(R: np.ndarray) -> int:
    """Overwrite the upper triangle of `R` with its factor, and return LAPACK's `info`.

    Each strip of rows is factorized, and its outer product is subtracted from the trailing matrix.
    """
    strip_rows = _get_strip_rows(len(R))
    info = np.zeros(1, np.int64)
    negative_ones = np.full(strip_rows, -1, R.dtype)

    def solve_columns(strip: np.ndarray, columns: slice) -> None:
        """Solve for `columns` of `strip`, which are counted from the end of its diagonal block."""
        panel = allocate_panel(strip_rows, R.dtype)
        view = strip[:, : strip_rows + columns.stop]
        linalg_loops.factorize_strip(view, strip_rows + columns.start, panel, info)

    def update_block(strip: np.ndarray, trailing: np.ndarray, block: tuple[slice, ...]) -> None:
        rows, columns = block
        flags = ACCUMULATE if rows == columns else ACCUMULATE | FULL_OUTPUT
        panel = allocate_panel(strip_rows, R.dtype)
        linalg_loops.multiply_weighted(
            strip[:, rows], negative_ones, strip[:, columns], flags, panel, trailing[block]
        )

    for rows in compute_chunk_slices(len(R), strip_rows):
        linalg_loops.factorize_strip(R[rows, rows], 0, allocate_panel(strip_rows, R.dtype), info)
        if info[0]:
            return rows.start + int(info[0])
        trailing = R[rows.stop :, rows.stop :]
        chunks = compute_chunk_slices(len(trailing), 2 * strip_rows)
        if chunks:
            parallel_map(partial(solve_columns, R[rows, rows.start :]), chunks)
            solved_strip = _copy_aligned(R[rows, rows.stop :])
            blocks = combinations_with_replacement(chunks, 2)
            parallel_map(partial(update_block, solved_strip, trailing), blocks)
    return 0


def compute_cholesky(matrix: np.ndarray) -> tuple[np.ndarray, int]:
    """Overwrite the lower triangle of `matrix` with L. Return the matrix and LAPACK's `info`."""
    if matrix.flags.f_contiguous:
        return matrix, _factorize_in_strips(matrix.T)
    return matrix, _call_in_place("potrf", matrix)


def invert_cholesky(factor: np.ndarray, symmetric: bool) -> np.ndarray:
    """Return the lower triangle of A⁻¹ from its `factor`, or all of A⁻¹ if `symmetric`."""
    n = len(factor)
    if n < _MIN_BLOCKED_ROWS:
        # The padding keeps the row stride off a power of 2.
        inverse_factor = np.empty((n, n + 16), factor.dtype)[:, :n]
        inverse = np.zeros((n, n), factor.dtype)
        panel = allocate_panel(n, factor.dtype)
        linalg_loops.invert_factor(np.ascontiguousarray(factor.T), panel, inverse_factor)
        flags = LOWER_TRIANGULAR_INPUTS | FULL_OUTPUT if symmetric else LOWER_TRIANGULAR_INPUTS
        linalg_loops.multiply_weighted(
            inverse_factor, np.ones(n, factor.dtype), inverse_factor, flags, panel, inverse
        )
        return inverse if symmetric else inverse.T
    inverse = factor if symmetric else factor.copy("K")
    _call_in_place("potri", inverse)
    if symmetric:
        inverse = np.add(inverse, inverse.T, order="C")
        inverse.reshape(-1)[:: n + 1] /= 2
    return inverse


def compute_inverse_diagonal(factor: np.ndarray) -> np.ndarray:
    """Return the diagonal of A⁻¹ from its `factor`."""
    if factor.nbytes > 4 * _MAX_CACHED_BYTES:
        return invert_cholesky(factor, symmetric=False).diagonal()
    R = np.ascontiguousarray(factor.T)

    def compute_squared_norms(columns: slice) -> np.ndarray:
        """Return the squared norms of these `columns` of L⁻¹."""
        trailing = R[columns.start :, columns.start :]
        inverse_columns = np.zeros((len(trailing), columns.stop - columns.start), R.dtype)
        panel = allocate_panel(len(trailing), R.dtype)
        linalg_loops.invert_factor(trailing, panel, inverse_columns)
        return np.einsum("ij,ij->j", inverse_columns, inverse_columns)

    chunks = compute_chunk_slices(len(R), _get_strip_rows(len(R)))
    return np.concatenate(parallel_map(compute_squared_norms, chunks))


def _map_row_chunks(function: Callable[[np.ndarray], None], rows: np.ndarray) -> None:
    """Apply `function` in parallel to chunks of `rows`: about half of them each, within limits."""
    chunk_size = min(max(-(-len(rows) // 64) * 32, 256), 1024)
    parallel_map(function, [rows[chunk] for chunk in compute_chunk_slices(len(rows), chunk_size)])


def _solve_with_blas(factor: np.ndarray, transpose: bool, rows: np.ndarray) -> None:
    storage, uplo = _get_c_ordered_view(factor)
    is_stored_transposed = uplo == b"U"
    operation = b"N" if transpose == is_stored_transposed else b"T"
    n = len(factor)
    one = np.ones(1, factor.dtype)
    arguments = b"L", uplo, operation, b"N", n, len(rows), one, storage, n, rows, n
    lapack.call_routine("blas", "trsm", factor.dtype, *arguments)


def _solve_with_panels(R: np.ndarray, rows: np.ndarray) -> None:
    linalg_loops.substitute_row_panels(R, allocate_panel(len(R), R.dtype), rows)


def solve_triangular(factor: np.ndarray, rows: np.ndarray, transpose: bool) -> np.ndarray:
    """Overwrite each row v of `rows` with L⁻¹v, or with L⁻ᵀv if `transpose`, and return them."""
    if rows.shape[1:] != factor.shape[1:] or rows.dtype != factor.dtype:
        raise ValueError(
            f"rows of shape {rows.shape} and dtype {rows.dtype} do not match "
            f"a factor of shape {factor.shape} and dtype {factor.dtype}."
        )
    is_fortran_ordered = factor.flags.f_contiguous
    if is_fortran_ordered and len(rows) <= _MAX_UNPACKED_SIDES:
        linalg_loops.substitute_rows(factor.T, rows, transpose)
    elif is_fortran_ordered and factor.nbytes <= _MAX_CACHED_BYTES and not transpose:
        _map_row_chunks(partial(_solve_with_panels, _copy_aligned(factor.T)), rows)
    elif rows.size:
        _map_row_chunks(partial(_solve_with_blas, factor, transpose), rows)
    return rows


def solve_cholesky(factor: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """Return A⁻¹ `rhs` from the `factor` of A, for `rhs` of shape (n, k)."""
    rows = np.array(rhs.T, factor.dtype, order="C")
    solve_triangular(factor, rows, transpose=False)
    return solve_triangular(factor, rows, transpose=True).T


def multiply_tall_matrix(matrix: np.ndarray, vectors: np.ndarray, transpose: bool) -> np.ndarray:
    """Return `matrix` or its transpose times `vectors`, in parallel over chunks of its rows."""
    vectors = convert_like(vectors, matrix)
    chunks = compute_chunk_slices(len(matrix), _TALL_CHUNK_ROWS) or [slice(0, 0)]
    if transpose:
        products = parallel_map(lambda rows: vectors[rows].T @ matrix[rows], chunks)
        return to_host(sum(products)).T
    return np.concatenate(parallel_map(lambda rows: matrix[rows] @ vectors, chunks))

"""Validation of the arrays and scalars that callers pass to the public API."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vacua.kernels import Profile


def check_finite_array(name: str, values: ArrayLike, allow_complex: bool = False) -> np.ndarray:
    """Return a float64 or complex128 copy of `values`, with the same shape.

    Args:
        name: The argument's name, for error messages.
        values: The array to validate.
        allow_complex: Whether complex entries are valid.

    Raises:
        ValueError: If an entry is not a finite number. The message gives the index of the first
            NaN or infinite entry.
    """
    values = np.asarray(values)
    is_complex = np.iscomplexobj(values)
    if is_complex and not allow_complex:
        raise ValueError(f"{name} must be real.")
    try:
        array = np.array(values, complex if is_complex else float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None
    if np.isfinite(array).all():
        return array

    entries = np.atleast_1d(array)
    index = tuple(np.argwhere(~np.isfinite(entries))[0])
    location = ", ".join(f"{axis} {i}" for axis, i in zip(("row", "column"), index, strict=False))
    kind = "a missing (NaN)" if np.isnan(entries[index]) else "an infinite"
    raise ValueError(f"{name} has {kind} value at {location}.")


def check_points(X: ArrayLike, d: int | None = None) -> np.ndarray:
    """Return `X` as a finite float64 array of shape (n, d).

    Args:
        X: The points. A 1-D array is n points on a line, or a single point if `d` > 1.
        d: The required number of columns, or None to accept any positive number.
    """
    points = check_finite_array("X", X)
    if points.ndim < 2:
        points = points.reshape((1, -1) if d and d > 1 else (-1, 1))
    if points.ndim != 2 or points.shape[1] == 0 or d not in (None, points.shape[1]):
        raise ValueError(f"X must have shape (rows, {d or 'columns'}), not {np.shape(X)}.")
    return points


def check_weights(weights: ArrayLike | None, n: int, name: str = "weights") -> np.ndarray:
    """Return `weights` as a non-negative array of shape (n,) that is not all zero.

    Args:
        weights: One weight per row, or None for all ones. They are not normalized.
        n: The number of rows.
        name: The argument's name, for error messages.
    """
    array = np.ones(n) if weights is None else check_finite_array(name, weights)
    if array.shape != (n,):
        raise ValueError(f"X has {n} rows, but {name} has shape {array.shape}.")
    if (array < 0).any():
        raise ValueError(f"{name} has a negative value at row {np.argmax(array < 0)}.")
    if not array.any():
        raise ValueError(f"All {name} are zero; at least one weight must be positive.")
    return array


def check_lam(lam: float) -> float:
    """Return the regularization parameter `lam` as a float, if it is positive and finite."""
    if not isinstance(lam, int | float | np.number) or not 0 < lam < np.inf:
        raise ValueError(f"lam (λ) must be a positive, finite number, not {lam!r}.")
    return float(lam)


def check_profile(kernel: object) -> Profile:
    """Return `kernel` if it is a radial `Profile`, and raise `ValueError` otherwise."""
    if not isinstance(kernel, Profile):
        raise ValueError(
            f"kernel must be a profile from vacua.kernels, such as Sobolev(1.5), not {kernel!r}."
        )
    return kernel


def resolve_seed(random_state: Any) -> Any:
    """Return a seed for `np.random.default_rng`.

    As in scikit-learn, a RandomState is drawn from, and None stands for the one that
    `np.random.seed` sets. Any other `random_state` is returned as it is.
    """
    if random_state is None:
        return np.random.randint(2**31)  # noqa: NPY002
    if isinstance(random_state, np.random.RandomState):
        return random_state.randint(2**31)
    return random_state

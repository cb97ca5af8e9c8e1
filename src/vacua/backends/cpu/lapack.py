"""Calls SciPy's BLAS and LAPACK through ctypes, which releases the GIL."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from vacua.backends.blas_threads import load_scipy_routines

type Argument = bytes | int | np.ndarray


@cache
def _load_routine(library: str, name: str, argument_count: int) -> Callable[..., None]:
    """Return the routine `name` as a C function of `argument_count` pointers."""
    capsule = load_scipy_routines(library)[name]
    name_prototype = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    get_capsule_name = name_prototype(("PyCapsule_GetName", ctypes.pythonapi))
    get_capsule_pointer = pointer_prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    address = get_capsule_pointer(capsule, get_capsule_name(capsule))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)(address)


def _to_pointer(argument: Argument, dtype: np.dtype) -> object:
    if isinstance(argument, bytes):
        return argument
    if not isinstance(argument, np.ndarray):
        return ctypes.byref(ctypes.c_int64(argument))
    if not argument.flags.c_contiguous or argument.dtype not in (dtype, np.int64):
        raise TypeError(f"LAPACK needs C-contiguous arrays of dtype {dtype}.")
    return argument.ctypes.data


def call_routine(library: str, name: str, dtype: np.dtype, *arguments: Argument) -> None:
    """Call the routine `name` of `library`, "blas" or "lapack", in its variant for `dtype`.

    Integers among the `arguments` are passed as 64 bits. A 32-bit LAPACK reads and writes their low
    half, which comes first on x86, ARM and POWER, so one call suits both kinds of build.
    """
    prefix = {"f": "s", "d": "d"}[dtype.char]
    routine = _load_routine(library, prefix + name, len(arguments))
    routine(*(_to_pointer(argument, dtype) for argument in arguments))

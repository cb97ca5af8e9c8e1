"""Mathematical functions of traced values."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vacua.backends.cpu.tracing.arrays import Array
from vacua.backends.cpu.tracing.builder import FLOAT32, get_builder, split_type
from vacua.backends.cpu.tracing.control import for_lanes
from vacua.backends.cpu.tracing.values import Index, Operand, Value, promote_operands, zeros


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """Return `if_true` in the lanes where `condition` holds, and `if_false` in the others."""
    lane_count = split_type(condition.type)[1]
    selector = condition.instruction
    operands = promote_operands(if_true, if_false, lane_count=lane_count)
    return Value(get_builder().select(selector, *operands))


def minimum(a: Any, b: Any) -> Any:
    """Return the smaller of `a` and `b`: a Python number if both are, and else a traced value."""
    is_less = a < b
    return where(is_less, a, b) if isinstance(is_less, Value) else min(a, b)


def maximum(a: Any, b: Any) -> Any:
    """Return the larger of `a` and `b`: a Python number if both are, and else a traced value."""
    is_greater = a > b
    return where(is_greater, a, b) if isinstance(is_greater, Value) else max(a, b)


def sqrt(x: Value) -> Value:
    """Return the square root of `x`."""
    return Value(get_builder().call_intrinsic("sqrt", x.type, x.type, x.instruction))


def multiply_add(a: Value, b: Value, addend: Value) -> Value:
    """Return a · b + `addend`. If the processor has FMA, a · b is not rounded.

    In a · b + c · d, LLVM fuses either product, depending on the code around it. This chooses one.
    """
    operands = promote_operands(a, b, addend)
    result_type = operands[0].type
    return Value(get_builder().call_intrinsic("fmuladd", result_type, result_type, *operands))


def dot(a: Array, b: Array, stop: Index, start: Index = 0) -> Value:
    """Return the inner product of `a[start:stop]` and `b[start:stop]`."""
    total = zeros(a.dtype)
    for k in for_lanes(stop, a.dtype, start):
        total += a[k] * b[k]
    return total.sum()


def evaluate_polynomial(x: Value, coefficients: Sequence[Any]) -> Value:
    """Return Σ_k coefficients[k] x^k, by Horner's rule."""
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@functools.cache
def _compute_exp2_coefficients(degree: int) -> list[float]:
    """Return a polynomial that is exactly 1 at 0 and near the minimax one for 2^f on |f| ≤ ½."""
    polynomials = np.polynomial
    # The Taylor series of (2^f − 1) / f, economized in the Chebyshev basis.
    taylor = polynomials.Polynomial([math.log(2) ** p / math.factorial(p) for p in range(1, 20)])
    chebyshev = taylor.convert(domain=[-0.5, 0.5], kind=polynomials.Chebyshev)
    truncated = chebyshev.truncate(degree).convert(kind=polynomials.Polynomial)
    return [1, *truncated.coef]


class _ExpConstants(NamedTuple):
    float_dtype: type
    integer_dtype: type
    mantissa_bits: int
    polynomial_degree: int
    cutoff: float


_FLOAT32_EXP = _ExpConstants(np.float32, np.int32, 23, polynomial_degree=6, cutoff=40.0)
_FLOAT64_EXP = _ExpConstants(np.float64, np.int64, 52, polynomial_degree=11, cutoff=300.0)


def exp_negative(x: Value) -> Value:
    """Return exp(−x) as 2^k times a polynomial, to within a rounding or two of x and the result.

    The result must not overflow. Results whose squares would be subnormal are flushed to 0, because
    subnormal numbers slow LAPACK many times over.
    """
    constants = _FLOAT32_EXP if split_type(x.type)[0] == FLOAT32 else _FLOAT64_EXP
    # Adding this constant leaves the nearest integer in the lowest bits of the mantissa.
    rounding_constant = 1.5 * 2**constants.mantissa_bits
    shifted = x * (-1 / math.log(2)) + rounding_constant
    fraction = x * (-1 / math.log(2)) + (rounding_constant - shifted)
    coefficients = _compute_exp2_coefficients(constants.polynomial_degree)
    mantissa = evaluate_polynomial(fraction, coefficients).view(constants.integer_dtype)
    exponent = shifted.view(constants.integer_dtype) << constants.mantissa_bits
    result = (mantissa + exponent).view(constants.float_dtype)
    return where(x < constants.cutoff, result, 0)

"""The language of compiled loops: values that record their arithmetic as LLVM instructions.

A loop's Python function runs once, on traced values. Python's own `for` and `if` execute at that
time, so they unroll and specialize the code. `for_range`, `for_lanes`, `while_loop` and `if_then`
become the loops and branches of the machine code. Functions that have a NumPy counterpart carry its
name.

Negative indices do not wrap. Indices are checked only in the bounds-checked mode.
"""

from vacua.backends.cpu.tracing.arrays import Array, Lanes
from vacua.backends.cpu.tracing.builder import VECTOR_REGISTER_BYTES, get_vector_width
from vacua.backends.cpu.tracing.control import (
    call_address,
    for_lanes,
    for_range,
    for_rows,
    if_then,
    return_if,
    while_loop,
    while_positive,
)
from vacua.backends.cpu.tracing.functions import (
    dot,
    evaluate_polynomial,
    exp_negative,
    maximum,
    minimum,
    multiply_add,
    sqrt,
    where,
)
from vacua.backends.cpu.tracing.values import Index, Operand, Value, Variable, zeros

__all__ = [
    "VECTOR_REGISTER_BYTES",
    "Array",
    "Index",
    "Lanes",
    "Operand",
    "Value",
    "Variable",
    "call_address",
    "dot",
    "evaluate_polynomial",
    "exp_negative",
    "for_lanes",
    "for_range",
    "for_rows",
    "get_vector_width",
    "if_then",
    "maximum",
    "minimum",
    "multiply_add",
    "return_if",
    "sqrt",
    "where",
    "while_loop",
    "while_positive",
    "zeros",
]

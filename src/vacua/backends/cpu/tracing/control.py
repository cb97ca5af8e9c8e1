"""Traced control flow. Each loop is a generator that yields once, while its body is traced."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from vacua.backends.cpu.tracing.arrays import Array, Lanes
from vacua.backends.cpu.tracing.builder import INT64, get_builder, get_vector_width
from vacua.backends.cpu.tracing.values import Index, Value, Variable, convert_operand


def while_loop(compute_condition: Callable[[], Value]) -> Iterator[None]:
    """Repeat the body while `compute_condition()` holds and no bounds check has failed."""
    builder = get_builder()
    test_block = builder.append_basic_block()
    body_block = builder.append_basic_block()
    exit_block = builder.append_basic_block()
    builder.branch(test_block)
    builder.position_at_end(test_block)
    condition = compute_condition()
    if builder.check_bounds:
        condition = condition & Value(builder.load_in_bounds_flag())
    builder.cbranch(condition.instruction, body_block, exit_block)
    builder.position_at_end(body_block)
    yield
    builder.branch(test_block)
    builder.position_at_end(exit_block)


def while_positive(variable: Variable) -> Iterator[None]:
    """Repeat the body while `variable` is greater than 0."""
    return while_loop(lambda: variable > 0)


def for_range(start: Index, stop: Index | None = None, step: int = 1) -> Iterator[Value]:
    """Loop over `range(start, stop, step)`, or over `range(start)` if `stop` is omitted."""
    if stop is None:
        start, stop = 0, start
    counter = Variable(start)
    for _ in while_loop(lambda: counter < stop if step > 0 else counter > stop):
        yield Value(counter.instruction)
        counter.set_value(counter + step)


def for_rows(arrays: Sequence[Array], start: Index, stop: Index) -> Iterator[list[Any]]:
    """Yield `array[k]` for all `arrays`, in a loop over k in `range(start, stop)`.

    The range is checked once, which makes a short body much faster in the bounds-checked mode.
    After a failed check the loop does not start.
    """
    for array in arrays:
        array.require_rows(start, stop)
    for index in for_range(start, stop):
        yield [array.get_unchecked_row(index) for array in arrays]


def for_lanes(stop: Index, dtype: DTypeLike = np.float64, start: Index = 0) -> Iterator[Lanes]:
    """Loop from `start` to `stop`, one vector of `dtype` at a time. The last vector is masked."""
    vector_width = get_vector_width(dtype)
    for vector_start in for_range(start, stop, vector_width):
        yield Lanes(vector_start, vector_width).mask_from(stop)


def if_then(condition: Value) -> AbstractContextManager[Any]:
    """Return a context whose body runs only if `condition` holds."""
    return get_builder().if_then(condition.instruction)


def return_if(condition: Value, status: Index) -> None:
    """Leave the compiled function with `status` if `condition` holds."""
    with if_then(condition):
        get_builder().ret(convert_operand(status, INT64))


def call_address(address: Value, *arguments: Value) -> Value:
    """Call the machine code at `address` on int64 `arguments`, and return its int64 result."""
    builder = get_builder()
    signature = ir.FunctionType(INT64, [INT64] * len(arguments))
    function = builder.inttoptr(address.instruction, signature.as_pointer())
    return Value(builder.call(function, [argument.instruction for argument in arguments]))

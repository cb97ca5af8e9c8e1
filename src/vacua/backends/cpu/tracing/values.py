"""Traced scalars and vectors, their operators, and the promotion of mixed types."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from vacua.backends.cpu.tracing.builder import (
    BOOL,
    FLOAT64,
    INT32,
    INT64,
    Instruction,
    LlvmType,
    get_builder,
    get_element_type,
    get_vector_width,
    is_float_type,
    make_type,
    split_type,
)

type Operand = Value | float
type Index = Value | int


def _get_promotion_rank(element_type: LlvmType) -> tuple[bool, int]:
    """Return a sort key under which mixed arithmetic takes the largest type."""
    if is_float_type(element_type):
        return True, 64 if element_type == FLOAT64 else 32
    return False, element_type.width


def _cast_elements(instruction: Instruction, target_type: LlvmType) -> Instruction:
    """Convert each element of `instruction` to the scalar type `target_type`."""
    source_type, lane_count = split_type(instruction.type)
    if source_type == target_type:
        return instruction
    builder = get_builder()
    is_widening = _get_promotion_rank(target_type) > _get_promotion_rank(source_type)
    match is_float_type(source_type), is_float_type(target_type):
        case False, False:
            cast = builder.zext if is_widening else builder.trunc
        case False, True:
            cast = builder.sitofp
        case True, False:
            cast = builder.fptosi
        case _:
            cast = builder.fpext if is_widening else builder.fptrunc
    return cast(instruction, make_type(target_type, lane_count))


def convert_operand(operand: Operand, element_type: LlvmType, lane_count: int = 0) -> Instruction:
    """Return `operand` as `element_type`. A scalar is broadcast if `lane_count` is not 0."""
    if isinstance(operand, Value):
        instruction = _cast_elements(operand.instruction, element_type)
    else:
        number = float(operand) if is_float_type(element_type) else int(operand)
        instruction = element_type(number)
    is_vector = isinstance(instruction.type, ir.VectorType)
    if is_vector or not lane_count:
        return instruction
    builder = get_builder()
    undefined = make_type(element_type, lane_count)(ir.Undefined)
    first_lane = builder.insert_element(undefined, instruction, INT64(0))
    zero_indices = make_type(INT32, lane_count)(None)
    return builder.shuffle_vector(first_lane, first_lane, zero_indices)


def promote_operands(*operands: Operand, lane_count: int = 0) -> list[Instruction]:
    """Convert `operands` to their common type, with at least `lane_count` lanes.

    Python numbers take the type of the traced operands, or int64 if there is none.
    """
    element_types = []
    for operand in operands:
        if isinstance(operand, Value):
            element_type, operand_lane_count = split_type(operand.type)
            element_types.append(element_type)
            lane_count = max(lane_count, operand_lane_count)
    common_type = max(element_types, key=_get_promotion_rank, default=INT64)
    return [convert_operand(operand, common_type, lane_count) for operand in operands]


def _make_operator(
    integer_opcode: str, float_opcode: str = "", is_reflected: bool = False
) -> Callable[[Value, Operand], Value]:
    """Return the method for a binary operator, given the builder's method names."""

    def apply_operator(self: Value, other: Operand) -> Value:
        if is_reflected:
            left, right = promote_operands(other, self)
        else:
            left, right = promote_operands(self, other)
        if is_float_type(left.type):
            # "contract" lets a product and a sum fuse, and allows no reordering.
            return Value(getattr(get_builder(), float_opcode)(left, right, flags=["contract"]))
        return Value(getattr(get_builder(), integer_opcode)(left, right))

    return apply_operator


def _make_comparison(symbol: str) -> Callable[[Value, Any], Any]:
    """Return the method for the comparison operator `symbol`."""

    def compare_operands(self: Value, other: Operand) -> Value:
        left, right = promote_operands(self, other)
        if is_float_type(left.type):
            return Value(get_builder().fcmp_ordered(symbol, left, right))
        return Value(get_builder().icmp_signed(symbol, left, right))

    return compare_operands


class Value:
    """A traced scalar or vector. `//` and `%` require nonnegative integers."""

    def __init__(self, instruction: Instruction) -> None:
        self._instruction = instruction
        self.type: LlvmType = instruction.type

    @property
    def instruction(self) -> Instruction:
        """The LLVM instruction that produces the value."""
        return self._instruction

    __add__ = __radd__ = _make_operator("add", "fadd")
    __mul__ = __rmul__ = _make_operator("mul", "fmul")
    __sub__ = _make_operator("sub", "fsub")
    __rsub__ = _make_operator("sub", "fsub", is_reflected=True)
    __truediv__ = _make_operator("", "fdiv")
    __rtruediv__ = _make_operator("", "fdiv", is_reflected=True)
    __floordiv__ = _make_operator("udiv")
    __mod__ = _make_operator("urem")
    __and__ = _make_operator("and_")
    __or__ = _make_operator("or_")
    __xor__ = _make_operator("xor")
    __lshift__ = _make_operator("shl")
    __rshift__ = _make_operator("ashr")
    __lt__ = _make_comparison("<")
    __le__ = _make_comparison("<=")
    __gt__ = _make_comparison(">")
    __ge__ = _make_comparison(">=")
    __eq__ = _make_comparison("==")
    __ne__ = _make_comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("A traced value is known only at run time. Use `if_then` or `where`.")

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return self * -1

    def __abs__(self) -> Value:
        return Value(get_builder().call_intrinsic("fabs", self.type, self.type, self.instruction))

    def astype(self, dtype: DTypeLike) -> Value:
        """Return the value converted to `dtype`. Integers are widened as unsigned."""
        return Value(convert_operand(self, get_element_type(dtype)))

    def view(self, dtype: DTypeLike) -> Value:
        """Return the same bits as `dtype`, which must have the same size."""
        lane_count = split_type(self.type)[1]
        target_type = make_type(get_element_type(dtype), lane_count)
        return Value(get_builder().bitcast(self.instruction, target_type))

    def sum(self) -> Value:
        """Return the sum over the lanes of a floating-point vector."""
        element_type = split_type(self.type)[0]
        total = get_builder().call_intrinsic(
            "vector.reduce.fadd",
            element_type,
            self.type,
            element_type(-0.0),
            self.instruction,
            fastmath=["reassoc"],
        )
        return Value(total)

    def to_bitmask(self) -> Value:
        """Return a boolean vector as one int64, with the first lane in the lowest bit."""
        bits = get_builder().bitcast(self.instruction, ir.IntType(self.type.count))
        return Value(bits).astype(np.int64)

    def count_set_bits(self) -> Value:
        """Return the number of bits that are 1 in an integer."""
        return Value(get_builder().ctpop(self.instruction))

    def count_trailing_zeros(self) -> Value:
        """Return the index of the lowest set bit of a nonzero integer."""
        return Value(get_builder().cttz(self.instruction, BOOL(1)))


class Variable(Value):
    """A traced value that changes at run time, through `set_value`, `+=` or `-=`.

    It keeps the type of `initial_value`, which is int64 for a Python number.
    """

    def __init__(self, initial_value: Operand) -> None:
        self.type = initial_value.type if isinstance(initial_value, Value) else INT64
        self._pointer = get_builder().allocate_on_stack(self.type)
        self.set_value(initial_value)

    @property
    def instruction(self) -> Instruction:
        """A new load of the current value."""
        return get_builder().load(self._pointer, typ=self.type)

    def set_value(self, value: Operand) -> Self:
        """Store `value`, converted to the variable's type, and return the variable."""
        element_type, lane_count = split_type(self.type)
        get_builder().store(convert_operand(value, element_type, lane_count), self._pointer)
        return self

    def __iadd__(self, other: Operand) -> Self:
        return self.set_value(self + other)

    def __isub__(self, other: Operand) -> Self:
        return self.set_value(self - other)


def zeros(dtype: DTypeLike, lane_count: int | None = None) -> Variable:
    """Return a zeroed accumulator of `dtype`: a full vector, or a scalar if `lane_count` is 0."""
    if lane_count is None:
        lane_count = get_vector_width(dtype)
    return Variable(Value(convert_operand(0, get_element_type(dtype), lane_count)))

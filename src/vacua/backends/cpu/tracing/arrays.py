"""Traced arrays: views, scalar and vector loads and stores, and their bounds checks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from vacua.backends.cpu.tracing.builder import (
    BOOL,
    INT32,
    INT64,
    POINTER,
    VECTOR_REGISTER_BYTES,
    Instruction,
    get_builder,
    get_element_type,
    make_type,
)
from vacua.backends.cpu.tracing.values import Index, Operand, Value, convert_operand

type Subscript = Index | Lanes | tuple[Index | Lanes, ...]
type Condition = Value | bool  # a Python boolean where it is known at trace time


class Lanes(NamedTuple):
    """`size` consecutive indices from `start`, on the last axis of an array.

    Lanes where `mask` is false are loaded as 0 and are not stored.
    """

    start: Any
    size: int
    mask: Any = None

    def is_before(self, stop: Index) -> Value:
        """Return a boolean vector that is true where the index is less than `stop`."""
        offsets = Value(make_type(INT32, self.size)(list(range(self.size))))
        return offsets < Value(convert_operand(stop - self.start, INT32))

    def mask_from(self, stop: Index) -> Lanes:
        """Return the same lanes, with those at index `stop` or above masked out."""
        return Lanes(self.start, self.size, self.is_before(stop))

    def shift_by(self, offset: Index) -> Lanes:
        """Return the lanes with `offset` added to each index."""
        return Lanes(self.start + offset, self.size, self.mask)


def _combine_conditions(*conditions: Condition) -> Condition:
    """Return the conjunction of `conditions`, with no instruction for those known at trace time."""
    result: Condition = True
    for condition in conditions:
        if isinstance(condition, Value):
            result = result & condition if isinstance(result, Value) else condition
        elif not condition:
            return False
    return result


def _is_below(index: Index, stop: Index) -> Value:
    """Return whether 0 ≤ `index` < `stop`, by one unsigned comparison."""
    limit = convert_operand(_select_index(stop > 0, stop, 0), INT64)
    return Value(get_builder().icmp_unsigned("<", convert_operand(index, INT64), limit))


def _is_in_range(index: Any, length: Any) -> Value:
    """Return whether `index`, or each of its unmasked lanes, lies on an axis of this `length`."""
    if not isinstance(index, Lanes):
        return _is_below(index, length)
    if index.mask is None:
        return _is_below(index.start, length - (index.size - 1))
    # Only the lanes from the lowest to the highest set bit of the mask are accessed.
    builder = get_builder()
    bitmask = index.mask.to_bitmask().instruction
    first_lane = Value(builder.cttz(bitmask, BOOL(0)))
    stop_lane = 64 - Value(builder.ctlz(bitmask, BOOL(0)))
    return (index.start + first_lane >= 0) & (index.start + stop_lane <= length)


def _select_index(condition: Condition, if_true: Index, if_false: Index) -> Value:
    operands = convert_operand(if_true, INT64), convert_operand(if_false, INT64)
    return Value(get_builder().select(convert_operand(condition, BOOL), *operands))


class Array:
    """A traced array. Fewer indices than axes give a view.

    Forming a view that is out of bounds is allowed, and only an access through it is an error.

    Attributes:
        pointer: The address of the first element.
        dtype: The element type.
        shape: The length of each axis.
        strides: The stride of each axis, in elements. The last is 1.
        is_valid: In the bounds-checked mode, whether the view lies within its parent array.
    """

    def __init__(
        self,
        pointer: Instruction,
        dtype: np.dtype,
        shape: Sequence[Any],
        strides: Sequence[Any],
        is_valid: Condition = True,
    ) -> None:
        self.pointer = pointer
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.is_valid = is_valid

    @classmethod
    def allocate_scratch(cls, dtype: DTypeLike, *shape: int) -> Self:
        """Return an uninitialized array of `dtype` on the stack, with a constant `shape`."""
        buffer_type = ir.ArrayType(get_element_type(dtype), math.prod(shape))
        pointer = get_builder().allocate_on_stack(buffer_type)
        pointer.align = VECTOR_REGISTER_BYTES
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return cls(pointer, np.dtype(dtype), shape, strides)

    @classmethod
    def from_address(cls, address: Value, length: Index) -> Self:
        """Return the vector of `length` int64 values at `address`."""
        pointer = get_builder().inttoptr(address.instruction, POINTER)
        return cls(pointer, np.dtype(np.int64), [length], [1])

    def slice_from(self, *starts: Index) -> Array:
        """Return the view `[starts[0]:, starts[1]:, ...]`, with one start for each axis."""
        shape = [length - start for length, start in zip(self.shape, starts, strict=True)]
        pointer, conditions = self._check_indices(starts)
        return Array(pointer, self.dtype, shape, self.strides, _combine_conditions(*conditions))

    def replace_if(self, condition: Value, other: Array) -> Array:
        """Return `other` if `condition` holds, and this array if not. Their strides must match."""
        builder = get_builder()
        pointer = builder.select(condition.instruction, other.pointer, self.pointer)
        shape = [
            _select_index(condition, other_length, length)
            for length, other_length in zip(self.shape, other.shape, strict=True)
        ]
        is_valid: Condition = True
        if builder.check_bounds:
            is_valid = _select_index(condition, other.is_valid, self.is_valid) != 0
        return Array(pointer, self.dtype, shape, self.strides, is_valid)

    def require_rows(self, start: Index, stop: Index) -> None:
        """Check the indices `range(start, stop)` of the first axis, for `get_unchecked_row`."""
        builder = get_builder()
        if builder.check_bounds:
            first = Value(convert_operand(start, INT64))
            is_in_range = (first >= stop) | ((first >= 0) & _is_below(stop - 1, self.shape[0]))
            builder.require_in_bounds(is_in_range.instruction)

    def get_unchecked_row(self, index: Value) -> Any:
        """Return `self[index]`, for an `index` that `require_rows` has checked."""
        pointer = self._compute_pointer([index])
        if len(self.shape) == 1:
            return Array(pointer, self.dtype, [1], [1], self.is_valid)[0]
        return Array(pointer, self.dtype, self.shape[1:], self.strides[1:], self.is_valid)

    def _compute_pointer(self, indices: Sequence[Index | Lanes]) -> Instruction:
        """Return the address at `indices`, which may cover only the leading axes."""
        pointer = self.pointer
        element_type = get_element_type(self.dtype)
        for index, stride in zip(indices, self.strides, strict=False):
            start = index.start if isinstance(index, Lanes) else index
            offset = convert_operand(start * stride, INT64)
            pointer = get_builder().gep(pointer, [offset], source_etype=element_type)
        return pointer

    def _check_indices(
        self, indices: Sequence[Index | Lanes]
    ) -> tuple[Instruction, list[Condition]]:
        """Return the address at `indices`, and the conditions for it to be in bounds.

        An index that is out of range is replaced by 0. Each axis is checked on its own, so that
        LLVM shares a check between accesses, and hoists it out of a loop over another axis.
        """
        if not get_builder().check_bounds:
            return self._compute_pointer(indices), []
        starts = []
        conditions = [self.is_valid]
        for index, length in zip(indices, self.shape, strict=False):
            is_in_range = _is_in_range(index, length)
            start = index.start if isinstance(index, Lanes) else index
            starts.append(_select_index(is_in_range, start, 0))
            conditions.append(is_in_range)
        return self._compute_pointer(starts), conditions

    def _get_element_pointer(self, indices: Sequence[Index | Lanes], is_store: bool) -> Instruction:
        """Return the address for a load or a store at `indices`, one for each axis."""
        if len(indices) != len(self.shape):
            raise IndexError(f"{len(indices)} indices for an array with {len(self.shape)} axes.")
        builder = get_builder()
        pointer, conditions = self._check_indices(indices)
        if not builder.check_bounds:
            return pointer
        _, mask = _get_lane_count_and_mask(indices[-1])
        if mask is not None:
            conditions = [(mask.to_bitmask() == 0) | _combine_conditions(*conditions)]
        for condition in conditions:
            builder.require_in_bounds(convert_operand(condition, BOOL))
        if is_store:
            is_in_bounds = convert_operand(_combine_conditions(*conditions), BOOL)
            return builder.redirect_store(pointer, is_in_bounds)
        return pointer

    def _get_subarray(self, indices: Sequence[Index | Lanes]) -> Array:
        """Return the view that fixes the leading axes at `indices`."""
        pointer, conditions = self._check_indices(indices)
        shape = self.shape[len(indices) :]
        strides = self.strides[len(indices) :]
        return Array(pointer, self.dtype, shape, strides, _combine_conditions(*conditions))

    def __getitem__(self, subscript: Subscript) -> Any:
        indices = _to_indices(subscript)
        if len(indices) < len(self.shape):
            return self._get_subarray(indices)
        builder = get_builder()
        pointer = self._get_element_pointer(indices, is_store=False)
        lane_count, mask = _get_lane_count_and_mask(indices[-1])
        value_type = make_type(get_element_type(self.dtype), lane_count)
        alignment = self.dtype.itemsize
        if mask is None:
            return Value(builder.load(pointer, typ=value_type, align=alignment))
        arguments = pointer, INT32(alignment), mask.instruction, value_type(None)
        return Value(builder.call_intrinsic("masked.load", value_type, value_type, *arguments))

    def __setitem__(self, subscript: Subscript, value: Operand) -> None:
        builder = get_builder()
        indices = _to_indices(subscript)
        pointer = self._get_element_pointer(indices, is_store=True)
        lane_count, mask = _get_lane_count_and_mask(indices[-1])
        stored = convert_operand(value, get_element_type(self.dtype), lane_count)
        alignment = self.dtype.itemsize
        if mask is None:
            builder.store(stored, pointer, align=alignment)
        elif VECTOR_REGISTER_BYTES == 64:
            _store_masked(stored, pointer, alignment, mask)
        else:
            # Without AVX-512, a masked store takes about ten times as long on AMD processors.
            is_full = mask.to_bitmask() == (1 << lane_count) - 1
            with builder.if_else(is_full.instruction) as (if_full, if_partial):
                with if_full:
                    builder.store(stored, pointer, align=alignment)
                with if_partial:
                    _store_masked(stored, pointer, alignment, mask)


def _to_indices(subscript: Any) -> tuple[Index | Lanes, ...]:
    # `Lanes` is a subclass of tuple, so `isinstance` would not do.
    return subscript if type(subscript) is tuple else (subscript,)


def _get_lane_count_and_mask(index: Index | Lanes) -> tuple[int, Value | None]:
    return (index.size, index.mask) if isinstance(index, Lanes) else (0, None)


def _store_masked(vector: Instruction, pointer: Instruction, alignment: int, mask: Value) -> None:
    arguments = vector, pointer, INT32(alignment), mask.instruction
    get_builder().call_intrinsic("masked.store", ir.VoidType(), vector.type, *arguments)

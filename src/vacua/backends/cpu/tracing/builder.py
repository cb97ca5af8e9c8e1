"""The LLVM function that is being traced, and the LLVM types of its values."""

from collections.abc import Generator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numpy.typing import DTypeLike

# llvmlite has no type annotations, and its classes share few attributes.
type Instruction = Any
type LlvmType = Any

# Processors with AVX-512 also have twice as many vector registers.
VECTOR_REGISTER_BYTES = 64 if binding.get_host_cpu_features().get("avx512f") else 32

BOOL: LlvmType = ir.IntType(1)
INT32: LlvmType = ir.IntType(32)
INT64: LlvmType = ir.IntType(64)
FLOAT32: LlvmType = ir.FloatType()
FLOAT64: LlvmType = ir.DoubleType()
POINTER: LlvmType = ir.PointerType()

# The widest access: one vector of float32 lanes, stored as float64.
_MAX_ACCESS_BYTES = 4 * VECTOR_REGISTER_BYTES


class Status(IntEnum):
    """The return value of a compiled function."""

    SUCCESS = 0
    NOT_CONTIGUOUS = 1
    OUT_OF_BOUNDS = 2


class FunctionBuilder(ir.IRBuilder):
    """Appends instructions to `function`, with bounds checks if `check_bounds` is true.

    A check adds no branch. LLVM fuses a product and a sum only within one basic block, so a branch
    between them would change the rounding. Instead, an access that is out of bounds clears a flag,
    which ends every loop and becomes the function's status. Such a store goes to a dummy buffer.
    Such a load reads from the start of the axis, and so past its end only if it is too short for
    any access.
    """

    def __init__(self, function: ir.Function, check_bounds: bool) -> None:
        super().__init__(function.append_basic_block())
        self.check_bounds = check_bounds
        if check_bounds:
            # An integer, because LLVM does not reassociate booleans to hoist the invariant ones.
            self._in_bounds_flag = self.allocate_on_stack(INT32)
            self.store(INT32(1), self._in_bounds_flag)
            dummy_type: LlvmType = ir.VectorType(INT64, _MAX_ACCESS_BYTES // 8)
            self._dummy_buffer = self.allocate_on_stack(dummy_type)
            self.store(dummy_type(None), self._dummy_buffer)

    def allocate_on_stack(self, llvm_type: LlvmType) -> Instruction:
        """Return a pointer to an uninitialized `llvm_type`, allocated once in the entry block."""
        current_block = self.block
        self.position_at_start(self.function.entry_basic_block)
        pointer: Instruction = self.alloca(llvm_type)
        pointer.type = POINTER
        self.position_at_end(current_block)
        return pointer

    def require_in_bounds(self, is_in_bounds: Instruction) -> None:
        """Flag an error unless `is_in_bounds`."""
        flag = self.load(self._in_bounds_flag, typ=INT32)
        self.store(self.and_(flag, self.zext(is_in_bounds, INT32)), self._in_bounds_flag)

    def redirect_store(self, pointer: Instruction, is_in_bounds: Instruction) -> Instruction:
        """Return `pointer` if `is_in_bounds`, and otherwise the address of the dummy buffer."""
        return self.select(is_in_bounds, pointer, self._dummy_buffer)

    def load_in_bounds_flag(self) -> Instruction:
        """Return whether every access so far was in bounds. This requires `check_bounds`."""
        return self.icmp_unsigned("!=", self.load(self._in_bounds_flag, typ=INT32), INT32(0))

    def return_status(self) -> None:
        """End the function with the status of its bounds checks."""
        status = INT64(int(Status.SUCCESS))
        if self.check_bounds:
            failure = INT64(int(Status.OUT_OF_BOUNDS))
            status = self.select(self.load_in_bounds_flag(), status, failure)
        self.ret(status)

    def call_intrinsic(
        self,
        name: str,
        result_type: LlvmType,
        overload_type: LlvmType,
        *arguments: Instruction,
        **flags: Any,
    ) -> Instruction:
        """Call the intrinsic `llvm.<name>`, in its overload for `overload_type`, on `arguments`."""
        element_type, lane_count = split_type(overload_type)
        vector_prefix = f"v{lane_count}" if lane_count else ""
        full_name = f"llvm.{name}.{vector_prefix}{element_type.intrinsic_name}"
        if name.startswith("masked."):
            full_name += ".p0"  # the address space of the pointer
        function = self.module.globals.get(full_name)
        if function is None:
            signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
            function = ir.Function(self.module, signature, full_name)
        return self.call(function, arguments, **flags)


_builder: FunctionBuilder | None = None


@contextmanager
def trace_into(function: ir.Function, check_bounds: bool) -> Generator[FunctionBuilder]:
    """Record traced operations into `function`. Only one thread at a time may do so."""
    global _builder
    _builder = FunctionBuilder(function, check_bounds)
    try:
        yield _builder
    finally:
        _builder = None


def get_builder() -> FunctionBuilder:
    """Return the builder of the function that is being traced."""
    if _builder is None:
        raise RuntimeError("Traced operations can be used only inside a JitFunction.")
    return _builder


def get_vector_width(dtype: DTypeLike) -> int:
    """Return the number of lanes in a vector of `dtype`.

    A vector occupies two registers, so that each hides the latency of the other.
    """
    return 2 * VECTOR_REGISTER_BYTES // np.dtype(dtype).itemsize


def get_element_type(dtype: DTypeLike) -> LlvmType:
    """Return the scalar LLVM type of the NumPy `dtype`."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return {4: FLOAT32, 8: FLOAT64}[dtype.itemsize]
    return ir.IntType(8 * dtype.itemsize)


def split_type(llvm_type: LlvmType) -> tuple[LlvmType, int]:
    """Return the element type of `llvm_type` and its lane count, which is 0 for a scalar."""
    if isinstance(llvm_type, ir.VectorType):
        return llvm_type.element, llvm_type.count
    return llvm_type, 0


def make_type(element_type: LlvmType, lane_count: int) -> LlvmType:
    """Return the vector type with `lane_count` lanes, or `element_type` if `lane_count` is 0."""
    return ir.VectorType(element_type, lane_count) if lane_count else element_type


def is_float_type(llvm_type: LlvmType) -> bool:
    """Return whether `llvm_type` is a floating-point scalar or vector."""
    return not isinstance(split_type(llvm_type)[0], ir.IntType)

"""Compiles a traced function to machine code, and defines its calling convention.

Every compiled function has the C signature `int64 f(int64 *words, int64 call_count)`. It runs its
body `call_count` times, and returns a `Status`. Each call reads one word for each array or number
among its arguments: the address of the NumPy array object, an integer, or the bits of a float64.
"""

import ctypes
import functools
import inspect
import math
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import numpy as np
from llvmlite import binding, ir

from vacua.backends.cpu import code_cache
from vacua.backends.cpu.tracing import (
    VECTOR_REGISTER_BYTES,
    Array,
    Value,
    Variable,
    for_range,
    maximum,
    return_if,
)
from vacua.backends.cpu.tracing.builder import INT64, Status, trace_into

# One entry an argument: (dtype, ndim), (int or float, None), or (tuple type, nested signature).
type Signature = tuple[tuple[Any, Any], ...]

# NumPy's PyArrayObject continues after Python's object header with data, nd, shape and strides.
_OBJECT_HEADER_BYTES = object.__basicsize__  # larger on a free-threaded Python
_DATA_FIELD = 0
_SHAPE_FIELD = 2
_STRIDES_FIELD = 3
_FIELD_COUNT = 4


class MachineCode(NamedTuple):
    """A loaded function. Its code stays in memory as long as `engine` does."""

    engine: Any
    address: int
    call_with_gil: Callable[[bytes, int], int]
    call_without_gil: Callable[[bytes, int], int]


def raise_for_status(status: int) -> None:
    """Raise the error for the `status` that a compiled function returned, if it is a failure."""
    if status == Status.NOT_CONTIGUOUS:
        raise TypeError("A compiled loop needs arrays whose last axis is contiguous.")
    if status == Status.OUT_OF_BOUNDS:
        raise IndexError("A compiled loop accessed an array out of bounds.")


def flatten_arguments(arguments: tuple, words: list[Any]) -> Signature:
    """Append a word to `words` for each array and number in `arguments`, and return their types."""
    signature: list[tuple[Any, Any]] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            words.append(id(argument))
            signature.append((argument.dtype, argument.ndim))
        elif isinstance(argument, tuple):
            signature.append((type(argument), flatten_arguments(argument, words)))
        elif isinstance(argument, float | np.floating):
            words.append(struct.unpack("q", struct.pack("d", argument))[0])
            signature.append((float, None))
        else:
            words.append(argument)
            signature.append((int, None))
    return tuple(signature)


def _count_words(signature: Signature) -> int:
    return sum(_count_words(detail) if isinstance(detail, tuple) else 1 for _, detail in signature)


def _trace_array(object_address: Value, dtype: np.dtype, ndim: int) -> Array:
    """Read a NumPy array object. The function fails if the array's last axis is not contiguous."""
    if not dtype.isnative:
        raise TypeError("A compiled loop needs arrays in the processor's byte order.")
    fields = Array.from_address(object_address + _OBJECT_HEADER_BYTES, _FIELD_COUNT)
    pointer = Array.from_address(fields[_DATA_FIELD], 0).pointer
    if ndim == 0:
        return Array(pointer, dtype, [1], [1])
    shape_field = Array.from_address(fields[_SHAPE_FIELD], ndim)
    strides_field = Array.from_address(fields[_STRIDES_FIELD], ndim)
    itemsize_shift = dtype.itemsize.bit_length() - 1
    shape = [shape_field[axis] for axis in range(ndim)]
    strides = [strides_field[axis] >> itemsize_shift for axis in range(ndim)]
    # The last stride is irrelevant if the array is empty or its last axis has length 1.
    uses_last_stride = math.prod(shape[:-1]) * maximum(shape[-1] - 1, 0) > 0
    return_if((strides[-1] != 1) & uses_last_stride, int(Status.NOT_CONTIGUOUS))
    return Array(pointer, dtype, shape, [*strides[:-1], 1])


def _trace_arguments(signature: Signature, words: Iterator[Value]) -> list[Any]:
    """Return the traced arguments for `signature`, consuming `words`."""
    arguments = []
    for argument_type, detail in signature:
        if isinstance(argument_type, np.dtype):
            arguments.append(_trace_array(next(words), argument_type, detail))
        elif argument_type is float:
            arguments.append(next(words).view(np.float64))
        elif argument_type is int:
            arguments.append(next(words))
        else:  # a tuple or a named tuple
            arguments.append(tuple.__new__(argument_type, _trace_arguments(detail, words)))
    return arguments


@functools.cache
def _get_target() -> tuple[str, str, str]:
    """Return the target triple of this process, and its processor's name and feature string."""
    features = binding.get_host_cpu_features().flatten()
    return binding.get_process_triple(), binding.get_host_cpu_name(), features


def _create_target_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, name, features = _get_target()
    return binding.Target.from_triple(triple).create_target_machine(name, features, opt=2, jit=True)


def _compile_function(
    function: Any, signature: Signature, constants: dict[str, Any], check_bounds: bool
) -> bytes:
    """Trace `function`, optimize it, and return the object file."""
    machine = _create_target_machine()
    module = ir.Module()
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    llvm_function = ir.Function(module, ir.FunctionType(INT64, [INT64, INT64]), function.__name__)
    llvm_function.attributes.add("nounwind")

    with trace_into(llvm_function, check_bounds) as builder:
        words_address, call_count = map(Value, llvm_function.args)
        word_count = _count_words(signature)
        call_address = Variable(words_address)
        for _ in for_range(call_count):
            word_array = Array.from_address(call_address, word_count)
            words = (word_array[k] for k in range(word_count))
            function(*_trace_arguments(signature, words), **constants)
            call_address += 8 * word_count
        builder.return_status()

    parsed_module = binding.parse_assembly(str(module))
    parsed_module.verify()
    # The loops are unrolled and vectorized explicitly, so these passes would only cost time.
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = False
    options.loop_vectorization = False
    options.slp_vectorization = False
    pass_builder = binding.create_pass_builder(machine, options)
    pass_builder.getModulePassManager().run(parsed_module, pass_builder)
    return machine.emit_object(parsed_module)


def load_function(
    function: Any, signature: Signature, constants: dict[str, Any], check_bounds: bool
) -> MachineCode:
    """Return the machine code of `function`, from the disk cache if it is there.

    Only one thread at a time may call this.

    Args:
        function: A Python function of traced values.
        signature: The types of its positional arguments, from `flatten_arguments`.
        constants: Its keyword arguments, which are fixed at trace time.
        check_bounds: Whether every load and store is checked against its array's shape.

    Raises:
        OSError: If the system forbids executable memory.
    """
    binding.check_jit_execution()  # LLVM ignores that failure, and the first call would crash
    target = _get_target(), VECTOR_REGISTER_BYTES, _OBJECT_HEADER_BYTES
    object_code = code_cache.load_or_compile(
        name=function.__name__,
        key=repr((function.__module__, signature, constants, check_bounds, target)),
        source_path=Path(inspect.unwrap(function).__globals__["__file__"]),
        compiler_version=llvmlite.__version__,
        compile_code=lambda: _compile_function(function, signature, constants, check_bounds),
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _create_target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    address = engine.get_function_address(function.__name__)
    c_types = ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64
    return MachineCode(
        engine=engine,
        address=address,
        call_with_gil=ctypes.PYFUNCTYPE(*c_types)(address),
        call_without_gil=ctypes.CFUNCTYPE(*c_types)(address),
    )

"""Functions that are compiled at their first call, and graphs of calls with bound arguments.

Set the environment variable VACUA_BOUNDS_CHECK=1 before vacua is imported to check every array
access in compiled code. A violation then raises IndexError. Both modes give the same bits.
"""

import os
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vacua.backends.cpu.compiler import (
    MachineCode,
    Signature,
    flatten_arguments,
    load_function,
    raise_for_status,
)
from vacua.backends.cpu.tracing import Array, call_address, for_range, return_if

CHECK_BOUNDS = os.environ.get("VACUA_BOUNDS_CHECK", "") not in ("", "0")

_compile_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(
        before=_compile_lock.acquire,
        after_in_parent=_compile_lock.release,
        after_in_child=_compile_lock.release,
    )


class _Task(NamedTuple):
    """Consecutive calls of one compiled function."""

    code: MachineCode
    words: bytes
    argument_tuples: Sequence[tuple]  # kept alive, because `words` holds only their addresses
    holds_gil: bool


class TaskGraph:
    """Calls of compiled functions with bound arguments, which can be run any number of times.

    Calling the graph runs its tasks in order, as one native call. `a + b` runs `a` and then `b`.
    """

    def __init__(self, *tasks: _Task) -> None:
        self._tasks = tasks
        self._combined_task = tasks[0] if len(tasks) == 1 else None

    def __add__(self, other: TaskGraph) -> TaskGraph:
        return TaskGraph(*self._tasks, *other._tasks)

    def __call__(self) -> None:
        """Run every task in order, on the calling thread."""
        if self._combined_task is None:
            self._combined_task = self._combine_tasks()
        task = self._combined_task
        call = task.code.call_with_gil if task.holds_gil else task.code.call_without_gil
        status = call(task.words, len(task.argument_tuples))
        if status:
            raise_for_status(status)

    def _combine_tasks(self) -> _Task:
        """Return one task that runs all of them. It is valid for as long as this graph lives."""
        rows = [
            (task.code.address, np.frombuffer(task.words).ctypes.data, len(task.argument_tuples))
            for task in self._tasks
        ]
        (task,) = _run_tasks_in_order.bind_call(np.array(rows, np.int64).reshape(-1, 3))._tasks
        return task._replace(holds_gil=all(subtask.holds_gil for subtask in self._tasks))


class JitFunction:
    """A function of arrays, numbers and tuples of them that is traced and run as machine code.

    It is compiled at its first call with each combination of argument types and keyword arguments,
    which are compile-time constants. It returns its results by writing to arrays, and it releases
    the GIL while it runs.

    Args:
        function: A Python function of traced values.
        check_bounds: Whether an array access that is out of bounds raises IndexError.
    """

    holds_gil = False

    def __init__(self, function: Callable[..., None], check_bounds: bool = CHECK_BOUNDS) -> None:
        self.function = function
        self.check_bounds = check_bounds
        self.__doc__ = function.__doc__
        self._specializations: dict[tuple, MachineCode] = {}

    def __call__(self, *arguments: Any, **constants: Any) -> None:
        """Run the function on `arguments`, specialized for `constants`."""
        self.bind_calls([arguments], **constants)()

    def bind_call(self, *arguments: Any, **constants: Any) -> TaskGraph:
        """Return a graph that calls the function on `arguments`, specialized for `constants`."""
        return self.bind_calls([arguments], **constants)

    def bind_calls(self, argument_tuples: Sequence[tuple], **constants: Any) -> TaskGraph:
        """Return a graph of one task, which calls the function on each of `argument_tuples`."""
        if not argument_tuples:
            return TaskGraph()
        words: list[int] = []
        signatures = {flatten_arguments(arguments, words) for arguments in argument_tuples}
        if len(signatures) != 1:
            raise TypeError("Calls that are bound together need arguments of the same types.")
        code = self._get_machine_code(signatures.pop(), constants)
        packed_words = struct.pack(f"{len(words)}q", *words)
        return TaskGraph(_Task(code, packed_words, argument_tuples, self.holds_gil))

    def _get_machine_code(self, signature: Signature, constants: dict[str, Any]) -> MachineCode:
        key = signature, *constants.items()
        code = self._specializations.get(key)
        if code is not None:
            return code
        with _compile_lock:
            if key not in self._specializations:
                code = load_function(self.function, signature, constants, self.check_bounds)
                self._specializations[key] = code
            return self._specializations[key]


class ShortJitFunction(JitFunction):
    """A `JitFunction` that keeps the GIL, because it runs for less time than a thread switch."""

    holds_gil = True


@JitFunction
def _run_tasks_in_order(task_table: Array) -> None:
    """Run the tasks. A row holds the addresses of a task's code and words, and its call count."""
    for k in for_range(task_table.shape[0]):
        status = call_address(task_table[k, 0], task_table[k, 1], task_table[k, 2])
        return_if(status != 0, status)

"""Selects the backend by a device name, for the calling context."""

import functools
import re
from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from vacua.backends.cpu.backend import CpuBackend
from vacua.backends.protocol import Backend

if TYPE_CHECKING:
    from vacua.backends.torch.backend import TorchBackend

PORTABLE_DEVICES = ("auto", "cpu")  # the names that are valid on every machine

_CPU_BACKEND: Backend = CpuBackend()
_current_backend: ContextVar[Backend] = ContextVar("backend", default=_CPU_BACKEND)


def get_backend() -> Backend:
    """Return the backend that `use_device` has selected, which is by default the CPU's."""
    return _current_backend.get()


def get_current_device() -> Backend | None:
    """Return the selected backend if it runs on a PyTorch device, and otherwise None."""
    backend = _current_backend.get()
    return None if backend is _CPU_BACKEND else backend


def open_device(name: str) -> Backend:
    """Return the backend for `name`: "auto" or "cpu", "cuda", "cuda:N" or "torch-cpu".

    Raises:
        ValueError: If `name` is invalid, or if its device is unavailable.
    """
    if name in PORTABLE_DEVICES:
        return _CPU_BACKEND
    if not (isinstance(name, str) and re.fullmatch(r"cuda(:\d+)?|torch-cpu", name)):
        raise ValueError(
            f"device must be 'auto', 'cpu', 'cuda', 'cuda:N' or 'torch-cpu', not {name!r}."
        )
    return _open_torch_backend(name)


@functools.cache
def _open_torch_backend(name: str) -> TorchBackend:
    if find_spec("torch") is None:
        raise ValueError(f"device={name!r} needs PyTorch: install vacua's extra 'gpu'.")
    return import_module("vacua.backends.torch.backend").TorchBackend(name)


@contextmanager
def use_device(name: str) -> Generator[None]:
    """Within this context, compute on the backend `open_device(name)`."""
    backend = open_device(name)
    token = _current_backend.set(backend)
    try:
        with backend.activate_device():
            yield
    finally:
        _current_backend.reset(token)


def map_tasks[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task]
) -> list[Result]:
    """Return `function(task)` for each of `tasks`: in parallel on the CPU, serially on a device."""
    return get_backend().map_tasks(function, tasks)

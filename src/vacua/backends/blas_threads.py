"""Limits BLAS to one thread and restores it afterwards, safely from any number of threads."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import import_module
from typing import Any, NamedTuple, cast

from threadpoolctl import LibController, OpenBLASController, ThreadpoolController


class SharedSetting:
    """A reference-counted change to a process-wide setting.

    The first holder enters the context that `apply_setting` returns, and the last one exits it.
    """

    def __init__(self, apply_setting: Callable[[], AbstractContextManager[None]]) -> None:
        self._apply_setting = apply_setting
        self._exit_stack = ExitStack()
        self._thread_by_token: dict[object, int] = {}
        self._lock = threading.RLock()  # a signal handler may run while its thread has the lock
        if hasattr(os, "register_at_fork"):  # Windows has no fork
            os.register_at_fork(
                before=self._lock.acquire,
                after_in_parent=self._lock.release,
                after_in_child=self._release_other_threads,
            )

    @contextmanager
    def hold_setting(self) -> Generator[None]:
        """Keep the setting applied within this context."""
        token = object()
        try:
            with self._lock:
                if not self._thread_by_token:
                    self._exit_stack.enter_context(self._apply_setting())
                self._thread_by_token[token] = threading.get_ident()
            yield
        finally:
            self._release_tokens([token])

    def reapply_if_held(self) -> None:
        """Apply the setting again if it is held, to cover libraries that were loaded since."""
        with self._lock:
            if self._thread_by_token:
                self._exit_stack.enter_context(self._apply_setting())

    def _release_tokens(self, tokens: Iterable[object]) -> None:
        with self._lock:
            for token in tokens:
                self._thread_by_token.pop(token, None)
            if not self._thread_by_token:
                self._exit_stack.close()

    def _release_other_threads(self) -> None:
        """Release the holds of the threads that do not exist in a forked child."""
        self._lock.release()
        current_thread = threading.get_ident()
        self._release_tokens(
            [token for token, thread in self._thread_by_token.items() if thread != current_thread]
        )


class BlasLibraries(NamedTuple):
    """The loaded BLAS libraries, by the scope of their thread limit."""

    process_wide: list[LibController]
    thread_local: list[LibController]


def _get_blas_libraries() -> BlasLibraries:
    return _find_blas_libraries("scipy.linalg.cython_lapack" in sys.modules)


@functools.cache
def _find_blas_libraries(is_scipy_loaded: bool) -> BlasLibraries:
    """Search the loaded libraries. `is_scipy_loaded` is the cache key: SciPy has its own BLAS."""
    blas = ThreadpoolController().select(user_api="blas")
    thread_local = blas.select(internal_api="mkl", threading_layer="openmp").lib_controllers
    process_wide = [library for library in blas.lib_controllers if library not in thread_local]
    return BlasLibraries(process_wide, thread_local)


def _set_thread_counts(thread_counts: dict[LibController, int]) -> None:
    # threadpoolctl obeys only the first thread that set OpenBLAS's limit, until that is cleared.
    for library, thread_count in thread_counts.items():
        OpenBLASController.clear_controlling_thread(force=True)
        library.set_num_threads(thread_count)
        OpenBLASController.clear_controlling_thread(force=True)


@contextmanager
def _limit_to_one_thread(libraries: list[LibController]) -> Generator[None]:
    original_counts = {}
    for library in libraries:
        thread_count = library.num_threads
        # A library that is at one thread already is skipped: whoever limited it will restore it.
        if thread_count != 1:
            original_counts[library] = thread_count
    try:
        _set_thread_counts(dict.fromkeys(original_counts, 1))
        yield
    finally:
        _set_thread_counts(original_counts)


_process_limit = SharedSetting(lambda: _limit_to_one_thread(_get_blas_libraries().process_wide))
_thread_state = threading.local()


def load_scipy_routines(library: str) -> dict[str, Any]:
    """Return SciPy's function capsules for `library`, which is "blas" or "lapack", by name.

    Prediction needs neither library, so they are imported only here.
    """
    import_module("scipy.linalg.cython_lapack")
    _process_limit.reapply_if_held()
    return import_module(f"scipy.linalg.cython_{library}").__pyx_capi__


@contextmanager
def _hold_blas_limit() -> Generator[None]:
    with _limit_to_one_thread(_get_blas_libraries().thread_local), _process_limit.hold_setting():
        try:
            _thread_state.holds_limit = True
            yield
        finally:
            _thread_state.holds_limit = False


def limit_blas_threads() -> AbstractContextManager[None]:
    """Return a context that limits BLAS to one thread, until the last thread leaves such a context.

    A nested context on the same thread costs almost nothing.
    """
    return nullcontext() if getattr(_thread_state, "holds_limit", False) else _hold_blas_limit()


def with_single_blas_thread[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate `function` so that it runs within `limit_blas_threads`."""

    @functools.wraps(function)
    def call_with_limit(*args: Any, **kwargs: Any) -> Any:
        with limit_blas_threads():
            return function(*args, **kwargs)

    return cast(Function, call_with_limit)

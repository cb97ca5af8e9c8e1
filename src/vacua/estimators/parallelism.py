"""The `n_jobs` option of the estimators."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from typing import Any, cast

from vacua.backends import threads


def limit_jobs(n_jobs: Any) -> AbstractContextManager[None]:
    """Return a context that computes on at most `n_jobs` threads.

    None and -1 mean all usable cores, -2 all but one, and so on.

    Raises:
        ValueError: If `n_jobs` is neither None nor a nonzero integer.
    """
    if n_jobs is None:
        return nullcontext()
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be None or a nonzero integer, not {n_jobs!r}.")
    thread_count = int(n_jobs)
    if thread_count < 0:
        thread_count = max(threads.get_thread_count() + 1 + thread_count, 1)
    return threads.limit_threads(thread_count)


def apply_n_jobs[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate an estimator's `method` so that it runs within `limit_jobs(self.n_jobs)`."""

    @functools.wraps(method)
    def call_with_limit(estimator: Any, *args: Any, **kwargs: Any) -> Any:
        with limit_jobs(estimator.n_jobs):
            return method(estimator, *args, **kwargs)

    return cast(Method, call_with_limit)

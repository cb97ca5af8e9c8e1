"""Fixtures for the tests of the backends."""

import functools

import pytest

from vacua.backends import threads


@pytest.fixture
def set_core_count(monkeypatch):
    """Return a function that gives vacua a new thread pool, for any number of cores."""

    def apply_core_count(core_count):
        monkeypatch.setattr(threads, "get_thread_count", lambda: core_count)
        for name in ("_get_pool_for_process", "_get_executor_for_process"):
            monkeypatch.setattr(threads, name, functools.cache(getattr(threads, name).__wrapped__))

    return apply_core_count

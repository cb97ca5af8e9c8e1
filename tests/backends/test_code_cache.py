"""The disk cache of machine code, with one small loop in its own file."""

import compileall
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pytest

import vacua
from vacua.backends.cpu import code_cache, compiler
from vacua.backends.cpu.tracing import functions

LOOP_SOURCE = """
from vacua.backends.cpu.jit import JitFunction
from vacua.backends.cpu.tracing import exp_negative

@JitFunction
def apply_decay(x):
    x[0] = exp_negative(1.0 * x[0])
"""
EDITED_SOURCE = LOOP_SOURCE.replace("1.0", "2.0")
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


class LoopRun(NamedTuple):
    result: object
    was_cached: bool


COMPILED_RUN = LoopRun(pytest.approx(np.exp(-1)), was_cached=False)
CACHED_RUN = LoopRun(pytest.approx(np.exp(-1)), was_cached=True)


@pytest.fixture
def run_loop(tmp_path, monkeypatch):
    """Return a function that loads the loop as a new process would, and applies it to 1."""
    (tmp_path / "loop.py").write_text(LOOP_SOURCE)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    compile_function = Mock(wraps=compiler._compile_function)
    monkeypatch.setattr(compiler, "_compile_function", compile_function)

    def load_and_run():
        compile_function.reset_mock()
        code_cache._hash_sources.cache_clear()
        code_cache._warn_cache_is_unusable.cache_clear()
        x = np.ones(1)
        runpy.run_path(str(tmp_path / "loop.py"))["apply_decay"](x)
        return LoopRun(x[0], was_cached=not compile_function.called)

    yield load_and_run
    code_cache._hash_sources.cache_clear()


def test_editing_the_loop_invalidates_the_cache(run_loop, tmp_path):
    assert [run_loop(), run_loop()] == [COMPILED_RUN, CACHED_RUN]
    (tmp_path / "loop.py").write_text(EDITED_SOURCE)
    assert run_loop() == LoopRun(pytest.approx(np.exp(-2)), was_cached=False)


def test_editing_the_compiler_invalidates_the_cache(run_loop, monkeypatch):
    run_loop()
    read_bytes = Path.read_bytes

    def read_edited_bytes(path):
        return read_bytes(path) + (b"#" if path == Path(functions.__file__) else b"")

    monkeypatch.setattr(Path, "read_bytes", read_edited_bytes)
    assert run_loop() == COMPILED_RUN


@pytest.mark.parametrize("length", [0, 40, -1])
def test_truncated_cache_file_is_rewritten(run_loop, tmp_path, length):
    run_loop()
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(path.read_bytes()[:length])
    assert [run_loop(), run_loop()] == [COMPILED_RUN, CACHED_RUN]


def test_unwritable_cache_compiles_and_warns_with_the_remedy(run_loop, tmp_path, caplog):
    (tmp_path / "cache").touch()  # a file in the directory's position blocks even root
    assert run_loop() == COMPILED_RUN
    assert "NUMBA_CACHE_DIR" in caplog.text


def test_unwritable_package_falls_back_to_the_user_cache(run_loop, tmp_path, monkeypatch):
    (tmp_path / "__pycache__").touch()
    monkeypatch.setattr(code_cache, "_PACKAGE_CACHE", tmp_path / "__pycache__")
    monkeypatch.delenv("NUMBA_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    assert [run_loop(), run_loop()] == [COMPILED_RUN, CACHED_RUN]
    assert list((tmp_path / "user" / "vacua").iterdir())


def test_each_target_triple_has_a_separate_file(run_loop, monkeypatch):
    run_loop()
    triple, *processor = compiler._get_target()
    architecture, _, system = triple.split("-", 2)
    monkeypatch.setattr(
        compiler, "_get_target", lambda: (f"{architecture}-suse-{system}", *processor)
    )
    assert run_loop() == COMPILED_RUN


@requires_posix
@pytest.mark.parametrize("mode", [0o1777, 0o775], ids=oct)
def test_directory_that_others_can_write_to_is_not_used(run_loop, tmp_path, caplog, mode):
    run_loop()
    (tmp_path / "cache").chmod(mode)
    assert [run_loop(), run_loop()] == [COMPILED_RUN, COMPILED_RUN]
    assert "no other user" in caplog.text


@requires_posix
def test_file_that_others_can_write_to_is_replaced_under_any_umask(run_loop, tmp_path):
    original_umask = os.umask(0)
    try:
        run_loop()
        (path,) = (tmp_path / "cache").iterdir()
        path.chmod(0o666)
        assert [run_loop(), run_loop()] == [COMPILED_RUN, CACHED_RUN]
    finally:
        os.umask(original_umask)


@requires_posix
def test_cache_of_another_user_is_not_used(run_loop, tmp_path, monkeypatch):
    run_loop()
    user_id = os.geteuid()
    if user_id == 0:
        os.chown(tmp_path / "cache", 1, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: user_id + 1)
    assert run_loop() == COMPILED_RUN


def test_unreadable_sources_compile_without_the_cache(run_loop, tmp_path, monkeypatch):
    monkeypatch.setattr(code_cache, "_SHARED_SOURCES", [tmp_path / "archive.zip" / "jit.py"])
    assert [run_loop(), run_loop()] == [COMPILED_RUN, COMPILED_RUN]


@pytest.fixture
def package_copy(tmp_path):
    """Return a copy of the backends in a package of their own, with the loop as `decay`."""
    source = Path(vacua.__file__).parent
    package = tmp_path / "vacua"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(source / "backends", package / "backends", ignore=ignore)
    for name in ("__init__.py", "__init__.pyi", "_sources.py"):
        shutil.copy(source / name, package)
    (package / "decay.py").write_text(LOOP_SOURCE)
    return package


def compute_decay(package, after_import=""):
    """Apply the loop of `package` to 1, in a new process."""
    environment = os.environ | {
        "PYTHONPATH": str(package.parent),
        "PYTHONDONTWRITEBYTECODE": "1",
        "NUMBA_CACHE_DIR": str(package.parent / "cache"),
    }
    script = (
        f"import numpy, pathlib, vacua.decay as module\n{after_import}\n"
        "x = numpy.ones(1); module.apply_decay(x); print(x[0])"
    )
    return float(subprocess.check_output([sys.executable, "-c", script], env=environment))


def test_upgrade_after_import_does_not_cache_the_old_code(package_copy):
    upgrade = f"pathlib.Path(module.__file__).write_text({EDITED_SOURCE!r})"
    assert compute_decay(package_copy, upgrade) == pytest.approx(np.exp(-1))
    assert compute_decay(package_copy) == pytest.approx(np.exp(-2))


def test_deployment_with_only_bytecode_runs_and_is_cached(package_copy, tmp_path):
    compileall.compile_dir(package_copy, quiet=1, legacy=True)
    for path in package_copy.rglob("*.py"):
        path.unlink()
    assert compute_decay(package_copy) == pytest.approx(np.exp(-1))
    assert list((tmp_path / "cache").iterdir())

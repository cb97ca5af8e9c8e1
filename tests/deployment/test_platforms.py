"""Memory limits, forbidden executable memory, LAPACK with 64-bit integers, and older processors."""

import ctypes
import os
import platform
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from vacua import backends
from vacua.backends import memory
from vacua.backends.cpu import lapack

V1_UNLIMITED = 9223372036854771712


def make_v1_files(limit, usage, page_cache):
    statistics = f"inactive_file 1\ntotal_active_file {page_cache - 5}\ntotal_inactive_file 5\n"
    return {
        "memory.limit_in_bytes": limit,
        "memory.usage_in_bytes": usage,
        "memory.stat": statistics,
    }


def make_v2_files(limit, usage, page_cache):
    statistics = (
        f"anon 7\nfile {page_cache + 9}\nshmem 9\nactive_file {page_cache - 5}\ninactive_file 5\n"
    )
    return {"memory.max": limit, "memory.current": usage, "memory.stat": statistics}


@pytest.mark.parametrize(
    ("membership", "files_by_group", "expected_bytes"),
    [
        pytest.param(None, {}, 1000, id="not Linux"),
        pytest.param("0::/", {"": make_v2_files("max", 300, 10)}, 1000, id="no limit"),
        pytest.param(
            "0::/", {"": make_v2_files(500, 490, 400)}, 410, id="a memory map fills the container"
        ),
        pytest.param("0::/", {"": make_v2_files(5000, 100, 10)}, 1000, id="the machine has less"),
        pytest.param(
            "0::/job/step",
            {"job": make_v2_files(500, 300, 10), "job/step": make_v2_files("max", 100, 10)},
            210,
            id="a batch job's limit is on a parent",
        ),
        pytest.param(
            "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/",
            {"memory": make_v1_files(500, 300, 100)},
            300,
            id="version 1, in a container",
        ),
        pytest.param(
            "4:memory:/job",
            {
                "memory": make_v1_files(V1_UNLIMITED, 900, 10),
                "memory/job": make_v1_files(500, 300, 10),
            },
            210,
            id="version 1, on the host",
        ),
    ],
)
def test_free_memory_is_the_minimum_over_all_limits(
    membership, files_by_group, expected_bytes, tmp_path, monkeypatch
):
    if membership:
        (tmp_path / "membership").write_text(membership + "\n")
    for group, files in files_by_group.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, contents in files.items():
            (tmp_path / group / name).write_text(str(contents))
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000, active=0))
    assert backends.get_free_memory() == expected_bytes


def test_macos_counts_the_pages_that_it_can_compress(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "absent")
    monkeypatch.setattr(memory, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=3, active=4))
    assert backends.get_free_memory() == 7


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_forbidden_executable_memory_raises():
    script = """
import ctypes, numpy
from vacua import backends

PR_SET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN = 65, 1  # as systemd's MemoryDenyWriteExecute sets them
if ctypes.CDLL(None).prctl(PR_SET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN, 0, 0, 0) == 0:
    backends.compute_cholesky(numpy.eye(2, order="F"))
else:
    print("unsupported")
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if process.stdout == "unsupported\n":
        pytest.skip("needs Linux 6.3")
    assert process.returncode == 1
    assert "cannot allocate executable memory" in process.stderr


def test_factors_and_solves_on_a_lapack_with_64_bit_integers(monkeypatch):
    """NumPy's wheels contain such a build."""
    paths = list(Path(np.__file__).parents[1].glob("numpy.libs/libscipy_openblas64_*"))
    if not paths:
        pytest.skip("NumPy has another BLAS")
    shared_library = ctypes.CDLL(str(paths[0]))

    def load_64_bit_routine(library, name, argument_count):
        routine = shared_library[f"scipy_{name}_64_"]
        routine.argtypes = [ctypes.c_void_p] * argument_count

        def call_routine(*arguments):
            # A shorter integer would often work too, because the bytes after it are often zero.
            integers = [argument._obj for argument in arguments if hasattr(argument, "_obj")]
            assert {ctypes.sizeof(integer) for integer in integers} == {8}
            routine(*arguments)

        return call_routine

    monkeypatch.setattr(lapack, "_load_routine", load_64_bit_routine)
    B = np.random.default_rng(0).normal(size=(6, 9))
    A = B @ B.T
    factor = backends.compute_cholesky(A.copy())  # in C order, which goes to LAPACK
    np.testing.assert_allclose(A @ backends.solve_cholesky(factor, B), B)
    with pytest.raises(np.linalg.LinAlgError, match="at row 3"):
        backends.compute_cholesky(np.diag([1.0, 1, -1]))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulated processor is an x86")
def test_compiled_loops_on_a_processor_with_short_vectors(tmp_path):
    script = """
import pytest
from llvmlite import binding
binding.get_host_cpu_name = lambda: "x86-64-v2"
binding.get_host_cpu_features = binding.targets.FeatureMap
raise SystemExit(pytest.main(["-q", "-p", "no:cacheprovider", "tests/backends/test_products.py"]))
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    project_root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", script], cwd=project_root, env=environment, check=True)

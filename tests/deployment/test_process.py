"""What a program sees on importing the package, and what a signal leaves behind."""

import os
import subprocess
import sys

import pytest

import vacua
from vacua.io.atomic import replace_atomically


def test_subpackages_are_attributes_and_load_on_first_use():
    script = """
import sys, vacua
assert not {"numpy", "vacua.kernels"} & set(sys.modules)
assert {"datasets", "kernels", "landscape", "theory"} <= set(dir(vacua))
assert vacua.kernels.Gaussian()(0.0) == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not any(hasattr(vacua, name) for name in ("kernel", "kernels.profiles", "__wrapped__"))


@pytest.mark.skipif(os.name != "posix", reason="SIGHUP is POSIX's")
@pytest.mark.parametrize(
    ("disposition", "exit_status", "expected_text"),
    [("SIG_DFL", 130, "earlier"), ("SIG_IGN", 0, "new")],
)
def test_hangup_leaves_no_temporary_file_and_nohup_is_respected(
    disposition, exit_status, expected_text, tmp_path
):
    output_path = tmp_path / "out.csv"
    output_path.write_text("earlier")
    script = f"""
import signal, sys, types
from vacua import cli
from vacua.io.atomic import replace_atomically

def run_command(options):
    try:
        with replace_atomically(options.out) as temporary_path:
            temporary_path.write_text("new")
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.raise_signal(signal.SIGHUP)
        print("cleaned up")
    return dict()

signal.signal(signal.SIGHUP, signal.{disposition})
module = types.SimpleNamespace(run_command=run_command, print_result=len)
cli._import_command = lambda command: module
sys.exit(cli.main(["predict", "model", "table", "--out", sys.argv[1]]))
"""
    command = [sys.executable, "-c", script, output_path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (exit_status, "cleaned up\n")
    assert {path: path.read_text() for path in tmp_path.iterdir()} == {output_path: expected_text}


def test_read_only_file_is_rejected_by_its_name(tmp_path, monkeypatch):
    output_path = tmp_path / "out.csv"
    output_path.touch()
    # Permission bits would not stop root, so the check itself is mocked.
    monkeypatch.setattr(os, "access", lambda path, mode: path != output_path)
    with (
        pytest.raises(ValueError, match=r"out\.csv: it is read-only"),
        replace_atomically(output_path),
    ):
        pass

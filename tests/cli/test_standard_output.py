"""An output path that names an open file descriptor is written through that descriptor."""

import os
import subprocess
import sys

import pandas as pd
import pytest
from commands import make_regression_table, run_cli

import vacua

pytestmark = pytest.mark.skipif(os.name != "posix", reason="/dev/fd is a POSIX convention")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("descriptors")
    table = make_regression_table(30, 0)
    table.to_csv(directory / "table.csv", index=False)
    model = vacua.KernelLearningRegressor().fit(table[["dose"]], table["yield"])
    vacua.save(model, directory / "model.vacua")
    return directory


def test_predictions_on_stdout_are_appended_without_the_summary(directory, tmp_path):
    output_path = tmp_path / "all.csv"
    output_path.write_text("earlier line\n")
    command = [sys.executable, "-m", "vacua", "predict", "model.vacua", "table.csv"]
    with output_path.open("a") as stdout:
        process = subprocess.run(
            [*command, "--out", "/dev/stdout"],
            cwd=directory,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            check=True,
        )
    assert output_path.read_text().startswith("earlier line\n")
    assert len(pd.read_csv(output_path, skiprows=1)) == 30
    assert "30 rows" in process.stderr


@pytest.mark.parametrize("mode", ["a", "w"])
def test_a_link_to_a_descriptor_writes_at_its_offset(directory, tmp_path, mode):
    output_path = tmp_path / "all.csv"
    link = tmp_path / "link.csv"
    with output_path.open(mode, buffering=1) as file:
        link.symlink_to(f"/dev/fd/{file.fileno()}")
        file.write("before\n")
        process = run_cli(
            "predict", directory / "model.vacua", directory / "table.csv", "--out", link
        )
        file.write("after\n")
    lines = output_path.read_text().splitlines()
    assert (process.status, lines[0], lines[-1], len(lines)) == (0, "before", "after", 33)

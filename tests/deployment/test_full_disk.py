"""A write that runs out of space names its own file."""

from pathlib import Path

import pytest
from commands import make_regression_table, run_cli

FULL_DEVICE = Path("/dev/full")


@pytest.mark.skipif(not FULL_DEVICE.exists(), reason="needs /dev/full")
@pytest.mark.parametrize("option", ["--out", "--out-of-fold"])
def test_error_names_the_file_that_was_being_written(option, tmp_path):
    make_regression_table(30, seed=0).to_csv(tmp_path / "train.csv", index=False)
    arguments = "--target", "yield", "--metric", "scalar", "--folds", 2, "--out", tmp_path / "model"
    completed = run_cli("fit", tmp_path / "train.csv", *arguments, option, FULL_DEVICE)
    assert completed.status == 1
    assert completed.stderr == "vacua: error: /dev/full: No space left on device.\n"

"""Output files: formulas are escaped, and a failed write leaves the existing file unchanged."""

import errno
import os
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pytest

from vacua.io.atomic import replace_atomically
from vacua.io.writing import write_table
from vacua.preprocessing.spellings import normalize_text

FORMULAS = ["=1+1", " =A1", "@SUM(A1)", "-2+3", "+cmd|' /C calc'!A0"]
NON_FORMULAS = ["-5", "-1.234,5", "+3e-2", "-$5.00", "-", 'a,"b"\nc', "<b>$x$</b>", "東京"]


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.csv.gz"])
def test_formulas_are_escaped_and_other_text_is_unchanged(tmp_path, name):
    write_table(tmp_path / name, [pa.table({"=name": cells}) for cells in (FORMULAS, NON_FORMULAS)])
    frame = pd.read_csv(tmp_path / name, sep="\t" if "tsv" in name else ",", dtype=str)
    assert frame["'=name"].tolist() == [f"'{cell}" for cell in FORMULAS] + NON_FORMULAS
    assert normalize_text(frame.columns[0]) == "=name"


def test_parquet_keeps_types_and_is_not_escaped(tmp_path):
    table = pa.table({"=a": FORMULAS, "n": range(5)})
    write_table(tmp_path / "t.parquet", [table[:2], table[2:]])
    assert pd.read_parquet(tmp_path / "t.parquet").equals(table.to_pandas())


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")])
def test_failed_write_leaves_only_the_existing_file(tmp_path, error):
    def generate_tables():
        yield pa.table({"x": [1]})
        raise error

    (tmp_path / "t.csv").write_text("earlier")
    with pytest.raises(type(error)):
        write_table(tmp_path / "t.csv", generate_tables())
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"t.csv": "earlier"}


def test_process_exit_during_a_write_leaves_the_existing_file(tmp_path):
    path = tmp_path / "model"
    path.write_text("earlier")
    script = (
        "import os, sys; from vacua.io.atomic import replace_atomically\n"
        "with replace_atomically(sys.argv[1]) as path: path.write_text('half'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == 9
    assert path.read_text() == "earlier"


@pytest.mark.skipif(os.name != "posix", reason="links and modes are POSIX's")
def test_replacement_keeps_a_symlink_and_the_file_mode(tmp_path):
    target = tmp_path / "target"
    target.touch(0o600)
    link = tmp_path / "link"
    link.symlink_to(target)
    with replace_atomically(link) as temporary_path:
        temporary_path.write_text("new")
    assert link.is_symlink()
    assert target.read_text() == "new"
    assert target.stat().st_mode & 0o777 == 0o600

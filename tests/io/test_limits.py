"""Input over a size limit is rejected before it is loaded into memory."""

import gzip

import openpyxl
import pandas as pd
import pytest

from vacua.io import limits, sources
from vacua.io.reading import ColumnRoles, read_training_file


def assert_rejected(path, message, **roles):
    with pytest.raises(ValueError, match=message):
        read_training_file(path, ColumnRoles(["y"], **roles))


def test_too_many_rows_are_rejected_before_any_is_parsed(tmp_path, monkeypatch):
    monkeypatch.delattr(sources.TableSource, "iter_batches")
    (tmp_path / "t.csv.gz").write_bytes(
        gzip.compress(b"x,y\n" + b"1,2\n" * (limits.MAX_ROWS + 1), 1)
    )
    assert_rejected(tmp_path / "t.csv.gz", "limit of 5,000,000 rows")
    monkeypatch.setattr(limits, "MAX_CELLS", 5)
    pd.DataFrame({"x": [1, 2, 3], "y": [1, 2, 3]}).to_parquet(tmp_path / "t.parquet")
    assert_rejected(tmp_path / "t.parquet", "limit of 5 cells")


def test_too_many_columns_are_rejected(tmp_path):
    (tmp_path / "t.csv").write_text("y" + "".join(f",x{j}" for j in range(limits.MAX_COLUMNS)))
    assert_rejected(tmp_path / "t.csv", "limit of 20,000 columns")


def test_overlong_row_is_rejected(tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n1,2\n3," + "a" * 10 * limits.MAX_ROW_BYTES)
    assert_rejected(tmp_path / "t.csv", "1,000,000 bytes")


def test_too_many_categories_or_classes_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CATEGORIES", 10_000)
    rows = (
        f"c{i % (limits.MAX_CATEGORIES + 1)},{i % 601}\n" for i in range(3 * limits.MAX_CATEGORIES)
    )
    (tmp_path / "t.csv").write_text("x,y\n" + "".join(rows))
    assert_rejected(tmp_path / "t.csv", "'x' has more than the limit of 10,000 categories")
    assert_rejected(
        tmp_path / "t.csv", "'y' has more than the limit of 500 classes", task="classification"
    )


def test_one_distant_cell_does_not_allocate_the_whole_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["x", "y"])
    workbook.active["Z500000"] = 1
    workbook.save(tmp_path / "t.xlsx")
    assert_rejected(tmp_path / "t.xlsx", "limit of 10,000,000 cells")

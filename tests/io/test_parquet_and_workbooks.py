"""Files whose cells have types: a Parquet file or directory, and a workbook."""

import uuid
from datetime import date, datetime

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from vacua.cli.arguments import build_parser
from vacua.cli.inputs import read_training_table
from vacua.distributed.partitions import PartitionedTable
from vacua.io.model_inputs import ModelInputReader
from vacua.io.reading import ColumnRoles, FileOptions, read_training_file
from vacua.io.writing import write_table
from vacua.preprocessing.cell_formats import CellFormat
from vacua.preprocessing.columns import Column


def write_parts(directory, parts):
    for name, columns in parts.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), directory / name)
    return directory


def read_dataset(source):
    return PartitionedTable.from_source(source).gather_rows()


@pytest.mark.parametrize("name", ["part.{}.parquet", "month={}/0.parquet"])
def test_parts_are_read_in_numeric_order(tmp_path, name):
    write_parts(tmp_path, {name.format(i): {"x": [i]} for i in range(12)})
    assert read_dataset(tmp_path).x.tolist() == list(range(12))
    column = PartitionedTable.from_source(str(tmp_path)).select_columns("x")
    assert column.gather_rows().tolist() == list(range(12))


def test_arrow_dataset_keeps_its_order_columns_and_keys(tmp_path):
    write_parts(tmp_path, {f"{i}/0.parquet": {"x": [i], "z": [0]} for i in range(12)})
    schema = pa.schema({"k": pa.int32(), "x": pa.float64()})
    keys = pyarrow.dataset.partitioning(schema.remove(1))
    dataset = pyarrow.dataset.dataset(tmp_path, schema, partitioning=keys)
    pd.testing.assert_frame_equal(read_dataset(dataset), dataset.to_table().to_pandas())


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        (["01", "A7", "B2"], "text"),
        (["01", "02"], "text"),
        (["1", "A7", "B2"], "text"),
        (["9", "10", "__HIVE_DEFAULT_PARTITION__"], "number"),
        (["0.5", "1"], "number"),
        (["2024-01-31", "2024-02-01"], "date"),
        (["2024-01-31 00%3A00%3A00.000000", "2024-02-01 12%3A00%3A00.000000"], "date"),
        (["2024-01-31 00%3A00%3A00.000000", "unknown"], "date"),
        (["2024-01-31 00%3A00%3A00.000000", "new", "old"], "text"),
    ],
)
def test_partition_key_is_parsed_independently_of_the_other_directories(tmp_path, keys, kind):
    training_values = read_dataset(
        write_parts(tmp_path / "all", {f"k={k}/0.parquet": {"x": [1]} for k in keys})
    ).k
    column = Column.from_values("k", training_values)
    assert column.kind == kind
    for i, key in enumerate(keys):
        single_value = read_dataset(
            write_parts(tmp_path / str(i), {f"k={key}/0.parquet": {"x": [1]}})
        ).k
        np.testing.assert_array_equal(
            column.parse_values(single_value), column.parse_values(training_values)[[i]]
        )


@pytest.mark.parametrize("null_type", [pa.null(), pa.float64(), pa.string()])
@pytest.mark.parametrize("value", ["a", 1.5, datetime(2024, 1, 31)])
def test_column_may_be_null_throughout_the_first_part(tmp_path, null_type, value):
    x = read_dataset(
        write_parts(tmp_path, {"0.pq": {"x": pa.nulls(1, null_type)}, "1.pq": {"x": [value]}})
    ).x
    assert pd.isna(x[0])
    assert x[1] == value


def test_parts_may_differ_in_their_columns_and_in_the_width_of_numbers(tmp_path):
    frame = read_dataset(
        write_parts(tmp_path, {"0.pq": {"x": [1]}, "1.pq": {"z": [2], "x": [1.5]}})
    )
    np.testing.assert_array_equal(frame, [[1, np.nan], [1.5, 2]])
    with pytest.raises(ValueError, match="'x' has different types in the parts"):
        read_dataset(write_parts(tmp_path, {"2.pq": {"x": ["a"]}}))


def test_parquet_file_gives_the_same_frame_as_pandas(tmp_path):
    frame = pd.DataFrame(
        {
            "sepal.length": [1.5, None],
            "grade": pd.Categorical(["b", "a"]),
            "month": pd.period_range("2024-01", periods=2, freq="M"),
            "seen": pd.date_range("2024-01-31", periods=2, tz="Asia/Tokyo"),
            "wait": pd.to_timedelta(["1h", None]),
            "none": [None, None],
        }
    )
    path = tmp_path / "t.parquet"
    frame.to_parquet(path, row_group_size=1)
    pd.testing.assert_frame_equal(
        read_dataset(path), pd.read_parquet(path), check_categorical=False
    )
    assert read_training_file(path, ColumnRoles(["grade"])).excluded_columns == {"none": "empty"}


def test_text_may_be_stored_differently_in_each_part(tmp_path):
    arrays = [pa.array(["a"]).dictionary_encode(), pa.array(["b"], pa.large_string()), ["c"]]
    write_parts(tmp_path, {f"{i}.pq": {"x": cells} for i, cells in enumerate(arrays)})
    assert read_dataset(tmp_path).x.tolist() == ["a", "b", "c"]


def test_int96_dates_reach_the_year_9999(tmp_path):
    days = [datetime(9999, 12, 31), datetime(2024, 1, 31)]
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"x": days, "y": [1, 2]}), path, use_deprecated_int96_timestamps=True)
    dataset = pyarrow.dataset.dataset(path)
    for X in (
        read_dataset(path),
        read_dataset(dataset),
        read_training_file(path, ColumnRoles(["y"])).X,
    ):
        assert X.x.tolist() == days


@pytest.mark.parametrize(("name", "columns"), [("day", ["x", "day"]), (None, ["x"])])
def test_named_index_is_a_column(tmp_path, name, columns):
    index = pd.Index([date(2024, 1, 31), date(2024, 2, 1)], name=name)
    path = tmp_path / "t.parquet"
    pd.DataFrame({"x": [1, 3], "y": [1, 2]}, index).to_parquet(path)
    assert (
        list(PartitionedTable.from_source(path).select_columns("y", drop=True).gather_rows())
        == columns
    )
    assert list(read_training_file(path, ColumnRoles(["y"])).X) == columns


def read_number_cells(directory, cells, unit):
    path = write_parts(directory, {"t.parquet": {"x": cells}}) / "t.parquet"
    column = Column("x", "number", cell_format=CellFormat(unit=unit))
    ((_, X, _),) = ModelInputReader([column]).stream_batches(path)[1]
    return X.x.tolist()


@pytest.mark.parametrize(
    "cells",
    [
        pa.array(["45"], pa.large_string()),
        pa.array(["45"], pa.string_view()),
        pa.array(["45"], pa.large_string()).dictionary_encode(),
    ],
)
def test_another_unit_is_rejected_in_any_arrow_type(tmp_path, cells):
    with pytest.raises(ValueError, match="numbers in '%'"):
        read_number_cells(tmp_path, cells, "%")


@pytest.mark.parametrize(
    ("cells", "unit", "expected"),
    [
        (pa.array([5400], pa.duration("s")), "hours, from h:mm", 1.5),
        (pa.array([5400], pa.duration("s")), "minutes, from m:ss", 90),
        (pa.array([5400], pa.time32("s")), "seconds", 5400),
        (pa.array(["1 days 00:00:01"]), "seconds", 86_401),
    ],
)
def test_times_are_converted_to_the_unit_of_training(tmp_path, cells, unit, expected):
    assert read_number_cells(tmp_path, cells, unit) == [expected]


def test_ordered_categorical_keeps_its_order(tmp_path):
    grades = pd.Categorical(["low", "high", "low"], ["low", "medium", "high"], ordered=True)
    pd.DataFrame({"x": grades, "y": [1, 5, 2]}).to_parquet(tmp_path / "t.parquet", row_group_size=1)
    options = build_parser().parse_args(["fit", str(tmp_path / "t.parquet"), "--target", "y"])
    pd.testing.assert_extension_array_equal(read_training_table(options).X.x.array, grades)


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary(16), "uuid"])
def test_bytes_and_uuids_can_be_dropped_and_are_copied_to_the_output(tmp_path, kind):
    values = [uuid.UUID(int=2**128 - 1 - i) for i in range(12)]
    cells = pa.array([value.bytes for value in values], pa.uuid() if kind == "uuid" else kind)
    columns = {"id": cells, "blob": cells, "x": [1, 2] * 6, "y": range(12)}
    path = write_parts(tmp_path, {"t.parquet": columns}) / "t.parquet"
    if kind != "uuid":
        with pytest.raises(ValueError, match=r"'blob' holds .*--drop blob"):
            read_training_file(path, ColumnRoles(["y"]))
    table = read_training_file(path, ColumnRoles(["y"], drop=["blob"]))
    assert list(table.X) == ["x"]
    assert read_dataset(path).x.tolist() == columns["x"]
    ((batch, _, _),) = ModelInputReader([table.specs["x"]]).stream_batches(path)[1]
    write_table(tmp_path / "out.csv", [pa.table(batch.columns, list(columns))])
    expected_text = str(values[0] if kind == "uuid" else values[0].bytes)
    assert pd.read_csv(tmp_path / "out.csv").blob[0] == expected_text


@pytest.mark.parametrize("number_format", ["[h]:mm:ss", "[h]:mm", "h:mm", "mm:ss.00"])
def test_durations_in_a_sheet_are_hours(tmp_path, number_format):
    hours = [62.35 / 3600, 12, 24, 30, 1476]
    workbook = openpyxl.Workbook()
    workbook.active.append(["x", "y"])
    for i, value in enumerate(hours):
        workbook.active.append([value / 24, i])
        workbook.active.cell(i + 2, 1).number_format = number_format
    workbook.save(tmp_path / "t.xlsx")
    assert read_training_file(
        tmp_path / "t.xlsx", ColumnRoles(["y"])
    ).X.x.tolist() == pytest.approx(hours)


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_hidden_sheet_is_read_only_by_name(tmp_path, state):
    path = tmp_path / "t.xlsx"
    with pd.ExcelWriter(path) as workbook:
        pd.DataFrame({"x": [1, 2], "y": [1, 3]}).to_excel(workbook, sheet_name="Now", index=False)
        pd.DataFrame({"old": [1, 2], "x": [5, 6], "y": [1, 3]}).to_excel(workbook, sheet_name="Old")
        workbook.sheets["Old"].sheet_state = state
    assert read_training_file(path, ColumnRoles(["y"])).X.x.tolist() == [1, 2]
    assert read_training_file(path, ColumnRoles(["y"]), FileOptions(sheet="old")).X.x.tolist() == [
        5,
        6,
    ]

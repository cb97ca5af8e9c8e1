"""Streaming output of tables as CSV, TSV or Parquet, with spreadsheet formulas escaped."""

import gzip
import io
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from vacua.io.atomic import replace_atomically
from vacua.preprocessing.cells import cast_to_text, is_nested_or_binary

_FORMULA = r"^(?:\s*[=@]|\s*[-+].|[\t\r])"
_SIGNED_NUMBER = r"^\s*[-+]\p{Sc}?[\d.,' ]*(?:[eE][-+]?\d+)?\s*[%\p{Sc}]?\s*$"


def require_writable_format(path: Path) -> None:
    """Raise a ValueError if the suffix of `path` names a format that `write_table` lacks."""
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods", ".json"):
        raise ValueError(f"Cannot write {path}: name a .csv, .tsv, .csv.gz or .parquet file.")


def write_table(path: Path, tables: Iterable[pa.Table], is_private: bool = False) -> None:
    """Write the rows of all `tables` to `path` atomically, one table at a time.

    The suffix selects Parquet, TSV or CSV, and a further .gz compresses text. If `is_private`, only
    the owner can read a new file.
    """
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]] or [""]
    separator = "\t" if ".tsv" in suffixes else ","
    with replace_atomically(path, is_private) as temporary_path, temporary_path.open("wb") as file:
        if suffixes[-1] in (".parquet", ".pq"):
            _write_parquet(file, tables)
        elif suffixes[-1] == ".gz":
            with gzip.GzipFile("", "wb", compresslevel=3, fileobj=file) as compressed_file:
                _write_delimited(compressed_file, tables, separator)
        else:
            _write_delimited(file, tables, separator)


def _write_parquet(file: io.BufferedIOBase, tables: Iterable[pa.Table]) -> None:
    from pyarrow.parquet import ParquetWriter

    with ExitStack() as stack:
        writer = None
        for table in tables:
            if writer is None:
                writer = stack.enter_context(ParquetWriter(file, table.schema))
            writer.write_table(table)


def _write_delimited(file: io.BufferedIOBase, tables: Iterable[pa.Table], separator: str) -> None:
    for index, table in enumerate(tables):
        if index == 0:
            # The header is written as a row, so that its names are escaped too.
            header = pa.table([[name] for name in table.column_names], table.column_names)
            file.write(_format_rows(header, separator))
        file.write(_format_rows(table, separator))


def _format_rows(table: pa.Table, separator: str) -> pa.Buffer:
    columns = [_escape_formulas(column) for column in table.columns]
    escaped_table = pa.table(columns, names=table.column_names)
    try:
        return _serialize_csv(escaped_table, separator, quoting_style="none")
    except pa.ArrowInvalid:  # a cell needs quotes, and Arrow quotes all strings or none
        return _serialize_csv(escaped_table, separator, quoting_style="needed")


def _serialize_csv(table: pa.Table, separator: str, quoting_style: str) -> pa.Buffer:
    stream = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(
        include_header=False, delimiter=separator, quoting_style=quoting_style
    )
    pyarrow.csv.write_csv(table, stream, options)
    return stream.getvalue()


def _escape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Put an apostrophe before each text that a spreadsheet would evaluate as a formula."""
    if is_nested_or_binary(column.type):
        texts = [None if value is None else str(value) for value in column.to_pylist()]
        column = pa.array(texts, pa.string())
    if pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type):
        return column
    column = cast_to_text(column)
    is_formula = pc.match_substring_regex(column, _FORMULA)
    if pc.any(is_formula).as_py():
        is_formula = pc.and_not(is_formula, pc.match_substring_regex(column, _SIGNED_NUMBER))
    if not pc.any(is_formula).as_py():
        return column
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)

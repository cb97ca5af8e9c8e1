"""The reader of xlsx workbooks, which gives one sheet as one batch of cells."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from vacua.io import limits
from vacua.io.layout import HEAD_ROW_COUNT, find_layout
from vacua.io.limits import require_within_limit
from vacua.io.sources import CellBatch, TableSource
from vacua.io.strings import format_list, quote_text
from vacua.preprocessing.cells import format_cell
from vacua.preprocessing.spellings import normalize_key

# The start tag of a cell, with its column letters and row number. A self-closing tag has only a
# style, and does not match.
_CELL_TAG = re.compile(rb'c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)>')


class WorkbookSource(TableSource):
    """One sheet of a workbook.

    Args:
        path: The file.
        expected_names: Column names that the header has, which help to find it.
        sheet_name: The sheet to read. With None, it is the visible one whose layout scores highest.
    """

    def __init__(self, path: Path, expected_names: Sequence[str], sheet_name: str | None) -> None:
        super().__init__(path)
        try:
            _require_workbook_size(path)
            sheets, worksheet_count = _load_sheets(path, sheet_name)
        except (CalamineError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"Cannot read {path} as an xlsx workbook: {error}") from error
        layouts = {}
        for name, sheet in sheets.items():
            rows = sheet.to_python(skip_empty_area=False, nrows=HEAD_ROW_COUNT)
            head = [[format_cell(cell) for cell in row] for row in rows]
            layout = find_layout(head, expected_names)
            if layout is not None:
                layouts[name] = layout
        if not layouts:
            raise ValueError(f"{path} is empty.")
        best_name = max(layouts, key=lambda name: layouts[name].score)
        self._apply_layout(layouts[best_name])
        self._data_start = layouts[best_name].data_start
        self._sheet = sheets[best_name]
        has_hidden_sheets = sheet_name is None and len(sheets) < worksheet_count
        if len(layouts) > 1 or has_hidden_sheets:
            self.warnings.append(f"Read the sheet {quote_text(best_name)}. --sheet picks another.")

    def _require_fits_in_memory(self) -> None:
        """Do nothing, since opening the workbook has checked tighter limits."""

    def _read_batches(self) -> Iterator[CellBatch]:
        rows = self._sheet.to_python(skip_empty_area=False)
        # A cell that is merged over several rows is stored in the first only, and shown in all.
        for (top, left), (bottom, _) in self._sheet.merged_cell_ranges or ():
            if top >= self._data_start and left < len(self.names):
                for row in rows[top + 1 : bottom + 1]:
                    row[left] = rows[top][left]
        rows = rows[self._data_start :]
        columns = [_convert_to_array(cells) for cells in zip(*rows, strict=True)]
        yield CellBatch(columns, row_numbers=self._data_start + 1 + np.arange(len(rows)))


def _load_sheets(path: Path, sheet_name: str | None) -> tuple[dict[str, CalamineSheet], int]:
    """Return the named or else the visible worksheets by name, and the number of all worksheets."""
    with CalamineWorkbook.from_path(path) as workbook:
        worksheets = [
            sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet
        ]
        if sheet_name is None:
            names = [
                sheet.name for sheet in worksheets if sheet.visible == SheetVisibleEnum.Visible
            ]
        else:
            all_names = [sheet.name for sheet in worksheets]
            names = [name for name in all_names if normalize_key(name) == normalize_key(sheet_name)]
            if not names:
                raise ValueError(
                    f"{path} has no sheet {quote_text(sheet_name)}, but {format_list(all_names)}."
                )
        sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=True) for name in names}
    return sheets, len(worksheets)


def _require_workbook_size(path: Path) -> None:
    """Check the limits first: Calamine allocates each sheet's rectangle, or aborts the process."""
    with zipfile.ZipFile(path) as archive:
        require_within_limit(
            count=sum(member.file_size for member in archive.infolist()),
            limit=limits.MAX_WORKBOOK_BYTES,
            subject=str(path),
            unit="bytes when unpacked",
            remedy="Save the table as CSV.",
        )
        cell_count = 0
        for name in archive.namelist():
            if "worksheets/" in name and name.endswith(".xml"):
                cell_count += _count_rectangle_cells(archive.read(name))
                require_within_limit(
                    count=cell_count,
                    limit=limits.MAX_WORKBOOK_CELLS,
                    subject=str(path),
                    unit="cells",
                    remedy="Delete cells that lie far from the table, or save it as CSV.",
                )


def _count_rectangle_cells(sheet_xml: bytes) -> int:
    """Return the number of cells from A1 to the last row and the last column that have a value."""
    row_count = 0
    column_labels = {b"A"}
    for match in _CELL_TAG.finditer(sheet_xml):
        column_labels.add(match[1])
        row_count = max(row_count, int(match[2]))
    column_count = 0
    for letter in max(column_labels, key=lambda label: (len(label), label)):
        column_count = 26 * column_count + letter - ord("A") + 1
    return row_count * column_count


def _convert_to_datetime(cell: Any) -> Any:
    return datetime.combine(cell, time()) if type(cell) is date else cell


def _convert_to_duration(cell: object) -> object:
    """Convert a duration of a day or more, which a format such as h:mm gives as a date in 1900."""
    if not (isinstance(cell, date) and cell.year == 1900):
        return cell
    duration = _convert_to_datetime(cell) - datetime(1899, 12, 31)
    if cell.month > 2:
        duration += timedelta(days=1)  # Excel counts a 29 February 1900
    return duration


def _convert_to_array(cells: Sequence[object]) -> pa.Array:
    """Return a column's cells as numbers or dates if all are, and otherwise as strings."""
    cell_types = {type(cell) for cell in cells if cell != ""}
    values = [None if cell == "" else cell for cell in cells]
    if cell_types and (cell_types <= {int, float} or cell_types == {date}):
        return pa.array(values)
    if cell_types and cell_types <= {date, datetime}:
        return pa.array([_convert_to_datetime(value) for value in values])
    if time in cell_types:
        cells = [_convert_to_duration(cell) for cell in cells]
    return pa.array(map(format_cell, cells), pa.string())

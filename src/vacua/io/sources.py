"""Table files as batches of uninterpreted cells: the common interface, and the Parquet reader."""

import csv
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vacua.io import limits
from vacua.io.layout import Layout
from vacua.io.limits import require_within_limit
from vacua.io.strings import format_count
from vacua.preprocessing.errors import RowError
from vacua.preprocessing.spellings import normalize_text

_MAX_PARQUET_BATCH_ROWS = 2**16
_MAX_PARQUET_BATCH_CELLS = 2**22


@dataclass
class CellBatch:
    """Consecutive rows of a file.

    Attributes:
        columns: The cells of each column.
        row_numbers: The number of each row, as a spreadsheet shows it.
        fraction_read: The fraction of the file that has been read, including this batch.
    """

    columns: list[pa.Array]
    row_numbers: np.ndarray
    fraction_read: float = 1.0

    def filter_rows(self, mask: np.ndarray) -> CellBatch:
        """Return a batch of the rows where the boolean `mask` is true."""
        if mask.all():
            return self
        columns = [column.filter(mask) for column in self.columns]
        return CellBatch(columns, self.row_numbers[mask], self.fraction_read)


class TableSource(ABC):
    """A table in a file.

    Attributes:
        path: The file.
        separator: The character between the cells of a text file, and "" for other formats.
        names: The column names, with "" for a column that has none.
        ordered_levels: By column index, the levels of each ordered categorical that has been read.
        warnings: Messages for the user about what was skipped or assumed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.separator = ""
        self.names: list[str] = []
        self.ordered_levels: dict[int, dict[str, None]] = {}
        self.warnings: list[str] = []
        self._header_rows: list[Sequence[str]] = []

    @property
    def labels(self) -> list[str]:
        """The column names, with a generated one for each column that has none."""
        return [name or f"column {j + 1}" for j, name in enumerate(self.names)]

    @abstractmethod
    def _read_batches(self) -> Iterator[CellBatch]:
        """Yield the rows below the header in order, including any empty ones."""

    @abstractmethod
    def _require_fits_in_memory(self) -> None:
        """Raise a ValueError if the whole table exceeds a limit, without loading it."""

    def iter_batches(self) -> Iterator[CellBatch]:
        """Yield the rows in order, without empty ones or repetitions of the header.

        Raises:
            ValueError: If there are no such rows, or a header has the columns in another order.
        """
        has_rows = False
        repeated_row_numbers = []
        with translate_read_errors(self.path):
            for batch in self._read_batches():
                is_repeated = self._find_repeated_headers(batch)
                repeated_row_numbers += batch.row_numbers[is_repeated].tolist()
                data_batch = batch.filter_rows(_find_nonempty_rows(batch) & ~is_repeated)
                if len(data_batch.row_numbers):
                    has_rows = True
                    yield data_batch
        if not has_rows:
            raise ValueError(f"{self.path} has no rows below its column names.")
        if repeated_row_numbers:
            self.warnings.append(
                f"Left out {format_count(len(repeated_row_numbers), 'row')} with a repeated "
                f"header, first in row {repeated_row_numbers[0]}."
            )

    def _find_repeated_headers(self, batch: CellBatch) -> np.ndarray:
        """Return a mask of the rows that repeat the names or the units, as joined files do."""
        is_repeated = np.zeros(len(batch.row_numbers), bool)
        for header in self._header_rows:
            is_repeated |= _match_rows(batch, [[text] if text.strip() else [] for text in header])
        if self._header_rows and len(set(self.names) - {""}) > 2:
            has_names = _match_rows(batch, [self.names if name else [] for name in self.names])
            for index in np.flatnonzero(has_names & ~is_repeated):
                if len({column[index].as_py() for column in batch.columns}) == len(set(self.names)):
                    raise RowError(
                        "Row",
                        batch.row_numbers[index],
                        f" of {self.path} repeats the header with the columns in another order. "
                        "Give all parts of the file one order.",
                    )
        return is_repeated

    def read_all(self) -> CellBatch:
        """Return all rows as one batch. Raise a ValueError if the table exceeds a size limit."""
        with translate_read_errors(self.path):
            self._require_fits_in_memory()
        batches = list(self.iter_batches())
        chunks_by_column = zip(*(batch.columns for batch in batches), strict=True)
        return CellBatch(
            columns=[pa.concat_arrays(list(chunks)) for chunks in chunks_by_column],
            row_numbers=np.concatenate([batch.row_numbers for batch in batches]),
        )

    def _require_size(self, row_count: int, byte_count: int) -> None:
        subject = str(self.path)
        remedy = "Fit on a sample of the rows."
        cell_count = row_count * len(self.names)
        require_within_limit(row_count, limits.MAX_ROWS, subject, "rows", remedy)
        require_within_limit(cell_count, limits.MAX_CELLS, subject, "cells", remedy)
        require_within_limit(byte_count, limits.MAX_BYTES, subject, "bytes", remedy)

    def _require_width(self, column_count: int) -> None:
        subject = str(self.path)
        require_within_limit(column_count, limits.MAX_COLUMNS, subject, "columns", "Remove some.")

    def _apply_layout(self, layout: Layout) -> None:
        """Take the column names from `layout`, and warn of the rows that it skips."""
        self.names = layout.names
        self._header_rows = [layout.names, layout.units]
        if layout.header_index > 0:
            self.warnings.append(f"Took the column names from row {layout.header_index + 1}.")
        if layout.data_start > layout.header_index + 1:
            self.warnings.append(f"Left out row {layout.data_start}, which holds units.")


@contextmanager
def translate_read_errors(path: Path) -> Generator[None]:
    """Convert the exceptions of the file readers to a ValueError that names the file `path`."""
    try:
        yield
    except (UnicodeError, OSError, csv.Error, pa.ArrowException) as error:
        cause = str(error)
        if isinstance(error, UnicodeError) or "invalid UTF8" in cause:
            cause = "its text is in another encoding. Name it, as in --encoding cp1252 or utf-16."
        elif "straddl" in cause or "field limit" in cause:
            cause = (
                f"a quote is never closed, or a row is over {limits.MAX_ROW_BYTES:,} bytes long."
            )
        raise ValueError(f"Cannot read {path}: {cause}") from error


def has_only_numeric_characters(cells: pa.Array) -> bool:
    """Return whether the string array `cells` has only digits and their marks, by a fast test."""
    data = bytes(cells.buffers()[2] or b"")
    return not data.translate(None, delete=b"0123456789.,+-eE:/ ")


def _match_rows(batch: CellBatch, texts_by_column: Sequence[Sequence[str]]) -> np.ndarray:
    """Return a mask of the rows whose cell in each column with texts is one of these, in any case.

    It is all false unless two columns have texts, and one text is no number.
    """
    pairs = [pair for pair in zip(batch.columns, texts_by_column, strict=False) if pair[1]]
    has_words = any(character.isalpha() for _, texts in pairs for character in "".join(texts[:50]))
    is_match = np.full(len(batch.row_numbers), len(pairs) > 1 and has_words)
    for column, texts in pairs:
        if not is_match.any():
            break
        cells = pc.utf8_lower(pc.utf8_trim(column.cast(pa.string()), ' \ufeff"'))
        expected = pc.utf8_lower(pa.array([text.strip() for text in texts]))
        is_match &= pc.is_in(cells, expected).to_numpy(zero_copy_only=False)
    return is_match


def _find_nonempty_rows(batch: CellBatch) -> np.ndarray:
    """Return a mask of the rows that have a cell which is neither null nor whitespace."""
    is_nonempty = np.zeros(len(batch.row_numbers), bool)
    for column in batch.columns:
        if pa.types.is_string(column.type):
            is_present = pc.not_equal(pc.utf8_trim_whitespace(column), "").fill_null(False)
        else:
            is_present = column.is_valid()
        is_nonempty |= is_present.to_numpy(zero_copy_only=False)
        if is_nonempty.all():
            break
    return is_nonempty


class ParquetSource(TableSource):
    """A single Parquet file."""

    def __init__(self, path: Path) -> None:
        import pyarrow.parquet

        super().__init__(path)
        # Spark's INT96 dates are read as nanoseconds by default, which overflow after 2262.
        self._file = pyarrow.parquet.ParquetFile(
            path, buffer_size=2**16, pre_buffer=False, coerce_int96_timestamp_unit="us"
        )
        self._require_width(len(self._file.schema_arrow))
        self.names = [normalize_text(name) for name in self._file.schema_arrow.names]

    def _require_fits_in_memory(self) -> None:
        metadata = self._file.metadata
        row_groups = map(metadata.row_group, range(metadata.num_row_groups))
        self._require_size(metadata.num_rows, sum(group.total_byte_size for group in row_groups))

    def _read_batches(self) -> Iterator[CellBatch]:
        batch_size = _MAX_PARQUET_BATCH_CELLS // max(len(self.names), 1)
        rows_read = 0
        for record_batch in self._file.iter_batches(min(batch_size, _MAX_PARQUET_BATCH_ROWS)):
            row_numbers = rows_read + 1 + np.arange(len(record_batch))
            rows_read += len(record_batch)
            for j, column in enumerate(record_batch.columns):
                if pa.types.is_dictionary(column.type) and column.type.ordered:
                    levels = map(str, column.dictionary.to_pylist())
                    self.ordered_levels.setdefault(j, {}).update(dict.fromkeys(levels))
            yield CellBatch(
                columns=[_normalize_string_type(column) for column in record_batch.columns],
                row_numbers=row_numbers,
                fraction_read=rows_read / max(self._file.metadata.num_rows, 1),
            )


def _normalize_string_type(column: pa.Array) -> pa.Array:
    """Decode a dictionary, and cast Arrow's other text types to the one that the parsers take."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_large_string(column.type) or pa.types.is_string_view(column.type):
        return column.cast(pa.string())
    return column

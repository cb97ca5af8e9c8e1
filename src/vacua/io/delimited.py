"""The reader of delimited text files, CSV and TSV, with or without gzip compression."""

import csv
import io
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from vacua.io import limits
from vacua.io.layout import HEAD_ROW_COUNT, Layout, find_layout
from vacua.io.sources import CellBatch, TableSource, has_only_numeric_characters
from vacua.io.strings import format_count, quote_text
from vacua.preprocessing.errors import RowError

_BLOCK_BYTES = 4 * limits.MAX_ROW_BYTES
_SEPARATORS = ",;\t|"
_LINE_BREAKS = "[\r\n]+"
_LITERAL_QUOTES_OPTION = "--quotes literal if quotes are part of the text"


class _Dialect(NamedTuple):
    """A separator, the layout that it gives, and the number of lines before the data.

    `padding` is another separator that ends the header, or "". A spreadsheet adds those to every
    line when it saves a file that it has split at the wrong separator.
    """

    separator: str
    layout: Layout
    header_line_count: int
    padding: str


def _find_padding(head: Sequence[Sequence[str]]) -> str:
    """Return the separator that ends the last cell in the first row and most others, or ""."""
    endings = [row[-1][-1:] for row in head if len(row) > 1]
    is_padded = (
        endings and endings[0] in _SEPARATORS and 2 * endings.count(endings[0]) > len(endings)
    )
    return endings[0] if is_padded else ""


class DelimitedSource(TableSource):
    """A text file whose separator and header are detected from its first rows.

    Args:
        path: The file. A name that ends with .gz is decompressed.
        expected_names: Column names that the header has, which help to find it.
        encoding: The text encoding.
        quotes: "literal" if quotes are part of the text, "paired" if they enclose cells, or None
            to take them as paired but reject a cell that seems to enclose whole rows.
    """

    def __init__(
        self, path: Path, expected_names: Sequence[str], encoding: str, quotes: str | None
    ) -> None:
        super().__init__(path)
        self._encoding = encoding
        self._quotes = quotes
        dialect = self._detect_dialect(expected_names)
        self._apply_layout(dialect.layout)
        self._padding = dialect.padding
        self._require_width(len(self.names))
        self.separator = dialect.separator
        # These differ if a title or a name spans lines.
        self._header_row_count = dialect.layout.data_start
        self._header_line_count = dialect.header_line_count

    @contextmanager
    def _open_streams(self) -> Generator[tuple[pa.NativeFile, pa.NativeFile]]:
        """Yield the file, and a stream of its decompressed bytes."""
        compression = "gzip" if self.path.suffix.lower() == ".gz" else None
        with pa.OSFile(str(self.path)) as file:
            yield file, pa.input_stream(file, compression)

    def _read_head(self) -> str:
        """Return the start of the text: one character more than the longest allowed row."""
        with self._open_streams() as (_, stream):
            try:
                text_stream = io.TextIOWrapper(stream, self._encoding, newline="")
                return text_stream.read(limits.MAX_ROW_BYTES + 1)
            except LookupError:
                message = f"There is no encoding named {quote_text(self._encoding)}."
                raise ValueError(message) from None

    def _detect_dialect(self, expected_names: Sequence[str]) -> _Dialect:
        """Return the separator whose layout has the highest score."""
        text = self._read_head()
        lines = io.StringIO(text.removeprefix("\ufeff"), newline="").readlines()
        if len(text) > limits.MAX_ROW_BYTES and len(lines) > 1:
            lines.pop()  # it is truncated
        if lines:
            self._require_width(max(lines[0].count(separator) for separator in _SEPARATORS) + 1)
        quoting = csv.QUOTE_NONE if self._quotes == "literal" else csv.QUOTE_MINIMAL
        dialects = []
        for separator in _SEPARATORS:
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, quoting=quoting)
            head = []
            last_line_numbers = []
            # With the wrong separator a wide row is one cell, which `csv` rejects as too long.
            with suppress(csv.Error):
                for row in islice(reader, HEAD_ROW_COUNT):
                    head.append(row)
                    last_line_numbers.append(reader.line_num)
            padding = _find_padding(head)
            head = [[*row[:-1], row[-1].rstrip(padding)] if row else row for row in head]
            layout = find_layout(head, expected_names)
            if layout is not None:
                header_line_count = last_line_numbers[layout.data_start - 1]
                dialects.append(_Dialect(separator, layout, header_line_count, padding))
        if dialects:
            return max(dialects, key=lambda dialect: dialect.layout.score)
        if text.strip(" \r\n\t\ufeff"):
            raise csv.Error("field limit")  # as every separator has raised
        raise ValueError(f"{self.path} is empty.")

    def _require_fits_in_memory(self) -> None:
        line_feed_count = 0
        carriage_return_count = 0
        byte_count = 0
        with self._open_streams() as (_, stream):
            while block := stream.read(_BLOCK_BYTES):
                data = np.frombuffer(block, np.uint8)
                line_feed_count += int(np.count_nonzero(data == ord("\n")))
                carriage_return_count += int(np.count_nonzero(data == ord("\r")))
                byte_count += len(data)
                line_count = max(line_feed_count, carriage_return_count)
                self._require_size(line_count - self._header_line_count, byte_count)

    def _estimate_block_fraction(self) -> float:
        """Return the fraction of the file in one block, at the first block's compression ratio.

        Arrow reads far ahead, so the file's position does not show the progress.
        """
        with self._open_streams() as (file, stream):
            stream.read(_BLOCK_BYTES)
            return file.tell() / file.size()

    def _open_reader(
        self, stream: pa.NativeFile, handle_invalid_row: Callable[[pyarrow.csv.InvalidRow], str]
    ) -> pyarrow.csv.CSVStreamingReader:
        """Return Arrow's reader of the rows below the header, with every cell as a string."""
        field_names = [str(j) for j in range(len(self.names))]
        return pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(
                use_threads=False,  # with threads, invalid rows have no numbers
                block_size=_BLOCK_BYTES,
                skip_rows=self._header_line_count,
                column_names=field_names,
                encoding=self._encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                quote_char=False if self._quotes == "literal" else '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(field_names, pa.string())),
        )

    def _read_batches(self) -> Iterator[CellBatch]:
        ragged_rows: list[pyarrow.csv.InvalidRow] = []
        skipped_row_numbers: list[int] = []

        def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
            if row.text.strip(_SEPARATORS + " \r\n"):
                ragged_rows.append(row)
                return "error"
            skipped_row_numbers.append(self._get_row_number(row))
            return "skip"

        block_fraction = self._estimate_block_fraction()
        fraction_read = 0.0
        last_row_number = self._header_row_count
        batch = None
        with self._open_streams() as (_, stream):
            try:
                for record_batch in self._open_reader(stream, handle_invalid_row):
                    fraction_read = min(fraction_read + block_fraction, 1.0)
                    row_count = len(record_batch)
                    if not row_count:
                        continue
                    numbers = last_row_number + 1 + np.arange(row_count + len(skipped_row_numbers))
                    row_numbers = numbers[~np.isin(numbers, skipped_row_numbers)][:row_count]
                    last_row_number = row_numbers[-1]
                    columns = record_batch.columns
                    if self._padding:
                        columns[-1] = pc.utf8_rtrim(columns[-1], self._padding)
                    batch = CellBatch(columns, row_numbers, fraction_read)
                    if self._quotes is None:
                        self._require_no_enclosed_rows(batch)
                    yield batch
            except pa.ArrowInvalid as error:
                if ragged_rows:
                    raise self._make_ragged_row_error(ragged_rows[0]) from error
                has_no_rows = re.search("Empty CSV|Could not skip", str(error))
                if not has_no_rows:
                    raise
        if batch is not None:
            self._require_last_quote_closed(batch)

    def _get_row_number(self, row: pyarrow.csv.InvalidRow) -> int:
        """Return the spreadsheet's number of `row`. Arrow counts the header in lines."""
        return row.number + self._header_row_count - self._header_line_count

    def _make_ragged_row_error(self, row: pyarrow.csv.InvalidRow) -> RowError:
        if re.search(_LINE_BREAKS, row.text):
            remedy = f"pass {_LITERAL_QUOTES_OPTION}"
        else:
            remedy = f"put quotes around values that hold {quote_text(self.separator)}"
        return RowError(
            "Row",
            self._get_row_number(row),
            f" of {self.path} has {format_count(row.actual_columns, 'cell')}, but the header has "
            f"{row.expected_columns}: {quote_text(row.text)}. Remove the row, or {remedy}.",
        )

    def _is_complete_row(self, line: str) -> bool:
        return line.count(self.separator) == len(self.names) - 1

    def _require_last_quote_closed(self, last_batch: CellBatch) -> None:
        """Reject an unclosed quote, after which Arrow puts the rest of the file in one cell."""
        last_cell = last_batch.columns[-1][-1].as_py()
        continuation_lines = re.split(_LINE_BREAKS, last_cell)[1:]
        if any(map(self._is_complete_row, continuation_lines)):
            raise RowError(
                "Row",
                last_batch.row_numbers[-1],
                f" of {self.path} opens a quote that is never closed. Close it, or pass "
                f"{_LITERAL_QUOTES_OPTION}.",
            )

    def _require_no_enclosed_rows(self, batch: CellBatch) -> None:
        """Reject two stray quotes in a column, which make one cell of all the rows between them.

        Each line of such a cell is a complete row, which is true of few cells with paragraphs.
        """
        for j, column in enumerate(batch.columns):
            if has_only_numeric_characters(column):
                continue
            leading_separators = self.separator * j
            trailing_separators = self.separator * (len(self.names) - 1 - j)
            multiline_indices = pc.indices_nonzero(pc.match_substring_regex(column, "[\r\n]"))
            multiline_cells = column.take(multiline_indices).to_pylist()
            suspect_indices = []
            for index, cell in zip(multiline_indices.to_pylist(), multiline_cells, strict=True):
                lines = re.split(_LINE_BREAKS, leading_separators + cell + trailing_separators)
                if sum(map(self._is_complete_row, lines)) > max(len(lines) / 2, 1):
                    suspect_indices.append(index)
            if 2 * len(suspect_indices) > len(multiline_indices):
                raise RowError(
                    f"Column {quote_text(self.labels[j])}, row",
                    batch.row_numbers[suspect_indices[0]],
                    ": a quote takes in later lines that look like rows. Pass "
                    f"{_LITERAL_QUOTES_OPTION}, or --quotes paired if the cell does span lines.",
                )

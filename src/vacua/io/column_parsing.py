"""A file's columns through the shared parser, whose messages then name command-line options."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from vacua.io import limits
from vacua.io.strings import format_option, quote_text
from vacua.preprocessing.cells import factorize_cells, is_nested_or_binary, nullify_missing
from vacua.preprocessing.column_parsing import CellColumn, ColumnParser
from vacua.preprocessing.columns import UNSEEN_CODE, Column, infer_text_column
from vacua.preprocessing.spellings import MISSING_SPELLINGS, normalize_text

_REMEDIES = {
    "number": "Name the decimal mark: --decimal point or --decimal comma",
    "date": "Say which: --day-first or --month-first",
    "clock": "Say what a time with one colon is: --clock h:mm or --clock m:ss",
    "century": "Name the earliest year that the file may hold, as in --first-year 1930",
    "no zone": "Write its offset, as in +01:00",
    "zone": "Write it in their local time, without an offset",
    "list": "Say which: {as_text} or {as_kind}",
    "year position": "Save the dates with four-digit years, or pass {as_text}",
    "invalid": "Correct it, or pass {as_missing}",
    "stray": "Correct it, or pass {as_missing}, {as_kind} (any such cell is missing) or {as_text}",
    "mixed": "With {as_kind}, any such cell is missing instead",
    "date format": "Save the dates as 2024-01-31, or pass {as_text}",
    "merged": "--match-case keeps them apart",
    "kept apart": "--ignore-case merges them",
}


def describe_file_remedy(cause: str, column_name: str, kind: str, text: str) -> str:
    """Return the options that resolve the `cause` of a message about the cell `text`."""
    return _REMEDIES[cause].format(
        as_kind=format_option(kind, column_name),
        as_text=format_option("text", column_name),
        as_missing=format_option("missing", text),
    )


def parse_file_columns(
    parser: ColumnParser,
    cell_columns: Sequence[CellColumn],
    fitted_columns: Mapping[str, Column],
    match_case: bool | None = None,
) -> tuple[dict[str, Column], dict[str, np.ndarray]]:
    """Parse a batch of a file's columns.

    Args:
        parser: The parser of the file.
        cell_columns: The cells, with any kinds that the user or the model has chosen.
        fitted_columns: The model's columns by name, or nothing for a training file.
        match_case: As in `infer_text_column`.

    Returns:
        The columns, and their values as floats, local dates or categories, each by name.
    """
    for name, cells, _, kind, _ in cell_columns:
        if is_nested_or_binary(cells.type) and not kind:
            raise ValueError(
                f"Column {quote_text(name)} holds {cells.type}, not numbers, dates or text. Pass "
                f"{format_option('drop', name)}, or {format_option('text', name)} for categories."
            )
    parsed_columns = parser.parse_columns(
        [c for c in cell_columns if c.kind not in ("text", "empty")]
    )
    columns = {}
    values = {}
    for cell_column in cell_columns:
        name = cell_column.name
        if parsed := parsed_columns.get(name):
            columns[name] = Column(name, parsed.kind, cell_format=parsed.cell_format)
            values[name] = parsed.values.astype("M8[us]" if parsed.kind == "date" else float)
        else:
            columns[name], values[name] = _parse_categories(
                parser, cell_column, fitted_columns.get(name), match_case
            )
    return columns, values


def _parse_categories(
    parser: ColumnParser, cell_column: CellColumn, column: Column | None, match_case: bool | None
) -> tuple[Column, np.ndarray]:
    """Return the `column`, which is inferred if None, and each cell's category or None."""
    name = cell_column.name
    texts, indices = factorize_cells(cell_column.cells)
    if column is None and len(texts) > limits.MAX_CATEGORIES:
        # There are too many for an input column, so they will only be counted or grouped.
        categories = nullify_missing(pa.array(texts), MISSING_SPELLINGS)
        return Column(name, "text"), categories.to_numpy(zero_copy_only=False)[indices]
    column = column or infer_text_column(name, cell_column.cells, parser, match_case)
    codes = np.array([column.category_index.get_code(text) for text in texts], int)
    categories = np.array([*column.categories, None, None], object)[codes]
    unseen_indices = np.flatnonzero(codes == UNSEEN_CODE)
    categories[unseen_indices] = [normalize_text(texts[i]) for i in unseen_indices]
    if len(unseen_indices) and column.categories:
        parser.add_warning(
            f"Column {quote_text(name)} has categories that training did not, ",
            detail=f"such as {quote_text(categories[unseen_indices[0]])}.",
        )
    return column, categories[indices]

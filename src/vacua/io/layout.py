"""Detection of a table's header row, among the titles and units that a file has around it."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vacua.preprocessing.spellings import MISSING_NUMBER_SPELLINGS, normalize_key, normalize_text

HEAD_ROW_COUNT = 60  # the rows at the start of a file that are searched

NUMBER_PATTERN = re.compile(r"[-+−(]?[$€£]?\d[\d.,' ]*([eE][-+]?\d+)?")
_VALUE_PATTERN = re.compile(r"\W*\d")  # a number, a date or a detection limit such as <5
_UNIT_PATTERN = re.compile(r"[(\[].*[)\]]|(1|10\^?\S+)/\D.*")  # a unit, whatever is below it


class LayoutScore(NamedTuple):
    """Compares higher for a likelier separator or sheet."""

    matched_name_count: int
    regular_row_fraction: float  # of the rows, which have as many cells as the header
    named_column_count: int


@dataclass(frozen=True)
class Layout:
    """The position and the column names of a table.

    Attributes:
        header_index: The index of the row of names.
        data_start: The index of the first row after the names and their units.
        names: The column names, with "" for a column that has none.
        units: The cells of the row of units, if there is one.
        score: How well the rows fit this layout.
    """

    header_index: int
    data_start: int
    names: list[str]
    units: Sequence[str]
    score: LayoutScore


def find_layout(head: Sequence[Sequence[str]], expected_names: Sequence[str]) -> Layout | None:
    """Return the layout of a table that starts with the rows `head`, or None if they are empty.

    The header is the row that holds the `expected_names`, so a title is never mistaken for it.
    """
    rows = {i: row for i, row in enumerate(head) if any(cell.strip() for cell in row)}
    if not rows:
        return None
    expected_keys = set(map(normalize_key, expected_names))
    match_counts = {
        i: len(expected_keys.intersection(map(normalize_key, row))) for i, row in rows.items()
    }
    header_index = _select_header(rows, match_counts)
    body_indices = [i for i in rows if i > header_index]
    body = [rows[i] for i in body_indices]
    names = _match_body_width([normalize_text(cell) for cell in rows[header_index]], body)

    named_column_count = sum(map(bool, names))
    if named_column_count <= 1 and not match_counts[header_index]:
        regular_row_fraction = 0.0  # any wrong separator gives one column
    elif body:
        regular_row_fraction = sum(len(row) == len(names) for row in body) / len(body)
    else:
        regular_row_fraction = 1.0
    has_units = _starts_with_units(body)
    return Layout(
        header_index=header_index,
        data_start=body_indices[0] + 1 if has_units else header_index + 1,
        names=names,
        units=body[0] if has_units else (),
        score=LayoutScore(match_counts[header_index], regular_row_fraction, named_column_count),
    )


def _select_header(rows: Mapping[int, Sequence[str]], match_counts: Mapping[int, int]) -> int:
    """Return the index of the row with the most expected names, or else of the first wide row."""
    distinct_counts = {i: len({cell.strip() for cell in row} - {""}) for i, row in rows.items()}
    if not any(match_counts.values()):
        return next(i for i in rows if 2 * distinct_counts[i] > max(distinct_counts.values()))

    def rank_row(i: int) -> tuple[int, int]:
        # A data row can repeat a name, and fills the cell that a header leaves empty above row
        # labels. So an empty first cell counts as filled.
        has_empty_corner = not rows[i][0].strip()
        return match_counts[i], distinct_counts[i] + int(has_empty_corner)

    return max(rows, key=rank_row)


def _match_body_width(names: list[str], body: Sequence[Sequence[str]]) -> list[str]:
    """Pad or cut `names`, where only the header or only the data ends with a separator."""
    if not body:
        return names
    width, _ = Counter(map(len, body)).most_common(1)[0]
    common_width = min(width, len(names))
    if any(cell.strip() for row in [names, *body] for cell in row[common_width:]):
        return names
    return (names + [""] * width)[:width]


def _starts_with_units(body: Sequence[Sequence[str]]) -> bool:
    """Return whether the first row holds no data, but words above two or more numeric columns."""
    if len(body) < 4:
        return False
    rows = [[normalize_key(cell) for cell in row] for row in body[:4]]
    cells_above_numbers = []
    for first_cell, *cells_below in zip(*rows, strict=False):
        if first_cell not in MISSING_NUMBER_SPELLINGS and not _UNIT_PATTERN.fullmatch(first_cell):
            is_text_column = not any(map(_VALUE_PATTERN.match, cells_below))
            if is_text_column or _VALUE_PATTERN.match(first_cell):
                return False
        if all(map(NUMBER_PATTERN.fullmatch, cells_below)):
            cells_above_numbers.append(first_cell)
    are_all_missing = MISSING_NUMBER_SPELLINGS.issuperset(cells_above_numbers)
    return len(cells_above_numbers) > 1 and not are_all_missing

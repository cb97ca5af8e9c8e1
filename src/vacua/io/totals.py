"""Detection of summary rows, which total or average other rows and must not be used as data."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from vacua.io.sources import CellBatch, has_only_numeric_characters
from vacua.io.strings import format_count, format_option, quote_text
from vacua.preprocessing.cell_formats import CellFormat, parse_numbers
from vacua.preprocessing.cells import factorize_cells, is_nested_or_binary
from vacua.preprocessing.duplicates import rank_rows
from vacua.preprocessing.errors import RowError

_UNAMBIGUOUS_LABELS = r"(?:grand |sub[- ]?|sous-)totals?|zwischensumme|gesamtergebnis|小计|小計"
_SUM_LABELS = rf"{_UNAMBIGUOUS_LABELS}|totals?|sum|summe|gesamt|totale|totaal|合计|合計|итого"
_MEAN_LABELS = "average|mean"
_SUMMARY_LABELS = f"{_SUM_LABELS}|{_MEAN_LABELS}"
_RELATIVE_TOLERANCE = 0.005  # a total is often of unrounded values, and is then rounded itself
# Words that are often categories. They label totals only in rows that add up, and only alone.
_WEAK_LABELS = "all|overall|alle|tous|todos"
# Without a label, the numbers are the only evidence.
_UNLABELED_TOLERANCE = 0.001
_MAX_SECTION_ROWS = 5000
_MIN_DISTINCT_VALUES = 6
_MIN_ADDENDS = 10


@dataclass(frozen=True)
class _TotalRow:
    """The row `index`, which sums the data rows from `start` on, in a linked list of such rows.

    `cumulative_sum` is the sum of all data rows above it.
    """

    index: int
    start: int
    cumulative_sum: float
    previous: _TotalRow | None

    def iterate_backward(self) -> Iterator[_TotalRow]:
        """Yield this total and those above it."""
        total: _TotalRow | None = self
        while total:
            yield total
            total = total.previous


def has_summary_label(categories: Sequence[str]) -> bool:
    """Return whether any of the `categories` is spelled like the label of a summary row."""
    labels = f"{_SUMMARY_LABELS}|{_WEAK_LABELS}"
    return bool(_match_labels(pa.array(categories, pa.string()), labels).any())


def remove_summary_rows(
    batch: CellBatch, names: Sequence[str], categorical_names: Container[str], warnings: list[str]
) -> CellBatch:
    """Remove the rows that are labeled as totals or means, and whose numbers confirm it.

    Args:
        batch: All rows of a file.
        names: The name of each column.
        categorical_names: The columns in which such a label is known to be a category.
        warnings: A list to which a message about the removed rows is appended.

    Raises:
        RowError: If a row is clearly labeled as a summary in another column, but does not add up.
    """
    numeric_columns = None
    for j, name in enumerate(names):
        column = batch.columns[j]
        if not pa.types.is_string(column.type) or has_only_numeric_characters(column):
            continue
        has_weak_label = _match_labels(column, _WEAK_LABELS, exact=True)
        has_label = _match_labels(column, _SUMMARY_LABELS) | has_weak_label
        if not has_label.any():
            continue
        if numeric_columns is None:
            numeric_columns = [
                parse_numbers(cells, CellFormat(), infers_unit=True).values
                for cells in batch.columns
                if not is_nested_or_binary(cells.type)
            ]
        groups = _group_by_keys(batch.columns[:j] + batch.columns[j + 1 :], has_label)
        is_summary, is_inconsistent = _classify_labeled_rows(
            column, has_label, has_weak_label, numeric_columns, groups
        )
        if is_inconsistent.any():
            if name in categorical_names:
                continue
            index = int(is_inconsistent.argmax())
            raise RowError(
                f"Column {quote_text(name)}, row",
                batch.row_numbers[index],
                f": {quote_text(column[index])} may label totals, but the row does not add up. "
                f"Remove it, or fit with {format_option('text', name)} if it is data.",
            )
        if is_summary.any():
            warnings.append(_describe_totals(batch.row_numbers[is_summary]))
            batch = batch.filter_rows(~is_summary)
            numeric_columns = None
    return batch


def find_unlabeled_totals(
    columns: Mapping[str, np.ndarray], row_numbers: np.ndarray, warnings: list[str]
) -> np.ndarray:
    """Return a mask of the rows whose numbers alone show them to be totals, and add a warning.

    Those are a last row of sums, or subtotals that divide the whole table into sections.

    Args:
        columns: The parsed values of each column.
        row_numbers: The number of each row in the file.
        warnings: A list to which a message about the totals is appended.
    """
    numeric_columns = [values for values in columns.values() if values.dtype == float]
    is_total = np.zeros(len(row_numbers), bool)
    is_total[-1] = _is_last_row_total(numeric_columns)
    for step in (1, -1):  # subtotals stand below or above their rows
        if not is_total.any():
            is_total = _find_subtotals([values[::step] for values in columns.values()])[::step]
    if is_total.any():
        warnings.append(_describe_totals(row_numbers[is_total]))
    return is_total


def _describe_totals(row_numbers: np.ndarray) -> str:
    row_count = format_count(len(row_numbers), "row")
    return f"Left out {row_count} of totals, first in row {row_numbers[0]}."


def _find_subtotals(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return a mask of the rows that sum one or more sections of rows just above them.

    One nonnegative column proposes them. As chance could do that, they need more evidence: a second
    section, a second column that adds up, or a cell that they alone lack.
    """
    numeric_columns = [values for values in columns if values.dtype == float]
    for values in numeric_columns:
        head = np.nan_to_num(values[:_MAX_SECTION_ROWS])
        is_growing = (np.diff(head) >= 0).all()  # a power of 2 is about the sum of those before it
        if is_growing or head.min() < 0 or len(np.unique(head)) < _MIN_DISTINCT_VALUES:
            continue
        totals = _find_total_rows(np.nan_to_num(values))
        if not totals:
            continue
        starts, indices = np.array([(total.start, total.index) for total in totals]).T
        is_total = np.isin(np.arange(len(values)), indices)
        section_count = np.count_nonzero(~is_total[indices - 1])
        column_count = 0
        for other_values in numeric_columns:
            sums = _sum_ranges(np.nan_to_num(np.where(is_total, 0, other_values)), starts, indices)
            column_count += sums.any() and _are_close(other_values[indices], sums).all()
        lacks_cell = any(np.array_equal(pd.isna(column), is_total) for column in columns)
        has_evidence = section_count > 1 or column_count > 1 or lacks_cell
        min_addend_count = max(2 * section_count, _MIN_ADDENDS / max(column_count, 1))
        if has_evidence and np.count_nonzero(values[~is_total] > 0) >= min_addend_count:
            return is_total
    return np.zeros(len(columns[0]), bool)


def _find_total_rows(values: np.ndarray) -> list[_TotalRow]:
    """Return totals that divide the nonnegative `values` into sections, or none."""
    cumulative_sums = np.concatenate([[0], np.cumsum(values)])
    # A depth-first search, since a row may equal the sum of those before it by chance.
    pending = [_TotalRow(index=-1, start=0, cumulative_sum=0.0, previous=None)]
    visited_indices = set()
    while pending:
        last = pending.pop()
        start = last.index + 1
        if start == len(values):
            return list(last.iterate_backward())[:-1]
        candidates = values[start + 1 : start + _MAX_SECTION_ROWS]
        sums = cumulative_sums[start + 1 : start + 1 + len(candidates)] - cumulative_sums[start]
        totals = [
            _TotalRow(start + 1 + i, start, last.cumulative_sum + sums[i], last)
            for i in np.flatnonzero(_are_close(candidates, sums) & (sums > 0)).tolist()
        ]
        for earlier in last.iterate_backward():  # the next row may be a total of several sections
            outer_sum = last.cumulative_sum - earlier.cumulative_sum
            if outer_sum > 0 and _are_close(values[start], outer_sum):
                totals.append(_TotalRow(start, earlier.index + 1, last.cumulative_sum, last))
            if outer_sum > values[start]:
                break
        for total in totals:
            if total.index not in visited_indices:
                visited_indices.add(total.index)
                pending.append(total)
    return []


def _sum_ranges(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the sum of `values[start:stop]` for each of the `starts` and `stops`."""
    cumulative_sums = np.concatenate([[0], np.cumsum(values)])
    return cumulative_sums[stops] - cumulative_sums[starts]


def _are_close(actual: np.ndarray, expected: np.ndarray | float) -> np.ndarray:
    return np.abs(actual - expected) <= _UNLABELED_TOLERANCE * np.abs(expected)


def _is_last_row_total(numeric_columns: Sequence[np.ndarray]) -> bool:
    """Return whether the last row is the sum of the others in at least two `numeric_columns`.

    Those must also be most of the columns in which the last row is not 0 or missing.
    """
    matches = [
        np.isclose(values[-1], np.nansum(values[:-1]), rtol=1e-4, atol=0)
        for values in numeric_columns
        if abs(values[-1]) > 0 and np.count_nonzero(values[:-1]) > 4
    ]
    match_count = np.count_nonzero(matches)
    return bool(match_count >= 2 and 2 * match_count > len(matches))


def _match_labels(column: pa.Array, labels: str, exact: bool = False) -> np.ndarray:
    """Return a mask of the cells that are one of `labels` or, unless `exact`, start or end so."""
    pattern = labels if exact else rf"(?:{labels})(?: .*)?|.* (?:{labels})"
    is_match = pc.match_substring_regex(column, rf"(?i)^\s*(?:{pattern}):?\s*$")
    return is_match.fill_null(False).to_numpy(zero_copy_only=False)


def _group_by_keys(columns: Sequence[pa.Array], has_label: np.ndarray) -> np.ndarray:
    """Return each row's group, by those `columns` in which the labeled rows have no new value."""
    codes = [factorize_cells(cells)[1] for cells in columns]
    keys = [key for key in codes if np.isin(key[has_label], key[~has_label]).all()]
    return rank_rows(np.column_stack([np.zeros(len(has_label), int), *keys]))


def _classify_labeled_rows(
    column: pa.Array,
    has_label: np.ndarray,
    has_weak_label: np.ndarray,
    numeric_columns: Sequence[np.ndarray],
    groups: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the summary rows, and of those among them whose numbers do not add up."""
    is_trailing = np.logical_and.accumulate(has_label[::-1])[::-1]
    is_unique = ~column.to_pandas().duplicated(keep=False).to_numpy()
    is_footer = is_trailing & is_unique & _match_labels(column, _SUMMARY_LABELS, exact=True)
    is_clearly_labeled = _match_labels(column, _UNAMBIGUOUS_LABELS) | is_footer
    find_consistent_rows = partial(_find_consistent_rows, numeric_columns, groups)
    is_mean = _match_labels(column, _MEAN_LABELS)
    # The last row of a pivot table is labeled "All", whether it holds sums or means.
    is_mean |= has_weak_label & is_trailing & is_unique & ~find_consistent_rows(has_label, is_mean)
    is_summary = has_label
    # "Average" may be a grade in a table with totals, so means and sums are tested separately. If
    # most rows of one kind do not add up, its label is a category.
    for is_kind in (has_weak_label, is_mean, has_label & ~is_mean & ~has_weak_label):
        is_consistent = find_consistent_rows(is_summary, is_mean)
        if 2 * (is_kind & is_consistent).sum() < is_kind.sum():
            is_summary = is_summary & (is_clearly_labeled | ~is_kind)
    is_inconsistent = is_summary & ~find_consistent_rows(is_summary, is_mean)
    if pc.all(pc.match_substring_regex(column.filter(~is_summary), r"^\W*(\d|$)")).as_py():
        is_inconsistent &= ~is_clearly_labeled  # among numbers or dates it cannot be a category
    return is_summary, is_inconsistent


def _find_consistent_rows(
    numeric_columns: Sequence[np.ndarray],
    groups: np.ndarray,
    is_summary: np.ndarray,
    is_mean: np.ndarray,
) -> np.ndarray:
    """Return a mask of the summary rows that hold a sum or a mean in half of their numbers or more.

    It may be over the data rows of its section above or below, or over all of them. A sum may also
    be over several data rows with its entry in `groups`.
    """
    indices = np.flatnonzero(is_summary)
    ranges = [
        (_find_section_starts(is_summary), indices),
        (indices, len(is_summary) - _find_section_starts(is_summary[::-1])[::-1]),
        (np.array([0]), np.array([len(is_summary)])),
    ]
    # A mean, or the sum of one row, would match in the columns that define the groups.
    may_sum_group = (np.bincount(groups, ~is_summary)[groups[indices]] > 1) & ~is_mean[indices]
    match_counts = np.zeros((len(ranges) + 1, len(indices)))
    value_counts = np.zeros(len(indices))
    for values in numeric_columns:
        is_data = ~is_summary & np.isfinite(values)
        addends = np.where(is_data, values, 0)
        expected = [np.where(may_sum_group, np.bincount(groups, addends)[groups[indices]], np.nan)]
        for starts, stops in ranges:
            divisors = np.where(is_mean[indices], _sum_ranges(is_data, starts, stops), 1).clip(1)
            expected.append(_sum_ranges(addends, starts, stops) / divisors)
        actual = np.where(values[indices] == 0, np.nan, values[indices])
        value_counts += ~np.isnan(actual)
        match_counts += np.isclose(actual, expected, rtol=_RELATIVE_TOLERANCE, atol=0)
    is_consistent = np.zeros(len(is_summary), bool)
    is_consistent[is_summary] = 2 * match_counts.max(axis=0) >= np.maximum(value_counts, 1)
    return is_consistent


def _find_section_starts(is_summary: np.ndarray) -> np.ndarray:
    """Return the index at which the section above each summary row starts.

    Adjacent summary rows are of successive levels, and a section starts at the last of its level.
    """
    indices = pd.Series(np.flatnonzero(is_summary))
    levels = indices.groupby(indices - indices.index).cumcount()
    return indices.groupby(levels).shift(fill_value=0).to_numpy()

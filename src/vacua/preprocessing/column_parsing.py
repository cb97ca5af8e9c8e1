"""The parser of numbers and dates that Python and the command line share.

It infers each column's kind and format. An uncertain inference is an error or a warning.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vacua.preprocessing import cell_formats
from vacua.preprocessing.cell_formats import CONVENTIONS, CellFormat, ParsedCells, is_currency
from vacua.preprocessing.cell_parsing import parse_number
from vacua.preprocessing.cells import factorize_cells, match_all
from vacua.preprocessing.errors import RowError

FEW_VALUES = 12  # a column with no more distinct numbers than this may hold labels
_SAMPLE_CELLS = 500
_DECIMAL_POINT_CURRENCIES = ("$", "US$", "£", "¥", "USD", "GBP")
_SMALL_INTEGER_PAIR = r"^(?:0|[1-9]\d?)(?:[.,][1-9]\d?)?$"  # the answers 2,3 or the section 1.12
_ALPHANUMERIC_CODE = r"^[A-Z].*\d{3}$|^\d{4,}[A-Z]$"  # the ticket PC 17599 or the article 85123A
# Units that the user can convert to: mass, length, volume, time, temperature and currencies.
_CONVERTIBLE_UNIT = re.compile(
    r"(?i:[kcmµn]?[gmls]|lbs?|oz|ft|in|mi|min|h|seconds|°[CF]|true/false)|[A-Z]{3}"
)
_FOUR_DIGIT_YEAR = r"^[^:]*\b(?P<year>[12]\d{3})\b"
_SHORT_DASHED_DATE = r"^\d\d-(?:0?[1-9]|[12]\d|3[01])-\d\d(?:[T ]\d\d?:.*)?$"
# A month's name or a year beside another number, as in Jan-24, 2024-W05 or 1. März 2024.
_DATE_FRAGMENT = (
    r"(?i)\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\W+\d\d?\b|^\d{8}T\d"
    r"|^(?:19|20)\d\d\D{1,2}\d\d?(?:\D|$)|^\d\d?\W+\pL{3,9}\W+(?:19|20)\d\d\b"
)

# By cause, these end the sentence "nothing shows whether <cell> …".
_QUESTIONS = {
    "number": "has a decimal mark or a thousands mark",
    "date": "starts with the day or the month",
    "clock": "is to be compared with times in h:mm or in m:ss",
    "century": "is in this century or the last",
    "no zone": "is local time or UTC, where the column's dates have a time zone",
    "zone": "is in the zone of the column's dates, which have none",
    "list": "is a list of answers or has a decimal comma",
    "year position": "starts or ends with its year",
}
_TO_CATEGORY = "or give it the category dtype"
_PYTHON_REMEDIES = {
    "number": "Convert the column, as with decimal= and thousands= in pandas.read_csv",
    "date": "Convert the column with pandas.to_datetime and a format",
    "clock": "Write each time as h:mm:ss, or convert the column to durations",
    "century": "Write four-digit years, or convert the column to dates",
    "no zone": "Give it a zone, as with Series.dt.tz_localize",
    "zone": "Convert it to their local time and remove the zone, with tz_localize(None)",
    "list": f"Convert the column to numbers, {_TO_CATEGORY}",
    "year position": f"Convert the column with pandas.to_datetime and a format, {_TO_CATEGORY}",
    "invalid": "Correct it, or replace it by a missing value",
    "stray": f"Correct it, replace it by a missing value, {_TO_CATEGORY}",
    "mixed": f"Convert the column, {_TO_CATEGORY} if that is meant",
    "date format": f"Convert the column with pandas.to_datetime and a format, {_TO_CATEGORY}",
    "merged": "The category dtype keeps them apart",
    "kept apart": "Give them one spelling if they are one category",
}


def describe_python_remedy(cause: str, column_name: str, kind: str, text: str) -> str:
    """Return what a Python user can do about the `cause` of an error or a warning."""
    return _PYTHON_REMEDIES[cause]


def quote_cell(text: str) -> str:
    """Return the start of `text` in quotes, with control characters escaped."""
    return repr(text if len(text) <= 60 else text[:59] + "…")


class CellColumn(NamedTuple):
    """A column to parse. A message refers to each of its `cells` by its entry in `row_numbers`.

    A `kind` of "" is inferred, and so is the format unless there is a `fitted_format`.
    """

    name: str
    cells: pa.Array
    row_numbers: Sequence[int] | np.ndarray
    kind: str = ""
    fitted_format: CellFormat | None = None

    def find_first_cell(self, mask: np.ndarray) -> tuple[int, str]:
        """Return the row number and the text of the first cell in `mask`."""
        index = int(mask.argmax())
        return self.row_numbers[index], str(self.cells[index].as_py()).strip()


@dataclass
class ColumnParser:
    """Converts the cells of one table into numbers and dates, a batch at a time.

    The convention of a cell such as 1,234 or 01/02/2024 is decided by its own column, then by the
    stated conventions, then by the observed ones, and then by the column's format. Cells that may
    be codes, such as 2,3, prove no convention, but make the opposite one uncertain.

    Attributes:
        describe_remedy: Returns the advice for a cause, a column's name and kind, and a cell.
        missing: Further spellings of a missing value, in the columns whose format is inferred.
        first_year: The first of the hundred years that two-digit years lie in, or None.
        assumes_decimal_point: Whether 1.234 has a decimal point if nothing shows otherwise.
        stated_conventions: The decimal mark, date order and clock format that the user has named.
        observed_conventions: The conventions that the table's cells have proved.
        warnings: The list that messages for the user are appended to.
    """

    describe_remedy: Callable[[str, str, str, str], str] = describe_python_remedy
    missing: Sequence[str] = ()
    first_year: int | None = None
    assumes_decimal_point: bool = True
    stated_conventions: set[str] = field(default_factory=set)
    observed_conventions: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)
    _has_comma_codes: bool = False

    def parse_columns(self, columns: Sequence[CellColumn]) -> dict[str, ParsedCells]:
        """Return those `columns` that hold numbers or dates, by name. The others hold text."""
        parsed_columns = []
        for column in columns:
            parsed = self._parse_cells(column) if column.kind else self._infer_kind(column)
            if parsed is not None:
                self._observe_convention(column.cells, parsed.convention)
                parsed_columns.append((column, parsed))
        for column, parsed in parsed_columns:
            self._check_cells(column, parsed)
            parsed.select_convention(parsed.convention or self._resolve_convention(column, parsed))
            if column.fitted_format is None:
                parsed.cell_format = replace(parsed.cell_format, convention=parsed.convention)
                if parsed.kind == "date" and not self.first_year:
                    dates = parsed.values[~np.isnan(parsed.values)].astype("M8[us]")
                    years = 1970 + dates.astype("M8[Y]").astype(int)
                    parsed.cell_format = parsed.cell_format.with_years_around(years)
        return {column.name: parsed for column, parsed in parsed_columns}

    def add_warning(self, message: str, detail: str = "") -> None:
        """Append `message` and `detail`, unless an earlier batch has given that `message`."""
        if not any(warning.startswith(message) for warning in self.warnings):
            self.warnings.append(message + detail)

    def _parse_cells(self, column: CellColumn) -> ParsedCells:
        is_new = column.fitted_format is None
        cells = column.cells
        cell_format = column.fitted_format or CellFormat(missing=tuple(self.missing))
        if column.kind == "date":
            if self.first_year:
                last_year = self.first_year + 99
                cell_format = replace(cell_format, first_year=self.first_year, last_year=last_year)
            elif is_new and cells.type == pa.string():
                years = pc.extract_regex(cells, _FOUR_DIGIT_YEAR).drop_null().field(0)
                cell_format = cell_format.with_years_around(np.asarray(years.cast(pa.int64())))
            return cell_formats.parse_dates(cells, cell_format, is_new)
        parsed = cell_formats.parse_numbers(cells, cell_format, is_new, self.stated_conventions)
        for text in cell_format.missing:
            with suppress(ValueError):  # -999 also matches -999.0
                is_missing = parsed.values == float(text)
                parsed.is_present &= ~is_missing
                parsed.candidates[:, is_missing] = np.nan
        return parsed

    def _observe_convention(self, cells: pa.Array, convention: str) -> None:
        is_unexpected = convention == "," or (convention == "." and not self.assumes_decimal_point)
        if is_unexpected and match_all(cells, _SMALL_INTEGER_PAIR):
            self._has_comma_codes |= convention == ","
        elif convention:
            self.observed_conventions.add(convention)

    def _infer_kind(self, column: CellColumn) -> ParsedCells | None:
        """Return the column parsed as numbers or dates, or None if it is text."""
        cells = column.cells
        has_date_type = pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)
        for kind in ("date",) if has_date_type else ("number", "date"):
            if len(cells) > 2 * _SAMPLE_CELLS:
                sample_cells = cells[:: len(cells) // _SAMPLE_CELLS]
                sample = self._parse_cells(column._replace(cells=sample_cells, kind=kind))
                if sample.is_invalid.sum() == sample.is_present.sum() > _SAMPLE_CELLS / 2:
                    continue
            parsed = self._parse_cells(column._replace(kind=kind))
            if np.isnan(parsed.values).all() or _are_labels(column, parsed):
                continue
            if parsed.is_invalid.any():
                if self._check_mixed_column(column, parsed):
                    return None
                continue
            if parsed.convention == "," and _may_be_lists(cells):
                raise self._make_error(column, parsed, "list", parsed.values % 1 > 0)
            return parsed
        if match_all(cells, _SHORT_DASHED_DATE):
            parsed = self._parse_cells(column._replace(kind="date"))
            raise self._make_error(column, parsed, "year position", parsed.is_present)
        if match_all(cells, _DATE_FRAGMENT):
            self.add_warning(
                f"Column {quote_cell(column.name)} looks like dates in an unknown format, and is "
                f"read as text. {self.describe_remedy('date format', column.name, 'date', '')}."
            )
        return None

    def _check_mixed_column(self, column: CellColumn, parsed: ParsedCells) -> bool:
        """Warn and return true if much of a partly valid `column` is `parsed`.

        Raises:
            RowError: If so much is valid that the invalid cells are probably mistakes. Numbers with
                a unit are exempt, because a text column's amounts are features too.
        """
        is_invalid = parsed.is_invalid
        valid_count = parsed.is_present.sum() - is_invalid.sum()
        valid_fraction = valid_count / parsed.is_present.sum()
        distinct_count = _count_distinct_values(parsed)
        # A few values that recur, such as 0, 1, 2 and 3+, lose nothing as categories.
        is_short = distinct_count > valid_count / 2 and is_invalid.sum() < 3
        is_mistyped = valid_fraction >= 0.5 and (distinct_count > FEW_VALUES or is_short)
        if is_mistyped and not (_has_word_unit(parsed) or _are_codes(column, parsed)):
            raise self._make_error(column, parsed, "stray", is_invalid)
        if valid_fraction < 0.2 and distinct_count <= FEW_VALUES:
            return False
        _, text = column.find_first_cell(is_invalid)
        self.add_warning(
            f"Column {quote_cell(column.name)} mixes {_describe_values(parsed)} with text such as "
            f"{quote_cell(text)}, and is read as text. "
            f"{self.describe_remedy('mixed', column.name, parsed.kind, text)}."
        )
        return True

    def _check_cells(self, column: CellColumn, parsed: ParsedCells) -> None:
        """Raise a RowError for a cell that is invalid or ambiguous under every convention."""
        is_invalid = parsed.is_invalid
        if is_invalid.any():
            if column.fitted_format is None:  # the user has chosen the kind
                parsed.cell_format = replace(parsed.cell_format, is_lenient=True)
            is_hopeless = np.isnan(parsed.values).all() and is_invalid.sum() > FEW_VALUES
            # A rating in km/kg among those in kmpl has no value that the user could supply.
            unit = parsed.cell_format.unit
            is_inconvertible = _has_word_unit(parsed) and not _CONVERTIBLE_UNIT.fullmatch(unit)
            if is_hopeless or not (parsed.cell_format.is_lenient or is_inconvertible):
                raise self._make_error(column, parsed, "invalid", is_invalid)
            name, expected = quote_cell(column.name), _describe_values(parsed)
            self.add_warning(f"In column {name}, cells that are not {expected} are missing.")
        if (is_infinite := np.isinf(parsed.values)).any():
            raise self._make_error(column, parsed, "invalid", is_infinite)
        if parsed.ambiguity:
            cause, mask = parsed.ambiguity
            if (is_ambiguous := mask & ~np.isnan(parsed.values)).any():
                raise self._make_error(column, parsed, cause, is_ambiguous)

    def _resolve_convention(self, column: CellColumn, parsed: ParsedCells) -> str:
        """Return the convention that the cells leave open, or "" if it is not needed."""
        alternatives = CONVENTIONS[parsed.kind]
        candidates = self.stated_conventions.intersection(alternatives)
        candidates = candidates or self.observed_conventions.intersection(alternatives)
        values, other_values = parsed.candidates
        has_conflict = (values != other_values) & ~(np.isnan(values) & np.isnan(other_values))
        if not has_conflict.any():
            return candidates.pop() if len(candidates) == 1 else ""
        if not candidates:
            # By default 1.234 and $1,234 have a decimal point. 1,234 has no default.
            _, text = column.find_first_cell(has_conflict)
            has_default = parsed.cell_format.unit in _DECIMAL_POINT_CURRENCIES
            has_default |= self.assumes_decimal_point and "." in text
            convention = parsed.cell_format.convention or ("." if has_default else "")
            if convention in alternatives and not (convention == "." and self._has_comma_codes):
                return convention
        if len(candidates) != 1:
            raise self._make_error(column, parsed, parsed.kind, has_conflict)
        return candidates.pop()

    def _make_error(
        self, column: CellColumn, parsed: ParsedCells, cause: str, mask: np.ndarray
    ) -> RowError:
        """Return the error for the first cell in `mask`, which is ambiguous or invalid."""
        row, text = column.find_first_cell(mask)
        subject = f"Column {quote_cell(column.name)}"
        remedy = self.describe_remedy(cause, column.name, parsed.kind, text)
        if cause in _QUESTIONS:
            problem = f": nothing shows whether {quote_cell(text)} {_QUESTIONS[cause]}"
            return RowError(f"{subject}, row", row, f"{problem}. {remedy}.")
        expected = _describe_values(parsed)
        if np.isinf(parsed.values[mask]).any():
            expected = f"finite {expected}"
        elif expected == "numbers" and parse_number(text).unit:
            expected += " without a unit"
        count = f", the first of {mask.sum():,} such cells" if mask.sum() > 1 else ""
        problem = f" has {quote_cell(text)}{count}"
        return RowError(f"{subject} must hold {expected}, but row", row, f"{problem}. {remedy}.")


def _describe_values(parsed: ParsedCells) -> str:
    unit = parsed.cell_format.unit
    return f"{parsed.kind}s in {quote_cell(unit)}" if unit else f"{parsed.kind}s"


def _count_distinct_values(parsed: ParsedCells) -> int:
    return len(np.unique(parsed.values[~np.isnan(parsed.values)]))


def _has_word_unit(parsed: ParsedCells) -> bool:
    unit = parsed.cell_format.unit
    return unit not in ("", "%") and ":" not in unit and not is_currency(unit)


def _are_codes(column: CellColumn, parsed: ParsedCells) -> bool:
    """Return whether the invalid cells are too varied for mistakes, or are codes among integers."""
    texts = column.cells.filter(parsed.is_invalid).unique()
    is_varied = (
        len(texts) > 2 * FEW_VALUES and parsed.is_invalid.sum() > parsed.is_present.sum() / 10
    )
    has_integers = parsed.kind == "number" and not (parsed.values % 1 > 0).any()
    has_code = has_integers and pc.any(pc.match_substring_regex(texts, _ALPHANUMERIC_CODE)).as_py()
    return is_varied or has_code


def _are_labels(column: CellColumn, parsed: ParsedCells) -> bool:
    """Return whether a few numbers with a unit are labels, as 2WD or 4WD are."""
    if column.cells.type != pa.string() or not _has_word_unit(parsed):
        return False
    _, text = column.find_first_cell(~np.isnan(parsed.values))
    is_label = parsed.is_invalid.any() or (text[0].isdigit() and text.replace(".", "").isalnum())
    return bool(is_label) and _count_distinct_values(parsed) <= FEW_VALUES


def _may_be_lists(cells: pa.Array) -> bool:
    """Return whether `cells` such as 2,3 may be two different answers from one set of choices."""
    if not match_all(cells, _SMALL_INTEGER_PAIR):
        return False
    answer_lists = [text.strip().split(",") for text in factorize_cells(cells)[0]]
    pairs = [answers for answers in answer_lists if len(answers) == 2]
    first_answers = {answers[0] for answers in answer_lists}
    second_answers = {second for _, second in pairs}
    return (
        second_answers != {"5"}  # those are halves
        and 2 * len(second_answers & first_answers) >= max(len(second_answers), 1)
        and all(first != second for first, second in pairs)
    )

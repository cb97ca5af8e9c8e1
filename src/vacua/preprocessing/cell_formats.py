"""A column's cells as numbers or dates: its unit, its time zone, and the conventions that fit."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from vacua.preprocessing import cell_parsing
from vacua.preprocessing.cell_parsing import ONE_COLON_UNIT, TWO_COLON_UNIT, CellValue
from vacua.preprocessing.cells import cast_iso_dates, cast_numbers, factorize_cells
from vacua.preprocessing.spellings import MISSING_NUMBER_SPELLINGS

CONVENTIONS = {"number": (".", ","), "date": ("day", "month")}
_BOOLEANS = {"true": CellValue(1.0, 1.0, "true/false"), "false": CellValue(0.0, 0.0, "true/false")}
_UNITS_BY_CLOCK = {"h:mm": "hours, from h:mm", "m:ss": "minutes, from m:ss"}
# The seconds in each unit of time, if a time with one colon is h:mm and if it is m:ss.
_SECONDS_BY_UNIT = {"seconds": (1, 1), ONE_COLON_UNIT: (3600, 60), TWO_COLON_UNIT: (3600, 3600)}
_SECONDS_BY_UNIT |= {_UNITS_BY_CLOCK["h:mm"]: (3600, 3600), _UNITS_BY_CLOCK["m:ss"]: (60, 60)}
_CELL_VALUE_DTYPE = np.dtype(list(zip(CellValue._fields, "ddOd??", strict=True)))
_MICROSECONDS_PER_HOUR = 3.6e9


@dataclass(frozen=True)
class CellFormat:
    """How the text cells of one column are parsed, as training has shown.

    Attributes:
        unit: The unit of its numbers, or "".
        convention: The decimal mark or the date order that decides an ambiguous cell, or "".
        time_zone: The zone whose local time its dates are in: a name, an offset such as "+01:00",
            or "" if they have none. Only "UTC" accepts dates both with and without a zone.
        first_year: The first year that a two-digit year may mean.
        last_year: The last such year. By default 40 to 68 are ambiguous, as years of birth.
        missing: Further spellings of a missing value.
        is_lenient: Whether a cell that cannot be parsed is a missing value, and not an error.
    """

    unit: str = ""
    convention: str = ""
    time_zone: str = "UTC"
    first_year: int = 1969
    last_year: int = 2039
    missing: tuple[str, ...] = ()
    is_lenient: bool = False

    @cached_property
    def missing_spellings(self) -> frozenset[str]:
        """All lowercase spellings of a missing number or date. A unit without a number is one."""
        texts = (*self.missing, self.unit)
        return MISSING_NUMBER_SPELLINGS.union(text.strip().lower() for text in texts)

    def with_years_around(self, years: np.ndarray) -> CellFormat:
        """Return the format whose two-digit years lie near these `years`, if there are any.

        They extend a third of the way to the same years in the next and in the last century.
        """
        if not len(years):
            return self
        margin = max(100 - np.ptp(years), 0) // 3
        first_year, last_year = int(years.min() - margin), int(years.max() + margin)
        return replace(self, first_year=first_year, last_year=last_year)


DEFAULT_FORMAT = CellFormat()


@dataclass
class ParsedCells:
    """A column's values under each of the two `CONVENTIONS` of its kind.

    Attributes:
        kind: "number", or "date" for microseconds since 1970 in the format's time zone.
        cell_format: The column's format, with any unit or time zone that was inferred.
        candidates: The values (2, cells), with NaN for a cell that is missing or invalid.
        is_present: The cells that are not missing.
        ambiguity: The cause and the mask of any cells that lack a clock format, a century or a
            time zone.
        convention: The convention that parses more cells than the other, or "".
        values: The row of `candidates` for that convention, or else the first.
    """

    kind: Literal["number", "date"]
    cell_format: CellFormat
    candidates: np.ndarray
    is_present: np.ndarray
    ambiguity: tuple[str, np.ndarray] | None = None

    def __post_init__(self) -> None:
        self.select_convention(_find_best_convention(self.candidates, CONVENTIONS[self.kind]))

    def select_convention(self, convention: str) -> None:
        """Set `convention`, which may be "", and the `values` that it gives."""
        self.convention = convention
        self.values = self.candidates[int(convention == CONVENTIONS[self.kind][1])]

    @property
    def is_invalid(self) -> np.ndarray:
        """The cells that are present, but could not be parsed."""
        return self.is_present & np.isnan(self.values)


def _find_best_convention(candidates: np.ndarray, conventions: tuple[str, str]) -> str:
    """Return the one of two `conventions` whose row of `candidates` has fewer NaN, or ""."""
    first_count, second_count = map(np.count_nonzero, np.isnan(candidates))
    return "" if first_count == second_count else conventions[int(second_count < first_count)]


def _parse_texts(
    cells: pa.Array, missing: Container[str], parse_text: Callable[[str], CellValue]
) -> np.ndarray:
    """Return a record with the fields of `CellValue` for each cell. Each text is parsed once."""
    texts, indices = factorize_cells(cells)
    values = [
        cell_parsing.MISSING if text.lower() in missing else parse_text(text)
        for text in map(str.strip, texts)
    ]
    return np.array(values, _CELL_VALUE_DTYPE)[indices]


def _parse_quantity(text: str) -> CellValue:
    parse_text = cell_parsing.parse_time if ":" in text else cell_parsing.parse_number
    return _BOOLEANS.get(text.lower()) or parse_text(text)


def is_currency(unit: str) -> bool:
    """Return whether `unit` ends with a currency symbol."""
    return bool(unit) and unicodedata.category(unit[-1]) == "Sc"


def parse_numbers(
    cells: pa.Array, cell_format: CellFormat, infers_unit: bool, stated: Container[str] = ()
) -> ParsedCells:
    """Parse numbers with a decimal point or comma, thousands marks and one unit, or times.

    Args:
        cells: A column of any Arrow type.
        cell_format: The column's format. A number in another unit is invalid.
        infers_unit: Whether the format takes the most frequent unit of the cells.
        stated: The conventions that the user has named, of which a clock format applies here.
    """
    is_duration = pa.types.is_duration(cells.type)
    if is_duration and infers_unit:
        cell_format = replace(cell_format, unit="seconds")
    # The text 45 could be 45% or 4500%, but a spreadsheet's numeric 0.45 is unambiguous.
    is_percentage = cell_format.unit == "%" and cells.type == pa.string()
    needs_units = is_percentage or (is_duration and ":" in cell_format.unit)
    missing = cell_format.missing_spellings
    if not needs_units and (values := cast_numbers(cells, missing)) is not None:
        return ParsedCells("number", cell_format, values, ~np.isnan(values).all(axis=0))

    numbers = _parse_texts(cells, missing, _parse_quantity)
    values = np.array([numbers["first"], numbers["second"]])
    unit_counts = Counter(numbers["unit"][~np.isnan(values).all(axis=0)])
    units = sorted(unit_counts, key=unit_counts.__getitem__, reverse=True) or [""]
    unit = units[0] if infers_unit else cell_format.unit
    if ":" in units[0] and unit in _SECONDS_BY_UNIT:
        return _convert_times(numbers, cell_format, stated)
    unit = unit or next(filter(is_currency, units), "")  # it is often typed in only some cells
    accepted_units = [unit]
    if is_currency(unit) or not (infers_unit or cell_format.is_lenient or is_percentage):
        accepted_units += ["", _BOOLEANS["true"].unit]
    for other_unit in set(units).difference(accepted_units):
        values[:, numbers["unit"] == other_unit] = np.nan
    cell_format = replace(cell_format, unit=unit) if infers_unit else cell_format
    return ParsedCells("number", cell_format, values, numbers["is_present"])


def _convert_times(
    times: np.ndarray, cell_format: CellFormat, stated: Container[str]
) -> ParsedCells:
    """Return the `times` in the format's unit, or else in hours, or in minutes if they are m:ss.

    Whether 58:30 is h:mm or m:ss is decided by the other cells, then by `stated`, then by the unit.
    It does not matter while every time has the same number of colons.
    """
    has_two_colons = times["unit"] == TWO_COLON_UNIT
    is_time = has_two_colons | (times["unit"] == ONE_COLON_UNIT)
    seconds = np.where(is_time, [times["first"], times["second"]], np.nan)
    clock_formats = [_find_best_convention(seconds, ("h:mm", "m:ss"))]
    clock_formats += [clock for clock in _UNITS_BY_CLOCK if clock in stated]
    clock_formats += [clock for clock, unit in _UNITS_BY_CLOCK.items() if unit == cell_format.unit]
    clock = next(filter(None, clock_formats), "")
    default_unit = TWO_COLON_UNIT if has_two_colons.any() else ONE_COLON_UNIT
    unit = cell_format.unit or _UNITS_BY_CLOCK.get(clock, default_unit)
    as_h_mm, as_m_ss = (seconds.T / _SECONDS_BY_UNIT[unit]).T
    values = np.tile(as_m_ss if clock == "m:ss" else as_h_mm, (2, 1))
    ambiguity = None if clock else ("clock", as_h_mm != as_m_ss)
    cell_format = replace(cell_format, unit=unit)
    return ParsedCells("number", cell_format, values, times["is_present"], ambiguity)


def parse_dates(cells: pa.Array, cell_format: CellFormat, infers_zone: bool) -> ParsedCells:
    """Parse `cells` of any Arrow type as dates in local time.

    That is in the zone of `cell_format`, or with `infers_zone` in the zone that the cells have.
    """
    missing = cell_format.missing_spellings
    cells = cast_iso_dates(cells, missing)
    zone = getattr(cells.type, "tz", None)
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        dates = np.zeros(len(cells), _CELL_VALUE_DTYPE)
        utc = count_microseconds(np.asarray(cells))
        dates["first"] = dates["second"] = _convert_from_utc(utc, zone or "UTC")
        dates["utc_offset"] = dates["first"] - utc if zone else np.nan
        dates["is_present"] = ~np.isnan(utc)
    else:
        years = range(cell_format.first_year, cell_format.last_year + 1)
        dates = _parse_texts(cells, missing, partial(cell_parsing.parse_date, years=years))

    offsets = dates["utc_offset"]
    is_aware = ~np.isnan(offsets)
    if infers_zone:
        cell_format = replace(cell_format, time_zone=zone or _name_offset(offsets[is_aware]))
    zone = cell_format.time_zone
    candidates = np.array([dates["first"], dates["second"]])
    if zone and is_aware.any():
        # An offset names no zone, so one that is within an hour of it is daylight saving time.
        tolerance = _MICROSECONDS_PER_HOUR if zone[0] in "+-" else 0
        for values in candidates:
            local = _convert_from_utc(values - np.nan_to_num(offsets), zone)
            values[:] = np.where(np.abs(local - values) <= tolerance, values, local)
    ambiguity = ("no zone", ~is_aware) if zone else ("zone", is_aware)
    if zone == "UTC" or dates["has_unknown_century"].any():
        ambiguity = "century", dates["has_unknown_century"]
    return ParsedCells("date", cell_format, candidates, dates["is_present"], ambiguity)


def count_microseconds(dates: np.ndarray) -> np.ndarray:
    """Return the datetime64 `dates` in microseconds since 1970, with NaN for a missing one."""
    return (dates.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "us")


def _convert_from_utc(microseconds: np.ndarray, zone: str) -> np.ndarray:
    if zone == "UTC":
        return microseconds
    dates = pd.DatetimeIndex(microseconds.astype("datetime64[us]"), tz="UTC")
    return count_microseconds(dates.tz_convert(zone).tz_localize(None).to_numpy())


def _name_offset(offsets: np.ndarray) -> str:
    """Return the zone for timestamps with these UTC `offsets`: the largest, or "" for none."""
    if not offsets.any():
        return "UTC" if len(offsets) else ""
    offset = max(np.unique(offsets), key=abs)
    hours, minutes = divmod(round(abs(offset) / 60e6), 60)
    return f"{'-' if offset < 0 else '+'}{hours:02}:{minutes:02}"

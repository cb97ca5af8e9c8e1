"""An input column, and its values as floats: numbers, days since 1970, or category codes."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from vacua.preprocessing import spellings
from vacua.preprocessing.categories import (
    MISSING_CODE,
    CategoryIndex,
    Normalization,
    format_category,
)
from vacua.preprocessing.categories import UNSEEN_CODE as UNSEEN_CODE
from vacua.preprocessing.cell_formats import DEFAULT_FORMAT, CellFormat, count_microseconds
from vacua.preprocessing.cells import factorize_cells, format_cell, match_all
from vacua.preprocessing.column_parsing import FEW_VALUES, CellColumn, ColumnParser, quote_cell
from vacua.preprocessing.errors import refuse_surrogates

type ColumnKind = Literal["number", "date", "text", "empty"]
type ColumnValues = pd.Series | np.ndarray

_NUMERIC_INFERRED_DTYPES = {"integer", "floating", "mixed-integer-float", "decimal", "boolean"}
_FLOAT_CASTABLE_TYPES = {float, int, bool, np.float64, np.int64, type(None)}
_MAX_CODES_WITHOUT_WARNING = 50
_MICROSECONDS_PER_DAY = 86_400e6


@dataclass(frozen=True)
class Column:
    """The name and type of an input column.

    Attributes:
        name: The column's name.
        kind: "number", "date", "text" or "empty". An empty column had no value in training, so it
            is parsed as missing whatever it holds later.
        categories: For a text column, the categories seen in training.
        cell_format: How its cells are parsed.
        normalization: What the spellings of one category may differ in.
        is_ordered: Whether the training categories are the levels of an ordered categorical.
    """

    name: str
    kind: ColumnKind
    categories: tuple[str, ...] = ()
    cell_format: CellFormat = DEFAULT_FORMAT
    normalization: Normalization = "none"
    is_ordered: bool = False

    @classmethod
    def from_values(cls, name: str, values: pd.Series) -> Column:
        """Infer the column `name` from its training `values`, as `infer_columns` does."""
        return infer_columns({name: values}, has_decimal_point=False)[name]

    @cached_property
    def category_index(self) -> CategoryIndex:
        """The map from a cell to its category code."""
        return CategoryIndex(self.categories, self.normalization, self.cell_format.missing)

    def parse_values(self, values: ColumnValues) -> np.ndarray:
        """Return one float for each of the `values`, with NaN for a missing number or date.

        Raises:
            ValueError: If a value is not of the column's kind, or is ambiguous.
        """
        if self.kind == "empty":
            return np.full(len(values), np.nan)
        if self.kind == "text":
            indices, unique_values = factorize_values(self.name, values)
            codes = map(self.category_index.get_code, unique_values)
            return np.array([*codes, MISSING_CODE], float)[indices]
        if self.kind == "number" and not self.cell_format.missing and is_castable_to_float(values):
            return np.array(values if isinstance(values, np.ndarray) else values.to_numpy(), float)
        if self.kind == "date" and (dates := self._get_local_dates(values)) is not None:
            return count_microseconds(dates) / _MICROSECONDS_PER_DAY
        cells = convert_to_cells(self.name, values)
        column = CellColumn(self.name, cells, range(len(cells)), self.kind, self.cell_format)
        parser = ColumnParser()
        parsed = parser.parse_columns([column])[self.name].values
        for message in parser.warnings:
            warnings.warn(message, stacklevel=2)
        return parsed / _MICROSECONDS_PER_DAY if self.kind == "date" else parsed

    def _get_local_dates(self, values: ColumnValues) -> np.ndarray | None:
        """Return `values` as datetime64 if they are in the column's time zone already, or None."""
        zone = self.cell_format.time_zone
        zones = ("", "UTC") if zone == "UTC" else (zone,)
        if isinstance(values.dtype, np.dtype) and values.dtype.kind == "M":
            return np.asarray(values) if "" in zones else None
        if values.dtype == object and all(
            type(value) is pd.Timestamp and str(value.tz or "") in zones for value in values
        ):
            local_times = [value.tz_localize(None) if value.tz else value for value in values]
            return np.array([value.to_datetime64() for value in local_times], "datetime64[us]")
        return None


def infer_columns(
    values_by_name: Mapping[str, pd.Series], has_decimal_point: bool
) -> dict[str, Column]:
    """Infer the kind and the format of each column of a frame, and warn of uncertain inferences.

    Text is parsed as the command line parses it, except where `pandas.read_csv` would not have left
    it as text: strings of digits and "NA" are then categories. A categorical is taken literally.

    Args:
        values_by_name: The training values of each column.
        has_decimal_point: Whether other columns have fractions, so that 1,234 is an integer.

    Raises:
        ValueError: If a column is ambiguous, or has a stray word among numbers or dates.
    """
    parser = ColumnParser(observed_conventions={"."} if has_decimal_point else set())
    columns = {}
    cell_columns = []
    for name, values in values_by_name.items():
        inferred_dtype = pd.api.types.infer_dtype(values)
        if not pd.notna(values.array).any():
            columns[name] = Column(name, "empty")
        elif inferred_dtype == "complex":
            raise ValueError(f"Complex data not supported, in column {name!r}.")
        elif inferred_dtype in _NUMERIC_INFERRED_DTYPES:
            columns[name] = Column(name, "number")
        elif isinstance(values.dtype, pd.CategoricalDtype):
            columns[name] = _infer_categorical(name, values)
        else:
            cells = convert_to_cells(name, values)
            if _are_numeric_codes(name, cells, parser):
                columns[name] = _infer_categorical(name, values)
            else:
                cell_columns.append(CellColumn(name, cells, range(len(cells))))
    parsed_columns = parser.parse_columns(cell_columns)
    for name, cells, *_ in cell_columns:
        if parsed := parsed_columns.get(name):
            columns[name] = Column(name, parsed.kind, cell_format=parsed.cell_format)
        else:
            columns[name] = infer_text_column(name, cells, parser, literals=["NA"])
    for message in parser.warnings:
        warnings.warn(message, stacklevel=2)
    return columns


def infer_text_column(
    name: str,
    cells: pa.Array,
    parser: ColumnParser,
    match_case: bool | None = None,
    literals: Sequence[str] = (),
) -> Column:
    """Return a text column with the most frequent spelling of each category.

    Args:
        name: The column's name.
        cells: Its cells.
        parser: Has the further spellings of a missing value, and takes the warnings.
        match_case: Whether letter case distinguishes categories. With None, it does in codes.
        literals: Spellings of a missing value that are categories here.
    """
    texts, indices = factorize_cells(cells)
    counts = spellings.count_spellings(
        texts, np.bincount(indices).tolist(), parser.missing, literals
    )
    subject = f"In column {quote_cell(name)}"
    if respellings := {} if match_case else spellings.find_respellings(counts):
        match_case = match_case is None and not spellings.is_case_accidental(respellings)
        example = " and ".join(map(quote_cell, next(iter(respellings.items()))))
        cause = "kept apart" if match_case else "merged"
        remedy = parser.describe_remedy(cause, name, "text", "")
        parser.add_warning(f"{subject}, spellings such as {example} are {cause}. {remedy}.")
    if "Na" in counts and "NA" in texts and "NA" not in counts:
        parser.add_warning(f"{subject}, 'NA' is missing and 'Na' is not.")
    categories = spellings.sort_categories(counts.keys() - (() if match_case else respellings))
    cell_format = CellFormat(missing=tuple(parser.missing))
    normalization = "spacing" if match_case else "case"
    return Column(name, "text" if categories else "empty", categories, cell_format, normalization)


def _infer_categorical(name: str, values: pd.Series) -> Column:
    """Return a text column whose categories are the `values` as they are spelled."""
    if isinstance(values.dtype, pd.CategoricalDtype) and values.dtype.ordered:
        levels = dict.fromkeys(map(format_category, values.dtype.categories))
        return Column(name, "text", tuple(levels), is_ordered=True)
    labels = map(format_category, factorize_values(name, values)[1])
    return Column(name, "text", spellings.sort_categories(labels))


def _are_numeric_codes(name: str, cells: pa.Array, parser: ColumnParser) -> bool:
    """Return whether `cells` are strings of digits, or a few versions such as "1.10"."""
    if cells.type != pa.string() or not match_all(cells, r"^-?\d+(?:\.\d+)?$", missing=()):
        return False
    distinct_count = len(cells.unique())
    if distinct_count > FEW_VALUES and not match_all(cells, r"^-?\d+$"):
        return False
    if distinct_count > _MAX_CODES_WITHOUT_WARNING:
        parser.add_warning(
            f"Column {name!r} is text that reads as integers, and is used as categories. "
            "Convert it with pandas.to_numeric, or give it the category dtype if that is meant."
        )
    return True


def convert_to_cells(name: str, values: ColumnValues) -> pa.Array:
    """Return `values` as Arrow numbers, dates or durations if they have one type, or as text.

    Raises:
        ValueError: If a string has a lone surrogate, which Arrow cannot hold.
    """
    with refuse_surrogates(f"Column {name!r}"):
        return _convert_to_arrow(name, values)


def _convert_to_arrow(name: str, values: ColumnValues) -> pa.Array:
    if values.dtype == object and all(type(value) is str for value in values):
        return pa.array(values.tolist(), pa.string())
    series = pd.Series(values).infer_objects()
    if isinstance(series.dtype, pd.PeriodDtype):
        series = series.dt.to_timestamp()
    if pd.api.types.infer_dtype(series) in _NUMERIC_INFERRED_DTYPES:
        return pa.array(series.to_numpy(float, na_value=np.nan))
    if series.dtype.kind in "mMU" or isinstance(series.dtype, pd.StringDtype):
        cells = pa.chunked_array(pa.array(series)).combine_chunks()
        return cells if series.dtype.kind in "mM" else cells.cast(pa.string())
    indices, unique_values = factorize_values(name, series)
    texts = pa.array(map(format_cell, unique_values), pa.string())
    return texts.take(pa.array(indices, mask=indices < 0))


def factorize_values(name: str, values: ColumnValues) -> tuple[np.ndarray, list[Any]]:
    """Return each value's index among the unique `values` (−1 if missing), and the unique values.

    `name` is the column's name, for the TypeError that an unhashable value raises.
    """
    is_string_series = isinstance(values, pd.Series) and isinstance(values.dtype, pd.StringDtype)
    try:
        indices, unique_values = pd.factorize(values.array if is_string_series else values)
    except TypeError as error:
        raise TypeError(f"Column {name!r} must hold numbers, dates or text: {error}") from None
    if isinstance(unique_values, np.ndarray):
        return indices, list(unique_values)
    return indices, unique_values.tolist()


def is_castable_to_float(values: ColumnValues) -> bool:
    """Return whether NumPy's cast to float parses all of the `values` correctly."""
    if not isinstance(values.dtype, np.dtype):
        return False
    if values.dtype == object:
        cells = np.asarray(values).ravel("K").tolist()
        return _FLOAT_CASTABLE_TYPES.issuperset(map(type, cells))
    return values.dtype.kind in "biuf"

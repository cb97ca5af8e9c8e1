"""Detection of columns that would mislead a model: identifiers, mistyped columns and leakage."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa

from vacua.io.strings import format_option
from vacua.preprocessing.cells import factorize_cells
from vacua.preprocessing.text import UNSPACED_LETTERS, find_amount_units, is_free_text

_ZERO_PADDED = re.compile(r"0\d{2,}")
_WORD = re.compile(rf"[\u3040-\u9fff]{{1,2}}|[{UNSPACED_LETTERS}]{{1,6}}|\S+")
_FRACTIONAL_NUMBER = re.compile(r"\s*-?\d*[.,](?!\d{3}\s*$)\d*[1-9]\d*\s*|\s*-?0[.,]\d+\s*")

# Words in column names.
_DATE_WORDS = {"date", "datum", "timestamp", "datetime", "dob", "when"}
_IDENTIFIER_WORDS = {
    "id",
    "uuid",
    "guid",
    "identifier",
    "ssn",
    "isbn",
    "rowid",
    "userid",
    "customerid",
}
_COUNTER_WORDS = {"no", "nr", "num", "number", "key", "code", "index", "row", "serial", "ref"}
_CONTACT_WORDS = {"phone", "mobile", "account", "passport"}
# Such a column may count up by one and still be a measurement.
_AXIS_WORDS = {"x", "t", "time", "year", "month", "week", "day", "hour", "minute", "second", "step"}
_AXIS_WORDS |= {"age", "dose", "depth", "distance", "position", "temperature", "cycle"}

_SERIAL_DATE_OF_2000 = 36_526  # 1 January 2000, as a spreadsheet counts days
_DAYS_PER_DECADE = 3653
_MAX_LEAKAGE_ROWS = 5000
_MAX_LEAKAGE_RATIO = 0.02


def has_identifier_name(name: str, cells: pa.Array) -> bool:
    """Return whether `name` is such as id or CustomerID, and `cells` has several non-fractions."""
    words = _split_name(name)
    if _IDENTIFIER_WORDS.isdisjoint([*words[:1], *words[-1:]]):
        return False
    texts, _ = factorize_cells(cells)
    # An inner diameter or a drain current is also called ID.
    has_fractions = any(map(_FRACTIONAL_NUMBER.fullmatch, texts[:50]))
    return len(texts) > 2 and not has_fractions


def is_prose(values: np.ndarray) -> bool:
    """Return whether `values` are mostly distinct texts of recurring words, longer than names."""
    if values.dtype != object:
        return False
    present_values = values[pd.notna(values)]
    texts = pd.unique(present_values)
    if not _is_mostly_distinct(len(texts), len(present_values)):
        return False
    mean_word_count = np.mean([len(_WORD.findall(text)) for text in texts[:2000]])
    return bool(mean_word_count >= 2.5) and is_free_text(texts.tolist())


def is_identifier(name: str, values: np.ndarray) -> bool:
    """Return whether the `values` of the column `name` identify rows or entities."""
    present_values = values[pd.notna(values)]
    distinct_count = len(pd.unique(present_values))
    if distinct_count < 10:
        return False
    if values.dtype == object:
        if not _is_mostly_distinct(distinct_count, len(present_values)) or is_prose(values):
            return False
        return not any(find_amount_units(present_values.tolist()))  # as in 12 kg beside 300 g
    are_integers = values.dtype == float and (present_values % 1 == 0).all()
    if not are_integers or distinct_count < len(present_values):
        return False
    words = _split_name(name)
    if (_COUNTER_WORDS | _CONTACT_WORDS).intersection(words[-1:]):
        return True
    minimum = present_values.min()
    starts_like_counter = minimum in (0, 1, 101, 1000, 1001) or minimum >= 10_000
    is_nearly_consecutive = np.ptp(present_values) < 1.1 * distinct_count
    return bool(starts_like_counter and is_nearly_consecutive and _AXIS_WORDS.isdisjoint(words))


def describe_suspect_numbers(name: str, values: np.ndarray, cells: pa.Array) -> str | None:
    """Return a warning if a numeric column may hold dates or codes, and otherwise None.

    Args:
        name: The column's name.
        values: Its parsed values.
        cells: Its cells as the file has them.

    Returns:
        The end of the sentence "Column … is read as numbers, but …", without the period.
    """
    if values.dtype != float:
        return None
    minimum = np.nanmin(values)
    maximum = np.nanmax(values)
    if 1900_01_01 <= minimum <= maximum <= 2100_12_31:
        digits = values[~np.isnan(values)][:100].astype(int).astype(str)
        if pd.to_datetime(digits, format="%Y%m%d", errors="coerce").notna().all():
            return f"may hold dates such as 20240131. If so, pass {format_option('date', name)}"
    is_one_recent_decade = (
        _SERIAL_DATE_OF_2000 < minimum < maximum < min(minimum + _DAYS_PER_DECADE, 51_000)
    )
    has_date_name = not _DATE_WORDS.isdisjoint(_split_name(name))
    if is_one_recent_decade or (has_date_name and 10_000 < minimum <= maximum < 60_000):
        return "may hold a spreadsheet's day numbers. If so, format it as dates and save it again"
    if any(_ZERO_PADDED.fullmatch(str(cell)) for cell in cells[:200].to_pylist()):
        return f"has leading zeros. If they are codes, pass {format_option('text', name)}"
    return None


def find_leaky_columns(columns: Mapping[str, np.ndarray], target: np.ndarray) -> list[str]:
    """Return the names of the `columns` that alone almost determine the `target`.

    When the rows are sorted by such a column, each has nearly the target of the one before it. The
    squared differences of rank, or the changes of class, are under 2% of those in a random order.
    """
    labeled_rows = np.flatnonzero(pd.notna(target))
    rows = np.random.default_rng(0).permutation(labeled_rows)[:_MAX_LEAKAGE_ROWS]
    y = pd.Series(target[rows])
    is_classification = target.dtype == object
    if is_classification:
        target_codes, _ = pd.factorize(y)
        random_roughness = 1 - ((np.bincount(target_codes) / len(rows)) ** 2).sum()
        min_roughness = target_codes.max() / len(rows)  # the class must change between classes
    else:
        target_codes = y.rank().to_numpy()
        random_roughness = 2 * target_codes.var()
        min_roughness = 0.0
    if len(rows) < 20 or min_roughness > 0.25 * random_roughness:
        return []
    leaky_names = []
    for name, values in columns.items():
        x = pd.factorize(values[rows])[0] if values.dtype == object else values[rows]
        differences = np.diff(target_codes[np.argsort(x, kind="stable")])
        roughness = np.mean(differences != 0 if is_classification else differences**2)
        if roughness < _MAX_LEAKAGE_RATIO * random_roughness + min_roughness:
            leaky_names.append(name)
    return leaky_names


def _split_name(name: str) -> list[str]:
    """Return the lowercase words of a name in snake case, camel case or plain words."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced_name.casefold())


def _is_mostly_distinct(distinct_count: int, row_count: int) -> bool:
    return distinct_count > 0.8 * row_count or (
        distinct_count > 100 and distinct_count > 0.5 * row_count
    )

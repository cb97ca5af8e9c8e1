"""The grammar of one text cell as a number, a time or a date, under either of two conventions."""

import re
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache
from math import nan
from typing import NamedTuple

from vacua.preprocessing.spellings import normalize_text


def _compile_number_pattern(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    groups = "|".join(rf"(?:[{mark}]\d{{3}})+" for mark in (thousands_mark, " ", "'"))
    indian_form = r"|[1-9]\d?(?:,\d\d)+,\d{3}" if thousands_mark == "," else ""  # 12,34,567
    integer = rf"(?:\d+|[1-9]\d{{0,2}}(?:{groups}){indian_form})"
    mantissa = rf"(?:{integer}(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+)"
    return re.compile(rf"^[-+]?{mantissa}(?:[eE][-+]?\d+)?$")


NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}
_FROM_DECIMAL_POINT = str.maketrans("", "", ", '")
_FROM_DECIMAL_COMMA = str.maketrans(",", ".", ". '")
_NUMBER_WITH_UNIT = re.compile(
    r"'?(?P<parenthesis>\()?(?P<leading_sign>[-+−])?"
    r"(?P<prefix>[A-Z]{0,2}\$|[¢-¥₠-₿]|EUR|USD|GBP|CHF|JPY|CNY|INR|CAD|AUD|kr\.?|Rs\.?)?"
    r" ?(?P<inner_sign>[-+−]|(?P<inner_parenthesis>\())?"
    r"(?P<digits>[.,]?[0-9](?:[0-9., '’]*[0-9])?(?:[eE][-+]?[0-9]+)?)\.?(?P<trailing_sign>-$)?"
    r"(?(inner_parenthesis)\))"
    r" ?(?P<suffix>[%$¢-¥₠-₿]|[°℃℉]\w?|[^\W\d_][^\s\d()+,.@-]{0,9})?(?(parenthesis)\))"
)
_INFINITY = re.compile(r"(?i)[-+]?inf(?:inity)?")

_TIME_PATTERN = re.compile(
    r"(?i)'?(?:(?P<days>-?\d{1,9}) days?,? \+?)?(?P<minus>-)?(?P<first>\d{1,9}):(?P<second>[0-5]\d)"
    r"(?::(?P<third>[0-5]\d))?(?:[.,](?P<fraction>\d+))?\s?(?P<meridiem>[ap]m)?"
    r"(?(third)(?:Z|[-+]\d\d:\d\d)?)"  # a time of day stays in its local time
)
# The `CellValue.unit` of a time. As a column's unit, each says what training has shown.
ONE_COLON_UNIT = "h:mm or m:ss"
TWO_COLON_UNIT = "hours, from h:mm:ss"

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:n]: i + 1 for i, name in enumerate(_MONTHS.split()) for n in (3, 4, 9)}
_MONTH_NUMBERS |= {"q1": 1, "q2": 4, "q3": 7, "q4": 10}
_MONTH_NAME = r"(?P<month>[a-z]{3,9})\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>\d\d(?:\d\d)?)"
_DAY_AND_TIME = re.compile(
    r"(?i)(?P<day>[^:]{,31}[\d日])[T, ]+"
    r"(?P<time>(?:[01]?\d|2[0-3]):\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?)"
    r" ?(?P<offset>Z|UTC|GMT|[-+]\d\d(?::?\d\d)?|)"
)
# A group named `order` marks a form whose day and month may be swapped.
_DATE_PATTERNS = [
    re.compile(form, re.IGNORECASE)
    for form in (
        rf"(?P<day>\d\d?)(?P<order>/|-(?=\d\d?-\d{{4}}))(?P<month>\d\d?)(?P=order){_YEAR}",
        r"(?P<year>\d{4})[-/.年](?P<month>\d\d?|[a-z]{3})[-/.月](?P<day>\d\d?)日?",
        r"(?P<year>\d{4})[-/M](?P<month>\d\d)",
        r"(?P<month>\d\d?(?=/)|Q[1-4]|[a-z]{3})[-/ ](?P<year>(?:19|20)\d\d)",
        r"(?P<year>\d{4})[- ]?(?P<month>Q[1-4]|[a-z]{3})",
        rf"(?=\d\d\.\d\d\.|\d+\.\d+\.\d{{4}})(?P<day>\d\d?)\.(?P<month>\d\d?)\.{_YEAR}",
        rf"{_WEEKDAY}{_DAY}[-./ ]+{_MONTH_NAME}[-,/ ]+{_YEAR}",
        r"(?P<day>\d\d)(?P<month>[a-z]{3})(?P<year>\d{4})",
        rf"{_WEEKDAY}{_MONTH_NAME}[- ](?:{_DAY},? )?(?P<year>\d{{4}})",
        r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
    )
]
_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)


class CellValue(NamedTuple):
    """What a cell may mean.

    Attributes:
        first: The value under the first of two conventions, or NaN if the cell is invalid there.
        second: The value under the second convention.
        unit: The unit of a number, or "".
        utc_offset: A timestamp's offset from UTC in microseconds, or NaN if it has none.
        has_unknown_century: Whether a two-digit year could not be expanded.
        is_present: False for a missing value.
    """

    first: float = nan
    second: float = nan
    unit: str = ""
    utc_offset: float = nan
    has_unknown_century: bool = False
    is_present: bool = True


INVALID = CellValue()
MISSING = CellValue(is_present=False)


def parse_number(text: str, allow_trailing_text: bool = False) -> CellValue:
    """Parse `text` such as -$1,200, (12.5) or 1,20 kg, under a decimal point and a comma.

    With `allow_trailing_text`, the number and its unit need only start the text.
    """
    find_match = _NUMBER_WITH_UNIT.match if allow_trailing_text else _NUMBER_WITH_UNIT.fullmatch
    match = find_match(normalize_text(text))
    if not match:
        return CellValue(float(text), float(text)) if _INFINITY.fullmatch(text) else INVALID
    signs = match.group("parenthesis", "leading_sign", "inner_sign", "trailing_sign")
    sign = "".join(filter(None, signs))
    if len(sign) > 1:
        return INVALID
    digits = match["digits"].replace("’", "'")
    unit = (match["prefix"] or "") + (match["suffix"] or "")
    divisor = (1 if sign in "+" else -1) * (100 if unit == "%" else 1)  # spreadsheets store 0.45
    first = digits.translate(_FROM_DECIMAL_POINT) if NUMBER_PATTERNS["."].match(digits) else nan
    second = digits.translate(_FROM_DECIMAL_COMMA) if NUMBER_PATTERNS[","].match(digits) else nan
    return CellValue(float(first) / divisor, float(second) / divisor, unit)


@lru_cache(maxsize=2**14)
def parse_time(text: str) -> CellValue:
    """Parse `text` such as 9:30 or 2 days 03:00:00 in seconds, as h:mm and as m:ss.

    AM or PM rules out m:ss, and a fraction after one colon rules out h:mm.
    """
    match = _TIME_PATTERN.fullmatch(text)
    if not match:
        return INVALID
    sign = -1 if match["minus"] else 1
    first = int(match["first"])
    if match["meridiem"]:
        first = first % 12 + (12 if match["meridiem"].lower() == "pm" else 0)
    minutes = 60 * first + int(match["second"])
    fraction = float(f"0.{match['fraction'] or 0}")
    seconds = sign * (60 * minutes + int(match["third"] or 0) + fraction)
    seconds += 86_400 * int(match["days"] or 0)
    if match["meridiem"] or match["third"] or match["days"]:
        return CellValue(seconds, nan if match["meridiem"] else seconds, TWO_COLON_UNIT)
    seconds_as_m_ss = sign * (minutes + fraction)
    return CellValue(nan if match["fraction"] else seconds, seconds_as_m_ss, ONE_COLON_UNIT)


def parse_date(text: str, years: range) -> CellValue:
    """Parse `text` as microseconds since 1970 in its local time, day first and month first.

    A two-digit year is expanded to the one year among `years` that ends with it.
    """
    if text[4:8:3] == "--" and (date := _parse_iso_date(text)) is not INVALID:
        return date
    text = " ".join(text.split())
    if not (match := _DAY_AND_TIME.fullmatch(text)):
        return _parse_day(text, "", years)
    day = _parse_day(match["day"], match["offset"], years)
    time = (parse_time(match["time"]).first * 1e6 + 0.5) // 1  # `round` is slower
    return CellValue(day.first + time, day.second + time, *day[2:])


@lru_cache(maxsize=2**14)
def _parse_day(text: str, offset: str, years: range) -> CellValue:
    """Parse a date without a time as its midnight, at the UTC `offset` or at none for ""."""
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _DATE_PATTERNS)), None)
    if not match:
        return INVALID
    fields = match.groupdict()
    year = int(match["year"])
    candidates = [year] if len(match["year"]) == 4 else years[(year - years.start) % 100 :: 100]
    year = candidates[0] if candidates else 2000 + year
    month = _MONTH_NUMBERS.get(match["month"].lower(), match["month"])
    day = fields.get("day") or 1
    midnight = "T00:00" + ("Z" if offset.isalpha() else offset)
    date = swapped_date = _parse_iso_date(f"{year:04}-{month:0>2}-{day:0>2}{midnight}")
    if "order" in fields:
        swapped_date = _parse_iso_date(f"{year:04}-{day:0>2}-{month:0>2}{midnight}")
    utc_offset = (swapped_date if date is INVALID else date).utc_offset
    return CellValue(date.first, swapped_date.first, "", utc_offset, len(candidates) != 1)


def _parse_iso_date(text: str) -> CellValue:
    with suppress(ValueError):
        timestamp = datetime.fromisoformat(text)
        offset = timestamp.utcoffset()
        value = (timestamp.replace(tzinfo=None) - _EPOCH) / _MICROSECOND
        return CellValue(value, value, "", nan if offset is None else offset / _MICROSECOND)
    return INVALID

"""The code of each cell among the categories of a text column."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from vacua.preprocessing import spellings
from vacua.preprocessing.spellings import NON_MISSING_SPELLINGS, normalize_key, normalize_text

# What spellings of one category may differ in. "spacing" covers Unicode forms and the spellings of
# a missing value too, and "case" includes "spacing".
type Normalization = Literal["none", "spacing", "case"]

# A known category's code is its index in `Column.categories`. These two codes are negative, so
# they index the last two entries of an array that has an entry for each code.
MISSING_CODE = -1
UNSEEN_CODE = -2

_DECIMAL_LITERAL = re.compile(r"[-+]?[0-9]*\.?[0-9]+")
_INTEGER_LITERAL = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.0+)?")


def format_category(value: object) -> str:
    """Return a category's label. An integer has one label, even if a NaN made it a float."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


@dataclass(frozen=True)
class CategoryIndex:
    """Finds the code of a cell among the `categories`, under a `normalization`.

    `stated_missing` has further spellings of a missing value.
    """

    categories: Sequence[str]
    normalization: Normalization
    stated_missing: Sequence[str]

    def _index_unique_keys(self, get_key: Callable[[str], Any]) -> dict[Any, int]:
        """Return the code for each key that only one category has."""
        keys = list(map(get_key, self.categories))
        key_counts = Counter(keys)
        return {key: code for code, key in enumerate(keys) if key_counts[key] == 1}

    @cached_property
    def _codes_by_label(self) -> dict[str, int]:
        return {category: code for code, category in enumerate(self.categories)}

    @cached_property
    def _codes_by_text(self) -> dict[str, int]:
        return self._index_unique_keys(normalize_text)

    @cached_property
    def _codes_by_key(self) -> dict[str, int]:
        return self._index_unique_keys(normalize_key) if self.normalization == "case" else {}

    @cached_property
    def _codes_by_number(self) -> dict[Decimal | None, int]:
        return self._index_unique_keys(
            lambda label: Decimal(label) if _DECIMAL_LITERAL.fullmatch(label) else None
        )

    def get_code(self, value: Any) -> int:
        """Return the category code of `value`, or MISSING_CODE or UNSEEN_CODE.

        A category is matched by its label, by another spelling, or by the number that it spells:
        pandas reads 01 as 1 or "01", and writes 1 as "1" or "1.0", depending on the other rows.
        Other strings, such as the versions "1.1" and "1.10", are different categories.

        Raises:
            TypeError: If `value` is not hashable.
        """
        label = value
        if type(value) is not str:
            hash(value)
            if pd.isna(value) is True:
                return MISSING_CODE
            label = format_category(value)
        code = self._codes_by_label.get(label)
        if code is None and self.normalization != "none":
            code = self._match_spelling(normalize_text(label))
        if code is not None:
            return code
        if isinstance(value, pd.Timestamp):
            # The name of a Parquet partition directory may spell it with any of these precisions.
            for precision in ("milliseconds", "microseconds", "nanoseconds"):
                code = self._codes_by_label.get(value.isoformat(" ", precision))
                if code is not None:
                    return code
        number_pattern = _INTEGER_LITERAL if isinstance(value, str) else _DECIMAL_LITERAL
        if number_pattern.fullmatch(label):
            return self._codes_by_number.get(Decimal(label), UNSEEN_CODE)
        return UNSEEN_CODE

    def _match_spelling(self, text: str) -> int | None:
        """Return the code of the normalized `text`, or None if it is an unseen category."""
        if text in self._codes_by_text:
            return self._codes_by_text[text]
        key = normalize_key(text)
        code = self._codes_by_key.get(key)
        is_missing = key in spellings.MISSING_SPELLINGS and text not in NON_MISSING_SPELLINGS
        if not (is_missing or key in map(normalize_key, self.stated_missing)):
            return code
        # It is missing unless it respells a category, and NA does not respell Na.
        if code is None or self.categories[code] in NON_MISSING_SPELLINGS:
            return MISSING_CODE
        return code

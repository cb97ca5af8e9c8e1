"""Detection of numbers such as −999 that stand for a missing value."""

import re
from collections.abc import Mapping

import numpy as np

from vacua.io.strings import format_list, format_option

_MIN_OCCURRENCES = 3
_MIN_OTHER_VALUES = 12
_SENTINEL_SPELLING = re.compile(r"-?(?:9{2,}[078]?|8{3,}|7{3,}|32768|32767|65535)|-[1-9]0*")


def check_sentinels(
    inputs: Mapping[str, np.ndarray], targets: Mapping[str, np.ndarray], warnings: list[str]
) -> None:
    """Append to `warnings` a message for each number that may mark missing values.

    Raises:
        ValueError: If one is in both the `targets` and the `inputs`. A model would then be scored
            on predicting the one from the other.
    """
    names_by_sentinel: dict[int, list[str]] = {}
    for name, values in {**targets, **inputs}.items():
        for sentinel in _find_sentinels(values):
            names_by_sentinel.setdefault(sentinel, []).append(name)
    for sentinel, names in names_by_sentinel.items():
        message = (
            f"The value {sentinel} recurs in {format_list(names)}, apart from all other values. If "
            f"it means a missing value, pass {format_option('missing', str(sentinel))}"
        )
        if names[0] not in targets:
            warnings.append(f"{message}.")
        elif names[-1] in targets:
            warnings.append(f"{message} --skip-missing-target.")
        else:
            raise ValueError(
                f"{message} --skip-missing-target. If it is data, pass "
                f"{format_option('number', names[0])}."
            )


def _find_sentinels(values: np.ndarray) -> list[int]:
    """Return the extremes of `values` that are spelled like a sentinel, recur, and stand apart.

    Such a value is the only negative one, or is farther from the others than their range.
    """
    if values.dtype != float:
        return []
    sentinels = []
    for extreme in (np.nanmin(values), np.nanmax(values)):
        if extreme % 1 or not _SENTINEL_SPELLING.fullmatch(f"{extreme:.0f}"):
            continue
        is_extreme = values == extreme
        others = np.unique(values[~is_extreme & ~np.isnan(values)])
        if is_extreme.sum() < _MIN_OCCURRENCES or len(others) < _MIN_OTHER_VALUES:
            continue
        gap = np.abs(others - extreme).min()
        # A scale of integers may start at −1.
        is_only_negative = extreme < 0 <= others[0] and gap > 2 * np.median(np.diff(others))
        if is_only_negative or gap > np.ptp(others):
            sentinels.append(int(extreme))
    return sentinels

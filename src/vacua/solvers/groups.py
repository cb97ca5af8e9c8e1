"""Rows by group."""

import numpy as np


def split_rows_by_group(groups: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each distinct integer in `groups`, all in ascending order."""
    order = np.argsort(groups, kind="stable")
    group_starts = np.flatnonzero(np.diff(groups[order])) + 1
    return np.split(order, group_starts)

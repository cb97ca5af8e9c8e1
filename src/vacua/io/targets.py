"""Checks of a file's target columns: which rows are labeled, and which task the targets imply."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from vacua.io import limits
from vacua.io.strings import format_count, format_option, quote_text
from vacua.preprocessing.cell_parsing import INVALID, parse_number
from vacua.preprocessing.cells import match_all
from vacua.preprocessing.columns import Column
from vacua.preprocessing.errors import RowError

_MAX_SUSPECTED_CLASSES = 20  # an integer target with no more values than this gets a warning


def holds_booleans(cells: pa.Array) -> bool:
    """Return whether `cells` are true and false, which are numbers as inputs but classes here."""
    return match_all(cells, "(?i)^(?:true|false)$")


def find_labeled_rows(
    targets: Mapping[str, np.ndarray],
    row_numbers: np.ndarray,
    warnings: list[str],
    *,
    skip_missing: bool,
    allow_partial: bool,
) -> np.ndarray:
    """Return a mask of the rows to keep.

    Args:
        targets: The values of each target, by name.
        row_numbers: The number of each row in the file.
        warnings: A list to which messages about missing targets are appended.
        skip_missing: Whether to leave out the rows that lack any target.
        allow_partial: Without `skip_missing`, whether one of several targets is enough for a row.

    Raises:
        ValueError: If a target has no values.
        RowError: If a row lacks a target, and neither option covers it.
    """
    missing_masks = {name: pd.isna(values) for name, values in targets.items()}
    has_unlabeled_row = np.all(list(missing_masks.values()), axis=0).any()
    is_kept = np.ones(len(row_numbers), bool)
    for name, is_missing in missing_masks.items():
        if is_missing.all():
            raise ValueError(f"The target {quote_text(name)} has no values.")
        if not is_missing.any():
            continue
        row_count = format_count(int(is_missing.sum()), "row")
        prefix = f"The target {quote_text(name)} is missing in {row_count}, first in row"
        first_row = row_numbers[is_missing.argmax()]
        if skip_missing:
            warnings.append(f"{prefix} {first_row}: left out.")
            is_kept &= ~is_missing
        elif allow_partial and not has_unlabeled_row:
            warnings.append(f"{prefix} {first_row}: used for the others.")
        else:
            raise RowError(prefix, first_row, ". --skip-missing-target leaves such rows out.")
    return is_kept


def require_numeric_targets(specs: Sequence[Column], option: str) -> None:
    """Raise a ValueError if one of the targets `specs` holds classes, which `option` excludes."""
    for spec in specs:
        if spec.kind == "text":
            raise ValueError(
                f"{option} is for regression, but the target {quote_text(spec.name)} is read as "
                "classes."
            )


def infer_task(
    targets: Mapping[str, np.ndarray],
    specs: Mapping[str, Column],
    stated_task: str | None,
    warnings: list[str],
) -> str:
    """Return "classification" for one target of text or of two integers, and else "regression".

    Args:
        targets: The values of each target, by name.
        specs: The spec of each column, by name.
        stated_task: The task that the user has chosen, or None.
        warnings: A list to which a message is appended if the numbers may be class labels.

    Raises:
        ValueError: If the targets suit neither task, or contradict `stated_task`.
    """
    for name, values in targets.items():
        subject = f"The target {quote_text(name)}"
        unique_values = pd.unique(values)
        value_count = len(unique_values)
        if specs[name].kind == "date":
            raise ValueError(f"{subject} holds dates, not numbers or classes.")
        if specs[name].kind == "text":
            example = quote_text(unique_values[0])
            if stated_task == "regression":
                raise ValueError(
                    f"{subject} holds classes such as {example}, but regression needs numbers."
                )
            if len(targets) > 1:
                raise ValueError(
                    f"{subject} holds classes such as {example}, but several targets must be "
                    "numbers."
                )
            if stated_task is None:
                _require_no_stray_word(subject, values)
            if value_count < 2:
                raise ValueError(f"{subject} has one class, {example}.")
            limits.require_within_limit(
                value_count, limits.MAX_CLASSES, subject, "classes", "Merge rare ones."
            )
            return "classification"
        if stated_task is None and len(targets) == 1 and (unique_values % 1 == 0).all():
            if value_count == 2:
                return "classification"
            if 2 < value_count <= _MAX_SUSPECTED_CLASSES:
                warnings.append(
                    f"{subject} takes {value_count} integer values, read as numbers. If they are "
                    "labels, pass --task classification."
                )
    return "regression"


def _require_no_stray_word(subject: str, labels: np.ndarray) -> None:
    """Raise a ValueError if one or two words would turn a target of numbers into classes."""
    counts = pd.Series(labels).value_counts()
    is_word = np.array([parse_number(label) is INVALID for label in counts.index])
    if 0 < counts[is_word].sum() < min(3, counts[~is_word].sum()):
        word = counts.index[is_word][0]
        raise ValueError(
            f"{subject} holds numbers, except for {quote_text(word)}. Correct it, or pass "
            f"{format_option('missing', word)} or --task classification."
        )

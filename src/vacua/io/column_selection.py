"""Selection of the input columns of a training file, with warnings about suspect ones."""

from collections.abc import Container, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from vacua.io import limits, screening
from vacua.io.row_factors import EXPOSURE, WEIGHT
from vacua.io.strings import format_list, format_option, quote_text

# The reasons for excluding a column, as the terminal and the JSON output show them.
DROPPED = "dropped"
GROUP = "the group"
FACTOR_REASONS = {WEIGHT: "the weight", EXPOSURE: "the exposure"}
UNNAMED = "no name"
IDENTIFIER = "an identifier"
EMPTY = "empty"
CONSTANT = "constant"


def find_exclusion_by_name(name: str, has_header: bool, cells: pa.Array) -> str | None:
    """Return the reason to exclude the column `name` before its `cells` are parsed, or None.

    `has_header` is false if the name was generated for an empty header cell.
    """
    if not has_header or name.startswith(("Unnamed: ", "__index_level_")):  # a pandas index
        return UNNAMED
    if screening.has_identifier_name(name, cells):
        return IDENTIFIER
    return None


def find_exclusions_by_value(
    candidates: Mapping[str, np.ndarray], typed_names: Container[str]
) -> dict[str, str]:
    """Return the reason for each of the `candidates` that is empty, constant or an identifier.

    A column in `typed_names`, whose kind the user has chosen, or the only one, is no identifier.
    """
    reasons = {}
    for name, values in candidates.items():
        may_be_identifier = name not in typed_names and len(candidates) > 1
        if pd.isna(values).all():
            reasons[name] = EMPTY
        elif len(pd.unique(values[:100])) == 1 and len(pd.unique(values)) == 1:
            reasons[name] = CONSTANT
        elif may_be_identifier and screening.is_identifier(name, values):
            reasons[name] = IDENTIFIER
    return reasons


def require_usable_inputs(
    path: Path, inputs: Mapping[str, np.ndarray], excluded_columns: Mapping[str, str]
) -> None:
    """Raise a ValueError if the file `path` has no `inputs`, or one with too many categories.

    The first message gives some of the reasons in `excluded_columns`.
    """
    if not inputs:
        reasons = "".join(
            f" {quote_text(name)} is left out ({reason})."
            for name, reason in list(excluded_columns.items())[:3]
        )
        raise ValueError(f"{path} has no column to predict from.{reasons}")
    for name, values in inputs.items():
        if values.dtype == object:
            limits.require_within_limit(
                count=len(pd.unique(values)),
                limit=limits.MAX_CATEGORIES,
                subject=f"Column {quote_text(name)}",
                unit="categories",
                remedy=f"Leave it out with {format_option('drop', name)}.",
            )


def describe_identifiers(
    excluded_columns: Mapping[str, str], values: Mapping[str, np.ndarray]
) -> list[str]:
    """Return a warning for each identifier in `excluded_columns`, given every column's `values`."""
    has_group = GROUP in excluded_columns.values()
    warnings = []
    for name, reason in excluded_columns.items():
        if reason != IDENTIFIER:
            continue
        column = pd.Series(values[name]).dropna()
        distinct_count = column.nunique()
        warning = f"{quote_text(name)} looks like an identifier, and is left out."
        if values[name].dtype != object:
            warning += f" {format_option('number', name)} keeps it."
        elif distinct_count <= limits.MAX_CATEGORIES:
            warning += f" {format_option('text', name)} keeps it."
        if distinct_count < 0.9 * len(column) and not has_group:
            warning += f" Its values repeat: {format_option('group', name)} tests on unseen ones."
        warnings.append(warning)
    return warnings


def describe_inferred_kinds(
    values: Mapping[str, np.ndarray], cells: Mapping[str, pa.Array]
) -> list[str]:
    """Return warnings of free text and suspect numbers in the `values` parsed from `cells`."""
    warnings = [
        f"{quote_text(name)} is read as free text, which the model file will hold. "
        f"{format_option('drop', name)} leaves it out."
        for name, column in values.items()
        if screening.is_prose(column)
    ]
    for name, column in values.items():
        description = screening.describe_suspect_numbers(name, column, cells[name])
        if description is not None:
            warnings.append(f"Column {quote_text(name)} is read as numbers, but {description}.")
    return warnings


def describe_leakage(leaky_names: list[str]) -> str:
    """Return the warning about the columns `leaky_names`, which almost determine a target."""
    verb = "determines" if len(leaky_names) == 1 else "determine"
    return (
        f"Possible target leakage: {format_list(leaky_names)} alone almost {verb} the target. If "
        f"new rows will not have it in advance, pass {format_option('drop', leaky_names[0])}."
    )

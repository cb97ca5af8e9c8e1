"""Number formats shared by the terminal, the HTML report and the Jupyter summary."""

import math
from collections.abc import Sequence

from vacua.io.strings import format_count


def format_number(value: float, digits: int = 3) -> str:
    """Return `value` to `digits` or more significant digits, in fixed point from 1e-4 to 1e12."""
    if not value or not 1e-4 <= abs(value) < 1e12:
        return f"{value:z.{digits}g}"
    decimals = max(digits - 1 - math.floor(math.log10(abs(value))), 0)
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").removesuffix(".") if decimals else text


def format_change(magnitude: float, is_probability: bool) -> str:
    """Return the `magnitude` of a change in the prediction, to two significant digits.

    If `is_probability`, it is written in percentage points.
    """
    if not is_probability:
        return format_number(float(f"{magnitude:.2g}"), 2)
    points = float(f"{magnitude * 100:.2g}")
    return f"{format_number(points, 2)} {'point' if points == 1 else 'points'}"


def format_percent(fraction: float) -> str:
    """Return `fraction` as a percentage, with one decimal only near 0% and 100%."""
    if 0 < fraction < 0.095 or 0.99 < fraction < 1:
        return f"{fraction:.1%}"
    return f"{fraction:.0%}"


def format_length_scale(length_scale: float) -> str:
    """Return `length_scale` to two significant digits. Zero means that any change matters."""
    return format_number(length_scale, 2) if length_scale else "any change"


def describe_unlisted_columns(
    unlisted_importances: Sequence[float], unselected_count: int, has_selected_columns: bool
) -> str:
    """Return a sentence on the columns that a table of feature importance omits, or "" if none.

    Args:
        unlisted_importances: The importances of the selected columns that the table omits.
        unselected_count: The number of columns that feature selection dropped.
        has_selected_columns: Whether the model uses any column.
    """
    if not has_selected_columns:
        return "No column helps to predict the target."
    sentences = []
    if unlisted_importances:
        columns = format_count(len(unlisted_importances), "more column")
        sentences.append(f"{columns}: {format_percent(sum(unlisted_importances))} together.")
    if unselected_count:
        sentences.append(
            f"Not selected (little or no use): {format_count(unselected_count, 'column')}."
        )
    return " ".join(sentences)

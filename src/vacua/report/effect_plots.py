"""Matplotlib plots of feature effects and interaction strengths."""

from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from vacua.io.strings import make_printable
from vacua.report.formatting import format_number

BLUE = "#2a6fb0"
GRAY = "#8a94a0"
ORANGE = "#c77700"
_SERIES_COLORS = [BLUE, ORANGE, *mpl.color_sequences["tab10"][2:]]
_TICK_STEPS = 1, 2, 5, 10
_MAX_MARKED_POINTS = 15  # a curve with more points has no markers


def resolve_axes(ax: Axes | None) -> Axes:
    """Return `ax` or, if it is None, the axes of a new figure that `pyplot.show` shows."""
    if ax is not None:
        return ax
    # Imported here, because the report brings its own axes and must not select a GUI backend.
    from matplotlib import pyplot

    return pyplot.figure(figsize=(6.4, 4.2), layout="constrained").add_subplot()


def plot_effect(
    frame: pd.DataFrame, column: str, by: str | None, target: Any, classes: bool, ax: Axes | None
) -> Axes:
    """Draw the effect of one column with its uncertainty band.

    Args:
        frame: The result of the estimator's `effect` method.
        column: The name of the column.
        by: The name of the column whose groups each have a curve, or None.
        target: The one target or class that `frame` refers to, or None.
        classes: Whether the effects are on a probability, and so shown in percentage points.
        ax: The axes to draw on, or None for a new figure.

    Returns:
        The axes.
    """
    ax = resolve_axes(ax)
    series_key = next((key for key in ("by", "target") if key in frame), None)
    series = list(frame.groupby(series_key, sort=False)) if series_key else [("", frame)]
    curves = [curve for _, curve in series]

    if frame["value"].dtype.kind in "fM":
        handles = _draw_numeric_effects(ax, frame, curves)
        ax.axhline(0, color=GRAY, linewidth=1, zorder=0)
        effect_axis, value_axis = ax.yaxis, ax.xaxis
        max_ticks = 6
    else:
        handles = _draw_categorical_effects(ax, frame, curves)
        ax.axvline(0, color=GRAY, linewidth=1, zorder=0)
        effect_axis, value_axis = ax.xaxis, ax.yaxis
        max_ticks = 4

    if classes:
        output_name = "probability" if target is None else f"P({make_printable(target, 18)})"
        effect_label = f"effect on {output_name}, points"
    else:
        output_name = "the prediction" if target is None else make_printable(target, 24)
        effect_label = f"effect on {output_name}"
    tick_scale = 100 if classes else 1
    effect_axis.set_label_text(effect_label, parse_math=False)
    effect_axis.set_major_locator(MaxNLocator(max_ticks, steps=_TICK_STEPS))
    effect_axis.set_major_formatter(lambda value, _: format_number(value * tick_scale))
    value_axis.set_label_text(make_printable(column, 32), parse_math=False)

    if series_key:
        labels = [make_printable(label, 24) for label, _ in series]
        _add_legend(ax, handles, labels, title=by and make_printable(by, 32))
    return ax


def _add_legend(
    ax: Axes, handles: Sequence[Line2D], labels: Sequence[str], title: str | None
) -> None:
    """Put a legend above the axes, in as many columns as fit, up to three."""
    column_count = int(np.clip(32 // (max(map(len, labels)) + 4), 1, 3))
    legend = ax.legend(
        handles,
        labels,
        title=title,
        ncols=column_count,
        handlelength=1,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        frameon=False,
    )
    for text in [*legend.get_texts(), legend.get_title()]:
        text.set_parse_math(False)


def _draw_numeric_effects(
    ax: Axes, frame: pd.DataFrame, curves: Sequence[pd.DataFrame]
) -> list[Line2D]:
    """Draw each curve over a numeric or date axis, and return the legend handles."""
    handles = []
    for index, curve in enumerate(curves):
        x = curve["value"].to_numpy()
        color = _SERIES_COLORS[index % len(_SERIES_COLORS)]
        marker = "o" if len(curve) <= _MAX_MARKED_POINTS else ""
        ax.fill_between(x, curve["lower"], curve["upper"], color=color, alpha=0.18, linewidth=0)
        handles += ax.plot(x, curve["effect"].to_numpy(), color=color, marker=marker, markersize=4)
    if frame["value"].dtype.kind == "M":
        locator = AutoDateLocator(minticks=3, maxticks=6)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    else:
        is_integer = bool((frame["value"] % 1 == 0).all())
        ax.xaxis.set_major_locator(MaxNLocator(5, steps=_TICK_STEPS, integer=is_integer))
    return handles


def _draw_categorical_effects(
    ax: Axes, frame: pd.DataFrame, curves: Sequence[pd.DataFrame]
) -> list[Line2D]:
    """Draw a row for each category, and return the legend handles.

    The highest level of an ordered categorical is on top, and otherwise the largest effect.
    """
    effects = frame.groupby("value")["effect"].mean()
    is_ordered = isinstance(frame["value"].dtype, pd.CategoricalDtype)
    categories = (effects if is_ordered else effects.sort_values()).index
    handles = []
    for index, curve in enumerate(curves):
        offset = 0.6 * (0.5 - (index + 0.5) / len(curves))
        y = categories.get_indexer(curve["value"]) + offset
        color = _SERIES_COLORS[index % len(_SERIES_COLORS)]
        ax.hlines(y, curve["lower"], curve["upper"], color=color, alpha=0.35, linewidth=4)
        handles += ax.plot(curve["effect"].to_numpy(), y, "o", color=color, markersize=5)
    labels = [make_printable(category, 18) for category in categories]
    ax.set_yticks(range(len(categories)), labels, parse_math=False)
    ax.set_ylim(-0.6, len(categories) - 0.4)
    return handles


def plot_interactions(frame: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw the `frame` from the estimator's `interactions` as bars, and return the axes.

    If `ax` is None, the bars are drawn on a new figure.
    """
    ax = resolve_axes(ax)
    labels = [
        f"{make_printable(first, 18)} × {make_printable(second, 18)}"
        for first, second in zip(frame["first"], frame["second"], strict=True)
    ]
    y = -np.arange(len(frame))
    ax.barh(y, frame["strength"], 0.65, color=BLUE)
    ax.set_yticks(y, labels, parse_math=False)
    ax.set_xlabel("interaction strength, in standard deviations of the prediction")
    return ax

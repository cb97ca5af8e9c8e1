"""The plot of a model's training runs in the plane of two objectives, with their Pareto front."""

from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vacua.bayesopt.goals import (
    OutcomeGoal,
    compute_utilities,
    find_feasible,
    find_nondominated,
    parse_goals,
)
from vacua.io.strings import make_printable
from vacua.report.effect_plots import BLUE, GRAY, ORANGE
from vacua.report.inspection import get_target_names

_MAX_PANEL_COLUMNS = 3
_MAX_OTHER_POINTS = 5000  # of each kind of run that is not on the front


def plot_pareto_front(
    model: Any, goal: Any, constraints: Any = None, batch: Any = None, figure: Figure | None = None
) -> Figure:
    """Plot the measured runs of a regressor, with one panel for each pair of objectives.

    Args:
        model: A fitted regressor.
        goal: A mapping from two or more targets to "max", "min" or a number to match.
        constraints: A mapping from targets to (lower, upper), as in `propose`.
        batch: Rows to add at their predictions, with 90% prediction intervals.
        figure: An empty figure to draw on. The default is a new one, which `pyplot.show` shows.

    Returns:
        The figure.

    Raises:
        ValueError: If `goal` has fewer than two objectives.
    """
    names = get_target_names(model)
    goals = parse_goals(model._output_names, goal, constraints)
    panels = list(combinations([goal for goal in goals if goal.is_objective], 2))
    if not panels:
        raise ValueError("A plot of the Pareto front needs at least two objectives in goal.")
    y = model._targets_
    y = y[~np.isnan(y[:, [goal.index for goal in goals]]).any(axis=1)]
    outcomes = [y[:, goal.index] for goal in goals]
    is_feasible = find_feasible(goals, outcomes)
    is_optimal = find_nondominated(compute_utilities(goals, outcomes), is_feasible)
    description = None if batch is None else model.describe_rows(batch)

    if figure is None:
        from matplotlib import pyplot  # here, so that a command selects no GUI backend

        figure = pyplot.figure()
    column_count = min(len(panels), _MAX_PANEL_COLUMNS)
    row_count = -(-len(panels) // column_count)
    figure.set_layout_engine("constrained")
    figure.set_size_inches(2.4 + 4 * column_count, 0.6 + 4 * row_count)
    for position, panel in enumerate(panels, 1):
        ax = figure.add_subplot(row_count, column_count, position)
        columns = [goal.index for goal in panel]
        _draw_runs(ax, y[:, columns], is_feasible, is_optimal)
        if description:
            _draw_batch(ax, description.prediction[:, columns], description.interval[:, columns])
        _label_axes(ax, *panel, names)
    figure.legend(
        *ax.get_legend_handles_labels(),
        loc="outside upper center",
        ncols=4,
        fontsize="small",
        frameon=False,
    )
    return figure


def _draw_runs(ax: Axes, y: np.ndarray, is_feasible: np.ndarray, is_optimal: np.ndarray) -> None:
    for points, label, marker, color in [
        (y[is_optimal], "Pareto front", "o", BLUE),
        (y[is_feasible & ~is_optimal][:_MAX_OTHER_POINTS], "dominated", ".", GRAY),
        (y[~is_feasible][:_MAX_OTHER_POINTS], "infeasible", "x", GRAY),
    ]:
        if len(points):
            ax.plot(*points.T, marker, color=color, label=label, zorder=3 if color == BLUE else 2)


def _draw_batch(ax: Axes, predictions: np.ndarray, intervals: np.ndarray) -> None:
    """Draw `predictions` (rows, 2) with crosses for their `intervals` (rows, 2, 2)."""
    x, y = predictions.T
    ax.hlines(y, *intervals[:, 0].T, color=ORANGE, linewidth=0.8)
    ax.vlines(x, *intervals[:, 1].T, color=ORANGE, linewidth=0.8)
    ax.plot(x, y, "D", color=ORANGE, label="next runs (90% intervals)")


def _label_axes(ax: Axes, x_goal: OutcomeGoal, y_goal: OutcomeGoal, names: list[str]) -> None:
    """Name each objective and its aim, and mark its bounds."""
    for goal, axis, draw_line in (x_goal, ax.xaxis, ax.axvline), (y_goal, ax.yaxis, ax.axhline):
        aim = f"match {goal.value:g}" if goal.kind == "match" else f"{goal.kind}imize"
        axis.set_label_text(f"{make_printable(names[goal.index], 40)} ({aim})", parse_math=False)
        for bound in goal.lower, goal.upper:
            if np.isfinite(bound):
                draw_line(float(bound), color=GRAY, linestyle=":")

"""The HTML report's figures of metrics, feature effects and the objective, each with a caption.

They are SVG with text kept as text, so that the browser's fonts render every script.
"""

import base64
import io
import warnings
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.ticker import LogLocator, NullLocator, PercentFormatter

from vacua.io.strings import format_count, make_printable, quote_text
from vacua.report import summaries
from vacua.report.densities import draw_hexagon_counts
from vacua.report.effect_plots import BLUE, GRAY, ORANGE, plot_effect
from vacua.report.feature_effects import EffectSummary
from vacua.report.formatting import format_number
from vacua.report.metrics import compute_wilson_interval
from vacua.report.rays import ComponentRay

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "vacua",  # otherwise element ids are random
    "text.usetex": False,
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.figsize": (4.4, 3.7),  # at a phone's width, the text is still 12 pixels high
}
_MAX_RECALL_BARS = 10


@dataclass(frozen=True)
class ReportFigure:
    """An image as a data URL, with `title` as its alt text and a `caption` on how to read it."""

    title: str
    caption: str
    data_url: str


@contextmanager
def use_report_style() -> Generator[None]:
    """Apply the report's Matplotlib style, and mute warnings on glyphs the browser will draw."""
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def create_axes(x_label: str = "", y_label: str = "") -> Axes:
    """Return the axes of a new figure. `x_label` and `y_label` are not parsed as math."""
    ax = Figure(dpi=144, layout="tight").add_subplot()  # "constrained" measures all text twice
    ax.set_xlabel(x_label, parse_math=False)
    ax.set_ylabel(y_label, parse_math=False)
    return ax


def export_figure(ax: Axes, title: str, caption: str) -> ReportFigure:
    """Return the figure of `ax` as SVG, with its `title` and `caption`."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    svg = io.BytesIO()
    # `savefig` would draw the figure twice.
    FigureCanvasSVG(figure).print_svg(svg, metadata={"Date": None, "Creator": None})
    data_url = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    return ReportFigure(title, caption, data_url)


def add_legend(ax: Axes, handles: Sequence[Artist], labels: Sequence[str]) -> Legend:
    """Put a legend of `handles` and `labels` above `ax`, and return it."""
    return ax.legend(
        handles,
        labels,
        ncols=2,
        frameon=False,
        handlelength=1,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
    )


def _draw_diagonal(ax: Axes, anchor: float) -> None:
    """Draw the line y = x, which extends the axis limits to include the point (anchor, anchor)."""
    ax.axline((anchor, anchor), slope=1, color=GRAY, linewidth=1, linestyle="--", zorder=1)


def _set_percent_axes(ax: Axes) -> None:
    ax.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))


def render_accuracy(target: Mapping[str, Any]) -> ReportFigure:
    """Return true against predicted values, or the recall by class, for a `target` record."""
    plot_data = target["detail"]
    if "classes" in plot_data:
        return _render_class_recalls(plot_data["classes"])
    name = make_printable(target["name"], 28)
    ax = create_axes(f"predicted {name}", f"true {name}")
    draw_hexagon_counts(ax, np.array(plot_data["predicted"]), np.array(plot_data["actual"]))
    _draw_diagonal(ax, np.mean(plot_data["actual"]))
    ax.locator_params(nbins=4)
    caption = (
        "Darker cells hold more test rows. The nearer to the dashed line, the smaller the error."
    )
    return export_figure(ax, "True against predicted values", caption)


def _render_class_recalls(class_records: list[dict[str, Any]]) -> ReportFigure:
    records = sorted(class_records, key=lambda record: record["right"])[:_MAX_RECALL_BARS]
    ax = create_axes("recall")
    y = range(len(records))
    bars = ax.barh(y, [record["right"] for record in records], 0.65, color=BLUE)
    ratios = [
        f"{format_number(record['right'] * record['rows'])}/{format_number(record['rows'])}"
        for record in records
    ]
    ax.bar_label(bars, ratios, padding=3, size=10)
    ax.set_yticks(y, [make_printable(record["name"], 16) for record in records], parse_math=False)
    ax.set(xlim=(0, 1.3), xticks=[0, 0.5, 1], ylim=(len(records) - 0.3, -0.7))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.spines["bottom"].set_bounds(0, 1)

    caption = "Recall for each class: the fraction of its test rows that were predicted correctly."
    if len(records) < len(class_records):
        caption += f" These are the lowest {len(records)} of {len(class_records)}."
    worst = records[0]
    if len(class_records) > 2 and worst["taken_for"] is not None:
        caption += (
            f" {quote_text(worst['name'])} is most often misclassified as "
            f"{quote_text(worst['taken_for'])}."
        )
    return export_figure(ax, "Recall for each class", caption)


def render_calibration(target: Mapping[str, Any]) -> ReportFigure:
    """Return the calibration curve of the intervals or probabilities in a `target` record."""
    plot_data = target["detail"]
    if "classes" in plot_data:
        if plot_data["event"] is None:
            event = "the most probable class"
        else:
            event = make_printable(plot_data["event"], 20)
        ax = create_axes(f"probability of {event}", "observed frequency")
        caption = (
            "On the dashed line the probabilities are calibrated: each comes true as often as it "
            "says. Below it they are too high."
        )
    else:
        ax = create_axes("level of the prediction interval", "coverage")
        caption = (
            "Calibration: on the dashed line, the coverage (the fraction of true values inside "
            "their prediction intervals) equals the level. Below it the intervals are too narrow."
        )
    nominal = np.array(plot_data["promised"])
    observed = np.array(plot_data["kept"])
    lower, upper = compute_wilson_interval(observed, np.array(plot_data["counts"]), z=2)
    ax.vlines(nominal, lower, upper, color=BLUE, alpha=0.35, linewidth=3)
    ax.plot(nominal, observed, "o-", color=BLUE, markersize=5)
    _draw_diagonal(ax, 0)
    _set_percent_axes(ax)
    caption += f" The pale bars are confidence intervals. {summaries.describe_calibration(target)}"
    return export_figure(ax, "Calibration", caption)


def render_gains(target: Mapping[str, Any]) -> ReportFigure:
    """Return the cumulative gains curve of the positive class in a `target` record."""
    curve = target["detail"]["gains"]
    label = make_printable(target["positive"]["class"], 20)
    ax = create_axes("rows flagged, most probable first", f"recall of {label}")
    ax.plot(curve["flagged"], curve["found"], color=BLUE)
    _draw_diagonal(ax, 0)
    _set_percent_axes(ax)
    caption = (
        "Cumulative gains. The dashed line is a random choice of rows. The higher the curve, the "
        "better."
    )
    for point in target["thresholds"]:
        if point["in_use"]:
            ax.plot(point["flagged"], point["recall"], "o", color=ORANGE)
            caption += " The dot is the threshold in use."
    return export_figure(ax, "Cumulative gains", caption)


def render_effect(effect: EffectSummary, is_classifier: bool) -> ReportFigure | None:
    """Return the plot of `effect`, in percentage points if `is_classifier`. None with no frame."""
    if effect.frame is None:
        return None
    ax = create_axes()
    plot_effect(effect.frame, effect.column, effect.by, effect.target, is_classifier, ax)
    return export_figure(ax, f"The effect of {effect.column}", effect.sentence)


def render_ray(ray: ComponentRay) -> ReportFigure:
    """Return the plot of the objective J along the `ray` through one kernel component."""
    length_scale = format_number(ray.length_scale, 2)
    x_label = f"length scale of {make_printable(ray.column_name, 28)}"
    ax = create_axes(x_label, "J, relative to J with no model")
    ax.axhline(1, color=GRAY, linewidth=1, linestyle=":")
    ax.plot(ray.length_scales, ray.relative_values, color=BLUE)
    marker = ax.axvline(ray.length_scale, color=ORANGE, linewidth=1.5, linestyle="--")
    add_legend(ax, [marker], [f"the model's length scale: {length_scale}"])
    ax.set_xscale("log")
    ax.xaxis.set_major_formatter(lambda value, _: format_number(value))
    ax.xaxis.set_major_locator(LogLocator(numticks=5))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.yaxis.set_major_formatter(PercentFormatter(1))

    if ray.minimum_length_scale is None:
        minimum = "J has no local minimum on this line."
    else:
        location = format_number(ray.minimum_length_scale, 2)
        minimum = f"The nearest local minimum is at about {location}."
    sample = format_count(ray.row_count, "row")
    if ray.is_local_sample:
        sample += " in groups of neighbors"
    caption = (
        f"The component has a length scale of {length_scale} along {quote_text(ray.column_name)}. "
        f"{minimum} Computed from {sample}, at λ = {format_number(ray.lam, 2)}."
    )
    title = f"J against the length scale of component {ray.component_number}"
    return export_figure(ax, title, caption)

"""The HTML report's figures of the training rows over a model's leading linear projections."""

from dataclasses import replace
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from vacua.io.strings import format_count, make_printable
from vacua.report import inspection
from vacua.report.densities import DensityGrid, draw_hexagon_counts
from vacua.report.effect_plots import GRAY
from vacua.report.figures import ReportFigure, add_legend, create_axes, export_figure

_MAX_PLOTTED_ROWS = 20_000
_MIN_SMOOTHED_COUNT = 2  # of nearby rows, below which a mean target is not drawn
_MAX_COLOR_LEVELS = 10
_MAX_LEGEND_CLASSES = 6
_CLASS_COLORS = [
    *mpl.color_sequences["tab10"],
    *mpl.color_sequences["tab20b"][::2],
    *mpl.color_sequences["tab20b"][1::2],
]
_CLASS_DENSITY_LEVELS = 0.1, 0.3, 0.6, 1  # as fractions of the class's highest density
_CLASS_OPACITIES = 0.2, 0.4, 0.65  # between those levels


def render_projections(model: Any, max_targets: int) -> list[ReportFigure]:
    """Return density plots of the training rows of `model` over its first one or two directions.

    There is one for the classes, or one for each of up to `max_targets` targets. A plot of the
    coefficients comes first if they are too many for a formula. The list is empty if the directions
    say no more than single columns do.
    """
    directions = inspection.extract_informative_directions(model)[:2]
    if not directions:
        return []
    X, y, _ = inspection.sample_training_rows(model, _MAX_PLOTTED_ROWS)
    coefficients = np.array([direction.coefficients for direction in directions])
    Z = X @ coefficients.T
    is_inlier = _find_inliers(Z)
    Z = Z[is_inlier]
    y = y[is_inlier]

    figures = []
    if inspection.is_classifier(model):
        figures.append(_render_class_densities(Z, y.argmax(axis=1), model.classes_))
    else:
        for j, name in enumerate(inspection.get_target_names(model)[:max_targets]):
            is_labeled = ~np.isnan(y[:, j])
            if is_labeled.sum() > 2:
                figures.append(_render_target_density(Z[is_labeled], y[is_labeled, j], name))
    if not is_inlier.all():
        note = f" Not shown: {format_count(int((~is_inlier).sum()), 'outlier')}."
        figures = [replace(figure, caption=figure.caption + note) for figure in figures]
    if not all(direction.is_readable for direction in directions):
        loadings = coefficients * inspection.compute_feature_deviations(model)
        figures.insert(0, _render_loadings(loadings, model.encoder_.names))
    return figures


def _find_inliers(Z: np.ndarray) -> np.ndarray:
    """Return a mask without the few extreme rows that would squeeze the rest into a corner."""
    lower, upper = np.quantile(Z, [0.02, 0.98], axis=0)
    widths = np.where(upper > lower, upper - lower, np.inf)
    return (np.abs(Z - (lower + upper) / 2) <= 1.5 * widths).all(axis=1)


def _render_target_density(Z: np.ndarray, y: np.ndarray, name: str) -> ReportFigure:
    """Plot a numeric target over the one or two columns of Z."""
    label = make_printable(name, 28)
    if Z.shape[1] == 1:
        ax = create_axes("direction 1", label)
        draw_hexagon_counts(ax, Z[:, 0], y)
        caption = (
            "Darker cells hold more training rows. The narrower the band, the more this direction "
            "explains."
        )
    else:
        ax = create_axes("direction 1", "direction 2")
        grid = DensityGrid(Z)
        counts = grid.sum_values(np.ones(len(y)))
        is_sparse = counts < min(_MIN_SMOOTHED_COUNT, counts.max() / 2)
        means = grid.sum_values(y) / np.ma.masked_where(is_sparse, counts)
        contours = ax.contourf(*grid.coordinates, means, _MAX_COLOR_LEVELS)
        ax.figure.colorbar(contours, ax=ax).set_label(label, parse_math=False)
        caption = (
            "The color is the mean target of the nearby training rows. The more of its range the "
            "colors cover, the more these two directions explain."
        )
    ax.locator_params(nbins=4)
    return export_figure(ax, "The target over the leading directions", caption)


def _render_class_densities(
    Z: np.ndarray, class_indices: np.ndarray, classes: np.ndarray
) -> ReportFigure:
    """Plot the densities of the most frequent classes over the one or two columns of Z."""
    counts = np.bincount(class_indices)
    plotted_count = min(np.count_nonzero(counts), len(_CLASS_COLORS))
    frequent_classes = np.argsort(-counts, kind="stable")[:plotted_count].tolist()
    colors = dict(zip(frequent_classes, _CLASS_COLORS, strict=False))
    labels = {k: make_printable(classes[k], 16) for k in frequent_classes}
    grid = DensityGrid(Z)
    densities = {k: grid.sum_values(class_indices == k) for k in frequent_classes}

    if Z.shape[1] == 1:
        ax = create_axes("direction 1")
        for position, (k, density) in enumerate(densities.items()):
            half_widths = 0.4 * density / density.max()
            lower, upper = position - half_widths, position + half_widths
            ax.fill_between(grid.coordinates[0], lower, upper, color=colors[k], alpha=0.7, lw=0)
        ax.set_yticks(range(len(labels)), list(labels.values()), parse_math=False)
        caption = "Each shape is the density of a class's training rows"
    else:
        ax = create_axes("direction 1", "direction 2")
        for k, density in densities.items():
            levels = density.max() * np.array(_CLASS_DENSITY_LEVELS)
            shades = [(*colors[k], opacity) for opacity in _CLASS_OPACITIES]
            ax.contourf(*grid.coordinates, density, levels, colors=shades)
        caption = "Each color is the density of a class's training rows"
        if len(labels) <= _MAX_LEGEND_CLASSES:
            handles = [Patch(color=color) for color in colors.values()]
            for text in add_legend(ax, handles, list(labels.values())).get_texts():
                text.set_parse_math(False)
        else:
            _annotate_class_medians(ax, Z, class_indices, labels, colors)
            caption += ", with a label at its median where one fits"
    ax.locator_params("x", nbins=5)
    caption += ". The less they overlap, the better these directions alone separate the classes."
    return export_figure(ax, "The classes over the leading directions", caption)


def _annotate_class_medians(
    ax: Axes,
    Z: np.ndarray,
    class_indices: np.ndarray,
    labels: dict[int, str],
    colors: dict[int, Any],
) -> None:
    """Label each class at its median, unless the label would overlap an earlier one."""
    boxes: list[tuple[np.ndarray, np.ndarray]] = []
    for k, label in labels.items():
        center = np.median(Z[class_indices == k], axis=0)
        half_size = np.ptp(Z, axis=0) * [0.014 * (len(label) + 1), 0.035]
        overlaps = any(
            (np.abs(center - other_center) < half_size + other_half_size).all()
            for other_center, other_half_size in boxes
        )
        if overlaps:
            continue
        boxes.append((center, half_size))
        ax.annotate(
            label,
            (center[0], center[1]),
            bbox={"boxstyle": "round,pad=0.15", "fc": "white", "ec": colors[k], "lw": 1.5},
            ha="center",
            va="center",
            size=10,
            parse_math=False,
        )


def _render_loadings(loadings: np.ndarray, feature_names: list[str]) -> ReportFigure:
    """Plot standardized coefficients of shape (directions, features), as of a spectrum."""
    ax = create_axes(y_label="coefficient, per standard deviation")
    ax.axhline(0, color=GRAY, linewidth=1)
    for number, row in enumerate(loadings, 1):
        ax.plot(row / np.abs(row).max(), linewidth=1.3, label=f"direction {number}")
    tick_indices = np.linspace(0, len(feature_names) - 1, 4).astype(int)
    tick_labels = [make_printable(feature_names[j], 9) for j in tick_indices]
    ax.set_xticks(tick_indices, tick_labels, parse_math=False)
    handles, labels = ax.get_legend_handles_labels()
    add_legend(ax, handles, labels)
    caption = (
        "Many columns contribute to these directions. They run from left to right as in the table, "
        "and the farther a line is from zero, the more that column counts."
    )
    return export_figure(ax, "The coefficient of each column in the leading directions", caption)

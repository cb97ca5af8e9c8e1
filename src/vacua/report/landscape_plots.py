"""Plots of J and of a metric. Each draws on `ax`, or on a new figure, and returns the Axes."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from vacua.landscape import Vacuum, find_vacua
from vacua.landscape.frames import compute_column_std, compute_leading_signs
from vacua.landscape.scale import compute_column_lengths
from vacua.landscape.sections import (
    RaySection,
    compute_length_scale,
    compute_plane_section,
    compute_ray_section,
)
from vacua.problem import Problem, factor_metric
from vacua.problem.arrays import to_real_columns
from vacua.problem.validation import check_finite_array, check_points
from vacua.report.effect_plots import resolve_axes
from vacua.report.formatting import format_number

_MARKERS = {"interior": "o", "boundary": "s", "infinity": ">"}
_MAX_CURVES = 6
_MAX_DIRECTIONS = 8
_MAX_COLUMNS = 12
_MAX_POINTS = 5000
_MAX_LABEL_LENGTH = 28
_MAX_FORMULA_TERMS = 3
_MIN_LEGEND_SHARE = 0.03


def plot_scales(
    problem: Problem,
    vacua: Iterable[Vacuum] | None = None,
    ax: Axes | None = None,
    names: Sequence[str] | None = None,
) -> Axes:
    """Plot J against the length scale along the ray through each vacuum, and mark the vacua.

    With one column the length scale is in the units of X. With more it is in standard deviations
    of X along the ray's strongest direction. Vacua at 0 and at infinity are marked at the ends.
    The legend gives each vacuum's length scales in its main columns, in their own units.

    Args:
        problem: The problem that defines J.
        vacua: The vacua, of which the first six are shown. The default is `find_vacua(problem)`.
        ax: The Axes to draw on. The default is a new figure.
        names: The d column names. The default is x0, x1, ….

    Returns:
        The Axes.
    """
    ax = resolve_axes(ax)
    column_labels = _make_column_labels(names, problem.d)
    shown_vacua = list(find_vacua(problem) if vacua is None else vacua)[:_MAX_CURVES]
    first_U = next((vacuum.U for vacuum in shown_vacua if vacuum.rank), None)
    has_single_ray = problem.d == 1 or first_U is None
    if has_single_ray:
        section = compute_ray_section(problem, first_U)
        ax.plot(section.length_scales, section.values, color="0.25")
    for index, vacuum in enumerate(shown_vacua):
        color = f"C{index}"
        if not has_single_ray:
            section = compute_ray_section(problem, vacuum.U if vacuum.rank else first_U)
            if vacuum.rank:
                ax.plot(section.length_scales, section.values, color=color, linewidth=1.2)
        _mark_vacuum(ax, section, vacuum, color, column_labels)
    origin_value = section.space.compute_value(section.space.origin)
    ax.axhline(origin_value, color="0.6", linestyle=":", label="J at Σ = 0")
    unit = "units of X" if problem.d == 1 else "standard deviations"
    ax.set(xscale="log", xlabel=f"length scale ({unit})", ylabel="objective J")
    legend = ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), fontsize="small", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return ax


def _mark_vacuum(
    ax: Axes, section: RaySection, vacuum: Vacuum, color: str, column_labels: list[str]
) -> None:
    """Mark `vacuum` on the curve of `section`, or at its end if it is out of range."""
    length_scale = compute_length_scale(section.space, vacuum.U)
    x = np.clip(length_scale, section.length_scales.min(), section.length_scales.max())
    y = section.space.compute_value(vacuum.U)  # on the same subsample as the curve
    label = f"{vacuum.kind}, rank {vacuum.rank}, J = {vacuum.value:.3g}"
    if vacuum.rank:
        label = f"length {_format_main_lengths(vacuum, column_labels)} ({label})"
    ax.plot(x, y, _MARKERS[vacuum.kind], color=color, label=label, zorder=3)


def _format_main_lengths(vacuum: Vacuum, column_labels: list[str]) -> str:
    """Return the length scales in the two main columns, such as "46 in age, 230 in cement"."""
    lengths, shares = compute_column_lengths(vacuum)
    columns = [j for j in np.argsort(-shares, kind="stable")[:2] if shares[j] > _MIN_LEGEND_SHARE]
    return ", ".join(f"{format_number(lengths[j], 2)} in {column_labels[j]}" for j in columns)


def plot_slice(
    problem: Problem,
    axes: ArrayLike = (0, 1),
    vacua: Iterable[Vacuum] = (),
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot J on the plane Σ = s·a⊗a + t·b⊗b, with the streamlines of its gradient flow there.

    Args:
        problem: The problem that defines J.
        axes: a and b, as two column indices or as an array of shape (2, d).
        vacua: The vacua to mark. Each is projected on the plane, and clipped to the plotted range.
        names: The d column names. The default is x0, x1, ….
        ax: The Axes to draw on. The default is a new figure.

    Returns:
        The Axes.

    Raises:
        ValueError: If `axes` does not give two different directions in which X varies.
    """
    ax = resolve_axes(ax)
    column_labels = _make_column_labels(names, problem.d)
    axes_array = check_finite_array("axes", axes)
    if axes_array.shape == (2,) and np.isin(axes_array, range(problem.d)).all():
        axis_labels = [column_labels[int(j)] for j in axes_array]
        directions = np.equal.outer(axes_array, range(problem.d)).astype(float)
    elif axes_array.shape == (2, problem.d):
        axis_labels = ["the first direction", "the second direction"]
        directions = axes_array
    else:
        raise ValueError(f"axes must be two column indices under {problem.d}, or two directions.")
    section = compute_plane_section(problem, directions)
    contours = ax.contourf(section.x, section.y, section.values, 16, cmap="viridis")
    ax.figure.colorbar(contours, ax=ax, label="objective J")
    x_velocities, y_velocities = section.velocities
    ax.streamplot(
        section.x, section.y, x_velocities, y_velocities, density=0.8, linewidth=0.6, color="white"
    )
    for vacuum in vacua:
        x, y = section.project_map(vacuum.U)
        ax.plot(x, y, _MARKERS[vacuum.kind], color="C3", mec="white", ms=9, clip_on=False, zorder=5)
    ax.set(xlim=section.x[[0, -1]], ylim=section.y[[0, -1]])
    ax.set_xlabel(f"log₁₀ Σ along {axis_labels[0]}", parse_math=False)
    ax.set_ylabel(f"log₁₀ Σ along {axis_labels[1]}", parse_math=False)
    return ax


def plot_metric(
    sigma: ArrayLike | Vacuum,
    names: Sequence[str] | None = None,
    spread: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the leading eigenvalues of Σ as bars, above the loadings of their eigenvectors.

    Args:
        sigma: Σ: a vacuum, a (d, d) matrix or a diagonal.
        names: The d column names. The default is x0, x1, ….
        spread: Each column's standard deviation, (d,), to compare columns with different units.
        ax: The Axes to draw on. The default is a new figure.

    Returns:
        The Axes, with at most 8 eigenvectors and the 12 most important columns.
    """
    d = sigma.problem.d if isinstance(sigma, Vacuum) else len(np.atleast_1d(np.asarray(sigma)))
    ax = resolve_axes(ax)
    column_labels = _make_column_labels(names, d)
    column_std = np.ones(d) if spread is None else check_finite_array("spread", spread)
    if column_std.shape != (d,):
        raise ValueError(f"There are {d} columns, but spread has shape {column_std.shape}.")
    eigenvalues, eigenvectors = _compute_eigenpairs(_resolve_map(sigma, d), column_std)
    eigenvalues = eigenvalues[:_MAX_DIRECTIONS]
    eigenvectors = eigenvectors[:_MAX_DIRECTIONS]
    if not eigenvalues.any():
        ax.text(0.5, 0.5, "Σ = 0: no direction is used", ha="center", transform=ax.transAxes)
        ax.set_axis_off()
        return ax
    column_importances = np.sqrt(eigenvalues) @ eigenvectors**2
    shown_columns = np.argsort(-column_importances, kind="stable")[:_MAX_COLUMNS]
    _draw_loadings(ax, eigenvectors[:, shown_columns].T, [column_labels[j] for j in shown_columns])
    _draw_eigenvalues(ax, eigenvalues)
    return ax


def _draw_loadings(ax: Axes, loadings: np.ndarray, column_labels: list[str]) -> None:
    """Draw `loadings`, (columns, eigenvectors), as a heatmap in the lower two thirds of `ax`."""
    column_count, eigenvector_count = loadings.shape
    image = ax.imshow(loadings, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
    for (row, k), loading in np.ndenumerate(loadings):
        if abs(loading) >= 0.05:
            color = "white" if abs(loading) > 0.6 else "black"
            ax.text(k, row, f"{loading:.2f}", ha="center", va="center", color=color, size="small")
    ax.set_yticks(range(column_count), column_labels, parse_math=False)
    ax.set_xticks(range(eigenvector_count), [str(k + 1) for k in range(eigenvector_count)])
    ax.set_xlabel("eigenvector")
    ax.figure.colorbar(image, ax=ax, label="loading")
    ax.set(ylim=(column_count - 0.5, -0.5 - column_count / 2), frame_on=False)


def _draw_eigenvalues(ax: Axes, eigenvalues: np.ndarray) -> None:
    """Draw `eigenvalues`, largest first, as bars in the top third of `ax`."""
    inset = ax.inset_axes((0, 0.69, 1, 0.31), sharex=ax, frame_on=False)
    bars = inset.bar(range(len(eigenvalues)), eigenvalues, 0.6, color="0.4")
    inset.bar_label(bars, fmt="%.3g", size="small")
    inset.set(ylabel="eigenvalue", ylim=(0, 1.3 * eigenvalues[0]), yticks=[])
    inset.tick_params(labelbottom=False, bottom=False)


def plot_target(
    X: ArrayLike,
    y: ArrayLike,
    sigma: ArrayLike | Vacuum,
    names: Sequence[str] | None = None,
    target: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the target, as color, over the projection of standardized X on two eigenvectors of Σ.

    At rank 1 the target is plotted against the one projection, and at rank 0 as a histogram.

    Args:
        X: The inputs, (n, d). At most 5,000 rows are drawn.
        y: The targets, (n,) or (n, targets). Only the first target is shown.
        sigma: Σ: a vacuum, a (d, d) matrix, a diagonal or a number.
        names: The d column names. The default is x0, x1, ….
        target: The target's name. The default is y.
        ax: The Axes to draw on. The default is a new figure.

    Returns:
        The Axes.
    """
    ax = resolve_axes(ax)
    points = check_points(X)
    n, d = points.shape
    target_values = to_real_columns(Problem(points, y).y)[:, 0]
    column_labels = _make_column_labels(names, d)
    target_label = "y" if target is None else str(target)
    column_std = compute_column_std(points, np.full(n, 1 / n))
    _, eigenvectors = _compute_eigenpairs(_resolve_map(sigma, d), column_std)
    if not len(eigenvectors):
        ax.hist(target_values, 30, color="0.5")
        ax.set_xlabel(f"{target_label} (no direction is used)", parse_math=False)
        ax.set_ylabel("rows")
        ax.yaxis.set_major_locator(MaxNLocator(integer=True))
        return ax
    rows = np.linspace(0, n - 1, min(n, _MAX_POINTS)).astype(int)
    standardized = (points - points.mean(axis=0)) / np.where(column_std > 0, column_std, 1)
    Z = standardized[rows] @ eigenvectors[:2].T
    marker_area = float(np.clip(6000 / len(rows), 3, 20))
    if len(eigenvectors) == 1:
        ax.scatter(Z[:, 0], target_values[rows], s=marker_area, alpha=0.6, linewidths=0)
        ax.set_ylabel(target_label, parse_math=False)
    else:
        scatter = ax.scatter(Z[:, 0], Z[:, 1], s=marker_area, c=target_values[rows], linewidths=0)
        ax.figure.colorbar(scatter, ax=ax).set_label(target_label, parse_math=False)
        y_label = _format_projection(eigenvectors[1], column_labels)
        ax.set_ylabel(y_label, parse_math=False, size="small")
    x_label = _format_projection(eigenvectors[0], column_labels)
    ax.set_xlabel(x_label, parse_math=False, size="small")
    return ax


def _make_column_labels(names: Sequence[str] | None, d: int) -> list[str]:
    """Return `names` truncated to 28 characters, or x0, x1, … if it is None."""
    if names is None:
        return [f"x{j}" for j in range(d)]
    if len(names) != d:
        raise ValueError(f"There are {d} columns, but {len(names)} names.")
    return [
        label if len(label) <= _MAX_LABEL_LENGTH else label[: _MAX_LABEL_LENGTH - 1] + "…"
        for label in map(str, names)
    ]


def _resolve_map(sigma: ArrayLike | Vacuum, d: int) -> np.ndarray:
    """Return a U, (rank, d), with UᵀU = `sigma`."""
    return sigma.U if isinstance(sigma, Vacuum) else factor_metric(sigma, d)


def _compute_eigenpairs(U: np.ndarray, column_std: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues and eigenvectors of UᵀU on columns divided by `column_std`.

    The eigenvectors are rows, each with a positive entry of largest magnitude.
    """
    _, singular_values, axes = np.linalg.svd(U * column_std, full_matrices=False)
    return singular_values**2, axes * compute_leading_signs(axes)[:, None]


def _format_projection(loadings: np.ndarray, column_labels: list[str]) -> str:
    """Return the three largest terms of a linear projection, such as "0.80 x0 − 0.60 x1"."""
    magnitudes = np.abs(loadings)
    columns = [j for j in np.argsort(-magnitudes) if magnitudes[j] >= 0.1 * loadings.max()]
    terms = [
        f"{'−' if loadings[j] < 0 else '+'} {magnitudes[j]:.2f} {column_labels[j]}"
        for j in columns[:_MAX_FORMULA_TERMS]
    ]
    if len(columns) > _MAX_FORMULA_TERMS:
        terms.append("…")
    return " ".join(terms).removeprefix("+ ")

"""The plots in `vacua.report.landscape_plots`."""

import io

import numpy as np
import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure

from vacua import Problem, datasets, find_vacua
from vacua.landscape.sections import compute_plane_section
from vacua.report.landscape_plots import plot_metric, plot_scales, plot_slice, plot_target

MATHTEXT_NAMES = [r"$\bad{$", "$a$ per $b$"]


def render_svg(ax):
    buffer = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(buffer, format="svg")
    return buffer.getvalue()


def test_curve_is_J_and_markers_are_the_vacua():
    problem = Problem(*datasets.multi_scale(100))
    vacua = find_vacua(problem)
    ax = Figure().add_subplot()
    assert plot_scales(problem, vacua, ax) is ax
    curve, *markers, _ = ax.lines
    for length_scale, value in curve.get_xydata()[::10]:
        assert problem.value(length_scale**-2) == pytest.approx(value)
    actual = np.vstack([marker.get_xydata() for marker in markers])
    expected = np.array([[vacuum.sigma.item() ** -0.5, vacuum.value] for vacuum in vacua])
    assert actual == pytest.approx(expected)
    legend_lengths = [float(marker.get_label().split()[1]) for marker in markers]
    assert legend_lengths == pytest.approx(expected[:, 0], rel=0.05)


@pytest.mark.parametrize("X", [[0, 1], [[0, 0], [1, 2]], [[1, 1], [1, 1]]])
@pytest.mark.parametrize("y", [[1, 1], [1, -1]])
def test_vacua_at_zero_and_infinity_are_marked(X, y):
    markers = [line for line in plot_scales(Problem(X, y)).lines if "rank" in line.get_label()]
    assert len(markers) == 1
    assert np.isfinite(markers[0].get_xydata()).all()


def test_plane_section_has_J_and_the_flow_velocity():
    problem = Problem(*datasets.variable_selection(30, 2))
    section = compute_plane_section(problem, np.eye(2))
    grid_point = section.x[5], section.y[9]
    sigma = np.diag(10 ** np.array(grid_point))
    assert section.values[9, 5] == pytest.approx(problem.value(sigma))
    expected_velocity = -4 * problem.gradient(sigma).diagonal() / problem.X.var(axis=0) / np.log(10)
    assert section.velocities[:, 9, 5] == pytest.approx(expected_velocity)
    assert section.project_map(np.sqrt(sigma)) == pytest.approx(grid_point)


def test_names_are_not_parsed_as_mathtext():
    X, y = datasets.variable_selection(30, 2)
    problem = Problem(X, y)
    sigma = [[2, 1], [1, 2]]
    for ax in (
        plot_slice(problem, vacua=find_vacua(problem), names=MATHTEXT_NAMES),
        plot_metric(sigma, MATHTEXT_NAMES),
        plot_target(X, y, sigma, MATHTEXT_NAMES, MATHTEXT_NAMES[0]),
    ):
        svg = render_svg(ax)
        assert all(name in svg for name in MATHTEXT_NAMES)


def test_metric_plot_shows_eigenvalues_and_loadings():
    ax = plot_metric([[2, 10], [10, 200]], spread=[1, 0.1])
    assert [bar.get_height() for bar in ax.child_axes[0].patches] == pytest.approx([3, 1])
    assert np.abs(ax.images[0].get_array().data) == pytest.approx(np.full((2, 2), 0.5**0.5))


def test_target_plot_at_rank_one_and_zero():
    X, y = datasets.variable_selection(30, 2)
    plotted_points = plot_target(X, y, [0, 5]).collections[0].get_offsets().data
    standardized = (X[:, 1] - X[:, 1].mean()) / X[:, 1].std()
    assert plotted_points == pytest.approx(np.column_stack([standardized, y]))
    assert "no direction" in plot_target(X, y, 0).get_xlabel()


def test_slice_rejects_equal_axes():
    problem = Problem(*datasets.variable_selection(30, 2))
    with pytest.raises(ValueError, match="two different directions"):
        plot_slice(problem, (0, 0))

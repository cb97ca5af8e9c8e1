"""Density plots, which show the distribution of rows without the position of any one of them."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from scipy import ndimage

from vacua.report.effect_plots import BLUE

_HEXAGON_COUNT_LIMITS = 8, 36  # across the plot
_COUNT_COLORS = LinearSegmentedColormap.from_list("counts", ["#d5e4f3", BLUE, "#0d2b49"])
_GRID_SIZE = 60
_GRID_MARGIN = 0.12  # as a fraction of the points' range
_BANDWIDTH_FACTOR = 0.13  # the bandwidth for one point, as a fraction of the grid


def draw_hexagon_counts(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Draw on `ax` hexagons that are darker where they contain more of the points (`x`, `y`)."""
    hexagon_count = int(np.clip(0.7 * len(x) ** 0.5, *_HEXAGON_COUNT_LIMITS))
    ax.hexbin(
        x, y, gridsize=hexagon_count, mincnt=1, cmap=_COUNT_COLORS, norm=LogNorm(), linewidths=0.2
    )


class DensityGrid:
    """Kernel density estimates for the points Z, of shape (rows, 1 or 2), on a common grid.

    Attributes:
        coordinates: The centers of the grid's cells along each column of Z.
    """

    def __init__(self, Z: np.ndarray) -> None:
        self._Z = Z
        margins = _GRID_MARGIN * np.ptp(Z, axis=0)
        limits = zip(Z.min(axis=0) - margins, Z.max(axis=0) + margins, strict=True)
        self._edges = [np.linspace(low, high, _GRID_SIZE + 1) for low, high in limits]
        self.coordinates = [(edges[1:] + edges[:-1]) / 2 for edges in self._edges]
        self._bandwidth = _BANDWIDTH_FACTOR * _GRID_SIZE * len(Z) ** -0.2

    def sum_values(self, values: np.ndarray) -> np.ndarray:
        """Return the Gaussian-weighted sum of `values` (rows,) at each cell of the grid.

        A point has the weight 1 at its own cell. The result's first axis is Z's last column.
        """
        sums, _ = np.histogramdd(self._Z, self._edges, weights=values.astype(float))
        peak_height = (2 * np.pi * self._bandwidth**2) ** (-sums.ndim / 2)
        return ndimage.gaussian_filter(sums.T, self._bandwidth, mode="constant") / peak_height

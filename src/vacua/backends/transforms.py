"""Derivatives through the components' feature maps, and the transform of a training batch."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from vacua.backends.arrays import allocate_aligned, allocate_contiguous
from vacua.backends.cpu import pair_loops, transform_loops
from vacua.backends.cpu.jit import TaskGraph
from vacua.backends.cpu.transform_loops import SelectedRows
from vacua.backends.packing import TILE_SIZE, view_as_tiles
from vacua.backends.points import Points, apply_lookup, locate_on_knots
from vacua.backends.terms import ComponentLike, WarpLike


def compute_warp_derivatives(warp: WarpLike | None, X: np.ndarray) -> np.ndarray:
    """Return the derivative of `warp` at each entry of `X`, (n, d). It is 1 in other columns."""
    derivatives = np.ones(X.shape)
    if warp:
        pieces = np.arange(len(warp.columns)), warp.piece_of(locate_on_knots(warp, X))
        value_steps = warp.values[:, 1:][pieces] - warp.values[pieces]
        knot_steps = warp.knots[:, 1:][pieces] - warp.knots[pieces]
        derivatives[:, warp.columns] = value_steps / knot_steps
    return derivatives


def backpropagate_to_inputs(
    component: ComponentLike, X: np.ndarray, feature_gradients: np.ndarray
) -> np.ndarray:
    """Return the gradients with respect to `X`, (n, d), by the chain rule through `component`.

    `feature_gradients` is (n, component.width), at the rows of `X`. Codes have no gradient.
    """
    feature_map = component.feature_map
    scaled_columns = feature_map.columns[feature_map.code_count : feature_map.scaled_count]
    numeric_gradients = feature_gradients[:, 2 * feature_map.code_count :]
    scaled_gradients = numeric_gradients[:, : len(scaled_columns)]
    projection_gradients = numeric_gradients[:, len(scaled_columns) :]
    gradients = projection_gradients @ feature_map.U
    gradients[:, scaled_columns] += scaled_gradients * feature_map.scales[scaled_columns]
    if component.warp:
        gradients *= compute_warp_derivatives(component.warp, apply_lookup([component], X))
    return gradients


def allocate_gradients(
    components: Sequence[ComponentLike],
) -> tuple[np.ndarray, list[tuple[np.ndarray, ...]]]:
    """Allocate zeroed gradients for the scales, U and warp values of each of `components`.

    Returns:
        One flat buffer, and for each component its three views of that buffer.
    """
    shapes = []
    for component in components:
        feature_map = component.feature_map
        shapes += [feature_map.scales.shape, feature_map.U.shape, feature_map.warp_values.shape]
    buffer, views = allocate_contiguous(shapes)
    return buffer, [tuple(views[start : start + 3]) for start in range(0, len(views), 3)]


class BatchTransform:
    """Buffers and graphs for the forward and backward passes of a batch through feature maps.

    Args:
        components: Their arrays may change in place, but must keep their pattern of zeros.
        sources: For each component, its X and the positions of X on the knots of its warp.
        batch_size: The number of rows in a batch.
        dtype: That of the points.

    Attributes:
        row_indices: Input: the rows of X in the batch.
        term_weights: Input: the weight of each component.
        forward_graph: Sets `points` from those two, and zeroes `parameter_gradients`.
        points: The batch in feature space.
        feature_gradients: Input of the backward pass, (D, batch size padded to whole tiles).
        backward_graph: Adds to `parameter_gradients`.
        parameter_gradients: A flat buffer, laid out as by `allocate_gradients`.
    """

    def __init__(
        self,
        components: Sequence[ComponentLike],
        sources: Sequence[tuple[np.ndarray, np.ndarray]],
        batch_size: int,
        dtype: DTypeLike,
    ) -> None:
        self.points = Points.allocate_zeros(components, batch_size, dtype)
        self.row_indices = np.zeros(batch_size, np.int64)
        self.term_weights = np.zeros(len(components))
        padded_size = -(-batch_size // TILE_SIZE) * TILE_SIZE
        feature_count = self.points.rows.shape[1]
        features, self.feature_gradients = allocate_aligned((2, feature_count, padded_size), dtype)
        self.points.tiles = view_as_tiles(features)
        self.parameter_gradients, component_gradients = allocate_gradients(components)

        forward_graphs = [self.points.bind_term_weights(self.term_weights)]
        backward_graphs = []
        for component, (X, positions), columns, gradients in zip(
            components, sources, self.points.term_slices, component_gradients, strict=True
        ):
            feature_map = component.feature_map
            source = SelectedRows(X, positions, self.row_indices)
            warped = allocate_aligned((len(feature_map.columns), batch_size), float)
            forward_graphs.append(
                transform_loops.run_forward.bind_call(
                    feature_map, source, warped, features[columns], self.points.rows[:, columns]
                )
            )
            backward_graphs.append(
                transform_loops.run_backward.bind_call(
                    feature_map,
                    source,
                    warped,
                    self.feature_gradients[columns],
                    component.term.power,
                    np.zeros(batch_size),
                    gradients,
                )
            )
        forward_graphs.append(pair_loops.clear_matrix.bind_call(self.parameter_gradients[None]))
        self.forward_graph = sum(forward_graphs, TaskGraph())
        self.backward_graph = sum(backward_graphs, TaskGraph())

"""Kernel sums at a few rows, where binding the calls would take longer than the arithmetic."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vacua.backends.cpu import pair_loops
from vacua.backends.cpu.blocks import BLOCK_ROWS
from vacua.backends.packing import to_tiles
from vacua.backends.points import Points, TransformTask, apply_lookup, bind_transforms
from vacua.backends.terms import ComponentLike

MAX_PREPARED_ROWS = 16


class KernelExpansion(NamedTuple):
    """The function Σ_j alpha[j] k(·, centers[j]), in float64. `alpha` is (centers, targets)."""

    components: Sequence[ComponentLike]
    centers: Points
    alpha: np.ndarray


class _Workspace:
    """Input and output buffers for inputs of one shape, and the graph that is bound to them."""

    def __init__(
        self,
        expansions: Sequence[KernelExpansion],
        alpha_tiles: Sequence[np.ndarray],
        input_shape: tuple[int, ...],
    ) -> None:
        row_count = input_shape[0]
        self._transforms: list[TransformTask] = []
        self._outputs: list[np.ndarray] = []
        product_calls = []
        for (components, centers, alpha), tiles in zip(expansions, alpha_tiles, strict=True):
            points = Points.allocate_zeros(components, row_count, float)
            output = np.zeros((alpha.shape[1], row_count))
            self._transforms.append(TransformTask(components, np.zeros(input_shape), points))
            self._outputs.append(output)
            kernel = centers.get_packed_kernel()
            product_calls.append((points.rows, centers.tiles, len(centers), kernel, tiles, output))
        # Omitting the default lets full blocks share their machine code with `multiply_gram`.
        constants = {"block_rows": 1} if row_count < BLOCK_ROWS else {}
        self._graph = (
            bind_transforms(self._transforms)
            + pair_loops.clear_matrix.bind_calls([(output,) for output in self._outputs])
            + pair_loops.add_gram_product.bind_calls(product_calls, **constants)
        )

    def evaluate_sums(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return each expansion at its own array of `inputs`."""
        for transform, X in zip(self._transforms, inputs, strict=True):
            transform.X[:] = apply_lookup(transform.components, X)
        self._graph()
        return [output.T.copy() for output in self._outputs]


class PreparedSums:
    """Evaluates several `expansions` on the host, in one native call.

    It is thread-safe: each call takes a workspace that no other call is using.
    """

    def __init__(self, expansions: Sequence[KernelExpansion]) -> None:
        self._expansions = expansions
        self._alpha_tiles = [to_tiles(expansion.alpha, float) for expansion in expansions]
        self._idle_workspaces: dict[int, list[_Workspace]] = defaultdict(list)  # by row count

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return each expansion at its own array of `inputs`, as (n, targets).

        All `inputs` have the same shape (n, d), with n from 1 to MAX_PREPARED_ROWS.
        """
        idle_workspaces = self._idle_workspaces[len(inputs[0])]
        try:
            workspace = idle_workspaces.pop()
        except IndexError:
            workspace = _Workspace(self._expansions, self._alpha_tiles, inputs[0].shape)
        sums = workspace.evaluate_sums(inputs)
        idle_workspaces.append(workspace)
        return sums

"""The objective of a training batch, and the buffers in which a backend evaluates it.

With A = K + diag(ridge) and α = A⁻¹y, a loss L has the gradient W = 2 ∂L/∂A. An objective's loss
function returns L and the vectors that W is built from. The same function runs on NumPy arrays and
on PyTorch tensors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vacua.backends.arrays import DeviceArray
from vacua.backends.cpu.jit import TaskGraph
from vacua.backends.points import Points


class SolvedBatch(NamedTuple):
    """The arguments of a loss function, in float64.

    Attributes:
        alpha: (targets, rows).
        y: (targets, rows).
        residual_weights: (rows,).
        factor_diagonal: (rows,), the diagonal of the Cholesky factor of A.
        inverse_diagonal: (rows,), the diagonal of A⁻¹. It is defined only for leave-one-out losses.
    """

    alpha: DeviceArray
    y: DeviceArray
    residual_weights: DeviceArray
    factor_diagonal: DeviceArray
    inverse_diagonal: DeviceArray


class BatchObjective(NamedTuple):
    """A loss function, and the structure of its gradient W.

    Attributes:
        loss_function: `loss_function(batch, pools_targets)` returns L and v, (targets, rows), for
            W = −vαᵀ − αvᵀ. It must not branch on the values in its arrays.
        has_log_determinant: Whether W also contains A⁻¹ / rows.
        is_leave_one_out: If true, the loss function returns L, Av and c, (rows,), and W also
            contains A⁻¹ diag(c) A⁻¹.
    """

    loss_function: Callable[[SolvedBatch, bool], tuple[Any, ...]]
    has_log_determinant: bool = False
    is_leave_one_out: bool = False

    @property
    def needs_inverse(self) -> bool:
        """Whether W involves A⁻¹."""
        return self.has_log_determinant or self.is_leave_one_out


class BatchStep:
    """The input and output buffers for evaluating `objective` on one batch after another.

    The caller sets the features of `points`, `ridge`, `y` and `residual_weights` in place, and then
    calls `run_steps`.

    Args:
        objective: The loss.
        pools_targets: Passed to the loss function: whether the targets share one scale.
        points: n points.
        target_count: The number of targets.
        feature_gradients: The output buffer, (D, n padded to whole tiles), for each feature's
            Σ_j W_ij η𝒦′_ij (z_i − z_j).

    Attributes:
        loss: Output, (1, 1).
        gradient_diagonal: Output, (n, 1): the diagonal of W.
        term_sums: Output: Σ_ij W_ij k_ij for each term.
        workspace: What the CPU backend has bound to these buffers, from their first run on.
    """

    def __init__(
        self,
        objective: BatchObjective,
        pools_targets: bool,
        points: Points,
        target_count: int,
        feature_gradients: np.ndarray,
    ) -> None:
        self.objective = objective
        self.pools_targets = pools_targets
        self.points = points
        self.y = np.zeros((target_count, len(points)))
        self.ridge = np.zeros(len(points))
        self.residual_weights = np.zeros(len(points))
        self.feature_gradients = feature_gradients
        self.loss = np.zeros((1, 1))
        self.gradient_diagonal = np.zeros((len(points), 1), points.dtype)
        self.term_sums = np.zeros(len(points.terms))
        self.input_graph = TaskGraph()
        self.output_graph = TaskGraph()
        self.workspace: Any = None

    def attach_graphs(self, input_graph: TaskGraph, output_graph: TaskGraph) -> None:
        """Run `input_graph` at the start of each step, and `output_graph` at its end.

        `output_graph` may read `feature_gradients` and `gradient_diagonal`.
        """
        self.input_graph = input_graph
        self.output_graph = output_graph
        self.workspace = None

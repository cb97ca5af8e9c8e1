"""A training step on the CPU: a compiled solve, the loss function in NumPy, a compiled gradient.

`objectives` defines A, α, v, c and W. Matrices hold their upper triangles, so R = Lᵀ.
"""

import numpy as np

from vacua.backends.arrays import allocate_aligned, require_positive_definite
from vacua.backends.cpu import linalg_loops, pair_loops
from vacua.backends.cpu.jit import JitFunction, TaskGraph
from vacua.backends.cpu.linalg_loops import ACCUMULATE, FULL_OUTPUT, LOWER_TRIANGULAR_INPUTS
from vacua.backends.cpu.tracing import Array, for_range
from vacua.backends.objectives import BatchStep, SolvedBatch
from vacua.backends.packing import view_as_tiles


@JitFunction
def _initialize_system(A: Array, ridge: Array, y: Array, alpha: Array, info: Array) -> None:
    """Add `ridge` to the diagonal of `A`, copy `y` to `alpha`, and clear `info`."""
    info[0] = 0
    for i in for_range(A.shape[0]):
        A[i, i] += ridge[i]
        for t in for_range(y.shape[0]):
            alpha[t, i] = y[t, i]


@JitFunction
def _copy_diagonal(matrix: Array, out: Array) -> None:
    """Copy the diagonal of `matrix` to the column `out`."""
    for i in for_range(matrix.shape[0]):
        out[i, 0] = matrix[i, i]


def bind_feature_gradients(step: BatchStep, W: np.ndarray) -> TaskGraph:
    """Return a graph that sets the gradients and term sums of `step` from W's upper triangle."""
    points = step.points
    graph = pair_loops.clear_matrix.bind_call(step.feature_gradients)
    for term_index in range(len(points.terms)):
        graph += pair_loops.add_symmetric_feature_gradients.bind_call(
            points.rows,
            points.tiles,
            points.get_packed_kernel(0),
            points.get_packed_kernel(1),
            W,
            term_index,
            view_as_tiles(step.feature_gradients),
            step.term_sums,
        )
    return graph + _copy_diagonal.bind_call(W, step.gradient_diagonal)


class StepWorkspace:
    """The intermediate arrays of `step`, and the two graphs that are bound to them.

    Attributes:
        solve_graph: Runs the step's input graph, and computes R, α and, if needed, A⁻¹.
        gradient_graph: Computes W and the step's gradients, and runs its output graph.
    """

    def __init__(self, step: BatchStep) -> None:
        target_count, n = step.y.shape
        dtype = step.points.dtype
        self._R, self._inverse_factor, self._inverse = allocate_aligned((3, n, n), dtype)
        self._alpha, self._v = allocate_aligned((2, target_count, n), dtype)
        self._c = allocate_aligned((n,), dtype)
        # The products for W sum over the rows, or over the targets.
        self._panel = linalg_loops.allocate_panel(max(n, target_count), dtype)
        self._info = np.zeros(1, np.int64)
        # W overwrites a matrix that is no longer needed by then.
        self._W = self._inverse_factor if step.objective.is_leave_one_out else self._inverse

        self.solve_graph = step.input_graph + self._bind_solve(step)
        self.gradient_graph = (
            self._bind_loss_gradient(step)
            + bind_feature_gradients(step, self._W)
            + step.output_graph
        )

    def _bind_cholesky_solve(self, rows: np.ndarray) -> TaskGraph:
        """Return a graph that overwrites each of `rows` with A⁻¹ times it."""
        calls = [(self._R, rows, False), (self._R, rows, True)]
        return linalg_loops.substitute_rows.bind_calls(calls)

    def _bind_product(
        self, left: np.ndarray, weights: np.ndarray, right: np.ndarray, flags: int, out: np.ndarray
    ) -> TaskGraph:
        """Return a graph that computes leftᵀ diag(weights) right."""
        bind_call = linalg_loops.multiply_weighted.bind_call
        return bind_call(left, weights, right, flags, self._panel, out)

    def _bind_solve(self, step: BatchStep) -> TaskGraph:
        points = step.points
        n = len(points)
        R = self._R
        kernel = points.get_packed_kernel()
        graph = pair_loops.fill_gram.bind_call(points.rows, points.tiles, n, kernel, 0, R)
        graph += _initialize_system.bind_call(R, step.ridge, step.y, self._alpha, self._info)
        graph += linalg_loops.factorize_strip.bind_call(R, 0, self._panel, self._info)
        graph += self._bind_cholesky_solve(self._alpha)
        if not step.objective.needs_inverse:
            return graph

        if step.objective.is_leave_one_out:
            weights = np.ones(n, R.dtype)
            flags = LOWER_TRIANGULAR_INPUTS | FULL_OUTPUT
        else:  # W starts as A⁻¹ / n
            weights = np.full(n, 1 / n, R.dtype)
            flags = LOWER_TRIANGULAR_INPUTS
        inverse_factor = self._inverse_factor
        graph += linalg_loops.invert_factor.bind_call(R, self._panel, inverse_factor)
        graph += self._bind_product(inverse_factor, weights, inverse_factor, flags, self._inverse)
        return graph

    def _bind_loss_gradient(self, step: BatchStep) -> TaskGraph:
        """Return a graph that computes the upper triangle of W."""
        graph = TaskGraph()
        if step.objective.is_leave_one_out:
            graph += self._bind_cholesky_solve(self._v)
            graph += self._bind_product(self._inverse, self._c, self._inverse, 0, self._W)
        negative_ones = np.full(len(self._v), -1, self._v.dtype)
        first_flags = ACCUMULATE if step.objective.needs_inverse else 0
        graph += self._bind_product(self._v, negative_ones, self._alpha, first_flags, self._W)
        graph += self._bind_product(self._alpha, negative_ones, self._v, ACCUMULATE, self._W)
        return graph

    def evaluate_loss(self, step: BatchStep) -> None:
        """After `solve_graph`, set the loss of `step` and the vectors for `gradient_graph`."""
        require_positive_definite(self._info.item())
        batch = SolvedBatch(
            alpha=self._alpha.astype(float),
            y=step.y,
            residual_weights=step.residual_weights,
            factor_diagonal=self._R.diagonal().astype(float),
            inverse_diagonal=self._inverse.diagonal().astype(float),
        )
        results = step.objective.loss_function(batch, step.pools_targets)
        step.loss[:] = results[0]
        self._v[:] = results[1]
        if step.objective.is_leave_one_out:
            self._c[:] = results[2]


def run_step(step: BatchStep) -> None:
    """Set the outputs of `step`, on the calling thread."""
    if step.workspace is None:
        step.workspace = StepWorkspace(step)
    step.workspace.solve_graph()
    # As on a device, a nearly singular A gives a non-finite loss without a warning.
    with np.errstate(all="ignore"):
        step.workspace.evaluate_loss(step)
    step.workspace.gradient_graph()

"""The `Backend` for PyTorch devices. Points are copied to the device once, and stay there."""

import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from subprocess import CalledProcessError
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vacua.backends.arrays import (
    DeviceArray,
    convert_like,
    require_positive_definite,
    to_device,
    to_host,
)
from vacua.backends.blas_threads import SharedSetting
from vacua.backends.objectives import BatchObjective, BatchStep, SolvedBatch
from vacua.backends.packing import PackedKernel
from vacua.backends.points import Points
from vacua.backends.protocol import NoisyPoints, WeightRows
from vacua.backends.threads import compute_chunk_slices
from vacua.backends.torch import linalg
from vacua.backends.torch.cuda_graphs import GraphCache
from vacua.backends.torch.profiles import DeviceKernel, evaluate_kernel

_MIN_TRITON_ARCHITECTURE = 80
_MAX_SUM_LENGTH = 8192  # longer sums are carried in float64


def _can_use_triton() -> bool:
    """Return whether Triton is installed, supports the GPU, and finds a C compiler."""
    if not find_spec("triton"):
        return False
    try:
        target = import_module("triton").runtime.driver.active.get_current_target()
        return target.arch >= _MIN_TRITON_ARCHITECTURE
    except RuntimeError, OSError, AssertionError, TypeError, CalledProcessError:
        return False


@contextmanager
def _disable_tf32() -> Generator[None]:
    """Disable TF32, which the program may have enabled: its 10-bit mantissa would ruin a solve.

    A level with no precision of its own reports its parent's. So the levels are overridden from the
    top, and only a value that is still there, which must be an explicit one, is restored.
    """
    # PyTorch keeps the setting for all CUDA operations under `cudnn`.
    levels: list[Any] = [torch.backends, torch.backends.cudnn, torch.backends.cuda.matmul]
    with ExitStack() as stack:
        for level in levels:
            if level.fp32_precision not in ("none", "ieee"):
                stack.callback(setattr, level, "fp32_precision", level.fp32_precision)
                level.fp32_precision = "ieee"
        yield


_full_precision = SharedSetting(_disable_tf32)


@dataclass
class _DevicePoints:
    """The copy of one set of points on the device."""

    features: Tensor  # (D, n), so that adjacent GPU threads read adjacent addresses
    kernels: dict[int, DeviceKernel] = field(default_factory=dict)  # by derivative order


@dataclass
class _DeviceGram:
    """A `SymmetricGram` that evaluates all pairs in every product."""

    backend: TorchBackend
    points: Points

    def multiply_vectors(self, vectors: np.ndarray) -> np.ndarray:
        return self.backend.multiply_gram(self.points, self.points, vectors, order=0)

    def find_preceding_neighbors(self, count: int) -> np.ndarray:
        points = self.points
        return self.backend.find_nearest_neighbors(points, points, count, preceding_only=True)


class TorchBackend:
    """The `Backend` on the PyTorch device `name`. That protocol documents the methods.

    Attributes:
        fused_kernels: The module `triton_products`, or None if Triton cannot be used.
    """

    def __init__(self, name: str) -> None:
        if torch.__version__ < "2.9":  # compared as versions
            raise ValueError(
                f"device={name!r} needs PyTorch 2.9 or later, not {torch.__version__}."
            )
        self.name = name
        self.device = torch.device(name.removeprefix("torch-"))
        is_gpu = self.device.type == "cuda"
        if is_gpu and (self.device.index or 0) >= torch.cuda.device_count():
            raise ValueError(
                f"device={name!r} is absent: PyTorch {torch.__version__} sees "
                f"{torch.cuda.device_count()} CUDA devices. Pass device='cpu'."
            )
        if is_gpu and self.device.index is None:  # each thread has its own current device
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.fused_kernels: Any = None
        if _can_use_triton() if is_gpu else os.environ.get("TRITON_INTERPRET") == "1":
            self.fused_kernels = import_module("vacua.backends.torch.triton_products")
        self._block_size = 2**26 if is_gpu else 2**20  # the entries of a temporary tensor
        self._graphs = GraphCache(self.device)
        self._device_points: weakref.WeakKeyDictionary[Points, _DevicePoints] = (
            weakref.WeakKeyDictionary()
        )
        self._lock = threading.Lock()
        # PyTorch loads its solvers on first use, and fails if two threads do that at once.
        linalg.compute_cholesky(torch.eye(2, dtype=torch.float32, device=self.device))

    @contextmanager
    def activate_device(self) -> Generator[None]:
        try:
            with _full_precision.hold_setting(), torch.autocast(self.device.type, enabled=False):
                yield
        except torch.OutOfMemoryError as error:
            raise MemoryError(f"{self.device} has too little memory. Pass device='cpu'.") from error

    def map_tasks[Task, Result](
        self, function: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> list[Result]:
        # Threads that only launch kernels would contend for the GIL.
        return [function(task) for task in tasks]

    def _to_device(self, array: DeviceArray, dtype: torch.dtype | None = None) -> Tensor:
        return to_device(array, self.device, dtype)

    def _get_device_points(self, points: Points) -> _DevicePoints:
        with self._lock:
            if points not in self._device_points:
                features = self._to_device(points.rows).T.contiguous()
                self._device_points[points] = _DevicePoints(features)
            return self._device_points[points]

    def _get_features(self, points: Points) -> Tensor:
        return self._get_device_points(points).features

    def _get_kernel(self, points: Points, order: int = 0) -> DeviceKernel:
        kernels = self._get_device_points(points).kernels
        if order not in kernels:
            host_kernel = points.get_packed_kernel(order)
            tensors = PackedKernel._make(map(self._to_device, host_kernel))
            kernels[order] = DeviceKernel(tensors, host_kernel.layout)
        return kernels[order]

    def _split_rows(self, row_count: int, entries_per_row: int) -> list[slice]:
        """Split `row_count` rows into slices whose temporary tensors fit in one block."""
        return compute_chunk_slices(row_count, max(self._block_size // (entries_per_row + 1), 1))

    def _evaluate_gram(self, a: Tensor, b: Tensor, kernel: DeviceKernel) -> Tensor:
        """Return k(a_i, b_j) for the (D, count) tensors `a` and `b`."""
        if self.fused_kernels and a.numel() and b.numel():
            return self.fused_kernels.compute_gram(a, b, kernel.tensors)
        gram = a.new_empty((a.shape[1], b.shape[1]))
        for rows in self._split_rows(a.shape[1], b.shape[1]):
            gram[rows] = evaluate_kernel(a[:, rows, None], b[:, None], kernel)
        return gram

    def compute_gram(self, a: Points, b: Points, order: int, upper_only: bool) -> Tensor:
        kernel = self._get_kernel(b, order)
        return self._evaluate_gram(self._get_features(a), self._get_features(b), kernel)

    def _multiply_on_device(self, a: Points, b: Points, vectors: Tensor, order: int = 0) -> Tensor:
        a_features = self._get_features(a)
        b_features = self._get_features(b)
        kernel = self._get_kernel(b, order)
        fused = self.fused_kernels
        is_empty = not (a_features.numel() and b_features.numel())
        if fused and not is_empty and vectors.shape[1] <= fused.MAX_VECTORS:
            return fused.multiply_gram(a_features, b_features, kernel.tensors, vectors)
        product = vectors.new_zeros((len(a), vectors.shape[1]), dtype=torch.float64)
        for columns in compute_chunk_slices(len(b), _MAX_SUM_LENGTH):
            for rows in self._split_rows(len(a), columns.stop - columns.start):
                block = self._evaluate_gram(a_features[:, rows], b_features[:, columns], kernel)
                product[rows] += block @ vectors[columns]
        return product

    def multiply_gram(self, a: Points, b: Points, vectors: np.ndarray, order: int) -> np.ndarray:
        device_vectors = self._to_device(vectors, self._get_features(a).dtype)
        return to_host(self._multiply_on_device(a, b, device_vectors, order))

    def compute_normal_product(
        self,
        a: Points,
        b: Points,
        vectors: np.ndarray,
        weights: np.ndarray,
        targets: np.ndarray | None,
    ) -> np.ndarray:
        dtype = self._get_features(a).dtype
        residuals = self._multiply_on_device(a, b, self._to_device(vectors, dtype))
        if targets is not None:
            residuals = residuals - self._to_device(targets)
        weighted_residuals = (self._to_device(weights)[:, None] * residuals).to(dtype)
        return to_host(self._multiply_on_device(b, a, weighted_residuals))

    def make_symmetric_gram(
        self, points: Points, cache_bytes: float, quantized: bool
    ) -> _DeviceGram:
        return _DeviceGram(self, points)

    def make_outer_weights(self, left: np.ndarray, right: np.ndarray) -> WeightRows:
        device_left = self._to_device(left)
        device_right = self._to_device(right)
        return lambda rows: device_left[rows] @ device_right.T

    def compute_feature_gradients(
        self,
        a: Points,
        b: Points,
        weights: WeightRows,
        coordinates: tuple[Points, Points],
        order: int,
    ) -> Tensor:
        a_features = self._get_features(a)
        b_features = self._get_features(b)
        a_coordinates, b_coordinates = map(self._get_features, coordinates)
        derivative = self._get_kernel(b, order)
        gradients = a_features.new_zeros((len(a_coordinates), len(a)), dtype=torch.float64)
        for rows in self._split_rows(len(a), len(b) * len(a_coordinates)):
            W = self._to_device(weights(rows), a_features.dtype)
            for term_index, term in enumerate(b.terms):
                features = coordinates[1].term_slices[term_index]
                row_coordinates = a_coordinates[features, rows, None]
                differences = row_coordinates - b_coordinates[features, None, :]
                # Where a code is unequal, its gap is the difference, and each point gets half.
                codes = slice(0, term.codes)
                gaps = slice(term.codes, 2 * term.codes)
                differences[gaps] = (differences[codes] != 0) * row_coordinates[gaps]
                differences[codes] = 0
                if term.power == 1:
                    differences.sign_()
                differences[gaps] /= 2
                term_derivative = derivative.select_term(term_index)
                differences *= W * self._evaluate_gram(
                    a_features[:, rows], b_features, term_derivative
                )
                gradients[features, rows] = differences.sum(dim=2)
        return gradients.T

    def find_nearest_neighbors(
        self, a: Points, b: Points, count: int, preceding_only: bool = False
    ) -> np.ndarray:
        a_features = self._get_features(a)
        b_features = self._get_features(b)
        kernel = self._get_kernel(b)
        neighbors = torch.full((len(a), count), -1, device=self.device)
        indices = torch.arange(len(b), device=self.device)
        for rows in self._split_rows(len(a), len(b)):
            candidate_count = rows.stop if preceding_only else len(b)
            block = self._evaluate_gram(
                a_features[:, rows], b_features[:, :candidate_count], kernel
            )
            if preceding_only:
                block[:, rows].masked_fill_(indices[rows] >= indices[rows, None], -torch.inf)
            values, top_indices = block.topk(min(count, candidate_count), dim=1, sorted=False)
            neighbors[rows, :candidate_count] = top_indices.masked_fill(values == -torch.inf, -1)
        return to_host(neighbors)

    def regress_on_neighbors(
        self, queries: NoisyPoints, references: NoisyPoints, neighbors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        indices = self._to_device(neighbors)
        kernel = self._get_kernel(references.points)
        features = self._get_features(queries.points).T, self._get_features(references.points).T
        factors = self._to_device(queries.factors), self._to_device(references.factors)
        noise = self._to_device(queries.noise), self._to_device(references.noise)

        def gather_neighborhoods(values: tuple[Tensor, Tensor], rows: slice) -> Tensor:
            """Return, for each query, the values of its neighbors followed by its own."""
            query_values, reference_values = values
            return torch.cat([reference_values[indices[rows]], query_values[rows, None]], dim=1)

        size = indices.shape[1] + 1
        entries_per_row = size * max(8 * size, features[0].shape[1], factors[0].shape[1])
        results = noise[0].new_empty((len(indices), size))
        for rows in self._split_rows(len(indices), entries_per_row):
            z = gather_neighborhoods(features, rows).permute(2, 0, 1).contiguous()
            local_factors = gather_neighborhoods(factors, rows)
            covariances = evaluate_kernel(z[..., None], z[:, :, None], kernel).double()
            covariances -= local_factors @ local_factors.mT
            is_present = torch.nn.functional.pad(indices[rows] >= 0, (0, 1), value=True)
            covariances *= is_present[:, :, None] & is_present[:, None]
            results[rows] = _regress_last_variable(covariances, gather_neighborhoods(noise, rows))
        return to_host(results[:, :-1]), to_host(results[:, -1])

    def run_steps(self, steps: Sequence[BatchStep]) -> None:
        for step in steps:
            step.input_graph()
            points = step.points
            kernel = points.get_packed_kernel(0)
            derivative = points.get_packed_kernel(1)
            arrays = [points.rows, *kernel, *derivative, step.ridge, step.y, step.residual_weights]
            layouts = kernel.layout.tobytes(), derivative.layout.tobytes()
            key = step.objective, step.pools_targets, layouts
            function = partial(self._evaluate_step, step.objective, step.pools_targets, points)
            loss, diagonal, gradients, term_sums = self._graphs.run_function(key, function, arrays)
            step.loss[:] = loss
            step.gradient_diagonal[:, 0] = diagonal
            step.feature_gradients[:, : len(points)] = gradients.T
            step.term_sums[:] = term_sums
            step.output_graph()

    def _evaluate_step(
        self, objective: BatchObjective, pools_targets: bool, template: Points, inputs: list[Tensor]
    ) -> list[Tensor]:
        """Return the loss, the diagonal of W, the feature gradients and the term sums of a step.

        All values come from `inputs`, as `run_steps` lists them. `template` gives only the layout.
        """
        rows = inputs[0]
        packed_kernels = PackedKernel._make(inputs[1:4]), PackedKernel._make(inputs[4:7])
        ridge, y, residual_weights = inputs[7:]
        features = rows.T.contiguous()
        kernels = {
            order: DeviceKernel(tensors, template.get_packed_kernel(order).layout)
            for order, tensors in enumerate(packed_kernels)
        }
        # A new object, so that the tensors of this graph do not stand for the caller's points.
        points = template.with_rows(template.rows)
        with self._lock:
            self._device_points[points] = _DevicePoints(features, kernels)

        A = self._evaluate_gram(features, features, kernels[0])
        A.reshape(-1)[:: len(points) + 1] += convert_like(ridge, A)
        loss, W = _compute_loss_gradient(objective, pools_targets, A.T, y, residual_weights)
        gradients = self.compute_feature_gradients(
            points, points, W.__getitem__, (points, points), order=1
        )
        row_sums = gradients.new_zeros((len(points.terms), len(points)))
        for term_index in range(len(points.terms)):
            term_gram = self._evaluate_gram(features, features, kernels[0].select_term(term_index))
            row_sums[term_index] = (W * term_gram).sum(dim=1)
        return [loss, W.diagonal(), gradients, row_sums.sum(dim=1)]


def _compute_loss_gradient(
    objective: BatchObjective, pools_targets: bool, A: Tensor, y: Tensor, residual_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the loss L and W = 2 ∂L/∂A, as `objectives` defines them."""
    factor, info = linalg.compute_cholesky(A)
    require_positive_definite(info)
    alpha = linalg.solve_cholesky(factor, y.T)
    # Without the inverse, the loss function does not read its diagonal.
    inverse = linalg.invert_cholesky(factor) if objective.needs_inverse else factor
    batch = SolvedBatch(
        alpha=convert_like(alpha.T, y),
        y=y,
        residual_weights=residual_weights,
        factor_diagonal=convert_like(factor.diagonal(), y),
        inverse_diagonal=convert_like(inverse.diagonal(), y),
    )
    results = objective.loss_function(batch, pools_targets)
    v = convert_like(results[1].T, alpha)
    if objective.is_leave_one_out:
        v = inverse @ v
        W = (inverse * convert_like(results[2], alpha)) @ inverse - v @ alpha.T
    else:
        W = -(v @ alpha.T)
    W = W - alpha @ v.T
    if objective.has_log_determinant:
        W = W + inverse / len(A)
    return results[0], W


def _regress_last_variable(covariances: Tensor, noise: Tensor) -> Tensor:
    """Regress the last variable on the others, for each matrix of `covariances`, (n, m, m).

    `noise`, (n, m), is added to the diagonals, and conditional variances are clipped there against
    rounding. Each row of the result holds the m − 1 weights, and then the conditional variance.
    """
    diagonal = covariances.diagonal(dim1=1, dim2=2)
    diagonal += noise
    for k in range(noise.shape[1] - 1):  # Gauss-Jordan elimination
        diagonal[:, k].clamp_(min=noise[:, k])
        multipliers = covariances[:, :, k] / diagonal[:, k, None]
        multipliers[:, k] = 0
        pivot_row = covariances[:, None, k, k + 1 :].clone()
        covariances[:, :, k + 1 :].addcmul_(multipliers[:, :, None], pivot_row, value=-1)
    results = covariances[:, :, -1] / diagonal
    results[:, -1] = torch.maximum(diagonal[:, -1], noise[:, -1])
    return results

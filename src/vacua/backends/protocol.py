"""The interfaces that the CPU and PyTorch backends implement.

`Backend` sums over pairs of points, and `devices.use_device` selects it. `LinearAlgebra` is
selected by its matrix instead, because a factor stays on its device after that context has ended.
The functions in `products`, `neighbors` and `linalg` document the shapes and results.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from vacua.backends.arrays import DeviceArray
from vacua.backends.objectives import BatchStep
from vacua.backends.points import Points

type WeightRows = Callable[[slice], DeviceArray]  # returns these rows of a weight matrix


class NoisyPoints(NamedTuple):
    """Points with the covariance k(x, x′) − factor·factor′, plus noise on the diagonal.

    Attributes:
        points: n points.
        factors: (n, m) with m ≥ 1, in the dtype of the points.
        noise: (n,), positive.
    """

    points: Points
    factors: DeviceArray
    noise: np.ndarray


class SymmetricGram(Protocol):
    """The Gram matrix K of one set of points, which is never stored as a whole."""

    def multiply_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Return K times `vectors`, (n, k)."""

    def find_preceding_neighbors(self, count: int) -> np.ndarray:
        """Return each point's `count` nearest neighbors among the points before it."""


class Backend(Protocol):
    """The operations whose cost is quadratic in the number of points."""

    name: str  # as `open_device` accepts it

    def activate_device(self) -> AbstractContextManager[None]:
        """Return a context that applies the settings which the other methods need."""

    def map_tasks[Task, Result](
        self, function: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> list[Result]:
        """Return `function(task)` for each of `tasks`, in parallel if the backend gains by it."""

    def compute_gram(self, a: Points, b: Points, order: int, upper_only: bool) -> DeviceArray:
        """Return k(a_i, b_j). With `upper_only`, the strict lower triangle may be left as zeros."""

    def multiply_gram(self, a: Points, b: Points, vectors: np.ndarray, order: int) -> np.ndarray:
        """Return Σ_j k(a_i, b_j) vectors[j]."""

    def compute_normal_product(
        self,
        a: Points,
        b: Points,
        vectors: np.ndarray,
        weights: np.ndarray,
        targets: np.ndarray | None,
    ) -> np.ndarray:
        """Return Kᵀ diag(weights) (K vectors − targets), with K = k(a_i, b_j)."""

    def make_symmetric_gram(
        self, points: Points, cache_bytes: float, quantized: bool
    ) -> SymmetricGram:
        """Return the Gram matrix of `points`. The other arguments are hints for caching it."""

    def make_outer_weights(self, left: np.ndarray, right: np.ndarray) -> WeightRows:
        """Return a function that computes rows of `left` times the transpose of `right`."""

    def compute_feature_gradients(
        self,
        a: Points,
        b: Points,
        weights: WeightRows,
        coordinates: tuple[Points, Points],
        order: int,
    ) -> DeviceArray:
        """Return Σ_j W_ij k′(a_i, b_j) (z_i − z_j), laid out like `coordinates[0].rows`."""

    def find_nearest_neighbors(self, a: Points, b: Points, count: int) -> np.ndarray:
        """Return, for each point of `a`, the `count` points of `b` of largest kernel value."""

    def regress_on_neighbors(
        self, queries: NoisyPoints, references: NoisyPoints, neighbors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights of each query on its `neighbors`, and its conditional variance."""

    def run_steps(self, steps: Sequence[BatchStep]) -> None:
        """Set the outputs of each of `steps`."""


class LinearAlgebra(Protocol):
    """Dense operations with a Cholesky factor L, where A = LLᵀ. A module implements them."""

    def compute_cholesky(self, matrix: DeviceArray) -> tuple[DeviceArray, int]:
        """Return the factor of `matrix`, and LAPACK's `info`."""

    def invert_cholesky(self, factor: DeviceArray, symmetric: bool) -> DeviceArray:
        """Return at least the lower triangle of A⁻¹, and all of it if `symmetric`."""

    def compute_inverse_diagonal(self, factor: DeviceArray) -> np.ndarray:
        """Return the diagonal of A⁻¹."""

    def solve_triangular(
        self, factor: DeviceArray, rows: DeviceArray, transpose: bool
    ) -> DeviceArray:
        """Return L⁻¹v, or L⁻ᵀv if `transpose`, for each row v of `rows`."""

    def solve_cholesky(self, factor: DeviceArray, rhs: DeviceArray) -> DeviceArray:
        """Return A⁻¹ `rhs`."""

    def multiply_tall_matrix(
        self, matrix: DeviceArray, vectors: np.ndarray, transpose: bool
    ) -> np.ndarray:
        """Return `matrix`, or its transpose if `transpose`, times `vectors`."""

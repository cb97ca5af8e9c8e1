"""The numerical core: fused sums over pairs of points, neighbor search and dense factorizations.

`protocol.Backend` has two implementations, in `cpu` and in `torch`, and `use_device` selects one.
Those two subpackages are private to this package.
"""

from vacua.backends.arrays import DeviceArray, convert_like, get_namespace, to_host
from vacua.backends.blas_threads import limit_blas_threads, with_single_blas_thread
from vacua.backends.devices import get_backend, map_tasks, open_device, use_device
from vacua.backends.linalg import (
    compute_cholesky,
    compute_inverse_diagonal,
    invert_cholesky,
    multiply_tall_matrix,
    solve_cholesky,
    solve_triangular,
)
from vacua.backends.memory import get_free_memory
from vacua.backends.neighbors import find_nearest_neighbors, regress_on_neighbors
from vacua.backends.points import Points
from vacua.backends.products import (
    GramOperator,
    compute_distances,
    compute_feature_gradients,
    compute_gram,
    compute_lower_gram,
    compute_normal_product,
    compute_whitened_gram,
    estimate_quantization_error,
    make_outer_weights,
    multiply_gram,
)
from vacua.backends.protocol import Backend
from vacua.backends.threads import parallel_map, require_memory
from vacua.backends.transforms import backpropagate_to_inputs, compute_warp_derivatives

__all__ = [
    "Backend",
    "DeviceArray",
    "GramOperator",
    "Points",
    "backpropagate_to_inputs",
    "compute_cholesky",
    "compute_distances",
    "compute_feature_gradients",
    "compute_gram",
    "compute_inverse_diagonal",
    "compute_lower_gram",
    "compute_normal_product",
    "compute_warp_derivatives",
    "compute_whitened_gram",
    "convert_like",
    "estimate_quantization_error",
    "find_nearest_neighbors",
    "get_backend",
    "get_free_memory",
    "get_namespace",
    "invert_cholesky",
    "limit_blas_threads",
    "make_outer_weights",
    "map_tasks",
    "multiply_gram",
    "multiply_tall_matrix",
    "open_device",
    "parallel_map",
    "regress_on_neighbors",
    "require_memory",
    "solve_cholesky",
    "solve_triangular",
    "to_host",
    "use_device",
    "with_single_blas_thread",
]

"""The paper's results, evaluated on a weighted sample or a population.

An inequality is returned as a `Bound`, which holds both of its sides. Throughout:

- `problem` is a `Problem` or a `Population`, with n rows and d columns.
- `sigma` is the metric Σ: a matrix of shape (d, d), a diagonal of shape (d,), or a scalar multiple
  of I.
- Q = E|Y|², a prime marks an independent copy, and ‖·‖ is the norm of the reproducing kernel
  Hilbert space (RKHS).
- A call outside a result's hypotheses raises `HypothesisError`.
"""

from vacua.kernels.spectral import HypothesisError, gaussian_sum, kernel_integral, spectral_density
from vacua.problem.invariant import InvariantProblem
from vacua.problem.invariant_kernels import ProductKernel, SpectralKernel
from vacua.problem.mixture import NormalMixture
from vacua.problem.population import Estimate, Population
from vacua.theory.base import Bound
from vacua.theory.basics import (
    coercivity_bound,
    continuity_bounds,
    independence_bound,
    integral_residual,
    kernel_change,
    lower_bound,
    upper_bound,
)
from vacua.theory.clusters import Decoupling, Iteration, find_clusters
from vacua.theory.derivatives import (
    Regularity,
    boundary_regularity,
    hessian_product,
    lipschitz_bound,
    minimizer_derivative,
)
from vacua.theory.discussions import (
    Level,
    PartitionFit,
    Refit,
    fit_partition,
    hierarchy,
    refit_residuals,
)
from vacua.theory.interpolation import Interpolant, restriction_bound
from vacua.theory.operators import Operator, decay_bounds, operator_bounds, product_bounds
from vacua.theory.overlaps import (
    density_bound,
    dispersion_bounds,
    gaussian_mean_kernel,
    separation_bound,
)
from vacua.theory.reduction import Reduction, operator_distance
from vacua.theory.sampling import Convergence, convergence
from vacua.theory.space import KernelSum, embedding_bound, equicontinuity_bound, solution

__all__ = [
    "Bound",
    "Convergence",
    "Decoupling",
    "Estimate",
    "HypothesisError",
    "Interpolant",
    "InvariantProblem",
    "Iteration",
    "KernelSum",
    "Level",
    "NormalMixture",
    "Operator",
    "PartitionFit",
    "Population",
    "ProductKernel",
    "Reduction",
    "Refit",
    "Regularity",
    "SpectralKernel",
    "boundary_regularity",
    "coercivity_bound",
    "continuity_bounds",
    "convergence",
    "decay_bounds",
    "density_bound",
    "dispersion_bounds",
    "embedding_bound",
    "equicontinuity_bound",
    "find_clusters",
    "fit_partition",
    "gaussian_mean_kernel",
    "gaussian_sum",
    "hessian_product",
    "hierarchy",
    "independence_bound",
    "integral_residual",
    "kernel_change",
    "kernel_integral",
    "lipschitz_bound",
    "lower_bound",
    "minimizer_derivative",
    "operator_bounds",
    "operator_distance",
    "product_bounds",
    "refit_residuals",
    "restriction_bound",
    "separation_bound",
    "solution",
    "spectral_density",
    "upper_bound",
]

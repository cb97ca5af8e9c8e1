"""A kernel with the likelihood that was learned along with it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from vacua.kernels import Component, Kernel
from vacua.likelihoods import Likelihood


@dataclass(frozen=True)
class Hyperparameters:
    """The result of kernel learning: all that determines a posterior, apart from the rows."""

    kernel: Kernel
    likelihood: Likelihood

    @classmethod
    def create_constant(cls, column_count: int, likelihood: Likelihood) -> Self:
        """Return hyperparameters that predict the mean from `column_count` input columns."""
        return cls(Kernel.constant(column_count), replace(likelihood, noise_variance=1.0))

    @property
    def components(self) -> tuple[Component, ...]:
        """The kernel's components."""
        return self.kernel.components

    @property
    def noise_variance(self) -> float:
        """The likelihood's noise variance for an observation of weight 1."""
        return self.likelihood.noise_variance

    def compute_ridge(
        self, weights: np.ndarray, jitter_factors: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the noise variance plus jitter of rows with these `weights` and factors."""
        factors = 1 if jitter_factors is None else jitter_factors
        return self.noise_variance / weights + factors * self.kernel.jitter_variance

    def replace_kernel(self, **changes: Any) -> Self:
        """Return a copy in which the kernel's fields named in `changes` have new values."""
        return replace(self, kernel=replace(self.kernel, **changes))

    def replace_components(self, *components: Component) -> Self:
        """Return a copy whose kernel has these `components`."""
        return self.replace_kernel(components=components)

    def replace_noise_variance(self, noise_variance: float) -> Self:
        """Return a copy whose likelihood has this `noise_variance`."""
        return replace(self, likelihood=replace(self.likelihood, noise_variance=noise_variance))

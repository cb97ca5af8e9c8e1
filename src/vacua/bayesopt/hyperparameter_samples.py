"""A sample from the posterior over kernels, and the Gaussian processes that it defines.

On a dozen rows no single kernel is well determined, and an ordinary fit correctly falls back on
the mean. To select experiments, every column must keep a posterior probability of being relevant.
So each kernel's amplitude is integrated out, and sequential Monte Carlo samples the other
hyperparameters from the prior in `kernel_prior`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import scipy  # loads each submodule on first use

from vacua.bayesopt.acquisition import CandidateBelief
from vacua.bayesopt.kernel_prior import InputSpace, KernelBatch, PairFeatures

_PARTICLE_COUNT = 48
_TEMPERING_STAGE_COUNT = 10
_METROPOLIS_STEPS_PER_STAGE = 8
_TARGET_ACCEPTANCE_RATE = 0.3
_RELATIVE_JITTER = 1e-9


class _LowerTriangle(NamedTuple):
    """The pairs of observations on and below the diagonal of a Gram matrix."""

    row_indices: np.ndarray
    column_indices: np.ndarray
    features: PairFeatures


@dataclass(frozen=True)
class Observations:
    """The experiments so far.

    Attributes:
        space: The space that the rows lie in.
        X: Shape (n, columns).
        y: The targets scaled to [0, 1], of shape (n,).
        counts: The number of measurements that each row averages, of shape (n,).
    """

    space: InputSpace
    X: np.ndarray
    y: np.ndarray
    counts: np.ndarray

    @cached_property
    def _lower_triangle(self) -> _LowerTriangle:
        i, j = np.tril_indices(len(self.X))
        return _LowerTriangle(i, j, self.space.compute_pair_features(self.X[i], self.X[j]))

    def factorize_gram(self, kernels: KernelBatch) -> tuple[np.ndarray, np.ndarray]:
        """Factorize the Gram matrix, with noise, of each of the `kernels`.

        Returns:
            The Cholesky factors L, of shape (kernels, n, n), and L⁻¹ times the centered warped
            targets, of shape (kernels, n).
        """
        n = len(self.X)
        triangle = self._lower_triangle
        gram_entries = kernels.evaluate_pairs(triangle.features)
        jitter = _RELATIVE_JITTER * (1 + kernels.quadratic_variance)
        warped_targets, _ = kernels.warp_targets(self.y)

        # With the targets as one more row, the factorization also does the triangular solve.
        matrices = np.zeros((len(kernels), n + 1, n + 1))
        matrices[:, triangle.row_indices, triangle.column_indices] = gram_entries
        matrices[:, range(n), range(n)] += kernels.noise_variance / self.counts + jitter
        matrices[:, n, :n] = warped_targets - warped_targets.mean(axis=1, keepdims=True)
        matrices[:, n, n] = 1e30
        factors = np.linalg.cholesky(matrices)
        return factors[:, :n, :n], factors[:, n, :n]

    def compute_log_likelihoods(self, parameters: np.ndarray) -> np.ndarray:
        """Return the log marginal likelihood, up to a constant, of each row of `parameters`.

        If all targets are equal, they carry no information and every value is 0.
        """
        if not self.y.any():
            return np.zeros(len(parameters))
        kernels = KernelBatch(self.space, parameters)
        factors, whitened_targets = self.factorize_gram(kernels)
        _, warp_derivatives = kernels.warp_targets(self.y)
        log_jacobians = np.log(warp_derivatives / factors.diagonal(axis1=1, axis2=2)).sum(axis=1)
        squared_norms = (whitened_targets**2).sum(axis=1)
        return log_jacobians - (len(self.X) - 1) / 2 * np.log(squared_norms)


def sample_hyperparameters(observations: Observations, rng: np.random.Generator) -> np.ndarray:
    """Sample kernels from their posterior given the `observations`, with draws from `rng`.

    The likelihood is tempered in stages. Each stage resamples the particles, and then moves them by
    Metropolis steps whose size adapts to the acceptance rate.

    Returns:
        Standardized parameters for `KernelBatch`, of shape (kernels, hyperparameters).
    """
    particles = rng.normal(size=(_PARTICLE_COUNT, observations.space.hyperparameter_count))
    log_likelihoods = observations.compute_log_likelihoods(particles)
    step_size = 0.5
    exponents = np.append(np.linspace(0, 1, _TEMPERING_STAGE_COUNT + 1) ** 2, 1)

    for exponent, increment in zip(exponents[1:], np.diff(exponents), strict=True):
        ancestors = _resample_systematically(increment * log_likelihoods, rng)
        particles = particles[ancestors]
        log_likelihoods = log_likelihoods[ancestors]

        for _ in range(_METROPOLIS_STEPS_PER_STAGE):
            normals = rng.normal(size=particles.shape)
            perturbations = np.where(rng.random(particles.shape) < 0.5, normals, 0.0)
            proposals = particles + step_size * (particles.std(axis=0) + 0.1) * perturbations
            proposal_log_likelihoods = observations.compute_log_likelihoods(proposals)

            log_likelihood_ratios = exponent * (proposal_log_likelihoods - log_likelihoods)
            log_prior_ratios = (particles**2 - proposals**2).sum(axis=1) / 2
            log_thresholds = np.log(rng.random(_PARTICLE_COUNT))
            is_accepted = log_thresholds < log_likelihood_ratios + log_prior_ratios
            particles[is_accepted] = proposals[is_accepted]
            log_likelihoods[is_accepted] = proposal_log_likelihoods[is_accepted]
            step_size *= np.exp(is_accepted.mean() - _TARGET_ACCEPTANCE_RATE)
    return particles[::2]  # thinned, because adjacent particles often have the same ancestor


def _resample_systematically(log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the index of each new particle's ancestor, in ascending order."""
    count = len(log_weights)
    positions = (np.arange(count) + rng.random()) / count
    return scipy.special.softmax(log_weights).cumsum()[:-1].searchsorted(positions)


@dataclass(frozen=True)
class HyperparameterSamples:
    """One Gaussian process for each sampled kernel, conditioned on the observations.

    Attributes:
        observations: The n rows that the processes are conditioned on.
        kernels: The sampled kernels.
        inverse_factors: L⁻¹ for each Cholesky factor L, of shape (kernels, n, n).
        whitened_targets: L⁻¹ times the centered warped targets, of shape (kernels, n).
    """

    observations: Observations
    kernels: KernelBatch
    inverse_factors: np.ndarray
    whitened_targets: np.ndarray

    @classmethod
    def from_parameters(cls, observations: Observations, parameters: np.ndarray) -> Self:
        """Condition on the `observations` under the kernel of each row of `parameters`."""
        kernels = KernelBatch(observations.space, parameters)
        factors, whitened_targets = observations.factorize_gram(kernels)
        return cls(observations, kernels, np.linalg.inv(factors), whitened_targets)

    @cached_property
    def amplitudes(self) -> np.ndarray:
        """The posterior mean of the factor on each kernel, of shape (kernels, 1)."""
        squared_norms = (self.whitened_targets**2).sum(axis=1, keepdims=True)
        divisor = max(len(self.observations.X) - 3, 1)
        return np.where(squared_norms > 0, squared_norms / divisor, 1)

    def predict_belief(self, X: np.ndarray) -> CandidateBelief:
        """Return each process's posterior of its warped target at the rows `X` (rows, columns)."""
        cross_covariance = self._evaluate_kernels(self.observations.X[:, None], X)
        cross_covariance = cross_covariance.reshape(len(self.kernels), -1, len(X))
        projections = self.inverse_factors @ cross_covariance

        def compute_covariance(row: int) -> np.ndarray:
            explained = np.einsum("snm,sn->sm", projections, projections[:, :, row])
            return self.amplitudes * (self._evaluate_kernels(X, X[row]) - explained)

        def warp_outcome(y: float) -> np.ndarray:
            return self.kernels.warp_targets(np.array([y]))[0]

        centers = self.kernels.warp_targets(self.observations.y)[0].mean(axis=1, keepdims=True)
        mean = centers + np.einsum("snm,sn->sm", projections, self.whitened_targets)
        variance = self.amplitudes * (self._evaluate_kernels(X, X) - (projections**2).sum(axis=1))
        return CandidateBelief(mean, variance, compute_covariance, warp_outcome)

    def _evaluate_kernels(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        pairs = self.observations.space.compute_pair_features(left, right)
        return self.kernels.evaluate_pairs(pairs)

"""The marginal likelihood of a sum of ridge functions, computed through their spline features.

After whitening the noise, the covariance of y is A = I + ΦᵀΦ. Everything else follows from
Q = I + ΦΦᵀ, whose size is the total number of splines. Each target's scale is profiled out. Losses
are negative log probabilities, in nats, up to a constant.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from vacua import backends
from vacua.additive.ridge_splines import SplineBasis
from vacua.kernels import Component, Kernel, Profile, Term
from vacua.learning.config import INITIAL_GROUP_VARIANCE
from vacua.learning.sample import TrainingSample
from vacua.likelihoods import GaussianLikelihood
from vacua.solvers.base import FLOAT64_JITTER
from vacua.solvers.hyperparameters import Hyperparameters

_MIN_SPLINES = 20  # per ridge
_MAX_SPLINES = 96
_UNCORRECTED_NONZEROS = 16  # per direction; see `RidgeEvaluation._compute_penalty_correction`
# The standard deviations of the normal priors, which are centered at the initial parameters:
_LOG_WEIGHT_PRIOR_STD = 4.0
_LOG_SCALE_PRIOR_STD = 3.0
_LOG_GROUP_WEIGHT_PRIOR_STD = 4.0
_DIRECTION_PRIOR_STD = 1.0


class RidgeFit(NamedTuple):
    """A fitted sum of ridge functions.

    Attributes:
        hyperparameters: The kernel, with one component per ridge, and the noise.
        loss: The negative log marginal likelihood plus the penalty on the directions.
        loo_residuals: The weighted leave-one-out residuals, of shape (rows, targets).
        spline_count: The number of splines per ridge that the fitted curves require.
    """

    hyperparameters: Hyperparameters
    loss: float
    loo_residuals: np.ndarray
    spline_count: int = _MIN_SPLINES


class RidgeData:
    """A training sample, prepared for fitting sums of ridges.

    Args:
        sample: The training rows.
        profile: The profile 𝒦 of every ridge.
        relative_noise: The noise variance as a multiple of k(x, x), or None to learn it.

    Attributes:
        X_transposed: The centered inputs, of shape (columns, rows).
        root_weights: The square roots of the row weights.
        weighted_y: The targets times `root_weights`, of shape (targets, rows).
        group_basis: One unit vector per group of replicates, as (groups, rows), or None if no
            random intercept is learned.
        group_weights: The total row weight of each group.
        derivative_variance: E[g′²] for a curve g of scale 1 and variance 1, which is −2𝒦′(0).
    """

    def __init__(
        self, sample: TrainingSample, profile: Profile, relative_noise: float | None
    ) -> None:
        self.sample = sample
        self.profile = profile
        self.relative_noise = relative_noise
        self.X_transposed = np.ascontiguousarray((sample.X - sample.X.mean(axis=0)).T)
        # A secant, because a rough profile has no derivative at 0.
        self.derivative_variance = float(1 - profile(0.01)) * 200
        self.root_weights = np.sqrt(sample.weights)
        self.weighted_y = sample.y.T * self.root_weights
        self.group_basis: sparse.csr_array | None = None
        self.group_weights: np.ndarray = np.zeros(0)
        if sample.groups is not None and relative_noise is None:
            _, groups = np.unique(sample.groups, return_inverse=True)
            self.group_weights = np.bincount(groups, sample.weights)
            entries = self.root_weights / np.sqrt(self.group_weights[groups])
            self.group_basis = sparse.csr_array((entries, (groups, np.arange(len(groups)))))

    def compute_loss(self, quadratic_forms: np.ndarray, log_determinant: float) -> float:
        """Return the negative log marginal likelihood, from each target's yᵀA⁻¹y and log det A."""
        deviance = len(self.sample) * np.log(quadratic_forms).mean() + log_determinant
        return float(self.sample.effective_target_count * deviance / 2)

    def fit_constant(self) -> RidgeFit:
        """Return the fit with no ridge, which predicts the mean."""
        column_count = len(self.X_transposed)
        return RidgeFit(
            hyperparameters=Hyperparameters.create_constant(column_count, GaussianLikelihood()),
            loss=self.compute_loss((self.weighted_y**2).sum(axis=1) + 1e-30, 0),
            loo_residuals=self.sample.y,
        )


class RidgeObjective:
    """The parameter vector of k ridges, with its prior and the spline basis of one optimization.

    The vector holds k log weights, k log scales, the log weight of the random intercept, and the
    nonzero entries of the directions. Weights are relative to the noise variance. A ridge's scale
    is the standard deviation of its projection uᵀx.

    Args:
        data: The training rows.
        start: The initial hyperparameters. Entries of the directions that are zero stay zero.
        spline_count: The number of splines per ridge.

    Attributes:
        column_mask: The input columns that any ridge uses.
        X_transposed: Those columns, of shape (used columns, rows).
        entry_ridges: The ridge of each nonzero entry of the directions.
        entry_columns: The index of each nonzero entry among the used columns.
        nonzero_counts: The number of nonzero entries of each ridge.
    """

    def __init__(self, data: RidgeData, start: Hyperparameters, spline_count: int) -> None:
        self.data = data
        U = np.vstack([component.U for component in start.components])
        self.ridge_count = len(U)
        self.column_mask = np.abs(U).sum(axis=0) > 0
        self.X_transposed = data.X_transposed
        if not self.column_mask.all():
            self.X_transposed = data.X_transposed[self.column_mask]
        U = U[:, self.column_mask]
        self.entry_ridges, self.entry_columns = U.nonzero()
        self.nonzero_counts = np.bincount(self.entry_ridges)

        z = U @ self.X_transposed
        scales = np.sqrt((z**2).mean(axis=1)) + 1e-12
        self.basis = SplineBasis(z / scales[:, None], spline_count, data.profile)

        weights = np.array([component.term.weight for component in start.components])
        weights = weights / start.noise_variance
        group_weight = start.kernel.group_weight / start.noise_variance
        group_weight = group_weight or INITIAL_GROUP_VARIANCE
        entries = (U / scales[:, None])[self.entry_ridges, self.entry_columns]
        self.initial_parameters = np.concatenate(
            [np.log(weights), np.log(scales), [np.log(group_weight)], entries]
        )
        prior_stds = self.repeat_by_kind(
            _LOG_WEIGHT_PRIOR_STD,
            _LOG_SCALE_PRIOR_STD,
            _LOG_GROUP_WEIGHT_PRIOR_STD,
            _DIRECTION_PRIOR_STD,
        )
        self.prior_precision = prior_stds**-2

    def repeat_by_kind(
        self, log_weight: float, log_scale: float, log_group_weight: float, entry: float
    ) -> np.ndarray:
        """Return a parameter vector in which each kind of parameter has the given value."""
        counts = [self.ridge_count, self.ridge_count, 1, len(self.entry_ridges)]
        return np.repeat([log_weight, log_scale, log_group_weight, entry], counts)


class DirectionPenalty(NamedTuple):
    """The penalty on the directions, and its derivatives in the log of each ridge's information."""

    loss: float
    gradient: np.ndarray
    curvature: np.ndarray


def compute_direction_penalty(
    information: np.ndarray, nonzero_counts: np.ndarray
) -> DirectionPenalty:
    """Approximate the effect of integrating the marginal likelihood over the directions.

    The marginal likelihood treats u as known. But a steep, oscillating ridge fits noise along one
    of very many directions. Laplace's approximation to the integral over the k nonzero entries of u
    penalizes that by (k/2) log(1 + information / k).

    Args:
        information: n E|∇g|² / noise for each ridge function g, of shape (ridges,).
        nonzero_counts: The number k of nonzero entries of each direction.

    Returns:
        The total penalty, with each ridge's first and second derivative.
    """
    ratios = information / nonzero_counts
    gradient = nonzero_counts * ratios / (1 + ratios) / 2
    return DirectionPenalty(
        loss=float(nonzero_counts @ np.log1p(ratios) / 2),
        gradient=gradient,
        curvature=gradient / (1 + ratios),
    )


class RidgeEvaluation:
    """A `RidgeObjective` evaluated at `parameters`, with the intermediates of its derivatives.

    Attributes:
        loss: The negative log marginal likelihood plus the penalty on the directions.
        value: `loss` plus the negative log prior of the parameters. Optimization minimizes it.
        signal_ratios: Each ridge's weight divided by the noise variance plus the jitter.
        directions: The directions, scaled so that `z` has unit variance, as (ridges, used columns).
        z: The projections of the rows, of shape (ridges, rows).
        features: The whitened features Φ, of shape (ridges · splines, rows).
        factor: The lower Cholesky factor of Q.
        w: The posterior mean of the features' coefficients, of shape (targets, ridges · splines).
        residuals: The whitened residuals, of shape (targets, rows).
    """

    def __init__(self, objective: RidgeObjective, parameters: np.ndarray) -> None:
        self.objective = objective
        self.parameters = parameters
        data = objective.data
        self._unpack_parameters()
        self._compute_features()

        y = self.whiten_groups(data.weighted_y)
        Q = self.features @ self.features.T
        # The jitter exceeds the rounding error of Q.
        Q.reshape(-1)[:: len(Q) + 1] += 1 + 1e-14 * Q.trace()
        self.factor = backends.compute_cholesky(Q)
        self.w = backends.solve_cholesky(self.factor, self.features @ y.T).T
        self.residuals = y - self.w @ self.features
        self.quadratic_forms = (self.residuals**2).sum(axis=1) + (self.w**2).sum(axis=1) + 1e-30
        log_determinant = 2 * np.log(self.factor.diagonal()).sum()
        log_determinant += np.log1p(self.group_weight * data.group_weights).sum()

        self.squared_norms = (self.directions**2).sum(axis=1)
        total_variance = len(data.sample) * data.derivative_variance
        self.information = total_variance * self.signal_ratios * self.scales**2 * self.squared_norms
        self.penalty = compute_direction_penalty(self.information, objective.nonzero_counts)
        self.loss = data.compute_loss(self.quadratic_forms, log_determinant) + self.penalty.loss
        displacement = parameters - objective.initial_parameters
        self.value = self.loss + objective.prior_precision @ displacement**2 / 2

    def _unpack_parameters(self) -> None:
        """Set the weights, the scales, the noise and the normalized directions."""
        objective = self.objective
        k = objective.ridge_count
        log_parameters, entries = np.split(self.parameters, [2 * k + 1])
        self.weights, self.scales, (self.group_weight,) = np.split(
            np.exp(log_parameters), [k, 2 * k]
        )
        relative_noise = objective.data.relative_noise
        self.noise = relative_noise * self.weights.sum() if relative_noise else 1.0
        self.signal_ratios = self.weights / (self.noise + FLOAT64_JITTER * self.weights.sum())

        directions = np.zeros((k, len(objective.X_transposed)))
        directions[objective.entry_ridges, objective.entry_columns] = entries
        z = directions @ objective.X_transposed
        self.z_stds = np.sqrt((z**2).mean(axis=1, keepdims=True)) + 1e-12
        self.directions = directions / self.z_stds
        self.z = z / self.z_stds

    def _compute_features(self) -> None:
        """Set Φ, and the map `w_to_splines` from its coefficients to those of the splines."""
        basis = self.objective.basis
        self.locations = basis.locate_points(self.z)
        self.node_factors = basis.factorize_node_grams(self.scales)
        amplitudes = self.signal_ratios[:, None, None] ** 0.5
        self.w_to_splines = basis.interpolation_matrix @ self.node_factors * amplitudes
        spline_values = self.locations.evaluate_basis(basis.spline_count)
        features = self.w_to_splines.transpose(0, 2, 1) @ spline_values
        features *= self.objective.data.root_weights
        self.features = self.whiten_groups(features.reshape(-1, self.z.shape[1]))

    def whiten_groups(self, vectors: np.ndarray) -> np.ndarray:
        """Multiply each row of `vectors` by the inverse root of the within-group correlation."""
        data = self.objective.data
        if data.group_basis is None:
            return vectors
        shrinkage = 1 - (1 + self.group_weight * data.group_weights) ** -0.5
        group_components = data.group_basis @ vectors.T
        return vectors - (data.group_basis.T @ (shrinkage[:, None] * group_components)).T

    @cached_property
    def inverse(self) -> np.ndarray:
        """Q⁻¹."""
        return backends.invert_cholesky(np.tril(self.factor), symmetric=True)

    @cached_property
    def solved_features(self) -> np.ndarray:
        """Q⁻¹Φ."""
        return self.inverse @ self.features

    @cached_property
    def target_factors(self) -> np.ndarray:
        """1 / √(profiled noise variance · number of targets) of each target, as (targets, 1)."""
        return np.sqrt(self.z.shape[1] / self.quadratic_forms / len(self.w))[:, None]

    @cached_property
    def spline_derivatives(self) -> np.ndarray:
        """d/dz of each row's four nonzero splines, times its root weight, as (ridges, 4, rows)."""
        derivatives = self.objective.basis.evaluate_derivatives(self.z, self.locations)
        return derivatives * self.objective.data.root_weights

    @cached_property
    def curve_derivatives(self) -> np.ndarray:
        """d/dz of the fitted curves, times `target_factors`, as (targets, ridges, rows)."""
        target_count = len(self.w)
        w = (self.target_factors * self.w).reshape(target_count, len(self.z), -1, 1)
        spline_coefficients = (self.w_to_splines @ w).reshape(target_count, -1)
        local_coefficients = spline_coefficients[:, self.locations.spline_indices]
        return (local_coefficients * self.spline_derivatives).sum(axis=2)

    def _compute_penalty_correction(self) -> float:
        """Return the part of the direction penalty that optimization has evaded.

        Optimization makes the prior flatter than the fitted curve, which lowers the penalty. With
        many nonzero entries, that lets a ridge of pure noise lower the loss. So entries beyond the
        first few are penalized by the fitted curve's information, with the factor e from the area
        of a sphere, (2πe/k)^(k/2).
        """
        counts = self.objective.nonzero_counts
        fitted_information = (self.curve_derivatives**2).sum(axis=(0, 2)) * self.squared_norms
        log_ratios = np.log((counts + np.e * fitted_information) / (counts + self.information))
        return float((counts - _UNCORRECTED_NONZEROS).clip(0) @ log_ratios.clip(0) / 2)

    def _build_hyperparameters(self) -> Hyperparameters:
        """Return the kernel and the noise, in the units of the targets."""
        objective = self.objective
        data = objective.data
        profiled_noise = np.exp(np.log(self.quadratic_forms / len(data.sample)).mean())
        variance_unit = profiled_noise / self.noise
        U = np.zeros((objective.ridge_count, len(objective.column_mask)))
        U[:, objective.column_mask] = self.scales[:, None] * self.directions
        components = tuple(
            make_ridge_component(data.profile, float(variance_unit * weight), u)
            for weight, u in zip(self.weights, U, strict=True)
        )
        group_weight = 0.0 if data.group_basis is None else float(variance_unit * self.group_weight)
        kernel = Kernel(components, jitter=FLOAT64_JITTER, group_weight=group_weight)
        return Hyperparameters(kernel, GaussianLikelihood(float(variance_unit * self.noise)))

    def build_fit(self) -> RidgeFit:
        """Return the `RidgeFit` at these parameters."""
        data = self.objective.data
        leverages = np.minimum((self.features * self.solved_features).sum(axis=0), 0.999)
        loo_residuals = self.residuals / (1 - leverages)
        loo_residuals = loo_residuals * data.sample.residual_weights / data.root_weights
        spline_influences = (1 - self.inverse.diagonal()).reshape(self.objective.ridge_count, -1)
        max_degrees_of_freedom = spline_influences.sum(axis=1).max()
        return RidgeFit(
            hyperparameters=self._build_hyperparameters(),
            loss=self.loss + self._compute_penalty_correction(),
            loo_residuals=loo_residuals.T,
            spline_count=int(np.clip(1.8 * max_degrees_of_freedom + 4, _MIN_SPLINES, _MAX_SPLINES)),
        )


def make_ridge_component(profile: Profile, weight: float, u: np.ndarray) -> Component:
    """Return the component `weight` · 𝒦((uᵀx − uᵀx′)²), for `profile` 𝒦 and `u` of shape (d,)."""
    return Component(Term(profile, weight), scales=np.zeros(len(u)), U=u[None])

"""Newton's method on the marginal likelihood of a sum of ridge functions.

The Hessian is approximated by positive definite diagonal blocks: the average information matrix for
the weights and the scales, and the Gauss–Newton matrix for the directions. The symbols are those of
`ridge_likelihood`. benchmarks/newton_method.py compares the iteration with scipy.optimize.
"""

from typing import NamedTuple

import numpy as np

from vacua import backends
from vacua.additive.ridge_likelihood import RidgeData, RidgeEvaluation, RidgeFit, RidgeObjective
from vacua.solvers.base import FLOAT64_JITTER
from vacua.solvers.hyperparameters import Hyperparameters

_MAX_ITERATIONS = 30
_MIN_STEP_SIZE = 0.01
_MAX_JOINT_NONZEROS = 600  # with more entries in the directions, each ridge has its own block
_MAX_LOG_WEIGHT_STEP = 3.0
_MAX_LOG_SCALE_STEP = 1.0
_MAX_LOG_GROUP_WEIGHT_STEP = 2.0


class DerivativeBlock(NamedTuple):
    """The gradient and the approximate Hessian for a consecutive range of the parameters."""

    gradient: np.ndarray
    hessian: np.ndarray


def _differentiate_weights_and_scales(point: RidgeEvaluation, w: np.ndarray) -> DerivativeBlock:
    """Differentiate in the log weights and log scales. ∂A = ΦᵀDΦ, with D = I for a weight."""
    data = point.objective.data
    basis = point.objective.basis
    k = point.objective.ridge_count
    m = basis.spline_count
    half_target_count = data.sample.effective_target_count / 2

    feature_precision = np.eye(k * m) - point.inverse  # ΦA⁻¹Φᵀ
    # The gradient is a trace against D, so it needs only each ridge's diagonal block.
    blocks = (feature_precision - w.T @ w).reshape(k, m, k, m)[range(k), :, range(k)]
    D = basis.compute_scale_derivatives(point.scales, point.node_factors)
    weight_traces = np.einsum("kii->k", blocks)
    scale_traces = (blocks * D).sum(axis=(1, 2))
    gradient = half_target_count * np.concatenate([weight_traces, scale_traces])

    # Dw for each target and parameter, which is zero outside the parameter's ridge.
    w_by_ridge = w.reshape(-1, k, m, 1)
    ridge_selector = np.eye(k)[:, None]
    Dw = np.concatenate([w_by_ridge * ridge_selector, D @ w_by_ridge * ridge_selector], axis=3)
    Dw = Dw.reshape(len(w), k * m, 2 * k)
    hessian = half_target_count * (Dw.transpose(0, 2, 1) @ feature_precision @ Dw).sum(axis=0)

    # A ridge's information is proportional to its weight and to its squared scale.
    information_jacobian = np.hstack([np.eye(k), 2 * np.eye(k)])
    gradient += point.penalty.gradient @ information_jacobian
    hessian += information_jacobian.T * point.penalty.curvature @ information_jacobian

    # The derivatives so far are in the log signal ratios, whose denominator has the total weight.
    ratio_jacobian = np.eye(2 * k)
    ratio_jacobian[:k, :k] -= point.signal_ratios * ((data.relative_noise or 0) + FLOAT64_JITTER)
    return DerivativeBlock(gradient @ ratio_jacobian, ratio_jacobian.T @ hessian @ ratio_jacobian)


def _differentiate_group_weight(point: RidgeEvaluation, residuals: np.ndarray) -> DerivativeBlock:
    """Differentiate in the log weight of the random intercept."""
    data = point.objective.data
    group_basis = data.group_basis
    if group_basis is None:
        return DerivativeBlock(np.zeros(1), np.zeros((1, 1)))
    half_target_count = data.sample.effective_target_count / 2
    intercept_fractions = 1 - 1 / (1 + point.group_weight * data.group_weights)
    group_features = group_basis @ point.features.T
    leverages = (group_features * (group_basis @ point.solved_features.T)).sum(axis=1)
    squared_residuals = ((group_basis @ residuals.T) ** 2).sum(axis=1)
    gradient = half_target_count * (intercept_fractions @ (1 - leverages - squared_residuals))
    curvature = half_target_count * intercept_fractions @ intercept_fractions
    return DerivativeBlock(np.array([gradient]), np.array([[curvature]]))


def _differentiate_directions(
    point: RidgeEvaluation, w: np.ndarray, residuals: np.ndarray
) -> list[DerivativeBlock]:
    """Differentiate in the directions' entries, as one block for all ridges or one for each."""
    objective = point.objective
    X_transposed = objective.X_transposed
    k, n = point.z.shape
    target_count = objective.data.sample.effective_target_count

    # Backpropagate from Φ through the splines and z to the normalized directions.
    feature_gradient = point.whiten_groups(point.solved_features - w.T @ residuals)
    spline_gradient = point.w_to_splines @ feature_gradient.reshape(k, -1, n)
    spline_gradient = spline_gradient.take(point.locations.flat_indices)
    z_gradient = (spline_gradient * point.spline_derivatives).sum(axis=1)
    penalty_curvature = 2 * (point.penalty.gradient / point.squared_norms)[:, None]
    gradient = target_count * z_gradient @ X_transposed.T + penalty_curvature * point.directions
    # Backpropagate through the normalization, under which a direction's length has no effect.
    z_covariances = point.z @ X_transposed.T / n
    radial_gradient = (gradient * point.directions).sum(axis=1, keepdims=True)
    gradient = (gradient - z_covariances * radial_gradient) / point.z_stds

    block_starts = []
    if len(objective.entry_ridges) > _MAX_JOINT_NONZEROS:
        block_starts = np.cumsum(objective.nonzero_counts)[: k - 1]
    blocks = []
    for entries in np.split(np.arange(len(objective.entry_ridges)), block_starts):
        i = objective.entry_ridges[entries]
        j = objective.entry_columns[entries]
        z_jacobian = X_transposed[j] - z_covariances[i, j, None] * point.z[i]
        hessian = np.diag((penalty_curvature / point.z_stds**2)[i, 0])
        for curve_derivatives in point.curve_derivatives / point.z_stds:
            jacobian = point.whiten_groups(z_jacobian * curve_derivatives[i])
            # This part of the change in the predictions is absorbed by refitting the curves.
            absorbed = backends.solve_triangular(point.factor, jacobian @ point.features.T)
            hessian += target_count * (jacobian @ jacobian.T - absorbed @ absorbed.T)
        blocks.append(DerivativeBlock(gradient[i, j], hessian))
    return blocks


def compute_derivatives(point: RidgeEvaluation) -> list[DerivativeBlock]:
    """Return the derivatives of `point.value`, as blocks in the order of the parameters."""
    w = point.target_factors * point.w
    residuals = point.target_factors * point.residuals
    blocks = [
        _differentiate_weights_and_scales(point, w),
        _differentiate_group_weight(point, residuals),
        *_differentiate_directions(point, w, residuals),
    ]
    prior_precision = point.objective.prior_precision
    prior_gradient = prior_precision * (point.parameters - point.objective.initial_parameters)
    start = 0
    for gradient, hessian in blocks:
        stop = start + len(gradient)
        gradient += prior_gradient[start:stop]
        hessian[np.diag_indices_from(hessian)] += prior_precision[start:stop]
        start = stop
    return blocks


def _compute_newton_step(point: RidgeEvaluation) -> tuple[np.ndarray, float]:
    """Return the Newton step, with its log parameters limited, and the decrease it predicts."""
    blocks = compute_derivatives(point)
    gradient = np.concatenate([block.gradient for block in blocks])
    step = -np.concatenate([np.linalg.solve(block.hessian, block.gradient) for block in blocks])
    max_steps = point.objective.repeat_by_kind(
        _MAX_LOG_WEIGHT_STEP, _MAX_LOG_SCALE_STEP, _MAX_LOG_GROUP_WEIGHT_STEP, entry=np.inf
    )
    step[np.isfinite(max_steps)] /= max(np.abs(step / max_steps).max(), 1)
    return step, -step @ gradient / 2


def minimize_objective(objective: RidgeObjective, tolerance: float) -> RidgeEvaluation:
    """Return the point at which Newton steps on `objective` gain less than `tolerance` nats."""
    point = RidgeEvaluation(objective, objective.initial_parameters)
    step_size = 1.0
    for _ in range(_MAX_ITERATIONS):
        step, predicted_decrease = _compute_newton_step(point)
        if predicted_decrease < tolerance:
            break
        candidate = RidgeEvaluation(objective, point.parameters + step_size * step)
        while candidate.value >= point.value:
            step_size /= 3
            if step_size < _MIN_STEP_SIZE:
                return point
            candidate = RidgeEvaluation(objective, point.parameters + step_size * step)
        decrease = point.value - candidate.value
        point = candidate
        if decrease < tolerance / 3:
            break
        # The next step starts from the size that minimizes a parabola through this one.
        fraction_of_linear_decrease = decrease / (2 * predicted_decrease * step_size)
        multiplier = np.clip(0.5 / max(1 - fraction_of_linear_decrease, 0.01), 0.5, 3)
        step_size = min(step_size * multiplier, 1)
    return point


def fit_ridges(
    data: RidgeData, start: Hyperparameters, spline_count: int, tolerance: float
) -> RidgeFit:
    """Optimize a sum of ridges, and repeat with more splines while its curves require them.

    Args:
        data: The training rows.
        start: The initial hyperparameters, with one component per ridge.
        spline_count: The initial number of splines per ridge.
        tolerance: The decrease of the loss, in nats, below which an optimization stops.

    Returns:
        The fit at a local minimum.
    """
    while True:
        fit = minimize_objective(RidgeObjective(data, start, spline_count), tolerance).build_fit()
        if fit.spline_count <= 1.2 * spline_count:
            return fit
        start = fit.hyperparameters
        spline_count = fit.spline_count

"""A compressed member's scores and posterior variance, as parts of an ONNX graph."""

import numpy as np
from scipy import linalg

from vacua.ensemble.member import Member
from vacua.export.onnx_graph import Tensor, interpolate, join_columns, where
from vacua.kernels import Component, Kernel, Warp
from vacua.kernels.components import apply_warp
from vacua.solvers.linear_system import build_linear_system
from vacua.solvers.preconditioner import Landmarks

_MAX_LOG_MEAN = 700.0


def predict_member_scores(member: Member, X: Tensor) -> Tensor:
    """Return the scores (rows, its targets) at kernel inputs `X`, as `Member.predict_scores`."""
    means = _compute_gram(member.kernel, X, member.posterior.center_inputs) @ member.expansion.alpha
    if not member.linearization:
        return means
    latent = means + member.linearization.intercept
    if member.likelihood.has_log_link:
        expected = latent.clip(-_MAX_LOG_MEAN, _MAX_LOG_MEAN).apply("Exp")
    elif len(member.target_indices) == 1:
        expected = 1.0 / (1.0 + latent.apply("Neg").apply("Exp"))
    else:
        expected = latent.apply("Softmax")
    if member.mean_bounds:
        expected = expected.clip(*member.mean_bounds)
    scaler = member.dataset.target_scaler
    return (expected - scaler.center) / scaler.scale


def predict_member_variance(member: Member, X: Tensor) -> Tensor:
    """Return the posterior variance (rows, 1) at `X`, given the member's few synthetic rows."""
    posterior = member.posterior
    landmarks = Landmarks(*build_linear_system(member.hyperparameters, posterior.rows, np.float64))
    identity = np.eye(len(posterior.rows))
    whitening = linalg.solve_triangular(landmarks.factor, identity, lower=True).T
    features = _compute_gram(member.kernel, X, posterior.rows.X) @ whitening
    variance = member.kernel.variance + landmarks.jitter - (features * features).sum()
    return posterior.variance_scale * variance.apply("Max", 0.0)


def _compute_gram(kernel: Kernel, X: Tensor, centers: np.ndarray) -> Tensor:
    """Return k between the rows of `X` and the `centers`, of shape (rows, centers)."""
    terms = []
    for component in kernel.components:
        profile = component.term.profile
        closed_form = profile.closed_form(0)
        if not closed_form:
            raise ValueError(
                f"ONNX cannot express the profile {type(profile).__name__}. Use Gaussian, or "
                "Sobolev with gamma 0.5, 1.5, 2.5 or 3.5."
            )
        distances = _compute_distances(component, X, centers)
        s = distances.apply("Sqrt") if closed_form.uses_sqrt else distances
        coefficients = np.trim_zeros(np.array(closed_form.coefficients[1:], float), "b")
        *lower_coefficients, polynomial = component.term.weight * coefficients
        for coefficient in reversed(lower_coefficients):
            polynomial = s * polynomial + coefficient
        terms.append((s * -float(closed_form.rate)).apply("Exp") * polynomial)
    return sum(terms[1:], terms[0])


def _compute_distances(component: Component, X: Tensor, centers: np.ndarray) -> Tensor:
    """Return the component's r, summed one feature at a time where no matrix product gives it."""
    column_count, power = centers.shape[1], component.term.power
    scales = np.where(np.isin(np.arange(column_count), component.coded), 0, component.scales)
    projection = np.vstack([np.diag(scales)[scales != 0], component.U]).T
    features = _apply_warp(component.warp, X, column_count) @ projection
    center_features = apply_warp(component.warp, centers) @ projection

    distances = X.sum() * np.zeros(len(centers))
    if power == 2 and projection.size:
        norms = (features * features).sum() + (center_features**2).sum(axis=1)
        distances = (norms - features @ (2 * center_features.T)).apply("Max", 0.0)
    elif power == 1:
        for k, values in enumerate(center_features.T):
            distances = distances + (features.take([k]) - values).apply("Abs")
    for j in component.coded[component.scales[component.coded] != 0]:
        is_equal = X.take([j]).apply("Equal", centers[:, j])
        distances = distances + where(is_equal, 0.0, abs(component.scales[j]) ** power)
    return distances


def _apply_warp(warp: Warp | None, X: Tensor, column_count: int) -> Tensor:
    if warp is None or not len(warp.columns):
        return X
    counts = warp.piece_counts + 1
    knots = [row[:count] for row, count in zip(warp.knots, counts, strict=True)]
    values = [row[:count] for row, count in zip(warp.values, counts, strict=True)]
    warped = interpolate(X.take(warp.columns), knots, values, extrapolates=True)
    indices = np.arange(column_count)
    indices[warp.columns] = column_count + np.arange(len(warp.columns))
    return join_columns([X, warped]).take(indices)

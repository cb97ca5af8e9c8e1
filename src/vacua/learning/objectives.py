"""The objectives of kernel learning, as functions of a solved batch of b rows.

With A = K + diag(ridge) and α = A⁻¹y, each function returns the loss L and the vectors from which
`backends.batch_step` assembles ∂L/∂A. `BatchObjective` defines those vectors.

Each loss is half the log of a mean square, or on that scale, so n·L is in nats. Scaling A changes
none of them except the paper's J, for which the trainer normalizes the kernel to k(x, x) = 1.

Arrays have shape (targets, rows). They may be NumPy arrays or PyTorch tensors, so the formulas use
only operations that both support.
"""

from typing import Any, NamedTuple

from vacua.backends import get_namespace
from vacua.backends.batch_step import BatchObjective, SolvedBatch
from vacua.likelihoods import Likelihood


class _LeaveOneOutTerms(NamedTuple):
    """The `loss`, with Av and c such that 2 ∂L/∂A = A⁻¹ diag(c) A⁻¹ − vαᵀ − αvᵀ."""

    loss: Any
    alpha_gradient: Any
    diagonal_weights: Any


def _sum_over_rows(values: Any) -> Any:
    """Return each target's sum, (targets, 1), offset so that its logarithm is finite."""
    return values.sum(axis=1, keepdims=True) + 1e-30


def _pool_targets(totals: Any) -> Any:
    """Replace each entry of `totals`, (targets, 1), by the mean over the targets."""
    return get_namespace(totals).ones_like(totals) * (totals.sum() / totals.shape[0])


def _compute_data_fit(batch: SolvedBatch, pools_targets: bool) -> tuple[Any, Any]:
    """Return ½ log(yᵀα / b), averaged over the targets, and its vector v."""
    target_count, row_count = batch.y.shape
    quadratic_forms = _sum_over_rows(batch.alpha * batch.y)
    if pools_targets:
        quadratic_forms = _pool_targets(quadratic_forms)
    xp = get_namespace(quadratic_forms)
    loss = xp.log(quadratic_forms / row_count).sum() / (2 * target_count)
    return loss, batch.alpha / (2 * target_count * quadratic_forms)


def _compute_paper_loss(batch: SolvedBatch, pools_targets: bool) -> tuple[Any, Any]:
    """Return ½ log(J/λ) up to a constant, and v. The paper's J always pools the targets."""
    return _compute_data_fit(batch, pools_targets=True)


def _compute_marginal_likelihood_loss(batch: SolvedBatch, pools_targets: bool) -> tuple[Any, Any]:
    """Return ½ log(J/λ) + (1/2b) log det A, which adds the complexity penalty to J, and v."""
    data_fit, v = _compute_data_fit(batch, pools_targets)
    complexity_penalty = get_namespace(v).log(batch.factor_diagonal).sum() / batch.y.shape[1]
    return data_fit + complexity_penalty, v


def compute_residual_loss(residuals: Any, pools_targets: bool) -> tuple[Any, Any]:
    """Compute the log of an average magnitude of the residuals r.

    Args:
        residuals: The residuals, (targets, rows).
        pools_targets: If True, the average is the root mean square over all targets. If False, it
            is each target's mean of √(r² + m²), where m is twice the mean of |r|. That is linear in
            large residuals, so a few outliers do not determine the kernel.

    Returns:
        The loss, averaged over the targets, and its gradient with respect to `residuals`.
    """
    xp = get_namespace(residuals)
    target_count, row_count = residuals.shape
    if pools_targets:
        sums_of_squares = _pool_targets(_sum_over_rows(residuals * residuals))
        loss = xp.log(sums_of_squares / row_count).sum() / (2 * target_count)
        return loss, residuals / (target_count * sums_of_squares)

    m = 2 * _sum_over_rows(abs(residuals)) / row_count
    magnitudes = xp.sqrt(residuals * residuals + m * m)
    totals = _sum_over_rows(magnitudes)
    loss = xp.log(totals / row_count).sum() / target_count
    direct_gradient = residuals / magnitudes
    gradient_through_m = 2 * xp.sign(residuals) * _sum_over_rows(m / magnitudes) / row_count
    return loss, (direct_gradient + gradient_through_m) / (target_count * totals)


def _compute_leave_one_out_loss(batch: SolvedBatch, pools_targets: bool) -> _LeaveOneOutTerms:
    """Apply `compute_residual_loss` to the weighted leave-one-out residuals α_i / (A⁻¹)_ii."""
    residuals = batch.residual_weights * batch.alpha / batch.inverse_diagonal
    loss, residual_gradient = compute_residual_loss(residuals, pools_targets)
    scaled_gradient = residual_gradient / batch.inverse_diagonal
    return _LeaveOneOutTerms(
        loss=loss,
        alpha_gradient=scaled_gradient * batch.residual_weights,
        diagonal_weights=2 * (scaled_gradient * residuals).sum(axis=0),
    )


PAPER_OBJECTIVE = BatchObjective(_compute_paper_loss)
MARGINAL_LIKELIHOOD = BatchObjective(_compute_marginal_likelihood_loss, has_log_determinant=True)
LEAVE_ONE_OUT = BatchObjective(_compute_leave_one_out_loss, is_leave_one_out=True)

# The keys are the values of the estimators' `criterion` option.
OBJECTIVES = {"J": PAPER_OBJECTIVE, "evidence": MARGINAL_LIKELIHOOD, "loo": LEAVE_ONE_OUT}


def supports_neighbor_groups(criterion: str, likelihood: Likelihood) -> bool:
    """Return whether the objective named `criterion` is sound on batches with neighbor groups.

    J decreases without bound on any such group. So does the marginal likelihood loss on a group of
    equal targets, which is common if the `likelihood` has tied targets.
    """
    if criterion == "evidence":
        return not likelihood.has_tied_targets
    return criterion == "loo"

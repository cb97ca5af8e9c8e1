"""Scores of fixed hyperparameters on batches of a sample, without gradients."""

from collections.abc import Sequence

import numpy as np

from vacua import backends
from vacua.backends.batch_step import SolvedBatch
from vacua.learning import objectives
from vacua.learning.sample import TrainingSample
from vacua.solvers.hyperparameters import Hyperparameters
from vacua.solvers.linear_system import factorize_gram


def compute_loo_residuals(
    hyperparameters: Hyperparameters, sample: TrainingSample, batches: Sequence[np.ndarray]
) -> np.ndarray:
    """Compute weighted leave-one-out residuals within each batch. Groups are left out whole.

    Args:
        hyperparameters: The kernel and the likelihood.
        sample: The rows.
        batches: Arrays of row indices into `sample`.

    Returns:
        The residuals of all batches, concatenated in order, (rows, targets).
    """

    def compute_batch_residuals(rows: np.ndarray) -> np.ndarray:
        batch = sample[rows]
        solver = factorize_gram(hyperparameters, batch)
        return solver.compute_loo_residuals(batch.y, batch.groups) * batch.residual_weights[:, None]

    return np.concatenate(backends.map_tasks(compute_batch_residuals, batches))


def compute_loo_loss(
    hyperparameters: Hyperparameters, sample: TrainingSample, batches: Sequence[np.ndarray]
) -> float:
    """Return the leave-one-out objective of `hyperparameters`, on these `batches` of `sample`."""
    residuals = compute_loo_residuals(hyperparameters, sample, batches)
    pools_targets = hyperparameters.likelihood.pools_targets
    loss, _ = objectives.compute_residual_loss(residuals.T, pools_targets)
    return loss


def compute_marginal_likelihood_loss(
    hyperparameters: Hyperparameters, sample: TrainingSample, batches: Sequence[np.ndarray]
) -> float:
    """Return the negative log marginal likelihood of `hyperparameters`, in nats up to a constant.

    The `batches`, which are arrays of row indices into `sample`, are treated as independent.
    """
    pools_targets = hyperparameters.likelihood.pools_targets

    def compute_batch_loss(rows: np.ndarray) -> float:
        batch = sample[rows]
        factor = factorize_gram(hyperparameters, batch).factor
        solved_batch = SolvedBatch(
            alpha=backends.solve_cholesky(factor, batch.y).T,
            y=batch.y.T,
            residual_weights=None,
            factor_diagonal=backends.to_host(factor.diagonal()).astype(float),
            inverse_diagonal=None,
        )
        loss_per_row, _ = objectives.MARGINAL_LIKELIHOOD.loss_function(solved_batch, pools_targets)
        return len(rows) * float(loss_per_row)

    return sample.effective_target_count * sum(backends.map_tasks(compute_batch_loss, batches))

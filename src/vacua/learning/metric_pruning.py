"""Backward elimination of variables and directions from the metric of a one-component kernel."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vacua import backends
from vacua.kernels import Component
from vacua.learning.sample import TrainingSample
from vacua.solvers.hyperparameters import Hyperparameters
from vacua.solvers.linear_system import factorize_gram

type ScoreFunction = Callable[[Hyperparameters], float]

_MAX_REJECTED_VARIABLES = 4
_MAX_REFIT_RANK = 8


def replace_projection(
    hyperparameters: Hyperparameters, U: np.ndarray, name: str = "low rank"
) -> Hyperparameters:
    """Return `hyperparameters` with one component, called `name`, that has the metric UᵀU.

    `U` is (rank, d). The component keeps its term, and has no diagonal scales and no warp.
    """
    term = hyperparameters.components[0].term
    component = Component(term, scales=np.zeros(U.shape[1]), U=U, name=name)
    return hyperparameters.replace_components(component)


def prune_variables(
    hyperparameters: Hyperparameters,
    source_columns: np.ndarray,
    compute_loss: ScoreFunction,
    compute_penalty: ScoreFunction,
) -> Hyperparameters:
    """Remove variables from the metric, weakest first, while that lowers the score.

    Several are removed at once if together they raise the loss by less than the mean penalty of
    one. Otherwise their number is halved. The search ends after four single variables are retained.

    Args:
        hyperparameters: A kernel of one component, and its likelihood.
        source_columns: The input variable from which each column was encoded, (d,).
        compute_loss: Returns the loss, in nats.
        compute_penalty: Returns the complexity penalty. The score is the loss plus this penalty.

    Returns:
        The hyperparameters with the lowest score. The remaining parameters are not refitted.
    """
    strengths = np.bincount(source_columns, hyperparameters.components[0].reach ** 2)
    queue = [variable for variable in np.argsort(strengths) if strengths[variable] > 0]
    best = hyperparameters
    best_loss = compute_loss(best)
    best_score = best_loss + compute_penalty(best)
    removal_count = len(queue) // 2
    rejected_count = 0
    while queue and rejected_count < _MAX_REJECTED_VARIABLES:
        removal_count = max(min(removal_count, len(queue) - 1), 1)
        candidate = _mask_columns(best, ~np.isin(source_columns, queue[:removal_count]))
        loss = compute_loss(candidate)
        score = loss + compute_penalty(candidate)
        is_accepted = score < best_score
        if is_accepted and removal_count > 1:
            saved_penalty = (best_score - best_loss) - (score - loss)
            is_accepted = loss - best_loss < saved_penalty / removal_count
            if is_accepted:
                best_loss = loss

        if is_accepted:
            best = candidate
            best_score = score
            queue = queue[removal_count:]
        elif removal_count > 1:
            removal_count //= 2
        else:
            queue = queue[1:]
            rejected_count += 1
    return best


def prune_directions(
    hyperparameters: Hyperparameters,
    block: TrainingSample,
    compute_score: ScoreFunction,
    refit: Callable[[Hyperparameters], Hyperparameters] | None = None,
    max_refit_gap: float = 0.0,
) -> Hyperparameters:
    """Lower the rank of the projection U while that lowers the score.

    The candidates remove either the shortest directions, or those along which the fitted function
    varies least. Half of the directions are tried first, and that number is halved on a rejection.

    Args:
        hyperparameters: A kernel of one component, and its likelihood.
        block: The rows on which the function's gradients are computed.
        compute_score: Returns the loss plus a complexity penalty, in nats.
        refit: Optimizes a candidate that lacks one direction before it is rejected, because the
            other directions may rotate to compensate. It is used up to rank 8.
        max_refit_gap: A candidate is refitted only if its score exceeds the best by less than this.

    Returns:
        The hyperparameters with the lowest score.
    """
    best = hyperparameters
    removal_count = len(best.components[0].U) // 2
    if not removal_count:
        return best
    best_score = compute_score(best)
    while removal_count and len(best.components[0].U) > 1:
        U = best.components[0].U
        rank = len(U)
        removal_count = min(removal_count, rank // 2)
        _, _, directions = np.linalg.svd(_compute_input_gradients(best, block), full_matrices=False)
        active_directions = directions[: rank - removal_count]
        active_directions *= U.any(axis=0)
        candidates = [
            replace_projection(best, _orthogonalize_rows(projection)[:-removal_count])
            for projection in (U, U @ active_directions.T @ active_directions)
        ]
        candidate_scores = [compute_score(candidate) for candidate in candidates]
        score = min(candidate_scores)
        candidate = candidates[candidate_scores.index(score)]

        is_close = best_score <= score < best_score + max_refit_gap
        if refit is not None and is_close and removal_count == 1 and rank <= _MAX_REFIT_RANK:
            candidate = refit(candidate)
            score = compute_score(candidate)
        if score < best_score:
            best = candidate
            best_score = score
        else:
            removal_count //= 2
    return best


def _mask_columns(hyperparameters: Hyperparameters, column_mask: np.ndarray) -> Hyperparameters:
    """Zero the columns outside `column_mask`, and cap the rank at the number that remain."""
    component = hyperparameters.components[0]
    U = component.U * column_mask
    column_count = np.count_nonzero(U.any(axis=0))
    if len(U) > column_count:
        U = _orthogonalize_rows(U)[:column_count]
    masked_component = replace(component, scales=component.scales * column_mask, U=U)
    return hyperparameters.replace_components(masked_component)


def _orthogonalize_rows(U: np.ndarray) -> np.ndarray:
    """Return orthogonal rows with the same UᵀU, longest first. Zero columns stay exactly zero."""
    left_vectors, _, _ = np.linalg.svd(U, full_matrices=False)
    return left_vectors.T @ U


def _compute_input_gradients(hyperparameters: Hyperparameters, block: TrainingSample) -> np.ndarray:
    """Return the gradients, (rows, d), of the function fitted to `block`, at its rows.

    Successive rows differentiate successive targets, in a cycle.
    """
    solver = factorize_gram(hyperparameters, block)
    alpha = solver.solve(block.y).coefficients
    target_indicators = np.resize(np.eye(alpha.shape[1]), alpha.shape)
    pair_weights = backends.make_outer_weights(target_indicators, alpha)
    gradients = backends.compute_feature_gradients(solver.points, solver.points, pair_weights)
    feature_gradients = backends.to_host(gradients[0])
    return backends.backpropagate_to_inputs(
        hyperparameters.components[0], block.X, feature_gradients
    )

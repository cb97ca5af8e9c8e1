"""Sums of ridge functions (Section 7.3.5): k(x, x′) = Σ η_i 𝒦((u_iᵀx − u_iᵀx′)²).

Ridges are added one at a time, and all of them are optimized jointly after each addition. The
marginal likelihood has many local optima in u, so a new ridge starts from the best of many
directions.
"""

from dataclasses import replace

import numpy as np

from vacua import backends
from vacua.additive.ridge_directions import find_best_direction
from vacua.additive.ridge_likelihood import (
    RidgeData,
    RidgeEvaluation,
    RidgeFit,
    RidgeObjective,
    make_ridge_component,
)
from vacua.additive.ridge_optimization import fit_ridges
from vacua.backends import Points
from vacua.kernels import Profile, Term
from vacua.learning.sample import TrainingContext
from vacua.solvers import Expansion, Hyperparameters

_MAX_SELECTED_RIDGES = 12
_MAX_DIRECTION_SEARCH_ROWS = 1500
_MAX_SELECTION_ROWS = 2000
_MAX_FINAL_ROWS = 10_000
_FINAL_TOLERANCE = 0.05  # nats
_INITIAL_SCALE = 1.5  # the standard deviation of a new ridge's projection uᵀx
_SPARSITY_LEVEL_COUNT = 12


class RidgeTrainer:
    """Learns a sum of ridges, whose Gram matrix has nearly low rank and so always needs float64.

    Args:
        context: The training rows, the random generator and the time budget.
        profile: The profile 𝒦 of every ridge.
        lam: The paper's λ for a kernel with k(x, x) = 1, or None to learn the noise.
    """

    def __init__(self, context: TrainingContext, profile: Profile, lam: float | None) -> None:
        self.context = context
        self.profile = profile
        self.lam = lam
        self.data = self._prepare_data(_MAX_SELECTION_ROWS)
        n, d = self.data.sample.X.shape
        # With fewer than five rows per column, a direction is identifiable only if it is sparse.
        self.max_nonzeros = int(np.clip(n // 16, 4, 40)) if n < 5 * d else None
        # In nats. It is small for few rows, where a weak ridge starts on a plateau of the loss.
        self.tolerance = min(3e-4 * n, 0.5)

    def _prepare_data(self, max_rows: int) -> RidgeData:
        relative_noise = self.lam * self.context.total_weight if self.lam else None
        return RidgeData(self.context.sample[:max_rows], self.profile, relative_noise)

    @property
    def _is_out_of_time(self) -> bool:
        return self.context.budget.elapsed_fraction >= 1

    def learn_kernel(self, ridge_count: int | None) -> Hyperparameters:
        """Learn the ridges and the noise.

        Args:
            ridge_count: The number of ridges, or None to select the number, which may be zero, by
                the penalized marginal likelihood.

        Returns:
            Hyperparameters with one kernel component per ridge, or the constant ones.
        """
        constant_fit = self.data.fit_constant()
        fit = self._add_ridges(constant_fit, ridge_count)
        if fit is constant_fit:
            return fit.hyperparameters
        if not ridge_count:
            fit = self._remove_ridges(fit)
        if self._is_out_of_time:
            return fit.hyperparameters
        data = self.data
        if len(self.context.sample) > _MAX_SELECTION_ROWS:
            data = self._prepare_data(_MAX_FINAL_ROWS)
        fit = fit_ridges(data, fit.hyperparameters, fit.spline_count, _FINAL_TOLERANCE)
        return fit.hyperparameters

    def _add_ridges(self, constant_fit: RidgeFit, ridge_count: int | None) -> RidgeFit:
        """Run forward selection. Return the fit with `ridge_count` ridges, or else the best one."""
        max_count = ridge_count or _MAX_SELECTED_RIDGES
        fit = constant_fit._replace(
            hyperparameters=constant_fit.hyperparameters.replace_components()
        )
        best_fit = constant_fit
        best_count = 0
        for k in range(max_count):
            self.context.budget.report_progress(k / max_count)
            is_out_of_time = k > 0 and self._is_out_of_time
            # One ridge that does not lower the loss may still enable a second one that does.
            if not ridge_count and (is_out_of_time or k > best_count + 1):
                break
            tolerance = np.inf if is_out_of_time else self.tolerance
            fit = fit_ridges(self.data, self._append_ridge(fit), fit.spline_count, tolerance)
            if self.max_nonzeros and not is_out_of_time:
                candidates = _list_sparser_candidates(fit.hyperparameters)
                fit = self._fit_best_candidate(candidates, fit.spline_count)
            if ridge_count or self._is_better(fit, best_fit):
                best_fit = fit
                best_count = k + 1
        return best_fit

    def _remove_ridges(self, fit: RidgeFit) -> RidgeFit:
        """Run backward elimination from `fit`, while it lowers the penalized loss."""
        while len(fit.hyperparameters.components) > 1 and not self._is_out_of_time:
            candidates = _list_smaller_candidates(fit.hyperparameters)
            smaller_fit = self._fit_best_candidate(candidates, fit.spline_count)
            if not self._is_better(smaller_fit, fit):
                break
            fit = smaller_fit
        return fit

    def _append_ridge(self, fit: RidgeFit) -> Hyperparameters:
        """Return `fit`'s hyperparameters with a new ridge for its residuals, and half the noise."""
        X = self.data.sample.X[:_MAX_DIRECTION_SEARCH_ROWS]
        residuals = fit.loo_residuals[:_MAX_DIRECTION_SEARCH_ROWS]
        u = find_best_direction(X, residuals, self.max_nonzeros, self.context.rng)
        weight = float(np.mean(residuals**2)) + 1e-12
        ridge = make_ridge_component(self.profile, weight, _INITIAL_SCALE * u)
        extended = fit.hyperparameters.replace_components(*fit.hyperparameters.components, ridge)
        return extended.replace_noise_variance(extended.noise_variance / 2)

    def _fit_best_candidate(self, candidates: list[Hyperparameters], spline_count: int) -> RidgeFit:
        """Optimize the one of `candidates` that has the lowest penalized loss to begin with."""

        def compute_initial_loss(candidate: Hyperparameters) -> float:
            objective = RidgeObjective(self.data, candidate, spline_count)
            loss = RidgeEvaluation(objective, objective.initial_parameters).loss
            return loss + self._compute_complexity_penalty(candidate)

        start = min(candidates, key=compute_initial_loss)
        return fit_ridges(self.data, start, spline_count, self.tolerance)

    def _is_better(self, fit: RidgeFit, other_fit: RidgeFit) -> bool:
        """Return whether `fit` has a lower penalized loss than `other_fit`."""
        loss = fit.loss + self._compute_complexity_penalty(fit.hyperparameters)
        return loss < other_fit.loss + self._compute_complexity_penalty(other_fit.hyperparameters)

    def _compute_complexity_penalty(self, hyperparameters: Hyperparameters) -> float:
        """Return the description length in nats of two parameters per ridge and sparse supports."""
        n, d = self.data.sample.X.shape
        components = hyperparameters.components
        penalty = sum(len(component.U) for component in components) * np.log(n)
        if self.max_nonzeros:
            nonzero_count = sum(np.count_nonzero(component.U) for component in components)
            penalty += nonzero_count * np.log(d / 2)
        return float(penalty)


def _list_smaller_candidates(hyperparameters: Hyperparameters) -> list[Hyperparameters]:
    """Return `hyperparameters` without each of its ridges in turn."""
    ridges = hyperparameters.components
    return [
        hyperparameters.replace_components(*ridges[:k], *ridges[k + 1 :])
        for k in range(len(ridges))
    ]


def _list_sparser_candidates(hyperparameters: Hyperparameters) -> list[Hyperparameters]:
    """Return `hyperparameters` with only the largest 1, …, all entries of its last direction."""
    *other_ridges, ridge = hyperparameters.components
    magnitudes = np.abs(ridge.U)
    descending_magnitudes = np.sort(magnitudes[magnitudes > 0])[::-1]
    nonzero_counts = np.geomspace(1, len(descending_magnitudes), _SPARSITY_LEVEL_COUNT)
    candidates = []
    for nonzero_count in np.unique(nonzero_counts.round().astype(int)):
        is_retained = magnitudes >= descending_magnitudes[nonzero_count - 1]
        sparse_ridge = replace(ridge, U=np.where(is_retained, ridge.U, 0))
        candidates.append(hyperparameters.replace_components(*other_ridges, sparse_ridge))
    return candidates


def evaluate_centered_curve(
    term: Term, expansion: Expansion, z: np.ndarray, training_z: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Evaluate one ridge function of a fitted sum, minus its mean over the training rows.

    Args:
        term: The ridge's profile and weight.
        expansion: The fitted sum of all ridges.
        z: The projections uᵀx at which to evaluate, of shape (points,).
        training_z: The projections of the n training rows, of shape (n,).
        weights: The weights of the leading training rows, over which the mean is taken.

    Returns:
        The values, of shape (points, targets).
    """
    training_points = Points([term], [training_z[:, None]])
    centers = training_points[expansion.center_indices]
    training_values = backends.multiply_gram(
        training_points[: len(weights)], centers, expansion.alpha
    )
    values = backends.multiply_gram(Points([term], [z[:, None]]), centers, expansion.alpha)
    return values - np.average(training_values, axis=0, weights=weights)

"""Conditioning a Gaussian process on rows, by any of the linear solvers."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from vacua.kernels import Kernel
from vacua.likelihoods import Likelihood
from vacua.solvers.base import (
    ConvergenceWarning,
    ExactSolver,
    LinearSolver,
    StreamedRows,
    run_with_float64_fallback,
)
from vacua.solvers.choice import MIN_LOW_RANK_ROWS, choose_for_kernel, has_low_rank
from vacua.solvers.expansion import Expansion
from vacua.solvers.hyperparameters import Hyperparameters
from vacua.solvers.linear_system import absorb_random_intercepts
from vacua.solvers.nystrom import MAX_CENTERS, LowRankNystrom, Nystrom
from vacua.solvers.posterior import Posterior
from vacua.solvers.reweighting import MAX_ITERATIONS, ReweightedProblem, WorkingRows
from vacua.solvers.rows import WeightedRows

_TOLERANCE = 0.06  # of an iterative solve, as a fraction of the held-out error
_REWEIGHTING_TOLERANCE = 0.05  # in the units of f
_TRAINING_TOLERANCE_RATIO = 4  # before the solve on all rows, which is one more Newton step


@dataclass(frozen=True)
class Solver:
    """Computes posteriors with one linear solver.

    Attributes:
        method: The linear solver.
        is_automatic: Whether another may replace it where that suits the kernel better.
        stream_rows: Gives the further rows that are not in memory, if there are any. Its
            second argument is the posterior around which to linearize their likelihood.
    """

    method: type[LinearSolver]
    is_automatic: bool = False
    stream_rows: Callable[[Hyperparameters, Posterior | None], StreamedRows] | None = None

    def adapt_to_low_rank(self, row_count: int) -> Self:
        """Return the solver for a kernel that a few centers represent, on `row_count` rows."""
        is_replaceable = self.is_automatic or issubclass(self.method, Nystrom)
        if is_replaceable and row_count > MIN_LOW_RANK_ROWS:
            return replace(self, method=LowRankNystrom)
        return self

    def condition(
        self,
        kernel: Kernel,
        likelihood: Likelihood,
        dataset: WeightedRows,
        held_out_rows: np.ndarray | None = None,
        report_progress: Callable[[float], Any] = lambda fraction: None,
        initial_latent: np.ndarray | None = None,
    ) -> Posterior:
        """Return the posterior of f given all rows of `dataset`.

        Args:
            kernel: The prior covariance of f.
            likelihood: The distribution of the targets given f.
            dataset: The standardized inputs, with the targets as `likelihood` takes them.
            held_out_rows: Ascending indices of rows to predict from the others as well, in the same
                solve. Their error sets an iterative solver's tolerance. By default the last fifth.
            report_progress: Called with the fraction of the solve that is done.
            initial_latent: An estimate of f at the rows, which saves iterations of reweighting.
        """
        hyperparameters = Hyperparameters(kernel, likelihood)
        if likelihood.is_quadratic:
            streamed = self.stream_rows(hyperparameters, None) if self.stream_rows else None
            return self._solve_least_squares(
                hyperparameters, dataset, held_out_rows, streamed, report_progress
            )

        intercept = likelihood.apply_link(np.average(dataset.y, axis=0, weights=dataset.weights))
        if initial_latent is None:
            initial_latent = likelihood.estimate_latent(dataset.y, dataset.weights, intercept)
        problem = ReweightedProblem(likelihood, dataset.y, dataset.weights, intercept)
        solver = self
        if self.is_automatic and len(dataset) > MIN_LOW_RANK_ROWS:
            ridge = hyperparameters.compute_ridge(problem.linearize_loss(initial_latent).weights)
            if has_low_rank(kernel.transform_inputs(dataset.X[:MAX_CENTERS]), ridge):
                solver = self.adapt_to_low_rank(len(dataset))

        # The held-out rows take no part at first, so that no working target leaks them.
        is_training = np.ones(len(dataset), bool)
        if held_out_rows is not None:
            is_training[held_out_rows] = False
        latent = initial_latent.copy()
        latent[is_training], posteriors = _reweight_rows(
            hyperparameters,
            dataset[is_training],
            intercept,
            start=latent[is_training],
            solve=partial(solver._solve_least_squares, hyperparameters),
            tolerance=_TRAINING_TOLERANCE_RATIO * _REWEIGHTING_TOLERANCE,
        )
        pilot = posteriors.last
        latent[~is_training] = pilot.predict_mean(dataset.X[~is_training]) + intercept

        solve = partial(
            solver._solve_least_squares,
            hyperparameters,
            held_out_rows=held_out_rows,
            streamed=self.stream_rows(hyperparameters, pilot) if self.stream_rows else None,
            report_progress=report_progress,
        )
        if self.stream_rows:  # one Newton step, since each reads the whole table
            posterior = solve(dataset.replace_targets(*problem.linearize_loss(latent)))
            return replace(posterior, intercept=intercept)
        _, posteriors = _reweight_rows(
            hyperparameters, dataset, intercept, latent, solve, _REWEIGHTING_TOLERANCE
        )
        return replace(posteriors.last, held_out_scores=posteriors.first.held_out_scores)

    def _solve_least_squares(
        self,
        hyperparameters: Hyperparameters,
        dataset: WeightedRows,
        held_out_rows: np.ndarray | None = None,
        streamed: StreamedRows | None = None,
        report_progress: Callable[[float], Any] = lambda fraction: None,
    ) -> Posterior:
        """Return the posterior of weighted least squares on `dataset` and any `streamed` rows."""
        kernel = hyperparameters.kernel
        row_count = len(dataset)
        if held_out_rows is None:
            held_out_rows = np.arange(row_count - row_count // 5, row_count)
        training_rows = np.delete(np.arange(row_count), held_out_rows)
        order = np.append(training_rows, held_out_rows)  # the linear solvers hold out the last rows
        rows = dataset[order] if (np.diff(order) < 0).any() else dataset

        ridge = hyperparameters.compute_ridge(rows.weights, rows.jitter_factors)
        sample_points = kernel.transform_inputs(rows.X[:MAX_CENTERS])
        method = self.method
        if self.is_automatic:
            method = choose_for_kernel(method, sample_points, ridge)
        groups = rows.groups
        if not issubclass(method, ExactSolver):
            ridge = absorb_random_intercepts(ridge, kernel, rows)
            groups = None

        total_row_count = row_count + (streamed.effective_row_count if streamed else 0)

        def solve_in(dtype: DTypeLike) -> tuple[Expansion, np.ndarray]:
            points = kernel.transform_inputs(rows.X, dtype, groups)
            solver = method(
                points, ridge, _TOLERANCE, len(held_out_rows), streamed, report_progress
            )
            return solver.fit(rows.y)

        dtype = method.select_dtype(sample_points, ridge, kernel.jitter, total_row_count)
        expansion, held_out_scores = run_with_float64_fallback(solve_in, dtype)
        return Posterior(
            hyperparameters=hyperparameters,
            rows=dataset,
            expansion=_restore_row_order(expansion, order),
            solver_name=method.name,
            held_out_scores=held_out_scores,
        )


class _Iterations(NamedTuple):
    """The posteriors of the first and of the last iteration of reweighting."""

    first: Posterior
    last: Posterior


def _reweight_rows(
    hyperparameters: Hyperparameters,
    rows: WeightedRows,
    intercept: np.ndarray,
    start: np.ndarray,
    solve: Callable[[WeightedRows], Posterior],
    tolerance: float,
) -> tuple[np.ndarray, _Iterations]:
    """Return the most probable values of f at `rows`, from the values `start`, to `tolerance`.

    `intercept` is the prior mean of f, and `solve` fits least squares.
    """
    likelihood = hyperparameters.likelihood
    posteriors: list[Posterior] = []

    def compute_fitted_values(working: WorkingRows) -> np.ndarray:
        posterior = solve(rows.replace_targets(working.targets, working.weights))
        posteriors[1:] = [replace(posterior, intercept=intercept)]
        return posterior.fitted_values

    problem = ReweightedProblem(likelihood, rows.y, rows.weights, intercept)
    mode = problem.find_mode(compute_fitted_values, start, tolerance)
    if mode.error > tolerance:
        warnings.warn(
            f"The {likelihood.name} solve did not converge: after {MAX_ITERATIONS} iterations "
            f"its error is {mode.error:.2g}, above {tolerance}. Raise lam.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return mode.latent, _Iterations(posteriors[0], posteriors[-1])


def _restore_row_order(expansion: Expansion, order: np.ndarray) -> Expansion:
    """Return an `expansion` over `rows[order]` as one over `rows`."""
    local = expansion.local
    if local:
        local = replace(local, center_indices=order[local.center_indices])
    fitted_values = expansion.fitted_values
    if fitted_values is not None:
        fitted_values = fitted_values[np.argsort(order)]
    return Expansion(order[expansion.center_indices], expansion.alpha, local, fitted_values)

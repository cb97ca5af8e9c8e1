"""Iteratively reweighted least squares (IRLS), which conditions on any likelihood.

Each iteration replaces the likelihood by a Gaussian one, with a working target and a weight for
each row. The last of them is Laplace's approximation of the posterior.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vacua.likelihoods import Likelihood

MAX_ITERATIONS = 50
_MAX_HALVINGS = 20


class WorkingRows(NamedTuple):
    """The `targets` (rows, targets) less the prior mean, and the `weights` (rows,) of one solve."""

    targets: np.ndarray
    weights: np.ndarray


class Mode(NamedTuple):
    """The result of reweighted least squares.

    Attributes:
        latent: The most probable values of f at the rows, of shape (rows, targets).
        error: The RMS error of the last linearization at those values, in the units of f.
    """

    latent: np.ndarray
    error: float


class _Iterate(NamedTuple):
    """Values of f, and the gradient of the prior's penalty there: noise · K⁻¹ (f − prior mean)."""

    latent: np.ndarray
    penalty_gradient: np.ndarray


@dataclass(frozen=True)
class ReweightedProblem:
    """The minimization of Σ weight · deviance + noise · |f − prior_mean|²_K.

    Attributes:
        likelihood: Gives the deviance.
        y: The targets in their own units, of shape (rows, targets).
        weights: The sample weights, of shape (rows,).
        prior_mean: The prior mean of f, which broadcasts to the shape of `y`.
    """

    likelihood: Likelihood
    y: np.ndarray
    weights: np.ndarray
    prior_mean: np.ndarray

    def linearize_loss(self, latent: np.ndarray) -> WorkingRows:
        """Return the least-squares problem that has the same gradient at the `latent` values."""
        response = self.likelihood.compute_working_response(self.y, latent)
        return WorkingRows(response.targets - self.prior_mean, self.weights * response.curvatures)

    def find_mode(
        self, solve: Callable[[WorkingRows], np.ndarray], start: np.ndarray, tolerance: float
    ) -> Mode:
        """Iterate from the values `start` of f, until the error is at most `tolerance`.

        `solve` returns the fitted values of a least-squares problem. After `MAX_ITERATIONS` the
        result is returned with its larger error.
        """
        current = _Iterate(np.broadcast_to(self.prior_mean, self.y.shape), np.zeros(self.y.shape))
        working = self.linearize_loss(start)
        error = np.inf
        for _ in range(MAX_ITERATIONS):
            fitted = solve(working)
            gradient = working.weights[:, None] * (working.targets - fitted)
            proposal = _Iterate(fitted + self.prior_mean, gradient)
            error = self._compute_error(proposal, working.weights)
            if error <= tolerance:
                return Mode(proposal.latent, error)
            current = self._search_line(current, proposal)
            working = self.linearize_loss(current.latent)
        return Mode(current.latent, error)

    def _search_line(self, current: _Iterate, proposal: _Iterate) -> _Iterate:
        """Halve the step from `current` to `proposal` for as long as that lowers the objective."""
        objective = self._compute_objective(proposal)
        for _ in range(_MAX_HALVINGS):
            midpoint = _Iterate._make((a + b) / 2 for a, b in zip(current, proposal, strict=True))
            midpoint_objective = self._compute_objective(midpoint)
            if objective <= midpoint_objective and np.isfinite(objective):
                break
            proposal = midpoint
            objective = midpoint_objective
        return proposal

    def _compute_objective(self, iterate: _Iterate) -> float:
        deviances = self.likelihood.compute_loss(self.y, iterate.latent).sum(axis=1)
        penalty = np.vdot(iterate.penalty_gradient, iterate.latent - self.prior_mean)
        return float(self.weights @ deviances + penalty)

    def _compute_error(self, iterate: _Iterate, previous_weights: np.ndarray) -> float:
        """Return the weighted RMS change in the working targets that makes `iterate` the mode."""
        working = self.linearize_loss(iterate.latent)
        residuals = working.targets - (iterate.latent - self.prior_mean)
        gradient = working.weights[:, None] * residuals - iterate.penalty_gradient
        weights = np.maximum(working.weights, previous_weights)
        errors = gradient / weights[:, None]
        return float(np.sqrt(np.average(np.vecdot(errors, errors), weights=weights)))

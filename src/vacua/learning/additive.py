"""An additive model under any likelihood, and the kernel that has the same prior.

Batches of a few hundred rows say little about a weak signal, such as that of rare events. An
additive model has a short explicit basis, so its marginal likelihood is maximized on all rows at
once, under Laplace's approximation, by the Fellner–Schall iteration.
"""

from dataclasses import replace

import numpy as np
import scipy  # loads each submodule on first use

from vacua.kernels import Kernel
from vacua.learning.additive_basis import INTERCEPT, AdditiveBasis
from vacua.learning.sample import TrainingSample
from vacua.solvers.base import FLOAT32_JITTER
from vacua.solvers.hyperparameters import Hyperparameters
from vacua.solvers.reweighting import ReweightedProblem, WorkingRows

_ROUND_COUNT = 3  # of reweighting, each followed by updates of the variances
_UPDATES_PER_ROUND = 5
_MODE_TOLERANCE = 0.2
_POOLING_WEIGHT = 2.0  # the degrees of freedom by which a variance is shrunk to its kind's mean
_INITIAL_VARIANCE = 0.5  # of f, summed over the columns, for each kind of term
_VARIANCE_RANGE = 1e-9, 100.0  # of a coefficient. The intercept has the largest.
_MIN_DISPERSION_RATIO = 1e-6  # to the dispersion around the prior mean


class AdditiveModel:
    """A generalized linear mixed model, with one prior variance for each term of its basis.

    Args:
        sample: The inputs, and a rough estimate of f, by which columns are screened.
        problem: The likelihood, the targets and the prior mean at the same rows.
        label_weight: The weight of a single class label, or None in a regression. Labels have at
            least that dispersion, even where the classes are separable.
    """

    def __init__(
        self, sample: TrainingSample, problem: ReweightedProblem, label_weight: float | None
    ) -> None:
        self._basis = AdditiveBasis(sample)
        self._problem = problem
        self._groups = sample.groups
        self._features = self._basis.compute_features(sample.X)
        self._latent = np.broadcast_to(problem.prior_mean, problem.y.shape)
        kinds = self._basis.kinds
        self._variances = _INITIAL_VARIANCE / np.bincount(kinds)[kinds]
        self._variances[kinds == INTERCEPT] = _VARIANCE_RANGE[1]
        null_dispersion = self._estimate_dispersion(fitted_freedom=0)
        self._dispersion = min(null_dispersion, label_weight or np.inf) or 1.0
        min_dispersion = self._dispersion * (1 if label_weight else _MIN_DISPERSION_RATIO)
        for _ in range(_ROUND_COUNT):
            self._find_mode()
            fitted_freedom = self._update_variances()
            self._dispersion = max(self._estimate_dispersion(fitted_freedom), min_dispersion)
        self._find_mode()

    def predict_mean(self, X: np.ndarray) -> np.ndarray:
        """Return f less its prior mean at the standardized inputs `X`, as (rows, targets)."""
        return self._basis.compute_features(X) @ self._coefficients

    def build_hyperparameters(self) -> Hyperparameters:
        """Return the kernel with the learned variances, and the likelihood with the dispersion."""
        components = self._basis.build_components(self._variances, self._features)
        likelihood = replace(self._problem.likelihood, noise_variance=self._dispersion)
        return Hyperparameters(Kernel(components, jitter=FLOAT32_JITTER), likelihood)

    def _find_mode(self) -> None:
        self._latent = self._problem.find_mode(
            self._solve_ridge, self._latent, _MODE_TOLERANCE
        ).latent

    def _solve_ridge(self, working: WorkingRows) -> np.ndarray:
        """Return the fitted values of ridge regression, and keep its normal equations."""
        root_weights = np.sqrt(working.weights / self._dispersion)[:, None]
        weighted_features = root_weights * self._features
        self._gram = weighted_features.T @ weighted_features
        self._moments = weighted_features.T @ (root_weights * working.targets)
        self._coefficients = scipy.linalg.cho_solve(
            (self._factorize_precision(), True), self._moments
        )
        return self._features @ self._coefficients

    def _factorize_precision(self) -> np.ndarray:
        """Return the lower Cholesky factor of the coefficients' posterior precision."""
        precisions = 1 / self._variances[self._basis.term_indices]
        jitter = 1e-12 * self._gram.diagonal()
        return np.linalg.cholesky(self._gram + np.diag(precisions + jitter))

    def _update_variances(self) -> float:
        """Update the variances under the last linearization, and return the degrees of freedom.

        A term's variance becomes its squared coefficients over their degrees of freedom.
        """
        terms, kinds = self._basis.term_indices, self._basis.kinds
        is_learned = kinds != INTERCEPT
        for _ in range(_UPDATES_PER_ROUND):
            inverse_factor, _ = scipy.linalg.lapack.dtrtri(self._factorize_precision(), lower=True)
            coefficients = inverse_factor.T @ (inverse_factor @ self._moments)
            posterior_variances = (inverse_factor**2).sum(axis=0)
            freedoms = np.bincount(terms, 1 - posterior_variances / self._variances[terms])
            squares = np.bincount(terms, np.vecdot(coefficients, coefficients)) / self._output_rank
            pooled = np.bincount(kinds, squares) / (np.bincount(kinds, freedoms) + 1e-12)
            variances = (squares + _POOLING_WEIGHT * pooled[kinds]) / (freedoms + _POOLING_WEIGHT)
            self._variances[is_learned] = variances[is_learned].clip(*_VARIANCE_RANGE)
        return float(freedoms.sum())

    @property
    def _output_rank(self) -> int:
        """The number of free functions. Those of several classes sum to 0."""
        return max(self._problem.y.shape[1] - 1, 1)

    def _estimate_dispersion(self, fitted_freedom: float) -> float:
        """Return the variance of the gradients, summed within any groups, over their curvature."""
        working = self._problem.linearize_loss(self._latent)
        residuals = working.targets - (self._latent - self._problem.prior_mean)
        total_weight = working.weights.sum()
        gradients = (working.weights / total_weight)[:, None] * residuals
        if self._groups is not None:
            gradients = np.array([np.bincount(self._groups, column) for column in gradients.T])
        residual_fraction = max(1 - fitted_freedom / len(residuals), 0.2)
        return float(total_weight * (gradients**2).sum() / self._output_rank / residual_fraction)

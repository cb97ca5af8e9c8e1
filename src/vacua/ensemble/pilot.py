"""The first fit under a likelihood that is not quadratic: an additive model, which is cheap.

It shows whether the likelihood can pay, is the point around which other kernels are learned, and
is a candidate member itself.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vacua import backends
from vacua.backends.threads import compute_chunk_slices
from vacua.ensemble.dataset import Dataset
from vacua.learning.additive import AdditiveModel
from vacua.learning.sample import TrainingSample
from vacua.likelihoods import Likelihood
from vacua.solvers import Hyperparameters
from vacua.solvers.nystrom import MAX_CENTERS, estimate_fine_scale_variance
from vacua.solvers.reweighting import ReweightedProblem

_MAX_ROWS = 20_000
_MAX_TAIL_FACTOR = 20


class WorkingSample(NamedTuple):
    """The rows from which least squares learns a kernel under the log link.

    Attributes:
        rows: The stabilized working targets, and the working weights over `mean_curvature`.
        mean_curvature: The mean factor of the likelihood on a row's weight.
        tail_factor: The variance of the true working targets, over that of the stabilized ones.
    """

    rows: TrainingSample
    mean_curvature: float
    tail_factor: float

    def convert_noise(self, fit: Hyperparameters) -> Hyperparameters:
        """Return `fit`, which was learned on these rows, with the likelihood's noise variance.

        The noise grows by the tail that the stabilized targets hide. That includes the noise that
        was learned as variance at the finest scales, or the solve would interpolate the tail.
        """
        points = fit.kernel.transform_inputs(self.rows.X[:MAX_CENTERS])
        hidden_variance = (self.tail_factor - 1) * estimate_fine_scale_variance(points)
        noise_variance = self.tail_factor * fit.noise_variance + hidden_variance
        return fit.replace_noise_variance(self.mean_curvature * noise_variance)


class Pilot(NamedTuple):
    """An additive model that was fitted without one fold.

    Attributes:
        hyperparameters: Its kernel, and its likelihood with the dispersion.
        latent: Its values of f at all rows of the dataset, of shape (rows, targets).
    """

    hyperparameters: Hyperparameters
    latent: np.ndarray

    def linearize_sample(self, sample: TrainingSample) -> WorkingSample:
        """Return the working rows for `sample`, which has all rows, with y in its own units."""
        likelihood = self.hyperparameters.likelihood
        response = likelihood.compute_stabilized_response(sample.y, self.latent, sample.weights)
        mean_curvature = float(np.average(response.curvatures, weights=sample.weights))
        weights = sample.weights * response.curvatures / mean_curvature
        means = likelihood.apply_inverse_link(self.latent)
        pearson_variance = weights @ (sample.y / means - 1)[:, 0] ** 2
        stabilized_variance = weights @ (response.targets - self.latent)[:, 0] ** 2
        tail_factor = pearson_variance / (stabilized_variance + 1e-300)
        return WorkingSample(
            rows=sample.replace_targets(response.targets, weights),
            mean_curvature=mean_curvature,
            tail_factor=float(np.clip(tail_factor, 1, _MAX_TAIL_FACTOR)),
        )


@backends.with_single_blas_thread
def fit_pilot(dataset: Dataset, likelihood: Likelihood, fold: int) -> Pilot:
    """Return the pilot for the rows of `dataset` outside `fold`."""
    all_rows = dataset.get_likelihood_sample(likelihood, fold)
    rows = all_rows[dataset.split_fold(fold)[0][:_MAX_ROWS]]
    intercept = likelihood.apply_link(np.average(dataset.y, axis=0, weights=dataset.weights))
    estimates = likelihood.estimate_latent(rows.y, rows.weights, intercept)
    estimates -= np.average(estimates, axis=0, weights=rows.weights)

    # A category's own target mean would count its rows twice, beside its random effect.
    is_input = np.ones(rows.X.shape[1], bool)
    is_input[dataset.feature_scaler.embedding_columns] = False
    label_weight = dataset.unit_weight / dataset.typical_weight
    model = AdditiveModel(
        sample=replace(rows, X=np.where(is_input, rows.X, 0), y=estimates),
        problem=ReweightedProblem(likelihood, rows.y, rows.weights, intercept),
        label_weight=label_weight if likelihood.predicts_probabilities else None,
    )
    chunks = compute_chunk_slices(len(all_rows), _MAX_ROWS)
    means = np.vstack([model.predict_mean(all_rows.X[chunk]) for chunk in chunks])
    return Pilot(model.build_hyperparameters(), means + intercept)

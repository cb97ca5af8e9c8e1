"""The posterior of each outcome: the ensemble's own, or on few rows that of sampled kernels."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from vacua.bayesopt.acquisition import CandidateBelief
from vacua.bayesopt.hyperparameter_samples import (
    HyperparameterSamples,
    Observations,
    sample_hyperparameters,
)
from vacua.bayesopt.kernel_prior import InputSpace
from vacua.ensemble.covariance import (
    compute_predictive_variance,
    decompose_variance,
    predict_covariance,
    require_covariance_memory,
)
from vacua.ensemble.ensemble import Ensemble
from vacua.ensemble.uncertainty import predict_uncertainty
from vacua.preprocessing.columns import UNSEEN_CODE
from vacua.preprocessing.duplicates import rank_rows

# Up to this size, kernels sampled from their posterior replace the ensemble's own.
MAX_SAMPLED_KERNEL_ROWS = 100
_MAX_SAMPLED_KERNEL_COLUMNS = 30
_SCREENING_STRIDE = 4  # screening uses every fourth sampled kernel
_LOG_SCALE_MARGIN = 0.15  # by which a logarithm must lower a column's nonuniformity
_MAX_NOISE_ROWS = 200  # at which the ensemble's noise is averaged


class EnsembleSurrogate:
    """The ensemble's own calibrated posterior of the targets at `target_indices`."""

    def __init__(self, ensemble: Ensemble, target_indices: Sequence[int]) -> None:
        self._ensemble = ensemble
        self.target_indices = target_indices

    def estimate_noise_fraction(self) -> float:
        """Return the largest fraction of a target's variance that is noise."""
        ensemble = self._ensemble
        rows = ensemble.dataset.raw_rows[:_MAX_NOISE_ROWS]
        uncertainty = predict_uncertainty(ensemble, rows, ensemble.predict(rows), None)
        noise_variances = decompose_variance(uncertainty).noise.mean(axis=0)
        fractions = noise_variances / ensemble.dataset.target_scaler.scale**2
        return float(fractions[self.target_indices].max())

    def predict_beliefs(self, rows: np.ndarray, is_screening: bool) -> list[CandidateBelief]:
        """Return each target's belief at the parsed `rows`. Covariances are computed on demand."""
        ensemble = self._ensemble
        is_new = np.zeros(rows.shape, bool)
        for j in np.flatnonzero(ensemble.encoder.text_mask):
            is_new[:, j] = rows[:, j] >= len(ensemble.encoder.columns[j].categories)
        raw = np.where(is_new, UNSEEN_CODE, rows)
        prediction = ensemble.predict(raw)
        uncertainty = predict_uncertainty(ensemble, raw, prediction, None)
        variances = compute_predictive_variance(uncertainty, noise=False)

        @cache
        def compute_covariances() -> np.ndarray:
            require_covariance_memory(ensemble, len(raw))
            covariances = predict_covariance(ensemble, raw, prediction, uncertainty, None, False)
            # The ensemble takes each row's unseen category for another one. Equal ones share their
            # unknown effect, or a batch would try one new category many times over.
            category_ids = rank_rows(np.where(is_new, rows, UNSEEN_CODE))
            is_shared = (category_ids[:, None] == category_ids) & is_new.any(axis=1)
            np.fill_diagonal(is_shared, False)
            stds = np.sqrt(decompose_variance(uncertainty).added.T)
            for covariance, std in zip(covariances, stds, strict=True):
                np.add(covariance, np.outer(std, std), out=covariance, where=is_shared)
            return covariances

        def build_belief(target: int) -> CandidateBelief:
            # Standardized, so that a product over outcomes neither overflows nor underflows.
            scale = ensemble.dataset.target_scaler.scale[target]
            return CandidateBelief(
                mean=prediction.center.T[[target]] / scale,
                variance=variances.T[[target]] / scale**2,
                compute_covariance=lambda row: compute_covariances()[target, [row]] / scale**2,
                warp_outcome=lambda y: np.atleast_2d(y / scale),
            )

        return [build_belief(target) for target in self.target_indices]


class SampledKernelSurrogate:
    """A mixture of Gaussian processes for one target, with kernels sampled from their posterior.

    Args:
        ensemble: The ensemble that holds the training rows.
        target_index: The target.
        ranking: The indices of the training rows, best first. Of more than 100 rows, the best 50
            and 50 random others are used.
        domain: Parsed rows that span those to be predicted, which set the columns' scaling.
        rng: The source of the kernels.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        target_index: int,
        ranking: np.ndarray,
        domain: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.target_indices = [target_index]
        dataset = ensemble.dataset
        half_count = MAX_SAMPLED_KERNEL_ROWS // 2
        ranking = ranking[~np.isnan(dataset.y[ranking, target_index])]
        # The training rows are stored in random order, so sorted indices are a random sample.
        row_indices = np.append(ranking[:half_count], np.sort(ranking[half_count:])[:half_count])
        y = dataset.y[row_indices, target_index]
        self._minimum, self._range = y.min(), np.ptp(y) or 1
        y = (y - self._minimum) / self._range

        text_mask = ensemble.encoder.text_mask
        categorical_mask = np.append(text_mask, np.zeros(domain.shape[1] - len(text_mask), bool))
        rows = np.vstack([dataset.raw_rows[row_indices], domain])
        self._scaler = _UnitScaler(rows, categorical_mask)
        rows = self._scaler.transform(rows)
        self._columns = _screen_columns(rows, y, categorical_mask)

        space = InputSpace(categorical_mask[self._columns])
        counts = dataset.weights[row_indices] / dataset.unit_weight
        observations = Observations(space, rows[: len(y), self._columns], y, counts)
        parameters = sample_hyperparameters(observations, rng)
        self._samples = HyperparameterSamples.from_parameters(observations, parameters)
        self._screening_samples = HyperparameterSamples.from_parameters(
            observations, parameters[::_SCREENING_STRIDE]
        )

    def estimate_noise_fraction(self) -> float:
        """Return the median over the kernels of the fraction of the variance that is noise."""
        samples = self._samples
        warped_targets, _ = samples.kernels.warp_targets(samples.observations.y)
        if not warped_targets.any():
            return 0.0
        noise_variances = samples.amplitudes * samples.kernels.noise_variance
        return float(np.median(noise_variances[:, 0] / warped_targets.var(axis=1)))

    def predict_beliefs(self, rows: np.ndarray, is_screening: bool) -> list[CandidateBelief]:
        """Return the target's belief at the parsed `rows`, from fewer kernels if `is_screening`."""
        samples = self._screening_samples if is_screening else self._samples
        belief = samples.predict_belief(self._scaler.transform(rows)[:, self._columns])

        def warp_outcome(y: float) -> np.ndarray:
            return belief.warp_outcome((y - self._minimum) / self._range)

        return [belief._replace(warp_outcome=warp_outcome)]


def needs_sampled_kernels(ensemble: Ensemble, target_index: int) -> bool:
    """Return whether the table is small, or the ensemble predicts a constant for this target."""
    members = [member for member in ensemble.members if target_index in member.target_indices]
    row_count, column_count = members[0].dataset.raw_rows.shape
    is_small = row_count <= MAX_SAMPLED_KERNEL_ROWS and column_count <= _MAX_SAMPLED_KERNEL_COLUMNS
    return is_small or not any(member.kernel.used.any() for member in members)


class _UnitScaler:
    """The map of the numeric columns of `rows` to [0, 1], with missing values at the median.

    If a column's logarithm is spread much more uniformly, as for a dilution series, that is scaled.
    """

    def __init__(self, rows: np.ndarray, categorical_mask: np.ndarray) -> None:
        self._medians = np.ma.median(np.ma.masked_invalid(rows), axis=0).filled(0)
        self._log_mask = ~categorical_mask & [_is_log_uniform(values) for values in rows.T]
        values = self._fill_and_log(rows)
        ranges = np.ptp(values, axis=0)
        self._offsets = values.min(axis=0)
        self._ranges = np.where(ranges > 0, ranges, 1)

    def _fill_and_log(self, rows: np.ndarray) -> np.ndarray:
        values = np.where(np.isnan(rows), self._medians, rows)
        return np.log(values, out=values, where=self._log_mask)

    def transform(self, rows: np.ndarray) -> np.ndarray:
        return (self._fill_and_log(rows) - self._offsets) / self._ranges


def _is_log_uniform(values: np.ndarray) -> bool:
    distinct_values = np.unique(values[~np.isnan(values)])
    if len(distinct_values) < 2 or distinct_values[0] <= 0:
        return False
    threshold = _measure_nonuniformity(distinct_values) - _LOG_SCALE_MARGIN
    return _measure_nonuniformity(np.log(distinct_values)) < threshold


def _measure_nonuniformity(sorted_values: np.ndarray) -> float:
    """Return the largest distance from an even grid, as a fraction of the values' range."""
    normalized = (sorted_values - sorted_values[0]) / (np.ptp(sorted_values) or 1)
    return float(np.abs(normalized - np.linspace(0, 1, len(sorted_values))).max())


def _screen_columns(rows: np.ndarray, y: np.ndarray, categorical_mask: np.ndarray) -> np.ndarray:
    """Return from 1 to 30 columns that vary in `rows`, of which the first have the targets `y`.

    The categorical columns come first, and then those most correlated with `y`.
    """
    X = rows[: len(y)]
    correlations = np.abs((y - y.mean()) @ X) / (X.std(axis=0) + 1e-12)
    is_varying = np.ptp(rows, axis=0) > 0
    order = np.lexsort([-correlations, ~categorical_mask, ~is_varying])
    return np.sort(order[: np.clip(is_varying.sum(), 1, _MAX_SAMPLED_KERNEL_COLUMNS)])

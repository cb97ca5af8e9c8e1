"""Baselines to compare a model with: a fixed kernel, a linear model, a GLM and a constant.

They use their own simple features and learn no kernel, so they share no mistake with the model.
"""

import math
import warnings
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg
from sklearn.linear_model import LogisticRegression, RidgeCV, TweedieRegressor
from sklearn.metrics import euclidean_distances

from vacua import backends
from vacua.calibration.probabilities import expand_binary_scores
from vacua.likelihoods import TweedieLikelihood
from vacua.report import inspection
from vacua.report.summaries import GLM_BASELINE, MEAN_BASELINE, PRIOR_BASELINE

_MAX_FEATURE_CELLS = 20_000_000  # in memory at once
_MAX_TOTAL_INDICATORS = 600  # for all categorical columns together
_MIN_INDICATORS_PER_COLUMN = 32
_MAX_KERNEL_CENTERS = 500
_MAX_KERNEL_ROWS = 10_000
_MAX_CALIBRATION_ROWS = 2000
KERNEL_ALPHAS = np.logspace(-3, 3, 13)
_LINEAR_ALPHAS = np.logspace(-6, 5, 23)
_MAX_GLM_ITERATIONS = 300  # for logistic regression too
_MAX_LOG_RATIO = 30  # of a GLM's prediction to the mean, so that a far row cannot overflow
# The candidates for `_convert_to_probabilities`.
_SCORE_OFFSETS = 0.003, 0.01, 0.03, 0.1
_SCORE_EXPONENTS = 1, 1.5, 2, 3, 5


class _FeatureEncoder:
    """Standardized numbers, missing value indicators, and one-hot codes of frequent categories."""

    def __init__(self, rows: np.ndarray, is_categorical: np.ndarray) -> None:
        self.is_categorical = is_categorical
        numbers = rows[:, ~is_categorical]
        self.has_missing = np.isnan(numbers).any(axis=0)
        self.means = np.nanmean(numbers, axis=0)
        deviations = np.nanstd(numbers, axis=0)
        self.scales = np.where(deviations > 1e-12 * np.abs(self.means), deviations, np.inf)

        categorical_count = max(int(is_categorical.sum()), 1)
        max_indicators = max(_MAX_TOTAL_INDICATORS // categorical_count, _MIN_INDICATORS_PER_COLUMN)
        self.frequent_codes: list[np.ndarray] = []
        self.indicator_counts: list[int] = []
        for column in rows[:, is_categorical].T:
            codes, counts = np.unique(column, return_counts=True)
            # With too many categories, the last indicator stands for all rare and unseen ones.
            frequent_count = len(codes) if len(codes) < max_indicators else max_indicators - 1
            by_frequency = codes[np.argsort(-counts, kind="stable")]
            self.frequent_codes.append(np.sort(by_frequency[:frequent_count]))
            self.indicator_counts.append(min(len(codes), max_indicators))
        self.numeric_feature_count = len(self.means) + int(self.has_missing.sum())
        self.feature_count = self.numeric_feature_count + sum(self.indicator_counts)

    def transform(self, rows: np.ndarray) -> np.ndarray:
        """Return the features of `rows`, of shape (rows, feature_count)."""
        X = np.zeros((len(rows), self.feature_count))
        numbers = rows[:, ~self.is_categorical]
        standardized = np.nan_to_num((numbers - self.means) / self.scales, copy=False)
        offset = self.numeric_feature_count
        X[:, :offset] = np.hstack([standardized, np.isnan(numbers[:, self.has_missing])])
        for column, codes, indicator_count in zip(
            rows[:, self.is_categorical].T, self.frequent_codes, self.indicator_counts, strict=True
        ):
            indices = np.where(np.isin(column, codes), codes.searchsorted(column), len(codes))
            has_indicator = indices < indicator_count
            X[has_indicator, offset + indices[has_indicator]] = 1
            offset += indicator_count
        return X


class _RidgeBaseline:
    """Ridge regression, with each target's penalty chosen by its leave-one-out error."""

    def __init__(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> None:
        # The default `gcv_mode` multiplies X by a square matrix for every penalty.
        self.ridge = RidgeCV(_LINEAR_ALPHAS, gcv_mode="svd", alpha_per_target=True)
        self.ridge.fit(X, y, weights)

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return the predictions for the features X, of shape (rows, targets)."""
        return self.ridge.predict(X).reshape(len(X), -1)


class _GlmBaseline:
    """A generalized linear model with the log link, and a penalty like that of C = 1."""

    def __init__(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray, power: float) -> None:
        self.means = np.average(y, axis=0, weights=weights)
        self.coefficients = np.zeros((X.shape[1], y.shape[1]))
        self.intercepts = np.zeros(y.shape[1])
        glm = TweedieRegressor(
            power=power, link="log", alpha=1 / weights.sum(), max_iter=_MAX_GLM_ITERATIONS
        )
        for j in np.flatnonzero(self.means):
            # With a mean of 1, the target's unit does not change the penalty's strength.
            glm.fit(X, y[:, j] / self.means[j], weights)
            self.coefficients[:, j] = glm.coef_
            self.intercepts[j] = glm.intercept_

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return the predictions for the features X, of shape (rows, targets)."""
        log_ratios = X @ self.coefficients + self.intercepts
        return self.means * np.exp(log_ratios.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO))


class _LogisticBaseline:
    """Logistic regression with C = 1. A class that never occurs gets the probability 0."""

    def __init__(self, X: np.ndarray, class_frequencies: np.ndarray, weights: np.ndarray) -> None:
        self.is_present = class_frequencies.max(axis=0) > 0
        self.classifier = None
        if self.is_present.sum() > 1:
            # A merged row may have several classes. It is repeated for each, with that weight.
            row_indices, labels = np.nonzero(class_frequencies > 0)
            label_weights = weights[row_indices] * class_frequencies[row_indices, labels]
            self.classifier = LogisticRegression(max_iter=_MAX_GLM_ITERATIONS)
            self.classifier.fit(X.astype(np.float32)[row_indices], labels, label_weights)

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return the probabilities for the features X, of shape (rows, classes)."""
        probabilities = np.zeros((len(X), len(self.is_present)))
        if self.classifier is None:
            probabilities[:, self.is_present] = 1
        else:
            probabilities[:, self.is_present] = self.classifier.predict_proba(X)
        return probabilities


class KernelRidgeFit(NamedTuple):
    """A kernel ridge regression on m centers, which predicts `K @ coefficients + intercepts`.

    Attributes:
        coefficients: Of shape (m, outputs).
        intercepts: Of shape (outputs,).
        loo_predictions: The leave-one-out predictions of the training rows, of shape (n, outputs).
    """

    coefficients: np.ndarray
    intercepts: np.ndarray
    loo_predictions: np.ndarray


def fit_kernel_ridge(
    K: np.ndarray, gram: np.ndarray, y: np.ndarray, y_scales: np.ndarray, weights: np.ndarray
) -> KernelRidgeFit:
    """Fit with the penalty in `KERNEL_ALPHAS` that has the least leave-one-out error.

    scikit-learn's `RidgeCV` gives the same fit on Nyström features, but takes several times as
    long. By benchmarks/baseline_models.py, this solver saves 18% of a whole `vacua fit` on tables
    of about 5,000 rows, and 7 to 14% on tables of 1,000.

    Args:
        K: The kernel between the training rows and the centers, of shape (n, m). It is overwritten.
        gram: The positive definite kernel matrix of the centers, of shape (m, m).
        y: The targets, of shape (n, outputs).
        y_scales: The unit in which each output's error counts, of shape (outputs,).
        weights: The positive weights of the training rows, of shape (n,).
    """
    weight_fractions = weights / weights.sum()
    kernel_means = weight_fractions @ K
    y_means = weight_fractions @ y
    row_scales = np.sqrt(weights)[:, None]
    K -= kernel_means
    K *= row_scales
    centered_y = (y - y_means) * row_scales
    # In this basis the least squares problem and the penalty are both diagonal.
    eigenvalues, basis = linalg.eigh(K.T @ K, gram)
    features = K @ basis
    projected_y = features.T @ centered_y
    shrinkages = 1 / (eigenvalues.clip(0) + KERNEL_ALPHAS[:, None])
    # For each penalty and row: 1 − leverage, where the intercept contributes the weight's fraction.
    loo_denominators = np.maximum(1 - weight_fractions - shrinkages @ (features**2).T, 1e-12)

    def compute_loo_residuals(alpha_index: int) -> np.ndarray:
        fitted_values = features @ (shrinkages[alpha_index, :, None] * projected_y)
        return (centered_y - fitted_values) / loo_denominators[alpha_index, :, None]

    errors = [np.mean((compute_loo_residuals(i) / y_scales) ** 2) for i in range(len(shrinkages))]
    best_index = int(np.argmin(errors))
    coefficients = basis @ (shrinkages[best_index, :, None] * projected_y)
    return KernelRidgeFit(
        coefficients=coefficients,
        intercepts=y_means - kernel_means @ coefficients,
        loo_predictions=y - compute_loo_residuals(best_index) / row_scales,
    )


class _FixedKernelBaseline:
    """Kernel ridge regression with exp(−distance / RMS distance), on the first rows as centers.

    Leave-one-out predictions choose the penalty and, for classification, the map from scores to
    probabilities.
    """

    def __init__(
        self, X: np.ndarray, y: np.ndarray, weights: np.ndarray, is_classification: bool
    ) -> None:
        self.centers = X[:_MAX_KERNEL_CENTERS]
        self.length_scale = np.sqrt(2 * X.var(axis=0).sum()) or 1
        K = self._compute_kernel(X)
        gram = K[: len(self.centers)] + 1e-6 * np.eye(len(self.centers))
        self.calibration = None
        if is_classification:
            self.ridge = fit_kernel_ridge(K, gram, y, np.ones(y.shape[1]), weights)
            self.calibration = _fit_calibration(self.ridge.loo_predictions, y * weights[:, None])
        else:
            y_scales = np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), 1)
            self.ridge = fit_kernel_ridge(K, gram, y, y_scales, weights)

    def _compute_kernel(self, X: np.ndarray) -> np.ndarray:
        K = euclidean_distances(X, self.centers)
        K /= -self.length_scale
        return np.exp(K, out=K)

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return the predictions or probabilities for the features X, of shape (rows, outputs)."""
        scores = self._compute_kernel(X) @ self.ridge.coefficients + self.ridge.intercepts
        if self.calibration is None:
            return scores
        offset, exponent = self.calibration
        return _convert_to_probabilities(scores, offset, exponent)


def _fit_calibration(scores: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Return the offset and exponent under which the scores best fit the class counts y."""

    def compute_log_likelihood(parameters: tuple[float, float]) -> float:
        offset, exponent = parameters
        probabilities = _convert_to_probabilities(scores[:_MAX_CALIBRATION_ROWS], offset, exponent)
        return float(np.vdot(y[:_MAX_CALIBRATION_ROWS], np.log(probabilities)))

    return max(product(_SCORE_OFFSETS, _SCORE_EXPONENTS), key=compute_log_likelihood)


def _convert_to_probabilities(scores: np.ndarray, offset: float, exponent: float) -> np.ndarray:
    odds = (scores.clip(0) + offset) ** exponent
    return odds / odds.sum(axis=1, keepdims=True)


type _Baseline = _FixedKernelBaseline | _RidgeBaseline | _GlmBaseline | _LogisticBaseline


def predict_baselines(
    train_rows: np.ndarray,
    y: np.ndarray,
    test_rows: np.ndarray,
    *,
    is_categorical: np.ndarray,
    is_classification: bool,
    weights: np.ndarray,
    likelihood: TweedieLikelihood | None = None,
    has_fixed_kernel: bool = True,
) -> dict[str, np.ndarray]:
    """Fit the baselines, and predict the test rows.

    Args:
        train_rows: The training inputs, of shape (n, columns). NaN is a missing value.
        y: The training targets or class frequencies, of shape (n, outputs). A regression target is
            NaN in the rows that lack it.
        test_rows: The inputs to predict, of shape (m, columns).
        is_categorical: Which columns hold category codes, of shape (columns,).
        is_classification: Whether y holds class frequencies.
        weights: The positive weights of the training rows, of shape (n,).
        likelihood: That of the GLM baseline, or None for no GLM.
        has_fixed_kernel: Whether to fit the fixed kernel baseline.

    Returns:
        Each baseline's predictions or probabilities by name, of shape (m, outputs).
    """
    if np.isnan(y).any():
        # Fit each target on the rows that have it.
        predictions_by_target = [
            predict_baselines(
                train_rows[is_labeled],
                y[is_labeled, j, None],
                test_rows,
                is_categorical=is_categorical,
                is_classification=False,
                weights=weights[is_labeled],
                likelihood=likelihood,
                has_fixed_kernel=has_fixed_kernel,
            )
            for j, is_labeled in enumerate(~np.isnan(y.T))
        ]
        return {
            name: np.hstack([predictions[name] for predictions in predictions_by_target])
            for name in predictions_by_target[0]
        }

    weights = weights / np.median(weights)
    # Warnings on columns with no values, or on a baseline's convergence, are of no use to the user.
    with warnings.catch_warnings(action="ignore"), backends.limit_blas_threads():
        encoder = _FeatureEncoder(train_rows, is_categorical)
        max_rows = _MAX_FEATURE_CELLS // (encoder.feature_count + y.shape[1])
        sample_indices = np.random.default_rng(0).permutation(len(y))[:max_rows]
        if is_classification:
            # Include a row of every class, so that the sample cannot lose a rare one.
            omitted_indices = np.setdiff1d(y.argmax(axis=0), sample_indices)
            sample_indices = np.append(sample_indices, omitted_indices)
        X = encoder.transform(train_rows[sample_indices])
        y_sample = y[sample_indices]
        sample_weights = weights[sample_indices]

        models: dict[str, _Baseline] = {}
        if likelihood is not None:
            models[GLM_BASELINE] = _GlmBaseline(X, y_sample, sample_weights, likelihood.power)
        if has_fixed_kernel:
            rows = slice(_MAX_KERNEL_ROWS)
            models["fixed kernel"] = _FixedKernelBaseline(
                X[rows], y_sample[rows], sample_weights[rows], is_classification
            )
        linear_model_class = _LogisticBaseline if is_classification else _RidgeBaseline
        models["linear model"] = linear_model_class(X, y_sample, sample_weights)
        predictions = _predict_in_chunks(
            models, encoder, test_rows, min(max_rows, _MAX_KERNEL_ROWS)
        )

    constant_name = PRIOR_BASELINE if is_classification else MEAN_BASELINE
    constant = np.average(y, axis=0, weights=weights)
    return predictions | {constant_name: np.tile(constant, (len(test_rows), 1))}


def _predict_in_chunks(
    models: dict[str, _Baseline], encoder: _FeatureEncoder, rows: np.ndarray, chunk_size: int
) -> dict[str, np.ndarray]:
    chunks_by_model: dict[str, list[np.ndarray]] = {name: [] for name in models}
    for chunk in np.array_split(rows, math.ceil(len(rows) / chunk_size)):
        X = encoder.transform(chunk)
        for name, model in models.items():
            chunks_by_model[name].append(model.predict(X))
    return {name: np.vstack(chunks) for name, chunks in chunks_by_model.items()}


def predict_baselines_for_model(
    model: Any, X: Any, likelihood: TweedieLikelihood | None = None
) -> dict[str, np.ndarray]:
    """Return `predict_baselines` for the rows X, fitted on the training rows that `model` holds.

    They are for an exposure of 1. There is no fixed kernel, and a GLM only with a `likelihood`.
    """
    if model.ensemble_.is_compressed:  # it has no rows to fit on, but knows the mean target
        mean = np.tile(model.dataset_.target_scaler.center, (len(X), 1))
        if inspection.is_classifier(model):
            return {PRIOR_BASELINE: expand_binary_scores(mean)}
        return {MEAN_BASELINE: mean}
    test_features = model.encoder_.transform(X)
    max_rows = _MAX_FEATURE_CELLS // test_features.shape[1]
    train_features, y, counts = inspection.sample_training_rows(model, max_rows)
    # Indicators, whose range is 1, need no further encoding.
    is_code = inspection.get_category_code_mask(model, train_features)
    is_categorical = is_code & (np.ptp(train_features, axis=0) > 1)
    return predict_baselines(
        train_features,
        y,
        test_features,
        is_categorical=is_categorical,
        is_classification=inspection.is_classifier(model),
        weights=counts,
        likelihood=likelihood,
        has_fixed_kernel=False,
    )

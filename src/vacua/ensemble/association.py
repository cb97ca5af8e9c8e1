"""Score tests of each input column's association with the targets, on all training rows.

Only part of a large table is held out, so a weak effect that all rows prove can be missed there.
"""

import numpy as np
import scipy  # loads each submodule on first use

from vacua.ensemble.dataset import Dataset

_MAX_ROWS = 50_000
_FALSE_POSITIVE_RATE = 0.02  # over all columns and targets together


def find_associated_columns(dataset: Dataset) -> np.ndarray:
    """Return the input columns with which a target of `dataset` significantly rises, or bends.

    The variances are sandwich estimates over groups or rows, which hold for any distribution.
    """
    sample = dataset.sample[:_MAX_ROWS]
    is_tested = sample.numeric_mask
    is_tested[dataset.feature_scaler.embedding_columns] = False  # they were fitted to these targets
    features = [(j, np.tanh(sample.X[:, j] / 2)) for j in np.flatnonzero(is_tested)]
    features += [(j, np.abs(values)) for j, values in features]
    for j, codes in zip(sample.categorical_columns, dataset.frequent_codes, strict=True):
        features += [(j, 1.0 * (sample.X[:, j] == code)) for code in codes]

    unit_ids = np.arange(len(sample)) if sample.groups is None else sample.groups
    test_count = max(len(features), 1) * sample.y.shape[1]
    threshold = -scipy.special.ndtri(_FALSE_POSITIVE_RATE / 2 / test_count)
    columns = set()
    for y in sample.y.T:
        weights = np.where(np.isnan(y), 0, sample.weights)
        y = np.nan_to_num(y)
        gradients = weights * (y - np.average(y, weights=weights))
        for j, values in features:
            centered = values - np.average(values, weights=weights)
            unit_scores = np.bincount(unit_ids, gradients * centered)
            # Within a rare category all targets may agree, so the pooled variance is a lower limit.
            pooled_variance = (gradients @ gradients) * np.average(centered**2, weights=weights)
            variance = max(unit_scores @ unit_scores, pooled_variance)
            if unit_scores.sum() ** 2 > threshold**2 * variance + 1e-20:
                columns.add(sample.source_columns[j])
    return np.array(sorted(columns), int)

"""Detection of rows whose inputs equal those of a model's training rows."""

import sys
from typing import Any

import numpy as np

from vacua.report import inspection

_NEGLIGIBLE_OVERLAP = 0.02  # as a fraction of the rows


def hash_input_rows(model: Any, raw_rows: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each row's inputs, of shape (rows,). `vacua fit` stores these.

    `raw_rows` is a table as parsed by the encoder of `model`. Its derived columns are ignored.
    """
    return _hash_rows(raw_rows[:, : model.n_features_in_])


def _hash_rows(rows: np.ndarray) -> np.ndarray:
    """Hash each row. Model files store these values, so the arithmetic must not change."""
    canonical = np.where(np.isnan(rows), np.inf, rows + 0.0)  # adding 0.0 turns −0.0 into 0.0
    bits = np.ascontiguousarray(canonical, float).view(np.uint64)
    bits += np.arange(1, rows.shape[1] + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits ^= bits >> np.uint64(29)
        bits *= np.uint64(multiplier)
    return (bits ^ bits >> np.uint64(31)).sum(axis=1)


def _compute_chance_fraction(model: Any, multiplicities: np.ndarray) -> float:
    """Return the largest fraction of new rows that may match training rows of `model` by chance.

    Where inputs recur, as in a survey, new rows match a training row about as often as the training
    rows match each other. `multiplicities` has the number of training rows for each distinct input.
    """
    replicated_fraction = multiplicities[multiplicities > 1].sum() / multiplicities.sum()
    upper_limit = (1 + replicated_fraction) / 2
    if model.dataset_.has_replicates:
        return upper_limit
    if inspection.has_exposure(model):
        # Separate rows often have equal inputs and a total of 0, and so look like duplicates.
        return min(_NEGLIGIBLE_OVERLAP + 2 * replicated_fraction, upper_limit)
    return _NEGLIGIBLE_OVERLAP


class OverlapCounter:
    """Counts the rows whose inputs equal those of a training row of `model`.

    Attributes:
        row_count: The number of rows added.
        match_count: The number of those that match a training row.
    """

    def __init__(self, model: Any) -> None:
        self.row_count = 0
        self.match_count = 0
        self._model = model
        self._feature_mask: np.ndarray | None = None

        hashes = inspection.get_fit_record(model).get("digest")
        counts = None
        if hashes is None:
            # A model fitted in Python, or of format 1, stores no hashes. Compare its features,
            # except for target encodings, which differ between training and prediction.
            features, _, counts = inspection.sample_training_rows(model, sys.maxsize)
            if inspection.has_exposure(model):  # its weights are not counts of rows
                row_indices = model.dataset_.row_indices
                counts = np.bincount(row_indices[row_indices >= 0], minlength=len(features))
            is_code = inspection.get_category_code_mask(model, features)
            self._feature_mask = is_code | ~inspection.get_text_feature_mask(model)
            hashes = self._hash_features(features)
        self._training_hashes, hash_indices = np.unique(hashes, return_inverse=True)

        self._chance_fraction = _compute_chance_fraction(model, np.bincount(hash_indices, counts))

    def _hash_features(self, features: np.ndarray) -> np.ndarray:
        return _hash_rows(features[:, self._feature_mask].astype(np.float32))

    def add_rows(self, raw_rows: np.ndarray) -> None:
        """Count `raw_rows`, a table as parsed by the model's encoder."""
        if self._model.ensemble_.is_compressed:  # its rows are synthetic
            self.row_count += len(raw_rows)
            return
        if self._feature_mask is None:
            hashes = hash_input_rows(self._model, raw_rows)
        else:
            hashes = self._hash_features(self._model.encoder_.compute_features(raw_rows))
        indices = np.searchsorted(self._training_hashes, hashes) % len(self._training_hashes)
        self.row_count += len(hashes)
        self.match_count += int((self._training_hashes[indices] == hashes).sum())

    @property
    def exceeds_chance(self) -> bool:
        """Whether more rows match than would among new rows."""
        return bool(self.match_count > self._chance_fraction * self.row_count)

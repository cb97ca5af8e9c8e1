"""The encoding of a user's y as a float matrix, for each task."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from vacua import backends
from vacua.likelihoods import Likelihood
from vacua.preprocessing.columns import Column
from vacua.preprocessing.errors import RowError, refuse_surrogates

MAX_CLASSES = 1000


@dataclass(frozen=True)
class NumericTargets:
    """The targets of a regression, with any `names`, and the `likelihood` that they must suit."""

    names: list[str] | None
    likelihood: Likelihood

    def encode_targets(self, y: np.ndarray, is_weighted: np.ndarray | None = None) -> np.ndarray:
        """Return `y` as floats (rows, targets), NaN where a row lacks one of several targets.

        Only the rows where `is_weighted` are checked, or all by default.
        """
        if y.dtype.kind == "c":
            raise ValueError("Complex data not supported here. Fit its two parts as two targets.")
        columns = y.reshape(len(y), -1).T
        names = self.names or (["y"] if y.ndim == 1 else [f"y{t}" for t in range(len(columns))])
        targets = np.column_stack(
            [
                Column(name, "number").parse_values(pd.Series(column))
                for name, column in zip(names, columns, strict=True)
            ]
        )
        is_invalid = np.isinf(targets) | np.isnan(targets).all(axis=1, keepdims=True)
        if is_weighted is not None:
            is_invalid &= is_weighted[:, None]
        if is_invalid.any():
            row, t = np.argwhere(is_invalid)[0]
            fault = "a missing value (NaN)" if np.isnan(targets[row, t]) else "an infinite value"
            raise RowError(f"The target {names[t]!r} has {fault} at row", row)
        self._check_support(targets, is_weighted)
        return targets

    def _check_support(self, targets: np.ndarray, is_weighted: np.ndarray | None) -> None:
        likelihood = self.likelihood
        is_invalid = ~likelihood.is_in_support(targets) & ~np.isnan(targets)
        if is_weighted is not None:
            is_invalid &= is_weighted[:, None]
        if is_invalid.any():
            row, t = np.argwhere(is_invalid)[0]
            requirement = "at least 0" if likelihood.is_in_support(np.zeros(1)) else "positive"
            raise RowError(
                f"The target is {targets[row, t]:g} at row",
                row,
                f", but loss={likelihood.name!r} needs targets that are {requirement}.",
            )


@dataclass(frozen=True)
class ClassTargets:
    """The target of a classification, with its `name` and its sorted `classes`."""

    name: str
    classes: np.ndarray

    @classmethod
    def from_labels(cls, y: np.ndarray, is_weighted: np.ndarray, name: str) -> Self:
        """Return the encoding of the classes that `y` has in the rows where `is_weighted`."""
        labels = column_or_1d(y, warn=True)
        is_missing = pd.isna(labels) & is_weighted
        if is_missing.any():
            raise RowError(
                f"The target {name!r} has a missing value (NaN) at row", is_missing.argmax()
            )
        labels = labels[is_weighted]
        if labels.dtype == object and pd.api.types.infer_dtype(labels) in ("integer", "boolean"):
            labels = np.array(labels.tolist())
        check_classification_targets(labels)
        classes = np.unique(labels)
        if len(classes) < 2:
            raise ValueError(f"The target {name!r} has only one class, {classes.tolist()[0]!r}.")
        if len(classes) > MAX_CLASSES:
            raise ValueError(
                f"The target {name!r} has {len(classes):,} classes, and the limit is "
                f"{MAX_CLASSES:,}. If it is a quantity, use the regressor."
            )
        return cls(name, classes)

    def encode_targets(self, y: np.ndarray, is_weighted: np.ndarray | None = None) -> np.ndarray:
        """Return an indicator (rows, classes) of each class in `y`, or of the second of two.

        Only the rows where `is_weighted` are checked, or all by default.
        """
        with refuse_surrogates(f"The target {self.name!r}"):
            labels = pd.Series(y.reshape(-1))
        codes = pd.Index(self.classes).get_indexer(labels)
        is_unknown = codes < 0 if is_weighted is None else (codes < 0) & is_weighted
        if is_unknown.any():
            row = int(is_unknown.argmax())
            label = labels.iloc[[row]].tolist()[0]
            fault = "a missing value (NaN)" if pd.isna(label) else f"the new class {label!r}"
            raise RowError(f"y has {fault} at row", row, ". The classes are those of the fit.")
        class_count = len(self.classes)
        backends.require_memory(
            64 * len(y) * class_count, f"{class_count} classes", "Use fewer rows."
        )
        indicators = (codes[:, None] == np.arange(class_count)).astype(float)
        return indicators[:, 1:] if class_count == 2 else indicators

"""The rule that turns class probabilities into a predicted class."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np

from vacua.io.strings import format_list


@dataclass(frozen=True)
class DecisionRule:
    """Predicts the positive class where its probability reaches a threshold.

    Elsewhere it predicts the most probable other class. With no threshold it predicts the most
    probable class of all.

    Attributes:
        positive: The index of the positive class, or None.
        threshold: The probability from which that class is predicted, or None.
        costs: The costs of a false positive and of a false negative, if they set the threshold.
    """

    positive: int | None = None
    threshold: float | None = None
    costs: tuple[float, float] | None = None

    @classmethod
    def from_options(
        cls, classes: np.ndarray, pos_label: Any = None, threshold: Any = None, costs: Any = None
    ) -> Self:
        """Return the rule for `classes`, from the classifier's options of these names.

        Raises:
            ValueError: An option is invalid, or the options conflict.
        """
        labels = classes.tolist()
        if pos_label is not None and pos_label not in labels:
            raise ValueError(
                f"pos_label is {pos_label!r}, which is not a class of y. "
                f"The classes are {format_list(labels, 12)}."
            )
        positive = None if pos_label is None else labels.index(pos_label)
        if threshold is None and costs is None:
            return cls(positive)
        if threshold is not None and costs is not None:
            raise ValueError("costs choose the threshold, so give only one of the two.")
        if positive is None:
            if len(labels) > 2:
                raise ValueError(f"With {len(labels)} classes, threshold and costs need pos_label.")
            positive = 1
        if costs is not None:
            false_positive, false_negative = _check_costs(costs)
            # At probability p, predicting the class has the expected cost (1 − p) · false_positive,
            # and not predicting it p · false_negative.
            break_even = false_positive / (false_positive + false_negative)
            return cls(positive, break_even, (false_positive, false_negative))
        if not (isinstance(threshold, Real) and 0 <= float(threshold) <= 1):
            raise ValueError(f"threshold must be a probability from 0 to 1, not {threshold!r}.")
        return cls(positive, float(threshold))

    def predict_class_indices(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the index of a class for each row of `probabilities` (rows, classes)."""
        if self.positive is None or self.threshold is None:
            return probabilities.argmax(axis=1)
        is_positive_class = np.arange(probabilities.shape[1]) == self.positive
        best_other = np.where(is_positive_class, -1, probabilities).argmax(axis=1)
        reaches_threshold = probabilities[:, self.positive] >= self.threshold
        return np.where(reaches_threshold, self.positive, best_other)

    def to_dict(self, classes: Iterable[Any]) -> dict[str, Any]:
        """Return the rule as JSON values, with the positive class as its label in `classes`."""
        return {
            "positive": None if self.positive is None else str(list(classes)[self.positive]),
            "threshold": self.threshold,
            "costs": None if self.costs is None else list(self.costs),
        }


def _check_costs(costs: Any) -> list[float]:
    pair = list(costs) if isinstance(costs, tuple | list | np.ndarray) else []
    are_positive = all(isinstance(cost, Real) and 0 < float(cost) < math.inf for cost in pair)
    if len(pair) != 2 or not are_positive:
        raise ValueError(
            "costs must be two positive numbers, for a false positive and a false negative, "
            f"not {costs!r}."
        )
    return [float(cost) for cost in pair]

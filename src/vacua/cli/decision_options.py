"""Translation of --positive, --threshold and the cost options into a classifier's parameters."""

from argparse import Namespace
from typing import Any

import numpy as np

from vacua.io.strings import format_list, normalize_key, quote_text
from vacua.report.inspection import is_classifier

_MAX_LISTED_CLASSES = 12


def has_decision_options(options: Namespace) -> bool:
    """Return whether `options` sets a positive class, a threshold or a cost."""
    values = options.positive, options.threshold, _get_costs(options)
    return any(value is not None for value in values)


def _get_costs(options: Namespace) -> tuple[float, float] | None:
    """Return the costs of a false positive and a false negative. If one is set, the other is 1."""
    if options.false_positive_cost is None and options.false_negative_cost is None:
        return None
    return options.false_positive_cost or 1.0, options.false_negative_cost or 1.0


def _find_class_index(label: str, classes: np.ndarray) -> int:
    """Match the label exactly or, failing that, in any letter case."""
    class_labels = [str(value) for value in classes]
    if label in class_labels:
        return class_labels.index(label)
    matches = [
        k for k, name in enumerate(class_labels) if normalize_key(name) == normalize_key(label)
    ]
    if len(matches) != 1:
        raise ValueError(
            f"--positive names {quote_text(label)}, which is not a class of the target. "
            f"Its classes are {format_list(class_labels, _MAX_LISTED_CLASSES)}."
        )
    return matches[0]


def build_decision_parameters(
    options: Namespace, classes: np.ndarray | None, default_positive_index: int | None = None
) -> dict[str, Any]:
    """Return the classifier's `pos_label`, `threshold` and `costs`, or {} if no option sets them.

    Args:
        options: The parsed command line.
        classes: The sorted classes of the target, or None for regression.
        default_positive_index: The index of a saved model's positive class, if it has one.

    Raises:
        ValueError: If the options do not apply to the target, or contradict each other.
    """
    if not has_decision_options(options):
        return {}
    if classes is None:
        raise ValueError(
            "--positive, --threshold and costs are for classification, and the task is regression. "
            "If the target holds class labels, fit with --task classification."
        )
    positive_index = default_positive_index
    if options.positive is not None:
        positive_index = _find_class_index(options.positive, classes)
    if positive_index is None:
        raise ValueError(
            "A threshold or a cost needs --positive CLASS. "
            f"The classes are {format_list(classes.tolist(), _MAX_LISTED_CLASSES)}."
        )
    costs = _get_costs(options)
    if costs and options.threshold is not None:
        raise ValueError("Costs determine the threshold, so give either them or --threshold.")
    return {
        "pos_label": classes.tolist()[positive_index],
        "threshold": options.threshold,
        "costs": costs,
    }


def apply_decision_options(model: Any, options: Namespace) -> int | None:
    """Set the threshold or costs in `options` on a loaded `model`, for this run only.

    --positive alone selects the class to report on, and does not change the model's predictions.

    Returns:
        The index of the positive class, or None if `options` has no decision option.
    """
    if is_classifier(model):
        parameters = build_decision_parameters(options, model.classes_, model.rule_.positive)
    else:
        parameters = build_decision_parameters(options, None)
    if not parameters:
        return None
    if parameters["threshold"] is not None or parameters["costs"]:
        model.set_params(**parameters)
    return model.classes_.tolist().index(parameters["pos_label"])

"""Checks of the estimators' options and of the arguments of `fit`."""

from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vacua.ensemble.dataset import Dataset
from vacua.kernels import Profile
from vacua.learning.given_metric import MetricOption
from vacua.learning.objectives import OBJECTIVES
from vacua.preprocessing.column_parsing import CellColumn, ColumnParser
from vacua.preprocessing.columns import convert_to_cells
from vacua.preprocessing.schema import convert_to_pandas, convert_to_table, fill_masked_values
from vacua.problem import factor_metric
from vacua.problem.validation import check_profile

_METRIC_NAMES = ("auto", "scalar", "diagonal", "full")


class LabeledTable(NamedTuple):
    """The inputs, the targets as the user gave them, and the targets' names if they have any."""

    table: pd.DataFrame | np.ndarray
    y: np.ndarray
    target_names: list[str] | None


def check_labeled_table(X: Any, y: Any) -> LabeledTable:
    """Return `X` and `y` in memory, or raise ValueError if they are empty or differ in length."""
    table = convert_to_table(X)
    if not len(table):
        raise ValueError(f"X has no rows: found 0 sample(s) (shape={table.shape}).")
    y = fill_masked_values(convert_to_pandas(y))
    target_names = None
    if isinstance(y, pd.DataFrame):
        target_names = [str(name) for name in y.columns]
    elif isinstance(y, pd.Series) and y.name is not None:
        target_names = [str(y.name)]
    y = np.asarray(y)
    if y.ndim not in (1, 2) or len(y) != len(table) or not y.size:
        raise ValueError(f"X has {len(table)} rows, but y has shape {y.shape}.")
    return LabeledTable(table, y, target_names)


def parse_text_targets(labeled: LabeledTable) -> np.ndarray:
    """Return the targets of a regression, with text such as "1,20 kg" parsed as inputs are."""
    if labeled.y.dtype.kind not in "OU":
        return labeled.y
    frame = pd.DataFrame(labeled.y.astype(object), columns=labeled.target_names or None)
    for j, (name, values) in enumerate(frame.items()):
        cells = convert_to_cells(str(name), values)
        column = CellColumn(str(name) if labeled.target_names else "y", cells, range(len(cells)))
        for parsed in ColumnParser().parse_columns([column]).values():
            if parsed.kind == "number":
                frame.isetitem(j, parsed.values)
    return frame.to_numpy().reshape(labeled.y.shape)


def check_time_budget(time_budget: Any) -> float | None:
    """Return `time_budget`, or raise ValueError unless it is None or positive."""
    if time_budget is None:
        return None
    if not (isinstance(time_budget, Real) and float(time_budget) > 0):
        raise ValueError(f"time_budget must be a positive number of seconds, not {time_budget!r}.")
    return float(time_budget)


def check_criterion(criterion: Any) -> None:
    """Raise ValueError unless `criterion` is "auto" or the name of an objective."""
    valid_names = ["auto", *OBJECTIVES]
    if criterion not in valid_names:
        raise ValueError(f"criterion must be one of {valid_names}, not {criterion!r}.")


def check_profiles(kernel: Any) -> tuple[Profile, ...]:
    """Return the profiles of the `kernel` option, which is one profile or a sequence of them."""
    kernels = kernel if isinstance(kernel, list | tuple) else [kernel]
    return tuple(check_profile(profile) for profile in kernels)


def check_metric(metric: Any, dataset: Dataset) -> MetricOption:
    """Return `metric` as a name, a rank, or a fixed U on the kernel inputs of `dataset`."""
    if isinstance(metric, str) and metric in _METRIC_NAMES:
        return metric
    if isinstance(metric, Integral) and int(metric) > 0:
        return int(metric)
    if metric is None or isinstance(metric, str | Integral):
        raise ValueError(
            f"metric must be one of {_METRIC_NAMES}, a positive rank, a matrix or a vacuum, "
            f"not {metric!r}."
        )
    U = factor_metric(getattr(metric, "sigma", metric), dataset.X.shape[1])
    return U[:, dataset.feature_scaler.active_columns] * dataset.feature_scaler.scale


def check_positive_integer(name: str, value: Any) -> None:
    """Raise ValueError unless `value`, the argument called `name`, is an integer from 1 up."""
    if not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}.")

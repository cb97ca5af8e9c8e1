"""The consistency of a loaded model. Each function raises ValueError for a violation.

Compiled code does not check bounds, so none may run on a file's arrays before these checks.
"""

from typing import Any

import numpy as np

from vacua.calibration.intervals import IntervalCalibrator
from vacua.ensemble.dataset import Dataset
from vacua.ensemble.ensemble import Ensemble
from vacua.ensemble.random_intercepts import RandomIntercepts
from vacua.explain import Explanation
from vacua.preprocessing.splits import FOLD_COUNT
from vacua.storage.array_specs import (
    Sizes,
    check_array,
    check_fields,
    declare_booleans,
    declare_floats,
    declare_indices,
)
from vacua.storage.encoder_checks import check_encoder, count_codes
from vacua.storage.extrapolation_schema import check_extrapolator
from vacua.storage.member_checks import check_member, check_profile
from vacua.storage.schema import SavedModel

# A row whose weight is 0 may have any target.
INPUT_TARGETS = declare_floats("input rows", "targets", allows_nan=True, allows_infinity=True)


def check_model(saved: SavedModel) -> None:
    """Check every array of `saved` against the others."""
    ensemble = saved.ensemble
    sizes = check_dataset(ensemble.dataset, check_encoder(ensemble.encoder))
    for member in ensemble.members:
        check_member(member, sizes)
    if monotonicity := ensemble.monotonicity:
        check_fields(monotonicity, sizes, directions=declare_indices("columns", start=-1, stop=2))
        for member in monotonicity.members:
            check_member(member, sizes)
    check_fields(
        ensemble.marginalizer,
        sizes,
        is_categorical=declare_booleans("columns"),
        draws=declare_floats("draws", "raw columns", allows_nan=True),
        novelty=declare_floats(2, "columns"),
        is_marginalized=declare_booleans(2, "columns"),
        source_columns=declare_indices("raw columns", stop="columns"),
    )
    sizes |= {"classes": max(sizes["targets"], 2)}  # two classes have one target
    _check_calibration(ensemble, sizes)
    if ensemble.random_intercepts:
        _check_random_intercepts(ensemble.random_intercepts, ensemble.dataset, sizes)
    if ensemble.extrapolator:
        check_extrapolator(ensemble.extrapolator, sizes)
    if saved.explanation:
        _check_explanation(saved.explanation, sizes)
    _check_attributes(saved.attributes, sizes)


def check_dataset(dataset: Dataset, sizes: Sizes) -> Sizes:
    """Check `dataset` against its encoder's `sizes`, and return those with its own.

    It has "rows", which are merged from "input rows", "targets", and the kernel's "inputs".
    """
    sizes = check_fields(
        dataset,
        sizes,
        X=declare_floats("rows", "features"),
        y=declare_floats("rows", "targets", allows_nan=True),
        weights=declare_floats("rows"),
        row_indices=declare_indices("input rows", start=-1, stop="rows"),
        folds=declare_indices("rows", stop=FOLD_COUNT),
        unit_ids=declare_indices("rows", stop="input rows"),
        target_indices=declare_indices("targets", stop="targets"),
        supervised_features=declare_indices("supervised features", stop="features"),
        fold_features=declare_floats("further folds", "rows", "supervised features"),
    )
    if dataset.groups is not None:
        check_fields(dataset, sizes, groups=declare_indices("rows", stop="input rows"))
    per_target = declare_floats("targets")
    check_fields(dataset.target_scaler, sizes, center=per_target, scale=per_target)
    return check_fields(
        dataset.feature_scaler,
        sizes,
        source_columns=declare_indices("features", stop="columns"),
        active_columns=declare_indices("inputs", stop="features"),
        center=declare_floats("inputs"),
        scale=declare_floats("inputs"),
        categorical_columns=declare_indices("categorical inputs", stop="inputs"),
        embedding_columns=declare_indices("embedding inputs", stop="inputs"),
    )


def _check_calibration(ensemble: Ensemble, sizes: Sizes) -> None:
    # A residual's scale reads each code as indicators of its frequent categories.
    inputs = ensemble.dataset.expand_frequent_categories(ensemble.dataset.sample.X[:1])
    for calibrator in ensemble.interval_calibrators:
        _check_interval_calibrator(calibrator, sizes | {"expanded inputs": inputs.shape[1]})
    if ensemble.probability_calibrator:
        check_fields(
            ensemble.probability_calibrator,
            sizes,
            knots=declare_floats("knots"),
            knot_logits=declare_floats("knots"),
            class_intercepts=declare_floats("classes"),
            base_probabilities=declare_floats("classes"),
            class_factors=declare_floats("classes"),
        )
    check_fields(
        ensemble.output_adjustment,
        sizes,
        shift=declare_floats("targets"),
        lower_bound=declare_floats("targets", allows_infinity=True),
        upper_bound=declare_floats("targets", allows_infinity=True),
        # After a fit on partitions, these index a table of which the file holds only a sample.
        outlier_rows=declare_indices("outliers", stop=None),
    )


def _check_interval_calibrator(calibrator: IntervalCalibrator, sizes: Sizes) -> None:
    per_point = declare_floats("points")
    check_fields(calibrator, sizes, probabilities=per_point, quantiles=per_point)
    scale = calibrator.scale
    per_term = declare_floats(3 + len(scale.knots) + 2 * len(scale.columns))
    check_fields(
        scale,
        sizes,
        knots=declare_floats("knots"),
        columns=declare_indices("heteroscedastic inputs", stop="expanded inputs"),
        term_min=per_term,
        term_max=per_term,
        term_mean=per_term,
        coefficients=per_term,
    )


def _check_random_intercepts(intercepts: RandomIntercepts, dataset: Dataset, sizes: Sizes) -> None:
    per_code = declare_floats(count_codes(intercepts.labels), "targets")
    check_fields(
        intercepts,
        sizes,
        means=per_code,
        variance_fractions=per_code,
        variance_ratios=declare_floats("targets"),
    )
    label_count = len(intercepts.labels.categories)
    check_fields(dataset, sizes, groups=declare_indices("rows", stop=label_count))


def _check_explanation(explanation: Explanation, sizes: Sizes) -> None:
    # In the units of a column of subnormal values, a direction overflows.
    directions = declare_floats("rank", "features", allows_nan=True, allows_infinity=True)
    check_fields(explanation, sizes, importances=declare_floats("columns"), directions=directions)
    for part in explanation.parts:
        check_profile(part.profile)
        scales = declare_floats("features", allows_infinity=True)
        check_fields(part, sizes, scales=scales, directions=directions)


def _check_attributes(attributes: dict[str, Any], sizes: Sizes) -> None:
    if "classes" in attributes and np.shape(attributes["classes"]) != (sizes["classes"],):
        raise ValueError(f"classes does not have the shape ({sizes['classes']},)")
    if "targets" in attributes:
        check_array("targets", attributes["targets"], INPUT_TARGETS, sizes)
        for name in ("weights", "precisions", "exposures"):
            if (factors := attributes["row_factors"][name]) is not None:
                check_array(f"row_factors.{name}", factors, declare_floats("input rows"), sizes)
    if "kernels" in attributes:
        per_kernel = declare_floats(len(attributes["kernels"]["columns"]))
        check_array("kernels.scale", attributes["kernels"]["scale"], per_kernel, sizes)
        check_array("eta", attributes["eta"], per_kernel, sizes)

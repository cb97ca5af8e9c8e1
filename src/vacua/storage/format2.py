"""The migration of format 2, whose description is rewritten as one of format 3."""

from typing import Any

import numpy as np

from vacua.storage.array_specs import check_array, declare_floats, declare_indices
from vacua.storage.codecs import ArrayStore
from vacua.storage.encoder_schema import COLUMN, ENCODER, FORMAT2_COLUMN, FORMAT2_ENCODER
from vacua.storage.schema import TAGGED_VALUE

type _Section = dict[str, Any]


def upgrade_format2(description: _Section, arrays: ArrayStore) -> None:
    """Rewrite the JSON `description` of a file in place, adding any new arrays to `arrays`."""
    model = description["model"]
    rows = model["rows"]
    encoder = FORMAT2_ENCODER.read(model["encoding"], arrays)
    model["encoding"] = ENCODER.write(encoder, arrays)
    has_classes = rows.pop("classes")
    rows["separates_targets"] = False
    for member in model["members"]:
        likelihood = {
            "is": "class indicators" if has_classes else "gaussian",
            "of": {"noise_variance": member["kernel"].pop("noise")},
        }
        member.update(likelihood=likelihood, linearization=None, mean_bounds=None, mean_factor=1)
    for calibrator in model["intervals"]:
        _upgrade_interval_calibrator(calibrator, arrays)
    if calibrator := model["probabilities"]:
        class_count = len(arrays.get_array(calibrator["base"]))
        calibrator["class_factors"] = arrays.add_array(np.ones(class_count))
    lower_bounds = arrays.get_array(model["levels"]["least"])
    model["levels"]["upper_bound"] = arrays.add_array(np.full(len(lower_bounds), np.inf))
    if model["offsets"]:
        _upgrade_intercepts(model["offsets"], rows, arrays)
    if not has_classes:
        attributes = TAGGED_VALUE.read(description["attributes"], arrays)
        row_indices, weights = arrays.get_array(rows["places"]), arrays.get_array(rows["counts"])
        attributes["row_factors"] = estimate_row_factors(row_indices, weights)
        description["attributes"] = TAGGED_VALUE.write(attributes, arrays)


def estimate_row_factors(row_indices: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
    """Return the input rows' weights, by dividing the merged rows' `weights` equally among them.

    `row_indices` has the merged row of each input row, or −1.
    """
    check_array("places", row_indices, declare_indices("rows", start=-1, stop=len(weights)), {})
    is_fitted = row_indices >= 0
    counts = np.bincount(row_indices[is_fitted], minlength=len(weights))
    input_weights = np.where(is_fitted, (weights / counts.clip(1))[row_indices], 0)
    return {"weights": input_weights, "precisions": None, "exposures": None, "names": []}


def center_quantiles(
    probabilities: np.ndarray, quantiles: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the quantile table whose equal-tailed intervals are those of formats 1 and 2.

    Those moved an interval that would not contain the residual 0 until it did, at equal coverage.
    Each end is piecewise linear in the tail probability, so the table is exact.
    """
    at_zero = np.interp(0, quantiles, probabilities)
    knots = np.concatenate(
        [
            probabilities,
            1 - probabilities,
            (1 + at_zero - probabilities) / 2,
            (1 - at_zero + probabilities) / 2,
            [at_zero, 1 - at_zero, 0.5],
        ]
    )
    tails = np.unique(knots[knots <= 0.5])
    levels = 1 - 2 * tails
    starts = np.clip(tails, at_zero - levels, at_zero)
    lower = np.interp(starts, probabilities, quantiles).clip(max=0)
    upper = np.interp(starts + levels, probabilities, quantiles).clip(min=0)
    has_lower = tails >= probabilities[0]
    has_upper = (tails >= 1 - probabilities[-1]) & (tails < 0.5)
    return (
        np.append(tails[has_lower], 1 - tails[has_upper][::-1]),
        np.append(lower[has_lower], upper[has_upper][::-1]),
    )


def _upgrade_interval_calibrator(calibrator: _Section, arrays: ArrayStore) -> None:
    keys = "shares", "quantiles"
    for key in keys:
        check_array(key, arrays.get_array(calibrator[key]), declare_floats("points"), {})
    table = center_quantiles(*(arrays.get_array(calibrator[key]) for key in keys))
    calibrator.update(zip(keys, map(arrays.add_array, table), strict=True), hurdle=None)
    calibrator["scale"]["uses_precision"] = False


def _upgrade_intercepts(intercepts: _Section, rows: _Section, arrays: ArrayStore) -> None:
    """Recover the variance ratios ρ, which format 2 does not hold, from the largest groups.

    A group of n measurements has the variance fraction (1 + ρ / (1 + nρ)) / (1 + ρ).
    """
    labels = FORMAT2_COLUMN.read(intercepts["labels"], arrays)
    intercepts["labels"] = COLUMN.write(labels, arrays)
    y, weights, groups = (arrays.get_array(rows[key]) for key in ("y", "counts", "groups"))
    fractions = arrays.get_array(intercepts["left"])
    check_array("groups", groups, declare_indices("rows", stop=len(labels.categories)), {})
    check_array("left", fractions, declare_floats("labels", "targets"), {})
    target_weights = np.where(np.isnan(y.T), 0, weights) / rows["unit"]
    sizes = np.column_stack([np.bincount(groups, w, len(fractions)) for w in target_weights])
    n = sizes.max(axis=0)
    fraction = fractions[sizes.argmax(axis=0), np.arange(y.shape[1])]
    half_sum = (n + 1) * (1 - fraction) / 2
    ratios = (half_sum + np.sqrt(half_sum**2 + n * fraction * (1 - fraction))) / (n * fraction)
    intercepts["variance_ratios"] = arrays.add_array(ratios)

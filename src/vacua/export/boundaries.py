"""The ranges of a student's inputs, and its continuations beyond them."""

from dataclasses import replace

import numpy as np

from vacua.ensemble.boundaries import create_extrapolator
from vacua.ensemble.dataset import Dataset
from vacua.ensemble.ensemble import Ensemble
from vacua.export.anonymization import AnonymizedRows, round_to_grid
from vacua.export.monotonic_centers import MonotonicInput
from vacua.extrapolation.continuation import Boundary
from vacua.extrapolation.extrapolator import Extrapolator
from vacua.preprocessing.ranges import find_value_range

_RANGE_PERTURBATION = 0.05, 0.4


def find_ranges(
    teacher: Ensemble, anonymized: AnonymizedRows, directions: np.ndarray, rng: np.random.Generator
) -> tuple[Extrapolator, list[MonotonicInput]]:
    """Return an extrapolator without continuations, and the inputs that must be monotonic.

    Each value first moves a random part of the way to its grid. The whole way would leave the
    outermost training rows to the continuations, which are less accurate there than the kernel.
    `directions` has 1, −1 or 0 for each input column.
    """
    features = anonymized.features
    columns = zip(features.T, anonymized.feature_grids, strict=True)
    rounded = np.column_stack([round_to_grid(values, grid) for values, grid in columns])
    fractions = rng.uniform(*_RANGE_PERTURBATION, features.shape)
    dataset = replace(teacher.dataset, X=features + fractions * (rounded - features))
    extrapolator = create_extrapolator(anonymized.encoder, dataset, teacher.members)

    # A monotonic input is always clipped, however little the teacher depends on it.
    input_directions = directions[dataset.sample.source_columns]
    boundaries = [item for item in extrapolator.boundaries if not input_directions[item.column]]
    holds_order = np.isin(anonymized.encoder.rules, ["value", "table"])
    holds_order[dataset.supervised_features] = False  # an ordered category's other tables
    is_monotonic = (input_directions != 0) & holds_order[dataset.feature_scaler.active_columns]
    inputs = []
    for j in np.flatnonzero(is_monotonic).tolist():
        low, high, low_margin, high_margin = find_value_range(dataset.sample.X[:, j], dataset.y)
        if span := high - low:
            lower = Boundary(j, low, -span, low_margin / span)
            upper = Boundary(j, high, span, high_margin / span)
            boundaries += [lower, upper]
            inputs.append(MonotonicInput(j, int(input_directions[j]), (lower.limit, upper.limit)))
    continuations = [None] * len(boundaries)
    return replace(extrapolator, boundaries=boundaries, continuations=continuations), inputs


def fit_continuations(
    student: Ensemble, teacher: Ensemble, dataset: Dataset, directions: np.ndarray, fits_all: bool
) -> Extrapolator:
    """Return the `student`'s extrapolator, with continuations from the real rows in `dataset`.

    That of a monotonic input is flat, and has only a variance. Those of the others are left for
    their first use, unless `fits_all`.
    """
    extrapolator = student.extrapolator
    assert extrapolator
    with_rows = replace(student, dataset=dataset, random_intercepts=teacher.random_intercepts)
    continuations = []
    for boundary in extrapolator.boundaries:
        continuation = None
        if directions[dataset.sample.source_columns[boundary.column]]:
            fitted = with_rows.fit_continuation(boundary)
            continuation = replace(
                fitted, trends=np.zeros_like(fitted.trends), cycles=np.zeros_like(fitted.cycles)
            )
        elif fits_all:
            continuation = with_rows.fit_continuation(boundary)
        continuations.append(continuation)
    return replace(extrapolator, continuations=continuations)

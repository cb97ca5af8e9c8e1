"""J along the ray through each main component of a fitted model."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from vacua import backends
from vacua.estimators.base import KernelLearningEstimator
from vacua.explain.parts import Part
from vacua.kernels import Profile
from vacua.landscape.neighborhoods import compute_mean_degree, iterate_denser_samples
from vacua.landscape.space import SearchSpace, compute_kernel_length
from vacua.problem import Problem
from vacua.report import inspection

_MAX_RAYS = 4
_MIN_PREDICTION_FRACTION = 0.01
_MAX_TABLE_ROWS = 50_000
_SAMPLE_ROWS = 320
_MAX_FEATURES = 32
_MAX_DIRECTIONS = 3
_MIN_DEGREE = 4.0  # the effective number of neighbors that a row needs under the component's kernel
_LAMS = (0.05, 0.01, 0.002, 0.0004)
_GRID_SIZE = 30
_SAME_SCALE_FACTOR = 2.0


@dataclass(frozen=True)
class ComponentRay:
    """J as all the length scales of one component are multiplied by a common factor.

    Attributes:
        component_number: The component's position in `model.parts_`, counted from 1.
        prediction_fraction: The component's fraction of the prediction.
        column_name: The component's leading column. Length scales are in its units.
        length_scale: The component's fitted length scale.
        length_scales: The grid of length scales.
        relative_values: J/J(0) on the grid.
        minimum_length_scale: The length scale of the nearest local minimum of J, if there is one.
        lam: The λ of J.
        row_count: The number of sampled rows.
        is_local_sample: Whether those rows are dense neighborhoods, and not a uniform sample.
    """

    component_number: int
    prediction_fraction: float
    column_name: str
    length_scale: float
    length_scales: np.ndarray
    relative_values: np.ndarray
    minimum_length_scale: float | None
    lam: float
    row_count: int
    is_local_sample: bool


class _ComponentProblem(NamedTuple):
    """A problem in which a component is Σ = I, and whether its rows are dense neighborhoods."""

    problem: Problem
    is_local_sample: bool


class _Curve(NamedTuple):
    """J/J(0) at one λ, and the length multiple of the local minimum that is nearest to 1."""

    lam: float
    relative_values: np.ndarray
    minimum_multiple: float | None

    @property
    def mismatch(self) -> float:
        """The factor between the local minimum and the fitted scale, or inf if there is none."""
        return np.inf if self.minimum_multiple is None else _compute_ratio(self.minimum_multiple)


def trace_component_rays(model: KernelLearningEstimator) -> list[ComponentRay]:
    """Return the rays of up to four main components of `model`, a fitted estimator.

    A component is skipped if it has under 1% of the prediction, if none of its columns is in its
    original units, or if its length scales are close to those of an earlier one.
    """
    rng = np.random.default_rng(0)
    X, y, row_counts = inspection.sample_training_rows(model, _MAX_TABLE_ROWS)
    if np.isnan(y).any():  # keep the rows of the first target, and the targets that they all have
        is_labeled = ~np.isnan(y[:, 0])
        is_complete_target = ~np.isnan(y[is_labeled]).any(axis=0)
        X = X[is_labeled]
        y = y[is_labeled][:, is_complete_target]
        row_counts = row_counts[is_labeled]
    columns = np.flatnonzero(inspection.compute_feature_weights(model))
    has_original_units = inspection.get_original_unit_mask(model)[columns]
    if not len(X) or not len(columns) or not np.ptp(y, axis=0).any():
        return []
    order = rng.permutation(len(X))
    target_std = y.std(axis=0)
    X = X[np.ix_(order, columns)]
    y = y[order] / np.where(target_std > 0, target_std, 1)
    table = Problem(X, y, weights=row_counts[order])
    column_std = X.std(axis=0)

    rays: list[ComponentRay] = []
    traced_relevances: list[np.ndarray] = []
    for component_number, component in enumerate(model.parts_, 1):
        if len(rays) == _MAX_RAYS:
            break
        relevances = column_std / component.scales[columns]  # inverse standardized length scales
        if component.share < _MIN_PREDICTION_FRACTION or not relevances[has_original_units].any():
            continue
        if any(_is_same_scale(relevances, other) for other in traced_relevances):
            continue
        traced_relevances.append(relevances)
        with backends.limit_blas_threads():
            problem, is_local_sample = _make_component_problem(table, component, columns, rng)
            multiples = _make_length_multiples(problem)
            curve = _select_curve(problem, multiples)
        leading_column = columns[np.where(has_original_units, relevances, 0).argmax()]
        length_scale = float(component.scales[leading_column])
        minimum_length_scale = None
        if curve.minimum_multiple is not None:
            minimum_length_scale = length_scale * curve.minimum_multiple
        rays.append(
            ComponentRay(
                component_number=component_number,
                prediction_fraction=float(component.share),
                column_name=inspection.format_feature_label(model, leading_column),
                length_scale=length_scale,
                length_scales=length_scale * multiples,
                relative_values=curve.relative_values,
                minimum_length_scale=minimum_length_scale,
                lam=curve.lam,
                row_count=problem.n,
                is_local_sample=is_local_sample,
            )
        )
    return rays


def _is_same_scale(relevances: np.ndarray, other_relevances: np.ndarray) -> bool:
    """Return whether two vectors of inverse length scales agree within a factor of 2 overall."""
    overlap = np.minimum(relevances, other_relevances).sum()
    return bool(_SAME_SCALE_FACTOR * overlap > np.maximum(relevances, other_relevances).sum())


def _make_component_problem(
    table: Problem, component: Part, columns: np.ndarray, rng: np.random.Generator
) -> _ComponentProblem:
    """Return the problem on `columns` of `table` in which `component` is Σ = I."""
    length_scales = component.scales[columns]
    directions = component.directions[:_MAX_DIRECTIONS, columns]
    candidates = []
    for rank in range(len(directions) + 1):
        features = _compute_features(table.X_centered, length_scales, directions[:rank])
        Z = features * compute_kernel_length(component.profile)
        candidates.append(_sample_dense_problem(table, Z, component.profile, rng))
    # A component does not record how strong each of its directions is, so J selects their number.
    return min(candidates, key=lambda candidate: _compute_relative_value(candidate.problem, 1.0))


def _sample_dense_problem(
    table: Problem, Z: np.ndarray, profile: Profile, rng: np.random.Generator
) -> _ComponentProblem:
    """Return the problem on the sparsest sample of Z whose rows have enough neighbors at Σ = I."""
    for level, rows in enumerate(iterate_denser_samples(Z, _SAMPLE_ROWS, rng)):
        problem = Problem(
            Z[rows],
            table.y[rows],
            kernel=profile,
            lam=_LAMS[1],
            weights=table.weights[rows],
            intercept=True,
        )
        candidate = _ComponentProblem(problem, is_local_sample=level > 0)
        if compute_mean_degree(problem, np.eye(problem.d)) > _MIN_DEGREE:
            break
    return candidate


def _compute_features(
    X: np.ndarray, length_scales: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Return X, (n, d), under a metric with these `length_scales`, in at most 32 dimensions.

    The metric is a nonnegative combination of the `directions`, (rank, d), plus a diagonal for the
    part of each column's inverse squared length scale that they do not cover.
    """
    finite_scales = np.where(np.isfinite(length_scales), length_scales, 0)
    coverage = (directions * finite_scales).T ** 2  # of each column, by each direction
    is_used = coverage.any(axis=0)
    coverage = coverage[:, is_used]
    directions = directions[is_used]
    strengths = np.zeros(0)
    if len(directions):
        max_coverage = coverage.max(axis=0)
        strengths = nnls(coverage / max_coverage, np.ones(len(length_scales)))[0] / max_coverage
    diagonal = np.sqrt(np.maximum(1 - coverage @ strengths, 0)) / length_scales
    Z = np.hstack([X @ directions.T * np.sqrt(strengths), X * diagonal])
    if Z.shape[1] <= _MAX_FEATURES:
        return Z
    centered_sample = Z[:_SAMPLE_ROWS] - Z[:_SAMPLE_ROWS].mean(axis=0)
    _, _, principal_axes = np.linalg.svd(centered_sample, full_matrices=False)
    return Z @ principal_axes[:_MAX_FEATURES].T


def _compute_relative_value(problem: Problem, length_multiple: float) -> float:
    """Return J/J(0), with every length scale multiplied by `length_multiple`."""
    centered_y = problem.y - problem.weights @ problem.y
    origin_value = problem.weights @ np.sum(centered_y**2, axis=1) / 2
    return problem.value(length_multiple**-2) / origin_value if origin_value else 1.0


def _make_length_multiples(problem: Problem) -> np.ndarray:
    """Return a grid from isolated rows to a nearly constant kernel, covering at least 1/4 to 4."""
    min_multiple, max_multiple = SearchSpace(problem).compute_ray_range(np.eye(problem.d))
    return np.geomspace(min(1 / max_multiple, 1 / 4), max(1 / min_multiple, 4), _GRID_SIZE)


def _select_curve(problem: Problem, multiples: np.ndarray) -> _Curve:
    """Return the curve of the largest λ with a local minimum near 1, or else of the nearest one.

    No single λ shows every scale.
    """
    curves = []
    for lam in _LAMS:
        problem_at_lam = problem.replace(lam=lam)
        values = np.array([_compute_relative_value(problem_at_lam, t) for t in multiples])
        is_minimum = values[1:-1] < np.minimum(values[:-2], values[2:]) - 1e-9
        minimum_multiple = min(multiples[1:-1][is_minimum], key=_compute_ratio, default=None)
        curves.append(_Curve(lam, values, minimum_multiple))
        if curves[-1].mismatch <= _SAME_SCALE_FACTOR:
            break
    return min(curves, key=lambda curve: curve.mismatch)


def _compute_ratio(multiple: float) -> float:
    """Return the factor, at least 1, by which `multiple` differs from 1."""
    return max(multiple, 1 / multiple)

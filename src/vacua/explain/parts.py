"""Summaries of the kernel components, merged across the members that have them in common."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vacua import backends
from vacua.ensemble.dataset import Dataset
from vacua.ensemble.ensemble import Ensemble
from vacua.kernels import Component, Profile

_MAX_DIRECTION_COUNT = 8
_MAX_DIAGONAL_ROWS = 32
_MAX_LOG_ARGUMENT = 130.0

# The index of a member, and of a component in its kernel.
type ComponentIndex = tuple[int, int]


@dataclass(frozen=True)
class Part:
    """One kernel component, averaged over the members that have it.

    Attributes:
        profile: The component's profile.
        power: 2 for a radial component, and 1 for a product.
        share: Its fraction of the variance of the prediction.
        scales: For each encoded column, a typical distance in original units over which the
            component falls to 1/e, or inf.
        directions: The leading eigenvectors of its metric, as unit rows in original units.
        source: The indices of the member, and of the component in it, with the largest share.
    """

    profile: Profile
    power: int
    share: float
    scales: np.ndarray
    directions: np.ndarray
    source: ComponentIndex


class _ScaledMetric(NamedTuple):
    """A component's metric, in units in which its profile falls to 1/e at distance 1.

    Attributes:
        inverse_lengths: The reciprocal of each column's length scale.
        factor: The rows of U, and one row for each of the largest diagonal scales.
    """

    inverse_lengths: np.ndarray
    factor: np.ndarray


def unstandardize_directions(dataset: Dataset, directions: np.ndarray) -> np.ndarray:
    """Convert `directions` (count, active columns) to the original units of `dataset`.

    Returns:
        Unit rows of shape (count, encoded columns). Each has the sign that makes its largest
        standardized entry positive.
    """
    scaler = dataset.feature_scaler
    rows = np.zeros((len(directions), dataset.X.shape[1]))
    for row, direction in zip(rows, directions, strict=True):
        sign = np.sign(direction[np.abs(direction).argmax()])
        row[scaler.active_columns] = direction * sign / scaler.scale
        row /= np.abs(row).max()  # so that the norm cannot overflow
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def summarize_components(ensemble: Ensemble, probe_rows: np.ndarray) -> list[Part]:
    """Return the parts of `ensemble`, in descending order of their shares.

    A share is the part's normalized covariance with the prediction at the standardized
    `probe_rows`. Components with the same kernel family and name form one part, and so do all
    constant ones.
    """
    scores = ensemble.predict_scores(probe_rows)
    scores -= scores.mean(axis=0)
    covariances_by_part: dict[tuple | None, dict[ComponentIndex, float]] = defaultdict(dict)
    for member_index, member in enumerate(ensemble.members):
        score_gradients = member.apply_chain_rule(probe_rows, scores[:, member.target_indices])
        score_gradients = score_gradients - score_gradients.mean(axis=0)
        for component_index, component in enumerate(member.kernel.components):
            component_scores = member.posterior.predict_mean(probe_rows, component_index)
            covariance = member.weight * np.vdot(component_scores, score_gradients)
            is_constant = not component.reach.any()
            key = None if is_constant else (member.candidate, component.name or component_index)
            covariances_by_part[key][member_index, component_index] = max(covariance, 0) + 1e-300

    total = sum(sum(covariances.values()) for covariances in covariances_by_part.values())
    parts = [
        _merge_components(ensemble, covariances, total, probe_rows)
        for covariances in covariances_by_part.values()
    ]
    return sorted(parts, key=lambda part: -part.share)


def _get_component(ensemble: Ensemble, index: ComponentIndex) -> Component:
    member_index, component_index = index
    return ensemble.members[member_index].kernel.components[component_index]


def _merge_components(
    ensemble: Ensemble,
    covariances: dict[ComponentIndex, float],
    total_covariance: float,
    probe_rows: np.ndarray,
) -> Part:
    """Average the components in `covariances`, each weighted by its entry."""
    dataset = ensemble.dataset
    scaler = dataset.feature_scaler
    part_covariance = sum(covariances.values())
    inverse_lengths = np.zeros(len(scaler.active_columns))
    factors = []
    for index, covariance in covariances.items():
        metric = _scale_metric(_get_component(ensemble, index), probe_rows)
        weight = covariance / part_covariance
        inverse_lengths += weight * metric.inverse_lengths
        factors.append(weight**0.5 * metric.factor)

    length_scales = np.full(dataset.X.shape[1], np.inf)
    with np.errstate(divide="ignore", over="ignore"):
        length_scales[scaler.active_columns] = scaler.scale / inverse_lengths

    stacked_factor = np.vstack(factors)
    directions = stacked_factor[:0]
    if stacked_factor.any():
        direction_count = min(max(map(len, factors)), _MAX_DIRECTION_COUNT)
        directions = np.linalg.svd(stacked_factor, full_matrices=False).Vh[:direction_count]

    source = max(covariances, key=covariances.__getitem__)
    term = _get_component(ensemble, source).term
    return Part(
        profile=term.profile,
        power=term.power,
        share=float(part_covariance / total_covariance),
        scales=length_scales,
        directions=unstandardize_directions(dataset, directions),
        source=source,
    )


def _find_log_decay_argument(profile: Profile) -> float:
    """Return the log of the argument at which `profile` falls to 1/e, limited to ±130."""
    low = -_MAX_LOG_ARGUMENT
    high = _MAX_LOG_ARGUMENT
    for _ in range(8):
        grid = np.linspace(low, high, 65)
        crossing = np.count_nonzero(profile(np.exp(grid[1:-1])) > np.exp(-1))
        low, high = grid[crossing : crossing + 2]
    return (low + high) / 2


def _scale_metric(component: Component, probe_rows: np.ndarray) -> _ScaledMetric:
    """Scale the metric by the profile's decay length and the warp's median derivative."""
    term = component.term
    decay_length = np.exp(_find_log_decay_argument(term.profile) / term.power)
    warp_derivatives = backends.compute_warp_derivatives(component.warp, probe_rows)
    column_factors = np.median(warp_derivatives, axis=0) / decay_length

    scales = component.scales
    row_count = min(np.count_nonzero(scales), _MAX_DIAGONAL_ROWS)
    largest_columns = np.argsort(-scales * column_factors)[:row_count]
    diagonal_rows = np.where(largest_columns[:, None] == np.arange(len(scales)), scales, 0)
    factor = np.vstack([component.U, diagonal_rows])
    return _ScaledMetric(component.reach * column_factors, factor * column_factors)

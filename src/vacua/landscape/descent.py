"""Local minimization of J from one start, with the rank of U adapted on the way."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vacua.landscape.frames import Frame, compute_frame_distance, compute_principal_axes
from vacua.landscape.lbfgs import Point, minimize_in_box
from vacua.landscape.space import SearchSpace

_TRUST_RADIUS = 0.4  # in a local frame; a longer step could cross into the next basin
_MAX_ROUND_EVALUATIONS = 60  # of J, in one trust region
_MAX_DESCENT_EVALUATIONS = 600
_CAPTURE_DISTANCE = 0.3  # within it, a known minimum ends a descent
_TRUNCATED_RANK = 16  # a U with three times as many rows may be truncated to this rank
_PRUNING_THRESHOLDS = (0.1, 1e-2, 1e-3, 1e-5)  # on the singular values of U in a local frame
_ROUNDING_ERROR = 1e-11  # relative, in J


class Minimum(NamedTuple):
    """The end of a descent: the map U, (rank, d), J there, and whether the gradient vanishes."""

    U: np.ndarray
    value: float
    converged: bool


class _RoundResult(NamedTuple):
    """The end of one run of L-BFGS in a trust region."""

    U: np.ndarray
    value: float
    converged: bool
    evaluation_count: int


class _KnownMinima:
    """The minima of earlier descents, with their maps in the coordinates of one frame."""

    def __init__(self, minima: Sequence[Minimum], frame: Frame) -> None:
        self._minima_with_maps = [(minimum, minimum.U @ frame.dual) for minimum in minima]

    def find_capturing_minimum(self, V: np.ndarray, value: float) -> Minimum | None:
        """Return the first minimum that is near the map V and no higher than `value`, if any."""
        for minimum, known_V in self._minima_with_maps:
            if minimum.value <= value and compute_frame_distance(V, known_V) < _CAPTURE_DISTANCE:
                return minimum
        return None

    def is_captured(self, V: np.ndarray, value: float) -> bool:
        """Return whether a known minimum is near the map V and no higher than `value`."""
        return self.find_capturing_minimum(V, value) is not None


def find_local_minimum(
    space: SearchSpace,
    U: np.ndarray,
    tolerance: float,
    known_minima: Sequence[Minimum] = (),
    max_entries: float = np.inf,
) -> Minimum:
    """Minimize J on the stratum of U, drop rows that vanish, and add rows where Lemma 5.2 fails.

    Args:
        space: The search space.
        U: The start, (rank, d).
        tolerance: The bound on the gradient in a local frame, relative to J.
        known_minima: A descent that approaches one of these from above returns that very object.
        max_entries: The descent ends if U grows to more entries than this.

    Returns:
        The minimum of the start's basin, at its exact rank, or the last point if a limit was hit.
    """
    evaluation_count = 0
    value = space.compute_value(U)
    has_added_rows = False
    while evaluation_count < _MAX_DESCENT_EVALUATIONS and value > 0 and U.size <= max_entries:
        frame = space.compute_local_frame(U)
        known = _KnownMinima(known_minima, frame)
        result = _minimize_in_trust_region(
            space, U, frame, tolerance, should_stop=known.is_captured
        )
        U = result.U
        value = result.value
        capturing_minimum = known.find_capturing_minimum(U @ frame.dual, value)
        if capturing_minimum is not None:
            return capturing_minimum
        evaluation_count += result.evaluation_count + 2

        next_U = None
        if not result.converged and not has_added_rows:
            next_U = truncate_rank(space, U, value, frame, tolerance)
        if next_U is None:
            next_U = _prune_rows(space, U, value, frame)
        if next_U is None and result.converged:
            next_U = _add_rows(space, U, value, frame, tolerance)
            if next_U is None:
                return Minimum(U, value, _is_stationary(space, U, frame, 20 * tolerance))
            has_added_rows = True
        if next_U is not None:
            U = next_U
            value = space.compute_value(U)
    return Minimum(U, value, converged=value <= 0)


def _is_stationary(space: SearchSpace, U: np.ndarray, frame: Frame, tolerance: float) -> bool:
    """Return whether every entry of the gradient in `frame` is at most `tolerance` times J."""
    if not len(U):
        return True
    value, gradient = space.compute_value_and_gradient(U, frame)
    return bool(np.abs(gradient).max() <= tolerance * value)


def _minimize_in_trust_region(
    space: SearchSpace,
    U: np.ndarray,
    frame: Frame,
    tolerance: float,
    gradient_correction: np.ndarray | float = 0.0,
    should_stop: Callable[[np.ndarray, float], bool] | None = None,
) -> _RoundResult:
    """Run L-BFGS on J + ⟨`gradient_correction`, step⟩ in a box around U.

    `should_stop` is called after each step, with the map in the coordinates of `frame` and J.
    """
    V = U @ frame.dual
    initial_value = space.compute_value(U)
    if not len(U):
        return _RoundResult(U, initial_value, converged=True, evaluation_count=0)

    def apply_step(flat_step: np.ndarray) -> np.ndarray:
        return U + flat_step.reshape(V.shape) @ frame.rows

    def compute_objective(flat_step: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = space.compute_value_and_gradient(apply_step(flat_step), frame)
        corrected_value = value + np.sum(gradient_correction * flat_step.reshape(V.shape))
        corrected_gradient = (gradient + gradient_correction).ravel()
        return corrected_value / initial_value, corrected_gradient / initial_value

    def should_stop_at(point: Point) -> bool:
        if should_stop is None:
            return False
        return should_stop(V + point.x.reshape(V.shape), point.value * initial_value)

    end_point, evaluation_count = minimize_in_box(
        compute_objective, V.size, _TRUST_RADIUS, _MAX_ROUND_EVALUATIONS, tolerance, should_stop_at
    )
    # After a long step the frame is out of date, and so is the test on the gradient.
    is_short_step = bool(np.abs(end_point.x).max() < _TRUST_RADIUS / 2)
    return _RoundResult(
        U=apply_step(end_point.x),
        value=end_point.value * initial_value,
        converged=evaluation_count < _MAX_ROUND_EVALUATIONS and is_short_step,
        evaluation_count=evaluation_count,
    )


def _prune_rows(space: SearchSpace, U: np.ndarray, value: float, frame: Frame) -> np.ndarray | None:
    """Return U without its weak directions if that does not raise J above `value`, or else None."""
    if not len(U):
        return None
    singular_values, axes = compute_principal_axes(U, frame)
    ranks = {int(np.sum(singular_values > threshold)) for threshold in _PRUNING_THRESHOLDS}
    for rank in sorted(ranks - {len(U)}):
        pruned_U = singular_values[:rank, None] * axes[:rank] @ frame.rows
        if space.compute_value(pruned_U) <= value * (1 + _ROUNDING_ERROR):
            return pruned_U
    return None


def truncate_rank(
    space: SearchSpace,
    U: np.ndarray,
    value: float,
    frame: Frame,
    tolerance: float,
    rank: int = _TRUNCATED_RANK,
) -> np.ndarray | None:
    """Return the `rank` strongest directions of U in `frame`, after one round of minimization.

    Most rows of a high-rank U shrink too slowly to be pruned, and make each step expensive. The
    result, (rank, d), is None if U has under 3 × `rank` rows, or if J there is not below `value`.
    """
    if len(U) < 3 * rank:
        return None
    singular_values, axes = compute_principal_axes(U, frame)
    truncated_U = singular_values[:rank, None] * axes[:rank] @ frame.rows
    result = _minimize_in_trust_region(space, truncated_U, frame, tolerance)
    return result.U if result.value < value else None


def _add_rows(
    space: SearchSpace, U: np.ndarray, value: float, frame: Frame, tolerance: float
) -> np.ndarray | None:
    """Return U with new rows along the null directions in which J decreases, or None."""
    if len(U) >= space.dimension:
        return None
    null_axes = compute_principal_axes(U, frame)[1][len(U) :]
    normal_block = null_axes @ space.compute_first_variation(U, frame) @ null_axes.T
    derivatives, directions = np.linalg.eigh(normal_block)
    if derivatives[0] >= -tolerance * value:
        return None
    new_row_count = min(int(np.sum(derivatives < derivatives[0] / 4)), len(U) + 1)
    new_rows = directions[:, :new_row_count].T @ null_axes @ frame.rows
    for step_size in 0.2 / 4.0 ** np.arange(7):
        extended_U = np.vstack([U, step_size * new_rows])
        if space.compute_value(extended_U) < value * (1 - 10 * _ROUNDING_ERROR):
            return extended_U
    return None


def refine_minimum(
    full_space: SearchSpace,
    subsample_space: SearchSpace,
    U: np.ndarray,
    max_rounds: int,
    tolerance: float,
) -> Minimum:
    """Move a minimum of a subsample to the full problem, with one full gradient a round.

    Each round minimizes the subsample's J plus a linear term that gives it the full problem's
    gradient at U. So the subsample supplies only the curvature, and the fixed point is stationary
    for the full problem.

    Args:
        full_space: The search space of the full problem.
        subsample_space: The search space of the subsample.
        U: The subsample's minimum, (rank, d).
        max_rounds: The maximum number of rounds. With 0, J is only evaluated.
        tolerance: The bound on the gradient in a local frame, relative to J.

    Returns:
        The last point, with the full problem's J.
    """
    value = full_space.compute_value(U)
    if value <= 0:
        return Minimum(U, value, converged=True)
    for _ in range(max_rounds):
        frame = subsample_space.compute_local_frame(U)
        gradient = full_space.compute_value_and_gradient(U, frame)[1] if len(U) else np.zeros(1)
        if np.abs(gradient).max() <= tolerance * value:
            next_U = _add_rows(full_space, U, value, frame, tolerance)
            if next_U is None:
                return Minimum(U, value, converged=True)
        else:
            correction = gradient - subsample_space.compute_value_and_gradient(U, frame)[1]
            result = _minimize_in_trust_region(subsample_space, U, frame, tolerance / 4, correction)
            next_U = _backtrack_step(full_space, U, result.U - U, value)
            if next_U is None:
                break
        U = next_U
        value = full_space.compute_value(U)
        pruned_U = _prune_rows(full_space, U, value, frame)
        if pruned_U is not None:
            U = pruned_U
            value = full_space.compute_value(U)
    return Minimum(U, value, converged=value <= 0)


def _backtrack_step(
    space: SearchSpace, U: np.ndarray, step: np.ndarray, value: float
) -> np.ndarray | None:
    """Return U plus `step` or a quarter of it, whichever first has J below `value`, or None."""
    for candidate_U in (U + step, U + step / 4):
        if space.compute_value(candidate_U) < value:
            return candidate_U
    return None

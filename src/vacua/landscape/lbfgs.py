"""Projected L-BFGS in a box around 0.

SciPy's L-BFGS-B converts its bounds in a Python loop over the variables, and does more work in each
iteration. On a U with tens of thousands of entries, that is a large part of a search.
`benchmarks/lbfgs.py` compares the two.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_HISTORY_SIZE = 20
_MAX_LINE_SEARCH_STEPS = 12
# The constants of the two Wolfe conditions.
_SUFFICIENT_DECREASE = 1e-4
_CURVATURE_FACTOR = 0.9

type Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Point(NamedTuple):
    """A point x, (size,), with the objective's value and gradient there."""

    x: np.ndarray
    value: float
    gradient: np.ndarray


class _CurvaturePair(NamedTuple):
    """A step, the change in the gradient over it, and their inner product."""

    step: np.ndarray
    gradient_change: np.ndarray
    curvature: float


def minimize_in_box(
    objective: Objective,
    size: int,
    radius: float,
    max_evaluations: int,
    tolerance: float,
    should_stop: Callable[[Point], bool],
) -> tuple[Point, int]:
    """Minimize `objective` over [−`radius`, `radius`] in each variable, starting from 0.

    Args:
        objective: Maps x, (size,), to its value and gradient.
        size: The number of variables.
        radius: The bound on the absolute value of each variable.
        max_evaluations: No iteration starts after this many calls of `objective`.
        tolerance: The run ends if no entry of the projected gradient exceeds this, or if a step
            lowers the value by less than its square.
        should_stop: Called with the point after each step. True ends the run.

    Returns:
        The last point, and the number of calls of `objective`.
    """
    evaluation_count = 0

    def evaluate_point(x: np.ndarray) -> Point:
        nonlocal evaluation_count
        evaluation_count += 1
        value, gradient = objective(x)
        return Point(x, value, gradient)

    point = evaluate_point(np.zeros(size))
    history: deque[_CurvaturePair] = deque(maxlen=_HISTORY_SIZE)
    while evaluation_count < max_evaluations:
        # A variable at its bound is free only if the descent direction points into the box.
        is_free = (np.abs(point.x) < radius) | (point.x * point.gradient > 0)
        gradient = np.where(is_free, point.gradient, 0)
        if np.abs(gradient).max() <= tolerance:
            break
        direction = np.where(is_free, -_multiply_inverse_hessian(gradient, history), 0)
        next_point = _search_line(evaluate_point, point, direction, radius)
        decrease = point.value - next_point.value
        if decrease <= 0 and history:
            history.clear()  # restart with steepest descent
            continue
        step = next_point.x - point.x
        gradient_change = np.where(is_free, next_point.gradient - point.gradient, 0)
        curvature = step @ gradient_change
        if curvature > 1e-10 * (gradient_change @ gradient_change):
            history.append(_CurvaturePair(step, gradient_change, curvature))
        point = next_point
        if decrease <= tolerance**2 or should_stop(point):
            break
    return point, evaluation_count


def _multiply_inverse_hessian(vector: np.ndarray, history: Sequence[_CurvaturePair]) -> np.ndarray:
    """Return the L-BFGS inverse Hessian times `vector`, by the two-loop recursion."""
    product = vector.copy()
    coefficients = []
    for pair in reversed(history):
        coefficients.append(pair.step @ product / pair.curvature)
        product -= coefficients[-1] * pair.gradient_change
    if history:
        latest = history[-1]
        product *= latest.curvature / (latest.gradient_change @ latest.gradient_change)
    for pair, coefficient in zip(history, reversed(coefficients), strict=True):
        product += (coefficient - pair.gradient_change @ product / pair.curvature) * pair.step
    return product


def _search_line(
    evaluate_point: Callable[[np.ndarray], Point],
    start: Point,
    direction: np.ndarray,
    radius: float,
) -> Point:
    """Search the projection of a ray on the box for a point that meets the Wolfe conditions.

    The result is the lowest point with a sufficient decrease, or `start` if there is none.
    """
    best = start
    step_size = 1.0
    bracket_low = 0.0
    bracket_high = np.inf
    max_step_size = 2 * radius / np.abs(direction).max()
    for _ in range(_MAX_LINE_SEARCH_STEPS):
        step_size = min(step_size, max_step_size)
        unclipped_x = start.x + step_size * direction
        trial = evaluate_point(unclipped_x.clip(-radius, radius))
        step = trial.x - start.x
        predicted_decrease = -step @ start.gradient
        decrease = start.value - trial.value
        if trial.value < best.value and decrease >= _SUFFICIENT_DECREASE * predicted_decrease:
            best = trial
            bracket_low = step_size
            meets_curvature = -step @ trial.gradient <= _CURVATURE_FACTOR * predicted_decrease
            if meets_curvature or np.abs(unclipped_x).max() >= radius:
                break
            step_size = min(4 * step_size, (step_size + bracket_high) / 2)
        elif best is start:  # backtrack to the minimum of the interpolating quadratic
            bracket_high = step_size
            fraction = 0.0
            if predicted_decrease > 0:
                fraction = predicted_decrease / (2 * (predicted_decrease - decrease))
            step_size *= min(max(fraction, 0.1), 0.5)
        else:
            bracket_high = step_size
            step_size = (bracket_low + step_size) / 2
    return best

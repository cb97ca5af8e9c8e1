"""What a batch of experiments aims for: the objectives, and the bounds on outcomes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from vacua.preprocessing.schema import convert_to_table

type GoalKind = Literal["max", "min", "match", "explore", "none"]
type OutcomeValue = float | np.ndarray

_REFERENCE_MARGIN = 0.1  # beyond the worst measurement, as a fraction of the measured range


@dataclass(frozen=True)
class OutcomeGoal:
    """The aim for one target of a model.

    Attributes:
        index: The index of the target.
        kind: "max", "min", "match" (come close to `value`), "explore", or "none" if the target
            only has bounds.
        value: The value to match.
        lower: The smallest feasible value.
        upper: The largest feasible value.
        reference: The outcome from which an improvement counts: the hypervolume's reference point.
    """

    index: int
    kind: GoalKind
    value: OutcomeValue = 0.0
    lower: OutcomeValue = -np.inf
    upper: OutcomeValue = np.inf
    reference: OutcomeValue = 0.0

    @property
    def is_objective(self) -> bool:
        """Whether some values of the outcome are better than others."""
        return self.kind in ("max", "min", "match")

    @property
    def is_bounded(self) -> bool:
        """Whether `lower` or `upper` is finite."""
        return bool(np.isfinite(self.lower).any() or np.isfinite(self.upper).any())

    def compute_utility(self, y: OutcomeValue) -> np.ndarray:
        """Return the quantity to maximize, for the outcomes `y` of an objective."""
        if self.kind == "match":
            return -np.abs(y - self.value)
        return np.asarray(y if self.kind == "max" else -y)

    def add_reference(self, measured: np.ndarray) -> Self:
        """Return the goal with its bound as `reference`, or else a value worse than `measured`."""
        margin = _REFERENCE_MARGIN * (np.nanmax(measured) - np.nanmin(measured) or 1)
        low = self.lower if np.isfinite(self.lower) else np.nanmin(measured) - margin
        high = self.upper if np.isfinite(self.upper) else np.nanmax(measured) + margin
        if self.kind == "match":
            return replace(self, reference=min(low, high, key=self.compute_utility))
        return replace(self, reference=low if self.kind == "max" else high)

    def transform_values(self, transform: Callable[[Any], np.ndarray]) -> Self:
        """Return the same goal for `transform(y)`, which must be increasing."""
        names = "value", "lower", "upper", "reference"
        return replace(self, **{name: transform(getattr(self, name)) for name in names})


def parse_goals(
    names: Sequence[Any], goal: Any, constraints: Any = None, target: Any = None
) -> list[OutcomeGoal]:
    """Return a goal for each target that has an aim or a bound, in the order of the arguments.

    Args:
        names: The names of all targets.
        goal: "max", "min", "explore" or a number to match, or a mapping from targets to those.
        constraints: A mapping from targets to (lower, upper), with None for no bound.
        target: The name or index of the target of a `goal` that is no mapping.

    Raises:
        ValueError: If a target is unknown, or a goal or a bound is invalid.
    """
    if not isinstance(goal, Mapping):
        only_target = 0 if len(names) == 1 else None
        goal = {only_target if target is None else target: goal}
    elif target is not None:
        raise ValueError("goal names its targets, so target must be None.")
    if not goal:
        raise ValueError("goal is empty. Name at least one target.")
    if not isinstance(constraints, Mapping | None):
        raise ValueError(f"constraints must map targets to (lower, upper), not {constraints!r}.")

    goals = {}
    for key, aim in goal.items():
        index = _find_target_index(names, key)
        if isinstance(aim, str) and aim in ("max", "min", "explore"):
            goals[index] = OutcomeGoal(index, aim)
        elif is_finite_number(aim):
            goals[index] = OutcomeGoal(index, "match", float(aim))
        else:
            raise ValueError(f"goal must be 'max', 'min', 'explore' or a number, not {aim!r}.")
    if len({outcome.is_objective for outcome in goals.values()}) > 1:
        raise ValueError("goal cannot combine 'explore' with an objective.")

    for key, bounds in (constraints or {}).items():
        index = _find_target_index(names, key)
        lower, upper = parse_bounds(bounds, f"The constraint on {key!r}")
        if lower == upper:
            raise ValueError(
                f"The constraint on {key!r} allows only {lower:g}. Widen it, or make that its goal."
            )
        outcome = goals.get(index, OutcomeGoal(index, "none"))
        goals[index] = replace(outcome, lower=lower, upper=upper)
    return list(goals.values())


def _find_target_index(names: Sequence[Any], key: Any) -> int:
    if key in names:
        return names.index(key)
    if isinstance(key, Integral) and 0 <= int(key) < len(names):
        return int(key)
    raise ValueError(f"target must be one of {list(names)}, not {key!r}.")


def is_finite_number(value: Any) -> bool:
    """Return whether `value` is a finite real number, and no boolean."""
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def parse_bounds(bounds: Any, subject: str) -> tuple[float, float]:
    """Return the pair `bounds` as floats, with ±inf for None. `subject` starts error messages."""
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    if not is_pair or not all(isinstance(bound, Real | None) for bound in bounds):
        raise ValueError(f"{subject} must be (lower, upper), each a number or None: {bounds!r}.")
    lower = -np.inf if bounds[0] is None else float(bounds[0])
    upper = np.inf if bounds[1] is None else float(bounds[1])
    if not (lower <= upper and lower < np.inf and upper > -np.inf):
        raise ValueError(f"{subject} is empty: no value lies from {lower:g} to {upper:g}.")
    return lower, upper


def find_feasible(goals: Sequence[OutcomeGoal], outcomes: Sequence[np.ndarray]) -> np.ndarray:
    """Return where each array of `outcomes` is within the bounds of its goal, and not NaN."""
    pairs = zip(goals, outcomes, strict=True)
    return np.all([(goal.lower <= y) & (y <= goal.upper) for goal, y in pairs], axis=0)


def compute_utilities(goals: Sequence[OutcomeGoal], outcomes: Sequence[np.ndarray]) -> np.ndarray:
    """Return the objectives' utilities along a new last axis, from the `outcomes` of all goals."""
    pairs = zip(goals, outcomes, strict=True)
    return np.stack([goal.compute_utility(y) for goal, y in pairs if goal.is_objective], axis=-1)


def find_nondominated(utilities: np.ndarray, is_feasible: np.ndarray) -> np.ndarray:
    """Return a mask of the feasible rows of `utilities` that no other feasible row dominates."""
    is_optimal = np.zeros(len(utilities), bool)
    remaining = np.flatnonzero(is_feasible)
    remaining = remaining[np.lexsort(-utilities[remaining].T)]
    while len(remaining):  # no row dominates the first in lexicographic order
        rows = utilities[remaining]
        is_optimal[remaining[(rows == rows[0]).all(axis=1)]] = True
        remaining = remaining[(rows > rows[0]).any(axis=1)]
    return is_optimal


def find_pareto_front(runs: Any, goal: Any, constraints: Any = None) -> np.ndarray:
    """Return a mask of the runs that meet the constraints, and that no other such run dominates.

    A run dominates another if it is better in one objective, and worse in none.

    Args:
        runs: A frame with the outcomes among its columns.
        goal: A mapping from columns to "max", "min" or a number to match.
        constraints: A mapping from columns to (lower, upper), with None for no bound.
    """
    frame = pd.DataFrame(convert_to_table(runs))
    goals = parse_goals(list(frame.columns), goal, constraints)
    if not goals[0].is_objective:
        raise ValueError("A Pareto front needs objectives, and the goal 'explore' has none.")
    outcomes = [frame.iloc[:, goal.index].to_numpy(float, na_value=np.nan) for goal in goals]
    return find_nondominated(compute_utilities(goals, outcomes), find_feasible(goals, outcomes))

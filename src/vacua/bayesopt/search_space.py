"""The factors that `propose` may set. A point holds their values as the encoder parses them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from vacua.bayesopt.goals import is_finite_number
from vacua.bayesopt.linear_constraints import LinearConstraints
from vacua.io.strings import format_list
from vacua.preprocessing.columns import Column
from vacua.preprocessing.schema import Schema

_MIN_DISCRETE_STEP = 0.4  # the smallest perturbation of an integer factor, in its own steps
_LEVEL_CHANGE_PROBABILITY = 0.15
_STEP_SIZE_RATIO = 10  # of the largest to the smallest perturbation of one call


@dataclass(frozen=True)
class Interval:
    """The numbers from `lower` to `upper`: all of them, or integers `step` apart."""

    lower: float
    upper: float
    step: int = 0

    @property
    def values(self) -> pd.Series:
        """Values that span the factor."""
        return pd.Series([self.lower, self.upper])

    def sample_values(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` uniform draws, which are not rounded yet."""
        return rng.uniform(self.lower - self.step / 2, self.upper + self.step / 2, count)

    def perturb_values(
        self, x: np.ndarray, step_sizes: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return `x` plus noise, whose `step_sizes` are fractions of the range."""
        std = np.maximum(step_sizes * (self.upper - self.lower), _MIN_DISCRETE_STEP * self.step)
        return rng.normal(np.nan_to_num(x, nan=(self.lower + self.upper) / 2), std)

    def round_values(self, x: np.ndarray) -> np.ndarray:
        """Return the nearest values of the factor."""
        if self.step:
            x = self.lower + self.step * np.round((x - self.lower) / self.step)
        return x.clip(self.lower, self.upper)

    def decode_values(self, x: np.ndarray) -> np.ndarray:
        """Return rounded values `x` with the factor's type."""
        return x.astype(int) if self.step else x


@dataclass(frozen=True)
class Levels:
    """A list of `values` as the user gave them, and the same as `parsed_values`.

    The methods are those of `Interval`.
    """

    values: pd.Series
    parsed_values: np.ndarray

    def sample_values(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(self.parsed_values, count)

    def perturb_values(
        self, x: np.ndarray, step_sizes: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        is_changed = rng.random(len(x)) < _LEVEL_CHANGE_PROBABILITY
        return np.where(is_changed, self.sample_values(len(x), rng), x)

    def round_values(self, x: np.ndarray) -> np.ndarray:
        return self.parsed_values[self._find_nearest(x)]

    def decode_values(self, x: np.ndarray) -> pd.Series:
        return self.values.iloc[self._find_nearest(x)].reset_index(drop=True)

    def _find_nearest(self, x: np.ndarray) -> np.ndarray:
        # A missing value is nearest only to another missing value.
        differences = np.nan_to_num(x, nan=1e200)[:, None] - np.nan_to_num(
            self.parsed_values, nan=1e200
        )
        return np.abs(differences).argmin(axis=1)


type Factor = Interval | Levels


def build_factors(space: Any, schema: Schema) -> dict[Any, Factor]:
    """Return the factors of the argument `space` by its keys, in the order of the `schema`.

    Raises:
        ValueError: If a column is unknown or absent, or a factor is invalid or empty.
    """
    if not isinstance(space, Mapping):
        raise ValueError(f"space must map each column to its values, not {type(space).__name__}.")
    names = [column.name for column in schema.columns]
    keys_by_name = {}
    for key in space:
        is_position = not schema.has_column_names and key in range(len(names))
        name = names[key] if is_position else str(key)
        if name not in names:
            raise ValueError(
                f"The space has {key!r}, but the model's columns are {format_list(names, 12)}."
            )
        keys_by_name[name] = key
    if absent_names := [name for name in names if name not in keys_by_name]:
        raise ValueError(
            f"The space lacks {format_list(absent_names, 12)}. Give every column of the model its "
            "bounds, its levels or a fixed value."
        )
    keys = [keys_by_name[name] for name in names]
    return {
        key: _build_factor(space[key], column)
        for key, column in zip(keys, schema.columns, strict=True)
    }


def _build_factor(values: Any, column: Column) -> Factor:
    subject = f"The factor {column.name!r}"
    if isinstance(values, tuple) and column.kind != "text":
        if column.kind == "date" or len(values) != 2 or not all(map(is_finite_number, values)):
            raise ValueError(
                f"{subject} is {values!r}. A tuple must be the finite (lower, upper) of a numeric "
                "column. Give levels as a list."
            )
        if values[0] > values[1]:
            raise ValueError(f"{subject} is empty: its lower bound exceeds its upper, {values}.")
        return Interval(float(values[0]), float(values[1]))
    if isinstance(values, range) and values and column.kind == "number":
        first, last = sorted([values[0], values[-1]])
        return Interval(first, last, abs(values.step))
    if isinstance(values, Mapping | set | frozenset):
        raise ValueError(f"{subject} must be a tuple, a range, a list or one value: {values!r}.")
    is_fixed = isinstance(values, str) or not isinstance(values, Iterable)
    levels = pd.Series([values] if is_fixed else list(values))
    if levels.empty:
        raise ValueError(f"{subject} is empty: {values!r} has no values.")
    return Levels(levels, parsed_values=np.zeros(0))


def list_factor_values(factors: Mapping[Any, Factor]) -> pd.DataFrame:
    """Return a frame with all levels and bounds of the `factors`, repeated to one length."""
    indices = np.arange(max(len(factor.values) for factor in factors.values()))
    return pd.DataFrame(
        {key: f.values.array[indices % len(f.values)] for key, f in factors.items()}
    )


@dataclass(frozen=True)
class SearchSpace:
    """The points that a batch may have: `factors` by their `keys`, within `constraints`."""

    keys: list[Any]
    factors: list[Factor]
    constraints: LinearConstraints

    @classmethod
    def from_factors(
        cls, factors: Mapping[Any, Factor], domain_rows: np.ndarray, linear_constraints: Any
    ) -> Self:
        """Return the space of `factors`, whose `list_factor_values` parse as `domain_rows`."""
        parsed_factors: list[Factor] = []
        numeric_bounds = {}
        for j, (key, factor) in enumerate(factors.items()):
            parsed_values = domain_rows[: len(factor.values), j]
            if isinstance(factor, Levels):
                factor = replace(factor, parsed_values=parsed_values)
            parsed_factors.append(factor)
            if factor.values.tolist() == parsed_values.tolist():
                numeric_bounds[key] = parsed_values.min(), parsed_values.max()
        constraints = LinearConstraints.from_argument(
            linear_constraints, list(factors), numeric_bounds
        )
        return cls(list(factors), parsed_factors, constraints)

    def sample_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return at most `count` distinct random points, of shape (points, factors)."""
        return self._repair_points([factor.sample_values(count, rng) for factor in self.factors])

    def perturb_points(
        self, parents: np.ndarray, count: int, step_size: float, rng: np.random.Generator
    ) -> np.ndarray:
        """Return at most `count` distinct neighbors of `parents`, which may be outside the space.

        `step_size` is the largest standard deviation, as a fraction of a factor's range. Each
        neighbor keeps a random subset of its parent's continuous values, such as those at a bound.
        """
        points = parents[np.arange(count) % len(parents)]
        step_sizes = step_size / _STEP_SIZE_RATIO ** rng.random(count)
        move_probabilities = rng.uniform(0.2, 1.2, count)
        columns = [
            factor.perturb_values(x, step_sizes * (rng.random(count) < move_probabilities), rng)
            for factor, x in zip(self.factors, points.T, strict=True)
        ]
        return self._repair_points(columns)

    def decode_points(self, points: np.ndarray) -> pd.DataFrame:
        """Return the `points` as a frame of the user's values."""
        columns = zip(self.keys, self.factors, points.T, strict=True)
        return pd.DataFrame({key: factor.decode_values(x) for key, factor, x in columns})

    def _repair_points(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        """Move points into the space, and drop the duplicates and those for which that fails."""
        is_discrete = np.array([not isinstance(f, Interval) or f.step > 0 for f in self.factors])
        points = self._round_points(np.column_stack(columns))
        points = self.constraints.project_points(points, is_fixed=np.zeros_like(is_discrete))
        points = self.constraints.project_points(self._round_points(points), is_fixed=is_discrete)
        points = points[self.constraints.find_feasible(points)]
        return pd.DataFrame(points).drop_duplicates().to_numpy()

    def _round_points(self, points: np.ndarray) -> np.ndarray:
        columns = zip(self.factors, points.T, strict=True)
        return np.column_stack([factor.round_values(x) for factor, x in columns])

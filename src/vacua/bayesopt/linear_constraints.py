"""Linear constraints on the factors of a search space, such as a mixture that sums to 1."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from vacua.bayesopt.goals import is_finite_number, parse_bounds

# Both are relative to the magnitude of a constraint's terms. A projection ends this margin inside
# an inequality, so that it holds however its sum is rounded.
_MARGIN = 1e-12
_TOLERANCE = 1e-14


@dataclass(frozen=True)
class LinearConstraints:
    """The conditions lower ≤ coefficients @ point[columns] ≤ upper.

    Attributes:
        columns: The indices of the constrained factors.
        box: The lower and the upper bounds of those factors, of shape (2, columns).
        coefficients: Shape (constraints, columns).
        lower: Shape (constraints,), with −inf for no bound.
        upper: Shape (constraints,), with inf for no bound.
    """

    columns: list[int]
    box: np.ndarray
    coefficients: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def from_argument(
        cls, constraints: Any, keys: list[Any], numeric_bounds: Mapping[Any, tuple[float, float]]
    ) -> Self:
        """Parse the `linear_constraints` of `propose`, or raise ValueError.

        Args:
            constraints: A list of (coefficients by factor, lower, upper), or None.
            keys: The keys of all factors.
            numeric_bounds: The range of each factor that is a number, by its key.
        """
        terms, bounds = [], []
        for constraint in constraints or ():
            is_triple = isinstance(constraint, Sequence) and len(constraint) == 3
            if not is_triple or not isinstance(constraint[0], Mapping) or not constraint[0]:
                raise ValueError(
                    "linear_constraints must be a list of (coefficients, lower, upper), such as "
                    f"[({{'a': 1, 'b': 1}}, None, 5)], and has {constraint!r}."
                )
            subject = f"The linear constraint {constraint[0]!r}"
            for key, coefficient in constraint[0].items():
                if key not in numeric_bounds:
                    raise ValueError(f"{subject} has {key!r}, which is not a numeric factor.")
                if not is_finite_number(coefficient):
                    raise ValueError(f"{subject} has a coefficient that is not a finite number.")
            terms.append(constraint[0])
            bounds.append(parse_bounds(constraint[1:], f"The range of {constraint[0]!r}"))

        used_keys = [key for key in keys if any(key in term for term in terms)]
        coefficients = [[term.get(key, 0) for key in used_keys] for term in terms]
        lower, upper = np.reshape(bounds, (-1, 2)).T
        return cls(
            columns=[keys.index(key) for key in used_keys],
            box=np.reshape([numeric_bounds[key] for key in used_keys], (-1, 2)).T,
            coefficients=np.array(coefficients, float).reshape(len(terms), len(used_keys)),
            lower=lower,
            upper=upper,
        )

    def find_feasible(self, points: np.ndarray) -> np.ndarray:
        """Return a mask of the `points` that meet every constraint, up to rounding."""
        sums = points[:, self.columns] @ self.coefficients.T
        tolerances = _TOLERANCE * np.abs(points[:, self.columns]) @ np.abs(self.coefficients.T)
        return ((self.lower - tolerances <= sums) & (sums <= self.upper + tolerances)).all(axis=1)

    def project_points(self, points: np.ndarray, is_fixed: np.ndarray) -> np.ndarray:
        """Return nearby points within the box that meet the constraints, where that succeeds.

        This is an active-set method. A violated constraint becomes an equality, a factor that
        leaves the box stays at its bound, and the others take the shortest step, in units of their
        ranges. The factors where `is_fixed`, of shape (factors,), do not move.
        """
        x = points[:, self.columns]
        magnitudes = np.abs(self.coefficients) @ np.abs(self.box).max(axis=0)
        margins = np.minimum(_MARGIN * magnitudes, (self.upper - self.lower) / 2)
        ranges = np.tile(np.ptp(self.box, axis=0) * ~is_fixed[self.columns], (len(x), 1))
        is_active = np.zeros((len(x), len(self.lower)), bool)
        points = points.copy()
        for _ in range(sum(self.coefficients.shape) + 1):
            rows = np.flatnonzero(~self.find_feasible(points))
            if not len(rows):
                break
            sums = x[rows] @ self.coefficients.T
            residuals = sums.clip(self.lower + margins, self.upper - margins) - sums
            is_active[rows] |= residuals != 0
            jacobians = is_active[rows, :, None] * self.coefficients * ranges[rows, None]
            moved = x[rows] + ranges[rows] * np.matvec(np.linalg.pinv(jacobians), residuals)
            x[rows] = moved.clip(*self.box)
            ranges[rows] *= x[rows] == moved
            points[:, self.columns] = x
        return points

"""The results of a search: one vacuum, and the list of them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from vacua.landscape.certificate import Certificate, certify
from vacua.landscape.infinity import PointAtInfinity
from vacua.problem import Problem


@dataclass(frozen=True, eq=False, repr=False)
class Vacuum:
    """A local minimum of J, at Σ = UᵀU.

    Attributes:
        problem: The problem that defines J.
        U: The map, (rank, d), strongest row first. At infinity it is so large that J has reached
            its limit.
        value: J at U.
        depth: The lowest barrier in J, over E|Y|², on the paths tried out of the basin.
        converged: False if the gradient is not known to vanish: the descent reached a cusp, or its
            maximum number of evaluations.
        limit: At infinity, the point (W, Σ_W). Otherwise None.
    """

    problem: Problem
    U: np.ndarray
    value: float
    depth: float
    converged: bool = True
    limit: PointAtInfinity | None = None

    @property
    def sigma(self) -> np.ndarray:
        """The metric Σ = UᵀU, (d, d)."""
        return self.U.T @ self.U

    @property
    def rank(self) -> int:
        """The rank of Σ."""
        return len(self.U)

    @property
    def kind(self) -> Literal["interior", "boundary", "infinity"]:
        """Whether Σ has full rank, is singular, or is at infinity."""
        if self.limit is not None:
            return "infinity"
        return "interior" if self.rank == self.problem.d else "boundary"

    @property
    def single_atoms(self) -> bool:
        """Whether this is a vacuum at infinity that is caused by single rows."""
        return self.limit is not None and self.limit.single_atoms

    @property
    def entries(self) -> int:
        """The dimension of the vacuum's stratum, which is the number of fitted parameters."""
        return self.rank * self.problem.d - math.comb(self.rank, 2)

    def certificate(self) -> Certificate:
        """Return the optimality conditions at this point, and the terms of DJ in the null space."""
        return certify(self.problem, U=self.U, limit=self.limit)

    def __repr__(self) -> str:
        fields = [
            f"kind={self.kind!r}",
            f"rank={self.rank}",
            f"value={self.value:.6g}",
            f"depth={self.depth:.2g}",
        ]
        if self.single_atoms:
            fields.append("single_atoms=True")
        if not self.converged:
            fields.append("converged=False")
        return f"Vacuum({', '.join(fields)})"


class Vacua(list[Vacuum]):
    """A list of vacua, lowest J first.

    Args:
        deep: The vacua of the list itself.
        shallow: The other local minima.

    Attributes:
        shallow: The local minima that were too shallow to list, lowest J first.
    """

    def __init__(self, deep: Iterable[Vacuum] = (), shallow: Iterable[Vacuum] = ()) -> None:
        super().__init__(sorted(deep, key=lambda vacuum: vacuum.value))
        self.shallow = sorted(shallow, key=lambda vacuum: vacuum.value)

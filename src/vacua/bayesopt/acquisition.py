"""The value of adding a row to a batch: its expected hypervolume improvement, if feasible.

The outcomes of the best runs and of the rows already in the batch are simulated. Given those, a
further row's outcomes are normal and independent of each other, so its value has a closed form.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy  # loads each submodule on first use

from vacua.backends.threads import compute_chunk_slices
from vacua.bayesopt.goals import OutcomeGoal, compute_utilities, find_feasible
from vacua.bayesopt.hypervolume import NondominatedRegion

# The fraction of a row's initial variance that remains after any amount of conditioning.
_MIN_VARIANCE_FRACTION = 1e-9
_TAIL_Z_SCORE = 6.0
_CHUNK_CELL_COUNT = 2**18


class CandidateBelief(NamedTuple):
    """An equally weighted mixture of Gaussian processes for one outcome, at candidate rows.

    Attributes:
        mean: Shape (processes, rows).
        variance: Shape (processes, rows).
        compute_covariance: Maps a row index to that row's covariance with every row, of shape
            (processes, rows).
        warp_outcome: The increasing map from an outcome to the quantity that each process
            describes, of shape (processes, 1).
    """

    mean: np.ndarray
    variance: np.ndarray
    compute_covariance: Callable[[int], np.ndarray]
    warp_outcome: Callable[[float], np.ndarray] = np.atleast_2d


class SimulatedOutcome:
    """One outcome at the candidate rows, in each of `simulation_count` simulations.

    The processes of the `belief` share the simulations equally.

    Attributes:
        goal: The `goal` in the units of each simulation, with values of shape (simulations, 1).
        mean: The conditional mean, of shape (simulations, rows).
        std: The conditional standard deviation, of the same shape.
    """

    def __init__(self, belief: CandidateBelief, goal: OutcomeGoal, simulation_count: int) -> None:
        self._belief = belief
        self._process_indices = np.arange(simulation_count) % len(belief.mean)
        self._variance = belief.variance.clip(1e-100)
        self._min_variance = _MIN_VARIANCE_FRACTION * self._variance
        self._factors: list[np.ndarray] = []
        self.goal = goal.transform_values(lambda y: belief.warp_outcome(y)[self._process_indices])
        self.mean = belief.mean[self._process_indices]
        self.std = np.sqrt(self._variance)[self._process_indices]

    def simulate_row(self, row: int, rng: np.random.Generator) -> None:
        """Condition on stratified draws at `row`, by an incremental Cholesky factorization."""
        explained = sum(factor * factor[:, [row]] for factor in self._factors)
        covariance = self._belief.compute_covariance(row) - explained
        std = np.sqrt(self._variance)
        # Clipped, so that rounding cannot explain more of a row's variance than there is.
        factor = (covariance / std[:, [row]]).clip(-std, std)
        self._factors.append(factor)
        self._variance = np.maximum(self._variance - factor**2, self._min_variance)

        count = len(self.mean)
        normals = scipy.special.ndtri((rng.permutation(count) + 0.5) / count)
        self.mean += normals[:, None] * factor[self._process_indices]
        self.std = np.sqrt(self._variance)[self._process_indices]

    def compute_feasibility(self, rows: slice) -> np.ndarray:
        """Return the probability (simulations, rows) that the outcome is within its bounds."""
        above_lower = (self.mean[:, rows] - self.goal.lower) / self.std[:, rows]
        below_upper = (self.goal.upper - self.mean[:, rows]) / self.std[:, rows]
        # Both terms come from the lower tail, where they do not cancel.
        nearer = _compress_tail(np.minimum(above_lower, below_upper))
        farther = _compress_tail(-np.maximum(above_lower, below_upper))
        return scipy.special.ndtr(nearer) - scipy.special.ndtr(farther)

    def compute_excess(
        self, rows: slice, thresholds: np.ndarray, simulations: np.ndarray
    ) -> np.ndarray:
        """Return E max(utility − threshold, 0), as (thresholds, rows), in these `simulations`."""
        utility = self.goal.compute_utility(self.mean[:, rows])[simulations]
        std = self.std[simulations, rows]
        thresholds = thresholds[:, None]
        excess = _compute_positive_part(utility - thresholds, std)
        if self.goal.kind == "match":  # a triangle is the sum of three ramps
            excess += _compute_positive_part(utility + thresholds, std)
            excess -= 2 * _compute_positive_part(utility, std)
        return excess


def _compress_tail(z: np.ndarray) -> np.ndarray:
    """Shrink z-scores below −6 in place, so that improbable rows keep their order in floats."""
    is_tail = z < -_TAIL_Z_SCORE
    z[is_tail] = -_TAIL_Z_SCORE - np.log1p(-_TAIL_Z_SCORE - z[is_tail])
    return z


def _compute_positive_part(mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Return E max(x, 0) for a normal x."""
    z = _compress_tail(mean / std)
    density = np.exp(-0.5 * np.minimum(z, 30) ** 2) / np.sqrt(2 * np.pi)
    return std * (z * scipy.special.ndtr(z) + density)


class BatchSimulation:
    """The outcomes of a growing batch, and the acquisition value of each further row.

    Args:
        beliefs: The belief about the outcome of each of the `goals`, at the same rows.
        goals: The goals, with their references.
        simulation_count: A multiple of each belief's number of processes.
    """

    def __init__(
        self,
        beliefs: Sequence[CandidateBelief],
        goals: Sequence[OutcomeGoal],
        simulation_count: int,
    ) -> None:
        self._outcomes = [
            SimulatedOutcome(belief, goal, simulation_count)
            for belief, goal in zip(beliefs, goals, strict=True)
        ]
        self._goals = [outcome.goal for outcome in self._outcomes]
        self._region = None
        if goals[0].is_objective:
            references = [np.asarray(goal.reference) for goal in self._goals]
            self._region = NondominatedRegion(compute_utilities(self._goals, references)[:, 0])

    def simulate_row(self, row: int, rng: np.random.Generator) -> None:
        """Add `row` to the batch with outcomes drawn from `rng`. A duplicate then adds nothing."""
        for outcome in self._outcomes:
            outcome.simulate_row(row, rng)
        self.add_mean(row)

    def add_mean(self, row: int) -> None:
        """Count only improvements on the current mean at `row`, where that is feasible."""
        if self._region:
            means = [outcome.mean[:, [row]] for outcome in self._outcomes]
            utilities = compute_utilities(self._goals, means)[:, 0]
            self._region.add_points(np.where(find_feasible(self._goals, means), utilities, -np.inf))

    def compute_acquisition_values(self) -> np.ndarray:
        """Return the value of each row. To explore, it is the product of the variances."""
        simulation_count, row_count = self._outcomes[0].mean.shape
        box_count = self._region.box_count if self._region else simulation_count
        chunks = compute_chunk_slices(row_count, _CHUNK_CELL_COUNT // box_count + 1)
        return np.concatenate([self._compute_chunk_values(rows) for rows in chunks])

    def _compute_chunk_values(self, rows: slice) -> np.ndarray:
        weights = np.ones_like(self._outcomes[0].mean[:, rows])
        excess_functions = []
        for outcome in self._outcomes:
            if outcome.goal.is_bounded:
                weights *= outcome.compute_feasibility(rows)
            if outcome.goal.kind == "explore":
                weights *= outcome.std[:, rows] ** 2
            if outcome.goal.is_objective:
                excess_functions.append(partial(outcome.compute_excess, rows))
        if not self._region:
            return weights.mean(axis=0)
        return self._region.compute_expected_improvements(excess_functions, weights)

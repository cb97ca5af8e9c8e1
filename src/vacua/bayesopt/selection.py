"""Greedy selection of a batch among candidate rows, for both `suggest` and `propose`."""

import warnings
from collections.abc import Sequence

import numpy as np

from vacua import backends
from vacua.backends.threads import compute_chunk_slices
from vacua.bayesopt.acquisition import BatchSimulation, CandidateBelief, SimulatedOutcome
from vacua.bayesopt.goals import OutcomeGoal, compute_utilities, find_feasible, find_nondominated
from vacua.bayesopt.surrogates import (
    MAX_SAMPLED_KERNEL_ROWS,
    EnsembleSurrogate,
    SampledKernelSurrogate,
    needs_sampled_kernels,
)
from vacua.ensemble.ensemble import Ensemble
from vacua.preprocessing.duplicates import find_first_indices, rank_rows

_SHORTLIST_SIZE = 1000  # the candidates that a batch is selected from, in addition to its size
_SCREENING_CHUNK_SIZE = 2000
# Multiples of the number of sampled kernels. With several objectives a simulation has many boxes.
_SIMULATION_COUNT = 192
_MULTIOBJECTIVE_SIMULATION_COUNT = 48
_INCUMBENT_COUNT = 8  # at most, times the square of the number of objectives
_MIN_NOISE_FRACTION = 0.05**2  # of an outcome's variance, for a replicate to be worth a run


class BatchSelector:
    """Selects batches under one posterior. All rows are parsed, with a code for each new category.

    Args:
        ensemble: The fitted regression ensemble.
        goals: The goals, as `parse_goals` returns them.
        domain: Rows that span the candidates.
        pending_rows: The runs whose outcomes are not known yet.

    Attributes:
        incumbent_rows: The measured rows that are likely to be optimal so far.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        goals: Sequence[OutcomeGoal],
        domain: np.ndarray,
        pending_rows: np.ndarray,
    ) -> None:
        dataset = ensemble.dataset
        self._seed = len(dataset.X)
        rng = np.random.default_rng(self._seed)
        outcomes = [dataset.y[:, goal.index] for goal in goals]
        self._goals = [goal.add_reference(y) for goal, y in zip(goals, outcomes, strict=True)]
        self._objective_count = sum(goal.is_objective for goal in goals)
        if any(goal.is_bounded for goal in goals) and not find_feasible(goals, outcomes).any():
            message = "No run has met all the constraints yet, so the batch searches for one."
            warnings.warn(message, stacklevel=2)

        ranking = _rank_runs(goals, outcomes)
        best_rows = dataset.raw_rows[ranking[:_SHORTLIST_SIZE]]
        domain = np.vstack([domain, pending_rows, best_rows])
        sampled = [goal.index for goal in goals if needs_sampled_kernels(ensemble, goal.index)]
        self._surrogates: list[SampledKernelSurrogate | EnsembleSurrogate] = [
            SampledKernelSurrogate(ensemble, index, ranking, domain, rng) for index in sampled
        ]
        if other_indices := [goal.index for goal in goals if goal.index not in sampled]:
            self._surrogates.append(EnsembleSurrogate(ensemble, other_indices))

        self.incumbent_rows = self._find_incumbents(best_rows, rng)
        self._baseline_rows = np.vstack([self.incumbent_rows, pending_rows])
        noise_fraction = max(surrogate.estimate_noise_fraction() for surrogate in self._surrogates)
        self._is_noisy = noise_fraction > _MIN_NOISE_FRACTION
        measured_rows = dataset.raw_rows[~np.isnan(np.array(outcomes)).any(axis=0)]
        self._run_rows = np.vstack([measured_rows, pending_rows])

    def select_batch(
        self, candidates: np.ndarray, batch_size: int, rank_count: int = 1
    ) -> np.ndarray:
        """Select `candidates` in turn, each by what it adds to the batch and the pending runs.

        Without noise, a repeat of a run is selected only when no other candidate is left.

        Returns:
            Indices of shape (batch_size, at most rank_count). The first column is the batch, and
            the others are the next best candidates at each step.

        Raises:
            MemoryError: If a batch of this size would not fit in memory.
        """
        rng = np.random.default_rng(self._seed)
        is_repeat = self._find_repeats(candidates)
        shortlist = self._shortlist_candidates(candidates, is_repeat, batch_size, rng)
        baseline_count = len(self._baseline_rows)
        rows = np.vstack([self._baseline_rows, candidates[shortlist]])
        step_count = baseline_count + batch_size + 3 * MAX_SAMPLED_KERNEL_ROWS
        required_bytes = 400.0 * len(rows) * step_count * len(self._goals)
        backends.require_memory(required_bytes, f"A batch of {batch_size:,}", "Ask for fewer rows.")

        has_front = self._objective_count > 1
        simulation_count = _MULTIOBJECTIVE_SIMULATION_COUNT if has_front else _SIMULATION_COUNT
        simulation = BatchSimulation(self._predict_beliefs(rows), self._goals, simulation_count)
        for row in range(baseline_count):
            simulation.simulate_row(row, rng)
        is_selected = np.zeros(len(shortlist), bool)
        rankings = []
        for _ in range(batch_size):
            values = simulation.compute_acquisition_values()[baseline_count:]
            ranking = np.lexsort([-values, is_repeat[shortlist], is_selected])[:rank_count]
            is_selected[ranking[0]] = True
            simulation.simulate_row(baseline_count + ranking[0], rng)
            rankings.append(shortlist[ranking])
        return np.array(rankings)

    def _predict_beliefs(
        self, rows: np.ndarray, is_screening: bool = False
    ) -> list[CandidateBelief]:
        beliefs = {}
        for surrogate in self._surrogates:
            predictions = surrogate.predict_beliefs(rows, is_screening)
            beliefs.update(zip(surrogate.target_indices, predictions, strict=True))
        return [beliefs[goal.index] for goal in self._goals]

    def _find_incumbents(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the measured `rows` that are most often optimal in draws from their marginals."""
        if not self._objective_count:
            return rows[:0]
        outcomes = [
            SimulatedOutcome(belief, goal, _MULTIOBJECTIVE_SIMULATION_COUNT)
            for belief, goal in zip(self._predict_beliefs(rows), self._goals, strict=True)
        ]
        goals = [outcome.goal for outcome in outcomes]
        draws = [rng.normal(outcome.mean, outcome.std) for outcome in outcomes]
        simulations = zip(compute_utilities(goals, draws), find_feasible(goals, draws), strict=True)
        counts = np.sum([find_nondominated(*simulation) for simulation in simulations], axis=0)
        count = min(np.count_nonzero(counts), _INCUMBENT_COUNT * self._objective_count**2)
        return rows[np.argsort(-counts, kind="stable")[:count]]

    def _find_repeats(self, candidates: np.ndarray) -> np.ndarray:
        """Return a mask of the `candidates` that equal a run or an earlier one, without noise."""
        if self._is_noisy:
            return np.zeros(len(candidates), bool)
        point_ids = rank_rows(np.vstack([self._run_rows, candidates]))
        is_repeat = find_first_indices(point_ids)[point_ids] < np.arange(len(point_ids))
        return is_repeat[len(self._run_rows) :]

    def _shortlist_candidates(
        self,
        candidates: np.ndarray,
        is_repeat: np.ndarray,
        batch_size: int,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Return the indices of the `candidates` that are worth a joint prediction."""
        if len(candidates) <= _SHORTLIST_SIZE + batch_size:
            return np.arange(len(candidates))
        chunks = compute_chunk_slices(len(candidates), _SCREENING_CHUNK_SIZE)
        values = np.concatenate([self._screen_candidates(candidates[rows]) for rows in chunks])
        ranking = np.lexsort([-values, is_repeat])
        # The best candidates are close to each other, so a quarter of the shortlist is random.
        top_count = batch_size + _SHORTLIST_SIZE * 3 // 4
        random_rows = rng.choice(ranking[top_count:], _SHORTLIST_SIZE // 4, replace=False)
        return np.append(ranking[:top_count], random_rows)

    def _screen_candidates(self, candidates: np.ndarray) -> np.ndarray:
        """Return each candidate's acquisition value alone, with the incumbents at their means."""
        incumbent_count = len(self.incumbent_rows)
        rows = np.vstack([self.incumbent_rows, candidates])
        beliefs = self._predict_beliefs(rows, is_screening=True)
        process_count = max(len(belief.mean) for belief in beliefs)
        simulation = BatchSimulation(beliefs, self._goals, process_count)
        for row in range(incumbent_count):
            simulation.add_mean(row)
        return simulation.compute_acquisition_values()[incumbent_count:]


def _rank_runs(goals: Sequence[OutcomeGoal], outcomes: Sequence[np.ndarray]) -> np.ndarray:
    """Return the runs' indices: the Pareto front, other feasible runs, and the rest, best first."""
    if not goals[0].is_objective:
        return np.arange(len(outcomes[0]))
    utilities = compute_utilities(goals, outcomes)
    is_feasible = find_feasible(goals, outcomes)
    total_utilities = (utilities / (np.nanstd(utilities, axis=0) + 1e-300)).sum(axis=1)
    return np.lexsort([-total_utilities, ~is_feasible, ~find_nondominated(utilities, is_feasible)])

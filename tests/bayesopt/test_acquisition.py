"""The closed-form acquisition values agree with direct integration and simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from vacua.bayesopt import find_pareto_front
from vacua.bayesopt.acquisition import BatchSimulation, CandidateBelief
from vacua.bayesopt.goals import OutcomeGoal


def make_belief(mean, covariance):
    return CandidateBelief(
        np.array([mean], float), covariance.diagonal()[None], lambda row: covariance[[row]]
    )


@pytest.mark.parametrize(
    ("goal", "compute_improvement"),
    [
        (OutcomeGoal(0, "max", reference=-9), lambda f: f - 0.7),
        (OutcomeGoal(0, "min", reference=9), lambda f: 0.7 - f),
        (OutcomeGoal(0, "match", value=0.2, reference=9), lambda f: 0.5 - abs(f - 0.2)),
    ],
)
def test_one_objective_has_its_expected_improvement_times_feasibility(goal, compute_improvement):
    means = np.array([0.7, 1, 0.1, -3])
    beliefs = [make_belief(means, 4 * np.eye(4)), make_belief(-means, np.eye(4))]
    simulation = BatchSimulation(beliefs, [goal, OutcomeGoal(1, "none", lower=-1, upper=2)], 1)
    simulation.add_mean(0)

    grid, step = np.linspace(-20, 20, 40_001, retstep=True)
    densities = stats.norm.pdf(grid, means[:, None], 2)
    improvements = densities @ compute_improvement(grid).clip(0) * step
    feasibilities = stats.norm.cdf(2, -means) - stats.norm.cdf(-1, -means)
    actual = simulation.compute_acquisition_values()
    np.testing.assert_allclose(actual, improvements * feasibilities, 1e-4)


@pytest.mark.parametrize("objective_count", [2, 3, 4])
def test_hypervolume_improvement_matches_monte_carlo_integration(objective_count):
    rng = np.random.default_rng(0)
    runs = rng.uniform(-0.2, 1.5, (12, objective_count)).round(1)  # with ties
    candidate = np.full(objective_count, 0.8)
    beliefs = [make_belief(mean, 0.09 * np.eye(13)) for mean in np.vstack([runs, candidate]).T]
    goals = [OutcomeGoal(k, "max") for k in range(objective_count)]
    simulation = BatchSimulation(beliefs, goals, 2)
    for row in range(12):
        simulation.add_mean(row)

    points = 2 * stats.qmc.Sobol(objective_count, rng=0).random(2**16)
    is_dominated = (points[:, None] <= runs).all(axis=2).any(axis=1)
    probabilities = stats.norm.sf(points, candidate, 0.3).prod(axis=1)
    expected = 2**objective_count * np.mean(probabilities * ~is_dominated)
    assert simulation.compute_acquisition_values()[-1] == pytest.approx(expected, rel=0.02)


def test_simulated_row_leaves_no_value_to_its_duplicate():
    covariance = np.eye(3)
    covariance[:2, :2] = 1
    goal = OutcomeGoal(0, "max", reference=-9)
    simulation = BatchSimulation([make_belief([1, 1, 1], covariance)], [goal], 192)
    simulation.simulate_row(0, np.random.default_rng(0))
    # For independent standard normals, E max(a − b, 0) = 1/√π.
    expected = [0, 0, np.pi**-0.5]
    assert simulation.compute_acquisition_values() == pytest.approx(expected, abs=0.005)


def test_rows_far_from_a_bound_keep_their_order():
    goals = [OutcomeGoal(0, "explore", lower=0)]
    belief = make_belief([-1e5, -1e3, -100, -10], np.eye(4))
    values = BatchSimulation([belief], goals, 1).compute_acquisition_values()
    assert (np.diff(values, prepend=0) > 0).all()


def test_pareto_front_keeps_ties_and_skips_infeasible_and_incomplete_runs():
    runs = pd.DataFrame(
        [(5, 3, 0), (5, 3, 0), (5, 4, 0), (2, 1, 0), (9, 0, 1), (np.nan, 0, 0), (1, 1, 0)],
        columns=["yield", "cost", "impurity"],
    )
    is_optimal = find_pareto_front(runs, {"yield": "max", "cost": "min"}, {"impurity": (None, 0.5)})
    assert np.flatnonzero(is_optimal).tolist() == [0, 1, 3]
